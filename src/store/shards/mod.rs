//! A store that is spread over several servers, and how one of them asks the others.
//!
//! A **shard** holds a run of the partitions. It is the **owner** of their nodes, of those nodes'
//! in-edges, and of the rows of both. The other shards of its group are its **peers**. A question
//! is defined beside the code that needs its answer. Here it is only bytes with a [`Topic`].

mod fetch;
mod hot;
mod owners;
mod placement;
mod question;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(super) use fetch::Away;
pub use fetch::{Fetcher, RowsAsked, Share, TableName};
pub use owners::{Owners, Page};
pub use placement::{Shard, Topology};
pub use question::{Envelope, PeerError, Topic, decode, encode, raw};

/// A call costs as much CPU time as half a megabyte in it.
const BYTES_PER_CALL: usize = 4 << 20;
const MOST_STRETCH_BYTES: usize = 32 << 20;
const CANCEL_POLL: Duration = Duration::from_millis(50);

/// For work that nobody cancels.
pub static NEVER: AtomicBool = AtomicBool::new(false);

pub struct Call {
    pub peer: usize,
    pub topic: Topic,
    /// One after the other.
    pub body: [Bytes; 2],
    pub answer: mpsc::SyncSender<Result<Bytes, PeerError>>,
}

/// Starts a call without waiting. Dropping what it returns abandons the call.
pub type Dialler = Arc<dyn Fn(Call) -> Box<dyn Send> + Send + Sync>;

/// The shards of one graph, as one of them sees them.
pub struct Group {
    pub own: Shard,
    graph: String,
    pub(super) fingerprint: String,
    dial: Dialler,
}

impl std::fmt::Debug for Group {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.own.fmt(formatter)
    }
}

#[must_use]
pub struct Pending {
    answer: mpsc::Receiver<Result<Bytes, PeerError>>,
    _call: Box<dyn Send>,
}

impl Group {
    pub(super) fn new(own: Shard, graph: &str, fingerprint: &str, dial: Dialler) -> Arc<Self> {
        Arc::new(Self {
            own,
            graph: graph.into(),
            fingerprint: fingerprint.into(),
            dial,
        })
    }

    pub fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let Shard { index, count } = self.own;
        (0..count).filter(move |&peer| peer != index)
    }

    pub fn ask(&self, peer: usize, topic: Topic, question: &impl Serialize) -> Pending {
        self.ask_with(peer, topic, question, &Bytes::new())
    }

    /// For a question that ends with the same encoded `rest` for every peer.
    pub fn ask_with(
        &self,
        peer: usize,
        topic: Topic,
        start: &impl Serialize,
        rest: &Bytes,
    ) -> Pending {
        let envelope = Envelope {
            topic,
            graph: &self.graph,
            fingerprint: &self.fingerprint,
            to: Shard {
                index: peer,
                ..self.own
            },
        };
        let (sender, answer) = mpsc::sync_channel(1);
        let _call = (self.dial)(Call {
            peer,
            topic,
            body: [encode(&(envelope, start)).into(), rest.clone()],
            answer: sender,
        });
        Pending { answer, _call }
    }

    pub fn ask_all(&self, topic: Topic, question: &impl Serialize) -> Vec<Pending> {
        let question = encode(question).into();
        (self
            .peers()
            .map(|peer| self.ask_with(peer, topic, &(), &question)))
        .collect()
    }

    /// For a question whose answer says only that it is done.
    pub fn tell_all(&self, topic: Topic, question: &impl Serialize) -> Result<(), PeerError> {
        (self.ask_all(topic, question).into_iter())
            .try_for_each(|call| call.bytes(&NEVER).map(drop))
    }
}

/// How many bytes of rows a shard of this many fetches at a time.
pub fn stretch_bytes(shards: usize) -> usize {
    (shards * BYTES_PER_CALL).min(MOST_STRETCH_BYTES)
}

impl Pending {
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
