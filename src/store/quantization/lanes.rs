//! The arithmetic on one row, `N` values at a time.
//!
//! It is safe code on arrays, which the compiler makes into vector instructions. So every `N` gives
//! the same bits on every processor, and with an `N` of 1 it is the plain loop. A row has at least
//! `N` values, and its last block overlaps the one before, in place of a loop over the rest.

use bytemuck::{cast_slice, pod_read_unaligned};

use super::Levels;

const INFINITY: u32 = 0x7f80_0000;
/// The least float32 that rounds to an infinite float16, and likewise for bfloat16.
pub const PAST_FLOAT16: u32 = 0x477f_f000;
const PAST_BFLOAT16: u32 = 0x7f7f_8000;
/// Adding this leaves the nearest integer in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;
/// So many int4 codes add up within a byte.
const CODES_PER_BYTE_SUM: usize = 17;

/// Evaluates the expression for each lane. A closure might be compiled without the caller's vector
/// instructions.
macro_rules! lanes {
    ($zero:expr, |$lane:ident| $value:expr) => {{
        let mut values = [$zero; N];
        #[allow(clippy::needless_range_loop)]
        for $lane in 0..N {
            values[$lane] = $value;
        }
        values
    }};
}

/// Sets each block of `$out` to the expression, which may read what the block had before.
macro_rules! fill {
    ($out:expr, |$at:ident| $block:expr) => {{
        let end = $out.len() - N;
        let last = {
            let $at = end;
            $block
        };
        let mut $at = 0;
        while $at < end {
            let block = $block;
            $out[$at..][..N].copy_from_slice(&block);
            $at += N;
        }
        $out[end..].copy_from_slice(&last);
    }};
}

#[inline(always)]
fn block<T, const N: usize>(values: &[T], at: usize) -> &[T; N] {
    values[at..].first_chunk().expect("a block is in its row")
}

/// Where the blocks of a row start.
#[inline(always)]
fn starts<const N: usize>(len: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(N)).map(move |index| (index * N).min(len - N))
}

/// Sizes of floats compare as these integers do.
#[inline(always)]
fn magnitude(value: f32) -> u32 {
    value.to_bits() & !(1 << 31)
}

/// Unlike `f32::max`, this is one instruction. It gives `floor` for a NaN.
#[inline(always)]
fn at_least(value: f32, floor: f32) -> f32 {
    if value > floor { value } else { floor }
}

#[inline(always)]
fn at_most(value: f32, ceiling: f32) -> f32 {
    if value < ceiling { value } else { ceiling }
}

/// Infinities and NaN stay what they are, so they fit.
#[inline(always)]
pub fn fits<const N: usize>(row: &[f32], past: u32) -> bool {
    let mut least = [u32::MAX; N];
    for at in starts::<N>(row.len()) {
        let values = block::<_, N>(row, at);
        least = lanes!(0, |i| least[i].min(magnitude(values[i]).wrapping_sub(past)));
    }
    least.into_iter().fold(u32::MAX, u32::min) >= INFINITY - past
}

/// Rounds to the nearest, and ties to even.
#[inline(always)]
pub fn to_bfloat16<const N: usize>(row: &[f32], out: &mut [u16]) -> bool {
    fill!(out, |at| {
        let values = block::<_, N>(row, at);
        lanes!(0, |i| {
            let bits = values[i].to_bits();
            let rounded = match magnitude(values[i]) > INFINITY {
                true => bits | 1 << 22,
                false => bits.wrapping_add(0x7fff).wrapping_add(bits >> 16 & 1),
            };
            (rounded >> 16) as u16
        })
    });
    fits::<N>(row, PAST_BFLOAT16)
}

#[inline(always)]
pub fn from_bfloat16<const N: usize>(codes: &[u16], out: &mut [f32]) {
    fill!(out, |at| {
        let codes = block::<_, N>(codes, at);
        lanes!(0.0, |i| f32::from_bits(u32::from(codes[i]) << 16))
    });
}

#[inline(always)]
pub fn to_int8<const N: usize>(row: &[f32], out: &mut [u8]) -> Option<f32> {
    let mut largest = [0; N];
    for at in starts::<N>(row.len()) {
        let values = block::<_, N>(row, at);
        largest = lanes!(0, |i| magnitude(values[i]).max(largest[i]));
    }
    let scale = f32::from_bits(largest.into_iter().fold(0, u32::max)) / 127.0;
    let divisor = if scale > 0.0 { scale } else { 1.0 };
    fill!(out, |at| {
        let values = block::<_, N>(row, at);
        lanes!(0, |i| {
            let steps = at_most(at_least(values[i] / divisor, -127.0), 127.0);
            (steps + ROUNDER).to_bits() as u8
        })
    });
    (scale * 127.0).is_finite().then_some(scale)
}

#[inline(always)]
pub fn from_int8<const N: usize>(codes: &[u8], scale: f32, out: &mut [f32]) {
    fill!(out, |at| {
        let codes = block::<_, N>(codes, at);
        lanes!(0.0, |i| f32::from(codes[i] as i8) * scale)
    });
}

/// The least scale by which the row fits between its features' lowest and highest levels.
#[inline(always)]
pub fn int4_scale<const N: usize>(row: &[f32], levels: &Levels) -> f32 {
    let mut most = [0.0; N];
    for at in starts::<N>(row.len()) {
        let values = block::<_, N>(row, at);
        let above = block::<_, N>(&levels.inverse_highest, at);
        let below = block::<_, N>(&levels.inverse_lowest, at);
        most = lanes!(0.0, |i| {
            let share = at_least(values[i] * above[i], values[i] * below[i]);
            at_least(share, most[i])
        });
    }
    // The bits of floats that are not negative have their order, and integers fold as a tree.
    f32::from_bits((lanes!(0, |i| most[i].to_bits()).into_iter()).fold(0, u32::max))
}

#[inline(always)]
fn int4_codes<const N: usize>(row: &[f32], levels: &Levels, factor: f32, at: usize) -> [u32; N] {
    let (values, lowest) = (block::<_, N>(row, at), block::<_, N>(levels.lowest(), at));
    let inverse_steps = block::<_, N>(&levels.inverse_steps, at);
    lanes!(0, |i| {
        let steps = (values[i] * factor - lowest[i]) * inverse_steps[i];
        (at_most(at_least(steps, 0.0), 15.0) + ROUNDER).to_bits()
    })
}

/// Quantizes the row times `factor`. Half of it must fill a block.
#[inline(always)]
pub fn to_int4<const N: usize>(row: &[f32], levels: &Levels, factor: f32, out: &mut [u8]) {
    let half = out.len();
    let (pairs, odd) = out.split_at_mut(row.len() / 2);
    if let [odd] = odd {
        *odd = int4_codes::<1>(row, levels, factor, half - 1)[0] as u8;
    }
    if !pairs.is_empty() {
        fill!(pairs, |at| {
            let low = int4_codes::<N>(row, levels, factor, at);
            let high = int4_codes::<N>(row, levels, factor, half + at);
            lanes!(0, |i| (low[i] | high[i] << 4) as u8)
        });
    }
}

/// Half of the row must fill a block.
#[inline(always)]
pub fn from_int4<const N: usize>(codes: &[u8], levels: &Levels, scale: f32, out: &mut [f32]) {
    let (low, high) = out.split_at_mut(codes.len());
    for (first, shift, out) in [(0, 0, low), (codes.len(), 4, high)] {
        if out.is_empty() {
            continue;
        }
        let (lowest, steps) = (&levels.lowest()[first..], &levels.steps()[first..]);
        fill!(out, |at| {
            let codes = block::<_, N>(codes, at);
            let (lowest, steps) = (block::<_, N>(lowest, at), block::<_, N>(steps, at));
            lanes!(0.0, |i| {
                let code = i32::from(codes[i]) >> shift & 15;
                (code as f32 * steps[i] + lowest[i]) * scale
            })
        });
    }
}

/// Adds rows of float32 in their order. A block's sums stay in registers for all of them.
#[inline(always)]
pub fn add_rows<const N: usize>(rows: &[&[u8]], sums: &mut [f32]) {
    fill!(sums, |at| {
        let mut own = *block::<_, N>(sums, at);
        for row in rows {
            let values = block::<f32, N>(cast_slice(row), at);
            own = lanes!(0.0, |i| own[i] + values[i]);
        }
        own
    });
}

/// The same for int8 records.
#[inline(always)]
pub fn add_int8_rows<const N: usize>(records: &[&[u8]], sums: &mut [f32]) {
    let width = sums.len();
    fill!(sums, |at| {
        let mut own = *block::<_, N>(sums, at);
        for record in records {
            let scale: f32 = pod_read_unaligned(block::<_, 4>(record, width));
            let codes = block::<_, N>(record, at);
            own = lanes!(0.0, |i| own[i] + f32::from(codes[i] as i8) * scale);
        }
        own
    });
}

/// Adds the codes of int4 rows. `sums` has two for each byte, and each half fills a block.
#[inline(always)]
pub fn add_int4_rows<const N: usize>(rows: &[&[u8]], sums: &mut [u32]) {
    let (low, high) = sums.split_at_mut(sums.len() / 2);
    for rows in rows.chunks(CODES_PER_BYTE_SUM) {
        add_nibbles::<N, 0>(rows, low);
        add_nibbles::<N, 4>(rows, high);
    }
}

#[inline(always)]
fn add_nibbles<const N: usize, const SHIFT: u8>(rows: &[&[u8]], sums: &mut [u32]) {
    fill!(sums, |at| {
        let mut own = [0u8; N];
        for row in rows {
            let codes = block::<_, N>(row, at);
            own = lanes!(0, |i| own[i].wrapping_add(codes[i] >> SHIFT & 15));
        }
        let before = block::<_, N>(sums, at);
        lanes!(0, |i| before[i].wrapping_add(own[i].into()))
    });
}

/// The sum of `count` rows, from the sums of their codes, which are below 2^31.
#[inline(always)]
pub fn from_int4_sums<const N: usize>(sums: &[u32], levels: &Levels, count: f32, out: &mut [f32]) {
    fill!(out, |at| {
        let (sums, steps) = (block::<_, N>(sums, at), block::<_, N>(levels.steps(), at));
        let lowest = block::<_, N>(levels.lowest(), at);
        lanes!(0.0, |i| {
            sums[i] as i32 as f32 * steps[i] + count * lowest[i]
        })
    });
}

#[inline(always)]
pub fn divide<const N: usize>(row: &mut [f32], divisor: f32) {
    fill!(row, |at| {
        let values = block::<_, N>(row, at);
        lanes!(0.0, |i| values[i] / divisor)
    });
}

/// Widens the features' ranges to hold the row. Returns the bits of its largest magnitude.
#[inline(always)]
pub fn widen_ranges<const N: usize>(row: &[f32], least: &mut [f32], most: &mut [f32]) -> u32 {
    fill!(least, |at| {
        let (values, before) = (block::<_, N>(row, at), block::<_, N>(least, at));
        lanes!(0.0, |i| at_most(values[i], before[i]))
    });
    fill!(most, |at| {
        let (values, before) = (block::<_, N>(row, at), block::<_, N>(most, at));
        lanes!(0.0, |i| at_least(values[i], before[i]))
    });
    (row.iter()).fold(0, |largest, &value| largest.max(magnitude(value)))
}
