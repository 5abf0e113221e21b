//! Tensors for a batch's first rows: a table's, or reductions over whole neighbourhoods.
//!
//! They are made at once and not chunk by chunk, so that no write comes between a table's rows and
//! its means.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arrow_buffer::{Buffer, MutableBuffer, ScalarBuffer};
use hopfeed_store::quantization::FloatReader;
use hopfeed_store::{Column, Dtype, ROWS_PER_BLOCK, copy_rows};
use rayon::prelude::*;

use super::output::SampledBatch;
use super::{PipelineError, SharedTable, TableViews};
use crate::Graph;
use crate::gather::{DoesNotFit, Reduction, Tensor, WholeNeighborhoods};
use crate::index::{Indexes, KeptReduction};
use crate::sample::{EdgeConfig, Neighbors, SeedRules};

/// The rows of one node type that a batch has after some hops.
#[derive(Clone, Debug)]
pub struct FirstRows {
    /// The name of the tensor.
    pub name: String,
    pub node_type: usize,
    pub hops: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Neighborhood {
    pub edge_type: usize,
    pub without_loops: bool,
}

/// What a job's tensors are made from.
pub(super) struct Sources<'a> {
    pub graph: &'a Graph,
    pub sampled: &'a SampledBatch,
    pub tables: &'a TableViews,
    /// By edge type. Empty unless a batch was sampled.
    pub configs: &'a [EdgeConfig],
    pub rules: &'a SeedRules,
    pub cancelled: &'a AtomicBool,
}

impl FirstRows {
    pub(super) fn of(&self, sampled: &SampledBatch) -> ScalarBuffer<u32> {
        let all = &sampled.nodes[self.node_type].numbers;
        match sampled.nodes_per_hop.get(self.node_type) {
            Some(counts) => all.slice(0, counts[..=self.hops].iter().sum::<u32>() as usize),
            None => all.clone(),
        }
    }
}

impl Neighborhood {
    /// A column with a row for every target. The config must not depend on the seeds.
    pub fn kept(
        self,
        (graph, config): (&Graph, &EdgeConfig),
        (column, reduction): (&Column, Reduction),
        indexes: &Indexes,
    ) -> Result<Arc<Column>, PipelineError> {
        let edges = &graph.edge_types[self.edge_type];
        let of = KeptReduction {
            edges,
            column,
            weights: config.weights.as_ref(),
            held_out: config.held_out.as_deref(),
            method: format!("{reduction:?} {}", self.without_loops),
        };
        indexes.kept(of, |sums, cancelled| {
            let rules = SeedRules::default();
            let whole = WholeNeighborhoods {
                neighbors: self.neighbors(graph, config, &rules),
                nodes: &Vec::from_iter(0..edges.adjacency.num_targets()),
                groups: &[],
                cancelled,
            };
            reduce_column(&whole, column, reduction, sums)
        })
    }

    fn neighbors<'a>(
        self,
        graph: &'a Graph,
        config: &'a EdgeConfig,
        rules: &'a SeedRules,
    ) -> Neighbors<'a> {
        Neighbors::new(graph, (self.edge_type, config), rules, self.without_loops)
    }
}

fn reduce_column(
    whole: &WholeNeighborhoods,
    column: &Column,
    reduction: Reduction,
    sums: &mut [f32],
) -> Result<(), PipelineError> {
    match whole.reduce((&column.rows, FloatReader::of(column)), reduction, sums)? {
        true => Ok(()),
        false => Err(DoesNotFit::sum(column, None).into()),
    }
}

impl Sources<'_> {
    fn whole<'a>(&'a self, rows: &FirstRows, over: Neighborhood) -> WholeNeighborhoods<'a> {
        let nodes = &self.sampled.nodes[rows.node_type];
        WholeNeighborhoods {
            neighbors: over.neighbors(self.graph, &self.configs[over.edge_type], self.rules),
            nodes: &nodes.numbers[..rows.of(self.sampled).len()],
            groups: &nodes.groups,
            cancelled: self.cancelled,
        }
    }

    pub fn degrees(&self, rows: &FirstRows, over: Neighborhood) -> Result<Tensor, PipelineError> {
        let counts = self.whole(rows, over).count()?;
        Ok(Tensor::vector(Dtype::Int64, Buffer::from_vec(counts)))
    }

    pub fn column_reduced(
        &self,
        column: &Column,
        rows: &FirstRows,
        (over, reduction): (Neighborhood, Reduction),
    ) -> Result<ScalarBuffer<f32>, PipelineError> {
        let whole = self.whole(rows, over);
        let mut sums = vec![0.0; whole.nodes.len() * column.values_per_row()];
        reduce_column(&whole, column, reduction, &mut sums)?;
        Ok(sums.into())
    }

    pub fn table_reduced(
        &self,
        table: &Arc<SharedTable>,
        rows: &FirstRows,
        (over, reduction): (Neighborhood, Reduction),
    ) -> Result<Tensor, PipelineError> {
        let (whole, shape) = (self.whole(rows, over), table.spec.shape);
        let mut sums = vec![0.0f32; whole.nodes.len() * shape.width as usize];
        // No dtype of a table is wider than float32.
        let reader = FloatReader::new(shape.dtype, shape.width as usize);
        whole.reduce(
            (self.tables.get(table).rows(), reader),
            reduction,
            &mut sums,
        )?;
        let values = Buffer::from_vec(sums);
        Ok(Tensor::matrix(Dtype::Float32, shape.width, values))
    }

    pub fn table_rows(&self, table: &Arc<SharedTable>, rows: &FirstRows) -> Tensor {
        let (nodes, shape) = (rows.of(self.sampled), table.spec.shape);
        let stored = self.tables.get(table).rows();
        let mut values = MutableBuffer::from_len_zeroed(nodes.len() * shape.row_bytes());
        (nodes.par_chunks(ROWS_PER_BLOCK))
            .zip(values.par_chunks_mut(ROWS_PER_BLOCK * shape.row_bytes()))
            .for_each(|(nodes, out)| copy_rows(stored, nodes, out));
        Tensor::matrix(shape.dtype, shape.width, values.into())
    }
}
