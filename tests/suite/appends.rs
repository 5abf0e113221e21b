//! A store that has grown gives the batches of a fresh build, whether or not it is compacted.

use hopfeed_build::{Append, Options, compact};
use hopfeed_engine::pipeline::Settings;
use hopfeed_store::Topology::{Own, Whole};
use hopfeed_store::manifest::Manifest;
use hopfeed_store::{Store, verify};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::combinations::random_request;
use crate::extras::add_extras;
use crate::graphs::{Random, star};
use crate::groups::Group;
use crate::growing::{Growing, append_tables};
use crate::saved::Graph;
use crate::serving::{Received, Served, settings};
use crate::shards::assert_same;
use crate::uniformity::{assert_uniform, sorted};
use crate::verifier;

/// Any mix of options, and sometimes all of a split's nodes with all their neighbours.
pub fn random_ticket(graph: &Graph, random: &mut Random) -> Value {
    if random.one_in(6) {
        let nodes = &graph.node_types[random.below(graph.node_types.len() as u64) as usize];
        let seeds = json!({"node_type": nodes.name, "split": "odd"});
        return json!({"sample": {"seeds": seeds, "fanout": [-1]}});
    }
    let mut request = random_request(graph, random);
    if random.one_in(4) {
        add_extras(&mut request, graph, &[], random);
    }
    let mut ticket = request.ticket(graph);
    let sample = &mut ticket["sample"];
    if random.one_in(4) && request.extras.is_empty() {
        sample["aggregate"] = json!({"columns": ["x"], "mean": random.one_in(2)});
    }
    if sample.get("negatives").is_some() && request.seeds.len() < 100 {
        sample["negatives"]["strict"] = random.one_in(2).into();
        sample["negatives"]["target_time"] = random.choose(&["", "born"]).into();
    }
    ticket
}

/// Returns the count of edges. An error must be the same too, by its code.
#[track_caller]
pub fn assert_alike(
    expected: Result<Received, tonic::Status>,
    found: Result<Received, tonic::Status>,
    case: &str,
) -> usize {
    match (expected, found) {
        (Ok(expected), Ok(found)) => {
            assert!(expected.tensors.keys().eq(found.tensors.keys()), "{case}");
            let differs = |name: &&String| found.tensors[*name] != expected.tensors[*name];
            let start = |of: &Received, name: &String| {
                Vec::from_iter(of.tensors[name].1.iter().copied().take(24))
            };
            let differing = expected.tensors.keys().filter(differs);
            let differing = Vec::from_iter(
                differing.map(|name| (name, start(&expected, name), start(&found, name))),
            );
            assert!(
                differing.is_empty() && found.header == expected.header,
                "{differing:?} differ in {case}"
            );
            let ids = found
                .tensors
                .iter()
                .filter(|(name, _)| name.ends_with("/e_id"));
            ids.map(|(_, (shape, _))| shape[0] as usize).sum()
        }
        (Err(expected), Err(found)) if expected.code() == found.code() => 0,
        (expected, found) => panic!("{:?} and {:?} in {case}", expected.err(), found.err()),
    }
}

fn serve(store: &TempDir) -> Served {
    Served::store(verify(store.path()).unwrap(), settings(2, 1 << 16))
}

#[test]
fn any_appends_updates_and_compactions_give_the_batches_of_a_fresh_build() {
    const STAGES: usize = 5;
    let run = |case: u64| {
        let (random, store, options) = (
            &mut Random::new(19_000 + case),
            TempDir::new().unwrap(),
            Options::default(),
        );
        let (mut grown, mut edges) = (Growing::random(random, STAGES), 0);
        grown.after(0).write(store.path(), random.choose(&[1, 3]));
        for stage in 1..STAGES {
            grown.append(store.path(), stage);
            while random.one_in(3) {
                let update = Append {
                    update: true,
                    ..Append::default()
                };
                append_tables(
                    store.path(),
                    &grown.change_nodes(stage, random),
                    update,
                    &options,
                )
                .unwrap();
            }
            let (graph, appended) = (grown.after(stage), serve(&store));
            let compacted = random.one_in(3).then(|| {
                let digests = Store::open(store.path()).unwrap().digests;
                compact(
                    store.path(),
                    random.choose(&[None, Some(1), Some(2)]),
                    &options,
                )
                .unwrap();
                assert_eq!(
                    Store::open(store.path()).unwrap().digests,
                    digests,
                    "case {case}"
                );
                serve(&store)
            });
            let fresh = Served::graph(&grown.with_listed_directions(stage));
            for _ in 0..6 {
                let ticket = random_ticket(&graph, random);
                let case = format!("case {case} at stage {stage}: {ticket}");
                edges += assert_alike(fresh.get(&ticket), appended.get(&ticket), &case);
                if let Some(compacted) = &compacted {
                    assert_alike(appended.get(&ticket), compacted.get(&ticket), &case);
                }
            }
        }
        edges
    };
    assert!((0..24).map(run).sum::<usize>() > 100_000);
}

#[test]
fn a_grown_store_matches_the_verifier_and_its_earlier_versions_stay_as_they_were() {
    let mut edges = 0;
    for case in 0..10 {
        let (random, store) = (&mut Random::new(19_100 + case), TempDir::new().unwrap());
        let mut grown = Growing::random(random, 4);
        (grown.whole.edge_types.iter_mut()).for_each(|edges| edges.undirected = false);
        grown.after(0).write(store.path(), 2);
        let mut versions = vec![1];
        versions.extend((1..4).map(|stage| grown.append(store.path(), stage).version));
        compact(store.path(), None, &Options::default()).unwrap();
        for (stage, version) in versions.into_iter().enumerate() {
            let (graph, opened) = (
                grown.after(stage),
                Store::open_version(store.path(), Some(version)),
            );
            let served = Served::store(opened.unwrap(), Settings::default());
            for _ in 0..4 {
                let request = random_request(&graph, random);
                edges += verifier::verify(
                    &graph,
                    &request,
                    &served.get(&request.ticket(&graph)).unwrap(),
                );
            }
        }
    }
    assert!(edges > 20_000);
}

#[test]
fn shards_of_a_grown_store_give_a_single_servers_replies() {
    let mut replies = 0;
    for case in 0..10 {
        let (random, store) = (&mut Random::new(19_200 + case), TempDir::new().unwrap());
        let mut grown = Growing::random(random, 4);
        grown.after(0).write(store.path(), 4);
        for stage in 1..4 {
            grown.append(store.path(), stage);
            if stage == 1 && random.one_in(2) {
                compact(store.path(), None, &Options::default()).unwrap();
            }
        }
        let update = Append {
            update: true,
            ..Append::default()
        };
        append_tables(
            store.path(),
            &grown.change_nodes(3, random),
            update,
            &Options::default(),
        )
        .unwrap();
        let shard = |_| {
            (
                random.choose(&[Own, Own, Whole]),
                random.choose(&[0, 5_000]),
            )
        };
        let group = Group::of_store(store.path(), &[0, 1, 2].map(shard), settings(2, 30_000));
        for _ in 0..16 {
            let shard = &group.shards[random.below(3) as usize];
            replies += usize::from(assert_same(
                &group,
                shard,
                &random_ticket(&grown.whole, random),
            ));
        }
    }
    assert!(replies > 120);
}

#[test]
fn draws_at_a_hub_favour_neither_its_old_edges_nor_those_of_any_append() {
    for (degree, fanout, outcomes) in [(9, 4, 126), (3_000, 1, 3_000)] {
        let (store, mut graph) = (TempDir::new().unwrap(), star(degree));
        // So the edges of each append lie between the others.
        graph.edge_types[0]
            .sources
            .sort_by_key(|source| source * 7 % 11);
        let grown = (0..).map(|seed| Growing::in_stages(graph.clone(), &mut Random::new(seed), 4));
        let grown = grown.into_iter().find(|grown| {
            let counts = [0, 1, 2, 3].map(|stage| grown.after(stage).edge_types[0].sources.len());
            counts[0] > 0 && counts.is_sorted_by(|one, next| one < next)
        });
        let grown = grown.unwrap();
        grown.after(0).write(store.path(), 1);
        (1..4).for_each(|stage| _ = grown.append(store.path(), stage));
        let request = json!({"sample": {"seeds": {"ids": vec![0; 100_000]}, "fanout": [fanout], "node_columns": {}, "edge_columns": {}}});
        let ids = serve(&store)
            .get(&request)
            .unwrap()
            .get::<u32>("node/to/node/e_id");
        assert_uniform(
            ids.chunks(fanout).map(|drawn| sorted(drawn.into())),
            outcomes,
        );
    }
}

#[test]
fn writers_at_once_lose_nothing() {
    let (store, options) = (TempDir::new().unwrap(), Options::default());
    let mut whole = star(24);
    whole.node_types[0].ids = Some((0..25).map(|node| format!("n{node}")).collect());
    let mut first = star(0);
    first.node_types[0].ids = Some(vec!["n0".into()]);
    first.write(store.path(), 1);
    let write = |node: u32| {
        let tables = vec![(
            "node".into(),
            crate::growing::node_table(&whole.node_types[0], &[node]),
        )];
        let named = Append {
            name: Some(format!("node {node}")),
            ..Append::default()
        };
        let appended = append_tables(store.path(), &tables, named, &options).unwrap();
        if node.is_multiple_of(5) {
            compact(store.path(), Some(2), &options).unwrap();
        }
        u32::from(!appended.is_repeat)
    };
    let made: u32 = std::thread::scope(|scope| {
        // Each node is sent by two writers.
        let writers = [0, 1, 0, 1].map(|odd| {
            scope.spawn(move || {
                (1..25)
                    .filter(|node| node % 2 == odd)
                    .map(write)
                    .sum::<u32>()
            })
        });
        writers.map(|writer| writer.join().unwrap()).iter().sum()
    });
    assert_eq!(
        (made, Manifest::read(store.path()).unwrap().version),
        (24, 25)
    );
    let request =
        json!({"sample": {"seeds": {"original_ids": whole.node_types[0].ids}, "fanout": [0]}});
    assert_eq!(
        serve(&store).get(&request).unwrap().tensors["node/x"],
        Served::graph(&whole).get(&request).unwrap().tensors["node/x"]
    );
}

#[test]
fn what_would_be_stored_twice_is_refused() {
    let (store, mut graph) = (TempDir::new().unwrap(), star(2));
    graph.edge_types[0].undirected = true;
    let inputs = TempDir::new().unwrap();
    let mut spec = graph.save(inputs.path());
    (spec.edges[0].multigraph, spec.edges[0].columns) = (false, Default::default());
    hopfeed_build::build(&spec, store.path(), &Options::default()).unwrap();
    let append = |rows: &str, update: bool| {
        let file = inputs.path().join("new.csv");
        std::fs::write(&file, format!("src,dst\n{rows}\n")).unwrap();
        let tables = vec![hopfeed_build::GivenTable {
            name: "edges".into(),
            files: vec![file],
        }];
        let given = Append {
            tables,
            update,
            ..Append::default()
        };
        hopfeed_build::append(store.path(), &given, &Options::default())
            .map_err(|error| error.to_string())
    };
    assert!(
        append("1,2", true)
            .unwrap_err()
            .contains("no table names any")
    );
    assert_eq!(append("1,2", false).unwrap().num_edges, 2);
    for rows in ["0,1", "2,1"] {
        assert!(
            append(rows, false)
                .unwrap_err()
                .contains("has this edge already")
        );
    }
}
