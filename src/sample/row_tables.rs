//! Two maps from a node to its row in a batch.

pub trait RowTable {
    /// Reads the slot where a search for the node starts.
    fn touch(&self, node: u32) -> u32;
    /// The node's row, which becomes `fresh` if it had none. No row is above `fresh`.
    fn row_or(&mut self, node: u32, fresh: u32) -> u32;
    fn has(&self, node: u32) -> bool;
}

/// A slot holds `base + row`. Raising `base` empties the table without touching it.
#[derive(Debug, Default)]
pub struct DenseTable {
    slots: Vec<u32>,
    base: u32,
}

impl DenseTable {
    pub fn ready_for(mut self, num_nodes: u32) -> Self {
        // A batch has under 2^31 rows, so `base + row` cannot overflow from below this.
        if self.slots.len() < num_nodes as usize || !(1..1 << 31).contains(&self.base) {
            self.slots = vec![0; self.slots.len().max(num_nodes as usize)];
            self.base = 1;
        }
        self
    }

    pub fn forget(&mut self, rows: u32) {
        self.base += rows;
    }
}

impl RowTable for DenseTable {
    #[inline(always)]
    fn touch(&self, node: u32) -> u32 {
        self.slots[node as usize]
    }

    #[inline(always)]
    fn row_or(&mut self, node: u32, fresh: u32) -> u32 {
        let slot = &mut self.slots[node as usize];
        // A stale slot wraps around to more than any row.
        let row = slot.wrapping_sub(self.base).min(fresh);
        *slot = self.base + row;
        row
    }

    #[inline(always)]
    fn has(&self, node: u32) -> bool {
        (self.slots.get(node as usize)).is_some_and(|&slot| slot >= self.base)
    }
}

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
}

impl RowTable for HashTable {
    #[inline(always)]
    fn touch(&self, node: u32) -> u32 {
        self.slots[self.home(node)].0
    }

    #[inline(always)]
    fn row_or(&mut self, node: u32, fresh: u32) -> u32 {
        let slot = &mut self.slots[self.find(node)];
        self.len += u32::from(slot.0 != node);
        *slot = (node, slot.1.min(fresh));
        slot.1
    }

    #[inline(always)]
    fn has(&self, node: u32) -> bool {
        self.len > 0 && self.slots[self.find(node)] != Self::EMPTY
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_table_forgets_also_when_its_base_runs_out() {
        let mut table = DenseTable::default().ready_for(10);
        table.base = (1 << 31) - 5;
        for nodes in [[5, 3, 7], [7, 3, 5], [1, 2, 3], [3, 7, 1]] {
            table = table.ready_for(10);
            assert!(!(0..10).any(|node| table.has(node)));
            for (row, node) in (0..).zip(nodes) {
                assert_eq!(table.row_or(node, row), row);
                assert_eq!(table.row_or(nodes[0], row + 1), 0);
            }
            table.forget(3);
        }
        assert!(table.base < 100);
    }
}
