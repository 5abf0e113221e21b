//! A request's own rows give the batch that their append would, and leave no trace.

use hopfeed_proto::{Encoded, NewRows, Request};
use hopfeed_store::Store;
use hopfeed_store::Topology::{Own, Whole};
use serde_json::{Value, json};
use tempfile::TempDir;
use tonic::Code;

use crate::appends::{assert_alike, random_ticket};
use crate::graphs::{Random, plain};
use crate::groups::Group;
use crate::growing::{Growing, Tables, node_table, to_stream};
use crate::serving::{Served, settings};

fn with_rows(ticket: &Value, tables: impl Iterator<Item = (String, Vec<u8>)>) -> Vec<u8> {
    let mut request: Request = serde_json::from_value(ticket.clone()).unwrap();
    request.new_rows = Vec::from_iter(tables.map(|(table, arrow)| NewRows {
        table,
        arrow: arrow.into(),
    }));
    request.encode().into()
}

fn with_tables(ticket: &Value, tables: &Tables) -> Vec<u8> {
    with_rows(
        ticket,
        tables
            .iter()
            .map(|(name, batch)| (name.clone(), to_stream(batch))),
    )
}

#[test]
fn new_rows_give_the_batch_of_their_append_on_one_server_and_on_shards() {
    let mut edges = 0;
    for case in 0..16 {
        let (random, store) = (&mut Random::new(19_300 + case), TempDir::new().unwrap());
        let stages = random.choose(&[2, 4]);
        let grown = Growing::random(random, stages);
        grown.after(0).write(store.path(), 3);
        (1..stages - 1).for_each(|stage| _ = grown.append(store.path(), stage));
        let shards = [(Own, 0), (random.choose(&[Own, Whole]), 5_000)];
        let before = Group::of_store(store.path(), &shards, settings(2, 1 << 16));
        let untouched = Served::store(Store::open(store.path()).unwrap(), settings(1, 1 << 20));
        grown.append(store.path(), stages - 1);
        let after = Served::store(Store::open(store.path()).unwrap(), settings(1, 1 << 20));
        let (tables, earlier) = (grown.tables(stages - 1), grown.after(stages - 2));
        for _ in 0..8 {
            let (ticket, other) = (
                random_ticket(&grown.whole, random),
                random_ticket(&earlier, random),
            );
            if ticket["sample"]["seeds"].get("split").is_some() {
                continue;
            }
            for served in [&before.single, &before.shards[random.below(2) as usize]] {
                let found = served.get_raw(with_tables(&ticket, &tables));
                edges += assert_alike(after.get(&ticket), found, &format!("case {case}: {ticket}"));
                assert_alike(
                    untouched.get(&other),
                    served.get(&other),
                    &format!("case {case}: {other}"),
                );
            }
        }
    }
    assert!(edges > 20_000, "{edges}");
}

#[test]
fn an_independent_seed_has_one_subgraph_among_any_others() {
    let pairs = Vec::from_iter((0..4_000).map(|edge| (edge * 7 % 101, edge % 20)));
    let served = Served::graph(&plain(101, &pairs));
    let subgraph = |seeds: &[u32], root: u32| {
        let batch = served.get(&json!({"sample": {
            "seeds": {"ids": seeds}, "fanout": [4, 3], "disjoint": true, "independent": true,
        }}));
        let batch = batch.unwrap();
        let rows = batch
            .get::<u32>("node/n_id")
            .into_iter()
            .zip(batch.get::<u32>("node/sampled/batch"));
        Vec::from_iter(rows.filter(|row| row.1 == root).map(|row| row.0))
    };
    let alone = subgraph(&[7], 0);
    assert!(alone.len() > 4 && alone[1..] != subgraph(&[8], 0)[1..]);
    assert_eq!(
        [subgraph(&[7, 3], 0), subgraph(&[1, 7, 2, 7], 3)],
        [alone.clone(), alone]
    );
}

#[test]
fn too_many_rows_are_refused_and_damaged_arrow_is_the_requests_fault() {
    let (served, nodes) = (
        Served::graph(&plain(3, &[(0, 1)])),
        plain(10_004, &[]).node_types.remove(0),
    );
    let ticket = json!({"sample": {"seeds": {"new": true}, "fanout": [1]}});
    let send =
        |arrow: Vec<u8>| served.get_raw(with_rows(&ticket, [("node".into(), arrow)].into_iter()));
    let stream = |end: u32| to_stream(&node_table(&nodes, &Vec::from_iter(3..end)));
    assert_eq!(send(stream(10_003)).unwrap().shape("node/n_id"), [10_000]);
    assert_eq!(
        send(stream(10_004)).unwrap_err().code(),
        Code::ResourceExhausted
    );
    let (whole, random) = (stream(6), &mut Random::new(0));
    for at in 0..whole.len() {
        let mut damaged = whole.clone();
        damaged[at] = random.choose(&[0, 1, 0x7f, 0x80, 0xff]);
        for error in [send(damaged), send(whole[..at].into())]
            .into_iter()
            .filter_map(Result::err)
        {
            assert!(
                [Code::InvalidArgument, Code::ResourceExhausted].contains(&error.code()),
                "byte {at}: {error}"
            );
        }
    }
}
