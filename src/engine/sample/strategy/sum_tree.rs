//! Exact draws by weight from a list of a node's edges.
//!
//! A sum is always added up afresh from its two halves, so that taking out a huge weight leaves
//! the small ones intact. Only the four operations are used, which every machine rounds alike.

use crate::sample::filter::InEdges;
use crate::sample::{Fanout, Key};

#[derive(Clone, Debug, Default)]
pub struct SumTree {
    /// Entry `i` is the sum of `2i` and `2i + 1`. The second half is the weights, padded with 0.
    sums: Vec<f64>,
}

impl SumTree {
    /// Appends as many of `candidates`, whose weights are positive, as the fan-out wants.
    pub fn draw(
        &mut self,
        key: Key,
        fanout: Fanout,
        (edges, candidates): (&InEdges, &[u64]),
        out: &mut Vec<u64>,
    ) {
        let count = fanout.count(candidates.len() as u64);
        if count == 0 || fanout.takes_all(candidates.len() as u64) {
            return out.extend(&candidates[..count as usize]);
        }
        let leaves = candidates.len().next_power_of_two();
        self.sums.clear();
        self.sums.resize(2 * leaves, 0.0);
        for (leaf, &rank) in self.sums[leaves..].iter_mut().zip(candidates) {
            *leaf = edges.weight(rank);
        }
        (1..leaves).rev().for_each(|node| self.add_up(node));

        for draw in 0..count {
            let (mut node, mut point) = (1, key.with(draw).unit() * self.sums[1]);
            while node < leaves {
                let (left, right) = (self.sums[2 * node], self.sums[2 * node + 1]);
                let goes_right = (point >= left) & (right > 0.0);
                point -= if goes_right { left } else { 0.0 };
                node = 2 * node + usize::from(goes_right);
            }
            out.push(candidates[node - leaves]);
            if let Fanout::Distinct(_) = fanout {
                self.sums[node] = 0.0;
                while node > 1 {
                    node /= 2;
                    self.add_up(node);
                }
            }
        }
    }

    #[inline(always)]
    fn add_up(&mut self, node: usize) {
        self.sums[node] = self.sums[2 * node] + self.sums[2 * node + 1];
    }
}
