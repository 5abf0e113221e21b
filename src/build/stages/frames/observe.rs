//! The first pass over a table's features. It keeps what the fitted rows hold, in scratch files.

use std::ops::Range;

use hopfeed_schema::Values;
use hopfeed_store::frame::Stype;
use serde::{Deserialize, Serialize};

use super::Frame;
use super::vocabulary::Counter;
use crate::Result;
use crate::input::{Cells, RowReader};
use crate::plan::FeaturePlan;
use crate::work::{Sink, Task};

#[derive(Serialize, Deserialize)]
pub struct ObservedPiece {
    pub fitted_rows: u64,
    pub features: Vec<Observed>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Observed {
    pub missing: u64,
    /// Its categories are text, even where they spell numbers.
    pub has_text: bool,
    /// The bytes of each sorted run of categories in the file.
    pub runs: Vec<Range<u64>>,
}

struct Observer<'a> {
    plan: &'a FeaturePlan,
    observed: Observed,
    sink: Sink<'a>,
    counter: Counter<'a>,
    numbers: Vec<f64>,
}

pub fn observe_piece(task: &Task, frame: Frame, piece: usize) -> Result<ObservedPiece> {
    let features = &frame.plan.features;
    let counters = (features.iter()).filter(|of| of.feature.stype.has_categories());
    let room = task.budget.part_limit() as usize / 2 / counters.count().max(1);
    let sinks = task.sinks(features.len(), 1, |at| {
        frame.scratch_name("seen", at, piece)
    });
    let observer = |(plan, sink)| Observer {
        plan,
        observed: Observed::default(),
        sink,
        counter: Counter::new(plan),
        numbers: Vec::new(),
    };
    let mut observers = Vec::from_iter(features.iter().zip(sinks).map(observer));
    let mut times = frame.plan.cutoff.as_ref().map(|cutoff| {
        let extracts = vec![cutoff.times.clone()];
        (
            cutoff,
            frame.plan.pass.reader(frame.tables, extracts, piece),
        )
    });
    let (mut are_fitted, mut fitted_rows) = (Vec::new(), 0);
    frame.read(task, piece, |first, cells| {
        are_fitted.clear();
        match &mut times {
            None => are_fitted.resize(cells.rows(), true),
            Some((cutoff, reader)) => {
                RowReader::read(reader, cells.rows())?;
                let times = reader.outputs[0].chunks_exact(cutoff.dtype.size());
                let order = |time| cutoff.dtype.read(time).compare(cutoff.last);
                are_fitted.extend(times.map(|time| order(time).is_some_and(|of| of.is_le())));
            }
        }
        fitted_rows += are_fitted.iter().filter(|&&is_fitted| is_fitted).count() as u64;
        for observer in &mut observers {
            observer.observe(first, cells, &are_fitted)?;
            if observer.counter.bytes() > room {
                observer.spill()?;
            }
        }
        Ok(())
    })?;
    let finish = |mut observer: Observer| {
        observer.spill()?;
        observer.sink.finish().map(|()| observer.observed)
    };
    Ok(ObservedPiece {
        fitted_rows,
        features: observers.into_iter().map(finish).collect::<Result<_>>()?,
    })
}

impl Observer<'_> {
    fn observe(&mut self, first: u64, cells: &Cells, are_fitted: &[bool]) -> Result<()> {
        let (plan, numbers, counter) = (self.plan, &mut self.numbers, &mut self.counter);
        let (feature, observed) = (&plan.feature, &mut self.observed);
        observed.has_text |= (plan.field).is_some_and(|field| feature.has_text(cells.of(field)));
        numbers.clear();
        plan.each_row(cells, |given, row| {
            let (values, kept) = (given.unwrap_or(&Values::Missing), numbers.len());
            let is_there = match feature.stype {
                Stype::Numerical | Stype::Timestamp => {
                    numbers.push(plan.feature.number_or_constant(given, row)?);
                    !numbers[kept].is_nan()
                }
                Stype::SequenceNumerical => feature.numbers(values, row, numbers)?,
                Stype::TextEmbedded | Stype::Embedding => feature.text(values, row)?.is_some(),
                Stype::Categorical | Stype::Multicategorical => {
                    let mut item = 0;
                    feature.categories(values, row, |name| {
                        if are_fitted[row] {
                            counter.count(name, (first + row as u64, item));
                        }
                        item += 1;
                    })?
                }
            };
            if !are_fitted[row] {
                numbers.truncate(kept);
            }
            observed.missing += u64::from(!is_there);
            Ok(())
        })?;
        counter.check_limit()?;
        numbers.retain(|number| number.is_finite());
        self.sink.write(bytemuck::cast_slice(numbers))
    }

    fn spill(&mut self) -> Result<()> {
        let start = self.observed.runs.last().map_or(0, |run| run.end);
        let end = start + self.counter.write_run(&mut self.sink)?;
        (self.observed.runs).extend(Some(start..end).filter(|run| !run.is_empty()));
        Ok(())
    }
}
