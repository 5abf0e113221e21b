//! Random walks: uniform or by weight, along a metapath, and with node2vec's bias (Grover and
//! Leskovec, 2016).
//!
//! A step waits for two cache misses, so many walks take each step together, as one hop. A draw is
//! keyed by its walk and its step, so the walks may be grouped in any way.

use hopfeed_store::Store;
use rayon::prelude::*;

use super::choose::{Choice, Keep};
use super::stepping::{Stepper, Visits};
use super::{Fanout, Key, SampleError};
use crate::index::RunningSums;

/// No node has this number.
pub const DEAD_END: u32 = u32::MAX;
/// Enough for their misses to overlap, and few enough for their rows to stay in the cache.
const WALKS_PER_TASK: (usize, usize) = (128, 2048);
/// A biased step tries this many candidates in each round, and then weighs all of its node's edges.
const TRIES: [u64; 6] = [1, 2, 4, 8, 16, 32];
const NODES_WEIGHED_AT_ONCE: usize = 32;

#[derive(Clone, Debug)]
pub struct Walks {
    pub edge_types: Vec<usize>,
    pub takes_any_type: bool,
    pub steps: usize,
    pub per_seed: u64,
    pub stays: bool,
    pub bias: Option<Bias>,
    pub negatives: u64,
}

/// The factors of a step's weight. That of a step to a neighbour of the node before is 1.
#[derive(Clone, Copy, Debug)]
pub struct Bias {
    pub back: f64,
    pub away: f64,
}

impl Walks {
    /// The type of a walk's node after this many steps.
    pub fn node_type(&self, store: &Store, steps: usize) -> usize {
        match steps.checked_sub(1) {
            None => store.edge_types[self.edge_types[0]].target,
            Some(step) => store.edge_types[self.edge_types[step % self.edge_types.len()]].source,
        }
    }

    /// The nodes on all walks from this many seeds, with those on the negative ones.
    pub fn num_visits(&self, seeds: u64) -> u64 {
        [self.per_seed, self.steps as u64 + 1, self.negatives + 1]
            .into_iter()
            .fold(seeds, u64::saturating_mul)
    }

    /// A row for each walk. In a disjoint batch, seed `n` is group `n`.
    pub(super) fn walk(
        &self,
        stepper: Stepper,
        (seeds, is_disjoint): (&[u32], bool),
        key: Key,
    ) -> Result<Vec<u32>, SampleError> {
        let (count, width) = (seeds.len() * self.per_seed as usize, self.steps + 1);
        let mut rows = vec![DEAD_END; count * width];
        let each = match stepper.is_local() {
            true => (count.div_ceil(rayon::current_num_threads()))
                .clamp(WALKS_PER_TASK.0, WALKS_PER_TASK.1),
            false => count.max(1),
        };
        rows.par_chunks_mut(each * width)
            .enumerate()
            .try_for_each(|(task, rows)| {
                let walks = (task * each) as u32..(task * each + rows.len() / width) as u32;
                let seed_of = |walk: u32| walk % seeds.len() as u32;
                let walkers = Visits {
                    nodes: walks
                        .clone()
                        .map(|walk| seeds[seed_of(walk) as usize])
                        .collect(),
                    groups: walks.clone().filter(|_| is_disjoint).map(seed_of).collect(),
                    keys: walks.collect(),
                };
                self.walk_together(stepper, walkers, key, rows)
            })?;
        Ok(rows)
    }

    /// Row `n` starts at seed `n` modulo their count.
    pub(super) fn negative_walks(&self, store: &Store, seeds: &[u32], key: Key) -> Vec<u32> {
        let counts =
            (0..=self.steps).map(|steps| store.node_types[self.node_type(store, steps)].count);
        let counts = Vec::from_iter(counts);
        let mut rows =
            vec![0; seeds.len() * (self.per_seed * self.negatives) as usize * counts.len()];
        let walks = rows
            .par_chunks_mut(counts.len())
            .with_min_len(WALKS_PER_TASK.1);
        walks.enumerate().for_each(|(walk, row)| {
            let key = key.with(walk as u64);
            for ((node, &count), step) in row.iter_mut().zip(&counts).zip(0..) {
                *node = if count > 0 {
                    key.with(step).below(count.into()) as u32
                } else {
                    DEAD_END
                };
            }
            row[0] = seeds[walk % seeds.len()];
        });
        rows
    }

    fn walk_together(
        &self,
        stepper: Stepper,
        mut walkers: Visits,
        key: Key,
        rows: &mut [u32],
    ) -> Result<(), SampleError> {
        let (width, first) = (self.steps + 1, walkers.keys[0]);
        let row = |walk: u32| (walk - first) as usize * width;
        (walkers.keys.iter().zip(&walkers.nodes)).for_each(|(&walk, &node)| rows[row(walk)] = node);
        for step in 0..self.steps {
            let key = key.with(step as u64);
            let next = match self.bias.filter(|_| step > 0) {
                None => self.step(stepper, &walkers, step, key)?,
                Some(bias) => {
                    let before =
                        Vec::from_iter(walkers.keys.iter().map(|&walk| rows[row(walk) + step - 1]));
                    bias.step((stepper, self.edge_types[0]), (&walkers, &before), key)?
                }
            };
            for ((&walk, &node), &to) in walkers.keys.iter().zip(&walkers.nodes).zip(&next) {
                rows[row(walk) + step + 1] = to;
                if to == DEAD_END && self.stays {
                    rows[row(walk) + step + 1..row(walk) + width].fill(node);
                }
            }
            walkers.nodes = next;
            if walkers.nodes.contains(&DEAD_END) {
                walkers = walkers.at(&places_where(&walkers.nodes, |node| node != DEAD_END));
            }
            if walkers.nodes.is_empty() {
                break;
            }
        }
        Ok(())
    }

    /// Each walker's next node.
    fn step(
        &self,
        stepper: Stepper,
        walkers: &Visits,
        step: usize,
        key: Key,
    ) -> Result<Vec<u32>, SampleError> {
        let along = |edge_type: usize, walkers: &Visits| {
            let drawn = stepper.draw(
                edge_type,
                walkers.frontier(),
                (Fanout::WithReplacement(1), key.with(0)),
            )?;
            if drawn.sources.len() == walkers.nodes.len() {
                return Ok(drawn.sources);
            }
            let mut next = vec![DEAD_END; walkers.nodes.len()];
            (drawn.targets.into_iter().zip(drawn.sources))
                .for_each(|(at, node)| next[at as usize] = node);
            Ok::<_, SampleError>(next)
        };
        let count = self.edge_types.len();
        if !self.takes_any_type {
            return along(self.edge_types[step % count], walkers);
        }
        let mut next = vec![DEAD_END; walkers.nodes.len()];
        for (&edge_type, turn) in self.edge_types.iter().zip(0..) {
            let places = places_where(&walkers.keys, |walk| {
                key.with(1).with(walk.into()).below(count as u64) == turn
            });
            let found = along(edge_type, &walkers.at(&places))?;
            (places.into_iter().zip(found)).for_each(|(at, node)| next[at as usize] = node);
        }
        Ok(next)
    }
}

impl Bias {
    /// A candidate is drawn as for a plain step, and kept with a chance of its factor over the highest.
    fn step(
        self,
        along @ (stepper, edge_type): (Stepper, usize),
        (walkers, before): (&Visits, &[u32]),
        key: Key,
    ) -> Result<Vec<u32>, SampleError> {
        let (mut next, highest) = (
            vec![DEAD_END; before.len()],
            self.back.max(self.away).max(1.0),
        );
        let mut open = Vec::from_iter(0..before.len() as u32);
        for (tries, round) in TRIES.into_iter().zip(0..) {
            if open.is_empty() {
                break;
            }
            let draw = (Fanout::WithReplacement(tries), key.with(2 * round));
            let drawn = stepper.draw(edge_type, walkers.at(&open).frontier(), draw)?;
            let places = Vec::from_iter(drawn.targets.iter().map(|&at| open[at as usize]));
            let bars =
                Vec::from_iter(places.iter().zip((0..tries).cycle()).map(|(&at, attempt)| {
                    key.with(2 * round + 1)
                        .with(walkers.keys[at as usize].into())
                        .with(attempt)
                        .unit()
                        * highest
                }));
            let is_in_doubt =
                |candidate: usize| (bars[candidate] < 1.0) != (bars[candidate] < self.away);
            let factors = self.factors(
                along,
                (walkers, before),
                (&places, &drawn.sources),
                is_in_doubt,
            )?;
            for candidate in (0..places.len()).rev().filter(|&at| bars[at] < factors[at]) {
                next[places[candidate] as usize] = drawn.sources[candidate];
            }
            open = places;
            open.dedup();
            open.retain(|&at| next[at as usize] == DEAD_END);
        }
        for open in open.chunks(NODES_WEIGHED_AT_ONCE) {
            let (all, weights) = stepper.all(edge_type, walkers.at(open).frontier())?;
            let places = Vec::from_iter(all.targets.iter().map(|&at| open[at as usize]));
            let mut factors =
                self.factors(along, (walkers, before), (&places, &all.sources), |_| true)?;
            (factors.iter_mut().zip(weights)).for_each(|(factor, weight)| *factor *= weight);
            let mut first = 0;
            for own in places.chunk_by(u32::eq) {
                let (at, sums) = (
                    own[0] as usize,
                    RunningSums::of(factors[first..][..own.len()].into()),
                );
                let share = key
                    .with(2 * TRIES.len() as u64)
                    .with(walkers.keys[at].into())
                    .unit();
                next[at] = all.sources[first + sums.item_at(share, own.len() as u64) as usize];
                first += own.len();
            }
        }
        Ok(next)
    }

    /// For each candidate of the walker at its place. Only those in doubt are looked up, and the others
    /// count as leading away.
    fn factors(
        self,
        (stepper, edge_type): (Stepper, usize),
        (walkers, before): (&Visits, &[u32]),
        (places, candidates): (&[u32], &[u32]),
        is_in_doubt: impl Fn(usize) -> bool,
    ) -> Result<Vec<f64>, SampleError> {
        let (mut factors, mut looked_up) = (vec![self.away; places.len()], Vec::new());
        for (candidate, (&at, &node)) in places.iter().zip(candidates).enumerate() {
            if node == before[at as usize] {
                factors[candidate] = self.back;
            } else if self.away != 1.0 && is_in_doubt(candidate) {
                looked_up.push(candidate);
            }
        }
        if looked_up.is_empty() {
            return Ok(factors);
        }
        let of_walkers = Vec::from_iter(looked_up.iter().map(|&candidate| places[candidate]));
        let targets = Visits {
            nodes: looked_up
                .iter()
                .map(|&candidate| candidates[candidate])
                .collect(),
            ..walkers.at(&of_walkers)
        };
        let sources = &Vec::from_iter(of_walkers.iter().map(|&at| before[at as usize]));
        let joining = (Choice::From { sources, ids: &[] }, Keep::default());
        for found in stepper
            .list(edge_type, targets.frontier(), joining)?
            .targets
        {
            factors[looked_up[found as usize]] = 1.0;
        }
        Ok(factors)
    }
}

fn places_where(values: &[u32], holds: impl Fn(u32) -> bool) -> Vec<u32> {
    (0..)
        .zip(values)
        .filter(|of| holds(*of.1))
        .map(|of| of.0)
        .collect()
}
