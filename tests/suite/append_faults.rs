//! An append, a compaction or a removal that stops at any step leaves the old version or the new one.

use std::fs;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use hopfeed_build::{Append, BuildError, Options, compact, remove};
use hopfeed_store::manifest::Manifest;
use hopfeed_store::{Store, verify};
use rayon::prelude::*;
use tempfile::TempDir;

use crate::faults::{Failure, failing};
use crate::graphs::{self, Random, plain};
use crate::growing::{Growing, append_tables};

/// After two appends, of which the first is compacted.
fn grown_store() -> (Growing, TempDir) {
    let pairs = Vec::from_iter((0..300).map(|edge| (edge * 7 % 40, edge * edge % 40)));
    let (random, store) = (&mut Random::new(3), TempDir::new().unwrap());
    let mut graph = graphs::with_rule_columns(plain(40, &pairs), random);
    graph.node_types[0].ids = Some((0..40).map(|node| format!("n{node}")).collect());
    let grown = Growing::in_stages(graph, random, 4);
    grown.after(0).write(store.path(), 2);
    grown.append(store.path(), 1);
    compact(store.path(), None, &Options::default()).unwrap();
    grown.append(store.path(), 2);
    (grown, store)
}

/// Each version's files must be whole. The time of an append is left out.
fn held(store: &Path) -> Manifest {
    let mut manifest = Manifest::clone(&verify(store).unwrap().manifest);
    for version in manifest.versions() {
        Store::open_version(store, Some(version)).unwrap();
    }
    manifest.change.time = None;
    manifest
}

fn sweep(old: &Path, change: impl Fn(&Path, &Options) -> Result<(), BuildError> + Sync) {
    let run = |store: &Path, failure, allowed| {
        let (options, changes) = failing(failure, allowed, false);
        let outcome = change(
            store,
            &Options {
                memory: 4 << 20,
                ..options
            },
        );
        (outcome, changes.load(Relaxed))
    };
    let copy = || {
        let folder = TempDir::new().unwrap();
        for file in fs::read_dir(old).unwrap().flatten() {
            fs::hard_link(file.path(), folder.path().join(file.file_name())).unwrap();
        }
        folder
    };
    let whole = copy();
    let (outcome, steps) = run(whole.path(), Failure::Killed, u64::MAX);
    outcome.unwrap();
    let (old, new) = (held(old), held(whole.path()));
    assert!(steps > 8 && old != new);
    for failure in [Failure::Killed, Failure::DiskFull] {
        (0..steps).into_par_iter().for_each(|step| {
            let store = copy();
            // An error means that nothing has changed, so that the caller may try again.
            if let (Err(error), _) = run(store.path(), failure, step) {
                assert!(error.to_string().contains("cannot write"), "{error}");
                assert_eq!(held(store.path()), old, "step {step}");
                run(store.path(), failure, u64::MAX).0.unwrap();
            }
            assert_eq!(held(store.path()), new, "step {step}");
            let last = compact(store.path(), Some(1), &Options::default()).unwrap();
            let left = fs::read_dir(store.path()).unwrap().count();
            assert_eq!(left, last.files().count() + 1, "step {step}");
        });
    }
}

#[test]
fn an_append_survives_a_kill_or_a_full_disk_at_every_step() {
    let (grown, old) = grown_store();
    sweep(old.path(), |store, options| {
        append_tables(store, &grown.tables(3), Append::default(), options).map(drop)
    });
}

#[test]
fn a_compaction_survives_a_kill_or_a_full_disk_at_every_step() {
    sweep(grown_store().1.path(), |store, options| {
        compact(store, Some(2), options).map(drop)
    });
}

#[test]
fn a_removal_survives_a_kill_or_a_full_disk_at_every_step() {
    sweep(grown_store().1.path(), |store, options| {
        remove(store, &["x".into()], options).map(drop)
    });
}
