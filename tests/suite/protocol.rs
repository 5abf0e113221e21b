//! The Flight methods, reads, and the behaviour of streams.

use arrow_flight::{Criteria, FlightDescriptor, Ticket};
use arrow_schema::Schema;
use futures::TryStreamExt;
use hopfeed_engine::Catalog;
use hopfeed_engine::pipeline::Settings;
use hopfeed_proto as proto;
use hopfeed_store::Dtype;
use serde_json::{Value, json};
use tonic::Code;

use crate::graphs::{self, Random, plain, star, weight};
use crate::saved::{Array, Graph};
use crate::serving::{Served, receive, settings};

fn ring(count: u32) -> Graph {
    let pairs: Vec<_> = (0..count * 4)
        .map(|edge| ((edge / 4 + edge % 4) % count, edge / 4))
        .collect();
    plain(count, &pairs)
}

#[test]
fn an_epoch_lists_each_seed_once_and_a_split_equals_its_ids() {
    let served = Served::graph(&ring(101));
    let odd: Vec<u32> = (1..101).step_by(2).collect();
    let epoch = |mut seeds: Value, number: u64| {
        seeds["batch_size"] = 8.into();
        seeds["shuffle"] = true.into();
        let request = json!({"sample": {"seeds": seeds, "fanout": [2, 2], "epoch": number}});
        served.batches(&served.info(&request).unwrap())
    };
    let stored = epoch(json!({"split": "odd"}), 3);
    assert_eq!(stored, epoch(json!({"ids": odd}), 3));
    assert_ne!(stored, epoch(json!({"split": "odd"}), 4));

    let mut seeds: Vec<u32> = Vec::new();
    for batch in &stored {
        let count = batch.header.num_sampled_nodes["node"].hops[0] as usize;
        seeds.extend(&batch.get::<u32>("node/n_id")[..count]);
    }
    assert!(stored.len() == 7 && !seeds.is_sorted());
    seeds.sort_unstable();
    assert_eq!(odd, seeds);
}

#[test]
fn short_and_empty_epochs() {
    let served = Served::graph(&ring(10));
    let count = |seeds: Value| {
        served
            .info(&json!({"sample": {"seeds": seeds}}))
            .unwrap()
            .endpoint
            .len()
    };
    assert_eq!(count(json!({"all": true, "batch_size": 4})), 3);
    assert_eq!(
        count(json!({"all": true, "batch_size": 4, "drop_last": true})),
        2
    );
    assert_eq!(
        count(json!({"all": true, "batch_size": u64::MAX.to_string()})),
        1
    );
    assert_eq!(count(json!({"ids": [], "batch_size": 4})), 0);
    let empty = served
        .get(&json!({"sample": {"seeds": {}, "fanout": [3]}}))
        .unwrap();
    assert_eq!(empty.shape("node/x"), [0, 3]);
}

#[test]
fn listed_tickets_survive_a_new_column_but_not_a_changed_one() {
    let mut graph = ring(10);
    let request = json!({"sample": {"seeds": {"split": "odd"}, "fanout": [2]}});
    let first = Served::graph(&graph);
    let listed = first.info(&request).unwrap();

    let column = Array::new(Dtype::Uint8, &[10], &[9u8; 10]);
    graph.node_types[0]
        .columns
        .insert(0, ("new".into(), column.clone()));
    let extended = Served::store(graph.to_store(3), Settings::default());
    assert_eq!(extended.batches(&listed), first.batches(&listed));

    let ticket = listed.endpoint[0].ticket.clone().unwrap().ticket;
    let mut other_features = graph.clone();
    other_features.node_types[0].columns[1].1 = column;
    graph.edge_types[0].sources[0] = 5;
    for (changed, name) in [(other_features, "node/x"), (graph, "node/to/node")] {
        let status = Served::graph(&changed)
            .get_raw(ticket.to_vec())
            .unwrap_err();
        assert_eq!(status.code(), Code::FailedPrecondition);
        assert!(status.message().contains(&format!("{name:?}")), "{status}");
    }
}

#[test]
fn digests_do_not_depend_on_partitions() {
    for case in 0..8 {
        let graph = graphs::random(&mut Random::new(case));
        let [one, five] = [1, 5].map(|count| hopfeed_engine::describe("g", &graph.to_store(count)));
        assert_eq!(
            (one.node_types, one.edge_types),
            (five.node_types, five.edge_types)
        );
    }
}

#[test]
fn partitions_are_balanced_by_bytes_not_by_nodes() {
    // Node 0 has every edge, 12,000 bytes of the 33,021; each node's own share is 21.
    let store = star(1_000).to_store(2);
    assert_eq!(store.manifest.node_types[0].bounds, [0, 215, 1_001]);
}

#[test]
fn several_graphs_are_listed_and_chosen_by_name() {
    let stores = [("a", 5), ("b", 7)].map(|(name, count)| (name, ring(count).to_store(1)));
    let served = Served::catalog(Catalog::of(stores), Settings::default());
    let (flights, schema) = served.runtime.block_on(async {
        let mut client = served.client.clone();
        let listing = client
            .list_flights(Criteria::default())
            .await
            .unwrap()
            .into_inner();
        let schema = client
            .get_schema(FlightDescriptor::new_path(vec!["b".into()]))
            .await;
        (
            listing.try_collect::<Vec<_>>().await.unwrap(),
            schema.unwrap().into_inner(),
        )
    });
    let described: proto::GraphInfo = serde_json::from_slice(&flights[1].app_metadata).unwrap();
    assert_eq!(
        (
            flights.len(),
            &*described.name,
            described.node_types[0].num_nodes
        ),
        (2, "b", 7)
    );
    assert_eq!(served.batches(&flights[1])[0].shape("node/x"), [7, 3]);
    let schema = Schema::try_from(&schema).unwrap();
    assert_eq!(schema, flights[1].clone().try_decode_schema().unwrap());
    let names = schema.fields().iter().map(|field| field.name());
    assert!(names.eq(["n_id", "edge_index", "e_id", "x", "odd", "w"]));

    let unnamed = served
        .get(&json!({"sample": {"seeds": {"all": true}}}))
        .unwrap_err();
    assert!(unnamed.message().contains(r#"["a", "b"]"#), "{unnamed}");
}

#[test]
fn edges_are_read_by_id() {
    for case in 0..25 {
        let random = &mut Random::new(case);
        let graph = graphs::random(random);
        let served = Served::store(graph.to_store(3), settings(2, 4_096));
        let (edges, name) = (&graph.edge_types[0], graph.name_of(&graph.edge_types[0]));
        let expected = edges.by_id();
        let count = expected.len() as u64;
        let some: Vec<u64> = (0..count.min(30)).map(|_| random.below(count)).collect();
        for (mut read, rows) in [
            (json!({"ids": some}), some),
            (json!({"range": {"stop": count}}), (0..count).collect()),
        ] {
            let wanted = || rows.iter().map(|&row| expected[row as usize]);
            let mut of_column = read.clone();
            of_column["edge_column"] = format!("{name}/w").into();
            let weights = served.get(&json!({"read": of_column})).unwrap();
            assert!(
                wanted()
                    .map(|edge| weight(0, edge.2.into()))
                    .eq(weights.get::<i64>(&format!("{name}/w")))
            );
            read["edge_index"] = name.clone().into();
            let ends = served.get(&json!({"read": read})).unwrap();
            let flat = wanted()
                .map(|edge| edge.0)
                .chain(wanted().map(|edge| edge.1));
            assert!(flat.eq(ends.get::<u32>(&format!("{name}/edge_index"))));
        }
    }
}

#[test]
fn rows_of_every_width_arrive_whole() {
    for width in [0, 1, 2, 3, 4, 8, 65, 5_000] {
        let values: Vec<u8> = (0..9 * width).map(|at| (at % 251) as u8).collect();
        let mut graph = ring(9);
        graph.node_types[0].columns[0].1 = Array::new(Dtype::Uint8, &[9, width as u64], &values);
        let served = Served::store(graph.to_store(4), settings(2, 64));
        let ids = [8, 0, 3, 3, 7];
        let rows = served
            .get(&json!({"read": {"node_column": "x", "ids": ids}}))
            .unwrap();
        assert_eq!(
            rows.get::<u8>("node/x"),
            ids.map(|id| &values[id * width..][..width]).concat()
        );
    }
}

#[test]
fn original_ids_translate_both_ways() {
    let mut graph = ring(3);
    graph.node_types[0].ids = Some(["x", "007", "7"].map(String::from).into());
    let served = Served::graph(&graph);
    let numbers = served.act("lookup", &json!({"original_ids": ["7", "x", "007"]}));
    assert_eq!(numbers.unwrap(), json!({"numbers": ["2", "0", "1"]}));
    let ids = served.act("original_ids", &json!({"numbers": [1, 0]}));
    assert_eq!(ids.unwrap(), json!({"original_ids": ["007", "x"]}));
    let unknown = served
        .act("lookup", &json!({"original_ids": ["7", "07"]}))
        .unwrap_err();
    assert!(unknown.code() == Code::NotFound && unknown.message().contains(r#"["07"]"#));
    assert_eq!(
        served.act("dance", &json!({})).unwrap_err().code(),
        Code::NotFound
    );
}

#[test]
fn a_ticket_of_600_000_seeds_works() {
    let seeds: Vec<u32> = (1_000_000..1_600_000).collect();
    let ticket = json!({"sample": {"seeds": {"ids": seeds}, "fanout": [1], "node_columns": {}}});
    assert!(ticket.to_string().len() > 4 << 20);
    let batch = Served::graph(&plain(1_600_000, &[])).get(&ticket).unwrap();
    assert!(batch.get::<u32>("node/n_id") == seeds);
}

#[test]
fn readers_that_stop_reading_hold_no_worker() {
    let served = Served::store(star(400_000).to_store(1), settings(1, 1 << 16));
    let ticket = json!({"sample": {"seeds": {"ids": [0]}, "fanout": [-1]}}).to_string();
    let other = served.another_client();
    served.runtime.block_on(async {
        let mut stalled = Vec::new();
        for _ in 0..2 {
            let call = served
                .client
                .clone()
                .do_get(Ticket::new(ticket.clone()))
                .await;
            let mut stream = call.unwrap().into_inner();
            for _schema_and_first_chunk in 0..2 {
                stream.message().await.unwrap();
            }
            stalled.push(stream);
        }
        let batch = receive(other, ticket.into()).await.unwrap();
        assert_eq!(batch.shape("node/x"), [400_001, 3]);
    });
}

#[test]
fn concurrent_requests_get_their_own_batches() {
    let served = Served::store(ring(20_000).to_store(2), settings(3, 8_192));
    let seeds = json!({"all": true, "batch_size": 1_000, "shuffle": true});
    let listed = served
        .info(&json!({"sample": {"seeds": seeds, "fanout": [3, 3]}}))
        .unwrap();
    let calls = (listed.endpoint.iter()).map(|endpoint| {
        receive(
            served.client.clone(),
            endpoint.ticket.clone().unwrap().ticket.into(),
        )
    });
    let together = served
        .runtime
        .block_on(futures::future::try_join_all(calls));
    assert!(together.unwrap() == served.batches(&listed));
}
