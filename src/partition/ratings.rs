//! Adds up the weights of a node's links by their neighbours' labels.

use std::cell::RefCell;

use super::graph::{Graph, Link};

/// The label of a neighbour that does not count.
pub const NO_LABEL: u32 = u32::MAX;
/// Up to this many labels each have a slot of their own, and those stay in the cache.
const MOST_DIRECT_LABELS: u32 = 1 << 17;

thread_local! {
    static RATINGS: RefCell<Ratings> = RefCell::default();
}

#[derive(Default)]
pub struct Ratings {
    buffer: Vec<Link>,
    /// Each link with its label in place of its neighbour, and in the end the sums.
    rated: Vec<Link>,
    /// By label or by its hash: 1 plus its place in `rated`. All are 0 between calls.
    slots: Vec<u32>,
    touched: Vec<u32>,
}

impl Ratings {
    /// `work` must not wait for other tasks of the pool.
    pub fn with<T>(work: impl FnOnce(&mut Self) -> T) -> T {
        RATINGS.with_borrow_mut(work)
    }

    /// Each label of these nodes' neighbours with its sum, in order of first appearance.
    #[inline]
    pub fn rate(
        &mut self,
        (graph, nodes): (&dyn Graph, &[u32]),
        num_labels: u32,
        label_of: impl Fn(u32) -> u32,
    ) -> &[Link] {
        self.rated.clear();
        let mut merged = 0;
        for &node in nodes {
            // This loop does nothing else, so that its cache misses overlap.
            let links = graph.links(node, &mut self.buffer).iter();
            self.rated
                .extend(links.map(|&[other, weight]| [label_of(other), weight]));
            if self.rated.len() > 2 * merged + (1 << 16) {
                merged = self.merge(num_labels);
            }
        }
        self.merge(num_labels);
        &self.rated
    }

    fn merge(&mut self, num_labels: u32) -> usize {
        let count = match num_labels <= MOST_DIRECT_LABELS {
            true => self.merge_directly(num_labels),
            false => self.merge_by_hash(),
        };
        self.rated.truncate(count);
        count
    }

    /// Here a slot holds its label's sum.
    fn merge_directly(&mut self, num_labels: u32) -> usize {
        self.slots
            .resize(self.slots.len().max(num_labels as usize + 1), 0);
        let (sums, rated, mut count) = (&mut self.slots[..], &mut self.rated[..], 0);
        for place in 0..rated.len() {
            let [label, weight] = rated[place];
            let sum = &mut sums[label.min(num_labels) as usize];
            // Whether a label is new is a coin toss, so write always and advance without a branch.
            rated[count][0] = label;
            count += usize::from((*sum == 0) & (label != NO_LABEL));
            *sum = sum.saturating_add(weight);
        }
        for [label, sum] in &mut rated[..count] {
            *sum = std::mem::take(&mut sums[*label as usize]);
        }
        sums[num_labels as usize] = 0;
        count
    }

    fn merge_by_hash(&mut self) -> usize {
        // A sparse table mispredicts fewer branches, but a hub's would take much memory.
        let links = self.rated.len();
        let size = (2 * links)
            .max((8 * links).min(1 << 16))
            .next_power_of_two()
            .max(2);
        self.slots.resize(self.slots.len().max(size), 0);
        let (slots, rated, shift) = (
            &mut self.slots[..size],
            &mut self.rated[..],
            64 - size.ilog2(),
        );
        self.touched.clear();
        for place in 0..rated.len() {
            let [label, weight] = rated[place];
            if label == NO_LABEL {
                continue;
            }
            let mut slot = (u64::from(label).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> shift) as usize;
            while slots[slot] != 0 && rated[slots[slot] as usize - 1][0] != label {
                slot = (slot + 1) & (size - 1);
            }
            if let Some(known) = slots[slot].checked_sub(1) {
                let sum = &mut rated[known as usize][1];
                *sum = sum.saturating_add(weight);
            } else {
                rated[self.touched.len()] = [label, weight];
                self.touched.push(slot as u32);
                slots[slot] = self.touched.len() as u32;
            }
        }
        (self.touched.iter()).for_each(|&slot| slots[slot as usize] = 0);
        self.touched.len()
    }
}

/// The wanted label with the highest sum, and that sum. `salt` decides between equal ones.
#[inline]
pub fn best(rated: &[Link], salt: u32, is_wanted: impl Fn(u32) -> bool) -> Option<Link> {
    let (mut best, mut highest) = (None, 0);
    for &[label, sum] in rated {
        let rank = u64::from(sum) << 32 | u64::from((label ^ salt).wrapping_mul(0x9e37_79b1));
        if rank > highest && is_wanted(label) {
            (best, highest) = (Some([label, sum]), rank);
        }
    }
    best
}

#[inline]
pub fn sum_of(rated: &[Link], label: u32) -> u32 {
    (rated.iter()).fold(0, |sum, link| sum + link[1] * u32::from(link[0] == label))
}
