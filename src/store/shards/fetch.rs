//! Reads rows wherever they are: in this shard's files, among its hot rows, or at their owners.

use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use super::hot::HotRows;
use super::{NEVER, Owners, PeerError, Pending, Topic, raw};
use crate::store::{Mapping, Rows, copy_rows, read_scattered};

/// A call for this much costs far more in copying than in waiting.
const BLOCK_BYTES: usize = 4 << 20;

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

    pub fn fetcher<'a, I>(&'a self, indices: &'a [I]) -> Fetcher<'a, Part, I> {
        Fetcher {
            rows: self,
            indices,
            block: Vec::new(),
            unread: 0..0,
        }
    }

    fn rows_per_call(&self) -> usize {
        (BLOCK_BYTES / self.row_bytes().max(size_of::<u64>())).max(1)
    }
}

/// Hands out the rows of a list in turn, and holds only a block of them.
pub struct Fetcher<'a, Part, I> {
    rows: &'a Rows<Part>,
    /// Those after the block.
    indices: &'a [I],
    /// Of words, so that rows of any dtype are aligned.
    block: Vec<u64>,
    unread: std::ops::Range<usize>,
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
