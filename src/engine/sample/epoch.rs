//! Cuts a list into the batches of an epoch, without ever holding the shuffled list.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use super::{Key, Permutation, Purpose};
use crate::source::PeerError;

/// One pass over a list. Each **place** of the pass takes one **position** of the list.
#[derive(Debug)]
pub struct Epoch {
    pub list_length: u64,
    pub order: Order,
    pub seed: u64,
    pub number: u64,
    pub cut: Cut,
}

#[derive(Debug)]
pub enum Order {
    AsListed,
    Shuffled,
    /// This many draws with replacement.
    Weighted(Arc<dyn WeightedList>, u64),
}

/// The running sums of a list's weights, which may be at other shards.
pub trait WeightedList: Debug + Send + Sync {
    /// The item at each share, from 0 to below 1, of the list's weight.
    fn items_at(&self, shares: &[f64]) -> Result<Vec<u64>, PeerError>;

    /// Has other shards build their parts, and waits for them.
    fn prepare(&self) -> Result<(), PeerError> {
        Ok(())
    }
}

/// All but `Slices` make one batch, which has the same seeds at every index.
#[derive(Debug)]
pub enum Cut {
    Whole,
    Slices {
        size: u64,
        drop_last: bool,
    },
    /// Past the last place they wrap around, to pad a rank's last batch.
    Places(Range<u64>),
    Positions(Vec<u64>),
}

impl Epoch {
    pub fn num_places(&self) -> u64 {
        match self.order {
            Order::Weighted(_, draws) => draws,
            _ => self.list_length,
        }
    }

    pub fn num_batches(&self) -> u64 {
        match self.cut {
            Cut::Slices { size, drop_last } if drop_last => self.num_places() / size,
            Cut::Slices { size, .. } => self.num_places().div_ceil(size),
            _ => 1,
        }
    }

    /// `None` past the last batch.
    pub fn places(&self, batch_index: u64) -> Option<Range<u64>> {
        match self.cut {
            Cut::Whole => Some(0..self.num_places()),
            Cut::Slices { size, .. } => (batch_index < self.num_batches()).then(|| {
                let start = batch_index * size;
                start..start.saturating_add(size).min(self.num_places())
            }),
            Cut::Places(ref places) => Some(places.clone()),
            Cut::Positions(ref positions) => Some(0..positions.len() as u64),
        }
    }

    pub fn positions(&self, batch_index: u64) -> Result<Vec<u64>, PeerError> {
        if let Cut::Positions(positions) = &self.cut {
            return Ok(positions.clone());
        }
        let count = self.num_places();
        let places = (self.places(batch_index).unwrap_or_default()).map(|place| place % count);
        match &self.order {
            Order::AsListed => Ok(places.collect()),
            Order::Shuffled => {
                let order = Permutation::new(self.key(Purpose::Shuffle), count);
                Ok(places.map(|place| order.at(place)).collect())
            }
            Order::Weighted(list, _) => {
                let key = self.key(Purpose::Seeds);
                list.items_at(&Vec::from_iter(places.map(|place| key.with(place).unit())))
            }
        }
    }

    pub fn key(&self, purpose: Purpose) -> Key {
        Key::of_epoch(purpose, self.seed, self.number)
    }
}
