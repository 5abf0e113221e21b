//! Each set of vector kernels that this processor has, against plain arithmetic.

use bytemuck::cast_slice;
use half::{bf16, f16};
use hopfeed_store::quantization::{Codec, Kernels, Levels, Quantization, Ranges, erasure_warning};
use hopfeed_store::{Dtype, Key, Purpose};

const INFINITY: u32 = f32::INFINITY.to_bits();
/// The least magnitudes that round to infinity.
const PAST_FLOAT16: u32 = 0x477f_f000;
const PAST_BFLOAT16: u32 = 0x7f7f_8000;

fn key(case: usize, at: usize) -> Key {
    Key::new(Purpose::Demo).with(case as u64).with(at as u64)
}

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
    (0..6_000).map(move |case| {
        let value = |at| match (case % 4, key(case, at)) {
            (0, key) => f32::from_bits(key.bits() as u32),
            (1, key) if at == case % 7 => {
                f32::from_bits(edges[key.below(8) as usize].saturating_sub(key.bits() as u32 & 1))
            }
            (2, key) => f32::from_bits(key.bits() as u32 & 0x8000_00ff),
            (_, key) => (key.unit() as f32 - 0.5) * 900.0,
        };
        (0..1 + case / 4 % 70).map(value).collect()
    })
}

fn with_each_set<T: Clone>(cases: impl Iterator<Item = T>) -> impl Iterator<Item = (T, Kernels)> {
    cases.flat_map(|case| (Kernels::available().into_iter()).map(move |set| (case.clone(), set)))
}

fn bits(values: &[f32]) -> &[u32] {
    cast_slice(values)
}

/// 40 rows of each width, whose features differ in size, sign, sparsity and spread.
fn tables() -> impl Iterator<Item = Vec<Vec<f32>>> {
    (1..140).map(|width| {
        let value = |row: usize, at: usize| {
            let unit = key(width * 40 + row, at).unit() as f32;
            let size = 10f32.powi(key(width, at).below(17) as i32 - 8);
            size * match at % 6 {
                0 => unit - 0.3,
                1 => 2_000.0 + 30.0 * unit,
                2 => f32::from(unit < 0.2) * (10.0 * unit - 1.0),
                3 => -unit,
                4 => 7.0,
                _ => 0.0,
            }
        };
        Vec::from_iter((0..40).map(|row| Vec::from_iter((0..width).map(|at| value(row, at)))))
    })
}

fn levels_of(table: &[Vec<f32>], dtype: Dtype) -> Result<Levels, u64> {
    let mut ranges = Ranges::new(table[0].len());
    (0..).zip(table).for_each(|(at, row)| ranges.add(at, row));
    ranges.levels(dtype)
}

/// The plain reading of a row of int4, as `docs/protocol.md` has it.
fn int4_values(codes: &[u8], levels: &[f32], scale: f32) -> Vec<f32> {
    let (lowest, steps) = levels.split_at(levels.len() / 2);
    let nibbles = (codes.iter().map(|byte| byte & 15)).chain(codes.iter().map(|byte| byte >> 4));
    (nibbles.zip(lowest).zip(steps))
        .map(|((code, lowest), step)| (f32::from(code) * step + lowest) * scale)
        .collect()
}

#[test]
fn halves_are_rounded_as_the_half_crate_does() {
    let float16: fn(f32) -> (u16, bool) = |value| {
        let half = f16::from_f32(value);
        (half.to_bits(), half.is_finite())
    };
    let bfloat16: fn(f32) -> (u16, bool) = |value| {
        let half = bf16::from_f32(value);
        (half.to_bits(), half.is_finite())
    };
    for (row, kernels) in with_each_set(rows()) {
        let mut out = vec![0; row.len()];
        for (kernel, plain) in [
            (kernels.to_float16, float16),
            (kernels.to_bfloat16, bfloat16),
        ] {
            let fits = row.iter().all(|&value| plain(value).1 == value.is_finite());
            assert_eq!(kernel(&row, &mut out), fits, "{} {row:?}", kernels.name);
            assert!(row.iter().map(|&value| plain(value).0).eq(out.clone()));
        }
        let mut wide = vec![0.0; row.len()];
        (kernels.from_bfloat16)(&out, &mut wide);
        assert!((out.iter().map(|&half| u32::from(half) << 16)).eq(bits(&wide).to_vec()));
    }
}

#[test]
fn int8_is_the_nearest_multiple_of_the_rows_scale() {
    for (row, kernels) in with_each_set(rows()) {
        let (mut codes, mut wide) = (vec![0; row.len()], vec![0.0; row.len()]);
        let Some(scale) = (kernels.to_int8)(&row, &mut codes) else {
            assert!((row.iter()).any(|value| value.abs().to_bits() >= INFINITY - 2));
            continue;
        };
        assert_eq!(
            scale,
            row.iter().fold(0f32, |most, of| most.max(of.abs())) / 127.0
        );
        (kernels.from_int8)(&codes, scale, &mut wide);
        for ((value, code), wide) in row.iter().zip(codes).zip(wide) {
            let steps = if scale > 0.0 { value / scale } else { 0.0 };
            assert_eq!(
                code as i8,
                steps.round_ties_even().clamp(-127.0, 127.0) as i8
            );
            assert_eq!(wide.to_bits(), (f32::from(code as i8) * scale).to_bits());
        }
    }
}

#[test]
fn int4_is_within_a_thirtieth_of_each_features_range_and_keeps_zeros() {
    let portable = *Kernels::available().last().unwrap();
    for (table, kernels) in with_each_set(tables()) {
        let (width, levels) = (table[0].len(), levels_of(&table, Dtype::Float32).unwrap());
        let (mut least, mut most) = (table[0].clone(), table[0].clone());
        (table.iter()).for_each(|row| _ = (kernels.widen_ranges)(row, &mut least, &mut most));
        for row in &table {
            let [codes, plain] = [kernels, portable].map(|kernels| {
                let mut codes = vec![0xff; width.div_ceil(2)];
                (kernels.to_int4)(row, &levels, 1.0, &mut codes);
                codes
            });
            let mut wide = vec![f32::NAN; width];
            (kernels.from_int4)(&codes, &levels, 1.0, &mut wide);
            assert_eq!(codes, plain, "{} at {width}", kernels.name);
            assert_eq!(bits(&wide), bits(&int4_values(&codes, levels.table(), 1.0)));
            for (at, (value, wide)) in row.iter().zip(wide).enumerate() {
                let feature = || table.iter().map(|row| row[at]);
                let ends = [f32::min, f32::max].map(|end| feature().reduce(end).unwrap());
                assert_eq!(ends, [least[at], most[at]]);
                let bound = (most[at] - least[at]) / 29.9 * f32::from(*value != 0.0);
                assert!((value - wide).abs() <= bound, "{value} became {wide}");
            }
        }
    }
}

/// Rows of very different sizes, which also brings every range near zero.
fn scalable(mut table: Vec<Vec<f32>>) -> Vec<Vec<f32>> {
    for (index, row) in table.iter_mut().enumerate() {
        let size = 0.1f32.powi(index as i32 % 5 * 9);
        row.iter_mut().for_each(|value| *value *= size);
    }
    table
}

#[test]
fn a_small_int4_row_has_finer_levels_and_so_has_a_sum() {
    for (table, kernels) in with_each_set(tables().map(scalable)) {
        let (width, levels) = (table[0].len(), levels_of(&table, Dtype::Float32).unwrap());
        let (table_of_levels, codec) = (levels.table().to_vec(), Codec::int4(levels.into()));
        let (levels, steps) = (codec.levels.as_ref().unwrap(), &table_of_levels[width..]);
        assert!(levels.surround_zero());
        let check = |codec: &Codec, row: &[f32]| {
            let mut record = vec![0; codec.record_bytes()];
            codec.encode_record(row, &mut record).unwrap();
            let (codes, scale) = codec.split(&record);
            assert!(scale == (kernels.int4_scale)(row, levels) || scale == 1.0);
            let wide = int4_values(codes, &table_of_levels, scale);
            for ((value, wide), step) in row.iter().zip(&wide).zip(steps) {
                // A value beyond a highest or lowest level of zero is within half a step of that.
                let bound = 0.501 * step * if *wide == 0.0 { scale.max(1.0) } else { scale };
                let bound = (bound + f32::MIN_POSITIVE) * f32::from(*value != 0.0);
                assert!((value - wide).abs() <= bound, "{value} became {wide}");
            }
            (wide, scale, record)
        };
        let (mut plain, mut sum, mut records) = (vec![0.0; width], vec![0.0; width], Vec::new());
        for (index, row) in table.iter().enumerate() {
            let (wide, scale, record) = check(&codec, row);
            // A sparse feature may have no value in the large rows.
            let is_small = index % 5 > 0 && width < 3;
            assert!(scale <= if is_small { 1e-6 } else { 1.0 });
            (plain.iter_mut().zip(wide)).for_each(|(sum, value)| *sum += value);
            records.push(record);
        }
        let records = Vec::from_iter(records.iter().map(Vec::as_slice));
        (kernels.add_int4_rows)(&records, levels, &mut sum);
        assert_eq!(bits(&sum), bits(&plain), "{}", kernels.name);
        assert!(check(&codec.of_sums(), &sum).1 <= 40.001);
    }
}

#[test]
fn rows_are_added_in_their_order() {
    for (table, kernels) in with_each_set(tables()) {
        let width = table[0].len();
        let (codec, mut records) = (Codec::new(Quantization::Int8, width).unwrap(), Vec::new());
        let [mut plain, mut of_codes, mut sums, mut quantized] = [0; 4].map(|_| vec![0.1; width]);
        for row in &table {
            let mut record = vec![0; codec.record_bytes()];
            codec.encode_record(row, &mut record).unwrap();
            let (codes, scale) = codec.split(&record);
            for at in 0..width {
                plain[at] += row[at];
                of_codes[at] += f32::from(codes[at] as i8) * scale;
            }
            records.push(record);
        }
        (kernels.add_rows)(
            &Vec::from_iter(table.iter().map(|of| cast_slice(of))),
            &mut sums,
        );
        (kernels.add_int8_rows)(
            &Vec::from_iter(records.iter().map(Vec::as_slice)),
            &mut quantized,
        );
        assert_eq!(
            [bits(&sums), bits(&quantized)],
            [bits(&plain), bits(&of_codes)]
        );
        (kernels.divide)(&mut sums, 7.0);
        assert!(plain.iter().map(|sum| sum / 7.0).eq(sums));
    }
}

#[test]
fn levels_refuse_what_int4_cannot_hold_and_stay_within_their_dtype() {
    for bad in [f32::NAN, f32::NEG_INFINITY, 2e29] {
        let table = [vec![0.0; 9], vec![1.0; 9], vec![bad; 9], vec![bad; 9]];
        assert_eq!(levels_of(&table, Dtype::Float32), Err(2));
    }
    let levels = levels_of(&[vec![-1_000.0], vec![65_504.0]], Dtype::Float16).unwrap();
    assert!(f16::from_f32(int4_values(&[15], levels.table(), 1.0)[0]).is_finite());
    // The order of the rows decides which zero a scan keeps.
    let [one, other] = [[0.0, -0.0], [-0.0, 0.0]].map(|zeros| zeros.map(|zero| vec![zero]));
    let [one, other] = [one, other].map(|table| levels_of(&table, Dtype::Float32).unwrap());
    assert_eq!(bits(one.table()), bits(other.table()));
}

#[test]
fn a_warning_names_the_features_that_are_erased_and_no_others() {
    let normal = |row, at| {
        (0..12)
            .map(|of| key(row, at).with(of).unit() as f32 - 0.5)
            .sum::<f32>()
    };
    let warning = |quantization, feature: &dyn Fn(f32, usize) -> f32| {
        let row = |row| Vec::from_iter((0..6).map(|at| feature(normal(row, at), at)));
        let table = Vec::from_iter((0..2_000).map(row));
        let int4 = Codec::int4(levels_of(&table, Dtype::Float32).unwrap().into());
        let codec = Codec::new(quantization, 6).unwrap_or(int4);
        let sample = Vec::from_iter(table.concat().into_iter().map(f64::from));
        erasure_warning("x", &codec, &sample).unwrap_or_default()
    };
    use Quantization::{Bfloat16, Float16, Int4, Int8};
    for quantization in [Float16, Bfloat16, Int8, Int4] {
        assert_eq!(warning(quantization, &|value, _| value), "");
        assert_eq!(
            warning(quantization, &|value, _| f32::from(value > 2.0)),
            ""
        );
    }
    let with_an_amount = |value, at| if at == 2 { 5e4 + 1e4 * value } else { value };
    assert!(warning(Int8, &with_an_amount).contains("5 of the 6 features of \"x\" (at 0, 1, 3,"));
    assert_eq!(warning(Int4, &with_an_amount), "");
    let with_a_tail = |value: f32, at| if at == 4 { (3.0 * value).exp() } else { value };
    assert!(warning(Int4, &with_a_tail).contains("1 of the 6 features of \"x\" (at 4)"));
    // A flag that is set holds its row's scale at 1.
    let beside_flags = |value: f32, at| match at {
        4 => (3.0 * value).exp(),
        _ => f32::from(value > 0.0),
    };
    assert!(warning(Int4, &beside_flags).contains("1 of the 6 features of \"x\" (at 4)"));
}
