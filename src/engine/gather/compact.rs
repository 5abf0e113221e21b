//! The compact form of a reply, for a client that asks: its lists of integers are packed.

use arrow_buffer::{Buffer, MutableBuffer};
use hopfeed_proto::packing::Packed;
use hopfeed_proto::{Run, Shape};

use super::{GatherError, Source, Tensor};

/// Saying how a smaller tensor is packed takes longer than sending it.
const LEAST_BYTES: usize = 8 << 10;
/// A column is gathered whole to find its range, so only a few are, such as labels and masks.
const MOST_COLUMNS: usize = 8;
const MOST_COLUMN_BYTES: usize = 32 << 20;

impl Tensor {
    fn is_packable(&self) -> bool {
        let is_list = match &self.source {
            Source::Ready(_) => true,
            Source::Rows(rows) => {
                rows.codec.is_none() && rows.column.is_scalar() && self.bytes() <= MOST_COLUMN_BYTES
            }
            Source::Scales => false,
        };
        is_list && Packed::takes(self.dtype) && self.bytes() >= LEAST_BYTES
    }

    /// It becomes the packed values, in its own dtype.
    pub(super) fn replace_by(&mut self, packed: Packed) -> Vec<Run> {
        *self = Self::vector(self.dtype, Buffer::from_vec(packed.words));
        packed.runs
    }
}

/// The most memory that [`pack`] takes beside the tensors' lists, which it frees one by one.
pub fn packing_bytes(tensors: &[Tensor]) -> u64 {
    let packable = tensors.iter().filter(|tensor| tensor.is_packable());
    packable.map(Tensor::bytes).max().unwrap_or(0) as u64
}

pub fn pack(tensors: &mut [Tensor], shapes: &mut [Shape]) -> Result<(), GatherError> {
    let mut columns = 0;
    for (tensor, shape) in tensors.iter_mut().zip(shapes) {
        if shape.is_referred || !tensor.is_packable() {
            continue;
        }
        if matches!(tensor.source, Source::Rows(_)) {
            // Rows from other shards are fetched while the first chunks are on their way.
            if columns == MOST_COLUMNS || tensor.is_fetched() {
                continue;
            }
            let mut values = MutableBuffer::from_len_zeroed(tensor.bytes());
            tensor.fill(0, &mut values)?;
            (tensor.source, columns) = (Source::Ready(vec![values.into()]), columns + 1);
        }
        let (Source::Ready(lists), mut packed) = (&tensor.source, Packed::default()) else {
            continue;
        };
        let fits = (lists.iter()).all(|list| packed.push(tensor.dtype, list).is_some());
        if fits && size_of_val(&packed.words[..]) < tensor.bytes() {
            shape.runs = tensor.replace_by(packed);
        }
    }
    Ok(())
}
