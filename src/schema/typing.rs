//! Chooses what a column's values are, from its spec and from the facts about them.

use std::sync::Arc;

use foldhash::HashMap;
use hopfeed_store::frame::embedded_feature;
use hopfeed_store::{Dtype, Number, integer_id, row_bytes};

use crate::spec::{Classes, ColumnSpec, Inference};
use crate::{
    Conversion, Kind, MAX_CLASS_BYTES, MAX_CLASSES, Typed, ValueFacts, is_word, split_index,
    split_of_mask,
};

pub(crate) const NO_CLASS: Number = Number::Integer(-1);

pub struct NamedColumn<'a> {
    pub name: &'a str,
    pub spec: &'a ColumnSpec,
    pub is_time: bool,
}

pub struct Typing {
    pub dtype: Dtype,
    pub row_shape: Vec<u64>,
    pub class_names: Vec<String>,
    /// Its values are nanoseconds since 1970, or else seconds.
    pub is_timestamp: bool,
    pub is_seconds: bool,
    pub conversion: Conversion,
}

impl Typing {
    /// An error completes a sentence that starts with the column's name.
    pub fn choose(column: &NamedColumn, fields: usize, facts: &ValueFacts) -> Result<Self, String> {
        let holds_labels = facts.has(Kind::Word)
            || matches!(
                column.spec.classes,
                Some(Classes::Wanted(true) | Classes::Named(_))
            );
        if embedded_feature(column.name).is_some() && (holds_labels || facts.has(Kind::Timestamp)) {
            return Err("holds text or times, and an embedding is numbers; for text, choose the stype text_embedded".into());
        }
        // A label such as `(1)` is no list.
        let has_shapes = !(holds_labels && facts.has(Kind::List));
        let known = |field: usize| facts.shapes.get(field).filter(|_| has_shapes)?.clone();
        let shapes: Vec<Vec<u64>> = (0..fields)
            .map(|field| known(field).unwrap_or_default())
            .collect();
        let is_scalar = matches!(&shapes[..], [shape] if shape.is_empty());
        let mut typing = match (&column.spec.split, class_names(column, facts, is_scalar)?) {
            (None, None) => Self::of_numbers(column, facts, shapes, is_scalar)?,
            _ if !is_scalar => return Err("must come from one column of single values".into()),
            (None, Some(names)) => Self::of_classes(column, names)?,
            (Some(split), _) => {
                let index = split_index(split)?.ok_or("needs the split train, val or test")?;
                Self::scalar(Dtype::Bool, Conversion::Mask(index))
            }
        };
        let (dtype, found) = (typing.dtype, &typing.row_shape);
        if let Some(shape) = &column.spec.shape {
            if row_bytes(dtype, shape) != row_bytes(dtype, found) {
                return Err(format!(
                    "has rows of the shape {found:?}, which cannot become {shape:?}"
                ));
            }
            typing.row_shape = shape.clone();
        }
        let is_one_number =
            row_bytes(dtype, &typing.row_shape) == dtype.size() && typing.class_names.is_empty();
        let fits = |fill: Number| {
            dtype.append(fill, &mut Vec::new()).is_some() && !(column.is_time && fill.is_nan())
        };
        match column.spec.fill_value() {
            Some(fill) if !fits(fill) => Err(format!(
                "cannot be filled with {fill}; choose a value of {dtype}"
            )),
            _ if column.is_time && !is_one_number => {
                Err("is no time; choose one column of numbers or timestamps".into())
            }
            _ => Ok(typing),
        }
    }

    fn scalar(dtype: Dtype, conversion: Conversion) -> Self {
        Self {
            dtype,
            row_shape: Vec::new(),
            class_names: Vec::new(),
            is_timestamp: false,
            is_seconds: false,
            conversion,
        }
    }

    fn of_classes(column: &NamedColumn, class_names: Vec<String>) -> Result<Self, String> {
        let numbers: HashMap<_, _> = class_names.iter().cloned().zip(0..).collect();
        if numbers.len() < class_names.len() {
            return Err("lists a class twice".into());
        }
        let (dtype, fill) = (
            column.spec.dtype.unwrap_or(Dtype::Int64),
            column.spec.fill_value().unwrap_or(NO_CLASS),
        );
        let numbers = Arc::new(numbers);
        Ok(Self {
            class_names,
            ..Self::scalar(
                dtype,
                Conversion::Classes {
                    dtype,
                    numbers,
                    fill,
                },
            )
        })
    }

    fn of_numbers(
        column: &NamedColumn,
        facts: &ValueFacts,
        shapes: Vec<Vec<u64>>,
        is_scalar: bool,
    ) -> Result<Self, String> {
        let is_timestamp = is_scalar && facts.has(Kind::Timestamp);
        if is_timestamp && facts.has(Kind::Typed) {
            return Err(
                "has timestamps in some files and numbers in others; write all alike".into(),
            );
        }
        let natural = || match is_timestamp {
            true => Dtype::Int64,
            false => match natural_dtype(column, facts, is_scalar) {
                // As integers, a mask would be taken for a list of the nodes 0 and 1.
                dtype if !dtype.is_float() && split_of_mask(column.name).is_some() => Dtype::Bool,
                dtype => dtype,
            },
        };
        let dtype = column.spec.dtype.unwrap_or_else(natural);
        let row_shape = match &shapes[..] {
            [shape] => shape.clone(),
            _ => vec![
                shapes
                    .iter()
                    .map(|shape| row_bytes(Dtype::Uint8, shape) as u64)
                    .sum(),
            ],
        };
        let in_seconds = column.spec.in_seconds.filter(|_| is_timestamp);
        let typed = Typed {
            dtype,
            shapes,
            fill: column
                .spec
                .fill_value()
                .or(has_ogb_gaps(column, facts).then_some(Number::Float(f64::NAN))),
            reads_timestamps: is_timestamp,
            is_time: column.is_time,
            in_seconds,
        };
        Ok(Self {
            row_shape,
            is_timestamp: is_timestamp && in_seconds.is_none(),
            is_seconds: in_seconds.is_some(),
            ..Self::scalar(dtype, Conversion::Typed(typed))
        })
    }
}

/// Whether a column holds labels where its spec does not say.
fn looks_like_labels(column: &NamedColumn, facts: &ValueFacts) -> Result<bool, String> {
    use Kind::{Float, Integer, List, Nan, Null, Other, Timestamp, Typed, Word};
    let has_any = |kinds: &[Kind]| kinds.iter().any(|&kind| facts.has(kind));
    if facts.is_typed_text && column.spec.dtype.is_none() && !has_any(&[Typed, List, Timestamp]) {
        if facts.has(Float) && !facts.has(Word) {
            return Err(
                "holds numbers as strings; give it a type with --dtype, or pass --classes \
                        if they are labels (`dtype` or `classes` in a spec)"
                    .into(),
            );
        }
        return Ok(has_any(&[Word, Integer, Other, Null, Nan]));
    }
    // What has digits may be a number that was written oddly, such as `0,5` or `5 kg`.
    let odd = || facts.labels.iter().filter(|label| !is_word(label));
    let words = facts.labels.len() - odd().count();
    let without_letters = odd().filter(|label| !label.contains(char::is_alphabetic));
    Ok(facts.has(Word)
        && !has_any(&[Typed, Integer, Float, Timestamp, List])
        && words >= odd().count()
        && words > without_letters.count())
}

fn class_names(
    column: &NamedColumn,
    facts: &ValueFacts,
    is_scalar: bool,
) -> Result<Option<Vec<String>>, String> {
    let may_be_labels = is_scalar && !column.is_time && column.spec.split.is_none();
    match &column.spec.classes {
        Some(Classes::Named(names)) => return Ok(Some(names.clone())),
        Some(Classes::Wanted(true)) => {}
        None if may_be_labels && looks_like_labels(column, facts)? => {}
        _ => return Ok(None),
    }
    if facts.has_long_label || facts.labels.len() > MAX_CLASSES {
        return Err(format!(
            "is over the limit of {MAX_CLASSES} classes of {MAX_CLASS_BYTES} bytes; number or \
             embed such text first"
        ));
    }
    let mut names: Vec<String> = facts.labels.iter().cloned().collect();
    let mut spellings = HashMap::default();
    for name in &names {
        let letters = name.trim_end_matches(['.', ' ']).to_lowercase();
        if let Some(twin) = spellings.insert(letters, name) {
            tracing::warn!(
                "{twin:?} and {name:?} are two classes of {:?}; if they are one, spell them alike",
                column.name
            );
            break;
        }
    }
    if names.iter().all(|name| integer_id(name).is_some()) {
        names.sort_by_key(|name| integer_id(name));
    }
    Ok(Some(names))
}

/// OGB's loader reads with pandas, to which every missing value is NaN.
fn has_ogb_gaps(column: &NamedColumn, facts: &ValueFacts) -> bool {
    let has_gaps = [Kind::Blank, Kind::Null, Kind::Nan]
        .iter()
        .any(|&kind| facts.has(kind));
    has_gaps && column.spec.inference != Inference::Exact && column.spec.fill.is_none()
}

fn natural_dtype(column: &NamedColumn, facts: &ValueFacts, is_scalar: bool) -> Dtype {
    let (mut dtypes, inference) = (facts.dtypes.clone(), column.spec.inference);
    let fills_with_fraction = column
        .spec
        .fill_value()
        .is_some_and(|fill| fill.whole().is_none());
    let are_classes = inference == Inference::OgbLabels && !facts.has_fraction;
    let has_floats = facts.has(Kind::Float) && !are_classes
        || facts.has(Kind::Word)
        || facts.has(Kind::Other) && !facts.has(Kind::List)
        || facts.has(Kind::Nan) && column.spec.fill.is_none()
        || has_ogb_gaps(column, facts);
    if has_floats || fills_with_fraction && dtypes.is_empty() {
        // Models want float32 features, but a lone column may be a time or an amount.
        let is_rounded =
            facts.large.is_some() || facts.needs_float64 && inference == Inference::Exact;
        let is_wide = column.is_time || is_scalar && is_rounded;
        dtypes.insert(if is_wide {
            Dtype::Float64
        } else {
            Dtype::Float32
        });
    } else if facts.has(Kind::Integer) || facts.has(Kind::Float) {
        dtypes.insert(Dtype::Int64);
    } else if facts.has(Kind::Bool) {
        dtypes.insert(Dtype::Bool);
    }
    let dtype = match dtypes.last() {
        Some(&only) if dtypes.len() == 1 => only,
        Some(widest) if !widest.is_float() => Dtype::Int64,
        Some(&widest) if widest == Dtype::Float64 || is_scalar => Dtype::Float64,
        _ => Dtype::Float32,
    };
    let has_wide_integers =
        (facts.dtypes.iter()).any(|dtype| !dtype.is_float() && dtype.size() >= 4);
    let at_risk = facts
        .large
        .as_deref()
        .or(has_wide_integers.then_some("its integers"));
    if let (Dtype::Float32, Some(values)) = (dtype, at_risk) {
        let name = column.name;
        tracing::warn!(
            "{name:?}: float32 keeps only 7 digits of {values}; --dtype {name}=float64 keeps 15"
        );
    }
    dtype
}
