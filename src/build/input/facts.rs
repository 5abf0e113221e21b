//! What a survey learns about a column of ids or of values, from which the plan chooses types.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::block::{Misfit, Values};
use super::records::is_number;
use crate::build::error::quoted;
use crate::store::{Dtype, integer_id};

pub const MAX_ID_BYTES: usize = 1024;
pub const MAX_CLASSES: usize = 65_536;
const MAX_CLASS_BYTES: usize = 256;
/// float32 holds every whole number up to this, and only some above it.
const FLOAT32_EXACT: f64 = (1 << 24) as f64;

fn earliest(known: &mut Option<u64>, later: Option<u64>, first_row: u64) {
    *known = known.or(later.map(|row| first_row + row));
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct IdFacts {
    /// The type of a binary column.
    pub dtype: Option<Dtype>,
    /// Some id is not an integer spelled the plain way, or the file says that ids are text.
    pub has_text: bool,
    pub lowest: i128,
    pub highest: i128,
    /// The length of all ids as text, at most.
    pub bytes: u64,
    pub has_number: bool,
    /// The ids that do not look like numbers at all, and the row of the first.
    pub words: u64,
    pub first_word: Option<u64>,
    pub first_float: Option<u64>,
    pub first_blank: Option<u64>,
    pub first_null: Option<u64>,
}

impl IdFacts {
    /// Returns whether later rows can tell more. `is_typed` says that the file's text is no number.
    pub fn observe(
        &mut self,
        values: &Values,
        rows: usize,
        is_typed: bool,
    ) -> Result<bool, Misfit> {
        let misfit = |row: usize, problem: String| Err(Misfit { row, problem });
        match values {
            Values::Missing => Ok(true),
            Values::Numbers(ids)
                if ids.dtype.is_float() || ids.width() != 1 || ids.is_timestamp =>
            {
                let kind = match ids.width() {
                    1 if ids.is_timestamp => "timestamps".into(),
                    1 => ids.dtype.to_string(),
                    _ => format!("of the shape {:?}", ids.row_shape),
                };
                misfit(
                    0,
                    format!("the ids are {kind}; write integers or text, or choose another column"),
                )
            }
            Values::Numbers(ids) => {
                (self.dtype, self.has_number) = (Some(ids.dtype), true);
                let whole = (0..rows).filter_map(|row| ids.get(row)?.whole());
                whole.for_each(|id| self.widen(id));
                // The rest of a signed column may be negative, but fits int64 whatever it is.
                if ids.dtype != Dtype::Uint64 && ids.dtype.lowest().whole() != Some(0) {
                    self.widen(-1);
                }
                Ok(ids.dtype == Dtype::Uint64)
            }
            Values::Text(ids) => {
                for row in 0..rows {
                    match ids.get(row) {
                        "" => _ = self.first_blank.get_or_insert(row as u64),
                        id if id.len() > MAX_ID_BYTES => {
                            let limit = format!("is over the limit of {MAX_ID_BYTES} bytes");
                            return misfit(row, format!("the id {} {limit}", quoted(id)));
                        }
                        _ if is_typed => self.has_text = true,
                        id => self.observe_cell(row as u64, id),
                    }
                    self.bytes += ids.get(row).len() as u64;
                }
                Ok(true)
            }
        }
    }

    fn widen(&mut self, id: i128) {
        (self.lowest, self.highest) = (self.lowest.min(id), self.highest.max(id));
    }

    fn observe_cell(&mut self, row: u64, id: &str) {
        if let Some(integer) = integer_id(id) {
            self.has_number = true;
            return self.widen(integer);
        }
        self.has_text = true;
        if !is_number(id) {
            self.words += 1;
            self.first_null = self.first_null.or(is_null(id).then_some(row));
            self.first_word.get_or_insert(row);
        } else if id.contains('.') || id.contains("e+") || id.contains("E+") {
            self.first_float.get_or_insert(row);
        } else {
            self.has_number = true;
        }
    }

    /// `later` is about the rows from `first_row` on.
    pub fn merge(&mut self, later: &Self, first_row: u64) {
        self.dtype = self.dtype.or(later.dtype);
        self.has_text |= later.has_text;
        self.has_number |= later.has_number;
        self.widen(later.lowest);
        self.widen(later.highest);
        self.bytes += later.bytes;
        self.words += later.words;
        earliest(&mut self.first_word, later.first_word, first_row);
        earliest(&mut self.first_float, later.first_float, first_row);
        earliest(&mut self.first_null, later.first_null, first_row);
        earliest(&mut self.first_blank, later.first_blank, first_row);
    }
}

/// What a value is, or what a cell of text looks like.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// A number of a binary file.
    Typed,
    Integer,
    Float,
    Bool,
    Timestamp,
    /// Starts with a letter, so it cannot be a number written in some other way.
    Word,
    Other,
    Blank,
    /// A word that usually stands for a missing value.
    Null,
}

pub fn timestamp(cell: &str) -> Option<i64> {
    let is_dated = cell.as_bytes().get(4) == Some(&b'-');
    is_dated.then(|| arrow_cast::parse::string_to_timestamp_nanos(cell).ok())?
}

/// As R, databases and Python write a missing value.
pub fn is_null(cell: &str) -> bool {
    matches!(
        cell,
        "NA" | "N/A" | "n/a" | "#N/A" | "NULL" | "null" | "None" | "\\N"
    )
}

pub fn boolean(cell: &str) -> Option<bool> {
    [false, true]
        .into_iter()
        .find(|&truth| cell.eq_ignore_ascii_case(if truth { "true" } else { "false" }))
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ValueFacts {
    /// The shape of a row of each field, once it has shown a value.
    pub shapes: Vec<Option<Vec<u64>>>,
    pub dtypes: BTreeSet<Dtype>,
    /// For each [`Kind`], the first row that has one.
    first_rows: [Option<u64>; 9],
    /// A cell of text whose whole part float32 would round.
    pub large: Option<String>,
    /// The distinct labels, up to one more than [`MAX_CLASSES`].
    pub labels: BTreeSet<String>,
    pub has_long_label: bool,
}

impl ValueFacts {
    pub fn first_row(&self, kind: Kind) -> Option<u64> {
        self.first_rows[kind as usize]
    }

    pub fn has(&self, kind: Kind) -> bool {
        self.first_row(kind).is_some()
    }

    fn note(&mut self, kind: Kind, row: usize) {
        let first = &mut self.first_rows[kind as usize];
        *first = Some(first.map_or(row as u64, |first| first.min(row as u64)));
    }

    /// Returns whether later rows can tell more. With `are_labels`, every value is kept as one.
    pub fn observe(&mut self, columns: &[&Values], rows: usize, are_labels: bool) -> bool {
        let mut is_open = are_labels;
        for values in columns {
            self.shapes.push(match values {
                Values::Missing => None,
                Values::Text(_) => Some(Vec::new()),
                Values::Numbers(numbers) => Some(numbers.row_shape.clone()),
            });
            if let Values::Numbers(numbers) = values {
                self.dtypes.insert(numbers.dtype);
                self.note(
                    if numbers.is_timestamp {
                        Kind::Timestamp
                    } else {
                        Kind::Typed
                    },
                    0,
                );
                if !are_labels {
                    continue;
                }
            }
            is_open = true;
            for row in 0..rows {
                let cell = values.spell(row);
                let kind = self.kind_of(&cell);
                self.note(kind, row);
                let is_word = matches!(kind, Kind::Word | Kind::Bool | Kind::Null);
                if columns.len() == 1 && kind != Kind::Blank && (are_labels || is_word) {
                    self.add_label(&cell);
                }
            }
        }
        is_open
    }

    fn kind_of(&mut self, cell: &str) -> Kind {
        let Ok(number) = cell.parse::<f64>() else {
            return match cell {
                "" => Kind::Blank,
                _ if is_null(cell) => Kind::Null,
                _ if boolean(cell).is_some() => Kind::Bool,
                _ if cell.starts_with(char::is_alphabetic) => Kind::Word,
                _ if timestamp(cell).is_some() => Kind::Timestamp,
                _ => Kind::Other,
            };
        };
        if number.abs() > FLOAT32_EXACT && number.is_finite() && self.large.is_none() {
            self.large = Some(quoted(cell));
        }
        match cell
            .bytes()
            .all(|byte| byte.is_ascii_digit() || b"+-".contains(&byte))
        {
            true => Kind::Integer,
            false => Kind::Float,
        }
    }

    fn add_label(&mut self, label: &str) {
        if label.len() > MAX_CLASS_BYTES {
            self.has_long_label = true;
        } else if self.labels.len() <= MAX_CLASSES && !self.labels.contains(label) {
            self.labels.insert(label.into());
        }
    }

    /// `later` is about the rows from `first_row` on. A shape that differs is found when it is read.
    pub fn merge(&mut self, later: &Self, first_row: u64) {
        self.shapes
            .resize(self.shapes.len().max(later.shapes.len()), None);
        for (known, shape) in self.shapes.iter_mut().zip(&later.shapes) {
            *known = known.take().or_else(|| shape.clone());
        }
        self.dtypes.extend(&later.dtypes);
        for (known, row) in self.first_rows.iter_mut().zip(later.first_rows) {
            earliest(known, row, first_row);
        }
        self.large = self.large.take().or_else(|| later.large.clone());
        self.has_long_label |= later.has_long_label;
        later.labels.iter().for_each(|label| self.add_label(label));
    }

    pub fn check_labels(&self) -> Result<(), String> {
        match self.has_long_label || self.labels.len() > MAX_CLASSES {
            true => Err(format!(
                "is over the limit of {MAX_CLASSES} classes of {MAX_CLASS_BYTES} bytes; number or \
                 embed such text first"
            )),
            false => Ok(()),
        }
    }
}
