//! Refuses train, val and test masks that share a node or an edge, whether given or stored.

use std::ops::Range;

use hopfeed_schema::{are_rival_masks, rows_in_both, split_of_mask};
use hopfeed_store::manifest::ColumnEntry;
use hopfeed_store::{Dtype, row_bytes};
use serde::{Deserialize, Serialize};

use crate::plan::ColumnPlan;
use crate::work::{RowFiles, Task, Work};
use crate::{BuildError, Result};

/// A column as the store will have it.
pub struct Written<'a> {
    pub name: &'a str,
    pub dtype: Dtype,
    pub has_classes: bool,
    /// It has no paths for a stored column that is kept only quantized, which is never a split.
    pub files: RowFiles,
    /// Absent for a column that the store has already.
    pub plan: Option<&'a ColumnPlan>,
}

#[derive(Serialize, Deserialize)]
struct Overlap {
    rows: u64,
    first: Option<u64>,
}

impl<'a> Written<'a> {
    /// The new columns of one type, and those of `stored` that they do not replace.
    pub fn all(
        work: &Work,
        stored: &'a [ColumnEntry],
        new: impl IntoIterator<Item = (&'a ColumnPlan, &'a RowFiles)>,
    ) -> Vec<Self> {
        let of_plan = |(plan, files): (&'a ColumnPlan, &RowFiles)| Self {
            name: &plan.name,
            dtype: plan.dtype,
            has_classes: !plan.class_names.is_empty(),
            files: files.clone(),
            plan: Some(plan),
        };
        let mut all: Vec<Self> = new.into_iter().map(of_plan).collect();
        let Some(bounds) = all.first().map(|column| column.files.bounds.clone()) else {
            return all;
        };
        let replaced: foldhash::HashSet<&str> = all.iter().map(|column| column.name).collect();
        let kept = stored.iter().filter(|old| !replaced.contains(&*old.name));
        all.extend(kept.map(|old| {
            Self {
                name: &old.name,
                dtype: old.dtype,
                has_classes: !old.class_names.is_empty(),
                files: RowFiles {
                    paths: old
                        .parts
                        .iter()
                        .map(|part| work.store.join(&part.path))
                        .collect(),
                    bounds: bounds.clone(),
                    row_bytes: row_bytes(old.dtype, &old.row_shape),
                },
                plan: None,
            }
        }));
        all
    }

    /// The values in a row. A mask with several has one for each fold.
    pub fn width(&self) -> usize {
        self.files.row_bytes / self.dtype.size()
    }

    pub fn is_split(&self) -> bool {
        split_of_mask(self.name).is_some() && self.width() > 0
    }

    /// Whether each value of some rows is set.
    pub fn truths(&self, rows: Range<u64>) -> Result<Vec<bool>> {
        let bytes = self.files.read(rows)?;
        let values = bytes.chunks_exact(self.dtype.size());
        Ok(values
            .map(|value| self.dtype.read(value).float() != 0.0)
            .collect())
    }
}

/// Cuts a piece of a stage into what a task holds at once.
pub fn blocks(
    task: &Task,
    rows: &Range<u64>,
    row_bytes: usize,
) -> impl Iterator<Item = Range<u64>> + use<> {
    let (step, end) = (task.budget.block_rows(row_bytes), rows.end);
    (rows.clone().step_by(step)).map(move |first| first..end.min(first + step as u64))
}

/// `stored` has the columns that the edge type has already.
pub fn check_edge_splits<'a>(
    work: &Work,
    name: &str,
    stored: &'a [ColumnEntry],
    new: impl IntoIterator<Item = (&'a ColumnPlan, &'a RowFiles)>,
) -> Result<()> {
    let columns = Written::all(work, stored, new);
    check_disjoint(work, name, &columns, |_, _| Ok("edges".into()))
}

/// `owners` says what the rows of the type `name` are, given the first that overlaps.
pub fn check_disjoint(
    work: &Work,
    name: &str,
    columns: &[Written],
    owners: impl Fn(&Task, u64) -> Result<String> + Sync,
) -> Result<()> {
    let masks: Vec<&Written> = columns.iter().filter(|column| column.is_split()).collect();
    let pairs = (masks.iter().enumerate())
        .flat_map(|(at, &one)| masks[at + 1..].iter().map(move |&other| [one, other]));
    for pair in pairs.filter(can_be_compared) {
        let row_bytes = pair[0].files.row_bytes + pair[1].files.row_bytes;
        let tasks = work.budget.row_pieces(pair[0].files.count(), row_bytes);
        let found = work.stage(("comparing splits", "rows"), &tasks, |task, rows| {
            overlap(task, pair, blocks(task, rows, row_bytes))
        })?;
        let Some(first) = found.iter().find_map(|overlap| overlap.first) else {
            continue;
        };
        let shared: u64 = found.iter().map(|overlap| overlap.rows).sum();
        let owners: String = work.once(|task| owners(task, first))?;
        let stored = if pair[1].plan.is_none() {
            "the store's "
        } else {
            ""
        };
        return Err(BuildError::invalid(format!(
            "{name}: {:?} and {stored}{:?} overlap in {shared} {owners}, so a model would be tested \
             on what it has seen; keep each in one split, or give one of the masks another name",
            pair[0].name, pair[1].name
        )));
    }
    Ok(())
}

fn can_be_compared([one, other]: &[&Written; 2]) -> bool {
    let are_settled = one.plan.is_none() && other.plan.is_none();
    !are_settled && are_rival_masks((one.name, one.width()), (other.name, other.width()))
}

fn overlap(
    task: &Task,
    [one, other]: [&Written; 2],
    blocks: impl Iterator<Item = Range<u64>>,
) -> Result<Overlap> {
    let mut found = Overlap {
        rows: 0,
        first: None,
    };
    for rows in blocks {
        let (ours, theirs) = (one.truths(rows.clone())?, other.truths(rows.clone())?);
        for row in rows_in_both((&ours, one.width()), (&theirs, other.width())) {
            found.rows += 1;
            found.first.get_or_insert(rows.start + row as u64);
        }
        task.advance(rows.end - rows.start)?;
    }
    Ok(found)
}
