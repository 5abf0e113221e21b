//! Merges the sorted records that have the same target and source. The lowest id stays.

use hopfeed_schema::MergeRule;
use hopfeed_store::Number;

use super::buckets::Buckets;
use crate::plan::{ColumnPlan, time_column};

use crate::{BuildError, Result};

pub struct Merger<'a> {
    buckets: &'a Buckets<'a>,
    /// The first record of the current pair, and how many it stands for.
    record: Vec<u8>,
    count: u64,
    /// For each column, what its values have come to. Unused until a second record comes.
    totals: Vec<Vec<Number>>,
    rules: Vec<MergeRule>,
    time: Option<usize>,
}

impl<'a> Merger<'a> {
    pub fn new(buckets: &'a Buckets) -> Self {
        Self {
            buckets,
            record: Vec::new(),
            count: 0,
            totals: vec![Vec::new(); buckets.input.columns.len()],
            rules: (buckets
                .input
                .columns
                .iter()
                .map(|of| of.of_edges().merge_rule()))
            .collect(),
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

        let spans_time = self.time.is_some_and(differs);
        for at in self.time.into_iter().chain(0..columns.len()) {
            let name = &columns[at].name;
            let objection =
                columns[at]
                    .of_edges()
                    .objection(self.rules[at], || differs(at), spans_time);
            let Some((problem, choices)) = objection.filter(|_| !is_same_row) else {
                continue;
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
        for (((column, place), totals), rule) in columns.zip(&mut self.totals).zip(&self.rules) {
            if self.count == 1 {
                totals.clear();
                totals.extend(numbers(column, &self.record[place.clone()]));
            }
            for (total, number) in totals
                .iter_mut()
                .zip(numbers(column, &record[place.clone()]))
            {
                *total = rule.combine(*total, number);
            }
        }
    }

    pub fn flush(&mut self, emit: &mut impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let count = std::mem::take(&mut self.count);
        if count > 1 {
            self.record.truncate(self.buckets.record.head());
            let columns = self.buckets.input.columns.iter().zip(&self.rules);
            for ((column, rule), totals) in columns.zip(&self.totals) {
                for &total in totals {
                    let number = rule.finish(total, count);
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
    column.of_edges().numbers(row)
}
