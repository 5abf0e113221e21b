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
    fn is_column(&self) -> bool {
        matches!(self.source, Source::Rows(_))
    }

    fn is_packable(&self) -> bool {
        let is_list = match &self.source {
            Source::Ready(_) => true,
            Source::Rows(rows) => {
                rows.codec.is_none() && rows.column.is_scalar() && self.bytes() <= MOST_COLUMN_BYTES
            }
            Source::Lists(_) | Source::Scales => false,
        };
        is_list && Packed::takes(self.dtype) && self.bytes() >= LEAST_BYTES
    }

    /// It becomes the packed values, in its own dtype.
    pub(super) fn replace_by(&mut self, packed: Packed) -> Vec<Run> {
        *self = Self::vector(self.dtype, Buffer::from_vec(packed.words));
        packed.runs
    }
}

/// The indices of the tensors to pack. Rows from other shards are fetched while the first chunks are
/// on their way, so they are not among them.
fn to_pack(tensors: &[Tensor]) -> Vec<usize> {
    let packable = (0..tensors.len()).filter(|&at| tensors[at].is_packable());
    let (columns, mut lists): (Vec<_>, Vec<_>) = packable.partition(|&at| tensors[at].is_column());
    let local = columns.into_iter().filter(|&at| !tensors[at].is_fetched());
    lists.extend(local.take(MOST_COLUMNS));
    lists
}

/// The most memory that [`pack`] takes beside the tensors' lists, which it frees one by one.
pub fn packing_bytes(tensors: &[Tensor]) -> u64 {
    let packed = Vec::from_iter(to_pack(tensors).into_iter().map(|at| &tensors[at]));
    let columns = packed.iter().filter(|tensor| tensor.is_column());
    let largest = packed.iter().map(|tensor| tensor.bytes()).max();
    (2 * largest.unwrap_or(0) + columns.map(|column| column.bytes()).sum::<usize>()) as u64
}

pub fn pack(tensors: &mut [Tensor], shapes: &mut [Shape]) -> Result<(), GatherError> {
    for at in to_pack(tensors) {
        let (tensor, mut packed) = (&mut tensors[at], Packed::default());
        if shapes[at].is_referred {
            continue;
        }
        if tensor.is_column() {
            let mut values = MutableBuffer::from_len_zeroed(tensor.bytes());
            tensor.fill(0, &mut values)?;
            tensor.source = Source::Ready(vec![values.into()]);
        }
        if let Source::Ready(lists) = &tensor.source
            && (lists.iter()).all(|list| packed.push(tensor.dtype, list).is_some())
            && size_of_val(&packed.words[..]) < tensor.bytes()
        {
            shapes[at].runs = tensor.replace_by(packed);
        }
    }
    Ok(())
}
