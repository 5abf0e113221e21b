//! A tensor whose rows are made from a column's: copied, quantized or summed.

use std::ops::Range;
use std::sync::Arc;

use arrow_buffer::ScalarBuffer;
use hopfeed_store::{Column, Dtype};

use super::GatherError;
use super::quantize::{DoesNotFit, FloatReader, Quantization, Writer};
use super::vector::{LOOKAHEAD, prefetch_row};
use crate::sample::Neighborhoods;
use crate::source::{GraphSource, LocalFiles, PeerError};

#[derive(Debug)]
pub struct ColumnRows {
    pub source: Arc<dyn GraphSource>,
    pub column: Arc<Column>,
    pub choice: RowChoice,
    /// The dtype of the tensor.
    pub dtype: Dtype,
    pub quantization: Option<Quantization>,
}

#[derive(Debug)]
pub enum RowChoice {
    Nodes(ScalarBuffer<u32>),
    Edges(ScalarBuffer<u64>),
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
        match &self.choice {
            RowChoice::Nodes(numbers) => numbers.len(),
            RowChoice::Edges(indices) => indices.len(),
            RowChoice::Sums(neighborhoods, _) => neighborhoods.starts.len() - 1,
            RowChoice::Reduced(count, _) => *count,
        }
    }

    pub fn row_bytes(&self) -> usize {
        self.column.values_per_row() * self.dtype.size()
    }

    /// Writes these rows of the tensor, and returns their scales if they have any.
    pub fn fill(&self, rows: Range<usize>, out: &mut [u8]) -> Result<Vec<f32>, GatherError> {
        let mut reader = FloatReader::new(self.column.dtype, self.column.values_per_row());
        let mut writer = Writer::new(self.quantization);
        let ends = (&mut reader, &mut writer);
        match &self.choice {
            RowChoice::Nodes(numbers) => self.convert(&numbers[rows], ends, out)?,
            RowChoice::Edges(positions) => self.convert(&positions[rows], ends, out)?,
            RowChoice::Sums(of, reduction) => {
                let starts = &of.starts[rows.start..=rows.end];
                self.reduce((starts, &of.sources), *reduction, ends, out)?
            }
            RowChoice::Reduced(_, sums) => {
                let width = self.column.values_per_row();
                let sums = sums[rows.start * width..rows.end * width].chunks_exact(width);
                (sums.zip(out.chunks_exact_mut(self.row_bytes())))
                    .for_each(|(row, out)| writer.write(row, out));
            }
        }
        match reader.all_fit && writer.all_fit {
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
        (reader, writer): (&mut FloatReader, &mut Writer),
        out: &mut [u8],
    ) -> Result<(), GatherError> {
        let Self { source, column, .. } = self;
        let Some(quantization) = self.quantization else {
            return Ok(source.copy_rows(&column.rows, indices, out)?);
        };
        if source.is_local(&column.rows) {
            for (row, out) in self
                .read(indices)
                .zip(out.chunks_exact_mut(self.row_bytes()))
            {
                writer.write(reader.read(row), out);
            }
        } else {
            let indices = Vec::from_iter(indices.iter().map(|&index| index.into()));
            writer.scales = source.quantized_rows(column, &indices, quantization, out)?;
        }
        Ok(())
    }

    fn reduce(
        &self,
        (starts, sources): (&[u32], &[u32]),
        reduction: Reduction,
        (reader, writer): (&mut FloatReader, &mut Writer),
        out: &mut [u8],
    ) -> Result<(), PeerError> {
        let sources = &sources[starts[0] as usize..starts[starts.len() - 1] as usize];
        let mut rows = self.read(sources);
        let mut fetched = (!self.source.is_local(&self.column.rows))
            .then(|| self.source.row_reader(&self.column.rows, sources));
        let mut sums = vec![0f32; self.column.values_per_row()];
        for (ends, out) in starts
            .windows(2)
            .zip(out.chunks_exact_mut(self.row_bytes()))
        {
            let count = (ends[1] - ends[0]) as usize;
            sums.fill(0.0);
            match &mut fetched {
                Some(fetcher) => reader.add_fetched(fetcher, count, &mut sums)?,
                None => (rows.by_ref().take(count))
                    .for_each(|row| (writer.kernels.add)(reader.read(row), &mut sums)),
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

/// For rows that are in the mapped files. Returns their scales, if they have any.
pub(crate) fn quantize_local(
    column: &Arc<Column>,
    indices: &[u64],
    quantization: Quantization,
    out: &mut [u8],
) -> Result<Vec<f32>, GatherError> {
    let rows = ColumnRows {
        source: Arc::new(LocalFiles),
        column: column.clone(),
        choice: RowChoice::Edges(indices.to_vec().into()),
        dtype: quantization.dtype(),
        quantization: Some(quantization),
    };
    rows.fill(0..indices.len(), out)
}
