//! The compact form of integers: a plain reader of it, and what it saves of a batch.

use bytemuck::{cast_slice, cast_slice_mut};
use hopfeed_client::CallOptions;
use hopfeed_proto::Run;
use hopfeed_proto::packing::{Packed, unpack};
use hopfeed_store::Dtype;
use serde_json::json;

use crate::client::{get, patient, remote, typed};
use crate::graphs::{Random, column, plain};
use crate::serving::{Served, settings};

/// As `reply.proto` says, a bit at a time.
fn values_of(runs: &[Run], words: &[u64]) -> Vec<i64> {
    let (mut values, mut position) = (Vec::new(), 0usize);
    for run in runs {
        for place in 0..run.length as i64 {
            let bit = |at: usize| (words[at / 64] >> (at % 64) & 1) as i64;
            let number: i64 = (0..run.bits as usize)
                .map(|at| bit(position + at) << at)
                .sum();
            position += run.bits as usize;
            match run.are_counts {
                true => values.extend((0..number).map(|_| run.base + place)),
                false => values.push(run.base + number),
            }
        }
        position = position.next_multiple_of(64);
    }
    assert_eq!(position, 64 * words.len());
    values
}

/// Stretches that are sorted, densely or not, and stretches that are not.
fn random_values(random: &mut Random, (least, span): (i64, u64)) -> Vec<i64> {
    let mut values = Vec::new();
    for _ in 0..1 + random.below(20) {
        let (count, most) = (
            random.choose(&[1, 7, 64, 300]),
            random.choose(&[1, 100, span]),
        );
        let mut more =
            Vec::from_iter((0..count).map(|_| least + random.below(most.min(span)) as i64));
        if !random.one_in(4) {
            more.sort_unstable();
        }
        values.extend(more);
    }
    values
}

#[test]
fn packed_values_are_read_back_by_the_fast_reader_and_the_plain_one() {
    let mut with_counts = 0;
    for case in 0..600 {
        let random = &mut Random::new(case);
        let (dtype, range) = random.choose(&[
            (Dtype::Bool, (0, 2)),
            (Dtype::Uint8, (0, 256)),
            (Dtype::Int16, (-32_768, 65_536)),
            (Dtype::Int32, (-1, 1 << 20)),
            (Dtype::Uint32, (0, 1 << 32)),
            (Dtype::Int64, (i64::MIN, 1 << 56)),
            (Dtype::Uint64, (1 << 40, 1 << (1 + case % 55))),
        ]);
        let values = random_values(random, range);
        let in_dtype = |value: &i64| value.to_le_bytes().into_iter().take(dtype.size());
        let bytes = arrow_buffer::Buffer::from_iter(values.iter().flat_map(in_dtype));
        let bytes = arrow_buffer::Buffer::from_slice_ref(&*bytes);
        let mut packed = Packed::default();
        packed.push(dtype, &bytes).unwrap();
        assert_eq!(values_of(&packed.runs, &packed.words), values);
        with_counts += packed.runs.iter().filter(|run| run.are_counts).count();

        let (runs, sent) = (&packed.runs, || cast_slice(&packed.words).to_vec());
        let mut out = vec![0i64; values.len() + 1];
        let all: &mut [u8] = cast_slice_mut(&mut out);
        assert_eq!(unpack(runs, sent(), 8, all), None);
        assert_eq!(unpack(runs, sent(), 8, &mut all[16..]), None);
        unpack(runs, sent(), dtype.size(), &mut all[..bytes.len()]).unwrap();
        assert_eq!(all[..bytes.len()], *bytes);
        unpack(runs, sent(), 8, &mut all[8..]).unwrap();
        assert_eq!(out[1..], values);
    }
    assert!(with_counts > 100);
    let far_apart = Packed::default().push(Dtype::Int64, cast_slice(&[0, 1i64 << 56]));
    assert_eq!(far_apart, None);
}

#[test]
fn a_compact_batch_is_the_plain_one_in_under_half_the_bytes() {
    const NODES: u32 = 20_000;
    let random = &mut Random::new(1);
    let mut node = || random.below(NODES.into()) as u32;
    let mut graph = plain(
        NODES,
        &Vec::from_iter((0..200_000).map(|_| (node(), node()))),
    );
    let labels = Vec::from_iter((0..i64::from(NODES)).map(|node| node % 48 - 1));
    let hashes = Vec::from_iter(labels.iter().map(|label| label << 57));
    graph.node_types[0].columns = vec![
        column("y", Dtype::Int64, &labels),
        column("hash", Dtype::Int64, &hashes),
    ];
    for (layout, chunk_bytes) in [
        ("DIRECTIONAL", 999),
        ("BLOCKS", 1 << 20),
        ("INDUCED", 1 << 14),
    ] {
        let served = Served::store(graph.to_store(2), settings(2, chunk_bytes));
        let client = remote(&served.uri, patient(false));
        let seeds = json!({"all": true, "batch_size": 500, "shuffle": true});
        let mut request =
            json!({"sample": {"seeds": seeds, "fanout": [5, 5, 5], "layout": layout}});
        let plain = served.get(&request).unwrap();
        assert!(get(&served.runtime, &client, &request).unwrap() == plain);

        request["sample"]["node_columns"] = json!({"names": ["y"]});
        request["sample"]["edge_columns"] = json!({"names": []});
        let (request, route, options) =
            (typed(&request), Default::default(), CallOptions::awaited());
        let batch = client.get(&request, &route, Default::default(), &options);
        let batch = served.runtime.block_on(batch).unwrap();
        let plain_bytes: usize = batch.tensors.iter().map(|tensor| tensor.values.len()).sum();
        assert!(
            batch.bytes < plain_bytes as u64 * 2 / 5,
            "{} {plain_bytes}",
            batch.bytes
        );
    }
}
