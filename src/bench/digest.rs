//! Checks that a reply is whole, and reduces it to a digest of its tensors.
//!
//! Each tensor has a hash of its own, so that it does not matter how they were cut into chunks.

use arrow_flight::FlightData;
use arrow_schema::{DataType, Field, Schema};
use bytes::Buf;
use xxhash_rust::xxh3::Xxh3Default;

use super::frames::Frames;
use crate::client::Failure;
use crate::flight::proto::{Chunk, Footer, Header, Piece};

// The field numbers of `FlightData`. All its fields have a length in front.
const DATA_HEADER: u64 = 2;
const APP_METADATA: u64 = 3;
const DATA_BODY: u64 = 1000;

pub(super) struct Digested {
    pub digest: u64,
    pub bytes: u64,
    pub nodes: u64,
    pub edges: u64,
    pub footer: Footer,
}

struct Tensor {
    name: String,
    value_bytes: u64,
    bytes: u64,
    hash: Xxh3Default,
}

impl Tensor {
    fn new(field: &Field) -> Option<Self> {
        let DataType::List(item) = field.data_type() else {
            return None;
        };
        let mut hash = Xxh3Default::new();
        hash.update(field.name().as_bytes());
        hash.update(field.metadata().get("dtype")?.as_bytes());
        Some(Self {
            name: field.metadata().get("name")?.clone(),
            value_bytes: item.data_type().primitive_width()? as u64,
            bytes: 0,
            hash,
        })
    }
}

pub(super) async fn digest(mut frames: Frames<'_>) -> Result<Digested, Failure> {
    let (mut tensors, mut header, mut footer) = (None, None, None);
    while frames.has_more().await? {
        let (fields, end) = read_up_to_body(&mut frames).await?;
        if let Some(tensors) = tensors.as_deref_mut() {
            let chunk: Chunk = serde_json::from_slice(&fields.app_metadata)
                .map_err(|cause| frames.malformed(cause))?;
            read_body(&mut frames, &chunk.pieces, tensors).await?;
            (header, footer) = (header.or(chunk.header), chunk.footer);
        } else {
            let schema = Schema::try_from(&fields).map_err(|cause| frames.malformed(cause))?;
            let listed = schema.fields().iter().map(|field| Tensor::new(field));
            let listed: Option<Vec<_>> = listed.collect();
            tensors = Some(listed.ok_or_else(|| frames.malformed("a column is no tensor"))?);
        }
        frames.skip_to(end).await?;
    }
    let (Some(tensors), Some(header), Some(footer)) = (tensors, header, footer) else {
        return Err(frames.malformed("it lacks its header or its footer"));
    };
    finish(&tensors, &header, footer, frames.position)
        .ok_or_else(|| frames.malformed("its values do not fill its shapes"))
}

/// Also returns the position at which the message ends. The body is its last field.
async fn read_up_to_body(frames: &mut Frames<'_>) -> Result<(FlightData, u64), Failure> {
    let len = frames.take(5).await?.slice(1..).get_u32();
    let (mut fields, end) = (FlightData::new(), frames.position + u64::from(len));
    while frames.position < end {
        let (field, len) = (frames.varint().await? >> 3, frames.varint().await?);
        match field {
            DATA_HEADER => fields.data_header = frames.take(len).await?,
            APP_METADATA => fields.app_metadata = frames.take(len).await?,
            DATA_BODY => break,
            _ => frames.pass(len, |_| ()).await?,
        }
    }
    Ok((fields, end))
}

async fn read_body(
    frames: &mut Frames<'_>,
    pieces: &[Piece],
    tensors: &mut [Tensor],
) -> Result<(), Failure> {
    let start = frames.position;
    for piece in pieces {
        let tensor = (tensors.get_mut(piece.tensor as usize))
            .filter(|tensor| piece.offset.checked_mul(tensor.value_bytes) == Some(tensor.bytes))
            .ok_or_else(|| frames.malformed("a piece does not follow the one before"))?;
        frames.skip_to(start + u64::from(piece.body_start)).await?;
        let bytes = piece.body_bytes.into();
        frames.pass(bytes, |part| tensor.hash.update(part)).await?;
        tensor.bytes += bytes;
    }
    Ok(())
}

fn finish(tensors: &[Tensor], header: &Header, footer: Footer, bytes: u64) -> Option<Digested> {
    let mut whole = Xxh3Default::new();
    whole.update(&serde_json::to_vec(header).ok()?);
    let (mut nodes, mut edges) = (0, 0);
    for (index, tensor) in tensors.iter().enumerate() {
        let mut dims = header.shapes.get(index)?.dims.iter().copied();
        if dims.try_fold(tensor.value_bytes, u64::checked_mul)? != tensor.bytes {
            return None;
        }
        whole.update(&tensor.hash.digest().to_le_bytes());
        match tensor.name.as_str() {
            "n_id" => nodes += tensor.bytes / tensor.value_bytes,
            "edge_index" => edges += tensor.bytes / tensor.value_bytes / 2,
            _ => {}
        }
    }
    Some(Digested {
        digest: whole.digest(),
        bytes,
        nodes,
        edges,
        footer,
    })
}
