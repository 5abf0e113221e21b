//! Reads delimited text into a grid of cells that remembers the line of each row.

use std::fs;
use std::io::Cursor;
use std::path::{Path, PathBuf};

use super::BuildError;

const COMMENT_MARKS: [char; 2] = ['#', '%'];

#[derive(Debug)]
pub struct Table {
    pub path: PathBuf,
    /// The header's cells, once [`Table::take_header`] has been called.
    pub names: Option<Vec<String>>,
    width: usize,
    /// Every cell, trimmed, one after another.
    text: String,
    cell_starts: Vec<usize>,
    lines: Vec<u64>,
}

impl Table {
    pub fn read(path: &Path) -> Result<Self, BuildError> {
        let bytes = fs::read(path).map_err(BuildError::reading(path))?;
        let content = std::str::from_utf8(&bytes).map_err(|cause| {
            let problem = format!("not UTF-8 text ({cause}); unpack it, or save it as UTF-8");
            BuildError::file(path, problem)
        })?;
        let content = content.trim_start_matches('\u{feff}');
        if content.starts_with("%%MatrixMarket") {
            let problem = "Matrix Market is not read yet; remove its banner and its line of sizes";
            return Err(BuildError::file(path, problem));
        }
        let delimiter = delimiter_of(content);
        let mut reader = csv::ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .delimiter(delimiter)
            .from_reader(Cursor::new(content));

        let mut table = Self {
            path: path.to_owned(),
            names: None,
            width: 0,
            text: String::new(),
            cell_starts: vec![0],
            lines: Vec::new(),
        };
        let mut lines = LineCounter::default();
        let mut record = csv::StringRecord::new();
        let unreadable = |cause: csv::Error| BuildError::file(path, cause.to_string());
        loop {
            let rest = content[reader.position().byte() as usize..].trim_start();
            let start = content.len() - rest.len();
            // Skipped before parsing, since a quote in a comment opens nothing.
            if is_clearly_comment(rest) {
                let mut after = csv::Position::new();
                after.set_byte((start + rest.find(['\n', '\r']).unwrap_or(rest.len())) as u64);
                reader.seek(after).map_err(unreadable)?;
                continue;
            }
            if !reader.read_record(&mut record).map_err(unreadable)? {
                break;
            }
            let raw = content
                .get(start..reader.position().byte() as usize)
                .unwrap_or_default();
            let line = lines.up_to(content, start);
            if record.iter().any(|cell| swallows_lines(raw, cell)) {
                let problem = "a quote opens here and swallows the lines after it; close it";
                return Err(table.error_at(line, problem.into()));
            }
            let cells: Vec<&str> = (record.iter().map(unpadded))
                .filter(|cell| delimiter != b' ' || !cell.is_empty())
                .collect();
            if !cells.iter().all(|cell| cell.is_empty()) {
                (table.push_row(raw.trim_end(), &cells, line))
                    .map_err(|problem| table.error_at(line, problem))?;
            }
        }
        Ok(table)
    }

    fn push_row(&mut self, raw: &str, cells: &[&str], line: u64) -> Result<(), String> {
        if raw.starts_with(COMMENT_MARKS) {
            if self.width == 0 && cells.len() > 1 || cells.len() == self.width {
                return Err(format!(
                    "{:?} could be a comment or a row; put a space after the mark of a comment, \
                     and quotes around an id that starts with one",
                    cells[0]
                ));
            }
            return Ok(());
        }
        if self.width == 0 {
            self.width = cells.len();
        }
        if cells.len() != self.width {
            return Err(format!(
                "{} cells, where line {} has {}; give every row the same cells, and start a title \
                 or a note with \"# \"",
                cells.len(),
                self.lines[0],
                self.width
            ));
        }
        for cell in cells {
            self.text.push_str(cell);
            self.cell_starts.push(self.text.len());
        }
        self.lines.push(line);
        Ok(())
    }

    /// Makes the first row the columns' names. Row 0 is then the one below it.
    pub fn take_header(&mut self) {
        if self.num_rows() > 0 {
            self.names = Some(self.row(0).map(str::to_owned).collect());
        }
    }

    fn skipped(&self) -> usize {
        usize::from(self.names.is_some())
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn num_rows(&self) -> usize {
        self.lines.len() - self.skipped()
    }

    pub fn cell(&self, row: usize, column: usize) -> &str {
        let index = (row + self.skipped()) * self.width + column;
        &self.text[self.cell_starts[index]..self.cell_starts[index + 1]]
    }

    pub fn row(&self, row: usize) -> impl Iterator<Item = &str> {
        (0..self.width).map(move |column| self.cell(row, column))
    }

    pub fn line(&self, row: usize) -> u64 {
        self.lines[row + self.skipped()]
    }

    pub fn error(&self, row: usize, problem: String) -> BuildError {
        self.error_at(self.line(row), problem)
    }

    fn error_at(&self, line: u64, problem: String) -> BuildError {
        BuildError::Row {
            path: self.path.clone(),
            place: format!("line {line}"),
            problem,
        }
    }

    /// Columns by name or by position from 0, as a list (`a,b`) or an inclusive range (`a..b`).
    pub fn columns(&self, selection: &str) -> Result<Vec<usize>, BuildError> {
        let mut columns = Vec::new();
        if let Ok(column) = self.column(selection) {
            return Ok(vec![column]);
        }
        for part in selection.split(',') {
            let (first, last) = part.split_once("..").unwrap_or((part, part));
            let range = self.column(first)?..=self.column(last)?;
            if range.is_empty() {
                let problem = format!("the columns {part:?} run backwards");
                return Err(BuildError::file(&self.path, problem));
            }
            columns.extend(range);
        }
        Ok(columns)
    }

    pub fn column(&self, name: &str) -> Result<usize, BuildError> {
        let (name, names) = (name.trim(), self.names.as_deref().unwrap_or_default());
        let mut named = (0..names.len()).filter(|&column| names[column] == name);
        // Where names are numbers, a number is always a name.
        let has_positions = names.iter().all(|name| name.parse::<usize>().is_err());
        let problem = match (named.next(), named.next(), name.parse()) {
            (Some(column), None, _) => return Ok(column),
            (None, _, Ok(position)) if position < self.width && has_positions => {
                return Ok(position);
            }
            (Some(_), Some(_), _) => format!("several columns are named {name:?}; give a position"),
            _ if names.is_empty() => format!(
                "no column {name:?}; without a header, give a position from 0 to below {}",
                self.width
            ),
            _ => format!(
                "no column {name:?}; the header starts {:?}",
                &names[..names.len().min(20)]
            ),
        };
        Err(BuildError::file(&self.path, problem))
    }
}

/// `#tag` and `##ing` may be ids, but `# note` and `####` are not.
fn is_clearly_comment(text: &str) -> bool {
    let rest = text.trim_start_matches(COMMENT_MARKS);
    rest.len() < text.len() && (rest.is_empty() || rest.starts_with([' ', '\n', '\r']))
}

/// A cell may span lines only if it is quoted properly. The parser also lets a stray quote do it.
fn swallows_lines(raw: &str, cell: &str) -> bool {
    cell.contains(['\n', '\r']) && !raw.contains(&format!("\"{}\"", cell.replace('"', "\"\"")))
}

/// The parser takes a quote for text when a space comes before it, as in `"a", "b"`.
fn unpadded(cell: &str) -> &str {
    let trimmed = cell.trim();
    let inner = (trimmed.strip_prefix('"')).and_then(|rest| rest.strip_suffix('"'));
    (inner.filter(|_| !cell.starts_with('"'))).map_or(trimmed, str::trim)
}

/// The first row decides. The comma comes late, because files that use another may hold commas.
fn delimiter_of(content: &str) -> u8 {
    let mut lines = content.split(['\n', '\r']).map(str::trim);
    let first = lines.find(|line| !line.is_empty() && !line.starts_with(COMMENT_MARKS));
    let unquoted: String = first.unwrap_or_default().split('"').step_by(2).collect();
    (b"\t;, ".iter().copied())
        .find(|delimiter| unquoted.as_bytes().contains(delimiter))
        .unwrap_or(b',')
}

#[derive(Default)]
struct LineCounter {
    byte: usize,
    breaks: u64,
}

impl LineCounter {
    /// The line, from 1, of a byte that is not before the last one asked about.
    fn up_to(&mut self, content: &str, byte: usize) -> u64 {
        let passed = &content[self.byte..byte];
        self.breaks += passed
            .matches('\n')
            .count()
            .max(passed.matches('\r').count()) as u64;
        self.byte = byte;
        self.breaks + 1
    }
}
