//! Train, val and test never overlap, however they arrive.

use hopfeed_store::{Dtype, Store};

use crate::command_line::Workspace;
use crate::input_values::{assert_refused, build, workspace};
use crate::saved::Array;

fn members(store: &Store, split: &str) -> Vec<u32> {
    let name = format!("{split}_mask");
    let mask = store.node_types[0]
        .columns
        .iter()
        .find(|column| column.name == name);
    mask.unwrap().split().unwrap().to_vec()
}

/// The sizes of the splits, which must have no node in common.
fn sizes<const N: usize>(store: &Store, splits: [&str; N]) -> [usize; N] {
    let lists = splits.map(|split| members(store, split));
    let mut all = lists.concat();
    all.sort_unstable();
    assert!(all.is_sorted_by(|low, high| low < high));
    lists.map(|list| list.len())
}

#[test]
fn a_later_share_is_drawn_among_what_the_others_leave() {
    let workspace = workspace(&[("e.csv", "src,dst / 0,2"), ("val.csv", "7 / 30000")]);
    let run = |command: &str| workspace.run(command);
    // So little memory cuts the nodes into several pieces.
    let start =
        "--edges e.csv --num-nodes 50000 --partitions 3 --split val=val.csv --split train=0.8";
    run(&format!("build g {start} --memory 100KB --threads 2")).unwrap();
    run(&format!("build h {start}")).unwrap();
    assert_eq!(workspace.open("g").manifest, workspace.open("h").manifest);

    assert_refused(run("add g --split test=0.3"), "leave only 9998 of 50000");
    run("add g --split test=0.1").unwrap();
    run("add g --split holdout=0.05 --split-seed 3").unwrap();
    let splits = ["train", "val", "test", "holdout"];
    assert_eq!(
        sizes(&workspace.open("g"), splits),
        [40_000, 2, 5_000, 2_500]
    );
    run("add g --overwrite --split train=0.5 --split-seed 1").unwrap();
    assert_eq!(
        sizes(&workspace.open("g"), ["train", "val", "test"]),
        [25_000, 2, 5_000]
    );
}

#[test]
fn shares_that_add_up_to_one_take_every_node_in_two_steps() {
    let workspace = workspace(&[("e.csv", "src,dst / 0,2")]);
    for (count, first, second, expected) in [(100, 0.8, 0.2, [80, 20]), (5, 0.5, 0.5, [3, 2])] {
        let flags = format!("--overwrite --edges e.csv --num-nodes {count} --split train={first}");
        workspace.run(&format!("build g {flags}")).unwrap();
        workspace
            .run(&format!("add g --split test={second}"))
            .unwrap();
        assert_eq!(sizes(&workspace.open("g"), ["train", "test"]), expected);
    }
}

#[test]
fn random_splits_draw_among_labelled_nodes() {
    for (labels, flags, labelled) in [
        ([",cat", ",", ",dog", ",NULL"], "", &[0, 2][..]),
        ([",0", ",-1", ",2", ",-1"], "", &[0, 2]),
        ([",1", ",", ",1", ",NA"], "--fill y=-100", &[0, 2]),
        ([",0.5", ",nan", ",-1.0", ",-3"], "", &[0, 2, 3]),
        ([",1", ",-1", ",1", ",-1"], "", &[0, 1, 2, 3]),
    ] {
        let rows = (labels.iter().enumerate()).map(|(id, label)| format!(" / {id}{label}"));
        let nodes = format!("id,y{}", String::from_iter(rows));
        let flags = format!("--node-column y=y --split train=1 {flags}");
        assert_eq!(
            members(&build(" / 0,2", &nodes, &flags).unwrap(), "train"),
            labelled
        );
    }
    let nodes = "id,y / 0,a / 1, / 2,b / 3,a / 4, / 5,b";
    let workspace = workspace(&[("e.csv", "src,dst / 0,2"), ("n.csv", nodes)]);
    let flags = "--edges e.csv --nodes n.csv --node-column y=y --split train=0.75";
    workspace.run(&format!("build g {flags}")).unwrap();
    workspace.run("add g --split test=0.25").unwrap();
    let store = workspace.open("g");
    assert_eq!(sizes(&store, ["train", "test"]), [3, 1]);
    let all = [members(&store, "train"), members(&store, "test")].concat();
    assert!(!all.contains(&1) && !all.contains(&4));
}

#[test]
fn given_splits_that_overlap_are_refused() {
    let workspace = workspace(&[
        ("e.csv", "src,dst,s,m / a,b,train,1 / b,c,test,1"),
        ("n.csv", "id,s,m / a,train,0 / b,train,1 / c,test,1"),
        ("ab.csv", "id / a / b"),
        ("bc.csv", "id / b / c"),
    ]);
    let run = |command: &str| workspace.run(command);
    let build = |flags: &str| run(&format!("build g --edges e.csv --nodes n.csv {flags}"));
    for flags in [
        "--split train=ab.csv --split test=bc.csv",
        "--split validation=ab.csv --node-column test_mask=m",
        "--split s --node-column valid_mask=m",
    ] {
        assert_refused(build(flags), "overlap in 1 nodes, such as the id \"b\"");
    }
    assert_refused(
        build("--edge-split s --edge-column valid_mask=m"),
        "overlap in 1 edges",
    );
    assert_refused(
        build("--edge-column train_mask=m --edge-split test=0.2"),
        "would overlap",
    );

    build("--split s --edge-split s --split other=bc.csv").unwrap();
    let before = workspace.open("g").manifest;
    assert_refused(
        run("add g --overwrite --split test=bc.csv"),
        "the store's \"train_mask\"",
    );
    let add = "add g --overwrite --edges e.csv --edge-column edge_test_mask=m";
    assert_refused(run(add), "the store's \"edge_train_mask\"");
    assert_eq!(workspace.open("g").manifest, before);
}

#[test]
fn a_mask_of_integers_is_a_mask() {
    let workspace = Workspace::with(&[
        ("e.csv", b"src,dst\n0,2\n2,3\n"),
        (
            "bytes.npy",
            &Array::new(Dtype::Uint8, &[4], &[1u8, 0, 1, 0]).0,
        ),
        (
            "longs.npy",
            &Array::new(Dtype::Int64, &[4], &[0i64, 1, 0, 0]).0,
        ),
        ("test.csv", b"0\n0\n0\n1\n"),
        ("two.npy", &Array::new(Dtype::Uint8, &[2], &[0u8, 1]).0),
    ]);
    let flags = "--split train=bytes.npy --node-column val_mask=longs.npy --split test=test.csv";
    let command = format!("build g --edges e.csv --num-nodes 4 {flags} --edge-split train=two.npy");
    workspace.run(&command).unwrap();
    let store = workspace.open("g");
    let splits = ["train", "val", "test"].map(|split| members(&store, split));
    assert_eq!(splits, [vec![0, 2], vec![1], vec![3]]);
    assert_eq!(store.edge_types[0].columns[0].rows.part(0), [0, 1]);
}
