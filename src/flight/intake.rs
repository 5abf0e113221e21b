//! Counts a request's bytes against the limits as they arrive, before they are buffered.

use bytes::{Buf, Bytes};
use futures::{StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tonic::Status;
use tonic::body::Body;

use super::error::RequestError;
use super::ticket::at_most;
use crate::metrics::Unavailable;
use crate::pipeline::{Account, Pipeline, PipelineError};

/// gRPC puts a flag and a length before a message.
pub const PREFIX_BYTES: usize = 5;
/// A request up to this size claims no memory. `--max-calls` bounds these.
const FREE_BYTES: u64 = 64 << 10;
/// The JSON, its numbers once they are parsed, and the job's lists of them.
const COPIES: u64 = 4;

struct Intake {
    account: Account,
    limit: u64,
    prefix: Vec<u8>,
    received: u64,
}

impl Intake {
    fn count(&mut self, data: &Bytes) -> Result<(), RequestError> {
        (self.prefix).extend(data.iter().take(PREFIX_BYTES - self.prefix.len()));
        self.received += data.len() as u64;
        let stated = match &self.prefix[..] {
            [_, length @ ..] if length.len() == 4 => (&mut &*length).get_u32().into(),
            _ => 0,
        };
        let bytes = self
            .received
            .saturating_sub(PREFIX_BYTES as u64)
            .max(stated);
        let remedy = "use a smaller batch_size or a split in place of a list, or write fewer rows";
        at_most("bytes of a request", bytes, self.limit, remedy)?;
        if bytes > FREE_BYTES {
            (self.account.hold_request(bytes * COPIES)).map_err(PipelineError::from)?;
        }
        Ok(())
    }
}

pub fn counted(body: Body, account: Account, pipeline: &Pipeline, limit: u64) -> Body {
    let (patience, metrics) = (pipeline.settings.stall_timeout, pipeline.metrics.clone());
    let intake = Intake {
        account,
        limit,
        prefix: Vec::new(),
        received: 0,
    };
    let frames = stream::try_unfold(
        (body.into_data_stream(), intake, metrics),
        move |(mut body, mut intake, metrics)| async move {
            let next = tokio::time::timeout(patience, body.next()).await;
            let next =
                next.map_err(|_| RequestError::from(metrics.counted(Unavailable::Stalled)))?;
            let Some(data) = next.transpose()? else {
                return Ok::<_, Status>(None);
            };
            intake.count(&data)?;
            Ok(Some((Frame::data(data), (body, intake, metrics))))
        },
    );
    Body::new(StreamBody::new(frames.fuse()))
}
