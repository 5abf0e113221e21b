//! The 16 values that each feature of an int4 column can take, and the ranges that they follow from.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use half::f16;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{FloatReader, KERNELS};
use crate::{Column, Dtype};

const STEPS: f32 = 15.0;
/// With larger values, the sum of a hub's rows could overflow.
const MOST_MAGNITUDE: f32 = 1e29;
const BYTES_PER_TASK: usize = 4 << 20;

/// The least and the greatest value of each feature, over some rows. It does not depend on their
/// order, so parts of a column can be scanned apart.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ranges {
    least: Vec<f32>,
    most: Vec<f32>,
    /// The first row with a value that int4 does not take.
    first_unfit: Option<u64>,
}

impl Ranges {
    /// Of no rows.
    pub fn new(width: usize) -> Self {
        Self {
            least: vec![f32::INFINITY; width],
            most: vec![f32::NEG_INFINITY; width],
            first_unfit: None,
        }
    }

    /// Scans rows that are here, on the current pool. It ends early if `cancelled`.
    pub fn of_column(column: &Column, rows: Range<u64>, cancelled: &AtomicBool) -> Self {
        let (width, row_bytes) = (column.values_per_row(), column.rows.row_bytes());
        let step = (BYTES_PER_TASK / row_bytes).max(1) as u64;
        let scan = |task: u64| {
            let first = rows.start + task * step;
            let (mut ranges, mut reader) = (Self::new(width), FloatReader::of(column));
            if !cancelled.load(Relaxed) {
                let own = first..rows.end.min(first + step);
                let runs = column.rows.read_in_order(own.clone());
                for (index, row) in own.zip(runs.flat_map(|run| run.chunks_exact(row_bytes))) {
                    ranges.add(index, reader.read(row));
                }
            }
            ranges
        };
        let tasks = (0..(rows.end - rows.start).div_ceil(step)).into_par_iter();
        tasks.map(scan).reduce(|| Self::new(width), Self::joined)
    }

    /// `index` is the row's number. Rows come in ascending order.
    pub fn add(&mut self, index: u64, row: &[f32]) {
        if (KERNELS.widen_ranges)(row, &mut self.least, &mut self.most) > MOST_MAGNITUDE.to_bits() {
            self.first_unfit.get_or_insert(index);
        }
    }

    pub fn joined(mut self, other: Self) -> Self {
        (self.least.iter_mut().zip(other.least)).for_each(|(own, other)| *own = own.min(other));
        (self.most.iter_mut().zip(other.most)).for_each(|(own, other)| *own = own.max(other));
        self.first_unfit = self.first_unfit.into_iter().chain(other.first_unfit).min();
        self
    }

    /// For rows that are delivered as `dtype`. The error is the first row that does not fit.
    pub fn levels(&self, dtype: Dtype) -> Result<Levels, u64> {
        if let Some(row) = self.first_unfit {
            return Err(row);
        }
        let largest = match dtype {
            Dtype::Float16 => f16::MAX.to_f32(),
            _ => f32::MAX,
        };
        let features = self.least.iter().zip(&self.most);
        let (mut lowest, steps): (Vec<f32>, Vec<f32>) =
            (features.map(|(&least, &most)| spread(least, most, largest))).unzip();
        lowest.extend(steps);
        Ok(Levels::from_table(lowest))
    }
}

/// The lowest level and the step, such that every value is within half a step of a level.
fn spread(least: f32, most: f32, largest: f32) -> (f32, f32) {
    if least > most {
        return (0.0, 0.0);
    }
    // Adding zero turns -0 into 0, and which of them a scan keeps depends on the order of the rows.
    let (least, step) = (least + 0.0, (most - least) / STEPS);
    if !step.is_normal() {
        return (least, 0.0);
    }
    // Zero is made a level, so that sparse features stay sparse and rows can be scaled.
    let code_of_zero = (-least / step).round();
    let shifted = 0.0 - code_of_zero * step;
    let stays_finite = shifted >= -largest && shifted + STEPS * step <= largest;
    match (0.0..=STEPS).contains(&code_of_zero) && stays_finite {
        true => (shifted, step),
        false => (least, step),
    }
}

/// The code `c` of a feature stands for `c * step + lowest`, with both steps rounded to float32.
#[derive(Debug, PartialEq)]
pub struct Levels {
    /// Every feature's lowest level, and then every feature's step.
    table: Vec<f32>,
    pub(super) inverse_steps: Vec<f32>,
    /// 0 where the highest level is not above zero, or the lowest not below it.
    pub(super) inverse_highest: Vec<f32>,
    pub(super) inverse_lowest: Vec<f32>,
    surround_zero: bool,
}

impl Levels {
    pub fn from_table(table: Vec<f32>) -> Self {
        let (lowest, steps) = table.split_at(table.len() / 2);
        let inverse = |value: f32| if value.is_normal() { 1.0 / value } else { 0.0 };
        let highest = (lowest.iter().zip(steps)).map(|(lowest, step)| STEPS * step + lowest);
        Self {
            surround_zero: (lowest.iter().zip(highest.clone()))
                .all(|(&lowest, highest)| lowest <= 0.0 && highest >= 0.0),
            inverse_steps: steps.iter().map(|&step| inverse(step)).collect(),
            inverse_highest: highest.map(|level| inverse(level.max(0.0))).collect(),
            inverse_lowest: (lowest.iter().map(|level| inverse(level.min(0.0)))).collect(),
            table,
        }
    }

    /// As it is stored, and as it travels.
    pub fn table(&self) -> &[f32] {
        &self.table
    }

    /// Whether each feature has zero between its lowest and its highest level. Only then can a
    /// scale fit the levels to a row.
    #[inline(always)]
    pub fn surround_zero(&self) -> bool {
        self.surround_zero
    }

    /// Whether each value is within a step of its feature's levels, once those are scaled.
    pub(super) fn reach(&self, row: &[f32], scale: f32) -> bool {
        let mut features = row.iter().zip(self.lowest().iter().zip(self.steps()));
        features.all(|(value, (lowest, step))| {
            let levels = (lowest - step) * scale..=(lowest + (STEPS + 1.0) * step) * scale;
            value.abs() <= MOST_MAGNITUDE && levels.contains(value)
        })
    }

    #[inline(always)]
    pub fn width(&self) -> usize {
        self.table.len() / 2
    }

    #[inline(always)]
    pub(super) fn lowest(&self) -> &[f32] {
        &self.table[..self.width()]
    }

    #[inline(always)]
    pub(super) fn steps(&self) -> &[f32] {
        &self.table[self.width()..]
    }
}
