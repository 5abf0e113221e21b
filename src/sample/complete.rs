//! The edges of induced and bidirectional batches, once the hops have found their nodes.

use rayon::prelude::*;

use super::relabel::Relabeller;
use super::sieve::{Frontier, InEdges, Sieve};
use super::strategy::{Picks, Strategy};
use super::{EdgeRecipe, SampledEdges};
use crate::store::EdgeType;

/// A search for one source costs about as much as reading this many edges.
const EDGES_PER_SEARCH: u64 = 32;

/// Takes every eligible edge whose source is in the target's subgraph.
#[derive(Clone)]
pub struct Induced<'a> {
    pub sieve: &'a Sieve<'a>,
    pub frontier: Frontier<'a>,
    pub sources: &'a Relabeller,
}

impl Strategy for Induced<'_> {
    fn pick(&mut self, index: usize, edges: &InEdges, out: &mut Picks) {
        let (target, group) = (self.frontier.nodes[index], self.frontier.group(index));
        let is_hub = edges.span.degree > EDGES_PER_SEARCH * self.sources.count_in(group);
        let is_eligible = |&rank: &u64| edges.weight(rank) > 0.0;
        if is_hub && self.sieve.can_search() {
            let ranks_from = |source| self.sieve.ranks_between(source, target, edges.span);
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

/// Of the edges that join the same two rows, the lowest in this order stays.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Joint {
    target: u32,
    source: u32,
    is_image: bool,
    position: u64,
}

pub fn drawn(edges: &SampledEdges) -> impl Iterator<Item = Joint> {
    let positions = edges.positions.iter().flatten();
    (edges.targets.iter().zip(&edges.sources).zip(positions)).map(
        |((&target, &source), &position)| Joint {
            target,
            source,
            is_image: false,
            position,
        },
    )
}

fn flipped(edges: &SampledEdges) -> impl Iterator<Item = Joint> {
    drawn(edges).map(|joint| Joint {
        target: joint.source,
        source: joint.target,
        is_image: true,
        ..joint
    })
}

/// For a type whose ends are both `nodes`. An image has the id and the columns of its original.
pub fn own_images(edges: &SampledEdges, sieve: &Sieve, nodes: &[u32]) -> Vec<Joint> {
    let is_excluded =
        |joint: &Joint| sieve.excludes(nodes[joint.source as usize], nodes[joint.target as usize]);
    flipped(edges).filter(|joint| !is_excluded(joint)).collect()
}

/// The eligible edges of the sieve's type that run against the `originals` of another type.
/// Of parallel ones, that with its original's id is preferred.
pub fn stored_images(
    (original_type, originals): (&EdgeType, &SampledEdges),
    sieve: &Sieve,
    (sources, targets): (&[u32], Frontier),
) -> Vec<Joint> {
    let mut wanted: Vec<Joint> = flipped(originals).collect();
    wanted.par_sort_unstable();
    wanted.dedup_by_key(|joint| (joint.target, joint.source));
    let spans = sieve.spans(targets);
    let image = |joint: Joint| {
        let row = joint.target as usize;
        let edges = sieve.in_edges(targets, row, spans[row]);
        let id = original_type.adjacency.edge(joint.position).id;
        (sieve.ranks_between(
            sources[joint.source as usize],
            targets.nodes[row],
            edges.span,
        ))
        .filter(|&rank| edges.weight(rank) > 0.0)
        .map(|rank| edges.span.first + rank)
        .min_by_key(|&position| sieve.edges.adjacency.edge(position).id != id)
        .map(|position| Joint { position, ..joint })
    };
    wanted.into_par_iter().filter_map(image).collect()
}

/// One edge for each pair of rows, by target and then by source.
pub fn coalesced(mut joints: Vec<Joint>, edges: &EdgeType, recipe: &EdgeRecipe) -> SampledEdges {
    joints.par_sort_unstable();
    joints.dedup_by_key(|joint| (joint.target, joint.source));
    let positions = || joints.iter().map(|joint| joint.position);
    let id_words = |position| &edges.adjacency.record(position)[1..];
    SampledEdges {
        sources: joints.iter().map(|joint| joint.source).collect(),
        targets: joints.iter().map(|joint| joint.target).collect(),
        id_words: (recipe.keep_ids).then(|| positions().flat_map(id_words).copied().collect()),
        positions: recipe.keep_positions.then(|| positions().collect()),
        ..SampledEdges::default()
    }
}
