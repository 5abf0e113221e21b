//! A histogram of latencies, and its percentiles.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::Serialize;

/// Counts by microseconds, rounded up to three digits so that a long run needs no more memory.
#[derive(Clone, Default)]
pub struct Latencies(BTreeMap<u64, u64>);

impl Latencies {
    pub fn add(&mut self, latency: Duration) {
        let micros = (latency.as_micros() as u64).max(1);
        let step = 10u64.pow(micros.ilog10().saturating_sub(2));
        *self.0.entry(micros.next_multiple_of(step)).or_default() += 1;
    }

    pub fn count(&self) -> u64 {
        self.0.values().sum()
    }

    pub fn percentiles(&self) -> Option<Percentiles> {
        let at = |percent: u64| {
            let mut ahead = (self.count() * percent).div_ceil(100);
            let found = self.0.iter().find(|&(_, &count)| {
                ahead = ahead.saturating_sub(count);
                ahead == 0
            });
            found.map(|(&micros, _)| micros as f64 / 1e3)
        };
        Some(Percentiles {
            p50: at(50)?,
            p90: at(90)?,
            p99: at(99)?,
            max: at(100)?,
        })
    }
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
}

impl fmt::Display for Percentiles {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { p50, p90, p99, max } = self;
        write!(out, "p50 {p50}, p90 {p90}, p99 {p99}, max {max} ms")
    }
}
