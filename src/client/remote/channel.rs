//! One gRPC call at a time on one connection: its messages, and the status that ends it.

use std::sync::Arc;

use bytes::Bytes;
use hopfeed_proto::framing::{self, APP_METADATA, DATA_BODY, DATA_HEADER, PREFIX_BYTES};
use hopfeed_proto::{Chunk, Code, Field, Header, REASON_TRAILER, Reason, Refusal, SUBJECT_TRAILER};

use super::http2::Http2;
use crate::sink::{Sink, incomplete};
use crate::{Error, Kind, Progress};

/// Values that have to be converted wait in a buffer, which is kept up to this size.
const MOST_KEPT_SCRATCH_BYTES: usize = 16 << 20;
const TAKEN_AT_ONCE: usize = 1 << 20;

pub(super) struct Channel {
    pub http2: Http2,
    /// As it was when the connection was made.
    pub bearer: Option<String>,
    /// The last reply's schema, which the next one nearly always repeats.
    schema: (Vec<u8>, Arc<[Field]>),
    /// It is of words, so that values of any dtype are aligned.
    scratch: Vec<u64>,
}

/// A `FlightData` up to its body.
#[derive(Default)]
struct MessageHead {
    data_header: Vec<u8>,
    app_metadata: Vec<u8>,
    body_bytes: usize,
}

impl Channel {
    pub fn new(http2: Http2, bearer: Option<String>) -> Self {
        Self {
            http2,
            bearer,
            schema: Default::default(),
            scratch: Vec::new(),
        }
    }

    /// The error that the response has ended with, or begun with, if any.
    fn status(&self) -> Result<(), Error> {
        let number = |name| {
            std::str::from_utf8(self.http2.header(name)?)
                .ok()?
                .parse()
                .ok()
        };
        let text = |name| self.http2.header(name).unwrap_or_default();
        let Some(code) = number("grpc-status").map(Code) else {
            return Err(from_http_status(number(":status").unwrap_or(0)));
        };
        let own = std::str::from_utf8(text(REASON_TRAILER))
            .ok()
            .and_then(Reason::from_str_name);
        let reason = own.or(code.usual_reason()).unwrap_or_default();
        let refusal = Refusal::decode(reason, text(SUBJECT_TRAILER), text("grpc-message"));
        let (kind, name) = match code {
            Code::OK => return Ok(()),
            _ if own.is_some() => return Err(refusal.into()),
            Code::UNAVAILABLE => (Kind::NoUpstream, "a proxy cannot reach the server"),
            // A proxy may pass on what its own gRPC client makes of a broken connection.
            Code::UNKNOWN | Code::INTERNAL => (Kind::NoUpstream, "a proxy has lost the server"),
            Code::DEADLINE_EXCEEDED => (Kind::Frozen, "a proxy has stopped waiting"),
            Code::PERMISSION_DENIED => {
                (Kind::Refused(Reason::BadCredentials), "the call is refused")
            }
            _ => (Kind::Refused(reason), code.name()),
        };
        Err(Error::new(kind, format!("{name}: {refusal}")))
    }

    /// The length of the next message. `None` once the call has ended well.
    async fn next_message(&mut self, progress: &Progress) -> Result<Option<usize>, Error> {
        if !self.http2.has_more().await? || self.http2.header(":status") != Some(b"200") {
            return self.status().map(|()| None);
        }
        let mut prefix = [0; PREFIX_BYTES];
        self.read(&mut prefix, progress).await?;
        match prefix {
            [0, length @ ..] => Ok(Some(u32::from_be_bytes(length) as usize)),
            _ => Err(Error::bad_reply(
                "a message is compressed, or is not gRPC's",
            )),
        }
    }

    async fn read(&mut self, out: &mut [u8], progress: &Progress) -> Result<(), Error> {
        if self.http2.read(out, progress).await? {
            return Ok(());
        }
        // A proxy that loses its server gives a status, wherever it was in the stream.
        self.status()?;
        Err(Error::bad_reply("the stream ended inside a message"))
    }

    async fn take(&mut self, count: usize, progress: &Progress) -> Result<Vec<u8>, Error> {
        // The count is only the peer's word, so memory grows with what arrives.
        let mut taken = Vec::new();
        while taken.len() < count {
            let start = taken.len();
            taken.resize(count.min(start + TAKEN_AT_ONCE), 0);
            self.read(&mut taken[start..], progress).await?;
        }
        Ok(taken)
    }

    async fn varint(&mut self, left: &mut usize, progress: &Progress) -> Result<usize, Error> {
        let (mut value, mut byte) = (0, [0]);
        for shift in (0..35).step_by(7).take(*left) {
            self.read(&mut byte, progress).await?;
            (value, *left) = (value | usize::from(byte[0] & 0x7f) << shift, *left - 1);
            if byte[0] < 0x80 {
                return Ok(value);
            }
        }
        Err(Error::bad_reply("a message is cut inside a number"))
    }

    pub async fn messages(&mut self, progress: &Progress) -> Result<Vec<Bytes>, Error> {
        let mut messages = Vec::new();
        while let Some(length) = self.next_message(progress).await? {
            messages.push(self.take(length, progress).await?.into());
        }
        Ok(messages)
    }

    async fn next_head(&mut self, progress: &Progress) -> Result<Option<MessageHead>, Error> {
        let Some(mut left) = self.next_message(progress).await? else {
            return Ok(None);
        };
        let mut head = MessageHead::default();
        while left > 0 {
            let key = self.varint(&mut left, progress).await?;
            let length = self.varint(&mut left, progress).await?;
            match ((key >> 3) as u32, key & 7 == 2 && length <= left) {
                (DATA_HEADER, true) => head.data_header = self.take(length, progress).await?,
                (APP_METADATA, true) => head.app_metadata = self.take(length, progress).await?,
                (DATA_BODY, true) if length == left => head.body_bytes = length,
                _ => return Err(Error::bad_reply("a message is not of the expected form")),
            }
            left -= length;
        }
        Ok(Some(head))
    }

    /// Returns only a reply that is whole: every value, the footer and an OK status.
    pub async fn batch<S: Sink>(
        &mut self,
        make_sink: impl Fn(&[Field], Header) -> Result<S, Error>,
        progress: &Progress,
    ) -> Result<S::Output, Error> {
        let opening = self.next_head(progress).await?.ok_or_else(incomplete)?;
        self.take(opening.body_bytes, progress).await?;
        if opening.data_header != self.schema.0 {
            let fields = framing::read_schema(&opening.data_header);
            let fields = fields
                .ok_or_else(|| Error::bad_reply("it does not begin with a batch's schema"))?;
            self.schema = (opening.data_header, fields.into());
        }
        let (mut sink, mut footer) = (None, None);
        while let Some(head) = self.next_head(progress).await? {
            progress.step();
            let mut chunk: Chunk =
                serde_json::from_slice(&head.app_metadata).map_err(Error::bad_reply)?;
            let sink = match &mut sink {
                Some(sink) => sink,
                None => {
                    let header = chunk.header.take().ok_or_else(incomplete)?;
                    sink.insert(make_sink(&self.schema.1, header)?)
                }
            };
            self.read_body(&head, &chunk, sink, progress).await?;
            footer = chunk.footer;
        }
        self.scratch.truncate(MOST_KEPT_SCRATCH_BYTES / 8);
        self.scratch.shrink_to_fit();
        let (sink, footer) = sink.zip(footer).ok_or_else(incomplete)?;
        sink.finish(footer)
    }

    async fn read_body(
        &mut self,
        head: &MessageHead,
        chunk: &Chunk,
        sink: &mut impl Sink,
        progress: &Progress,
    ) -> Result<(), Error> {
        let misplaced = || Error::bad_reply("a piece lies outside its part of the message");
        let places =
            framing::locate_pieces(&head.data_header, &chunk.pieces).ok_or_else(misplaced)?;
        let (mut scratch, mut unconverted) = (std::mem::take(&mut self.scratch), Vec::new());
        let (mut at, mut used_words) = (0, 0);
        for (piece, place) in chunk.pieces.iter().zip(places) {
            let is_repeated = unconverted
                .last()
                .is_some_and(|(tensor, _)| *tensor >= piece.tensor);
            if place.start < at || place.end > head.body_bytes || is_repeated {
                return Err(misplaced());
            }
            self.take(place.start - at, progress).await?;
            at = place.end;
            if let Some(out) = sink.admit(piece)? {
                self.read(out, progress).await?;
                continue;
            }
            let bytes = used_words * 8..used_words * 8 + place.len();
            used_words = bytes.end.div_ceil(8);
            scratch.resize(scratch.len().max(used_words), 0);
            self.read(
                &mut bytemuck::cast_slice_mut(&mut scratch)[bytes.clone()],
                progress,
            )
            .await?;
            unconverted.push((piece.tensor, bytes));
        }
        self.take(head.body_bytes - at, progress).await?;
        // Scales come after their rows, in the same message.
        let pieces = (unconverted.into_iter())
            .map(|(tensor, bytes)| (tensor as usize, &bytemuck::cast_slice(&scratch)[bytes]));
        sink.convert(&Vec::from_iter(pieces))?;
        self.scratch = scratch;
        Ok(())
    }
}

/// For a response that is not gRPC's, as from a proxy.
fn from_http_status(status: i32) -> Error {
    let (kind, advice) = match status {
        200 => return Error::bad_reply("it ends without a status"),
        401 | 403 => (
            Kind::Refused(Reason::BadCredentials),
            "a proxy refuses the call",
        ),
        413 => (
            Kind::Refused(Reason::OverLimit),
            "the request is larger than a proxy allows; raise its limit, which in nginx is \
             client_max_body_size",
        ),
        429 | 502..=504 => (Kind::NoUpstream, "a proxy cannot reach the server"),
        _ => (Kind::BadReply, "check that it is a hopfeed server"),
    };
    Error::new(
        kind,
        format!("the answer is HTTP status {status}: {advice}"),
    )
}
