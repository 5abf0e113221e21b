//! Edge ids where they are not the input's rows: both directions, added columns, and migration.

use std::fs;

use hopfeed_store::manifest::Manifest;
use hopfeed_store::{Dtype, Store};

use crate::command_line::Workspace;
use crate::frozen::copy_of_store;
use crate::saved::Array;

/// By id: the ends of each edge of a type, and its value in a column of `i64`.
fn listed(store: &Store, edge_type: usize, column: &str) -> Vec<(u32, u32, i64)> {
    let edges = &store.edge_types[edge_type];
    let column = edges
        .columns
        .iter()
        .find(|each| each.name == column)
        .unwrap();
    let mut positions = Vec::from_iter(0..edges.adjacency.num_edges());
    positions.sort_by_key(|&position| edges.adjacency.edge(position).id);
    let edge = |position: u64| {
        let (source, target) = edges.adjacency.ends(position);
        (
            source,
            target,
            bytemuck::pod_read_unaligned(column.rows.row(position)),
        )
    };
    positions.into_iter().map(edge).collect()
}

fn integers(values: &[i64]) -> Vec<u8> {
    Array::new(Dtype::Int64, &[values.len() as u64], values).0
}

#[test]
fn an_undirected_list_with_both_directions_is_refused_unless_told_what_it_means() {
    let workspace = Workspace::with(&[("e.csv", b"src,dst,t\n0,1,5\n0,1,5\n1,2,5\n2,1,6\n")]);
    let build = |flags: &str| {
        workspace.run(&format!(
            "build g --overwrite --edges e.csv --undirected {flags}"
        ))?;
        Ok::<_, String>(workspace.open("g").edge_types[0].adjacency.num_edges())
    };
    let error = build("").unwrap_err();
    assert!(
        error.contains("line 5") && error.contains("--coalesce"),
        "{error}"
    );
    assert_eq!(build("--coalesce"), Ok(4));
    assert_eq!(build("--multigraph"), Ok(8));
    // At different times they are two events.
    assert_eq!(build("--edge-time t"), Ok(8));
}

#[test]
fn an_added_column_has_a_row_for_each_input_row_or_for_each_edge() {
    let workspace = Workspace::with(&[
        ("e.csv", b"src,dst,w\n2,0,10\n1,1,11\n0,1,12\n"),
        ("by_id.npy", &integers(&[0, 1, 2, 3, 4, 5, 6])),
        ("short.npy", &integers(&[0, 1])),
    ]);
    workspace
        .run("build g --edges e.csv --undirected --self-loops add")
        .unwrap();
    workspace
        .run("add g --edges e.csv --edge-column w=w")
        .unwrap();
    workspace.run("add g --edge-column id=by_id.npy").unwrap();
    let store = workspace.open("g");
    let expected = [
        (0, 2, 10),
        (1, 1, 11),
        (0, 1, 12),
        (0, 0, 1),
        (2, 2, 1),
        (2, 0, 10),
        (1, 0, 12),
    ];
    assert_eq!(listed(&store, 0, "w"), expected);
    assert!(listed(&store, 0, "id").iter().map(|edge| edge.2).eq(0..7));
    let error = workspace
        .run("add g --edge-column v=short.npy")
        .unwrap_err();
    assert!(
        error.contains("7 edges") && error.contains("input's 3 rows"),
        "{error}"
    );
}

#[test]
fn rows_that_could_be_the_inputs_or_the_edges_need_their_ends() {
    let workspace = Workspace::with(&[
        ("e.csv", b"src,dst,w\n0,0,10\n1,0,11\n"),
        ("w.npy", &integers(&[10, 11])),
    ]);
    workspace
        .run("build g --edges e.csv --undirected --self-loops remove")
        .unwrap();
    let error = workspace.run("add g --edge-column w=w.npy").unwrap_err();
    assert!(error.contains("with its ends"), "{error}");
    workspace
        .run("add g --edges e.csv --edge-column w=w.npy")
        .unwrap();
    assert_eq!(
        listed(&workspace.open("g"), 0, "w"),
        [(0, 1, 11), (1, 0, 11)]
    );
}

#[test]
fn the_ends_of_every_added_row_are_checked() {
    for (header, flags) in [
        ("src,dst,w\n", ""),
        ("", "--undirected --self-loops remove"),
        ("user,item,w\n", "--self-loops add"),
    ] {
        let mut rows =
            Vec::from_iter((0..1_000).map(|row| format!("{},{},{row}\n", row % 7, row * 3)));
        let whole = header.to_owned() + &rows.concat();
        rows.swap(700, 701);
        let swapped = header.to_owned() + &rows.concat();
        let workspace =
            Workspace::with(&[("e.csv", whole.as_bytes()), ("s.csv", swapped.as_bytes())]);
        workspace
            .run(&format!("build g --edges e.csv {flags}"))
            .unwrap();
        let error = workspace
            .run("add g --edges s.csv --edge-column w=2")
            .unwrap_err();
        assert!(error.contains("is not the store's edge 70"), "{error}");
        workspace
            .run("add g --edges e.csv --edge-column w=2")
            .unwrap();
    }
}

#[test]
fn a_column_of_a_relation_changes_in_its_reverse_too() {
    let spec = |reverse: &str| {
        format!(
            "nodes = {{ a.count = 3, b.count = 3 }}\n\
             edges.'a/likes/b' = {{ file = 'e.csv', columns.w = 'w'{reverse}"
        )
    };
    let listed_apart = " }\nedges.'b/rev_likes/a' = { file = 'back.csv', columns.w = 'w' }";
    let workspace = Workspace::with(&[
        ("e.csv", b"src,dst,w\n0,1,1\n2,0,2\n"),
        ("back.csv", b"src,dst,w\n0,2,2\n1,0,1\n"),
        ("made.toml", spec(", reverse = true }").as_bytes()),
        ("apart.toml", spec(listed_apart).as_bytes()),
        (
            "both.toml",
            spec(listed_apart).split_once('\n').unwrap().1.as_bytes(),
        ),
        ("w.npy", &integers(&[7, 8])),
    ]);
    for name in ["a/likes/b", "b/rev_likes/a"] {
        workspace
            .run("build g --spec made.toml --overwrite")
            .unwrap();
        workspace
            .run(&format!(
                "add g --type {name} --edge-column w=w.npy --overwrite"
            ))
            .unwrap();
        let store = workspace.open("g");
        assert_eq!(listed(&store, 0, "w"), [(0, 1, 7), (2, 0, 8)]);
        assert_eq!(listed(&store, 1, "w"), [(1, 0, 7), (0, 2, 8)]);
    }
    workspace.run("build h --spec apart.toml").unwrap();
    let error = workspace.run("add h --type a/likes/b --edge-column w=w.npy --overwrite");
    assert!(error.unwrap_err().contains("give each its own"));
    workspace.run("add h --spec both.toml --overwrite").unwrap();
}

#[test]
fn a_store_with_outdated_ids_asks_for_a_migration_which_can_be_repeated() {
    let (workspace, copy) = (Workspace::with(&[]), copy_of_store(1));
    let store = copy.path().to_str().unwrap();
    let error = workspace.run_with(&["info", store]).unwrap_err();
    assert!(error.contains("hopfeed migrate"), "{error}");
    workspace
        .run_with(&["migrate", store, "--memory=20KB"])
        .unwrap();
    let migrated = workspace.open(store).manifest;
    workspace.run_with(&["migrate", store]).unwrap();
    assert_eq!(workspace.open(store).manifest, migrated);
}

#[test]
fn a_damaged_store_is_not_migrated() {
    let (workspace, copy) = (Workspace::with(&[]), copy_of_store(1));
    let old = Manifest::read_unmigrated(copy.path()).unwrap();
    let path = copy.path().join(&old.edge_types[2].edges[0].path);
    let mut bytes = fs::read(&path).unwrap();
    bytes[0] ^= 1;
    fs::write(&path, bytes).unwrap();
    let error = workspace.run_with(&["migrate", copy.path().to_str().unwrap()]);
    assert!(error.unwrap_err().contains("damaged"));
    assert_eq!(Manifest::read_unmigrated(copy.path()).unwrap(), old);
}
