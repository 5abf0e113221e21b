//! Sorts each bucket into its place in the store.

use std::ops::Range;

use super::buckets::{Buckets, source_of};
use super::count::Degrees;
use super::partition::{EdgeFiles, Partitions};
use super::row_lookup::RowLookup;
use super::sorter::{Sorter, Time};
use crate::build::plan::{Plan, time_column};
use crate::build::strided::take_column;
use crate::build::work::{Cursor, RowFiles, Task, Work};
use crate::build::{BuildError, Result};
use crate::store::Dtype;

struct Job<'a> {
    buckets: &'a Buckets<'a>,
    group: usize,
    positions: Range<u64>,
    files: &'a EdgeFiles,
    /// The times of the sources, where those order the edges.
    source_times: Option<&'a (RowLookup, Dtype)>,
}

/// The node columns must be written already.
pub fn write_edges(
    work: &Work,
    plan: &Plan,
    edges: &[(&Buckets, &Degrees)],
    partitions: &Partitions,
) -> Result<()> {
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
    let jobs = || {
        (edges.iter().zip(&partitions.edges).zip(&lookups)).flat_map(
            |(((buckets, degrees), files), lookup)| {
                (degrees.group_starts.windows(2).enumerate()).map(move |(group, ends)| {
                    let (positions, source_times) = (ends[0]..ends[1], lookup.as_ref());
                    (
                        Job {
                            buckets,
                            group,
                            positions,
                            files,
                            source_times,
                        },
                        ends[1] - ends[0],
                    )
                })
            },
        )
    };

    let timed: Vec<_> = jobs()
        .filter(|(job, _)| job.source_times.is_some())
        .collect();
    work.stage(("asking for times", "edges"), &timed, |task, job| {
        job.ask_times(task)
    })?;
    RowLookup::answer_all(work, lookups.iter().flatten().map(|(lookup, _)| lookup))?;

    let jobs: Vec<_> = jobs().collect();
    let repeats = work.stage(("sorting edges", "edges"), &jobs, |task, job| {
        job.write_offsets(task)?;
        job.write_records(task)
    })?;
    for (buckets, _) in edges
        .iter()
        .filter(|(buckets, _)| buckets.input.undirected && !buckets.edges.is_reversed)
    {
        let own = jobs
            .iter()
            .zip(&repeats)
            .filter(|((job, _), _)| job.buckets.index == buckets.index);
        if let count @ 1.. = own.map(|(_, repeats)| repeats).sum::<u64>() {
            tracing::warn!(
                "{}: {count} edges are duplicates once reversed edges are added; pass --coalesce to \
                 merge them, or leave out --undirected if the input lists both directions",
                buckets.input.name
            );
        }
    }
    Ok(())
}

impl Job<'_> {
    fn bucket_range(&self) -> Range<usize> {
        self.buckets.groups[self.group].clone()
    }

    fn ask_times(&self, task: &Task) -> Result<()> {
        let (lookup, _) = self.source_times.expect("only timed jobs ask");
        let (mut asker, width) = (
            lookup.exchange.asker(task, &self.group.to_string()),
            self.buckets.record.width,
        );
        for file in self
            .bucket_range()
            .flat_map(|bucket| self.buckets.counted(task, bucket))
        {
            let mut cursor = Cursor::whole(file, task.budget.scratch_buffer(2))?;
            while let Some(records) = cursor.records(width)? {
                (records.chunks_exact(width))
                    .try_for_each(|record| lookup.ask(&mut asker, source_of(record).into()))?;
            }
        }
        asker.finish()
    }

    fn write_offsets(&self, task: &Task) -> Result<()> {
        let (
            nodes,
            EdgeFiles {
                offsets, records, ..
            },
        ) = (self.buckets.targets.span(self.bucket_range()), self.files);
        let path = task.consume(self.buckets.starts(task, self.group));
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

    /// Returns how many edges of an undirected type have the same ends as the one before.
    fn write_records(&self, task: &Task) -> Result<u64> {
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
        let places = std::iter::once(4..record.head()).chain(record.columns.iter().cloned());
        let mut writers: Vec<_> = all_files().map(writer).zip(places).collect();

        let (width, mut rows) = (sorter.width(), Vec::new());
        let (mut written, mut repeats, mut last_ends) = (0, 0, u64::MAX);
        for bucket in self.bucket_range() {
            let files = buckets.counted(task, bucket).into_iter();
            let files: Vec<_> = files.map(|file| task.consume(file)).collect();
            let (targets, written_before) = (buckets.targets.range(bucket), written);
            sorter.sort(&files, targets, &buckets.name(bucket, "run"), |edges| {
                written += (edges.len() / width) as u64;
                for edge in edges
                    .chunks_exact(width)
                    .filter(|_| buckets.input.undirected)
                {
                    let ends: u64 = bytemuck::pod_read_unaligned(&edge[..8]);
                    repeats += u64::from(std::mem::replace(&mut last_ends, ends) == ends);
                }
                writers.iter_mut().try_for_each(|(writer, place)| {
                    take_column(edges, width, place.clone(), &mut rows);
                    writer.write(&rows)
                })
            })?;
            task.advance(written - written_before)?;
        }
        (writers.into_iter()).try_for_each(|(writer, _)| writer.finish())?;
        match written == self.positions.end - self.positions.start {
            true => Ok(repeats),
            false => Err(BuildError::ScratchLost),
        }
    }
}
