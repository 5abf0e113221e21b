//! An edge type on its way into the store: records in buckets, each for a range of targets.

use std::ops::Range;
use std::path::PathBuf;

use hopfeed_store::Dtype;

use super::edge_ids::{Slots, id_dtype};
use super::numbering::Numbering;
use crate::Result;
use crate::plan::{ColumnPlan, EdgeInput, EdgePlan, Plan, time_column};
use crate::spec::SelfLoops;
use crate::work::{Budget, Cursor, Ranges, Sink, Task};

/// What sorting holds for an edge besides its record, and for a target.
const BYTES_FOR_KEY: u64 = 8;
const BYTES_FOR_TARGET: u64 = 32;

/// An edge in a bucket: the `u32` target and source, its row in the input, and then its value of
/// each column. The row has the size of the id that takes its place in the store.
#[derive(Clone, Debug)]
pub struct Record {
    pub id_dtype: Dtype,
    pub columns: Vec<Range<usize>>,
    pub width: usize,
}

impl Record {
    pub fn new(input: &EdgeInput, slots: u64) -> Self {
        let id_dtype = id_dtype(if input.has_wide_ids { u64::MAX } else { slots });
        let mut width = 8 + id_dtype.size();
        let place = |bytes: usize| {
            width += bytes;
            width - bytes..width
        };
        let columns = input
            .columns
            .iter()
            .map(ColumnPlan::row_bytes)
            .map(place)
            .collect();
        Self {
            id_dtype,
            columns,
            width,
        }
    }

    /// Where the columns start.
    #[inline(always)]
    pub fn head(&self) -> usize {
        8 + self.id_dtype.size()
    }

    /// The input's row. Where both directions are refused, an added one has it in the later slots.
    #[inline(always)]
    pub fn row(&self, record: &[u8]) -> u64 {
        match self.id_dtype {
            Dtype::Uint32 => bytemuck::pod_read_unaligned::<u32>(&record[8..12]).into(),
            _ => bytemuck::pod_read_unaligned(&record[8..16]),
        }
    }

    #[inline(always)]
    pub fn write(
        &self,
        sink: &mut Sink,
        (source, target): (u32, u32),
        id: u64,
        values: &[u8],
    ) -> Result<()> {
        let head: [u32; 4] = [target, source, id as u32, (id >> 32) as u32];
        match self.id_dtype {
            Dtype::Uint32 => sink.write(&bytemuck::bytes_of(&head)[..12])?,
            _ => sink.write(bytemuck::bytes_of(&head))?,
        }
        if values.is_empty() {
            Ok(())
        } else {
            sink.write(values)
        }
    }
}

#[inline(always)]
pub fn target_of(record: &[u8]) -> u32 {
    bytemuck::pod_read_unaligned(&record[..4])
}

#[inline(always)]
pub fn source_of(record: &[u8]) -> u32 {
    bytemuck::pod_read_unaligned(&record[4..8])
}

pub struct Buckets<'a> {
    pub index: usize,
    pub edges: &'a EdgePlan,
    pub input: &'a EdgeInput,
    pub slots: Slots,
    pub record: Record,
    /// Times come before the sources in the order of a target's edges.
    pub is_timed: bool,
    pub targets: Ranges,
    /// The buckets of each task, so that tasks write long runs of the store.
    pub groups: Vec<Range<usize>>,
}

impl<'a> Buckets<'a> {
    pub fn new(
        budget: Budget,
        plan: &'a Plan,
        numberings: &[Numbering],
        index: usize,
    ) -> Result<Self> {
        let edges = &plan.edges[index];
        let (input, nodes) = (&plan.inputs[edges.input], numberings[edges.target].count());
        let loops = if input.self_loops == Some(SelfLoops::Add) {
            nodes
        } else {
            0
        };
        let slots = Slots {
            rows: input.rows,
            loops,
            undirected: input.undirected,
        };
        let record = Record::new(input, slots.count());
        let is_timed = time_column(&input.columns)
            .or(plan.source_time(edges))
            .is_some();
        let held = record.width as u64 + BYTES_FOR_KEY * if is_timed { 3 } else { 1 };
        let bytes = (input.rows * (1 + u64::from(input.undirected)) + loops) * held
            + nodes * BYTES_FOR_TARGET;
        let targets = Ranges::new(budget, nodes, bytes)?;
        let groups = budget.pieces(targets.count as u64, bytes).into_iter();
        Ok(Self {
            index,
            edges,
            input,
            slots,
            record,
            is_timed,
            targets,
            groups: groups
                .map(|group| group.start as usize..group.end as usize)
                .collect(),
        })
    }

    /// A reverse relation has the slots of the edges that it reverses, and so their ids.
    #[inline(always)]
    pub fn slot_of(&self, record: &[u8]) -> u64 {
        let (source, target) = (source_of(record), target_of(record));
        let ends = if self.edges.is_reversed {
            (target, source)
        } else {
            (source, target)
        };
        match self.record.row(record) {
            // The second copy of a doubled loop is marked with the slot of the opposite direction.
            slot if source == target => slot,
            row => self.slots.of(self.slots.row(row), ends),
        }
    }

    /// Visits the records of a group once it is counted, in no order.
    pub fn for_each_counted(
        &self,
        task: &Task,
        group: usize,
        mut visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let width = self.record.width;
        for file in (self.groups[group].clone()).flat_map(|bucket| self.counted(task, bucket)) {
            let mut cursor = Cursor::whole(file, task.budget.scratch_buffer(2))?;
            while let Some(records) = cursor.records(width)? {
                records.chunks_exact(width).try_for_each(&mut visit)?;
            }
        }
        Ok(())
    }

    pub fn name(&self, bucket: usize, part: impl std::fmt::Display) -> String {
        format!("edges{}-{bucket}-{part}", self.index)
    }

    /// A bucket's files as they were scattered. Their records are in order of row.
    pub fn scattered(&self, task: &Task, bucket: usize) -> Vec<PathBuf> {
        let pieces = 0..self.input.pass.pieces.len();
        pieces
            .map(|piece| task.scratch(&self.name(bucket, piece)))
            .collect()
    }

    /// A bucket's files once it is counted.
    pub fn counted(&self, task: &Task, bucket: usize) -> Vec<PathBuf> {
        let mut files = match self.input.coalesce {
            true => vec![task.scratch(&self.name(bucket, "merged"))],
            false => self.scattered(task, bucket),
        };
        files.push(task.scratch(&self.name(bucket, "loops")));
        files
    }

    /// The file that says how many of a group's edges come before each of its targets.
    pub fn starts(&self, task: &Task, group: usize) -> PathBuf {
        task.scratch(&format!("edges{}-starts{group}", self.index))
    }
}
