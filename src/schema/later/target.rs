//! A stored column as the target of later rows: its codes, its forms, and what its rows must keep to.

use std::sync::{Arc, LazyLock, Mutex};

use foldhash::HashMap;
use hopfeed_store::frame::Statistics;
use hopfeed_store::manifest::ColumnEntry;
use hopfeed_store::quantization::FloatReader;
use hopfeed_store::schema::{ColumnSchema, FeatureSchema, Schema};
use hopfeed_store::{Column, Dtype, NewColumn, Number, Store, locked, row_bytes};

use super::{Mode, Owner};
use crate::typing::NO_CLASS;
use crate::{EdgeColumn, are_rival_masks, plain_category, rows_in_both, split_of_mask};

/// A column's type, and its index there.
type Place = (Owner, usize);
pub(super) type Codes = HashMap<String, i32>;

/// The codes of a store's classes and categories. A server keeps them, since listing them can take
/// longer than a request.
#[derive(Debug, Default)]
pub struct Vocabularies(Mutex<HashMap<Place, Arc<[Codes]>>>);

impl Vocabularies {
    /// One for each feature of a frame, or one for the classes of another column.
    pub(super) fn of(&self, target: Target) -> Arc<[Codes]> {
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
    pub features: Option<&'a std::collections::BTreeMap<String, FeatureSchema>>,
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

    pub fn fill(self) -> Option<Number> {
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

/// Refuses a row that is in two splits.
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
            if are_rival_masks((name, width), (rival, their_width))
                && let Some(row) = rows_in_both((&own, width), (theirs, their_width)).next()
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
