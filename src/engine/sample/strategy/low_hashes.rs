//! The loop in which LABOR spends most of its time: it hashes the source of every in-edge.
//!
//! It is written for the compiler to vectorise. Only AVX-512 multiplies 64-bit numbers in vectors,
//! so the same code is compiled for that too, which takes a third off a batch.

use crate::sample::Key;

/// A node's records, and the words in each.
type Records<'a> = (&'a [u32], usize);

/// Appends (hash, rank) of the edges whose hashes are at most `limit`. Returns the count of
/// different sources, given that equal ones are adjacent.
#[allow(unsafe_code)]
pub fn list_low_hashes(records: Records, key: Key, limit: u64, out: &mut Vec<(u64, u64)>) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512dq") && is_x86_feature_detected!("avx512vl") {
        #[target_feature(enable = "avx512dq,avx512vl")]
        fn wide(records: Records, key: Key, limit: u64, out: &mut Vec<(u64, u64)>) -> u64 {
            portable(records, key, limit, out)
        }
        // SAFETY: it needs nothing but the two features.
        return unsafe { wide(records, key, limit, out) };
    }
    portable(records, key, limit, out)
}

#[inline(always)]
fn portable((words, stride): Records, key: Key, limit: u64, out: &mut Vec<(u64, u64)>) -> u64 {
    match stride {
        1 => list(words.as_chunks::<1>().0, key, limit, out),
        2 => list(words.as_chunks::<2>().0, key, limit, out),
        _ => list(words.as_chunks::<3>().0, key, limit, out),
    }
}

#[inline(always)]
fn list<const WORDS: usize>(
    records: &[[u32; WORDS]],
    key: Key,
    limit: u64,
    out: &mut Vec<(u64, u64)>,
) -> u64 {
    let hash = |record: &[u32; WORDS]| key.with(record[0].into()).bits();
    let (mut repeats, mut previous) = (0, u32::MAX);
    for (first, block) in (0..).step_by(64).zip(records.chunks(64)) {
        let mut low = 0u64;
        for (place, record) in block.iter().enumerate() {
            low |= u64::from(hash(record) <= limit) << place;
        }
        let pairs = block.iter().zip(&block[1..]);
        let within: u32 = pairs.map(|(one, next)| u32::from(one[0] == next[0])).sum();
        repeats += u64::from(within) + u64::from(previous == block[0][0]);
        previous = block[block.len() - 1][0];
        while low != 0 {
            let place = low.trailing_zeros();
            out.push((hash(&block[place as usize]), first + u64::from(place)));
            low &= low - 1;
        }
    }
    records.len() as u64 - repeats
}
