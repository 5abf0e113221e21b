//! Merges the sorted records that have the same target and source. The lowest id stays.

use std::cmp::Ordering;

use hopfeed_store::Number;

use super::buckets::Buckets;
use crate::plan::{ColumnPlan, time_column};
use crate::spec::Reduction;
use crate::{BuildError, Result};

/// What a column without a reduction of its own does when its edges merge.
#[derive(Clone, Copy)]
enum Usual {
    /// Measures add up, as in PyG.
    Sum,
    /// A label, a mask or a time stays if all edges agree on it.
    Agree,
    /// A whole weight may count something or label something.
    Ask,
}

impl Usual {
    fn of(column: &ColumnPlan) -> Self {
        let name = column.name.to_lowercase();
        let has_word = |words: &[&str]| name.split('_').any(|word| words.contains(&word));
        let is_label = column.is_time
            || has_word(&["y", "label", "labels", "type", "mask", "time", "timestamp"]);
        match column.dtype.is_float() {
            true if !is_label => Self::Sum,
            false if !is_label && has_word(&["weight", "weights", "count"]) => Self::Ask,
            _ => Self::Agree,
        }
    }
}

pub struct Merger<'a> {
    buckets: &'a Buckets<'a>,
    /// The first record of the current pair, and how many it stands for.
    record: Vec<u8>,
    count: u64,
    /// For each column, what its values have come to. Unused until a second record comes.
    totals: Vec<Vec<Number>>,
    usual: Vec<Usual>,
    time: Option<usize>,
}

impl<'a> Merger<'a> {
    pub fn new(buckets: &'a Buckets) -> Self {
        Self {
            buckets,
            record: Vec::new(),
            count: 0,
            totals: vec![Vec::new(); buckets.input.columns.len()],
            usual: buckets.input.columns.iter().map(Usual::of).collect(),
            time: time_column(&buckets.input.columns),
        }
    }

    #[inline]
    pub fn push(
        &mut self,
        record: &[u8],
        emit: &mut impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        if self.count > 0 && record[..8] == self.record[..8] {
            self.check(record)?;
            self.absorb(record);
        } else {
            self.flush(emit)?;
            record.clone_into(&mut self.record);
        }
        self.count += 1;
        Ok(())
    }

    /// Refuses to merge values for which there is no one right way.
    fn check(&self, record: &[u8]) -> Result<()> {
        let (columns, places) = (&self.buckets.input.columns, &self.buckets.record.columns);
        let differs = |at: usize| {
            let [first, next] =
                [&self.record[..], record].map(|record| &record[places[at].clone()]);
            first != next && numbers(&columns[at], first).ne(numbers(&columns[at], next))
        };
        // A loop is doubled, and then meets itself.
        let is_same_row = self.row_of(&self.record) == self.row_of(record);
        // A sum over several times would show a seed the events that come after it.
        let spans_time = self.time.is_some_and(differs);
        for at in self.time.into_iter().chain(0..columns.len()) {
            let name = &columns[at].name;
            let (problem, choices) = match self.usual[at] {
                _ if columns[at].reduction.is_some() || is_same_row => continue,
                Usual::Agree if !differs(at) => continue,
                Usual::Sum if !spans_time => continue,
                Usual::Agree if columns[at].is_time => (
                    "differ in the time",
                    "max, so that no later event is seen early, or min",
                ),
                Usual::Agree if name.ends_with("_mask") => (
                    "differ in",
                    "first, min or max, and likewise for the other masks",
                ),
                Usual::Agree => ("differ in", "first, last, min, max, sum or mean"),
                Usual::Sum => (
                    "are events at several times, with values of",
                    "first, last, min, max, sum or mean",
                ),
                Usual::Ask => ("have the integers", "sum, mean, min, max, first or last"),
            };
            return Err(BuildError::invalid(format!(
                "{}: the edges in rows {} and {} would be merged, but {problem} {name:?}; keep both, or \
                 say how to merge with --reduce NAME=HOW (`reduce` in a spec): {choices}",
                self.buckets.input.name,
                self.row_of(&self.record),
                self.row_of(record),
            )));
        }
        Ok(())
    }

    fn row_of(&self, record: &[u8]) -> u64 {
        self.buckets.record.row(record)
    }

    fn absorb(&mut self, record: &[u8]) {
        let columns = self
            .buckets
            .input
            .columns
            .iter()
            .zip(&self.buckets.record.columns);
        for (((column, place), totals), usual) in columns.zip(&mut self.totals).zip(&self.usual) {
            let reduction = column.reduction.unwrap_or(match usual {
                Usual::Sum => Reduction::Sum,
                Usual::Agree | Usual::Ask => Reduction::First,
            });
            if self.count == 1 {
                totals.clear();
                totals.extend(numbers(column, &self.record[place.clone()]));
            }
            for (total, number) in totals
                .iter_mut()
                .zip(numbers(column, &record[place.clone()]))
            {
                *total = combine(reduction, *total, number);
            }
        }
    }

    pub fn flush(&mut self, emit: &mut impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let count = std::mem::take(&mut self.count);
        if count > 1 {
            self.record.truncate(self.buckets.record.head());
            for (column, totals) in self.buckets.input.columns.iter().zip(&self.totals) {
                for &total in totals {
                    let number = match (column.reduction, total) {
                        // Rounded down, as in PyG.
                        (Some(Reduction::Mean), Number::Integer(sum)) => {
                            Number::Integer(sum.div_euclid(count.into()))
                        }
                        (Some(Reduction::Mean), Number::Float(sum)) => {
                            Number::Float(sum / count as f64)
                        }
                        _ => total,
                    };
                    column
                        .dtype
                        .append(number, &mut self.record)
                        .ok_or_else(|| self.overflow(column, number))?;
                }
            }
        }
        if count > 0 {
            emit(&self.record)
        } else {
            Ok(())
        }
    }

    fn overflow(&self, column: &ColumnPlan, number: Number) -> BuildError {
        let id = self.row_of(&self.record);
        BuildError::invalid(format!(
            "{}: the edge in row {id} and its duplicates add up to {number} in {:?}, which is no \
             valid {}; choose a wider type with --dtype, or another reduction with --reduce",
            self.buckets.input.name, column.name, column.dtype
        ))
    }
}

fn numbers(column: &ColumnPlan, row: &[u8]) -> impl Iterator<Item = Number> {
    row.chunks_exact(column.dtype.size())
        .map(|bytes| column.dtype.read(bytes))
}

fn combine(reduction: Reduction, total: Number, next: Number) -> Number {
    let replaces = |better: Ordering| next.compare(total) == Some(better) || next.is_nan();
    match (reduction, total, next) {
        (Reduction::Sum | Reduction::Mean, Number::Integer(a), Number::Integer(b)) => {
            Number::Integer(a + b)
        }
        (Reduction::Sum | Reduction::Mean, ..) => Number::Float(total.float() + next.float()),
        (Reduction::Min, ..) if replaces(Ordering::Less) => next,
        (Reduction::Max, ..) if replaces(Ordering::Greater) => next,
        (Reduction::Last, ..) => next,
        _ => total,
    }
}
