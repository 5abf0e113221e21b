//! Compares the ends that a file of edge columns repeats with those of the edge table. Rewriting a
//! table, as a join does, reorders its rows.

use std::collections::BTreeSet;

use hopfeed_schema::converted_keys;

use crate::Result;
use crate::input::InputTable;
use crate::plan::{ColumnPlan, EdgeInput, Mention, Pass};
use crate::work::Work;

pub fn check_side_ends(work: &Work, tables: &[InputTable], input: &EdgeInput) -> Result<()> {
    let ends = &input.pass.mentions;
    let (own, extracts) = (
        ends[0].table,
        input.columns.iter().filter_map(ColumnPlan::extract),
    );
    let mut sides = BTreeSet::from_iter(extracts.map(|extract| extract.table));
    // A matrix has no names of its own for its ends.
    sides.retain(|&side| side != own && tables[own].matrix().is_none());
    for side in sides {
        let namesake = |end: &Mention| {
            let name = tables[own].layout.fields.names.get(end.field)?;
            let mut names = tables[side].layout.fields.names.iter();
            let field = names.position(|other| other == name)?;
            Some(Mention {
                table: side,
                field,
                ..*end
            })
        };
        if let Some(repeated) = ends.iter().map(namesake).collect::<Option<Vec<_>>>() {
            compare(work, tables, [&ends[..], &repeated[..]].concat())?;
        }
    }
    Ok(())
}

/// `mentions` has the edge table's two ends, and then the other file's.
fn compare(work: &Work, tables: &[InputTable], mentions: Vec<Mention>) -> Result<()> {
    let pass = Pass::new(work.budget, tables, mentions, &[], 0);
    let tasks = Vec::from_iter(pass.tasks(|piece| piece));
    work.stage(("comparing ends", "rows"), &tasks, |task, &piece| {
        let mut reader = pass.spelled_ids(tables, piece);
        for rows in pass.blocks(piece) {
            reader.read((rows.end - rows.start) as usize)?;
            // pandas writes the id 2 as `2.0` in a column with a blank.
            let ids = |at: usize| {
                converted_keys(&reader.outputs[at]).map(|(_, id)| id.strip_suffix(b".0").unwrap_or(id))
            };
            for (end, other) in pass.mentions[2..].iter().enumerate() {
                if let Some(at) = ids(end).zip(ids(end + 2)).position(|(one, other)| one != other) {
                    return Err(tables[other.table].explain(rows.start + at as u64, other.field, |id| {
                        format!(
                            "the edge table has another end than {id} in this row; list the edges \
                             in the same order in both, or join them into one table"
                        )
                    }));
                }
            }
            task.advance(rows.end - rows.start)?;
        }
        Ok(())
    })?;
    Ok(())
}
