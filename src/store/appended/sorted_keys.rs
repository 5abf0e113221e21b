//! Ascending keys, with a table of equal-width buckets that makes a search about one step.

#[derive(Debug, Default)]
pub struct SortedKeys {
    keys: Vec<u64>,
    shift: u32,
    /// For each bucket, the keys before it. The buckets start at the lowest key.
    starts: Vec<u32>,
}

impl SortedKeys {
    /// There must be fewer than 2^32.
    pub fn new(keys: Vec<u64>) -> Self {
        Self::with_buckets(keys, 1)
    }

    /// With more buckets than keys, most searches for other keys end at an empty one.
    pub fn with_buckets(keys: Vec<u64>, least: usize) -> Self {
        let (Some(&lowest), Some(&highest)) = (keys.first(), keys.last()) else {
            return Self::default();
        };
        let shift = ((highest - lowest) / keys.len().max(least) as u64 + 1).ilog2();
        let mut starts = vec![0; ((highest - lowest) >> shift) as usize + 2];
        for key in &keys {
            starts[((key - lowest) >> shift) as usize + 1] += 1;
        }
        for bucket in 1..starts.len() {
            starts[bucket] += starts[bucket - 1];
        }
        Self {
            keys,
            shift,
            starts,
        }
    }

    #[inline(always)]
    pub fn keys(&self) -> &[u64] {
        &self.keys
    }

    #[inline(always)]
    fn bucket(&self, key: u64) -> usize {
        let offset = key.saturating_sub(self.keys.first().copied().unwrap_or(0));
        ((offset >> self.shift) as usize).min(self.starts.len().saturating_sub(1))
    }

    #[inline(always)]
    pub fn prefetch_bucket(&self, key: u64) {
        crate::prefetch(self.starts.as_ptr().wrapping_add(self.bucket(key)));
    }

    /// Where a search for the key starts.
    #[inline(always)]
    pub fn count_before_bucket(&self, key: u64) -> usize {
        self.starts
            .get(self.bucket(key))
            .map_or(0, |&count| count as usize)
    }

    /// How many keys are below this one.
    #[inline(always)]
    pub fn count_below(&self, key: u64) -> usize {
        let Some(offset) = (self.keys.first()).and_then(|&lowest| key.checked_sub(lowest)) else {
            return 0;
        };
        let bucket = (offset >> self.shift) as usize;
        let Some(&end) = self.starts.get(bucket.saturating_add(1)) else {
            return self.keys.len();
        };
        let start = self.starts[bucket] as usize;
        start + self.keys[start..end as usize].partition_point(|&other| other < key)
    }

    #[inline(always)]
    pub fn rank(&self, key: u64) -> Option<usize> {
        Some(self.count_below(key)).filter(|&rank| self.keys.get(rank) == Some(&key))
    }
}
