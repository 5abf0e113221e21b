//! What drawing by weight needs beside the weights. Building it also checks every weight.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use hopfeed_store::{Column, EdgeType, Number, prefetch};

use super::{EdgeList, IndexError, Indexes, TimeOrder};
use crate::GraphSource;
use crate::sample::{StoredLinks, WeightedList};
use crate::source::PeerError;

/// Weights that are read at a time, perhaps from other shards.
const WEIGHTS_PER_BLOCK: u64 = 1 << 18;

/// For each held target, a float32 that none of its in-edges' weights is above.
#[derive(Debug)]
struct Ceilings(Vec<AtomicU32>);

#[derive(Clone, Debug)]
pub struct EdgeWeights {
    pub column: Arc<Column>,
    ceilings: Arc<Ceilings>,
    first_target: u32,
    /// Those of the edges that a request has given their targets.
    of_request: foldhash::HashMap<u32, f32>,
}

impl EdgeWeights {
    #[inline(always)]
    pub fn prefetch_ceiling(&self, target: u32) {
        prefetch((self.ceilings.0.as_ptr()).wrapping_add((target - self.first_target) as usize));
    }

    #[inline(always)]
    pub fn ceiling(&self, target: u32) -> f64 {
        let stored = self.ceilings.0.get((target - self.first_target) as usize);
        let stored = stored.map_or(0.0, |bits| f32::from_bits(bits.load(Relaxed)));
        self.of_request
            .get(&target)
            .map_or(stored, |own| own.max(stored))
            .into()
    }
}

/// For each item of a list, its weight added to all before it.
#[derive(Debug, Default)]
pub struct RunningSums(Vec<f64>);

impl RunningSums {
    pub fn of(weights: Vec<f64>) -> Self {
        Self::after(0.0, weights)
    }

    /// For items that follow others, whose weights add up to `total`.
    fn after(mut total: f64, mut weights: Vec<f64>) -> Self {
        for weight in &mut weights {
            total += *weight;
            *weight = total;
        }
        Self(weights)
    }

    /// The sum of the first `count` weights.
    pub fn total(&self, count: u64) -> f64 {
        self.0[..count as usize].last().copied().unwrap_or(0.0)
    }

    /// The item at `share`, from 0 to below 1, of the weight of the first `count`. Where those
    /// have none, it is the first item that has.
    pub fn item_at(&self, share: f64, count: u64) -> u64 {
        item_at(&self.0, share, self.total(count))
    }

    /// The first item whose sum is above the point.
    pub fn item_past(&self, point: f64) -> u64 {
        item_past(&self.0, point)
    }
}

impl WeightedList for RunningSums {
    fn items_at(&self, shares: &[f64]) -> Result<Vec<u64>, PeerError> {
        let count = self.0.len() as u64;
        Ok(Vec::from_iter(
            shares.iter().map(|&share| self.item_at(share, count)),
        ))
    }
}

/// The item at `share` of `total`, given the running sums of the items' weights.
pub fn item_at(sums: &[f64], share: f64, total: f64) -> u64 {
    item_past(sums, point_at(share, total))
}

/// It is below the total, however the product is rounded.
pub fn point_at(share: f64, total: f64) -> f64 {
    (share * total).min(total.next_down()).max(0.0)
}

fn item_past(sums: &[f64], point: f64) -> u64 {
    sums.partition_point(|&sum| sum <= point) as u64
}

fn is_weight(value: f64) -> bool {
    (0.0..=f32::MAX.into()).contains(&value)
}

fn ceiling_of(weight: f64) -> f32 {
    match weight as f32 {
        rounded if f64::from(rounded) < weight => rounded.next_up(),
        rounded => rounded,
    }
}

fn refuse(column: &Column, value: f64) -> IndexError {
    let column = column.name.clone();
    IndexError::BadWeight { column, value }
}

impl Indexes {
    pub fn edge_weights(
        &self,
        edges: &EdgeType,
        column: Arc<Column>,
    ) -> Result<EdgeWeights, IndexError> {
        if let Some(beneath) = edges.beneath() {
            let stored = column.beneath.as_ref().unwrap_or(&column).clone();
            let mut weights = self.edge_weights(beneath, stored)?;
            for position in edges
                .own_edges()
                .into_iter()
                .flat_map(|own| own.positions())
            {
                let weight = column.number(position).float();
                if !is_weight(weight) {
                    return Err(refuse(&column, weight));
                }
                let own = weights
                    .of_request
                    .entry(edges.adjacency.ends(position).1)
                    .or_default();
                *own = own.max(ceiling_of(weight));
            }
            return Ok(EdgeWeights { column, ..weights });
        }
        let key = format!("ceilings {} {}", edges.held_digest, column.digest);
        let targets = edges.adjacency.held_targets();
        let ceilings = self.get(key, |room| {
            room.reserve(4 * targets.len() as u64)?;
            let ceilings: Vec<_> = targets.clone().map(|_| AtomicU32::new(0)).collect();
            let (bad, dtype) = (OnceLock::new(), column.dtype);
            room.scan(edges, |target, span| {
                let mut highest = 0f64;
                for value in column.rows.each(span.first, span.degree) {
                    let weight = dtype.read(value).float();
                    if !is_weight(weight) {
                        bad.get_or_init(|| weight);
                    }
                    highest = if weight > highest { weight } else { highest };
                }
                let ceiling = ceiling_of(highest);
                ceilings[(target - targets.start) as usize].store(ceiling.to_bits(), Relaxed);
            });
            bad.get()
                .map_or(Ok(Ceilings(ceilings)), |&value| Err(refuse(&column, value)))
        })?;
        Ok(EdgeWeights {
            column,
            ceilings,
            first_target: targets.start,
            of_request: Default::default(),
        })
    }

    /// Over the nodes of `split`, or all.
    pub fn node_sums(
        &self,
        source: &dyn GraphSource,
        weights: &Column,
        split: Option<&Column>,
    ) -> Result<Arc<RunningSums>, IndexError> {
        let Some(split) = split else {
            let list = ("all", weights.rows.count());
            return self.running_sums(source, list, weights, None, |node| node);
        };
        let nodes = split.split().unwrap_or_default();
        let node = |place| nodes[place as usize].into();
        let list = (split.digest.as_str(), nodes.len() as u64);
        self.running_sums(source, list, weights, None, node)
    }

    pub fn sums_by_time(
        &self,
        source: &dyn GraphSource,
        weights: &Column,
        order: &TimeOrder,
    ) -> Result<Arc<RunningSums>, IndexError> {
        let node = |place| order.nodes[place as usize].into();
        let list = (order.key.as_str(), order.nodes.len() as u64);
        self.running_sums(source, list, weights, None, node)
    }

    /// For a part of a list, `before` is the weight of the parts before it.
    pub fn edge_sums(
        &self,
        source: &dyn GraphSource,
        weights: &Column,
        list: &EdgeList,
        before: Option<f64>,
    ) -> Result<Arc<RunningSums>, IndexError> {
        let row = |place| list.position(place);
        self.running_sums(source, (&list.key, list.count()), weights, before, row)
    }

    /// A whole list must have some weight, and a part need not.
    fn running_sums(
        &self,
        source: &dyn GraphSource,
        (list, count): (&str, u64),
        weights: &Column,
        before: Option<f64>,
        row: impl Fn(u64) -> u64 + Sync,
    ) -> Result<Arc<RunningSums>, IndexError> {
        let key = format!("sums {} {count} {list} {before:?}", weights.digest);
        self.get(key, |room| {
            room.reserve(8 * count)?;
            let mut values = Vec::with_capacity(count as usize);
            for first in (0..count).step_by(WEIGHTS_PER_BLOCK as usize) {
                room.check()?;
                let places = first..count.min(first + WEIGHTS_PER_BLOCK);
                let numbers = source.numbers(weights, &Vec::from_iter(places.map(&row)))?;
                values.extend(numbers.into_iter().map(Number::float));
            }
            let bad = values.iter().copied().find(|&value| !is_weight(value));
            let sums = RunningSums::after(before.unwrap_or(0.0), values);
            match bad {
                Some(value) => Err(refuse(weights, value)),
                None if before.is_none() && sums.total(count) == 0.0 => Err(IndexError::NoWeight {
                    column: weights.name.clone(),
                }),
                None => Ok(sums),
            }
        })
    }
}
