//! Counts each node's in-edges. Edges are merged and loops added here, since both change the counts.

use std::ops::Range;

use hopfeed_store::{IdLayout, OffsetLayout};
use serde::{Deserialize, Serialize};

use super::buckets::{Buckets, source_of, target_of};
use super::coalesce::Merger;
use super::layout::{RowPattern, id_layout, offset_layout};
use super::sorter::{Sorter, Time};
use crate::plan::ColumnPlan;
use crate::spec::SelfLoops;
use crate::work::{Cursor, Task, Work, even_share, read_at};
use crate::{BuildError, Result};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Counts {
    /// The records that were scattered, and the edges that they have become.
    records: u64,
    pub edges: u64,
    pub loops: u64,
    pub added_loops: u64,
    /// Entry `b` counts the targets whose degree has `b` bits.
    pub histogram: Vec<u64>,
    pub max_degree: u64,
    pub rows: RowPattern,
}

impl Counts {
    fn add_targets(&mut self, bits: usize, count: u64) {
        self.histogram.resize(self.histogram.len().max(bits + 1), 0);
        self.histogram[bits] += count;
    }
}

/// The in-degrees of one edge type.
pub struct Degrees {
    pub total: Counts,
    /// The edges before each group, and the end of the last.
    pub group_starts: Vec<u64>,
    pub offset_layout: OffsetLayout,
    pub id_layout: IdLayout,
}

impl Degrees {
    pub fn edges_before(&self, task: &Task, buckets: &Buckets, node: u64) -> Result<u64> {
        let nodes = |group: &Range<usize>| buckets.targets.span(group.clone());
        let group = buckets
            .groups
            .partition_point(|group| nodes(group).end <= node);
        let mut within = [0; 8];
        if let Some(held) = buckets.groups.get(group) {
            read_at(
                &buckets.starts(task, group),
                8 * (node - nodes(held).start),
                &mut within,
            )?;
        }
        Ok(self.group_starts[group] + u64::from_le_bytes(within))
    }

    /// [`Degrees::edges_before`] for each of some nodes in turn.
    pub fn for_each_start(
        &self,
        task: &Task,
        buckets: &Buckets,
        nodes: Range<u64>,
        mut visit: impl FnMut(u64) -> Result<()>,
    ) -> Result<()> {
        for (group, members) in buckets.groups.iter().enumerate() {
            let held = buckets.targets.span(members.clone());
            let byte = |node: u64| 8 * (node.clamp(held.start, held.end) - held.start);
            let (path, bytes) = (
                buckets.starts(task, group),
                byte(nodes.start)..byte(nodes.end),
            );
            let mut starts = Cursor::new(path, bytes, task.budget.scratch_buffer(2));
            while starts.remaining() > 0 {
                visit(self.group_starts[group] + starts.value::<u64>()?)?;
            }
        }
        Ok(())
    }
}

/// `scattered` has the records of each input.
pub fn count(work: &Work, all: &[Buckets], scattered: &[u64]) -> Result<Vec<Degrees>> {
    let tasks = all.iter().flat_map(|buckets| {
        let (records, groups) = (scattered[buckets.edges.input], buckets.groups.len());
        (0..groups).map(move |group| ((buckets, group), even_share(records, groups, group)))
    });
    let outputs = work.stage(
        ("counting edges", "edges"),
        &tasks.collect::<Vec<_>>(),
        |task, (buckets, group)| count_group(task, buckets, *group),
    )?;

    let mut outputs = outputs.into_iter();
    let of_type = |buckets: &Buckets| {
        let (mut total, mut group_starts) = (Counts::default(), vec![0]);
        for counts in outputs.by_ref().take(buckets.groups.len()) {
            total.records += counts.records;
            total.edges += counts.edges;
            total.loops += counts.loops;
            total.added_loops += counts.added_loops;
            total.max_degree = total.max_degree.max(counts.max_degree);
            total.rows.extend(&counts.rows);
            (counts.histogram.iter().enumerate())
                .for_each(|(bits, &count)| total.add_targets(bits, count));
            group_starts.push(total.edges);
        }
        match total.records == scattered[buckets.edges.input] {
            true => Ok(Degrees {
                offset_layout: offset_layout(&total),
                id_layout: id_layout(buckets, &total),
                total,
                group_starts,
            }),
            false => Err(BuildError::ScratchLost),
        }
    };
    all.iter().map(of_type).collect()
}

fn count_group(task: &Task, buckets: &Buckets, group: usize) -> Result<Counts> {
    let (input, record, capacity) = (
        buckets.input,
        &buckets.record,
        task.budget.scratch_buffer(4),
    );
    let is_one_type = buckets.edges.source == buckets.edges.target;
    let mut starts = task.sink(buckets.starts(task, group), 0, capacity);
    let (mut counts, mut sorter) = (
        Counts::default(),
        Sorter::new(task, record.width, Time::None),
    );
    let loop_values = loop_values(&input.columns);

    for bucket in buckets.groups[group].clone() {
        let (targets, files) = (
            buckets.targets.range(bucket),
            buckets.scattered(task, bucket),
        );
        let mut degrees = vec![0u64; (targets.end - targets.start) as usize];
        let mut has_loop = vec![false; degrees.len()];
        let (records_before, mut loops) = (counts.records, 0);
        let mut note = |record: &[u8]| {
            counts.rows.note(&buckets.record, record);
            let slot = (u64::from(target_of(record)) - targets.start) as usize;
            degrees[slot] += 1;
            if source_of(record) == target_of(record) && is_one_type {
                has_loop[slot] = true;
                loops += 1;
            }
        };
        if input.coalesce {
            let mut merged = task.sink(task.scratch(&buckets.name(bucket, "merged")), 0, capacity);
            let mut emit = |record: &[u8]| {
                note(record);
                merged.write(record)
            };
            let mut merger = Merger::new(buckets);
            sorter.sort(
                &files,
                targets.clone(),
                &buckets.name(bucket, "merging"),
                |sorted| {
                    counts.records += (sorted.len() / record.width) as u64;
                    (sorted.chunks_exact(record.width))
                        .try_for_each(|one| merger.push(one, &mut emit))
                },
            )?;
            merger.flush(&mut emit)?;
            merged.finish()?;
            files.into_iter().for_each(|file| _ = task.consume(file));
        } else {
            for file in files {
                let mut cursor = Cursor::whole(file, capacity)?;
                counts.records += cursor.remaining() / record.width as u64;
                while let Some(records) = cursor.records(record.width)? {
                    records.chunks_exact(record.width).for_each(&mut note);
                }
            }
        }

        let mut added = task.sink(task.scratch(&buckets.name(bucket, "loops")), 0, capacity);
        for ((node, mut degree), has_loop) in targets.zip(degrees).zip(has_loop) {
            if !has_loop && input.self_loops == Some(SelfLoops::Add) {
                record.write(
                    &mut added,
                    (node as u32, node as u32),
                    input.rows + node,
                    &loop_values,
                )?;
                (degree, loops) = (degree + 1, loops + 1);
                counts.added_loops += 1;
            }
            starts.write(&counts.edges.to_le_bytes())?;
            counts.edges += degree;
            counts.max_degree = counts.max_degree.max(degree);
            counts.add_targets((u64::BITS - degree.leading_zeros()) as usize, 1);
        }
        added.finish()?;
        counts.loops += loops;
        task.advance(counts.records - records_before)?;
    }
    starts.finish()?;
    Ok(counts)
}

/// An added loop's row of each column.
pub fn loop_values(columns: &[ColumnPlan]) -> Vec<u8> {
    let mut values = Vec::new();
    for column in columns {
        (column.of_edges()).push_loop_row(column.row_bytes() / column.dtype.size(), &mut values);
    }
    values
}
