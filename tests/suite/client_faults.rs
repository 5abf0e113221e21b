//! The client's HTTP/2 reader, against a server that replays a real reply in other frames or breaks
//! it off. It has to give the right batch or none.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use arrow_flight::Ticket;
use futures::TryStreamExt;
use hopfeed_client::{Client, Error, Kind, Settings};
use hopfeed_proto::Reason;
use prost::Message;
use serde_json::{Value, json};

use crate::client::{get, patient, remote};
use crate::graphs::{Random, star};
use crate::serving::{Received, Served, settings};

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const CONTINUATION: u8 = 9;
const UNKNOWN: u8 = 0x42;
const ACK: u8 = 1;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
const PADDED: u8 = 8;
const PRIORITY: u8 = 32;

const OK: &[(&str, &str)] = &[("grpc-status", "0")];
const OPENING: &[(&str, &str)] = &[(":status", "200"), ("content-type", "application/grpc")];

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

fn padded(kind: u8, flags: u8, stream: u32, payload: &[u8], random: &mut Random) -> Vec<u8> {
    let padding = vec![0; random.choose(&[0, 1, 255])];
    let with_padding = [&[padding.len() as u8], payload, &padding].concat();
    match random.one_in(2) {
        true => frame(kind, flags, stream, payload),
        false => frame(kind, flags | PADDED, stream, &with_padding),
    }
}

/// Each header as a literal of HPACK.
fn block(headers: &[(&str, &str)]) -> Vec<u8> {
    let text = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
    (headers
        .iter()
        .flat_map(|(name, value)| [vec![0], text(name), text(value)].concat()))
    .collect()
}

fn trailers(headers: &[(&str, &str)]) -> Vec<u8> {
    frame(HEADERS, END_HEADERS | END_STREAM, 1, &block(headers))
}

fn goaway(last_stream: u32) -> Vec<u8> {
    frame(GOAWAY, 0, 0, &[last_stream.to_be_bytes(), [0; 4]].concat())
}

/// The start of a connection's first response, up to the end of this body.
fn opened(body: &[u8]) -> Vec<u8> {
    let headers = frame(HEADERS, END_HEADERS, 1, &block(OPENING));
    [frame(SETTINGS, 0, 0, &[]), headers, frame(DATA, 0, 1, body)].concat()
}

/// The bytes that answer one request, and whether the connection then ends.
type Response = (Vec<u8>, bool);

struct Replay {
    served: Served,
    request: Value,
    expected: Received,
    /// Those of the real reply, each with gRPC's prefix.
    messages: Vec<Vec<u8>>,
    uri: String,
    responses: Sender<Response>,
}

/// Waits until the client has sent a whole request.
fn read_request(mut socket: &TcpStream) -> io::Result<()> {
    let mut head = [0; 9];
    while head[3..5] != [DATA, END_STREAM] {
        socket.read_exact(&mut head)?;
        let length = u32::from_be_bytes([0, head[0], head[1], head[2]]);
        socket.read_exact(&mut vec![0; length as usize])?;
    }
    Ok(())
}

impl Replay {
    fn of(degree: u32, chunk_bytes: usize) -> Self {
        let served = Served::store(star(degree).to_store(1), settings(1, chunk_bytes));
        let request = json!({"sample": {"seeds": {"ids": [0]}, "fanout": [-1]}});
        let messages = served.runtime.block_on(async {
            let reply = served
                .client
                .clone()
                .do_get(Ticket::new(request.to_string()))
                .await;
            let prefixed = |message: Vec<u8>| {
                [&[0], &(message.len() as u32).to_be_bytes()[..], &message].concat()
            };
            let messages = reply
                .unwrap()
                .into_inner()
                .map_ok(|data| prefixed(data.encode_to_vec()));
            messages.try_collect().await.unwrap()
        });
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let uri = format!("grpc://{}", listener.local_addr().unwrap());
        let (responses, queued) = mpsc::channel::<Response>();
        let converse = move |mut socket: TcpStream| -> io::Result<u64> {
            socket.set_nodelay(true)?;
            socket.read_exact(&mut [0; 24])?;
            loop {
                read_request(&socket)?;
                let (bytes, ends) = queued.try_recv().map_err(io::Error::other)?;
                socket.write_all(&bytes)?;
                if ends {
                    // Closing with unread bytes would reset the connection, and lose the response.
                    socket.shutdown(Shutdown::Write)?;
                    return io::copy(&mut socket, &mut io::sink());
                }
            }
        };
        thread::spawn(move || {
            listener
                .incoming()
                .flatten()
                .for_each(|socket| drop(converse(socket)))
        });
        let expected = served.get(&request).unwrap();
        Self {
            served,
            request,
            expected,
            messages,
            uri,
            responses,
        }
    }

    /// It gives up at the first broken connection.
    fn client(&self) -> Client {
        remote(&self.uri, patient(false))
    }

    /// Asserts that a batch, if there is one, is the right one.
    fn ask(&self, client: &Client, response: Response) -> Result<(), Error> {
        self.responses.send(response).unwrap();
        assert!(get(&self.served.runtime, client, &self.request)? == self.expected);
        Ok(())
    }

    fn once(&self, parts: &[&[u8]]) -> Result<(), Error> {
        self.ask(&self.client(), (parts.concat(), true))
    }

    /// The whole reply in frames of up to `most` bytes, with frames of no concern among them.
    fn reframed(&self, stream: u32, most: u64, random: &mut Random) -> Vec<u8> {
        let headers = |headers, flags, random: &mut Random| {
            let block = block(headers);
            let (first, rest) = block.split_at(random.below(block.len() as u64) as usize);
            let (second, third) = rest.split_at(rest.len() / 2);
            [
                padded(
                    HEADERS,
                    flags | PRIORITY,
                    stream,
                    &[&[0; 5], first].concat(),
                    random,
                ),
                frame(CONTINUATION, 0, stream, second),
                frame(CONTINUATION, END_HEADERS, stream, third),
            ]
            .concat()
        };
        let mut frames = vec![frame(SETTINGS, 0, 0, &[]), headers(OPENING, 0, random)];
        let mut body = &self.messages.concat()[..];
        while !body.is_empty() {
            let length = body.len().min(random.below(most + 1) as usize);
            frames.push(padded(
                DATA,
                0,
                stream,
                body.split_off(..length).unwrap(),
                random,
            ));
            if random.one_in(40) {
                let (kind, on) = random.choose(&[(PING, 0), (UNKNOWN, 0), (UNKNOWN, stream)]);
                frames.push(frame(kind, 0, on, &[1; 8]));
            }
        }
        frames.push(headers(OK, END_STREAM, random));
        frames.concat()
    }
}

#[test]
fn frames_may_be_cut_and_padded_anywhere() {
    for (degree, chunk_bytes, sizes) in [
        (9, 64, [1, 7, 300]),
        (30_000, 200_000, [900, 50_000, 1 << 20]),
    ] {
        let (replay, random) = (Replay::of(degree, chunk_bytes), &mut Random::new(1));
        // All calls share one connection, since a new one would begin with stream 1 again.
        let client = replay.client();
        for (call, most) in (0..12).zip(sizes.into_iter().cycle()) {
            let response = replay.reframed(2 * call + 1, most, random);
            replay.ask(&client, (response, false)).unwrap();
        }
    }
}

#[test]
fn a_connection_that_ends_at_any_byte_gives_no_batch() {
    let replay = Replay::of(2, 1 << 20);
    let whole = replay.reframed(1, 1_000, &mut Random::new(2));
    replay.once(&[&whole]).unwrap();
    for length in 0..whole.len() {
        let error = replay.once(&[&whole[..length]]).unwrap_err();
        assert_eq!(error.kind, Kind::Unavailable, "{length}: {error}");
    }
}

#[test]
fn a_stream_that_is_reset_or_ended_early_gives_no_batch() {
    let replay = Replay::of(9, 64);
    let body = replay.messages.concat();
    let between = (0..replay.messages.len()).map(|count| replay.messages[..count].concat().len());
    for length in between
        .chain((1..body.len()).step_by(53))
        .chain([body.len() - 1])
    {
        for (ending, kind) in [
            (frame(RST_STREAM, 0, 1, &[0; 4]), Kind::Unavailable),
            (goaway(0), Kind::Unavailable),
            (trailers(&[("grpc-status", "14")]), Kind::Unavailable),
            (trailers(OK), Kind::BadReply),
            (frame(DATA, END_STREAM, 1, &[]), Kind::BadReply),
        ] {
            let error = replay
                .once(&[&opened(&body[..length]), &ending])
                .unwrap_err();
            assert_eq!(error.kind, kind, "{length}: {error}");
        }
    }
}

#[test]
fn a_message_that_is_missing_or_repeated_gives_no_batch() {
    let replay = Replay::of(30, 64);
    assert!(replay.messages.len() > 5);
    for (index, times) in (0..replay.messages.len()).flat_map(|index| [(index, 0), (index, 2)]) {
        let mut messages = replay.messages.clone();
        messages[index] = messages[index].repeat(times);
        let error = replay
            .once(&[&opened(&messages.concat()), &trailers(OK)])
            .unwrap_err();
        assert_eq!(error.kind, Kind::BadReply, "{index} {times}: {error}");
    }
}

#[test]
fn a_whole_batch_counts_only_with_an_ok_status() {
    let replay = Replay::of(9, 64);
    let whole = opened(&replay.messages.concat());
    let damage = [
        ("grpc-status", "15"),
        ("hopfeed-reason", "DAMAGED"),
        ("grpc-message", "[DATA_LOSS] a%20file"),
    ];
    let error = replay.once(&[&whole, &trailers(&damage)]).unwrap_err();
    assert_eq!(
        (error.kind, &*error.message),
        (Kind::Refused(Reason::Damaged), "a file")
    );
    for (status, kind) in [
        (("grpc-status", "2"), Kind::Unavailable),
        (("grpc-status", "13"), Kind::Unavailable),
        (("grpc-status", "fine"), Kind::BadReply),
        (("other", "0"), Kind::BadReply),
    ] {
        assert_eq!(
            replay
                .once(&[&whole, &trailers(&[status])])
                .unwrap_err()
                .kind,
            kind
        );
    }
}

#[test]
fn a_call_outlives_a_polite_goaway_and_the_next_connects_anew() {
    let replay = Replay::of(9, 64);
    let (client, whole) = (replay.client(), opened(&replay.messages.concat()));
    for _ in 0..3 {
        let response = [&whole[..], &goaway(1), &trailers(OK)].concat();
        replay.ask(&client, (response, false)).unwrap();
    }
}

#[test]
fn a_server_that_is_no_hopfeed_is_told_apart() {
    let replay = Replay::of(2, 64);
    let page = |status| {
        let headers = frame(HEADERS, END_HEADERS, 1, &block(&[(":status", status)]));
        [
            frame(SETTINGS, 0, 0, &[]),
            headers,
            frame(DATA, END_STREAM, 1, b"<html></html>"),
        ]
        .concat()
    };
    let body = |body: &[u8]| [opened(body), trailers(OK)].concat();
    // One header enters HPACK's table, and each further byte stands for it.
    let repeats = [&[0x40, 1, b'x', 100][..], &[b'y'; 100], &[0xbe; 16_000]].concat();
    let swelling = [
        frame(SETTINGS, 0, 0, &[]),
        frame(HEADERS, END_HEADERS, 1, &repeats),
    ]
    .concat();
    for (response, kind) in [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n".to_vec(), Kind::BadReply),
        (b"SSH-2.0-OpenSSH_9.6\r\n".to_vec(), Kind::BadReply),
        (swelling, Kind::BadReply),
        (page("200"), Kind::BadReply),
        (page("404"), Kind::BadReply),
        (page("403"), Kind::Refused(Reason::BadCredentials)),
        (page("413"), Kind::Refused(Reason::OverLimit)),
        (page("502"), Kind::Unavailable),
        // Compressed, with a foreign field, with a field past its end, and with no schema.
        (body(b"\x01\0\0\0\x02\x12\0"), Kind::BadReply),
        (body(b"\0\0\0\0\x02\x08\x01"), Kind::BadReply),
        (body(b"\0\0\0\0\x03\x12\x7f\0"), Kind::BadReply),
        (body(b"\0\0\0\0\x05\x12\x03abc"), Kind::BadReply),
    ] {
        let error = replay.once(&[&response]).unwrap_err();
        assert_eq!(error.kind, kind, "{}: {error}", response.escape_ascii());
    }
}

#[test]
fn signs_of_life_do_not_extend_the_wait_for_a_window() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let uri = format!("grpc://{}", listener.local_addr().unwrap());
    // A proxy whose server is frozen acknowledges settings, and takes no more of a request.
    let converse = |mut socket: TcpStream| -> io::Result<()> {
        socket.write_all(&frame(SETTINGS, 0, 0, &[]))?;
        loop {
            socket.write_all(&frame(SETTINGS, ACK, 0, &[]))?;
            thread::sleep(Duration::from_millis(20));
        }
    };
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let mut drained = socket.try_clone().unwrap();
            thread::spawn(move || io::copy(&mut drained, &mut io::sink()));
            thread::spawn(move || converse(socket));
        }
    });
    let settings = Settings {
        timeout: Duration::from_millis(300),
        ..patient(true)
    };
    let request = json!({"sample": {"seeds": {"ids": vec![0; 100_000]}, "fanout": [1]}});
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let outcome = get(&runtime, &remote(&uri, settings), &request);
    assert_eq!(outcome.err().map(|error| error.kind), Some(Kind::Deadline));
}
