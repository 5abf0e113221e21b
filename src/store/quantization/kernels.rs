//! The functions of `lanes`, compiled for each kind of vector instructions, and the choice among
//! them at run time.

#![allow(unsafe_code)]

use std::sync::LazyLock;

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use super::{Levels, lanes};
use crate::prefetch_all;

/// Rows are worked on this far behind the one whose reads are being started.
pub const LOOKAHEAD: usize = 32;
/// The processor follows a longer row by itself.
const PREFETCHED_BYTES: usize = 512;

/// The fastest that this processor has.
pub static KERNELS: LazyLock<Kernels> = LazyLock::new(|| Kernels::available()[0]);

/// Unlike a copy, arithmetic leaves the memory idle, so more than a row's first line is asked for.
#[inline(always)]
pub fn prefetch_row(row: &[u8]) {
    prefetch_all(&row[..row.len().min(PREFETCHED_BYTES)]);
}

/// No row is empty. A conversion to 16 bits says whether the row fits, and one to int8 its scale.
#[derive(Clone, Copy)]
#[allow(clippy::type_complexity)]
pub struct Kernels {
    pub name: &'static str,
    pub to_float16: fn(&[f32], &mut [u16]) -> bool,
    pub to_bfloat16: fn(&[f32], &mut [u16]) -> bool,
    pub from_bfloat16: fn(&[u16], &mut [f32]),
    pub to_int8: fn(&[f32], &mut [u8]) -> Option<f32>,
    pub from_int8: fn(&[u8], f32, &mut [f32]),
    pub int4_scale: fn(&[f32], &Levels) -> f32,
    pub to_int4: fn(&[f32], &Levels, f32, &mut [u8]),
    pub from_int4: fn(&[u8], &Levels, f32, &mut [f32]),
    pub add_rows: fn(&[&[u8]], &mut [f32]),
    pub add_int8_rows: fn(&[&[u8]], &mut [f32]),
    pub add_int4_rows: fn(&[&[u8]], &Levels, &mut [f32]),
    pub divide: fn(&mut [f32], f32),
    pub widen_ranges: fn(&[f32], &mut [f32], &mut [f32]) -> u32,
}

/// One function, with the first count of lanes that `$len` fills.
macro_rules! kernel {
    ([$($features:literal)?] [$($lanes:literal)*] $name:ident($($value:ident: $of:ty),*) -> $output:ty, $len:expr) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn compiled($($value: $of),*) -> $output {
            let _len = $len;
            kernel!(@choose [$($lanes)*] _len $name($($value),*))
        }
        // SAFETY: it needs only the features, without which `Kernels::available` leaves it out.
        |$($value),*| unsafe { compiled($($value),*) }
    }};
    (@choose [] $len:ident $name:ident $values:tt) => { lanes::$name::<1> $values };
    (@choose [$first:literal $($rest:literal)*] $len:ident $name:ident $values:tt) => {
        if $len >= $first {
            lanes::$name::<$first> $values
        } else {
            kernel!(@choose [$($rest)*] $len $name $values)
        }
    };
}

/// `$floats` are the counts of lanes for a conversion, and `$sums` those for adding rows.
macro_rules! kernels {
    ($name:literal, $features:tt, $floats:tt, $sums:tt, $to_float16:expr) => {
        Kernels {
            name: $name,
            to_float16: $to_float16,
            to_bfloat16: kernel!($features $floats
                to_bfloat16(row: &[f32], out: &mut [u16]) -> bool, row.len()),
            from_bfloat16: kernel!($features $floats
                from_bfloat16(codes: &[u16], out: &mut [f32]) -> (), out.len()),
            to_int8: kernel!($features $floats
                to_int8(row: &[f32], out: &mut [u8]) -> Option<f32>, row.len()),
            from_int8: kernel!($features $floats
                from_int8(codes: &[u8], scale: f32, out: &mut [f32]) -> (), out.len()),
            int4_scale: kernel!($features $floats
                int4_scale(row: &[f32], levels: &Levels) -> f32, row.len()),
            to_int4: kernel!($features $floats
                to_int4(row: &[f32], levels: &Levels, factor: f32, out: &mut [u8]) -> (),
                row.len() / 2),
            from_int4: kernel!($features $floats
                from_int4(codes: &[u8], levels: &Levels, scale: f32, out: &mut [f32]) -> (),
                out.len() / 2),
            add_rows: kernel!($features $sums
                add_rows(rows: &[&[u8]], sums: &mut [f32]) -> (), sums.len()),
            add_int8_rows: kernel!($features $sums
                add_int8_rows(rows: &[&[u8]], sums: &mut [f32]) -> (), sums.len()),
            add_int4_rows: kernel!($features $floats
                add_int4_rows(rows: &[&[u8]], levels: &Levels, sums: &mut [f32]) -> (),
                sums.len() / 2),
            divide: kernel!($features $floats
                divide(row: &mut [f32], divisor: f32) -> (), row.len()),
            widen_ranges: kernel!($features $floats
                widen_ranges(row: &[f32], least: &mut [f32], most: &mut [f32]) -> u32, row.len()),
        }
    };
}

impl Kernels {
    /// Those that this processor can run, the fastest first. The last takes one value at a time.
    pub fn available() -> Vec<Self> {
        let mut all = Vec::new();
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            // SAFETY: both features are there.
            let to_float16 = |row: &[f32], out: &mut [u16]| unsafe { f16c_to_float16(row, out) };
            if is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl") {
                all.push(kernels!("AVX-512",
                    ["avx512bw,avx512vl"], [16 8], [32 16 8], to_float16));
            }
            all.push(kernels!("AVX2",
                ["avx2"], [16 8], [32 16 8], to_float16));
        }
        // Every 64-bit processor has these: NEON on Arm, and SSE2 on x86.
        all.push(kernels!("128 bits", [], [16 8 4], [16 4], |row, out| {
            out.reinterpret_cast_mut::<f16>().convert_from_f32_slice(row);
            lanes::fits::<1>(row, lanes::PAST_FLOAT16)
        }));
        all.push(kernels!("portable", [], [], [], to_float16));
        all
    }
}

fn to_float16(row: &[f32], out: &mut [u16]) -> bool {
    for (code, &value) in out.iter_mut().zip(row) {
        *code = f16::from_f32_const(value).to_bits();
    }
    lanes::fits::<1>(row, lanes::PAST_FLOAT16)
}

/// The compiler does not find this instruction by itself.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
fn f16c_to_float16(row: &[f32], out: &mut [u16]) -> bool {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtps_ph};

    let (Some(&last), Some(last_out)) = (row.last_chunk::<8>(), out.last_chunk_mut()) else {
        return to_float16(row, out);
    };
    let quantized = |values: [f32; 8]| -> [u16; 8] {
        bytemuck::cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(
            bytemuck::cast(values),
        ))
    };
    *last_out = quantized(last);
    for (out, &values) in out.as_chunks_mut().0.iter_mut().zip(row.as_chunks().0) {
        *out = quantized(values);
    }
    lanes::fits::<8>(row, lanes::PAST_FLOAT16)
}
