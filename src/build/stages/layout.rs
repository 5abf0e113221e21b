//! Finds out, while the edges are counted, what their files can leave out.
//!
//! The answer depends on the edges alone, and not on how they were cut into buckets.

use hopfeed_store::{IdLayout, OffsetLayout};
use serde::{Deserialize, Serialize};

use super::buckets::{Buckets, Record, source_of, target_of};
use super::count::Counts;

/// How the input's rows go with the ends, over the records of consecutive buckets. Each bucket's
/// records must come by row, or by their ends.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RowPattern {
    /// Some row is not its edge's source.
    differs_from_sources: bool,
    /// The rows do not ascend with (target, source).
    is_unordered: bool,
    highest_row: u64,
    /// The first and the latest record.
    outer: Option<[Mark; 2]>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Mark {
    ends: (u32, u32),
    row: u64,
}

impl RowPattern {
    #[inline(always)]
    pub fn note(&mut self, layout: &Record, record: &[u8]) {
        // Most graphs have no pattern, which their first few records show.
        if !(self.differs_from_sources && self.is_unordered) {
            let (source, row) = (source_of(record), layout.row(record));
            let ends = (target_of(record), source);
            self.extend(&Self {
                differs_from_sources: row != u64::from(source),
                is_unordered: false,
                highest_row: row,
                outer: Some([Mark { ends, row }; 2]),
            });
        }
    }

    #[inline(always)]
    pub fn extend(&mut self, later: &Self) {
        self.differs_from_sources |= later.differs_from_sources;
        self.is_unordered |= later.is_unordered;
        self.highest_row = self.highest_row.max(later.highest_row);
        match (&mut self.outer, later.outer) {
            (Some([_, latest]), Some([next, last])) => {
                self.is_unordered |= next.ends < latest.ends || next.row < latest.row;
                *latest = last;
            }
            (outer, later) => *outer = outer.or(later),
        }
    }
}

pub fn id_layout(buckets: &Buckets, counts: &Counts) -> IdLayout {
    // In all other types an id is the rank of the edge's row among those that are left.
    if buckets.input.undirected || counts.added_loops > 0 || counts.edges == 0 {
        return IdLayout::Stored;
    }
    let rows = &counts.rows;
    let may_be_reordered = buckets.is_timed && counts.max_degree > 1;
    if !rows.differs_from_sources && rows.highest_row < counts.edges {
        IdLayout::Source
    } else if !rows.is_unordered && !may_be_reordered {
        IdLayout::Position
    } else {
        IdLayout::Stored
    }
}

pub fn offset_layout(counts: &Counts) -> OffsetLayout {
    match counts.histogram[..] {
        [0, _] => OffsetLayout::OneEach,
        [_] | [_, _] => OffsetLayout::Ranked,
        _ => OffsetLayout::Listed,
    }
}
