//! Layer-neighbour sampling (LABOR; Balin and Catalyurek, 2023), with an exact fan-out.
//!
//! Each source has one random number for all targets, and a target takes the edges whose numbers
//! are lowest. So targets tend to agree on sources, and the batch has fewer nodes.
//!
//! Parallel edges share their number, so they come as a **bundle** and crowd others out. Given the
//! order of the other bundles, each is as likely to land in any gap between them. That gives its
//! exact chance, and so the weight that keeps the estimate unbiased.

use foldhash::HashSet;

use super::low_hashes::list_low_hashes;
use super::{CANDIDATE_BYTES, PICK_BYTES, Picks, Scratch, Strategy};
use crate::sample::filter::InEdges;
use crate::sample::{Fanout, Key};

/// A source's slot in a set that is being doubled.
const SOURCE_BYTES: u64 = 18;

#[derive(Clone)]
pub struct Labor {
    key: Key,
    fanout: Fanout,
    parallels_are_adjacent: bool,
    /// (hash, rank).
    candidates: Vec<(u64, u64)>,
    sources: HashSet<u32>,
    /// For each bundle of the sorted candidates, the edges up to and including its own.
    ends: Vec<usize>,
}

/// Of a node's eligible edges.
#[derive(Clone, Copy, Default)]
struct Totals {
    edges: u64,
    bundles: u64,
}

impl Labor {
    pub fn new(key: Key, fanout: Fanout, parallels_are_adjacent: bool) -> Self {
        Self {
            key,
            fanout,
            parallels_are_adjacent,
            candidates: Vec::new(),
            sources: HashSet::default(),
            ends: Vec::new(),
        }
    }

    /// Lists the eligible edges whose hashes are at most `limit`.
    fn list(&mut self, edges: &InEdges, limit: u64) -> Totals {
        let (key, degree) = (self.key, edges.span.degree);
        let (mut totals, mut previous) = (Totals::default(), u32::MAX);
        self.candidates.clear();
        if self.parallels_are_adjacent
            && edges.are_alike()
            && let Some(records) = edges.records()
        {
            let bundles = list_low_hashes(records, key, limit, &mut self.candidates);
            return Totals {
                edges: degree,
                bundles,
            };
        }
        self.sources.clear();
        self.sources.shrink_to(2 * degree as usize);
        for rank in edges.eligible() {
            let source = edges.source(rank);
            let hash = key.with(source.into()).bits();
            self.candidates
                .extend((hash <= limit).then_some((hash, rank)));
            totals.edges += 1;
            totals.bundles += u64::from(match self.parallels_are_adjacent {
                true => std::mem::replace(&mut previous, source) != source,
                false => self.sources.insert(source),
            });
        }
        totals
    }

    /// Sorts enough of the lowest edges that `count` are left without any one bundle, or all.
    fn list_lowest(
        &mut self,
        edges: &InEdges,
        count: u64,
        scratch: &mut Scratch,
    ) -> Option<Totals> {
        let counted = if self.parallels_are_adjacent {
            0
        } else {
            edges.span.degree
        };
        // A limit that nearly always leaves enough spares sorting the rest. It changes no pick.
        let mut expected = count + count / 2 + 7;
        loop {
            let limit = (u64::MAX / edges.span.degree).saturating_mul(expected);
            let bytes = |listed: u64| counted * SOURCE_BYTES + listed * 2 * CANDIDATE_BYTES;
            scratch
                .reserve(bytes(expected.min(edges.span.degree)))
                .then_some(())?;
            let totals = self.list(edges, limit);
            // A bundle of many parallel edges shows only now.
            scratch
                .reserve(bytes(self.candidates.len() as u64 / 2))
                .then_some(())?;
            self.candidates.sort_unstable();
            self.ends.clear();
            let (mut end, mut widest) = (0, 0);
            for bundle in self.candidates.chunk_by(|left, right| left.0 == right.0) {
                if (end as u64) < count {
                    widest = widest.max(bundle.len());
                }
                end += bundle.len();
                self.ends.push(end);
            }
            if (end - widest) as u64 >= count || end as u64 == totals.edges {
                return Some(totals);
            }
            expected *= 3;
        }
    }
}

impl Strategy for Labor {
    fn pick(&mut self, _: usize, edges: &InEdges, out: &mut Picks, scratch: &mut Scratch) {
        let count = self.fanout.count(edges.span.degree) as usize;
        if !scratch.reserve(count as u64 * PICK_BYTES) {
            return;
        }
        if self.fanout.takes_all(edges.span.degree) {
            out.ranks.extend(edges.eligible());
            return out.weights.resize(out.ranks.len(), 1.0);
        }
        let Some(totals) = self.list_lowest(edges, count as u64, scratch) else {
            return;
        };
        let (picks, mut start) = (count.min(totals.edges as usize), 0);
        for &end in self.ends.iter().take_while(|_| picks > 0) {
            let (bundle, taken) = (&self.candidates[start..end], end.min(picks) - start);
            // It is drawn if it lands before the other bundle that would complete the fan-out.
            let gaps = self
                .ends
                .partition_point(|&through| through < count + bundle.len());
            let gaps = if gaps < self.ends.len() {
                gaps as u64
            } else {
                totals.bundles
            };
            let above = picks as f64 * bundle.len() as f64 * totals.bundles as f64;
            let weight = above / (taken as f64 * gaps as f64 * totals.edges as f64);
            let first = match taken < bundle.len() {
                true => self.key.with(bundle[0].0).below(bundle.len() as u64) as usize,
                false => 0,
            };
            let in_turn = bundle[first..].iter().chain(bundle).take(taken);
            out.ranks.extend(in_turn.map(|&(_, rank)| rank));
            out.weights.resize(out.ranks.len(), weight as f32);
            if end >= picks {
                break;
            }
            start = end;
        }
    }

    #[inline(always)]
    fn prefetch(&self, _: usize, edges: &InEdges) {
        edges.prefetch_start();
    }
}
