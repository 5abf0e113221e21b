//! Fits the features of tables, and writes them as the columns of frames.
//!
//! One pass `observe`s the cells, and leaves numbers and counts of categories in scratch files. From
//! those, each feature gets its statistics as `numbers`, or its `vocabulary`. A second pass has the
//! cells `encode`d, and the `ragged` columns are put in their places once their lengths are known.

mod encode;
mod numbers;
mod observe;
mod ragged;
mod vocabulary;

use hopfeed_schema::{Misfit, Values, quoted};
use hopfeed_store::digest;
use hopfeed_store::frame::{FeatureEntry, FrameEntry, Stype};
use hopfeed_store::manifest::{ColumnEntry, ValuesEntry};
use observe::Observed;

use super::partition::draft_files;
use super::seal::Sealing;
use crate::Result;
use crate::input::{Cells, InputTable};
use crate::plan::{FeaturePlan, FrameColumn, FramePlan, Plan};
use crate::work::{RowFiles, Task, Work};

/// The frame of one node type.
#[derive(Clone, Copy)]
struct Frame<'a> {
    node_type: usize,
    plan: &'a FramePlan,
    tables: &'a [InputTable],
    /// Of the node type's partitions.
    bounds: &'a [u64],
}

impl Frame<'_> {
    /// The scratch file of a piece, for a feature or for the column that starts with it.
    fn scratch_name(self, kind: &str, feature: usize, piece: usize) -> String {
        format!("frame{}-{kind}{feature}.{piece}", self.node_type)
    }

    fn files(self, work: &Work, column: &FrameColumn) -> RowFiles {
        draft_files(work, &self.stem(column), self.bounds, column.row_bytes())
    }

    fn stem(self, column: &FrameColumn) -> String {
        format!("nodes{}-frame{}", self.node_type, column.first)
    }

    fn count(self) -> u64 {
        self.tables[self.plan.table].rows()
    }

    /// Visits the blocks of a piece, each with the number of its first row.
    fn read(
        self,
        task: &Task,
        piece: usize,
        mut visit: impl FnMut(u64, &Cells) -> Result<()>,
    ) -> Result<()> {
        let (pass, fields) = (
            &self.plan.pass,
            self.plan.features.iter().filter_map(|of| of.field),
        );
        let rows = pass.pieces[piece].clone();
        self.tables[self.plan.table].for_each_block(
            fields,
            rows,
            pass.block_rows,
            |first, cells| {
                visit(first, cells)?;
                task.advance(cells.rows() as u64)
            },
        )
    }
}

impl FeaturePlan {
    /// Visits each row of a block with the feature's values. The constant has none.
    #[inline(always)]
    fn each_row(
        &self,
        cells: &Cells,
        mut visit: impl FnMut(Option<&Values>, usize) -> std::result::Result<(), String>,
    ) -> Result<()> {
        let values = self.field.map(|field| cells.of(field));
        (0..cells.rows()).try_for_each(|row| {
            visit(values, row).map_err(|problem| {
                let problem = format!("the feature {} {problem}", quoted(&self.feature.name));
                cells.error(Misfit { row, problem })
            })
        })
    }
}

/// Returns the columns of each node type's frame, which are sealed.
pub fn write_frames(
    work: &Work,
    plan: &Plan,
    bounds: &[Vec<u64>],
) -> Result<Vec<Vec<ColumnEntry>>> {
    let mut all = Vec::new();
    for (node_type, (nodes, bounds)) in plan.nodes.iter().zip(bounds).enumerate() {
        let frame = nodes.frame.as_ref().map(|frame| Frame {
            node_type,
            plan: frame,
            tables: &plan.tables,
            bounds,
        });
        all.push(frame.map_or(Ok(Vec::new()), |frame| write_frame(work, frame))?);
    }
    Ok(all)
}

fn write_frame(work: &Work, frame: Frame) -> Result<Vec<ColumnEntry>> {
    let entries = fit(work, frame)?;
    let tasks = Vec::from_iter(frame.plan.pass.tasks(|piece| piece));
    let counts = work.stage(("writing features", "rows"), &tasks, |task, &piece| {
        encode::encode_piece(task, frame, &entries, piece)
    })?;
    let (mut columns, mut sealing) = (Vec::new(), Sealing::default());
    for (index, column) in frame.plan.columns().enumerate() {
        let (files, counts) = (
            frame.files(work, &column),
            counts.iter().map(|of| &of[index]),
        );
        let values = (column.stype.is_ragged())
            .then(|| ragged::place(work, frame, &column, &Vec::from_iter(counts)))
            .transpose()?;
        match &values {
            None => sealing.add_node_rows(&files, None),
            Some(placed) => {
                sealing.add_files(&files);
                sealing.add_files(&placed.files);
            }
        }
        columns.push((column, files, values));
    }
    let sealed = sealing.run(work)?;
    let entry = |(column, files, values): (FrameColumn, RowFiles, Option<ragged::Placed>)| {
        let sum = values.as_ref().map_or(sealed.sum(&files), |of| of.sum);
        let mut entry = ColumnEntry::new(
            column.name.clone(),
            column.form(),
            sum,
            sealed.parts(&files),
        );
        if let Some(ragged::Placed { files, .. }) = values {
            entry.digest = digest::of_ragged(column.value_dtype(), &entry.digest);
            entry.values = Some(ValuesEntry {
                dtype: column.value_dtype(),
                parts: sealed.parts(&files),
                bounds: files.bounds,
                num_appended: 0,
            });
        }
        let features = FrameEntry {
            stype: column.stype,
            features: entries[column.first..][..column.features.len()].into(),
        };
        (entry.digest, entry.frame) = (digest::of_frame(&entry.digest, &features), Some(features));
        entry
    };
    Ok(columns.into_iter().map(entry).collect())
}

fn fit(work: &Work, frame: Frame) -> Result<Vec<FeatureEntry>> {
    let tasks = Vec::from_iter(frame.plan.pass.tasks(|piece| piece));
    let pieces = work.stage(("reading features", "rows"), &tasks, |task, &piece| {
        observe::observe_piece(task, frame, piece)
    })?;
    let tasks = Vec::from_iter((0..frame.plan.features.len()).map(|at| (at, frame.count())));
    let entries = work.stage(("fitting features", "cells"), &tasks, |task, &at| {
        let observed: Vec<&Observed> = pieces.iter().map(|of| &of.features[at]).collect();
        let files = (0..pieces.len())
            .map(|piece| task.consume(task.scratch(&frame.scratch_name("seen", at, piece))));
        let (files, feature) = (Vec::from_iter(files), &frame.plan.features[at]);
        let statistics = match feature.feature.stype {
            Stype::Categorical | Stype::Multicategorical => {
                Some(vocabulary::fit(task, feature, &files, &observed)?)
            }
            Stype::Timestamp => numbers::fit_times(task, &files)?,
            Stype::Numerical | Stype::SequenceNumerical => numbers::fit(task, &files)?,
            Stype::TextEmbedded | Stype::Embedding => None,
        };
        Ok(FeatureEntry {
            name: feature.feature.name.clone(),
            num_missing: observed.iter().map(|of| of.missing).sum(),
            statistics,
        })
    })?;
    if frame.count() > 0 && pieces.iter().all(|piece| piece.fitted_rows == 0) {
        tracing::warn!(
            "no row of {:?} is within `fit_until`, so its features have no statistics, and all its \
             categories are unknown",
            frame.tables[frame.plan.table].path()
        );
    }
    Ok(entries)
}
