//! Tells from a sample of rows whether quantizing would wipe out some of their features.

use super::{Codec, Quantization};

const MOST_ROWS: usize = 2048;
const MOST_VALUES: usize = 1 << 22;
/// A feature that differs from its median in fewer rows of the sample is not judged.
const LEAST_EVIDENCE: usize = 8;
/// A feature is erased if its typical error is this share of its typical distance from its median. A
/// normal distribution in int4 has a quarter, and a feature that becomes constant has about 1.
const ERASED_SHARE: f32 = 0.5;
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

/// Unlike a mean, it does not follow the outliers that stretch a feature's levels.
fn median(mut values: Vec<f32>) -> f32 {
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, f32::total_cmp).1
}

fn erased_features(codec: &Codec, sample: &[f32]) -> Vec<usize> {
    let mut words = vec![0u16; codec.code_bytes().div_ceil(2)];
    let codes = &mut bytemuck::cast_slice_mut(&mut words)[..codec.code_bytes()];
    let mut rows = Vec::new();
    for row in sample.chunks_exact(codec.width) {
        // A row that does not fit is an error of its own, where it is asked for.
        let is_finite = row.iter().all(|value| value.is_finite());
        if let Some(scale) = codec.encode(row, codes).filter(|_| is_finite) {
            let mut decoded = vec![0.0; codec.width];
            codec.decode(codes, scale, &mut decoded);
            rows.push((row, decoded));
        }
    }
    let is_erased = |&feature: &usize| {
        let pairs = (rows.iter()).map(|(row, decoded)| (row[feature], decoded[feature]));
        let centre = median(pairs.clone().map(|(value, _)| value).collect());
        // The zeros of a sparse feature say nothing of what becomes of its other values.
        let (distances, errors): (Vec<_>, Vec<_>) = (pairs.filter(|&(value, _)| value != centre))
            .map(|(value, decoded)| ((value - centre).abs(), (value - decoded).abs()))
            .unzip();
        errors.len() >= LEAST_EVIDENCE && median(errors) > ERASED_SHARE * median(distances)
    };
    match rows.is_empty() {
        true => Vec::new(),
        false => (0..codec.width).filter(is_erased).collect(),
    }
}
