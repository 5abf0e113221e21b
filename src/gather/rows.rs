//! A tensor whose rows are made from a column's: copied, narrowed or summed.

use std::ops::Range;
use std::sync::Arc;

use arrow_buffer::ScalarBuffer;

use super::copy::copy_rows;
use super::narrow::{DoesNotFit, Narrow, Widener, Writer};
use crate::sample::Neighbourhoods;
use crate::store::{Column, Dtype, prefetch_all};

/// Rows are converted this far behind the one whose reads are being started.
const LOOKAHEAD: usize = 16;
/// The processor follows a longer row by itself.
const PREFETCHED_BYTES: usize = 512;

#[derive(Debug)]
pub struct ColumnRows {
    pub column: Arc<Column>,
    pub picks: Picks,
    /// Of the tensor.
    pub dtype: Dtype,
    pub narrow: Option<Narrow>,
}

#[derive(Debug)]
pub enum Picks {
    Nodes(ScalarBuffer<u32>),
    Edges(ScalarBuffer<u64>),
    Sums(Arc<Neighbourhoods>, Reduction),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    Sum,
    Mean,
}

impl ColumnRows {
    pub fn count(&self) -> usize {
        match &self.picks {
            Picks::Nodes(numbers) => numbers.len(),
            Picks::Edges(positions) => positions.len(),
            Picks::Sums(neighbourhoods, _) => neighbourhoods.starts.len() - 1,
        }
    }

    pub fn row_bytes(&self) -> usize {
        self.column.values_per_row() * self.dtype.size()
    }

    /// Writes these rows of the tensor, and returns their scales if they have any.
    pub fn fill(&self, rows: Range<usize>, out: &mut [u8]) -> Result<Vec<f32>, DoesNotFit> {
        let mut widener = Widener::new(self.column.dtype, self.column.values_per_row());
        let mut writer = Writer::new(self.narrow);
        let ends = (&mut widener, &mut writer);
        match &self.picks {
            Picks::Nodes(numbers) => self.convert(&numbers[rows], ends, out),
            Picks::Edges(positions) => self.convert(&positions[rows], ends, out),
            Picks::Sums(of, reduction) => {
                let starts = &of.starts[rows.start..=rows.end];
                self.reduce((starts, &of.sources), *reduction, ends, out)
            }
        }
        match widener.all_fit && writer.all_fit {
            true => Ok(writer.scales),
            false => Err(DoesNotFit {
                column: self.column.name.clone(),
                dtype: self.dtype,
            }),
        }
    }

    fn convert<I: Copy + Into<u64>>(
        &self,
        indices: &[I],
        (widener, writer): (&mut Widener, &mut Writer),
        out: &mut [u8],
    ) {
        if self.narrow.is_none() {
            return copy_rows(&self.column.rows, indices, out);
        }
        for (row, out) in self
            .read(indices)
            .zip(out.chunks_exact_mut(self.row_bytes()))
        {
            writer.write(widener.read(row), out);
        }
    }

    fn reduce(
        &self,
        (starts, sources): (&[u32], &[u32]),
        reduction: Reduction,
        (widener, writer): (&mut Widener, &mut Writer),
        out: &mut [u8],
    ) {
        let mut rows = self.read(&sources[starts[0] as usize..starts[starts.len() - 1] as usize]);
        let mut sums = vec![0f32; self.column.values_per_row()];
        for (ends, out) in starts
            .windows(2)
            .zip(out.chunks_exact_mut(self.row_bytes()))
        {
            let count = ends[1] - ends[0];
            sums.fill(0.0);
            for row in rows.by_ref().take(count as usize) {
                (writer.kernels.add)(widener.read(row), &mut sums);
            }
            if reduction == Reduction::Mean && count > 1 {
                sums.iter_mut().for_each(|sum| *sum /= count as f32);
            }
            writer.write(&sums, out);
        }
    }

    /// The stored rows, each with a later one on its way. Unlike a copy, arithmetic leaves the
    /// memory idle, so all of that row is asked for.
    fn read<'a, I: Copy + Into<u64>>(&'a self, indices: &'a [I]) -> impl Iterator<Item = &'a [u8]> {
        let rows = &self.column.rows;
        (rows.paged_in(indices).flat_map(<[I]>::iter).enumerate()).map(move |(at, &index)| {
            if let Some(&later) = indices.get(at + LOOKAHEAD) {
                let later = rows.row(later.into());
                prefetch_all(&later[..later.len().min(PREFETCHED_BYTES)]);
            }
            rows.row(index.into())
        })
    }
}
