//! Edge types whose files leave out offsets or ids give the edges, digests and batches of any other.

use std::collections::BTreeMap;
use std::fs;

use hopfeed_build::{Options, build};
use hopfeed_engine::pipeline::Settings;
use hopfeed_store::IdLayout::{self, Position, Source, Stored};
use hopfeed_store::OffsetLayout::{self, Listed, OneEach, Ranked};
use hopfeed_store::Topology::{Own, Whole};
use hopfeed_store::{Store, digest};
use serde_json::json;
use tempfile::TempDir;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::combinations::random_request;
use crate::damaged_stores::{edit_manifest, refusal};
use crate::graphs::{self, Random, plain};
use crate::groups::Group;
use crate::saved::{Edges, Graph};
use crate::serving::{Served, settings};
use crate::shards::{assert_all_same, assert_same};
use crate::verifier::verify;

type Layouts = (OffsetLayout, IdLayout);

pub fn all_layouts() -> impl Iterator<Item = Layouts> {
    let with_ids = |offsets| [Stored, Source, Position].map(|ids| (offsets, ids));
    [Listed, Ranked, OneEach].into_iter().flat_map(with_ids)
}

/// Edges among `count` nodes, which call for these layouts.
fn pairs((offsets, ids): Layouts, count: u32, random: &mut Random) -> Vec<(u32, u32)> {
    let mut targets = Vec::from_iter(0..count);
    match offsets {
        // Node 1 is a hub.
        Listed => targets.fill_with(|| random.below(2 * u64::from(count)) as u32),
        // Whole blocks of bits are empty too.
        Ranked => targets.retain(|node| node / 150 != 1 && !random.one_in(4)),
        OneEach => {}
    }
    let mut pairs = Vec::from_iter(targets.into_iter().map(|target| {
        let source = random.below(count.into()) as u32;
        (source, if target < count { target } else { 1 })
    }));
    pairs.sort_by_cached_key(|&(source, target)| match ids {
        Position => (target, source),
        Stored | Source => (random.below(1 << 30) as u32, 0),
    });
    if ids == Source {
        (pairs.iter_mut().zip(0..)).for_each(|(pair, row)| pair.0 = row);
    }
    pairs
}

/// Has an edge type for each of `layouts`, between two types of `count` nodes.
pub fn graph_of(layouts: &[Layouts], count: u32, random: &mut Random) -> Graph {
    let edges = |(index, &layouts): (usize, &Layouts)| Edges {
        source_type: random.below(2) as usize,
        target_type: random.below(2) as usize,
        ..graphs::edges(index, &format!("r{index}"), &pairs(layouts, count, random))
    };
    Graph {
        node_types: vec![graphs::nodes(0, "n0", count), graphs::nodes(1, "n1", count)],
        edge_types: layouts.iter().enumerate().map(edges).collect(),
    }
}

/// Has three edge types, each in any layouts.
pub fn random_graph(random: &mut Random) -> Graph {
    let all = Vec::from_iter(all_layouts());
    let layouts = [(); 3].map(|()| random.choose(&all));
    graph_of(&layouts, random.choose(&[63, 128, 900]), random)
}

fn layouts_of(store: &Store) -> Vec<Layouts> {
    Vec::from_iter((store.manifest.edge_types.iter()).map(|of| (of.offset_layout, of.id_layout)))
}

/// As `docs/store-format.md` defines it, for edges without times.
fn plain_digest(edges: &Edges, nodes: u32, id_bytes: usize) -> String {
    let (mut listed, mut owned) = (edges.by_id(), vec![Vec::new(); nodes as usize]);
    listed.sort();
    for &(source, target, id) in &listed {
        owned[target as usize].extend(source.to_le_bytes());
        owned[target as usize].extend(&u64::from(id).to_le_bytes()[..id_bytes]);
    }
    let hashes = (owned.iter().zip(0..)).map(|(bytes, node)| xxh3_128_with_seed(bytes, node));
    let sum = hashes.fold(0, u128::wrapping_add);
    digest::checksum(format!("edges {} false {sum:032x}", listed.len()).as_bytes())
}

#[test]
fn each_layout_is_found_and_has_the_plain_edges_and_digest() {
    let layouts = Vec::from_iter(all_layouts());
    for (count, partitions, memory, id_bytes) in [
        (63, 1, 1 << 30, 4),
        (128, 1, 12_000, 8),
        (40, 13, 1 << 30, 4),
        (1_500, 3, 12_000, 4),
        (1_500, 2, 1 << 30, 8),
    ] {
        let folder = TempDir::new().unwrap();
        let graph = graph_of(&layouts, count, &mut Random::new(count.into()));
        let options = Options {
            partitions,
            memory,
            wide_edge_ids: id_bytes == 8,
            ..Options::default()
        };
        let path = folder.path().join("g");
        build(&graph.save(folder.path()), &path, &options).unwrap();
        let store = hopfeed_store::verify(&path).unwrap();
        assert_eq!(layouts_of(&store), layouts);
        for (given, stored) in graph.edge_types.iter().zip(&store.edge_types) {
            assert_eq!(stored.digest, plain_digest(given, count, id_bytes));
            for position in 0..stored.adjacency.num_edges() {
                let id = stored.adjacency.edge(position).id as usize;
                let ends = (given.sources[id], given.targets[id]);
                assert_eq!(stored.adjacency.ends(position), ends);
            }
        }

        let served = Served::store(store, Settings::default());
        for given in &graph.edge_types {
            let [name, nodes] = [graph.name_of(given), format!("n{}", given.target_type)];
            let sample = json!({"seeds": {"node_type": nodes, "all": true, "batch_size": count},
                "fanout": [-1], "edge_columns": {}});
            let batch = served.get(&json!({"sample": sample})).unwrap();
            let ids: Vec<u64> = match id_bytes {
                8 => batch.get(&format!("{name}/e_id")),
                _ => Vec::from_iter(
                    (batch.get::<u32>(&format!("{name}/e_id")).into_iter()).map(u64::from),
                ),
            };
            let mut expected = given.by_id();
            expected.sort_by_key(|&(source, target, id)| (target, source, id));
            assert!(
                ids.into_iter()
                    .eq(expected.iter().map(|edge| u64::from(edge.2))),
                "{name}"
            );
        }
    }
}

#[test]
fn a_foreign_key_takes_four_bytes_an_edge_and_its_reverse_hardly_any_offsets() {
    const ROWS: u32 = 6_400;
    // Key 50 is no node's.
    for (keys, expected, bytes) in [
        (
            50,
            [(Listed, Source), (OneEach, Position)],
            [51 * 8 + 4 * 6_400, 4 * 6_400],
        ),
        (
            51,
            [(Listed, Stored), (Ranked, Position)],
            [51 * 8 + 8 * 6_275, 101 * 16 + 4 * 6_275],
        ),
    ] {
        let folder = TempDir::new().unwrap();
        let mut graph = plain(
            ROWS,
            &Vec::from_iter((0..ROWS).map(|row| (row, row % keys))),
        );
        graph.node_types.push(graphs::nodes(1, "parent", 50));
        graph.edge_types[0].target_type = 1;
        let mut spec = graph.save(folder.path());
        (spec.edges[0].reverse, spec.edges[0].drop_unknown) = (true, true);
        build(&spec, &folder.path().join("g"), &Options::default()).unwrap();
        let store = hopfeed_store::verify(&folder.path().join("g")).unwrap();
        assert_eq!(layouts_of(&store), expected);
        for (entry, bytes) in store.manifest.edge_types.iter().zip(bytes) {
            let files = entry.offsets.iter().chain(&entry.edges);
            assert_eq!(files.map(|file| file.bytes).sum::<u64>(), bytes);
        }
    }
}

#[test]
fn batches_of_each_layout_match_the_verifier_on_one_server_and_on_shards() {
    let mut edges_checked = BTreeMap::new();
    for (case, layouts) in (0..).zip(all_layouts()) {
        let random = &mut Random::new(30_000 + case);
        let mut graph = graph_of(&[layouts], random.choose(&[400, 5_000]), random);
        graphs::add_reverse(&mut graph, random);
        let mut graph = graphs::with_rule_columns(graph, random);
        if layouts == (Listed, Position) {
            graph.edge_types[0].time = None;
            (graph.node_types.iter_mut()).for_each(|nodes| nodes.time = None);
        }
        let folder = TempDir::new().unwrap();
        graph.write(folder.path(), random.choose(&[3, 7]));
        assert_eq!(layouts_of(&Store::open(folder.path()).unwrap())[0], layouts);
        let shards = [(Own, 0), (Own, 5_000), (Whole, 0)];
        let group = Group::of_store(folder.path(), &shards, settings(1, 1 << 16));
        for shard in group.shards.iter().cycle().take(24) {
            let request = random_request(&graph, random);
            let ticket = request.ticket(&graph);
            let edges = verify(&graph, &request, &group.single.get(&ticket).unwrap());
            *edges_checked.entry(case).or_insert(0) += edges;
            assert!(assert_same(&group, shard, &ticket));
        }
        let name = graph.name_of(&graph.edge_types[0]);
        let links = json!({"edge_type": name, "split": "kept", "batch_size": 50, "shuffle": true});
        assert_all_same(&group, &json!({"sample": {"seeds": links, "fanout": [2]}}));
    }
    assert!(
        edges_checked.values().all(|&edges| edges > 1_000),
        "{edges_checked:?}"
    );
}

#[test]
fn a_manifest_that_names_another_layout_is_refused() {
    let folder = TempDir::new().unwrap();
    let all = Vec::from_iter(all_layouts());
    graph_of(&all, 200, &mut Random::new(0)).write(folder.path(), 2);
    for (index, &right) in all.iter().enumerate() {
        let name = |(offsets, ids): Layouts| {
            edit_manifest(folder.path(), |manifest| {
                manifest["edge_types"][index]["offset_layout"] = json!(offsets);
                manifest["edge_types"][index]["id_layout"] = json!(ids);
            })
        };
        for wrong in all_layouts().filter(|&layouts| layouts != right) {
            name(wrong);
            assert!(refusal(hopfeed_store::verify(folder.path())).contains("damaged"));
        }
        name(right);
    }
    hopfeed_store::verify(folder.path()).unwrap();
}

#[test]
fn any_wrong_bit_of_ranked_offsets_is_found_even_with_a_right_checksum() {
    let folder = TempDir::new().unwrap();
    graph_of(&[(Ranked, Position)], 70, &mut Random::new(0)).write(folder.path(), 1);
    let manifest = Store::open(folder.path()).unwrap().manifest;
    let path = folder.path().join(&manifest.edge_types[0].offsets[0].path);
    let right = fs::read(&path).unwrap();
    for bit in 0..8 * right.len() {
        let mut bytes = right.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        fs::write(&path, &bytes).unwrap();
        edit_manifest(folder.path(), |manifest| {
            manifest["edge_types"][0]["offsets"][0]["checksum"] = json!(digest::checksum(&bytes))
        });
        let message = refusal(hopfeed_store::verify(folder.path()));
        assert!(message.contains("do not cover"), "{message}");
    }
}
