//! Requests with binary arrays, and the layout of a reply's chunks.

use arrow_flight::FlightData;
use bytes::{Buf, Bytes};
use hopfeed_proto::framing::{ChunkLayout, PREFIX_BYTES, locate_pieces};
use hopfeed_proto::{Chunk, Encoded, Footer, Malformed, Piece, Request, split_arrays};
use hopfeed_store::Dtype;

use serde_json::json;
use tonic::Code;

use crate::client::typed;
use crate::graphs::star;
use crate::serving::Served;

fn with_arrays() -> [Request; 4] {
    let supply = |values| json!({"node_type": "n", "dtype": "uint8", "values": values});
    let links = json!({"ids": [0, i64::MIN], "target_ids": [-1, i64::MAX]});
    let positions = json!({"all": true, "positions": {"values": [u64::MAX, 0]}});
    [
        json!({"read": {"ids": [3, 0, 3]}}),
        json!({"sample": {"seeds": links}, "supplies": [supply(""), supply("AAEA")]}),
        json!({"sample": {"seeds": positions}}),
        json!({"hottest": {"sample": {"seeds": {"ids": [7]}}}}),
    ]
    .map(|request| typed(&request))
}

#[test]
fn a_request_is_decoded_as_it_was_and_a_cut_or_longer_one_is_refused() {
    for request in with_arrays() {
        let encoded = request.clone().encode();
        assert_eq!(Request::decode(&encoded).unwrap(), request);
        let (json, arrays) = split_arrays(&encoded);
        assert!(arrays.is_some());
        // The JSON alone is a request too. Only gRPC's length tells that it was cut there.
        for length in (0..encoded.len()).filter(|&length| length != json.len()) {
            assert!(
                Request::decode(&encoded.slice(..length)).is_err(),
                "{length}"
            );
        }
        let longer = Bytes::from([&encoded[..], &[0]].concat());
        assert!(matches!(Request::decode(&longer), Err(Malformed::Arrays)));
    }
}

#[test]
fn a_server_takes_binary_arrays_as_it_takes_json_and_refuses_bad_ones() {
    let served = Served::graph(&star(9));
    let request = json!({"sample": {"seeds": {"ids": [4, 0]}, "fanout": [3]}});
    let binary = served.get_raw(typed(&request).encode().into()).unwrap();
    assert_eq!(binary, served.get(&request).unwrap());

    let (without_ids, with_ids) = (r#"{"read":{}}"#, r#"{"read":{"ids":[1]}}"#);
    for (json, claimed, bytes) in [
        (with_ids, 8, 8),
        (without_ids, 7, 7),
        (without_ids, 16, 8),
        (without_ids, u64::MAX, 8),
    ] {
        let ticket = [
            json.as_bytes(),
            &[0],
            &claimed.to_le_bytes(),
            &vec![0; bytes],
        ]
        .concat();
        let refusal = served.get_raw(ticket).unwrap_err();
        assert_eq!(refusal.code(), Code::InvalidArgument, "{refusal}");
        assert_eq!(
            refusal.metadata().get("hopfeed-reason").unwrap(),
            "INVALID_REQUEST"
        );
    }
}

#[test]
fn a_chunk_is_aligned_and_has_nothing_of_what_its_buffer_held() {
    const STALE: u8 = 0xaa;
    for name_len in 1..300 {
        let piece = |tensor, body_bytes| Piece {
            tensor,
            body_bytes,
            ..Piece::default()
        };
        let mut about = Chunk {
            pieces: vec![piece(0, 12), piece(2, name_len)],
            ..Chunk::default()
        };
        let counts = &mut about.header.insert(Default::default()).num_sampled_nodes;
        counts.insert("n".repeat(name_len as usize), Default::default());
        let layout = ChunkLayout::new(&[Dtype::Uint32, Dtype::Int64, Dtype::Uint8], about, true);
        let footer = Footer {
            queue_seconds: f64::MIN_POSITIVE,
            sample_seconds: f64::MAX,
            gather_seconds: f64::EPSILON,
        };
        let mut buffer = vec![STALE; layout.buffer_bytes()];
        layout
            .write(&mut buffer)
            .into_iter()
            .for_each(|values| values.fill(7));
        layout.write_footer(&mut buffer, &footer);

        let (prefix, message) = buffer[layout.message()].split_at(PREFIX_BYTES);
        assert_eq!((&prefix[1..]).get_u32() as usize, message.len());
        let data = <FlightData as prost::Message>::decode(message).unwrap();
        assert_eq!((message.len() - data.data_body.len()) % 64, 0);
        let chunk: Chunk = serde_json::from_slice(&data.app_metadata).unwrap();
        assert_eq!(chunk.footer.unwrap().gather_seconds, footer.gather_seconds);
        let places = locate_pieces(&data.data_header, &chunk.pieces).unwrap();
        for (place, piece) in places.iter().zip(&chunk.pieces) {
            assert_eq!(
                (place.start, place.start % 64),
                (piece.body_start as usize, 0)
            );
            assert!(data.data_body[place.clone()].iter().all(|&byte| byte == 7));
        }
        let gaps = [
            24..places[0].start,
            places[0].end..places[1].start,
            places[1].end..data.data_body.len(),
        ];
        assert!(gaps.into_iter().flatten().all(|at| data.data_body[at] == 0));
    }
}
