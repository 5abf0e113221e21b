//! Writes a ragged column. Where a piece's values belong is known only once all pieces are encoded, so
//! they wait in a scratch file.

use hopfeed_store::ragged::{ListSpan, START_WORDS};

use super::Frame;
use crate::Result;
use crate::plan::FrameColumn;
use crate::stages::partition::draft_files;
use crate::work::{Cursor, RowFiles, Sink, Task, Work};

/// Each row goes to the scratch file as the lengths of its lists, and then their values.
pub struct ListWriter<'a> {
    sink: Sink<'a>,
    value_bytes: usize,
    bounds: &'a [u64],
    partition: usize,
    counts: Vec<u64>,
}

impl<'a> ListWriter<'a> {
    /// `sharers` writers are open at once.
    pub fn new(
        task: &Task<'a>,
        frame: Frame<'a>,
        column: &FrameColumn,
        (piece, sharers): (usize, usize),
    ) -> Self {
        let path = task.scratch(&frame.scratch_name("lists", column.first, piece));
        Self {
            sink: task.sink(path, 0, task.budget.scratch_buffer(sharers)),
            value_bytes: column.value_dtype().size(),
            bounds: frame.bounds,
            partition: 0,
            counts: vec![0; frame.bounds.len() - 1],
        }
    }

    /// The nodes ascend.
    pub fn write<'b>(
        &mut self,
        node: u64,
        mut lists: impl Iterator<Item = &'b [u8]> + Clone,
    ) -> Result<()> {
        while self.bounds[self.partition + 1] <= node {
            self.partition += 1;
        }
        for list in lists.clone() {
            let length = (list.len() / self.value_bytes) as u32;
            self.counts[self.partition] += u64::from(length);
            self.sink.write(&length.to_le_bytes())?;
        }
        lists.try_for_each(|list| self.sink.write(list))
    }

    /// Returns how many values it has for each partition.
    pub fn finish(self) -> Result<Vec<u64>> {
        self.sink.finish().map(|()| self.counts)
    }
}

pub struct Placed {
    /// Of the values.
    pub files: RowFiles,
    /// For the column's digest.
    pub sum: u128,
}

/// Writes the spans and the values. `counts` has what each piece's writer has returned.
pub fn place(
    work: &Work,
    frame: Frame,
    column: &FrameColumn,
    counts: &[&Vec<u64>],
) -> Result<Placed> {
    let (mut bounds, mut starts) = (vec![0], vec![0]);
    for partition in 0..frame.bounds.len() - 1 {
        bounds.push(bounds[partition] + counts.iter().map(|of| of[partition]).sum::<u64>());
    }
    for (piece, counts) in counts.iter().enumerate() {
        starts.push(starts[piece] + counts.iter().sum::<u64>());
    }
    let (stem, size) = (frame.stem(column) + "-values", column.value_dtype().size());
    let (spans, files) = (
        frame.files(work, column),
        draft_files(work, &stem, &bounds, size),
    );
    let tasks = Vec::from_iter(frame.plan.pass.tasks(|piece| piece));
    let sums = work.stage(("placing lists", "rows"), &tasks, |task, &piece| {
        let path = task.scratch(&frame.scratch_name("lists", column.first, piece));
        let mut lists = Cursor::whole(task.consume(path), task.budget.scratch_buffer(1))?;
        let (nodes, mut start) = (frame.plan.pass.pieces[piece].clone(), starts[piece]);
        let mut span_writer = spans.writer(task, nodes.start, 2);
        let mut value_writer = files.writer(task, start, 2);
        let (mut words, mut sum) = (vec![0u32; START_WORDS + column.features.len()], 0u128);
        for node in nodes {
            words[..START_WORDS].copy_from_slice(&[start as u32, (start >> 32) as u32]);
            let lengths: &mut [u8] = bytemuck::cast_slice_mut(&mut words[START_WORDS..]);
            lengths.copy_from_slice(lists.take(lengths.len())?);
            let span = ListSpan(&words);
            let values = lists.take(span.num_values() as usize * size)?;
            span_writer.write(bytemuck::cast_slice(&words))?;
            value_writer.write(values)?;
            sum = sum.wrapping_add(span.hash(values, node));
            start += span.num_values();
        }
        span_writer.finish()?;
        value_writer.finish().map(|()| sum)
    })?;
    Ok(Placed {
        files,
        sum: sums.into_iter().fold(0, u128::wrapping_add),
    })
}
