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

/// Sets each block of `$out` to the expression. Its variables are what that block had before, and the
/// same block of each input.
macro_rules! fill {
    ($out:expr, [$($input:ident in $all:expr),*], |$before:pat_param| $block:expr) => {{
        let out: &mut [_] = $out;
        $(let $input = &$all[..out.len()];)*
        let last = {
            let $before = *last_block::<_, N>(out);
            $(let $input = last_block::<_, N>($input);)*
            $block
        };
        let count = (out.len() - 1) / N;
        $(let $input = &$input.as_chunks::<N>().0[..count];)*
        for (_index, place) in out.as_chunks_mut::<N>().0[..count].iter_mut().enumerate() {
            let $before = *place;
            $(let $input = &$input[_index];)*
            *place = $block;
            end_of_block();
        }
        *out.last_chunk_mut().expect("a row fills a block") = last;
    }};
}

/// The greatest of the expression's `u32` over all values of the inputs, which are equally long.
macro_rules! greatest {
    ($len:expr, [$($input:ident in $all:expr),*], |$lane:ident| $value:expr) => {{
        $(let $input = &$all[..$len];)*
        let mut most = {
            $(let $input = last_block::<_, N>($input);)*
            lanes!(0, |$lane| $value)
        };
        for index in 0..($len - 1) / N {
            $(let $input = &$input.as_chunks::<N>().0[index];)*
            most = lanes!(0, |$lane| most[$lane].max($value));
            end_of_block();
        }
        most.into_iter().max().unwrap_or(0)
    }};
}

/// Keeps the compiler from vectorising across blocks, with gathers that take ten times as long.
#[inline(always)]
fn end_of_block() {
    std::hint::black_box(());
}

#[inline(always)]
fn last_block<T, const N: usize>(values: &[T]) -> &[T; N] {
    values.last_chunk().expect("a row fills a block")
}

/// Sizes of floats compare as these integers do.
#[inline(always)]
fn magnitude(value: f32) -> u32 {
    value.to_bits() & !(1 << 31)
}

/// The nearest integer within the bounds, in the low byte. The bits of floats of one sign have their
/// order, and the compiler vectorises the bounds of integers more surely than those of floats.
#[inline(always)]
fn code(value: f32, least: i32, most: i32) -> i32 {
    const ZERO: i32 = ROUNDER.to_bits() as i32;
    ((value + ROUNDER).to_bits() as i32)
        .max(ZERO + least)
        .min(ZERO + most)
}

/// Infinities and NaN stay what they are, so they fit.
#[inline(always)]
pub fn fits<const N: usize>(row: &[f32], past: u32) -> bool {
    let below_infinity = greatest!(row.len(), [values in row], |i| {
        magnitude(values[i]).wrapping_sub(INFINITY)
    });
    below_infinity < past.wrapping_sub(INFINITY)
}

/// Rounds to the nearest, and ties to even.
#[inline(always)]
pub fn to_bfloat16<const N: usize>(row: &[f32], out: &mut [u16]) -> bool {
    fill!(out, [values in row], |_| lanes!(0, |i| {
        let bits = values[i].to_bits();
        let rounded = bits.wrapping_add(0x7fff).wrapping_add(bits >> 16 & 1);
        let is_nan = u32::from(magnitude(values[i]) > INFINITY).wrapping_neg();
        ((rounded & !is_nan | (bits | 1 << 22) & is_nan) >> 16) as u16
    }));
    fits::<N>(row, PAST_BFLOAT16)
}

#[inline(always)]
pub fn from_bfloat16<const N: usize>(codes: &[u16], out: &mut [f32]) {
    fill!(out, [codes in codes], |_| lanes!(0.0, |i| f32::from_bits(u32::from(codes[i]) << 16)));
}

#[inline(always)]
pub fn to_int8<const N: usize>(row: &[f32], out: &mut [u8]) -> Option<f32> {
    let largest = greatest!(row.len(), [values in row], |i| magnitude(values[i]));
    let scale = f32::from_bits(largest) / 127.0;
    let divisor = if scale > 0.0 { scale } else { 1.0 };
    fill!(out, [values in row], |_| lanes!(0, |i| code(values[i] / divisor, -127, 127) as u8));
    (scale * 127.0).is_finite().then_some(scale)
}

#[inline(always)]
pub fn from_int8<const N: usize>(codes: &[u8], scale: f32, out: &mut [f32]) {
    fill!(out, [codes in codes], |_| lanes!(0.0, |i| f32::from(codes[i] as i8) * scale));
}

/// The least scale by which the row fits between its features' lowest and highest levels.
#[inline(always)]
pub fn int4_scale<const N: usize>(row: &[f32], levels: &Levels) -> f32 {
    let (above, below) = (&levels.inverse_highest, &levels.inverse_lowest);
    let bits = greatest!(row.len(), [values in row, above in above, below in below], |i| {
        ((values[i] * above[i]).to_bits() as i32).max((values[i] * below[i]).to_bits() as i32)
    });
    f32::from_bits(bits.max(0) as u32)
}

/// Quantizes the row times `factor`. Half of it must fill a block.
#[inline(always)]
pub fn to_int4<const N: usize>(row: &[f32], levels: &Levels, factor: f32, out: &mut [u8]) {
    let (half, lowest, inverse) = (out.len(), levels.lowest(), &levels.inverse_steps);
    let level =
        |value: f32, lowest: f32, inverse: f32| code((value * factor - lowest) * inverse, 0, 15);
    let (pairs, odd) = out.split_at_mut(row.len() / 2);
    if let [odd] = odd {
        *odd = level(row[half - 1], lowest[half - 1], inverse[half - 1]) as u8;
    }
    if pairs.is_empty() {
        return;
    }
    fill!(pairs, [low in row, low_lowest in lowest, low_inverse in inverse,
        high in row[half..], high_lowest in lowest[half..], high_inverse in inverse[half..]], |_| {
        let low = lanes!(0, |i| level(low[i], low_lowest[i], low_inverse[i]));
        let high = lanes!(0, |i| level(high[i], high_lowest[i], high_inverse[i]));
        lanes!(0, |i| (low[i] | high[i] << 4) as u8)
    });
}

/// Half of the row must fill a block.
#[inline(always)]
pub fn from_int4<const N: usize>(codes: &[u8], levels: &Levels, scale: f32, out: &mut [f32]) {
    let (low, high) = out.split_at_mut(codes.len());
    from_nibbles::<N, 0>(codes, (levels.lowest(), levels.steps()), scale, low);
    if !high.is_empty() {
        let of_high = (&levels.lowest()[low.len()..], &levels.steps()[low.len()..]);
        from_nibbles::<N, 4>(codes, of_high, scale, high);
    }
}

#[inline(always)]
fn from_nibbles<const N: usize, const SHIFT: u8>(
    codes: &[u8],
    (lowest, steps): (&[f32], &[f32]),
    scale: f32,
    out: &mut [f32],
) {
    fill!(out, [codes in codes, lowest in lowest, steps in steps], |_| lanes!(0.0, |i| {
        (f32::from(codes[i] >> SHIFT & 15) * steps[i] + lowest[i]) * scale
    }));
}

/// Replaces each block of `$sums` by the expression, whose variables are that block and its start.
macro_rules! accumulate {
    ($sums:expr, |$own:ident, $at:ident| $block:expr) => {{
        let (end, sums) = ($sums.len() - N, &mut *$sums);
        let last = {
            let ($own, $at) = (*last_block::<_, N>(sums), end);
            $block
        };
        for (index, place) in sums.as_chunks_mut::<N>().0[..end.div_ceil(N)]
            .iter_mut()
            .enumerate()
        {
            let ($own, $at) = (*place, index * N);
            *place = $block;
            end_of_block();
        }
        sums[end..].copy_from_slice(&last);
    }};
}

#[inline(always)]
fn block<T, const N: usize>(values: &[T], at: usize) -> &[T; N] {
    last_block(&values[..at + N])
}

/// Adds rows of float32 in their order. A block's sums stay in registers for all of them.
#[inline(always)]
pub fn add_rows<const N: usize>(rows: &[&[u8]], sums: &mut [f32]) {
    accumulate!(sums, |before, at| {
        let mut own = before;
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
    accumulate!(sums, |before, at| {
        let mut own = before;
        for record in records {
            let scale: f32 = pod_read_unaligned(block::<_, 4>(record, width));
            let codes = block::<_, N>(record, at);
            own = lanes!(0.0, |i| own[i] + f32::from(codes[i] as i8) * scale);
        }
        own
    });
}

/// The same for int4 records. Half of `sums` must fill a block.
#[inline(always)]
pub fn add_int4_rows<const N: usize>(records: &[&[u8]], levels: &Levels, sums: &mut [f32]) {
    let half = sums.len().div_ceil(2);
    let (low, high) = sums.split_at_mut(half);
    add_nibbles::<N, 0>(records, (levels.lowest(), levels.steps()), half, low);
    if !high.is_empty() {
        let of_high = (&levels.lowest()[half..], &levels.steps()[half..]);
        add_nibbles::<N, 4>(records, of_high, half, high);
    }
}

#[inline(always)]
fn add_nibbles<const N: usize, const SHIFT: u8>(
    records: &[&[u8]],
    (lowest, steps): (&[f32], &[f32]),
    code_bytes: usize,
    sums: &mut [f32],
) {
    accumulate!(sums, |before, at| {
        let (mut own, lowest, steps) = (
            before,
            *block::<_, N>(lowest, at),
            *block::<_, N>(steps, at),
        );
        for record in records {
            let scale: f32 = pod_read_unaligned(block::<_, 4>(record, code_bytes));
            let codes = block::<_, N>(record, at);
            own = lanes!(0.0, |i| {
                own[i] + (f32::from(codes[i] >> SHIFT & 15) * steps[i] + lowest[i]) * scale
            });
        }
        own
    });
}

#[inline(always)]
pub fn divide<const N: usize>(row: &mut [f32], divisor: f32) {
    fill!(row, [], |values| lanes!(0.0, |i| values[i] / divisor));
}

/// Widens the features' ranges to hold the row. Returns the bits of its largest magnitude.
#[inline(always)]
pub fn widen_ranges<const N: usize>(row: &[f32], least: &mut [f32], most: &mut [f32]) -> u32 {
    // Unlike `f32::min`, a comparison is one instruction.
    fill!(least, [new in row], |old| lanes!(0.0, |i| if new[i] < old[i] { new[i] } else { old[i] }));
    fill!(most, [new in row], |old| lanes!(0.0, |i| if new[i] > old[i] { new[i] } else { old[i] }));
    greatest!(row.len(), [values in row], |i| magnitude(values[i]))
}
