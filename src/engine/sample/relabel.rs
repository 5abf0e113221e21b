//! Gives each node its row in the batch, in order of first appearance.
//!
//! Bits for every node are fastest, and are used while they are in proportion to the batch.
//! Otherwise a flat hash table keeps memory to the size of the batch. Both give the same
//! rows. In a disjoint batch each seed's subgraph, its **group**, has a small table of its own,
//! which stays in cache because a group's edges come in runs.

use std::hint::black_box;
use std::ops::Range;

use super::Key;
use super::filter::Frontier;
use super::hash_table::HashTable;
use super::seen::{self, Seen};

/// Bits for this many nodes, for each one expected, cost about what the hash table would.
const BITS_PER_EXPECTED_NODE: u64 = 32;
/// Nodes relabelled at a time: their slots stay in the first-level cache and TLB.
const BLOCK: usize = 256;

#[derive(Debug)]
pub struct NoSuchNode;

/// The nodes of one type that a batch has reached.
pub struct Relabeller {
    num_nodes: u32,
    nodes: Vec<u32>,
    /// One for each row of a disjoint batch.
    groups: Vec<u32>,
    /// Where seeds are independent: what each row's draws are keyed by, and each group's rows so far.
    keys: Vec<u32>,
    group_sizes: Vec<u32>,
    table: RowMap,
}

enum RowMap {
    Bits(Seen),
    Hashed(HashTable),
    ByGroup(Vec<HashTable>),
}

impl Relabeller {
    pub fn shared(num_nodes: u32, expected: u64) -> Self {
        let most = expected.saturating_mul(BITS_PER_EXPECTED_NODE);
        match u64::from(num_nodes) <= most.min(seen::MOST_NODES.into()) {
            true => Self::new(num_nodes, RowMap::Bits(Seen::new(num_nodes))),
            false => Self::new(num_nodes, RowMap::Hashed(HashTable::default())),
        }
    }

    pub fn disjoint(num_nodes: u32) -> Self {
        Self::new(num_nodes, RowMap::ByGroup(Vec::new()))
    }

    /// A row for each of these nodes. `groups` is empty unless the batch is disjoint.
    pub fn of_members(num_nodes: u32, nodes: &[u32], groups: &[u32]) -> Self {
        if groups.is_empty() {
            let mut members = Self::shared(num_nodes, nodes.len() as u64);
            members.add_seeds(nodes, 0);
            return members;
        }
        let (mut tables, mut rows) = (Vec::new(), (0..).zip(nodes));
        for run in groups.chunk_by(u32::eq) {
            let table = table_of(&mut tables, run[0], run.len());
            (rows.by_ref().take(run.len())).for_each(|(row, &node)| _ = table.row_or(node, row));
        }
        Self {
            nodes: nodes.into(),
            groups: groups.into(),
            ..Self::new(num_nodes, RowMap::ByGroup(tables))
        }
    }

    fn new(num_nodes: u32, table: RowMap) -> Self {
        Self {
            num_nodes,
            nodes: Vec::new(),
            groups: Vec::new(),
            keys: Vec::new(),
            group_sizes: Vec::new(),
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
            groups: self.groups.get(rows.clone()).unwrap_or_default(),
            keys: self.keys.get(rows).unwrap_or_default(),
        }
    }

    /// Keys each new row by its seed's key and by its place in that seed's subgraph.
    pub fn extend_keys(&mut self, seeds: &[Key]) {
        self.group_sizes.resize(seeds.len(), 0);
        for &group in &self.groups[self.keys.len()..] {
            let size = &mut self.group_sizes[group as usize];
            self.keys
                .push(seeds[group as usize].with((*size).into()).bits() as u32);
            *size += 1;
        }
    }

    pub fn all(&self) -> Frontier<'_> {
        self.frontier(0..self.nodes.len())
    }

    /// It needs [`Relabeller::has_rows`].
    #[inline(always)]
    pub fn row(&self, node: u32, group: u32) -> Option<u32> {
        match &self.table {
            RowMap::Bits(_) => unreachable!("bits have no rows"),
            RowMap::Hashed(table) => table.row(node),
            RowMap::ByGroup(tables) => tables.get(group as usize)?.row(node),
        }
    }

    /// Bits know a node's row only in the end.
    pub fn has_rows(&self) -> bool {
        !matches!(self.table, RowMap::Bits(_))
    }

    pub fn num_nodes(&self) -> u32 {
        self.num_nodes
    }

    /// The rows in a group.
    pub fn count_in(&self, group: u32) -> u64 {
        match &self.table {
            RowMap::ByGroup(tables) => tables.get(group as usize).map_or(0, HashTable::count),
            _ => self.nodes.len() as u64,
        }
    }

    /// In any order. A repeated seed of a shared batch repeats.
    pub fn nodes_in(&self, group: u32) -> Vec<u32> {
        match &self.table {
            RowMap::ByGroup(tables) => tables
                .get(group as usize)
                .map_or(Vec::new(), HashTable::nodes),
            _ => self.nodes.clone(),
        }
    }

    /// Every seed gets a row. Edges from a repeated seed will point at its first, unless each
    /// starts a group.
    pub fn add_seeds(&mut self, seeds: &[u32], first_group: u32) {
        self.reserve(seeds.len() as u64);
        for (group, &seed) in (first_group..).zip(seeds) {
            let row = self.nodes.len() as u32;
            match &mut self.table {
                RowMap::Bits(table) => table.row_or(seed, row),
                RowMap::Hashed(table) => table.row_or(seed, row),
                RowMap::ByGroup(tables) => {
                    self.groups.push(group);
                    table_of(tables, group, 1).row_or(seed, row)
                }
            };
            self.nodes.push(seed);
        }
    }

    /// The most rows that this many edges could add.
    pub fn most_new(&self, edges: u64) -> u64 {
        match self.table {
            RowMap::ByGroup(_) => edges,
            _ => edges.min(self.num_nodes.into()),
        }
    }

    /// Makes room for the sources of this many edges. Most drawn nodes are new, so growing once
    /// for a hop beats growing step by step.
    pub fn reserve(&mut self, edges: u64) {
        let likely = self.most_new(edges) as usize;
        match &mut self.table {
            RowMap::Bits(_) => {}
            RowMap::Hashed(table) => table.make_room(likely),
            RowMap::ByGroup(_) => self.groups.reserve(likely),
        }
        self.nodes.reserve(likely);
    }

    pub fn check(&self, numbers: &[u32]) -> Result<(), NoSuchNode> {
        match (numbers.iter()).fold(false, |bad, &node| bad | (node >= self.num_nodes)) {
            true => Err(NoSuchNode),
            false => Ok(()),
        }
    }

    /// Replaces node numbers by rows, adding the nodes that are new. Room must be reserved,
    /// and [`Relabeller::fill_in`] must follow.
    /// `group_of` is asked about their indices, and only in a disjoint batch.
    pub fn relabel(
        &mut self,
        numbers: &mut [u32],
        group_of: impl Fn(usize) -> u32,
    ) -> Result<(), NoSuchNode> {
        self.check(numbers)?;
        match &mut self.table {
            RowMap::Bits(seen) => relabel(numbers, &mut self.nodes, |node, fresh| {
                seen.row_or(node, fresh)
            }),
            RowMap::Hashed(table) => relabel_hashed(table, numbers, &mut self.nodes),
            RowMap::ByGroup(tables) => {
                let mut start = 0;
                while start < numbers.len() {
                    let group = group_of(start);
                    let end = (start..numbers.len()).find(|&index| group_of(index) != group);
                    let end = end.unwrap_or(numbers.len());
                    let table = table_of(tables, group, end - start);
                    relabel_hashed(table, &mut numbers[start..end], &mut self.nodes);
                    self.groups.resize(self.nodes.len(), group);
                    start = end;
                }
            }
        }
        Ok(())
    }

    /// Completes the rows in all lists that were relabelled.
    pub fn fill_in<'a>(&self, lists: impl Iterator<Item = &'a mut [u32]>) {
        if let RowMap::Bits(seen) = &self.table {
            seen.fill_in(&self.nodes, lists);
        }
    }

    /// The nodes and the groups of the rows.
    pub fn finish(self) -> (Vec<u32>, Vec<u32>) {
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

fn relabel_hashed(table: &mut HashTable, numbers: &mut [u32], nodes: &mut Vec<u32>) {
    for block in numbers.chunks_mut(BLOCK) {
        // Below, each step waits for the one before. Here the cache misses overlap.
        black_box(block.iter().fold(0, |bits, &node| bits ^ table.touch(node)));
        relabel(block, nodes, |node, fresh| table.row_or(node, fresh));
    }
}

#[inline(always)]
fn relabel(numbers: &mut [u32], nodes: &mut Vec<u32>, mut row_or: impl FnMut(u32, u32) -> u32) {
    let mut count = nodes.len();
    nodes.resize(count + numbers.len(), 0);
    let room = &mut nodes[..];
    for number in numbers {
        let node = *number;
        *number = row_or(node, count as u32);
        // Whether a node is new is a coin toss, so write always and advance without a branch.
        room[count] = node;
        count += usize::from(*number == count as u32);
    }
    nodes.truncate(count);
}
