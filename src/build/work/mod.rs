//! Runs stages of independent tasks over a scratch folder.
//!
//! A task reads files that earlier stages wrote, writes files or ranges of its own, and leaves a
//! **commit marker** with its small output. Only then is what it consumed deleted. Tasks share no
//! memory and write the same bytes whenever they run, so one may run again, or on another machine.
//! The code between stages depends on the markers alone, so a build resumes by running from the top.
//!
//! A process runs the tasks itself, or is a `driver` that hands them to a `worker` by `orders`.

mod budget;
mod disk;
mod driver;
mod exchange;
mod folder;
mod orders;
mod progress;
mod row_files;
mod streams;
mod worker;

use std::cell::{Cell, RefCell};
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};

pub use budget::{Budget, Ranges, Resources, SMALLEST_HELD_MEMORY};
pub use disk::{Disk, Fault};
pub use driver::{Dispatch, Driver, Report, Round, group_tasks};
pub use exchange::{Asker, Exchange, Replies};
pub use folder::{Folder, INPUTS, Paths};
use hopfeed_store::manifest::FileEntry;
pub use hopfeed_store::published_name;
use hopfeed_store::stem_of;
pub use orders::{Orders, stands};
use progress::Progress;
pub use progress::even_share;
pub use row_files::{RowFiles, RowWriter};
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use streams::{Cursor, Sink, read_at, written_bytes};
pub use worker::Worker;

use super::{BuildError, Result};

pub enum Role {
    /// Runs as many tasks at once as this allows.
    Alone(Resources),
    Driver(Driver),
    Worker(Worker),
}

pub struct Work {
    pub disk: Disk,
    pub budget: Budget,
    pub store: PathBuf,
    pub scratch: PathBuf,
    /// Holds the files of the store until they are published.
    pub drafts: PathBuf,
    /// What the tasks are cut for.
    resources: Resources,
    role: Role,
    stages_begun: AtomicUsize,
    notes_taken: AtomicUsize,
}

/// What a stage does, and what its tasks' sizes count.
pub type Title = (&'static str, &'static str);

/// A stage while it runs.
struct Stage {
    number: usize,
    title: &'static str,
    tasks: usize,
    progress: Progress,
    first_failed: AtomicUsize,
}

fn marker_path(scratch: &Path, stage: usize, task: usize) -> PathBuf {
    scratch.join(format!("receipt{stage}-{task}.json"))
}

impl Work {
    pub fn new(paths: Paths, disk: Disk, resources: Resources, role: Role) -> Self {
        Self {
            disk,
            budget: Budget::new(resources, 0),
            store: paths.store,
            scratch: paths.scratch,
            drafts: paths.drafts,
            resources,
            role,
            stages_begun: AtomicUsize::new(0),
            notes_taken: AtomicUsize::new(0),
        }
    }

    /// Sets the budget of all that follows, for tasks whose readers hold so much.
    pub fn make_room_for_readers(&mut self, bytes: u64) {
        self.budget = Budget::new(self.resources, bytes);
    }

    /// Whether this process only follows a plan that a driver has made and checked.
    pub fn is_replay(&self) -> bool {
        matches!(self.role, Role::Worker(_))
    }

    /// What came of a worker's assignment, if the replay got to it.
    pub fn into_report(self) -> Option<Report> {
        match self.role {
            Role::Worker(worker) => worker.report.into_inner(),
            _ => None,
        }
    }

    /// Learns something from files between stages. A driver notes it, so that workers need not.
    pub fn learn<Fact: Serialize + DeserializeOwned>(
        &self,
        learn: impl FnOnce() -> Result<Fact>,
    ) -> Result<Fact> {
        let index = self.notes_taken.fetch_add(1, Relaxed);
        match &self.role {
            Role::Alone(_) => learn(),
            Role::Driver(driver) => {
                let fact = learn()?;
                orders::write(&self.disk, &driver.orders.note(index), &fact)?;
                Ok(fact)
            }
            Role::Worker(worker) => orders::read(&worker.orders.note(index)),
        }
    }

    /// Deletes a file between stages.
    pub fn discard(&self, path: &Path) -> Result<()> {
        match self.is_replay() {
            true => Ok(()),
            false => self.disk.remove(path),
        }
    }

    /// Where a file of the next manifest is until then: among the drafts, or else in the store.
    pub fn locate(&self, file: &FileEntry) -> Result<PathBuf> {
        if let Some(draft) = stem_of(&file.path).map(|stem| self.drafts.join(stem))
            && stands(&draft).map_err(BuildError::reading(&draft))?
        {
            return Ok(draft);
        }
        Ok(self.store.join(&file.path))
    }

    fn is_committed(&self, stage: usize, task: usize) -> bool {
        marker_path(&self.scratch, stage, task).exists()
    }

    /// Runs each task that has no commit marker yet. Each comes with its size, for showing progress.
    pub fn stage<Args: Sync, Output: Serialize + DeserializeOwned + 'static>(
        &self,
        title: Title,
        tasks: &[(Args, u64)],
        run: impl Fn(&Task, &Args) -> Result<Output> + Sync,
    ) -> Result<Vec<Output>> {
        let outputs = self.lazy_stage(title, tasks, run)?;
        match tasks {
            [] => Ok(Vec::new()),
            _ => self.learn(|| outputs.collect()),
        }
    }

    /// The same, but each marker is read only when it is asked for.
    pub fn lazy_stage<Args: Sync, Output: Serialize + DeserializeOwned + 'static>(
        &self,
        (title, unit): Title,
        tasks: &[(Args, u64)],
        run: impl Fn(&Task, &Args) -> Result<Output> + Sync,
    ) -> Result<Box<dyn Iterator<Item = Result<Output>>>> {
        let (number, scratch) = (
            self.stages_begun.fetch_add(1, Relaxed),
            self.scratch.clone(),
        );
        let open: Vec<(usize, u64)> = (tasks.iter().map(|(_, size)| *size).enumerate())
            .filter(|&(index, _)| !self.is_replay() && !self.is_committed(number, index))
            .collect();
        let total = open.iter().map(|(_, size)| size).sum();
        let stage = Stage {
            number,
            title,
            tasks: tasks.len(),
            progress: Progress::start(title, unit, total),
            first_failed: AtomicUsize::new(usize::MAX),
        };
        let attempt = |index: usize| {
            let task = Task {
                work: self,
                budget: self.budget,
                index,
                stage: &stage,
                unreported: Cell::new(tasks[index].1),
                consumed: RefCell::default(),
            };
            task.advance(0)?;
            let output = run(&task, &tasks[index].0)?;
            orders::write(&self.disk, &marker_path(&scratch, number, index), &output)?;
            stage.progress.advance(task.unreported.get());
            Ok(task.consumed.take())
        };
        match &self.role {
            Role::Alone(resources) => {
                self.run_here(&stage, &open, resources.threads_for(self.budget), attempt)?;
            }
            // Tasks without a size are too short to send away.
            Role::Driver(_) if total == 0 => self.run_here(&stage, &open, 1, attempt)?,
            Role::Driver(driver) => driver.run(self, &stage, &open)?,
            Role::Worker(worker) if worker.assignment.stage == number => {
                return Err(worker.run(self, tasks.len(), attempt));
            }
            Role::Worker(_) => {}
        }
        if total > 0 {
            stage.progress.finish();
        }
        let read = move |index: usize| orders::read(&marker_path(&scratch, number, index));
        Ok(Box::new((0..tasks.len()).map(read)))
    }

    /// `attempt` runs a task, and returns what it consumed.
    fn run_here(
        &self,
        stage: &Stage,
        open: &[(usize, u64)],
        threads: usize,
        attempt: impl Fn(usize) -> Result<Vec<PathBuf>> + Sync,
    ) -> Result<()> {
        let next = AtomicUsize::new(0);
        let thread = |deleter: Sender<PathBuf>| {
            while let Some(&(index, _)) = open.get(next.fetch_add(1, Relaxed)) {
                match attempt(index) {
                    Ok(consumed) => consumed.into_iter().for_each(|file| _ = deleter.send(file)),
                    Err(error) => {
                        stage.first_failed.fetch_min(index, Relaxed);
                        return Some((index, error));
                    }
                }
            }
            None
        };
        let failures: Vec<(usize, BuildError)> = std::thread::scope(|scope| {
            let (deleter, consumed) = mpsc::channel();
            let threads: Vec<_> = std::iter::repeat_n(deleter, threads.min(open.len()))
                .map(|deleter| scope.spawn(|| thread(deleter)))
                .collect();
            // Deleting can wait for the disk, which no task should.
            let deleted = consumed
                .into_iter()
                .try_for_each(|file| self.disk.remove(&file));
            let ended = threads.into_iter().map(|thread| thread.join());
            let failures =
                ended.filter_map(|ended| ended.unwrap_or_else(|panic| resume_unwind(panic)));
            failures
                .chain(deleted.err().map(|error| (usize::MAX, error)))
                .collect()
        });
        // The earliest failure is reported, so a bad file gives the same message on every run.
        let earliest = failures.into_iter().min_by_key(|(index, _)| *index);
        earliest.map_or(Ok(()), |(_, error)| Err(error))
    }

    /// A stage of one short task.
    pub fn once<Output: Serialize + DeserializeOwned + 'static>(
        &self,
        run: impl Fn(&Task) -> Result<Output> + Sync,
    ) -> Result<Output> {
        let mut outputs = self.stage(("", ""), &[((), 0)], |task, ()| run(task))?;
        Ok(outputs.remove(0))
    }
}

pub struct Task<'a> {
    pub work: &'a Work,
    pub budget: Budget,
    index: usize,
    stage: &'a Stage,
    unreported: Cell<u64>,
    consumed: RefCell<Vec<PathBuf>>,
}

impl<'a> Task<'a> {
    /// Reports progress, and fails if an earlier task of the stage has.
    pub fn advance(&self, amount: u64) -> Result<()> {
        let amount = amount.min(self.unreported.get());
        self.unreported.set(self.unreported.get() - amount);
        self.stage.progress.advance(amount);
        match self.stage.first_failed.load(Relaxed) < self.index {
            true => Err(BuildError::Abandoned),
            false => Ok(()),
        }
    }

    pub fn scratch(&self, name: &str) -> PathBuf {
        self.work.scratch.join(name)
    }

    /// A file that this task reads back and deletes, which no other attempt at it may share.
    pub fn temporary(&self, name: &str) -> PathBuf {
        self.scratch(&self.work.disk.own_name(name))
    }

    pub fn sink(&self, path: PathBuf, offset: u64, capacity: usize) -> Sink<'a> {
        Sink::new(&self.work.disk, path, offset, capacity)
    }

    /// A new scratch file for each of `count` parts. `sharers` such sets are open at once.
    pub fn sinks(
        &self,
        count: usize,
        sharers: usize,
        name: impl Fn(usize) -> String,
    ) -> Vec<Sink<'a>> {
        let capacity = self.budget.scratch_buffer(count * sharers);
        let sink = |part: usize| self.sink(self.scratch(&name(part)), 0, capacity);
        (0..count).map(sink).collect()
    }

    /// Has a file deleted once this task has its commit marker.
    pub fn consume(&self, path: PathBuf) -> PathBuf {
        self.consumed.borrow_mut().push(path.clone());
        path
    }
}
