//! Judges the edges that `--drop-unknown` has dropped.

use hopfeed_schema::{converted_keys, is_null};
use hopfeed_store::manifest::ForeignKeyEntry;

use crate::plan::{EdgeInput, Plan};
use crate::work::{Task, Work};
use crate::{BuildError, Result};

/// Where most ends match no node, the ids are spelled differently or come from another column.
pub fn check_dropped(work: &Work, plan: &Plan, input: &EdgeInput, dropped: u64) -> Result<()> {
    let (name, rows) = (&input.name, input.rows);
    if 2 * dropped > rows {
        // An optional foreign key may well be null in most rows, and those rows are no edges.
        let tasks: Vec<_> = input.pass.tasks(|piece| piece).collect();
        let missing = work.stage(("counting null ends", "edges"), &tasks, |task, &piece| {
            count_missing(task, plan, input, piece)
        })?;
        let missing = missing.into_iter().sum::<u64>().min(dropped);
        if dropped == rows || 2 * (dropped - missing) > rows - missing {
            return Err(BuildError::invalid(format!(
                "{name}: --drop-unknown would drop {dropped} of {rows} edges, {missing} of them for a \
                 blank end; check that the ends are the right columns and are spelled as the nodes' \
                 ids, or remove these edges from the input if they are to go"
            )));
        }
    }
    if dropped > 0 {
        tracing::warn!("{name}: dropped {dropped} of {rows} edges, for an end that is no node");
    }
    Ok(())
}

/// The same for a foreign key, which may well be null in every row.
pub fn check_dangling(input: &EdgeInput, counts: ForeignKeyEntry) -> Result<()> {
    let (name, keys, dangling) = (
        &input.name,
        input.rows - counts.num_null,
        counts.num_dangling,
    );
    if 2 * dangling > keys {
        return Err(BuildError::invalid(format!(
            "{name}: {dangling} of the {keys} keys that are not null name no row; check that the \
             key names the right table, and is spelled as its ids"
        )));
    }
    if dangling > 0 {
        tracing::warn!("{name}: {dangling} of {keys} keys name no row, and give no edge");
    }
    Ok(())
}

/// The rows of a piece with an end that is blank or null.
fn count_missing(task: &Task, plan: &Plan, input: &EdgeInput, piece: usize) -> Result<u64> {
    let pass = &input.pass;
    let mut reader = pass.spelled_ids(&plan.tables, piece);
    let is_missing = |(_, key): (&[u8], &[u8])| str::from_utf8(key).is_ok_and(is_null);
    let mut missing = 0;
    for rows in pass.blocks(piece) {
        reader.read((rows.end - rows.start) as usize)?;
        let [sources, targets] =
            [0, 1].map(|end| converted_keys(&reader.outputs[end]).map(is_missing));
        missing += sources
            .zip(targets)
            .filter(|(source, target)| source | target)
            .count() as u64;
        task.advance(rows.end - rows.start)?;
    }
    Ok(missing)
}
