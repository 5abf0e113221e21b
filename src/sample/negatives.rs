//! Draws links that are presumed not to exist, to train against those that do.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use super::{Key, Permutation, SampleError};
use crate::index::{BySource, RunningSums, TimeOrder};
use crate::store::{Column, EdgeType, Number};

/// After this many real edges in a row, a strict negative is searched for instead.
const TRIES: u64 = 256;
const NEGATIVES_PER_TASK: usize = 2048;
/// A task forgets the free targets that it has listed once they are this many.
const MOST_REMEMBERED: usize = 1 << 20;

type Link = (u32, u32);

#[derive(Clone, Debug)]
pub struct Negatives {
    pub amount: f64,
    /// `None` keeps each positive's source, which makes triplets.
    pub sources: Option<NodePool>,
    pub targets: NodePool,
    /// With it, no negative is an edge of the links' type, or a positive of the batch.
    pub strict: Option<BySource>,
}

/// The nodes that one end is drawn from. Its **items** count them by time, or else by number.
#[derive(Clone, Debug)]
pub struct NodePool {
    pub count: u32,
    pub by_time: Option<(Arc<Column>, Arc<TimeOrder>)>,
    /// The sums are by item.
    pub weights: Option<(Arc<Column>, Arc<RunningSums>)>,
}

impl NodePool {
    /// How many items exist at this time. Where none that can be drawn does, the earliest stands in.
    fn reach(&self, time: Option<Number>) -> u64 {
        let (Some((times, order)), Some(time)) = (&self.by_time, time) else {
            return self.count.into();
        };
        let earliest = self
            .weights
            .as_ref()
            .map_or(0, |(_, sums)| sums.item_at(0.0, 0));
        u64::from(order.count_until(times, time)).max(earliest + 1)
    }

    fn node(&self, item: u64) -> u32 {
        (self.by_time.as_ref()).map_or(item as u32, |(_, order)| order.nodes[item as usize])
    }

    fn weight(&self, item: u64) -> f64 {
        (self.weights.as_ref()).map_or(1.0, |(column, _)| {
            column.number(self.node(item).into()).float()
        })
    }

    fn draw(&self, key: Key, reach: u64) -> u32 {
        self.node(match &self.weights {
            None => key.below(reach),
            Some((_, sums)) => sums.item_at(key.unit(), reach),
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
            positives: (positives.iter().copied().filter(|_| self.strict.is_some())).collect(),
            cancelled,
        };
        (0..self.count(positives.len() as u64) as usize)
            .into_par_iter()
            .with_min_len(NEGATIVES_PER_TASK)
            .map_init(FreeTargets::default, |known, index| {
                let own = index % positives.len();
                let (source, time) = (positives[own].0, times.get(own).copied());
                search.negative(key.with(index as u64), source, time, known)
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

/// By source and reach: the targets that are not joined to it, and their weights.
#[derive(Default)]
struct FreeTargets {
    lists: HashMap<(u32, u64), (Vec<u32>, RunningSums)>,
    remembered: usize,
}

impl Search<'_> {
    fn is_refused(&self, link @ (source, target): Link) -> bool {
        (self.negatives.strict.as_ref()).is_some_and(|by_source| {
            let mut stored = by_source.between(self.edges, source, target);
            stored.next().is_some() || self.positives.contains(&link)
        })
    }

    fn negative(
        &self,
        key: Key,
        own_source: u32,
        time: Option<Number>,
        known: &mut FreeTargets,
    ) -> Result<Link, SampleError> {
        let Negatives {
            sources, targets, ..
        } = self.negatives;
        let mut sources = sources.as_ref().map(|pool| (pool, pool.reach(time)));
        let mut reach = targets.reach(time);
        for attempt in 0..TRIES {
            let source = sources.map(|(pool, reach)| pool.draw(key.with(2 * attempt), reach));
            let target = targets.draw(key.with(2 * attempt + 1), reach);
            let link = (source.unwrap_or(own_source), target);
            if !self.is_refused(link) {
                return Ok(link);
            }
        }

        let key = key.with(2 * TRIES);
        loop {
            let count = sources.map_or(1, |(_, reach)| reach);
            let order = Permutation::new(key, count);
            let candidates = (0..count).filter_map(|place| match sources {
                None => Some(own_source),
                Some((pool, _)) => (Some(order.at(place)).filter(|&item| pool.weight(item) > 0.0))
                    .map(|item| pool.node(item)),
            });
            for source in candidates {
                SampleError::unless_cancelled(self.cancelled)?;
                if let Some(target) = self.free_target(key, (source, reach), known) {
                    return Ok((source, target));
                }
            }
            // The earliest links often have no nodes but their own, so later ones stand in.
            let wider = |pool: &NodePool, reach: u64| (2 * reach).min(pool.count.into());
            let before = (count, reach);
            sources = sources.map(|(pool, reach)| (pool, wider(pool, reach)));
            reach = wider(targets, reach);
            if before == (sources.map_or(1, |(_, reach)| reach), reach) {
                let source_node = sources.is_none().then_some(own_source);
                return Err(SampleError::NoNegative { source_node });
            }
        }
    }

    fn free_target(
        &self,
        key: Key,
        (source, reach): (u32, u64),
        known: &mut FreeTargets,
    ) -> Option<u32> {
        if known.remembered > MOST_REMEMBERED {
            *known = FreeTargets::default();
        }
        let pool = &self.negatives.targets;
        let (free, sums) = known.lists.entry((source, reach)).or_insert_with(|| {
            let (free, weights): (Vec<u32>, Vec<f64>) = (0..reach)
                .map(|item| (pool.node(item), pool.weight(item)))
                .filter(|&(target, weight)| weight > 0.0 && !self.is_refused((source, target)))
                .unzip();
            known.remembered += free.len();
            (free, RunningSums::of(weights))
        });
        free.get(sums.item_at(key.unit(), free.len() as u64) as usize)
            .copied()
    }
}
