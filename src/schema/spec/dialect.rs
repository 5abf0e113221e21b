//! How a text table is written: as the user says, or else as its first row shows.

use serde::{Deserialize, Serialize};

use super::{Quote, Syntax};

/// The comma comes late, because files that use another delimiter may hold commas.
pub const DELIMITERS: [&str; 5] = ["\t", ";", ",", "|", " "];
pub const MARKS: [char; 2] = ['#', '%'];

pub fn is_number(cell: &str) -> bool {
    cell.contains(|letter: char| letter.is_ascii_digit()) && cell.parse::<f64>().is_ok()
}

/// What a line that starts with a mark is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Marked {
    #[default]
    Comment,
    Row,
    /// Among ids that are numbers, `#src,dst` and `# 3,4` are comments, and `#3,4` may not be.
    RowIfNumbers,
    /// Among ids that are text, `#tag,user` may be a row, and below the first row so may `# a,b`.
    RowIfAsWide,
}

/// What becomes of a row of empty cells.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum EmptyRows {
    /// Spreadsheets leave them behind.
    #[default]
    Skipped,
    /// Without ids, it is a missing value.
    Kept,
    /// Where rows are numbered, it may be either, and the wrong choice would shift all later ones.
    Refused,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Dialect {
    /// Empty until the first row shows it. A space stands for any run of spaces and tabs.
    pub delimiter: String,
    /// As the user gave it, which lifts the doubt about cells that span lines.
    pub quote: Option<Quote>,
    /// The cells in a row, or zero until the first shows it.
    pub width: usize,
    pub marked: Marked,
    pub empty_rows: EmptyRows,
    /// Rows end in a dict of attributes, as networkx writes them. It is skipped.
    pub has_dicts: bool,
}

impl Dialect {
    pub fn new(syntax: &Syntax) -> Self {
        Self {
            delimiter: (syntax.delimiter.clone()).map_or(String::new(), |given| given.0),
            quote: syntax.quote,
            marked: match syntax.comments {
                Some(false) => Marked::Row,
                _ => Marked::Comment,
            },
            ..Self::default()
        }
    }

    /// The delimiter, if the CSV parser can use it. Otherwise lines are [`cut`](Self::cut).
    pub fn byte(&self) -> Option<u8> {
        (self.delimiter.len() == 1 && !self.has_dicts).then(|| self.delimiter.as_bytes()[0])
    }

    pub fn quote(&self) -> Quote {
        self.quote.unwrap_or(Quote::Doubled(b'"'))
    }

    /// Learns from the first row what the user has left open.
    pub fn detect(&mut self, line: &str) {
        let line = self.without_quotes(line.trim());
        let dict = (line.split_once(" {")).filter(|(ends, dict)| {
            dict.starts_with(['\'', ':', '}']) && dict.ends_with('}') && !ends.ends_with([',', ';'])
        });
        if self.delimiter.is_empty() {
            let others = &DELIMITERS[..3];
            let found = DELIMITERS.into_iter().find(|other| line.contains(other));
            self.delimiter = match line.split_once("::") {
                _ if dict.is_some() && found != Some("\t") => " ",
                // MovieLens's `1::20::5`, and not a pair of IPv6 addresses.
                Some((id, _)) if is_number(id) && !others.iter().any(|&d| line.contains(d)) => "::",
                _ => found.unwrap_or(","),
            }
            .into();
        }
        self.has_dicts = dict.is_some() && self.delimiter == " ";
    }

    fn without_quotes(&self, line: &str) -> String {
        match self.quote().mark().map(char::from) {
            Some(mark) => line.split(mark).step_by(2).collect(),
            None => line.into(),
        }
    }

    /// The cells of a line in which quotes mean nothing.
    pub fn cut<'a>(&self, line: &'a str) -> impl Iterator<Item = &'a str> {
        let is_spaced = self.delimiter == " ";
        let line = (line.split_once(" {").filter(|_| self.has_dicts)).map_or(line, |cut| cut.0);
        let words = is_spaced.then(|| line.split_ascii_whitespace());
        let cells = (!is_spaced).then(|| line.split(&*self.delimiter).map(str::trim));
        (words.into_iter().flatten()).chain(cells.into_iter().flatten())
    }

    /// Whether a line that starts with a mark could be a row as well as a comment.
    pub fn may_be_row(&self, line: &str, is_below_row: bool) -> bool {
        let is_spaced = matches!(line.trim_start_matches(MARKS).as_bytes(), [] | [b' ', ..]);
        let is_as_wide = |line: &str| self.cut(line).count() == self.width;
        let is_likely = match self.marked {
            Marked::RowIfNumbers => {
                !is_spaced && (self.cut(line)).any(|cell| is_number(cell.trim_start_matches(MARKS)))
            }
            Marked::RowIfAsWide => !is_spaced || is_below_row,
            _ => false,
        };
        let has_pairs = line.matches('"').count().is_multiple_of(2);
        is_likely && (is_as_wide(line) || has_pairs && is_as_wide(&self.without_quotes(line)))
    }

    /// Whether the lines of one record would each be a row, were its quotes only text.
    pub fn may_be_rows(&self, record: &str, width: usize) -> bool {
        let is_numbered = |line: &str| self.cut(line).next().is_some_and(is_number);
        let lines = || record.split(['\n', '\r']).filter(|line| !line.is_empty());
        let is_row = |line: &str| {
            self.cut(line).count() == width && (is_numbered(line) || !is_numbered(record))
        };
        self.quote.is_none() && lines().all(|line| is_row(line) || line.starts_with(MARKS))
    }
}
