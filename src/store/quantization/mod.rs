//! Rows of floats in fewer bytes. The build, the engine and the client all use this arithmetic, so
//! a row is the same wherever it was quantized.
//!
//! A quantized row is its **codes**, and for some dtypes a float32 **scale**. In a file and between
//! shards the scale follows the codes, which makes a **record**.

mod erasure;
mod kernels;
mod lanes;
mod levels;
mod reader;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
pub use erasure::{Losses, Trial, erasure_sample, erasure_warning, medians};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
pub use kernels::{KERNELS, Kernels, LOOKAHEAD, prefetch_row};
pub use levels::{Levels, Ranges};
pub use reader::FloatReader;
use serde::{Deserialize, Serialize};

use crate::Dtype;

pub const SCALE_BYTES: usize = size_of::<f32>();

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Quantization {
    Float16,
    Bfloat16,
    /// A value is its code times its row's scale.
    Int8,
    /// A value is one of its feature's 16 [`Levels`], times its row's scale. A row's first half is in
    /// the low four bits of its bytes, and its second half in the high four.
    Int4,
}

impl fmt::Display for Quantization {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl FromStr for Quantization {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(name))
    }
}

impl Quantization {
    /// The dtype of the codes.
    pub fn dtype(self) -> Dtype {
        match self {
            Self::Float16 => Dtype::Float16,
            Self::Bfloat16 => Dtype::Bfloat16,
            Self::Int8 => Dtype::Int8,
            Self::Int4 => Dtype::Uint8,
        }
    }

    pub fn of_codes(dtype: Dtype) -> Option<Self> {
        [Self::Float16, Self::Bfloat16, Self::Int8, Self::Int4]
            .into_iter()
            .find(|quantization| quantization.dtype() == dtype)
    }

    pub fn code_bytes(self, width: usize) -> usize {
        match self {
            Self::Int4 => width.div_ceil(2),
            _ => width * self.dtype().size(),
        }
    }

    pub fn has_scales(self) -> bool {
        matches!(self, Self::Int8 | Self::Int4)
    }

    /// The size of a column's row of `width` values.
    pub fn record_bytes(self, width: usize) -> usize {
        self.code_bytes(width) + if self.has_scales() { SCALE_BYTES } else { 0 }
    }

    /// Whether it makes a row of `width` values shorter.
    pub fn shortens(self, wide: Dtype, width: usize) -> bool {
        wide.is_float() && self.record_bytes(width) < width * wide.size()
    }

    /// For the end of a message about a value that does not fit.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::Float16 => "float16 ends at 65,504, so scale the column, or use bfloat16",
            Self::Bfloat16 => "bfloat16 ends at 3.4e38, so scale the column",
            Self::Int8 => {
                "int8 takes no infinity, NaN or value above 3.4e38, so fill those in, or use bfloat16"
            }
            Self::Int4 => {
                "int4 takes no infinity, NaN or value above 1e29, so fill those in, or use bfloat16"
            }
        }
    }
}

/// Quantizes and dequantizes rows of one width.
#[derive(Clone, Debug)]
pub struct Codec {
    pub quantization: Quantization,
    /// The values in a row.
    pub width: usize,
    /// Only for int4.
    pub levels: Option<Arc<Levels>>,
    /// An int4 row only ever shrinks its levels, so no error is over half a step. A sum may lie far
    /// outside them.
    most_scale: f32,
}

impl Codec {
    /// `None` for int4, which needs [`Codec::int4`].
    pub fn new(quantization: Quantization, width: usize) -> Option<Self> {
        (quantization != Quantization::Int4).then_some(Self {
            quantization,
            width,
            levels: None,
            most_scale: 1.0,
        })
    }

    pub fn int4(levels: Arc<Levels>) -> Self {
        Self {
            quantization: Quantization::Int4,
            width: levels.width(),
            levels: Some(levels),
            most_scale: 1.0,
        }
    }

    /// The codec for sums of this one's rows.
    pub fn of_sums(&self) -> Self {
        Self {
            most_scale: f32::INFINITY,
            ..self.clone()
        }
    }

    #[inline(always)]
    pub fn has_scales(&self) -> bool {
        self.quantization.has_scales()
    }

    pub fn code_bytes(&self) -> usize {
        self.quantization.code_bytes(self.width)
    }

    /// The shape of a row's codes.
    pub fn code_shape(&self, row_shape: &[u64]) -> Vec<u64> {
        match self.levels {
            Some(_) => vec![self.code_bytes() as u64],
            None => row_shape.to_vec(),
        }
    }

    pub fn record_bytes(&self) -> usize {
        self.quantization.record_bytes(self.width)
    }

    /// Returns the scale, which is 1 where rows have none. `None` if a value does not fit.
    #[inline(always)]
    pub fn encode(&self, row: &[f32], codes: &mut [u8]) -> Option<f32> {
        let kernels = &*KERNELS;
        match (self.quantization, &self.levels) {
            (_, Some(levels)) => {
                let scale = match levels.surround_zero() {
                    true => (kernels.int4_scale)(row, levels).min(self.most_scale),
                    false => 1.0,
                };
                let factor = if scale.is_normal() { 1.0 / scale } else { 0.0 };
                (kernels.to_int4)(row, levels, factor, codes);
                scale.is_finite().then_some(scale)
            }
            (Quantization::Int8, _) => (kernels.to_int8)(row, codes),
            (Quantization::Float16, _) => {
                (kernels.to_float16)(row, cast_slice_mut(codes)).then_some(1.0)
            }
            _ => (kernels.to_bfloat16)(row, cast_slice_mut(codes)).then_some(1.0),
        }
    }

    /// `None` if a value does not fit.
    #[inline(always)]
    pub fn encode_record(&self, row: &[f32], record: &mut [u8]) -> Option<()> {
        let (codes, rest) = record.split_at_mut(self.code_bytes());
        let scale = self.encode(row, codes)?;
        if self.has_scales() {
            rest.copy_from_slice(&scale.to_le_bytes());
        }
        Some(())
    }

    /// The same for a row that came after the levels were chosen. Its scale stretches them if they
    /// surround zero. `None` also if a value lies over a step beyond its levels even so.
    pub fn encode_later_record(&self, row: &[f32], record: &mut [u8]) -> Option<()> {
        let Some(levels) = &self.levels else {
            return self.encode_record(row, record);
        };
        self.of_sums().encode_record(row, record)?;
        let scale = self.split(record).1.max(1.0);
        levels.reach(row, scale).then_some(())
    }

    /// A record's codes and scale.
    #[inline(always)]
    pub fn split<'a>(&self, record: &'a [u8]) -> (&'a [u8], f32) {
        match self.has_scales() {
            true => {
                let (codes, scale) = record.split_at(record.len() - SCALE_BYTES);
                (codes, pod_read_unaligned(scale))
            }
            false => (record, 1.0),
        }
    }

    #[inline(always)]
    pub fn decode(&self, codes: &[u8], scale: f32, row: &mut [f32]) {
        match (self.quantization, &self.levels) {
            (_, Some(levels)) => (KERNELS.from_int4)(codes, levels, scale, row),
            (Quantization::Int8, _) => (KERNELS.from_int8)(codes, scale, row),
            (Quantization::Float16, _) => cast_slice::<_, f16>(codes).convert_to_f32_slice(row),
            _ => (KERNELS.from_bfloat16)(cast_slice(codes), row),
        }
    }

    /// Decodes to any dtype of floats, by way of float32. `scratch` is only used for that.
    #[inline(always)]
    pub fn decode_as(
        &self,
        (codes, scale): (&[u8], f32),
        dtype: Dtype,
        scratch: &mut Vec<f32>,
        out: &mut [u8],
    ) {
        if dtype == Dtype::Float32 {
            return self.decode(codes, scale, cast_slice_mut(out));
        }
        scratch.resize(self.width, 0.0);
        self.decode(codes, scale, scratch);
        match dtype {
            Dtype::Float16 => cast_slice_mut::<_, f16>(out).convert_from_f32_slice(scratch),
            Dtype::Bfloat16 => cast_slice_mut::<_, bf16>(out).convert_from_f32_slice(scratch),
            _ => (cast_slice_mut::<_, f64>(out).iter_mut().zip(scratch))
                .for_each(|(out, value)| *out = (*value).into()),
        }
    }
}
