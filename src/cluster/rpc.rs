//! The methods that shards call on each other, and the encoding of their requests and replies.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::Duration;

use bytes::Bytes;
use hopfeed_engine::VersionId;
use hopfeed_engine::derive::Derivation;
use hopfeed_engine::source::PeerError;
use hopfeed_store::Shard;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::task::JoinSet;

const CANCEL_POLL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RpcMethod {
    Rows,
    Run,
    QuantizedRows,
    Ranges,
    Picks,
    Ends,
    Spans,
    Scan,
    LinkCounts,
    Links,
    ListedEdges,
    Suspects,
    Ranking,
    Upload,
    Edges,
    NextStep,
    Facts,
}

/// Comes before every request, so that no answer is ever from another store or shard.
#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope<'a> {
    pub method: RpcMethod,
    pub graph: &'a str,
    pub version: VersionId,
    /// The rows that the request lays over that version, or nothing.
    #[serde(serialize_with = "raw::serialize")]
    pub segment: &'a [u8],
    /// How far the request's transforms have been applied to that version.
    pub derivation: Derivation,
    pub to: Shard,
}

impl<'a> Envelope<'a> {
    /// Also returns the request.
    pub fn open(body: &'a [u8]) -> Result<(Self, &'a [u8]), PeerError> {
        postcard::take_from_bytes(body).map_err(|_| PeerError::Malformed)
    }
}

/// A call that has been started. Dropping it abandons the call.
#[must_use]
pub struct Pending {
    answer: mpsc::Receiver<Result<Bytes, PeerError>>,
    _task: JoinSet<()>,
}

impl Pending {
    pub fn start(
        runtime: &Handle,
        call: impl Future<Output = Result<Bytes, PeerError>> + Send + 'static,
    ) -> Self {
        let ((sender, answer), mut task) = (mpsc::sync_channel(1), JoinSet::new());
        let calling = async move {
            let _ = sender.send(call.await);
        };
        task.spawn_on(calling, runtime);
        Self {
            answer,
            _task: task,
        }
    }

    /// Blocks the thread.
    pub fn bytes(self, cancelled: &AtomicBool) -> Result<Bytes, PeerError> {
        loop {
            match self.answer.recv_timeout(CANCEL_POLL) {
                Ok(answer) => return answer,
                Err(mpsc::RecvTimeoutError::Timeout) if !cancelled.load(Relaxed) => {}
                Err(_) => return Err(PeerError::Cancelled),
            }
        }
    }

    pub fn decoded<T: DeserializeOwned>(self, cancelled: &AtomicBool) -> Result<T, PeerError> {
        decode(&self.bytes(cancelled)?)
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
