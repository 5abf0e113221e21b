//! Text as people save it gives the graph of the clean file, or an error that says what to do.
//! Arrays are tested from Python, where numpy writes them.

use hopfeed::store::{Dtype, Store};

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
        "from;to\n10;2\n2;30\n",
        "  10   2 \n2 30\n",
        "10, 2\n 2 ,30\n",
        "10,2,\n2,30,\n",
        "\"10\", \"2\"\n \"2\" , \"30\"\n",
        "\n\n10,2\n\n  \n,\n2,30\n\n",
        "# FromNodeId\tToNodeId, \"quoted\"\n%%Banner\n#\n#note\n10 2\n% 7 8\n2 30\n",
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
fn undirected_edges_share_an_id_and_a_loop_is_not_doubled() {
    let store = build("0,1\n2,2\n", "", "--undirected").unwrap();
    assert_eq!(edges(&store), ["0:0>1", "0:1>0", "1:2>2"]);
    let workspace = Workspace::with(&[("e.csv", b"0,1\n1,0\n")]);
    let printed = workspace.run("build g --edges e.csv --undirected").unwrap();
    assert!(printed.contains("2 edges are duplicates"), "{printed}");
}

#[test]
fn a_lone_text_id_in_the_node_table_is_pointed_out() {
    let workspace = Workspace::with(&[("e.csv", b"1,2\n"), ("n.csv", b"id\n1\n2\nTotal\n")]);
    let printed = workspace
        .run("build g --edges e.csv --nodes n.csv")
        .unwrap();
    assert!(
        printed.contains("line 4: only the id \"Total\""),
        "{printed}"
    );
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
        (values::<i64>(&store, 1), columns[1].num_classes),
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
        (",2\n3,4\n", "", "", "starts blank"),
        (
            "1,2\n3,4,5\n",
            "",
            "",
            "line 2: 3 cells, where line 1 has 2",
        ),
        ("1\n2\n", "", "", "two cells"),
        (
            "%%MatrixMarket matrix\n2 2 1\n1 2 .5\n",
            "",
            "",
            "Matrix Market",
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
        (",src,dst\n0,5,6\n", "", "", "--source-column"),
        ("dst,src\n5,6\n", "", "", "--source-column"),
        (
            "src,dst\na,b\nsrc,dst\nc,d\n",
            "",
            "",
            "line 3: the header is repeated",
        ),
        ("1,2\nTotal,3\n", "", "", "line 2: the id \"Total\" is text"),
        ("1.0,2.0\n", "", "", "looks like a float"),
        ("1,2\n#3,4\n", "", "", "line 2: \"#3\" could be a comment"),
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
            "line 2: \"0,5\" in column \"f\"",
        ),
        ("1,1\n", "id,f\n1,1e39\n", x, "\"1e39\""),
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
        ("1,1\n", "", x, "no text table in --nodes"),
    ] {
        let error = build(edges, nodes, flags).expect_err(edges);
        assert!(
            error.contains(expected),
            "{edges:?} {nodes:?} {flags}: {error}"
        );
    }
}

#[test]
fn bytes_that_are_not_text_are_refused() {
    let workspace = Workspace::with(&[("e.csv.gz", b"\x1f\x8b\x08\0"), ("e.npy", b"0,1\n")]);
    assert!(
        workspace
            .run("build g --edges e.csv.gz")
            .unwrap_err()
            .contains("unpack it")
    );
    assert!(
        workspace
            .run("build g --edges e.npy")
            .unwrap_err()
            .contains("not a .npy file")
    );
    assert!(
        workspace
            .run("build g --edges absent.csv")
            .unwrap_err()
            .contains("absent.csv")
    );
}
