//! Buffers for messages, which come back once the socket is done with them.
//!
//! The buffer returned last is handed out first, so a stream cycles through a few that stay in
//! the processor's cache.

use std::sync::{Arc, Mutex};

use arrow_buffer::MutableBuffer;
use hopfeed_store::locked;

/// Room in a buffer for what a message has beside its values.
const HEAD_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub struct BufferPool {
    buffer_bytes: usize,
    most_idle: usize,
    idle: Mutex<Vec<MutableBuffer>>,
}

pub struct PooledBuffer {
    pub buffer: MutableBuffer,
    pool: Option<Arc<BufferPool>>,
}

impl BufferPool {
    pub fn new(chunk_bytes: usize, most_idle: usize) -> Arc<Self> {
        Arc::new(Self {
            buffer_bytes: chunk_bytes + HEAD_BYTES,
            most_idle,
            idle: Mutex::default(),
        })
    }

    /// A buffer of at least `len` bytes. They may hold an earlier chunk.
    pub fn take(self: &Arc<Self>, len: usize) -> PooledBuffer {
        // A small message would tie up a whole buffer, and a huge row would not fit one.
        if !(self.buffer_bytes / 2..=self.buffer_bytes).contains(&len) {
            return PooledBuffer {
                buffer: MutableBuffer::from_len_zeroed(len),
                pool: None,
            };
        }
        let reused = locked(&self.idle).pop();
        PooledBuffer {
            buffer: reused.unwrap_or_else(|| MutableBuffer::from_len_zeroed(self.buffer_bytes)),
            pool: Some(self.clone()),
        }
    }
}

impl AsRef<[u8]> for PooledBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        if let Some(pool) = &self.pool
            && let mut idle = locked(&pool.idle)
            && idle.len() < pool.most_idle
        {
            idle.push(std::mem::take(&mut self.buffer));
        }
    }
}
