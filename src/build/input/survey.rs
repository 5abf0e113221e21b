//! The first pass over the input: counts rows and learns types, so that all the rest can be planned.

use std::path::PathBuf;

use super::files::Part;
use super::layout::{Format, Layout, common_signature};
use super::signature::{self, Signature};
use super::survey_part::{Survey, survey_part};
use super::{Request, Table, header};
use crate::build::work::{Budget, Work};
use crate::build::{BuildError, Result};

/// Gives a table for each request and its parts. `budget_for` is told what a task's readers hold,
/// and sets the budget for the survey and for all that follows.
pub fn survey(
    work: &mut Work,
    requests: &[Request],
    parts: &[Vec<Part>],
    budget_for: impl Fn(u64) -> Budget,
) -> Result<Vec<Table>> {
    let signatures: Vec<Signature> =
        (parts.iter().map(|parts| common_signature(parts))).collect::<Result<_>>()?;
    let parts = unpack(work, parts.to_vec(), &signatures)?;
    let jobs: Vec<_> = (0..requests.len()).map(|table| (table, 0)).collect();
    let layouts = work.stage(("reading headers", "tables"), &jobs, |_, &table| {
        let layout = Layout::read(&parts[table], signatures[table], &requests[table])?;
        Ok((layout.held_bytes(&parts[table])?, layout))
    })?;
    let (held, layouts): (Vec<u64>, Vec<Layout>) = layouts.into_iter().unzip();
    work.budget = budget_for(held.into_iter().max().unwrap_or(0));

    let mut jobs = Vec::new();
    for (table, parts) in parts.iter().enumerate() {
        for part in parts {
            jobs.push(((table, part), signature::stored_bytes(&part.path)?));
        }
    }
    // Each part may list every class, so the receipts are read one at a time.
    let title = ("surveying the input", "bytes");
    let mut surveys = work.lazy_stage(title, &jobs, |task, &(table, part)| {
        survey_part(task, &requests[table], &layouts[table], part)
    })?;

    let mut tables = Vec::new();
    for ((request, layout), parts) in requests.iter().zip(layouts).zip(&parts) {
        let (mut total, mut starts, mut marks) = (Survey::new(&layout), vec![0], Vec::new());
        for survey in surveys.by_ref().take(parts.len()) {
            let survey = survey?;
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
    work.budget = budget_for(most_held(&tables));
    Ok(tables)
}

pub fn most_held(tables: &[Table]) -> u64 {
    (tables.iter().map(|table| table.held_bytes).max()).unwrap_or(0)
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

fn check(request: &Request, layout: &Layout, total: &Survey) -> Result<()> {
    let path = &layout.fields.path;
    if let Some(line) = layout.presumed_header
        && !total.ids.is_empty()
        && (request.expects_text_ids || total.ids.iter().all(|facts| facts.words > 0))
    {
        let names: Vec<&String> = layout.fields.names.iter().collect();
        return Err(header::ambiguity(path, line, &names, request));
    }
    let is_as_given =
        request.columns.is_empty() && request.ids.iter().all(|(_, chosen)| chosen.is_none());
    if let (2, 2, 5.., true) = (
        total.ids.len(),
        total.rows,
        layout.fields.width,
        is_as_given && layout.fields.names.is_empty(),
    ) {
        let problem = "has two long rows, like an edge_index; write a row for each edge, or if it has, pass --source-column 0";
        return Err(BuildError::file(path, problem));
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
