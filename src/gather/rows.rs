//! A tensor whose rows are made from a column's: copied, narrowed or summed.

use std::ops::Range;
use std::sync::Arc;

use arrow_buffer::ScalarBuffer;

use super::GatherError;
use super::narrow::{DoesNotFit, Narrow, Widener, Writer};
use super::vector::{LOOKAHEAD, prefetch_row};
use crate::sample::Neighborhoods;
use crate::store::shards::PeerError;
use crate::store::{Column, Dtype};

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
    /// Rows of a spread column that are all here.
    Own(ScalarBuffer<u64>),
    Sums(Arc<Neighborhoods>, Reduction),
    /// This many rows that have been reduced already.
    Reduced(usize, ScalarBuffer<f32>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    Sum,
    Mean,
}

impl Reduction {
    /// Turns the sums of `count` rows into their reduction.
    #[inline(always)]
    pub(super) fn finish(self, sums: &mut [f32], count: usize) {
        if self == Self::Mean && count > 1 {
            sums.iter_mut().for_each(|sum| *sum /= count as f32);
        }
    }
}

impl ColumnRows {
    pub fn count(&self) -> usize {
        match &self.picks {
            Picks::Nodes(numbers) => numbers.len(),
            Picks::Edges(indices) | Picks::Own(indices) => indices.len(),
            Picks::Sums(neighborhoods, _) => neighborhoods.starts.len() - 1,
            Picks::Reduced(count, _) => *count,
        }
    }

    pub fn row_bytes(&self) -> usize {
        self.column.values_per_row() * self.dtype.size()
    }

    /// Writes these rows of the tensor, and returns their scales if they have any.
    pub fn fill(&self, rows: Range<usize>, out: &mut [u8]) -> Result<Vec<f32>, GatherError> {
        let mut widener = Widener::new(self.column.dtype, self.column.values_per_row());
        let mut writer = Writer::new(self.narrow);
        let ends = (&mut widener, &mut writer);
        match &self.picks {
            Picks::Nodes(numbers) => self.convert(&numbers[rows], ends, out)?,
            Picks::Edges(positions) => self.convert(&positions[rows], ends, out)?,
            Picks::Own(indices) => self.narrow_here(&indices[rows], ends, out),
            Picks::Sums(of, reduction) => {
                let starts = &of.starts[rows.start..=rows.end];
                self.reduce((starts, &of.sources), *reduction, ends, out)?
            }
            Picks::Reduced(_, sums) => {
                let width = self.column.values_per_row();
                let sums = sums[rows.start * width..rows.end * width].chunks_exact(width);
                (sums.zip(out.chunks_exact_mut(self.row_bytes())))
                    .for_each(|(row, out)| writer.write(row, out));
            }
        }
        match widener.all_fit && writer.all_fit {
            true => Ok(writer.scales),
            false => Err(DoesNotFit {
                column: self.column.name.clone(),
                dtype: self.dtype,
            }
            .into()),
        }
    }

    fn convert<I: Copy + Into<u64>>(
        &self,
        indices: &[I],
        (widener, writer): (&mut Widener, &mut Writer),
        out: &mut [u8],
    ) -> Result<(), PeerError> {
        let Some(narrow) = self.narrow else {
            return self.column.rows.fetch(indices, out);
        };
        match self.column.rows.owners() {
            Some(_) => self.narrow_spread((indices, narrow), (widener, writer), out)?,
            None => self.narrow_here(indices, (widener, writer), out),
        }
        Ok(())
    }

    fn narrow_here<I: Copy + Into<u64>>(
        &self,
        indices: &[I],
        (widener, writer): (&mut Widener, &mut Writer),
        out: &mut [u8],
    ) {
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
    ) -> Result<(), PeerError> {
        let sources = &sources[starts[0] as usize..starts[starts.len() - 1] as usize];
        let mut rows = self.read(sources);
        let mut spread = (self.column.rows.owners()).map(|_| self.column.rows.fetcher(sources));
        let mut sums = vec![0f32; self.column.values_per_row()];
        for (ends, out) in starts
            .windows(2)
            .zip(out.chunks_exact_mut(self.row_bytes()))
        {
            let count = (ends[1] - ends[0]) as usize;
            sums.fill(0.0);
            match &mut spread {
                Some(fetcher) => widener.add_fetched(fetcher, count, &mut sums)?,
                None => (rows.by_ref().take(count))
                    .for_each(|row| (writer.kernels.add)(widener.read(row), &mut sums)),
            }
            reduction.finish(&mut sums, count);
            writer.write(&sums, out);
        }
        Ok(())
    }

    /// The stored rows, each with a later one on its way.
    fn read<'a, I: Copy + Into<u64>>(&'a self, indices: &'a [I]) -> impl Iterator<Item = &'a [u8]> {
        let rows = &self.column.rows;
        (rows.paged_in(indices).flat_map(<[I]>::iter).enumerate()).map(move |(at, &index)| {
            if let Some(&later) = indices.get(at + LOOKAHEAD) {
                prefetch_row(rows.row(later.into()));
            }
            rows.row(index.into())
        })
    }
}
