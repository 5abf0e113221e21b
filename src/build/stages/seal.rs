//! Reads each finished file once, for its checksum and its share of a digest, and syncs it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use hopfeed_store::manifest::{ColumnEntry, FileEntry};
use hopfeed_store::{Dtype, IdLayout, digest};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_128_with_seed};

use super::offsets::{Offsets, OffsetsPart};
use super::splits::SplitList;
use super::summary::Summary;
use crate::plan::ColumnPlan;
use crate::work::{Cursor, RowFiles, Task, Work, published_name, written_bytes};
use crate::{BuildError, Result};

/// Which of a file's bytes each node owns.
enum Owned {
    /// The file is in no digest.
    Nothing,
    /// One row each, from this node on. Rows of one value of a dtype are summarised.
    Rows {
        first: u64,
        row_bytes: usize,
        scalar: Option<Dtype>,
    },
    /// The rows of their in-edges, which these offsets delimit.
    Edges {
        first: u64,
        row_bytes: usize,
        offsets: OffsetsPart,
    },
    /// The sources of their in-edges, which are hashed with the ids that the file leaves out.
    Sources {
        first: u64,
        first_position: u64,
        offsets: OffsetsPart,
        layout: IdLayout,
        id_dtype: Dtype,
    },
}

struct Unsealed {
    path: PathBuf,
    bytes: u64,
    nodes: u64,
    owned: Owned,
}

#[derive(Serialize, Deserialize)]
struct SealedFile {
    entry: FileEntry,
    sum: u128,
    /// For rows of one value.
    summary: Option<Summary>,
}

/// The files to seal.
#[derive(Default)]
pub struct Sealing(Vec<(Unsealed, u64)>);

impl Sealing {
    fn add(&mut self, path: &Path, bytes: u64, nodes: u64, owned: Owned) {
        self.0.push((
            Unsealed {
                path: path.to_owned(),
                bytes,
                nodes,
                owned,
            },
            bytes,
        ));
    }

    pub fn add_file(&mut self, path: &Path, bytes: u64) {
        self.add(path, bytes, 0, Owned::Nothing);
    }

    /// For rows that are in no digest, or whose sum is known.
    pub fn add_files(&mut self, files: &RowFiles) {
        for (path, rows) in files.paths.iter().zip(files.bounds.windows(2)) {
            self.add_file(path, (rows[1] - rows[0]) * files.row_bytes as u64);
        }
    }

    pub fn add_node_column(&mut self, column: &ColumnPlan, files: &RowFiles) {
        let scalar = (files.row_bytes == column.dtype.size()).then_some(column.dtype);
        self.add_node_rows(files, scalar);
    }

    /// `scalar` is the dtype of rows of one value.
    pub fn add_node_rows(&mut self, files: &RowFiles, scalar: Option<Dtype>) {
        let row_bytes = files.row_bytes;
        for (partition, path) in files.paths.iter().enumerate() {
            let rows = files.rows_of(partition);
            let nodes = rows.end - rows.start;
            self.add(
                path,
                nodes * row_bytes as u64,
                nodes,
                Owned::Rows {
                    first: rows.start,
                    row_bytes,
                    scalar,
                },
            );
        }
    }

    pub fn add_edge_rows(&mut self, files: &RowFiles, offsets: &Offsets) {
        let row_bytes = files.row_bytes;
        for (partition, path) in files.paths.iter().enumerate() {
            let (rows, nodes) = (files.rows_of(partition), offsets.files.rows_of(partition));
            let owned = Owned::Edges {
                first: nodes.start,
                row_bytes,
                offsets: offsets.part(partition),
            };
            self.add(
                path,
                (rows.end - rows.start) * row_bytes as u64,
                nodes.end - nodes.start,
                owned,
            );
        }
    }

    /// An edge type's offsets and records.
    pub fn add_edges(
        &mut self,
        records: &RowFiles,
        offsets: &Offsets,
        layout: IdLayout,
        id_dtype: Dtype,
    ) {
        for (path, nodes) in offsets
            .files
            .paths
            .iter()
            .zip(offsets.files.bounds.windows(2))
        {
            self.add_file(path, 8 * offsets.layout.words(nodes[1] - nodes[0]));
        }
        match layout {
            IdLayout::Stored => self.add_edge_rows(records, offsets),
            layout => self.add_sources(records, offsets, layout, id_dtype),
        }
    }

    /// For records without their ids.
    fn add_sources(
        &mut self,
        files: &RowFiles,
        offsets: &Offsets,
        layout: IdLayout,
        id_dtype: Dtype,
    ) {
        for (partition, path) in files.paths.iter().enumerate() {
            let (rows, nodes) = (files.rows_of(partition), offsets.files.rows_of(partition));
            let owned = Owned::Sources {
                first: nodes.start,
                first_position: rows.start,
                offsets: offsets.part(partition),
                layout,
                id_dtype,
            };
            self.add(
                path,
                4 * (rows.end - rows.start),
                nodes.end - nodes.start,
                owned,
            );
        }
    }

    pub fn run(mut self, work: &Work) -> Result<Sealed> {
        // The largest go first, so that none is left to run alone at the end.
        self.0.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
        let outputs = work.stage(("checksumming", "bytes"), &self.0, seal)?;
        Ok(Sealed(
            self.0
                .into_iter()
                .map(|(file, _)| file.path)
                .zip(outputs)
                .collect(),
        ))
    }
}

fn seal(task: &Task, file: &Unsealed) -> Result<SealedFile> {
    if written_bytes(&file.path)? != file.bytes {
        return Err(BuildError::ScratchLost);
    }
    let capacity = task.budget.scratch_buffer(2);
    let mut content = Content {
        task,
        cursor: Cursor::new(file.path.clone(), 0..file.bytes, capacity),
        capacity,
        unread: 0,
        checksum: Xxh3::new(),
    };
    let (mut sum, mut summary) = (0u128, None);
    match &file.owned {
        Owned::Nothing => _ = content.hash(file.bytes, 0)?,
        &Owned::Rows {
            first,
            row_bytes,
            scalar,
        } => {
            summary = scalar.map(|_| Summary::default());
            for node in first..first + file.nodes {
                sum = sum.wrapping_add(content.hash(row_bytes as u64, node)?);
                if let (Some(dtype), Some(summary)) = (scalar, &mut summary) {
                    summary.add(dtype, content.last(row_bytes));
                }
            }
        }
        Owned::Edges {
            first,
            row_bytes,
            offsets,
        } => {
            let mut offsets = offsets.read_from(0, capacity)?;
            let mut start: u64 = offsets.value()?;
            for node in *first..first + file.nodes {
                let end: u64 = offsets.value()?;
                let degree = end - std::mem::replace(&mut start, end);
                sum = sum.wrapping_add(content.hash(degree * *row_bytes as u64, node)?);
            }
        }
        Owned::Sources {
            first,
            first_position,
            offsets,
            layout,
            id_dtype,
        } => {
            let mut hasher = digest::EdgeHasher::new(*id_dtype);
            let mut offsets = offsets.read_from(0, capacity)?;
            let mut start = first_position + offsets.value()?;
            for node in *first..first + file.nodes {
                let end = first_position + offsets.value()?;
                let positions = std::mem::replace(&mut start, end)..end;
                let edge_at = |at| content.word().map(|source| layout.edge(&[source], at));
                sum = sum.wrapping_add(hasher.hash(node, positions, edge_at)?);
            }
        }
    }
    // A file without bytes has not been made yet.
    task.work.disk.write_at(&file.path, 0, &[])?;
    task.work.disk.sync(&file.path)?;
    let (checksum, stem) = (
        digest::in_hex(content.checksum.digest128()),
        file.path.file_name().unwrap_or_default(),
    );
    let path = published_name(&stem.to_string_lossy(), &checksum);
    Ok(SealedFile {
        entry: FileEntry {
            path,
            bytes: file.bytes,
            checksum,
        },
        sum,
        summary,
    })
}

/// A file read a buffer at a time, each of which goes into the checksum.
struct Content<'a> {
    task: &'a Task<'a>,
    cursor: Cursor,
    capacity: usize,
    /// What is left of the current buffer.
    unread: usize,
    checksum: Xxh3,
}

impl Content<'_> {
    /// The last bytes that were hashed. A value never spans buffers, whose size is a power of two.
    fn last(&self, count: usize) -> &[u8] {
        &self.cursor.last(self.unread + count)[..count]
    }

    #[inline(always)]
    fn refill_if_empty(&mut self) -> Result<()> {
        if self.unread == 0 {
            self.unread = self.cursor.remaining().clamp(1, self.capacity as u64) as usize;
            self.checksum.update(self.cursor.take(self.unread)?);
            self.task.advance(self.unread as u64)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn word(&mut self) -> Result<u32> {
        self.refill_if_empty()?;
        self.unread -= 4;
        Ok(bytemuck::pod_read_unaligned(self.last(4)))
    }

    /// The hash of the next bytes, as [`digest`] defines it for a node that owns them.
    #[inline]
    fn hash(&mut self, mut count: u64, node: u64) -> Result<u128> {
        if count <= self.unread as u64 {
            self.unread -= count as usize;
            return Ok(xxh3_128_with_seed(self.last(count as usize), node));
        }
        let mut hasher = Xxh3::with_seed(node);
        while count > 0 {
            self.refill_if_empty()?;
            let taken = count.min(self.unread as u64) as usize;
            (self.unread, count) = (self.unread - taken, count - taken as u64);
            hasher.update(self.last(taken));
        }
        Ok(hasher.digest128())
    }
}

pub struct Sealed(HashMap<PathBuf, SealedFile>);

impl Sealed {
    pub fn file(&self, path: &Path) -> FileEntry {
        self.0[path].entry.clone()
    }

    pub fn parts(&self, files: &RowFiles) -> Vec<FileEntry> {
        files.paths.iter().map(|path| self.file(path)).collect()
    }

    pub fn sum(&self, files: &RowFiles) -> u128 {
        (files.paths.iter()).fold(0, |sum, path| sum.wrapping_add(self.0[path].sum))
    }

    pub fn column(
        &self,
        column: &ColumnPlan,
        files: &RowFiles,
        split: Option<&SplitList>,
    ) -> ColumnEntry {
        let mut parts = files.paths.iter().map(|path| self.0[path].summary);
        let summary = parts.try_fold(Summary::default(), |all, part| Some(all.merge(part?)));
        let num_classes = match column.class_names.len() as u64 {
            0 if column.is_timestamp || column.is_time => None,
            0 => summary.and_then(|summary| summary.num_classes(column.dtype)),
            named => Some(named),
        };
        let (form, parts) = ((column.dtype, column.row_shape.clone()), self.parts(files));
        let is_number = column.dtype != Dtype::Bool && column.class_names.is_empty();
        ColumnEntry {
            split: split.map(|split| self.file(&split.path)),
            num_unreached: split.map_or(0, |split| split.unreached),
            num_classes,
            class_names: column.class_names.clone(),
            is_timestamp: column.is_timestamp,
            is_seconds: column.is_seconds,
            summary: (summary.filter(|_| is_number)).map(|summary| summary.entry(column.dtype)),
            ..ColumnEntry::new(column.name.clone(), form, self.sum(files), parts)
        }
    }
}
