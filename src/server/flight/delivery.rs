//! The sink that is a Flight stream: a reply as messages, each gathered just before it is sent.
//!
//! While cores are idle, workers gather a few chunks ahead of the socket. Once every core has a
//! job, the socket's own thread gathers small chunks, and sends each while it is still in cache.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::{BoxFuture, FutureExt};
use hopfeed_engine::gather::{
    Cutter, GatherError, Slice, gather_chunk, pack, packing_bytes, refer,
};
use hopfeed_engine::pipeline::{BatchSink, Gatherers, PipelineError, Reply, Timings};
use hopfeed_proto::framing::ChunkLayout;
use hopfeed_proto::{Chunk, Piece, Shard};

use super::buffers::{BufferPool, PooledBuffer};
use super::chunking::{ChunkSize, Chunking, Chunkings};

/// A small chunk that takes this long has waited for the disk, which a socket's thread must not.
const MOST_SOCKET_TIME: Duration = Duration::from_millis(50);

pub(super) struct ChunkSink {
    pub chunkings: Arc<Chunkings>,
    pub size: ChunkSize,
    pub packs: bool,
    /// Where the client fetches rows from their owners, if it does.
    pub shards: Option<Arc<[Shard]>>,
    pub graph_name: String,
}

/// The chunks of a reply that have not been handed on.
pub(super) struct Chunks {
    reply: Arc<Reply>,
    cutter: Cutter,
    count: u64,
    by_workers: Chunking,
    by_socket: Option<Chunking>,
    /// A small reply's only one.
    ready: Option<Message>,
}

/// A chunk that has been cut.
struct Uncopied {
    reply: Arc<Reply>,
    slices: Vec<Slice>,
    is_first: bool,
    is_last: bool,
    buffers: Arc<BufferPool>,
}

pub(super) struct Message {
    layout: ChunkLayout,
    lease: PooledBuffer,
    spent: Duration,
    pub is_last: bool,
}

impl BatchSink for ChunkSink {
    const MAY_RUN_IN_PLACE: bool = true;

    type Output = Chunks;

    fn held_bytes(&self, reply: &Reply) -> u64 {
        self.chunkings.of(reply, self.size).held_bytes(reply)
            + if self.packs {
                packing_bytes(&reply.tensors)
            } else {
                0
            }
    }

    fn receive(&self, mut reply: Reply, _: &AtomicBool) -> Result<Chunks, PipelineError> {
        let Reply {
            tensors, header, ..
        } = &mut reply;
        if let Some(shards) = &self.shards {
            refer(tensors, header);
            if !header.referrals.is_empty() {
                (header.graph, header.shards) = (self.graph_name.clone(), shards.to_vec());
            }
        }
        if self.packs {
            pack(tensors, &mut header.shapes)?;
        }
        let mut chunks = Chunks {
            by_workers: self.chunkings.of(&reply, self.size),
            by_socket: self.chunkings.cached(&reply, self.size),
            reply: Arc::new(reply),
            cutter: Cutter::default(),
            count: 0,
            ready: None,
        };
        // It is gathered at once, which saves two hand-overs between threads.
        if let Some(small) = chunks
            .by_socket
            .clone()
            .filter(|small| chunks.reply.bytes() <= small.bytes)
        {
            let only = chunks.cut(&small).expect("there is always one").gather()?;
            chunks.ready = Some(Message {
                spent: Duration::ZERO,
                ..only
            });
        }
        Ok(chunks)
    }
}

impl Chunks {
    /// A reply without values has one chunk too.
    fn cut(&mut self, chunking: &Chunking) -> Option<Uncopied> {
        let (tensors, is_first) = (&self.reply.tensors, self.count == 0);
        if self.cutter.is_finished(tensors) && !is_first {
            return None;
        }
        self.count += 1;
        Some(Uncopied {
            slices: self.cutter.next_chunk(tensors, chunking.bytes),
            is_last: self.cutter.is_finished(tensors),
            is_first,
            reply: self.reply.clone(),
            buffers: chunking.buffers.clone(),
        })
    }
}

impl Uncopied {
    fn gather(self) -> Result<Message, GatherError> {
        let (started, tensors) = (Instant::now(), &self.reply.tensors);
        let piece = |Slice { tensor, bytes }: &Slice| Piece {
            tensor: *tensor as u32,
            offset: (bytes.start / tensors[*tensor].dtype.size()) as u64,
            body_start: 0,
            body_bytes: bytes.len() as u32,
        };
        let about = Chunk {
            header: self.is_first.then(|| self.reply.header.clone()),
            pieces: self.slices.iter().map(piece).collect(),
            footer: None,
        };
        let dtypes = Vec::from_iter(tensors.iter().map(|tensor| tensor.dtype));
        let layout = ChunkLayout::new(&dtypes, about, self.is_last);
        let mut lease = self.buffers.take(layout.buffer_bytes());
        gather_chunk(&self.slices, tensors, layout.write(&mut lease.buffer))?;
        Ok(Message {
            layout,
            lease,
            spent: started.elapsed(),
            is_last: self.is_last,
        })
    }
}

impl Message {
    pub fn into_bytes(mut self, timings: &Timings) -> Bytes {
        if self.is_last {
            self.layout
                .write_footer(&mut self.lease.buffer, &timings.footer());
        }
        Bytes::from_owner(self.lease).slice(self.layout.message())
    }
}

type Gathering = BoxFuture<'static, Result<Result<Message, GatherError>, PipelineError>>;

/// No worker waits for the reader: the next chunk is started only when one has been taken.
pub(super) struct Delivery {
    chunks: Chunks,
    gatherers: Gatherers,
    gathering: VecDeque<Gathering>,
    pub timings: Timings,
    last_taken: Instant,
    is_complete: bool,
}

impl Delivery {
    pub fn new((chunks, timings, gatherers): (Chunks, Timings, Gatherers)) -> Self {
        tracing::debug!("stream started");
        Self {
            chunks,
            gatherers,
            gathering: VecDeque::new(),
            timings,
            last_taken: Instant::now(),
            is_complete: false,
        }
    }

    pub fn reply(&self) -> &Reply {
        &self.chunks.reply
    }

    /// It must not be called after the last.
    pub async fn next_message(&mut self) -> Result<Message, PipelineError> {
        self.timings.send += self.last_taken.elapsed();
        let message = match (self.chunks.ready.take(), self.gather_ahead()) {
            (Some(ready), _) => ready,
            (None, Some(small)) if self.gathering.is_empty() => {
                let message = self.chunks.cut(&small).expect("one is left").gather()?;
                self.chunks
                    .by_socket
                    .take_if(|_| message.spent > MOST_SOCKET_TIME);
                message
            }
            (None, _) => {
                let message = self.gathering.pop_front().expect("one is left").await??;
                self.gatherers.note_time(message.spent);
                self.gather_ahead();
                message
            }
        };
        self.timings.gather += message.spent;
        (self.last_taken, self.is_complete) = (Instant::now(), message.is_last);
        Ok(message)
    }

    /// Returns the socket's own chunking instead, where that is the faster now.
    fn gather_ahead(&mut self) -> Option<Chunking> {
        if self.chunks.by_socket.is_some() && self.gatherers.are_all_busy() {
            return self.chunks.by_socket.clone();
        }
        let chunking = self.chunks.by_workers.clone();
        while self.gathering.len() < chunking.window {
            let chunk = self.chunks.cut(&chunking)?;
            self.gathering
                .push_back(self.gatherers.spawn(|| chunk.gather()).boxed());
        }
        None
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        tracing::debug!(
            complete = self.is_complete,
            chunks = self.chunks.count,
            bytes = self.reply().bytes(),
            timings = ?self.timings,
            "stream ended"
        );
    }
}
