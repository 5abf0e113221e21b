//! One bucket of a node type's map from ids to numbers: a range of their hashes, in memory.

use hopfeed_schema::NO_NODE;
use hopfeed_store::{IdKind, id_hash, prefetch};

use super::id_files::read_key;
use crate::work::{Cursor, Sink};
use crate::{BuildError, Result};

/// What a bucket holds for each id, besides its text.
pub const BYTES_FOR_ID: u64 = 24;
/// Questions are answered in batches, so that their cache misses overlap.
const BATCH: usize = 256;

#[inline(always)]
pub fn bucket_of(key: &[u8], buckets: usize) -> usize {
    scale(id_hash(key), buckets)
}

#[inline(always)]
fn scale(fraction: u64, count: usize) -> usize {
    ((u128::from(fraction) * count as u128) >> 64) as usize
}

#[derive(Clone, Copy)]
struct Entry {
    hash: u64,
    number: u32,
    /// Where the key starts in the text, after its length. The hash of a fixed key stands for it.
    text_at: u32,
}

pub struct IdMap {
    kind: IdKind,
    buckets: usize,
    /// By hash, key and number.
    entries: Vec<Entry>,
    text: Vec<u8>,
    /// The first entry in each of as many equal ranges of the bucket's hashes as there are entries.
    starts: Vec<u32>,
}

impl IdMap {
    /// Each file lists numbers with their keys.
    pub fn load(kind: IdKind, buckets: usize, count: usize, files: Vec<Cursor>) -> Result<Self> {
        let bytes: u64 = files.iter().map(Cursor::remaining).sum();
        let mut text = Vec::with_capacity(if kind.is_fixed() { 0 } else { bytes as usize });
        let mut entries = Vec::with_capacity(count + 1);
        for mut file in files {
            while file.remaining() > 0 {
                let (number, key) = (file.value()?, read_key(&mut file, kind)?);
                let (hash, text_at) = (
                    id_hash(key),
                    text.len().try_into().expect("buckets are small"),
                );
                entries.push(Entry {
                    hash,
                    number,
                    text_at,
                });
                if !kind.is_fixed() {
                    text.extend((key.len() as u16).to_le_bytes().iter().chain(key));
                }
            }
        }
        if entries.len() != count {
            return Err(BuildError::ScratchLost);
        }
        let mut map = Self {
            kind,
            buckets,
            entries: Vec::new(),
            text,
            starts: vec![0; count + 1],
        };
        entries.sort_unstable_by(|a, b| {
            (a.hash.cmp(&b.hash)).then_with(|| (map.key(a), a.number).cmp(&(map.key(b), b.number)))
        });
        map.entries = entries;
        for index in 0..count {
            let range = map.range_of(map.entries[index].hash);
            map.starts[range + 1] += 1;
        }
        (1..=count).for_each(|range| map.starts[range] += map.starts[range - 1]);
        Ok(map)
    }

    fn key(&self, entry: &Entry) -> &[u8] {
        match self.text[entry.text_at as usize..].split_first_chunk() {
            Some((length, rest)) => &rest[..u16::from_le_bytes(*length).into()],
            None => &[],
        }
    }

    #[inline(always)]
    fn range_of(&self, hash: u64) -> usize {
        scale(hash.wrapping_mul(self.buckets as u64), self.entries.len())
    }

    /// In the order of the store's index.
    pub fn numbers(&self) -> impl Iterator<Item = u32> {
        self.entries.iter().map(|entry| entry.number)
    }

    /// The earliest node that repeats an id, and the one that had it first.
    pub fn first_repeat(&self) -> Option<(u32, u32)> {
        (self.entries.windows(2))
            .filter(|pair| pair[0].hash == pair[1].hash && self.key(&pair[0]) == self.key(&pair[1]))
            .map(|pair| (pair[1].number, pair[0].number))
            .min()
    }

    #[inline(always)]
    fn search(&self, start: u32, hash: u64, is_key: impl Fn(&Entry) -> bool) -> u32 {
        // Nearly always this passes all lower entries, and without a branch to mispredict.
        let rest = &self.entries[start as usize..];
        let lower = |next: &[Entry; 3]| next.iter().filter(|entry| entry.hash < hash).count();
        (rest[rest.first_chunk().map_or(0, lower)..].iter())
            .take_while(|entry| entry.hash <= hash)
            .find(|entry| entry.hash == hash && is_key(entry))
            .map_or(NO_NODE, |entry| entry.number)
    }

    /// Writes the number of each key that is asked about.
    pub fn answer(&self, mut questions: Cursor, answers: &mut Sink) -> Result<()> {
        while !self.kind.is_fixed() && questions.remaining() > 0 {
            let key = read_key(&mut questions, self.kind)?;
            let hash = id_hash(key);
            let number = self.search(self.starts[self.range_of(hash)], hash, |entry| {
                self.key(entry) == key
            });
            answers.write(&number.to_le_bytes())?;
        }
        let (mut hashes, mut found) = ([0; BATCH], [0; BATCH]);
        while let Some(keys) = questions.records(8)? {
            for keys in keys.as_chunks::<8>().0.chunks(BATCH) {
                let (hashes, found) = (&mut hashes[..keys.len()], &mut found[..keys.len()]);
                for (hash, key) in hashes.iter_mut().zip(keys) {
                    *hash = id_hash(key);
                    prefetch(&self.starts[self.range_of(*hash)]);
                }
                for (start, &hash) in found.iter_mut().zip(&*hashes) {
                    *start = self.starts[self.range_of(hash)];
                    let first = self.entries.as_ptr().wrapping_add(*start as usize);
                    prefetch(first);
                    prefetch(first.wrapping_add(2));
                }
                for (number, &hash) in found.iter_mut().zip(&*hashes) {
                    *number = self.search(*number, hash, |_| true);
                }
                answers.write(bytemuck::cast_slice(found))?;
            }
        }
        Ok(())
    }
}
