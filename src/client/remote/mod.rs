//! The backend that is a server: Flight's calls, each on a connection of its own.

mod access;
mod channel;
mod http2;
mod location;
mod socket;
mod verifier;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

pub use access::{Access, File, Hints, Token, crypto_provider};
use bytes::Bytes;
use channel::Channel;
use hopfeed_proto::framing::{message_head, write_messages};
use hopfeed_proto::{
    Action, Encoded, Field, Header, MAX_REQUEST_BYTES, Reason, Request, WriteRequest, headers,
};
use hopfeed_store::locked;
use http2::Http2;
pub use location::Location;
use prost::Message;
use socket::Socket;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::replicas::Replicas;
use crate::sink::Sink;
use crate::{Error, Kind, Progress, Settings, TableWrite};

const DO_GET: &str = "/arrow.flight.protocol.FlightService/DoGet";
const DO_PUT: &str = "/arrow.flight.protocol.FlightService/DoPut";
const DO_ACTION: &str = "/arrow.flight.protocol.FlightService/DoAction";
/// The fields of a `Ticket` and of an `Action`.
const TICKET: u32 = 1;
const ACTION_TYPE: u32 = 1;
const ACTION_BODY: u32 = 2;
/// A request leaves this much of the server's limit for what is around it.
const ENVELOPE_BYTES: usize = 1 << 10;
const MOST_IDLE_CHANNELS: usize = 64;

type Headers<'a> = &'a [(&'a str, &'a str)];

/// What a reply may be, beside plain.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Forms {
    Packed,
    /// Packed, and without the rows that shards own.
    Referred,
}

/// One server. It makes single attempts, and keeps its idle connections.
pub struct Endpoint {
    pub location: Location,
    /// Without one, each connection takes the first of its name's addresses that accepts it.
    address: Option<SocketAddr>,
    access: Arc<Access>,
    settings: Settings,
    idle: Mutex<Vec<Channel>>,
}

fn within_limit(encoded: Bytes) -> Result<Bytes, Error> {
    let (bytes, limit) = (encoded.len(), MAX_REQUEST_BYTES - ENVELOPE_BYTES);
    let text = || {
        format!("the request is {bytes} bytes, over the limit of {limit}; use a smaller batch_size")
    };
    (bytes <= limit)
        .then_some(encoded)
        .ok_or_else(|| Error::new(Kind::TooLarge, text()))
}

/// The first field of the only message, as in Flight's `Result` and `PutResult`.
fn only_field(messages: Vec<Bytes>) -> Result<Bytes, Error> {
    let [message] =
        <[Bytes; 1]>::try_from(messages).map_err(|_| Error::bad_reply("it is not one message"))?;
    Bytes::decode(message).map_err(Error::bad_reply)
}

impl Endpoint {
    pub fn new(location: Location, access: Arc<Access>, settings: Settings) -> Self {
        Self {
            location,
            address: None,
            access,
            settings,
            idle: Mutex::default(),
        }
    }

    pub(crate) fn at(self, address: SocketAddr) -> Self {
        Self {
            address: Some(address),
            ..self
        }
    }

    /// The servers that this one has named, with its credentials and settings.
    pub(crate) fn replicas_at(&self, uris: &str) -> Result<Arc<Replicas>, Error> {
        let (own, named) = (&self.location, Location::parse_all(uris)?);
        // Through a tunnel to this machine, the same addresses lead into another network.
        let is_elsewhere = |other: &Location| other.is_loopback() != own.is_loopback();
        let problem = if named[0].is_tls != own.is_tls {
            "only one of them has TLS"
        } else if !own.is_tls && self.access.token.is_some() && named.iter().any(is_elsewhere) {
            "only one of them is on this machine, and the token would travel in clear"
        } else {
            let (access, settings) = (self.access.clone(), self.settings.clone());
            return Ok(Replicas::remote(named, access, settings));
        };
        let text = format!("{uris} is not followed from {own}, since {problem}");
        Err(Error::new(Kind::BadSetting, text))
    }

    pub fn close_idle(&self) {
        locked(&self.idle).clear();
    }

    /// Any reaction will do: a call that fails at once costs little, and one that hangs much. A
    /// server answers the handshake on a port with TLS too.
    pub(crate) async fn probe(&self) -> Result<(), Error> {
        let (address, patience) = (
            self.address.expect("a replica has one"),
            self.settings.patience,
        );
        let mut tcp = socket::connect_tcp(address, patience).await?;
        let handshake = async {
            tcp.write_all(http2::GREETING).await?;
            tcp.read(&mut [0; 1024]).await
        };
        (tokio::time::timeout(patience, handshake).await.map(drop))
            .map_err(|_| Error::frozen(patience))
    }

    async fn channel(&self) -> Result<Channel, Error> {
        // A connection that the server ended while it was idle is no failure of this call.
        while let Some(mut channel) = { locked(&self.idle).pop() } {
            if channel.http2.resume().await {
                return Ok(channel);
            }
        }
        let Self {
            location,
            access,
            settings,
            ..
        } = self;
        let bearer = access.bearer(location.is_tls)?;
        let addresses = match self.address {
            Some(address) => vec![address],
            None => location.resolve(&settings.resolver).await?,
        };
        let mut failure = Error::new(Kind::Unreachable, "its name has no address");
        for address in addresses {
            match Socket::connect(location, address, access, settings.patience).await {
                Ok(socket) => return Ok(Channel::new(Http2::new(socket), bearer)),
                Err(error) if matches!(error.kind, Kind::Unreachable | Kind::Frozen) => {
                    failure = error
                }
                Err(error) => return Err(error),
            }
        }
        Err(failure)
    }

    async fn send(
        &self,
        path: &str,
        extra: Headers<'_>,
        body: &[Bytes],
        progress: &Progress,
    ) -> Result<Channel, Error> {
        let mut channel = self.channel().await?;
        let (authority, length) = (
            self.location.authority(),
            body.iter().map(Bytes::len).sum::<usize>().to_string(),
        );
        let mut all = vec![
            (":method", "POST"),
            (
                ":scheme",
                if self.location.is_tls {
                    "https"
                } else {
                    "http"
                },
            ),
            (":path", path),
            (":authority", &authority),
            ("content-type", "application/grpc"),
            ("te", "trailers"),
            // With this, a proxy says that a request is too large, where it would only cut it off.
            ("content-length", &length),
            (headers::CLIENT, &self.settings.client_name),
        ];
        all.extend(
            channel
                .bearer
                .as_deref()
                .map(|bearer| ("authorization", bearer)),
        );
        all.extend(extra);
        channel.http2.request(&all, body, progress).await?;
        Ok(channel)
    }

    /// Keeps the connection if it can be used again, and adds what the user can do to a refusal.
    fn finish<T>(&self, channel: Channel, outcome: Result<T, Error>) -> Result<T, Error> {
        let outcome = outcome.map_err(|error| match error.kind {
            Kind::Refused(Reason::BadCredentials) => match self.access.bearer(self.location.is_tls)
            {
                Ok(bearer) if bearer != channel.bearer => {
                    Error::new(Kind::OutdatedToken, "the token file has changed")
                }
                _ => error.with_advice(self.access.hints.credentials),
            },
            Kind::Refused(Reason::LostTable) => error.with_advice(&format!(
                "at {}; if a balancer is in between, connect to the replicas' own addresses",
                self.location
            )),
            _ => error,
        });
        let is_sound = outcome
            .as_ref()
            .err()
            .is_none_or(|error| matches!(error.kind, Kind::Refused(_)));
        let mut idle = locked(&self.idle);
        if is_sound && channel.http2.is_idle() && idle.len() < MOST_IDLE_CHANNELS {
            idle.push(channel);
        }
        outcome
    }

    /// Any gRPC call. The parts of `body` make up its messages, and the reply's are returned.
    pub async fn call(
        &self,
        path: &str,
        headers: Headers<'_>,
        body: &[Bytes],
        progress: &Progress,
    ) -> Result<Vec<Bytes>, Error> {
        let mut channel = self.send(path, headers, body, progress).await?;
        let outcome = channel.messages(progress).await;
        self.finish(channel, outcome)
    }

    /// A `DoAction` with one result. Its body is the parts, one after the other.
    pub async fn call_action(
        &self,
        name: &str,
        parts: &[Bytes],
        headers: Headers<'_>,
        progress: &Progress,
    ) -> Result<Bytes, Error> {
        let length = parts.iter().map(Bytes::len).sum();
        let head = message_head(&[(ACTION_TYPE, name.as_bytes())], (ACTION_BODY, length));
        only_field(
            self.call(
                DO_ACTION,
                headers,
                &[&[head.into()], parts].concat(),
                progress,
            )
            .await?,
        )
    }

    pub(crate) async fn act(
        &self,
        action: Action,
        id: &str,
        progress: &Progress,
    ) -> Result<Bytes, Error> {
        let (name, body) = (action.name(), within_limit(action.encode())?);
        self.call_action(name, &[body], &[(headers::REQUEST_ID, id)], progress)
            .await
    }

    pub(crate) async fn get<S: Sink>(
        &self,
        request: Request,
        forms: Forms,
        make_sink: impl Fn(&[Field], Header) -> Result<S, Error>,
        id: &str,
        progress: &Progress,
    ) -> Result<S::Output, Error> {
        let ticket = within_limit(request.encode())?;
        let body = [message_head(&[], (TICKET, ticket.len())).into(), ticket];
        let forms = match forms {
            Forms::Packed => headers::PACKED,
            Forms::Referred => &[headers::PACKED, headers::REFERRED].join(","),
        };
        let headers = [
            (headers::REQUEST_ID, id),
            (headers::CHUNKS, "any"),
            (headers::FORMS, forms),
        ];
        let mut channel = self.send(DO_GET, &headers, &body, progress).await?;
        let outcome = channel.batch(make_sink, progress).await;
        self.finish(channel, outcome)
    }

    pub(crate) async fn put(
        &self,
        request: WriteRequest,
        write: &TableWrite,
        id: &str,
        progress: &Progress,
    ) -> Result<Bytes, Error> {
        let TableWrite {
            ids,
            rows,
            dtype,
            width,
            ..
        } = write;
        let body = write_messages(&request.encode(), ids.clone(), rows.clone(), *dtype, *width);
        only_field(
            self.call(DO_PUT, &[(headers::REQUEST_ID, id)], &body, progress)
                .await?,
        )
    }
}
