//! What names and rows must satisfy before anything is written.

use std::collections::HashSet;

use hopfeed_store::frame::FRAME;
use hopfeed_store::{Dtype, MAX_NAME_BYTES, MAX_ROW_BYTES, is_valid_name};

use super::{ColumnPlan, Copies, FramePlan, Plan};
use crate::{BuildError, Result};

/// Every file of every partition is a mapping, and Linux allows a process 65,530 by default.
pub const MAX_PARTITIONS: usize = 1024;
pub const MAX_FILES: usize = 60_000;

/// What a batch carries besides its columns.
const RESERVED_NAMES: [&str; 9] = [
    "n_id",
    "e_id",
    "edge_index",
    "input_id",
    "batch",
    "batch_size",
    "num_nodes",
    "num_sampled_nodes",
    "num_sampled_edges",
];

pub fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<()> {
    match holds {
        true => Ok(()),
        false => Err(BuildError::invalid(problem())),
    }
}

pub fn check_name(name: &str, kind: &str) -> Result<()> {
    require(is_valid_name(name), || {
        format!("{name:?} is no {kind} name; use 1 to {MAX_NAME_BYTES} bytes and no /")
    })
}

/// `names` has the columns of each node type and each edge type.
pub fn check_column_names(names: &[Vec<&str>], is_plain: bool) -> Result<()> {
    let mut taken = HashSet::new();
    for of_type in names {
        // A plain graph's batch has node and edge columns side by side.
        if !is_plain {
            taken.clear();
        }
        for &name in of_type {
            check_name(name, "column")?;
            require(
                !RESERVED_NAMES.contains(&name) && taken.insert(name),
                || format!("a batch has something called {name:?} already; rename the column"),
            )?;
        }
        let is_of_frame = |name: &&str| name.split_once('.').is_some_and(|of| of.0 == FRAME);
        require(
            !(taken.contains(FRAME) && taken.iter().any(is_of_frame)),
            || format!("the features are called {FRAME:?} in a batch; rename that column"),
        )?;
    }
    Ok(())
}

/// A node column of one boolean a row has a split beside its parts.
pub fn num_splits(node_columns: &[ColumnPlan]) -> usize {
    let is_mask = |column: &&ColumnPlan| column.dtype == Dtype::Bool && column.row_bytes() == 1;
    node_columns.iter().filter(is_mask).count()
}

pub fn more_files(copies: &[Copies]) -> isize {
    copies.iter().map(|of| of.more_files).sum()
}

impl Plan {
    pub(super) fn check_limits(&self, partitions: usize, heterogeneous: bool) -> Result<()> {
        require((1..=MAX_PARTITIONS).contains(&partitions), || {
            format!("a store has 1 to {MAX_PARTITIONS} partitions, not {partitions}")
        })?;
        let of_edges = self
            .edges
            .iter()
            .map(|edges| &self.inputs[edges.input].columns);
        let of_types: Vec<_> = self
            .nodes
            .iter()
            .map(|nodes| &nodes.columns)
            .chain(of_edges)
            .collect();
        for column in of_types.iter().copied().flatten() {
            require(column.row_bytes() <= MAX_ROW_BYTES, || {
                format!(
                    "a row of {:?} is over the limit of {MAX_ROW_BYTES} bytes",
                    column.name
                )
            })?;
        }
        let unit = |time: &ColumnPlan| (time.is_timestamp, time.is_seconds);
        let times: Vec<_> = of_types
            .iter()
            .copied()
            .flatten()
            .filter(|column| column.is_time)
            .collect();
        require(
            times.iter().all(|time| unit(time) == unit(times[0])),
            || {
                let plain = times.iter().filter(|time| unit(time) == (false, false));
                let files =
                    plain.filter_map(|time| Some(self.tables[time.extract()?.table].path()));
                format!(
                    "some times are timestamps and others numbers, as in {:?}, so they cannot be \
                     compared; write all alike",
                    Vec::from_iter(files)
                )
            },
        )?;
        let frames = self.nodes.iter().map(|nodes| &nodes.frame);
        let frames =
            Vec::from_iter(frames.map(|of| Vec::from_iter(of.iter().flat_map(FramePlan::columns))));
        let of_frames = frames
            .iter()
            .flatten()
            .map(|of| 1 + usize::from(of.stype.is_ragged()));
        let files = of_types
            .iter()
            .map(|columns| columns.len())
            .chain(of_frames);
        let files = files.sum::<usize>() + 2 * self.edges.len();
        let splits: usize = self.nodes.iter().map(|of| num_splits(&of.columns)).sum();
        let of_copies = more_files(&self.copies);
        let all = (files * partitions + splits).saturating_add_signed(of_copies);
        require(all <= MAX_FILES, || {
            let copies = match of_copies {
                1.. => format!(" with {of_copies} files of quantized copies,"),
                _ => String::new(),
            };
            format!(
                "{partitions} partitions of {files} files, and {splits} splits,{copies} are over \
                 the limit of {MAX_FILES} files; use fewer partitions, or join columns into one"
            )
        })?;
        let names = of_types
            .iter()
            .map(|columns| columns.iter().map(|column| &*column.name).collect());
        let mut names: Vec<Vec<&str>> = names.collect();
        for (names, frame) in names.iter_mut().zip(&frames) {
            names.extend(frame.iter().map(|column| &*column.name));
        }
        let is_plain = self.nodes.len() == 1 && self.edges.len() == 1 && !heterogeneous;
        check_column_names(&names, is_plain)
    }
}
