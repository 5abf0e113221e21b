//! Feeds text to the csv crate's parser, skips comments and blank lines, and refuses the stray
//! quotes that the parser would forgive.

use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use csv_core::{ReadRecordResult, Reader, ReaderBuilder};
use hopfeed_schema::quoted;

use crate::spec::{Dialect, EmptyRows, Marked, Quote};
use crate::{BuildError, Result};

const MAX_LINE_BYTES: usize = 16 << 20;
const READ_BYTES: usize = 256 << 10;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const NOT_TEXT: &str = "not UTF-8 text, nor Parquet, Arrow or .npy; save it as one of these";
const EMPTY_ROW: &str = "the row is empty, and in a table without a key it would count towards the \
    numbers of later rows; delete it, or write NA in a cell to keep it";

pub fn comment_doubt(line: &str) -> String {
    let remedy = "pass --comments yes or --comments no (`comments` in a spec)";
    format!("{} could be a comment or a row; {remedy}", quoted(line))
}

pub struct Records {
    path: PathBuf,
    input: Box<dyn Read>,
    pub dialect: Dialect,
    parser: Reader,
    buffer: Vec<u8>,
    /// Where the buffer starts in the content, and its whole lines that are still to be read.
    base: u64,
    unread: Range<usize>,
    is_drained: bool,
    next_line: u64,
    rows: u64,
    /// In a table of one column it may be a missing value, if a row follows.
    blank_line: Option<u64>,
    /// The first and the last comment above the rows.
    pub notes: Vec<String>,
    /// The current record: its line, its first byte, and its cells within `text`.
    pub line: u64,
    pub byte: u64,
    parsed: Vec<u8>,
    text: String,
    /// Each says whether it was quoted, which keeps its spaces.
    cells: Vec<(Range<usize>, bool)>,
}

fn parser_of(dialect: &Dialect) -> Reader {
    let mut builder = ReaderBuilder::new();
    let Some(delimiter) = dialect.byte() else {
        // Text has no NUL, so this gives whole lines.
        return builder.delimiter(0).quoting(false).build();
    };
    match dialect.quote() {
        Quote::None => builder.quoting(false),
        Quote::Doubled(mark) => builder.quote(mark),
        Quote::Escaped(mark) => builder.quote(mark).escape(Some(b'\\')),
    };
    builder.delimiter(delimiter).build()
}

impl Records {
    /// `input` stands at this byte and line of the content.
    pub fn new(path: &Path, input: Box<dyn Read>, dialect: Dialect, byte: u64, line: u64) -> Self {
        Self {
            path: path.to_owned(),
            input,
            parser: parser_of(&dialect),
            dialect,
            buffer: Vec::new(),
            base: byte,
            unread: 0..0,
            is_drained: false,
            next_line: line,
            rows: 0,
            blank_line: None,
            notes: Vec::new(),
            line,
            byte,
            parsed: Vec::new(),
            text: String::new(),
            cells: Vec::new(),
        }
    }

    #[inline]
    pub fn cell(&self, index: usize) -> &str {
        let (range, is_quoted) = &self.cells[index];
        let cell = &self.text[range.clone()];
        let is_plain = |byte: Option<&u8>| byte.is_some_and(u8::is_ascii_graphic);
        match *is_quoted || is_plain(cell.as_bytes().first()) && is_plain(cell.as_bytes().last()) {
            true => cell,
            false => cell.trim(),
        }
    }

    pub fn cells(&self) -> impl ExactSizeIterator<Item = &str> {
        (0..self.cells.len()).map(|index| self.cell(index))
    }

    pub fn error(&self, problem: impl Into<String>) -> BuildError {
        BuildError::line(&self.path, self.line, problem)
    }

    /// Moves to the next record, whatever its width. False at the end.
    pub fn advance(&mut self) -> Result<bool> {
        loop {
            (self.line, self.byte) = (self.next_line, self.base + self.unread.start as u64);
            if self.unread.is_empty() {
                match self.fill("is the file text?")? {
                    true => continue,
                    false => return Ok(false),
                }
            }
            let is_usual = self.buffer[self.unread.start].is_ascii_alphanumeric();
            if (!is_usual || self.dialect.width == 0) && self.skip_if_no_row()? {
                continue;
            }
            if !self.parse()? {
                self.parser.reset();
                match self.fill("is a quote left open?")? {
                    true => continue,
                    false => return Err(self.quote_error(self.unread.clone())),
                }
            }
            if let Some(line) = self.blank_line {
                return Err(BuildError::line(&self.path, line, EMPTY_ROW));
            }
            let is_kept =
                self.dialect.empty_rows == EmptyRows::Kept || matches!(self.cells[..], [(_, true)]);
            if is_kept || self.cells().any(|cell| !cell.is_empty()) {
                if self.dialect.width == 0 {
                    self.dialect.width = self.cells.len();
                }
                self.rows += 1;
                return Ok(true);
            }
            if self.dialect.empty_rows == EmptyRows::Refused {
                return Err(self.error(EMPTY_ROW));
            }
        }
    }

    pub fn check_width(&self) -> Result<()> {
        let (cells, width) = (self.cells.len(), self.dialect.width);
        if cells == width {
            return Ok(());
        }
        let raw = (self.byte - self.base) as usize..self.unread.start;
        let remedy = match &*self.dialect.delimiter {
            _ if self.has_escape(raw.clone()) => return Err(self.quote_error(raw)),
            "\t" if cells < width
                && self.dialect.cut(&self.text).any(|cell| cell.contains(' ')) =>
            {
                "if both tabs and spaces part the cells, pass --delimiter space"
            }
            _ if self.rows == 2 && cells > width => {
                "start a title with \"# \", and give a header a name for each column, also for \
                 R's row names"
            }
            _ => "give every row the same cells, or pass --delimiter or --quote",
        };
        let delimiter = quoted(&self.dialect.delimiter);
        Err(self.error(format!(
            "{cells} cells, where the first row has {width}, split at {delimiter}; {remedy}"
        )))
    }

    /// Passes a byte order mark, a blank line or a comment.
    fn skip_if_no_row(&mut self) -> Result<bool> {
        let rest = &self.buffer[self.unread.clone()];
        if rest.starts_with(BYTE_ORDER_MARK) {
            self.unread.start += BYTE_ORDER_MARK.len();
            return Ok(true);
        }
        let length = memchr::memchr2(b'\n', b'\r', rest).expect("the lines are whole");
        let line = rest[..length].trim_ascii_start();
        // `#N/A` is a spreadsheet's missing value.
        let is_marked = matches!(line, [b'#' | b'%', ..]) && !line.starts_with(b"#N/A");
        if is_marked && self.dialect.marked != Marked::Row {
            let line = String::from_utf8_lossy(line);
            if self.dialect.may_be_row(&line, self.rows > 0) {
                return Err(self.error(comment_doubt(&line)));
            }
            if self.rows == 0 {
                self.notes.truncate(1);
                self.notes.push(line.into());
            }
        } else if !line.is_empty() {
            if self.dialect.width == 0 {
                self.dialect.detect(&String::from_utf8_lossy(line));
                self.parser = parser_of(&self.dialect);
            }
            return Ok(false);
        } else if self.dialect.empty_rows == EmptyRows::Refused && self.dialect.width == 1 {
            let before = self.unread.start.checked_sub(1).map(|at| self.buffer[at]);
            let ends_row = rest[0] == b'\n' && before.is_none_or(|byte| byte == b'\r');
            self.blank_line =
                (self.blank_line).or((self.rows > 0 && !ends_row).then_some(self.line));
        }
        self.pass(self.unread.start + length + 1);
        Ok(true)
    }

    /// Reads on. False at the end of the file.
    fn fill(&mut self, question: &str) -> Result<bool> {
        if self.is_drained {
            return Ok(false);
        }
        self.buffer.drain(..self.unread.start);
        self.base += self.unread.start as u64;
        let kept = self.buffer.len();
        if kept > MAX_LINE_BYTES {
            let limit = format!("the row is over the limit of {MAX_LINE_BYTES} bytes");
            return Err(self.error(format!("{limit}; {question}")));
        }
        // Doubling keeps a long record from being parsed again and again.
        let wanted = kept.clamp(READ_BYTES, MAX_LINE_BYTES / 4);
        let read = (self.input.by_ref().take(wanted as u64)).read_to_end(&mut self.buffer);
        self.is_drained = read.map_err(BuildError::reading(&self.path))? < wanted;
        if memchr::memchr(0, &self.buffer[kept..]).is_some() {
            return Err(BuildError::file(&self.path, NOT_TEXT));
        }
        self.buffer.extend(self.is_drained.then_some(b'\n'));
        // A last `\r` may be half of a line ending.
        let whole = self.buffer.strip_suffix(b"\r").unwrap_or(&self.buffer);
        self.unread = 0..memchr::memrchr2(b'\n', b'\r', whole).map_or(0, |last| last + 1);
        self.parsed.resize(self.unread.end, 0);
        Ok(true)
    }

    /// Moves to `end`, which is just past the first byte of a line ending.
    fn pass(&mut self, end: usize) {
        self.unread.start = end + usize::from(self.buffer[end - 1..].starts_with(b"\r\n"));
        self.next_line += 1;
    }

    /// Parses a record cell by cell, to see how each was written. False if the buffer ends first.
    fn parse(&mut self) -> Result<bool> {
        let (delimiter, quote) = (self.dialect.byte(), self.dialect.quote());
        let (is_spaced, mark) = (delimiter == Some(b' '), delimiter.and(quote.mark()));
        let (mut at, mut length, mut has_quotes) = (self.unread.start, 0, false);
        self.cells.clear();
        loop {
            // The parser would take a quote for text after a space, as in `"a", "b"`.
            while self.buffer[at] == b' ' || is_spaced && self.buffer[at] == b'\t' {
                at += 1;
            }
            let (input, output) = (
                &self.buffer[at..self.unread.end],
                &mut self.parsed[length..],
            );
            let (state, read, mut written, _) = self.parser.read_record(input, output, &mut [0]);
            if state == ReadRecordResult::InputEmpty {
                return Ok(false);
            }
            let is_quoted = Some(input[0]) == mark;
            if is_quoted {
                let raw = input[..read - 1].trim_ascii_end();
                written -= read - 1 - raw.len();
                let inner = output[..written].iter().filter(|&&byte| byte == input[0]);
                let is_exact =
                    quote != Quote::Doubled(input[0]) || written + inner.count() + 2 == raw.len();
                if raw.last() != input.first() || !is_exact {
                    return Err(self.quote_error(at..at + read));
                }
            }
            if written > 0 || is_quoted || !is_spaced {
                self.cells.push((length..length + written, is_quoted));
                // Without this gap, two halves of a character could pass for a whole one.
                output[written] = delimiter.unwrap_or(0);
                length += written + 1;
            }
            (at, has_quotes) = (at + read, has_quotes || is_quoted);
            if state == ReadRecordResult::Record {
                break;
            }
        }
        let text = str::from_utf8(&self.parsed[..length.saturating_sub(1)]);
        let text = text.map_err(|_| self.error(NOT_TEXT))?;
        text.clone_into(&mut self.text);
        if delimiter.is_none() || is_spaced && !has_quotes && text.contains('\t') {
            let start = |cell: &str| cell.as_ptr().addr() - text.as_ptr().addr();
            let cells = self.dialect.cut(text);
            self.cells.clear();
            (self.cells).extend(cells.map(|cell| (start(cell)..start(cell) + cell.len(), false)));
        }
        if has_quotes && memchr::memchr2(b'\n', b'\r', text.as_bytes()).is_some() {
            let raw = String::from_utf8_lossy(&self.buffer[self.unread.start..at - 1]);
            let width = self.dialect.width;
            if (self.dialect).may_be_rows(&raw, if width > 0 { width } else { self.cells.len() }) {
                return Err(self.error(
                    "a quote opens here and swallows lines that look like rows; pass --quote none \
                     if quotes are text, or --quote '\"' if this is one cell (`quote` in a spec)",
                ));
            }
            self.next_line += raw.matches('\n').count().max(raw.matches('\r').count()) as u64;
        }
        self.pass(at);
        Ok(true)
    }

    fn has_escape(&self, raw: Range<usize>) -> bool {
        self.dialect.quote.is_none() && memchr::memmem::find(&self.buffer[raw], b"\\\"").is_some()
    }

    fn quote_error(&self, raw: Range<usize>) -> BuildError {
        self.error(match self.has_escape(raw) {
            true => r#"a backslash escapes a quote here; pass --quote '\"' (`quote` in a spec)"#,
            false => {
                "a quote opens here and does not close at the end of its cell; close it, or pass \
                 --quote none if quotes are text (`quote` in a spec)"
            }
        })
    }
}
