//! How often each node of a type is a root, in a form that is small enough to send to every shard.

use serde::{Deserialize, Serialize};

use crate::rpc::{encode, raw};

/// For each root in ascending order, as varints: its distance from the one before, and its count.
#[derive(Debug, Serialize, Deserialize)]
pub struct RootCounts(#[serde(with = "raw")] Vec<u8>);

impl RootCounts {
    /// Millions of roots lie so close together that each takes no more than this.
    pub const NODE_BYTES: u64 = 4;

    pub fn of(mut roots: Vec<u32>) -> Self {
        roots.sort_unstable();
        let (mut packed, mut last) = (Vec::new(), 0);
        for run in roots.chunk_by(u32::eq) {
            packed.extend(encode(&(run[0] - last, run.len() as u32)));
            last = run[0];
        }
        packed.shrink_to_fit();
        Self(packed)
    }

    pub fn bytes(&self) -> u64 {
        self.0.len() as u64
    }

    /// Each root with its count.
    pub fn iter(&self) -> impl Iterator<Item = (u32, u32)> {
        let (mut rest, mut root) = (&self.0[..], 0u32);
        std::iter::from_fn(move || {
            let ((distance, count), after) = postcard::take_from_bytes(rest).ok()?;
            (rest, root) = (after, root.checked_add(distance)?);
            Some((root, count))
        })
    }
}
