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
    block: Box<[(u64, u64); BLOCK]>,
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
            block: Box::new([(0, 0); BLOCK]),
            copies: HashMap::default(),
        }
    }

    /// Lists the eligible edges whose hashes are at most `limit`.
    ///
    /// Parallel edges are told apart by their count so far, or they would never be split.
    fn list(&mut self, edges: &InEdges, limit: u64) {
        let (key, degree) = (self.key, edges.span.degree);
        self.candidates.clear();
        self.copies.clear();
        self.copies.shrink_to(2 * degree as usize);
        let mut last_word = u64::from(u32::MAX);
        for start in (0..degree).step_by(BLOCK) {
            let ranks = start..degree.min(start + BLOCK as u64);
            let (sources, mut count) = (edges.sources(ranks), 0);
            if self.parallels_are_adjacent {
                count = hash_adjacent((key, limit), sources, &mut last_word, &mut self.block);
            } else {
                for (place, source) in (0..).zip(sources) {
                    let copy = self.copies.entry(source).and_modify(|copy| *copy += 1);
                    let hash = key
                        .with(*copy.or_insert(0) << 32 | u64::from(source))
                        .bits();
                    self.block[count] = (hash, place);
                    count += usize::from(hash <= limit);
                }
            }
            let found = (self.block[..count].iter()).map(|&(hash, place)| (hash, start + place));
            if edges.are_alike() {
                self.candidates.extend(found);
                continue;
            }
            self.candidates.extend(found.filter_map(|(hash, rank)| {
                let weight = edges.weight(rank);
                let priority = match edges.have_weights() {
                    true => (((hash >> 11) + 1) as f64 / (1u64 << 53) as f64 / weight).to_bits(),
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
        let mut kept = 0;
        // Which are kept is a coin toss, so write always and advance without a branch.
        for at in 0..self.candidates.len() {
            let candidate = self.candidates[at];
            self.candidates[kept] = candidate;
            kept += usize::from(candidate < next);
        }
        self.candidates.truncate(kept);
        Some(next.0)
    }
}

/// The loop in which LABOR spends half its time. By itself, it keeps its state in registers.
#[inline(never)]
fn hash_adjacent(
    (key, limit): (Key, u64),
    sources: impl Iterator<Item = u32>,
    last_word: &mut u64,
    block: &mut [(u64, u64); BLOCK],
) -> usize {
    let (mut word, mut count) = (*last_word, 0);
    for (place, source) in (0..).zip(sources) {
        word = match word as u32 == source {
            true => word + (1 << 32),
            false => source.into(),
        };
        let hash = key.with(word).bits();
        block[count % BLOCK] = (hash, place);
        count += usize::from(hash <= limit);
    }
    *last_word = word;
    count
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
