//! Reads the edges of a store that exists, a range of targets at a time, with no mapping.

use std::ops::Range;

use hopfeed_store::manifest::{EdgeTypeEntry, FileEntry, Manifest};
use hopfeed_store::{Edge, IdLayout};

use super::offsets::Offsets;
use crate::Result;
use crate::work::{Cursor, RowFiles, Task, Work};

pub struct StoredEdges {
    /// The node type of the targets.
    pub target: usize,
    pub offsets: Offsets,
    pub records: RowFiles,
    id_layout: IdLayout,
}

pub struct Piece {
    pub index: usize,
    targets: Range<u64>,
    pub first_position: u64,
}

impl StoredEdges {
    /// The store must have been opened with this manifest, which checks its types.
    pub fn new(work: &Work, manifest: &Manifest, entry: &EdgeTypeEntry) -> Self {
        let stored = |files: &[FileEntry], bounds: &[u64], row_bytes: usize| RowFiles {
            paths: Vec::from_iter(files.iter().map(|file| work.store.join(&file.path))),
            bounds: bounds.to_vec(),
            row_bytes,
        };
        let mut types = manifest.node_types.iter();
        let target = (types.position(|nodes| nodes.name == entry.target)).expect("it was opened");
        Self {
            target,
            offsets: Offsets {
                layout: entry.offset_layout,
                files: stored(&entry.offsets, &manifest.node_types[target].bounds, 8),
            },
            records: stored(&entry.edges, &entry.bounds, entry.record_bytes()),
            id_layout: entry.id_layout,
        }
    }

    fn edges_before(&self, target: u64) -> Result<u64> {
        let Some((partition, local)) = self.offsets.files.shares(target..target + 1).next() else {
            return Ok(self.records.count());
        };
        let mut offsets = self.offsets.part(partition).read_from(local.start, 0)?;
        Ok(self.records.bounds[partition] + offsets.value()?)
    }

    /// Each piece comes with its count of edges.
    pub fn pieces(&self, work: &Work) -> Result<Vec<(Piece, u64)>> {
        let ranges = (work.budget).pieces(self.offsets.files.count(), 16 * self.records.count());
        let piece = |(index, targets): (usize, Range<u64>)| {
            let first_position = self.edges_before(targets.start)?;
            let edges = self.edges_before(targets.end)? - first_position;
            let piece = Piece {
                index,
                targets,
                first_position,
            };
            Ok((piece, edges))
        };
        ranges.into_iter().enumerate().map(piece).collect()
    }

    /// Visits each edge of the piece with its target, in the store's order.
    pub fn for_each(
        &self,
        task: &Task,
        piece: &Piece,
        mut visit: impl FnMut(u32, Edge) -> Result<()>,
    ) -> Result<()> {
        let (capacity, width) = (task.budget.scratch_buffer(8), self.records.row_bytes);
        let targets = &self.offsets.files;
        for (partition, local) in targets.shares(piece.targets.clone()) {
            let mut offsets = self
                .offsets
                .part(partition)
                .read_from(local.start, capacity)?;
            let mut start = offsets.value()?;
            let held = self.records.rows_of(partition);
            let bytes = start * width as u64..(held.end - held.start) * width as u64;
            let mut records = Cursor::new(self.records.paths[partition].clone(), bytes, capacity);
            for target in local.map(|node| (targets.bounds[partition] + node) as u32) {
                let end = offsets.value()?;
                for offset in std::mem::replace(&mut start, end)..end {
                    let mut words = [0u32; 3];
                    bytemuck::bytes_of_mut(&mut words)[..width]
                        .copy_from_slice(records.take(width)?);
                    visit(target, self.id_layout.edge(&words, held.start + offset))?;
                }
            }
            task.advance(0)?;
        }
        Ok(())
    }
}
