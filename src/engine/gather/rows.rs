//! A tensor whose rows are made from a column's: copied, quantized, dequantized or summed.

use std::ops::Range;
use std::slice::ChunksExactMut;
use std::sync::Arc;

use arrow_buffer::ScalarBuffer;
use hopfeed_store::quantization::{Codec, FloatReader, KERNELS, LOOKAHEAD, prefetch_row};
use hopfeed_store::{Column, Dtype};

use super::GatherError;
use super::quantize::{DoesNotFit, for_each_block};
use crate::Graph;
use crate::sample::Neighborhoods;

#[derive(Debug)]
pub struct ColumnRows {
    pub graph: Graph,
    /// The form that is read, which may be a quantized copy.
    pub column: Arc<Column>,
    /// Quantizes the column's rows before anything else, where the store does not have them so.
    pub quantizer: Option<Codec>,
    pub choice: RowChoice,
    /// That of the tensor.
    pub codec: Option<Codec>,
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
    /// What the sum of `count` rows is divided by, if by anything.
    #[inline(always)]
    fn divisor(self, count: usize) -> Option<f32> {
        (self == Self::Mean && count > 1).then_some(count as f32)
    }

    /// Turns the sums of `count` rows into their reduction.
    #[inline(always)]
    pub(super) fn finish(self, sums: &mut [f32], count: usize) {
        if let Some(divisor) = self.divisor(count) {
            (KERNELS.divide)(sums, divisor);
        }
    }
}

/// Writes a tensor's rows in order, and collects their scales.
struct Writer<'a> {
    codec: Option<&'a Codec>,
    places: ChunksExactMut<'a, u8>,
    scales: Vec<f32>,
}

impl<'a> Writer<'a> {
    #[inline(always)]
    fn next_place(&mut self) -> &'a mut [u8] {
        self.places.next().expect("there is a place for each row")
    }

    /// Writes the reduction of `count` rows, given their sum. `None` if it does not fit.
    #[inline(always)]
    fn write(&mut self, sums: &mut [f32], reduction: Reduction, count: usize) -> Option<()> {
        let place = self.next_place();
        let Some(codec) = self.codec else {
            reduction.finish(sums, count);
            place.copy_from_slice(bytemuck::cast_slice(sums));
            return Some(());
        };
        let scale = match codec.levels {
            // An int4 mean has the codes of its sum.
            Some(_) => codec.encode(sums, place)? / reduction.divisor(count).unwrap_or(1.0),
            None => {
                reduction.finish(sums, count);
                codec.encode(sums, place)?
            }
        };
        if codec.has_scales() {
            self.scales.push(scale);
        }
        Some(())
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

    pub fn dtype(&self) -> Dtype {
        match (&self.codec, &self.choice) {
            (Some(codec), _) => codec.quantization.dtype(),
            (None, RowChoice::Sums(..) | RowChoice::Reduced(..)) => Dtype::Float32,
            (None, _) => self.column.dtype,
        }
    }

    pub fn row_bytes(&self) -> usize {
        let unquantized = self.column.values_per_row() * self.dtype().size();
        self.codec.as_ref().map_or(unquantized, Codec::code_bytes)
    }

    /// Writes these rows of the tensor, and returns their scales if they have any.
    pub fn fill(&self, rows: Range<usize>, out: &mut [u8]) -> Result<Vec<f32>, GatherError> {
        match &self.choice {
            RowChoice::Nodes(numbers) => self.convert(&numbers[rows], out),
            RowChoice::Edges(positions) => self.convert(&positions[rows], out),
            RowChoice::Sums(of, reduction) => {
                let starts = &of.starts[rows.start..=rows.end];
                self.reduce((starts, &of.sources), *reduction, out)
            }
            RowChoice::Reduced(_, sums) => {
                let (mut writer, width) = (self.writer(out), self.column.values_per_row());
                let mut sums = sums[rows.start * width..rows.end * width].to_vec();
                (sums.chunks_exact_mut(width))
                    .try_for_each(|row| writer.write(row, Reduction::Sum, 1))
                    .ok_or_else(|| self.unfit_sum())?;
                Ok(writer.scales)
            }
        }
    }

    fn writer<'a>(&'a self, out: &'a mut [u8]) -> Writer<'a> {
        let (codec, places) = (self.codec.as_ref(), out.chunks_exact_mut(self.row_bytes()));
        let scales = codec
            .filter(|of| of.has_scales())
            .map_or(0, |_| places.len());
        Writer {
            codec,
            places,
            scales: Vec::with_capacity(scales),
        }
    }

    fn unfit_sum(&self) -> GatherError {
        let quantization = self.codec.as_ref().map(|codec| codec.quantization);
        DoesNotFit::sum(&self.column, quantization).into()
    }

    /// That of the rows which `for_each_block` gives.
    fn codec_of_blocks(&self) -> Option<&Codec> {
        self.quantizer.as_ref().or(self.column.codec.as_ref())
    }

    fn convert<I: Copy + Into<u64>>(
        &self,
        indices: &[I],
        out: &mut [u8],
    ) -> Result<Vec<f32>, GatherError> {
        let Self { graph, column, .. } = self;
        let is_quantized = self.codec.is_some();
        let codec = self
            .codec_of_blocks()
            .filter(|of| of.has_scales() || !is_quantized);
        let Some(codec) = codec else {
            match &self.quantizer {
                None => graph.source.copy_rows(&column.rows, indices, out)?,
                Some(codec) => {
                    let indices = Vec::from_iter(indices.iter().map(|&index| index.into()));
                    (graph.source).quantized_rows(graph, column, &indices, codec, out)?
                }
            }
            return Ok(Vec::new());
        };
        let (mut writer, mut scratch) = (self.writer(out), Vec::new());
        for_each_block(
            graph,
            (column, self.quantizer.as_ref()),
            indices,
            |records| {
                for (at, record) in records.iter().enumerate() {
                    (records.get(at + LOOKAHEAD)).inspect(|later| prefetch_row(later));
                    let ((codes, scale), place) = (codec.split(record), writer.next_place());
                    if is_quantized {
                        place.copy_from_slice(codes);
                        writer.scales.push(scale);
                    } else {
                        codec.decode_as((codes, scale), column.dtype, &mut scratch, place);
                    }
                }
                Ok(())
            },
        )?;
        Ok(writer.scales)
    }

    fn reduce(
        &self,
        (starts, sources): (&[u32], &[u32]),
        reduction: Reduction,
        out: &mut [u8],
    ) -> Result<Vec<f32>, GatherError> {
        let Self { graph, column, .. } = self;
        let reader = self.codec_of_blocks().map(FloatReader::of_records);
        let mut reader = reader.unwrap_or_else(|| FloatReader::of(column));
        let (mut sums, mut start) = (vec![0.0; reader.width()], starts[0]);
        let (mut writer, mut ends, mut position) = (self.writer(out), &starts[1..], starts[0]);
        // It finishes each target whose last source is among the rows or before them.
        let mut add = |mut rows: &[&[u8]]| {
            while let [end, later @ ..] = ends {
                let count = rows.len().min((end - position) as usize);
                reader.add_rows(rows, count, &mut sums);
                (rows, position) = (&rows[count..], position + count as u32);
                if position < *end {
                    break;
                }
                (writer.write(&mut sums, reduction, (end - start) as usize))
                    .filter(|()| reader.all_fit)
                    .ok_or_else(|| self.unfit_sum())?;
                sums.fill(0.0);
                (start, ends) = (*end, later);
            }
            Ok(())
        };
        let sources = &sources[starts[0] as usize..starts[starts.len() - 1] as usize];
        add(&[])?;
        for_each_block(graph, (column, self.quantizer.as_ref()), sources, add)?;
        Ok(writer.scales)
    }
}
