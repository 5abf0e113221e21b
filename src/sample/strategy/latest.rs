//! Takes a node's most recent eligible edges, as many as the fan-out.

use super::sum_tree::SumTree;
use super::{Picks, Strategy};
use crate::sample::key::RowKeys;
use crate::sample::pick::Picker;
use crate::sample::sieve::InEdges;
use crate::sample::{Clock, Fanout};

#[derive(Clone)]
pub struct Latest<'a> {
    keys: RowKeys<'a>,
    fanout: Fanout,
    clock: &'a Clock,
    by_time: Vec<(u64, u64)>,
    latest: Vec<u64>,
    uniform: Picker,
    tree: SumTree,
}

impl<'a> Latest<'a> {
    pub fn new(keys: RowKeys<'a>, fanout: Fanout, clock: &'a Clock) -> Self {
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
        (self.by_time).extend(edges.eligible().map(|rank| (time(rank), rank)));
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
    fn pick(&mut self, index: usize, edges: &InEdges, out: &mut Picks) {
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
