//! Puts the tensors of one reply into the buffers where they stay, and writes each value once.
//!
//! On their way, ids become int64, and rows are dequantized and joined with the cache's. A stream
//! brings the values in order, and those that shards own come in a stream from each. An engine in
//! this process is asked for them, in parallel.

mod cache;
mod convert;
mod gathering;
mod shares;
mod target;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bytemuck::cast_slice;
use cache::Lookup;
pub use cache::{CachedRows, RowCache};
use convert::SentRows;
use hopfeed_proto::{Field, Footer, Header, Piece, Shape};
use hopfeed_store::Dtype;
pub(crate) use shares::{Share, ShareSink};
use target::{Arrival, Target};

use crate::{Buffer, BufferPool, Error, LentBuffers, Location};

/// The name of a type, and that of its tensor.
pub type TensorKey = (String, String);

/// These travel in their stored dtype, and PyG indexes with int64.
pub const IDS: [&str; 10] = [
    "n_id",
    "e_id",
    "edge_index",
    "sampled/batch",
    "sampled/seed_edges",
    "sampled/ppr_edges",
    "input/rows",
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
    /// These are joined with their caches, scales and all, and not dequantized.
    pub quantized: HashSet<TensorKey>,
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
#[derive(Default)]
pub struct Batch {
    pub tensors: Vec<Tensor>,
    pub header: Header,
    pub footer: Footer,
    /// Of the values, as they travelled.
    pub bytes: u64,
    /// Of the cached columns, as they would travel: what the cache had, and what it lacked.
    pub hit_bytes: u64,
    pub missed_bytes: u64,
    /// Whether a shard has fetched its rows, because this client cannot reach their owners.
    pub is_relayed: bool,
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

/// Takes the pieces of one stream.
pub(crate) trait Sink {
    type Output;

    /// Counts a piece as received. Returns its place, unless it has to go through [`Sink::convert`].
    fn admit(&mut self, piece: &Piece) -> Result<Option<&mut [u8]>, Error>;

    /// Takes the pieces of one message that had no place, each with its tensor.
    fn convert(&mut self, pieces: &[(usize, &[u8])]) -> Result<(), Error>;

    /// It fails unless every value has come.
    fn finish(self, footer: Footer) -> Result<Self::Output, Error>;
}

pub(crate) fn incomplete() -> Error {
    Error::bad_reply("the stream ended before its batch was complete")
}

fn require_whole<'a>(mut arrivals: impl Iterator<Item = &'a Arrival>) -> Result<(), Error> {
    (arrivals.all(Arrival::is_whole).then_some(())).ok_or_else(incomplete)
}

fn partial_row() -> Error {
    Error::bad_reply("it has part of a row, or a row without its scale")
}

pub(crate) struct BufferSink {
    route: Arc<Route>,
    lent: Arc<LentBuffers>,
    targets: Vec<Target>,
    pub batch: Batch,
}

impl Sink for BufferSink {
    /// It still lacks the rows that were referred.
    type Output = Self;

    fn admit(&mut self, piece: &Piece) -> Result<Option<&mut [u8]>, Error> {
        let target = (self.targets.get_mut(piece.tensor as usize))
            .ok_or_else(|| Error::bad_reply("a chunk does not fit its batch"))?;
        let start = target.arrival.admit(piece)?;
        let is_as_sent = target.converter.is_none() && !target.arrival.is_packed();
        let values = target.values.as_mut().filter(|_| is_as_sent);
        Ok(values.map(|values| &mut values[start..target.arrival.received_bytes]))
    }

    fn convert(&mut self, pieces: &[(usize, &[u8])]) -> Result<(), Error> {
        for &(tensor, piece) in pieces {
            let arrival = &mut self.targets[tensor].arrival;
            if !arrival.is_packed() {
                let end = arrival.received_bytes;
                self.convert_rows(tensor, piece, end)?;
            } else if arrival.collect(piece) {
                self.unpack(tensor)?;
            }
        }
        Ok(())
    }

    fn finish(mut self, footer: Footer) -> Result<Self, Error> {
        require_whole(self.targets.iter().map(|target| &target.arrival))?;
        self.batch.footer = footer;
        for tensor in 0..self.targets.len() {
            // All its rows are the cache's, since otherwise its last piece would have finished it.
            if self.targets[tensor].values.is_none() && !self.targets[tensor].is_referred {
                self.make_ready(tensor)?;
                let (converter, values) = self.targets[tensor].converter_and_values();
                converter.write(0, SentRows::default(), values);
            }
        }
        Ok(self)
    }
}

impl BufferSink {
    pub fn new(
        fields: &[Field],
        mut header: Header,
        route: Arc<Route>,
        lent: Arc<LentBuffers>,
    ) -> Result<Self, Error> {
        if fields.len() != header.shapes.len() {
            return Err(Error::bad_reply("its header does not fit its schema"));
        }
        let plain = |dims| Shape {
            dims,
            ..Shape::default()
        };
        // No rows are sent of a column that is cached whole.
        let unsent = (route.caches.values().filter(|cache| cache.nodes.is_none()))
            .map(|cache| Target::new(&cache.field, &plain(cache.shape(0)), &route, &lent));
        let sent = (fields.iter().zip(&header.shapes))
            .map(|(field, shape)| Target::new(field, shape, &route, &lent));
        let targets = sent.chain(unsent).collect::<Result<Vec<_>, _>>()?;
        // A batch is the same in every form.
        for shape in &mut header.shapes {
            *shape = plain(std::mem::take(&mut shape.dims));
        }
        let batch = Batch {
            header,
            bytes: targets.iter().map(|of| of.arrival.bytes as u64).sum(),
            ..Batch::default()
        };
        Ok(Self {
            route,
            lent,
            targets,
            batch,
        })
    }

    pub fn empty() -> Self {
        Self::new(&[], Header::default(), Arc::default(), Arc::default()).expect("it has no tensor")
    }

    /// For a packed tensor that has come whole. A referred one's list is unpacked when it is used.
    fn unpack(&mut self, tensor: usize) -> Result<(), Error> {
        let target = &mut self.targets[tensor];
        let (size, sent_dtype) = (target.dtype().size(), target.field.dtype);
        match &mut target.values {
            _ if target.is_referred => Ok(()),
            _ if sent_dtype.is_float() || target.field.quantized.is_some() => {
                Err(Error::bad_reply("only integers can be packed"))
            }
            Some(values) => target.arrival.unpack(size, values),
            None => {
                let bytes = target::bytes_of(&target.shape, sent_dtype)?;
                let values = target.arrival.unpacked(size, bytes)?;
                self.convert_rows(tensor, &values, bytes)
            }
        }
    }

    /// Takes the sent bytes of a tensor that end at `end`. Their scales must have come.
    fn convert_rows(&mut self, tensor: usize, values: &[u8], end: usize) -> Result<(), Error> {
        self.make_ready(tensor)?;
        let (before, after) = self.targets.split_at_mut(tensor + 1);
        let has_scales = before[tensor].field.has_scales();
        let (converter, out) = before[tensor].converter_and_values();
        let width = converter.sent_row_bytes;
        let rows = (end - values.len()) / width..end / width;
        let scales = match (has_scales, after.first()) {
            (false, _) => Some(&[][..]),
            (true, scales) => {
                (scales.and_then(Target::received_floats)).and_then(|all| all.get(rows.clone()))
            }
        };
        let scales = scales.filter(|_| values.len() == rows.len() * width);
        let scales = scales.ok_or_else(partial_row)?;
        let (rows, bytes) = (converter.delivered_rows(rows), converter.row_bytes);
        let out = &mut out[rows.start * bytes..rows.end * bytes];
        converter.write(rows.start, SentRows { values, scales }, out);
        Ok(())
    }

    /// Gives a tensor what it needs of those before it: its levels, and with a cache its nodes.
    fn make_ready(&mut self, tensor: usize) -> Result<(), Error> {
        if self.targets[tensor].is_ready() {
            return Ok(());
        }
        let cache = self.route.caches.get(&self.targets[tensor].key).cloned();
        let (before, target) = self.targets.split_at_mut(tensor);
        let converter = target[0].converter.as_mut().expect("it is not as sent");
        if converter.lacks_levels() {
            let sent = before.last().and_then(Target::received_floats);
            let table = cache.as_ref().map(|cache| &cache.levels[..]).or(sent);
            converter.set_levels(table.unwrap_or_default())?;
        }
        let Some(cache) = cache else {
            return Ok(());
        };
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
            .filter(|of| of.arrival.is_whole() && !of.is_referred && of.dtype().size() >= 4);
        let nodes =
            nodes.ok_or_else(|| Error::bad_reply("a cached column comes before its n_id"))?;
        let lookup = cache.look_up(nodes.values.as_deref().unwrap_or_default(), nodes.dtype())?;
        let (count, missing) = (lookup.slots.len() as u64, lookup.missing.len() as u64);
        if *field != cache.field || shape[0] != missing {
            return Err(Error::bad_reply(format!(
                "it has other rows of {name:?} than the cache lacks"
            )));
        }
        self.batch.hit_bytes += (count - missing) * cache.row_bytes();
        self.batch.missed_bytes += missing * cache.row_bytes();
        Ok(lookup)
    }

    /// The tensor `KIND/NAME` beside a cached one, of values of four bytes.
    fn beside(&self, of: &Field, kind: &str, dtype: Dtype, bytes: &[u8]) -> Result<Tensor, Error> {
        let key = (of.owner.clone(), format!("{kind}/{}", of.name));
        let mut values = self.route.pool.take(&key, bytes.len(), &self.lent)?;
        values.copy_from_slice(bytes);
        Ok(Tensor {
            field: Field {
                owner: key.0,
                name: key.1,
                dtype,
                shape: vec![-1],
                quantized: None,
            },
            dtype,
            shape: vec![bytes.len() as u64 / 4],
            values,
        })
    }

    /// What a cached tensor that is not dequantized here needs for that: on a device, the lists by
    /// which it is joined, and otherwise the scales of all its rows.
    fn companions(&mut self, tensor: usize) -> Result<Vec<Tensor>, Error> {
        let (route, target) = (self.route.clone(), &self.targets[tensor]);
        let Some(cache) = route.caches.get(&target.key) else {
            return Ok(Vec::new());
        };
        if route.staged.contains(&target.key) {
            let Lookup { slots, missing } = self.find_in(cache, tensor)?;
            let beside = |(kind, numbers): (&str, Vec<u32>)| {
                self.beside(&cache.field, kind, Dtype::Uint32, cast_slice(&numbers))
            };
            let lists = [("slots", slots), ("missing", missing)];
            return lists.into_iter().map(beside).collect();
        }
        let converter = (target.converter.as_ref())
            .filter(|converter| !converter.dequantizes() && target.field.has_scales());
        let Some((_, Lookup { slots, missing })) = converter.and_then(|of| of.cached.as_ref())
        else {
            return Ok(Vec::new());
        };
        let kept = cache.sent_rows().scales;
        let mut scales = Vec::from_iter(slots.iter().map(|&slot| kept[slot as usize]));
        if !missing.is_empty() {
            let sent = self.targets[tensor + 1].values.as_deref();
            let sent: &[f32] = cast_slice(sent.expect("scales are never cached"));
            (missing.iter().zip(sent)).for_each(|(&row, &scale)| scales[row as usize] = scale);
        }
        let scales = self.beside(&cache.field, "scale", Dtype::Float32, cast_slice(&scales));
        Ok(vec![scales?])
    }

    pub fn into_batch(mut self) -> Result<Batch, Error> {
        let mut companions = Vec::new();
        for tensor in 0..self.targets.len() {
            companions.extend(self.companions(tensor)?);
        }
        for cache in self.route.caches.values() {
            if let Some(quantized) = &cache.field.quantized
                && cache.nodes.is_none()
                && cache.field.has_levels()
            {
                let table = cast_slice(&cache.levels);
                let row_shape = quantized.wide_shape.iter().skip(1).map(|&dim| dim as u64);
                companions.push(Tensor {
                    shape: [2].into_iter().chain(row_shape).collect(),
                    ..self.beside(&cache.field, "levels", Dtype::Float32, table)?
                });
            }
        }
        let tensors = self.targets.into_iter().map(|target| Tensor {
            dtype: target.dtype(),
            field: target.field,
            shape: target.shape,
            values: target.values.expect("every tensor is whole"),
        });
        self.batch.tensors = tensors.collect();
        for Tensor { field, .. } in &companions {
            let is_replaced = |of: &Field| (&of.owner, &of.name) == (&field.owner, &field.name);
            (self.batch.tensors).retain(|tensor| !is_replaced(&tensor.field));
        }
        self.batch.tensors.extend(companions);
        Ok(self.batch)
    }
}
