//! All eligible in-edges of some nodes, a block at a time, so that they are never listed whole.

use std::ops::Range;
use std::sync::atomic::AtomicBool;

use hopfeed_store::ROWS_PER_BLOCK;

use super::choose::{Choice, Chooser, Draw, HopRequest, Keep};
use super::filter::{EdgeFilter, Frontier, InEdges, SeedRules};
use super::{EdgeConfig, Fanout, Key, Method, Purpose, SampleError};
use crate::Graph;
use crate::GraphSource;

/// How many nodes ahead the first edges are asked for.
const LOOKAHEAD: usize = 4;

pub struct Neighbors<'a> {
    filter: EdgeFilter<'a>,
    num_sources: u32,
    without_loops: bool,
}

/// Sources in the order of their edges. A node's may go on in the next block.
#[derive(Default)]
pub struct SourceBlock {
    pub sources: Vec<u32>,
    /// The index of a node, and how many of the next sources are its own.
    pub runs: Vec<(usize, usize)>,
}

impl<'a> Neighbors<'a> {
    pub fn new(
        graph: &'a Graph,
        (edge_type, config): (usize, &'a EdgeConfig),
        rules: &'a SeedRules,
        without_loops: bool,
    ) -> Self {
        let edges = &graph.edge_types[edge_type];
        Self {
            filter: EdgeFilter::new(&*graph.source, edges, config, rules),
            num_sources: graph.node_types[edges.source].count,
            without_loops: without_loops && edges.source == edges.target,
        }
    }

    pub fn source(&self) -> &'a dyn GraphSource {
        self.filter.source
    }

    pub fn mean_degree(&self) -> u64 {
        self.filter.edges.adjacency.mean_degree()
    }

    /// `groups` are those of a disjoint batch, or else empty.
    pub fn for_each_block(
        &self,
        (nodes, groups): (&[u32], &[u32]),
        cancelled: &AtomicBool,
        mut visit: impl FnMut(&SourceBlock) -> Result<(), SampleError>,
    ) -> Result<(), SampleError> {
        let frontier = Frontier {
            first_row: 0,
            nodes,
            groups,
            keys: &[],
        };
        let mut hand_over = |block: &mut SourceBlock| {
            SampleError::unless_cancelled(cancelled)?;
            let largest = block.sources.iter().copied().max();
            if largest.is_some_and(|source| source >= self.num_sources) {
                return Err(self.filter.damaged());
            }
            visit(block)?;
            block.sources.clear();
            block.runs.clear();
            Ok(())
        };
        if !self
            .source()
            .is_local(self.filter.edges.adjacency.records())
        {
            return self.for_each_fetched_block(frontier, cancelled, hand_over);
        }
        let all: Vec<InEdges> = (self.filter.spans(frontier).into_iter().enumerate())
            .map(|(index, span)| self.filter.in_edges(frontier, index, span))
            .collect();
        let mut block = SourceBlock::default();
        for (index, edges) in all.iter().enumerate() {
            all.get(index + LOOKAHEAD).inspect(|of| of.prefetch_start());
            let mut first = 0;
            while first < edges.span.degree {
                let before = block.sources.len();
                let end = (first + (ROWS_PER_BLOCK - before) as u64).min(edges.span.degree);
                self.append(edges, nodes[index], first..end, &mut block.sources);
                block.runs.push((index, block.sources.len() - before));
                if block.sources.len() > ROWS_PER_BLOCK / 2 {
                    hand_over(&mut block)?;
                }
                first = end;
            }
        }
        hand_over(&mut block)
    }

    /// Here the edges are listed whole, as the source gives them.
    fn for_each_fetched_block(
        &self,
        frontier: Frontier,
        cancelled: &AtomicBool,
        mut hand_over: impl FnMut(&mut SourceBlock) -> Result<(), SampleError>,
    ) -> Result<(), SampleError> {
        let every_edge = Draw {
            method: Method::Neighbor,
            last: false,
            fanout: Fanout::All,
            key: Key::new(Purpose::Neighbors),
        };
        let edges = Chooser::unlimited(cancelled).list(HopRequest {
            filter: &self.filter,
            frontier,
            choice: Choice::Drawn(every_edge),
            keep: Keep::default(),
        })?;
        let mut block = SourceBlock::default();
        for (source, index) in edges.sources.into_iter().zip(edges.targets) {
            let index = index as usize;
            if !(self.without_loops && source == frontier.nodes[index]) {
                block.sources.push(source);
                match block.runs.last_mut() {
                    Some((last, count)) if *last == index => *count += 1,
                    _ => block.runs.push((index, 1)),
                }
            }
        }
        hand_over(&mut block)
    }

    fn append(&self, edges: &InEdges, node: u32, ranks: Range<u64>, out: &mut Vec<u32>) {
        if edges.are_alike() && !self.without_loops {
            return out.extend(edges.sources(ranks));
        }
        let is_wanted = |&(rank, source): &(u64, u32)| {
            !(self.without_loops && source == node) && edges.weight(rank) > 0.0
        };
        let wanted = ranks.clone().zip(edges.sources(ranks)).filter(is_wanted);
        out.extend(wanted.map(|(_, source)| source));
    }
}
