//! Draws links that are presumed not to exist, to train against those that do.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use foldhash::{HashMap, HashSet};
use hopfeed_store::{Column, EdgeType, Number};
use rayon::prelude::*;

use super::choose::{Choice, Chooser, HopRequest, Keep};
use super::filter::{EdgeFilter, Frontier, SeedRules};
use super::{EdgeConfig, Key, Link, Permutation, SampleError};
use crate::GraphSource;
use crate::index::{BySource, RunningSums, TimeOrder};

/// After this many real edges in a row, a strict negative is searched for instead.
const TRIES: u64 = 256;
const NEGATIVES_PER_TASK: usize = 2048;
/// Links that are looked up at a time, perhaps at other shards.
const LINKS_PER_ROUND: usize = 1 << 16;
/// A task forgets the free targets that it has listed once they are this many.
const MOST_REMEMBERED: usize = 1 << 20;

/// No node has this number.
const NO_LINK: Link = (u32::MAX, u32::MAX);

#[derive(Clone, Debug)]
pub struct Negatives {
    pub amount: f64,
    /// `None` keeps each positive's source, which makes triplets.
    pub sources: Option<NodePool>,
    pub targets: NodePool,
    /// Whether no negative is an edge of the links' type, or a positive of the batch.
    pub is_strict: bool,
    /// For strict negatives of a type that the store holds.
    pub by_source: Option<BySource>,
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
        source: &dyn GraphSource,
        edges: Option<&EdgeType>,
        (positives, times): (&[Link], &[Number]),
        key: Key,
        cancelled: &AtomicBool,
    ) -> Result<Vec<Link>, SampleError> {
        let search = Search {
            negatives: self,
            source,
            edges,
            config: EdgeConfig {
                by_source: self.by_source.clone(),
                ..EdgeConfig::default()
            },
            positives: (positives.iter().copied().filter(|_| self.is_strict)).collect(),
            cancelled,
        };
        let wanted = |index: usize| {
            let own = index % positives.len();
            let time = times.get(own).copied();
            Wanted {
                key: key.with(index as u64),
                own_source: positives[own].0,
                sources: self.sources.as_ref().map(|pool| (pool, pool.reach(time))),
                reach: self.targets.reach(time),
            }
        };
        let indices = (0..self.count(positives.len() as u64) as usize).into_par_iter();
        let first_try = |index| self.attempt(wanted(index), 0);
        let mut links: Vec<Link> = indices
            .with_min_len(NEGATIVES_PER_TASK)
            .map(first_try)
            .collect();
        if !self.is_strict {
            return Ok(links);
        }

        // Each takes its first try that is not refused. Rounds make that few calls to other shards.
        let mut open = search.refused(&links)?;
        let mut attempts = 1..1;
        while !open.is_empty() && attempts.end < TRIES {
            let each = (LINKS_PER_ROUND / open.len()).clamp(1, 4 * attempts.end as usize);
            attempts = attempts.end..TRIES.min(attempts.end + each as u64);
            let tries = open.iter().flat_map(|&index| {
                let wanted = wanted(index);
                attempts
                    .clone()
                    .map(move |attempt| self.attempt(wanted, attempt))
            });
            let mut tries: Vec<_> = tries.collect();
            let refused = search.refused(&tries)?;
            refused.into_iter().for_each(|place| tries[place] = NO_LINK);
            let mut by_negative = tries.chunks(attempts.clone().count());
            open.retain(|&index| {
                let mut own = by_negative.next().into_iter().flatten();
                let found = own.find(|&&link| link != NO_LINK);
                found.map(|&link| links[index] = link).is_none()
            });
        }
        let searched: Vec<Link> = (open.par_iter().with_min_len(NEGATIVES_PER_TASK))
            .map_init(FreeTargets::default, |known, &index| {
                search.among_free(wanted(index), known)
            })
            .collect::<Result<_, _>>()?;
        (open.into_iter().zip(searched)).for_each(|(index, link)| links[index] = link);
        Ok(links)
    }

    fn attempt(&self, wanted: Wanted, attempt: u64) -> Link {
        let Wanted { key, sources, .. } = wanted;
        let source = sources.map(|(pool, reach)| pool.draw(key.with(2 * attempt), reach));
        let target = self.targets.draw(key.with(2 * attempt + 1), wanted.reach);
        (source.unwrap_or(wanted.own_source), target)
    }
}

impl EdgeConfig {
    /// For each link, whether an eligible edge joins its ends. It needs `by_source`, and no clock.
    pub fn are_eligible(
        &self,
        source: &dyn GraphSource,
        edges: &EdgeType,
        links: &[Link],
        cancelled: &AtomicBool,
    ) -> Result<Vec<bool>, SampleError> {
        let (no_rules, mut found) = (SeedRules::default(), vec![false; links.len()]);
        let filter = EdgeFilter::new(source, edges, self, &no_rules);
        for (links, flags) in (links.chunks(LINKS_PER_ROUND)).zip(found.chunks_mut(LINKS_PER_ROUND))
        {
            let (sources, targets): (Vec<u32>, Vec<u32>) = links.iter().copied().unzip();
            let stored = Chooser::unlimited(cancelled).list(HopRequest {
                filter: &filter,
                frontier: Frontier {
                    first_row: 0,
                    nodes: &targets,
                    groups: &[],
                    keys: &[],
                },
                choice: Choice::From {
                    sources: &sources,
                    ids: &[],
                },
                keep: Keep::default(),
            })?;
            (stored.targets.into_iter()).for_each(|place| flags[place as usize] = true);
        }
        Ok(found)
    }
}

/// One negative.
#[derive(Clone, Copy)]
struct Wanted<'a> {
    key: Key,
    own_source: u32,
    /// With its reach.
    sources: Option<(&'a NodePool, u64)>,
    /// How many of the pool of targets may be drawn.
    reach: u64,
}

struct Search<'a> {
    negatives: &'a Negatives,
    source: &'a dyn GraphSource,
    edges: Option<&'a EdgeType>,
    config: EdgeConfig,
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
    /// The ascending places of the links that are edges or positives.
    fn refused(&self, links: &[Link]) -> Result<Vec<usize>, SampleError> {
        let are_edges = match self.edges {
            Some(edges) => (self.config).are_eligible(self.source, edges, links, self.cancelled)?,
            None => vec![false; links.len()],
        };
        Ok((0..links.len())
            .filter(|&place| are_edges[place] || self.positives.contains(&links[place]))
            .collect())
    }

    /// For a negative whose tries have all been refused.
    fn among_free(&self, wanted: Wanted, known: &mut FreeTargets) -> Result<Link, SampleError> {
        let Wanted {
            own_source,
            mut sources,
            mut reach,
            ..
        } = wanted;
        let (key, targets) = (wanted.key.with(2 * TRIES), &self.negatives.targets);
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
                if let Some(target) = self.free_target(key, (source, reach), known)? {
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
    ) -> Result<Option<u32>, SampleError> {
        if known.remembered > MOST_REMEMBERED {
            *known = FreeTargets::default();
        }
        let pool = &self.negatives.targets;
        if !known.lists.contains_key(&(source, reach)) {
            let (mut free, mut weights) = (Vec::new(), Vec::new());
            for first in (0..reach).step_by(LINKS_PER_ROUND) {
                let items = first..reach.min(first + LINKS_PER_ROUND as u64);
                let links = Vec::from_iter(items.clone().map(|item| (source, pool.node(item))));
                let mut own = Vec::from_iter(items.map(|item| pool.weight(item)));
                (self.refused(&links)?.into_iter()).for_each(|place| own[place] = 0.0);
                for (link, weight) in links.into_iter().zip(own).filter(|pair| pair.1 > 0.0) {
                    free.push(link.1);
                    weights.push(weight);
                }
            }
            known.remembered += free.len();
            (known.lists).insert((source, reach), (free, RunningSums::of(weights)));
        }
        let (free, sums) = &known.lists[&(source, reach)];
        let place = sums.item_at(key.unit(), free.len() as u64);
        Ok(free.get(place as usize).copied())
    }
}
