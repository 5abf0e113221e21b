//! Relabels with two bits a node, which stay in cache where a table of rows would not.
//!
//! A new node gets its row at once. A repeat is only marked, since no draw needs its row. At the
//! end the repeated nodes, a minority, get a table of their own, which is indexed by their rank.

use std::hint::select_unpredictable;

use rayon::prelude::*;

/// Set on a node's number where its row is yet to be filled in. No row has this bit.
const PENDING: u32 = 1 << 31;
pub const MOST_NODES: u32 = PENDING;
const BLOCK: usize = 1024;
const BLOCKS_PER_TASK: usize = 32;

/// For 32 nodes.
#[derive(Clone, Copy, Default)]
struct Word {
    seen: u32,
    repeated: u32,
}

pub struct Seen(Vec<Word>);

impl Seen {
    pub fn new(num_nodes: u32) -> Self {
        Self(vec![Word::default(); num_nodes as usize / 32 + 1])
    }

    /// `fresh` if the node is new, and else a placeholder.
    #[inline(always)]
    pub fn row_or(&mut self, node: u32, fresh: u32) -> u32 {
        let word = &mut self.0[node as usize / 32];
        let was_seen = word.seen & 1 << (node % 32);
        word.seen |= 1 << (node % 32);
        word.repeated |= was_seen;
        select_unpredictable(was_seen == 0, fresh, node | PENDING)
    }

    /// Replaces the placeholders in these lists by the first rows that their nodes have.
    pub fn fill_in<'a>(&self, nodes: &[u32], lists: impl Iterator<Item = &'a mut [u32]>) {
        let mut total = 0;
        let ranks: Vec<[u32; 2]> = (self.0.iter())
            .map(|word| {
                total += word.repeated.count_ones();
                [word.repeated, total]
            })
            .collect();
        let from_own = |node: u32| ranks[node as usize / 32][0] >> (node % 32);
        let rank =
            |node: u32| (ranks[node as usize / 32][1] - from_own(node).count_ones()) as usize;

        let mut rows = vec![0; total as usize];
        for (number, block) in nodes.chunks(BLOCK).enumerate().rev() {
            let (places, count) = places_where(block, |node| from_own(node) & 1 == 1);
            for &place in places[..count].iter().rev() {
                rows[rank(block[usize::from(place)])] = (number * BLOCK) as u32 + u32::from(place);
            }
        }
        for list in lists {
            let blocks = list.par_chunks_mut(BLOCK).with_min_len(BLOCKS_PER_TASK);
            blocks.for_each(|block| {
                let (places, count) = places_where(block, |entry| entry >= PENDING);
                for &place in &places[..count] {
                    let entry = &mut block[usize::from(place)];
                    *entry = rows[rank(*entry & !PENDING)];
                }
            });
        }
    }
}

/// The answers are coin tosses, so they are listed without a branch.
#[inline(always)]
fn places_where(block: &[u32], holds: impl Fn(u32) -> bool) -> ([u16; BLOCK], usize) {
    let (mut places, mut count) = ([0; BLOCK], 0);
    for (place, &value) in block.iter().enumerate() {
        places[count % BLOCK] = place as u16;
        count += usize::from(holds(value));
    }
    (places, count)
}
