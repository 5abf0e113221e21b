//! Reads rows of any dtype as float32, quantized ones too, and adds them up.

use bytemuck::cast_slice;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{Codec, KERNELS, LOOKAHEAD, Quantization, prefetch_row};
use crate::{Column, Dtype};

/// Rows that are added in one pass. They stay in the first-level cache, and so do those prefetched.
const ROWS_PER_PASS: usize = 16;
/// The sum of so many int4 codes fits 31 bits.
const MOST_SUMMED_CODES: usize = 1 << 27;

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

    /// Adds the first `count` rows, in their order. The others are only prefetched.
    #[inline(always)]
    pub fn add_rows(&mut self, rows: &[&[u8]], count: usize, sums: &mut [f32]) {
        let quantization = self.codec.as_ref().map(|codec| codec.quantization);
        in_passes(rows, count, |rows| match (quantization, self.dtype) {
            (None, Dtype::Float32) => (KERNELS.add_rows)(rows, sums),
            (Some(Quantization::Int8), _) => (KERNELS.add_int8_rows)(rows, sums),
            _ => (rows.iter())
                .for_each(|row| (KERNELS.add_rows)(&[cast_slice(self.read(row))], sums)),
        });
    }
}

#[inline(always)]
fn in_passes(rows: &[&[u8]], count: usize, mut add: impl FnMut(&[&[u8]])) {
    let mut later = rows.iter().skip(LOOKAHEAD);
    for pass in rows[..count].chunks(ROWS_PER_PASS) {
        (later.by_ref().take(pass.len())).for_each(|row| prefetch_row(row));
        add(pass);
    }
}

/// One sum after another. Of int4 rows it adds the codes, which is exact and takes no floats.
pub struct RowSum {
    pub reader: FloatReader,
    values: Vec<f32>,
    /// Empty unless the rows are int4.
    codes: Vec<u32>,
    count: usize,
}

impl RowSum {
    pub fn new(reader: FloatReader) -> Self {
        let int4 = reader.codec.as_ref().filter(|codec| codec.levels.is_some());
        Self {
            codes: vec![0; int4.map_or(0, |codec| 2 * codec.code_bytes())],
            values: vec![0.0; reader.width()],
            count: 0,
            reader,
        }
    }

    /// As [`FloatReader::add_rows`].
    #[inline(always)]
    pub fn add(&mut self, rows: &[&[u8]], count: usize) {
        self.count += count;
        match self.codes.is_empty() {
            true => self.reader.add_rows(rows, count, &mut self.values),
            false => in_passes(rows, count, |rows| {
                (KERNELS.add_int4_rows)(rows, &mut self.codes)
            }),
        }
    }

    /// Hands `take` the sum and its count of rows, and starts the next. `None` if it overflows.
    #[inline(always)]
    pub fn finish<T>(&mut self, take: impl FnOnce(&mut [f32], usize) -> Option<T>) -> Option<T> {
        let count = std::mem::take(&mut self.count);
        let Some(levels) = self.reader.codec.as_ref().and_then(|of| of.levels.as_ref()) else {
            let taken = take(&mut self.values, count);
            self.values.fill(0.0);
            return taken.filter(|_| self.reader.all_fit);
        };
        (KERNELS.from_int4_sums)(&self.codes, levels, count as f32, &mut self.values);
        self.codes.fill(0);
        take(&mut self.values, count).filter(|_| count <= MOST_SUMMED_CODES)
    }
}
