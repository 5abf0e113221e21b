//! Lists of integers in as few bits as they need, and sorted ones as counts. `Run` in `reply.proto`
//! defines the form.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use hopfeed_store::Dtype;

use crate::Run;

/// A number of this many bits can be read with one load, wherever in a byte it starts.
const MOST_BITS: u32 = 56;
/// A shorter stretch of ascending values is not worth a run of its own.
const LEAST_SORTED: usize = 64;
const MOST_SORTED_RUNS: usize = 16;

/// A tensor's values, one list after another.
#[derive(Default)]
pub struct Packed {
    pub runs: Vec<Run>,
    pub words: Vec<u64>,
}

impl Run {
    fn bytes(&self) -> Option<usize> {
        let bits = (self.length as usize).checked_mul(self.bits as usize)?;
        Some(bits.div_ceil(64) * 8).filter(|_| (1..=MOST_BITS).contains(&self.bits))
    }
}

/// `None` if the runs are impossible.
pub fn packed_bytes(runs: &[Run]) -> Option<usize> {
    (runs.iter()).try_fold(0usize, |sum, run| sum.checked_add(run.bytes()?))
}

impl Packed {
    pub fn takes(dtype: Dtype) -> bool {
        !dtype.is_float() && !matches!(dtype, Dtype::Int8 | Dtype::Uint16)
    }

    /// Appends values of a dtype that it [takes](Self::takes). `None` if they are too far apart.
    pub fn push(&mut self, dtype: Dtype, values: &[u8]) -> Option<()> {
        match dtype {
            _ if values.is_empty() => Some(()),
            Dtype::Bool | Dtype::Uint8 => self.push_list(values),
            Dtype::Int16 => self.push_list::<i16>(cast_slice(values)),
            Dtype::Int32 => self.push_list::<i32>(cast_slice(values)),
            Dtype::Uint32 => self.push_list::<u32>(cast_slice(values)),
            _ => self.push_list::<i64>(cast_slice(values)),
        }
    }

    fn push_list<T: Copy + Ord + Into<i64>>(&mut self, mut values: &[T]) -> Option<()> {
        for _ in 0..MOST_SORTED_RUNS {
            let sorted = values.chunk_by(T::le).next().unwrap_or_default();
            if sorted.len() < LEAST_SORTED {
                break;
            }
            match counts_of(sorted) {
                Some(counts) => self.push_run(&counts, Some(sorted[0].into()))?,
                None => self.push_run(sorted, None)?,
            }
            values = &values[sorted.len()..];
        }
        self.push_run(values, None)
    }

    /// With `first`, the numbers say how often each value from that one on occurs.
    fn push_run<T: Copy + Ord + Into<i64>>(&mut self, of: &[T], first: Option<i64>) -> Option<()> {
        let Some(&one) = of.first() else {
            return Some(());
        };
        let widen = |(least, most): (T, T), &value: &T| (least.min(value), most.max(value));
        let (least, most) = of.iter().fold((one, one), widen);
        let base = if first.is_some() { 0 } else { least.into() };
        let run = Run {
            length: of.len() as u64,
            bits: (most.into().abs_diff(base) | 1).ilog2() + 1,
            base: first.unwrap_or(base),
            are_counts: first.is_some(),
        };
        let start = self.words.len();
        self.words.resize(start + run.bytes()? / 8 + 1, 0);
        let (out, bits) = (cast_slice_mut(&mut self.words[start..]), run.bits);
        let number = |value: T| value.into().wrapping_sub(base) as u64;
        let mut writer = BitWriter::default();
        // Each write waits for the one before, so two numbers go at a time where they fit.
        let (pairs, rest) = match 2 * bits <= MOST_BITS {
            true => of.as_chunks(),
            false => (&[][..], of),
        };
        for &[low, high] in pairs {
            writer.write(number(low) | number(high) << bits, 2 * bits, out);
        }
        (rest.iter()).for_each(|&value| writer.write(number(value), bits, out));
        self.words.pop();
        self.runs.push(run);
        Some(())
    }
}

/// `None` where most of the values between the first and the last do not occur.
fn counts_of<T: Copy + Into<i64>>(sorted: &[T]) -> Option<Vec<u32>> {
    let offset = |value: T| value.into().abs_diff(sorted[0].into()) as usize;
    let last = offset(*sorted.last()?);
    if last / 2 > sorted.len() || sorted.len() > u32::MAX as usize {
        return None;
    }
    // It first notes where each value ends, since an increment would wait for the one before.
    let mut counts = vec![0; last + 1];
    (sorted.iter().zip(1..)).for_each(|(&value, end)| counts[offset(value)] = end);
    let mut before = 0;
    for count in &mut counts {
        let end = before.max(*count);
        (*count, before) = (end - before, end);
    }
    Some(counts)
}

#[derive(Default)]
struct BitWriter {
    /// The bits that do not fill a byte yet, and their count.
    pending: u64,
    filled: u32,
    at: usize,
}

impl BitWriter {
    /// `out` has eight bytes to spare.
    #[inline(always)]
    fn write(&mut self, number: u64, bits: u32, out: &mut [u8]) {
        let (word, filled) = (self.pending | number << self.filled, self.filled + bits);
        out[self.at..][..8].copy_from_slice(&word.to_le_bytes());
        (self.pending, self.filled) = (word >> (filled & !7), filled & 7);
        self.at += filled as usize / 8;
    }
}

/// Writes the values as integers of `size` bytes. `None` unless they fill `out` exactly.
pub fn unpack(runs: &[Run], mut packed: Vec<u8>, size: usize, out: &mut [u8]) -> Option<()> {
    packed_bytes(runs).filter(|&bytes| bytes == packed.len() && !out.is_empty())?;
    packed.extend([0; 8]);
    match size {
        1 => unpack_as(runs, &packed, out, |value| value as u8),
        2 => unpack_as(runs, &packed, out, |value| value as u16),
        4 => unpack_as(runs, &packed, out, |value| value as u32),
        _ => unpack_as(runs, &packed, out, |value| value),
    }
}

fn unpack_as<T: Pod>(
    runs: &[Run],
    mut packed: &[u8],
    out: &mut [u8],
    narrow: impl Fn(u64) -> T,
) -> Option<()> {
    let mut out: &mut [T] = cast_slice_mut(out);
    for run in runs {
        let (bits, base, bytes) = (run.bits as usize, run.base as u64, packed);
        let numbers = (0..run.length as usize).map(|index| {
            let word = bytes[index * bits / 8..]
                .first_chunk()
                .expect("it is padded");
            u64::from_le_bytes(*word) >> (index * bits % 8) & ((1 << bits) - 1)
        });
        if run.are_counts {
            for (offset, count) in (0..).zip(numbers) {
                (out.split_off_mut(..count as usize)?).fill(narrow(base.wrapping_add(offset)));
            }
        } else {
            (out.split_off_mut(..run.length as usize)?
                .iter_mut()
                .zip(numbers))
            .for_each(|(out, number)| *out = narrow(base.wrapping_add(number)));
        }
        packed = &packed[run.bytes()?..];
    }
    out.is_empty().then_some(())
}
