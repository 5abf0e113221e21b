//! A column as it travels: which of its rows, and how they are quantized.

use std::sync::Arc;

use arrow_buffer::ScalarBuffer;
use hopfeed_store::quantization::{Codec, FloatReader, erasure_sample, erasure_warning};
use hopfeed_store::{Column, Dtype};

use super::PipelineError;
use super::extra::{FirstRows, Neighborhood, Sources};
use super::output::{Output, SampledBatch, SeedOwner};
use crate::Graph;
use crate::gather::{ColumnRows, Lists, Reduction, RowChoice, Tensor};
use crate::index::Bits;
use crate::source::{LocalFiles, PeerError};

#[derive(Clone, Debug)]
pub struct Sent {
    pub column: Arc<Column>,
    pub rows: RowsOf,
    /// In which the column's rows travel, or are summed.
    pub row_codec: Option<Codec>,
    /// That of the tensor. Only for sums can it be another.
    pub codec: Option<Codec>,
}

#[derive(Clone, Debug)]
pub enum RowsOf {
    /// Apart from those that the client has cached.
    Nodes(usize, Option<Arc<Bits>>),
    Edges(usize),
    Seeds(SeedOwner),
    /// For each target of an edge type: its sources' rows, reduced.
    Neighbors(usize, Reduction),
    First(FirstRows),
    /// For each of these rows: all its neighbours' rows, reduced.
    Whole(FirstRows, (Neighborhood, Reduction)),
    Listed(ListedRows),
}

/// Rows that the request names itself.
#[derive(Clone, Debug)]
pub struct ListedRows {
    pub type_name: String,
    pub indices: Indices,
    /// Whether they are all in this process's own files.
    pub are_held: bool,
}

#[derive(Clone, Debug)]
pub enum Indices {
    Nodes(ScalarBuffer<u32>),
    Positions(ScalarBuffer<u64>),
}

impl Sent {
    /// For rows that are no sums.
    pub fn new(column: Arc<Column>, rows: RowsOf, codec: Option<Codec>) -> Self {
        Self {
            column,
            rows,
            row_codec: codec.clone(),
            codec,
        }
    }

    pub fn unquantized_dtype(&self) -> Dtype {
        match self.rows {
            RowsOf::Neighbors(..) | RowsOf::Whole(..) => Dtype::Float32,
            _ => self.column.values.as_ref().unwrap_or(&self.column).dtype,
        }
    }

    pub(super) fn dtype(&self) -> Dtype {
        (self.codec.as_ref()).map_or(self.unquantized_dtype(), |of| of.quantization.dtype())
    }

    pub fn outputs(self) -> impl Iterator<Item = Output> {
        let codec = self.codec.as_ref();
        let levels = codec.filter(|of| of.levels.is_some());
        let levels = levels.map(|_| Output::Levels(self.clone()));
        let scales = codec.filter(|of| of.has_scales());
        let scales = scales.map(|_| Output::Scales(self.clone()));
        let offsets = (self.column.values.as_ref()).map(|_| Output::Offsets(self.clone()));
        levels
            .into_iter()
            .chain([Output::Column(self)])
            .chain(scales)
            .chain(offsets)
    }

    /// The most that the starts and offsets of a ragged column take.
    pub(super) fn bytes_for_lists(&self, sampled: &SampledBatch) -> u64 {
        let nodes = match &self.rows {
            RowsOf::Nodes(of, _) => sampled.nodes[*of].numbers.len(),
            RowsOf::Seeds(SeedOwner::Nodes(of)) => sampled.nodes[*of].seeds.len(),
            RowsOf::First(rows) => rows.of(sampled).len(),
            RowsOf::Listed(ListedRows {
                indices: Indices::Nodes(numbers),
                ..
            }) => numbers.len(),
            _ => 0,
        };
        nodes as u64 * Lists::bytes_per_node(&self.column) as u64
    }

    /// Says if quantizing erases features. Of a column that is kept only quantized, the build has.
    pub fn warning(&self, graph: &Graph) -> Result<Option<String>, PeerError> {
        let column = &self.column;
        let Some(codec) = (self.row_codec.as_ref())
            .filter(|codec| column.quantization() != Some(codec.quantization))
        else {
            return Ok(None);
        };
        let indices = erasure_sample(column.rows.count(), codec.width);
        let mut rows = graph.source.row_reader(&column.rows, &indices);
        let (mut reader, mut sample) = (FloatReader::of(column), Vec::new());
        for _ in &indices {
            reader.read_exactly(rows.next_row()?, &mut sample);
        }
        Ok(erasure_warning(&column.name, codec, &sample))
    }

    pub(super) fn tensor(&self, sources: &Sources) -> Result<Tensor, PipelineError> {
        let (sampled, mut graph) = (sources.sampled, sources.graph.clone());
        let choice = match self.rows {
            RowsOf::Nodes(of, None) => RowChoice::Nodes(sampled.nodes[of].numbers.clone()),
            RowsOf::Nodes(of, Some(ref cached)) => {
                RowChoice::Nodes(cached.others_of(&sampled.nodes[of].numbers).into())
            }
            RowsOf::Edges(of) => RowChoice::Edges(sampled.edges[of].positions.clone()),
            RowsOf::Seeds(SeedOwner::Nodes(of)) => {
                RowChoice::Nodes(sampled.nodes[of].seeds.clone())
            }
            RowsOf::Seeds(SeedOwner::Links(_)) => RowChoice::Edges(sampled.links.positions.clone()),
            RowsOf::Neighbors(of, reduction) => {
                RowChoice::Sums(sampled.edges[of].neighborhoods.clone(), reduction)
            }
            RowsOf::First(ref rows) => RowChoice::Nodes(rows.of(sampled)),
            RowsOf::Whole(ref rows, how) => {
                let sums = sources.column_reduced(&self.column, rows, how)?;
                RowChoice::Reduced(rows.of(sampled).len(), sums)
            }
            RowsOf::Listed(ref listed) => {
                if listed.are_held {
                    graph.source = Arc::new(LocalFiles);
                }
                match listed.indices.clone() {
                    Indices::Nodes(numbers) => RowChoice::Nodes(numbers),
                    Indices::Positions(positions) => RowChoice::Edges(positions),
                }
            }
        };
        if let (Some(_), RowChoice::Nodes(nodes)) = (&self.column.values, &choice) {
            return Ok(Tensor::of_lists(Lists::new(graph, &self.column, nodes)?));
        }
        let stored =
            (self.row_codec.as_ref()).and_then(|codec| self.column.stored_as(codec.quantization));
        Ok(Tensor::rows(ColumnRows {
            graph,
            column: stored.unwrap_or(&self.column).clone(),
            quantizer: self.row_codec.clone().filter(|_| stored.is_none()),
            choice,
            codec: self.codec.clone(),
        }))
    }
}
