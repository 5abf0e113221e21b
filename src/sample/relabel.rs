//! Gives each node its row in the batch, in order of first appearance.
//!
//! A table with a slot for every node is fastest, and is used while it is in proportion to the
//! batch. Otherwise a flat hash table keeps memory to the size of the batch. Both give the same rows.

use std::hint::black_box;
use std::sync::Mutex;

/// At 4 bytes a slot, a dense table of this many slots for each expected node costs what the
/// hash table would.
const DENSE_SLOTS_PER_NODE: u64 = 8;
/// Nodes relabelled at a time: their slots stay in the first-level cache and TLB.
const BLOCK: usize = 256;

/// Dense tables at rest. There are never more than the most batches sampled at once have used.
#[derive(Debug, Default)]
pub struct SpareTables(Mutex<Vec<DenseTable>>);

#[derive(Debug)]
pub struct NoSuchNode;

/// The nodes of one type that a batch has reached.
pub struct Relabeller {
    num_nodes: u32,
    nodes: Vec<u32>,
    table: Table,
}

enum Table {
    Dense(DenseTable),
    Hashed(HashTable),
}

impl Relabeller {
    pub fn new(num_nodes: u32, expected: u64, spare: &SpareTables) -> Self {
        let table = if u64::from(num_nodes) <= expected.saturating_mul(DENSE_SLOTS_PER_NODE) {
            let reused = spare.0.lock().expect("never held over a panic").pop();
            Table::Dense(reused.unwrap_or_default().ready_for(num_nodes))
        } else {
            Table::Hashed(HashTable::default())
        };
        Self {
            num_nodes,
            nodes: Vec::new(),
            table,
        }
    }

    pub fn nodes(&self) -> &[u32] {
        &self.nodes
    }

    /// Every seed gets a row. Edges from a repeated seed will point at its first.
    pub fn add_seeds(&mut self, seeds: &[u32]) {
        for &seed in seeds {
            let row = self.nodes.len() as u32;
            match &mut self.table {
                Table::Dense(table) => table.row_or(seed, row),
                Table::Hashed(table) => {
                    table.make_room(&self.nodes, seeds.len() - row as usize);
                    table.row_or(seed, row)
                }
            };
            self.nodes.push(seed);
        }
    }

    /// Most drawn nodes are new, so growing once for a hop beats growing step by step.
    pub fn reserve(&mut self, edges: u64) {
        let likely = edges.min(self.num_nodes.into()) as usize;
        self.nodes.reserve(likely + BLOCK);
        if let Table::Hashed(table) = &mut self.table {
            table.make_room(&self.nodes, likely + BLOCK);
        }
    }

    /// Replaces node numbers by rows, adding the nodes that are new.
    pub fn relabel(&mut self, numbers: &mut [u32]) -> Result<(), NoSuchNode> {
        if (numbers.iter()).fold(false, |bad, &node| bad | (node >= self.num_nodes)) {
            return Err(NoSuchNode);
        }
        for block in numbers.chunks_mut(BLOCK) {
            match &mut self.table {
                Table::Dense(table) => relabel_block(table, block, &mut self.nodes),
                Table::Hashed(table) => {
                    table.make_room(&self.nodes, block.len());
                    relabel_block(table, block, &mut self.nodes);
                }
            }
        }
        Ok(())
    }

    pub fn finish(self, spare: &SpareTables) -> Vec<u32> {
        if let Table::Dense(mut table) = self.table {
            table.base += self.nodes.len() as u32;
            spare.0.lock().expect("never held over a panic").push(table);
        }
        self.nodes
    }
}

trait RowTable {
    /// Reads the slot where a search for the node starts.
    fn touch(&self, node: u32) -> u32;
    /// The node's row, which becomes `fresh` if it had none.
    fn row_or(&mut self, node: u32, fresh: u32) -> u32;
}

fn relabel_block(table: &mut impl RowTable, block: &mut [u32], nodes: &mut Vec<u32>) {
    let mut count = nodes.len();
    nodes.resize(count + block.len(), 0);
    // Below, each step waits for the one before. Here the cache misses overlap.
    black_box(block.iter().fold(0, |bits, &node| bits ^ table.touch(node)));
    for number in block {
        let node = *number;
        let row = table.row_or(node, count as u32);
        *number = row;
        // Whether a node is new is a coin toss, so write always and advance without a branch.
        nodes[count] = node;
        count += usize::from(row == count as u32);
    }
    nodes.truncate(count);
}

/// A slot holds `base + row`. Raising `base` empties the table without touching it.
#[derive(Debug, Default)]
struct DenseTable {
    slots: Vec<u32>,
    base: u32,
}

impl DenseTable {
    fn ready_for(mut self, num_nodes: u32) -> Self {
        // A batch has under 2^31 rows, so `base + row` cannot overflow from below this.
        if self.slots.len() < num_nodes as usize || !(1..1 << 31).contains(&self.base) {
            self.slots = vec![0; self.slots.len().max(num_nodes as usize)];
            self.base = 1;
        }
        self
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
}

/// Linear probing over (node, row) pairs, at most half full.
#[derive(Default)]
struct HashTable {
    slots: Vec<(u32, u32)>,
    shift: u32,
}

impl HashTable {
    const EMPTY: (u32, u32) = (u32::MAX, u32::MAX);

    fn make_room(&mut self, nodes: &[u32], extra: usize) {
        let needed = 2 * (nodes.len() + extra);
        if needed <= self.slots.len() {
            return;
        }
        let capacity = needed.next_power_of_two();
        self.slots = vec![Self::EMPTY; capacity];
        self.shift = 64 - capacity.trailing_zeros();
        for (row, &node) in nodes.iter().enumerate() {
            self.row_or(node, row as u32);
        }
    }

    #[inline(always)]
    fn home(&self, node: u32) -> usize {
        (u64::from(node).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> self.shift) as usize
    }
}

impl RowTable for HashTable {
    #[inline(always)]
    fn touch(&self, node: u32) -> u32 {
        self.slots[self.home(node)].0
    }

    #[inline(always)]
    fn row_or(&mut self, node: u32, fresh: u32) -> u32 {
        let mask = self.slots.len() - 1;
        let mut index = self.home(node);
        loop {
            let (held, row) = self.slots[index];
            if (held == node) | (held == Self::EMPTY.0) {
                let row = row.min(fresh);
                self.slots[index] = (node, row);
                return row;
            }
            index = (index + 1) & mask;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows_of(spare: &SpareTables, numbers: &[u32]) -> Vec<u32> {
        let mut relabeller = Relabeller::new(10, 10, spare);
        let mut rows = numbers.to_vec();
        relabeller.relabel(&mut rows).unwrap();
        relabeller.finish(spare);
        rows
    }

    #[test]
    fn a_reused_table_forgets_also_when_its_base_runs_out() {
        let spare = SpareTables::default();
        assert_eq!(rows_of(&spare, &[7, 3, 7, 5]), [0, 1, 0, 2]);
        spare.0.lock().unwrap()[0].base = (1 << 31) - 5;
        for _ in 0..3 {
            assert_eq!(rows_of(&spare, &[5, 5, 3, 7]), [0, 0, 1, 2]);
            assert_eq!(rows_of(&spare, &[7, 3, 7, 5]), [0, 1, 0, 2]);
        }
        assert!(spare.0.lock().unwrap()[0].base < 100);
    }
}
