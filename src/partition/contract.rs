//! Makes a graph of groups of another's nodes: a coarser level, or the subgraph of one block.

use std::io;

use rayon::prelude::*;

use super::Context;
use super::graph::{Chunk, CoarseGraph, Graph, Link};
use super::ratings::Ratings;

/// A round reads this many links, or this share of a graph that has far more.
const LINKS_PER_ROUND: u64 = 1 << 21;
const MOST_ROUNDS: u64 = 1 << 10;
const LINKS_PER_TASK: u64 = 1 << 15;

/// Nodes by their label.
#[derive(Debug)]
pub struct Groups {
    starts: Vec<u32>,
    nodes: Vec<u32>,
}

impl Groups {
    pub fn by_label(labels: &[u32], num_labels: u32) -> Self {
        let mut starts = vec![0; num_labels as usize + 2];
        (labels.iter()).for_each(|&label| starts[label as usize + 2] += 1);
        (1..starts.len()).for_each(|label| starts[label] += starts[label - 1]);
        let mut nodes = vec![0; labels.len()];
        for (node, &label) in (0..).zip(labels) {
            nodes[starts[label as usize + 1] as usize] = node;
            starts[label as usize + 1] += 1;
        }
        Self { starts, nodes }
    }

    /// They ascend.
    pub fn of(&self, label: u32) -> &[u32] {
        &self.nodes[self.starts[label as usize] as usize..self.starts[label as usize + 1] as usize]
    }

    /// For each node, its place in its own group.
    pub fn places(&self) -> Vec<u32> {
        let mut places = vec![0; self.nodes.len()];
        for label in 0..self.starts.len() as u32 - 2 {
            (self.of(label).iter().zip(0..))
                .for_each(|(&node, place)| places[node as usize] = place);
        }
        places
    }
}

/// `group_of` gives [`NO_LABEL`](super::ratings::NO_LABEL) for a node that is in none of the groups.
pub fn contract<'a>(
    graph: &dyn Graph,
    (count, members): (u32, impl Fn(u32) -> &'a [u32] + Sync),
    group_of: impl Fn(u32) -> u32 + Sync,
    context: Context,
) -> io::Result<CoarseGraph> {
    let (mut tasks, mut start, mut links) = (Vec::new(), 0, 0);
    for group in 0..count {
        links += members(group)
            .iter()
            .map(|&node| 1 + graph.degree(node))
            .sum::<u64>();
        if links >= LINKS_PER_TASK || group + 1 == count {
            tasks.push(start..group + 1);
            (start, links) = (group + 1, 0);
        }
    }
    let weight = |group| members(group).iter().map(|&node| graph.weight(node)).sum();
    let mut coarse = CoarseGraph {
        weights: (0..count).map(weight).collect(),
        ..CoarseGraph::default()
    };
    let per_round =
        (LINKS_PER_ROUND.max(graph.num_links() / MOST_ROUNDS) / LINKS_PER_TASK) as usize;
    for round in tasks.chunks(per_round) {
        context.check()?;
        let made = round.par_iter().map(|groups| {
            Ratings::with(|ratings| {
                let (mut degrees, mut links) = (Vec::new(), Vec::<Link>::new());
                for group in groups.clone() {
                    let (rated, before) = (
                        ratings.rate((graph, members(group)), count, &group_of),
                        links.len(),
                    );
                    links.extend(rated.iter().filter(|link| link[0] != group));
                    degrees.push((links.len() - before) as u32);
                }
                (degrees, links)
            })
        });
        let (degrees, links): (Vec<_>, Vec<_>) = made.unzip();
        let mut total = 0;
        for degree in degrees.into_iter().flatten() {
            coarse
                .places
                .push([coarse.chunks.len() as u32, total, degree]);
            total += degree;
        }
        coarse.num_links += u64::from(total);
        coarse.chunks.push(match tasks.len() <= per_round {
            true => Chunk::Small(links.concat()),
            false => {
                let mut chunk =
                    (context.resources.zeros)(u64::from(total) * size_of::<Link>() as u64)?;
                let mut rest = chunk.items_mut::<Link>();
                let parts =
                    Vec::from_iter(links.iter().filter_map(|of| rest.split_off_mut(..of.len())));
                (parts, links)
                    .into_par_iter()
                    .for_each(|(part, links)| part.copy_from_slice(&links));
                Chunk::Large(chunk)
            }
        });
    }
    Ok(coarse)
}
