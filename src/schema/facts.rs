//! What schema inference learns about a column of ids or of values, from which types are chosen.

use std::collections::BTreeSet;

use hopfeed_store::{Dtype, integer_id};
use serde::{Deserialize, Serialize};

use super::values::{Misfit, Values};
use crate::quoted;
use crate::spec::is_number;

pub const MAX_ID_BYTES: usize = 1024;
pub const MAX_CLASSES: usize = 65_536;
pub const MAX_CLASS_BYTES: usize = 256;
pub const FAR_TIME: &str = "lies outside the years 1678 to 2261, which int64 nanoseconds span; \
    write 2261-12-31 for an open end, or write numbers";
/// float32 holds every whole number up to this, and only some above it.
const FLOAT32_EXACT: f64 = (1 << 24) as f64;

fn earliest(known: &mut Option<u64>, later: Option<u64>, first_row: u64) {
    *known = known.or(later.map(|row| first_row + row));
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct IdFacts {
    /// The type of a binary column.
    pub dtype: Option<Dtype>,
    /// Some number is not an integer spelled the plain way, or the file says that ids are text.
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
    /// How many rows from the top are 0 or 1. Three of them cannot be distinct ids.
    pub leading_bits: u64,
}

impl IdFacts {
    /// Returns whether later rows can tell more.
    pub fn observe(&mut self, values: &Values, rows: usize) -> Result<bool, Misfit> {
        let is_bit = |cell: &str| matches!(cell, "0" | "1") || boolean(cell).is_some();
        let bits = (0..rows.min(3)).take_while(|&row| is_bit(&values.spell(row)));
        self.leading_bits = bits.count() as u64;
        let misfit = |row: usize, problem: String| Err(Misfit { row, problem });
        match values {
            Values::Missing => Ok(true),
            Values::Lists(_) => misfit(0, "the ids are lists; choose another column".into()),
            Values::Numbers(ids)
                if ids.dtype.is_float() || ids.width() != 1 || ids.is_timestamp =>
            {
                let kind = match ids.width() {
                    1 if ids.is_timestamp => "timestamps".into(),
                    1 => format!("{}, which pandas makes of integers with a null", ids.dtype),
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
                        _ if ids.is_typed => self.has_text = true,
                        id => self.observe_cell(row as u64, id),
                    }
                    self.bytes += ids.get(row).len() as u64;
                }
                Ok(true)
            }
        }
    }

    /// The same for a foreign key, which pandas saves as floats if it has a null.
    pub fn observe_keys(&mut self, values: &Values, rows: usize) -> Result<bool, Misfit> {
        let keys = match values {
            Values::Numbers(keys) if keys.dtype.is_float() && keys.width() == 1 => keys,
            _ => return self.observe(values, rows),
        };
        let exact_below = match keys.dtype {
            Dtype::Float64 => (1u64 << f64::MANTISSA_DIGITS) as f64,
            Dtype::Float32 => FLOAT32_EXACT,
            _ => 0.0,
        };
        for row in (0..rows).filter(|&row| !values.is_null_id(row)) {
            let key = keys.get(row).map_or(0.0, |key| key.float());
            if key.fract() != 0.0 || key.abs() >= exact_below {
                let problem = format!(
                    "the key {key} is a {} that is not whole, or may have been rounded; write \
                     integers, in pandas as Int64",
                    keys.dtype
                );
                return Err(Misfit { row, problem });
            }
            self.has_number = true;
            self.widen(key as i128);
        }
        Ok(true)
    }

    fn widen(&mut self, id: i128) {
        (self.lowest, self.highest) = (self.lowest.min(id), self.highest.max(id));
    }

    fn observe_cell(&mut self, row: u64, id: &str) {
        if let Some(integer) = integer_id(id) {
            self.has_number = true;
            return self.widen(integer);
        }
        if is_null(id) {
            self.first_null.get_or_insert(row);
        } else if !is_number(id) {
            self.words += 1;
            self.first_word.get_or_insert(row);
        } else if looks_like_float(id) {
            self.has_text = true;
            self.first_float.get_or_insert(row);
        } else {
            (self.has_text, self.has_number) = (true, true);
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
        self.leading_bits += later.leading_bits * u64::from(self.leading_bits == first_row);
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
    Word,
    /// Several numbers in one cell.
    List,
    Other,
    Blank,
    /// A mark for a missing value, other than NaN.
    Null,
    Nan,
}

/// Starts with a letter or has no digit, so it cannot be a number written in some other way.
pub fn is_word(cell: &str) -> bool {
    cell.starts_with(char::is_alphabetic) || !cell.contains(|letter: char| letter.is_ascii_digit())
}

pub fn looks_like_float(id: &str) -> bool {
    is_number(id) && (id.contains('.') || id.contains("e+") || id.contains("E+"))
}

pub fn timestamp(cell: &str) -> Option<i64> {
    let is_dated = cell.as_bytes().get(4) == Some(&b'-');
    let cell = cell.trim_end_matches(" UTC").trim_end_matches(" GMT");
    is_dated.then(|| arrow_cast::parse::string_to_timestamp_nanos(cell).ok())?
}

/// Whether it would be a timestamp in another year.
pub fn is_far_time(cell: &str) -> bool {
    let parts = cell.split_once('-').filter(|(year, _)| year.len() == 4);
    parts.is_some_and(|(year, rest)| {
        year.parse()
            .is_ok_and(|year| !(1678..=2261).contains(&year))
            && timestamp(&format!("2000-{rest}")).is_some()
    })
}

/// The one list of how R, databases and Python write a missing value.
pub fn is_null(cell: &str) -> bool {
    let is_word = matches!(cell, "NULL" | "null" | "None" | "\\N" | "NaT");
    is_word || is_nan(cell) || matches!(cell, "" | "NA" | "N/A" | "n/a" | "#N/A" | "<NA>")
}

pub fn is_nan(cell: &str) -> bool {
    matches!(cell, "nan" | "NaN" | "NAN" | "-nan")
}

/// The items of `0.5, 0.25`, `[0.5 0.25]` and the like.
pub fn list_items(cell: &str) -> Vec<&str> {
    let inner = (cell.strip_prefix(['[', '{', '(']))
        .and_then(|rest| rest.strip_suffix([']', '}', ')']))
        .unwrap_or(cell);
    match [';', ','].into_iter().find(|&mark| inner.contains(mark)) {
        Some(mark) => inner.split(mark).map(str::trim).collect(),
        None => inner.split_whitespace().collect(),
    }
}

/// `0,5`, `1.234,5` and `1 000 000` are single numbers in some countries, and `(5)` is in accounts.
fn may_be_one_number(cell: &str, items: &[&str]) -> bool {
    let is_group = |item: &&str| item.split('.').next().is_some_and(|whole| whole.len() == 3);
    let has_decimal_comma = items.len() == 2 && cell.contains(',') && !items[1].contains('.');
    let is_grouped = !items[0].contains('.') && items[1..].iter().all(is_group);
    !cell.ends_with([']', '}']) && !cell.contains(", ") && (has_decimal_comma || is_grouped)
}

/// Whether float32 would change a digit that the cell has.
fn is_rounded(cell: &str, number: f64) -> bool {
    let mantissa = cell.split(['e', 'E']).next().unwrap_or(cell);
    let significant = mantissa.trim_matches(['0', '.', '-', '+']);
    let (digits, narrow) = (
        significant.bytes().filter(u8::is_ascii_digit),
        number as f32,
    );
    match digits.count() {
        _ if f64::from(narrow) == number => false,
        0..=6 => !narrow.is_normal(),
        digits => format!("{narrow:.*e}", digits - 1).parse() != Ok(number),
    }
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
    first_rows: [Option<u64>; 11],
    /// A cell of text whose whole part float32 would round.
    pub large: Option<String>,
    /// Known only of a lone column of text: float32 would change a digit, and some are not whole.
    pub needs_float64: bool,
    pub has_fraction: bool,
    /// The file says that the cells are strings.
    pub is_typed_text: bool,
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
                Values::Missing | Values::Lists(_) => None,
                Values::Text(_) => Some(Vec::new()),
                Values::Numbers(numbers) => Some(numbers.row_shape.clone()),
            });
            if let Values::Numbers(numbers) = values {
                self.dtypes.insert(numbers.dtype);
                match numbers.is_timestamp {
                    true => self.note(Kind::Timestamp, 0),
                    false => self.note(Kind::Typed, 0),
                }
                if !are_labels {
                    continue;
                }
            }
            is_open = true;
            let (is_lone, is_typed) = (columns.len() == 1, values.is_typed_text());
            self.is_typed_text |= is_typed;
            for row in 0..rows {
                let cell = values.spell(row);
                let kind = match self.kind_of(&cell, is_lone) {
                    Kind::Other if self.is_list(&cell, row) => Kind::List,
                    kind => kind,
                };
                self.note(kind, row);
                let is_label = match kind {
                    Kind::Blank => false,
                    Kind::Null | Kind::Nan => is_typed,
                    Kind::Word | Kind::Bool | Kind::Other => true,
                    Kind::List => are_labels,
                    _ => are_labels || is_typed,
                };
                if is_lone && is_label {
                    self.add_label(&cell);
                }
            }
        }
        is_open
    }

    fn kind_of(&mut self, cell: &str, is_lone: bool) -> Kind {
        let Some(number) = cell.parse::<f64>().ok().filter(|number| !number.is_nan()) else {
            return match cell {
                "" => Kind::Blank,
                _ if is_nan(cell) => Kind::Nan,
                _ if is_null(cell) => Kind::Null,
                _ if boolean(cell).is_some() => Kind::Bool,
                _ if is_word(cell) => Kind::Word,
                _ if timestamp(cell).is_some() || is_far_time(cell) => Kind::Timestamp,
                _ => Kind::Other,
            };
        };
        if number.abs() > FLOAT32_EXACT && number.is_finite() && self.large.is_none() {
            self.large = Some(quoted(cell));
        }
        if (cell.bytes()).all(|byte| byte.is_ascii_digit() || b"+-".contains(&byte)) {
            return Kind::Integer;
        }
        self.has_fraction = self.has_fraction || number.fract() != 0.0;
        self.needs_float64 = self.needs_float64 || is_lone && is_rounded(cell, number);
        Kind::Float
    }

    /// Notes the length of a list, and the kinds of its items.
    fn is_list(&mut self, cell: &str, row: usize) -> bool {
        let items = list_items(cell);
        let is_item = |item: &&str| item.parse::<f64>().is_ok() || is_null(item);
        if items.is_empty() || !items.iter().all(is_item) || may_be_one_number(cell, &items) {
            return false;
        }
        for item in &items {
            let kind = self.kind_of(item, false);
            self.note(kind, row);
        }
        if let Some(Some(shape)) = self.shapes.last_mut()
            && shape.is_empty()
        {
            shape.push(items.len() as u64);
        }
        true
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
            if shape.is_some() && known.as_ref().is_none_or(Vec::is_empty) {
                known.clone_from(shape);
            }
        }
        self.dtypes.extend(&later.dtypes);
        for (known, row) in self.first_rows.iter_mut().zip(later.first_rows) {
            earliest(known, row, first_row);
        }
        self.large = self.large.take().or_else(|| later.large.clone());
        self.needs_float64 |= later.needs_float64;
        self.has_fraction |= later.has_fraction;
        self.is_typed_text |= later.is_typed_text;
        self.has_long_label |= later.has_long_label;
        later.labels.iter().for_each(|label| self.add_label(label));
    }
}
