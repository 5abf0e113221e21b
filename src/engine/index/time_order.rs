//! The nodes of a type from the earliest to the latest, so that those of a time are a prefix.

use std::sync::Arc;

use hopfeed_store::{Column, Number};
use rayon::prelude::*;

use super::{IndexError, Indexes};

#[derive(Debug)]
pub struct TimeOrder {
    pub(super) key: String,
    /// By time, then by number.
    pub nodes: Vec<u32>,
}

impl TimeOrder {
    /// How many nodes are not after `time`. `times` is the column that made this order.
    pub fn count_until(&self, times: &Column, time: Number) -> u32 {
        let bound = times.dtype.first_key_after(time);
        (self.nodes).partition_point(|&node| u128::from(times.order_key(node.into())) < bound)
            as u32
    }
}

impl Indexes {
    pub fn time_order(&self, times: &Column) -> Result<Arc<TimeOrder>, IndexError> {
        let key = format!("times {} {}", times.digest, times.rows.count());
        self.get(key.clone(), |room| {
            room.reserve(4 * times.rows.count())?;
            let mut nodes: Vec<u32> = (0..times.rows.count() as u32).collect();
            nodes.par_sort_unstable_by_key(|&node| (times.order_key(node.into()), node));
            Ok(TimeOrder { key, nodes })
        })
    }
}
