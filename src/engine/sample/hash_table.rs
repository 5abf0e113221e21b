//! A flat map from a node to its row in a batch.

/// Linear probing over (node, row) pairs, at most half full.
#[derive(Default)]
pub struct HashTable {
    slots: Box<[(u32, u32)]>,
    shift: u32,
    len: u32,
}

impl HashTable {
    const EMPTY: (u32, u32) = (u32::MAX, u32::MAX);

    pub fn count(&self) -> u64 {
        self.len.into()
    }

    pub fn nodes(&self) -> Vec<u32> {
        let held = self.slots.iter().filter(|&&slot| slot != Self::EMPTY);
        held.map(|slot| slot.0).collect()
    }

    #[inline]
    pub fn make_room(&mut self, extra: usize) {
        let needed = 2 * (self.len as usize + extra);
        if needed <= self.slots.len() {
            return;
        }
        let capacity = needed.next_power_of_two();
        let grown = Self {
            slots: vec![Self::EMPTY; capacity].into(),
            shift: 64 - capacity.trailing_zeros(),
            len: 0,
        };
        for (node, row) in std::mem::replace(self, grown).slots {
            if node != Self::EMPTY.0 {
                self.row_or(node, row);
            }
        }
    }

    #[inline(always)]
    fn home(&self, node: u32) -> usize {
        (u64::from(node).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> self.shift) as usize
    }

    /// Where the node is, or would go.
    #[inline(always)]
    fn find(&self, node: u32) -> usize {
        let mut index = self.home(node);
        loop {
            let held = self.slots[index].0;
            if (held == node) | (held == Self::EMPTY.0) {
                return index;
            }
            index = (index + 1) & (self.slots.len() - 1);
        }
    }

    /// Reads the slot where a search for the node starts.
    #[inline(always)]
    pub fn touch(&self, node: u32) -> u32 {
        self.slots[self.home(node)].0
    }

    /// The node's row, which becomes `fresh` if it had none. No row is above `fresh`.
    #[inline(always)]
    pub fn row_or(&mut self, node: u32, fresh: u32) -> u32 {
        let slot = &mut self.slots[self.find(node)];
        self.len += u32::from(slot.0 != node);
        *slot = (node, slot.1.min(fresh));
        slot.1
    }

    #[inline(always)]
    pub fn row(&self, node: u32) -> Option<u32> {
        let slot = (self.len > 0).then(|| self.slots[self.find(node)])?;
        (slot != Self::EMPTY).then_some(slot.1)
    }
}
