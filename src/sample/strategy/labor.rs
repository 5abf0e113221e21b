//! Layer-neighbour sampling (LABOR; Balin and Catalyurek, 2023), with an exact fan-out.
//!
//! Each source has one random number for all targets, and a target takes the edges whose numbers,
//! over their weights, are lowest. So targets tend to agree on sources, and the batch has fewer
//! nodes. Under weights this is priority sampling: the first edge left out sets the threshold that
//! makes the estimate unbiased.

use foldhash::HashMap;

use super::{Picks, Strategy};
use crate::sample::sieve::InEdges;
use crate::sample::{Fanout, Key};

/// Edges that are hashed before those under the limit are looked at.
const BLOCK: usize = 256;

#[derive(Clone)]
pub struct Labor {
    key: Key,
    fanout: Fanout,
    parallels_are_adjacent: bool,
    /// (priority, rank), by rank. The bits of a positive float sort as it does.
    candidates: Vec<(u64, u64)>,
    order: Vec<(u64, u64)>,
    block: Vec<(u64, u64)>,
    copies: HashMap<u32, u64>,
}

impl Labor {
    pub fn new(key: Key, fanout: Fanout, parallels_are_adjacent: bool) -> Self {
        Self {
            key,
            fanout,
            parallels_are_adjacent,
            candidates: Vec::new(),
            order: Vec::new(),
            block: vec![(0, 0); BLOCK],
            copies: HashMap::default(),
        }
    }

    /// Lists the eligible edges whose hashes are at most `limit`.
    ///
    /// Parallel edges are told apart by their count so far, or they would never be split.
    #[inline(always)]
    fn list(&mut self, edges: &InEdges, limit: u64) {
        self.candidates.clear();
        if self.parallels_are_adjacent {
            let (mut previous, mut copy) = (u32::MAX, 0);
            self.list_with(edges, limit, |source| {
                copy = (copy + 1) * u64::from(source == previous);
                previous = source;
                copy
            });
        } else {
            let mut copies = std::mem::take(&mut self.copies);
            copies.clear();
            copies.shrink_to(2 * edges.span.degree as usize);
            self.list_with(edges, limit, |source| {
                *copies.entry(source).and_modify(|n| *n += 1).or_insert(0)
            });
            self.copies = copies;
        }
    }

    #[inline(always)]
    fn list_with(&mut self, edges: &InEdges, limit: u64, mut copy: impl FnMut(u32) -> u64) {
        let (key, mut sources) = (self.key, (0..).zip(edges.sources()));
        let block: &mut [_; BLOCK] = (&mut self.block[..]).try_into().expect("made so");
        for _ in 0..edges.span.degree.div_ceil(BLOCK as u64) {
            let mut count = 0;
            for (rank, source) in sources.by_ref().take(BLOCK) {
                let hash = key.with(copy(source) << 32 | u64::from(source)).bits();
                block[count % BLOCK] = (hash, rank);
                count += usize::from(hash <= limit);
            }
            if edges.are_alike() {
                self.candidates.extend(&block[..count]);
                continue;
            }
            self.candidates
                .extend(block[..count].iter().filter_map(|&(hash, rank)| {
                    let weight = edges.weight(rank);
                    let priority = match edges.have_weights() {
                        true => {
                            (((hash >> 11) + 1) as f64 / (1u64 << 53) as f64 / weight).to_bits()
                        }
                        false => hash,
                    };
                    (weight > 0.0).then_some((priority, rank))
                }));
        }
    }

    /// Keeps the `count` lowest candidates, and returns the priority of the next.
    fn keep_lowest(&mut self, count: usize) -> Option<u64> {
        if self.candidates.len() <= count {
            return None;
        }
        self.order.clone_from(&self.candidates);
        let next = *self.order.select_nth_unstable(count).1;
        self.candidates.retain(|candidate| *candidate < next);
        Some(next.0)
    }
}

impl Strategy for Labor {
    fn pick(&mut self, _: usize, edges: &InEdges, out: &mut Picks) {
        let degree = edges.span.degree;
        let count = self.fanout.count(degree);
        if count == 0 {
            return;
        }
        if edges.have_weights() {
            self.list(edges, u64::MAX);
            let weight = |&(_, rank): &(u64, u64)| edges.weight(rank);
            let total: f64 = self.candidates.iter().map(weight).sum();
            let next = self.keep_lowest(count as usize);
            let least = next.map_or(0.0, |priority| 1.0 / f64::from_bits(priority));
            let picks = self.candidates.len() as f64;
            (out.weights).extend(
                (self.candidates.iter())
                    .map(|edge| (weight(edge).max(least) / total * picks) as f32),
            );
        } else {
            // A limit that nearly always leaves enough spares ranking the rest. It changes no pick.
            let mut expected = count + count / 2 + 5;
            loop {
                let limit = (u64::MAX / degree).saturating_mul(expected);
                self.list(edges, limit);
                if self.candidates.len() as u64 >= count || limit == u64::MAX {
                    break;
                }
                expected *= 4;
            }
            self.keep_lowest(count as usize);
            (out.weights).extend(self.candidates.iter().map(|_| 1.0));
        }
        (out.ranks).extend(self.candidates.iter().map(|&(_, rank)| rank));
    }

    #[inline(always)]
    fn prefetch(&self, _: usize, edges: &InEdges) {
        // The processor follows a longer list by itself.
        const RANKS_PER_LINE: usize = 8;
        let start = (0..edges.span.degree.min(64)).step_by(RANKS_PER_LINE);
        start.for_each(|rank| edges.prefetch_source(rank));
    }
}
