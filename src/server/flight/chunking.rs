//! How large a reply's chunks are, and how many are gathered ahead of the socket.

use std::sync::Arc;

use hopfeed_cluster::block_bytes;
use hopfeed_engine::gather::Tensor;
use hopfeed_engine::pipeline::{Reply, Settings};

use super::buffers::BufferPool;

/// The most chunks that one stream gathers ahead, however many workers there are.
const MAX_WINDOW: usize = 16;
/// Chunks that have been gathered, and have not yet left the socket's buffers.
const CHUNKS_IN_TRANSIT: usize = 2;
const LARGE_FACTOR: usize = 4;
/// A shard's chunk is up to this many times the usual, so that it makes fewer calls for rows.
const MOST_SHARD_FACTOR: usize = 16;
/// With fewer, gathering would hardly overlap sending.
const LEAST_LARGE_CHUNKS: usize = 8;
/// Each chunk lists every tensor, so a reply with more than these gets chunks in proportion.
const TENSORS_PER_CHUNK: usize = 128;
const MOST_WIDE_BYTES: usize = 256 << 20;
/// A chunk of this size is still in the core's own cache when the kernel copies it.
const CACHED_BYTES: usize = 256 << 10;
/// With less for each tensor, listing them would cost more than the cache saves.
const CACHED_BYTES_PER_TENSOR: usize = 8 << 10;

/// What a client can take. Many gRPC clients refuse a message of over 4 MiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChunkSize {
    Usual,
    /// Larger in a large reply, and in one of many tensors.
    Large,
    /// Whatever is fastest for the server, which may be far smaller too.
    Any,
}

/// Chunks of one size.
#[derive(Clone, Debug)]
pub(super) struct Chunking {
    pub bytes: usize,
    /// The most that `bytes` can be within the memory.
    most_bytes: usize,
    pub window: usize,
    pub buffers: Arc<BufferPool>,
}

#[derive(Debug)]
pub(super) struct Chunkings {
    cached: Chunking,
    usual: Chunking,
    large: Chunking,
    /// Only on a shard.
    sharded: Option<Chunking>,
}

impl Chunking {
    pub fn held_bytes(&self, reply: &Reply) -> u64 {
        let bytes = (reply.tensors.iter().map(Tensor::unit_bytes)).fold(self.bytes, usize::max);
        reply.bytes().min((self.window + CHUNKS_IN_TRANSIT) * bytes) as u64
    }
}

impl Chunkings {
    pub fn new(settings: &Settings, share_bytes: u64) -> Self {
        let (threads, usual_bytes) = (settings.threads.get(), settings.chunk_bytes);
        let chunking = |bytes: usize, window: usize| {
            // With little memory, chunks are smaller so as to leave most of a share for sampling.
            let affordable = share_bytes as usize / 4 / (window + CHUNKS_IN_TRANSIT);
            let bytes = bytes.min(affordable.max(64));
            // Idle buffers are outside every reservation.
            let spare = settings.memory_bytes as usize / 8 / bytes;
            Chunking {
                bytes,
                most_bytes: affordable.min(MOST_WIDE_BYTES),
                window,
                buffers: BufferPool::new(bytes, spare.min(4 * window + 2 * threads)),
            }
        };
        // A shard's tasks also wait for its peers, so it starts one more.
        let few = (threads + usize::from(settings.has_peers())).clamp(2, MAX_WINDOW / 2);
        let sharded_bytes = block_bytes(settings.shards).min(usual_bytes * MOST_SHARD_FACTOR);
        Self {
            cached: chunking(usual_bytes.min(CACHED_BYTES), few),
            usual: chunking(usual_bytes, (2 * threads).min(MAX_WINDOW)),
            large: chunking(usual_bytes * LARGE_FACTOR, few),
            sharded: settings.has_peers().then(|| chunking(sharded_bytes, few)),
        }
    }

    /// For chunks that the workers gather.
    pub fn of(&self, reply: &Reply, size: ChunkSize) -> Chunking {
        let is_large = reply.bytes() >= LEAST_LARGE_CHUNKS * self.large.bytes;
        let mut chunking = match (size, &self.sharded) {
            (ChunkSize::Any, Some(sharded)) if reply.tensors.iter().any(Tensor::is_fetched) => {
                sharded.clone()
            }
            (ChunkSize::Large, _) if is_large => self.large.clone(),
            _ => self.usual.clone(),
        };
        if size != ChunkSize::Usual {
            let wide = (self.usual.bytes).saturating_mul(reply.tensors.len() / TENSORS_PER_CHUNK);
            let wide = wide.min(reply.bytes() / LEAST_LARGE_CHUNKS);
            chunking.bytes = wide.min(chunking.most_bytes).max(chunking.bytes);
        }
        chunking
    }

    /// For chunks that the socket's own thread gathers, if the reply can have those.
    pub fn cached(&self, reply: &Reply, size: ChunkSize) -> Option<Chunking> {
        let has_few_tensors = reply.tensors.len() <= CACHED_BYTES / CACHED_BYTES_PER_TENSOR;
        let is_quick = reply.tensors.iter().all(Tensor::is_quick_to_fill);
        (size == ChunkSize::Any && has_few_tensors && is_quick).then(|| self.cached.clone())
    }
}
