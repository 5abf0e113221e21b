//! Writes a reply's tensors into the memory that a sink gives.
//!
//! A [`Tensor`] only says where its values come from. Feature rows are copied a chunk at a time,
//! so a batch of any size is never assembled on the server.

mod chunks;
mod compact;
mod edge_search;
mod lists;
mod quantize;
mod referral;
mod rows;
mod whole;

use arrow_buffer::{Buffer, ScalarBuffer};
pub use chunks::{Cutter, Slice, gather_chunk};
pub use compact::{pack, packing_bytes};
pub use edge_search::{find_edges, scan_for_ids};
use hopfeed_store::Dtype;
use hopfeed_store::quantization::Levels;
pub use lists::Lists;
pub(crate) use quantize::quantize_local;
pub use quantize::{DoesNotFit, quantize_scattered};
pub use referral::refer;
pub use rows::{ColumnRows, Reduction, RowChoice};
pub use whole::WholeNeighborhoods;

use crate::source::PeerError;

#[derive(Debug, thiserror::Error)]
pub enum GatherError {
    #[error(transparent)]
    DoesNotFit(#[from] DoesNotFit),

    #[error(transparent)]
    Peer(#[from] PeerError),
}

#[derive(Debug)]
pub struct Tensor {
    pub shape: Vec<u64>,
    pub dtype: Dtype,
    source: Source,
}

#[derive(Debug)]
enum Source {
    /// Values that are in memory already, one buffer after another.
    Ready(Vec<Buffer>),
    Rows(Box<ColumnRows>),
    Lists(Box<Lists>),
    /// The scales of the quantized tensor just before. They are made along with that tensor's pieces.
    Scales,
}

impl Tensor {
    pub fn vector(dtype: Dtype, values: Buffer) -> Self {
        Self {
            shape: vec![(values.len() / dtype.size()) as u64],
            dtype,
            source: Source::Ready(vec![values]),
        }
    }

    pub fn matrix(dtype: Dtype, width: u32, values: Buffer) -> Self {
        let mut matrix = Self::vector(dtype, values);
        matrix.shape = vec![matrix.shape[0] / u64::from(width), width.into()];
        matrix
    }

    pub fn edge_index(sources: ScalarBuffer<u32>, targets: ScalarBuffer<u32>) -> Self {
        Self {
            shape: vec![2, sources.len() as u64],
            dtype: Dtype::Uint32,
            source: Source::Ready(vec![sources.into_inner(), targets.into_inner()]),
        }
    }

    pub fn rows(rows: ColumnRows) -> Self {
        let row_shape = match &rows.codec {
            Some(codec) => &codec.code_shape(&rows.column.row_shape),
            None => &rows.column.row_shape,
        };
        Self {
            shape: [&[rows.count() as u64], &row_shape[..]].concat(),
            dtype: rows.dtype(),
            source: Source::Rows(rows.into()),
        }
    }

    pub fn of_lists(lists: Lists) -> Self {
        Self {
            shape: vec![lists.count()],
            dtype: lists.values.dtype,
            source: Source::Lists(lists.into()),
        }
    }

    /// Where each list of a tensor of lists starts, and where the last one ends.
    pub fn offsets_of(values: &Self) -> Self {
        let Source::Lists(lists) = &values.source else {
            unreachable!("offsets follow their values");
        };
        Self::vector(Dtype::Int64, lists.offsets.inner().clone())
    }

    pub fn levels(levels: &Levels, row_shape: &[u64]) -> Self {
        Self {
            shape: [&[2], row_shape].concat(),
            ..Self::vector(Dtype::Float32, Buffer::from_slice_ref(levels.table()))
        }
    }

    /// It must come right after `rows`.
    pub fn scales_of(rows: &Self) -> Self {
        Self {
            shape: vec![rows.shape[0]],
            dtype: Dtype::Float32,
            source: Source::Scales,
        }
    }

    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<u64>() as usize * self.dtype.size()
    }

    pub fn is_scales(&self) -> bool {
        matches!(self.source, Source::Scales)
    }

    /// Whether some of its rows come from other shards.
    pub fn is_fetched(&self) -> bool {
        match &self.source {
            Source::Rows(of) => !of.graph.source.is_local(&of.column.rows),
            Source::Lists(of) => !of.graph.source.is_local(&of.values.rows),
            Source::Ready(_) | Source::Scales => false,
        }
    }

    /// Whether writing it takes time in proportion to its bytes, and waits for nothing.
    pub fn is_quick_to_fill(&self) -> bool {
        match &self.source {
            Source::Rows(rows) => {
                let is_sum = matches!(rows.choice, RowChoice::Sums(..));
                !(is_sum || self.is_fetched() || rows.column.rows.is_on_disk())
            }
            Source::Lists(lists) => !(self.is_fetched() || lists.values.rows.is_on_disk()),
            Source::Ready(_) | Source::Scales => true,
        }
    }

    /// The address and the size of each list that it keeps in memory. Tensors may share one.
    pub fn lists(&self) -> Vec<(usize, usize)> {
        let of_buffer = |buffer: &Buffer| (buffer.data_ptr().addr().get(), buffer.capacity());
        let of_vec = |list: &Vec<u32>| (list.as_ptr().addr(), list.capacity() * 4);
        match &self.source {
            Source::Ready(buffers) => buffers.iter().map(of_buffer).collect(),
            Source::Rows(rows) => match &rows.choice {
                RowChoice::Nodes(numbers) => vec![of_buffer(numbers.inner())],
                RowChoice::Edges(indices) => vec![of_buffer(indices.inner())],
                RowChoice::Sums(of, _) => vec![of_vec(&of.starts), of_vec(&of.sources)],
                RowChoice::Reduced(_, sums) => vec![of_buffer(sums.inner())],
            },
            Source::Lists(lists) => {
                let starts = (lists.starts.as_ptr().addr(), lists.starts.capacity() * 8);
                vec![starts, of_buffer(lists.offsets.inner())]
            }
            Source::Scales => Vec::new(),
        }
    }

    /// The tensor is only ever cut at multiples of this.
    pub fn unit_bytes(&self) -> usize {
        match &self.source {
            Source::Ready(_) | Source::Lists(_) | Source::Scales => self.dtype.size(),
            Source::Rows(rows) => rows.row_bytes(),
        }
    }
}
