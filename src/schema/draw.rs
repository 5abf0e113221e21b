//! Random splits, as pure functions of the seed and of the node or the pair of nodes.

use std::ops::Range;

use hopfeed_store::{Key, Permutation, Purpose};

#[derive(Clone, Debug)]
pub struct Draw {
    pub seed: u64,
    /// The part of 0 to 1 that belongs to this split.
    pub share: Range<f64>,
}

impl Draw {
    /// This split's part of a shuffle of `count` things.
    pub fn places(&self, count: u64) -> Range<u64> {
        let place = |share: f64| (share * count as f64).round() as u64;
        place(self.share.start)..place(self.share.end)
    }

    /// Tells the split's nodes by their rank among the `free` ones, where the share is one of
    /// `count`. They are a slice of a shuffle, so its size is exact.
    pub fn of_nodes(&self, count: u64, free: u64) -> impl Fn(u64) -> bool {
        let shuffle = Permutation::new(Key::new(Purpose::Split).with(self.seed).with(0), free);
        let places = self.places(count);
        move |rank| places.contains(&shuffle.at(rank))
    }

    /// Tells the split's edges between two node types by their ends, whichever way they point.
    pub fn of_edges(&self, types: [usize; 2]) -> impl Fn(u32, u32) -> bool {
        const PLACES: u64 = 1 << f64::MANTISSA_DIGITS;
        let (key, places) = (
            Key::new(Purpose::Split).with(self.seed).with(1),
            self.places(PLACES),
        );
        move |source, target| {
            let [a, b] = [(types[0], source), (types[1], target)]
                .map(|(node_type, node)| (node_type as u64) << 32 | u64::from(node));
            places.contains(&key.with(a.min(b)).with(a.max(b)).below(PLACES))
        }
    }
}
