//! Tells whether quantizing would wipe out some features of a column.
//!
//! A value is **lost** if it becomes zero, or what its feature's median would become in its row, or
//! if its error is over half of its distance from that median. A feature is **erased** if over two
//! thirds of its values are lost, where a normal distribution in int4 loses up to a third. Values at
//! the median do not count, so the zeros of a sparse feature hide nothing.

use serde::{Deserialize, Serialize};

use super::{Codec, Quantization};

const MOST_ROWS: usize = 2048;
const MOST_VALUES: usize = 1 << 22;
/// A sample does not judge a feature that differs from its median in fewer of its rows.
const LEAST_EVIDENCE: u64 = 8;
const MOST_LISTED: usize = 8;

/// The rows to look at, of a column with `count` rows of `width` values.
pub fn erasure_sample(count: u64, width: usize) -> Vec<u64> {
    let size = count.min(MOST_ROWS.min(MOST_VALUES / width.max(1)) as u64);
    (0..size).map(|place| place * count / size).collect()
}

/// Judges a column by `sample`, which is the rows of [`erasure_sample`], one after another.
pub fn erasure_warning(column: &str, codec: &Codec, sample: &[f64]) -> Option<String> {
    let medians = medians(sample, codec.width);
    let mut trial = Trial::new(codec, &medians);
    (sample.chunks_exact(codec.width)).for_each(|row| trial.add(row));
    (trial.losses).warning_from(LEAST_EVIDENCE, column, codec.quantization)
}

/// Unlike means, they do not follow the outliers that stretch a feature's levels.
pub fn medians(sample: &[f64], width: usize) -> Vec<f64> {
    let median = |feature| {
        let values = sample.iter().skip(feature).step_by(width).copied();
        let mut values = Vec::from_iter(values.filter(|value| value.is_finite()));
        values.sort_unstable_by(f64::total_cmp);
        values.get(values.len() / 2).copied().unwrap_or(0.0)
    };
    (0..width).map(median).collect()
}

/// Quantizes rows only to count what they lose, of which the way through float32 may be a part.
pub struct Trial<'a> {
    codec: &'a Codec,
    medians: &'a [f64],
    /// How far apart each feature's codes are, at a scale of 1. For floats it is 0.
    steps: Vec<f32>,
    /// Words, because codes of 16 bits have to be aligned.
    codes: Vec<u16>,
    decoded: Vec<f32>,
    pub losses: Losses,
}

impl<'a> Trial<'a> {
    pub fn new(codec: &'a Codec, medians: &'a [f64]) -> Self {
        let step = f32::from(codec.quantization == Quantization::Int8);
        Self {
            codec,
            medians,
            steps: (codec.levels.as_ref()).map_or(vec![step; codec.width], |of| of.steps().into()),
            codes: vec![0; codec.code_bytes().div_ceil(2)],
            decoded: vec![0.0; codec.width],
            losses: Losses::new(codec.width),
        }
    }

    pub fn add(&mut self, row: &[f64]) {
        let codes = &mut bytemuck::cast_slice_mut(&mut self.codes)[..self.codec.code_bytes()];
        (self.decoded.iter_mut().zip(row)).for_each(|(narrow, &value)| *narrow = value as f32);
        // A row that does not fit is an error of its own, where it is asked for.
        let Some(scale) = self.codec.encode(&self.decoded, codes) else {
            return;
        };
        self.codec.decode(codes, scale, &mut self.decoded);
        let features = (self.medians.iter().zip(&self.steps)).zip(&mut self.losses.0);
        for ((&value, &decoded), ((&median, step), [counted, lost])) in
            row.iter().zip(&self.decoded).zip(features)
        {
            let (decoded, counts) = (f64::from(decoded), (value != median) & value.is_finite());
            let is_lost = ((decoded == 0.0) & (value != 0.0))
                | ((decoded - median).abs() < f64::from(step * scale) / 2.0)
                | ((value - decoded).abs() > (value - median).abs() / 2.0);
            *counted += u64::from(counts);
            *lost += u64::from(counts & is_lost);
        }
    }
}

/// For each feature, how many values count and how many of those are lost.
#[derive(Serialize, Deserialize)]
pub struct Losses(Vec<[u64; 2]>);

impl Losses {
    pub fn new(width: usize) -> Self {
        Self(vec![[0; 2]; width])
    }

    pub fn joined(mut self, other: Self) -> Self {
        let pairs = self.0.iter_mut().flatten().zip(other.0.iter().flatten());
        pairs.for_each(|(own, other)| *own += other);
        self
    }

    /// For the losses of all rows, among which a single value is evidence enough.
    pub fn warning(&self, column: &str, quantization: Quantization) -> Option<String> {
        self.warning_from(1, column, quantization)
    }

    fn warning_from(&self, least: u64, column: &str, quantization: Quantization) -> Option<String> {
        let is_erased = |[counted, lost]: [u64; 2]| counted >= least && 3 * lost > 2 * counted;
        let width = self.0.len();
        let erased = Vec::from_iter((0..width).filter(|&feature| is_erased(self.0[feature])));
        let mut listed = Vec::from_iter(erased.iter().take(MOST_LISTED).map(usize::to_string));
        listed.extend((erased.len() > MOST_LISTED).then(|| "...".into()));
        let advice = match quantization {
            Quantization::Int8 => {
                "Its one scale for a row follows the row's largest value. Standardise the \
                 features, or use int4, which scales each feature by its own range"
            }
            Quantization::Int4 => {
                "Its 16 levels span a feature's whole range, which a few outliers stretch, and are \
                 float32. Take the logarithm of such features or clip them, subtract a large mean, \
                 or use bfloat16"
            }
            _ => "They are too small, or vary too little for their size. Standardise them",
        };
        let (count, listed) = (erased.len(), listed.join(", "));
        (count > 0).then(|| {
            format!(
                "{quantization} erases {count} of the {width} features of {column:?} \
                 (at {listed}). {advice}."
            )
        })
    }
}
