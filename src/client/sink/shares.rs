//! The rows that a shard has referred the client to: which owner has which, and where each goes.

use std::sync::Mutex;

use bytemuck::cast_slice;
use bytes::Bytes;
use hopfeed_proto::{Field, Footer, Header, Piece, Referral, RowsRequest, WantedRows};
use hopfeed_store::{Dtype, locked};

use super::convert::{Converter, SentRows};
use super::target::{Arrival, bytes_of};
use super::{BufferSink, Sink};
use crate::Error;

/// What one shard owns of a batch's rows.
#[derive(Default)]
pub(crate) struct Share {
    pub request: RowsRequest,
    /// For each of the request's lists: the batch's tensors, and its rows' places in them.
    lists: Vec<(Vec<u32>, Vec<u32>)>,
}

fn misreferred() -> Error {
    Error::bad_reply("a referral does not fit its batch")
}

impl BufferSink {
    /// One for each shard. It writes the cached rows, so that only those of the shares are left.
    pub fn shares(&mut self, referrals: &[Referral], shards: usize) -> Result<Vec<Share>, Error> {
        let mut shares = Vec::from_iter((0..shards).map(|_| Share::default()));
        for referral in referrals {
            let has_owners = shards > 0 && referral.ends.len() == shards;
            if !has_owners || referral.tensors.len() != referral.columns.len() {
                return Err(misreferred());
            }
            let indices = self.listed(referral)?;
            for &tensor in &referral.tensors {
                self.take_referred(tensor as usize, indices.len())?;
            }
            let mut places = vec![Vec::with_capacity(indices.len() / shards * 5 / 4); shards];
            for (place, index) in (0..).zip(&indices) {
                let owner = referral.ends.partition_point(|end| end <= index);
                places.get_mut(owner).ok_or_else(misreferred)?.push(place);
            }
            for (share, places) in shares.iter_mut().zip(places) {
                share.add(referral, &indices, places);
            }
        }
        match self.targets.iter().any(|target| target.is_referred) {
            true => Err(misreferred()),
            false => Ok(shares),
        }
    }

    /// The node numbers or the edge positions of a referral's rows.
    fn listed(&mut self, referral: &Referral) -> Result<Vec<u64>, Error> {
        let list = (self.targets.get_mut(referral.list as usize)).ok_or_else(misreferred)?;
        if referral.tensors.contains(&referral.list) {
            let bytes = bytes_of(&list.shape[..1], Dtype::Uint64)?;
            return Ok(cast_slice(&list.arrival.unpacked(8, bytes)?).to_vec());
        }
        let values = list.values.as_deref().filter(|values| !values.is_empty());
        match (values, list.dtype().size()) {
            (Some(values), 8) => Ok(cast_slice(values).to_vec()),
            (Some(values), 4) => Ok(Vec::from_iter(
                cast_slice::<_, u32>(values).iter().map(|&node| node.into()),
            )),
            _ => Err(misreferred()),
        }
    }

    fn take_referred(&mut self, tensor: usize, count: usize) -> Result<(), Error> {
        let has_scales = (self.targets.get(tensor)).is_some_and(|of| of.field.has_scales());
        for tensor in tensor..=tensor + usize::from(has_scales) {
            let target = (self.targets.get_mut(tensor))
                .filter(|target| target.is_referred && target.shape[0] == count as u64);
            let target = target.ok_or_else(misreferred)?;
            target.is_referred = false;
            if target.converter.is_none() {
                target.converter = Some(Converter::of_rows(&target.field, false)?);
            }
            self.make_ready(tensor)?;
            let (converter, values) = self.targets[tensor].converter_and_values();
            converter.write_cached(values);
        }
        Ok(())
    }
}

impl Share {
    fn add(&mut self, referral: &Referral, indices: &[u64], places: Vec<u32>) {
        if places.is_empty() {
            return;
        }
        let own = places.iter().map(|&place| indices[place as usize]);
        let rows = match referral.type_name.contains('/') {
            true => Bytes::copy_from_slice(cast_slice(&Vec::from_iter(own))),
            false => Bytes::copy_from_slice(cast_slice(&Vec::from_iter(own.map(|at| at as u32)))),
        };
        self.request.lists.push(WantedRows {
            type_name: referral.type_name.clone(),
            columns: referral.columns.clone(),
            rows,
        });
        self.lists.push((referral.tensors.clone(), places));
    }
}

/// A tensor of an owner's reply.
struct Part<'a> {
    /// The batch's tensor.
    tensor: usize,
    /// `None` for levels, which the batch has already.
    places: Option<&'a [u32]>,
    row_bytes: usize,
    arrival: Arrival,
}

/// Puts the rows of one owner's reply between those of the others. A second reply for the same
/// share just writes them again.
pub(crate) struct ShareSink<'a> {
    batch: &'a Mutex<BufferSink>,
    parts: Vec<Part<'a>>,
}

impl<'a> ShareSink<'a> {
    pub fn new(
        (batch, share): (&'a Mutex<BufferSink>, &'a Share),
        fields: &[Field],
        header: Header,
    ) -> Result<Self, Error> {
        let wrong = || Error::bad_reply("an owner has other rows than it was asked for");
        let (targets, mut parts) = (&locked(batch).targets, Vec::new());
        let mut sent = fields.iter().zip(&header.shapes);
        let columns = (share.lists.iter())
            .flat_map(|(tensors, places)| tensors.iter().map(move |&at| (at as usize, places)));
        for (rows, places) in columns {
            let of_rows = &targets[rows].field;
            let first = rows.saturating_sub(of_rows.has_levels().into());
            let last = rows + usize::from(of_rows.has_scales());
            for (tensor, target) in (first..).zip(&targets[first..=last]) {
                let (own, (field, shape)) = (&target.field, sent.next().ok_or_else(wrong)?);
                let arrival = Arrival::new(field, shape)?;
                let places = Some(&places[..]).filter(|_| tensor >= rows);
                let is_alike = (field.dtype, &field.shape, &field.quantized)
                    == (own.dtype, &own.shape, &own.quantized);
                let has_all = places.is_none_or(|places| shape.dims[0] == places.len() as u64);
                if !is_alike || !has_all || shape.is_referred {
                    return Err(wrong());
                }
                parts.push(Part {
                    tensor,
                    places,
                    row_bytes: bytes_of(&shape.dims, field.dtype)? / shape.dims[0].max(1) as usize,
                    arrival,
                });
            }
        }
        Ok(Self { batch, parts })
    }
}

impl Sink for ShareSink<'_> {
    type Output = ();

    fn admit(&mut self, piece: &Piece) -> Result<Option<&mut [u8]>, Error> {
        let part = (self.parts.get_mut(piece.tensor as usize)).ok_or_else(misreferred)?;
        part.arrival.admit(piece).map(|_| None)
    }

    fn convert(&mut self, pieces: &[(usize, &[u8])]) -> Result<(), Error> {
        let mut batch = locked(self.batch);
        for (at, &(index, piece)) in pieces.iter().enumerate() {
            let part = &mut self.parts[index];
            let (Some(places), target) = (part.places, &mut batch.targets[part.tensor]) else {
                continue;
            };
            let (width, unpacked) = (part.row_bytes, &mut None);
            let (values, end) = match part.arrival.is_packed() {
                false => (piece, part.arrival.received_bytes),
                true if part.arrival.collect(piece) => {
                    let (size, bytes) = (target.field.dtype.size(), places.len() * width);
                    (
                        &**unpacked.insert(part.arrival.unpacked(size, bytes)?),
                        bytes,
                    )
                }
                true => continue,
            };
            let places = &places[(end - values.len()) / width..end / width];
            let scales = match (target.field.has_scales(), pieces.get(at + 1)) {
                (false, _) => Some(&[][..]),
                (true, next) => (next.filter(|next| next.0 == index + 1))
                    .and_then(|next| bytemuck::try_cast_slice(next.1).ok())
                    .filter(|scales: &&[f32]| scales.len() == places.len()),
            };
            let scales = scales.filter(|_| values.len() == places.len() * width);
            let scales = scales.ok_or_else(super::partial_row)?;
            let (converter, out) = target.converter_and_values();
            converter.scatter(places, SentRows { values, scales }, out);
        }
        Ok(())
    }

    fn finish(self, footer: Footer) -> Result<(), Error> {
        super::require_whole(self.parts.iter().map(|part| &part.arrival))?;
        let batch = &mut locked(self.batch).batch;
        let bytes = self.parts.iter().map(|part| part.arrival.bytes as u64);
        batch.bytes += bytes.sum::<u64>();
        batch.footer.gather_seconds += footer.gather_seconds;
        Ok(())
    }
}
