//! The first pass over the input: counts rows and learns types, so that all the rest can be planned.
//!
//! Text is read whole. Of a binary file, only what its metadata and first rows leave open is read.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::block::Values;
use super::facts::{IdFacts, ValueFacts};
use super::files::Part;
use super::layout::{Format, Layout, common_signature, row_error};
use super::signature::{self, Signature};
use super::text::Mark;
use super::{BLANK_ID, Request, Table, header};
use crate::build::work::{Task, Work};
use crate::build::{BuildError, Result};

const ROWS_BETWEEN_MARKS: u64 = 1 << 17;
/// The width of a binary file's rows is unknown until some are read.
const FIRST_ROWS: usize = 4;

#[derive(Default, Serialize, Deserialize)]
struct Survey {
    rows: u64,
    marks: Vec<Mark>,
    held_bytes: u64,
    ids: Vec<IdFacts>,
    columns: Vec<ValueFacts>,
}

/// Gives a table for each request and its parts.
pub fn survey(work: &Work, requests: &[Request], parts: &[Vec<Part>]) -> Result<Vec<Table>> {
    let signatures: Vec<Signature> =
        (parts.iter().map(|parts| common_signature(parts))).collect::<Result<_>>()?;
    let parts = unpack(work, parts.to_vec(), &signatures)?;
    let jobs: Vec<_> = (0..requests.len()).map(|table| (table, 0)).collect();
    let layouts = work.stage(("reading headers", "tables"), &jobs, |_, &table| {
        Layout::read(&parts[table], signatures[table], &requests[table])
    })?;

    let mut jobs = Vec::new();
    for (table, parts) in parts.iter().enumerate() {
        for part in parts {
            jobs.push(((table, part), signature::stored_bytes(&part.path)?));
        }
    }
    let surveys = work.stage(
        ("surveying the input", "bytes"),
        &jobs,
        |task, &(table, part)| survey_part(task, &requests[table], &layouts[table], part),
    )?;

    let (mut surveys, mut tables) = (surveys.into_iter(), Vec::new());
    for ((request, layout), parts) in requests.iter().zip(layouts).zip(&parts) {
        let (mut total, mut starts, mut marks) = (Survey::new(&layout), vec![0], Vec::new());
        for survey in surveys.by_ref().take(parts.len()) {
            total.merge(&survey);
            starts.push(total.rows);
            marks.push(survey.marks);
        }
        check(request, &layout, &total)?;
        tables.push(Table {
            parts: parts.clone(),
            layout,
            starts,
            marks,
            held_bytes: total.held_bytes,
            id_facts: total.ids,
            value_facts: total.columns,
        });
    }
    Ok(tables)
}

/// Compressed text is read as a stream. Other formats need seeking, so they are unpacked first.
fn unpack(work: &Work, mut parts: Vec<Vec<Part>>, formats: &[Signature]) -> Result<Vec<Vec<Part>>> {
    let mut jobs: Vec<((PathBuf, PathBuf), u64)> = Vec::new();
    for (parts, format) in parts.iter_mut().zip(formats) {
        let is_text = matches!(format, Signature::Text | Signature::MatrixMarket);
        for part in parts {
            if !is_text && signature::is_packed(&part.path)? {
                part.source = work.scratch.join(format!("unpacked{}", jobs.len()));
                let bytes = signature::stored_bytes(&part.path)?;
                jobs.push(((part.path.clone(), part.source.clone()), bytes));
            }
        }
    }
    work.stage(("unpacking", "bytes"), &jobs, |task, (path, copy)| {
        signature::unpack(task, path, copy)
    })?;
    Ok(parts)
}

impl Survey {
    fn new(layout: &Layout) -> Self {
        Self {
            ids: vec![IdFacts::default(); layout.ids.len()],
            columns: vec![ValueFacts::default(); layout.columns.len()],
            ..Self::default()
        }
    }

    fn merge(&mut self, later: &Self) {
        for (facts, more) in self.ids.iter_mut().zip(&later.ids) {
            facts.merge(more, self.rows);
        }
        for (facts, more) in self.columns.iter_mut().zip(&later.columns) {
            facts.merge(more, self.rows);
        }
        self.held_bytes = self.held_bytes.max(later.held_bytes);
        self.rows += later.rows;
    }
}

fn survey_part(task: &Task, request: &Request, layout: &Layout, part: &Part) -> Result<Survey> {
    let is_text = matches!(layout.format, Format::Text(_));
    let has_marks = is_text && !signature::is_packed(&part.path)?;
    let mut total = Survey::new(layout);
    // The ids and then the columns of which more can be learnt.
    let mut open = vec![true; layout.ids.len() + layout.columns.len()];
    let watches = || {
        (layout.ids.iter().map(std::slice::from_ref))
            .chain(layout.columns.iter().map(Vec::as_slice))
    };
    let fields_of = |open: &[bool]| {
        let watched = watches().zip(open).filter(|(_, is_open)| **is_open);
        super::ascending(watched.flat_map(|(fields, _)| fields.iter().copied()))
    };
    let mut fields = fields_of(&open);
    let mut most = if is_text {
        task.budget.block_rows(16 * fields.len())
    } else {
        FIRST_ROWS
    };
    let mut reader = layout.open(part, &fields, (0, None), most)?;
    total.held_bytes = reader.held_bytes;

    let mut reported = 0;
    while let Some(block) = reader.read(most)? {
        let values = |field: usize| &block.columns[fields.partition_point(|&at| at < field)];
        let (mut found, (open_ids, open_columns)) =
            (Survey::new(layout), open.split_at_mut(layout.ids.len()));
        for (index, is_open) in open_ids
            .iter_mut()
            .enumerate()
            .filter(|(_, is_open)| **is_open)
        {
            let field = layout.ids[index];
            let is_typed = !is_text && field < layout.fields.width;
            *is_open = (found.ids[index].observe(values(field), block.rows, is_typed)).map_err(
                |misfit| row_error(part, &block, reader.next_row, misfit.row, misfit.problem),
            )?;
            if let Some(row) = found.ids[index]
                .first_blank
                .filter(|_| !request.drops_blanks)
            {
                return Err(row_error(
                    part,
                    &block,
                    reader.next_row,
                    row as usize,
                    BLANK_ID.into(),
                ));
            }
        }
        for (index, is_open) in open_columns
            .iter_mut()
            .enumerate()
            .filter(|(_, is_open)| **is_open)
        {
            let columns: Vec<&Values> =
                layout.columns[index].iter().map(|&at| values(at)).collect();
            *is_open = found.columns[index].observe(
                &columns,
                block.rows,
                request.columns[index].are_labels,
            );
        }
        let last_mark = total.marks.last().map_or(0, |mark| mark.row);
        if has_marks && total.rows >= last_mark + ROWS_BETWEEN_MARKS {
            let (row, byte, line) = (total.rows, block.byte, block.lines[0]);
            total.marks.push(Mark { row, byte, line });
        }
        found.rows = block.rows as u64;
        total.merge(&found);
        // Compressed text is taken to be a quarter of its size.
        let position = block.byte / if has_marks { 1 } else { 4 };
        task.advance(position - std::mem::replace(&mut reported, position))?;

        if total.rows <= FIRST_ROWS as u64 && !is_text {
            most = task.budget.block_rows(64 * fields_of(&open).len());
            if reader.rows.is_some() && open.contains(&true) && total.rows == FIRST_ROWS as u64 {
                fields = fields_of(&open);
                reader = layout.open(part, &fields, (total.rows, None), most)?;
            }
        }
        if reader.rows.is_some() && !open.contains(&true) {
            break;
        }
    }
    total.rows = reader.rows.unwrap_or(total.rows);
    Ok(total)
}

fn check(request: &Request, layout: &Layout, total: &Survey) -> Result<()> {
    let path = &layout.fields.path;
    if let Some(line) = layout.presumed_header
        && !total.ids.is_empty()
        && total.ids.iter().all(|facts| facts.words > 0)
    {
        let names: Vec<&String> = layout.fields.names.iter().collect();
        return Err(header::ambiguity(path, line, &names, request));
    }
    if let Format::Text(format) = &layout.format
        && let Some(matrix) = format.matrix.filter(|matrix| matrix.entries != total.rows)
    {
        let problem = format!(
            "states {} entries and has {}; it was cut short or edited, so save it again",
            matrix.entries, total.rows
        );
        return Err(BuildError::file(path, problem));
    }
    Ok(())
}
