//! Turns values into the bytes that a build works with.

use std::sync::Arc;

use foldhash::HashMap;
use hopfeed_store::{Dtype, IdKind, Number, integer_id, row_bytes};

use super::facts::{
    FAR_TIME, boolean, is_far_time, is_nan, is_null, list_items, looks_like_float, timestamp,
};
use super::values::{Misfit, Numbers, Values};
use crate::spec::Fraction;
use crate::strided::put_column;
use crate::{SECOND, quoted};

/// Stands for an id that names no node.
pub const NO_NODE: u32 = u32::MAX;
pub const SPLITS: [&str; 3] = ["train", "val", "test"];

#[derive(Clone, Debug)]
pub enum Conversion {
    Typed(Typed),
    /// The number of each row's label.
    Classes {
        dtype: Dtype,
        numbers: Arc<HashMap<String, u32>>,
        fill: Number,
    },
    /// Whether each row names this one of [`SPLITS`].
    Mask(usize),
    /// The `u32` number of each id, where ids count up from `first`.
    Numbers {
        first: i64,
        count: u32,
    },
    /// The key of each id, after its `u16` length, which is zero if it has no key of this kind.
    Keys(IdKind),
    /// Whether each id is null.
    NullIds,
}

#[derive(Clone, Debug)]
pub struct Typed {
    pub dtype: Dtype,
    /// The shape of a row of each field.
    pub shapes: Vec<Vec<u64>>,
    pub fill: Option<Number>,
    pub reads_timestamps: bool,
    /// A time may not be NaN, which has no place in an order.
    pub is_time: bool,
    /// Timestamps are stored as seconds.
    pub in_seconds: Option<Fraction>,
}

/// `None` for no split.
pub fn split_index(name: &str) -> Result<Option<usize>, String> {
    let is_any = |spellings: &[&str]| spellings.iter().any(|one| name.eq_ignore_ascii_case(one));
    match name {
        _ if is_any(&["train", "training"]) => Ok(Some(0)),
        _ if is_any(&["val", "valid", "validation"]) => Ok(Some(1)),
        _ if is_any(&["test", "testing"]) => Ok(Some(2)),
        _ if is_any(&["none"]) || is_null(name) => Ok(None),
        _ => Err(format!(
            "{} is no split; write train, val, test or none",
            quoted(name)
        )),
    }
}

/// Which of train, val and test a column is the mask of.
pub fn split_of_mask(column: &str) -> Option<usize> {
    let split = column.strip_prefix("edge_").unwrap_or(column);
    split_index(split.strip_suffix("_mask")?).ok()?
}

fn each_row(
    rows: usize,
    mut convert: impl FnMut(usize) -> Result<(), String>,
) -> Result<(), Misfit> {
    (0..rows).try_for_each(|row| convert(row).map_err(|problem| Misfit { row, problem }))
}

#[inline(always)]
fn integer_at(values: &Values, row: usize) -> Result<Option<i128>, Misfit> {
    Ok(match values {
        Values::Numbers(ids) => ids.get(row).and_then(Number::whole),
        Values::Text(ids) => match integer_id(ids.get(row)) {
            None if !ids.is_typed && looks_like_float(ids.get(row)) => {
                Some(float_id(ids.get(row)).map_err(|problem| Misfit { row, problem })?)
            }
            id => id,
        },
        Values::Lists(_) | Values::Missing => None,
    })
}

/// pandas writes the id 2 as `2.0` in a column with a blank. Other floats may have been rounded.
#[cold]
fn float_id(id: &str) -> Result<i128, String> {
    let whole = id
        .trim_end_matches('0')
        .strip_suffix('.')
        .and_then(integer_id);
    (whole.filter(|whole| whole.unsigned_abs() < 1 << f64::MANTISSA_DIGITS)).ok_or_else(|| {
        let id = quoted(id);
        format!("the id {id} looks like a float, and the nodes' ids are integers; write integers")
    })
}

/// The usual column of ids, which gets a loop of its own.
fn plain_int64(values: &Values) -> Option<&[[u8; 8]]> {
    match values {
        Values::Numbers(ids) if ids.dtype == Dtype::Int64 && ids.nulls.is_none() => {
            Some(ids.bytes.as_chunks().0)
        }
        _ => None,
    }
}

impl Conversion {
    /// Appends the rows to `out`. `label` names one of the columns in a message.
    pub fn apply(
        &self,
        columns: &[&Values],
        rows: usize,
        label: &dyn Fn(usize) -> String,
        out: &mut Vec<u8>,
    ) -> Result<(), Misfit> {
        let values = columns[0];
        match self {
            Self::Typed(typed) => return typed.apply(columns, rows, label, out),
            Self::Classes {
                dtype,
                numbers,
                fill,
            } => {
                return each_row(rows, |row| {
                    let cell = values.spell(row);
                    let class = match numbers.get(&*cell) {
                        Some(&number) => Number::Integer(number.into()),
                        None if cell.is_empty() || is_null(&cell) && !values.is_typed_text() => {
                            *fill
                        }
                        None => return Err(format!("{} is not among the classes", quoted(&cell))),
                    };
                    (dtype.append(class, out)).ok_or_else(|| {
                        format!("the class {class} is not a valid {dtype}; choose a wider type")
                    })
                });
            }
            Self::Mask(split) => {
                return each_row(rows, |row| {
                    out.push((split_index(&values.spell(row))? == Some(*split)).into());
                    Ok(())
                });
            }
            &Self::Numbers { first, count } => {
                let start = out.len();
                out.resize(start + 4 * rows, 0);
                let places = out[start..].as_chunks_mut::<4>().0.iter_mut();
                let number = |offset: Option<u64>| {
                    (offset.filter(|&offset| offset < count.into())).map_or(NO_NODE, |at| at as u32)
                };
                if let Some(ids) = plain_int64(values) {
                    for (place, id) in places.zip(ids) {
                        let offset = i64::from_le_bytes(*id).checked_sub(first);
                        *place = number(offset.map(|offset| offset as u64)).to_le_bytes();
                    }
                } else {
                    for (row, place) in places.enumerate() {
                        let offset =
                            integer_at(values, row)?.and_then(|id| id.checked_sub(first.into()));
                        *place =
                            number(offset.and_then(|offset| offset.try_into().ok())).to_le_bytes();
                    }
                }
            }
            Self::NullIds => out.extend((0..rows).map(|row| u8::from(values.is_null_id(row)))),
            Self::Keys(kind) => {
                let mut push = |key: &[u8]| {
                    out.extend_from_slice(&(key.len() as u16).to_le_bytes());
                    out.extend_from_slice(key);
                };
                match plain_int64(values) {
                    Some(ids) if *kind == IdKind::Int64 => ids.iter().for_each(|key| push(key)),
                    _ if kind.is_fixed() => {
                        for row in 0..rows {
                            let key = integer_at(values, row)?.and_then(|id| kind.fixed_key(id));
                            push(key.as_ref().map_or(&[], |key| key));
                        }
                    }
                    _ => (0..rows).for_each(|row| push(values.spell_id(row).as_bytes())),
                }
            }
        }
        Ok(())
    }
}

impl Typed {
    fn apply(
        &self,
        columns: &[&Values],
        rows: usize,
        label: &dyn Fn(usize) -> String,
        out: &mut Vec<u8>,
    ) -> Result<(), Misfit> {
        let convert = |index: usize, out: &mut Vec<u8>| {
            self.convert(columns[index], &self.shapes[index], rows, out)
                .map_err(|misfit| Misfit {
                    problem: misfit.problem.replacen(COLUMN, &label(index), 1),
                    ..misfit
                })
        };
        if columns.len() == 1 {
            return convert(0, out);
        }
        let sizes = self.shapes.iter().map(|shape| row_bytes(self.dtype, shape));
        let (stride, mut at) = (sizes.clone().sum(), out.len());
        out.resize(at + rows * stride, 0);
        let mut column = Vec::new();
        for (index, size) in sizes.enumerate() {
            column.clear();
            convert(index, &mut column)?;
            put_column(&column, size, &mut out[at..], stride);
            at += size;
        }
        Ok(())
    }

    fn convert(
        &self,
        values: &Values,
        shape: &[u64],
        rows: usize,
        out: &mut Vec<u8>,
    ) -> Result<(), Misfit> {
        let found: &[u64] = match values {
            Values::Numbers(numbers) => &numbers.row_shape,
            Values::Text(_) | Values::Lists(_) | Values::Missing => shape,
        };
        if found != shape {
            let problem = format!(
                "{COLUMN} has the shape {found:?} here and {shape:?} in its first rows; give every row as many values"
            );
            return Err(Misfit { row: 0, problem });
        }
        let width = row_bytes(Dtype::Uint8, shape);
        match values {
            Values::Numbers(numbers) if self.is_stored_as(numbers) => {
                out.extend_from_slice(&numbers.bytes);
                Ok(())
            }
            Values::Numbers(numbers) => each_row(rows, |row| {
                (row * width..(row + 1) * width)
                    .try_for_each(|at| self.append(self.in_unit(numbers.get(at))?, out))
            }),
            Values::Lists(_) => Err(Misfit {
                row: 0,
                problem: format!("{COLUMN} is a feature of lists, so it can be nothing else"),
            }),
            Values::Missing => each_row(rows, |_| {
                (0..width).try_for_each(|_| self.append(None, out))
            }),
            Values::Text(cells) if shape.is_empty() => {
                each_row(rows, |row| self.append_cell(cells.get(row), out))
            }
            Values::Text(cells) => each_row(rows, |row| {
                let items = match cells.get(row) {
                    cell if is_null(cell) => vec![cell; width],
                    cell => list_items(cell),
                };
                match items.len() {
                    found if found == width => {
                        (items.iter()).try_for_each(|item| self.append_cell(item, out))
                    }
                    found => Err(format!(
                        "{COLUMN} has {found} values here and {width} in other rows; give every row as many"
                    )),
                }
            }),
        }
    }

    fn is_stored_as(&self, numbers: &Numbers) -> bool {
        let looks_for_nan = self.is_time || self.fill.is_some() && self.dtype.is_float();
        numbers.dtype == self.dtype && numbers.nulls.is_none() && !looks_for_nan
    }

    #[inline(always)]
    fn in_unit(&self, number: Option<Number>) -> Result<Option<Number>, String> {
        let (Some(fraction), Some(Number::Integer(time))) = (self.in_seconds, number) else {
            return Ok(number);
        };
        match fraction == Fraction::Refused && time as i64 % SECOND != 0 {
            true => Err(format!(
                "{COLUMN} has a fraction of a second, and a spec with `stypes` keeps times in \
                 seconds, as RelBench's models read them; start it with time_unit = \"s\" to let \
                 the rows of one second see each other, or with time_unit = \"ns\""
            )),
            false => Ok(Some(Number::Integer(
                (time as i64).div_euclid(SECOND).into(),
            ))),
        }
    }

    #[inline(always)]
    fn append_cell(&self, cell: &str, out: &mut Vec<u8>) -> Result<(), String> {
        if is_null(cell) {
            let nan = (is_nan(cell) && self.dtype.is_float()).then_some(Number::Float(f64::NAN));
            return self.append(nan, out);
        }
        let number = self.in_unit(self.parse(cell))?;
        let appended = number.and_then(|number| self.append(Some(number), out).ok());
        appended.ok_or_else(|| match is_far_time(cell) {
            true => format!("in {COLUMN}, {} {FAR_TIME}", quoted(cell)),
            false => self.refusal(&quoted(cell), FOR_TEXT),
        })
    }

    #[inline(always)]
    fn append(&self, number: Option<Number>, out: &mut Vec<u8>) -> Result<(), String> {
        // NaN is a missing value too, unless it can be stored and nothing is to stand in for it.
        let keeps_nan = || self.fill.is_none() && self.dtype.is_float();
        let number = number.filter(|number| !number.is_nan() || keeps_nan());
        let number = number.or(self.fill).ok_or_else(|| {
            let how = match self.is_time {
                true => r#", as in time = "time" and columns.time = { column = "NAME", fill = 0 }"#,
                false => "",
            };
            format!("{COLUMN} is empty or null (or NaN); fill it in, or give a value with --fill (`fill` in a spec{how})")
        })?;
        match self.is_time && number.is_nan() {
            true => None,
            false => self.dtype.append(number, out),
        }
        .ok_or_else(|| self.refusal(&number.to_string(), ""))
    }

    fn refusal(&self, value: &str, remedy: &str) -> String {
        let wanted = match self.is_time || self.reads_timestamps {
            true => "time; write only numbers, or only dates as 2024-01-31 or 2024-01-31T23:59:00Z"
                .into(),
            false => format!("{}; {remedy}choose a wider type with --dtype", self.dtype),
        };
        format!("in {COLUMN}, {value} is not a valid {wanted}")
    }

    fn parse(&self, cell: &str) -> Option<Number> {
        if self.reads_timestamps {
            return timestamp(cell).map(|time| Number::Integer(time.into()));
        }
        let number = if self.dtype.is_float() {
            let float = match self.dtype {
                Dtype::Float32 => cell.parse::<f32>().map(f64::from),
                _ => cell.parse(),
            };
            let spells_infinity = || !cell.contains(|letter: char| letter.is_ascii_digit());
            (float
                .ok()
                .filter(|float| !float.is_infinite() || spells_infinity()))
            .map(Number::Float)
        } else {
            let digits = match cell.split_once('.') {
                Some((digits, decimals)) if decimals.bytes().all(|digit| digit == b'0') => digits,
                _ => cell,
            };
            // `numpy.savetxt` writes 3 as 3.000000000000000000e+00.
            let is_exact = |float: &f64| float.abs() < (1u64 << f64::MANTISSA_DIGITS) as f64;
            let float = || cell.parse().ok().filter(is_exact).map(Number::Float);
            digits.parse().ok().map(Number::Integer).or_else(float)
        };
        number.or_else(|| boolean(cell).map(|truth| Number::Integer(truth.into())))
    }
}

/// Stands in a message for the column's name. It comes before any text of the user's.
const COLUMN: &str = "{column}";
const FOR_TEXT: &str = "write plain numbers with a decimal point, pass --classes for labels, or ";

/// The keys that [`Conversion::Keys`] wrote, each with its
/// length before it and without.
pub fn converted_keys(mut bytes: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || {
        let length = usize::from(u16::from_le_bytes(*bytes.first_chunk()?));
        let framed = bytes.split_off(..2 + length)?;
        Some((framed, &framed[2..]))
    })
}
