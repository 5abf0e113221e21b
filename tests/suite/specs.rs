//! `graph.toml` as people write it.

use std::fs;

use hopfeed_store::{Column, Store};

use crate::command_line::Workspace;

const FILES: [(&str, &[u8]); 7] = [
    ("users.csv", b"age,user,fold\n30,ann,train\n40,bob,test\n"),
    ("items.csv", b"item\tprice\n9\t1.5\n5\t2.5\n"),
    ("labels.csv", b"user,label\nbob,good\n"),
    ("train.csv", b"user,item,stars\nann,5,4\nbob,9,2\n"),
    ("test.csv", b"user,item,stars\nann,5,1\nbob,5,3\n"),
    ("tags.txt", b"9 red\n5 blue\n9 blue\n"),
    ("empty.csv", b""),
];

fn build(spec: &str) -> Result<Store, String> {
    let workspace = Workspace::with(&[]);
    let folder = workspace.0.path().join("in [put]");
    fs::create_dir(&folder).unwrap();
    for (name, content) in FILES.into_iter().chain([("graph.toml", spec.as_bytes())]) {
        fs::write(folder.join(name), content).unwrap();
    }
    workspace.run_with(&["build", "g", "--spec", "in [put]/graph.toml"])?;
    Ok(workspace.open("g"))
}

fn values<T: bytemuck::Pod>(column: &Column) -> Vec<T> {
    bytemuck::cast_slice(column.rows.part(0)).to_vec()
}

const SHOP: &str = r#"
[nodes.user]
file = "users.csv"
id = "user"
split = "fold"
columns.x = { column = ["age", 0], dtype = "float32" }
columns.y = { file = "labels.csv", id = "user", classes = ["bad", "good"], fill = -1 }

[nodes.item]
file = ["empty.csv", "it*.csv"]
columns.x = { column = "price", dtype = "float16", shape = [1] }

[nodes.tag]

[edges."user/rates/item"]
file = { train = "train.csv", test = "test.csv" }
reverse = true
coalesce = true
columns.stars = { column = "stars", reduce = "max" }
columns.train_mask.reduce = "min"
columns.test_mask.reduce = "max"

[edges."item/has/tag"]
file = "tags.txt"
"#;

#[test]
fn a_spec_gives_its_types_columns_and_splits() {
    let store = build(SHOP).unwrap();
    let [users, items, tags] = &store.node_types[..] else {
        panic!()
    };
    assert_eq!(values::<f32>(&users.columns[0]), [30.0, 30.0, 40.0, 40.0]);
    assert_eq!(values::<i64>(&users.columns[1]), [-1, 1]);
    assert_eq!(users.columns[4].split().unwrap(), [1]);
    assert_eq!(
        (
            values::<u16>(&items.columns[0]),
            &items.columns[0].row_shape[..]
        ),
        (vec![0x3e00, 0x4100], &[1][..])
    );
    assert_eq!([0, 1].map(|tag| tags.original_ids.id(tag)), ["blue", "red"]);

    let names = store.edge_types.iter().map(|edges| &edges.name);
    assert!(names.eq(["user/rates/item", "item/rev_rates/user", "item/has/tag"]));
    // bob rates 9, then ann and bob rate 5. Ann's rating is in both files, so it is held out.
    let columns = &store.edge_types[0].columns;
    assert_eq!(values::<i64>(&columns[0]), [2, 4, 3]);
    assert_eq!(
        (values::<u8>(&columns[1]), values::<u8>(&columns[3])),
        (vec![1, 0, 0], vec![0, 1, 1])
    );

    let from_windows = format!("\u{feff}{}", SHOP.replace('\n', "\r\n"));
    assert_eq!(build(&from_windows).unwrap().manifest, store.manifest);
}

#[test]
fn mistakes_in_a_spec_are_named() {
    for (right, wrong, cause) in [
        ("reverse", "revers", "unknown field `revers`"),
        ("stars\", reduce", "stars\", reduction", "line 19"),
        (
            "columns.test_mask",
            "columns.tset_mask",
            "is no column of the edges",
        ),
        ("\"float16\"", "\"half\"", "float16"),
        ("[nodes.tag]", "", "add [nodes.\"tag\"]"),
        ("item/has/tag", "has", "SOURCE/RELATION/TARGET"),
        ("item/has/tag", "item/rev_rates/user", "made by `reverse`"),
        ("reverse", "undirected", "join two types"),
        ("shape = [1]", "shape = [2]", "cannot become [2]"),
        ("fill = -1", "fill = 0.5", "cannot be filled with 0.5"),
        (", fill = -1", "", "none for the id \"ann\""),
        (
            "\"good\"]",
            "\"fine\"]",
            "line 2: \"good\" is not among the classes",
        ),
        (
            "id = \"user\", classes",
            "column = \"label\", classes",
            "id = \"user\"",
        ),
        ("it*.csv", "no*.csv", "no data file"),
        (
            "test = \"test.csv\"",
            "test = \"users.csv\"",
            "not the header of the table's first file",
        ),
        (
            "test = \"test.csv\"",
            "tset = \"test.csv\"",
            "\"tset\" is no split",
        ),
        ("file = \"tags.txt\"", "", "no `file`"),
        (
            "file = \"tags.txt\"",
            "file = \"tags.txt\"\ncount = 4",
            "3 rows for 4 edges",
        ),
        (SHOP, "", "no [nodes.NAME]"),
    ] {
        let error = build(&SHOP.replace(right, wrong)).expect_err(cause);
        assert!(error.contains(cause), "{cause}: {error}");
    }
}
