//! Runs stages of independent tasks over a scratch folder.
//!
//! A task reads files that earlier stages wrote, writes files or ranges of its own, and leaves a
//! **receipt** with its small result. Only then is what it consumed deleted. Tasks share no memory
//! and write the same bytes whenever they run, so one may run again, or on another machine. The
//! code between stages depends on receipts alone, so a build resumes by running from the top.

mod budget;
mod disk;
mod exchange;
mod folder;
mod progress;
mod row_files;
mod streams;

use std::cell::{Cell, RefCell};
use std::fs;
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use budget::{Budget, Ranges, SMALLEST_HELD_MEMORY};
pub use disk::{Disk, Fault};
pub use exchange::{Asker, Exchange, Replies};
pub use folder::{Folder, published_name};
use progress::Progress;
pub use progress::even_share;
pub use row_files::{RowFiles, RowWriter};
pub use streams::{Cursor, Sink, read_at, written_bytes};

use super::{BuildError, Result};

pub struct Work {
    pub disk: Disk,
    pub budget: Budget,
    pub store: PathBuf,
    pub scratch: PathBuf,
    /// Holds the files of the store until they are published.
    pub drafts: PathBuf,
    stages_begun: AtomicUsize,
}

/// What a stage does, and what its tasks' sizes count.
pub type Title = (&'static str, &'static str);

type Receipts<Receipt> =
    std::iter::Map<std::vec::IntoIter<PathBuf>, fn(PathBuf) -> Result<Receipt>>;

fn read_receipt<Receipt: DeserializeOwned>(path: PathBuf) -> Result<Receipt> {
    let json = fs::read(&path).map_err(BuildError::reading(&path))?;
    serde_json::from_slice(&json).map_err(|_| BuildError::ScratchLost)
}

impl Work {
    pub fn new(folder: &Folder, budget: Budget) -> Self {
        Self {
            disk: folder.disk.clone(),
            budget,
            store: folder.path.clone(),
            scratch: folder.scratch.clone(),
            drafts: folder.drafts(),
            stages_begun: AtomicUsize::new(0),
        }
    }

    /// Runs each task that has no receipt yet. Each comes with its size, for showing progress.
    pub fn stage<Job: Sync, Receipt: Serialize + DeserializeOwned>(
        &self,
        title: Title,
        jobs: &[(Job, u64)],
        run: impl Fn(&Task, &Job) -> Result<Receipt> + Sync,
    ) -> Result<Vec<Receipt>> {
        self.lazy_stage(title, jobs, run)?.collect()
    }

    /// The same, but each receipt is read only when it is asked for.
    pub fn lazy_stage<Job: Sync, Receipt: Serialize + DeserializeOwned>(
        &self,
        (title, unit): Title,
        jobs: &[(Job, u64)],
        run: impl Fn(&Task, &Job) -> Result<Receipt> + Sync,
    ) -> Result<Receipts<Receipt>> {
        let stage = self.stages_begun.fetch_add(1, Relaxed);
        let path = |index: usize| self.scratch.join(format!("receipt{stage}-{index}.json"));
        let open: Vec<usize> = (0..jobs.len())
            .filter(|&index| !path(index).exists())
            .collect();
        let total = open.iter().map(|&index| jobs[index].1).sum();
        let progress = Progress::start(title, unit, total);
        let (next, first_failed) = (AtomicUsize::new(0), AtomicUsize::new(usize::MAX));
        let attempt = |index: usize, deleter: &Sender<PathBuf>| {
            let task = Task {
                work: self,
                budget: self.budget,
                index,
                progress: &progress,
                first_failed: &first_failed,
                unreported: Cell::new(jobs[index].1),
                consumed: RefCell::default(),
            };
            task.advance(0)?;
            let receipt = run(&task, &jobs[index].0)?;
            let json = serde_json::to_vec(&receipt).expect("a receipt is plain data");
            self.disk.replace(&path(index), &json)?;
            progress.advance(task.unreported.get());
            (task.consumed.take().into_iter()).for_each(|file| _ = deleter.send(file));
            Ok(())
        };
        let worker = |deleter: Sender<PathBuf>| {
            let mut indices = std::iter::from_fn(|| open.get(next.fetch_add(1, Relaxed)));
            let failure = indices.find_map(|&index| Some((index, attempt(index, &deleter).err()?)));
            failure.inspect(|(index, _)| _ = first_failed.fetch_min(*index, Relaxed))
        };
        let failures: Vec<(usize, BuildError)> = std::thread::scope(|scope| {
            let (deleter, consumed) = mpsc::channel();
            let deleters = std::iter::repeat_n(deleter, self.budget.threads.min(open.len()));
            let workers: Vec<_> = deleters
                .map(|deleter| scope.spawn(|| worker(deleter)))
                .collect();
            // Deleting can wait for the disk, which no worker should.
            let deleted = consumed
                .into_iter()
                .try_for_each(|file| self.disk.remove(&file));
            let ended = workers.into_iter().map(|worker| worker.join());
            let failures =
                ended.filter_map(|ended| ended.unwrap_or_else(|panic| resume_unwind(panic)));
            failures
                .chain(deleted.err().map(|error| (usize::MAX, error)))
                .collect()
        });
        // The earliest failure is reported, so a bad file gives the same message on every run.
        if let Some((_, error)) = failures.into_iter().min_by_key(|(index, _)| *index) {
            return Err(error);
        }
        if total > 0 {
            progress.finish();
        }
        let paths: Vec<PathBuf> = (0..jobs.len()).map(path).collect();
        Ok(paths.into_iter().map(read_receipt))
    }

    /// A stage of one short task.
    pub fn once<Receipt: Serialize + DeserializeOwned>(
        &self,
        run: impl Fn(&Task) -> Result<Receipt> + Sync,
    ) -> Result<Receipt> {
        let mut receipts = self.stage(("", ""), &[((), 0)], |task, ()| run(task))?;
        Ok(receipts.remove(0))
    }
}

pub struct Task<'a> {
    pub work: &'a Work,
    pub budget: Budget,
    index: usize,
    progress: &'a Progress,
    first_failed: &'a AtomicUsize,
    unreported: Cell<u64>,
    consumed: RefCell<Vec<PathBuf>>,
}

impl<'a> Task<'a> {
    /// Reports progress, and fails if an earlier task of the stage has.
    pub fn advance(&self, amount: u64) -> Result<()> {
        let amount = amount.min(self.unreported.get());
        self.unreported.set(self.unreported.get() - amount);
        self.progress.advance(amount);
        match self.first_failed.load(Relaxed) < self.index {
            true => Err(BuildError::Abandoned),
            false => Ok(()),
        }
    }

    pub fn scratch(&self, name: &str) -> PathBuf {
        self.work.scratch.join(name)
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

    /// Has a file deleted once this task has its receipt.
    pub fn consume(&self, path: PathBuf) -> PathBuf {
        self.consumed.borrow_mut().push(path.clone());
        path
    }
}
