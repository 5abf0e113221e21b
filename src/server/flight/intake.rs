//! Counts a request's bytes against the limits as they arrive, before they are buffered.

use bytes::{Buf, Bytes};
use futures::{StreamExt, stream};
use hopfeed_engine::RequestError;
use hopfeed_engine::metrics::Unavailable;
use hopfeed_engine::pipeline::{Account, Pipeline};
use hopfeed_engine::plan::at_most;
use hopfeed_proto::Encoded;
use hopfeed_proto::framing::PREFIX_BYTES;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tonic::Status;
use tonic::body::Body;

use super::parsed_size::parsed_size;
use super::status;

/// The usual size of a request with its parsed form. [`parsed`] reserves more where it is more.
const COPIES: u64 = 4;
/// Of all requests, only a descriptor starts with this protobuf tag, which is that of its type.
const DESCRIPTOR_TAG: u8 = 0x08;
/// The tag before each part of a descriptor's path. JSON never has this byte.
const PATH_TAG: u8 = 0x1a;
/// A part takes this much once it is decoded, however short it is.
const PATH_PART_BYTES: u64 = 80;

struct Intake {
    account: Account,
    limit: u64,
    /// With the message's first byte.
    prefix: Vec<u8>,
    received: u64,
    path_parts: u64,
}

impl Intake {
    fn count(&mut self, data: &Bytes) -> Result<(), RequestError> {
        (self.prefix).extend(data.iter().take(PREFIX_BYTES + 1 - self.prefix.len()));
        self.received += data.len() as u64;
        let stated =
            (self.prefix.get(1..PREFIX_BYTES)).map_or(0, |mut length| length.get_u32().into());
        let bytes = self
            .received
            .saturating_sub(PREFIX_BYTES as u64)
            .max(stated);
        let remedy = "use a smaller batch_size or a split in place of a list, or write fewer rows";
        at_most("bytes of a request", bytes, self.limit, remedy)?;
        if bytes > Account::FREE_BYTES {
            if self.prefix.get(PREFIX_BYTES) == Some(&DESCRIPTOR_TAG) {
                self.path_parts += memchr::memchr_iter(PATH_TAG, data).count() as u64;
            }
            let needed = bytes * COPIES + self.path_parts * PATH_PART_BYTES;
            self.account.hold(needed)?;
        }
        Ok(())
    }
}

/// Reserves what `copies` of the parsed request take, before it is parsed.
pub(super) fn hold_parsed(
    account: &Account,
    request: &Bytes,
    copies: u64,
) -> Result<(), RequestError> {
    if request.len() as u64 > Account::FREE_BYTES {
        account.hold(copies * parsed_size(request))?;
    }
    Ok(())
}

pub(super) fn parsed<T: Encoded>(account: &Account, request: &Bytes) -> Result<T, RequestError> {
    hold_parsed(account, request, 1)?;
    Ok(T::decode(request)?)
}

pub fn counted(body: Body, account: Account, pipeline: &Pipeline, limit: u64) -> Body {
    let (patience, metrics) = (pipeline.settings.stall_timeout, pipeline.metrics.clone());
    let intake = Intake {
        account,
        limit,
        prefix: Vec::new(),
        received: 0,
        path_parts: 0,
    };
    let frames = stream::try_unfold(
        (body.into_data_stream(), intake, metrics),
        move |(mut body, mut intake, metrics)| async move {
            let next = tokio::time::timeout(patience, body.next()).await;
            let next = next.map_err(|_| status(metrics.counted(Unavailable::Stalled)))?;
            let Some(data) = next.transpose()? else {
                return Ok::<_, Status>(None);
            };
            intake.count(&data).map_err(status)?;
            Ok(Some((Frame::data(data), (body, intake, metrics))))
        },
    );
    Body::new(StreamBody::new(frames.fuse()))
}
