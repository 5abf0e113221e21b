//! A build from its start to its end: claims the folder, infers the schema, runs the stages, and
//! publishes.

use std::collections::HashSet;
use std::fmt::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use hopfeed_bucket::{ObjectUrl, refuse_url};
use hopfeed_store::digest::checksum;
use hopfeed_store::manifest::Manifest;
use hopfeed_store::versions::{Change, History};
use hopfeed_store::{FileWatch, Store, verify_unmigrated};

use super::assignment::{self, Brief};
use super::change;
use super::input::{self, InputTable};
use super::plan::{Addition, Draft, Goal, Plan};
use super::remote::{self, Site};
use super::spec::Spec;
use super::stages;
use super::work::{
    Disk, Dispatch, Driver, Fault, Folder, Orders, Resources, Role, SMALLEST_HELD_MEMORY, Work,
};
use super::{BuildError, Result};

/// Processes that share the build's folders, and call [`run_assignment`](super::run_assignment).
#[derive(Clone)]
pub struct Workers {
    /// How many run at once, which says how finely the work is cut.
    pub count: NonZeroUsize,
    pub dispatch: Dispatch,
}

/// How to build. Only `partitions` changes the store.
#[derive(Clone)]
pub struct Options {
    pub partitions: usize,
    pub memory: u64,
    /// By default one a core, as far as the memory goes.
    pub threads: Option<NonZeroUsize>,
    /// By default, scratch files lie within the store's folder.
    pub scratch: Option<PathBuf>,
    /// Where a store in a bucket is built, if not in the usual cache.
    pub cache_dir: Option<PathBuf>,
    /// Whether a build may replace a store, and an addition a column.
    pub overwrite: bool,
    pub check_disk: bool,
    /// An addition fails unless the store still has types or node columns with these digests.
    pub made_from: Vec<String>,
    /// Who runs the tasks of a build in place of threads. Each then has `memory` to itself.
    pub workers: Option<Workers>,
    /// For tests of failures.
    pub fault: Option<Fault>,
    /// For tests, which cannot afford the four billion edges that call for 64-bit ids.
    pub wide_edge_ids: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            partitions: 1,
            memory: 2_000_000_000,
            threads: None,
            scratch: None,
            cache_dir: None,
            overwrite: false,
            check_disk: true,
            made_from: Vec::new(),
            workers: None,
            fault: None,
            wide_edge_ids: false,
        }
    }
}

impl Options {
    /// The most that one task can have. The program itself takes some.
    fn usable_memory(&self) -> u64 {
        self.memory - (self.memory / 4).min(16 << 20)
    }

    pub(crate) fn resources(&self) -> Resources {
        let memory = self.usable_memory();
        if let Some(workers) = &self.workers {
            let threads = workers.count.get();
            let memory = memory.saturating_mul(threads as u64);
            return Resources { memory, threads };
        }
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let affordable = (self.memory / SMALLEST_HELD_MEMORY).max(1) as usize;
        let threads = self.threads.map_or(cores.min(affordable), usize::from);
        Resources { memory, threads }
    }

    pub(crate) fn disk(&self) -> Disk {
        match self.workers {
            Some(_) => Disk::shared(self.fault.clone(), None),
            None => Disk::local(self.fault.clone()),
        }
    }
}

/// Paths in the spec start at its own folder.
pub fn read_spec(path: &Path) -> Result<Spec> {
    let local = || std::fs::read_to_string(path).map_err(BuildError::reading(path));
    remote::parse_spec(path, remote::fetch_spec(path)?.map_or_else(local, Ok)?)
}

/// Writes the graph of a spec to `store`, which is a folder or a URL. Returns lines that say how its
/// tables were read.
pub fn build(spec: &Spec, store: &Path, options: &Options) -> Result<Vec<String>> {
    Plan::check_spec(spec)?;
    run(spec, store, options, Goal::Build, |work, draft, tables| {
        let mut plan = Plan::new(spec, draft, tables, work.budget, options.partitions)?;
        (plan.inputs.iter_mut()).for_each(|input| input.has_wide_ids = options.wide_edge_ids);
        let manifest = stages::build_graph(work, &plan, options.partitions, options.check_disk)?;
        let schema = Some(draft.schema(spec, &plan.tables));
        Ok(Manifest {
            schema,
            heterogeneous: spec.heterogeneous,
            ..manifest
        })
    })
}

/// Adds the columns, splits and quantized copies of a spec to `store`.
pub fn add(spec: &Spec, store: &Path, options: &Options) -> Result<Vec<String>> {
    if options.workers.is_some() {
        return Err(BuildError::invalid("workers cannot add columns"));
    }
    Addition::check_spec(spec)?;
    if !ObjectUrl::is_url(store) {
        Store::open_unchecked(store)?;
    }
    // New columns go into the partitions' files, which then need all rows.
    if !change::read_manifest(store)?.segments.is_empty() {
        tracing::info!("compacting first, since rows have been appended");
        change::compact(store, None, options)?;
    }
    let spec = &spec.without_stored_columns();
    run(spec, store, options, Goal::Add, |work, draft, tables| {
        let old = remote::open_to_add(spec, store, &work.store)?;
        if !old.segments.is_empty() {
            return Err(BuildError::invalid(
                "rows were appended meanwhile; run the command again",
            ));
        }
        let addition = Addition::new(spec, draft, tables, work.budget, (&work.store, &old))?;
        // Only once, since a resumed addition may find its own columns published.
        let copies = work.once(|_| {
            check_unchanged(&old.manifest, &options.made_from)?;
            addition.check_columns(spec, &old, options.overwrite)
        })?;
        let space = stages::space_to_add(&addition, &old.manifest).with_copies(&copies);
        space.check(work, options.check_disk)?;
        let manifest = stages::add_columns(work, &addition, &old.manifest)
            .and_then(|manifest| stages::quantize(work, manifest, &copies));
        // The new checksums must not vouch for what was made of damaged bytes.
        old.check_unchanged()?;
        let mut manifest = manifest?;
        // A resumed addition may find its own columns published.
        if (&manifest.node_types, &manifest.edge_types)
            != (&old.manifest.node_types, &old.manifest.edge_types)
        {
            draft.add_to_schema(spec, &old.manifest, &mut manifest);
            let change = Change {
                command: "add".into(),
                ..Change::default()
            };
            change::follow(work, &mut manifest, &old.manifest, change)?;
        }
        Ok(manifest)
    })
}

fn check_unchanged(manifest: &Manifest, digests: &[String]) -> Result<()> {
    let columns = || manifest.node_types.iter().flat_map(|nodes| &nodes.columns);
    let mut known = HashSet::<_>::from_iter(columns().map(|column| column.digest.clone()));
    known.extend(manifest.node_types.iter().map(|nodes| nodes.digest()));
    known.extend(manifest.edge_types.iter().map(|edges| edges.digest.clone()));
    match digests.iter().all(|digest| known.contains(digest)) {
        true => Ok(()),
        false => Err(BuildError::invalid(
            "what the new columns were made from has changed meanwhile; make them again",
        )),
    }
}

/// Fails unless a build could write to `store`.
pub fn check_place(store: &Path, options: &Options) -> Result<()> {
    let site = Site::claim(&Spec::default(), store, options, Goal::Build)?;
    let checked = match site.is_in_bucket() {
        true => Ok(()),
        false => {
            Folder::lock(store, None, options.disk()).and_then(|of| of.check(options.overwrite))
        }
    };
    site.close(checked.map(|()| Vec::new())).map(drop)
}

/// Moves the store in the folder `finished` to `store`, as a build would have put it there.
pub fn publish(finished: &Path, store: &Path, options: &Options) -> Result<Vec<String>> {
    let manifest = Manifest::clone(&Store::open_unchecked(finished)?.manifest);
    // It stands for the spec, so that only this store's publication is resumed.
    let spec = Spec {
        fetched_text: Some(checksum(&manifest.to_json())),
        ..Spec::default()
    };
    run(&spec, store, options, Goal::Build, |work, _, _| {
        for file in manifest.files() {
            let (from, draft) = (file.path_in(finished)?, work.drafts.join(&file.path));
            (std::fs::rename(&from, &draft).or_else(|_| std::fs::copy(&from, &draft).map(drop)))
                .map_err(BuildError::writing(&draft))?;
            work.disk.sync(&draft)?;
            work.disk.rename(&draft, &work.store.join(&file.path))?;
        }
        Ok(manifest)
    })
}

/// Brings the store in the folder `store` to the current format.
pub fn migrate(store: &Path, options: &Options) -> Result<Vec<String>> {
    refuse_url(
        store,
        "only a folder can be migrated; copy the store to one, and then back",
    )?;
    Manifest::read_unmigrated(store)?;
    run(
        &Spec::default(),
        store,
        options,
        Goal::Migrate,
        |work, _, _| {
            let old = Manifest::read_unmigrated(store)?;
            stages::space_to_migrate(&old).check(work, options.check_disk)?;
            // The new checksums must not vouch for damaged bytes.
            verify_unmigrated(store, &old)?;
            let ((), watch) = FileWatch::start(store, &Vec::from_iter(old.files()), || Ok(()))?;
            let manifest = stages::migrate_edges(work, &old);
            watch.check()?;
            manifest
        },
    )
}

fn run(
    spec: &Spec,
    store: &Path,
    options: &Options,
    goal: Goal,
    stages: impl FnOnce(&Work, &Draft, Vec<InputTable>) -> Result<Manifest>,
) -> Result<Vec<String>> {
    let mut site = Site::claim(spec, store, options, goal)?;
    let outcome = run_at(spec, &mut site, options, goal, stages);
    site.close(outcome)
}

fn run_at(
    spec: &Spec,
    site: &mut Site,
    options: &Options,
    goal: Goal,
    stages: impl FnOnce(&Work, &Draft, Vec<InputTable>) -> Result<Manifest>,
) -> Result<Vec<String>> {
    let mut draft = Draft::new(&site.fetch_inputs(spec, options)?, goal)?;
    let fingerprint = fingerprint(spec, &draft, options, goal)?;
    site.prepare(spec, &fingerprint)?;
    let (store, is_in_bucket) = (&site.folder, site.is_in_bucket());
    let folder = Folder::lock(store, options.scratch.as_deref(), options.disk())?;
    if folder.was_published_by(&fingerprint)
        && (is_in_bucket || Store::open_unchecked(store).is_ok())
    {
        site.upload(options)
            .map_err(|error| tidy_up(&folder, None, error))?;
        return folder.clear().map(|()| Vec::new());
    }
    let resumed = folder.resume(&fingerprint, options.usable_memory())?;
    match resumed {
        Some(_) => tracing::info!("going on with the build that was stopped here"),
        // The bucket has been checked, and the folder only stands in for it.
        None if is_in_bucket => {}
        None => folder.check(options.overwrite || goal != Goal::Build)?,
    }
    if options.memory < SMALLEST_HELD_MEMORY {
        tracing::warn!("the program and its readers need some 40 MB, however small --memory is");
    }

    let (resources, mut orders) = (resumed.unwrap_or(options.resources()), None);
    let next_version = site.next_version();
    let attempt = || {
        if resumed.is_none() {
            folder.begin(&fingerprint, resources)?;
        }
        let role = match &options.workers {
            None => Role::Alone(options.resources()),
            Some(workers) => {
                for part in draft.parts.iter_mut().flatten() {
                    part.stamp = Some(part.read_stamp()?);
                }
                let brief = Brief {
                    digest: assignment::digest(spec),
                    spec_text: spec.fetched_text.clone(),
                    paths: folder.paths(),
                    partitions: options.partitions,
                    resources,
                    parts: draft.parts.clone(),
                };
                Role::Driver(Driver {
                    orders: orders.insert(Orders::begin(&folder, &brief)?).clone(),
                    workers: workers.count.get(),
                    dispatch: workers.dispatch.clone(),
                })
            }
        };
        let mut work = Work::new(folder.paths(), folder.disk.clone(), resources, role);
        let tables = input::infer_schemas(&mut work, &draft.requests, &draft.parts)?;
        let held = input::most_held(&tables);
        if held > options.memory.max(SMALLEST_HELD_MEMORY) / 4 * 3 {
            tracing::warn!(
                "decoding the input's pages or record batches takes about {}, however small --memory is",
                ByteSize(held).display().si()
            );
        }
        let read = draft.describe(&tables);
        let mut manifest = stages(&work, &draft, tables)?;
        if goal == Goal::Build {
            // Only once, since a resumed build may find its own manifest published.
            manifest.version = work.once(|_| Ok(next_version))?;
            (manifest.change, manifest.history) = (Change::default(), History::default());
        }
        Ok((manifest, read))
    };
    let attempted = attempt();
    let give_up = |error| tidy_up(&folder, orders.as_ref(), error);
    let (manifest, read) = attempted.map_err(give_up)?;
    site.check_inputs().map_err(give_up)?;
    // From here on the work is kept on failure, since running again has little left to do.
    folder.publish(&manifest, &HashSet::new())?;
    site.upload(options).map_err(give_up)?;
    folder.clear().map(|()| read)
}

/// Returns the error that ended the build, and never a failure to tidy up.
fn tidy_up(folder: &Folder, orders: Option<&Orders>, error: BuildError) -> BuildError {
    // The folder's lock does not reach other machines, so a run there may own the work now.
    if orders.is_some_and(|orders| !orders.stand()) {
        return BuildError::Displaced;
    }
    let paths = folder.paths();
    let may_pass = match &error {
        BuildError::Bucket(cause) => cause.may_pass(),
        _ => orders.is_some() && error.may_pass([&paths.scratch, &paths.drafts]),
    };
    _ = match may_pass {
        true => folder.withdraw_orders(),
        false => folder.clear(),
    };
    error
}

/// Is the same only for a run that, with the same resources, would write the same scratch files.
fn fingerprint(spec: &Spec, draft: &Draft, options: &Options, goal: Goal) -> Result<String> {
    let (digest, partitions, overwrite) = (
        assignment::digest(spec),
        options.partitions,
        options.overwrite,
    );
    let mut text = format!("{digest} {goal:?} {partitions} {overwrite}");
    for part in draft.parts.iter().flatten() {
        let path = part.file();
        let facts = path
            .metadata()
            .and_then(|file| Ok((path.canonicalize()?, file.len(), file.modified()?)));
        let _ = write!(text, " {:?}", facts.map_err(BuildError::reading(path))?);
    }
    Ok(checksum(text.as_bytes()))
}
