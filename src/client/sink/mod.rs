//! Puts the tensors of one reply into the buffers where they stay, and writes each value once.
//!
//! On their way, ids become int64, and rows are dequantized and joined with the cache's. A stream
//! brings the values in order. An engine in this process is asked for them, in parallel.

mod cache;
mod convert;
mod gathering;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use cache::Lookup;
pub use cache::{CachedRows, RowCache};
use convert::Converter;
use hopfeed_proto::{Field, Footer, Header};
use hopfeed_store::Dtype;

use crate::{Buffer, BufferPool, Error, LentBuffers, Location};

/// The name of a type, and that of its tensor.
pub type TensorKey = (String, String);

/// These travel in their stored dtype, and PyG indexes with int64.
pub const IDS: [&str; 8] = [
    "n_id",
    "e_id",
    "edge_index",
    "sampled/batch",
    "sampled/seed_edges",
    "input/pairs",
    "input/position",
    "input/e_id",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Finishing {
    /// All tensors stay as they travel.
    #[default]
    Nothing,
    Ids,
    /// Rows are dequantized too.
    Everything,
}

/// What the sinks of an epoch share.
#[derive(Default)]
pub struct Route {
    pub pool: Arc<BufferPool>,
    pub finishing: Finishing,
    /// These stay as they travel, since they are finished on another device. A cached one gets the
    /// tensors `slots/NAME` and `missing/NAME`, by which the device joins it with its cache.
    pub staged: HashSet<TensorKey>,
    pub caches: HashMap<TensorKey, Arc<RowCache>>,
}

pub struct Tensor {
    /// As it travelled.
    pub field: Field,
    pub dtype: Dtype,
    pub shape: Vec<u64>,
    pub values: Buffer,
}

/// A whole reply.
pub struct Batch {
    pub tensors: Vec<Tensor>,
    pub header: Header,
    pub footer: Footer,
    /// Of the values, as they travelled.
    pub bytes: u64,
    /// Of the cached columns, as they would travel: what the cache had, and what it lacked.
    pub hit_bytes: u64,
    pub missed_bytes: u64,
    /// Of the server that has sent it.
    pub location: Option<Location>,
}

impl Batch {
    pub fn num_nodes(&self) -> u64 {
        self.count("n_id")
    }

    pub fn num_edges(&self) -> u64 {
        self.count("edge_index")
    }

    fn count(&self, name: &str) -> u64 {
        let named = self
            .tensors
            .iter()
            .filter(|tensor| tensor.field.name == name);
        named.filter_map(|tensor| tensor.shape.last()).sum()
    }
}

/// A tensor on its way.
struct Target {
    field: Field,
    key: TensorKey,
    /// As it is sent, and then as it is delivered.
    shape: Vec<u64>,
    sent_bytes: usize,
    received_bytes: usize,
    /// Where it is not delivered as it is sent.
    converter: Option<Converter>,
    /// That of a cached tensor is made once the batch's nodes are known.
    values: Option<Buffer>,
}

pub(crate) struct BufferSink {
    route: Arc<Route>,
    lent: Arc<LentBuffers>,
    targets: Vec<Target>,
    batch: Batch,
}

fn bytes_of(shape: &[u64], dtype: Dtype) -> Result<usize, Error> {
    let bytes =
        (shape.iter()).try_fold(dtype.size(), |bytes, &dim| bytes.checked_mul(dim as usize));
    (bytes.filter(|_| !shape.is_empty())).ok_or_else(|| Error::bad_reply("a shape is impossible"))
}

impl BufferSink {
    pub fn new(
        fields: &[Field],
        header: Header,
        route: Arc<Route>,
        lent: Arc<LentBuffers>,
    ) -> Result<Self, Error> {
        if fields.len() != header.shapes.len() {
            return Err(Error::bad_reply("its header does not fit its schema"));
        }
        let sent = fields
            .iter()
            .zip(header.shapes.iter().map(|shape| shape.dims.clone()));
        // No rows are sent of a column that is cached whole.
        let unsent = (route.caches.values().filter(|cache| cache.nodes.is_none()))
            .map(|cache| (&cache.field, cache.shape(0)));
        let target = |(field, shape)| Target::new(field, shape, &route, &lent);
        let targets = sent
            .chain(unsent)
            .map(target)
            .collect::<Result<Vec<_>, _>>()?;
        let batch = Batch {
            tensors: Vec::new(),
            header,
            footer: Footer::default(),
            bytes: targets.iter().map(|target| target.sent_bytes as u64).sum(),
            hit_bytes: 0,
            missed_bytes: 0,
            location: None,
        };
        Ok(Self {
            route,
            lent,
            targets,
            batch,
        })
    }

    /// Counts a piece as received. Returns its place, unless it has to go through [`Self::convert`].
    pub fn admit(&mut self, piece: &hopfeed_proto::Piece) -> Result<Option<&mut [u8]>, Error> {
        let bytes = piece.body_bytes as usize;
        let target = (self.targets.get_mut(piece.tensor as usize)).filter(|target| {
            let start = (piece.offset as usize).checked_mul(target.field.dtype.size());
            start == Some(target.received_bytes)
                && bytes <= target.sent_bytes - target.received_bytes
        });
        let target = target.ok_or_else(|| Error::bad_reply("a chunk does not fit its batch"))?;
        let start = target.received_bytes;
        target.received_bytes += bytes;
        let values = target
            .values
            .as_mut()
            .filter(|_| target.converter.is_none());
        Ok(values.map(|values| &mut values[start..start + bytes]))
    }

    /// Takes the piece of this tensor that was admitted last. Its scales must have come.
    pub fn convert(&mut self, tensor: usize, sent: &[u8]) -> Result<(), Error> {
        self.look_up(tensor)?;
        let (before, after) = self.targets.split_at_mut(tensor + 1);
        let target = &mut before[tensor];
        let converter = target.converter.as_ref().expect("the piece had no place");
        let (start, width) = (target.received_bytes - sent.len(), converter.sent_row_bytes);
        let rows = start / width..target.received_bytes / width;
        let scales = match (target.field.has_scales(), after.first()) {
            (false, _) => Some(&[][..]),
            (true, scales) => scales
                .and_then(Target::received_scales)
                .and_then(|all| all.get(rows.clone())),
        };
        let Some(scales) = scales.filter(|_| sent.len() == rows.len() * width) else {
            return Err(Error::bad_reply(
                "it has part of a row, or a row without its scale",
            ));
        };
        let delivered = converter.delivered_rows(rows);
        let values = target.values.as_mut().expect("it was looked up");
        let out =
            &mut values[delivered.start * converter.row_bytes..delivered.end * converter.row_bytes];
        converter.write(delivered.start, sent, scales, out);
        Ok(())
    }

    /// Gives a tensor that is joined with its cache here a buffer, once its nodes are known.
    fn look_up(&mut self, tensor: usize) -> Result<(), Error> {
        if self.targets[tensor].values.is_some() {
            return Ok(());
        }
        let cache = self.route.caches[&self.targets[tensor].key].clone();
        let (lookup, target) = (self.find_in(&cache, tensor)?, &mut self.targets[tensor]);
        let converter = target.converter.as_mut().expect("a cached tensor has one");
        let bytes = lookup.slots.len() * converter.row_bytes;
        target.values = Some(self.route.pool.take(&target.key, bytes, &self.lent)?);
        target.shape[0] = lookup.slots.len() as u64;
        converter.cached = Some((cache, lookup));
        Ok(())
    }

    /// It fails unless the server has left out just what the cache has.
    fn find_in(&mut self, cache: &RowCache, tensor: usize) -> Result<Lookup, Error> {
        let Target {
            key: (owner, name),
            field,
            shape,
            ..
        } = &self.targets[tensor];
        let is_its_nodes = |of: &&Target| of.key.0 == *owner && of.key.1 == "n_id";
        let nodes = (self.targets.iter().find(is_its_nodes))
            .filter(|of| of.received_bytes == of.sent_bytes);
        let nodes =
            nodes.ok_or_else(|| Error::bad_reply("a cached column comes before its n_id"))?;
        let lookup = cache.look_up(nodes.values.as_deref().unwrap_or_default(), nodes.dtype())?;
        let (count, missing) = (lookup.slots.len() as u64, lookup.missing.len() as u64);
        if (field, shape) != (&cache.field, &cache.shape(missing)) {
            return Err(Error::bad_reply(format!(
                "it has other rows of {name:?} than the cache lacks"
            )));
        }
        self.batch.hit_bytes += (count - missing) * cache.row_bytes();
        self.batch.missed_bytes += missing * cache.row_bytes();
        Ok(lookup)
    }

    /// The tensors by which a device joins this one with its cache, if it has to.
    fn lookup_for_device(&mut self, tensor: usize) -> Result<Vec<Tensor>, Error> {
        let (route, key) = (self.route.clone(), &self.targets[tensor].key);
        let Some(cache) = route.caches.get(key).filter(|_| route.staged.contains(key)) else {
            return Ok(Vec::new());
        };
        let Lookup { slots, missing } = self.find_in(cache, tensor)?;
        let as_tensor = |(kind, numbers): (&str, Vec<u32>)| {
            let field = Field {
                owner: cache.field.owner.clone(),
                name: format!("{kind}/{}", cache.field.name),
                dtype: Dtype::Uint32,
                wide_dtype: None,
                shape: vec![-1],
            };
            let (key, bytes) = (
                (field.owner.clone(), field.name.clone()),
                bytemuck::cast_slice(&numbers),
            );
            let mut values = route.pool.take(&key, bytes.len(), &self.lent)?;
            values.copy_from_slice(bytes);
            Ok(Tensor {
                dtype: field.dtype,
                shape: vec![numbers.len() as u64],
                field,
                values,
            })
        };
        [("slots", slots), ("missing", missing)]
            .into_iter()
            .map(as_tensor)
            .collect()
    }

    /// For a stream that has ended.
    pub fn finish(mut self, footer: Option<Footer>) -> Result<Batch, Error> {
        let is_whole =
            (self.targets.iter()).all(|target| target.received_bytes == target.sent_bytes);
        let incomplete = || Error::bad_reply("the stream ended before its batch was complete");
        self.batch.footer = footer.filter(|_| is_whole).ok_or_else(incomplete)?;
        for tensor in 0..self.targets.len() {
            // All its rows are the cache's, since otherwise its last piece would have finished it.
            if self.targets[tensor].values.is_none() {
                self.look_up(tensor)?;
                let Target {
                    converter, values, ..
                } = &mut self.targets[tensor];
                let (converter, values) = converter
                    .as_ref()
                    .zip(values.as_mut())
                    .expect("it is cached");
                converter.write(0, &[], &[], values);
            }
        }
        self.into_batch()
    }

    fn into_batch(mut self) -> Result<Batch, Error> {
        let mut of_devices = Vec::new();
        for tensor in 0..self.targets.len() {
            of_devices.extend(self.lookup_for_device(tensor)?);
        }
        let tensors = self.targets.into_iter().map(|target| Tensor {
            dtype: target.dtype(),
            field: target.field,
            shape: target.shape,
            values: target.values.expect("every tensor is whole"),
        });
        self.batch.tensors = tensors.chain(of_devices).collect();
        Ok(self.batch)
    }
}

impl Target {
    fn new(
        field: &Field,
        shape: Vec<u64>,
        route: &Route,
        lent: &LentBuffers,
    ) -> Result<Self, Error> {
        let key = (field.owner.clone(), field.name.clone());
        let finishing = match route.staged.contains(&key) {
            true => Finishing::Nothing,
            false => route.finishing,
        };
        let is_cached = finishing != Finishing::Nothing && route.caches.contains_key(&key);
        let converter = if finishing >= Finishing::Ids && IDS.contains(&&*field.name) {
            Some(Converter::of_ids(field.dtype)?)
        } else if is_cached || finishing == Finishing::Everything && field.wide_dtype.is_some() {
            Some(Converter::of_rows(field, &shape)?)
        } else {
            None
        };
        let mut target = Self {
            field: field.clone(),
            sent_bytes: bytes_of(&shape, field.dtype)?,
            received_bytes: 0,
            values: None,
            key,
            shape,
            converter,
        };
        if !is_cached {
            let bytes = bytes_of(&target.shape, target.dtype())?;
            target.values = Some(route.pool.take(&target.key, bytes, lent)?);
        }
        Ok(target)
    }

    /// As it is delivered.
    fn dtype(&self) -> Dtype {
        (self.converter.as_ref()).map_or(self.field.dtype, |converter| converter.dtype)
    }

    fn received_scales(&self) -> Option<&[f32]> {
        bytemuck::try_cast_slice(&self.values.as_ref()?[..self.received_bytes]).ok()
    }
}
