//! The orders of an epoch as the engine has them, for seeds that the client holds.

use hopfeed_engine::index::item_at;
use hopfeed_store::{Key, Permutation, Purpose};

/// The positions in a list of `length` that an epoch visits at these places, which are below it.
pub fn shuffled(places: impl Iterator<Item = u64>, length: u64, seed: u64, epoch: u64) -> Vec<u64> {
    let order = Permutation::new(Key::of_epoch(Purpose::Shuffle, seed, epoch), length);
    places.map(|place| order.at(place)).collect()
}

/// The positions that an epoch draws at these places, given the running sums of the weights.
pub fn weighted(
    places: impl Iterator<Item = u64>,
    sums: &[f64],
    seed: u64,
    epoch: u64,
) -> Vec<u64> {
    let (key, total) = (
        Key::of_epoch(Purpose::Seeds, seed, epoch),
        sums[sums.len() - 1],
    );
    places
        .map(|place| item_at(sums, key.with(place).unit(), total))
        .collect()
}
