//! Splits delimited text into records of cells, skipping comments and blank lines.

use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use csv_core::ReadRecordResult;
use serde::{Deserialize, Serialize};

use crate::build::error::quoted;
use crate::build::{BuildError, Result};

pub const MAX_LINE_BYTES: usize = 16 << 20;
const READ_BYTES: usize = 256 << 10;
const MARKS: [char; 2] = ['#', '%'];

/// What a line that starts with a mark is. `# note` and `####` are always comments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Marked {
    Comment,
    /// Among ids that are numbers, `#src,dst` is a comment and `#3,4` may not be.
    RowIfNumbers,
    /// Among ids that are text, `#tag,user` may well be a row.
    RowIfAsWide,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dialect {
    pub delimiter: u8,
    /// The cells in a row.
    pub width: usize,
    pub marked: Marked,
    /// Spreadsheets leave rows of empty cells behind, but without ids such a row is a missing value.
    pub keeps_empty_rows: bool,
}

pub fn is_number(cell: &str) -> bool {
    cell.contains(|letter: char| letter.is_ascii_digit()) && cell.parse::<f64>().is_ok()
}

pub struct Records {
    path: PathBuf,
    input: Box<dyn Read>,
    /// Until the first row has been read, the delimiter and the width are zero.
    pub dialect: Dialect,
    buffer: Vec<u8>,
    /// Where the buffer starts in the content.
    base: u64,
    at: usize,
    is_drained: bool,
    next_line: u64,
    /// The current record: its line, its first byte, and its cells within `text`.
    pub line: u64,
    pub byte: u64,
    text: String,
    cells: Vec<Range<usize>>,
    parser: Option<csv_core::Reader>,
}

impl Records {
    /// `input` stands at this byte and line of the content.
    pub fn new(path: &Path, input: Box<dyn Read>, dialect: Dialect, byte: u64, line: u64) -> Self {
        Self {
            path: path.to_owned(),
            input,
            dialect,
            buffer: Vec::new(),
            base: byte,
            at: 0,
            is_drained: false,
            next_line: line,
            line,
            byte,
            text: String::new(),
            cells: Vec::new(),
            parser: None,
        }
    }

    /// Takes the delimiter and the width from the first row.
    pub fn exploring(path: &Path, input: Box<dyn Read>) -> Self {
        let dialect = Dialect {
            delimiter: 0,
            width: 0,
            marked: Marked::Comment,
            keeps_empty_rows: false,
        };
        Self::new(path, input, dialect, 0, 1)
    }

    #[inline]
    pub fn cell(&self, index: usize) -> &str {
        &self.text[self.cells[index].clone()]
    }

    pub fn cells(&self) -> impl ExactSizeIterator<Item = &str> {
        (0..self.cells.len()).map(|index| self.cell(index))
    }

    pub fn error(&self, problem: impl Into<String>) -> BuildError {
        BuildError::line(&self.path, self.line, problem)
    }

    /// Moves to the next record, whatever its width. False at the end.
    pub fn advance(&mut self) -> Result<bool> {
        while let Some(length) = self.line_length()? {
            let line = &self.buffer[self.at..][..length];
            let content = line.trim_ascii_start();
            let marks = (content.iter().take_while(|byte| b"#%".contains(byte))).count();
            let is_comment = marks > 0
                && (self.dialect.marked == Marked::Comment
                    || content.get(marks).is_none_or(|&byte| byte == b' '));
            if is_comment || content.is_empty() {
                self.pass(length, 0);
                continue;
            }
            if self.dialect.delimiter == 0 {
                self.dialect.delimiter = delimiter_of(line);
            }
            // A stray quote in what may be a comment opens nothing.
            let has_quote = memchr::memchr(b'"', line).is_some();
            let are_paired = || memchr::memchr_iter(b'"', line).count().is_multiple_of(2);
            match has_quote && (marks == 0 || are_paired()) {
                true => self.split_quoted()?,
                false => self.split_plain(length)?,
            }
            if marks > 0 {
                self.check_comment()?;
                continue;
            }
            let is_kept = self.dialect.keeps_empty_rows || has_quote && self.cells.len() == 1;
            if is_kept || self.cells.iter().any(|cell| !cell.is_empty()) {
                if self.dialect.width == 0 {
                    self.dialect.width = self.cells.len();
                }
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn check_width(&self) -> Result<()> {
        match self.cells.len() == self.dialect.width {
            true => Ok(()),
            false => Err(self.error(format!(
                "{} cells, where the first row has {}; give every row the same cells, and start a \
                 title or a note with \"# \"",
                self.cells.len(),
                self.dialect.width
            ))),
        }
    }

    fn check_comment(&self) -> Result<()> {
        let has_numbers = || self.cells().map(unmarked).any(is_number);
        if self.cells.len() != self.dialect.width
            || self.dialect.marked == Marked::RowIfNumbers && !has_numbers()
        {
            return Ok(());
        }
        Err(self.error(format!(
            "{} could be a comment or a row; put a space after the mark of a comment, and quotes \
             around an id that starts with one",
            quoted(self.cell(0))
        )))
    }

    /// The length of the next line, which is then in the buffer with all of its ending.
    fn line_length(&mut self) -> Result<Option<usize>> {
        self.line = self.next_line;
        loop {
            self.byte = self.base + self.at as u64;
            let rest = &self.buffer[self.at..];
            match memchr::memchr2(b'\n', b'\r', rest) {
                Some(length) if length + 1 < rest.len() || self.is_drained => {
                    return Ok(Some(length));
                }
                None if self.is_drained => return Ok((!rest.is_empty()).then_some(rest.len())),
                _ => self.fill("is the file text?")?,
            }
        }
    }

    fn fill(&mut self, question: &str) -> Result<()> {
        self.buffer.drain(..self.at);
        self.base += std::mem::take(&mut self.at) as u64;
        if self.buffer.len() > MAX_LINE_BYTES {
            let problem =
                format!("the row is over the limit of {MAX_LINE_BYTES} bytes; {question}");
            return Err(self.error(problem));
        }
        // Doubling keeps a long line from being searched again and again.
        let wanted = self.buffer.len().clamp(READ_BYTES, MAX_LINE_BYTES / 4);
        let read = (&mut self.input)
            .take(wanted as u64)
            .read_to_end(&mut self.buffer);
        self.is_drained = read.map_err(BuildError::reading(&self.path))? < wanted;
        if self.base == 0 && self.buffer.starts_with("\u{feff}".as_bytes()) {
            self.at = "\u{feff}".len();
        }
        Ok(())
    }

    /// Moves past `length` bytes that hold `breaks` line breaks, and the line ending after them.
    fn pass(&mut self, length: usize, breaks: u64) {
        self.at += length;
        self.at += match self.buffer[self.at..] {
            [] => 0,
            [b'\r', b'\n', ..] => 2,
            _ => 1,
        };
        self.next_line += breaks + 1;
    }

    fn not_text(&self) -> BuildError {
        self.error("not UTF-8 text; save it as UTF-8, plain or compressed with gzip or zstd")
    }

    fn split_plain(&mut self, length: usize) -> Result<()> {
        let bytes = &self.buffer[self.at..][..length];
        let line = str::from_utf8(bytes).map_err(|_| self.not_text())?;
        self.text.clear();
        self.text.push_str(line);
        self.cells.clear();
        let mut start = 0;
        for (end, &byte) in bytes.iter().enumerate() {
            if byte == self.dialect.delimiter {
                self.cells.push(std::mem::replace(&mut start, end + 1)..end);
            } else if byte == 0 {
                return Err(self.not_text());
            }
        }
        self.cells.push(start..length);
        self.cells
            .iter_mut()
            .for_each(|range| trim(&self.text, range));
        self.drop_gaps();
        self.pass(length, 0);
        Ok(())
    }

    fn split_quoted(&mut self) -> Result<()> {
        let delimiter = self.dialect.delimiter;
        let mut parser = (self.parser.take())
            .unwrap_or_else(|| csv_core::ReaderBuilder::new().delimiter(delimiter).build());
        self.cells.clear();
        let (mut unquoted, mut ends) = (Vec::new(), Vec::new());
        let (mut length, mut part, mut part_ends) = (0, [0; 512], [0; 32]);
        loop {
            // One byte is held back, to tell `\r` from `\r\n`. Empty input ends the record.
            let held_back = usize::from(!self.is_drained);
            let input = &self.buffer[self.at + length..self.buffer.len() - held_back];
            if input.is_empty() && !self.is_drained {
                self.fill("is a quote left open?")?;
                continue;
            }
            let (state, read, written, ended) =
                parser.read_record(input, &mut part, &mut part_ends);
            length += read;
            unquoted.extend_from_slice(&part[..written]);
            ends.extend_from_slice(&part_ends[..ended]);
            if matches!(state, ReadRecordResult::Record | ReadRecordResult::End) {
                break;
            }
        }
        self.parser = Some(parser);

        let raw = str::from_utf8(&self.buffer[self.at..][..length]).map_err(|_| self.not_text())?;
        let raw = raw.strip_suffix(['\n', '\r']).unwrap_or(raw);
        self.text = String::from_utf8(unquoted).map_err(|_| self.not_text())?;
        let is_left_open = raw.matches('"').count() == 1 && !self.text.contains('"');
        for (start, &end) in std::iter::once(0).chain(ends.clone()).zip(&ends) {
            let cell = &self.text[start..end];
            if is_left_open || swallows_lines(raw, cell) {
                let problem = "a quote opens here and swallows what comes after it; close it";
                return Err(self.error(problem));
            }
            // The parser takes a quote for text when a space comes before it, as in `"a", "b"`.
            let inner = (cell.trim().strip_prefix('"')).and_then(|rest| rest.strip_suffix('"'));
            let mut range = match inner {
                Some(inner) if !cell.starts_with('"') => range_in(&self.text, inner),
                _ => start..end,
            };
            // Spaces within quotes are part of the cell.
            if range == (start..end) && cell != cell.trim() && !raw.contains(&in_quotes(cell)) {
                trim(&self.text, &mut range);
            }
            self.cells.push(range);
        }
        let breaks = raw.matches('\n').count().max(raw.matches('\r').count());
        self.pass(raw.len(), breaks as u64);
        self.drop_gaps();
        Ok(())
    }

    /// Several spaces in a row are one delimiter.
    fn drop_gaps(&mut self) {
        if self.dialect.delimiter == b' ' {
            self.cells.retain(|cell| !cell.is_empty());
        }
    }
}

#[inline]
fn trim(text: &str, range: &mut Range<usize>) {
    let cell = &text[range.clone()];
    let is_plain = |byte: Option<&u8>| byte.is_some_and(u8::is_ascii_graphic);
    if !is_plain(cell.as_bytes().first()) || !is_plain(cell.as_bytes().last()) {
        *range = range_in(text, cell.trim());
    }
}

fn in_quotes(cell: &str) -> String {
    format!("\"{}\"", cell.replace('"', "\"\""))
}

fn range_in(text: &str, part: &str) -> Range<usize> {
    let start = part.as_ptr().addr() - text.as_ptr().addr();
    start..start + part.len()
}

fn unmarked(cell: &str) -> &str {
    cell.trim_start_matches(MARKS)
}

/// A cell may span lines only if it is quoted properly. The parser also lets a stray quote do it.
fn swallows_lines(raw: &str, cell: &str) -> bool {
    cell.contains(['\n', '\r']) && !raw.contains(&in_quotes(cell))
}

/// The comma comes late, because files that use another delimiter may hold commas.
fn delimiter_of(line: &[u8]) -> u8 {
    let unquoted = || line.trim_ascii().split(|&byte| byte == b'"').step_by(2);
    (b"\t;,| ".iter().copied())
        .find(|delimiter| unquoted().any(|part| part.contains(delimiter)))
        .unwrap_or(b',')
}
