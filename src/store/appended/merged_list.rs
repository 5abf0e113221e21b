//! One target's edges where a layer lies over the files, for drawing many of them.
//!
//! Mostly the stored edges come first and the appended ones last. Which of the two a draw falls on is
//! a coin toss, so only a draw between them, among late rows, takes a branch.

use std::hint::select_unpredictable;

use super::Insertions;
use super::insertions::Runs;
use crate::{Adjacency, IdLayout, Span};

pub struct MergedList<'a> {
    runs: Runs<'a>,
    first: u64,
    /// The ranks from the first appended edge to the last stored one.
    mixed: (u64, u64),
    /// The appended edges before the span, and the stored ones in it.
    num_before: u64,
    num_stored: u64,
    appended: &'a [u32],
    first_appended_id: u64,
    stored: &'a [u32],
    stride: usize,
    /// All ones where a stored edge's id is its stored position.
    id_mask: u64,
}

impl<'a> MergedList<'a> {
    /// `layer` is the only one of `adjacency`, and the span lies within one target's.
    #[inline(always)]
    pub fn new(adjacency: &'a Adjacency, layer: &'a Insertions, span: Span) -> Self {
        let runs = layer.runs_over(span);
        let (own, stored) = runs.split(span);
        Self {
            runs,
            first: span.first,
            mixed: runs.mixed_ranks(span, &own),
            num_before: own.start,
            num_stored: stored.degree,
            appended: layer.records.as_flattened(),
            first_appended_id: layer.first_id,
            stored: adjacency.stored_words(stored),
            stride: adjacency.records().row_bytes() / 4,
            id_mask: u64::MAX * u64::from(adjacency.id_layout() == IdLayout::Position),
        }
    }

    /// The record of the edge of a rank, which is not read, and what its id counts from.
    #[inline(always)]
    pub fn record(&self, rank: u64) -> (&'a [u32], u64) {
        let (start, end) = self.mixed;
        let (before, is_appended) = match rank.wrapping_sub(start) < end - start {
            true => self.runs.count_before(self.first + rank),
            false => (
                self.num_before + rank.saturating_sub(self.num_stored),
                rank >= end,
            ),
        };
        let position = self.first + rank - before;
        let row = position - (self.first - self.num_before);
        let stored = (self.stored, row, self.stride, position & self.id_mask);
        let appended = (self.appended, before, 2, self.first_appended_id);
        let words = select_unpredictable(is_appended, appended.0, stored.0);
        let row = select_unpredictable(is_appended, appended.1, stored.1) as usize;
        let stride = select_unpredictable(is_appended, appended.2, stored.2);
        (
            &words[row * stride..][..stride],
            select_unpredictable(is_appended, appended.3, stored.3),
        )
    }

    /// What a record adds to the id that [`MergedList::record`] gave, where ids have 32 bits.
    #[inline(always)]
    pub fn id_in(record: &[u32], layout: IdLayout) -> u32 {
        record[record.len() - 1] * u32::from(record.len() > 1 || layout != IdLayout::Position)
    }
}
