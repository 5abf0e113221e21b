//! A `DoGet` reply read straight from its HTTP/2 frames. tonic's codec would copy every byte, on
//! cores that the server may be sharing.

use std::time::Instant;

use arrow_flight::Ticket;
use bytes::{Buf, BufMut, Bytes};
use http::header::{CONTENT_TYPE, TE};
use http_body_util::{BodyExt, Full};
use prost::Message;
use tonic::body::Body;
use tonic::service::interceptor::ResponseBody;
use tonic::{Code, Status};
use tower::ServiceExt;

use crate::client::{Cause, Connection, Failure, Remote};

pub(super) struct Frames<'a> {
    remote: &'a Remote,
    body: ResponseBody<Body>,
    unread: Bytes,
    /// The bytes read so far.
    pub position: u64,
}

impl<'a> Frames<'a> {
    pub async fn get(
        remote: &'a Remote,
        connection: Connection,
        ticket: Bytes,
    ) -> Result<Self, Failure> {
        let ticket = Ticket::new(ticket);
        let mut message = vec![0]; // not compressed
        message.put_u32(ticket.encoded_len() as u32);
        ticket.encode(&mut message).expect("the buffer grows");
        let request = http::Request::post("/arrow.flight.protocol.FlightService/DoGet")
            .version(http::Version::HTTP_2)
            .header(CONTENT_TYPE, "application/grpc")
            .header(TE, "trailers")
            .body(Body::new(Full::new(Bytes::from(message))))
            .expect("the path and the headers are valid");
        let response = (connection.oneshot(request).await)
            .map_err(|error| remote.failure(&Status::from_error(error.into())))?;
        if let Some(status) = Status::from_header_map(response.headers()) {
            return Err(remote.failure(&status));
        }
        if !response.status().is_success() {
            let text = format!("HTTP {}", response.status());
            return Err(remote.failure(&Status::unavailable(text)));
        }
        Ok(Self {
            remote,
            body: response.into_body(),
            unread: Bytes::new(),
            position: 0,
        })
    }

    /// False once the call has ended with OK.
    pub async fn has_more(&mut self) -> Result<bool, Failure> {
        while self.unread.is_empty() {
            let waiting = Instant::now();
            let frame = match self.body.frame().await {
                Some(Ok(frame)) => frame,
                // In mid-stream, hyper reports a ping without an answer like any other break.
                _ if waiting.elapsed() > self.remote.patience => return Err(self.remote.frozen()),
                Some(Err(status)) => return Err(self.remote.failure(&status)),
                None => return Err(self.cut_short()),
            };
            match frame.into_data() {
                Ok(data) => self.unread = data,
                Err(last) => {
                    return match last.trailers_ref().and_then(Status::from_header_map) {
                        Some(status) if status.code() == Code::Ok => Ok(false),
                        Some(status) => Err(self.remote.failure(&status)),
                        None => Err(self.cut_short()),
                    };
                }
            }
        }
        Ok(true)
    }

    /// Shows `read` the next bytes where they lie, in as many parts as they came in.
    pub async fn pass(
        &mut self,
        mut count: u64,
        mut read: impl FnMut(&[u8]),
    ) -> Result<(), Failure> {
        while count > 0 {
            if !self.has_more().await? {
                return Err(self.malformed("it ends inside a message"));
            }
            let len = self.unread.len().min(count as usize);
            read(&self.unread[..len]);
            self.unread.advance(len);
            self.position += len as u64;
            count -= len as u64;
        }
        Ok(())
    }

    pub async fn skip_to(&mut self, position: u64) -> Result<(), Failure> {
        let count = (position.checked_sub(self.position))
            .ok_or_else(|| self.malformed("the parts of a message overlap"))?;
        self.pass(count, |_| ()).await
    }

    pub async fn take(&mut self, count: u64) -> Result<Bytes, Failure> {
        let mut taken = Vec::new();
        self.pass(count, |part| taken.extend_from_slice(part))
            .await?;
        Ok(taken.into())
    }

    pub async fn varint(&mut self) -> Result<u64, Failure> {
        let (mut value, mut byte) = (0, 0);
        for shift in (0..35).step_by(7) {
            self.pass(1, |part| byte = part[0]).await?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(self.malformed("a length is too large"))
    }

    pub fn malformed(&self, problem: impl std::fmt::Display) -> Failure {
        Failure {
            passing: None,
            message: format!("{:?} sent a wrong reply: {problem}", self.remote.uri),
        }
    }

    fn cut_short(&self) -> Failure {
        Failure {
            passing: Some(Cause::Broken),
            message: format!("the reply of {:?} ended without a status", self.remote.uri),
        }
    }
}
