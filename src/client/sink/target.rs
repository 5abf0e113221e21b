//! One tensor of a reply on its way into its buffer.

use hopfeed_proto::packing::{packed_bytes, unpack};
use hopfeed_proto::{Field, Piece, Run, Shape};
use hopfeed_store::Dtype;

use super::convert::Converter;
use super::{Finishing, IDS, Route, TensorKey};
use crate::{Buffer, Error, LentBuffers};

/// Counts a tensor's pieces in a stream, and collects them if they are packed.
pub(super) struct Arrival {
    /// In the stream.
    pub bytes: usize,
    pub received_bytes: usize,
    value_bytes: usize,
    runs: Vec<Run>,
    packed: Vec<u8>,
}

pub(super) fn bytes_of(shape: &[u64], dtype: Dtype) -> Result<usize, Error> {
    let bytes =
        (shape.iter()).try_fold(dtype.size(), |bytes, &dim| bytes.checked_mul(dim as usize));
    (bytes.filter(|_| !shape.is_empty())).ok_or_else(|| Error::bad_reply("a shape is impossible"))
}

impl Arrival {
    pub fn new(field: &Field, shape: &Shape) -> Result<Self, Error> {
        let fits = |(&dim, &stated): (&u64, &i64)| stated < 0 || stated as u64 == dim;
        if shape.dims.len() != field.shape.len() || !shape.dims.iter().zip(&field.shape).all(fits) {
            return Err(Error::bad_reply("a shape is impossible"));
        }
        let bytes = match shape.runs.is_empty() && !shape.is_referred {
            true => bytes_of(&shape.dims, field.dtype)?,
            false => packed_bytes(&shape.runs).ok_or_else(mispacked)?,
        };
        Ok(Self {
            bytes,
            received_bytes: 0,
            value_bytes: field.dtype.size(),
            runs: shape.runs.clone(),
            packed: Vec::new(),
        })
    }

    pub fn is_packed(&self) -> bool {
        !self.runs.is_empty()
    }

    pub fn is_whole(&self) -> bool {
        self.received_bytes == self.bytes
    }

    /// Counts the piece as received, and returns the byte at which it starts.
    pub fn admit(&mut self, piece: &Piece) -> Result<usize, Error> {
        let (start, bytes) = (self.received_bytes, piece.body_bytes as usize);
        let is_next = (piece.offset as usize).checked_mul(self.value_bytes) == Some(start);
        if !is_next || bytes > self.bytes - start || bytes == 0 {
            return Err(Error::bad_reply("a chunk does not fit its batch"));
        }
        self.received_bytes += bytes;
        Ok(start)
    }

    /// Keeps a piece that is packed. Returns whether it was the last.
    pub fn collect(&mut self, piece: &[u8]) -> bool {
        self.packed.extend_from_slice(piece);
        self.is_whole()
    }

    /// Writes the collected values as integers of `size` bytes.
    pub fn unpack(&mut self, size: usize, out: &mut [u8]) -> Result<(), Error> {
        unpack(&self.runs, std::mem::take(&mut self.packed), size, out).ok_or_else(mispacked)
    }

    /// The same into memory of its own, which has `bytes` and is aligned for any dtype.
    pub fn unpacked(&mut self, size: usize, bytes: usize) -> Result<Buffer, Error> {
        let mut values = Buffer::zeroed(bytes)?;
        self.unpack(size, &mut values).map(|()| values)
    }
}

fn mispacked() -> Error {
    Error::bad_reply("a tensor is not packed as its header says")
}

pub(super) struct Target {
    pub field: Field,
    pub key: TensorKey,
    /// The count of rows that the server has, and the shape of a row as it is delivered. The count
    /// becomes the batch's once the tensor is joined with its cache.
    pub shape: Vec<u64>,
    pub arrival: Arrival,
    pub is_referred: bool,
    /// Where it is not delivered as it is sent.
    pub converter: Option<Converter>,
    /// That of a cached tensor is made once the batch's nodes are known.
    pub values: Option<Buffer>,
}

impl Target {
    pub fn new(
        field: &Field,
        shape: &Shape,
        route: &Route,
        lent: &LentBuffers,
    ) -> Result<Self, Error> {
        let key = (field.owner.clone(), field.name.clone());
        let finishing = match route.finishing {
            _ if route.staged.contains(&key) => Finishing::Nothing,
            finishing if route.quantized.contains(&key) => finishing.min(Finishing::Ids),
            finishing => finishing,
        };
        let is_cached = finishing != Finishing::Nothing && route.caches.contains_key(&key);
        let quantized = (field.quantized.as_ref()).filter(|_| finishing == Finishing::Everything);
        let converter = if finishing >= Finishing::Ids && IDS.contains(&&*field.name) {
            Some(Converter::of_ids(field.dtype)?)
        } else if is_cached || quantized.is_some() {
            Some(Converter::of_rows(field, quantized.is_some())?)
        } else {
            None
        };
        let mut target = Self {
            field: field.clone(),
            shape: shape.dims.clone(),
            arrival: Arrival::new(field, shape)?,
            is_referred: shape.is_referred,
            values: None,
            key,
            converter,
        };
        if let Some(quantized) = quantized {
            target.shape.truncate(1);
            (target.shape).extend(quantized.wide_shape.iter().skip(1).map(|&dim| dim as u64));
        }
        let bytes = bytes_of(&target.shape, target.dtype())?;
        if !is_cached {
            target.values = Some(route.pool.take(&target.key, bytes, lent)?);
        }
        Ok(target)
    }

    /// As it is delivered.
    pub fn dtype(&self) -> Dtype {
        (self.converter.as_ref()).map_or(self.field.dtype, |converter| converter.dtype)
    }

    /// Whether it can be written without anything from the reply's other tensors.
    pub fn is_ready(&self) -> bool {
        self.values.is_some() && !self.converter.as_ref().is_some_and(Converter::lacks_levels)
    }

    /// For a tensor that is ready, and is not delivered as it is sent.
    pub fn converter_and_values(&mut self) -> (&Converter, &mut [u8]) {
        let both = self.converter.as_ref().zip(self.values.as_deref_mut());
        both.expect("it is ready")
    }

    /// What has come of a tensor of float32.
    pub fn received_floats(&self) -> Option<&[f32]> {
        let is_plain = self.field.dtype == Dtype::Float32 && !self.arrival.is_packed();
        let values = self.values.as_ref().filter(|_| is_plain)?;
        match self.arrival.received_bytes {
            0 => Some(&[]),
            bytes => bytemuck::try_cast_slice(values.get(..bytes)?).ok(),
        }
    }
}
