//! Reads rows wherever they are: in this shard's files, among its hot rows, or at their owners.

use std::ops::Range;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use super::hot::HotRows;
use super::{NEVER, Owners, PeerError, Pending, Topic, raw, stretch_bytes};
use crate::store::{Mapping, Rows, copy_rows, read_scattered};

/// Bounds the indices in a question, where rows are narrow.
const MOST_ROWS_AT_ONCE: usize = 1 << 17;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableName {
    /// A node type or an edge type.
    pub owner: String,
    /// `None` for an edge type's records.
    pub column: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RowsAsked {
    pub table: TableName,
    #[serde(with = "raw")]
    pub indices: Vec<u64>,
}

/// What rows that are spread over shards know of the others.
#[derive(Debug)]
pub(in crate::store) struct Away {
    pub owners: Owners,
    pub table: TableName,
    pub hot: OnceLock<HotRows>,
}

/// Those of a list of rows that one peer owns, and their places in the list.
pub struct Share {
    pub peer: usize,
    pub asked: RowsAsked,
    pub places: Vec<u32>,
}

impl Away {
    pub fn new(owners: Owners, table: TableName) -> Self {
        let hot = OnceLock::new();
        Self { owners, table, hot }
    }
}

impl Share {
    /// `answer` starts with a row of `width` bytes for each place. Returns the rest.
    pub fn place<'a>(
        &self,
        answer: &'a [u8],
        width: usize,
        out: &mut [u8],
    ) -> Result<&'a [u8], PeerError> {
        let rows = answer.split_at_checked(self.places.len() * width);
        let (rows, rest) = rows.ok_or(PeerError::Malformed)?;
        for (row, &place) in rows.chunks_exact(width).zip(&self.places) {
            out[place as usize * width..][..width].copy_from_slice(row);
        }
        Ok(rest)
    }
}

/// The rows that are at hand with their places, and the calls for the others.
pub struct Dealt<'a> {
    pub rows: Vec<&'a [u8]>,
    pub places: Vec<u32>,
    pub calls: Vec<(Share, Pending)>,
}

impl<Part: Mapping> Rows<Part> {
    /// `None` if all rows are here.
    pub fn owners(&self) -> Option<&Owners> {
        self.away.as_ref().map(|away| &away.owners)
    }

    /// For rows that have [`Rows::owners`]. `ask` starts the call for a peer's share.
    pub fn deal<I: Copy + Into<u64>>(
        &self,
        indices: &[I],
        ask: impl Fn(&Share) -> Pending,
    ) -> Dealt<'_> {
        let Away { owners, table, hot } = self.away.as_ref().expect("the rows are spread");
        let (own, hot) = (owners.group.own, hot.get());
        let expected = indices.len() / own.count * 5 / 4 + 8;
        let share = |peer| Share {
            peer,
            asked: RowsAsked {
                table: table.clone(),
                indices: Vec::with_capacity(expected),
            },
            places: Vec::with_capacity(expected),
        };
        let mut shares: Vec<Share> = (0..own.count).map(share).collect();
        let (mut rows, mut places) = (Vec::new(), Vec::new());
        for (place, index) in (0..).zip(indices.iter().map(|&index| index.into())) {
            if let Some(row) = hot.and_then(|hot| hot.row(index)) {
                rows.push(row);
                places.push(place);
            } else {
                let share = &mut shares[owners.of(index)];
                share.asked.indices.push(index);
                share.places.push(place);
            }
        }
        let own = shares.swap_remove(own.index);
        shares.retain(|share| !share.places.is_empty());
        let calls = shares.into_iter().map(|share| {
            let call = ask(&share);
            (share, call)
        });
        let calls = calls.collect();
        let indices = self.paged_in(&own.asked.indices).flatten();
        rows.extend(indices.map(|&index| self.row(index)));
        places.extend(own.places);
        Dealt {
            rows,
            places,
            calls,
        }
    }

    /// As [`copy_rows`], with at most one call to each peer.
    pub fn fetch<I: Copy + Into<u64>>(
        &self,
        indices: &[I],
        out: &mut [u8],
    ) -> Result<(), PeerError> {
        let Some(Owners { group, .. }) = self.owners() else {
            copy_rows(self, indices, out);
            return Ok(());
        };
        let width = self.row_bytes();
        let dealt = self.deal(indices, |to| group.ask(to.peer, Topic::Rows, &to.asked));
        read_scattered(&dealt.rows, dealt.places, |row, place| {
            out[place as usize * width..][..width].copy_from_slice(row);
        });
        for (share, call) in dealt.calls {
            PeerError::unless(share.place(&call.bytes(&NEVER)?, width, out)?.is_empty())?;
        }
        Ok(())
    }

    /// [`Rows::fetch`] for any number of rows, in calls of a bounded size.
    pub fn fetch_all(
        &self,
        mut indices: impl Iterator<Item = u64>,
        out: &mut [u8],
    ) -> Result<(), PeerError> {
        let count = self.rows_per_call();
        for out in out.chunks_mut((count * self.row_bytes()).max(1)) {
            self.fetch(&Vec::from_iter(indices.by_ref().take(count)), out)?;
        }
        Ok(())
    }

    /// Every row, in order.
    pub fn fetch_whole(&self, out: &mut [u8]) -> Result<(), PeerError> {
        let Away { owners, table, .. } = self.away.as_ref().expect("the rows are spread");
        let (own, width) = (owners.group.own, self.row_bytes());
        let step = (stretch_bytes(1) / width).max(1);
        let bytes = |rows: &Range<u64>| rows.start as usize * width..rows.end as usize * width;
        // Each shard starts with the next, so that they do not all ask one at once.
        for peer in (1..own.count).map(|after| (own.index + after) % own.count) {
            for first in owners.range(peer).step_by(step) {
                let rows = first..owners.range(peer).end.min(first + step as u64);
                let answer = owners
                    .group
                    .ask(peer, Topic::Run, &(table, &rows))
                    .bytes(&NEVER)?;
                PeerError::unless(answer.len() == bytes(&rows).len())?;
                out[bytes(&rows)].copy_from_slice(&answer);
            }
        }
        let mut out = &mut out[bytes(&owners.own())];
        for run in self.runs(owners.own()) {
            (out.split_off_mut(..run.len())
                .expect("they are the same rows"))
            .copy_from_slice(run);
        }
        Ok(())
    }

    pub fn fetcher<'a, I>(&'a self, indices: &'a [I]) -> Fetcher<'a, Part, I> {
        Fetcher {
            rows: self,
            indices,
            block: Vec::new(),
            unread: 0..0,
        }
    }

    fn rows_per_call(&self) -> usize {
        let shards = self.owners().map_or(1, |owners| owners.group.own.count);
        (stretch_bytes(shards) / self.row_bytes().max(1)).clamp(1, MOST_ROWS_AT_ONCE)
    }
}

/// Hands out the rows of a list in turn, and holds only a block of them.
pub struct Fetcher<'a, Part, I> {
    rows: &'a Rows<Part>,
    /// Those after the block.
    indices: &'a [I],
    /// Of words, so that rows of any dtype are aligned.
    block: Vec<u64>,
    unread: Range<usize>,
}

impl<Part: Mapping, I: Copy + Into<u64>> Fetcher<'_, Part, I> {
    #[inline]
    pub fn next_row(&mut self) -> Result<&[u8], PeerError> {
        let width = self.rows.row_bytes();
        if self.unread.is_empty() {
            let count = self.rows.rows_per_call().min(self.indices.len());
            let indices = self.indices.split_off(..count).expect("at most all");
            self.block.resize((count * width).div_ceil(8), 0);
            let out = &mut bytemuck::cast_slice_mut(&mut self.block)[..count * width];
            self.rows.fetch(indices, out)?;
            self.unread = 0..count;
        }
        let row = self
            .unread
            .next()
            .expect("no more rows are read than listed");
        Ok(&bytemuck::cast_slice(&self.block)[row * width..][..width])
    }
}
