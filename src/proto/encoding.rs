//! A request on the wire: proto3 JSON, and after a zero byte its long arrays in binary.
//!
//! Protobuf's own encoding would drop a field that an older server does not know, and so give
//! another batch. JSON lets the server refuse it.

use std::mem::take;

use bytes::{Buf, BufMut, Bytes};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::request::Kind;
use crate::{
    DescribeRequest, IdTranslation, InspectRequest, OpenTableRequest, Request, SupplyRequest,
    TableHold, WriteRequest,
};

#[derive(Debug, thiserror::Error)]
pub enum Malformed {
    #[error("the request is not the JSON that proto/hopfeed/v1/request.proto describes: {0}")]
    Json(#[from] serde_json::Error),
    #[error("the arrays after the request's JSON are not as proto/hopfeed/v1/request.proto says")]
    Arrays,
}

/// A field that may travel in binary.
pub enum Array<'a> {
    Signed(&'a mut Vec<i64>),
    Unsigned(&'a mut Vec<u64>),
    Bytes(&'a mut Bytes),
}

impl Array<'_> {
    fn take(self) -> Bytes {
        match self {
            Self::Signed(values) => bytemuck::cast_slice(&take(values)).to_vec().into(),
            Self::Unsigned(values) => bytemuck::cast_slice(&take(values)).to_vec().into(),
            Self::Bytes(values) => take(values),
        }
    }

    /// Fails for a part of a number, and where the JSON had values too.
    pub fn fill(self, bytes: Bytes) -> Result<(), Malformed> {
        let (words, rest) = bytes.as_chunks();
        match self {
            _ if bytes.is_empty() => {}
            Self::Signed(values) if values.is_empty() && rest.is_empty() => {
                values.extend(words.iter().copied().map(i64::from_le_bytes))
            }
            Self::Unsigned(values) if values.is_empty() && rest.is_empty() => {
                values.extend(words.iter().copied().map(u64::from_le_bytes))
            }
            Self::Bytes(values) if values.is_empty() => *values = bytes,
            _ => return Err(Malformed::Arrays),
        }
        Ok(())
    }
}

pub fn to_json(message: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(message).expect("generated messages have only text keys")
}

/// The JSON, and the arrays if there are any. No JSON has a zero byte.
pub fn split_arrays(encoded: &Bytes) -> (&[u8], Option<Bytes>) {
    match memchr::memchr(0, encoded) {
        Some(at) => (&encoded[..at], Some(encoded.slice(at + 1..))),
        None => (encoded, None),
    }
}

pub trait Encoded: Serialize + DeserializeOwned {
    /// With their names, in the order in which they travel.
    fn arrays(&mut self) -> Vec<(&'static str, Array<'_>)> {
        Vec::new()
    }

    fn encode(mut self) -> Bytes {
        let arrays = Vec::from_iter(self.arrays().into_iter().map(|(_, array)| array.take()));
        let mut encoded = to_json(&self);
        if arrays.iter().any(|array| !array.is_empty()) {
            encoded.push(0);
            for array in arrays {
                encoded.put_u64_le(array.len() as u64);
                encoded.extend_from_slice(&array);
            }
        }
        encoded.into()
    }

    fn decode(encoded: &Bytes) -> Result<Self, Malformed> {
        let (json, arrays) = split_arrays(encoded);
        let mut message: Self = serde_json::from_slice(json)?;
        let Some(mut rest) = arrays else {
            return Ok(message);
        };
        for (_, array) in message.arrays() {
            let length = (rest.try_get_u64_le().ok()).filter(|&length| length <= rest.len() as u64);
            array.fill(rest.split_to(length.ok_or(Malformed::Arrays)? as usize))?;
        }
        rest.is_empty().then_some(message).ok_or(Malformed::Arrays)
    }
}

impl Encoded for Request {
    fn arrays(&mut self) -> Vec<(&'static str, Array<'_>)> {
        let mut arrays = Vec::new();
        let sample = match &mut self.kind {
            Some(Kind::Sample(sample)) => Some(sample),
            Some(Kind::Hottest(hottest)) => hottest.sample.as_mut(),
            Some(Kind::Read(read)) => {
                arrays.push(("ids", Array::Signed(&mut read.ids)));
                None
            }
            Some(Kind::Rows(rows)) => {
                let lists = rows.lists.iter_mut();
                arrays.extend(lists.map(|list| ("rows", Array::Bytes(&mut list.rows))));
                None
            }
            None => None,
        };
        if let Some(seeds) = sample.and_then(|sample| sample.seeds.as_mut()) {
            arrays.push(("ids", Array::Signed(&mut seeds.ids)));
            arrays.push(("target_ids", Array::Signed(&mut seeds.target_ids)));
            let positions = seeds.positions.iter_mut();
            arrays.extend(positions.map(|of| ("values", Array::Unsigned(&mut of.values))));
        }
        arrays.extend(self.supplies.iter_mut().flat_map(Encoded::arrays));
        let tables = self.new_rows.iter_mut();
        arrays.extend(tables.map(|table| ("arrow", Array::Bytes(&mut table.arrow))));
        arrays
    }
}

impl Encoded for SupplyRequest {
    fn arrays(&mut self) -> Vec<(&'static str, Array<'_>)> {
        vec![("values", Array::Bytes(&mut self.values))]
    }
}

impl Encoded for DescribeRequest {}
impl Encoded for IdTranslation {}
impl Encoded for InspectRequest {}
impl Encoded for OpenTableRequest {}
impl Encoded for TableHold {}
impl Encoded for WriteRequest {}
