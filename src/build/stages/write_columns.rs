//! Writes the columns whose rows come in order, straight from the input to their files.

use std::collections::BTreeMap;

use crate::Result;
use crate::input::{Extract, InputTable};
use crate::plan::{ColumnPlan, Pass};
use crate::work::{RowFiles, RowWriter, Task, Work};

/// The columns that come from one table, which is parsed once for all of them.
#[derive(Default)]
struct FromTable<'a> {
    extracts: Vec<Extract>,
    files: Vec<&'a RowFiles>,
}

/// Passes over the columns that are keyed by id or drawn.
pub fn write_in_order<'a>(
    work: &Work,
    tables: &[InputTable],
    columns: impl Iterator<Item = (&'a ColumnPlan, &'a RowFiles)>,
) -> Result<()> {
    let (mut by_table, mut tasks) = (BTreeMap::<usize, FromTable>::new(), Vec::new());
    for (column, files) in columns {
        if let Some(extract) = column.extract() {
            let group = by_table.entry(extract.table).or_default();
            group.extracts.push(extract.clone());
            group.files.push(files);
        }
    }
    let pass = |(&table, group): (&usize, &FromTable)| {
        let row_bytes = group.files.iter().map(|files| files.row_bytes).sum();
        Pass::new(work.budget, tables, Vec::new(), &[table], row_bytes)
    };
    let passes: Vec<Pass> = by_table.iter().map(pass).collect();
    for (group, pass) in by_table.values().zip(&passes) {
        tasks.extend(pass.tasks(move |piece| (group, pass, piece)));
    }
    work.stage(
        ("writing columns", "rows"),
        &tasks,
        |task, &(group, pass, piece)| copy(task, tables, group, pass, piece),
    )?;
    Ok(())
}

fn copy(
    task: &Task,
    tables: &[InputTable],
    group: &FromTable,
    pass: &Pass,
    piece: usize,
) -> Result<()> {
    let first = pass.pieces[piece].start;
    let mut reader = pass.reader(tables, group.extracts.clone(), piece);
    let mut writers: Vec<RowWriter> = (group.files.iter())
        .map(|files| files.writer(task, first, group.files.len()))
        .collect();
    for rows in pass.blocks(piece) {
        reader.read((rows.end - rows.start) as usize)?;
        (writers.iter_mut().zip(&reader.outputs))
            .try_for_each(|(writer, rows)| writer.write(rows))?;
        task.advance(rows.end - rows.start)?;
    }
    writers.into_iter().try_for_each(RowWriter::finish)
}
