//! Writes rows in fewer bytes than they are stored in.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use hopfeed_store::{Column, Dtype};
use serde::{Deserialize, Serialize};

use super::vector::{KERNELS, Kernels, LOOKAHEAD, prefetch_row, visit_rows};
use crate::source::{PeerError, RowReader};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Quantization {
    Float16,
    Bfloat16,
    /// With a float32 scale for each row.
    Int8,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "a value of {column:?} does not fit {dtype}; scale the column, or choose a transfer dtype that \
     holds it (bfloat16 has nearly the range of float32, and int8 takes no infinity or NaN)"
)]
pub struct DoesNotFit {
    pub column: String,
    pub dtype: Dtype,
}

impl Quantization {
    pub fn of(dtype: Dtype) -> Option<Self> {
        [Self::Float16, Self::Bfloat16, Self::Int8]
            .into_iter()
            .find(|quantization| quantization.dtype() == dtype)
    }

    pub fn dtype(self) -> Dtype {
        match self {
            Self::Float16 => Dtype::Float16,
            Self::Bfloat16 => Dtype::Bfloat16,
            Self::Int8 => Dtype::Int8,
        }
    }

    /// Whether it makes a row of this many values shorter.
    pub fn shortens(self, wide: Dtype, values: usize) -> bool {
        let scale_bytes = if self == Self::Int8 { 4 } else { 0 };
        wide.is_float() && values * self.dtype().size() + scale_bytes < values * wide.size()
    }
}

/// Writes each of a column's rows at its place in `out`. Returns the scales in the rows' order.
pub fn quantize_scattered(
    column: &Column,
    rows: &[&[u8]],
    places: &[u32],
    quantization: Quantization,
    out: &mut [u8],
) -> Result<Vec<f32>, DoesNotFit> {
    let (dtype, values) = (quantization.dtype(), column.values_per_row());
    let (mut reader, width) = (
        FloatReader::new(column.dtype, values),
        values * dtype.size(),
    );
    let mut writer = Writer::new(Some(quantization));
    for (at, (row, &place)) in rows.iter().zip(places).enumerate() {
        (rows.get(at + LOOKAHEAD)).inspect(|later| prefetch_row(later));
        let out = &mut out[place as usize * width..][..width];
        writer.write(reader.read(row), out);
    }
    (reader.all_fit && writer.all_fit)
        .then_some(writer.scales)
        .ok_or_else(|| DoesNotFit {
            column: column.name.clone(),
            dtype,
        })
}

/// Reads rows of any dtype as float32.
pub(super) struct FloatReader {
    dtype: Dtype,
    values: Vec<f32>,
    /// Turns false at a float64 that float32 cannot hold.
    pub all_fit: bool,
}

impl FloatReader {
    pub fn new(dtype: Dtype, values: usize) -> Self {
        Self {
            dtype,
            values: vec![0.0; values],
            all_fit: true,
        }
    }

    #[inline(always)]
    pub fn read<'a>(&'a mut self, row: &'a [u8]) -> &'a [f32] {
        match self.dtype {
            Dtype::Float32 => return bytemuck::cast_slice(row),
            Dtype::Float16 => {
                bytemuck::cast_slice::<_, f16>(row).convert_to_f32_slice(&mut self.values)
            }
            Dtype::Bfloat16 => {
                bytemuck::cast_slice::<_, bf16>(row).convert_to_f32_slice(&mut self.values)
            }
            dtype => {
                for (value, bytes) in self.values.iter_mut().zip(row.chunks_exact(dtype.size())) {
                    let wide = dtype.read(bytes).float();
                    *value = wide as f32;
                    self.all_fit &= value.is_finite() == wide.is_finite();
                }
            }
        }
        &self.values
    }

    /// As [`Kernels::add_rows`], for rows of any dtype.
    pub fn add_rows(&mut self, rows: &[&[u8]], count: usize, sums: &mut [f32]) {
        let (bytes, add) = (sums.len() * self.dtype.size(), KERNELS.add);
        visit_rows(rows, count, bytes, |row| add(self.read(row), sums));
    }

    /// The same for rows that may be at other shards.
    pub fn add_fetched(
        &mut self,
        rows: &mut RowReader<u32>,
        count: usize,
        sums: &mut [f32],
    ) -> Result<(), PeerError> {
        let add = KERNELS.add;
        (0..count).try_for_each(|_| rows.next_row().map(|row| add(self.read(row), sums)))
    }
}

/// Writes float32 rows, quantized or as they are.
pub(super) struct Writer {
    quantization: Option<Quantization>,
    pub kernels: Kernels,
    pub scales: Vec<f32>,
    pub all_fit: bool,
}

impl Writer {
    pub fn new(quantization: Option<Quantization>) -> Self {
        Self {
            quantization,
            kernels: *KERNELS,
            scales: Vec::new(),
            all_fit: true,
        }
    }

    #[inline(always)]
    pub fn write(&mut self, row: &[f32], out: &mut [u8]) {
        self.all_fit &= match self.quantization {
            None => {
                out.copy_from_slice(bytemuck::cast_slice(row));
                true
            }
            Some(Quantization::Float16) => {
                (self.kernels.to_float16)(row, bytemuck::cast_slice_mut(out))
            }
            Some(Quantization::Bfloat16) => {
                (self.kernels.to_bfloat16)(row, bytemuck::cast_slice_mut(out))
            }
            Some(Quantization::Int8) => {
                let scale = (self.kernels.to_int8)(row, out);
                self.scales.extend(scale);
                scale.is_some()
            }
        };
    }
}
