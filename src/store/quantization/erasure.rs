//! Tells from a sample of rows whether quantizing would wipe out some of their features.

use super::{Codec, Quantization};

const MOST_ROWS: usize = 2048;
const MOST_VALUES: usize = 1 << 22;
/// A feature that differs from its median in fewer rows of the sample is not judged.
const LEAST_EVIDENCE: usize = 8;
/// A feature is erased if its mean error is this share of its mean distance from its median. A
/// normal distribution in int4 has a fifth, and a feature that becomes constant has 1 or more.
const ERASED_SHARE: f64 = 0.5;
const MOST_LISTED: usize = 8;

/// The rows to look at, of a column with `count` rows of `width` values.
pub fn erasure_sample(count: u64, width: usize) -> Vec<u64> {
    let size = count.min(MOST_ROWS.min(MOST_VALUES / width.max(1)) as u64);
    (0..size).map(|place| place * count / size).collect()
}

/// `sample` is the rows of [`erasure_sample`], one after another.
pub fn erasure_warning(column: &str, codec: &Codec, sample: &[f32]) -> Option<String> {
    let erased = erased_features(codec, sample);
    let listed = Vec::from_iter(erased.iter().take(MOST_LISTED).map(usize::to_string)).join(", ");
    let more = if erased.len() > MOST_LISTED {
        ", ..."
    } else {
        ""
    };
    let advice = match codec.quantization {
        Quantization::Int8 => {
            "Its one scale for a row follows the row's largest value. Standardise the features, or \
             use int4, which scales each feature by its own range"
        }
        Quantization::Int4 => {
            "Its 16 levels span a feature's whole range, which a few outliers stretch. Take the \
             logarithm of such features or clip them, or use bfloat16"
        }
        _ => "They vary too little for their size. Standardise them",
    };
    (!erased.is_empty()).then(|| {
        format!(
            "{} erases {} of the {} features of {column:?} (at {listed}{more}). {advice}.",
            codec.quantization,
            erased.len(),
            codec.width
        )
    })
}

fn erased_features(codec: &Codec, sample: &[f32]) -> Vec<usize> {
    let width = codec.width;
    let mut words = vec![0u16; codec.code_bytes().div_ceil(2)];
    let codes = &mut bytemuck::cast_slice_mut(&mut words)[..codec.code_bytes()];
    let (mut decoded, mut errors, mut rows) = (vec![0.0; width], vec![0f64; width], Vec::new());
    for row in sample.chunks_exact(width) {
        // A row that does not fit is an error of its own, where it is asked for.
        let is_finite = row.iter().all(|value| value.is_finite());
        if let Some(scale) = codec.encode(row, codes).filter(|_| is_finite) {
            codec.decode(codes, scale, &mut decoded);
            for ((error, value), rounded) in errors.iter_mut().zip(row).zip(&decoded) {
                *error += f64::from((value - rounded).abs());
            }
            rows.push(row);
        }
    }
    let is_erased = |&feature: &usize| {
        let mut values = Vec::from_iter(rows.iter().map(|row| f64::from(row[feature])));
        let median = *values
            .select_nth_unstable_by(rows.len() / 2, f64::total_cmp)
            .1;
        let spread: f64 = values.iter().map(|value| (value - median).abs()).sum();
        let varying = values.iter().filter(|&&value| value != median).count();
        varying >= LEAST_EVIDENCE && errors[feature] > ERASED_SHARE * spread
    };
    match rows.is_empty() {
        true => Vec::new(),
        false => (0..width).filter(is_erased).collect(),
    }
}
