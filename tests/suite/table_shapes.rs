//! Where a table's rows, cells, header and ids are: found, or an error that names the flag.

use hopfeed_store::{Dtype, Store};

use crate::command_line::Workspace;
use crate::saved::Array;

/// The edges of the first type as `source>target`, in original ids.
fn edges(store: &Store) -> String {
    let (edges, mut listed) = (&store.edge_types[0], Vec::new());
    let [sources, targets] = [edges.source, edges.target].map(|end| &store.node_types[end]);
    for target in 0..targets.count {
        listed.extend(edges.adjacency.in_edges(target).map(|edge| {
            let source = sources.original_ids.id(edge.source);
            format!("{source}>{}", targets.original_ids.id(target))
        }));
    }
    listed.sort();
    listed.join(" ")
}

fn build(files: &[(&str, &str)], flags: &str) -> Result<Store, String> {
    let files = Vec::from_iter(files.iter().map(|(name, text)| (*name, text.as_bytes())));
    let workspace = Workspace::with(&files);
    workspace.run(&format!("build g {flags}"))?;
    Ok(workspace.open("g"))
}

fn assert_read(cases: &[(&str, &str, &str)]) {
    for (text, flags, expected) in cases {
        let built = build(&[("e", text)], &format!("--edges e {flags}"));
        let store = built.unwrap_or_else(|error| panic!("{text:?} {flags}: {error}"));
        assert_eq!(edges(&store), *expected, "{text:?} {flags}");
    }
}

fn assert_refused(cases: &[(&str, &str, &str)]) {
    for (text, flags, expected) in cases {
        let error = build(&[("e", text)], &format!("--edges e {flags}")).expect_err(text);
        assert!(error.contains(expected), "{text:?} {flags}: {error}");
    }
}

#[test]
fn ends_are_found_by_their_usual_names() {
    assert_read(&[
        ("~id,~from,~to\n10,1,2\n", "", "1>2"),
        (
            ":TYPE,:END_ID(Movie),who:START_ID(Person)\nin,b,a\n",
            "",
            "a>b",
        ),
        ("w,Target_ID,SOURCE_ID\n9,2,1\n", "", "1>2"),
        ("_key,_to,_from\nk,b,a\n", "", "a>b"),
        ("head\trelation\ttail\nx\tlikes\ty\n", "", "x>y"),
        ("id,u,v\n0,1,2\n", "", "1>2"),
        ("dst:Int,src:Int\n2,1\n", "", "1>2"),
        (",src,dst\n0,1,2\n", "", "1>2"),
        (",0,1\n0,1,2\n", "", "1>2"),
        ("Unnamed: 0,a,b\n0,1,2\n", "", "1>2"),
        ("# id,dst,src\n0,2,1\n", "", "1>2"),
        ("# src,dst\n0,1\n1,2\n", "", "0>1 1>2"),
        ("source,target,from,to\n1,2,1990,1999\n", "", "1>2"),
        ("a,b,start,end\n1,2,1990,1999\n", "", "1>2"),
        ("dst,w,a\n2,9,1\n", "--source-column a", "1>2"),
    ]);
    assert_refused(&[
        ("source,src,dst\nweb,1,2\n", "", "could be meant"),
        ("a,b,target\n1,2,0\n", "", "\"target\" looks meant"),
        ("block,from_address,to_address\n7,1,2\n", "", "looks meant"),
        ("rating_id,user_id,movie_id\n7,1,2\n", "", "three columns"),
        ("timestamp,a,b\n7,1,2\n", "", "--source-column"),
        ("a,kind,b\n1,7,2\n", "", "--target-column"),
        ("a,,w\n1,2,7\n", "", "has no name"),
        (",b,weight\n1,2,7\n", "", "looks like a value"),
        ("My graph,\n1,2\n", "", "a title"),
        (",2,5\n3,4,6\n", "", "the id is blank"),
    ]);
}

#[test]
fn a_column_of_values_is_no_end() {
    assert_read(&[
        ("a,kind,b\n1,7,2\n", "--edge-column edge_type=kind", "1>2"),
        ("a,b,target\n1,2,0\n", "--edge-column y=target", "1>2"),
        ("7,1,2\n", "--edge-time 0", "1>2"),
        ("src,dst,w\n1,2,7\n", "--edge-column copy=src", "1>2"),
        (
            "x\tlikes\ty\n",
            "--edges-header no --edge-column r=1",
            "x>y",
        ),
    ]);
    assert_refused(&[
        ("7,1,2,3\n", "--edge-time 0", "--source-column"),
        ("1,7\n", "--edge-column w=1", "too few columns"),
    ]);
}

#[test]
fn node_ids_are_found_too() {
    let flags = "--edges e --nodes n --node-column y=y";
    for nodes in [
        "y,~id\n8,2\n9,1\n",
        "y,personId:ID(Person)\n8,2\n9,1\n",
        ",y,Node ID\n0,8,2\n1,9,1\n",
        "y,paper\n8,2\n9,1\n",
        ",y\n2,8\n1,9\n",
    ] {
        let store = build(&[("e", "1,2\n"), ("n", nodes)], flags).expect(nodes);
        let nodes = &store.node_types[0];
        assert_eq!([0, 1].map(|node| nodes.original_ids.id(node)), ["2", "1"]);
        let labels: &[i64] = bytemuck::cast_slice(nodes.columns[0].rows.part(0));
        assert_eq!(labels, [8, 9]);
    }
    let doubtful = build(&[("e", "0 1\n"), ("n", ",paper,y\n0,1,8\n1,0,9\n")], flags);
    assert!(doubtful.unwrap_err().contains("--id-column"));
}

#[test]
fn the_summary_shows_what_was_taken() {
    let edges = b"~id;~to;~from;w\n10;b c;a;1\n11;a;d;2\n";
    let printed = Workspace::with(&[("e", edges)]).run("build g --edges e --edge-column x=w");
    let expected = r#"read "e": 2 rows, split at ";", a header
  source from column "~from", target from column "~to", x from column "w"
  first edges: a -> "b c", d -> a
"#;
    assert!(
        printed.as_ref().unwrap().starts_with(expected),
        "{printed:?}"
    );
}

const TWO_TYPES: &str = "nodes = { user = {}, item = {} }\n[edges.'user/buys/item']\nfile = 'e'\n";

#[test]
fn the_types_of_a_spec_name_the_ends() {
    for text in ["item_id,user_id\n2,1\n", "% bip unweighted\n1 2\n"] {
        let store = build(&[("e", text), ("s", TWO_TYPES)], "--spec s").unwrap();
        assert_eq!(edges(&store), "1>2");
    }
}

#[test]
fn triples_and_other_shapes_that_are_no_list_of_pairs_are_refused() {
    let numbered: String = (0..60).map(|at| format!("{at} 1 {}\n", at + 1)).collect();
    let (no, dense) = ("--edges-header no", "0 1 0 0 1\n".repeat(5));
    assert_refused(&[
        ("x\tlikes\ty\n", no, "--target-column"),
        ("01\t_hypernym\t02\n", "--text-ids", "--target-column"),
        (
            "a,verb,b\nx,likes,y\ny,likes,z\n",
            "--edges-header yes",
            "--target-column",
        ),
        (&numbered, "", "--target-column"),
        (&dense, "", "adjacency matrix"),
        ("0,1\n100,200\n", "", "--edges-header"),
        ("0,1,2\n100,200,0.5\n", "", "--edges-header"),
        ("% bip unweighted\n1 1\n", "", "a node type in a spec"),
    ]);
    assert_read(&[
        (
            "x\tlikes\ty\n",
            "--edges-header no --target-column 2",
            "x>y",
        ),
        ("x\ty\tlikes\ny\tz\tlikes\n", no, "x>y y>z"),
        ("x\ty\t0.5\n", no, "x>y"),
        ("0,1\n100,200\n", no, "0>1 100>200"),
        ("0,1\n100,200\n", "--edges-header yes", "100>200"),
        ("0 1\n100 200\n", "", "0>1 100>200"),
    ]);
}

#[test]
fn a_file_that_calls_itself_undirected_is() {
    assert_read(&[
        ("% sym unweighted\n% 1 2 2\n1 2\n", "", "1>2 2>1"),
        ("% sym unweighted\n1 2\n", "--undirected", "1>2 2>1"),
        ("%sym\n1 2\n", "", "1>2 2>1"),
        ("% asym unweighted\n1 2\n", "", "1>2"),
        (
            "# Undirected graph: a.txt\n# FromNodeId\tToNodeId\n1\t2\n",
            "",
            "1>2 2>1",
        ),
    ]);
}

#[test]
fn quotes_lose_no_row_and_change_no_id() {
    let stray = "1\t2\t\"open\n3\t4\tx\n5\t6\tpipe 5\"\n";
    let escaped = "src,dst\n\"say \\\"a\\\", b\",c\n";
    assert_refused(&[
        (stray, "", "line 1: a quote opens"),
        ("src\tdst\n\"open\ta\nb\tc\n5\"\td\n", "", "--quote none"),
        ("src\tdst\n\"Weird Al\" Y\tb\n", "", "--quote none"),
        (escaped, "", "line 2: a backslash escapes a quote"),
        (
            "src,dst\n\"a\\\",b\",c\n",
            "",
            "a backslash escapes a quote",
        ),
    ]);
    assert_read(&[
        (stray, "--quote none", "1>2 3>4 5>6"),
        (stray, "--quote \"", "1>2"),
        (escaped, "--quote \\\"", "say \"a\", b>c"),
        ("1,2,\"a\nb, c, d\"\n3,4,5\" pipe\n", "", "1>2 3>4"),
        (
            "src,dst\n\"a\", \"b, c\"\n\"C:\\\",d\n",
            "",
            "C:\\>d a>b, c",
        ),
        ("src,dst\n'a,b',c\n", "--quote '", "a,b>c"),
    ]);
}

#[test]
fn a_row_is_not_taken_for_a_comment() {
    let (text, no) = ("age,risk\n# of visits,risk\n", "--edges-header no");
    assert_refused(&[
        (text, no, "line 2: \"# of visits,risk\" could be a comment"),
        ("# of visits,risk\nage,risk\n", no, "--comments"),
        ("src dst\n% x\n", "", "--comments"),
    ]);
    assert_read(&[
        (
            text,
            "--edges-header no --comments no",
            "# of visits>risk age>risk",
        ),
        (text, "--edges-header no --comments yes", "age>risk"),
        ("# made by A, B\na,b\n# the end\n", no, "a>b"),
    ]);
}

#[test]
fn cells_are_parted_as_the_first_row_or_the_flag_says() {
    assert_read(&[
        ("1 2 {'weight': 0.5, 'k': 2}\n2 3 {}\n", "", "1>2 2>3"),
        ("1 2 {}\n2 3 {'a': \"it's; so\"}\n", "", "1>2 2>3"),
        ("1::20::5\n2::30::Wars: IV, a|b\n", "", "1>20 2>30"),
        ("1::2,3::4\n", "--edges-header no", "1::2>3::4"),
        ("1 2\n3\t 4\n", "", "1>2 3>4"),
        ("1 2\t5\n3\t4 6\n", "--delimiter space", "1>2 3>4"),
        ("1 2\t3 4\n", "--delimiter tab --edges-header no", "1 2>3 4"),
        ("src^dst\na,b^c d\n", "--delimiter ^", "a,b>c d"),
    ]);
    assert_refused(&[
        ("1 2\t5\n", "", "tabs and spaces"),
        ("1\t2\n3 4\n", "", "tabs and spaces"),
        ("1|2|Smith, J\n", "", "--delimiter"),
        ("1^2\n", "", "--delimiter"),
        ("New York Boston {}\n", "", "networkx"),
        (
            "src dst\n1 5 6\n",
            "",
            "give a header a name for each column",
        ),
    ]);
}

#[test]
fn a_spec_and_add_take_the_syntax_too() {
    let column = "columns.w = { file = 'w', delimiter = ';' }";
    let spec = format!("{TWO_TYPES}delimiter = '^'\nquote = 'none'\ncomments = false\n{column}");
    let files = [("e", "user^item\n#a^\"b\n"), ("w", "3;4\n"), ("s", &spec)];
    let store = build(&files, "--spec s").unwrap();
    assert_eq!(edges(&store), "#a>\"b");
    assert_eq!(store.edge_types[0].columns[0].row_shape, [2]);

    let workspace = Workspace::with(&[("e", b"1,2\n"), ("n", b"y^id\n'8'^2\n9^1\n")]);
    workspace.run("build g --edges e").unwrap();
    (workspace.run("add g --nodes n --node-column y=y --delimiter ^ --quote '")).unwrap();
    let store = workspace.open("g");
    let labels: &[i64] = bytemuck::cast_slice(store.node_types[0].columns[0].rows.part(0));
    assert_eq!(labels, [9, 8]);
}

#[test]
fn add_finds_the_ends_that_it_checks() {
    let workspace = Workspace::with(&[
        ("e", b"1,2\n2,3\n"),
        ("named", b"w,tail,head\n8,2,1\n9,3,2\n"),
        ("swapped", b"a,w,b\n2,9,3\n1,8,2\n"),
    ]);
    workspace.run("build g --edges e").unwrap();
    let add = |file: &str| workspace.run(&format!("add g --edges {file} --edge-column w=w"));
    assert!(add("swapped").unwrap_err().contains("\"swapped\", line"));
    add("named").unwrap();
    let edges = workspace.open("g").edge_types.remove(0);
    assert_eq!(
        bytemuck::cast_slice::<_, i64>(edges.columns[0].rows.part(0)),
        [8, 9]
    );
}

#[test]
fn parts_whose_order_is_in_doubt_take_no_array_beside_them() {
    let array = Array::new(Dtype::Uint8, &[3], &[1u8, 2, 10]).0;
    let mask = Array::new(Dtype::Bool, &[3], &[1u8, 0, 0]).0;
    let workspace = Workspace::with(&[
        ("e", b"1,2\n"),
        ("part.1", b"key\n1\n"),
        ("part.2", b"key\n2\n"),
        ("part.10", b"key\n10\n"),
        ("x.npy", &array),
        ("m.npy", &mask),
    ]);
    let run = |flags: &str| workspace.run(&format!("build g --overwrite --edges e {flags}"));
    for beside in ["--node-column x=x.npy", "--split train=m.npy"] {
        let error = run(&format!("--nodes part.* {beside}")).unwrap_err();
        assert!(error.contains("list the parts in order"), "{error}");
    }
    let error = run("--num-nodes 3 --node-column y=./part.* --node-column x=x.npy").unwrap_err();
    assert!(error.contains("list the parts in order"), "{error}");
    run("--nodes part.*").unwrap();
    run("--nodes part.1 --nodes part.2 --nodes part.10 --node-column x=x.npy").unwrap();
    let nodes = workspace.open("g").node_types.remove(0);
    assert_eq!(nodes.original_ids.id(2), "10");
    assert_eq!(nodes.columns[0].rows.part(0), [1, 2, 10]);
}

#[test]
fn a_file_of_any_extension_is_read_or_named() {
    let files = [("e", "0 1\n"), ("x.feat", "1 2\n3 4\n")];
    let store = build(&files, "--edges e --num-nodes 2 --node-column x=x.feat").unwrap();
    let values: &[i64] = bytemuck::cast_slice(store.node_types[0].columns[0].rows.part(0));
    assert_eq!(values, [1, 2, 3, 4]);
    let with = |source: &str| {
        let spec = format!("{TWO_TYPES}columns.w = '{source}'");
        build(
            &[("e", "0 1\n"), ("w.feat", "7\n"), ("s", &spec)],
            "--spec s",
        )
    };
    assert!(with("w.feat").unwrap_err().contains("if it is a file"));
    assert_eq!(with("./w.feat").unwrap().edge_types[0].columns.len(), 1);
}

#[test]
fn an_addition_checks_the_ends_wherever_a_build_would_find_them() {
    let array = |ends: [i64; 6]| Array::new(Dtype::Int64, &[2, 3], &ends).0;
    let matrix = "%%MatrixMarket matrix coordinate real general\n3 3 3\n1 2 5\n2 3 6\n3 1 7\n";
    let workspace = Workspace::with(&[
        ("e", b"1,2\n2,3\n3,1\n"),
        ("w.npy", &Array::new(Dtype::Uint8, &[3], &[5u8, 6, 7]).0),
        ("right.npy", &array([1, 2, 3, 2, 3, 1])),
        ("wrong.npy", &array([2, 1, 3, 3, 2, 1])),
        ("right", b"w,a,b\n5,1,2\n6,2,3\n7,3,1\n"),
        ("wrong", b"w,a,b\n6,2,3\n5,1,2\n7,3,1\n"),
        ("values", b"f,g,w\n0.5,1,5\n1.5,1,6\n2.5,1,7\n"),
        ("matrix", matrix.as_bytes()),
    ]);
    workspace.run("build g --edges e").unwrap();
    let add = |edges: &str, source: &str| {
        workspace.run(&format!(
            "add g --overwrite --dtype w=uint8 --edges {edges} --edge-column w={source}"
        ))
    };
    for (edges, source) in [("wrong.npy", "w.npy"), ("wrong", "w")] {
        let error = add(edges, source).unwrap_err();
        assert!(error.contains("is not the store's edge"), "{error}");
    }
    for (edges, source) in [
        ("right.npy", "w.npy"),
        ("right", "w"),
        ("values", "w"),
        ("matrix", "value"),
    ] {
        add(edges, source).unwrap();
        let store = workspace.open("g");
        assert_eq!(store.edge_types[0].columns[0].rows.part(0), [7, 5, 6]);
    }
}

#[test]
fn added_edge_masks_make_way_for_the_node_masks() {
    let workspace = Workspace::with(&[("e", b"src,dst,s\n1,2,train\n2,1,test\n")]);
    workspace
        .run("build g --edges e --split train=0.5")
        .unwrap();
    workspace.run("add g --edges e --edge-split s").unwrap();
    let store = workspace.open("g");
    let names = Vec::from_iter(
        store.edge_types[0]
            .columns
            .iter()
            .map(|column| &column.name),
    );
    assert_eq!(
        names,
        ["edge_train_mask", "edge_val_mask", "edge_test_mask"]
    );
}

#[test]
fn a_file_of_edge_columns_agrees_with_the_ends_that_it_repeats() {
    let spec = format!("{TWO_TYPES}columns.w = {{ file = 'w', column = 'w' }}");
    let with = |side: &str| {
        build(
            &[("e", "a,b\n1,2\n1,3\n"), ("w", side), ("s", &spec)],
            "--spec s",
        )
    };
    let error = with("w,b,a\n8,3,1\n7,2,1\n").unwrap_err();
    assert!(
        error.contains("line 2: the edge table has another end"),
        "{error}"
    );
    let store = with("w,b,a\n7,2.0,1\n8,3.0,1\n").unwrap();
    let values: &[i64] = bytemuck::cast_slice(store.edge_types[0].columns[0].rows.part(0));
    assert_eq!(values, [7, 8]);
}
