//! One reading of some tables side by side, cut into the pieces that tasks take.

use std::ops::Range;

use hopfeed_schema::Conversion;
use hopfeed_store::IdKind;

use crate::input::{Extract, InputTable, RowReader};
use crate::work::Budget;

/// What a reader takes for an id, and for a value before it is converted, at a guess.
const BYTES_FOR_ID: usize = 16;

/// A column of a table that holds ids of a node type.
#[derive(Clone, Copy, Debug)]
pub struct Mention {
    pub table: usize,
    pub field: usize,
    pub nodes: usize,
}

#[derive(Clone, Debug)]
pub struct Pass {
    pub mentions: Vec<Mention>,
    pub pieces: Vec<Range<u64>>,
    pub block_rows: usize,
}

impl Mention {
    pub fn extract(self, conversion: Conversion) -> Extract {
        Extract {
            table: self.table,
            fields: vec![self.field],
            conversion,
        }
    }
}

impl Pass {
    /// The tables of `mentions` and `others` have equally many rows.
    pub fn new(
        budget: Budget,
        tables: &[InputTable],
        mentions: Vec<Mention>,
        others: &[usize],
        value_bytes: usize,
    ) -> Self {
        let read = mentions.iter().map(|mention| &mention.table).chain(others);
        let read: Vec<&InputTable> = read.map(|&table| &tables[table]).collect();
        let rows = read.iter().map(|table| table.rows()).min().unwrap_or(0);
        let row_bytes = value_bytes + BYTES_FOR_ID * mentions.len();
        let even = budget.pieces(rows, rows.saturating_mul(row_bytes as u64));
        let easy_start =
            |piece: &Range<u64>| read.iter().map(|table| table.easy_start(piece.start)).min();
        let mut cuts: Vec<u64> = even.iter().filter_map(easy_start).chain([rows]).collect();
        cuts.dedup();
        Self {
            mentions,
            pieces: cuts.windows(2).map(|cut| cut[0]..cut[1]).collect(),
            block_rows: budget.block_rows(row_bytes),
        }
    }

    pub fn blocks(&self, piece: usize) -> impl Iterator<Item = Range<u64>> + use<> {
        let (Range { start, end }, step) = (self.pieces[piece].clone(), self.block_rows);
        (start..end)
            .step_by(step)
            .map(move |first| first..end.min(first + step as u64))
    }

    /// Reads a piece's ids as they are spelled, with an output for each mention.
    pub fn spelled_ids<'a>(&self, tables: &'a [InputTable], piece: usize) -> RowReader<'a> {
        let spelled = |mention: &Mention| mention.extract(Conversion::Keys(IdKind::Text));
        self.reader(tables, self.mentions.iter().map(spelled).collect(), piece)
    }

    pub fn reader<'a>(
        &self,
        tables: &'a [InputTable],
        extracts: Vec<Extract>,
        piece: usize,
    ) -> RowReader<'a> {
        RowReader::new(tables, extracts, self.pieces[piece].start, self.block_rows)
    }

    /// A task for each piece, with its rows.
    pub fn tasks<Args>(&self, args: impl Fn(usize) -> Args) -> impl Iterator<Item = (Args, u64)> {
        (self.pieces.iter().enumerate())
            .map(move |(piece, rows)| (args(piece), rows.end - rows.start))
    }
}
