//! Reads rows of any dtype as float32, quantized ones too, and adds them up.

use bytemuck::cast_slice;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{Codec, KERNELS, LOOKAHEAD, Quantization, prefetch_row};
use crate::{Column, Dtype};

/// Rows that are added in one pass. They stay in the first-level cache, and so do those prefetched.
const ROWS_PER_PASS: usize = 16;

#[derive(Clone)]
pub struct FloatReader {
    dtype: Dtype,
    /// Where the rows are records.
    codec: Option<Codec>,
    values: Vec<f32>,
    /// Turns false at a float64 that float32 cannot hold.
    pub all_fit: bool,
}

impl FloatReader {
    pub fn new(dtype: Dtype, width: usize) -> Self {
        Self {
            dtype,
            codec: None,
            values: vec![0.0; width],
            all_fit: true,
        }
    }

    pub fn of_records(codec: &Codec) -> Self {
        Self {
            codec: Some(codec.clone()),
            ..Self::new(Dtype::Float32, codec.width)
        }
    }

    pub fn of(column: &Column) -> Self {
        match &column.codec {
            Some(codec) => Self::of_records(codec),
            None => Self::new(column.dtype, column.values_per_row()),
        }
    }

    pub fn width(&self) -> usize {
        self.values.len()
    }

    #[inline(always)]
    pub fn read<'a>(&'a mut self, row: &'a [u8]) -> &'a [f32] {
        match (&self.codec, self.dtype) {
            (Some(codec), _) => {
                let (codes, scale) = codec.split(row);
                codec.decode(codes, scale, &mut self.values);
            }
            (_, Dtype::Float32) => return cast_slice(row),
            (_, Dtype::Float16) => cast_slice::<_, f16>(row).convert_to_f32_slice(&mut self.values),
            (_, Dtype::Bfloat16) => (KERNELS.from_bfloat16)(cast_slice(row), &mut self.values),
            (_, dtype) => {
                for (value, bytes) in self.values.iter_mut().zip(row.chunks_exact(dtype.size())) {
                    let wide = dtype.read(bytes).float();
                    *value = wide as f32;
                    self.all_fit &= value.is_finite() == wide.is_finite();
                }
            }
        }
        &self.values
    }

    /// Appends the row without rounding it.
    pub fn read_exactly(&mut self, row: &[u8], out: &mut Vec<f64>) {
        match (&self.codec, self.dtype) {
            (None, Dtype::Float64) => {
                out.extend((row.as_chunks().0.iter()).map(|&bytes| f64::from_le_bytes(bytes)))
            }
            _ => out.extend(self.read(row).iter().map(|&value| f64::from(value))),
        }
    }

    /// Adds the first `count` rows, in their order. The others are only prefetched.
    #[inline(always)]
    pub fn add_rows(&mut self, rows: &[&[u8]], count: usize, sums: &mut [f32]) {
        let mut later = rows.iter().skip(LOOKAHEAD);
        for pass in rows[..count].chunks(ROWS_PER_PASS) {
            (later.by_ref().take(pass.len())).for_each(|row| prefetch_row(row));
            let codec = self.codec.as_ref();
            match (codec.map(|of| (of.quantization, &of.levels)), self.dtype) {
                (None, Dtype::Float32) => (KERNELS.add_rows)(pass, sums),
                (Some((Quantization::Int8, _)), _) => (KERNELS.add_int8_rows)(pass, sums),
                (Some((_, Some(levels))), _) => (KERNELS.add_int4_rows)(pass, levels, sums),
                _ => (pass.iter())
                    .for_each(|row| (KERNELS.add_rows)(&[cast_slice(self.read(row))], sums)),
            }
        }
    }
}
