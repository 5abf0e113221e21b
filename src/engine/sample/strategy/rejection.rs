//! Draws by weight without reading all of a node's edges, where masked ones weigh nothing.
//!
//! A try takes a uniform rank and keeps it with a chance of its weight over the node's ceiling.
//! After as many tries as there are edges, reading them all costs no more, and the rest are drawn
//! exactly. Either way each pick is in proportion to the weights that are left.

use super::sum_tree::SumTree;
use super::{PICK_BYTES, Picks, Scratch, Strategy};
use crate::sample::filter::InEdges;
use crate::sample::pick::Picker;
use crate::sample::row_keys::RowKeys;
use crate::sample::{Fanout, Key};

/// Tries whose reads are started ahead: enough where half are kept, within what a core has in flight.
const MOST_PREFETCHED: u64 = 24;
/// An edge in the list of candidates and in the tree of sums, each of which may be half empty.
const EXACT_DRAW_BYTES: u64 = 48;

#[derive(Clone)]
pub struct Rejection {
    keys: RowKeys,
    fanout: Fanout,
    uniform: Picker,
    /// A bit for each rank that the node has taken. All are clear between nodes.
    taken: Vec<u64>,
    candidates: Vec<u64>,
    tree: SumTree,
}

impl Rejection {
    pub fn new(keys: RowKeys, fanout: Fanout) -> Self {
        Self {
            keys,
            fanout,
            uniform: Picker::new(fanout),
            taken: Vec::new(),
            candidates: Vec::new(),
            tree: SumTree::default(),
        }
    }

    fn draw(&mut self, key: Key, edges: &InEdges, out: &mut Vec<u64>, scratch: &mut Scratch) {
        let (degree, start) = (edges.span.degree, out.len());
        let wanted = self.fanout.count(degree) as usize;
        let is_distinct = u64::from(matches!(self.fanout, Fanout::Distinct(_)));
        let taken_bytes = degree / 4;
        if !scratch.reserve(taken_bytes) {
            return;
        }
        if self.taken.len() <= degree as usize / 64 {
            self.taken = vec![0; (degree as usize / 64 + 1).next_power_of_two()];
        }
        out.resize(start + wanted, 0);
        let (picks, mut count) = (&mut out[start..], 0);
        for attempt in 0..degree {
            let (rank, share) = key.with(attempt).below_and_unit(degree);
            let word = &mut self.taken[rank as usize / 64];
            let is_kept =
                u64::from(share * edges.ceiling < edges.weight(rank)) & !(*word >> (rank % 64));
            // Whether a try is kept is a coin toss, so write always and advance without a branch.
            *word |= (is_kept & is_distinct) << (rank % 64);
            picks[count] = rank;
            count += is_kept as usize;
            if count == wanted {
                break;
            }
        }
        out.truncate(start + count);

        if count < wanted {
            let is_covered = scratch.has(taken_bytes + degree * EXACT_DRAW_BYTES);
            let exact_bytes = || edges.eligible().count() as u64 * EXACT_DRAW_BYTES;
            if !is_covered && !scratch.reserve(taken_bytes + exact_bytes()) {
                return;
            }
            let is_free = |&rank: &u64| self.taken[rank as usize / 64] >> (rank % 64) & 1 == 0;
            self.candidates.clear();
            self.candidates.extend(edges.eligible().filter(is_free));
            let rest = self.fanout.after(count as u64);
            (self.tree).draw(key.with(degree), rest, (edges, &self.candidates), out);
        }
        for &rank in &out[start..start + count] {
            self.taken[rank as usize / 64] = 0;
        }
    }
}

impl Strategy for Rejection {
    #[inline(always)]
    fn pick(&mut self, index: usize, edges: &InEdges, out: &mut Picks, scratch: &mut Scratch) {
        let (key, degree) = (self.keys.of(index), edges.span.degree);
        let count = self.fanout.count(degree);
        if !scratch.reserve(count.min(degree) * PICK_BYTES) {
            return;
        }
        if edges.are_alike() {
            (self.uniform).pick(key, degree, 0..count, |rank| out.ranks.push(rank));
        } else if self.fanout.takes_all(degree) {
            out.ranks.extend(edges.eligible());
        } else if count > 0 {
            self.draw(key, edges, &mut out.ranks, scratch);
        }
    }

    #[inline(always)]
    fn prefetch(&self, index: usize, edges: &InEdges) {
        if !edges.are_alike() {
            let (key, degree) = (self.keys.of(index), edges.span.degree);
            let tries = (2 * self.fanout.count(degree))
                .min(degree)
                .min(MOST_PREFETCHED);
            (0..tries).for_each(|attempt| edges.prefetch_weight(key.with(attempt).below(degree)));
        }
    }
}
