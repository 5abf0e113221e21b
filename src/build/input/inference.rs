//! The first pass over the input: counts rows and learns types, so that all the rest can be planned.

use super::files::Part;
use super::layout::Layout;
use super::part_facts::{PartFacts, facts_of_part};
use super::signature::{self, Signature, common_format};
use super::{InputTable, Request};
use crate::Result;
use crate::work::Work;

/// Gives a table for each request and its parts, and fits the budget to what their readers hold.
pub fn infer_schemas(
    work: &mut Work,
    requests: &[Request],
    parts: &[Vec<Part>],
) -> Result<Vec<InputTable>> {
    let signatures: Vec<Signature> =
        work.learn(|| parts.iter().map(|parts| common_format(parts)).collect())?;
    let parts = unpack(work, parts.to_vec(), &signatures)?;
    let tasks: Vec<_> = (0..requests.len()).map(|table| (table, 0)).collect();
    let layouts = work.stage(("reading headers", "tables"), &tasks, |_, &table| {
        let layout = Layout::read(&parts[table], signatures[table], &requests[table])?;
        Ok((layout.held_bytes(&parts[table])?, layout))
    })?;
    let (held, layouts): (Vec<u64>, Vec<Layout>) = layouts.into_iter().unzip();
    work.make_room_for_readers(held.into_iter().max().unwrap_or(0));

    let size = |part: &Part| signature::stored_bytes(&part.path);
    let sizes: Vec<u64> = work.learn(|| parts.iter().flatten().map(size).collect())?;
    let tasks = (parts.iter().enumerate())
        .flat_map(|(table, parts)| parts.iter().map(move |part| (table, part)));
    let tasks: Vec<_> = tasks.zip(sizes).collect();
    // Each part may list every class, so the markers are read one at a time.
    let title = ("inferring the schema", "bytes");
    let mut all_facts = work.lazy_stage(title, &tasks, |task, &(table, part)| {
        facts_of_part(task, &requests[table], &layouts[table], part)
    })?;

    let mut tables: Vec<InputTable> = work.learn(|| {
        (layouts.into_iter().zip(&parts))
            .map(|(layout, parts)| table_of(layout, parts, &mut all_facts))
            .collect()
    })?;
    (tables.iter_mut()).for_each(|table| table.is_vetted = work.is_replay());
    work.make_room_for_readers(most_held(&tables));
    Ok(tables)
}

/// Takes the facts of each part.
fn table_of(
    layout: Layout,
    parts: &[Part],
    all_facts: impl Iterator<Item = Result<PartFacts>>,
) -> Result<InputTable> {
    let (mut total, mut starts, mut marks) = (PartFacts::new(&layout), vec![0], Vec::new());
    for facts in all_facts.take(parts.len()) {
        let facts = facts?;
        total.merge(&facts);
        starts.push(total.rows);
        marks.push(facts.marks);
    }
    Ok(InputTable {
        parts: parts.to_vec(),
        layout,
        starts,
        marks,
        bytes: (parts.iter().map(|part| signature::stored_bytes(&part.path))).sum::<Result<_>>()?,
        held_bytes: total.held_bytes,
        feature_bytes: total.feature_bytes,
        id_facts: total.ids,
        value_facts: total.columns,
        is_vetted: false,
    })
}

pub fn most_held(tables: &[InputTable]) -> u64 {
    (tables.iter().map(|table| table.held_bytes).max()).unwrap_or(0)
}

/// Compressed text is read as a stream. Other formats need seeking, so they are unpacked first.
fn unpack(work: &Work, mut parts: Vec<Vec<Part>>, formats: &[Signature]) -> Result<Vec<Vec<Part>>> {
    let packed: Vec<((usize, usize), u64)> = work.learn(|| {
        let mut packed = Vec::new();
        for (table, (parts, format)) in parts.iter().zip(formats).enumerate() {
            let is_text = matches!(format, Signature::Text | Signature::MatrixMarket);
            for (index, part) in parts.iter().enumerate() {
                if !is_text && signature::is_packed(&part.path)? {
                    packed.push(((table, index), signature::stored_bytes(&part.path)?));
                }
            }
        }
        Ok(packed)
    })?;
    for (copy, &((table, index), _)) in packed.iter().enumerate() {
        parts[table][index].source = work.scratch.join(format!("unpacked{copy}"));
    }
    work.stage(("unpacking", "bytes"), &packed, |task, &(table, index)| {
        let part = &parts[table][index];
        part.check_stamp()?;
        signature::unpack(task, &part.path, &part.source)
    })?;
    Ok(parts)
}
