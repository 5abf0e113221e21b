//! The rows of a derived type's columns, from those of its edges' origins.

use std::ops::Range;
use std::sync::Arc;

use hopfeed_schema::MergeRule;
use hopfeed_schema::spec::Reduction;
use hopfeed_store::manifest::ColumnEntry;
use hopfeed_store::{Column, Dtype, EdgeType, Mapped, Number, Rows};
use rayon::prelude::*;

use super::layout::{Lists, NO_ORIGIN, cut, runs};
use crate::index::Arena;
use crate::{Graph, RequestError};

const BYTES_PER_TASK: usize = 1 << 20;

pub struct ColumnPlan {
    pub entry: ColumnEntry,
    pub values: Values,
    pub rules: RowRules,
}

/// What an origin gives.
pub enum Values {
    Rows(Arc<Column>),
    /// The float32 1.
    One,
    /// Its id, as an int64.
    Id,
}

#[derive(Debug)]
pub struct RowRules {
    /// For several origins.
    pub merging: MergeRule,
    /// For no origin: this row, ...
    pub added: Vec<u8>,
    /// ... or this reduction of the target's other rows, if it has any.
    pub of_target: Option<MergeRule>,
    pub adds_one: bool,
}

/// Some rows as they are combined.
#[derive(Default)]
struct Totals {
    values: Vec<Number>,
    count: u64,
}

impl ColumnPlan {
    pub fn row_bytes(&self) -> usize {
        match &self.values {
            Values::Rows(column) => column.rows.row_bytes(),
            Values::One | Values::Id => self.entry.dtype.size(),
        }
    }

    /// A row for each edge of `result`. With `merges`, that has one for each source in `listed`.
    pub fn write(
        &self,
        input: (&Graph, &EdgeType),
        (listed, result, merges): (&Lists, &Lists, bool),
        arena: &Arena,
    ) -> Result<Mapped, RequestError> {
        let (offsets, width) = (result.offsets.items::<u64>(), self.row_bytes());
        let mut rows = arena.zeros::<u8>(offsets[offsets.len() - 1] * width as u64)?;
        let tasks = runs(
            offsets,
            0..offsets.len() - 1,
            (BYTES_PER_TASK / width.max(1)) as u64,
        );
        let parts = cut((rows.items_mut(), width), offsets, &tasks);
        (tasks, parts)
            .into_par_iter()
            .try_for_each(|(nodes, out)| {
                arena.check()?;
                self.write_part(input, (listed, merges), nodes, out)
            })?;
        Ok(rows.into())
    }

    fn write_part(
        &self,
        (graph, edges): (&Graph, &EdgeType),
        (listed, merges): (&Lists, bool),
        nodes: Range<usize>,
        mut out: &mut [u8],
    ) -> Result<(), RequestError> {
        let (offsets, origins) = (listed.offsets.items::<u64>(), listed.origins.items::<u64>());
        let (sources, width) = (listed.records.items::<u32>(), self.row_bytes());
        let own = &origins[offsets[nodes.start] as usize..offsets[nodes.end] as usize];
        let mut read = Vec::from_iter(own.iter().copied().filter(|&at| at != NO_ORIGIN));
        let made: Column;
        let rows: &Rows = match &self.values {
            Values::Rows(column) => &column.rows,
            values => {
                made = values.made((graph, edges), &mut read, self.entry.dtype)?;
                &made.rows
            }
        };
        let mut reader = graph.source.row_reader(rows, &read);
        let (mut merged, mut of_target, mut row) =
            (Totals::default(), Totals::default(), Vec::new());
        for node in nodes {
            let (mut at, end) = (offsets[node] as usize, offsets[node + 1] as usize);
            let mut added = None;
            of_target.count = 0;
            while at < end {
                let place = out.split_off_mut(..width).expect("each edge has a row");
                let count = match merges {
                    true => sources[at..end].partition_point(|&source| source == sources[at]),
                    false => 1,
                };
                if origins[at] == NO_ORIGIN {
                    place.copy_from_slice(&self.rules.added);
                    added = Some(place);
                } else if count == 1 && !self.rules.adds_one {
                    place.copy_from_slice(reader.next_row()?);
                    if let Some(rule) = self.rules.of_target {
                        self.combine(&mut of_target, rule, place)?;
                    }
                } else {
                    merged.count = 0;
                    for _ in 0..count {
                        self.combine(&mut merged, self.rules.merging, reader.next_row()?)?;
                    }
                    place.copy_from_slice(self.finish(&merged, self.rules.merging, &mut row)?);
                }
                at += count;
            }
            if let (Some(place), Some(rule), 1..) = (added, self.rules.of_target, of_target.count) {
                place.copy_from_slice(self.finish(&of_target, rule, &mut row)?);
            }
        }
        Ok(())
    }

    fn combine(
        &self,
        totals: &mut Totals,
        rule: MergeRule,
        row: &[u8],
    ) -> Result<(), RequestError> {
        if self.entry.is_only_quantized() {
            return Err(self.refuse("is stored only quantized, so its rows cannot be merged"));
        }
        let dtype = self.entry.dtype;
        let numbers = row
            .chunks_exact(dtype.size())
            .map(|bytes| dtype.read(bytes));
        totals.count += 1;
        if totals.count == 1 {
            totals.values.clear();
            totals.values.extend(numbers);
            return Ok(());
        }
        let rule = match (rule, dtype) {
            (MergeRule::Sum | MergeRule::Stated(Reduction::Sum), Dtype::Bool) => {
                MergeRule::Stated(Reduction::Max)
            }
            _ => rule,
        };
        for (total, next) in totals.values.iter_mut().zip(numbers) {
            if matches!(rule, MergeRule::Agree)
                && *total != next
                && !(total.is_nan() && next.is_nan())
            {
                return Err(self.refuse(
                    "differs between edges that are merged, and holds times, classes or a mask, whose sum \
                     means nothing; pass reduce='max' or 'min'",
                ));
            }
            *total = rule.combine(*total, next);
        }
        Ok(())
    }

    fn finish<'a>(
        &self,
        totals: &Totals,
        rule: MergeRule,
        row: &'a mut Vec<u8>,
    ) -> Result<&'a [u8], RequestError> {
        row.clear();
        for &total in &totals.values {
            let value = match rule.finish(total, totals.count) {
                Number::Integer(label) if self.rules.adds_one => Number::Integer(label + 1),
                value => value,
            };
            let dtype = self.entry.dtype;
            (dtype.append(value, row))
                .ok_or_else(|| self.refuse(&format!("would hold {value}, which is no {dtype}")))?;
        }
        Ok(row)
    }

    pub fn refuse(&self, problem: &str) -> RequestError {
        let name = &self.entry.name;
        RequestError::invalid_column(name, format!("the edge column {name:?} {problem}"))
    }
}

impl Values {
    /// A column with what the edges at these positions give. They become the indices of its rows.
    fn made(
        &self,
        (graph, edges): (&Graph, &EdgeType),
        positions: &mut [u64],
        dtype: Dtype,
    ) -> Result<Column, RequestError> {
        let values = if let Self::Id = self {
            let origins = graph.source.read_edges(edges, positions)?;
            (positions.iter_mut().zip(0..)).for_each(|(index, own)| *index = own);
            Mapped::from(Vec::from_iter(origins.iter().map(|edge| edge.id)))
        } else {
            positions.fill(0);
            Mapped::from(&1f32.to_le_bytes()[..])
        };
        Ok(Column::in_memory(
            String::new(),
            dtype,
            String::new(),
            values,
        ))
    }
}
