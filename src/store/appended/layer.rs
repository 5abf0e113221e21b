//! The rows that segments give one column, over those beneath them.

use std::sync::Arc;

use super::{Insertions, SortedKeys};
use crate::{Bounds, Mapped, prefetch};

#[derive(Clone, Copy)]
pub enum Found<T> {
    Here(T),
    /// With its index there.
    Beneath(u64),
}

#[derive(Debug)]
pub struct Layer {
    row_bytes: usize,
    /// One for each segment: its new rows, and then those that replace others.
    parts: Vec<Mapped>,
    /// Counts the new rows through the parts.
    added: Bounds,
    /// For each `1 << shift` new rows, the part of the first. A search would take longer than a copy.
    first_parts: Vec<u32>,
    shift: u32,
    order: Order,
    /// A bit for each replaced row, by its index modulo the count of bits, which is a power of two.
    replaced_bits: Vec<u64>,
}

/// With this many, few of `first_parts` reach into a second part.
const BUCKETS_PER_PART: u64 = 32;
/// With this many, few other rows are searched for among the replaced ones.
const BITS_PER_REPLACED: usize = 32;

#[derive(Debug)]
enum Order {
    /// The new rows follow the `first` that are beneath.
    Following {
        first: u64,
        replaced: SortedKeys,
        /// For each of `replaced`, its part and its row there.
        replacements: Vec<[u32; 2]>,
    },
    Inserted(Arc<Insertions>),
}

/// What one segment has of a column.
pub struct Part {
    pub rows: Mapped,
    pub added: u64,
    /// The `u32` numbers of the nodes whose rows follow the new ones.
    pub updated: Option<Mapped>,
}

impl Layer {
    /// Of several rows for one node, the last segment's counts.
    pub(super) fn following(first: u64, row_bytes: usize, parts: Vec<Part>) -> Self {
        let mut updates = Vec::new();
        for (index, part) in (0u32..).zip(&parts) {
            let nodes: &[u32] = part.updated.as_deref().map_or(&[], bytemuck::cast_slice);
            let rows = (part.added as u32..).map(|row| [index, row]);
            updates.extend(nodes.iter().copied().zip(rows));
        }
        updates.sort_unstable();
        let by_node = updates.chunk_by(|one, next| one.0 == next.0);
        let latest = by_node.map(|all| all[all.len() - 1]);
        let (nodes, replacements) = latest.map(|(node, row)| (u64::from(node), row)).unzip();
        let order = Order::Following {
            first,
            replaced: SortedKeys::new(nodes),
            replacements,
        };
        Self::new(row_bytes, parts, order)
    }

    pub(super) fn inserted(edges: Arc<Insertions>, row_bytes: usize, parts: Vec<Part>) -> Self {
        Self::new(row_bytes, parts, Order::Inserted(edges))
    }

    fn new(row_bytes: usize, parts: Vec<Part>, order: Order) -> Self {
        let ends = parts.iter().scan(0, |end, part| {
            *end += part.added;
            Some(*end)
        });
        let added: Bounds = [0].into_iter().chain(ends).collect();
        let shift = (added.total() / (BUCKETS_PER_PART * parts.len() as u64) + 1).ilog2();
        let replaced = match &order {
            Order::Following { replaced, .. } => replaced.keys(),
            Order::Inserted(_) => &[],
        };
        let words = (BITS_PER_REPLACED * replaced.len())
            .div_ceil(64)
            .next_power_of_two();
        let mut replaced_bits = vec![0; words];
        for index in replaced {
            replaced_bits[(index / 64) as usize % words] |= 1 << (index % 64);
        }
        let firsts = (0..added.total()).step_by(1 << shift);
        Self {
            row_bytes,
            first_parts: firsts.map(|row| added.locate(row).0 as u32).collect(),
            shift,
            added,
            parts: parts.into_iter().map(|part| part.rows).collect(),
            order,
            replaced_bits,
        }
    }

    pub fn num_added(&self) -> u64 {
        self.added.total()
    }

    pub fn added_rows(&self) -> impl Iterator<Item = &[u8]> {
        let parts = self.parts.iter().zip(self.added.sizes());
        parts.flat_map(|(part, count)| part.chunks_exact(self.row_bytes).take(count as usize))
    }

    #[inline(always)]
    fn locate(&self, row: u64) -> (usize, usize) {
        let mut part = self.first_parts[(row >> self.shift) as usize] as usize;
        while self.added.start(part + 1) <= row {
            part += 1;
        }
        (part, (row - self.added.start(part)) as usize)
    }

    /// Where its new rows follow some others: the count of those others.
    #[inline(always)]
    pub fn follows(&self) -> Option<u64> {
        match self.order {
            Order::Following { first, .. } if first > 0 => Some(first),
            _ => None,
        }
    }

    /// The places of those indices whose rows it may replace: all that it does, and a few others.
    ///
    /// It starts loading what a search for them will read, so that the misses overlap.
    pub fn maybe_replaced<I: Copy + Into<u64>>(&self, indices: &[I]) -> Vec<usize> {
        let Order::Following {
            replaced,
            replacements,
            ..
        } = &self.order
        else {
            return Vec::new();
        };
        if replacements.is_empty() {
            return Vec::new();
        }
        let (mut places, mut count) = (vec![0; indices.len()], 0);
        for (place, index) in indices.iter().map(|&index| index.into()).enumerate() {
            let word = self.replaced_bits[(index / 64) as usize & (self.replaced_bits.len() - 1)];
            places[count] = place;
            count += (word >> (index % 64) & 1) as usize;
        }
        places.truncate(count);
        let marked = || places.iter().map(|&place| indices[place].into());
        marked().for_each(|index| replaced.prefetch_bucket(index));
        for rank in marked().map(|index| replaced.count_before_bucket(index)) {
            prefetch(replaced.keys().as_ptr().wrapping_add(rank));
            prefetch(replacements.as_ptr().wrapping_add(rank));
        }
        places
    }

    #[inline(always)]
    pub fn added_row(&self, row: u64) -> &[u8] {
        let (part, local) = self.locate(row);
        &self.parts[part][local * self.row_bytes..][..self.row_bytes]
    }

    /// A new row, and those that follow it in its part.
    #[inline(always)]
    fn added_from(&self, row: u64) -> (Found<&[u8]>, u64) {
        let (part, local) = self.locate(row);
        let rows = &self.parts[part][local * self.row_bytes..];
        (Found::Here(rows), self.added.start(part + 1) - row)
    }

    /// Where a row is, and how many from there on lie together.
    #[inline(always)]
    pub fn find(&self, index: u64) -> (Found<&[u8]>, u64) {
        match &self.order {
            Order::Inserted(edges) => match edges.find(index) {
                (Found::Here(edge), _) => {
                    (self.added_from(edges.records[edge as usize][1].into()).0, 1)
                }
                (Found::Beneath(position), count) => (Found::Beneath(position), count),
            },
            Order::Following {
                first,
                replaced,
                replacements,
            } => {
                let rank = replaced.count_below(index);
                let next = replaced.keys().get(rank).copied().unwrap_or(u64::MAX);
                if next == index {
                    let [part, row] = replacements[rank].map(|number| number as usize);
                    return (Found::Here(&self.parts[part][row * self.row_bytes..]), 1);
                }
                let (found, count) = match index.checked_sub(*first) {
                    Some(row) => self.added_from(row),
                    None => (Found::Beneath(index), first - index),
                };
                (found, count.min(next - index))
            }
        }
    }

    /// For a column of booleans: turns the true rows beneath into those of this layer.
    pub fn true_rows(&self, beneath: &[u32]) -> Vec<u32> {
        let Order::Following {
            first, replaced, ..
        } = &self.order
        else {
            unreachable!("only nodes have lists of their splits");
        };
        let is_kept = |&node: &u32| replaced.rank(node.into()).is_none();
        let mut nodes = Vec::from_iter(beneath.iter().copied().filter(is_kept));
        let updated = replaced.keys().iter().copied().filter(|node| node < first);
        let own = updated.chain(*first..first + self.num_added());
        let is_true =
            |&node: &u64| matches!(self.find(node).0, Found::Here([flag, ..]) if *flag != 0);
        nodes.extend(own.filter(is_true).map(|node| node as u32));
        // There are two ascending runs, which this sort merges.
        nodes.sort();
        nodes
    }
}
