//! The values and ids in text files keep their meaning, or the build says why they cannot.

use hopfeed_store::{Dtype, Store};

use crate::command_line::Workspace;

/// Lines are separated by ` / `.
pub fn workspace(files: &[(&str, &str)]) -> Workspace {
    let texts: Vec<String> = (files.iter())
        .map(|(_, text)| text.replace(" / ", "\n") + "\n")
        .collect();
    let files = files.iter().zip(&texts);
    Workspace::with(&Vec::from_iter(
        files.map(|((name, _), text)| (*name, text.as_bytes())),
    ))
}

pub fn build(edges: &str, nodes: &str, flags: &str) -> Result<Store, String> {
    let workspace = workspace(&[("e.csv", &format!("src,dst{edges}")), ("n.csv", nodes)]);
    let nodes = if nodes.is_empty() {
        ""
    } else {
        "--nodes n.csv"
    };
    workspace.run(&format!("build g --edges e.csv {nodes} {flags}"))?;
    Ok(workspace.open("g"))
}

pub fn assert_refused(built: Result<impl Sized, String>, cause: &str) {
    let printed = built
        .err()
        .unwrap_or_else(|| panic!("no error about {cause}"));
    assert!(
        printed.rsplit("error: ").next().unwrap().contains(cause),
        "{printed}"
    );
}

/// Stores the cells as the node column `v`.
fn column(cells: &[&str], flags: &str) -> Result<Store, String> {
    let rows = (cells.iter().enumerate()).map(|(id, cell)| format!(" / {id},\"{cell}\""));
    let nodes = format!("id,v{}", String::from_iter(rows));
    build(" / 0,0", &nodes, &format!("--node-column v=v {flags}"))
}

fn stored<T: bytemuck::Pod>(cells: &[&str], flags: &str, dtype: Dtype) -> Vec<T> {
    let store = column(cells, flags).unwrap();
    let column = &store.node_types[0].columns[0];
    assert_eq!(column.dtype, dtype, "{cells:?}");
    bytemuck::cast_slice(column.rows.part(0)).to_vec()
}

fn pairs(store: &Store) -> Vec<String> {
    let (nodes, mut listed) = (&store.node_types[0], Vec::new());
    for target in 0..nodes.count {
        let in_edges = store.edge_types[0].adjacency.in_edges(target);
        let id = |node| nodes.original_ids.id(node);
        listed.extend(in_edges.map(|edge| format!("{}>{}", id(edge.source), id(target))));
    }
    listed.sort();
    listed
}

const MISSING: [&str; 8] = ["", "NA", "NULL", "None", "\\N", "nan", "NaN", "<NA>"];

#[test]
fn whole_floats_match_integer_ids_and_no_other_float_does() {
    for nodes in ["id / 1 / 2 / 3", "id / 3 / 1 / 2"] {
        let store = build(" / 1,2.0 / 2, / 3,1.00", nodes, "--drop-unknown").unwrap();
        assert_eq!(pairs(&store), ["1>2", "3>1"]);
        for id in ["1.23457E+11", "2.5", "9007199254740992.0"] {
            let edges = format!(" / 1,2 / 2,3 / 3,{id}");
            assert_refused(build(&edges, nodes, "--drop-unknown"), "looks like a float");
        }
    }
    for (edges, nodes) in [
        (" / 1.0,2.0 / 2.0,1.0 / 1.0,2", "id / 1.0 / 2.0"),
        (" / 1,007 / 007,1 / 007,1.0", "id / 1 / 007"),
    ] {
        assert_refused(build(edges, nodes, "--drop-unknown"), "as they are spelled");
    }
}

#[test]
fn dropping_most_edges_is_an_error_unless_their_ends_are_null() {
    let dropping = |edges| build(edges, "id / a / b", "--drop-unknown");
    assert_refused(dropping(" / a,b / A,B / B,A"), "would drop 2 of 3 edges");
    assert_refused(dropping(" / a, / b,"), "would drop 2 of 2 edges");
    assert_eq!(
        pairs(&dropping(" / a,b / a, / b,NULL / b,\\N").unwrap()),
        ["a>b"]
    );
    assert_refused(build(" / a,b / a,", "id / a / b", ""), "--drop-unknown");
}

#[test]
fn a_missing_value_is_no_id() {
    for mark in &MISSING[1..] {
        for (ids, kept) in [(["a", "b"], "a>b"), (["9", "10"], "9>10")] {
            let edges = format!(" / {},{} / {},{mark}", ids[0], ids[1], ids[0]);
            assert_refused(build(&edges, "", ""), "looks like a missing value");
            let store = build(&edges, "", "--drop-unknown").unwrap();
            assert_eq!(pairs(&store), [kept]);
            let nodes = &store.node_types[0];
            assert_eq!((nodes.count, &*nodes.original_ids.id(0)), (2, ids[0]));
        }
    }
    assert_refused(
        build(" / a,a", "id / a / nan", ""),
        "line 3: the id \"nan\"",
    );
    for nodes in ["", "id / DE / NA"] {
        assert_eq!(
            pairs(&build(" / DE,NA", nodes, "--text-ids").unwrap()),
            ["DE>NA"]
        );
    }
}

#[test]
fn a_total_below_the_node_table_is_no_node() {
    assert_refused(
        build(" / 1,2", "id / 1 / 2 / Total", ""),
        "line 4: only the id \"Total\"",
    );
    assert_eq!(
        pairs(&build(" / 1,X", "id / 1 / 2 / X", "").unwrap()),
        ["1>X"]
    );
}

#[test]
fn a_missing_value_is_no_class_and_takes_the_fill() {
    let with_missing = |known: [&'static str; 2]| [&known[..], &MISSING].concat();
    let expected = [vec![1, 0], vec![-1; MISSING.len()]].concat();
    for (known, flags) in [
        (["dog", "cat"], ""),
        (["10", "9"], "--classes v"),
        (["1", "0"], "--fill v=-1"),
        (["1.0", "0.0"], "--fill v=-1 --dtype v=int64"),
    ] {
        assert_eq!(
            stored::<i64>(&with_missing(known), flags, Dtype::Int64),
            expected
        );
    }
    assert_eq!(
        stored::<f32>(&["0.5", "nan"], "--fill v=0", Dtype::Float32),
        [0.5, 0.0]
    );
    assert!(stored::<f32>(&["1", "nan"], "", Dtype::Float32)[1].is_nan());
    assert_refused(column(&["1", "nan"], "--dtype v=int64"), "--fill");
}

#[test]
fn labels_need_not_start_with_a_letter() {
    let labels = ["Drama", "(none given)", "3D", "?"];
    assert_eq!(stored::<i64>(&labels, "", Dtype::Int64), [3, 0, 1, 2]);
    for odd in [
        ["0,5", "0,7", "unknown"],
        ["5 kg", "6 kg", "unknown"],
        ["1", "2", "?"],
    ] {
        assert_refused(column(&odd, ""), "--classes");
    }
}

#[test]
fn a_lone_column_keeps_every_digit() {
    let times = stored::<f64>(&["19000.0000", "19000.0005"], "", Dtype::Float64);
    assert_eq!(times, [19_000.0, 19_000.000_5]);
    assert_eq!(stored::<f64>(&["1e-50"], "", Dtype::Float64), [1e-50]);
    let narrow = [
        "0.1",
        "0.100000000",
        "0.100000001",
        "1.000000014901161194e-01",
    ];
    assert_eq!(stored::<f32>(&narrow, "", Dtype::Float32), [0.1; 4]);
}

#[test]
fn a_cell_may_hold_a_list() {
    for cells in [
        ["0.5, 0.25", "1, 2"],
        ["0.5,0.25", "1,2"],
        ["[0.5 0.25]", "[1. 2.]"],
        ["0.5;0.25", "{1,2}"],
    ] {
        assert_eq!(
            stored::<f32>(&cells, "", Dtype::Float32),
            [0.5, 0.25, 1.0, 2.0]
        );
    }
    assert_eq!(
        stored::<i64>(&["", "1,0,1"], "--fill v=7", Dtype::Int64),
        [7, 7, 7, 1, 0, 1]
    );
    assert_refused(
        column(&["1, 2", "3"], ""),
        "line 3: column \"v\" has 1 values here and 2",
    );
    for number in [
        "0,5",
        "1,000,000",
        "1.234,5",
        "1,234.5",
        "1 000",
        "(5)",
        "0,5;0,7",
    ] {
        assert_refused(column(&[number], ""), "write plain numbers");
    }
}

#[test]
fn times_may_name_utc_and_must_fit() {
    let times = [
        "1970-01-01 00:00:01 UTC",
        "1970-01-01 00:00:00.5 UTC",
        "1970-01-01 01:00:00 +0100",
    ];
    assert_eq!(
        stored::<i64>(&times, "", Dtype::Int64),
        [1_000_000_000, 500_000_000, 0]
    );
    for cells in [&["2024-01-31", "9999-12-31"][..], &["0001-01-01 00:00:00"]] {
        assert_refused(column(cells, ""), "outside the years 1678 to 2261");
    }
}

#[test]
fn nodes_and_edges_may_call_their_times_the_same() {
    let store = build(
        ",t / 1,2,7",
        "id,t / 1,5 / 2,6",
        "--node-time t --edge-time t",
    )
    .unwrap();
    let (nodes, edges) = (&store.manifest.node_types[0], &store.manifest.edge_types[0]);
    assert_eq!(
        [nodes.time.as_deref(), edges.time.as_deref()],
        [Some("t"), Some("edge_t")]
    );
    assert_eq!(
        store.edge_types[0].columns[0].rows.row(0),
        7i64.to_le_bytes()
    );
}

/// The one edge that is left, with each of its columns as a float.
fn merged(edges: &str, flags: &str) -> Result<Vec<f64>, String> {
    let store = build(edges, "", &format!("--coalesce {flags}"))?;
    assert_eq!(pairs(&store), ["1>2"]);
    let columns = store.edge_types[0].columns.iter();
    Ok(columns
        .map(|column| column.dtype.read(column.rows.row(0)).float())
        .collect())
}

#[test]
fn coalescing_keeps_equal_labels_and_adds_up_floats() {
    let columns = "--edge-column edge_type=k --edge-column edge_label=r --edge-column w=w";
    let edges = ",k,r,w,t,s / 1,2,2,4.5,0.5,3,test / 1,2,2,4.5,0.25,3,test";
    assert_eq!(
        merged(edges, &format!("{columns} --edge-time t --edge-split s")).unwrap(),
        [2.0, 4.5, 0.75, 3.0, 0.0, 0.0, 1.0]
    );
}

#[test]
fn coalescing_asks_how_to_merge_what_differs() {
    let (events, timed) = (
        ",t,w / 1,2,1,5.0 / 1,2,9,100.0",
        "--edge-time t --edge-column w=w",
    );
    assert_refused(merged(events, timed), "differ in the time \"t\"");
    assert_refused(
        merged(events, &format!("{timed} --reduce t=min")),
        "values of \"w\"",
    );
    let flags = format!("{timed} --reduce t=max --reduce w=sum");
    assert_eq!(merged(events, &flags).unwrap(), [105.0, 9.0]);

    assert_refused(
        merged(",k / 1,2,2 / 1,2,3", "--edge-column k=k"),
        "--reduce",
    );
    assert_refused(
        merged(",k / 1,2,a / 1,2,b", "--edge-column k=k"),
        "--reduce",
    );
    assert_refused(
        merged(",k / 1,2,1 / 1,2,1", "--edge-column edge_weight=k"),
        "--reduce",
    );

    let split = |flags: &str| {
        merged(
            ",s / 1,2,train / 1,2,test",
            &format!("--edge-split s {flags}"),
        )
    };
    assert_refused(split(""), "differ in \"train_mask\"");
    assert_eq!(
        split("--reduce train_mask=min --reduce test_mask=max").unwrap(),
        [0.0, 0.0, 1.0]
    );
    assert_refused(
        split("--reduce train_mask=max --reduce test_mask=max"),
        "overlap in 1 edges",
    );
}
