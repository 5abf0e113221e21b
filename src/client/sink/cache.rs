//! Rows of one node column that the client keeps, as they travel.

use std::hint::select_unpredictable;
use std::sync::Arc;

use hopfeed_proto::Field;
use hopfeed_store::{Dtype, RankedSet};

use super::convert::SentRows;
use crate::{Buffer, Error};

pub struct RowCache {
    pub field: Field,
    /// Empty unless the rows are int4.
    pub levels: Vec<f32>,
    /// `None` for a whole column.
    pub nodes: Option<Arc<RankedSet>>,
    /// The count of its rows.
    pub count: u32,
    /// `None` where they are on another device.
    pub rows: Option<CachedRows>,
}

/// In the order of their nodes.
pub struct CachedRows {
    pub values: Arc<Buffer>,
    /// Float32, or empty.
    pub scales: Arc<Buffer>,
}

pub(super) struct Lookup {
    /// For each row of the batch, its row in the cache. It is 0 for a missing one.
    pub slots: Vec<u32>,
    /// The rows of the batch that the server sends.
    pub missing: Vec<u32>,
}

impl RowCache {
    pub(super) fn shape(&self, rows: u64) -> Vec<u64> {
        let of_row = self.field.shape[1..].iter().map(|&dim| dim as u64);
        [rows].into_iter().chain(of_row).collect()
    }

    /// For a cache in this process's memory.
    pub(super) fn sent_rows(&self) -> SentRows<'_> {
        let CachedRows { values, scales } = self.rows.as_ref().expect("it is on no other device");
        // An empty list may not be aligned.
        let scales = bytemuck::try_cast_slice(scales).unwrap_or_default();
        SentRows { values, scales }
    }

    /// With the row's scale.
    pub(super) fn row_bytes(&self) -> u64 {
        let values: u64 = self.shape(1).iter().product();
        values * self.field.dtype.size() as u64 + 4 * u64::from(self.field.has_scales())
    }

    pub(super) fn look_up(&self, n_id: &[u8], dtype: Dtype) -> Result<Lookup, Error> {
        // The low word of an int64 is the node too.
        let nodes = bytemuck::cast_slice::<_, u32>(n_id)
            .iter()
            .step_by(dtype.size() / 4);
        let mut lookup = Lookup {
            slots: nodes.copied().collect(),
            missing: Vec::new(),
        };
        let Some(set) = &self.nodes else {
            return match lookup.slots.iter().all(|&node| node < self.count) {
                true => Ok(lookup),
                false => Err(Error::bad_reply("a node is not in the graph")),
            };
        };
        let (mut missing, mut count) = (vec![0; lookup.slots.len() + 1], 0);
        for (row, slot) in (0..).zip(&mut lookup.slots) {
            // Whether a row is cached is a coin toss, so write always and advance without a branch.
            let (is_cached, rank) = set.place(*slot);
            (*slot, missing[count]) = (select_unpredictable(is_cached, rank, 0), row);
            count += usize::from(!is_cached);
        }
        missing.truncate(count);
        Ok(Lookup { missing, ..lookup })
    }
}
