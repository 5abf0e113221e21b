//! Sorts each bucket into its place in the store.

use std::ops::Range;

use hopfeed_schema::take_column;
use hopfeed_store::{BitBlock, Dtype, IdLayout, OffsetLayout};

use super::buckets::{Buckets, source_of};
use super::count::Degrees;
use super::edge_ids::EdgeIds;
use super::partition::{EdgeFiles, Partitions};
use super::row_lookup::RowLookup;
use super::sorter::{Sorter, Time};
use crate::plan::{Plan, time_column};
use crate::work::{Cursor, RowFiles, Task, Work};
use crate::{BuildError, Result};

struct EdgeGroup<'a> {
    buckets: &'a Buckets<'a>,
    degrees: &'a Degrees,
    group: usize,
    positions: Range<u64>,
    files: &'a EdgeFiles,
    ids: &'a EdgeIds,
    /// The times of the sources, where those order the edges.
    source_times: Option<&'a (RowLookup, Dtype)>,
}

/// The node columns must be written already.
pub fn write_edges(
    work: &Work,
    plan: &Plan,
    (edges, ids): (&[(&Buckets, &Degrees)], &[EdgeIds]),
    partitions: &Partitions,
) -> Result<()> {
    write_ranked_offsets(work, edges, partitions)?;
    let mut lookups = Vec::new();
    for (buckets, _) in edges {
        let (source, name) = (buckets.edges.source, format!("times{}", buckets.index));
        let columns = &plan.nodes[source].columns;
        let time = plan.source_time(buckets.edges);
        let lookup = time.map(|time| {
            let from = partitions.node_columns[source][time].clone();
            RowLookup::new(work, name, from, buckets.groups.len())
                .map(|lookup| (lookup, columns[time].dtype))
        });
        lookups.push(lookup.transpose()?);
    }
    let tasks = || {
        (edges.iter().zip(&partitions.edges).zip(&lookups)).flat_map(
            |(((buckets, degrees), files), lookup)| {
                (degrees.group_starts.windows(2).enumerate()).map(move |(group, ends)| {
                    let (positions, source_times) = (ends[0]..ends[1], lookup.as_ref());
                    (
                        EdgeGroup {
                            buckets,
                            degrees,
                            group,
                            positions,
                            files,
                            ids: &ids[buckets.index],
                            source_times,
                        },
                        ends[1] - ends[0],
                    )
                })
            },
        )
    };

    let timed: Vec<_> = tasks()
        .filter(|(group, _)| group.source_times.is_some())
        .collect();
    work.stage(("asking for times", "edges"), &timed, |task, group| {
        group.ask_times(task)
    })?;
    RowLookup::answer_all(work, lookups.iter().flatten().map(|(lookup, _)| lookup))?;

    let tasks: Vec<_> = tasks().collect();
    work.stage(("sorting edges", "edges"), &tasks, |task, group| {
        group.write_offsets(task)?;
        group.write_records(task, plan)
    })?;
    Ok(())
}

/// A task has a whole partition, since two groups could share a block of bits.
fn write_ranked_offsets(
    work: &Work,
    edges: &[(&Buckets, &Degrees)],
    partitions: &Partitions,
) -> Result<()> {
    let mut tasks = Vec::new();
    for (index, EdgeFiles { offsets, .. }) in partitions.edges.iter().enumerate() {
        if offsets.layout == OffsetLayout::Ranked {
            let sizes = (offsets.files.bounds.windows(2)).map(|ends| ends[1] - ends[0]);
            tasks.extend((sizes.enumerate()).map(|(partition, size)| ((index, partition), size)));
        }
    }
    work.stage(
        ("marking targets", "nodes"),
        &tasks,
        |task, &(index, partition)| {
            let ((buckets, degrees), files) = (edges[index], &partitions.edges[index]);
            let (offsets, positions) = (&files.offsets.files, files.records.rows_of(partition));
            let mut sink = task.sink(
                offsets.paths[partition].clone(),
                0,
                task.budget.store_buffer(1),
            );
            let (mut block, mut done, mut start) = (BitBlock::default(), 0u64, positions.start);
            let mut end_node = |end: u64| {
                block[1] |= (end - std::mem::replace(&mut start, end)) << (done % 64);
                done += 1;
                if done % 64 == 0 {
                    sink.write(bytemuck::bytes_of(&block))?;
                    block = [end - positions.start, 0];
                }
                Ok(())
            };
            let nodes = offsets.rows_of(partition);
            if !nodes.is_empty() {
                degrees.for_each_start(task, buckets, nodes.start + 1..nodes.end, &mut end_node)?;
                end_node(positions.end)?;
            }
            sink.write(bytemuck::bytes_of(&block))?;
            sink.finish()
        },
    )?;
    Ok(())
}

impl EdgeGroup<'_> {
    fn bucket_range(&self) -> Range<usize> {
        self.buckets.groups[self.group].clone()
    }

    fn ask_times(&self, task: &Task) -> Result<()> {
        let (lookup, _) = self.source_times.expect("only timed tasks ask");
        let mut asker = lookup.exchange.asker(task, &self.group.to_string());
        self.buckets.for_each_counted(task, self.group, |record| {
            lookup.ask(&mut asker, source_of(record).into())
        })?;
        asker.finish()
    }

    fn write_offsets(&self, task: &Task) -> Result<()> {
        let path = task.consume(self.buckets.starts(task, self.group));
        if self.files.offsets.layout != OffsetLayout::Listed {
            return Ok(());
        }
        let (offsets, records) = (&self.files.offsets.files, &self.files.records);
        let nodes = self.buckets.targets.span(self.bucket_range());
        let mut starts = Cursor::whole(path, task.budget.scratch_buffer(2))?;
        let mut writer = offsets.writer(task, nodes.start, 1);
        for (partition, share) in offsets.shares(nodes) {
            for _ in share {
                let offset =
                    self.positions.start + starts.value::<u64>()? - records.bounds[partition];
                writer.write(&offset.to_le_bytes())?;
            }
        }
        writer.finish()
    }

    fn write_records(&self, task: &Task, plan: &Plan) -> Result<()> {
        let (buckets, record) = (self.buckets, &self.buckets.record);
        let time = match (time_column(&buckets.input.columns), self.source_times) {
            (Some(own), _) => {
                Time::Own(record.columns[own].start, buckets.input.columns[own].dtype)
            }
            (None, Some((lookup, dtype))) => Time::Replied(
                lookup.exchange.replies(task, &self.group.to_string())?,
                *dtype,
            ),
            (None, None) => Time::None,
        };
        let mut sorter = Sorter::new(task, record.width, time);
        let all_files = || std::iter::once(&self.files.records).chain(&self.files.columns);
        let writer =
            |files: &RowFiles| files.writer(task, self.positions.start, all_files().count());
        let stored = 4..4 + self.files.records.row_bytes;
        let has_other_ids = self.degrees.id_layout == IdLayout::Stored && !self.ids.are_rows();
        let places = std::iter::once(stored).chain(record.columns.iter().cloned());
        let mut writers: Vec<_> = all_files().map(writer).zip(places).collect();

        let (width, mut rows) = (sorter.width(), Vec::new());
        let (mut written, mut previous, map) = (0, Vec::new(), self.ids.map()?);
        for bucket in self.bucket_range() {
            let files = buckets.counted(task, bucket).into_iter();
            let files: Vec<_> = files.map(|file| task.consume(file)).collect();
            let (targets, written_before) = (buckets.targets.range(bucket), written);
            sorter.sort(&files, targets, &buckets.name(bucket, "run"), |edges| {
                written += (edges.len() / width) as u64;
                if buckets.input.refuses_both_directions {
                    check_directions(plan, buckets, edges.chunks_exact(width), &mut previous)?;
                }
                for (index, (writer, place)) in writers.iter_mut().enumerate() {
                    take_column(edges, width, place.clone(), &mut rows);
                    if index == 0 && has_other_ids {
                        let stored = rows.chunks_exact_mut(place.len());
                        for (stored, edge) in stored.zip(edges.chunks_exact(width)) {
                            let id = map.id(buckets.slot_of(edge)).to_le_bytes();
                            match stored.len() {
                                8 => stored[4..].copy_from_slice(&id[..4]),
                                _ => stored[4..].copy_from_slice(&id),
                            }
                        }
                    }
                    writer.write(&rows)?;
                }
                Ok(())
            })?;
            task.advance(written - written_before)?;
        }
        (writers.into_iter()).try_for_each(|(writer, _)| writer.finish())?;
        match written == self.positions.end - self.positions.start {
            true => Ok(()),
            false => Err(BuildError::ScratchLost),
        }
    }
}

/// Fails where a listed edge lies beside the added reverse of another, with its ends and its time.
/// `previous` carries the last record from one call to the next.
fn check_directions<'a>(
    plan: &Plan,
    buckets: &Buckets,
    sorted: impl Iterator<Item = &'a [u8]>,
    previous: &mut Vec<u8>,
) -> Result<()> {
    let (record, slots) = (&buckets.record, buckets.slots);
    let time = time_column(&buckets.input.columns).map_or(0..0, |at| record.columns[at].clone());
    let mut last: Option<&'a [u8]> = None;
    for edge in sorted {
        let before = last.replace(edge).unwrap_or(&previous[..]);
        if before.get(..8) != Some(&edge[..8]) || before[time.clone()] != edge[time.clone()] {
            continue;
        }
        let rows = [before, edge].map(|edge| record.row(edge));
        if (rows[0] < slots.one_way()) != (rows[1] < slots.one_way()) {
            let (row, source) = (
                slots.row(rows[0]).max(slots.row(rows[1])),
                buckets.input.pass.mentions[0],
            );
            return Err(plan.tables[source.table].explain(row, source.field, |id| {
                format!(
                    "the edge from {id} reverses an earlier one, so an undirected graph would have \
                     each of them twice; pass --coalesce to merge them, or --multigraph to keep \
                     both, or leave out --undirected and any comment that calls the graph so"
                )
            }));
        }
    }
    if let Some(last) = last {
        last.clone_into(previous);
    }
    Ok(())
}
