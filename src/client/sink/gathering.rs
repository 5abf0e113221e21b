//! Fills a sink from the tensors of an engine in this process, on the engine's workers.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hopfeed_engine::gather;
use hopfeed_engine::pipeline::PipelineError;
use hopfeed_engine::sample::SampleError;
use rayon::prelude::*;

use super::convert::{Converter, SentRows};
use super::{Batch, BufferSink, Target};
use crate::{Error, Progress};

/// A task writes this much. Its rows, as they would travel, stay in the second-level cache.
const TASK_BYTES: usize = 256 << 10;

/// Some consecutive bytes of a delivered tensor.
struct Task<'a> {
    tensor: usize,
    converter: Option<&'a Converter>,
    start: usize,
    out: &'a mut [u8],
}

impl Task<'_> {
    /// Returns the scales of the rows that it has read, if they have any.
    fn run(self, tensors: &[gather::Tensor]) -> Result<Vec<f32>, gather::GatherError> {
        let Some(converter) = self.converter else {
            return tensors[self.tensor].fill(self.start, self.out);
        };
        let first = self.start / converter.row_bytes;
        let rows = converter.sent_rows(first..first + self.out.len() / converter.row_bytes);
        let bytes = rows.len() * converter.sent_row_bytes;
        let mut words = vec![0u64; bytes.div_ceil(8)];
        let sent = &mut bytemuck::cast_slice_mut(&mut words)[..bytes];
        let scales = match tensors.get(self.tensor) {
            Some(tensor) => tensor.fill(rows.start * converter.sent_row_bytes, sent)?,
            None => Vec::new(),
        };
        let rows = SentRows {
            values: sent,
            scales: &scales,
        };
        converter.write(first, rows, self.out);
        Ok(scales)
    }
}

impl BufferSink {
    /// The outer error is the engine's.
    pub fn gather(
        mut self,
        tensors: &[gather::Tensor],
        progress: &Progress,
        cancelled: &AtomicBool,
    ) -> Result<Result<Batch, Error>, PipelineError> {
        // The later ones need the batch's nodes for their cache, or their levels.
        let (ready, later): (Vec<usize>, _) =
            (0..self.targets.len()).partition(|&tensor| self.targets[tensor].is_ready());
        self.gather_some(&ready, tensors, progress, cancelled)?;
        if let Err(error) = later.iter().try_for_each(|&tensor| self.make_ready(tensor)) {
            return Ok(Err(error));
        }
        self.gather_some(&later, tensors, progress, cancelled)?;
        Ok(self.into_batch())
    }

    /// `wanted` ascends.
    fn gather_some(
        &mut self,
        wanted: &[usize],
        tensors: &[gather::Tensor],
        progress: &Progress,
        cancelled: &AtomicBool,
    ) -> Result<(), PipelineError> {
        let (mut tasks, mut bytes) = (Vec::new(), 0);
        for (tensor, target) in self.targets.iter_mut().enumerate() {
            let source = tensors.get(tensor);
            if wanted.binary_search(&tensor).is_err()
                || source.is_some_and(gather::Tensor::is_scales)
            {
                continue;
            }
            let Target {
                converter,
                values,
                arrival,
                ..
            } = target;
            let (converter, values) = (converter.as_ref(), values.as_mut().expect("it is ready"));
            let unit = converter
                .map(|of| of.row_bytes)
                .or(source.map(gather::Tensor::unit_bytes));
            let unit = unit.unwrap_or_default().max(1);
            let step = (TASK_BYTES / unit).max(1) * unit;
            (arrival.received_bytes, bytes) = (arrival.bytes, bytes + values.len());
            let parts = (0..).step_by(step).zip(values.chunks_mut(step));
            tasks.extend(parts.map(|(start, out)| Task {
                tensor,
                converter,
                start,
                out,
            }));
        }
        let run = |task: Task| {
            if cancelled.load(Relaxed) {
                return Err(PipelineError::from(SampleError::Cancelled));
            }
            progress.step();
            Ok((task.tensor, task.run(tensors)?))
        };
        let scales: Vec<_> = match bytes <= TASK_BYTES {
            true => tasks.into_iter().map(run).collect::<Result<_, _>>()?,
            false => tasks.into_par_iter().map(run).collect::<Result<_, _>>()?,
        };
        for (tensor, scales) in scales.into_iter().filter(|(_, scales)| !scales.is_empty()) {
            let (target, bytes) = (&mut self.targets[tensor + 1], bytemuck::cast_slice(&scales));
            let values = target.values.as_mut().expect("scales are never cached");
            values[target.arrival.received_bytes..][..bytes.len()].copy_from_slice(bytes);
            target.arrival.received_bytes += bytes.len();
        }
        Ok(())
    }
}
