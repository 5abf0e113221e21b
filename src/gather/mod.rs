//! Turns a reply's tensors into chunks of Arrow buffers.
//!
//! A [`Tensor`] only says where its values come from. Feature rows are copied a chunk at a time,
//! so a batch of any size is never assembled on the server.

mod buffers;
mod chunks;
mod copy;
mod edge_search;

use std::sync::Arc;

use arrow_buffer::{Buffer, ScalarBuffer};

pub use buffers::BufferPool;
pub use chunks::{Cutter, Piece, Slice};
pub use edge_search::{FoundEdges, find_edge_range, find_edges};

use crate::store::{Column, Dtype};

#[derive(Debug)]
pub struct Tensor {
    pub shape: Vec<u64>,
    dtype: Dtype,
    source: Source,
}

#[derive(Debug)]
enum Source {
    /// Values that are in memory already, one buffer after another.
    Ready(Vec<Buffer>),
    NodeRows(Arc<Column>, ScalarBuffer<u32>),
    EdgeRows(Arc<Column>, ScalarBuffer<u64>),
}

impl Tensor {
    pub fn vector(dtype: Dtype, values: Buffer) -> Self {
        Self {
            shape: vec![(values.len() / dtype.size()) as u64],
            dtype,
            source: Source::Ready(vec![values]),
        }
    }

    pub fn edge_index(sources: ScalarBuffer<u32>, targets: ScalarBuffer<u32>) -> Self {
        Self {
            shape: vec![2, sources.len() as u64],
            dtype: Dtype::Uint32,
            source: Source::Ready(vec![sources.into_inner(), targets.into_inner()]),
        }
    }

    pub fn node_rows(column: &Arc<Column>, numbers: ScalarBuffer<u32>) -> Self {
        let count = numbers.len();
        Self::rows(column, count, Source::NodeRows(column.clone(), numbers))
    }

    pub fn edge_rows(column: &Arc<Column>, positions: ScalarBuffer<u64>) -> Self {
        let count = positions.len();
        Self::rows(column, count, Source::EdgeRows(column.clone(), positions))
    }

    fn rows(column: &Column, count: usize, source: Source) -> Self {
        Self {
            shape: [&[count as u64], &column.row_shape[..]].concat(),
            dtype: column.dtype,
            source,
        }
    }

    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<u64>() as usize * self.dtype.size()
    }

    /// The tensor is only ever cut at multiples of this.
    fn unit_bytes(&self) -> usize {
        match &self.source {
            Source::Ready(_) => self.dtype.size(),
            Source::NodeRows(column, _) | Source::EdgeRows(column, _) => column.rows.row_bytes(),
        }
    }
}
