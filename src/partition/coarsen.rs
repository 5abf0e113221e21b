//! Coarser and coarser graphs, by label propagation with a cap on a cluster's weight.

use std::io;

use foldhash::HashMap;
use rayon::prelude::*;

use super::Context;
use super::contract::{Groups, contract};
use super::graph::{CoarseGraph, Graph};
use super::ratings::{NO_LABEL, Ratings, best, sum_of};

const ROUNDS: u64 = 3;
/// The nodes of a batch do not see each other's moves.
const BATCHES_PER_ROUND: usize = 128;
/// This many nodes in a row keep their order, so that their links are read in order.
const NODES_PER_RUN: u32 = 16;

pub struct Hierarchy<'a> {
    finest: &'a dyn Graph,
    /// Each with the node in it of each node of the level before.
    levels: Vec<(CoarseGraph, Vec<u32>)>,
}

impl<'a> Hierarchy<'a> {
    /// It ends with at most `enough` nodes, or where no more merge. `cap` is given a level's count.
    pub fn new(
        finest: &'a dyn Graph,
        enough: u32,
        cap: impl Fn(u32) -> u32,
        context: Context,
    ) -> io::Result<Self> {
        let mut hierarchy = Self {
            finest,
            levels: Vec::new(),
        };
        loop {
            let (graph, context) = (hierarchy.coarsest(), context.with(hierarchy.depth() as u64));
            let nodes = graph.num_nodes();
            if nodes <= enough || cap(nodes) < 2 {
                return Ok(hierarchy);
            }
            let (labels, count) = Clusters::find(graph, cap(nodes), context)?;
            if count >= nodes - nodes / 10 {
                return Ok(hierarchy);
            }
            let groups = Groups::by_label(&labels, count);
            let coarse = contract(
                graph,
                (count, |group| groups.of(group)),
                |node| labels[node as usize],
                context,
            )?;
            hierarchy.levels.push((coarse, labels));
        }
    }

    pub fn depth(&self) -> usize {
        self.levels.len()
    }

    pub fn coarsest(&self) -> &dyn Graph {
        self.levels.last().map_or(self.finest, |level| &level.0)
    }

    /// Drops the coarsest level, and passes its labels on to the next. False if there was none.
    pub fn uncoarsen(&mut self, labels: &mut Vec<u32>) -> bool {
        let Some((_, mut finer)) = self.levels.pop() else {
            return false;
        };
        (finer.iter_mut()).for_each(|node| *node = labels[*node as usize]);
        *labels = finer;
        true
    }
}

struct Clusters<'a> {
    graph: &'a dyn Graph,
    cap: u32,
    labels: Vec<u32>,
    /// By label.
    weights: Vec<u32>,
}

impl<'a> Clusters<'a> {
    /// Each node's cluster, counted from 0, and the count of clusters.
    fn find(graph: &'a dyn Graph, cap: u32, context: Context) -> io::Result<(Vec<u32>, u32)> {
        let nodes = 0..graph.num_nodes();
        let mut clusters = Self {
            graph,
            cap,
            labels: nodes.clone().collect(),
            weights: nodes.clone().map(|node| graph.weight(node)).collect(),
        };
        // Nodes of low degree go first, so that a hub finds clusters to choose among.
        let rank = |node: u32| {
            let run = context.key.with((node / NODES_PER_RUN).into()).bits();
            u64::from((graph.degree(node) + 1).ilog2()) << 58 | run >> 38 << 32 | u64::from(node)
        };
        let mut order = Vec::from_iter(nodes.map(rank));
        order.par_sort_unstable();
        let order = Vec::from_iter(order.into_iter().map(|rank| rank as u32));
        for round in 0..ROUNDS {
            let mut moved = 0;
            for batch in order.chunks(order.len().div_ceil(BATCHES_PER_ROUND)) {
                context.check()?;
                moved += clusters.propagate(batch, context.with(round));
            }
            if moved <= order.len() / 50 {
                break;
            }
        }
        drop(order);
        clusters.join_singletons();
        let Self {
            mut labels,
            weights: mut numbers,
            ..
        } = clusters;
        let mut count = 0;
        for number in &mut numbers {
            (*number, count) = (count, count + u32::from(*number > 0));
        }
        (labels.iter_mut()).for_each(|label| *label = numbers[*label as usize]);
        Ok((labels, count))
    }

    fn has_room(&self, label: u32, weight: u32) -> bool {
        self.weights[label as usize].saturating_add(weight) <= self.cap
    }

    fn join(&mut self, node: u32, label: u32) {
        let (weight, own) = (self.graph.weight(node), &mut self.labels[node as usize]);
        self.weights[*own as usize] -= weight;
        self.weights[label as usize] += weight;
        *own = label;
    }

    /// What `choose` makes of the sums of each node's links by cluster.
    fn rate(
        &self,
        nodes: &[u32],
        choose: impl Fn(u32, &[[u32; 2]]) -> Option<[u32; 2]> + Sync,
    ) -> Vec<u32> {
        let mut chosen = vec![NO_LABEL; nodes.len()];
        let (graph, each) = (self.graph, self.graph.nodes_per_task());
        (chosen.par_chunks_mut(each).zip(nodes.par_chunks(each))).for_each(|(chosen, nodes)| {
            Ratings::with(|ratings| {
                for (label, &node) in chosen.iter_mut().zip(nodes) {
                    let rated = ratings.rate((graph, &[node]), graph.num_nodes(), |other| {
                        self.labels[other as usize]
                    });
                    *label = choose(node, rated).map_or(NO_LABEL, |link| link[0]);
                }
            })
        });
        chosen
    }

    /// Returns how many of the nodes have moved.
    fn propagate(&mut self, nodes: &[u32], context: Context) -> usize {
        let wanted = self.rate(nodes, |node, rated| {
            let (own, weight) = (self.labels[node as usize], self.graph.weight(node));
            let salt = context.key.with(node.into()).bits() as u32;
            let found = best(rated, salt, |label| {
                label != own && self.has_room(label, weight)
            });
            found.filter(|link| link[1] >= sum_of(rated, own))
        });
        let mut moved = 0;
        for (&node, label) in nodes.iter().zip(wanted).filter(|of| of.1 != NO_LABEL) {
            // A cluster is empty if its only node has just left, perhaps for this very one.
            if self.weights[label as usize] > 0 && self.has_room(label, self.graph.weight(node)) {
                self.join(node, label);
                moved += 1;
            }
        }
        moved
    }

    /// The leaves of a full hub, and nodes without edges, would keep a level from shrinking. So those
    /// that would have joined the same cluster join each other.
    fn join_singletons(&mut self) {
        let count = self.graph.num_nodes();
        if self.weights.iter().filter(|&&weight| weight > 0).count() <= count as usize / 2 {
            return;
        }
        let is_alone = |&node: &u32| {
            self.weights[self.labels[node as usize] as usize] == self.graph.weight(node)
        };
        let alone = Vec::from_iter((0..count).filter(is_alone));
        let favourites = self.rate(&alone, |_, rated| best(rated, 0, |_| true));
        let mut open = HashMap::<u32, u32>::default();
        for (node, favourite) in alone.into_iter().zip(favourites) {
            match open.get(&favourite) {
                Some(&label) if self.has_room(label, self.graph.weight(node)) => {
                    self.join(node, label)
                }
                _ => _ = open.insert(favourite, self.labels[node as usize]),
            }
        }
    }
}
