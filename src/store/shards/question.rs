//! The encoding of what shards ask each other, and why a question fails.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Shard;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Topic {
    Rows,
    Run,
    NarrowRows,
    Picks,
    Ends,
    Scan,
    TrueCount,
    ListedEdges,
    Suspects,
    Hazards,
    Supply,
}

/// Comes before every question, so that no answer is ever from another store or shard.
#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope<'a> {
    pub topic: Topic,
    pub graph: &'a str,
    pub fingerprint: &'a str,
    pub to: Shard,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum PeerError {
    /// The text names the peer.
    #[error("peer: {0}")]
    Down(Arc<str>),

    /// With the number of its gRPC status.
    #[error("{message} (at shard {peer})")]
    Refused {
        peer: usize,
        code: i32,
        message: String,
    },

    #[error("a message between shards is malformed; run one release of hopfeed on all of them")]
    Malformed,

    #[error("the request was cancelled")]
    Cancelled,
}

impl PeerError {
    /// Whether the same question may be answered later.
    pub fn may_pass(&self) -> bool {
        const UNAVAILABLE: i32 = 14;
        matches!(
            self,
            Self::Down(_)
                | Self::Refused {
                    code: UNAVAILABLE,
                    ..
                }
        )
    }

    pub fn unless(holds: bool) -> Result<(), Self> {
        holds.then_some(()).ok_or(Self::Malformed)
    }
}

impl<'a> Envelope<'a> {
    /// Also returns the question.
    pub fn open(body: &'a [u8]) -> Result<(Self, &'a [u8]), PeerError> {
        postcard::take_from_bytes(body).map_err(|_| PeerError::Malformed)
    }
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, Vec::new()).expect("every list knows its length")
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, PeerError> {
    postcard::from_bytes(bytes).map_err(|_| PeerError::Malformed)
}

/// For `#[serde(with)]`: a long list of numbers travels as its memory, in one copy.
pub mod raw {
    use bytemuck::Pod;
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<T: Pod, S: Serializer>(list: &[T], to: S) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(bytemuck::cast_slice(list))
    }

    pub fn deserialize<'de, T: Pod, D: Deserializer<'de>>(from: D) -> Result<Vec<T>, D::Error> {
        let bytes = <&[u8]>::deserialize(from)?;
        if bytes.len() % size_of::<T>() != 0 {
            return Err(D::Error::custom("part of a number"));
        }
        let numbers = bytes.chunks_exact(size_of::<T>());
        Ok(numbers.map(bytemuck::pod_read_unaligned).collect())
    }
}
