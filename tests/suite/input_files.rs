//! Text as people save it gives the graph of the clean file, or an error that says what to do.
//! Arrays are tested from Python, where numpy writes them.

use std::io::Write;

use hopfeed_store::{Dtype, Store};

use crate::command_line::Workspace;

fn build(edges: &str, nodes: &str, flags: &str) -> Result<Store, String> {
    let workspace = Workspace::with(&[("e.csv", edges.as_bytes()), ("n.csv", nodes.as_bytes())]);
    let nodes = if nodes.is_empty() {
        ""
    } else {
        "--nodes n.csv"
    };
    workspace.run(&format!("build g --edges e.csv {nodes} {flags}"))?;
    Ok(workspace.open("g"))
}

fn ids(store: &Store) -> Vec<String> {
    let nodes = &store.node_types[0];
    (0..nodes.count)
        .map(|node| nodes.original_ids.id(node))
        .collect()
}

/// Each stored edge as `id:source>target`, in original ids.
fn edges(store: &Store) -> Vec<String> {
    let (ids, mut listed) = (ids(store), Vec::new());
    for (target, name) in ids.iter().enumerate() {
        let in_edges = store.edge_types[0].adjacency.in_edges(target as u32);
        listed.extend(
            in_edges.map(|edge| format!("{}:{}>{name}", edge.id, ids[edge.source as usize])),
        );
    }
    listed.sort();
    listed
}

fn values<T: bytemuck::Pod>(store: &Store, column: usize) -> Vec<T> {
    bytemuck::cast_slice(store.node_types[0].columns[column].rows.part(0)).to_vec()
}

#[test]
fn dialects_give_the_clean_graph() {
    for text in [
        "10,2\n2,30\n",
        "10,2\n2,30",
        "src,dst\n10,2\n2,30\n",
        "paper,cited\n10,2\n2,30\n",
        "\u{feff}10,2\r\n2,30\r\n",
        "\u{feff}\"src\",\"dst\"\r\n\"10\",\"2\"\r\n\"2\",\"30\"\r\n",
        "10,2\r2,30\r",
        "10\t2\n2\t30\n",
        "10|2\n2|30\n",
        "from;to\n10;2\n2;30\n",
        "  10   2 \n2 30\n",
        "10, 2\n 2 ,30\n",
        "10,2,\n2,30,\n",
        "\"10\", \"2\"\n \"2\" , \"30\"\n",
        "\n\n10,2\n\n  \n,\n2,30\n\n",
        "# FromNodeId\tToNodeId, \"quoted\"\n%%Banner\n#\n#note\n10 2\n% 7 8\n2 30\n",
        "#src,dst\n10,2\n%a,b\n2,30\n",
        "# a,\"stray quote\n10,2\n2,30\n",
    ] {
        let store = build(text, "", "").unwrap_or_else(|error| panic!("{text:?}: {error}"));
        assert_eq!(ids(&store), ["2", "10", "30"], "{text:?}");
        assert_eq!(edges(&store), ["0:10>2", "1:2>30"], "{text:?}");
    }
}

#[test]
fn ids_are_kept_exactly() {
    let store = build("007,7\n", "id\n007\n7\nx\n", "").unwrap();
    assert_eq!(ids(&store), ["007", "7", "x"]);
    assert_eq!(edges(&store), ["0:007>7"]);
    let store = build("9007199254740992,9007199254740993,0.5\n", "", "").unwrap();
    assert_eq!(edges(&store), ["0:9007199254740992>9007199254740993"]);
    let store = build("-0,0\n+1,1\n-1,-01\n", "", "").unwrap();
    assert_eq!(ids(&store), ["+1", "-0", "-01", "-1", "0", "1"]);
    let store = build("source,target\n\"#a, b\",\"c\nd\"\n", "", "").unwrap();
    assert_eq!(edges(&store), ["0:#a, b>c\nd"]);
    assert_eq!(
        ids(&build("src,dst\n\"a \", a\n", "", "").unwrap()),
        ["a", "a "]
    );
}

#[test]
fn flags_settle_what_the_cells_do_not() {
    let listed = |text: &str, flags: &str| edges(&build(text, "", flags).unwrap());
    assert_eq!(
        listed("a,b\nc,d\n", "--edges-header no"),
        ["0:a>b", "1:c>d"]
    );
    assert_eq!(listed("a,b\nc,d\n", "--edges-header yes"), ["0:c>d"]);
    assert_eq!(
        listed(
            ",dst,src\n0,5,6\n",
            "--source-column src --target-column dst"
        ),
        ["0:6>5"]
    );
    assert_eq!(
        listed("5,6\n", "--source-column 1 --target-column 0"),
        ["0:6>5"]
    );
    let unnamed = ",0,1\n0,5,6\n";
    assert_eq!(
        listed(unnamed, "--source-column 0 --target-column 1"),
        ["0:5>6"]
    );
    assert_eq!(listed("1.0,2\nx,2\n", "--text-ids"), ["0:1.0>2", "1:x>2"]);
    assert_eq!(
        ids(&build("0,1\n", "", "--num-nodes 3").unwrap()),
        ["0", "1", "2"]
    );
}

#[test]
fn each_direction_has_an_id_and_a_loop_is_not_doubled() {
    let store = build("0 1\n2 2\n", "", "--undirected").unwrap();
    assert_eq!(edges(&store), ["0:0>1", "1:2>2", "2:1>0"]);
}

#[test]
fn columns_and_splits_come_from_the_table() {
    let nodes = "id,a,b,c,label,seen,split\n5,1,2.5,-inf,3,True,train\n4,4,.5,1e3,0,false,Valid\n";
    let columns = "--node-column x=a..c --node-column y=label --node-column s=seen";
    let store = build(
        "4,5\n",
        nodes,
        &format!("{columns} --node-column h=4,1 --dtype h=uint8 --split split"),
    )
    .unwrap();
    let columns = &store.node_types[0].columns;
    let dtypes: Vec<Dtype> = columns.iter().map(|column| column.dtype).take(4).collect();
    assert_eq!(
        dtypes,
        [Dtype::Float32, Dtype::Int64, Dtype::Bool, Dtype::Uint8]
    );
    assert_eq!(
        values::<f32>(&store, 0),
        [1.0, 2.5, f32::NEG_INFINITY, 4.0, 0.5, 1e3]
    );
    assert_eq!(
        (
            values::<i64>(&store, 1),
            store.manifest.node_types[0].columns[1].num_classes
        ),
        (vec![3, 0], Some(4))
    );
    assert_eq!(values::<u8>(&store, 3), [3, 1, 0, 4]);
    let splits: Vec<_> = columns[4..]
        .iter()
        .map(|column| (&*column.name, column.split().unwrap()))
        .collect();
    assert_eq!(
        splits,
        [
            ("train_mask", &[0][..]),
            ("val_mask", &[1]),
            ("test_mask", &[])
        ]
    );
}

#[test]
fn refusals_name_the_place_and_the_way_out() {
    let x = "--node-column x=f";
    for (edges, nodes, flags, expected) in [
        (
            "1,2\n\n# c\n1,9\n",
            "1\n2\n",
            "",
            "\"e.csv\", line 4: the id \"9\" is not in the node",
        ),
        (
            "1,2\n",
            "id\r\n1\r\n2\r\n1\r\n",
            "",
            "\"n.csv\", line 4: the id \"1\" is on line 2",
        ),
        (
            "1,2\n",
            "id,f\n1,0\n,0\n",
            "",
            "\"n.csv\", line 3: the id is blank",
        ),
        ("1,2\n3,\n", "", "", "line 2: the id is blank"),
        (",2\n3,4\n", "", "", "line 1: the id is blank"),
        (
            "1,2\n3,4,5\n",
            "",
            "",
            "line 2: 3 cells, where the first row has 2",
        ),
        ("1\n2\n", "", "", "two cells"),
        (
            "%%MatrixMarket matrix\n2 2 1\n1 2 .5\n",
            "",
            "",
            "is no graph",
        ),
        ("1e+05,2\n", "", "", "looks like a float"),
        ("a,b,NA\nb,c,3\n", "", "", "--edges-header"),
        ("src,dst\n##ing,play\n", "", "", "could be a comment"),
        (
            "1\t2\t\"a\n3\t4\tb\n5\t6\t\"c\n",
            "",
            "",
            "line 1: a quote opens",
        ),
        (
            "1,1\n",
            "id,0,1\n1,5,6\n",
            "--node-column x=1..2",
            "no column \"2\"",
        ),
        ("# nothing\n", "", "", "no rows"),
        (
            "a,b\nc,d\n",
            "",
            "",
            "--edges-header yes or --edges-header no",
        ),
        ("a,b\n", "a\nb\n", "--edges-header no", "--nodes-header"),
        (
            "src,dst\na,b\nsrc,dst\nc,d\n",
            "",
            "",
            "line 3: the header is repeated",
        ),
        ("1,2\nTotal,3\n", "", "", "line 2: the id \"Total\" is text"),
        ("1.0,2.0\n", "", "", "looks like a float"),
        ("1,2\n#3,4\n", "", "", "line 2: \"#3,4\" could be a"),
        ("1,2\n3,\"4\n5,6\n", "", "", "line 2: a quote opens"),
        ("0,3\n", "", "--num-nodes 3", "\"3\" is not a row number"),
        ("0,1\n", "", "--num-nodes 4294967296", "4294967295"),
        (
            "1,1\n",
            "id,f\n1,0\n2,\n",
            x,
            "line 3: column \"f\" is empty",
        ),
        (
            "1,1\n",
            "id;f\n1;0,5\n",
            x,
            "line 2: in column \"f\", \"0,5\"",
        ),
        (
            "1,1\n",
            "id,f\n1,1e39\n",
            "--node-column x=f --dtype x=float32",
            "\"1e39\"",
        ),
        (
            "1,1\n",
            "id,f\n1,70000\n",
            "--node-column x=f --dtype x=float16",
            "not a valid float16",
        ),
        (
            "1,1\n",
            "id,f\n1,1.5\n",
            "--node-column x=f --dtype x=int8",
            "not a valid int8",
        ),
        (
            "1,1\n",
            "id,g\n1,0\n",
            x,
            "no column \"f\"; the header starts [\"id\", \"g\"]",
        ),
        ("1,1\n", "id,f,f\n1,0,0\n", x, "several columns"),
        ("1,1\n", "id,f\n1,0\n", "--node-column n_id=f", "rename"),
        (
            "1,1,1\n",
            "id,f\n1,0\n",
            "--node-column x=f --edge-column x=2",
            "rename",
        ),
        (
            "1,1\n",
            "id,f\n1,0\n",
            "--node-column a/b=f",
            "no column name",
        ),
        ("1,1\n", "id,f\n1,0\n", "--dtype z=int8", "\"z\""),
        (
            "1,1\n",
            "id,f\n1,trian\n",
            "--split f",
            "\"trian\" is no split",
        ),
        (
            "1,1\n",
            "id,f\n1,NA\n2,3\n",
            x,
            "line 2: column \"f\" is empty or null",
        ),
        ("1,1\n", "id,f\n1,\"[1, a]\"\n", x, "--classes"),
        ("1,1,nan\n", "", "--edge-time 2", "is not a valid time"),
        ("1,1,31/01/2024\n", "", "--edge-time 2", "2024-01-31"),
        ("1,1,2024-01-31\n1,1,5\n", "", "--edge-time 2", "line 2"),
        (
            "1,1,99\n1,1,99\n",
            "",
            "--edge-column w=2 --dtype w=int8 --coalesce --reduce w=sum",
            "add up to 198",
        ),
        ("1,2\n", "", "--split a=0.7 --split b=0.4", "at most 1"),
        ("1,2\n3,\"4", "", "", "line 2: a quote opens"),
        ("id,a,b\n0,1,2\n", "", "", "looks like a row number"),
        ("0 1 2 3 4\n1 2 3 4 0\n", "", "", "like an edge_index"),
        (
            "src,dst,note\na,b,c\n#rust,al,\"hi, there\"\n",
            "",
            "",
            "could be a comment",
        ),
        ("src,dst\na,\\N\n", "", "", "looks like a missing value"),
        ("a,b\n1,2\n2,3\n", "", "--text-ids", "--edges-header"),
        (
            "1,1\n",
            "id,f\n1,0\n",
            "--split train=n.csv",
            "one id a row",
        ),
        ("0 1\n1 0\n", "", "--node-column x=e.csv", "--num-nodes"),
        (
            "1,1,1\n",
            "",
            "--edge-column w=2 --reduce w=max",
            "--coalesce",
        ),
        (
            "1,1,5\n",
            "id,f\n1,2024-01-31\n",
            "--edge-time 2 --node-time f",
            "write all alike",
        ),
        (
            "My graph,,\nsrc,dst,w\n1,2,3\n",
            "",
            "",
            "line 1: this looks like a title",
        ),
        (
            "10,10\n",
            "id\n10.0\n",
            "",
            "ids match only as they are spelled",
        ),
        ("1,1\n", "", x, "no table in --nodes"),
    ] {
        let error = build(edges, nodes, flags).expect_err(edges);
        assert!(
            error.contains(expected),
            "{edges:?} {nodes:?} {flags}: {error}"
        );
    }
}

#[test]
fn unknown_and_blank_ends_are_dropped_and_counted_when_asked() {
    let workspace =
        Workspace::with(&[("e.csv", b"5,9\n5,7\n,7\nx,5\n7,5\n"), ("n.csv", b"7\n5\n")]);
    let printed = workspace
        .run("build g --edges e.csv --nodes n.csv --drop-unknown")
        .unwrap();
    assert!(printed.contains("dropped 3 of 5 edges"), "{printed}");
    assert_eq!(edges(&workspace.open("g")), ["0:5>7", "1:7>5"]);
}

#[test]
fn labels_times_and_large_numbers_keep_their_meaning() {
    let nodes = "id,kind,code,at,amount\n1,dog,10,1970-01-02,16777217.5\n2,,9,1970-01-01T01:00:01+01:00,1\n3,cat,10,1970-01-01 00:00:00.25,\n";
    let columns =
        ["kind", "code", "at", "amount"].map(|name| format!("--node-column {name}={name}"));
    let store = build(
        "1,2\n",
        nodes,
        &format!("{} --classes code --fill amount=0", columns.join(" ")),
    )
    .unwrap();
    let entries = &store.manifest.node_types[0].columns;
    assert_eq!(
        (values::<i64>(&store, 0), entries[0].class_names.join(" ")),
        (vec![1, -1, 0], "cat dog".into())
    );
    assert_eq!(
        (values::<i64>(&store, 1), entries[1].class_names.join(" ")),
        (vec![1, 0, 1], "9 10".into())
    );
    assert_eq!(
        values::<i64>(&store, 2),
        [86_400_000_000_000, 1_000_000_000, 250_000_000]
    );
    assert!(entries[2].is_timestamp);
    assert_eq!(values::<f64>(&store, 3), [16_777_217.5, 1.0, 0.0]);
}

#[test]
fn missing_values_as_pandas_and_r_write_them_take_the_fill() {
    let files: [(&str, &[u8]); 4] = [
        ("e.csv", b"0,2\n"),
        ("a.csv", b"1\n\"\"\nNA\n"),
        ("b.csv", b"1,2\n,\n3,NULL\n"),
        ("c.csv", b"TRUE\nNA\nFALSE\n"),
    ];
    let (workspace, flags) = (
        Workspace::with(&files),
        ["a", "b", "c"].map(|name| format!("--node-column {name}={name}.csv --fill {name}=0")),
    );
    workspace
        .run(&format!(
            "build g --edges e.csv --num-nodes 3 {}",
            flags.join(" ")
        ))
        .unwrap();
    let store = workspace.open("g");
    assert_eq!(
        (values::<i64>(&store, 0), values::<i64>(&store, 1)),
        (vec![1, 0, 0], vec![1, 2, 0, 0, 3, 0])
    );
    assert_eq!(values::<u8>(&store, 2), [1, 0, 0]);
}

#[test]
fn the_splits_of_a_plain_graphs_nodes_and_edges_get_different_names() {
    let store = build("0,1\n", "", "--split train=0.5 --edge-split train=1").unwrap();
    assert_eq!(store.node_types[0].columns[0].name, "train_mask");
    assert_eq!(store.edge_types[0].columns[0].name, "edge_train_mask");
}

#[test]
fn case_is_forgiven_in_a_header_and_pointed_out_in_labels() {
    let workspace = Workspace::with(&[
        ("e.csv", b"1,2\n"),
        ("n.csv", b"ID,Label,a,A\n1,cat,3,4\n2,Cat.,5,6\n"),
    ]);
    let printed = workspace
        .run("build g --edges e.csv --nodes n.csv --node-column y=label --node-column x=A");
    assert!(
        printed
            .unwrap()
            .contains(r#""Cat." and "cat" are two classes"#)
    );
    assert_eq!(values::<i64>(&workspace.open("g"), 1), [4, 6]);
}

#[test]
fn a_header_is_doubted_when_text_ids_come_late() {
    let error = build(
        &format!("a,b\n{}c,d\n", "1,2\n".repeat(2_000)),
        "",
        "--text-ids",
    )
    .unwrap_err();
    assert!(
        error.contains("line 1") && error.contains("--edges-header"),
        "{error}"
    );
}

#[test]
fn compressed_text_that_is_cut_anywhere_leaves_no_store() {
    let text: String = (0..40)
        .map(|edge| format!("{edge},{}\n", edge * edge))
        .collect();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(text.as_bytes()).unwrap();
    for (name, whole) in [
        ("e.gz", gzip.finish().unwrap()),
        ("e.zst", zstd::encode_all(text.as_bytes(), 1).unwrap()),
    ] {
        for length in (0..whole.len()).rev().step_by(4) {
            let workspace = Workspace::with(&[(name, &whole[..length])]);
            assert!(
                workspace
                    .run(&format!("build g --edges {name}"))
                    .unwrap_err()
                    .contains(name)
            );
            assert!(!workspace.0.path().join("g").exists());
        }
        let twice = Workspace::with(&[(name, &whole.repeat(2))]);
        assert!(
            twice
                .run(&format!("build g --edges {name}"))
                .unwrap()
                .contains("80 edges")
        );
    }
}

#[test]
fn what_is_no_text_or_past_a_limit_is_refused() {
    let (long_id, long_line) = (
        format!("1,2\n1,{}\n", "7".repeat(1_025)),
        "7".repeat(21 << 20),
    );
    for (name, content, cause) in [
        ("e.csv", &b"\xff\xfe1\0,\x002\0"[..], "not UTF-8"),
        ("e.csv", b"1,2\n\xe9,2\n", "line 2: not UTF-8"),
        ("e.npy", b"0,1\n", "not a .npy file"),
        ("e.csv", long_id.as_bytes(), "limit of 1024 bytes"),
        ("e.csv", long_line.as_bytes(), "limit of 16777216 bytes"),
    ] {
        let error = Workspace::with(&[(name, content)])
            .run(&format!("build g --edges {name}"))
            .unwrap_err();
        assert!(error.contains(cause) && error.len() < 400, "{error}");
    }
    let error = Workspace::with(&[])
        .run("build g --edges absent.csv")
        .unwrap_err();
    assert!(error.contains("absent.csv"));
}
