//! Lists the true rows of each boolean node column, so that it can serve as a loader's seeds.

use std::path::PathBuf;

use hopfeed_store::Dtype;

use super::offsets::Offsets;
use crate::Result;
use crate::plan::ColumnPlan;
use crate::work::{Cursor, RowFiles, Task, Work};

pub struct SplitList {
    pub path: PathBuf,
    pub members: u64,
    /// The members without an in-edge of any type.
    pub unreached: u64,
}

pub struct NodeColumn<'a> {
    pub plan: &'a ColumnPlan,
    pub files: &'a RowFiles,
    /// The offsets of each edge type that ends at the column's nodes.
    pub incoming: Vec<&'a Offsets>,
}

/// Gives `None` for the columns that are no masks.
pub fn list_splits(work: &Work, columns: &[NodeColumn]) -> Result<Vec<Option<SplitList>>> {
    let is_mask =
        |column: &&NodeColumn| column.plan.dtype == Dtype::Bool && column.plan.row_shape.is_empty();
    let tasks: Vec<_> = (columns.iter().filter(is_mask))
        .map(|column| (column, column.files.count()))
        .collect();
    let mut counts = (work.stage(("listing splits", "nodes"), &tasks, |task, column| {
        column.list(task)
    })?)
    .into_iter();
    let split = |column: &NodeColumn| {
        let (members, unreached) = is_mask(&column).then(|| counts.next())??;
        Some(SplitList {
            path: column.list_path(),
            members,
            unreached,
        })
    };
    Ok(columns.iter().map(split).collect())
}

impl NodeColumn<'_> {
    fn list_path(&self) -> PathBuf {
        let first = &self.files.paths[0];
        let stem = first.file_name().unwrap_or_default().to_string_lossy();
        first.with_file_name(format!("{}-split", stem.trim_start_matches("part0-")))
    }

    fn list(&self, task: &Task) -> Result<(u64, u64)> {
        let capacity = task.budget.scratch_buffer(1 + self.incoming.len());
        let mut list = task.sink(self.list_path(), 0, task.budget.store_buffer(1));
        let (mut members, mut unreached) = (0, 0);
        for (partition, path) in self.files.paths.iter().enumerate() {
            let (mut mask, mut incoming) = (Cursor::whole(path.clone(), capacity)?, Vec::new());
            for offsets in &self.incoming {
                let mut offsets = offsets.part(partition).read_from(0, capacity)?;
                incoming.push((offsets.value()?, offsets));
            }
            for node in self.files.rows_of(partition) {
                let mut is_reached = false;
                for (start, offsets) in &mut incoming {
                    let end = offsets.value()?;
                    is_reached |= std::mem::replace(start, end) < end;
                }
                if mask.value::<u8>()? != 0 {
                    list.write(&(node as u32).to_le_bytes())?;
                    (members, unreached) = (members + 1, unreached + u64::from(!is_reached));
                }
            }
        }
        list.finish()?;
        Ok((members, unreached))
    }
}
