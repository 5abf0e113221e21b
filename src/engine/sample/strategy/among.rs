//! The strategies that take the edges from given sources.

use super::{Picks, Scratch, Strategy};
use crate::sample::filter::{EdgeFilter, Frontier, InEdges};
use crate::sample::relabel::Relabeller;

/// A search for one source costs about as much as reading this many edges.
const EDGES_PER_SEARCH: u64 = 32;

/// Takes every eligible edge whose source is in the target's subgraph.
#[derive(Clone)]
pub struct Induced<'a> {
    pub filter: &'a EdgeFilter<'a>,
    pub frontier: Frontier<'a>,
    pub sources: &'a Relabeller,
}

impl Strategy for Induced<'_> {
    fn pick(&mut self, index: usize, edges: &InEdges, out: &mut Picks, _: &mut Scratch) {
        let (target, group) = (self.frontier.nodes[index], self.frontier.group(index));
        let is_hub = edges.span.degree > EDGES_PER_SEARCH * self.sources.count_in(group);
        let is_eligible = |&rank: &u64| edges.weight(rank) > 0.0;
        if is_hub && self.filter.can_search() {
            let ranks_from = |source| self.filter.ranks_between(source, target, edges.span);
            let start = out.ranks.len();
            let members = self.sources.nodes_in(group).into_iter();
            out.ranks
                .extend(members.flat_map(ranks_from).filter(is_eligible));
            out.ranks[start..].sort_unstable();
        } else {
            let inside = (0..)
                .zip(edges.sources(0..edges.span.degree))
                .filter(|edge| self.sources.has(edge.1, group));
            out.ranks
                .extend(inside.map(|edge| edge.0).filter(is_eligible));
        }
    }
}

/// Takes one eligible edge from a given source. It needs [`EdgeFilter::can_search`].
#[derive(Clone)]
pub struct Joining<'a> {
    pub filter: &'a EdgeFilter<'a>,
    pub frontier: Frontier<'a>,
    pub sources: &'a [u32],
    /// For each node, the id to prefer. May be empty.
    pub ids: &'a [u64],
}

impl Strategy for Joining<'_> {
    fn pick(&mut self, index: usize, edges: &InEdges, out: &mut Picks, _: &mut Scratch) {
        let (source, target) = (self.sources[index], self.frontier.nodes[index]);
        let mut ranks = (self.filter.ranks_between(source, target, edges.span))
            .filter(|&rank| edges.weight(rank) > 0.0);
        let id_at = |rank: u64| self.filter.edges.adjacency.edge(edges.span.first + rank).id;
        out.ranks.extend(match self.ids.get(index) {
            Some(&id) => ranks.min_by_key(|&rank| id_at(rank) != id),
            None => ranks.next(),
        });
    }
}
