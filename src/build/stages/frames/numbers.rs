//! The mean, the deviation and the exact quantiles of more numbers than fit memory.
//!
//! The numbers are read in the order of their rows, so the sums do not depend on how the table was cut
//! into pieces. A quantile is narrowed down by histograms, until the numbers around it fit memory.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use hopfeed_store::frame::{Exact, Statistics};

use crate::Result;
use crate::work::{Cursor, Task};

const BIN_BITS: u32 = 10;
const SIGN: u64 = 1 << 63;
/// Selecting among this many numbers stays within the processor's cache.
const MOST_SELECTED: u64 = 1 << 17;

/// An integer that sorts as the number does.
#[inline(always)]
fn key_of(number: f64) -> u64 {
    match number.to_bits() {
        bits if bits & SIGN == 0 => bits | SIGN,
        bits => !bits,
    }
}

fn number_of(key: u64) -> f64 {
    f64::from_bits(if key & SIGN == 0 { !key } else { key ^ SIGN })
}

struct Numbers<'a> {
    task: &'a Task<'a>,
    files: &'a [PathBuf],
}

/// The numbers whose keys are in a range, and how many are below it.
struct Window {
    keys: RangeInclusive<u64>,
    below: u64,
    count: u64,
}

/// Kahan's sum, whose error does not grow with the count.
#[derive(Default)]
struct Sum {
    total: f64,
    lost: f64,
}

impl Sum {
    #[inline(always)]
    fn add(&mut self, number: f64) {
        let corrected = number - self.lost;
        let total = self.total + corrected;
        (self.lost, self.total) = (total - self.total - corrected, total);
    }
}

impl Numbers<'_> {
    #[inline(always)]
    fn for_each(&self, mut visit: impl FnMut(f64)) -> Result<()> {
        for file in self.files {
            let mut cursor = Cursor::whole(file.clone(), self.task.budget.scratch_buffer(1))?;
            while let Some(bytes) = cursor.records(size_of::<f64>())? {
                (bytes.as_chunks().0.iter()).for_each(|&number| visit(f64::from_le_bytes(number)));
                self.task.advance(0)?;
            }
        }
        Ok(())
    }

    /// All of them, with their mean. `None` if there are none.
    fn survey(&self) -> Result<Option<(Window, f64)>> {
        let (mut sum, mut count, mut least, mut most) = (Sum::default(), 0, u64::MAX, 0);
        self.for_each(|number| {
            sum.add(number);
            count += 1;
            (least, most) = (least.min(key_of(number)), most.max(key_of(number)));
        })?;
        let all = Window {
            keys: least..=most,
            below: 0,
            count,
        };
        Ok((count > 0).then(|| (all, sum.total / count as f64)))
    }

    /// Appends the numbers that have these ranks, which ascend and lie in the window.
    fn select(&self, window: &Window, ranks: &[u64], found: &mut Vec<f64>) -> Result<()> {
        let (least, most) = (*window.keys.start(), *window.keys.end());
        if least == most {
            found.extend(ranks.iter().map(|_| number_of(least)));
            return Ok(());
        }
        let room = self.task.budget.part_limit() / size_of::<u64>() as u64;
        if window.count <= room.min(MOST_SELECTED) {
            let mut keys = Vec::with_capacity(window.count as usize);
            self.for_each_in(window, |key| keys.push(key))?;
            let mut at = |rank: &u64| *keys.select_nth_unstable((rank - window.below) as usize).1;
            found.extend(ranks.iter().map(|rank| number_of(at(rank))));
            return Ok(());
        }
        // Each bin keeps its own range, so a value that many rows share is found at once.
        let shift = ((most - least).ilog2() + 1).saturating_sub(BIN_BITS);
        let mut bins = vec![(0, u64::MAX, 0); 1 << BIN_BITS];
        self.for_each_in(window, |key| {
            let (count, least, most) = &mut bins[((key - least) >> shift) as usize];
            (*count, *least, *most) = (*count + 1, key.min(*least), key.max(*most));
        })?;
        let (mut below, mut ranks) = (window.below, ranks);
        for (count, least, most) in bins {
            let (own, later) = ranks.split_at(ranks.partition_point(|&rank| rank < below + count));
            if !own.is_empty() {
                let keys = least..=most;
                self.select(&Window { keys, below, count }, own, found)?;
            }
            (below, ranks) = (below + count, later);
        }
        Ok(())
    }

    #[inline(always)]
    fn for_each_in(&self, window: &Window, mut visit: impl FnMut(u64)) -> Result<()> {
        let (least, span) = (
            *window.keys.start(),
            window.keys.end() - window.keys.start(),
        );
        self.for_each(|number| {
            if key_of(number).wrapping_sub(least) <= span {
                visit(key_of(number));
            }
        })
    }
}

/// As numpy has them: the deviation is that of a population, and quantiles are interpolated.
pub fn fit(task: &Task, files: &[PathBuf]) -> Result<Option<Statistics>> {
    let numbers = Numbers { task, files };
    let Some((all, mean)) = numbers.survey()? else {
        return Ok(None);
    };
    let mut squares = Sum::default();
    numbers.for_each(|number| squares.add((number - mean) * (number - mean)))?;
    // In quarters of a rank.
    let places = [1, 2, 3].map(|quarters| quarters * (all.count - 1));
    let mut ranks = Vec::from_iter(places.iter().flat_map(|at| [at / 4, at.div_ceil(4)]));
    ranks.sort_unstable();
    let mut found = Vec::new();
    numbers.select(&all, &ranks, &mut found)?;
    let of_rank = |rank: u64| found[ranks.partition_point(|&other| other < rank)];
    let [lower, median, upper] = places.map(|at| {
        let (below, above) = (of_rank(at / 4), of_rank(at.div_ceil(4)));
        below + (above - below) * (at % 4) as f64 / 4.0
    });
    let [least, most] = [all.keys.start(), all.keys.end()].map(|&key| number_of(key));
    Ok(Some(Statistics::Numbers {
        mean: Exact(mean),
        std: Exact((squares.total / all.count as f64).sqrt()),
        quantiles: [least, lower, median, upper, most].map(Exact),
    }))
}

/// The median is the later of two, as in PyTorch Frame.
pub fn fit_times(task: &Task, files: &[PathBuf]) -> Result<Option<Statistics>> {
    let (numbers, mut median) = (Numbers { task, files }, Vec::new());
    let Some((all, _)) = numbers.survey()? else {
        return Ok(None);
    };
    numbers.select(&all, &[all.count / 2], &mut median)?;
    let [oldest, newest] = [all.keys.start(), all.keys.end()].map(|&key| number_of(key));
    let times = [oldest, median[0], newest].map(|seconds| seconds as i64);
    Ok(Some(Statistics::Times(times)))
}
