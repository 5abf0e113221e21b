//! Reads rows wherever they are: in this shard's files, among its hot rows, or at their owners.

use std::sync::Arc;

use std::ops::Range;

use hopfeed_engine::Graph;
use hopfeed_engine::gather::{DoesNotFit, GatherError, quantize_scattered};
use hopfeed_engine::source::PeerError;
use hopfeed_store::quantization::Codec;
use hopfeed_store::{Column, EdgeType, NEVER, Owners, Rows, RowsName, Sharding, read_scattered};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::hot_rows::HotRows;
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
    /// `answer` has a row of `width` bytes for each place.
    fn place(&self, answer: &[u8], width: usize, out: &mut [u8]) -> Result<(), PeerError> {
        PeerError::unless(answer.len() == self.places.len() * width)?;
        for (row, &place) in answer.chunks_exact(width).zip(&self.places) {
            out[place as usize * width..][..width].copy_from_slice(row);
        }
        Ok(())
    }
}

/// The rows that are at hand with their places, and the calls for the others.
struct Routed<'a> {
    rows: Vec<&'a [u8]>,
    places: Vec<u32>,
    calls: Vec<(Share, Pending)>,
}

impl ShardedSource {
    fn hot_rows(&self, rows: &Rows) -> Option<Arc<HotRows>> {
        self.hot.of(&rows.sharding()?.name)
    }

    /// `call` starts the call for a peer's share, so there is at most one to each peer.
    fn route<'a>(
        &'a self,
        (stored, hot): (&'a Rows, Option<&'a HotRows>),
        indices: &[u64],
        call: impl Fn(&Share) -> Pending,
    ) -> Routed<'a> {
        let Sharding { owners, name } = stored.sharding().expect("the rows are sharded");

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
            if let Some(row) = hot
                .filter(|_| stored.is_stored(index))
                .and_then(|hot| hot.row(index))
            {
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
        let hot = self.hot_rows(rows);
        let routed = self.route((rows, hot.as_deref()), indices, |to| {
            self.call(to.peer, RpcMethod::Rows, &to.request)
        });
        read_scattered(&routed.rows, routed.places, |row, place| {
            out[place as usize * width..][..width].copy_from_slice(row);
        });
        for (share, call) in routed.calls {
            share.place(&call.bytes(&NEVER)?, width, out)?;
        }
        Ok(())
    }

    /// Owners quantize their rows, so that these are short between shards too.
    pub fn fetch_quantized(
        &self,
        (graph, column): (&Graph, &Column),
        indices: &[u64],
        codec: &Codec,
        out: &mut [u8],
    ) -> Result<(), GatherError> {
        let levels = codec.levels.as_ref().map_or(&[][..], |of| of.table());
        let hot = self.hot_rows(&column.rows);
        let routed = self.route((&column.rows, hot.as_deref()), indices, |to| {
            let request = (&to.request, codec.quantization, levels);
            self.call(to.peer, RpcMethod::QuantizedRows, &request)
        });
        let places = routed.places.into_iter().map(|place| place as usize);
        quantize_scattered(column, (&routed.rows, places), codec, out)
            .map_err(|place| DoesNotFit::at(graph, column, indices[place], codec.quantization))?;
        for (share, call) in routed.calls {
            share.place(&call.bytes(&NEVER)?, codec.record_bytes(), out)?;
        }
        Ok(())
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

    /// Has the owner of each of an edge type's targets or positions answer for it.
    pub fn ask_owners<T: Clone + Default + DeserializeOwned>(
        &self,
        (edges, owners): (&EdgeType, &Owners),
        method: RpcMethod,
        indices: &[u64],
        here: impl Fn(u64) -> T,
    ) -> Result<Vec<T>, PeerError> {
        let mut places = vec![Vec::new(); self.own.count];
        (indices.iter().enumerate())
            .for_each(|(place, &index)| places[owners.of(index)].push(place));
        let call = |peer: usize| {
            let request = RowsRequest {
                name: RowsName {
                    owner: edges.name.clone(),
                    column: None,
                    copy: None,
                },
                indices: places[peer].iter().map(|&place| indices[place]).collect(),
            };
            (peer, self.call(peer, method, &request))
        };
        let calls = Vec::from_iter(
            self.peers()
                .filter(|&peer| !places[peer].is_empty())
                .map(call),
        );
        let mut all = vec![T::default(); indices.len()];
        (places[self.own.index].iter()).for_each(|&place| all[place] = here(indices[place]));
        for (peer, call) in calls {
            let found: Vec<T> = call.decoded(&NEVER)?;
            PeerError::unless(found.len() == places[peer].len())?;
            (places[peer].iter().zip(found)).for_each(|(&place, answer)| all[place] = answer);
        }
        Ok(all)
    }
}
