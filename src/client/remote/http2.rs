//! As much of an HTTP/2 client (RFC 9113) as one request at a time needs.
//!
//! A stock client owns its read buffer, and so copies every row once more. Here the body of a
//! response is one run of bytes, which the kernel puts where the caller wants them.

use std::ops::Range;

use bytes::{BufMut, Bytes};
use loona_hpack::Decoder;
use loona_hpack::encoder::encode_integer_into;

use super::socket::Socket;
use crate::{Error, Kind, Progress};

/// The connection's preface, and settings that allow no push, and the largest window and frame.
/// TCP's own window holds the server back.
pub(super) const GREETING: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\x12\x04\0\0\0\0\0\
    \0\x02\0\0\0\0\0\x04\x7f\xff\xff\xff\0\x05\0\xff\xff\xff";
/// Empty settings, which a server has to acknowledge. gRPC's servers hang up on frequent pings.
const PROBE: &[u8] = b"\0\0\0\x04\0\0\0\0\0";

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const CONTINUATION: u8 = 9;

const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;
const PADDED: u8 = 8;
const PRIORITY: u8 = 32;

const INITIAL_WINDOW_SIZE: [u8; 2] = [0, 4];
const NEVER_INDEXED: u8 = 0x10;
const TABLE_OF_SIZE_ZERO: u8 = 0x20;

const FIRST_WINDOW: i64 = 65_535;
const WINDOW: u32 = i32::MAX as u32;
/// Every server takes frames of this size.
const FRAME_BYTES: usize = 16_384;
const MOST_HEADER_BYTES: usize = 1 << 20;
/// HPACK has a table of this size by default, and counts this much more for each header.
const HEADER_TABLE_BYTES: usize = 4096;
const HEADER_OVERHEAD: usize = 32;
const OUTBOX_BYTES: usize = 256 << 10;
const INBOX_BYTES: usize = 256 << 10;
/// A shorter run is copied from the inbox, which saves system calls.
const LONG_RUN_BYTES: usize = 32 << 10;
/// Between long runs, a read takes only about as much as the start of a message.
const AHEAD_BYTES: usize = 4 << 10;

/// After an error it is of no more use.
pub(super) struct Http2 {
    socket: Socket,
    inbox: Box<[u8]>,
    unread: Range<usize>,
    outbox: Vec<u8>,
    decoder: Decoder<'static>,
    has_settings: bool,
    is_going_away: bool,
    /// What the server allows. The stream's window is the initial one plus the credit.
    connection_window: i64,
    initial_window: i64,
    /// By how much the windows that the server sees fall short of [`WINDOW`].
    owed: u32,
    stream: Stream,
}

#[derive(Default)]
struct Stream {
    id: u32,
    credit: i64,
    /// The headers and the trailers.
    headers: Vec<(Vec<u8>, Vec<u8>)>,
    header_block: Vec<u8>,
    header_bytes: usize,
    is_ending: bool,
    has_ended: bool,
    /// What is left of the DATA frame in hand.
    data_bytes: usize,
    padding: usize,
    has_long_runs: bool,
}

fn word(payload: &[u8]) -> Result<u32, Error> {
    let bytes = payload
        .first_chunk()
        .ok_or_else(|| Error::bad_reply("a frame is too short"))?;
    Ok(u32::from_be_bytes(*bytes) & WINDOW)
}

impl Http2 {
    pub fn new(socket: Socket) -> Self {
        let mut decoder = Decoder::new();
        decoder.set_max_allowed_table_size(HEADER_TABLE_BYTES);
        Self {
            socket,
            inbox: vec![0; INBOX_BYTES].into(),
            unread: 0..0,
            outbox: GREETING.into(),
            decoder,
            has_settings: false,
            is_going_away: false,
            connection_window: FIRST_WINDOW,
            initial_window: FIRST_WINDOW,
            owed: WINDOW - FIRST_WINDOW as u32,
            stream: Stream::default(),
        }
    }

    /// Whether its response has been read to the end.
    pub fn is_idle(&self) -> bool {
        self.stream.has_ended && self.stream.data_bytes == 0
    }

    /// Catches up on what came since the last response, and says whether a request may follow.
    pub async fn resume(&mut self) -> bool {
        while !self.is_going_away {
            if self.unread.is_empty() {
                match self.socket.try_read(&mut self.inbox) {
                    None => return self.stream.id < WINDOW,
                    Some(count) => self.unread = 0..count,
                }
            }
            self.is_going_away |= self.unread.is_empty() || self.next_frame().await.is_err();
        }
        false
    }

    pub async fn request(
        &mut self,
        headers: &[(&str, &str)],
        body: &[Bytes],
        progress: &Progress,
    ) -> Result<(), Error> {
        let id = (self.stream.id + 1) | 1;
        self.stream = Stream {
            id,
            padding: self.stream.padding,
            ..Stream::default()
        };
        // A new stream has a full window. With the connection's full too, one count serves both.
        self.refill_windows(&[0]);
        // A table of size zero suits any server. A token is kept out of a proxy's table too.
        let mut block = vec![TABLE_OF_SIZE_ZERO];
        for &(name, value) in headers {
            block.push(NEVER_INDEXED);
            for text in [name, value] {
                encode_integer_into(text.len(), 7, 0, &mut block).expect("a list grows");
                block.extend(text.as_bytes());
            }
        }
        for (index, part) in block.chunks(FRAME_BYTES).enumerate() {
            let is_last = (index + 1) * FRAME_BYTES >= block.len();
            let kind = if index == 0 { HEADERS } else { CONTINUATION };
            self.queue(kind, END_HEADERS * u8::from(is_last), id, part);
        }
        let mut left: usize = body.iter().map(Bytes::len).sum();
        let mut has_waited = false;
        for mut rest in body.iter().map(|part| &part[..]) {
            while !rest.is_empty() {
                let window = self
                    .connection_window
                    .min(self.initial_window + self.stream.credit);
                let count = rest.len().min(FRAME_BYTES).min(window.max(0) as usize);
                if count == 0 || self.outbox.len() >= OUTBOX_BYTES {
                    self.flush().await?;
                }
                if count == 0 {
                    self.next_frame().await?;
                    if !self.stream.headers.is_empty()
                        && (self.stream.has_ended || self.stream.data_bytes > 0)
                    {
                        // It is refused. Only closing the connection ends the half-sent request.
                        self.is_going_away = true;
                        return Ok(());
                    }
                    has_waited = true;
                    continue;
                }
                // Only a frame that opens the window is progress, since others may be signs of life.
                if std::mem::take(&mut has_waited) {
                    progress.step();
                }
                left -= count;
                self.queue(DATA, END_STREAM * u8::from(left == 0), id, &rest[..count]);
                self.connection_window -= count as i64;
                self.stream.credit -= count as i64;
                rest = &rest[count..];
            }
        }
        self.flush().await
    }

    /// A header or a trailer of the response so far.
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        let found = self
            .stream
            .headers
            .iter()
            .rfind(|(own, _)| own == name.as_bytes());
        found.map(|(_, value)| &value[..])
    }

    /// Waits for more of the body, or for its end.
    pub async fn has_more(&mut self) -> Result<bool, Error> {
        while self.stream.data_bytes == 0 && !self.stream.has_ended {
            self.next_frame().await?;
        }
        Ok(self.stream.data_bytes > 0)
    }

    /// Returns whether the body had that many bytes.
    pub async fn read(&mut self, mut out: &mut [u8], progress: &Progress) -> Result<bool, Error> {
        while !out.is_empty() {
            if !self.has_more().await? {
                return Ok(false);
            }
            let run = out
                .split_off_mut(..out.len().min(self.stream.data_bytes))
                .expect("it is no longer");
            self.stream.data_bytes -= run.len();
            self.read_raw(run, Some(progress)).await?;
        }
        Ok(true)
    }

    /// Only the bytes of a long run count as progress, since others may be signs of life.
    async fn read_raw(
        &mut self,
        mut out: &mut [u8],
        progress: Option<&Progress>,
    ) -> Result<(), Error> {
        loop {
            let at_hand = out
                .split_off_mut(..out.len().min(self.unread.len()))
                .expect("it is no longer");
            at_hand.copy_from_slice(&self.inbox[self.unread.start..][..at_hand.len()]);
            self.unread.start += at_hand.len();
            while out.len() >= LONG_RUN_BYTES {
                let count = self.socket.read(out, PROBE).await?;
                (out, self.stream.has_long_runs) = (&mut out[count..], true);
                progress.inspect(|progress| progress.step());
            }
            if out.is_empty() {
                return Ok(());
            }
            let most = if self.stream.has_long_runs {
                out.len() + AHEAD_BYTES
            } else {
                INBOX_BYTES
            };
            self.unread = 0..self.socket.read(&mut self.inbox[..most], PROBE).await?;
        }
    }

    /// Handles a frame, but leaves the payload of DATA to be read.
    async fn next_frame(&mut self) -> Result<(), Error> {
        let mut buffer = [0; 256 + 9];
        let padding = std::mem::take(&mut self.stream.padding);
        self.read_raw(&mut buffer[..padding + 9], None).await?;
        let head = &buffer[padding..];
        let length = u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize;
        let (kind, flags, stream) = (head[3], head[4], word(&head[5..])?);
        if !self.has_settings && kind != SETTINGS {
            return Err(Error::bad_reply("it does not speak HTTP/2"));
        }
        let is_own = stream == self.stream.id && !self.stream.has_ended;
        if kind == DATA {
            return match is_own {
                true => self.begin_data(length, flags).await,
                false => Err(Error::bad_reply("it has data outside a call")),
            };
        }
        if length + self.stream.header_block.len() > MOST_HEADER_BYTES {
            return Err(Error::bad_reply("its headers are too long"));
        }
        let mut payload = vec![0; length];
        self.read_raw(&mut payload, None).await?;
        if stream == 0 {
            self.on_connection(kind, flags, &payload)?;
            self.flush().await?;
        } else if is_own {
            self.on_stream(kind, flags, &payload)?;
        }
        Ok(())
    }

    async fn begin_data(&mut self, length: usize, flags: u8) -> Result<(), Error> {
        self.owed += length as u32;
        if self.owed > WINDOW / 2 {
            self.refill_windows(&[0, self.stream.id]);
            self.flush().await?;
        }
        let (mut padding, is_padded) = ([0], usize::from(flags & PADDED != 0));
        self.read_raw(&mut padding[..is_padded], None).await?;
        let bytes = length.checked_sub(is_padded + usize::from(padding[0]));
        self.stream.data_bytes = bytes.ok_or_else(|| Error::bad_reply("a frame is too short"))?;
        (self.stream.padding, self.stream.has_ended) = (padding[0].into(), flags & END_STREAM != 0);
        Ok(())
    }

    fn on_stream(&mut self, kind: u8, flags: u8, payload: &[u8]) -> Result<(), Error> {
        let stream = &mut self.stream;
        match kind {
            HEADERS => {
                let padding = payload
                    .first()
                    .filter(|_| flags & PADDED != 0)
                    .map(|&bytes| usize::from(bytes));
                let start = usize::from(padding.is_some()) + 5 * usize::from(flags & PRIORITY != 0);
                let block = payload.get(start..payload.len().saturating_sub(padding.unwrap_or(0)));
                stream.header_block = block
                    .ok_or_else(|| Error::bad_reply("a frame is too short"))?
                    .into();
                stream.is_ending = flags & END_STREAM != 0;
            }
            CONTINUATION => stream.header_block.extend(payload),
            WINDOW_UPDATE => stream.credit += i64::from(word(payload)?),
            RST_STREAM => {
                let text = format!("the server reset the stream with code {}", word(payload)?);
                return Err(Error::new(Kind::Broken, text));
            }
            _ => {}
        }
        if matches!(kind, HEADERS | CONTINUATION) && flags & END_HEADERS != 0 {
            // A few bytes can stand for a long header, so the limit is on what they decode to.
            let block = std::mem::take(&mut stream.header_block);
            let decoded = self.decoder.decode_with_cb(&block, |name, value| {
                stream.header_bytes += HEADER_OVERHEAD + name.len() + value.len();
                if stream.header_bytes <= MOST_HEADER_BYTES {
                    stream.headers.push((name.into(), value.into()));
                }
            });
            decoded.map_err(Error::bad_reply)?;
            if stream.header_bytes > MOST_HEADER_BYTES {
                return Err(Error::bad_reply("its headers are too long"));
            }
            stream.has_ended = stream.is_ending;
        }
        Ok(())
    }

    fn on_connection(&mut self, kind: u8, flags: u8, payload: &[u8]) -> Result<(), Error> {
        match kind {
            SETTINGS if flags & ACK == 0 => {
                for setting in payload
                    .chunks_exact(6)
                    .filter(|of| of.starts_with(&INITIAL_WINDOW_SIZE))
                {
                    self.initial_window = word(&setting[2..])?.into();
                }
                self.has_settings = true;
                self.queue(SETTINGS, ACK, 0, &[]);
            }
            PING if flags & ACK == 0 => self.queue(PING, ACK, 0, payload),
            WINDOW_UPDATE => self.connection_window += i64::from(word(payload)?),
            GOAWAY => {
                // A server that drains still finishes the streams up to the one that it names.
                self.is_going_away = true;
                if word(payload)? < self.stream.id {
                    return Err(Error::new(Kind::Broken, "the server is going away"));
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn refill_windows(&mut self, streams: &[u32]) {
        let owed = std::mem::take(&mut self.owed);
        for &stream in streams.iter().filter(|_| owed > 0) {
            self.queue(WINDOW_UPDATE, 0, stream, &owed.to_be_bytes());
        }
    }

    fn queue(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        self.outbox.put_uint(payload.len() as u64, 3);
        self.outbox.extend([kind, flags]);
        self.outbox.put_u32(stream);
        self.outbox.extend_from_slice(payload);
    }

    async fn flush(&mut self) -> Result<(), Error> {
        if !self.outbox.is_empty() {
            self.socket.write(&self.outbox).await?;
            self.outbox.clear();
        }
        Ok(())
    }
}
