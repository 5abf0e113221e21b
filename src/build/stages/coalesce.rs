//! Merges the sorted records that have the same target and source. The lowest id stays.

use std::cmp::Ordering;

use super::buckets::Buckets;
use crate::build::plan::ColumnPlan;
use crate::build::spec::Reduction;
use crate::build::{BuildError, Result};
use crate::store::Number;

pub struct Merger<'a> {
    buckets: &'a Buckets<'a>,
    /// The first record of the current pair, and how many it stands for.
    record: Vec<u8>,
    count: u64,
    /// For each column, what its values have come to. Unused until a second record comes.
    totals: Vec<Vec<Number>>,
}

impl<'a> Merger<'a> {
    pub fn new(buckets: &'a Buckets) -> Self {
        Self {
            buckets,
            record: Vec::new(),
            count: 0,
            totals: vec![Vec::new(); buckets.input.columns.len()],
        }
    }

    #[inline]
    pub fn push(
        &mut self,
        record: &[u8],
        emit: &mut impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        if self.count > 0 && record[..8] == self.record[..8] {
            self.absorb(record);
        } else {
            self.flush(emit)?;
            record.clone_into(&mut self.record);
        }
        self.count += 1;
        Ok(())
    }

    fn absorb(&mut self, record: &[u8]) {
        let columns = self
            .buckets
            .input
            .columns
            .iter()
            .zip(&self.buckets.record.columns);
        for ((column, place), totals) in columns.zip(&mut self.totals) {
            if self.count == 1 {
                totals.clear();
                totals.extend(numbers(column, &self.record[place.clone()]));
            }
            for (total, number) in totals
                .iter_mut()
                .zip(numbers(column, &record[place.clone()]))
            {
                *total = combine(column.reduction, *total, number);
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
                        (Reduction::Mean, Number::Integer(sum)) => {
                            Number::Integer(sum.div_euclid(count.into()))
                        }
                        (Reduction::Mean, Number::Float(sum)) => Number::Float(sum / count as f64),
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
        let id = self.buckets.record.id_dtype.read(&self.record[8..]);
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
