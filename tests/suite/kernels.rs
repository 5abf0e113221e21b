//! The vector kernels of this processor, against the portable ones and plain arithmetic.

use half::{bf16, f16};
use hopfeed_engine::gather::{KERNELS, PORTABLE};
use hopfeed_store::{Key, Purpose};

const INFINITY: u32 = f32::INFINITY.to_bits();
/// The least magnitudes that round to infinity.
const PAST_FLOAT16: u32 = 0x477f_f000;
const PAST_BFLOAT16: u32 = 0x7f7f_8000;

/// Of every length to past a few vectors: plain values, any bits, and the edges of the ranges.
fn rows() -> impl Iterator<Item = Vec<f32>> {
    let edges = [
        0,
        1,
        200,
        PAST_FLOAT16,
        PAST_BFLOAT16,
        INFINITY - 1,
        INFINITY + 1,
        0x3f80_8000,
    ];
    (0..6_000).map(move |case: u64| {
        let value = |at: u64| {
            let key = Key::new(Purpose::Demo).with(case).with(at);
            match case % 4 {
                0 => f32::from_bits(key.bits() as u32),
                1 if at == case % 7 => f32::from_bits(
                    edges[key.below(8) as usize].saturating_sub(key.bits() as u32 & 1),
                ),
                2 => f32::from_bits(key.bits() as u32 & 0x8000_00ff),
                _ => (key.unit() as f32 - 0.5) * 900.0,
            }
        };
        (0..case / 4 % 70).map(value).collect()
    })
}

#[test]
fn halves_are_rounded_as_the_half_crate_does() {
    let float16: fn(f32) -> (u16, bool) = |value| {
        (
            f16::from_f32(value).to_bits(),
            f16::from_f32(value).is_finite(),
        )
    };
    let bfloat16: fn(f32) -> (u16, bool) = |value| {
        (
            bf16::from_f32(value).to_bits(),
            bf16::from_f32(value).is_finite(),
        )
    };
    for (row, kernels) in rows().flat_map(|row| [(row.clone(), PORTABLE), (row, *KERNELS)]) {
        for (kernel, plain) in [
            (kernels.to_float16, float16),
            (kernels.to_bfloat16, bfloat16),
        ] {
            let mut out = vec![0; row.len()];
            let fits = row.iter().all(|&value| plain(value).1 == value.is_finite());
            assert_eq!(kernel(&row, &mut out), fits, "{row:?}");
            assert!(row.iter().map(|&value| plain(value).0).eq(out), "{row:?}");
        }
    }
}

#[test]
fn int8_is_within_half_a_step_on_both_paths() {
    for row in rows() {
        let [(scale, steps), other] = [PORTABLE, *KERNELS].map(|kernels| {
            let mut out = vec![0; row.len()];
            ((kernels.to_int8)(&row, &mut out), out)
        });
        let Some(scale) = scale else {
            assert!(
                other.0.is_none()
                    && row
                        .iter()
                        .any(|value| value.abs().to_bits() >= INFINITY - 2)
            );
            continue;
        };
        assert_eq!((Some(scale), &steps), (other.0, &other.1));
        for (value, step) in row.iter().zip(steps) {
            let error = (f32::from(step as i8) * scale - value).abs();
            assert!(error <= 0.5001 * scale + 1e-42, "{row:?}");
        }
    }
}

#[test]
fn sums_are_the_same_on_both_paths() {
    for row in rows().filter(|row| !row.iter().any(|value| value.is_nan())) {
        let mut sums = vec![0.1; row.len()];
        (KERNELS.add)(&row, &mut sums);
        assert!(row.iter().map(|value| 0.1 + value).eq(sums));

        let rows = [bytemuck::cast_slice(&row); 20];
        for kernels in [PORTABLE, *KERNELS] {
            let mut sums = vec![0.1; row.len()];
            (kernels.add_rows)(&rows, 2, &mut sums);
            assert!(row.iter().map(|value| 0.1 + value + value).eq(sums));
        }
    }
}
