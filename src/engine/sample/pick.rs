//! Chooses among in-edges that are all alike. Picks are ranks in `0..degree`.
//!
//! A pick depends on nothing but the node's key and degree, and any part of a node's picks can be
//! made alone, so the work can be cut anywhere, even inside a hub.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Key, Permutation};

/// Floyd's algorithm is quadratic in the fan-out and cannot be cut. Above this, a keyed
/// permutation takes over.
const MAX_FLOYD: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fanout {
    All,
    /// This many different edges, or all where there are no more.
    Distinct(u64),
    /// This many independent draws, unless the node has no in-edges.
    WithReplacement(u64),
}

impl Fanout {
    #[inline(always)]
    pub fn count(self, degree: u64) -> u64 {
        match self {
            Self::All => degree,
            Self::Distinct(most) => most.min(degree),
            Self::WithReplacement(_) if degree == 0 => 0,
            Self::WithReplacement(draws) => draws,
        }
    }

    #[inline(always)]
    pub fn takes_all(self, degree: u64) -> bool {
        match self {
            Self::All => true,
            Self::Distinct(most) => most >= degree,
            Self::WithReplacement(_) => false,
        }
    }

    /// What is left to draw.
    pub fn after(self, drawn: u64) -> Self {
        match self {
            Self::All => Self::All,
            Self::Distinct(most) => Self::Distinct(most - drawn),
            Self::WithReplacement(draws) => Self::WithReplacement(draws - drawn),
        }
    }
}

#[derive(Clone)]
pub struct Picker {
    fanout: Fanout,
    chosen: [u64; MAX_FLOYD as usize],
}

impl Picker {
    pub fn new(fanout: Fanout) -> Self {
        Self {
            fanout,
            chosen: [0; MAX_FLOYD as usize],
        }
    }

    /// Hands `take` the ranks of these `draws`, out of the node's [`Fanout::count`].
    #[inline(always)]
    pub fn pick(&mut self, key: Key, degree: u64, draws: Range<u64>, take: impl FnMut(u64)) {
        match self.fanout {
            Fanout::WithReplacement(_) => {
                draws
                    .map(|draw| key.with(draw).below(degree))
                    .for_each(take);
            }
            Fanout::Distinct(count) if count < degree && count <= MAX_FLOYD => {
                let chosen = &mut self.chosen[..count as usize];
                floyd(key, degree, chosen);
                draws.map(|draw| chosen[draw as usize]).for_each(take);
            }
            Fanout::Distinct(count) if count < degree => {
                let order = Permutation::new(key, degree);
                draws.map(|draw| order.at(draw)).for_each(take);
            }
            Fanout::All | Fanout::Distinct(_) => draws.for_each(take),
        }
    }
}

/// Robert Floyd's uniform subset: each draw takes a random rank up to a rising ceiling, or the
/// ceiling itself if that rank is taken.
#[inline(always)]
fn floyd(key: Key, degree: u64, chosen: &mut [u64]) {
    let first_ceiling = degree - chosen.len() as u64;
    // One bit for each rank modulo 64 spares most draws the search.
    let mut seen = 0u64;
    for draw in 0..chosen.len() {
        let ceiling = first_ceiling + draw as u64;
        let mut rank = key.with(draw as u64).below(ceiling + 1);
        if seen & 1 << (rank % 64) != 0 && chosen[..draw].contains(&rank) {
            rank = ceiling;
        }
        seen |= 1 << (rank % 64);
        chosen[draw] = rank;
    }
}
