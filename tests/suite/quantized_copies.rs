//! `--quantize`: the copies that `build` and `add` store, against plain arithmetic.

use std::fs;
use std::path::Path;

use half::{bf16, f16};
use hopfeed_build::spec::{Quantize, Spec};
use hopfeed_build::{Options, add, build};
use hopfeed_store::manifest::Manifest;
use hopfeed_store::quantization::Quantization::{self, Bfloat16, Float16, Int4, Int8};
use hopfeed_store::{Column, Dtype, Store, verify};
use tempfile::TempDir;

use crate::command_line::Workspace;
use crate::graphs::{Random, plain};
use crate::saved::Array;

/// Features with ranges of their own: some positive, some negative and some around zero.
fn values(rows: u64, width: u64) -> Vec<f32> {
    let mut random = Random::new(rows + width);
    let value = |at: u64| random.below(2001) as f32 / 999.0 - (at % width % 3) as f32 * 1.1;
    (0..rows * width).map(value).collect()
}

pub fn floats(rows: u64, width: u64) -> Array {
    Array::new(Dtype::Float32, &[rows, width], &values(rows, width))
}

pub fn copies(flags: &[&str]) -> Vec<(String, Quantize)> {
    let parse = |flag: &&str| {
        let (name, copy) = flag.split_once('=').unwrap();
        (name.into(), copy.parse().unwrap())
    };
    flags.iter().map(parse).collect()
}

fn rows_of(column: &Column) -> Vec<Vec<u8>> {
    Vec::from_iter((0..column.rows.count()).map(|row| column.rows.row(row).to_vec()))
}

/// The records, as `docs/store-format.md` describes them.
fn plainly_quantized(column: &Column, copy: Quantization) -> Vec<Vec<u8>> {
    let (dtype, width) = (column.dtype, column.values_per_row());
    let read = |row: &Vec<u8>| {
        Vec::from_iter((row.chunks(dtype.size())).map(|value| dtype.read(value).float() as f32))
    };
    let rows = Vec::from_iter(rows_of(column).iter().map(read));
    let levels = Vec::from_iter((0..width).map(|feature| {
        let all = || rows.iter().map(|row| row[feature]);
        let (least, most) = (all().fold(1e9, f32::min), all().fold(-1e9, f32::max));
        let step = (most - least) / 15.0;
        match (-least / step).round() {
            of_zero @ 0.0..=15.0 => (0.0 - of_zero * step, step),
            _ => (least, step),
        }
    }));
    let record = |row: &Vec<f32>| match copy {
        Float16 => Vec::from_iter(row.iter().flat_map(|&of| f16::from_f32(of).to_le_bytes())),
        Bfloat16 => Vec::from_iter(row.iter().flat_map(|&of| bf16::from_f32(of).to_le_bytes())),
        Int8 => {
            let scale = row.iter().fold(0.0, |most, of| of.abs().max(most)) / 127.0;
            let codes = row
                .iter()
                .map(|of| (of / scale).round_ties_even() as i8 as u8);
            codes.chain(scale.to_le_bytes()).collect()
        }
        Int4 => {
            let ends = |&(lowest, step): &(f32, f32)| [lowest, 15.0 * step + lowest];
            let mut scale = 1.0;
            if (levels.iter().map(ends)).all(|[lowest, highest]| lowest <= 0.0 && highest >= 0.0) {
                let pairs = (row.iter().zip(&levels))
                    .flat_map(|(value, of)| ends(of).map(|end| (value, end)));
                let shares =
                    (pairs.filter(|(_, end)| *end != 0.0)).map(|(value, end)| value * (1.0 / end));
                scale = shares.fold(0.0, f32::max).min(1.0);
            }
            let factor = if scale > 0.0 { 1.0 / scale } else { 0.0 };
            let code = |feature: usize| {
                levels.get(feature).map_or(0, |(lowest, step)| {
                    let steps = (row[feature] * factor - lowest) * (1.0 / step);
                    steps.round_ties_even().clamp(0.0, 15.0) as u8
                })
            };
            let half = width.div_ceil(2);
            let codes = (0..half).map(|at| code(at) | code(half + at) << 4);
            codes.chain(scale.to_le_bytes()).collect()
        }
    };
    rows.iter().map(record).collect()
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap().flatten();
    let mut names = Vec::from_iter(entries.map(|file| file.file_name().into_string().unwrap()));
    names.sort();
    names
}

#[test]
fn records_are_those_of_plain_arithmetic_however_they_are_made() {
    let mut random = Random::new(5);
    let mut end = || random.below(60) as u32;
    let pairs = Vec::from_iter((0..900).map(|_| (end(), end())));
    let (mut graph, inputs) = (plain(500, &pairs), TempDir::new().unwrap());
    let wide = Vec::from_iter(values(500, 6).into_iter().map(|of| f64::from(of) / 3.0));
    let short = Vec::from_iter(
        values(500, 9)
            .into_iter()
            .map(|of| f16::from_f32(of).to_bits()),
    );
    graph.node_types[0].columns = vec![
        ("x".into(), floats(500, 37)),
        (
            "wide".into(),
            Array::new(Dtype::Float64, &[500, 2, 3], &wide),
        ),
        (
            "short".into(),
            Array::new(Dtype::Float16, &[500, 9], &short),
        ),
    ];
    graph.edge_types[0].columns = vec![("e".into(), floats(900, 5))];
    graph.edge_types[0].undirected = true;
    let mut spec = graph.save(inputs.path());
    // Sums and loops make rows that the input does not have.
    spec.edges[0].coalesce = true;
    spec.edges[0].self_loops = Some(hopfeed_build::spec::SelfLoops::Add);
    let asked = "x=int8 x=int4 x=float16 x=bfloat16 x=int8 wide=int4 wide=float16 short=int8 \
                 short=int4 e=int4 e=int8";
    let asked = copies(&Vec::from_iter(asked.split(' ')));
    let roomy = Options {
        partitions: 3,
        ..Options::default()
    };
    let tight = Options {
        memory: 40_000,
        threads: 3.try_into().ok(),
        ..roomy.clone()
    };

    let [at_once, later] = [(); 2].map(|()| TempDir::new().unwrap());
    build(&spec, later.path(), &roomy).unwrap();
    let before = verify(later.path()).unwrap();
    let addition = Spec {
        quantize: asked.clone(),
        ..Spec::default()
    };
    add(&addition, later.path(), &roomy).unwrap();
    spec.quantize = asked;
    build(&spec, at_once.path(), &tight).unwrap();

    let store = verify(at_once.path()).unwrap();
    let added = verify(later.path()).unwrap().manifest;
    assert_eq!(
        (&store.manifest.node_types, &store.manifest.edge_types),
        (&added.node_types, &added.edge_types)
    );
    assert_eq!(store.digests, before.digests);
    let columns = (store.node_types[0].columns.iter()).chain(&store.edge_types[0].columns);
    for (column, count) in columns.zip([4, 2, 2, 2]) {
        assert_eq!(column.copies.len(), count);
        for copy in &column.copies {
            let dtype = copy.quantization().unwrap();
            let expected = plainly_quantized(column, dtype);
            assert!(rows_of(copy) == expected, "{} in {dtype}", column.name);
        }
    }
}

#[test]
fn a_store_without_rows_or_of_format_1_takes_copies() {
    let (mut graph, inputs, store) = (
        plain(3, &[]),
        TempDir::new().unwrap(),
        TempDir::new().unwrap(),
    );
    graph.edge_types[0].columns = vec![("e".into(), floats(0, 4))];
    let mut spec = graph.save(inputs.path());
    (spec.edges[0].count, spec.quantize) = (Some(0), copies(&["e=int4:only"]));
    build(&spec, store.path(), &Options::default()).unwrap();
    let built = verify(store.path()).unwrap();
    assert_eq!(built.edge_types[0].columns[0].quantization(), Some(Int4));

    let workspace = workspace();
    workspace.run(BUILD).unwrap();
    let (new, path) = (
        workspace.open("g"),
        workspace.0.path().join("g/manifest.json"),
    );
    let mut json = serde_json::to_value(&*new.manifest).unwrap();
    (json["format_version"], json["edge_types"][0]["num_ids"]) = (1.into(), 3.into());
    fs::write(&path, json.to_string()).unwrap();
    workspace.run("add g --quantize x=int4").unwrap();
    let added = workspace.open("g");
    assert_eq!((dtypes(&added), added.digests), (vec![Int4], new.digests));
}

const BUILD: &str = "build g --edges edges.csv --nodes nodes.csv --partitions 2 \
                     --node-column x=x.npy --node-column y=label --edge-column e=e.npy";

fn workspace() -> Workspace {
    let nodes = String::from_iter((0..40).map(|node| format!("n{node},{}\n", node % 2)));
    let changed = |rows: u64, change: &dyn Fn(&mut [f32])| {
        let mut values = values(rows, 8);
        change(&mut values);
        Array::new(Dtype::Float32, &[rows, 8], &values).0
    };
    let mut huge = [1f64; 320];
    huge[8 * 30 + 1] = 1e300;
    let scaled = |all: &mut [f32]| all.iter_mut().step_by(8).for_each(|of| *of *= 1e4);
    Workspace::with(&[
        ("nodes.csv", format!("id,label\n{nodes}").as_bytes()),
        ("edges.csv", b"src,dst\nn0,n39\nn2,n5\nn1,n0\n"),
        ("x.npy", &floats(40, 8).0),
        ("e.npy", &floats(3, 8).0),
        ("other.npy", &changed(40, &|all| all.reverse())),
        ("tabular.npy", &changed(40, &scaled)),
        (
            "nan.npy",
            &changed(40, &|all| {
                (all[8 * 33 + 2], all[8 * 38]) = (f32::NAN, f32::NAN)
            }),
        ),
        (
            "large.npy",
            &changed(3, &|all| (all[4], all[5]) = (f32::INFINITY, -7e4)),
        ),
        ("one.npy", &floats(40, 1).0),
        ("huge.npy", &Array::new(Dtype::Float64, &[40, 8], &huge).0),
        (
            "counts.npy",
            &Array::new(Dtype::Int32, &[40, 8], &[1; 320]).0,
        ),
    ])
}

/// Those of the copies of the first column.
fn dtypes(store: &Store) -> Vec<Quantization> {
    let copies = &store.manifest.node_types[0].columns[0].quantized;
    copies.iter().map(|copy| copy.dtype).collect()
}

/// Checks that the folder holds no file that its manifest does not list.
fn opened(workspace: &Workspace) -> Store {
    let store = workspace.open("g");
    let names = names_in(&workspace.0.path().join("g"));
    assert_eq!(
        names.len(),
        store.manifest.all_files().count() + 1,
        "{names:?}"
    );
    store
}

#[test]
fn what_cannot_be_quantized_is_named_and_changes_nothing() {
    let workspace = workspace();
    workspace.run(BUILD).unwrap();
    let before = names_in(&workspace.0.path().join("g"));
    let nan = r#"node 33, with the id "n33", has NaN as its feature 2"#;
    for (flags, problem) in [
        ("--node-column z=nan.npy --quantize z=int8", nan),
        ("--node-column z=nan.npy --quantize z=int4:only", nan),
        (
            "--edge-column z=large.npy --quantize z=float16",
            r#""node/to/node/z" cannot be quantized to float16: edge 0 has -70000.0 as its feature 5"#,
        ),
        (
            "--edge-column z=large.npy --quantize z=int4",
            "edge 0 has inf as its feature 4",
        ),
        (
            "--node-column z=huge.npy --quantize z=bfloat16",
            r#""n30", has 1e300 as its feature 1; rows are quantized as float32"#,
        ),
        (
            "--node-column z=counts.npy --quantize z=int8",
            "it holds int32",
        ),
        (
            "--node-column z=one.npy --quantize z=float16",
            "several values",
        ),
        (
            "--node-column z=x.npy --dtype z=float16 --quantize z=bfloat16",
            "no shorter",
        ),
        ("--quantize x=int8:only --quantize x=int4", "no other copy"),
        ("--quantize z=int8", r#"["node/x", "node/to/node/e"]"#),
        ("--quantize paper/x=int8", "no node or edge column"),
        ("--quantize x=int2", "int8, int4, float16 or bfloat16"),
    ] {
        for command in ["add g".into(), format!("{BUILD} --overwrite")] {
            let error = workspace.run(&format!("{command} {flags}")).unwrap_err();
            assert!(error.contains(problem), "{command} {flags}: {error}");
            assert_eq!(names_in(&workspace.0.path().join("g")), before);
        }
    }
    (workspace.run("add g --node-column z=nan.npy --quantize z=float16")).unwrap();
    opened(&workspace);
}

#[test]
fn a_copy_never_outlives_its_column() {
    let workspace = workspace();
    let built = workspace.run(&format!("{BUILD} --quantize x=int8 --quantize x=int4"));
    let built = built.unwrap();
    let sizes = "[40, 8], 1.3 kB, a copy in int8 (480 B), a copy in int4 (320 B)";
    assert!(built.contains(sizes) && !built.contains("WARN"), "{built}");
    let first = opened(&workspace).manifest;
    let again = workspace.run("add g --quantize x=int4").unwrap();
    assert!(!again.contains("quantizing"), "{again}");
    assert_eq!(opened(&workspace).manifest, first);
    let shard = "shard g --shard 1 --shards 2 --to part";
    let of_shard = || {
        workspace.run("compact g --keep 1").unwrap();
        workspace.run(shard).unwrap();
        let names = names_in(&workspace.0.path().join("part"));
        names.iter().filter(|name| name.contains("-int")).count()
    };
    assert_eq!(of_shard(), 3, "a partition of each copy, and the levels");

    let replace = "add g --overwrite --node-column x=other.npy";
    let said = workspace
        .run(&format!("{replace} --quantize x=int8"))
        .unwrap();
    assert!(said.contains("drops its copy in int4") && !said.contains("drops its copy in int8"));
    assert_eq!((dtypes(&opened(&workspace)), of_shard()), (vec![Int8], 1));
    assert!(
        workspace
            .run(replace)
            .unwrap()
            .contains("drops its copy in int8")
    );
    assert_eq!((dtypes(&opened(&workspace)), of_shard()), (vec![], 0));
}

#[test]
fn a_store_may_keep_only_the_copy() {
    let workspace = workspace();
    workspace
        .run(&format!("{BUILD} --quantize x=int8 --quantize x=int4"))
        .unwrap();
    let whole = opened(&workspace);
    let said = workspace.run("add g --quantize x=int4:only").unwrap();
    assert!(
        said.contains("[40, 8], kept only in int4 (320 B)"),
        "{said}"
    );
    assert!(said.contains("copy in int8 is dropped"), "{said}");
    let only = opened(&workspace);
    let [column, copy] =
        [&only, &whole].map(|of| of.node_types[0].columns[0].stored_as(Int4).unwrap());
    assert_eq!(
        (rows_of(column), &only.digests["node/x"]),
        (rows_of(copy), &copy.digest)
    );

    for same in [
        "add g --quantize x=int4".into(),
        "add g --quantize x=int4:only".into(),
        format!("{BUILD} --overwrite --quantize x=int4:only"),
    ] {
        workspace.run(&same).unwrap();
        assert_eq!(
            opened(&workspace).manifest.node_types,
            only.manifest.node_types,
            "{same}"
        );
    }
    let error = workspace.run("add g --quantize x=int8").unwrap_err();
    assert!(error.contains("only in int4"), "{error}");
    workspace.run("add g --split train=0.5").unwrap();
    (workspace.run("add g --overwrite --node-column y=x.npy --quantize y=int8:only")).unwrap();
    let error = workspace.run("add g --split test=0.1").unwrap_err();
    assert!(error.contains("which nodes have a label"), "{error}");
    (workspace.run("add g --overwrite --node-column x=x.npy")).unwrap();
    assert_eq!(
        opened(&workspace).digests["node/x"],
        whole.digests["node/x"]
    );
}

#[test]
fn erased_features_are_a_warning_unless_the_rows_would_be_lost() {
    let workspace = workspace();
    let erases = r#"int8 erases 7 of the 8 features of "node/x""#;
    let build = BUILD.replace("x.npy", "tabular.npy");
    let said = workspace
        .run(&format!("{build} --quantize x=int8:only"))
        .unwrap();
    assert!(said.contains(erases), "{said}");
    workspace.run(&format!("{build} --overwrite")).unwrap();
    for has_copy in [false, true] {
        let before = opened(&workspace).manifest;
        let error = workspace.run("add g --quantize x=int8:only").unwrap_err();
        assert!(
            error.contains(erases) && error.contains("cannot be undone"),
            "{error}"
        );
        assert_eq!(opened(&workspace).manifest, before);
        let said = workspace.run("add g --quantize x=int8").unwrap();
        assert_eq!(said.contains(erases), !has_copy, "{said}");
    }
    let said = workspace.run("add g --quantize x=int4:only").unwrap();
    assert!(!said.contains("erases"), "{said}");
}

#[test]
fn rows_are_not_dropped_for_a_copy_that_loses_a_rare_flag() {
    let mut rows = vec![[9e3f32, 0.0, -7e3, 0.0]; 10_000];
    rows[4_321][1] = 1.0;
    let x = Array::new(Dtype::Float32, &[10_000, 4], rows.as_flattened()).0;
    let workspace = Workspace::with(&[("edges.csv", b"src,dst\n0,9999\n"), ("x.npy", &x)]);
    (workspace.run("build g --edges edges.csv --node-column x=x.npy")).unwrap();
    let error = workspace.run("add g --quantize x=int8:only").unwrap_err();
    assert!(error.contains(r#"features of "node/x" (at 1)"#), "{error}");
    workspace.run("add g --quantize x=int4:only").unwrap();
}

#[test]
fn a_spec_and_the_flags_name_the_columns_of_several_types() {
    let workspace = workspace();
    let write = |name: &str, text: &str| fs::write(workspace.0.path().join(name), text).unwrap();
    write(
        "graph.toml",
        "nodes.a = { file = 'nodes.csv', columns.x = { file = 'x.npy', quantize = ['int8'] } }
         nodes.b = { file = 'nodes.csv', columns.x = 'x.npy' }
         [edges.'a/has/b']
         file = 'edges.csv'
         reverse = true
         columns.e = { file = 'e.npy', quantize = 'int8' }",
    );
    write(
        "more.toml",
        "edges.'b/rev_has/a'.columns.e.quantize = 'int4:only'\n\
         edges.'a/has/b'.columns.f = { file = 'e.npy', quantize = 'float16' }",
    );
    let after = |command: &str| {
        workspace.run(command).unwrap();
        let manifest = opened(&workspace).manifest;
        let of_nodes = manifest.node_types.iter().flat_map(|of| &of.columns);
        let columns = of_nodes.chain(manifest.edge_types.iter().flat_map(|of| &of.columns));
        let copies = columns.map(|of| of.quantized.iter().map(|copy| copy.dtype).collect());
        Vec::<Vec<Quantization>>::from_iter(copies)
    };
    assert_eq!(
        after("build g --spec graph.toml --quantize x=float16"),
        [&[Float16, Int8][..], &[Float16], &[Int8], &[Int8]]
    );
    assert_eq!(
        after("add g --type b --quantize x=int4")[..2],
        [[Float16, Int8], [Float16, Int4]]
    );
    assert_eq!(
        after("add g --spec more.toml")[2..],
        [[Int4], [Float16], [Int4], [Float16]]
    );
    write(
        "unclear.toml",
        "nodes.a = { file = 'nodes.csv', columns.x.quantize = 'int8:only' }",
    );
    let error = workspace.run("add g --spec unclear.toml").unwrap_err();
    assert!(error.contains("--quantize a/x=DTYPE"), "{error}");
    write("bad.toml", "nodes.a.columns.x.quantize = 8");
    let error = workspace.run("add g --spec bad.toml").unwrap_err();
    assert!(error.contains("int8, int4, float16 or bfloat16"), "{error}");
}

#[test]
fn verify_notices_the_copy_of_another_column() {
    let workspace = workspace();
    let flags = "--node-column z=other.npy --quantize x=int8 --quantize z=int8";
    workspace.run(&format!("{BUILD} {flags}")).unwrap();
    let folder = workspace.0.path().join("g");
    let mut manifest = Manifest::read(&folder).unwrap();
    let [x, _, z] = &mut manifest.node_types[0].columns[..] else {
        panic!("three columns were built");
    };
    std::mem::swap(&mut x.quantized, &mut z.quantized);
    fs::write(folder.join("manifest.json"), manifest.to_json()).unwrap();
    let error = workspace.run("verify g").unwrap_err();
    assert!(error.contains("a quantized copy has other rows"), "{error}");
}
