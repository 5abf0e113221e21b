//! Which in-edges lie within a seed's time. Times are compared as keys of their own dtype.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use hopfeed_store::{Column, Dtype, EdgeType, Number, Span, read_scattered, search_together};

use crate::index::{IndexError, Indexes, LateEdges};

/// Searches that advance together, so that their cache misses overlap.
const SEARCHES_AT_ONCE: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct TimeBounds {
    /// An edge at the seed's very time is too late.
    pub strict: bool,
    /// An edge more than this before the seed's time is too early.
    pub window: Option<Number>,
    /// Only the latest eligible edges are drawn from, as many as the fan-out.
    pub last: bool,
}

/// The keys of the eligible times.
pub type Period = Range<u128>;

/// For each dtype that a clock has: the period of each root.
pub type Periods = BTreeMap<Dtype, Vec<Period>>;

impl TimeBounds {
    pub fn periods<'a>(
        &self,
        clocks: impl Iterator<Item = &'a Clock>,
        times: &[Number],
    ) -> Periods {
        let clocks = clocks
            .flat_map(|clock| [Some(clock), clock.second()])
            .flatten();
        let mut periods: Periods = clocks.map(|clock| (clock.dtype(), Vec::new())).collect();
        for (&dtype, own) in &mut periods {
            own.extend(times.iter().map(|&time| self.period(dtype, time)));
        }
        periods
    }

    fn period(&self, dtype: Dtype, time: Number) -> Period {
        // Floats would round large whole times, between which a window's fraction reaches none.
        let whole = |window: Number| match window {
            Number::Float(length) if !dtype.is_float() => Some(length.floor() as i128),
            _ => window.whole(),
        };
        let earliest = self.window.map(|window| match (time, whole(window)) {
            (Number::Integer(time), Some(window)) => Number::Integer(time.saturating_sub(window)),
            _ => Number::Float(time.float() - window.float()),
        });
        // An endless window before an endless time has no start.
        let start = (earliest.filter(|time| !time.is_nan())).map(|time| dtype.first_key_from(time));
        start.unwrap_or(0)..match self.strict {
            true => dtype.first_key_from(time),
            false => dtype.first_key_after(time),
        }
    }
}

/// Where the times of an edge type are.
#[derive(Clone, Debug)]
pub struct Clock {
    pub column: Arc<Column>,
    pub is_of_sources: bool,
    /// Each node's in-edges lie by these times, so the eligible ones are a run.
    pub is_sorted: bool,
    /// Other times that may not be after the seed's, and where these do not already imply that.
    second: Option<(Arc<Clock>, Arc<LateEdges>)>,
}

impl Clock {
    pub fn of_edges(edges: &EdgeType, column: Arc<Column>) -> Self {
        Self::new(edges, column, false)
    }

    pub fn of_sources(edges: &EdgeType, column: Arc<Column>) -> Self {
        Self::new(edges, column, true)
    }

    fn new(edges: &EdgeType, column: Arc<Column>, is_of_sources: bool) -> Self {
        // By name, since a shard's column may be a copy.
        let is_named = (edges.ordered_by.as_ref()).is_some_and(|own| own.name == column.name);
        Self {
            is_sorted: is_named && is_of_sources == edges.time.is_none(),
            column,
            is_of_sources,
            second: None,
        }
    }

    /// One of the two is of the edges, and the other of their sources.
    pub fn with_second(
        self,
        second: Self,
        edges: &EdgeType,
        indexes: &Indexes,
    ) -> Result<Self, IndexError> {
        let late = indexes.late_edges(edges, [&self.column, &second.column], self.is_of_sources)?;
        Ok(Self {
            second: Some((Arc::new(second), late)),
            ..self
        })
    }

    pub fn second(&self) -> Option<&Self> {
        self.second.as_ref().map(|(second, _)| &**second)
    }

    /// The second clock and the nodes at which it can rule out an in-edge, unless there are none.
    pub fn second_at(&self) -> Option<(&Self, &LateEdges)> {
        let (second, late) = self.second.as_ref()?;
        (!late.is_empty).then_some((second, late))
    }

    pub fn dtype(&self) -> Dtype {
        self.column.dtype
    }

    #[inline(always)]
    pub fn key(&self, position: u64, source: u32) -> u64 {
        let row = match self.is_of_sources {
            true => source.into(),
            false => position,
        };
        self.column.order_key(row)
    }

    /// Cuts each span down to the edges of its period. The clock must be sorted.
    pub fn narrow(&self, edges: &EdgeType, spans: &mut [Span], periods: &[&Period]) {
        let blocks = spans.chunks_mut(SEARCHES_AT_ONCE);
        for (spans, periods) in blocks.zip(periods.chunks(SEARCHES_AT_ONCE)) {
            let ends = self.search(edges, spans, |index| periods[index].end);
            for (span, end) in spans.iter_mut().zip(ends) {
                span.degree = end - span.first;
            }
            let starts = self.search(edges, spans, |index| periods[index].start);
            for (span, start) in spans.iter_mut().zip(starts) {
                *span = span.last(span.first + span.degree - start);
            }
        }
    }

    /// For each span, the first position whose key is not below its bound.
    fn search(&self, edges: &EdgeType, spans: &[Span], bound: impl Fn(usize) -> u128) -> Vec<u64> {
        let layers = edges.adjacency.layers();
        if layers.is_empty() || !self.is_of_sources {
            return self.search_rows(edges, spans, bound);
        }
        // A layer has its own edges' times at hand, which spares looking up their sources.
        let mut found = Vec::from_iter(spans.iter().map(|span| span.first));
        if (0..spans.len()).all(|index| bound(index) == 0) {
            return found;
        }
        let mut stored = spans.to_vec();
        for layer in layers.iter().rev() {
            layer.count_earlier(&mut stored, &bound, &mut found);
        }
        let ends = self.search_rows(edges, &stored, &bound);
        for ((found, end), stored) in found.iter_mut().zip(ends).zip(stored) {
            *found += end - stored.first;
        }
        found
    }

    /// The same. With the times of the sources, the spans are stored ones.
    fn search_rows(
        &self,
        edges: &EdgeType,
        spans: &[Span],
        bound: impl Fn(usize) -> u128,
    ) -> Vec<u64> {
        let (times, dtype) = (&self.column.rows, self.column.dtype);
        let mut cells = Vec::with_capacity(spans.len());
        let read_keys = |rows: &mut [u64]| {
            if self.is_of_sources {
                cells.clear();
                cells.extend(rows.iter().map(|&row| edges.adjacency.records().row(row)));
                read_scattered(&cells, &mut *rows, |record, row| {
                    *row = bytemuck::pod_read_unaligned::<u32>(&record[..4]).into();
                });
            }
            cells.clear();
            match self.is_of_sources {
                // A stored edge has a stored source, whose time no update changes.
                true => cells.extend(rows.iter().map(|&row| times.stored_run(row, 1))),
                false => cells.extend(rows.iter().map(|&row| times.row(row))),
            }
            read_scattered(&cells, rows, |time, key| *key = dtype.order_key(time));
        };
        search_together(spans.to_vec(), bound, read_keys).collect()
    }
}
