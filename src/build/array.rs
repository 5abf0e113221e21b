//! A typed, shaped block of values: little-endian and row-major, in memory or mapped.

use bytes::Bytes;
use half::{bf16, f16};

use crate::store::{Dtype, row_bytes};

#[derive(Clone, Debug)]
pub struct Array {
    pub(super) dtype: Dtype,
    /// Has at least one dimension.
    pub(super) shape: Vec<u64>,
    pub(super) bytes: Bytes,
}

impl Array {
    /// Panics unless `values` fill the shape.
    pub fn new<T: bytemuck::NoUninit>(dtype: Dtype, shape: &[u64], values: &[T]) -> Self {
        assert!(!shape.is_empty() && size_of_val(values) == row_bytes(dtype, shape));
        Self {
            dtype,
            shape: shape.to_vec(),
            bytes: Bytes::copy_from_slice(bytemuck::cast_slice(values)),
        }
    }

    pub(super) fn num_rows(&self) -> u64 {
        self.shape[0]
    }

    pub(super) fn row_shape(&self) -> &[u64] {
        &self.shape[1..]
    }

    pub(super) fn row_bytes(&self) -> usize {
        row_bytes(self.dtype, self.row_shape())
    }

    pub(super) fn rows(&self, start: u64, stop: u64) -> &[u8] {
        let width = self.row_bytes();
        &self.bytes[start as usize * width..stop as usize * width]
    }

    pub(super) fn holds_integers(&self) -> bool {
        use Dtype::{Bfloat16, Bool, Float16, Float32, Float64};
        !matches!(self.dtype, Bool | Float16 | Bfloat16 | Float32 | Float64)
    }

    /// The value at a row-major index, if it is a whole number.
    #[inline]
    pub(super) fn whole_number(&self, index: usize) -> Option<i128> {
        Some(match self.dtype {
            Dtype::Bool | Dtype::Uint8 => self.read::<u8>(index).into(),
            Dtype::Uint16 => self.read::<u16>(index).into(),
            Dtype::Uint32 => self.read::<u32>(index).into(),
            Dtype::Uint64 => self.read::<u64>(index).into(),
            Dtype::Int8 => self.read::<i8>(index).into(),
            Dtype::Int16 => self.read::<i16>(index).into(),
            Dtype::Int32 => self.read::<i32>(index).into(),
            Dtype::Int64 => self.read::<i64>(index).into(),
            _ => self.float(index).filter(|float| float.fract() == 0.0)? as i128,
        })
    }

    fn float(&self, index: usize) -> Option<f64> {
        match self.dtype {
            Dtype::Float16 => Some(self.read::<f16>(index).into()),
            Dtype::Bfloat16 => Some(self.read::<bf16>(index).into()),
            Dtype::Float32 => Some(self.read::<f32>(index).into()),
            Dtype::Float64 => Some(self.read(index)),
            _ => None,
        }
    }

    #[inline]
    fn read<T: bytemuck::AnyBitPattern>(&self, index: usize) -> T {
        bytemuck::pod_read_unaligned(&self.bytes[index * size_of::<T>()..][..size_of::<T>()])
    }

    /// For one whole number a row: the largest, plus one. NaN marks a row without a label.
    pub(super) fn num_classes(&self) -> Option<u64> {
        if self.row_bytes() != self.dtype.size() {
            return None;
        }
        let largest = (0..self.num_rows() as usize)
            .filter(|&row| !self.float(row).is_some_and(f64::is_nan))
            .try_fold(-1, |largest, row| {
                Some(self.whole_number(row)?.max(largest))
            })?;
        u64::try_from(largest.saturating_add(1)).ok()
    }

    /// For one boolean a row: the rows that are true.
    pub(super) fn true_rows(&self) -> Option<Vec<u32>> {
        (self.dtype == Dtype::Bool && self.shape.len() == 1).then(|| {
            let rows = (0..self.bytes.len() as u32).zip(&self.bytes[..]);
            rows.filter_map(|(row, &value)| (value != 0).then_some(row))
                .collect()
        })
    }
}
