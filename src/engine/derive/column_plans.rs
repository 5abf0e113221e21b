//! Which columns a stage's result has, and by what rules their rows follow from the input's.

use hopfeed_proto::{self as proto, transform::Kind};
use hopfeed_schema::spec::Reduction;
use hopfeed_schema::{EdgeColumn, MergeRule};
use hopfeed_store::manifest::{ColumnEntry, EdgeTypeEntry};
use hopfeed_store::{Dtype, EdgeType, Number, is_valid_name};

use super::columns::{ColumnPlan, RowRules, Values};
use super::derived_digest;
use super::stage::Step;
use crate::plan::require;
use crate::{Quoted, RequestError};

/// `digest` is that of the result.
pub fn plan_columns(
    Step {
        transform,
        is_second,
    }: Step,
    (edges, entry): (&EdgeType, &EdgeTypeEntry),
    digest: &str,
) -> Result<Vec<ColumnPlan>, RequestError> {
    let stored = (edges.columns.iter().zip(&entry.columns))
        .map(|(column, entry)| plan(copied(entry), Values::Rows(column.clone())));
    let mut plans = Vec::from_iter(stored);
    let is_time = |plan: &ColumnPlan| entry.time.as_ref() == Some(&plan.entry.name);
    match &transform.kind {
        Some(Kind::Undirected(wanted)) if !is_second => {
            let stated = reduction(&wanted.reduce)?;
            for plan in &mut plans {
                let ColumnEntry {
                    is_timestamp,
                    is_seconds,
                    ..
                } = plan.entry;
                let is_split =
                    plan.entry.dtype == Dtype::Bool && plan.entry.name.ends_with("_mask");
                let is_label = is_split
                    || is_time(plan)
                    || is_timestamp
                    || is_seconds
                    || !plan.entry.class_names.is_empty();
                plan.rules.merging = stated.unwrap_or(if is_label {
                    MergeRule::Agree
                } else {
                    MergeRule::Sum
                });
            }
        }
        Some(Kind::AddLoops(wanted)) => {
            for plan in &mut plans {
                fill_loops(plan, is_time(plan), wanted)?;
            }
        }
        Some(Kind::Split(proto::LinkSplit {
            labels: Some(wanted),
            ..
        })) => plans = vec![labels(plans, wanted)?],
        _ => {}
    }
    if !transform.origin_column.is_empty() && !is_second {
        let name = &transform.origin_column;
        let is_free = is_valid_name(name) && plans.iter().all(|of| of.entry.name != *name);
        require(
            is_free,
            "`origin_column` needs a name that no other column has",
        )?;
        let mut origins = plan(new_column(name, Dtype::Int64), Values::Id);
        origins.rules.added = (-1i64).to_le_bytes().into();
        origins.rules.merging = MergeRule::Stated(Reduction::Min);
        plans.push(origins);
    }
    for ColumnPlan { entry, rules, .. } in &mut plans {
        let about = format!("{digest} {} {} {rules:?}", entry.digest, entry.dtype);
        entry.digest = derived_digest(&about);
    }
    Ok(plans)
}

fn plan(entry: ColumnEntry, values: Values) -> ColumnPlan {
    let rules = RowRules {
        merging: MergeRule::Sum,
        added: Vec::new(),
        of_target: None,
        adds_one: false,
    };
    ColumnPlan {
        entry,
        values,
        rules,
    }
}

fn new_column(name: &str, dtype: Dtype) -> ColumnEntry {
    ColumnEntry::new(name.into(), (dtype, Vec::new()), 0, Vec::new())
}

/// It keeps a quantized copy only where that is all there is.
fn copied(entry: &ColumnEntry) -> ColumnEntry {
    let mut quantized = entry.quantized.clone();
    quantized.retain(|_| entry.is_only_quantized());
    ColumnEntry {
        parts: Vec::new(),
        quantized,
        ..entry.clone()
    }
}

fn reduction(name: &str) -> Result<Option<MergeRule>, RequestError> {
    Ok(Some(MergeRule::Stated(match name {
        "" => return Ok(None),
        "sum" => Reduction::Sum,
        "mean" => Reduction::Mean,
        "min" => Reduction::Min,
        "max" => Reduction::Max,
        _ => {
            let problem = format!(
                "`reduce` is sum, mean, min or max, not {}",
                Quoted::from(name)
            );
            return Err(RequestError::invalid(problem));
        }
    })))
}

fn fill_loops(
    plan: &mut ColumnPlan,
    is_time: bool,
    wanted: &proto::AddLoops,
) -> Result<(), RequestError> {
    let ColumnEntry { name, dtype, .. } = &plan.entry;
    if plan.entry.is_only_quantized() {
        return Err(plan.refuse("is stored only quantized, so a loop can have no row of it; have the build add the loops"));
    }
    let (width, mut row) = (plan.row_bytes() / dtype.size(), Vec::new());
    if *name != wanted.column {
        let column = EdgeColumn {
            name,
            dtype: *dtype,
            is_time,
            has_classes: !plan.entry.class_names.is_empty(),
            reduction: None,
        };
        column.push_loop_row(width, &mut row);
    } else if let Some(rule) = reduction(&wanted.reduce)? {
        (plan.rules.of_target, row) = (Some(rule), vec![0; plan.row_bytes()]);
    } else if ![1, width].contains(&wanted.fill.len()) {
        return Err(plan.refuse(&format!(
            "needs a fill value that is one number, or {width}"
        )));
    } else {
        for text in wanted.fill.iter().cycle().take(width) {
            (text
                .parse::<Number>()
                .ok()
                .and_then(|value| dtype.append(value, &mut row)))
            .ok_or_else(|| {
                plan.refuse(&format!(
                    "is {dtype}, and cannot hold the fill value {}",
                    Quoted::from(text.as_str())
                ))
            })?;
        }
    }
    plan.rules.added = row;
    Ok(())
}

fn labels(all: Vec<ColumnPlan>, wanted: &proto::Labels) -> Result<ColumnPlan, RequestError> {
    require(
        is_valid_name(&wanted.column),
        "the labels need a column's name",
    )?;
    let stored = all.into_iter().find(|of| of.entry.name == wanted.column);
    let mut labels =
        stored.unwrap_or_else(|| plan(new_column(&wanted.column, Dtype::Float32), Values::One));
    if let Values::Rows(_) = labels.values {
        let has_negatives = wanted.negatives.is_some_and(|of| of.start < of.stop);
        let is_number = labels.entry.dtype.is_float() || labels.entry.dtype == Dtype::Bool;
        if wanted.count_from_one && is_number || has_negatives && labels.entry.is_only_quantized() {
            return Err(
                labels.refuse("must hold integers for 0 to mean a negative; add no negatives")
            );
        }
        labels.rules.adds_one = wanted.count_from_one;
        labels.entry.class_names.retain(|_| !wanted.count_from_one);
    }
    labels.rules.added = vec![0; labels.row_bytes()];
    Ok(labels)
}
