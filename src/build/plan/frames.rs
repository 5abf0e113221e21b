//! Plans a table's features: the stored column of each, and the rows that they are fitted on.

use std::path::Path;

use hopfeed_schema::{CALENDAR_PARTS, Feature, MAX_CLASSES, SECOND};
use hopfeed_store::frame::Stype;
use hopfeed_store::ragged::START_WORDS;
use hopfeed_store::{Dtype, Number, row_bytes};

use super::limits::require;
use super::{ColumnPlan, Pass, time_column};
use crate::input::{ColumnRequest, Extract, InputTable, Purpose, Request};
use crate::spec::{Categories, FeatureSpec, FitUntil, NodeSpec, Spec};
use crate::work::Budget;
use crate::{BuildError, Result};

/// RelBench gives a table without features this one, which is 1 in every row.
const CONSTANT: &str = "__const__";
/// What a reader takes for a cell, and how much larger than its file a table is, at a guess.
const BYTES_FOR_CELL: u64 = 32;
const EXPANSION: u64 = 4;

pub(super) struct FeatureDraft {
    pub name: String,
    pub spec: FeatureSpec,
    /// Among the table's requested columns. `None` for the constant.
    pub column: Option<usize>,
}

/// The features of one table, apart from its embeddings, which are columns like any other.
pub struct FramePlan {
    pub table: usize,
    pub pass: Pass,
    /// Those of one stored column follow one another.
    pub features: Vec<FeaturePlan>,
    pub cutoff: Option<Cutoff>,
}

pub struct FeaturePlan {
    pub feature: Feature,
    /// `None` for the constant.
    pub field: Option<usize>,
    pub vocabulary: Option<Categories>,
    pub max_categories: Option<usize>,
}

/// Rows with a later time are not fitted.
pub struct Cutoff {
    pub times: Extract,
    pub dtype: Dtype,
    pub last: Number,
}

/// A stored column of a frame.
pub struct FrameColumn<'a> {
    pub name: String,
    pub stype: Stype,
    /// The place of its first feature in the frame.
    pub first: usize,
    pub features: &'a [FeaturePlan],
}

/// Adds the columns of the features to the request of their table.
pub(super) fn draft(nodes: &NodeSpec, request: &mut Request) -> Result<Vec<FeatureDraft>> {
    let mut drafts = Vec::new();
    for (name, spec) in nodes.features() {
        check(name, spec)?;
        if spec.stype == Stype::Embedding {
            continue;
        }
        drafts.push(FeatureDraft {
            name: name.clone(),
            spec: spec.clone(),
            column: Some(request.columns.len()),
        });
        request.columns.push(ColumnRequest {
            selection: Some(spec.selection(name)),
            purpose: match spec.stype {
                Stype::Multicategorical | Stype::SequenceNumerical => Purpose::Lists,
                _ => Purpose::Feature,
            },
        });
    }
    if nodes.stypes.as_ref().is_some_and(|all| all.is_empty()) {
        drafts.push(FeatureDraft {
            name: CONSTANT.into(),
            spec: FeatureSpec::of(Stype::Numerical),
            column: None,
        });
    }
    Ok(drafts)
}

fn check(name: &str, spec: &FeatureSpec) -> Result<()> {
    let has_items = matches!(
        spec.stype,
        Stype::Multicategorical | Stype::SequenceNumerical
    );
    let count = match &spec.categories {
        Some(Categories::Codes(count)) => Some(*count),
        Some(Categories::Named(names)) => Some(names.len()),
        None => spec.max_categories,
    };
    let has_column = matches!(spec.stype, Stype::Embedding | Stype::TextEmbedded);
    let problem = match &spec.categories {
        _ if has_column && name.contains('/') => {
            "cannot have a `/` in its name; rename it, and give the old name as `column`".into()
        }
        _ if spec.separator.is_some() && !has_items => "cannot have a `separator`".into(),
        _ if spec.separator.as_deref() == Some("") => "has an empty `separator`".into(),
        _ if count.is_some() && !spec.stype.has_categories() => "has no categories".into(),
        _ if count > Some(MAX_CLASSES) => format!("is over the limit of {MAX_CLASSES} categories"),
        Some(_) if spec.max_categories.is_some() => {
            "has both `categories` and `max_categories`; give one".into()
        }
        Some(Categories::Named(names))
            if foldhash::HashSet::from_iter(names).len() < names.len() =>
        {
            "lists a category twice".into()
        }
        _ => return Ok(()),
    };
    let stype = spec.stype;
    Err(BuildError::invalid(format!(
        "the {stype} feature {name:?} {problem}"
    )))
}

impl FramePlan {
    /// `columns` are the other columns of the node type.
    pub(super) fn new(
        (table, drafts): (usize, &[FeatureDraft]),
        (columns, fit_until): (&[ColumnPlan], Option<FitUntil>),
        tables: &[InputTable],
        budget: Budget,
    ) -> Result<Self> {
        let file = &tables[table];
        let features = drafts.iter().map(|draft| FeaturePlan::new(draft, file));
        let time = time_column(columns).map(|at| &columns[at]);
        let fit_until = fit_until.filter(|_| file.rows() > 0);
        let cutoff = (time.zip(fit_until)).map(|(time, last)| Cutoff::new(time, last, file.path()));
        let cutoff = cutoff.transpose()?;
        let mut row_bytes = BYTES_FOR_CELL * drafts.len() as u64;
        if drafts.iter().any(|draft| draft.spec.stype.is_ragged()) {
            row_bytes += (file.feature_bytes).max(EXPANSION * file.bytes / file.rows().max(1));
        }
        let read = [Some(table), cutoff.as_ref().map(|of| of.times.table)];
        let read = Vec::from_iter(read.into_iter().flatten());
        Ok(Self {
            table,
            pass: Pass::new(budget, tables, Vec::new(), &read, row_bytes as usize),
            features: features.collect::<Result<_>>()?,
            cutoff,
        })
    }

    pub fn columns(&self) -> impl Iterator<Item = FrameColumn<'_>> {
        let share_column = |one: &FeaturePlan, next: &FeaturePlan| {
            one.feature.stype == next.feature.stype && one.feature.stype != Stype::TextEmbedded
        };
        let mut end = 0;
        self.features.chunk_by(share_column).map(move |features| {
            let Feature { name, stype, .. } = &features[0].feature;
            end += features.len();
            FrameColumn {
                name: stype.column_name(name),
                stype: *stype,
                first: end - features.len(),
                features,
            }
        })
    }
}

impl FrameColumn<'_> {
    /// The dtype and the shape of its rows, which are spans if it is ragged.
    pub fn form(&self) -> (Dtype, Vec<u64>) {
        let count = self.features.len() as u64;
        match self.stype {
            stype if stype.is_ragged() => (Dtype::Uint32, vec![START_WORDS as u64 + count]),
            Stype::Timestamp => (Dtype::Int16, vec![count, CALENDAR_PARTS as u64]),
            _ => (self.value_dtype(), vec![count]),
        }
    }

    pub fn value_dtype(&self) -> Dtype {
        match self.stype {
            Stype::Categorical | Stype::Multicategorical => Dtype::Int32,
            Stype::Timestamp => Dtype::Int16,
            Stype::TextEmbedded => Dtype::Uint8,
            Stype::Numerical | Stype::SequenceNumerical | Stype::Embedding => Dtype::Float32,
        }
    }

    pub fn row_bytes(&self) -> usize {
        let (dtype, shape) = self.form();
        row_bytes(dtype, &shape)
    }
}

impl FeaturePlan {
    fn new(FeatureDraft { name, spec, column }: &FeatureDraft, file: &InputTable) -> Result<Self> {
        let field = |column: usize| match file.layout.columns[column][..] {
            [field] => Ok(field),
            _ => Err(BuildError::file(
                file.path(),
                format!("the feature {name:?} comes from one column, unless it is an embedding"),
            )),
        };
        Ok(Self {
            feature: Feature {
                name: name.clone(),
                stype: spec.stype,
                separator: spec.separator.clone(),
            },
            field: column.map(field).transpose()?,
            vocabulary: spec.categories.clone(),
            max_categories: spec.max_categories,
        })
    }
}

impl Cutoff {
    fn new(time: &ColumnPlan, fit_until: FitUntil, table: &Path) -> Result<Self> {
        let refuse = |problem: &str| Err(BuildError::file(table, format!("`fit_until` {problem}")));
        let last = match (fit_until, time.is_timestamp || time.is_seconds) {
            (FitUntil::Timestamp(last), true) => Number::Integer(match time.is_seconds {
                true => last.div_euclid(SECOND).into(),
                false => last.into(),
            }),
            (FitUntil::Number(last), false) => last,
            (_, true) => return refuse("is a number, and the times are timestamps; write a date"),
            (_, false) => return refuse("is a date, and the times are numbers; write a number"),
        };
        match time.extract() {
            None => refuse("needs times that go row by row with their table, and not by `id`"),
            Some(times) => Ok(Self {
                times: times.clone(),
                dtype: time.dtype,
                last,
            }),
        }
    }
}

/// A cut-off that applies to no table would let the future in unnoticed.
pub(super) fn check_fit_until(spec: &Spec) -> Result<()> {
    let is_cut = |nodes: &NodeSpec| nodes.stypes.is_some() && nodes.time.is_some();
    require(
        spec.fit_until.is_none() || spec.nodes.values().any(is_cut),
        || "`fit_until` needs a table that has both `stypes` and a `time`".into(),
    )
}
