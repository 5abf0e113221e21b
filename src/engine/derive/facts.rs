//! What one scan tells of an edge type, with no memory: whether edges have their reverses, and more.

use std::iter::Sum;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hopfeed_store::{Column, Edge, EdgeType, Key, Purpose};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::Graph;
use crate::index::{IndexError, Indexes};

/// All are sums over the edges, so those of shards add up.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct EdgeFacts {
    /// The hashes of the edges as they are, and with their ends swapped.
    pub along: u64,
    pub against: u64,
    pub num_loops: u64,
    /// The different pairs of ends, without loops.
    pub num_pairs: u64,
    /// Edges whose id is not where an order by target would have it, ...
    pub num_unsorted: u64,
    /// ... and those that repeat a pair, or whose id is not their place by target and source.
    pub num_uncoalesced: u64,
}

impl Sum for EdgeFacts {
    #[inline]
    fn sum<All: Iterator<Item = Self>>(all: All) -> Self {
        all.fold(Self::default(), |sum, next| Self {
            along: sum.along.wrapping_add(next.along),
            against: sum.against.wrapping_add(next.against),
            num_loops: sum.num_loops + next.num_loops,
            num_pairs: sum.num_pairs + next.num_pairs,
            num_unsorted: sum.num_unsorted + next.num_unsorted,
            num_uncoalesced: sum.num_uncoalesced + next.num_uncoalesced,
        })
    }
}

impl EdgeFacts {
    /// For a type within one node type.
    pub fn is_symmetric(self) -> bool {
        self.along == self.against
    }

    /// With a column, an edge's row is part of its hash.
    pub fn of(
        graph: &Graph,
        indexes: &Indexes,
        edges: &EdgeType,
        column: Option<&Column>,
    ) -> Result<Self, IndexError> {
        let (rows, has_loops) = (column.map(|of| &of.digest), edges.source == edges.target);
        let key = format!("facts {} {rows:?} {has_loops}", edges.digest);
        let found = indexes.get_sized(key, 0, |cancelled| {
            let mut all = graph.source.other_facts(edges, column, cancelled)?;
            all.push(Self::of_own_nodes(graph, (edges, column), cancelled));
            Ok::<Self, IndexError>(all.into_iter().sum())
        });
        found.map(|found| *found)
    }

    /// Of the in-edges of the nodes that this shard owns. It ends early if cancelled.
    pub fn of_own_nodes(
        graph: &Graph,
        (edges, column): (&EdgeType, Option<&Column>),
        cancelled: &AtomicBool,
    ) -> Self {
        let nodes = &graph.node_types[edges.target];
        let own = (nodes.owners.as_ref()).map_or(0..nodes.count, |of| of.nodes(of.shard.index));
        let plain = Key::new(Purpose::Inspection);
        let of_target = |list: &mut Vec<(Edge, u64)>, target: u32| {
            let span = edges.adjacency.span(target);
            list.clear();
            list.extend(edges.adjacency.edges(span).zip(span.first..));
            if edges.ordered_by.is_some() {
                list.sort_unstable();
            }
            let of_edges = list.iter().enumerate().map(|(rank, &(edge, position))| {
                let key = column.map_or(plain, |column| plain.with_list(column.rows.row(position)));
                let pair = u64::from(edge.source) << 32 | u64::from(target);
                let is_loop = edge.source == target && edges.source == edges.target;
                let is_repeat = rank > 0 && list[rank - 1].0.source == edge.source;
                Self {
                    along: key.with(pair).bits(),
                    against: key.with(pair.rotate_left(32)).bits(),
                    num_loops: is_loop.into(),
                    num_pairs: (!is_loop && !is_repeat).into(),
                    num_unsorted: (edge.id.wrapping_sub(span.first) >= span.degree).into(),
                    num_uncoalesced: (is_repeat || edge.id != span.first + rank as u64).into(),
                }
            });
            of_edges.sum::<Self>()
        };
        let wanted = own.into_par_iter().filter(|_| !cancelled.load(Relaxed));
        wanted.map_init(Vec::new, of_target).sum()
    }
}
