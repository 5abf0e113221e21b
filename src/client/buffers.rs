//! Reuses the memory of batches, because filling fresh pages costs several times the copy itself.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use arrow_buffer::MutableBuffer;
use hopfeed_store::{Mapping, locked};
use memmap2::MmapMut;

use crate::{Error, Kind, TensorKey};

/// Below this the allocator reuses memory well enough by itself.
const LEAST_POOLED_BYTES: usize = 64 << 10;
/// From this size on, memory is mapped: it can have huge pages, and its lack is no abort.
const LEAST_MAPPED_BYTES: usize = 2 << 20;
/// A buffer is at most this many times its values, or a small batch that is kept would hold the
/// memory of a large one.
const MOST_EXCESS: usize = 4;

/// Bytes that start at a multiple of 64.
pub type Memory = Box<dyn DerefMut<Target = [u8]> + Send + Sync>;
type Idle = Mutex<Vec<Memory>>;

/// Has buffers for each tensor apart, so that keeping a batch's labels frees its features.
///
/// It never waits: with no buffer idle it makes one.
#[derive(Default)]
pub struct BufferPool {
    /// For each tensor.
    most_idle: AtomicUsize,
    idle: Mutex<HashMap<TensorKey, Arc<Idle>>>,
}

/// Memory of the caller's for the tensors of one call, such as pinned pages. A tensor that does not
/// fit its own goes to the pool's.
#[derive(Default)]
pub struct LentBuffers(pub Mutex<HashMap<TensorKey, Memory>>);

/// The values of one tensor. Its memory goes back to its pool when it is dropped.
pub struct Buffer {
    memory: Option<Memory>,
    len: usize,
    home: Weak<Idle>,
    most_idle: usize,
    pub is_lent: bool,
}

fn allocate(bytes: usize) -> Result<Memory, Error> {
    if bytes < LEAST_MAPPED_BYTES {
        return Ok(Box::new(MutableBuffer::from_len_zeroed(bytes)));
    }
    let memory = MmapMut::map_anon(bytes).map_err(|cause| {
        let advice = "use smaller batches, or keep fewer";
        Error::new(
            Kind::TooLarge,
            format!("cannot allocate {bytes} bytes: {cause}; {advice}"),
        )
    })?;
    memory.use_huge_pages();
    Ok(Box::new(memory))
}

impl BufferPool {
    pub fn keep_at_least(&self, most_idle: usize) {
        self.most_idle.fetch_max(most_idle, Relaxed);
    }

    pub fn clear(&self) {
        let _freed_outside_the_lock = std::mem::take(&mut *locked(&self.idle));
    }

    /// Its values are those of an earlier batch.
    pub(crate) fn take(
        &self,
        key: &TensorKey,
        len: usize,
        lent: &LentBuffers,
    ) -> Result<Buffer, Error> {
        let memory = locked(&lent.0)
            .remove(key)
            .filter(|memory| memory.len() >= len);
        let most_idle = self.most_idle.load(Relaxed);
        let mut buffer = Buffer {
            is_lent: memory.is_some(),
            memory,
            len,
            home: Weak::new(),
            most_idle,
        };
        if buffer.is_lent {
            return Ok(buffer);
        }
        if len < LEAST_POOLED_BYTES || most_idle == 0 {
            buffer.memory = Some(allocate(len)?);
            return Ok(buffer);
        }
        let idle = locked(&self.idle).entry(key.clone()).or_default().clone();
        let reused = {
            let mut idle = locked(&idle);
            let at = (idle.iter()).rposition(|memory| memory.len() / MOST_EXCESS <= len);
            at.map(|at| idle.remove(at))
        };
        // Batches differ in size, and pages that are never written cost nothing.
        let memory = reused.filter(|memory| memory.len() >= len);
        buffer.memory = Some(memory.map_or_else(|| allocate(len.saturating_add(len / 4)), Ok)?);
        buffer.home = Arc::downgrade(&idle);
        Ok(buffer)
    }
}

impl Buffer {
    /// It belongs to no pool.
    pub fn zeroed(len: usize) -> Result<Self, Error> {
        Ok(Self {
            memory: Some(allocate(len)?),
            len,
            home: Weak::new(),
            most_idle: 0,
            is_lent: false,
        })
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory.as_ref().expect("it is taken only on drop")[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory.as_mut().expect("it is taken only on drop")[..self.len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // In a forked child, a lock may be held by a thread that is not there.
        if let Some(home) = self.home.upgrade()
            && let Ok(mut idle) = home.try_lock()
        {
            idle.extend(self.memory.take());
            // The oldest goes, so that the pool follows the size of the batches.
            self.memory = (idle.len() > self.most_idle).then(|| idle.remove(0));
        }
    }
}
