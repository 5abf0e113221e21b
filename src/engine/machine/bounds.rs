//! Shares out the process's memory among the bounds that no flag has set.

use std::num::NonZeroUsize;

use super::MemoryLimits;
use crate::pipeline::Settings;

const LEAST_BYTES: u64 = 1 << 20;
/// A worker comes with a socket thread, and each has a stack and pages of the allocator.
const MEMORY_PER_THREAD: u64 = 32 << 20;

/// The bounds that were given.
#[derive(Clone, Copy, Debug, Default)]
pub struct GivenBounds {
    pub requests: Option<u64>,
    pub indexes: Option<u64>,
    pub tables: Option<u64>,
    pub scratch: Option<u64>,
    pub hot_rows: u64,
    pub is_scratch_in_memory: bool,
}

impl GivenBounds {
    /// All bounds together stay within three quarters of the memory. The rest is for the program,
    /// its sockets, its allocator and the page cache.
    pub fn settings(self, limits: MemoryLimits) -> Settings {
        let (usual, usable) = (Settings::default(), limits.usable());
        let mut in_memory = vec![
            (self.requests, usable / 4),
            (self.indexes, usual.index_bytes.min(usable / 8)),
            (self.tables, usable / 4),
        ];
        let scratch = usual.scratch_bytes.min(limits.address_space / 4);
        if self.is_scratch_in_memory {
            in_memory.push((self.scratch, scratch.min(usable / 8)));
        }
        let given =
            (in_memory.iter().filter_map(|of| of.0)).fold(self.hot_rows, u64::saturating_add);
        let defaults: u64 = (in_memory.iter().filter(|of| of.0.is_none()).map(|of| of.1)).sum();
        let left = (usable / 4 * 3).saturating_sub(given);
        // However much was given, a default stays large enough to be of use.
        let scale = (left as f64 / defaults.max(1) as f64).clamp(0.125, 1.0);
        let bounds = Vec::from_iter(in_memory.into_iter().map(|(given, default)| {
            given.unwrap_or(((default as f64 * scale) as u64).max(LEAST_BYTES))
        }));
        let affordable = NonZeroUsize::new((usable / MEMORY_PER_THREAD) as usize);
        Settings {
            threads: usual.threads.min(affordable.unwrap_or(NonZeroUsize::MIN)),
            memory_bytes: bounds[0],
            index_bytes: bounds[1],
            table_bytes: bounds[2],
            scratch_bytes: (bounds.get(3).copied().or(self.scratch)).unwrap_or(scratch),
            ..usual
        }
    }
}
