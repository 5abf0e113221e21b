//! Cuts a list of nodes into the batches of an epoch, without ever holding the shuffled list.

use std::ops::Range;
use std::sync::Arc;

use super::{Key, Permutation, Purpose};
use crate::store::Column;

#[derive(Debug)]
pub enum SeedList {
    Listed(Vec<u32>),
    /// The true rows of a column that has a [`Column::split`].
    Split(Arc<Column>),
    /// Every node of a type with this many.
    All(u32),
}

impl SeedList {
    pub fn count(&self) -> u64 {
        match self {
            Self::All(count) => (*count).into(),
            _ => self.listed().len() as u64,
        }
    }

    fn listed(&self) -> &[u32] {
        match self {
            Self::Listed(nodes) => nodes,
            Self::Split(column) => column.split().unwrap_or_default(),
            Self::All(_) => &[],
        }
    }

    pub fn at(&self, position: u64) -> u32 {
        match self {
            Self::All(_) => position as u32,
            _ => self.listed()[position as usize],
        }
    }
}

/// One pass over a list of seeds.
#[derive(Debug)]
pub struct Epoch {
    pub list: SeedList,
    pub seed: u64,
    pub number: u64,
    /// `None` makes the whole list one batch, which is the same at every index.
    pub batch_size: Option<u64>,
    pub shuffle: bool,
    pub drop_last: bool,
}

impl Epoch {
    pub fn num_batches(&self) -> u64 {
        match self.batch_size {
            None => 1,
            Some(size) if self.drop_last => self.list.count() / size,
            Some(size) => self.list.count().div_ceil(size),
        }
    }

    /// The places of a batch in the epoch's order, or `None` past the last batch.
    pub fn places(&self, batch_index: u64) -> Option<Range<u64>> {
        let count = self.list.count();
        let Some(size) = self.batch_size else {
            return Some(0..count);
        };
        (batch_index < self.num_batches()).then(|| {
            let start = batch_index * size;
            start..start.saturating_add(size).min(count)
        })
    }

    pub fn seeds(&self, places: Range<u64>) -> Vec<u32> {
        if !self.shuffle {
            return places.map(|place| self.list.at(place)).collect();
        }
        let key = Key::new(Purpose::Shuffle).with(self.seed).with(self.number);
        let order = Permutation::new(key, self.list.count());
        places.map(|place| self.list.at(order.at(place))).collect()
    }

    /// The key from which a batch's neighbours are drawn.
    pub fn batch_key(&self, batch_index: u64) -> Key {
        let key = Key::new(Purpose::Neighbours).with(self.seed);
        key.with(self.number).with(batch_index)
    }
}
