//! Copies of the rows of other shards' nodes that batches want most.

use std::io;
use std::sync::Arc;

use memmap2::MmapMut;

use super::PeerError;
use crate::store::NodeType;
use crate::store::mapped::map_memory;

const NODES_PER_ENTRY: u32 = 32;

/// For each 32 nodes: which are hot, and how many before them are. A lookup is one cache miss.
type Slots = Vec<(u32, u32)>;

#[derive(Debug)]
pub(in crate::store) struct HotRows {
    slots: Arc<Slots>,
    row_bytes: usize,
    memory: MmapMut,
}

impl HotRows {
    #[inline(always)]
    pub fn row(&self, node: u64) -> Option<&[u8]> {
        let node = node as u32;
        let (bits, before) = self.slots[(node / NODES_PER_ENTRY) as usize];
        let bit = 1 << (node % NODES_PER_ENTRY);
        let slot = (before + (bits & (bit - 1)).count_ones()) as usize;
        (bits & bit != 0).then(|| &self.memory[slot * self.row_bytes..][..self.row_bytes])
    }
}

impl NodeType {
    /// Of one node, in all columns.
    pub fn row_bytes(&self) -> u64 {
        (self.columns.iter().map(|of| of.rows.row_bytes() as u64)).sum()
    }

    /// What it takes to find hot rows, however many there are.
    pub fn hot_slot_bytes(&self) -> u64 {
        u64::from(self.count.div_ceil(NODES_PER_ENTRY)) * size_of::<(u32, u32)>() as u64
    }

    /// `nodes` ascend. A column that has hot rows keeps those.
    pub fn keep_hot<Failure: From<PeerError> + From<io::Error>>(
        &self,
        nodes: &[u32],
    ) -> Result<(), Failure> {
        let mut slots = vec![(0u32, 0); self.count.div_ceil(NODES_PER_ENTRY) as usize];
        for node in nodes {
            slots[(node / NODES_PER_ENTRY) as usize].0 |= 1 << (node % NODES_PER_ENTRY);
        }
        for entry in 1..slots.len() {
            slots[entry].1 = slots[entry - 1].1 + slots[entry - 1].0.count_ones();
        }
        let slots = Arc::new(slots);
        for rows in self.columns.iter().map(|column| &column.rows) {
            let Some(away) = rows.away.as_ref().filter(|away| away.hot.get().is_none()) else {
                continue;
            };
            let row_bytes = rows.row_bytes();
            let mut memory = map_memory((nodes.len() * row_bytes) as u64)?;
            rows.fetch_all(nodes.iter().map(|&node| node.into()), &mut memory)?;
            away.hot.get_or_init(|| HotRows {
                slots: slots.clone(),
                row_bytes,
                memory,
            });
        }
        Ok(())
    }
}
