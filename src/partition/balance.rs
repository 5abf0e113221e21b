//! Brings blocks within their bounds, by the moves that cut the fewest edges for their weight.

use rayon::prelude::*;

use super::blocks::Weights;
use super::graph::Graph;
use super::ratings::{NO_LABEL, Ratings, best, sum_of};

/// In the last, a node whose favourite block has been filled goes to any other.
const ROUNDS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum Aim {
    /// Heavy blocks give to those that have room.
    Drain,
    /// Light blocks take from those that can spare.
    Fill,
}

impl Aim {
    fn gives(self, weights: &Weights, label: u32, weight: u32) -> bool {
        let (label, now) = (label as usize, weights.now[label as usize]);
        match self {
            Self::Drain => now > weights.most[label],
            Self::Fill => now >= weights.least[label] + u64::from(weight),
        }
    }

    fn takes(self, weights: &Weights, label: u32, weight: u32) -> bool {
        let (label, now) = (label as usize, weights.now[label as usize]);
        now + u64::from(weight) <= weights.most[label]
            && (self == Self::Drain || now < weights.least[label])
    }

    fn is_met(self, weights: &Weights) -> bool {
        match self {
            Self::Drain => weights
                .now
                .iter()
                .zip(&weights.most)
                .all(|(now, most)| now <= most),
            Self::Fill => weights
                .now
                .iter()
                .zip(&weights.least)
                .all(|(now, least)| now >= least),
        }
    }
}

/// It always succeeds where every node has the weight 1.
pub fn balance(graph: &dyn Graph, labels: &mut [u32], weights: &mut Weights) {
    for aim in [Aim::Drain, Aim::Fill] {
        for round in 1..=ROUNDS {
            if !aim.is_met(weights) {
                let moves = candidates(graph, labels, weights, aim);
                commit(graph, (labels, weights), aim, moves, round == ROUNDS);
            }
        }
    }
}

/// The best first: each has a rank, a node, and a block that it has links to, if any takes it.
fn candidates(graph: &dyn Graph, labels: &[u32], weights: &Weights, aim: Aim) -> Vec<[u32; 3]> {
    let (each, num_labels) = (graph.nodes_per_task(), weights.now.len() as u32);
    let tasks = labels
        .par_chunks(each)
        .enumerate()
        .flat_map_iter(|(task, own)| {
            let nodes = ((task * each) as u32..).zip(own.iter().copied());
            Ratings::with(|ratings| {
                let giving =
                    nodes.filter(|&(node, own)| aim.gives(weights, own, graph.weight(node)));
                Vec::from_iter(giving.map(|(node, own)| {
                    let (rated, weight) = (
                        ratings.rate((graph, &[node]), num_labels, |other| labels[other as usize]),
                        graph.weight(node),
                    );
                    let found = best(rated, node, |label| {
                        label != own && aim.takes(weights, label, weight)
                    });
                    let [label, sum] = found.unwrap_or([NO_LABEL, 0]);
                    let loss =
                        (i64::from(sum_of(rated, own)) - i64::from(sum)) as f32 / weight as f32;
                    let rank = if loss < 0.0 {
                        !loss.to_bits()
                    } else {
                        loss.to_bits() | 1 << 31
                    };
                    [rank, node, label]
                }))
            })
        });
    let mut moves: Vec<_> = tasks.collect();
    moves.par_sort_unstable_by_key(|&[rank, node, _]| u64::from(rank) << 32 | u64::from(node));
    moves
}

fn commit(
    graph: &dyn Graph,
    (labels, weights): (&mut [u32], &mut Weights),
    aim: Aim,
    moves: Vec<[u32; 3]>,
    is_last: bool,
) {
    let mut open =
        Vec::from_iter((0..weights.now.len() as u32).filter(|&label| aim.takes(weights, label, 1)));
    // The block that lacks most comes last, and is filled first.
    open.sort_by_key(|&label| {
        weights.least[label as usize] as i64 - weights.now[label as usize] as i64
    });
    for [_, node, mut label] in moves {
        let (own, weight) = (labels[node as usize], graph.weight(node));
        if !aim.gives(weights, own, weight) {
            continue;
        }
        if label == NO_LABEL || is_last && !aim.takes(weights, label, weight) {
            while open
                .pop_if(|label| !aim.takes(weights, *label, 1))
                .is_some()
            {}
            let mut fitting = open
                .iter()
                .rev()
                .take(8)
                .filter(|&&label| aim.takes(weights, label, weight));
            label = fitting.next().copied().unwrap_or(own);
        }
        if label != own && aim.takes(weights, label, weight) {
            weights.shift(weight, own, label);
            labels[node as usize] = label;
        }
    }
}
