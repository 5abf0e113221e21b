//! Reads a feature's cells by its stype, as PyTorch Frame reads those of a data frame.

use std::borrow::Cow;
use std::ops::Range;

use chrono::{DateTime, Datelike, Timelike};
use hopfeed_store::frame::{CategoryKind, Stype};
use hopfeed_store::{Dtype, Number, integer_id};

use crate::facts::{FAR_TIME, boolean, is_far_time, timestamp};
use crate::spec::is_number;
use crate::text_lists::bracketed_items;
use crate::{MAX_CLASS_BYTES, SECOND, Values, quoted};

/// Year, month, day, day of the week, hour, minute and second.
pub const CALENDAR_PARTS: usize = 7;

/// An error of its methods completes a sentence that starts with the feature's name.
#[derive(Clone, Debug)]
pub struct Feature {
    pub name: String,
    pub stype: Stype,
    pub separator: Option<String>,
}

/// The items of one cell.
enum Items<'a> {
    Values(&'a Values, Range<usize>),
    Text(Vec<Option<Cow<'a, str>>>),
}

impl Feature {
    /// For a numerical feature, or a timestamp as whole seconds. A missing value is NaN.
    #[inline]
    pub fn number(&self, values: &Values, row: usize) -> Result<f64, String> {
        match self.stype {
            Stype::Timestamp => seconds_at(values, row),
            _ => number_at(values, row),
        }
    }

    /// The constant of a table without features has no values, and is 1.
    #[inline(always)]
    pub fn number_or_constant(&self, values: Option<&Values>, row: usize) -> Result<f64, String> {
        values.map_or(Ok(1.0), |values| self.number(values, row))
    }

    /// Appends a sequence's numbers. Returns whether the cell is there.
    pub fn numbers(&self, values: &Values, row: usize, out: &mut Vec<f64>) -> Result<bool, String> {
        match self.items(values, row)? {
            None => return Ok(false),
            Some(Items::Values(items, places)) => {
                for at in places {
                    out.push(number_at(items, at)?);
                }
            }
            Some(Items::Text(items)) => {
                for item in items {
                    out.push(item.as_deref().map_or(Ok(f64::NAN), parse_number)?);
                }
            }
        }
        Ok(true)
    }

    /// Visits a cell's categories, with any repeats. Returns whether the cell is there.
    #[inline]
    pub fn categories(
        &self,
        values: &Values,
        row: usize,
        mut visit: impl FnMut(&str),
    ) -> Result<bool, String> {
        let mut checked = |name: Cow<str>| match name.len() {
            0..=MAX_CLASS_BYTES => {
                visit(&name);
                Ok(())
            }
            _ => Err(format!(
                "has the category {}, of over {MAX_CLASS_BYTES} bytes; make it text_embedded",
                quoted(&name)
            )),
        };
        if self.stype == Stype::Categorical {
            let visited = category_at(values, row)?.map(checked).transpose()?;
            return Ok(visited.is_some());
        }
        match self.items(values, row)? {
            None => return Ok(false),
            Some(Items::Values(items, places)) => {
                for at in places {
                    category_at(items, at)?.map_or(Ok(()), &mut checked)?;
                }
            }
            Some(Items::Text(items)) => items.into_iter().flatten().try_for_each(checked)?,
        }
        Ok(true)
    }

    /// Whether a cell's categories are text, even where they spell numbers.
    pub fn has_text(&self, values: &Values) -> bool {
        match values {
            Values::Lists(lists) => lists.items.is_typed_text(),
            _ => values.is_typed_text() || self.separator.is_some(),
        }
    }

    pub fn text<'a>(&self, values: &'a Values, row: usize) -> Result<Option<&'a str>, String> {
        match values {
            Values::Missing => Ok(None),
            Values::Text(texts) => Ok(texts.present(row)),
            _ => Err("holds no text; choose another stype".into()),
        }
    }

    fn items<'a>(&self, values: &'a Values, row: usize) -> Result<Option<Items<'a>>, String> {
        let cell = match values {
            Values::Missing => None,
            Values::Text(texts) => texts.present(row),
            Values::Lists(lists) => {
                return Ok((lists.places(row)).map(|places| Items::Values(&lists.items, places)));
            }
            Values::Numbers(_) => return Err("holds no lists; choose another stype".into()),
        };
        let Some(cell) = cell.map(str::trim) else {
            return Ok(None);
        };
        Ok(Some(Items::Text(match &self.separator {
            _ if cell.is_empty() => Vec::new(),
            Some(separator) => {
                Vec::from_iter(cell.split(separator).map(|of| Some(of.trim().into())))
            }
            None => bracketed_items(cell).ok_or_else(|| {
                format!(
                    "has the cell {}, which is no list in brackets; say what parts its items \
                     with `separator`",
                    quoted(cell)
                )
            })?,
        })))
    }
}

const NO_SCALARS: &str =
    "holds lists; make it an embedding, a sequence_numerical or a multicategorical";

#[inline]
fn number_at(values: &Values, at: usize) -> Result<f64, String> {
    match values {
        Values::Missing => Ok(f64::NAN),
        Values::Numbers(of) if of.is_timestamp => Err("holds timestamps; make it one".into()),
        Values::Numbers(of) if of.row_shape.is_empty() => {
            Ok(of.get(at).map_or(f64::NAN, Number::float))
        }
        Values::Text(texts) => texts.present(at).map_or(Ok(f64::NAN), parse_number),
        Values::Numbers(_) | Values::Lists(_) => Err(NO_SCALARS.into()),
    }
}

fn parse_number(cell: &str) -> Result<f64, String> {
    let cell = cell.trim();
    let of_word = || match crate::is_null(cell) {
        true => Some(f64::NAN),
        false => boolean(cell).map(|truth| u8::from(truth).into()),
    };
    (cell.parse().ok().or_else(of_word)).ok_or_else(|| {
        format!(
            "has {}, which is no number; write plain numbers with a decimal point, or make it \
             categorical",
            quoted(cell)
        )
    })
}

fn seconds_at(values: &Values, row: usize) -> Result<f64, String> {
    let nanoseconds = match values {
        Values::Missing => None,
        Values::Numbers(of) if of.is_timestamp && of.row_shape.is_empty() => {
            of.get(row).and_then(Number::whole).map(|time| time as i64)
        }
        Values::Text(texts) => {
            let parse = |cell: &str| {
                timestamp(cell).ok_or_else(|| match is_far_time(cell) {
                    true => format!("has {}, which {FAR_TIME}", quoted(cell)),
                    false => format!(
                        "has {}, which is no date; write 2024-01-31 or 2024-01-31T23:59:00Z",
                        quoted(cell)
                    ),
                })
            };
            let cell = texts.present(row).filter(|cell| !cell.is_empty());
            cell.map(parse).transpose()?
        }
        _ => return Err("holds no timestamps; make numbers numerical".into()),
    };
    Ok(nanoseconds.map_or(f64::NAN, |time| time.div_euclid(SECOND) as f64))
}

fn of_truth(truth: bool) -> &'static str {
    if truth { "true" } else { "false" }
}

/// pandas turns integers with a null into floats, so `2.0` and `2` are one category.
#[inline]
pub fn plain_category(cell: &str) -> &str {
    let whole = (cell.strip_suffix(".0")).filter(|digits| integer_id(digits).is_some());
    boolean(cell).map_or(whole.unwrap_or(cell), |truth| of_truth(truth))
}

#[inline]
fn category_at(values: &Values, at: usize) -> Result<Option<Cow<'_, str>>, String> {
    Ok(match values {
        Values::Missing => None,
        Values::Text(texts) if texts.is_typed => texts.present(at).map(Cow::from),
        Values::Text(texts) => texts.present(at).map(|cell| plain_category(cell).into()),
        Values::Numbers(of) if of.row_shape.is_empty() => {
            let number = of.get(at).filter(|number| !number.is_nan());
            let is_exact = |whole: &i128| whole.unsigned_abs() <= u64::MAX.into();
            number.map(|number| match number.whole().filter(is_exact) {
                Some(whole) if of.dtype == Dtype::Bool => of_truth(whole != 0).into(),
                Some(whole) => whole.to_string().into(),
                None => number.to_string().into(),
            })
        }
        Values::Numbers(_) | Values::Lists(_) => return Err(NO_SCALARS.into()),
    })
}

/// For categories that their file does not call text.
pub fn category_kind(names: &[String]) -> CategoryKind {
    let all = |holds: fn(&str) -> bool| !names.is_empty() && names.iter().all(|name| holds(name));
    let as_floats = names.iter().flat_map(|name| name.parse().map(f64::to_bits));
    match () {
        _ if all(|name| integer_id(name).is_some()) => CategoryKind::Integer,
        _ if all(|name| boolean(name).is_some()) => CategoryKind::Bool,
        // As floats, the versions 1.1 and 1.10 would be one.
        _ if foldhash::HashSet::from_iter(as_floats).len() < names.len() => CategoryKind::Text,
        // A code such as 01234 is no number.
        _ if all(|name| {
            is_number(name) && (name.contains(['.', 'e']) || integer_id(name).is_some())
        }) =>
        {
            CategoryKind::Float
        }
        _ => CategoryKind::Text,
    }
}

/// Months and days count from 0, and the week from Monday. All parts of NaN are -1.
pub fn calendar_parts(seconds: f64) -> [i16; CALENDAR_PARTS] {
    let time = DateTime::from_timestamp(seconds as i64, 0).filter(|_| !seconds.is_nan());
    time.map_or([-1; CALENDAR_PARTS], |time| {
        let (date, clock) = (time.date_naive(), time.time());
        let parts = [
            date.year() as u32,
            date.month0(),
            date.day0(),
            date.weekday().num_days_from_monday(),
            clock.hour(),
            clock.minute(),
            clock.second(),
        ];
        parts.map(|part| part as i16)
    })
}

/// Seconds since 1970, as a date in UTC.
pub fn format_seconds(seconds: i64) -> String {
    DateTime::from_timestamp(seconds, 0)
        .map_or(seconds.to_string(), |time| time.naive_utc().to_string())
}

/// The code of a missing value, and of a category that is not in the vocabulary.
const NO_CATEGORY: i32 = -1;

/// Turns cells into the values of a frame. It holds only scratch.
#[derive(Default)]
pub struct Encoder {
    numbers: Vec<f64>,
    seen: foldhash::HashSet<i32>,
}

impl Encoder {
    /// Appends a cell's values. The constant of a table without features has no cell.
    #[inline(always)]
    pub fn encode(
        &mut self,
        feature: &Feature,
        (given, row): (Option<&Values>, usize),
        code_of: impl Fn(&str) -> Option<i32>,
        out: &mut Vec<u8>,
    ) -> Result<(), String> {
        let (values, start) = (given.unwrap_or(&Values::Missing), out.len());
        match feature.stype {
            Stype::Numerical => push_float(feature.number_or_constant(given, row)?, out)?,
            Stype::Timestamp => {
                out.extend(bytemuck::bytes_of(&calendar_parts(
                    feature.number(values, row)?,
                )));
            }
            Stype::SequenceNumerical => {
                feature.numbers(values, row, &mut self.numbers)?;
                (self.numbers.drain(..)).try_for_each(|number| push_float(number, out))?;
            }
            Stype::TextEmbedded | Stype::Embedding => {
                out.extend(feature.text(values, row)?.unwrap_or_default().as_bytes());
            }
            Stype::Categorical | Stype::Multicategorical => {
                let is_single = feature.stype == Stype::Categorical;
                let is_there = feature.categories(values, row, |name| {
                    let code = code_of(name).filter(|&code| is_single || self.seen.insert(code));
                    out.extend(code.iter().flat_map(|code| code.to_le_bytes()));
                })?;
                self.seen.clear();
                // A list just leaves out what is unknown.
                if out.len() == start && (!is_there || is_single) {
                    out.extend(NO_CATEGORY.to_le_bytes());
                }
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn push_float(number: f64, out: &mut Vec<u8>) -> Result<(), String> {
    let narrow = number as f32;
    out.extend(narrow.to_le_bytes());
    match narrow.is_infinite() && number.is_finite() {
        true => Err(format!("has {number:e}, which float32 cannot hold")),
        false => Ok(()),
    }
}
