//! Makes edge ids dense: an id counts the used slots before its own. See [`SlotsEntry`].
//!
//! The used slots are shuffled by range, and each range becomes its part of one small table of
//! bits. That table is mapped wherever ids are written, so it takes no heap.

use std::ops::Range;
use std::path::{Path, PathBuf};

use hopfeed_store::manifest::SlotsEntry;
use hopfeed_store::{BitBlock, Dtype, map_file, rank_in};
use memmap2::Mmap;

use super::seal::{Sealed, Sealing};
use crate::work::{Cursor, Ranges, Sink, Task, Work};
use crate::{BuildError, Result};

const BLOCK_BYTES: u64 = size_of::<BitBlock>() as u64;

pub fn id_dtype(count: u64) -> Dtype {
    match count <= u32::MAX.into() {
        true => Dtype::Uint32,
        false => Dtype::Uint64,
    }
}

#[derive(Clone, Copy)]
pub struct Slots {
    pub rows: u64,
    /// One for each node, where loops are added.
    pub loops: u64,
    pub undirected: bool,
}

impl Slots {
    pub fn of_entry(entry: &SlotsEntry, undirected: bool) -> Self {
        Self {
            rows: entry.rows,
            loops: entry.loops,
            undirected,
        }
    }

    pub fn one_way(self) -> u64 {
        self.rows + self.loops
    }

    pub fn count(self) -> u64 {
        self.one_way() << u8::from(self.undirected)
    }

    /// The direction from the lower node to the higher comes first.
    #[inline(always)]
    pub fn of(self, row: u64, (source, target): (u32, u32)) -> u64 {
        row + self.one_way() * u64::from(self.undirected && source > target)
    }

    #[inline(always)]
    pub fn row(self, slot: u64) -> u64 {
        slot.checked_sub(self.one_way()).unwrap_or(slot)
    }

    fn blocks(self) -> u64 {
        self.count().div_ceil(64)
    }
}

/// Takes the used slots that one task finds.
pub struct SlotShuffler<'a> {
    ranges: Ranges,
    sinks: Vec<Sink<'a>>,
    counts: Vec<u64>,
}

impl SlotShuffler<'_> {
    #[inline(always)]
    pub fn add(&mut self, slot: u64) -> Result<()> {
        let range = self.ranges.index_of(slot / 64);
        self.counts[range] += 1;
        self.sinks[range].write(&slot.to_le_bytes())
    }
}

/// The ids of one edge type.
pub struct EdgeIds {
    pub slots: Slots,
    /// The table of used slots, unless all are.
    pub used: Option<PathBuf>,
}

impl EdgeIds {
    /// Each of `pieces` comes with its count of edges, and `list` finds their slots.
    pub fn assign<Piece: Sync>(
        work: &Work,
        (edge_type, slots): (usize, Slots),
        pieces: &[(Piece, u64)],
        list: impl Fn(&Task, &Piece, &mut SlotShuffler) -> Result<()> + Sync,
    ) -> Result<Self> {
        if pieces.iter().map(|(_, edges)| edges).sum::<u64>() == slots.count() {
            return Ok(Self { slots, used: None });
        }
        // A range is sized by its shuffled slots, so that there are tasks for all threads.
        let ranges = Ranges::new(work.budget, slots.blocks(), slots.count())?;
        let name = |piece: usize, range: usize| format!("slots{edge_type}-{range}-{piece}");
        let tasks = Vec::from_iter(
            (0..)
                .zip(pieces)
                .map(|(at, piece)| ((at, &piece.0), piece.1)),
        );
        let counts = work.stage(
            ("listing edge ids", "edges"),
            &tasks,
            |task, &(at, piece)| {
                let mut shuffler = SlotShuffler {
                    ranges,
                    sinks: task.sinks(ranges.count, 1, |range| name(at, range)),
                    counts: vec![0; ranges.count],
                };
                list(task, piece, &mut shuffler)?;
                shuffler.sinks.into_iter().try_for_each(Sink::finish)?;
                Ok(shuffler.counts)
            },
        )?;

        let mut end = 0;
        let tasks = Vec::from_iter((0..ranges.count).map(|range| {
            let count: u64 = counts.iter().map(|counts| counts[range]).sum();
            end += count;
            ((range, end - count..end), count)
        }));
        let used = work.drafts.join(format!("edges{edge_type}-slots"));
        work.stage(
            ("numbering edges", "edges"),
            &tasks,
            |task, (range, ids)| {
                let shuffled = (0..pieces.len()).map(|piece| task.scratch(&name(piece, *range)));
                write_blocks(task, shuffled, (&used, ranges.range(*range)), ids.clone())
            },
        )?;
        Ok(Self {
            slots,
            used: Some(used),
        })
    }

    /// Whether each edge's id is its row in the input.
    pub fn are_rows(&self) -> bool {
        self.used.is_none() && self.slots.count() == self.slots.rows
    }

    pub fn map(&self) -> Result<IdMap> {
        let map = |path: &PathBuf| map_file(path).map_err(BuildError::reading(path));
        let used = self.used.as_ref().map(map).transpose()?;
        match &used {
            Some(used) if used.len() as u64 != self.slots.blocks() * BLOCK_BYTES => {
                Err(BuildError::ScratchLost)
            }
            _ => Ok(IdMap(used)),
        }
    }

    pub fn seal(&self, sealing: &mut Sealing) {
        if let Some(path) = &self.used {
            sealing.add_file(path, self.slots.blocks() * BLOCK_BYTES);
        }
    }

    pub fn entry(&self, sealed: &Sealed) -> Option<SlotsEntry> {
        (!self.are_rows()).then(|| SlotsEntry {
            rows: self.slots.rows,
            loops: self.slots.loops,
            used: self.used.as_ref().map(|path| sealed.file(path)),
        })
    }
}

/// Writes the blocks `held` of the table at `path`, whose slots have these `ids`.
fn write_blocks(
    task: &Task,
    shuffled: impl Iterator<Item = PathBuf>,
    (path, held): (&Path, Range<u64>),
    ids: Range<u64>,
) -> Result<()> {
    let mut blocks = vec![BitBlock::default(); (held.end - held.start) as usize];
    for file in shuffled {
        let mut slots = Cursor::whole(task.consume(file), task.budget.scratch_buffer(2))?;
        while slots.remaining() > 0 {
            let slot: u64 = slots.value()?;
            blocks[(slot / 64 - held.start) as usize][1] |= 1 << (slot % 64);
        }
    }
    let mut next = ids.start;
    for [before, bits] in &mut blocks {
        *before = next;
        next += u64::from(bits.count_ones());
    }
    if next != ids.end {
        return Err(BuildError::ScratchLost);
    }
    (task.work.disk).write_at(
        path,
        held.start * BLOCK_BYTES,
        bytemuck::cast_slice(&blocks),
    )
}

pub struct IdMap(Option<Mmap>);

impl IdMap {
    #[inline(always)]
    fn block(&self, slot: u64) -> BitBlock {
        match &self.0 {
            Some(used) => bytemuck::cast_slice::<u8, BitBlock>(used)[(slot / 64) as usize],
            None => [slot / 64 * 64, u64::MAX],
        }
    }

    pub fn is_used(&self, slot: u64) -> bool {
        self.block(slot)[1] >> (slot % 64) & 1 == 1
    }

    /// The id of the edge in a slot, or else of the next edge.
    #[inline(always)]
    pub fn id(&self, slot: u64) -> u64 {
        rank_in(self.block(slot), slot)
    }
}
