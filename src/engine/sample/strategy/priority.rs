//! LABOR under weights, which is priority sampling: a target takes the edges whose sources'
//! numbers, over their weights, are lowest. The first edge left out sets the threshold that makes
//! the estimate unbiased. That needs independent numbers, so parallel edges each have their own.

use foldhash::HashMap;

use super::{CANDIDATE_BYTES, PICK_BYTES, Picks, SPARE_CANDIDATES, Scratch, Strategy};
use crate::sample::filter::InEdges;
use crate::sample::{Fanout, Key};

/// A source's slot in a table that is being doubled.
const COPIES_BYTES: u64 = 60;

#[derive(Clone)]
pub struct Priority {
    key: Key,
    fanout: Fanout,
    parallels_are_adjacent: bool,
    /// (priority, rank). The bits of a positive float sort as it does.
    candidates: Vec<(u64, u64)>,
    copies: HashMap<u32, u64>,
}

impl Priority {
    pub fn new(key: Key, fanout: Fanout, parallels_are_adjacent: bool) -> Self {
        Self {
            key,
            fanout,
            parallels_are_adjacent,
            candidates: Vec::new(),
            copies: HashMap::default(),
        }
    }
}

impl Strategy for Priority {
    fn pick(&mut self, _: usize, edges: &InEdges, out: &mut Picks, scratch: &mut Scratch) {
        let degree = edges.span.degree;
        let count = self.fanout.count(degree) as usize;
        let most = 2 * count + SPARE_CANDIDATES;
        let counted = if self.parallels_are_adjacent {
            0
        } else {
            degree
        };
        let listed = degree.min(most as u64) * CANDIDATE_BYTES + count as u64 * PICK_BYTES;
        if !scratch.reserve(listed + counted * COPIES_BYTES) {
            return;
        }
        self.candidates.clear();
        self.copies.clear();
        self.copies.shrink_to(2 * degree as usize);
        let (mut total, mut previous, mut copy) = (0.0, u32::MAX, 0);
        for (rank, source) in (0..).zip(edges.sources(0..degree)) {
            copy = match self.parallels_are_adjacent {
                true => (copy + 1) * u64::from(source == previous),
                false => *(self.copies.entry(source).and_modify(|copy| *copy += 1)).or_insert(0),
            };
            previous = source;
            let weight = edges.weight(rank);
            if weight > 0.0 {
                let number =
                    self.key.with(copy << 32 | u64::from(source)).unit() + f64::EPSILON / 2.0;
                self.candidates.push(((number / weight).to_bits(), rank));
                total += weight;
                if self.candidates.len() == most {
                    self.candidates.select_nth_unstable(count);
                    self.candidates.truncate(count + 1);
                }
            }
        }

        let mut least = 0.0;
        if count < self.candidates.len() {
            least = 1.0 / f64::from_bits(self.candidates.select_nth_unstable(count).1.0);
            self.candidates.truncate(count);
            self.candidates.sort_unstable_by_key(|&(_, rank)| rank);
        }
        let picks = self.candidates.len() as f64;
        for &(_, rank) in &self.candidates {
            out.ranks.push(rank);
            (out.weights).push((edges.weight(rank).max(least) / total * picks) as f32);
        }
    }

    #[inline(always)]
    fn prefetch(&self, _: usize, edges: &InEdges) {
        edges.prefetch_start();
    }
}
