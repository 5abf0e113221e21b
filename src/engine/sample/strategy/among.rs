//! The strategies that take the edges from given sources.

use std::sync::Arc;

use hopfeed_store::{Span, read_scattered, search_together};
use rayon::prelude::*;

use super::{Picks, Scratch, Strategy};
use crate::sample::filter::{EdgeFilter, Frontier, InEdges};
use crate::sample::members::{EDGES_PER_BLOCK, Members};
use crate::sample::relabel::Relabeller;

/// A search for one source costs about as much as reading this many edges.
const EDGES_PER_SEARCH: u64 = 128;
/// Searches that advance together, so that their cache misses overlap.
const SEARCHES_AT_ONCE: usize = 512;

/// Takes every eligible edge whose source is in the target's subgraph.
#[derive(Clone)]
pub struct Induced<'a> {
    filter: &'a EdgeFilter<'a>,
    frontier: Frontier<'a>,
    sources: &'a Relabeller,
    /// In a disjoint batch, those of one group. A group's rows mostly come in runs.
    members: Arc<Members>,
    group: Option<u32>,
    places: [u32; EDGES_PER_BLOCK],
}

impl<'a> Induced<'a> {
    pub fn new(
        filter: &'a EdgeFilter<'a>,
        frontier: Frontier<'a>,
        sources: &'a Relabeller,
    ) -> Self {
        let is_shared = frontier.groups.is_empty() && !frontier.nodes.is_empty();
        Self {
            filter,
            frontier,
            sources,
            members: Arc::new(if is_shared {
                Members::of_all(sources)
            } else {
                Members::default()
            }),
            group: is_shared.then_some(0),
            places: [0; EDGES_PER_BLOCK],
        }
    }

    /// Appends the ascending ranks of one node's edges, and the rows of their sources.
    pub fn find(
        &mut self,
        index: usize,
        edges: &InEdges,
        (ranks, rows): (&mut Vec<u64>, &mut Vec<u32>),
    ) {
        let (target, group) = (self.frontier.nodes[index], self.frontier.group(index));
        let (sources, degree) = (self.sources, edges.span.degree);
        let (count, are_alike) = (sources.count_in(group), edges.are_alike());
        if self.group != Some(group) && degree > count {
            (self.members, self.group) =
                (Members::of(&sources.nodes_in(group)).into(), Some(group));
        }
        let members = &*self.members;
        let wanted = Wanted {
            members,
            sources,
            group,
            filtered: (!are_alike).then_some(edges),
        };
        if degree > EDGES_PER_SEARCH * count && self.filter.can_search() {
            let mut nodes = sources.nodes_in(group);
            nodes.sort_unstable();
            nodes.dedup();
            let from = |source| self.filter.ranks_between(source, target, edges.span);
            let mut found = Vec::from_iter(nodes.into_iter().flat_map(from));
            found.sort_unstable();
            wanted.append(
                found.into_iter().map(|rank| (rank, edges.source(rank))),
                (ranks, rows),
            );
        } else if let Some((words, stride)) = edges.records().filter(|_| self.group == Some(group))
        {
            for (block, first) in words
                .chunks(EDGES_PER_BLOCK * stride)
                .zip((0..).step_by(EDGES_PER_BLOCK))
            {
                let places = members.sift((block, stride), &mut self.places).iter();
                let found =
                    places.map(|&place| (first + u64::from(place), block[place as usize * stride]));
                wanted.append(found, (ranks, rows));
            }
        } else {
            wanted.append((0..).zip(edges.sources(0..degree)), (ranks, rows));
        }
    }
}

/// The sources that one node's edges may have.
struct Wanted<'a> {
    members: &'a Members,
    sources: &'a Relabeller,
    group: u32,
    /// The node's edges, if some may not be eligible.
    filtered: Option<&'a InEdges<'a>>,
}

impl Wanted<'_> {
    /// Each candidate is a rank and a source.
    #[inline(always)]
    fn append(
        &self,
        candidates: impl Iterator<Item = (u64, u32)>,
        (ranks, rows): (&mut Vec<u64>, &mut Vec<u32>),
    ) {
        for (rank, source) in candidates {
            if let Some(row) = self.members.row(self.sources, source, self.group)
                && self.filtered.is_none_or(|edges| edges.weight(rank) > 0.0)
            {
                ranks.push(rank);
                rows.push(row);
            }
        }
    }
}

impl Strategy for Induced<'_> {
    fn pick(&mut self, index: usize, edges: &InEdges, out: &mut Picks, _: &mut Scratch) {
        self.find(index, edges, (&mut out.ranks, &mut Vec::new()));
    }

    fn prefetch(&self, _: usize, edges: &InEdges) {
        edges.prefetch_to_scan();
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

impl Joining<'_> {
    /// Whether a span starts where the edges from its wanted source would.
    fn is_narrowed(&self) -> bool {
        self.filter.edges.ordered_by.is_none() && self.filter.edges.adjacency.layers().is_empty()
    }

    fn search(&self, spans: &mut [Span]) {
        let edges = self.filter.edges;
        let blocks = spans
            .par_chunks_mut(SEARCHES_AT_ONCE)
            .zip(self.sources.par_chunks(SEARCHES_AT_ONCE));
        blocks.with_min_len(4).for_each(|(spans, sources)| {
            let mut records = Vec::with_capacity(spans.len());
            let read_sources = |positions: &mut [u64]| {
                records.clear();
                records.extend(
                    positions
                        .iter()
                        .map(|&at| edges.adjacency.records().stored_run(at, 1)),
                );
                read_scattered(&records, positions, |record, key| {
                    *key = bytemuck::pod_read_unaligned::<u32>(&record[..4]).into();
                });
            };
            let firsts =
                search_together(spans.to_vec(), |index| sources[index].into(), read_sources);
            for (span, first) in spans.iter_mut().zip(firsts) {
                *span = span.last(span.first + span.degree - first);
            }
        });
    }

    #[inline(always)]
    fn choose(
        &self,
        index: usize,
        edges: &InEdges,
        ranks: impl Iterator<Item = u64>,
    ) -> Option<u64> {
        let mut ranks = ranks.filter(|&rank| edges.weight(rank) > 0.0);
        let id_at = |rank: u64| self.filter.edges.adjacency.edge(edges.span.first + rank).id;
        match self.ids.get(index) {
            Some(&id) => ranks.min_by_key(|&rank| id_at(rank) != id),
            None => ranks.next(),
        }
    }
}

impl Strategy for Joining<'_> {
    fn narrow(&self, spans: &mut [Span]) {
        if self.is_narrowed() {
            self.search(spans);
        }
    }

    fn pick(&mut self, index: usize, edges: &InEdges, out: &mut Picks, _: &mut Scratch) {
        let (source, target) = (self.sources[index], self.frontier.nodes[index]);
        out.ranks.extend(match self.is_narrowed() {
            true => self.choose(
                index,
                edges,
                (0..edges.span.degree).take_while(|&rank| edges.source(rank) == source),
            ),
            false => self.choose(
                index,
                edges,
                self.filter.ranks_between(source, target, edges.span),
            ),
        });
    }
}
