//! The mirror images of a bidirectional batch's edges.

use hopfeed_store::{EdgeType, id_from_words};
use rayon::prelude::*;

use super::choose::{Choice, Chooser, HopRequest, Keep};
use super::filter::{EdgeFilter, Frontier};
use super::{SampleError, SampledEdges};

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
