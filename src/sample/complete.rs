//! The edges of induced and bidirectional batches, once the hops have found their nodes.

use rayon::prelude::*;

use super::relabel::Relabeller;
use super::sieve::{Frontier, InEdges, Sieve};
use super::strategy::{Picks, Strategy};
use super::{EdgeRecipe, SampledEdges};
use crate::store::EdgeType;

/// Takes every eligible edge whose source is in the target's subgraph.
#[derive(Clone)]
pub struct Induced<'a> {
    pub frontier: Frontier<'a>,
    pub sources: &'a Relabeller,
}

impl Strategy for Induced<'_> {
    fn pick(&mut self, index: usize, edges: &InEdges, out: &mut Picks) {
        let group = self.frontier.group(index);
        for (rank, source) in (0..).zip(edges.sources()) {
            if self.sources.has(source, group) && edges.weight(rank) > 0.0 {
                out.ranks.push(rank);
            }
        }
    }
}

/// Of the edges that join the same two rows, the lowest in this order stays.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Joint {
    target: u32,
    source: u32,
    origin: Origin,
    position: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    Drawn,
    /// It has the id of the edge that it mirrors.
    Twin,
    Parallel,
}

pub fn drawn(edges: &SampledEdges) -> impl Iterator<Item = Joint> {
    let positions = edges.positions.iter().flatten();
    (edges.targets.iter().zip(&edges.sources).zip(positions)).map(
        |((&target, &source), &position)| Joint {
            target,
            source,
            origin: Origin::Drawn,
            position,
        },
    )
}

fn flipped(edges: &SampledEdges) -> impl Iterator<Item = Joint> {
    drawn(edges).map(|joint| Joint {
        target: joint.source,
        source: joint.target,
        origin: Origin::Twin,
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
pub fn stored_images(
    (original_type, originals): (&EdgeType, &SampledEdges),
    sieve: &Sieve,
    (sources, targets): (&[u32], Frontier),
) -> Vec<Joint> {
    let node = |joint: &Joint| sources[joint.source as usize];
    let mut wanted: Vec<Joint> = flipped(originals).collect();
    wanted.par_sort_unstable_by_key(|joint| (joint.target, node(joint), *joint));
    wanted.dedup_by_key(|joint| (joint.target, joint.source));
    let spans = sieve.spans(targets);
    let find = |wanted: &[Joint]| {
        let row = wanted[0].target as usize;
        let edges = sieve.in_edges(targets, row, spans[row]);
        let nodes: Vec<u32> = wanted.iter().map(node).collect();
        let mut found = Vec::new();
        sieve.edges.find_sources(edges.span, &nodes, |index, rank| {
            let position = edges.span.first + rank;
            let id = original_type.adjacency.edge(wanted[index].position).id;
            let origin = match sieve.edges.adjacency.edge(position).id == id {
                true => Origin::Twin,
                false => Origin::Parallel,
            };
            found.extend((edges.weight(rank) > 0.0).then_some(Joint {
                origin,
                position,
                ..wanted[index]
            }));
        });
        found
    };
    let by_target = wanted.par_chunk_by(|left, right| left.target == right.target);
    by_target.flat_map_iter(find).collect()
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
