//! Cuts a reply's tensors into chunks of about equal size, and fills them.

use std::ops::Range;

use super::{GatherError, Source, Tensor};

/// Some consecutive bytes of one tensor, yet to be gathered.
#[derive(Clone, Debug)]
pub struct Slice {
    pub tensor: usize,
    pub bytes: Range<usize>,
}

/// Walks through the tensors in order. Small ones share a chunk; a row is never cut.
#[derive(Debug, Default)]
pub struct Cutter {
    tensor: usize,
    byte: usize,
}

impl Cutter {
    /// The slices of the next chunk, at most one for each tensor. Scales come with their rows.
    pub fn next_chunk(&mut self, tensors: &[Tensor], chunk_bytes: usize) -> Vec<Slice> {
        let mut slices = Vec::new();
        let mut room = chunk_bytes;
        while let Some(tensor) = tensors.get(self.tensor) {
            let left = tensor.bytes() - self.byte;
            if left > 0 && !tensor.is_scales() {
                let unit = tensor.unit_bytes();
                let at_least = if slices.is_empty() { unit } else { 0 };
                let taken = (room / unit * unit).max(at_least).min(left);
                let (index, bytes) = (self.tensor, self.byte..self.byte + taken);
                if taken > 0 {
                    let of_scales = |byte: usize| byte / unit * size_of::<f32>();
                    let scales = Slice {
                        tensor: index + 1,
                        bytes: of_scales(bytes.start)..of_scales(bytes.end),
                    };
                    slices.push(Slice {
                        tensor: index,
                        bytes,
                    });
                    slices.extend(
                        tensors
                            .get(index + 1)
                            .filter(|next| next.is_scales())
                            .map(|_| scales),
                    );
                }
                self.byte += taken;
                room = room.saturating_sub(taken);
                if taken < left {
                    break;
                }
            }
            self.tensor += 1;
            self.byte = 0;
        }
        slices
    }

    pub fn is_finished(&self, tensors: &[Tensor]) -> bool {
        self.tensor == tensors.len()
    }
}

/// `places` has one for each slice.
pub fn gather_chunk(
    slices: &[Slice],
    tensors: &[Tensor],
    places: Vec<&mut [u8]>,
) -> Result<(), GatherError> {
    let mut scales = Vec::new();
    for (slice, place) in slices.iter().zip(places) {
        match &tensors[slice.tensor] {
            tensor if tensor.is_scales() => place.copy_from_slice(bytemuck::cast_slice(&scales)),
            tensor => scales = tensor.fill(slice.bytes.start, place)?,
        }
    }
    Ok(())
}

impl Tensor {
    /// Writes its bytes from `start` on, in whole units, and returns their scales if they have any.
    pub fn fill(&self, start: usize, mut out: &mut [u8]) -> Result<Vec<f32>, GatherError> {
        match &self.source {
            _ if out.is_empty() => {}
            Source::Ready(buffers) => {
                let mut skipped = start;
                for buffer in buffers {
                    let from = skipped.min(buffer.len());
                    let part = &buffer[from..buffer.len().min(from + out.len())];
                    let place = out.split_off_mut(..part.len()).expect("it is no longer");
                    place.copy_from_slice(part);
                    skipped -= from;
                }
            }
            Source::Rows(rows) => {
                let width = rows.row_bytes();
                return rows.fill(start / width..(start + out.len()) / width, out);
            }
            Source::Lists(lists) => lists.fill((start / self.dtype.size()) as u64, out)?,
            Source::Scales => unreachable!("scales are made with their rows"),
        }
        Ok(Vec::new())
    }
}
