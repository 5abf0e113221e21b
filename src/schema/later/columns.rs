//! Converts later rows to the form of one stored column.

use std::sync::{Arc, LazyLock, Mutex};

use foldhash::HashMap;
use hopfeed_store::frame::{Statistics, Stype};
use hopfeed_store::manifest::ColumnEntry;
use hopfeed_store::quantization::FloatReader;
use hopfeed_store::schema::{ColumnSchema, FeatureSchema, Reading, Schema};
use hopfeed_store::{
    Column, Dtype, MAX_ROW_BYTES, NewColumn, Number, Store, integer_id, locked, row_bytes,
};
use indexmap::IndexSet;

use super::{Binding, Mode, Owner};
use crate::facts::list_items;
use crate::spec::Fraction;
use crate::typing::NO_CLASS;
use crate::{
    Conversion, EdgeColumn, Encoder, Feature, MAX_CLASS_BYTES, MAX_CLASSES, Misfit, Typed, Values,
    is_null, plain_category, quoted, split_of_mask,
};

/// A column's type, and its index there.
type Place = (Owner, usize);
type Codes = HashMap<String, i32>;

/// The codes of a store's classes and categories. A server keeps them, since listing them can take
/// longer than a request.
#[derive(Debug, Default)]
pub struct Vocabularies(Mutex<HashMap<Place, Arc<[Codes]>>>);

impl Vocabularies {
    /// One for each feature of a frame, or one for the classes of another column.
    fn of(&self, target: Target) -> Arc<[Codes]> {
        let codes = |names: &[String]| names.iter().cloned().zip(0..).collect();
        let list = || match &target.entry.frame {
            None => {
                // An exact name comes last, so that it wins over what another would be in CSV.
                let names = &target.entry.class_names;
                let plain = names
                    .iter()
                    .map(|name| plain_category(name).to_owned())
                    .zip(0..);
                [plain.chain(names.iter().cloned().zip(0..)).collect()].into()
            }
            Some(frame) => (frame.features.iter())
                .map(|feature| match &feature.statistics {
                    Some(Statistics::Categories { names, .. }) => codes(names),
                    _ => Codes::default(),
                })
                .collect(),
        };
        locked(&self.0)
            .entry(target.place)
            .or_insert_with(list)
            .clone()
    }
}

/// A stored column, with all that says how to make its rows.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    place: Place,
    pub column: &'a Arc<Column>,
    pub entry: &'a ColumnEntry,
    pub schema: &'a ColumnSchema,
    features: Option<&'a std::collections::BTreeMap<String, FeatureSchema>>,
    pub is_time: bool,
}

impl<'a> Target<'a> {
    pub fn all(
        (store, schema): (&'a Store, &'a Schema),
        owner: Owner,
    ) -> impl Iterator<Item = Self> {
        static UNDER_OWN_NAME: LazyLock<ColumnSchema> = LazyLock::new(Default::default);
        let (columns, entries, time) = match owner {
            Owner::Nodes(at) => {
                let entry = &store.manifest.node_types[at];
                (&store.node_types[at].columns, &entry.columns, &entry.time)
            }
            Owner::Edges(at) => {
                let entry = &store.manifest.edge_types[at];
                (&store.edge_types[at].columns, &entry.columns, &entry.time)
            }
        };
        let table = owner.table(store, schema);
        let features = schema.nodes.get(owner.name(store)).map(|of| &of.features);
        (columns.iter().zip(entries).enumerate()).map(move |(index, (column, entry))| Self {
            place: (owner, index),
            column,
            entry,
            schema: (table.and_then(|of| of.columns.get(&entry.name))).unwrap_or(&UNDER_OWN_NAME),
            features,
            is_time: time.as_ref() == Some(&entry.name),
        })
    }

    /// Of a row before it is quantized.
    pub fn row_bytes(self) -> usize {
        row_bytes(self.entry.dtype, &self.entry.row_shape)
    }

    pub fn width(self) -> usize {
        row_bytes(Dtype::Uint8, &self.entry.row_shape)
    }

    pub fn of_edges(self) -> EdgeColumn<'a> {
        let stated = self.schema.reduce.as_deref();
        EdgeColumn {
            name: &self.entry.name,
            dtype: self.entry.dtype,
            is_time: self.is_time,
            has_classes: !self.entry.class_names.is_empty(),
            reduction: stated.and_then(|name| clap::ValueEnum::from_str(name, false).ok()),
        }
    }

    fn fill(self) -> Option<Number> {
        let float = Number::Float(self.schema.fill?.0);
        Some(float.whole().map_or(float, Number::Integer))
    }

    /// For a node whose table leaves the column out: no label, and in no split.
    pub fn push_missing_row(self, out: &mut Vec<u8>) {
        let dtype = self.entry.dtype;
        let marks = [Number::Float(f64::NAN), NO_CLASS, Number::Integer(0)];
        let is_label = dtype != Dtype::Bool;
        let mut marks = self.fill().filter(|_| is_label).into_iter().chain(marks);
        let mut value = Vec::new();
        marks.find_map(|mark| dtype.append(mark, &mut value));
        out.extend(value.repeat(self.width()));
    }

    /// The error is a row that does not fit a quantized form. A request does without such a copy,
    /// which is then empty, since an outlier is just what it may ask about.
    pub fn in_all_forms(self, rows: Vec<u8>, mode: Mode) -> Result<Vec<Vec<u8>>, (usize, String)> {
        let mut forms = Vec::new();
        for codec in self.column.forms().filter_map(|form| form.codec.as_ref()) {
            let mut reader = FloatReader::new(self.entry.dtype, codec.width);
            // They are words, so that floats are aligned.
            let words = |bytes: usize| vec![0u64; bytes.div_ceil(8)];
            let (mut wide, mut narrow) = (words(self.row_bytes()), words(codec.record_bytes()));
            let wide = &mut bytemuck::cast_slice_mut(&mut wide)[..self.row_bytes()];
            let record = &mut bytemuck::cast_slice_mut(&mut narrow)[..codec.record_bytes()];
            let mut records = Vec::new();
            for (index, row) in rows.chunks_exact(wide.len()).enumerate() {
                wide.copy_from_slice(row);
                if codec
                    .encode_later_record(reader.read(wide), record)
                    .is_none()
                    || !reader.all_fit
                {
                    if mode == Mode::Request && self.column.codec.is_none() {
                        records.clear();
                        break;
                    }
                    let (name, dtype) = (&self.entry.name, codec.quantization);
                    let remedy = match codec.levels {
                        Some(_) => {
                            "its levels are those of the rows that it was made from, so keep a copy in int8 instead"
                        }
                        None => dtype.remedy(),
                    };
                    return Err((
                        index,
                        format!("a value of {name:?} does not fit its copy in {dtype}; {remedy}"),
                    ));
                }
                records.extend_from_slice(record);
            }
            forms.push(records);
        }
        if self.column.codec.is_none() {
            forms.insert(0, rows);
        }
        Ok(forms)
    }
}

/// Refuses a row that is in two splits. Folds are compared one by one, and a single mask with each.
pub(super) fn check_disjoint<'a>(
    targets: impl Iterator<Item = Target<'a>>,
    columns: &[NewColumn],
) -> Result<(), (usize, String)> {
    let mut masks = Vec::<(Target, Vec<bool>)>::new();
    for (target, new) in targets.zip(columns) {
        let (name, width) = (&target.entry.name, target.width());
        if split_of_mask(name).is_none() || width == 0 || target.column.codec.is_some() {
            continue;
        }
        let own = Vec::from_iter(
            target
                .of_edges()
                .numbers(&new.forms[0])
                .map(|flag| flag.float() != 0.0),
        );
        for (other, theirs) in &masks {
            let (rival, their_width) = (&other.entry.name, other.width());
            let is_comparable = width == their_width || width.min(their_width) == 1;
            let is_in_both = |row: &usize| {
                (0..width.max(their_width)).any(|fold| {
                    own[row * width + fold % width]
                        && theirs[row * their_width + fold % their_width]
                })
            };
            if is_comparable
                && split_of_mask(rival) != split_of_mask(name)
                && let Some(row) = (0..own.len() / width).find(is_in_both)
            {
                return Err((
                    row,
                    format!(
                        "the row would be in both {rival:?} and {name:?}; keep it in one split"
                    ),
                ));
            }
        }
        masks.push((target, own));
    }
    Ok(())
}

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
