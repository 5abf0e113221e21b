//! Draws random node splits among the labelled nodes that train, val and test leave.
//!
//! One stage counts those nodes in each piece, which gives each its rank for the draw in the next.

use std::ops::Range;

use hopfeed_schema::later::LABEL_COLUMNS;
use hopfeed_store::Number;
use serde::{Deserialize, Serialize};

use super::disjoint::{Written, blocks};
use crate::plan::{ColumnPlan, Draw, Origin};
use crate::work::{Task, Work};
use crate::{BuildError, Result};

/// Two shares that add up to 1 can both be rounded up, and so can three.
const ROUNDING: u64 = 1;

#[derive(Clone, Copy, PartialEq)]
enum Label {
    Known,
    /// -1, or the column's negative fill. The whole column tells whether that is a value.
    Marker,
    Missing,
}

#[derive(Default, Serialize, Deserialize)]
struct Counts {
    /// The nodes with a known label and with the marker: all of them, and those in no split.
    all: [u64; 2],
    free: [u64; 2],
    has_other_negative: bool,
    has_other_than_one: bool,
}

struct Candidates<'a> {
    labels: Option<&'a Written<'a>>,
    /// The value that the build gives to a missing label.
    fill: Option<f64>,
    taken: Vec<&'a Written<'a>>,
}

fn draw_of<'a>(column: &Written<'a>) -> Option<&'a Draw> {
    match &column.plan?.origin {
        Origin::Drawn(draw) => Some(draw),
        _ => None,
    }
}

/// `columns` are all those of the node type `name`.
pub fn draw_splits(work: &Work, name: &str, columns: &[Written]) -> Result<()> {
    let drawn: Vec<_> = (columns.iter())
        .filter_map(|column| Some((column, draw_of(column)?)))
        .collect();
    let Some(count) = drawn.first().map(|(column, _)| column.files.count()) else {
        return Ok(());
    };
    let candidates = Candidates::new(columns);
    if let Some(labels) = candidates.labels.filter(|of| of.files.paths.is_empty()) {
        return Err(BuildError::invalid(format!(
            "{name}: {:?} is kept only quantized, so it does not tell which nodes have a label; \
             give the splits as files, or add its rows again with --overwrite",
            labels.name
        )));
    }
    let pieces = work.budget.row_pieces(count, candidates.row_bytes());
    let counts = work.stage(("counting labels", "nodes"), &pieces, |task, rows| {
        candidates.count(task, rows)
    })?;

    let keeps_marker = candidates.is_marker_a_value(&counts);
    let eligible = |[known, marked]: [u64; 2]| known + marked * u64::from(keeps_marker);
    let labelled: u64 = counts.iter().map(|counts| eligible(counts.all)).sum();
    let (mut free, mut tasks) = (0, Vec::new());
    for ((rows, size), counts) in pieces.iter().zip(&counts) {
        tasks.push(((rows, free), *size));
        free += eligible(counts.free);
    }
    if let Some(labels) = candidates.labels.filter(|_| labelled < count) {
        if labelled == 0 {
            return Err(BuildError::invalid(format!(
                "{name}: no node has a label in {:?}, so there is none to split; check that column",
                labels.name
            )));
        }
        tracing::info!(
            "{name}: splitting the {labelled} of {count} nodes that have a label in {:?}",
            labels.name
        );
    }
    let wanted = drawn
        .iter()
        .map(|(_, draw)| draw.places(labelled).end)
        .max();
    if let Some(wanted) =
        wanted.filter(|&wanted| wanted > free + ROUNDING || wanted > 0 && free == 0)
    {
        let taken: Vec<&str> = candidates.taken.iter().map(|mask| mask.name).collect();
        return Err(BuildError::invalid(format!(
            "{name}: the random splits need {wanted} nodes, and {taken:?} leave only {free} of \
             {labelled}; ask for a smaller share, or give all splits anew with --overwrite"
        )));
    }

    work.stage(
        ("drawing splits", "nodes"),
        &tasks,
        |task, &(rows, mut rank)| {
            let mut outputs: Vec<_> = (drawn.iter())
                .map(|(column, draw)| {
                    let writer = column.files.writer(task, rows.start, drawn.len());
                    (draw.of_nodes(labelled, free), writer)
                })
                .collect();
            for rows in blocks(task, rows, candidates.row_bytes()) {
                let labels = candidates.labels(&rows, |_| ())?;
                for (label, is_free) in labels.into_iter().zip(candidates.free(&rows)?) {
                    let is_candidate = is_free
                        && (label == Label::Known || label == Label::Marker && keeps_marker);
                    for (is_drawn, writer) in &mut outputs {
                        writer.write(&[(is_candidate && is_drawn(rank)).into()])?;
                    }
                    rank += u64::from(is_candidate);
                }
                task.advance(rows.end - rows.start)?;
            }
            outputs
                .into_iter()
                .try_for_each(|(_, writer)| writer.finish())
        },
    )?;
    Ok(())
}

impl<'a> Candidates<'a> {
    fn new(columns: &'a [Written<'a>]) -> Self {
        let named = |name: &&str| {
            columns
                .iter()
                .find(|column| column.name.eq_ignore_ascii_case(name))
        };
        let labels = (LABEL_COLUMNS.iter().find_map(named)).filter(|labels| labels.width() > 0);
        let fill = labels
            .and_then(|labels| labels.plan)
            .and_then(ColumnPlan::fill);
        let is_taken = |column: &&Written| column.is_split() && draw_of(column).is_none();
        Self {
            labels,
            fill: fill.map(Number::float).filter(|fill| *fill < 0.0),
            taken: columns.iter().filter(is_taken).collect(),
        }
    }

    fn row_bytes(&self) -> usize {
        let read = self.labels.iter().chain(&self.taken);
        8 + read.map(|column| column.files.row_bytes).sum::<usize>()
    }

    /// -1 is a value among other negative numbers, and where the two classes are -1 and 1.
    fn is_marker_a_value(&self, counts: &[Counts]) -> bool {
        let is_declared =
            self.fill.is_some() || self.labels.is_some_and(|labels| labels.has_classes);
        let has_negatives = counts.iter().any(|counts| counts.has_other_negative);
        !is_declared && (has_negatives || !counts.iter().any(|counts| counts.has_other_than_one))
    }

    /// A row is labelled if one of its values is. `see` gets each value that is a label.
    fn labels(&self, rows: &Range<u64>, mut see: impl FnMut(f64)) -> Result<Vec<Label>> {
        let Some(column) = self.labels else {
            return Ok(rows.clone().map(|_| Label::Known).collect());
        };
        let marker = self.fill.unwrap_or(-1.0);
        let label = |row: &[u8]| {
            let mut label = Label::Missing;
            for value in row.chunks_exact(column.dtype.size()) {
                let value = column.dtype.read(value).float();
                if value.is_nan() || column.has_classes && value < 0.0 {
                    continue;
                }
                if value != marker {
                    see(value);
                    label = Label::Known;
                } else if label == Label::Missing {
                    label = Label::Marker;
                }
            }
            label
        };
        let bytes = column.files.read(rows.clone())?;
        Ok(bytes
            .chunks_exact(column.files.row_bytes)
            .map(label)
            .collect())
    }

    /// Whether each node is in no split, in any fold.
    fn free(&self, rows: &Range<u64>) -> Result<Vec<bool>> {
        let mut free = vec![true; (rows.end - rows.start) as usize];
        for mask in &self.taken {
            let truths = mask.truths(rows.clone())?;
            for (is_free, folds) in free.iter_mut().zip(truths.chunks(mask.width())) {
                *is_free &= !folds.contains(&true);
            }
        }
        Ok(free)
    }

    fn count(&self, task: &Task, rows: &Range<u64>) -> Result<Counts> {
        let mut counts = Counts::default();
        for rows in blocks(task, rows, self.row_bytes()) {
            let labels = self.labels(&rows, |value| {
                counts.has_other_negative |= value < 0.0;
                counts.has_other_than_one |= value != 1.0;
            })?;
            for (label, is_free) in labels.into_iter().zip(self.free(&rows)?) {
                if label != Label::Missing {
                    counts.all[label as usize] += 1;
                    counts.free[label as usize] += u64::from(is_free);
                }
            }
            task.advance(rows.end - rows.start)?;
        }
        Ok(counts)
    }
}
