//! Reads a column of a manifest as float32, whether its files are published or still drafts, and
//! tells a person whose row cannot be quantized.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use hopfeed_store::manifest::{ColumnEntry, EdgeTypeEntry, FileEntry, Manifest, NodeTypeEntry};
use hopfeed_store::quantization::{FloatReader, Quantization};
use hopfeed_store::{Dtype, row_bytes};

use super::disjoint::blocks;
use super::offsets::Offsets;
use crate::plan::{IdFiles, Owner};
use crate::work::{RowFiles, Task, Work};
use crate::{BuildError, Result};

pub struct FloatRows<'a> {
    /// `TYPE/NAME`.
    pub name: String,
    /// What the names of the column's files have in common.
    pub stem: String,
    pub column: &'a ColumnEntry,
    pub files: RowFiles,
    /// For a column of edges.
    pub offsets: Option<Offsets>,
    /// The rows' own type, or that of their targets.
    nodes: &'a NodeTypeEntry,
    edges: Option<&'a EdgeTypeEntry>,
}

fn located(work: &Work, files: &[FileEntry], bounds: &[u64], row_bytes: usize) -> Result<RowFiles> {
    Ok(RowFiles {
        paths: (files.iter().map(|file| work.locate(file))).collect::<Result<_>>()?,
        bounds: bounds.to_vec(),
        row_bytes,
    })
}

impl<'a> FloatRows<'a> {
    /// `place` is the column's among those of its type.
    pub fn new(work: &Work, manifest: &'a Manifest, owner: Owner, place: usize) -> Result<Self> {
        let (nodes, edges) = match owner {
            Owner::Nodes(index) => (&manifest.node_types[index], None),
            Owner::Edges(index) => {
                let edges = &manifest.edge_types[index];
                let targets = (manifest.node_types.iter()).find(|nodes| nodes.name == edges.target);
                let targets = targets.expect("edges end at nodes");
                (targets, Some(edges))
            }
        };
        let (name, column, bounds) = match edges {
            None => (nodes.name.clone(), &nodes.columns[place], &nodes.bounds),
            Some(edges) => (edges.name(), &edges.columns[place], &edges.bounds),
        };
        let row_bytes = row_bytes(column.dtype, &column.row_shape);
        let offsets = edges.map(|edges| {
            let layout = edges.offset_layout;
            located(work, &edges.offsets, &nodes.bounds, 8).map(|files| Offsets { layout, files })
        });
        Ok(Self {
            name: format!("{name}/{}", column.name),
            stem: format!(
                "{}-column{place}",
                super::partition::owner_stem(manifest, owner)
            ),
            column,
            files: located(work, &column.parts, bounds, row_bytes)?,
            offsets: offsets.transpose()?,
            nodes,
            edges,
        })
    }

    pub fn width(&self) -> usize {
        row_bytes(Dtype::Uint8, &self.column.row_shape)
    }

    pub fn count(&self) -> u64 {
        self.files.count()
    }

    pub fn pieces(&self, work: &Work) -> Vec<(Range<u64>, u64)> {
        work.budget.row_pieces(self.count(), self.files.row_bytes)
    }

    pub fn reader(&self) -> FloatReader {
        FloatReader::new(self.column.dtype, self.width())
    }

    /// `visit` gets each row's index, and its bytes for a [`FloatRows::reader`].
    pub fn for_each(
        &self,
        task: &Task,
        rows: &Range<u64>,
        mut visit: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let row_bytes = self.files.row_bytes;
        // Words, because floats have to be aligned.
        let mut words = Vec::<u64>::new();
        for block in blocks(task, rows, row_bytes) {
            let count = block.end - block.start;
            let length = count as usize * row_bytes;
            words.resize(length.div_ceil(8), 0);
            let bytes = &mut cast_slice_mut(&mut words)[..length];
            self.files.read_into(block.clone(), bytes)?;
            (block.zip(bytes.chunks_exact(row_bytes))).try_for_each(|(at, row)| visit(at, row))?;
            task.advance(count)?;
        }
        Ok(())
    }

    /// The error for a row that `copy` does not take.
    pub fn explain(&self, task: &Task, row: u64, copy: Quantization) -> BuildError {
        let problem = || {
            let (dtype, bytes) = (self.column.dtype, self.files.read(row..row + 1)?);
            let values = (bytes.chunks_exact(dtype.size())).map(|value| dtype.read(value).float());
            let takes_nan = copy.dtype().is_float();
            let suspects =
                (values.enumerate()).filter(|(_, value)| value.is_finite() || !takes_nan);
            let worst = suspects
                .rev()
                .max_by(|(_, a), (_, b)| a.abs().total_cmp(&b.abs()));
            let (feature, value) = worst.ok_or(BuildError::ScratchLost)?;
            let (value, remedy) = match (value as f32).is_finite() == value.is_finite() {
                true => (format!("{:?}", value as f32), copy.remedy()),
                false => (
                    format!("{value:?}"),
                    "rows are quantized as float32, which ends at 3.4e38, so scale the column",
                ),
            };
            Ok(format!(
                "{:?} cannot be quantized to {copy}: {} has {value} as its feature {feature}; {remedy}",
                self.name,
                self.whose(task, row)?
            ))
        };
        problem().map_or_else(|error| error, BuildError::invalid)
    }

    fn whose(&self, task: &Task, row: u64) -> Result<String> {
        let work = task.work;
        if let Some(edges) = self.edges {
            let records = located(work, &edges.edges, &edges.bounds, edges.record_bytes())?;
            let mut words = [0u32; 3];
            let record = &mut cast_slice_mut(&mut words)[..records.row_bytes];
            records.read_into(row..row + 1, record)?;
            return Ok(format!("edge {}", edges.id_layout.edge(&words, row).id));
        }
        let id = match &self.nodes.original_ids {
            None => format!("\"{}\"", i128::from(self.nodes.first_id) + i128::from(row)),
            Some(ids) => IdFiles {
                kind: ids.kind,
                keys: work.locate(&ids.keys)?,
                offsets: work.locate(ids.offsets.as_ref().unwrap_or(&ids.keys))?,
            }
            .spell(task, row)?,
        };
        Ok(format!("node {row}, with the id {id},"))
    }
}
