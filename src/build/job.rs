//! A build from its start to its end: claims the folder, surveys, runs the stages, publishes.

use std::fmt::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;

use super::input::{self, Table, in_archive};
use super::plan::{Addition, Draft, Goal, Plan};
use super::spec::Spec;
use super::stages::{self, Space};
use super::work::{Budget, Disk, Fault, Folder, SMALLEST_HELD_MEMORY, Work};
use super::{BuildError, Result};
use crate::store::Store;
use crate::store::digest::checksum;
use crate::store::manifest::Manifest;

/// Scratch is not synced, so it can be trusted only while the machine has not restarted.
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// How to build. Only `partitions` changes the store.
#[derive(Clone)]
pub struct Options {
    pub partitions: usize,
    pub memory: u64,
    /// By default one a core, as far as the memory goes.
    pub threads: Option<NonZeroUsize>,
    /// By default, scratch files lie within the store's folder.
    pub scratch: Option<PathBuf>,
    /// Whether a build may replace a store, and an addition a column.
    pub overwrite: bool,
    pub check_disk: bool,
    /// For tests of failures.
    pub fault: Option<Fault>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            partitions: 1,
            memory: 2_000_000_000,
            threads: None,
            scratch: None,
            overwrite: false,
            check_disk: true,
            fault: None,
        }
    }
}

impl Options {
    fn budget(&self, reader_bytes: u64) -> Budget {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let affordable = (self.memory / SMALLEST_HELD_MEMORY).max(1) as usize;
        let threads = self.threads.map_or(cores.min(affordable), usize::from);
        // The program itself takes some.
        Budget::new(
            self.memory - (self.memory / 4).min(16 << 20),
            threads,
            reader_bytes,
        )
    }

    fn check_space(&self, work: &Work, space: Space) -> Result<()> {
        work.once(|_| {
            if self.check_disk {
                space.check(work)
            } else {
                Ok(())
            }
        })
    }
}

/// Writes the graph of a spec to the folder `store`.
pub fn build(spec: &Spec, store: &Path, options: &Options) -> Result<()> {
    Plan::check_spec(spec)?;
    run(spec, store, options, Goal::Build, |work, draft, tables| {
        let plan = Plan::new(spec, draft, tables, work.budget, options.partitions)?;
        options.check_space(work, Space::of(&plan))?;
        stages::build_graph(work, &plan, options.partitions)
    })
}

/// Adds the columns and splits of a spec to the store in the folder `store`.
pub fn add(spec: &Spec, store: &Path, options: &Options) -> Result<()> {
    Addition::check_spec(spec)?;
    Store::open(store)?;
    run(spec, store, options, Goal::Add, |work, draft, tables| {
        let old = Store::open(store)?;
        let addition = Addition::new(spec, draft, tables, work.budget, (store, &old))?;
        // Only once, since a resumed addition may find its own columns published.
        work.once(|_| addition.check_names(&old, options.overwrite))?;
        options.check_space(work, stages::space_to_add(&addition, &old.manifest))?;
        stages::add_columns(work, &addition, &old.manifest)
    })
}

fn run(
    spec: &Spec,
    store: &Path,
    options: &Options,
    goal: Goal,
    stages: impl FnOnce(&Work, &Draft, Vec<Table>) -> Result<Manifest>,
) -> Result<()> {
    let draft = Draft::new(spec, goal)?;
    let fingerprint = fingerprint(spec, &draft, options, goal)?;
    let folder = Folder::lock(
        store,
        options.scratch.as_deref(),
        Disk(options.fault.clone()),
    )?;
    if folder.was_published_by(&fingerprint) && Store::open(store).is_ok() {
        return folder.clear();
    }
    let is_resumed = folder.was_left_by(&fingerprint);
    if is_resumed {
        tracing::info!("going on with the build that was stopped here");
    } else {
        folder.check(options.overwrite || goal == Goal::Add)?;
    }
    if options.memory < SMALLEST_HELD_MEMORY {
        tracing::warn!("the program and its readers need some 40 MB, however small --memory is");
    }

    let attempt = || {
        if !is_resumed {
            folder.begin(&fingerprint)?;
        }
        let mut work = Work::new(&folder, options.budget(0));
        let budget_for = |held: u64| options.budget(held);
        let tables = input::survey(&mut work, &draft.requests, &draft.parts, budget_for)?;
        let held = input::most_held(&tables);
        if held > options.memory.max(SMALLEST_HELD_MEMORY) / 4 * 3 {
            tracing::warn!(
                "decoding the input's pages or record batches takes about {}, however small --memory is",
                ByteSize(held).display().si()
            );
        }
        stages(&work, &draft, tables)
    };
    // The error that ended the build is the one to report, not a failure to tidy up.
    let manifest = attempt().inspect_err(|_| _ = folder.clear())?;
    // From here on the work is kept on failure, since running again has little left to do.
    folder.publish(&manifest)?;
    folder.clear()
}

/// Is the same only for a run that would write the same scratch files.
fn fingerprint(spec: &Spec, draft: &Draft, options: &Options, goal: Goal) -> Result<String> {
    let boot = std::fs::read_to_string(BOOT_ID).unwrap_or_else(|_| std::process::id().to_string());
    let (partitions, overwrite, budget) =
        (options.partitions, options.overwrite, options.budget(0));
    let version = env!("CARGO_PKG_VERSION");
    let mut text =
        format!("{version} {boot} {goal:?} {spec:?} {partitions} {overwrite} {budget:?}");
    for part in draft.parts.iter().flatten() {
        let path = in_archive(&part.path).map_or(&*part.path, |(archive, _)| archive);
        let facts = path
            .metadata()
            .and_then(|file| Ok((path.canonicalize()?, file.len(), file.modified()?)));
        let _ = write!(text, " {:?}", facts.map_err(BuildError::reading(path))?);
    }
    Ok(checksum(text.as_bytes()))
}
