//! Reads the edges of a store that exists, a range of targets at a time, with no mapping.

use std::ops::Range;

use hopfeed_store::Edge;
use hopfeed_store::manifest::{EdgeTypeEntry, FileEntry, Manifest};

use crate::Result;
use crate::work::{Cursor, RowFiles, Task, Work, read_at};

pub struct StoredEdges {
    /// The node type of the targets.
    pub target: usize,
    pub offsets: RowFiles,
    pub records: RowFiles,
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
            offsets: stored(&entry.offsets, &manifest.node_types[target].bounds, 8),
            records: stored(&entry.edges, &entry.bounds, 4 + entry.id_dtype.size()),
        }
    }

    fn edges_before(&self, target: u64) -> Result<u64> {
        let Some((partition, local)) = self.offsets.shares(target..target + 1).next() else {
            return Ok(self.records.count());
        };
        let mut offset = [0; 8];
        read_at(&self.offsets.paths[partition], 8 * local.start, &mut offset)?;
        Ok(self.records.bounds[partition] + u64::from_le_bytes(offset))
    }

    /// Each piece comes with its count of edges.
    pub fn pieces(&self, work: &Work) -> Result<Vec<(Piece, u64)>> {
        let ranges = (work.budget).pieces(self.offsets.count(), 16 * self.records.count());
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
        for (partition, local) in self.offsets.shares(piece.targets.clone()) {
            let path = |files: &RowFiles| files.paths[partition].clone();
            let bytes = 8 * local.start..8 * (local.end + 1);
            let mut offsets = Cursor::new(path(&self.offsets), bytes, capacity);
            let mut start: u64 = offsets.value()?;
            let held = self.records.rows_of(partition);
            let bytes = start * width as u64..(held.end - held.start) * width as u64;
            let mut records = Cursor::new(path(&self.records), bytes, capacity);
            for target in local.map(|node| (self.offsets.bounds[partition] + node) as u32) {
                let end: u64 = offsets.value()?;
                for _ in std::mem::replace(&mut start, end)..end {
                    let mut words = [0u32; 3];
                    bytemuck::bytes_of_mut(&mut words)[..width]
                        .copy_from_slice(records.take(width)?);
                    visit(target, Edge::from_record(&words))?;
                }
            }
            task.advance(0)?;
        }
        Ok(())
    }
}
