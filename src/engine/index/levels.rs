//! The levels of a column that travels in int4 and has no such copy.

use std::sync::Arc;

use hopfeed_store::Column;
use hopfeed_store::quantization::{Levels, Quantization, Ranges};

use super::{IndexError, Indexes};
use crate::Graph;
use crate::gather::DoesNotFit;
use crate::pipeline::PipelineError;

/// A feature's two ends, or its level, its step and their three inverses.
const FEATURE_BYTES: u64 = 20;

impl Indexes {
    /// It takes a scan of the whole column.
    pub fn levels(&self, graph: &Graph, column: &Column) -> Result<Arc<Levels>, PipelineError> {
        self.get_or_fail(format!("levels {}", column.digest), |room| {
            room.reserve(column.values_per_row() as u64 * FEATURE_BYTES)?;
            let ranges = graph.source.ranges(column, room.abandoned)?;
            (ranges.levels(column.dtype))
                .map_err(|row| DoesNotFit::at(graph, column, row, Quantization::Int4).into())
        })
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
