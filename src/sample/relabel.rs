//! Gives each node its row in the batch, in order of first appearance.
//!
//! A table with a slot for every node is fastest, and is used while it is in proportion to the
//! batch. Otherwise a flat hash table keeps memory to the size of the batch. Both give the same
//! rows. In a disjoint batch each seed's subgraph, its **group**, has a small table of its own,
//! which stays in cache because a group's edges come in runs.

use std::hint::black_box;
use std::ops::Range;
use std::sync::Mutex;

use super::row_tables::{DenseTable, HashTable, RowTable};
use super::sieve::Frontier;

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
    /// One for each row of a disjoint batch.
    groups: Vec<u32>,
    table: Table,
}

enum Table {
    Dense(DenseTable),
    Hashed(HashTable),
    ByGroup(Vec<HashTable>),
}

impl Relabeller {
    pub fn shared(num_nodes: u32, expected: u64, spare: &SpareTables) -> Self {
        if u64::from(num_nodes) > expected.saturating_mul(DENSE_SLOTS_PER_NODE) {
            return Self::new(num_nodes, Table::Hashed(HashTable::default()));
        }
        let reused = spare.0.lock().expect("never held over a panic").pop();
        let table = reused.unwrap_or_default().ready_for(num_nodes);
        Self::new(num_nodes, Table::Dense(table))
    }

    pub fn disjoint(num_nodes: u32) -> Self {
        Self::new(num_nodes, Table::ByGroup(Vec::new()))
    }

    fn new(num_nodes: u32, table: Table) -> Self {
        Self {
            num_nodes,
            nodes: Vec::new(),
            groups: Vec::new(),
            table,
        }
    }

    pub fn nodes(&self) -> &[u32] {
        &self.nodes
    }

    pub fn frontier(&self, rows: Range<usize>) -> Frontier<'_> {
        Frontier {
            first_row: rows.start as u32,
            nodes: &self.nodes[rows.clone()],
            groups: self.groups.get(rows).unwrap_or_default(),
        }
    }

    pub fn all(&self) -> Frontier<'_> {
        self.frontier(0..self.nodes.len())
    }

    #[inline(always)]
    pub fn has(&self, node: u32, group: u32) -> bool {
        match &self.table {
            Table::Dense(table) => table.has(node),
            Table::Hashed(table) => table.has(node),
            Table::ByGroup(tables) => tables.get(group as usize).is_some_and(|own| own.has(node)),
        }
    }

    /// The rows in a group.
    pub fn count_in(&self, group: u32) -> u64 {
        match &self.table {
            Table::ByGroup(tables) => tables.get(group as usize).map_or(0, HashTable::count),
            _ => self.nodes.len() as u64,
        }
    }

    /// Each node of a group, once.
    pub fn nodes_in(&self, group: u32) -> Vec<u32> {
        let mut nodes = match &self.table {
            Table::ByGroup(tables) => tables
                .get(group as usize)
                .map_or(Vec::new(), HashTable::nodes),
            _ => self.nodes.clone(),
        };
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }

    /// Every seed gets a row. Edges from a repeated seed will point at its first, unless each
    /// starts a group.
    pub fn add_seeds(&mut self, seeds: &[u32], first_group: u32) {
        self.reserve(seeds.len() as u64);
        for (group, &seed) in (first_group..).zip(seeds) {
            let row = self.nodes.len() as u32;
            match &mut self.table {
                Table::Dense(table) => table.row_or(seed, row),
                Table::Hashed(table) => table.row_or(seed, row),
                Table::ByGroup(tables) => {
                    self.groups.push(group);
                    table_of(tables, group, 1).row_or(seed, row)
                }
            };
            self.nodes.push(seed);
        }
    }

    /// Makes room for the sources of this many edges. Most drawn nodes are new, so growing once
    /// for a hop beats growing step by step.
    pub fn reserve(&mut self, edges: u64) {
        let mut likely = edges.min(self.num_nodes.into()) as usize;
        match &mut self.table {
            Table::Dense(_) => {}
            Table::Hashed(table) => table.make_room(likely),
            Table::ByGroup(_) => {
                likely = edges as usize;
                self.groups.reserve(likely);
            }
        }
        self.nodes.reserve(likely + BLOCK);
    }

    /// Replaces node numbers by rows, adding the nodes that are new. Room must be reserved.
    /// `group_of` is asked about their indices, and only in a disjoint batch.
    pub fn relabel(
        &mut self,
        numbers: &mut [u32],
        group_of: impl Fn(usize) -> u32,
    ) -> Result<(), NoSuchNode> {
        if (numbers.iter()).fold(false, |bad, &node| bad | (node >= self.num_nodes)) {
            return Err(NoSuchNode);
        }
        match &mut self.table {
            Table::Dense(table) => relabel(table, numbers, &mut self.nodes),
            Table::Hashed(table) => relabel(table, numbers, &mut self.nodes),
            Table::ByGroup(tables) => {
                let mut start = 0;
                while start < numbers.len() {
                    let group = group_of(start);
                    let end = (start..numbers.len()).find(|&index| group_of(index) != group);
                    let end = end.unwrap_or(numbers.len());
                    let table = table_of(tables, group, end - start);
                    relabel(table, &mut numbers[start..end], &mut self.nodes);
                    self.groups.resize(self.nodes.len(), group);
                    start = end;
                }
            }
        }
        Ok(())
    }

    /// The nodes and the groups of the rows.
    pub fn finish(self, spare: &SpareTables) -> (Vec<u32>, Vec<u32>) {
        if let Table::Dense(mut table) = self.table {
            table.forget(self.nodes.len() as u32);
            spare.0.lock().expect("never held over a panic").push(table);
        }
        (self.nodes, self.groups)
    }
}

fn table_of(tables: &mut Vec<HashTable>, group: u32, extra: usize) -> &mut HashTable {
    if tables.len() <= group as usize {
        tables.resize_with(group as usize + 1, HashTable::default);
    }
    let table = &mut tables[group as usize];
    table.make_room(extra);
    table
}

fn relabel(table: &mut impl RowTable, numbers: &mut [u32], nodes: &mut Vec<u32>) {
    for block in numbers.chunks_mut(BLOCK) {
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
}
