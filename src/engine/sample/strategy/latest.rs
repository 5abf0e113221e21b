//! Takes a node's most recent eligible edges, as many as the fan-out.

use super::sum_tree::SumTree;
use super::{CANDIDATE_BYTES, PICK_BYTES, Picks, SPARE_CANDIDATES, Scratch, Strategy};
use crate::sample::filter::InEdges;
use crate::sample::pick::Picker;
use crate::sample::row_keys::RowKeys;
use crate::sample::{Clock, Fanout};

#[derive(Clone)]
pub struct Latest<'a> {
    keys: RowKeys,
    fanout: Fanout,
    clock: &'a Clock,
    by_time: Vec<(u64, u64)>,
    latest: Vec<u64>,
    uniform: Picker,
    tree: SumTree,
}

impl<'a> Latest<'a> {
    pub fn new(keys: RowKeys, fanout: Fanout, clock: &'a Clock) -> Self {
        Self {
            keys,
            fanout,
            clock,
            by_time: Vec::new(),
            latest: Vec::new(),
            uniform: Picker::new(fanout),
            tree: SumTree::default(),
        }
    }

    /// Lists them by time, and then by rank.
    fn find(&mut self, edges: &InEdges) {
        let count = self.fanout.count(edges.span.degree) as usize;
        self.latest.clear();
        if self.clock.is_sorted {
            self.latest.extend(edges.eligible().rev().take(count));
            return self.latest.reverse();
        }
        let time = |rank| self.clock.key(edges.span.first + rank, edges.source(rank));
        self.by_time.clear();
        for rank in edges.eligible() {
            self.by_time.push((time(rank), rank));
            if self.by_time.len() == 2 * count + SPARE_CANDIDATES {
                self.by_time
                    .select_nth_unstable_by(count, |left, right| right.cmp(left));
                self.by_time.truncate(count);
            }
        }
        let earlier = self.by_time.len().saturating_sub(count);
        if earlier > 0 {
            self.by_time.select_nth_unstable(earlier - 1);
        }
        let latest = &mut self.by_time[earlier..];
        latest.sort_unstable();
        self.latest.extend(latest.iter().map(|&(_, rank)| rank));
    }
}

impl Strategy for Latest<'_> {
    fn pick(&mut self, index: usize, edges: &InEdges, out: &mut Picks, scratch: &mut Scratch) {
        let count = self.fanout.count(edges.span.degree).min(edges.span.degree);
        if !scratch.reserve(count * (2 * CANDIDATE_BYTES + PICK_BYTES)) {
            return;
        }
        self.find(edges);
        let key = self.keys.of(index);
        if edges.have_weights() {
            return (self.tree).draw(key, self.fanout, (edges, &self.latest), &mut out.ranks);
        }
        let found = self.latest.len() as u64;
        (self.uniform).pick(key, found, 0..self.fanout.count(found), |place| {
            out.ranks.push(self.latest[place as usize])
        });
    }
}
