//! Feeds any bytes to one of the parsers, which must refuse them or give a whole store.

use std::fs;

use hopfeed_build::spec::{Files, Spec};
use hopfeed_build::{Options, build};
use hopfeed_store::verify;

const SPEC: &str = r#"
[nodes.n]
file = "nodes"
split = "split"
columns = { x = "a..b", y = "label", z = { file = "array", dtype = "float16" } }
[nodes.m]
[edges."n/to/n"]
file = "edges"
undirected = true
coalesce = true
self_loops = "add"
time = "t"
[edges."m/to/m"]
file = "matrix"
"#;

/// Valid content for each file. The first byte of an input chooses one, and the rest replaces it.
pub const FILES: [(&str, &[u8]); 6] = [
    ("graph.toml", SPEC.as_bytes()),
    ("nodes", b"# note\nid,a,b,label,split\n\"a \"\"b\"\"\",1,2.5,cat,train\r\n7,3,4,\"dog\",\n"),
    ("edges", b"src;dst;t\n7;\"a \"\"b\"\"\";2024-01-31\n7;7;2024-02-01T10:00:00Z\n"),
    ("matrix", b"%%MatrixMarket matrix coordinate real symmetric\n%\n3 3 2\n2 1 .5\n3 3 1e3\n"),
    ("array", b"\x93NUMPY\x01\0\x39\0{'descr': '>i2', 'fortran_order': True, 'shape': (2, 2)}\n\0\x01\0\x02\0\x03\0\x04"),
    ("store/manifest.json", b""),
];

/// Returns the manifest, if there is a whole store in the end.
pub fn try_input(input: &[u8]) -> Option<Vec<u8>> {
    let (&choice, content) = input.split_first()?;
    let (chosen, folder) = (
        FILES[usize::from(choice) % FILES.len()].0,
        tempfile::tempdir().unwrap(),
    );
    let (store, manifest) = (folder.path().join("store"), FILES[5].0);
    for (name, valid) in &FILES[..5] {
        fs::write(
            folder.path().join(name),
            if *name == chosen { content } else { valid },
        )
        .unwrap();
    }
    let spec = hopfeed_build::read_spec(&folder.path().join("graph.toml"))
        .ok()
        .filter(stays_within_folder)?;

    // So little memory refuses a graph that merely claims to be vast.
    let options = Options {
        memory: 10_000,
        threads: 1.try_into().ok(),
        ..Options::default()
    };
    build(&spec, &store, &options).ok()?;
    verify(&store).expect("a build that succeeds gives a whole store");
    if chosen == manifest {
        fs::write(folder.path().join(manifest), content).unwrap();
        hopfeed_engine::describe("fuzzed", &verify(&store).ok()?);
    }
    fs::read(folder.path().join(manifest)).ok()
}

fn stays_within_folder(spec: &Spec) -> bool {
    let of_nodes = spec
        .nodes
        .values()
        .map(|nodes| (&nodes.file, &nodes.columns, &nodes.split));
    let of_edges = spec
        .edges
        .values()
        .map(|edges| (&edges.file, &edges.columns, &edges.split));
    let is_own = |file: &Files| matches!(file, Files::One(path) if FILES.iter().any(|own| path.as_os_str() == own.0));
    let mut types = of_nodes.chain(of_edges);
    types.all(|(file, columns, split)| {
        let of_columns = columns
            .values()
            .flat_map(|column| [&column.file, &column.id_file]);
        split.files.is_empty() && of_columns.chain([file]).flatten().all(is_own)
    })
}

/// An input for each file that leaves it as it is.
pub fn valid_inputs() -> Vec<Vec<u8>> {
    let mut inputs: Vec<Vec<u8>> = (0..)
        .zip(FILES)
        .map(|(choice, file)| [&[choice], file.1].concat())
        .collect();
    let manifest = try_input(&inputs[0]).expect("the files are valid");
    inputs[5].extend(manifest);
    inputs
}
