//! The arithmetic on one row, in a portable form and with the vector instructions that the
//! processor turns out to have. Both give the same bits.

#![allow(unsafe_code)]

use std::sync::LazyLock;

use half::f16;
use hopfeed_store::prefetch_all;

/// Rows are worked on this far behind the one whose reads are being started.
pub const LOOKAHEAD: usize = 16;
/// The processor follows a longer row by itself.
const PREFETCHED_BYTES: usize = 512;

const INFINITY: u32 = 0x7f80_0000;
/// The least float32 that rounds to an infinite float16, and likewise for bfloat16.
const PAST_FLOAT16: u32 = 0x477f_f000;
const PAST_BFLOAT16: u32 = 0x7f7f_8000;

/// A conversion says whether the row fits. Its output is as long as the row.
#[derive(Clone, Copy)]
pub struct Kernels {
    pub to_float16: fn(&[f32], &mut [u16]) -> bool,
    pub to_bfloat16: fn(&[f32], &mut [u16]) -> bool,
    /// Returns the scale.
    pub to_int8: fn(&[f32], &mut [u8]) -> Option<f32>,
    pub add: fn(&[f32], &mut [f32]),
    /// Adds so many of the first float32 rows. The others are only prefetched.
    pub add_rows: fn(&[&[u8]], usize, &mut [f32]),
}

pub const PORTABLE: Kernels = Kernels {
    to_float16,
    to_bfloat16,
    to_int8,
    add,
    add_rows,
};

pub static KERNELS: LazyLock<Kernels> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    if let Some(kernels) = avx2::kernels() {
        return kernels;
    }
    PORTABLE
});

/// Sizes of floats compare as these integers do.
#[inline(always)]
fn magnitude(value: f32) -> u32 {
    value.to_bits() & !(1 << 31)
}

/// Infinities and NaN stay what they are, so they fit.
#[inline(always)]
fn fits(row: &[f32], past: u32) -> bool {
    let overflows = |&value: &f32| magnitude(value).wrapping_sub(past) < INFINITY - past;
    !row.iter().fold(false, |any, value| any | overflows(value))
}

fn to_float16(row: &[f32], out: &mut [u16]) -> bool {
    for (quantization, &value) in out.iter_mut().zip(row) {
        *quantization = f16::from_f32_const(value).to_bits();
    }
    fits(row, PAST_FLOAT16)
}

/// Rounds to the nearest, and ties to even.
#[inline(always)]
fn to_bfloat16(row: &[f32], out: &mut [u16]) -> bool {
    for (quantization, &value) in out.iter_mut().zip(row) {
        let bits = value.to_bits();
        let rounded = match magnitude(value) > INFINITY {
            true => bits | 1 << 22,
            false => bits.wrapping_add(0x7fff + (bits >> 16 & 1)),
        };
        *quantization = (rounded >> 16) as u16;
    }
    fits(row, PAST_BFLOAT16)
}

#[inline(always)]
fn to_int8(row: &[f32], out: &mut [u8]) -> Option<f32> {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    let largest = row
        .iter()
        .fold(0, |most, &value| most.max(magnitude(value)));
    let scale = f32::from_bits(largest) / 127.0;
    let divisor = if scale > 0.0 { scale } else { 1.0 };
    for (quantization, &value) in out.iter_mut().zip(row) {
        let steps = (value / divisor + ROUNDER)
            .to_bits()
            .wrapping_sub(ROUNDER.to_bits()) as i32;
        *quantization = steps.clamp(-127, 127) as u8;
    }
    (scale * 127.0).is_finite().then_some(scale)
}

#[inline(always)]
fn add(row: &[f32], sums: &mut [f32]) {
    (sums.iter_mut().zip(row)).for_each(|(sum, value)| *sum += value);
}

/// Unlike a copy, arithmetic leaves the memory idle, so more than a row's first line is asked for.
#[inline(always)]
pub fn prefetch_row(row: &[u8]) {
    prefetch_all(&row[..row.len().min(PREFETCHED_BYTES)]);
}

/// The first `count` rows, each with a later one on its way.
#[inline(always)]
pub fn visit_rows(rows: &[&[u8]], count: usize, bytes: usize, mut visit: impl FnMut(&[u8])) {
    for (at, row) in rows[..count].iter().enumerate() {
        if let Some(later) = rows.get(at + LOOKAHEAD) {
            prefetch_row(&later[..bytes]);
        }
        visit(&row[..bytes]);
    }
}

#[inline(always)]
fn add_rows(rows: &[&[u8]], count: usize, sums: &mut [f32]) {
    #[inline(always)]
    fn of_any_width(rows: &[&[u8]], count: usize, sums: &mut [f32]) {
        let bytes = size_of_val(sums);
        visit_rows(rows, count, bytes, |row| {
            add(bytemuck::cast_slice(row), sums)
        });
    }
    #[inline(always)]
    fn in_registers<const WIDTH: usize>(rows: &[&[u8]], count: usize, sums: &mut [f32]) {
        let mut own: [f32; WIDTH] = (&*sums).try_into().expect("chosen by its width");
        of_any_width(rows, count, &mut own);
        sums.copy_from_slice(&own);
    }
    match sums.len() {
        16 => in_registers::<16>(rows, count, sums),
        32 => in_registers::<32>(rows, count, sums),
        64 => in_registers::<64>(rows, count, sums),
        _ => of_any_width(rows, count, sums),
    }
}

/// The portable loops are written so that the compiler can vectorise them, apart from float16's.
#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtps_ph};

    use super::{Kernels, PAST_FLOAT16, fits};

    pub fn kernels() -> Option<Kernels> {
        let is_present = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c");
        // SAFETY: these need nothing but the two features, without which they are not handed out.
        is_present.then_some(Kernels {
            to_float16: |row, out| unsafe { to_float16(row, out) },
            to_bfloat16: |row, out| unsafe { to_bfloat16(row, out) },
            to_int8: |row, out| unsafe { to_int8(row, out) },
            add: |row, sums| unsafe { add(row, sums) },
            add_rows: |rows, count, sums| unsafe { add_rows(rows, count, sums) },
        })
    }

    #[target_feature(enable = "avx2,f16c")]
    fn to_float16(row: &[f32], out: &mut [u16]) -> bool {
        let (Some(&last), Some(last_out)) = (row.last_chunk::<8>(), out.last_chunk_mut()) else {
            return super::to_float16(row, out);
        };
        let quantized = |values: [f32; 8]| -> [u16; 8] {
            bytemuck::cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(
                bytemuck::cast(values),
            ))
        };
        // The last eight overlap those before, in place of a loop over the rest.
        *last_out = quantized(last);
        for (out, &values) in out.as_chunks_mut().0.iter_mut().zip(row.as_chunks().0) {
            *out = quantized(values);
        }
        fits(row, PAST_FLOAT16)
    }

    #[target_feature(enable = "avx2")]
    fn to_bfloat16(row: &[f32], out: &mut [u16]) -> bool {
        super::to_bfloat16(row, out)
    }

    #[target_feature(enable = "avx2")]
    fn to_int8(row: &[f32], out: &mut [u8]) -> Option<f32> {
        super::to_int8(row, out)
    }

    #[target_feature(enable = "avx2")]
    fn add(row: &[f32], sums: &mut [f32]) {
        super::add(row, sums)
    }

    #[target_feature(enable = "avx2")]
    fn add_rows(rows: &[&[u8]], count: usize, sums: &mut [f32]) {
        super::add_rows(rows, count, sums)
    }
}
