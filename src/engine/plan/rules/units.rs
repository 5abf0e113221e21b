//! Refuses numbers that are compared with timestamps, and cannot be meant in their unit.

use std::sync::Arc;

use hopfeed_proto as proto;
use hopfeed_store::{Column, Number};

use crate::Graph;
use crate::error::{Quoted, RequestError};
use crate::index::IndexError;
use crate::sample::SeedTimes;

/// This many rows, evenly spaced, stand for their column.
const ROWS_LOOKED_AT: u64 = 33;
const SECOND: i128 = 1_000_000_000;
const DAY: i128 = 86_400 * SECOND;
/// A date in microseconds is below this. In nanoseconds it is April 1970.
const MOST_MICROSECONDS: f64 = 1e16;
/// A date in milliseconds is below this. In nanoseconds it is three hours into 1970.
const MOST_MILLISECONDS: f64 = 1e13;
/// A date in seconds is below this. In milliseconds it is March 1973.
const MOST_SECONDS: f64 = 1e11;
/// A date in seconds that was taken for a finer unit, and divided, is below this: it is in 1970.
const MOST_KILOSECONDS: f64 = 1e7;

/// A column that a request uses for times.
pub struct TimeColumn {
    pub owner: String,
    pub column: Arc<Column>,
    /// The store says that it holds nanoseconds since 1970.
    pub is_timestamp: bool,
    /// The store says that it holds seconds since 1970.
    pub is_seconds: bool,
}

impl TimeColumn {
    fn some_times(&self, graph: &Graph) -> Result<Vec<Number>, IndexError> {
        let count = self.column.rows.count();
        let taken = count.min(ROWS_LOOKED_AT);
        let rows = Vec::from_iter((0..taken).map(|index| index * count / taken));
        let mut times = graph.source.numbers(&self.column, &rows)?;
        times.retain(|&time| has_unit(time));
        Ok(times)
    }
}

/// 0 is the same in any unit, and it and its neighbours often stand for "always".
fn has_unit(time: Number) -> bool {
    time.float().abs() > 1.0
}

/// The median by size, so that a few stand-ins for missing times do not count.
fn typical(times: &[Number]) -> Option<Number> {
    let mut times = Vec::from_iter(times.iter().copied().filter(|&time| has_unit(time)));
    let middle = times.len().checked_sub(1)? / 2;
    let by_size = |one: &Number, other: &Number| one.float().abs().total_cmp(&other.float().abs());
    Some(*times.select_nth_unstable_by(middle, by_size).1)
}

pub fn check_units(
    graph: &Graph,
    time: &proto::Time,
    columns: &[TimeColumn],
    seeds: &SeedTimes,
    window: Option<Number>,
) -> Result<(), RequestError> {
    let is_known = |name: &str| time.in_nanoseconds.iter().any(|known| known == name);
    let given = match seeds {
        SeedTimes::OfList(times) | SeedTimes::OfBatch(times) => &times[..],
        SeedTimes::None | SeedTimes::Column(_) => &[],
    };
    if let Some(first) = columns.iter().find(|of| of.is_seconds) {
        return check_seconds(graph, time, (first, columns), given);
    }
    let (timestamps, plain): (Vec<_>, Vec<_>) =
        (columns.iter()).partition(|of| of.is_timestamp || is_known(&of.column.name));
    if timestamps.is_empty() && !is_known("times") {
        return Ok(());
    }
    let seed_time =
        typical(given).filter(|time| !is_known("times") && time.float().abs() < MOST_MICROSECONDS);
    let window = window.filter(|length| {
        !is_known("window") && length.float() > 0.0 && length.float() < DAY as f64
    });
    if plain.is_empty() && seed_time.is_none() && window.is_none() {
        return Ok(());
    }

    let (mut dates, mut what) = (given.to_vec(), "the seeds' times".to_owned());
    if let Some(first) = timestamps.first() {
        let all = timestamps.iter().map(|of| of.some_times(graph));
        dates = all.collect::<Result<Vec<_>, _>>()?.concat();
        what = format!("the times in {:?} of {:?}", first.column.name, first.owner);
    }
    let of_dates = timestamps.first().map_or("", |first| &first.column.name);
    let refuse = |column: &str, problem: String, remedy: &str| {
        Err(RequestError::invalid_column(
            column,
            format!("{what} are timestamps, whose unit is nanoseconds, and {problem}; {remedy}"),
        ))
    };
    let is_in_other_unit = |time: &Number| time.float().abs() < least_nanoseconds(&dates);
    if let Some(time) = seed_time.filter(is_in_other_unit) {
        let problem = format!("a seed's time is {time}, which would be at the start of 1970");
        return refuse(of_dates, problem, "give dates, or nanoseconds since 1970");
    }
    for of in plain {
        if let Some(time) = typical(&of.some_times(graph)?).filter(is_in_other_unit) {
            let (name, owner) = (&of.column.name, &of.owner);
            let problem = format!("{name:?} of {owner:?} has times such as {time}");
            return refuse(
                name,
                problem,
                "make it timestamps too, or nanoseconds since 1970",
            );
        }
    }
    match window.filter(|&length| is_too_short(length, &dates)) {
        Some(length) => refuse(
            of_dates,
            format!("a time window of {length} is too short to be in that unit"),
            "give a timedelta, or nanoseconds (a ticket that means it lists \"window\" in \
             `in_nanoseconds`)",
        ),
        None => Ok(()),
    }
}

/// A time in a finer unit would see the whole future, and one in a coarser unit nothing at all.
fn check_seconds(
    graph: &Graph,
    time: &proto::Time,
    (first, columns): (&TimeColumn, &[TimeColumn]),
    given: &[Number],
) -> Result<(), RequestError> {
    let refuse = |problem: String| {
        let (name, owner) = (&first.column.name, &first.owner);
        Err(RequestError::invalid_column(
            name,
            format!(
                "the times in {name:?} of {owner:?} are seconds since 1970, and {problem}; give \
                 all times in seconds"
            ),
        ))
    };
    if let Some(name) = time.in_nanoseconds.first() {
        return refuse(format!("{} is in nanoseconds", Quoted::from(name.as_str())));
    }
    let size = |time: Number| time.float().abs();
    let mut others = vec![("a seed's time is".to_owned(), typical(given))];
    for of in columns.iter().filter(|of| !of.is_seconds) {
        let what = format!("{:?} of {:?} has times such as", of.column.name, of.owner);
        others.push((what, typical(&of.some_times(graph)?)));
    }
    for (what, time) in others {
        // The largest integer stands for the end of time in any unit.
        let Some(time) = time.filter(|&time| size(time) < i64::MAX as f64) else {
            continue;
        };
        let are_all_later = || {
            let dates = first.some_times(graph)?;
            let is_late = |date: &Number| size(*date) >= 10.0 * MOST_KILOSECONDS;
            Ok::<_, IndexError>(!dates.is_empty() && dates.iter().all(is_late))
        };
        if size(time) >= MOST_SECONDS || size(time) < MOST_KILOSECONDS && are_all_later()? {
            return refuse(format!("{what} {time}"));
        }
    }
    Ok(())
}

/// Beside these timestamps, a time that is smaller than this is in another unit.
fn least_nanoseconds(dates: &[Number]) -> f64 {
    if typical(dates).is_none_or(|date| date.float().abs() < MOST_MICROSECONDS) {
        0.0
    } else if dates.iter().any(|date| date.float() < MOST_MICROSECONDS) {
        MOST_MILLISECONDS
    } else {
        MOST_MICROSECONDS
    }
}

/// Whether a window is finer than the timestamps are, or under a second and nothing to their span.
fn is_too_short(window: Number, dates: &[Number]) -> bool {
    let window = window.float().ceil() as i128;
    let dates = Vec::from_iter(dates.iter().filter_map(|date| date.whole()));
    let (Some(first), Some(last)) = (dates.iter().min(), dates.iter().max()) else {
        return false;
    };
    let is_finer = |step: &i128| window % step != 0 && dates.iter().all(|date| date % step == 0);
    // A length in another unit is round, which one nanosecond short of an hour is not.
    let is_round = window < SECOND || window % 1000 == 0;
    (is_round && [SECOND, 60 * SECOND].iter().any(is_finer))
        || (window < SECOND && window * 100_000 < last.saturating_sub(*first))
}
