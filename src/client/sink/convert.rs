//! Makes delivered rows of those that were sent: ids as int64, and quantized rows in their stored
//! dtype. An int8 value is `q * scale`, taken in float32 and then rounded to that dtype.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use hopfeed_proto::Field;
use hopfeed_store::{Dtype, prefetch};

use super::cache::{Lookup, RowCache};
use crate::Error;

/// Cached rows are read this far behind the one whose read is being started.
const LOOKAHEAD: usize = 16;

/// Converts values that have one scale.
type Kernel = fn(&[u8], f32, &mut [u8]);

pub(super) struct Converter {
    pub dtype: Dtype,
    pub sent_row_bytes: usize,
    pub row_bytes: usize,
    kernel: Kernel,
    pub cached: Option<(Arc<RowCache>, Lookup)>,
}

#[inline(always)]
fn map<From: Pod, To: Pod>(sent: &[u8], out: &mut [u8], convert: impl Fn(From) -> To) {
    let pairs = cast_slice_mut(out).iter_mut().zip(cast_slice(sent));
    pairs.for_each(|(out, &value)| *out = convert(value));
}

fn kernel(from: Dtype, to: Dtype) -> Result<Kernel, Error> {
    use Dtype::*;
    Ok(match (from, to) {
        _ if from == to => |sent, _, out| out.copy_from_slice(sent),
        (Uint64, Int64) => |sent, _, out| out.copy_from_slice(sent),
        (Uint32, Int64) => |sent, _, out| map(sent, out, |id: u32| i64::from(id)),
        (Float16, Float32) => {
            |sent, _, out| cast_slice::<_, f16>(sent).convert_to_f32_slice(cast_slice_mut(out))
        }
        (Float16, Float64) => {
            |sent, _, out| cast_slice::<_, f16>(sent).convert_to_f64_slice(cast_slice_mut(out))
        }
        (Bfloat16, Float32) => |sent, _, out| map(sent, out, |bits: u16| u32::from(bits) << 16),
        (Bfloat16, Float64) => |sent, _, out| map(sent, out, bf16::to_f64),
        (Int8, Float32) => |sent, scale, out| map(sent, out, |q: i8| f32::from(q) * scale),
        (Int8, Float64) => {
            |sent, scale, out| map(sent, out, |q: i8| f64::from(f32::from(q) * scale))
        }
        (Int8, Float16) => {
            |sent, scale, out| map(sent, out, |q: i8| f16::from_f32(f32::from(q) * scale))
        }
        (Int8, Bfloat16) => {
            |sent, scale, out| map(sent, out, |q: i8| bf16::from_f32(f32::from(q) * scale))
        }
        _ => {
            return Err(Error::bad_reply(format!(
                "{from} cannot be delivered as {to}"
            )));
        }
    })
}

impl Converter {
    pub fn of_ids(sent: Dtype) -> Result<Self, Error> {
        Self::new(sent, Dtype::Int64, 1)
    }

    /// `shape` is the tensor's.
    pub fn of_rows(field: &Field, shape: &[u64]) -> Result<Self, Error> {
        let width = shape
            .iter()
            .skip(1)
            .fold(1, |width: u64, &dim| width.saturating_mul(dim));
        match u32::try_from(width) {
            Ok(width @ 1..) => Self::new(
                field.dtype,
                field.wide_dtype.unwrap_or(field.dtype),
                width as usize,
            ),
            _ => Err(Error::bad_reply("a shape is impossible")),
        }
    }

    fn new(sent: Dtype, dtype: Dtype, width: usize) -> Result<Self, Error> {
        Ok(Self {
            dtype,
            sent_row_bytes: width * sent.size(),
            row_bytes: width * dtype.size(),
            kernel: kernel(sent, dtype)?,
            cached: None,
        })
    }

    /// The delivered rows that can be written once these sent ones have come.
    pub fn delivered_rows(&self, sent: Range<usize>) -> Range<usize> {
        let Some((_, Lookup { slots, missing })) = &self.cached else {
            return sent;
        };
        let before = |row: usize| missing.get(row).map_or(slots.len(), |&row| row as usize);
        let start = if sent.start == 0 {
            0
        } else {
            before(sent.start)
        };
        start..before(sent.end)
    }

    /// The sent rows among these delivered ones.
    pub fn sent_rows(&self, delivered: Range<usize>) -> Range<usize> {
        let Some((_, Lookup { missing, .. })) = &self.cached else {
            return delivered;
        };
        let before = |end: usize| missing.partition_point(|&row| (row as usize) < end);
        before(delivered.start)..before(delivered.end)
    }

    /// Writes the delivered rows from `first` on, given the sent ones among them and their scales.
    pub fn write(&self, first: usize, sent: &[u8], scales: &[f32], out: &mut [u8]) {
        let width = self.sent_row_bytes;
        let scale = |scales: &[f32], row: usize| scales.get(row).copied().unwrap_or(1.0);
        let Some((cache, Lookup { slots, missing })) = &self.cached else {
            if scales.is_empty() {
                return (self.kernel)(sent, 1.0, out);
            }
            let rows = sent
                .chunks_exact(width)
                .zip(out.chunks_exact_mut(self.row_bytes));
            return (rows.zip(scales))
                .for_each(|((row, out), &scale)| (self.kernel)(row, scale, out));
        };
        let kept = cache
            .rows
            .as_ref()
            .expect("the cache is in this process's memory");
        // An empty list may not be aligned.
        let kept_scales = if kept.scales.is_empty() {
            &[]
        } else {
            cast_slice(&kept.scales)
        };
        let missing = &missing[self.sent_rows(first..first).start..];
        let mut taken = 0;
        for (row, out) in (first..).zip(out.chunks_exact_mut(self.row_bytes)) {
            if let Some(&later) = slots.get(row + LOOKAHEAD) {
                prefetch(kept.values.as_ptr().wrapping_add(later as usize * width));
            }
            let is_sent = missing.get(taken) == Some(&(row as u32));
            let (values, scales, at) = match is_sent {
                true => (sent, scales, taken),
                false => (&kept.values[..], kept_scales, slots[row] as usize),
            };
            (self.kernel)(&values[at * width..][..width], scale(scales, at), out);
            taken += usize::from(is_sent);
        }
    }
}
