//! A tensor of the values in some nodes' lists, one node after another.

use std::ops::Range;
use std::sync::Arc;

use arrow_buffer::ScalarBuffer;
use hopfeed_store::ragged::{ListSpan, START_WORDS};
use hopfeed_store::{Column, ROWS_PER_BLOCK, read_scattered};

use crate::Graph;
use crate::source::PeerError;

#[derive(Debug)]
pub struct Lists {
    pub graph: Graph,
    pub values: Arc<Column>,
    lists_per_node: usize,
    /// For each node: where its values are in the store.
    pub starts: Vec<u64>,
    /// Where each list starts in the tensor, and where the last one ends.
    pub offsets: ScalarBuffer<i64>,
}

impl Lists {
    /// The memory that [`Lists::new`] takes for each node.
    pub fn bytes_per_node(spans: &Column) -> usize {
        size_of::<u64>() * (1 + spans.values_per_row() - START_WORDS)
    }

    pub fn new(graph: Graph, spans: &Column, nodes: &[u32]) -> Result<Self, PeerError> {
        let lists_per_node = spans.values_per_row() - START_WORDS;
        let mut starts = Vec::with_capacity(nodes.len());
        let mut offsets = Vec::with_capacity(nodes.len() * lists_per_node + 1);
        let (mut reader, mut end) = (graph.source.row_reader(&spans.rows, nodes), 0);
        offsets.push(end);
        for _ in nodes {
            let span = ListSpan(bytemuck::cast_slice(reader.next_row()?));
            starts.push(span.start());
            for &length in span.lengths() {
                end += i64::from(length);
                offsets.push(end);
            }
        }
        Ok(Self {
            values: spans.values.clone().expect("the column is ragged"),
            graph,
            lists_per_node,
            starts,
            offsets: offsets.into(),
        })
    }

    pub fn count(&self) -> u64 {
        self.offsets[self.offsets.len() - 1] as u64
    }

    /// The positions in the store of these values of the tensor, as a run for each node.
    fn runs(&self, wanted: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let list = self.offsets[1..].partition_point(|&end| end as u64 <= wanted.start);
        let first_of = |node: usize| self.offsets[node * self.lists_per_node] as u64;
        (list / self.lists_per_node..self.starts.len())
            .take_while(move |&node| first_of(node) < wanted.end)
            .map(move |node| {
                let stored = |at: u64| self.starts[node] + (at - first_of(node));
                stored(first_of(node).max(wanted.start))..stored(first_of(node + 1).min(wanted.end))
            })
            .filter(|run| !run.is_empty())
    }

    pub fn fill(&self, first: u64, mut out: &mut [u8]) -> Result<(), PeerError> {
        let (source, rows) = (&self.graph.source, &self.values.rows);
        let mut runs = self.runs(first..first + (out.len() / rows.row_bytes()) as u64);
        let mut next_place = |bytes: usize| out.split_off_mut(..bytes).expect("it holds all runs");
        if source.is_local(rows) && !rows.is_on_disk() {
            let mut block = Vec::new();
            loop {
                let run = |run: Range<u64>| {
                    rows.run(run.start, run.end - run.start)
                        .expect("a row's values lie together")
                };
                block.extend(runs.by_ref().take(ROWS_PER_BLOCK).map(run));
                if block.is_empty() {
                    return Ok(());
                }
                let places = block.iter().map(|run| next_place(run.len()));
                read_scattered(&block, places, |run, place| place.copy_from_slice(run));
                block.clear();
            }
        }
        // Taken as single rows, the values are fetched from their owners or paged in like any others.
        let (mut positions, most) = (runs.flatten(), source.rows_per_block(rows.row_bytes()));
        loop {
            let block = Vec::from_iter(positions.by_ref().take(most));
            if block.is_empty() {
                return Ok(());
            }
            source.copy_rows(rows, &block, next_place(block.len() * rows.row_bytes()))?;
        }
    }
}
