//! A build that stops at any step leaves the old store or the new one, and running it again finishes.

use std::fs;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hopfeed_build::spec::{ColumnSpec, Reduction, SelfLoops, Spec};
use hopfeed_build::{BuildError, Options, add, build, migrate};
use hopfeed_store::manifest::Manifest;
use hopfeed_store::{Dtype, StoreError, verify, verify_unmigrated};
use rayon::prelude::*;
use tempfile::TempDir;

use crate::graphs::{edges, nodes, plain};
use crate::quantized_copies::{copies, floats};
use crate::saved::{Array, Graph};

type Run = fn(&Spec, &Path, &Options) -> Result<Vec<String>, BuildError>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    /// Nothing more is written or deleted.
    Killed,
    /// One change fails, and the build gets to tidy up.
    DiskFull,
}

/// Goes through every stage: listed and occurring ids, a hub that is merged, times and keyed rows.
fn spec(folder: &Path) -> Spec {
    let pairs: Vec<_> = (0..420)
        .map(|edge| (edge * 7 % 20, if edge % 8 == 0 { edge % 20 } else { 3 }))
        .collect();
    let mut graph = Graph {
        node_types: vec![nodes(0, "a", 20), nodes(1, "b", 20)],
        edge_types: vec![edges(0, "near", &pairs), edges(1, "has", &pairs[..30])],
    };
    graph.edge_types[1].target_type = 1;
    graph.node_types[0].ids = Some((0..20).map(|node| format!("n{node}")).collect());
    graph.node_types[0].columns[0] = (
        "t".into(),
        Array::new(Dtype::Int8, &[20], &[3i8, 1].repeat(10)),
    );
    graph.node_types[1].columns.clear();
    let mut spec = graph.save(folder);
    fs::write(folder.join("train.csv"), "id\nn4\nn2\n").unwrap();
    spec.nodes[0]
        .split
        .files
        .insert("train".into(), folder.join("train.csv"));
    (spec.nodes[0].time, spec.nodes[1].count) = (Some("t".into()), None);
    (spec.edges[0].self_loops, spec.edges[1].coalesce) = (Some(SelfLoops::Add), true);
    spec.edges[1].columns["w"].reduce = Some(Reduction::Sum);
    spec
}

/// Allows so many changes, and counts those that are asked for.
pub fn failing(failure: Failure, allowed: u64, overwrite: bool) -> (Options, Arc<AtomicU64>) {
    let changes = Arc::new(AtomicU64::new(0));
    let counter = changes.clone();
    let fault = move || match counter.fetch_add(1, Relaxed) {
        change if change == allowed || change > allowed && failure == Failure::Killed => {
            Err(io::ErrorKind::StorageFull.into())
        }
        _ => Ok(()),
    };
    let options = Options {
        partitions: 2,
        memory: 24_000,
        threads: 1.try_into().ok(),
        overwrite,
        fault: Some(Arc::new(fault)),
        ..Options::default()
    };
    (options, changes)
}

fn held(store: &Path) -> Option<Manifest> {
    match verify(store) {
        Err(StoreError::NotAStore { .. }) => None,
        Err(StoreError::NeedsMigration { .. }) => {
            let manifest = Manifest::read_unmigrated(store).unwrap();
            verify_unmigrated(store, &manifest).unwrap();
            Some(manifest)
        }
        whole => Some(Manifest::clone(&whole.unwrap().manifest)),
    }
}

fn sweep(run: Run, spec: &Spec, old: Option<&Path>, overwrite: bool, failure: Failure) {
    assert_eq!(
        resumes_after(run, spec, old, overwrite, failure),
        failure == Failure::Killed,
        "only a killed build resumes"
    );
}

/// Fails each step in turn, and says whether some rerun was short. `old` is a store to start from.
fn resumes_after(
    run: Run,
    spec: &Spec,
    old: Option<&Path>,
    overwrite: bool,
    failure: Failure,
) -> bool {
    let start = |allowed: u64| {
        let folder = TempDir::new().unwrap();
        for file in old
            .iter()
            .flat_map(|old| fs::read_dir(old).unwrap().flatten())
        {
            fs::hard_link(file.path(), folder.path().join(file.file_name())).unwrap();
        }
        let (options, changes) = failing(failure, allowed, overwrite);
        let outcome = run(spec, folder.path(), &options);
        (folder, outcome, changes.load(Relaxed))
    };
    let (folder, outcome, steps) = start(u64::MAX);
    outcome.unwrap();
    let (old, new) = (old.and_then(held), held(folder.path()).unwrap());
    assert!(steps > 50 && Some(&new) != old.as_ref());

    let shortest_rerun = (0..steps).into_par_iter().map(|step| {
        let (folder, outcome, _) = start(step);
        assert!(
            outcome.unwrap_err().to_string().contains("cannot write"),
            "step {step}"
        );
        let left = held(folder.path());
        assert!(left == old || left.as_ref() == Some(&new), "step {step}");

        let (options, changes) = failing(failure, u64::MAX, overwrite);
        run(spec, folder.path(), &options).unwrap_or_else(|error| panic!("step {step}: {error}"));
        assert_eq!(held(folder.path()).as_ref(), Some(&new), "step {step}");
        assert_eq!(
            fs::read_dir(folder.path()).unwrap().count(),
            new.all_files().count() + 1
        );
        (step < steps * 3 / 4).then_some(changes.load(Relaxed))
    });
    shortest_rerun.flatten().min().unwrap() < steps / 2
}

#[test]
fn a_first_build_survives_a_kill_at_every_step() {
    let inputs = TempDir::new().unwrap();
    sweep(build, &spec(inputs.path()), None, false, Failure::Killed);
}

#[test]
fn a_rebuild_survives_a_full_disk_or_a_kill_at_every_step() {
    let (inputs, old) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    plain(3, &[(0, 1)]).write(old.path(), 2);
    sweep(
        build,
        &spec(inputs.path()),
        Some(old.path()),
        true,
        Failure::DiskFull,
    );
    sweep(
        build,
        &plain(3, &[(0, 2)]).save(inputs.path()),
        Some(old.path()),
        true,
        Failure::Killed,
    );
}

#[test]
fn a_build_of_frames_survives_a_kill_at_every_step() {
    let inputs = TempDir::new().unwrap();
    let mut spec = crate::frames::small_spec(inputs.path());
    // The stages of the edges are swept above.
    (spec.nodes[1].foreign_keys, spec.nodes[1].drop_unknown) = Default::default();
    spec.nodes.shift_remove("user");
    sweep(build, &spec, None, false, Failure::Killed);
}

#[test]
fn an_addition_survives_a_full_disk_or_a_kill_at_every_step() {
    let (inputs, old) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let whole = spec(inputs.path());
    build(&whole, old.path(), &Options::default()).unwrap();
    let mut addition = Spec::default();
    let listed = [("again".into(), inputs.path().join("train.csv"))];
    let split = &mut addition.nodes.entry("a".into()).or_default().split;
    (split.files, split.shares) = (listed.into(), [("test".into(), 0.5)].into());
    let column = ColumnSpec {
        reduce: Some(Reduction::First),
        ..whole.edges[1].columns["w"].clone()
    };
    addition.edges.entry("a/has/b".into()).or_default().columns = [("again".into(), column)].into();
    for failure in [Failure::Killed, Failure::DiskFull] {
        sweep(add, &addition, Some(old.path()), false, failure);
    }
}

#[test]
fn quantizing_survives_a_full_disk_or_a_kill_at_every_step() {
    let (inputs, old) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let mut graph = plain(40, &[(0, 1), (2, 1), (1, 30)]);
    graph.node_types[0].columns = vec![("x".into(), floats(40, 40))];
    graph.edge_types[0].columns = vec![("e".into(), floats(3, 4))];
    let mut whole = graph.save(inputs.path());
    whole.quantize = copies(&["x=float16"]);
    build(
        &whole,
        old.path(),
        &failing(Failure::Killed, u64::MAX, false).0,
    )
    .unwrap();
    let addition = Spec {
        quantize: copies(&["x=int4:only", "e=int8"]),
        ..Spec::default()
    };
    sweep(add, &addition, Some(old.path()), false, Failure::Killed);
    resumes_after(add, &addition, Some(old.path()), false, Failure::DiskFull);
    whole.quantize = copies(&["x=int4:only"]);
    sweep(build, &whole, None, false, Failure::Killed);
}

#[test]
fn a_migration_survives_a_full_disk_or_a_kill_at_every_step() {
    let old = crate::frozen::copy_of_store(1);
    let run: Run = |_, store, options| migrate(store, options);
    sweep(
        run,
        &Spec::default(),
        Some(old.path()),
        false,
        Failure::Killed,
    );
    // Publishing is most of its steps, and from there the work is kept on a full disk too.
    resumes_after(
        run,
        &Spec::default(),
        Some(old.path()),
        false,
        Failure::DiskFull,
    );
}

#[test]
fn work_left_by_a_killed_build_is_not_used_for_other_input() {
    let (inputs, store) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let first = plain(3, &[(0, 1)]).save(inputs.path());
    build(&first, store.path(), &failing(Failure::Killed, 45, false).0).unwrap_err();
    assert!(
        store
            .path()
            .join("partial.hop/scratch/receipt2-0.json")
            .exists()
    );
    let second = plain(3, &[(0, 2), (0, 2)]).save(inputs.path());
    build(
        &second,
        store.path(),
        &failing(Failure::Killed, u64::MAX, false).0,
    )
    .unwrap();
    assert_eq!(
        verify(store.path()).unwrap().edge_types[0]
            .adjacency
            .span(2)
            .degree,
        2
    );
}

#[test]
fn scratch_that_vanishes_is_an_error_and_never_a_wrong_store() {
    let (inputs, whole) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let (spec, (options, steps)) = (
        spec(inputs.path()),
        failing(Failure::Killed, u64::MAX, false),
    );
    build(&spec, whole.path(), &options).unwrap();
    (0..steps.load(Relaxed))
        .into_par_iter()
        .filter(|step| step % 3 == 0)
        .for_each(|step| {
            let store = TempDir::new().unwrap();
            build(
                &spec,
                store.path(),
                &failing(Failure::Killed, step, false).0,
            )
            .unwrap_err();
            let scratch = fs::read_dir(store.path().join("partial.hop/scratch"))
                .into_iter()
                .flatten();
            let mut files: Vec<_> = scratch
                .map(|entry| entry.unwrap().path())
                .filter(|path| !path.to_str().unwrap().contains("receipt"))
                .collect();
            files.sort();
            if !files.is_empty() {
                fs::remove_file(&files[step as usize % files.len()]).unwrap();
            }
            match build(&spec, store.path(), &options) {
                Ok(_) => assert_eq!(held(store.path()), held(whole.path()), "step {step}"),
                Err(error) => assert!(
                    held(store.path()).is_none_or(|left| Some(left) == held(whole.path())),
                    "{error}"
                ),
            }
        });
}

#[test]
fn a_killed_addition_does_not_replace_a_column_when_it_is_run_again() {
    let (inputs, store) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let mut spec = plain(3, &[(0, 1)]).save(inputs.path());
    build(&spec, store.path(), &Options::default()).unwrap();
    (spec.nodes[0].count, spec.edges) = (None, Default::default());
    for step in 0..25 {
        add(
            &spec,
            store.path(),
            &failing(Failure::Killed, step, false).0,
        )
        .unwrap_err();
        let again = add(
            &spec,
            store.path(),
            &failing(Failure::Killed, u64::MAX, false).0,
        );
        assert!(again.unwrap_err().to_string().contains("--overwrite"));
    }
}
