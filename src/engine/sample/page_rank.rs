//! Each target's most important nodes by personalised PageRank, estimated by forward push (Andersen,
//! Chung and Lang, 2006).
//!
//! The push goes in rounds. In each, every node with enough residual keeps a share of it, and passes
//! the rest on along its in-edges. A node's rank is that share of all that it has received.

use rayon::prelude::*;

use super::hash_table::HashTable;
use super::stepping::{Stepper, Visits};
use super::{Fanout, SampleError};

/// Where edges are at other shards, this many targets share the calls of a round.
const TARGETS_PER_CALL: usize = 64;
/// Its entry and its slots, each in a list that may be half empty.
const REACHED_BYTES: u64 = 112;
const UNKNOWN: u64 = u64::MAX;

#[derive(Clone, Debug)]
pub struct PageRank {
    /// For each hop.
    pub top: Vec<Fanout>,
    pub alpha: f64,
    pub epsilon: f64,
    /// Those along which the rank flows.
    pub edge_types: Vec<usize>,
    /// The types of a ranked node and of its target, for all pairs that the edge types join, ascending.
    pub pairs: Vec<(usize, usize)>,
}

#[derive(Clone, Copy, Debug)]
pub struct Ranked {
    pub node_type: usize,
    pub node: u32,
    pub rank: f32,
}

struct Reached {
    node_type: u32,
    node: u32,
    /// The count of its eligible in-edges, once that is needed.
    degree: u64,
    residual: f64,
    received: f64,
}

/// The push from one target, which is the first node that it has reached.
struct Push {
    group: Option<u32>,
    /// By node type, each node's place in `reached`.
    places: Vec<HashTable>,
    reached: Vec<Reached>,
    /// Those whose residual has become large enough, as far as their degree is known.
    due: Vec<u32>,
}

/// A push's place among the pushes, and a node's place among those that it has reached.
type Entry = (usize, u32);

impl Reached {
    fn is_due(&self, epsilon: f64) -> bool {
        let degree = if self.degree == UNKNOWN {
            1
        } else {
            self.degree.max(1)
        };
        self.residual >= epsilon * degree as i64 as f64
    }
}

impl Push {
    /// The table of the node's type must have room.
    #[inline(always)]
    fn add(&mut self, (node_type, node): (usize, u32), amount: f64, epsilon: f64) {
        let place = self.places[node_type].row_or(node, self.reached.len() as u32);
        if place as usize == self.reached.len() {
            self.reached.push(Reached {
                node_type: node_type as u32,
                node,
                degree: UNKNOWN,
                residual: 0.0,
                received: 0.0,
            });
        }
        let reached = &mut self.reached[place as usize];
        let was_due = reached.is_due(epsilon);
        reached.residual += amount;
        reached.received += amount;
        if !was_due && reached.is_due(epsilon) {
            self.due.push(place);
        }
    }

    /// By node type and falling rank. Of equal ranks, the lower node comes first.
    fn top(&self, alpha: f64, top: Fanout) -> Vec<Ranked> {
        let all = self.reached[1..].iter().map(|of| {
            (
                of.node_type,
                !((alpha * of.received) as f32).to_bits(),
                of.node,
            )
        });
        let (mut all, mut chosen) = (Vec::from_iter(all), Vec::new());
        all.sort_by_key(|of| of.0);
        for of_type in all.chunk_by_mut(|left, right| left.0 == right.0) {
            let count = top.count(of_type.len() as u64) as usize;
            if count < of_type.len() {
                of_type.select_nth_unstable(count);
            }
            of_type[..count].sort_unstable();
            chosen.extend(
                of_type[..count]
                    .iter()
                    .map(|&(node_type, rank, node)| Ranked {
                        node_type: node_type as usize,
                        node,
                        rank: f32::from_bits(!rank),
                    }),
            );
        }
        chosen
    }
}

impl PageRank {
    /// The ranked nodes of each of these targets.
    pub(super) fn rank(
        &self,
        stepper: Stepper,
        (node_type, targets): (usize, &Visits),
        top: Fanout,
    ) -> Result<Vec<Vec<Ranked>>, SampleError> {
        let start = |&place: &usize| {
            let mut push = Push {
                group: targets.groups.get(place).copied(),
                places: (stepper
                    .graph
                    .node_types
                    .iter()
                    .map(|_| HashTable::default()))
                .collect(),
                reached: Vec::new(),
                due: Vec::new(),
            };
            push.places[node_type].make_room(1);
            push.add((node_type, targets.nodes[place]), 1.0, self.epsilon);
            push
        };
        let together = |places: &[usize]| {
            let mut pushes = Vec::from_iter(places.iter().map(start));
            self.push_all(stepper, &mut pushes)?;
            Ok(Vec::from_iter(
                pushes.iter().map(|push| push.top(self.alpha, top)),
            ))
        };
        let places = Vec::from_iter(0..targets.nodes.len());
        let ranked: Result<Vec<_>, SampleError> = match stepper.is_local() {
            true => places.par_chunks(1).map(together).collect(),
            false => places.chunks(TARGETS_PER_CALL).map(together).collect(),
        };
        Ok(ranked?.into_iter().flatten().collect())
    }

    fn push_all(&self, stepper: Stepper, pushes: &mut [Push]) -> Result<(), SampleError> {
        let mut reserved = 1 << 12;
        for round in 0.. {
            let mut due = Vec::new();
            for (index, push) in pushes.iter_mut().enumerate() {
                due.extend(push.due.drain(..).map(|place| (index, place)));
            }
            self.find_degrees(stepper, pushes, &due)?;
            // A target pushes once in any case, or a hub would have no neighbours.
            due.retain(|&(push, place)| {
                round == 0 || pushes[push].reached[place as usize].is_due(self.epsilon)
            });
            if due.is_empty() {
                break;
            }
            self.push_once(stepper, pushes, &due)?;
            let reached: u64 = pushes.iter().map(|push| push.reached.len() as u64).sum();
            if reached > reserved {
                reserved = 2 * reached;
                stepper.reserve_scratch(reserved * REACHED_BYTES)?;
            }
        }
        Ok(())
    }

    /// Those of the entries that are targets of the edge type, with their places among the entries.
    fn targets(
        stepper: Stepper,
        edge_type: usize,
        pushes: &[Push],
        entries: &[Entry],
    ) -> (Visits, Vec<usize>) {
        let (mut targets, mut places) = (Visits::default(), Vec::new());
        for (at, &(push, place)) in entries.iter().enumerate() {
            let reached = &pushes[push].reached[place as usize];
            if reached.node_type as usize == stepper.filters[edge_type].edges.target {
                targets.nodes.push(reached.node);
                targets.groups.extend(pushes[push].group);
                places.push(at);
            }
        }
        (targets, places)
    }

    /// Only eligible edges count, so that no edge of the future decides who pushes.
    fn find_degrees(
        &self,
        stepper: Stepper,
        pushes: &mut [Push],
        due: &[Entry],
    ) -> Result<(), SampleError> {
        let is_unknown =
            |&(push, place): &Entry| pushes[push].reached[place as usize].degree == UNKNOWN;
        let unknown = Vec::from_iter(due.iter().copied().filter(is_unknown));
        let mut degrees = vec![0; unknown.len()];
        for &edge_type in &self.edge_types {
            let (filter, (targets, places)) = (
                &stepper.filters[edge_type],
                Self::targets(stepper, edge_type, pushes, &unknown),
            );
            if places.is_empty() {
                continue;
            }
            let spans = match filter.passes_all() {
                true if stepper.is_local() => filter.spans(targets.frontier()),
                true if filter.clock().is_none() => {
                    filter.source.find_spans(filter.edges, &targets.nodes)?
                }
                _ => {
                    let (edges, _) = stepper.all(edge_type, targets.frontier())?;
                    (edges.targets.iter()).for_each(|&at| degrees[places[at as usize]] += 1);
                    continue;
                }
            };
            (places.into_iter().zip(spans)).for_each(|(at, span)| degrees[at] += span.degree);
        }
        for ((push, place), degree) in unknown.into_iter().zip(degrees) {
            pushes[push].reached[place as usize].degree = degree;
        }
        Ok(())
    }

    fn push_once(
        &self,
        stepper: Stepper,
        pushes: &mut [Push],
        due: &[Entry],
    ) -> Result<(), SampleError> {
        let (mut totals, mut lists) = (vec![0.0; due.len()], Vec::new());
        for &edge_type in &self.edge_types {
            let (targets, places) = Self::targets(stepper, edge_type, pushes, due);
            if !places.is_empty() {
                let (edges, weights) = stepper.all(edge_type, targets.frontier())?;
                for_each_run(&edges.targets, |at, run| {
                    totals[places[at]] += weights
                        .get(run.clone())
                        .map_or(run.len() as f64, |own| own.iter().sum());
                });
                lists.push((
                    stepper.filters[edge_type].edges.source,
                    places,
                    edges,
                    weights,
                ));
            }
        }
        let shares = Vec::from_iter(due.iter().zip(totals).map(|(&(push, place), total)| {
            (1.0 - self.alpha) * std::mem::take(&mut pushes[push].reached[place as usize].residual)
                / total
        }));
        for (node_type, places, edges, weights) in lists {
            for_each_run(&edges.targets, |at, run| {
                let (push, share) = (&mut pushes[due[places[at]].0], shares[places[at]]);
                push.places[node_type].make_room(run.len());
                for edge in run {
                    let amount = weights.get(edge).map_or(share, |weight| share * weight);
                    push.add((node_type, edges.sources[edge]), amount, self.epsilon);
                }
            });
        }
        Ok(())
    }
}

/// Visits each target with the places of its edges.
fn for_each_run(targets: &[u32], mut visit: impl FnMut(usize, std::ops::Range<usize>)) {
    let mut start = 0;
    for run in targets.chunk_by(u32::eq) {
        visit(run[0] as usize, start..start + run.len());
        start += run.len();
    }
}
