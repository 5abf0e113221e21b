//! Converts later rows to the form of one stored column.

use hopfeed_store::frame::Stype;
use hopfeed_store::schema::Reading;
use hopfeed_store::{Dtype, MAX_ROW_BYTES, NewColumn, Number, integer_id, row_bytes};
use indexmap::IndexSet;

use super::target::{Target, Vocabularies};
use super::{Binding, Mode};
use crate::facts::list_items;
use crate::spec::Fraction;
use crate::typing::NO_CLASS;
use crate::{
    Conversion, Encoder, Feature, MAX_CLASS_BYTES, MAX_CLASSES, Misfit, Typed, Values, is_null,
    plain_category, quoted,
};

/// The fields that give a column its rows.
pub(super) enum Source {
    /// Those that it was built from.
    Remembered(Vec<usize>),
    /// They hold it as it is stored, but for their dtype.
    Stored(Vec<usize>),
    /// The constant of a table without features has none.
    Features(Stype, Vec<Option<usize>>),
}

impl Source {
    /// Each with whether it holds lists of any length.
    pub fn fields(&self) -> Vec<(usize, bool)> {
        match self {
            Self::Remembered(all) | Self::Stored(all) => {
                all.iter().map(|&at| (at, false)).collect()
            }
            Self::Features(stype, all) => {
                let has_lists = matches!(stype, Stype::Multicategorical | Stype::SequenceNumerical);
                all.iter().flatten().map(|&at| (at, has_lists)).collect()
            }
        }
    }
}

pub(super) struct ColumnReader<'a> {
    pub target: Target<'a>,
    vocabularies: &'a Vocabularies,
    /// `None` unless a table gives the column.
    pub count: Option<usize>,
    pub rows: Vec<u8>,
    values: Vec<u8>,
    new_classes: IndexSet<String>,
}

type Block<'b, 'v> = (&'b dyn Fn(usize) -> &'v Values, &'b Binding);

impl<'a> ColumnReader<'a> {
    pub fn new(target: Target<'a>, vocabularies: &'a Vocabularies) -> Self {
        Self {
            target,
            vocabularies,
            count: None,
            rows: Vec::new(),
            values: Vec::new(),
            new_classes: IndexSet::new(),
        }
    }

    pub fn bytes(&self) -> usize {
        self.rows.len() + self.values.len()
    }

    pub fn row(&self, index: usize) -> &[u8] {
        let width = self.target.row_bytes();
        &self.rows[index * width..][..width]
    }

    /// `rows` are some of its own, in the order in which they are stored.
    pub fn finish(&mut self, rows: Vec<u8>, mode: Mode) -> Result<NewColumn, (usize, String)> {
        Ok(NewColumn {
            forms: self.target.in_all_forms(rows, mode)?,
            values: std::mem::take(&mut self.values),
            classes: self.new_classes.iter().cloned().collect(),
        })
    }

    pub fn add(&mut self, source: &Source, rows: usize, block: Block) -> Result<(), Misfit> {
        *self.count.get_or_insert(0) += rows;
        let (entry, reading) = (self.target.entry, &self.target.schema.reading);
        let has_classes = !entry.class_names.is_empty()
            || matches!(reading, Reading::Labels | Reading::ListedLabels);
        match (source, reading) {
            (Source::Features(stype, fields), _) => {
                self.add_features((*stype, fields), rows, block)
            }
            (Source::Remembered(fields), &Reading::Split(split)) => Conversion::Mask(split).apply(
                &[block.0(fields[0])],
                rows,
                &|_| String::new(),
                &mut self.rows,
            ),
            (Source::Remembered(fields) | Source::Stored(fields), _) => match fields[..] {
                [field] if has_classes => self.add_classes(block.0(field), rows),
                _ => self.add_numbers(fields, rows, block),
            },
        }
    }

    fn add_numbers(
        &mut self,
        fields: &[usize],
        rows: usize,
        (values, binding): Block,
    ) -> Result<(), Misfit> {
        let (target, entry) = (self.target, self.target.entry);
        let columns = Vec::from_iter(fields.iter().map(|&field| values(field)));
        let refuse = |problem: String| Err(Misfit { row: 0, problem });
        let reads_timestamps = entry.is_timestamp || entry.is_seconds;
        let mut shapes = Vec::new();
        for (column, &field) in columns.iter().zip(fields) {
            shapes.push(match column {
                // A number does not say its unit.
                Values::Numbers(of) if of.is_timestamp != reads_timestamps && rows > 0 => {
                    let [found, stored] = [of.is_timestamp, reads_timestamps].map(|is_timestamp| {
                        if is_timestamp {
                            "timestamps"
                        } else {
                            "plain numbers"
                        }
                    });
                    let (label, name) = (binding.label(field), &entry.name);
                    return refuse(format!(
                        "{label} has {found}, and the store's {name:?} has {stored}"
                    ));
                }
                Values::Numbers(of) => of.row_shape.clone(),
                _ if fields.len() == 1 && target.width() != 1 => vec![target.width() as u64],
                Values::Text(cells) => {
                    let list = (0..rows)
                        .find_map(|row| cells.present(row))
                        .filter(|cell| cell.starts_with('['));
                    Vec::from_iter(list.map(|cell| list_items(cell).len() as u64))
                }
                _ => Vec::new(),
            });
        }
        let width: usize = shapes
            .iter()
            .map(|shape| row_bytes(Dtype::Uint8, shape))
            .sum();
        let is_transposed = matches!(&shapes[..], [shape] if shape.len() > 1 && entry.row_shape.len() > 1 && *shape != entry.row_shape);
        if width != target.width() || is_transposed {
            let (name, shape) = (&entry.name, &entry.row_shape);
            return refuse(format!(
                "the rows of {name:?} have the shape {shape:?} in the store, and {width} values here"
            ));
        }
        let fraction = match target.schema.reading {
            Reading::WholeSeconds => Fraction::Dropped,
            _ => Fraction::Refused,
        };
        let typed = Typed {
            dtype: entry.dtype,
            shapes,
            fill: target.fill(),
            reads_timestamps,
            is_time: target.is_time,
            in_seconds: entry.is_seconds.then_some(fraction),
        };
        let label = |index: usize| binding.label(fields[index]);
        Conversion::Typed(typed).apply(&columns, rows, &label, &mut self.rows)
    }

    /// A new label gets the next code.
    fn add_classes(&mut self, labels: &Values, rows: usize) -> Result<(), Misfit> {
        let (target, codes) = (self.target, self.vocabularies.of(self.target));
        let (name, known) = (&target.entry.name, &target.entry.class_names);
        if matches!(labels, Values::Numbers(of) if of.width() != 1 && rows > 0) {
            let problem = format!("{name:?} has one label a row, and these are lists");
            return Err(Misfit { row: 0, problem });
        }
        for row in 0..rows {
            let refuse = |problem: String| Misfit { row, problem };
            let cell = labels.spell(row);
            let is_missing = cell.is_empty() || is_null(&cell) && !labels.is_typed_text();
            // pandas makes floats of integers with a null.
            let is_plain = !labels.is_typed_text()
                && known
                    .first()
                    .is_some_and(|of| integer_id(plain_category(of)).is_some());
            let label = if is_plain {
                plain_category(&cell)
            } else {
                &cell
            };
            let is_meant = |&&code: &&i32| !labels.is_typed_text() || known[code as usize] == *cell;
            let class = match codes[0].get(&*cell).filter(is_meant).or_else(|| {
                codes[0]
                    .get(plain_category(&cell))
                    .filter(|_| !labels.is_typed_text())
            }) {
                Some(&code) => Number::Integer(code.into()),
                None if is_missing => target.fill().unwrap_or(NO_CLASS),
                None => {
                    let is_number = matches!(labels, Values::Numbers(_))
                        || target.schema.reading == Reading::Values
                            && !labels.is_typed_text()
                            && cell.parse::<f64>().is_ok();
                    let is_code = is_number
                        && !known.is_empty()
                        && known.iter().all(|of| of.parse::<f64>().is_err());
                    let problem = if is_code {
                        "is a number, and its classes are text; give the labels, and not their codes"
                    } else if target.schema.reading == Reading::ListedLabels {
                        "is not among the classes that its spec has listed"
                    } else if label.len() > MAX_CLASS_BYTES {
                        "is too long for a class"
                    } else {
                        ""
                    };
                    let code = known.len() + self.new_classes.insert_full(label.into()).0;
                    if !problem.is_empty() || code >= MAX_CLASSES {
                        let limit = format!("is over the limit of {MAX_CLASSES} classes");
                        let problem = if problem.is_empty() { &limit } else { problem };
                        return Err(refuse(format!("in {name:?}, {} {problem}", quoted(label))));
                    }
                    Number::Integer(code as i128)
                }
            };
            let dtype = target.entry.dtype;
            (dtype.append(class, &mut self.rows)).ok_or_else(|| {
                refuse(format!(
                    "in {name:?}, the class {class} is not a valid {dtype}"
                ))
            })?;
        }
        Ok(())
    }

    fn add_features(
        &mut self,
        (stype, fields): (Stype, &[Option<usize>]),
        rows: usize,
        (values, _): Block,
    ) -> Result<(), Misfit> {
        let (target, codes) = (self.target, self.vocabularies.of(self.target));
        let entries = target.entry.frame.iter().flat_map(|frame| &frame.features);
        let features = Vec::from_iter(entries.map(|entry| {
            Feature {
                name: entry.name.clone(),
                stype,
                separator: (target.features.and_then(|all| all.get(&entry.name)))
                    .and_then(|of| of.separator.clone()),
            }
        }));
        for (feature, field) in features.iter().zip(fields) {
            let schema = target.features.and_then(|all| all.get(&feature.name));
            if schema.is_some_and(|of| of.local_clock)
                && matches!(field.map(values), Some(Values::Numbers(of)) if of.is_zoned)
            {
                let problem = format!(
                    "the feature {} is stored by its local clock; give it without its time zone, as tz_localize(None) does",
                    quoted(&feature.name)
                );
                return Err(Misfit { row: 0, problem });
            }
        }
        let (value_bytes, mut encoder) = (
            target.column.values.as_ref().map(|of| of.dtype.size()),
            Encoder::default(),
        );
        for row in 0..rows {
            let first = self.values.len();
            if let Some(size) = value_bytes {
                self.rows.extend(((first / size) as u64).to_le_bytes());
            }
            for ((feature, field), codes) in features.iter().zip(fields).zip(&*codes) {
                let out = if value_bytes.is_some() {
                    &mut self.values
                } else {
                    &mut self.rows
                };
                let (start, code) = (out.len(), |name: &str| codes.get(name).copied());
                (encoder.encode(feature, (field.map(values), row), code, out)).map_err(
                    |problem| Misfit {
                        row,
                        problem: format!("the feature {} {problem}", quoted(&feature.name)),
                    },
                )?;
                if let Some(size) = value_bytes {
                    self.rows
                        .extend((((self.values.len() - start) / size) as u32).to_le_bytes());
                }
            }
            if self.values.len() - first > MAX_ROW_BYTES {
                let name = &target.entry.name;
                let problem =
                    format!("this row of {name:?} is over the limit of {MAX_ROW_BYTES} bytes");
                return Err(Misfit { row, problem });
            }
        }
        Ok(())
    }
}
