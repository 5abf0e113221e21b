//! Decides whether a table's first row is a header.
//!
//! A wrong guess would lose an edge or invent a node, so where the cells do not settle it, the
//! build stops and names the flag that does.

use std::path::Path;

use hopfeed_schema::{boolean, quoted};

use super::Request;
use super::fields::Fields;
use super::records::comment_doubt;
use super::text::Preview;
use crate::spec::{DELIMITERS, MARKS, Marked, is_number};
use crate::{BuildError, Result};

#[derive(Clone, PartialEq, Eq)]
pub enum Header {
    Absent,
    Present,
    /// The text stands above numbers as far as the preview goes. Schema inference checks the rest.
    AboveNumbers,
    /// The names are in a comment, as numpy and SNAP write them.
    Commented(Vec<String>),
}

pub fn ambiguity(path: &Path, line: u64, cells: &[String], request: &Request) -> BuildError {
    let cells = Vec::from_iter(cells.iter().take(5).map(|cell| quoted(cell))).join(", ");
    let remedy = match request.header_flag {
        Some(flag) => format!("pass {flag} yes or {flag} no (`header` in a spec)"),
        None if request.usual_names_are_header => {
            "give the file a header with the names that the store knows, or save it as Parquet"
                .into()
        }
        None => "say which with `header` in a spec".into(),
    };
    let problem = format!("[{cells}] could be a header or a row; {remedy}");
    BuildError::line(path, line, problem)
}

/// What shows that the first rows are not what they were taken for.
fn misreading(preview: &Preview, request: &Request) -> Option<String> {
    let (top, next) = (preview.rows.first()?, preview.rows.get(1));
    // An id of several numbers, unless the header above it is in one piece.
    let parts_an_id = |other: &&str| {
        let has_two = |cell: &str| {
            cell.split(other)
                .take(2)
                .filter(|part| is_number(part.trim()))
                .count()
                == 2
        };
        let mut ids = top.iter().zip(next.unwrap_or(top)).take(request.ids.len());
        *other != preview.dialect.delimiter
            && ids.any(|(top, next)| has_two(top) || top.contains(other) && has_two(next))
    };
    let found = DELIMITERS.into_iter().find(parts_an_id);
    if let Some(other) = found.filter(|_| request.syntax.delimiter.is_none()) {
        return Some(format!(
            "both {:?} and {other:?} could part the cells; say which with --delimiter (`delimiter` \
             in a spec), where `space` takes tabs and spaces alike",
            preview.dialect.delimiter
        ));
    }
    // A spreadsheet pads a title, or the upper row of a header, with empty cells.
    let is_word = |cell: &String| !cell.is_empty() && !is_number(cell);
    let is_alone =
        top[1..].iter().all(String::is_empty) && !request.id_search(top, &[]).has_usual_names();
    let is_title = request.header.is_none()
        && top.len() > 1
        && top.last()?.is_empty()
        && !next?.last()?.is_empty()
        && !top.iter().any(|cell| is_number(cell))
        && (is_alone && !request.ids.is_empty()
            || next?.iter().all(is_word)
                && preview.rows.get(2)?.iter().any(|cell| is_number(cell)));
    is_title.then(|| {
        "this looks like a title above the header; remove it, or start it with \"# \"".into()
    })
}

/// `fields` are those of the table if it has no header.
pub fn detect(preview: &Preview, fields: &Fields, request: &Request) -> Result<Header> {
    let [top, body @ ..] = &preview.rows[..] else {
        return Ok(Header::Absent);
    };
    if let Some(problem) = misreading(preview, request) {
        return Err(BuildError::line(&fields.path, preview.first_line, problem));
    }
    let are_usual = |names: &[String]| request.id_search(names, &[]).has_usual_names();
    let note = preview.notes.last().map_or("", |note| note);
    let noted = Vec::from_iter(
        preview
            .dialect
            .cut(note.trim_start_matches(MARKS))
            .map(str::to_owned),
    );
    let is_row =
        request.header == Some(false) || !are_usual(top) && top.iter().any(|cell| is_number(cell));
    if is_row && noted.len() == top.len() && !note.is_empty() && !request.ids.is_empty() {
        if are_usual(&noted) {
            return Ok(Header::Commented(noted));
        }
        let is_prose = preview.dialect.delimiter == " " || note.contains(", ");
        if preview.dialect.marked == Marked::RowIfAsWide && !is_prose {
            return Err(BuildError::file(&fields.path, comment_doubt(note)));
        }
    }
    let is_position = |letter: char| letter.is_ascii_digit() || ",. ".contains(letter);
    let is_name =
        |text: &String| !text.chars().all(is_position) && !fields.constants.contains(text);
    let has_names = (request.selections().flat_map(|selection| &selection.0)).any(is_name);
    match request.header {
        Some(false)
            if request.usual_names_are_header && !request.ids.is_empty() && are_usual(top) =>
        {
            return Ok(Header::Present);
        }
        Some(false) => return Ok(Header::Absent),
        None if !has_names => {}
        _ => return Ok(Header::Present),
    }
    // pandas numbers the columns that have no names, and leaves the name of its index blank.
    let count_up = |cells: &[String]| (0..).zip(cells).all(|(at, cell)| *cell == at.to_string());
    let is_value = |cell: &str| cell.parse::<f64>().is_ok() || boolean(cell).is_some();
    let tops_numbers = |at: usize| !body.is_empty() && body.iter().all(|row| is_number(&row[at]));
    let are_names = count_up(&top[1..]) || !top.iter().any(|cell| is_number(cell));
    if top[0].is_empty() && are_names && tops_numbers(0) {
        return Ok(Header::Present);
    }
    // Only the ids tell: in another column, text above numbers may be a missing value. In a table
    // without ids, a wrong guess gives the wrong count of rows.
    let chosen = request.ids.iter().enumerate().map(|(at, (_, chosen))| {
        (chosen.as_ref()).map_or(Ok(at), |selection| fields.select_one(selection))
    });
    let mut telling: Vec<usize> = chosen.collect::<Result<_>>()?;
    telling.retain(|&field| field < fields.width);
    if request.ids.is_empty() {
        telling.extend(0..fields.width);
    }
    let is_data = |&at: &usize| is_number(&top[at]) || request.ids.is_empty() && is_value(&top[at]);
    let is_title = |&at: &usize| !top[at].is_empty() && !is_value(&top[at]) && tops_numbers(at);
    let may_be_unnamed = preview.dialect.delimiter == "," && top.len() > 1 && count_up(top);
    match () {
        _ if may_be_unnamed && !request.ids.is_empty() && !body.is_empty() => {}
        _ if telling.iter().any(is_data) => return Ok(Header::Absent),
        _ if are_usual(top) => return Ok(Header::Present),
        _ if telling.iter().any(is_title) => return Ok(Header::AboveNumbers),
        _ if fields.width < request.ids.len() => return Ok(Header::Absent),
        _ => {}
    }
    Err(ambiguity(&fields.path, preview.first_line, top, request))
}
