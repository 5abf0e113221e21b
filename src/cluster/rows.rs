//! Reads rows wherever they are: in this shard's files, among its hot rows, or at their owners.

use std::ops::Range;

use hopfeed_engine::gather::{GatherError, Quantization, quantize_scattered};
use hopfeed_engine::source::PeerError;
use hopfeed_store::{Adjacency, Column, NEVER, Rows, RowsName, Sharding, read_scattered};
use serde::{Deserialize, Serialize};

use crate::rpc::{Pending, RpcMethod, raw};
use crate::{ShardedSource, block_bytes};

#[derive(Serialize, Deserialize)]
pub struct RowsRequest {
    pub name: RowsName,
    #[serde(with = "raw")]
    pub indices: Vec<u64>,
}

/// Those of a list of rows that one shard owns, and their places in the list.
struct Share {
    peer: usize,
    request: RowsRequest,
    places: Vec<u32>,
}

impl Share {
    /// `answer` starts with a row of `width` bytes for each place. Returns the rest.
    fn place<'a>(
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
struct Routed<'a> {
    rows: Vec<&'a [u8]>,
    places: Vec<u32>,
    calls: Vec<(Share, Pending)>,
}

impl ShardedSource {
    /// `call` starts the call for a peer's share, so there is at most one to each peer.
    fn route<'a>(
        &'a self,
        stored: &'a Rows,
        indices: &[u64],
        call: impl Fn(&Share) -> Pending,
    ) -> Routed<'a> {
        let Sharding { owners, name } = stored.sharding().expect("the rows are sharded");
        let hot = self.hot.get(name).and_then(|hot| hot.get());
        let expected = indices.len() / self.own.count * 5 / 4 + 8;
        let share = |peer| Share {
            peer,
            request: RowsRequest {
                name: name.clone(),
                indices: Vec::with_capacity(expected),
            },
            places: Vec::with_capacity(expected),
        };
        let mut shares: Vec<Share> = (0..self.own.count).map(share).collect();
        let (mut rows, mut places) = (Vec::new(), Vec::new());
        for (place, &index) in (0..).zip(indices) {
            if let Some(row) = hot.and_then(|hot| hot.row(index)) {
                rows.push(row);
                places.push(place);
            } else {
                let share = &mut shares[owners.of(index)];
                share.request.indices.push(index);
                share.places.push(place);
            }
        }
        let own = shares.swap_remove(self.own.index);
        shares.retain(|share| !share.places.is_empty());
        let calls = Vec::from_iter(shares.iter().map(call));
        let indices = stored.paged_in(&own.request.indices).flatten();
        rows.extend(indices.map(|&index| stored.row(index)));
        places.extend(own.places);
        let calls = shares.into_iter().zip(calls).collect();
        Routed {
            rows,
            places,
            calls,
        }
    }

    pub fn fetch_rows(
        &self,
        rows: &Rows,
        indices: &[u64],
        out: &mut [u8],
    ) -> Result<(), PeerError> {
        let width = rows.row_bytes();
        let routed = self.route(rows, indices, |to| {
            self.call(to.peer, RpcMethod::Rows, &to.request)
        });
        read_scattered(&routed.rows, routed.places, |row, place| {
            out[place as usize * width..][..width].copy_from_slice(row);
        });
        for (share, call) in routed.calls {
            PeerError::unless(share.place(&call.bytes(&NEVER)?, width, out)?.is_empty())?;
        }
        Ok(())
    }

    /// Owners quantize their rows, so that these are short between shards too. An answer is the
    /// rows, and then their scales if they have any.
    pub fn fetch_quantized(
        &self,
        column: &Column,
        indices: &[u64],
        quantization: Quantization,
        out: &mut [u8],
    ) -> Result<Vec<f32>, GatherError> {
        let Routed {
            rows,
            places,
            calls,
        } = self.route(&column.rows, indices, |to| {
            self.call(
                to.peer,
                RpcMethod::QuantizedRows,
                &(&to.request, quantization),
            )
        });
        let own_scales = quantize_scattered(column, &rows, &places, quantization, out);
        let width = column.values_per_row() * quantization.dtype().size();
        let has_scales = quantization == Quantization::Int8;
        let mut scales = vec![0f32; if has_scales { indices.len() } else { 0 }];
        for (share, call) in calls {
            let answer = call.bytes(&NEVER)?;
            let mut rest = share.place(&answer, width, out)?;
            if has_scales {
                let scales = bytemuck::cast_slice_mut(&mut scales);
                rest = share.place(rest, size_of::<f32>(), scales)?;
            }
            PeerError::unless(rest.is_empty())?;
        }
        for (place, scale) in places.into_iter().zip(own_scales?) {
            scales[place as usize] = scale;
        }
        Ok(scales)
    }

    /// Writes all of the peers' rows at their places among every row.
    pub fn fetch_peers_rows(&self, rows: &Rows, out: &mut [u8]) -> Result<(), PeerError> {
        let Some(Sharding { owners, name }) = rows.sharding() else {
            return Ok(());
        };
        let (own, width) = (self.own, rows.row_bytes());
        let step = (block_bytes(1) / width).max(1);
        let bytes = |rows: &Range<u64>| rows.start as usize * width..rows.end as usize * width;
        // Each shard starts with the next, so that they do not all ask one at once.
        for peer in (1..own.count).map(|after| (own.index + after) % own.count) {
            for first in owners.range(peer).step_by(step) {
                let rows = first..owners.range(peer).end.min(first + step as u64);
                let answer = self
                    .call(peer, RpcMethod::Run, &(name, &rows))
                    .bytes(&NEVER)?;
                PeerError::unless(answer.len() == bytes(&rows).len())?;
                out[bytes(&rows)].copy_from_slice(&answer);
            }
        }
        Ok(())
    }

    pub fn fetch_ends(
        &self,
        adjacency: &Adjacency,
        positions: &[u64],
    ) -> Result<Vec<(u32, u32)>, PeerError> {
        let call = |to: &Share| self.call(to.peer, RpcMethod::Ends, &to.request);
        let routed = self.route(adjacency.records(), positions, call);
        let mut ends = vec![(0, 0); positions.len()];
        for place in routed.places.into_iter().map(|place| place as usize) {
            ends[place] = adjacency.ends(positions[place]);
        }
        for (share, call) in routed.calls {
            let found: Vec<(u32, u32)> = call.decoded(&NEVER)?;
            PeerError::unless(found.len() == share.places.len())?;
            (share.places.iter().zip(found)).for_each(|(&place, pair)| ends[place as usize] = pair);
        }
        Ok(ends)
    }
}
