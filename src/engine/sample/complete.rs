//! The edges of induced and bidirectional batches, once the hops have found their nodes.

use hopfeed_store::{EdgeType, id_from_words};
use rayon::prelude::*;

use super::choose::{Choice, Chooser, HopRequest, Keep};
use super::filter::{EdgeFilter, Frontier, InEdges};
use super::relabel::Relabeller;
use super::strategy::{Picks, Scratch, Strategy};
use super::{SampleError, SampledEdges};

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

/// For a type whose ends are both these `rows`. An image has the id and the columns of its original.
pub fn own_images(edges: &SampledEdges, filter: &EdgeFilter, rows: Frontier) -> Vec<Joint> {
    let is_excluded = |joint: &Joint| {
        let excluded = filter.excluded_at(rows, joint.target as usize);
        excluded
            .binary_search(&rows.nodes[joint.source as usize])
            .is_ok()
    };
    flipped(edges).filter(|joint| !is_excluded(joint)).collect()
}

/// The eligible edges of the edge filter's type that run against the `originals` of another type.
/// Of parallel ones, that with its original's id is preferred.
pub fn stored_images(
    (original_type, originals): (&EdgeType, &SampledEdges),
    filter: &EdgeFilter,
    (sources, targets): (&[u32], Frontier),
    chooser: Chooser,
) -> Result<Vec<Joint>, SampleError> {
    let mut wanted: Vec<Joint> = flipped(originals).collect();
    wanted.par_sort_unstable();
    wanted.dedup_by_key(|joint| (joint.target, joint.source));
    let of_rows = |list: &[u32], row: fn(&Joint) -> u32| -> Vec<u32> {
        (wanted
            .iter()
            .filter_map(|joint| list.get(row(joint) as usize).copied()))
        .collect()
    };
    let adjacency = &original_type.adjacency;
    let id_words = filter
        .source
        .id_words(original_type, &positions_of(&wanted))?;
    let ids = id_words.chunks_exact(adjacency.id_dtype().size() / 4);
    let found = chooser.list(HopRequest {
        filter,
        frontier: Frontier {
            first_row: 0,
            nodes: &of_rows(targets.nodes, |joint| joint.target),
            groups: &of_rows(targets.groups, |joint| joint.target),
            keys: &[],
        },
        choice: Choice::From {
            sources: &of_rows(sources, |joint| joint.source),
            ids: &Vec::from_iter(ids.map(id_from_words)),
        },
        keep: Keep {
            ids: false,
            positions: true,
        },
    })?;
    let image = |(&index, &position): (&u32, &u64)| Joint {
        position,
        ..wanted[index as usize]
    };
    Ok((found
        .targets
        .iter()
        .zip(found.positions.iter().flatten())
        .map(image))
    .collect())
}

fn positions_of(joints: &[Joint]) -> Vec<u64> {
    joints.iter().map(|joint| joint.position).collect()
}

/// One edge for each pair of rows, by target and then by source.
pub fn coalesced(mut joints: Vec<Joint>, filter: &EdgeFilter) -> Result<SampledEdges, SampleError> {
    joints.par_sort_unstable();
    joints.dedup_by_key(|joint| (joint.target, joint.source));
    let (positions, config) = (positions_of(&joints), filter.config);
    let id_words = (config.keep_ids).then(|| filter.source.id_words(filter.edges, &positions));
    Ok(SampledEdges {
        sources: joints.iter().map(|joint| joint.source).collect(),
        targets: joints.iter().map(|joint| joint.target).collect(),
        id_words: id_words.transpose()?,
        positions: config.keep_positions.then_some(positions),
        ..SampledEdges::default()
    })
}
