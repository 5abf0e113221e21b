//! The levels of a column that travels in int4 and has no such copy.

use std::sync::Arc;

use hopfeed_store::Column;
use hopfeed_store::quantization::{FloatReader, Levels, Quantization, Ranges};

use super::{IndexError, Indexes};
use crate::Graph;
use crate::gather::DoesNotFit;
use crate::pipeline::PipelineError;

/// A feature's two ends, or its level, its step and their three inverses.
const FEATURE_BYTES: u64 = 20;

impl Indexes {
    /// It takes a scan of the whole column.
    pub fn levels(&self, graph: &Graph, column: &Column) -> Result<Arc<Levels>, PipelineError> {
        let unfit = |row| -> PipelineError {
            DoesNotFit::at(graph, column, row, Quantization::Int4).into()
        };
        let stored = column.beneath.as_deref().unwrap_or(column);
        let found = self.get_or_fail(format!("levels {}", stored.digest), |room| {
            room.reserve(stored.values_per_row() as u64 * 2 * FEATURE_BYTES)?;
            let ranges = graph.stored_source().ranges(stored, room.abandoned)?;
            let levels = Arc::new(ranges.levels(stored.dtype).map_err(unfit)?);
            Ok::<_, PipelineError>((ranges, levels))
        })?;
        if column.beneath.is_none() {
            return Ok(found.1.clone());
        }
        let (mut ranges, mut reader) = (found.0.clone(), FloatReader::of(column));
        for (index, row) in (stored.rows.count()..).zip(column.own_rows()) {
            ranges.add(index, reader.read(row));
        }
        Ok(ranges.levels(column.dtype).map_err(unfit)?.into())
    }

    /// Of the rows that this shard holds. It is kept, since each of its peers will ask.
    pub fn own_ranges(&self, column: &Column) -> Result<Arc<Ranges>, IndexError> {
        let held = column.rows.held();
        self.get(format!("ranges {} {held:?}", column.digest), |room| {
            room.reserve(column.values_per_row() as u64 * FEATURE_BYTES)?;
            Ok(Ranges::of_column(column, held.clone(), room.abandoned))
        })
    }
}
