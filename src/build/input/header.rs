//! Decides whether a table's first row is a header, and which columns hold the ids.
//!
//! A wrong guess would lose an edge or invent a node, so where the cells do not settle it, the
//! build stops and names the flag that does.

use std::path::Path;

use super::Request;
use super::facts::boolean;
use super::fields::Fields;
use super::records::is_number;
use super::text::Preview;
use crate::build::error::quoted;
use crate::build::spec::Selection;
use crate::build::{BuildError, Result};

const ROW_NUMBERS: [&str; 5] = ["id", "index", "edgeid", "eid", "rowid"];

/// What a column of ids is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Id,
    Source,
    Target,
}

impl Role {
    fn setting(self) -> &'static str {
        match self {
            Self::Id => "--id-column (`id` in a spec)",
            Self::Source => "--source-column (`source` in a spec)",
            Self::Target => "--target-column (`target` in a spec)",
        }
    }

    pub fn is_usual(self, name: &str) -> bool {
        let usual: &[&str] = match self {
            Self::Id => &["id", "node", "nodeid"],
            Self::Source => &["src", "source", "from", "srcid", "sourceid", "fromnodeid"],
            Self::Target => &["dst", "target", "to", "dstid", "targetid", "tonodeid"],
        };
        usual.contains(&&*plain_name(name))
    }
}

fn plain_name(name: &str) -> String {
    name.replace(['_', ' ', '-'], "").to_lowercase()
}

/// The names under which pandas saves an index that has none.
fn is_index(name: &str) -> bool {
    name.is_empty() || name.starts_with("__index_level_") || name.starts_with("Unnamed: ")
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Header {
    Absent,
    Present,
    /// The text stands above numbers as far as the preview goes. The survey checks the rest.
    AboveNumbers,
}

pub fn ambiguity(path: &Path, line: u64, cells: &[&String], request: &Request) -> BuildError {
    let cells: Vec<String> = cells.iter().take(5).map(|cell| quoted(cell)).collect();
    let remedy = match request.header_flag {
        Some(flag) => format!("pass {flag} yes or {flag} no (`header` in a spec)"),
        None => "say which with `header` in a spec".into(),
    };
    let problem = format!(
        "[{}] could be a header or a row; {remedy}",
        cells.join(", ")
    );
    BuildError::line(path, line, problem)
}

/// A spreadsheet pads a title, or the upper row of a header, with empty cells.
fn refuse_title(preview: &Preview, fields: &Fields) -> Result<()> {
    let is_word = |cell: &String| !cell.is_empty() && !is_number(cell);
    match &preview.rows[..] {
        [top, next, third, ..]
            if top.last().is_some_and(String::is_empty)
                && !top.iter().any(|cell| is_number(cell))
                && next.iter().all(is_word)
                && third.iter().any(|cell| is_number(cell)) =>
        {
            let problem =
                "this looks like a title above the header; remove it, or start it with \"# \"";
            Err(BuildError::line(&fields.path, preview.first_line, problem))
        }
        _ => Ok(()),
    }
}

/// `fields` are those of the table if it has no header.
pub fn detect(preview: &Preview, fields: &Fields, request: &Request) -> Result<Header> {
    if let Some(is_present) = request.header {
        return Ok(if is_present {
            Header::Present
        } else {
            Header::Absent
        });
    }
    refuse_title(preview, fields)?;
    let is_position = |letter: char| letter.is_ascii_digit() || ",. ".contains(letter);
    let is_name =
        |text: &String| !text.chars().all(is_position) && !fields.constants.contains(text);
    if request
        .selections()
        .flat_map(|selection| &selection.0)
        .any(is_name)
    {
        return Ok(Header::Present);
    }
    let [top, body @ ..] = &preview.rows[..] else {
        return Ok(Header::Absent);
    };
    let tops_numbers =
        |field: usize| !body.is_empty() && body.iter().all(|row| is_number(&row[field]));
    // pandas leaves the name of its index blank, and may name the other columns with numbers.
    if top[0].is_empty() && tops_numbers(0) {
        return Ok(Header::Present);
    }
    // Only the ids tell: in another column, text above numbers may be a missing value. In a table
    // without ids, a wrong guess gives the wrong count of rows.
    let mut telling = id_fields(fields, request)?;
    telling.retain(|&field| field < fields.width);
    if request.ids.is_empty() {
        telling.extend(0..fields.width);
    }
    let cells: Vec<&String> = telling.iter().map(|&field| &top[field]).collect();
    let is_value = |cell: &str| cell.parse::<f64>().is_ok() || boolean(cell).is_some();
    if (cells.iter()).any(|cell| is_number(cell) || request.ids.is_empty() && is_value(cell)) {
        return Ok(Header::Absent);
    }
    let is_usual = |(role, _): &(Role, _)| top.iter().any(|cell| role.is_usual(cell));
    if !request.ids.is_empty() && request.ids.iter().all(is_usual) {
        return Ok(Header::Present);
    }
    let is_title = |field: usize| !top[field].is_empty() && !is_value(&top[field]);
    match (telling.into_iter()).any(|field| is_title(field) && tops_numbers(field)) {
        true => Ok(Header::AboveNumbers),
        false => Err(ambiguity(&fields.path, preview.first_line, &cells, request)),
    }
}

/// The field of each of the request's roles.
pub fn id_fields(fields: &Fields, request: &Request) -> Result<Vec<usize>> {
    if request.is_list {
        let listed = other_fields(fields, &[])?;
        let problem = format!(
            "has {} columns; a list has one id a row, and nothing else",
            listed.len()
        );
        return (listed.len() == 1)
            .then_some(listed)
            .ok_or(BuildError::file(&fields.path, problem));
    }
    let field = |(position, (role, chosen)): (usize, &(Role, Option<Selection>))| match chosen {
        Some(selection) => fields.select_one(selection),
        None => default_field(fields, *role, position),
    };
    let found: Vec<usize> = (request.ids.iter().enumerate().map(field)).collect::<Result<_>>()?;
    if let [source, target] = found[..]
        && source == target
    {
        let problem = "one column is both ends; give --source-column and --target-column";
        return Err(BuildError::file(&fields.path, problem));
    }
    Ok(found)
}

/// The ids come first, unless the header suggests that they do not.
fn default_field(fields: &Fields, role: Role, position: usize) -> Result<usize> {
    let (names, setting) = (&fields.names, role.setting());
    let problem = match (
        names.get(position),
        names.iter().find(|name| role.is_usual(name)),
    ) {
        _ if position >= fields.width => {
            "an edge needs two cells, with a comma, tab, semicolon or space between them".into()
        }
        (Some(name), Some(usual)) if !role.is_usual(name) => format!(
            "ids default to column {position}, {}, but {usual:?} looks meant; choose with {setting}",
            quoted(name)
        ),
        (Some(name), _) if name.is_empty() => format!(
            "column {position} starts blank, like an index saved by pandas; choose with {setting}"
        ),
        (Some(name), _)
            if is_index(name)
                || role == Role::Source
                    && fields.width > 2
                    && ROW_NUMBERS.contains(&&*plain_name(name)) =>
        {
            format!(
                "ids default to column {position}, {}, which looks like a row number; choose with {setting}",
                quoted(name)
            )
        }
        _ => return Ok(position),
    };
    Err(BuildError::file(&fields.path, problem))
}

/// The fields that a column takes by default: all but the ids, and an index that pandas has saved.
pub fn other_fields(fields: &Fields, ids: &[usize]) -> Result<Vec<usize>> {
    let name = |field: usize| fields.names.get(field).map(String::as_str);
    let others: Vec<usize> = (0..fields.width)
        .filter(|field| !ids.contains(field) && !name(*field).is_some_and(is_index))
        .collect();
    match others.is_empty() {
        true => Err(BuildError::file(&fields.path, "has no column but its ids")),
        false => Ok(others),
    }
}
