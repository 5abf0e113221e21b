//! Lowers the cut as Jet does (Gilbert and others, 2024).
//!
//! Nodes move without regard to balance, even at a small loss, which lets whole groups cross. A move
//! is kept if it still gains once all better moves are made. Then the blocks are balanced again. The
//! best state on the way is the result.

use std::io;

use rayon::prelude::*;

use super::Context;
use super::balance::balance;
use super::blocks::{Blocks, Weights};
use super::graph::Graph;
use super::ratings::{NO_LABEL, Ratings, best, sum_of};

/// The block that a node would move to, and what it would gain.
type Move = (u32, i32);

pub fn refine(
    graph: &dyn Graph,
    blocks: &mut Blocks,
    is_finest: bool,
    context: Context,
) -> io::Result<()> {
    let mut weights = blocks.weights(graph);
    improve(
        graph,
        (&mut blocks.labels, &mut weights),
        is_finest,
        context,
    )
    .map(drop)
}

/// Returns the weight outside the bounds, and twice the cut.
pub fn improve(
    graph: &dyn Graph,
    (labels, weights): (&mut Vec<u32>, &mut Weights),
    is_finest: bool,
    context: Context,
) -> io::Result<(u64, u64)> {
    // A round that lowers the cut by less than this share counts as idle.
    let (most_idle, divisor) = if context.is_thorough {
        (8, 1000)
    } else {
        (2, 100)
    };
    let quarters_lost = if is_finest { 1 } else { 2 };
    balance(graph, labels, weights);
    let (mut best, mut lowest) = ((labels.clone(), weights.clone()), (u64::MAX, u64::MAX));
    let (mut moves, mut idle) = (vec![(NO_LABEL, 0); labels.len()], 0);
    for round in 0.. {
        context.check()?;
        let cut = propose(
            graph,
            (labels, weights),
            &mut moves,
            (quarters_lost, context.with(round)),
        );
        let found = (weights.excess(), cut);
        idle = if found < (lowest.0, lowest.1 - lowest.1 / divisor) {
            0
        } else {
            idle + 1
        };
        if found < lowest {
            lowest = found;
            best.0.clone_from(labels);
            best.1.clone_from(weights);
        }
        if idle == most_idle || cut == 0 {
            break;
        }
        let kept = confirmed(graph, labels, &moves);
        moves.fill((NO_LABEL, 0));
        for &node in &kept.iter().map(|of| of.0).collect::<Vec<_>>() {
            // A node that has just moved sits out a round, or it would swing back and forth.
            moves[node as usize].0 = 0;
        }
        for (node, label) in kept {
            weights.shift(graph.weight(node), labels[node as usize], label);
            labels[node as usize] = label;
        }
        balance(graph, labels, weights);
    }
    (*labels, *weights) = best;
    Ok(lowest)
}

/// Returns twice the cut. A node whose entry has a block on the way in gets no move.
fn propose(
    graph: &dyn Graph,
    (labels, weights): (&[u32], &Weights),
    moves: &mut [Move],
    (quarters_lost, context): (i64, Context),
) -> u64 {
    let (each, num_labels) = (graph.nodes_per_task(), weights.now.len() as u32);
    let tasks = moves.par_chunks_mut(each).enumerate().map(|(task, moves)| {
        Ratings::with(|ratings| {
            let mut cut = 0;
            for (node, wanted) in ((task * each) as u32..).zip(moves) {
                let rated =
                    ratings.rate((graph, &[node]), num_labels, |other| labels[other as usize]);
                let (own, salt) = (
                    labels[node as usize],
                    context.key.with(node.into()).bits() as u32,
                );
                let inside = i64::from(sum_of(rated, own));
                cut += rated.iter().map(|link| u64::from(link[1])).sum::<u64>() - inside as u64;
                let found =
                    best(rated, salt, |label| label != own).filter(|_| wanted.0 == NO_LABEL);
                *wanted = (found.map(|[label, sum]| (label, i64::from(sum) - inside)))
                    .filter(|&(_, gain)| gain >= 0 || -4 * gain < quarters_lost * inside)
                    .map_or((NO_LABEL, 0), |(label, gain)| {
                        (label, gain.clamp(i32::MIN.into(), i32::MAX.into()) as i32)
                    });
            }
            cut
        })
    });
    tasks.sum()
}

/// The nodes that lose nothing by their move once the better moves are made, with their blocks.
fn confirmed(graph: &dyn Graph, labels: &[u32], moves: &[Move]) -> Vec<(u32, u32)> {
    let each = graph.nodes_per_task();
    let tasks = moves
        .par_chunks(each)
        .enumerate()
        .flat_map_iter(|(task, own)| {
            let mut buffer = Vec::new();
            let moving = ((task * each) as u32..)
                .zip(own)
                .filter(|of| of.1.0 != NO_LABEL);
            moving.filter_map(move |(node, &(to, gain))| {
                let from = labels[node as usize];
                let change = graph
                    .links(node, &mut buffer)
                    .iter()
                    .map(|&[other, weight]| {
                        let (theirs, their_gain) = moves[other as usize];
                        let moves_first =
                            (theirs != NO_LABEL) & ((their_gain, node) > (gain, other));
                        let label = if moves_first {
                            theirs
                        } else {
                            labels[other as usize]
                        };
                        i64::from(weight) * (i64::from(label == to) - i64::from(label == from))
                    });
                (change.sum::<i64>() >= 0).then_some((node, to))
            })
        });
    tasks.collect()
}
