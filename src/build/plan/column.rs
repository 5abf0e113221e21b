//! Chooses each column's type, shape and conversion from what the survey found.

use std::sync::Arc;

use super::draft::{ColumnDraft, Source};
use super::{Draw, Mention, Pass};
use crate::build::input::{
    self, Conversion, Extract, Kind, Role, RowReader, Table, Typed, ValueFacts,
};
use crate::build::spec::{Classes, Reduction};
use crate::build::work::Budget;
use crate::build::{BuildError, Result};
use crate::store::{Dtype, Number, integer_id, row_bytes};

const NO_CLASS: Number = Number::Integer(-1);

pub struct ColumnPlan {
    pub name: String,
    pub dtype: Dtype,
    pub row_shape: Vec<u64>,
    pub origin: Origin,
    pub reduction: Reduction,
    pub class_names: Vec<String>,
    pub is_timestamp: bool,
    pub is_time: bool,
}

pub enum Origin {
    /// A row for each node or edge, in order.
    Rows(Extract),
    /// Rows that name their nodes. Without values, those nodes are true.
    Keyed {
        pass: Pass,
        values: Option<Extract>,
        fill: Option<Number>,
    },
    Drawn(Draw),
}

pub(super) struct Planner<'a> {
    pub tables: &'a [Table],
    pub budget: Budget,
    /// The node type, unless the columns are of edges.
    pub nodes: Option<usize>,
    /// The name of the ids in the type's own table.
    pub id_name: Option<&'a String>,
}

impl ColumnPlan {
    pub fn row_bytes(&self) -> usize {
        row_bytes(self.dtype, &self.row_shape)
    }

    pub fn extract(&self) -> Option<&Extract> {
        match &self.origin {
            Origin::Rows(extract) => Some(extract),
            _ => None,
        }
    }

    fn mask(name: &str, origin: Origin) -> Self {
        Self {
            name: name.into(),
            dtype: Dtype::Bool,
            row_shape: Vec::new(),
            origin,
            // A pair that is held out anywhere must not be trained on.
            reduction: if name == "train_mask" {
                Reduction::Min
            } else {
                Reduction::Max
            },
            class_names: Vec::new(),
            is_timestamp: false,
            is_time: false,
        }
    }
}

impl Planner<'_> {
    pub fn plan(&self, draft: &ColumnDraft) -> Result<ColumnPlan> {
        let (table, column, ids) = match &draft.source {
            Source::Drawn(draw) => {
                return Ok(ColumnPlan::mask(&draft.name, Origin::Drawn(draw.clone())));
            }
            Source::Members(table) => {
                return Ok(ColumnPlan::mask(&draft.name, self.members(*table)?));
            }
            &Source::Column { table, column, ids } => (table, column, ids),
        };
        let (spec, file) = (&draft.spec, &self.tables[table]);
        let refuse =
            |problem: String| BuildError::file(file.path(), format!("{:?} {problem}", draft.name));
        let (fields, facts) = (
            file.layout.columns[column].clone(),
            &file.value_facts[column],
        );
        let (mut plan, conversion) = interpret(draft, &fields, facts).map_err(refuse)?;
        if let Some(shape) = &spec.shape {
            if row_bytes(plan.dtype, shape) != plan.row_bytes() {
                return Err(refuse(format!(
                    "has rows of the shape {:?}, which cannot become {shape:?}",
                    plan.row_shape
                )));
            }
            plan.row_shape = shape.clone();
        }
        if draft.is_time && (plan.row_bytes() != plan.dtype.size() || !plan.class_names.is_empty())
        {
            return Err(refuse(
                "is no time; choose one column of numbers or timestamps".into(),
            ));
        }
        if let (Some(cell), Dtype::Float32, None) = (&facts.large, plan.dtype, spec.dtype) {
            let name = &draft.name;
            tracing::warn!(
                "{:?}: float32 keeps only 7 digits of {cell}; --dtype {name}=float64 keeps 15",
                file.path()
            );
        }
        plan.reduction = spec.reduce.unwrap_or(plan.reduction);

        let extract = Extract {
            table,
            fields,
            conversion,
        };
        self.try_doubtful_rows(&extract, facts)?;
        plan.origin = match ids {
            None => {
                self.check_has_no_ids(draft, file)?;
                Origin::Rows(extract)
            }
            Some(ids) => {
                super::check_rows(file, &draft.name, self.tables[ids].rows(), "ids")?;
                let is_mask = spec.split.is_some().then_some(Number::Integer(0));
                Origin::Keyed {
                    pass: self.pass(ids, &[table], plan.row_bytes()),
                    values: Some(extract),
                    fill: spec.fill.map(number).or(is_mask),
                }
            }
        };
        Ok(plan)
    }

    fn pass(&self, table: usize, others: &[usize], row_bytes: usize) -> Pass {
        let mention = Mention {
            table,
            field: self.tables[table].layout.ids[0],
            nodes: self.nodes.expect("only node columns have ids"),
        };
        Pass::new(self.budget, self.tables, vec![mention], others, row_bytes)
    }

    fn members(&self, table: usize) -> Result<Origin> {
        let file = &self.tables[table];
        if file.id_facts[0].dtype == Some(Dtype::Bool) {
            let typed = Typed {
                dtype: Dtype::Bool,
                shapes: vec![Vec::new()],
                fill: None,
                reads_timestamps: false,
                is_time: false,
            };
            let (fields, conversion) = (file.layout.ids.clone(), Conversion::Typed(typed));
            return Ok(Origin::Rows(Extract {
                table,
                fields,
                conversion,
            }));
        }
        if self.nodes.is_none() {
            return Err(BuildError::file(
                file.path(),
                "a split of edges is a boolean for each; save a mask",
            ));
        }
        Ok(Origin::Keyed {
            pass: self.pass(table, &[], 1),
            values: None,
            fill: Some(Number::Integer(0)),
        })
    }

    /// A bad cell is better found now than after the edges are sorted.
    fn try_doubtful_rows(&self, extract: &Extract, facts: &ValueFacts) -> Result<()> {
        let rows = [Kind::Blank, Kind::Word, Kind::Other].map(|kind| facts.first_row(kind));
        let rows: std::collections::BTreeSet<u64> = rows.into_iter().flatten().collect();
        (rows
            .into_iter()
            .filter(|_| self.tables[extract.table].is_text()))
        .try_for_each(|row| RowReader::new(self.tables, vec![extract.clone()], row, 1024).read(1))
    }

    /// Rows that name their nodes are seldom in the order of the nodes.
    fn check_has_no_ids(&self, draft: &ColumnDraft, file: &Table) -> Result<()> {
        let is_id = |name: &&String| Role::Id.is_usual(name) || Some(*name) == self.id_name;
        match file.layout.fields.names.iter().find(is_id) {
            Some(name) if draft.spec.file.is_some() && self.nodes.is_some() => {
                Err(BuildError::file(
                    file.path(),
                    format!(
                        "has the column {name:?}, so give {:?} the key id = {name:?}",
                        draft.name
                    ),
                ))
            }
            _ => Ok(()),
        }
    }
}

fn number(value: f64) -> Number {
    let float = Number::Float(value);
    float.whole().map_or(float, Number::Integer)
}

/// The plan's origin is left for the caller to set.
fn interpret(
    draft: &ColumnDraft,
    fields: &[usize],
    facts: &ValueFacts,
) -> std::result::Result<(ColumnPlan, Conversion), String> {
    let spec = &draft.spec;
    let mut plan = ColumnPlan::mask(
        &draft.name,
        Origin::Drawn(Draw {
            seed: 0,
            share: 0.0..0.0,
        }),
    );
    let mut shapes: Vec<Vec<u64>> = facts
        .shapes
        .iter()
        .map(|shape| shape.clone().unwrap_or_default())
        .collect();
    shapes.resize(fields.len(), Vec::new());
    let is_scalar = matches!(&shapes[..], [shape] if shape.is_empty());
    let class_names = class_names(draft, facts, is_scalar)?;
    if (spec.split.is_some() || class_names.is_some()) && !is_scalar {
        return Err("must come from one column of single values".into());
    }
    if let Some(split) = &spec.split {
        let index = input::split_index(split)?.ok_or("needs the split train, val or test")?;
        return Ok((plan, Conversion::Mask(index)));
    }

    let fill = spec.fill.map(number);
    let conversion = if let Some(names) = class_names {
        (plan.dtype, plan.reduction) = (spec.dtype.unwrap_or(Dtype::Int64), Reduction::First);
        let numbers = names
            .iter()
            .cloned()
            .zip(0..)
            .collect::<foldhash::HashMap<_, _>>();
        if numbers.len() < names.len() {
            return Err("lists a class twice".into());
        }
        plan.class_names = names;
        Conversion::Classes {
            dtype: plan.dtype,
            numbers: Arc::new(numbers),
            fill: fill.unwrap_or(NO_CLASS),
        }
    } else {
        plan.is_time = draft.is_time;
        plan.is_timestamp = is_scalar && facts.has(Kind::Timestamp);
        if plan.is_timestamp && facts.has(Kind::Typed) {
            return Err(
                "has timestamps in some files and numbers in others; write all alike".into(),
            );
        }
        plan.dtype = spec
            .dtype
            .unwrap_or_else(|| natural_dtype(facts, is_scalar, draft.is_time, fill));
        plan.row_shape = match &shapes[..] {
            [shape] => shape.clone(),
            _ => vec![
                shapes
                    .iter()
                    .map(|shape| shape.iter().product::<u64>())
                    .sum(),
            ],
        };
        if plan.is_time || plan.is_timestamp {
            plan.reduction = Reduction::Min;
        } else if plan.dtype != Dtype::Bool {
            plan.reduction = Reduction::Sum;
        }
        Conversion::Typed(Typed {
            dtype: plan.dtype,
            shapes,
            fill,
            reads_timestamps: plan.is_timestamp,
            is_time: plan.is_time,
        })
    };
    match fill {
        Some(fill)
            if plan.dtype.append(fill, &mut Vec::new()).is_none()
                || draft.is_time && fill.is_nan() =>
        {
            Err(format!(
                "cannot be filled with {fill}; choose a value of {}",
                plan.dtype
            ))
        }
        _ => Ok((plan, conversion)),
    }
}

/// Unasked, only words become classes. Anything else may be a number that was written oddly.
fn class_names(
    draft: &ColumnDraft,
    facts: &ValueFacts,
    is_scalar: bool,
) -> std::result::Result<Option<Vec<String>>, String> {
    use Kind::{Float, Integer, Other, Timestamp, Typed, Word};
    let has_only_words = facts.has(Word)
        && ![Typed, Integer, Float, Timestamp, Other]
            .iter()
            .any(|&kind| facts.has(kind));
    match &draft.spec.classes {
        Some(Classes::Named(names)) => return Ok(Some(names.clone())),
        Some(Classes::Wanted(true)) => {}
        None if has_only_words && is_scalar && !draft.is_time && draft.spec.split.is_none() => {}
        _ => return Ok(None),
    }
    facts.check_labels()?;
    let mut names: Vec<String> = facts.labels.iter().cloned().collect();
    if names.iter().all(|name| integer_id(name).is_some()) {
        names.sort_by_key(|name| integer_id(name));
    }
    Ok(Some(names))
}

fn natural_dtype(
    facts: &ValueFacts,
    is_scalar: bool,
    is_time: bool,
    fill: Option<Number>,
) -> Dtype {
    let mut dtypes = facts.dtypes.clone();
    let has_fraction = fill.is_some_and(|fill| fill.whole().is_none());
    if facts.has(Kind::Timestamp) && is_scalar {
        return Dtype::Int64;
    }
    if facts.has(Kind::Float)
        || facts.has(Kind::Word)
        || facts.has(Kind::Other)
        || has_fraction && dtypes.is_empty()
    {
        // Models want float32 features, but a lone column of large values is a time or an amount.
        let is_wide = is_time || is_scalar && facts.large.is_some();
        dtypes.insert(if is_wide {
            Dtype::Float64
        } else {
            Dtype::Float32
        });
    } else if facts.has(Kind::Integer) {
        dtypes.insert(Dtype::Int64);
    } else if facts.has(Kind::Bool) {
        dtypes.insert(Dtype::Bool);
    }
    match dtypes.last() {
        Some(&only) if dtypes.len() == 1 => only,
        Some(widest) if !widest.is_float() => Dtype::Int64,
        Some(Dtype::Float64) => Dtype::Float64,
        Some(_) if is_scalar => Dtype::Float64,
        _ => Dtype::Float32,
    }
}
