//! Draws links that are presumed not to exist, to train against those that do.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use foldhash::HashSet;
use rayon::prelude::*;

use super::{Key, Permutation, SampleError};
use crate::index::{RunningSums, TimeOrder};
use crate::store::{Column, EdgeType, Number};

/// After this many real edges in a row, a strict negative is searched for instead.
const TRIES: u64 = 256;
const NEGATIVES_PER_TASK: usize = 2048;

type Link = (u32, u32);

#[derive(Clone, Debug)]
pub struct Negatives {
    pub amount: f64,
    /// `None` keeps each positive's source, which makes triplets.
    pub sources: Option<NodePool>,
    pub targets: NodePool,
    /// No negative is an edge of the links' type, or a positive of the batch.
    pub strict: bool,
}

/// The nodes that one end is drawn from. Its **items** count them by time, or else by number.
#[derive(Clone, Debug)]
pub struct NodePool {
    pub count: u32,
    pub by_time: Option<(Arc<Column>, Arc<TimeOrder>)>,
    /// By item.
    pub weights: Option<Arc<RunningSums>>,
}

impl NodePool {
    /// How many items exist at this time. Where none that can be drawn does, the earliest stands in.
    fn reach(&self, time: Option<Number>) -> u64 {
        let (Some((times, order)), Some(time)) = (&self.by_time, time) else {
            return self.count.into();
        };
        let earliest = self.weights.as_ref().map_or(0, |sums| sums.item_at(0.0, 0));
        u64::from(order.count_until(times, time)).max(earliest + 1)
    }

    fn node(&self, item: u64) -> u32 {
        (self.by_time.as_ref()).map_or(item as u32, |(_, order)| order.nodes[item as usize])
    }

    fn weight(&self, item: u64) -> f64 {
        self.weights.as_ref().map_or(1.0, |sums| sums.weight(item))
    }

    fn draw(&self, key: Key, reach: u64) -> u32 {
        self.node(match &self.weights {
            None => key.below(reach),
            Some(sums) => sums.item_at(key.unit(), reach),
        })
    }
}

impl Negatives {
    pub fn count(&self, positives: u64) -> u64 {
        (positives as f64 * self.amount).ceil() as u64
    }

    /// Negative `n` belongs to positive `n` modulo their count. `times` has one for each, or none.
    pub fn draw(
        &self,
        edges: &EdgeType,
        (positives, times): (&[Link], &[Number]),
        key: Key,
        cancelled: &AtomicBool,
    ) -> Result<Vec<Link>, SampleError> {
        let search = Search {
            negatives: self,
            edges,
            positives: (positives.iter().copied().filter(|_| self.strict)).collect(),
            cancelled,
        };
        (0..self.count(positives.len() as u64) as usize)
            .into_par_iter()
            .with_min_len(NEGATIVES_PER_TASK)
            .map_init(HashSet::default, |saturated, index| {
                let own = index % positives.len();
                let (source, time) = (positives[own].0, times.get(own).copied());
                search.negative(key.with(index as u64), source, time, saturated)
            })
            .collect()
    }
}

struct Search<'a> {
    negatives: &'a Negatives,
    edges: &'a EdgeType,
    positives: HashSet<Link>,
    cancelled: &'a AtomicBool,
}

impl Search<'_> {
    fn is_real(&self, link @ (source, target): Link) -> bool {
        let mut is_edge = self.positives.contains(&link);
        let span = self.edges.adjacency.span(target);
        (self.edges).find_sources(span, &[source], |_, _| is_edge = true);
        is_edge
    }

    /// `saturated` remembers the sources that are joined to all targets within a reach.
    fn negative(
        &self,
        key: Key,
        own_source: u32,
        time: Option<Number>,
        saturated: &mut HashSet<(u32, u64)>,
    ) -> Result<Link, SampleError> {
        let Negatives {
            sources, targets, ..
        } = self.negatives;
        let sources = sources.as_ref().map(|pool| (pool, pool.reach(time)));
        let reach = targets.reach(time);
        for attempt in 0..TRIES {
            let source = sources.map(|(pool, reach)| pool.draw(key.with(2 * attempt), reach));
            let target = targets.draw(key.with(2 * attempt + 1), reach);
            let link = (source.unwrap_or(own_source), target);
            if !self.negatives.strict || !self.is_real(link) {
                return Ok(link);
            }
        }

        let key = key.with(2 * TRIES);
        let Some((pool, sources)) = sources else {
            let target = self.free_target(key, own_source, reach)?;
            let source = Some(own_source);
            return (source.zip(target)).ok_or(SampleError::NoNegative {
                source_node: source,
            });
        };
        let order = Permutation::new(key, sources);
        for item in (0..sources).map(|place| order.at(place)) {
            let source = pool.node(item);
            if pool.weight(item) > 0.0 && !saturated.contains(&(source, reach)) {
                if let Some(target) = self.free_target(key, source, reach)? {
                    return Ok((source, target));
                }
                saturated.insert((source, reach));
            }
        }
        Err(SampleError::NoNegative { source_node: None })
    }

    fn free_target(&self, key: Key, source: u32, reach: u64) -> Result<Option<u32>, SampleError> {
        SampleError::unless_cancelled(self.cancelled)?;
        let pool = &self.negatives.targets;
        let free: Vec<u64> = (0..reach)
            .filter(|&item| pool.weight(item) > 0.0 && !self.is_real((source, pool.node(item))))
            .collect();
        let sums = RunningSums::of(free.iter().map(|&item| pool.weight(item)));
        let drawn = sums.item_at(key.unit(), free.len() as u64);
        Ok(free.get(drawn as usize).map(|&item| pool.node(item)))
    }
}
