//! A build whose tasks are run by assignment gives the local store, whatever befalls its workers.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use hopfeed_build::spec::Spec;
use hopfeed_build::{BuildError, Fault, Options, Report, Round, Workers, build, run_assignment};
use rayon::prelude::*;
use tempfile::TempDir;

use crate::graphs::{Random, plain};
use crate::layouts::{all_layouts, graph_of};
use crate::quantized_copies::{copies, floats};

const SPEC: &str = "
nodes.a = { file = 'a.csv', time = 't', split = { train = 'train.csv' } }
nodes.b = {}
edges.'a/near/a' = { file = 'near/', self_loops = 'add', columns.w = 'w' }
edges.'a/has/b' = { file = 'near/0.csv', coalesce = true, header = true }
";

/// Goes through every stage: listed and occurring ids, a hub that is merged, times and keyed rows.
fn write_inputs(folder: &Path, weight: u32) -> Spec {
    let write = |name: &str, header: &str, rows: &mut dyn Iterator<Item = String>| {
        let lines: Vec<String> = [header.into()].into_iter().chain(rows).collect();
        fs::write(folder.join(name), lines.join("\n")).unwrap();
    };
    fs::create_dir_all(folder.join("near")).unwrap();
    let mut nodes = (0..20).map(|node| format!("n{node},{}", node % 3));
    write("a.csv", "id,t", &mut nodes);
    write(
        "train.csv",
        "id",
        &mut ["n4", "n2"].map(String::from).into_iter(),
    );
    for part in 0..3 {
        let mut edges = (200 * part..200 * (part + 1)).map(|edge| {
            let target = if edge % 8 == 0 { edge % 20 } else { 3 };
            format!("n{},n{target},{}", edge * 7 % 20, edge * weight)
        });
        write(&format!("near/{part}.csv"), "src,dst,w", &mut edges);
    }
    write("graph.toml", SPEC, &mut std::iter::empty());
    hopfeed_build::read_spec(&folder.join("graph.toml")).unwrap()
}

/// In memory where that is possible, since workers sync all that they write.
fn temporary_folder() -> TempDir {
    (TempDir::new_in("/dev/shm").or_else(|_| TempDir::new())).unwrap()
}

fn local() -> Options {
    Options {
        partitions: 2,
        ..Options::default()
    }
}

/// `run` is given each assignment in turn. It interrupts the build by returning nothing.
fn delegated(run: impl Fn(&Path) -> Option<Report> + Send + Sync + 'static) -> Options {
    let dispatch = move |round: Round| -> Box<dyn Iterator<Item = Report>> {
        let reports: Vec<_> = round.assignments.iter().map_while(|one| run(one)).collect();
        Box::new(reports.into_iter())
    };
    Options {
        memory: 24_000,
        workers: Some(Workers {
            count: 1.try_into().unwrap(),
            dispatch: Arc::new(dispatch),
        }),
        ..local()
    }
}

fn plainly(spec: &Spec) -> impl Fn(&Path) -> Option<Report> + Clone + Send + Sync + use<> {
    let spec = spec.clone();
    move |assignment| Some(run_assignment(&spec, assignment, None).unwrap())
}

fn files_of(store: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let file = |entry: fs::DirEntry| (entry.file_name().into(), fs::read(entry.path()).unwrap());
    fs::read_dir(store).unwrap().flatten().map(file).collect()
}

fn built(spec: &Spec, options: &Options) -> BTreeMap<PathBuf, Vec<u8>> {
    let store = temporary_folder();
    build(spec, store.path(), options).unwrap();
    files_of(store.path())
}

#[test]
fn workers_write_the_same_quantized_copies() {
    let inputs = temporary_folder();
    let mut graph = plain(300, &[(0, 1), (2, 1), (1, 299)]);
    graph.node_types[0].columns = vec![("x".into(), floats(300, 40))];
    graph.edge_types[0].columns = vec![("e".into(), floats(3, 4))];
    let mut spec = graph.save(inputs.path());
    spec.quantize = copies(&["x=int4", "x=int8", "e=int4:only"]);
    assert!(built(&spec, &delegated(plainly(&spec))) == built(&spec, &local()));
}

#[test]
fn workers_write_the_same_frames() {
    let inputs = temporary_folder();
    let spec = crate::frames::small_spec(inputs.path());
    assert!(built(&spec, &delegated(plainly(&spec))) == built(&spec, &local()));
}

#[test]
fn workers_write_the_same_files_in_each_layout() {
    let inputs = temporary_folder();
    let graph = graph_of(&Vec::from_iter(all_layouts()), 300, &mut Random::new(0));
    let spec = graph.save(inputs.path());
    assert!(built(&spec, &delegated(plainly(&spec))) == built(&spec, &local()));
}

/// Does something just before an attempt's change of this number.
fn at_change(number: u64, act: impl Fn() -> io::Result<()> + Send + Sync + 'static) -> Fault {
    let changes = AtomicU64::new(0);
    Arc::new(move || match changes.fetch_add(1, Relaxed) == number {
        true => act(),
        false => Ok(()),
    })
}

/// Builds once for each number up to the most changes that an attempt makes, or for a sample.
fn sweep(run: impl Fn(&Spec, &Path, u64) -> Report + Copy + Send + Sync + 'static) {
    let inputs = temporary_folder();
    let spec = write_inputs(inputs.path(), 1);
    let (expected, most) = (built(&spec, &local()), Arc::new(AtomicU64::new(0)));
    let (own, seen) = (spec.clone(), most.clone());
    let counting = delegated(move |assignment| {
        let (changes, seen) = (AtomicU64::new(0), seen.clone());
        let count = move || {
            seen.fetch_max(changes.fetch_add(1, Relaxed), Relaxed);
            Ok(())
        };
        run_assignment(&own, assignment, Some(Arc::new(count))).ok()
    });
    assert!(built(&spec, &counting) == expected);
    let numbers = (0..=most.load(Relaxed)).into_par_iter();
    (numbers.filter(|number| *number < 24 || number % 7 == 0)).for_each(|number| {
        let own = spec.clone();
        let options = delegated(move |assignment| Some(run(&own, assignment, number)));
        assert!(built(&spec, &options) == expected, "change {number}");
    });
}

#[test]
fn an_attempt_may_fail_at_any_change() {
    sweep(|spec, assignment, number| {
        let fault = at_change(number, || Err(io::ErrorKind::TimedOut.into()));
        (run_assignment(spec, assignment, Some(fault))
            .or_else(|_| run_assignment(spec, assignment, None)))
        .unwrap()
    });
}

#[test]
fn an_attempt_may_be_overtaken_at_any_change() {
    sweep(|spec, assignment, number| {
        let (retry, same) = (plainly(spec), assignment.to_owned());
        let overtake = at_change(number, move || {
            assert_eq!(retry(&same), Some(Report::Done));
            Ok(())
        });
        run_assignment(spec, assignment, Some(overtake)).unwrap()
    });
}

#[test]
fn an_attempt_may_go_on_after_a_retry_that_failed_later() {
    sweep(|spec, assignment, number| {
        let (own, same) = (spec.clone(), assignment.to_owned());
        let overtake = at_change(number, move || {
            let fault = at_change(2 * number + 9, || Err(io::ErrorKind::TimedOut.into()));
            _ = run_assignment(&own, &same, Some(fault));
            Ok(())
        });
        run_assignment(spec, assignment, Some(overtake)).unwrap()
    });
}

#[test]
fn workers_of_a_stopped_build_cannot_write_into_the_next() {
    let (inputs, other, store) = (temporary_folder(), temporary_folder(), temporary_folder());
    let (first, second) = (
        write_inputs(inputs.path(), 1),
        write_inputs(other.path(), 5),
    );
    // Each assignment gets an attempt that stalls before its first write, and one that works.
    let stalled = Arc::new(Mutex::new(Vec::new()));
    let (own, list) = (first.clone(), stalled.clone());
    let stalling = delegated(move |assignment| {
        let ((arrive, arrived), (wake, woken)) = (mpsc::channel(), mpsc::channel::<()>());
        let (spec, same, woken) = (own.clone(), assignment.to_owned(), Mutex::new(woken));
        let stall = at_change(0, move || {
            arrive.send(()).unwrap();
            _ = woken.lock().unwrap().recv();
            Ok(())
        });
        let attempt = thread::spawn(move || _ = run_assignment(&spec, &same, Some(stall)));
        arrived.recv().unwrap();
        list.lock().unwrap().push((wake, attempt));
        plainly(&own)(assignment)
    });
    build(&first, store.path(), &stalling).unwrap();

    // Each wakes when the next build has just run the same tasks.
    stalled.lock().unwrap().reverse();
    let run = plainly(&second);
    let waking = delegated(move |assignment| {
        let report = run(assignment);
        let (wake, attempt) = stalled.lock().unwrap().pop().unwrap();
        drop(wake);
        attempt.join().unwrap();
        report
    });
    let options = Options {
        overwrite: true,
        ..waking
    };
    build(&second, store.path(), &options).unwrap();
    let [mut found, mut expected] = [files_of(store.path()), built(&second, &local())];
    // The manifests differ in the version's number.
    for files in [&mut found, &mut expected] {
        files.remove(Path::new("manifest.json"));
    }
    assert!(found == expected && hopfeed_store::verify(store.path()).is_ok());
}

#[test]
fn an_interrupted_build_goes_on_with_or_without_workers() {
    let inputs = temporary_folder();
    let spec = write_inputs(inputs.path(), 1);
    let expected = built(&spec, &local());
    let up_to = |most: u64| {
        let (run, count) = (plainly(&spec), Arc::new(AtomicU64::new(0)));
        let counter = count.clone();
        let limited = move |assignment: &Path| {
            (counter.fetch_add(1, Relaxed) < most).then(|| run(assignment).unwrap())
        };
        (delegated(limited), count)
    };
    let (options, all) = up_to(u64::MAX);
    built(&spec, &options);
    let all = all.load(Relaxed);
    (0..all).into_par_iter().for_each(|done| {
        let store = temporary_folder();
        let stop = build(&spec, store.path(), &up_to(done).0).unwrap_err();
        assert!(matches!(stop, BuildError::Interrupted), "{stop}");
        let (options, rest) = up_to(u64::MAX);
        let options = if done % 2 == 0 { options } else { local() };
        build(&spec, store.path(), &options).unwrap();
        // What is left of a stage is grouped anew.
        assert!(rest.load(Relaxed) < all - done + 4, "after {done}");
        assert!(files_of(store.path()) == expected, "after {done}");
    });
}

#[test]
fn a_replay_needs_no_commit_markers_and_no_other_parts() {
    let (inputs, store) = (temporary_folder(), temporary_folder());
    let spec = write_inputs(inputs.path(), 1);
    let (run, scratch) = (plainly(&spec), store.path().join("partial.hop/scratch"));
    let (parts, hidden) = (
        inputs.path().join("near/2.csv"),
        Arc::new(AtomicU64::new(0)),
    );
    let count = hidden.clone();
    let options = delegated(move |assignment| {
        let mut files = Vec::new();
        // From when the edges are counted, no task reads their files.
        if scratch.join("edges0-starts0").exists() || count.load(Relaxed) > 0 {
            let all = fs::read_dir(&scratch).unwrap().flatten();
            let markers = all.filter(|file| file.file_name().to_str().unwrap().contains("receipt"));
            files.extend(markers.map(|file| file.path()).chain([parts.clone()]));
            count.fetch_add(1, Relaxed);
        }
        let aside = |file: &PathBuf| file.with_extension("aside");
        (files.iter()).for_each(|file| fs::rename(file, aside(file)).unwrap());
        let report = run(assignment);
        (files.iter()).for_each(|file| fs::rename(aside(file), file).unwrap());
        report
    });
    build(&spec, store.path(), &options).unwrap();
    assert!(hidden.load(Relaxed) > 5);
    assert!(files_of(store.path()) == built(&spec, &local()));
}

#[test]
fn a_worker_refuses_another_spec_and_another_file() {
    let (inputs, store) = (temporary_folder(), temporary_folder());
    let spec = write_inputs(inputs.path(), 1);
    let (own, folder) = (spec.clone(), inputs.path().to_owned());
    let options = delegated(move |assignment| {
        let mut other = own.clone();
        other.edges[0].undirected = true;
        let refusal = run_assignment(&other, assignment, None).unwrap_err();
        assert!(refusal.to_string().contains("another spec"), "{refusal}");
        fs::write(folder.join("a.csv"), "id,t\nn0,1").unwrap();
        let refusal = run_assignment(&own, assignment, None)
            .unwrap_err()
            .to_string();
        assert!(refusal.contains("a.csv\" is not the file"), "{refusal}");
        None
    });
    let stop = build(&spec, store.path(), &options).unwrap_err();
    assert!(matches!(stop, BuildError::Interrupted), "{stop}");
}
