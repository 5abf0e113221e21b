//! The edges that one layer puts among those beneath it, in order of their positions.
//!
//! A hub's list is never copied. Edges that follow one another are a **run**, and rows that come in
//! order of time make one run for each target.

use std::hint::select_unpredictable;
use std::ops::Range;

use super::{AppendedEdge, Found, SortedKeys};
use crate::{Span, prefetch, search_together};

/// A list of counts takes less time than a search, and up to this many times the memory.
const SPARSEST_LIST: usize = 4;

#[derive(Debug)]
pub struct Insertions {
    /// The count of the edges beneath. An edge's id is this plus its row.
    pub(crate) first_id: u64,
    /// Each edge's source and row.
    pub(crate) records: Vec<[u32; 2]>,
    /// Empty where edges do not lie by time.
    times: Vec<u64>,
    earliest: u64,
    by_target: ByTarget,
    /// The position at which each run starts.
    runs: SortedKeys,
    /// The edges before each run, and then all.
    before_runs: Vec<u32>,
}

/// Each list has the edges before each of its targets, and then all.
#[derive(Debug)]
enum ByTarget {
    /// The targets count up from this one, as the rows of a table with a foreign key do.
    OneEach(u32),
    Listed(u32, Vec<u32>),
    Searched(SortedKeys, Vec<u32>),
}

/// At least one run, with the edges before each and then before the next.
#[derive(Clone, Copy)]
pub(super) struct Runs<'a> {
    starts: &'a [u64],
    before: &'a [u32],
}

impl Runs<'_> {
    /// The layer's edges before a position, and whether one of them is at it.
    #[inline(always)]
    pub fn count_before(self, position: u64) -> (u64, bool) {
        let begun = self.starts.partition_point(|&start| start <= position);
        self.count_in(begun.saturating_sub(1), position)
    }

    /// The same, given the last run that starts before the position, or else the first.
    #[inline(always)]
    fn count_in(self, run: usize, position: u64) -> (u64, bool) {
        let [before, before_next] = [run, run + 1].map(|at| u64::from(self.before[at]));
        let edge = before + position.saturating_sub(self.starts[run]);
        (
            edge.min(before_next),
            (edge < before_next) & (position >= self.starts[run]),
        )
    }

    /// For the span that they are over.
    #[inline(always)]
    pub fn split(self, span: Span) -> (Range<u64>, Span) {
        let own = self.count_in(0, span.first).0
            ..self
                .count_in(self.starts.len() - 1, span.first + span.degree)
                .0;
        let beneath = Span {
            first: span.first - own.start,
            degree: span.degree - (own.end - own.start),
        };
        (own, beneath)
    }

    /// The ranks after a span's first edges that are all stored, and before its last that all are not.
    #[inline(always)]
    pub fn mixed_ranks(self, span: Span, own: &Range<u64>) -> (u64, u64) {
        let (last, after) = (self.starts.len() - 1, span.first + span.degree);
        let rank_of = |run: usize| self.starts[run].clamp(span.first, after) - span.first;
        let is_in_first = own.start < self.before[1].into();
        let start = select_unpredictable(
            own.is_empty(),
            span.degree,
            rank_of(usize::from(!is_in_first).min(last)),
        );
        let end = self.starts[last] + u64::from(self.before[last + 1] - self.before[last]);
        (
            start,
            select_unpredictable(end >= after, rank_of(last), span.degree).max(start),
        )
    }
}

impl ByTarget {
    fn new(edges: &[AppendedEdge]) -> Self {
        let lists = || edges.chunk_by(|one, next| one.target == next.target);
        let (first, last) = (edges[0].target, edges[edges.len() - 1].target);
        let (count, extent) = (lists().count(), (last - first) as usize + 1);
        if count == edges.len() && count == extent {
            return Self::OneEach(first);
        }
        let (is_dense, mut before) = (extent <= SPARSEST_LIST * count, vec![0]);
        for list in lists() {
            let earlier = before[before.len() - 1];
            if is_dense {
                before.resize((list[0].target - first) as usize + 1, earlier);
            }
            before.push(earlier + list.len() as u32);
        }
        let targets = lists().map(|list| list[0].target.into());
        match is_dense {
            true => Self::Listed(first, before),
            false => Self::Searched(SortedKeys::new(targets.collect()), before),
        }
    }
}

impl Insertions {
    /// The edges ascend, and there is at least one.
    pub(super) fn new(edges: &[AppendedEdge], first_id: u64, is_timed: bool) -> Self {
        let (mut starts, mut before_runs, mut count) = (Vec::new(), vec![0], 0);
        for run in edges.chunk_by(|one, next| one.place == next.place) {
            starts.push(run[0].place + u64::from(count));
            count += run.len() as u32;
            before_runs.push(count);
        }
        let timed = if is_timed { edges } else { &[] };
        Self {
            first_id,
            records: edges.iter().map(|edge| [edge.source, edge.row]).collect(),
            times: timed.iter().map(|edge| edge.time).collect(),
            earliest: timed.iter().map(|edge| edge.time).min().unwrap_or(0),
            by_target: ByTarget::new(edges),
            runs: SortedKeys::new(starts),
            before_runs,
        }
    }

    pub fn count(&self) -> u64 {
        self.records.len() as u64
    }

    /// Which of its edges go to the target.
    #[inline(always)]
    pub fn of_target(&self, target: u32) -> Span {
        let (start, end) = match &self.by_target {
            ByTarget::OneEach(first) => {
                let before = |target: u32| target.saturating_sub(*first).min(self.count() as u32);
                (before(target), before(target + 1))
            }
            ByTarget::Listed(first, counts) => {
                let place = |target: u32| target.saturating_sub(*first) as usize;
                let before = |target: u32| counts[place(target).min(counts.len() - 1)];
                (before(target), before(target + 1))
            }
            ByTarget::Searched(targets, counts) => {
                let rank = targets.count_below(target.into());
                let is_touched = targets.keys().get(rank) == Some(&target.into());
                (counts[rank], counts[rank + usize::from(is_touched)])
            }
        };
        Span {
            first: start.into(),
            degree: (end - start).into(),
        }
    }

    /// Turns the spans that these targets have beneath it into those with its edges.
    pub(crate) fn lift_spans(&self, targets: &[u32], spans: &mut [Span]) {
        for &target in targets {
            match &self.by_target {
                ByTarget::OneEach(_) => break,
                ByTarget::Listed(first, counts) => {
                    prefetch(
                        counts
                            .as_ptr()
                            .wrapping_add(target.saturating_sub(*first) as usize),
                    );
                }
                ByTarget::Searched(touched, _) => touched.prefetch_bucket(target.into()),
            }
        }
        for (span, &target) in spans.iter_mut().zip(targets) {
            *span = self.span_over(target, *span);
        }
    }

    /// A target's span, given the one that it has beneath.
    #[inline(always)]
    pub(crate) fn span_over(&self, target: u32, beneath: Span) -> Span {
        let own = self.of_target(target);
        Span {
            first: beneath.first + own.first,
            degree: beneath.degree + own.degree,
        }
    }

    pub(crate) fn target_of(&self, edge: u64) -> u32 {
        let rank = |counts: &[u32]| counts[1..].partition_point(|&end| u64::from(end) <= edge);
        match &self.by_target {
            ByTarget::OneEach(first) => first + edge as u32,
            ByTarget::Listed(first, counts) => first + rank(counts) as u32,
            ByTarget::Searched(targets, counts) => targets.keys()[rank(counts)] as u32,
        }
    }

    /// Whether a position is one of its edges or one beneath, and how many of that kind follow
    /// from there on.
    #[inline(always)]
    pub(crate) fn find(&self, position: u64) -> (Found<u64>, u64) {
        let (runs, starts) = (self.runs.count_below(position + 1), self.runs.keys());
        let before_next = u64::from(self.before_runs[runs]);
        if let Some(last) = runs.checked_sub(1) {
            let edge = u64::from(self.before_runs[last]) + position - starts[last];
            if edge < before_next {
                return (Found::Here(edge), before_next - edge);
            }
        }
        let next = starts.get(runs).copied().unwrap_or(u64::MAX);
        (Found::Beneath(position - before_next), next - position)
    }

    /// The runs that a span's positions may lie in or after.
    #[inline(always)]
    pub(super) fn runs_over(&self, span: Span) -> Runs<'_> {
        let (starts, after) = (self.runs.keys(), span.first + span.degree);
        let first = self.runs.count_below(span.first + 1).saturating_sub(1);
        let is_begun = |run: usize| starts.get(run).is_some_and(|&start| start < after);
        let end = match is_begun(first + 2) {
            true => self.runs.count_below(after),
            false => first + 1 + usize::from(is_begun(first + 1)),
        };
        Runs {
            starts: &starts[first..end],
            before: &self.before_runs[first..=end],
        }
    }

    /// Starts loading what a search for these spans will read, so that the misses overlap.
    pub fn prefetch_runs(&self, spans: &[Span]) {
        spans
            .iter()
            .for_each(|span| self.runs.prefetch_bucket(span.first));
        for span in spans {
            let run = self.runs.count_before_bucket(span.first);
            for near in [run.wrapping_sub(1), run + 3] {
                prefetch(self.runs.keys().as_ptr().wrapping_add(near));
                prefetch(self.before_runs.as_ptr().wrapping_add(near));
            }
        }
    }

    /// Parts a span into its own edges and the span beneath.
    #[inline(always)]
    pub fn split(&self, span: Span) -> (Range<u64>, Span) {
        self.runs_over(span).split(span)
    }

    /// Adds to each count its own edges in that span whose time's key is below the bound, and leaves
    /// in the span those beneath that still have to be searched.
    pub fn count_earlier(
        &self,
        spans: &mut [Span],
        bound: impl Fn(usize) -> u128,
        counts: &mut [u64],
    ) {
        self.prefetch_runs(spans);
        let (mut open, mut owns) = (Vec::new(), Vec::new());
        for (index, span) in spans.iter_mut().enumerate() {
            let runs = self.runs_over(*span);
            let (own, beneath) = runs.split(*span);
            if u128::from(self.earliest) < bound(index) {
                // From this one on, its own edges come after all those beneath.
                let tail = own.end - (span.degree - runs.mixed_ranks(*span, &own).1);
                open.push((index, own.start, tail));
                owns.push(Span {
                    first: own.start,
                    degree: own.end - own.start,
                });
            }
            *span = beneath;
        }
        let read_times = |edges: &mut [u64]| {
            edges
                .iter_mut()
                .for_each(|edge| *edge = self.times[*edge as usize]);
        };
        let ends = search_together(owns, |at| bound(open[at].0), read_times);
        for (&(index, start, tail), end) in open.iter().zip(ends) {
            let earlier_beneath = spans[index].degree * u64::from(end > tail);
            counts[index] += end - start + earlier_beneath;
            spans[index].degree -= earlier_beneath;
        }
    }

    /// Where an edge from beneath has moved.
    pub fn position_over(&self, beneath: u64) -> u64 {
        let (starts, mut runs) = (self.runs.keys(), 0..self.runs.keys().len());
        while !runs.is_empty() {
            let middle = runs.start.midpoint(runs.end);
            match starts[middle] - u64::from(self.before_runs[middle]) <= beneath {
                true => runs.start = middle + 1,
                false => runs.end = middle,
            }
        }
        beneath + u64::from(self.before_runs[runs.start])
    }

    /// Those of its own edges to one target, ascending.
    pub fn positions_to(&self, target: u32) -> impl Iterator<Item = u64> {
        let Span { first, degree } = self.of_target(target);
        (first..first + degree).map(|edge| {
            let run = self.before_runs[1..].partition_point(|&end| u64::from(end) <= edge);
            self.runs.keys()[run] + edge - u64::from(self.before_runs[run])
        })
    }

    /// Those of its own edges, ascending.
    pub fn positions(&self) -> impl Iterator<Item = u64> {
        let runs = self.runs.keys().iter().zip(self.before_runs.windows(2));
        runs.flat_map(|(&start, ends)| start..start + u64::from(ends[1] - ends[0]))
    }
}
