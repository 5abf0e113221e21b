//! Finds out whether a file has changed since it was checked.
//!
//! A stamp changes before a write begins, but looking at all stamps costs a call for each file.
//! inotify costs one call, but tells of a write only once it is done, and of none that goes through
//! a mapping or comes from another machine. So each look takes the events, the stamps of the files
//! that somebody has just opened, and a few more stamps in turn.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::checksums::{StampedFile, check_files};
use super::record::Record;
use super::stamp::FileStamp;
use super::system::{Event, Events};
use crate::StoreError;
use crate::locks::locked;
use crate::manifest::FileEntry;

/// One stamp is due this often, which takes under a hundredth of the time.
const PACE: Duration = Duration::from_micros(200);
const MOST_DUE: usize = 256;
/// For this long after a file is opened, each look takes its stamp.
const ATTENTION: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct FileWatch(Mutex<State>);

#[derive(Debug)]
struct State {
    folder: PathBuf,
    files: Vec<StampedFile>,
    /// Without them, each look takes all stamps.
    events: Option<Events>,
    opened: HashMap<usize, Instant>,
    /// The file that is checked next, and when the last one was.
    next_check: (usize, Instant),
    /// The files that only their checksums can clear.
    doubtful: BTreeSet<usize>,
    /// A file, and what is wrong with it. This is final even if the file is mended, since indexes
    /// may have been built from it meanwhile.
    damage: Option<(usize, String)>,
}

impl FileWatch {
    /// Checks the files, has `map` open them, and watches them from then on.
    pub fn start<T>(
        folder: &Path,
        entries: &[&FileEntry],
        map: impl FnOnce() -> Result<T, StoreError>,
    ) -> Result<(T, Self), StoreError> {
        // The process may change its working folder.
        let folder = std::path::absolute(folder).map_err(StoreError::reading(folder))?;
        let files = check_files(&folder, entries)?;
        let mapped = map()?;
        let events = Events::watch(files.iter().map(|file| &*file.path));
        if let Err(cause) = &events
            && cause.kind() != io::ErrorKind::Unsupported
        {
            tracing::warn!(
                "each batch will ask about every file of {folder:?}, since they cannot be watched: \
                 {cause}; raise fs.inotify.max_user_watches and fs.inotify.max_user_instances"
            );
        }
        let mut doubtful = BTreeSet::new();
        for (index, file) in files.iter().enumerate() {
            let now = FileStamp::from(
                file.path
                    .metadata()
                    .map_err(StoreError::reading(&file.path))?,
            );
            if now.identity != file.stamp.identity {
                return Err(file.damaged("it was replaced while it was being checked"));
            }
            doubtful.extend((now != file.stamp).then_some(index));
        }
        let watch = Self(Mutex::new(State {
            folder,
            files,
            events: events.ok(),
            opened: HashMap::new(),
            next_check: (0, Instant::now()),
            doubtful,
            damage: None,
        }));
        watch.check().map(|()| (mapped, watch))
    }

    /// Whether all that has been read so far is right. It never waits for a file to be read, and
    /// where it says no, only [`FileWatch::check`] can tell.
    pub fn is_unchanged(&self) -> bool {
        self.0.try_lock().is_ok_and(|mut state| {
            state.look();
            state.damage.is_none() && state.doubtful.is_empty()
        })
    }

    /// Fails unless all that has been read so far is right.
    pub fn check(&self) -> Result<(), StoreError> {
        let mut state = locked(&self.0);
        loop {
            state.look();
            if let Some((index, problem)) = &state.damage {
                return Err(state.files[*index].damaged(problem));
            }
            match state.doubtful.pop_first() {
                Some(index) => state.read_again(index),
                None => return Ok(()),
            }
        }
    }
}

impl State {
    fn look(&mut self) {
        if self.damage.is_some() {
            return;
        }
        let (now, count) = (Instant::now(), self.files.len());
        let Some(Ok(events)) = self.events.as_mut().map(Events::take) else {
            return (0..count).for_each(|index| self.compare_stamp(index));
        };
        for (index, event) in events {
            match event {
                Event::Opened => _ = self.opened.insert(index, now),
                Event::ClosedByWriter => _ = self.doubtful.insert(index),
                Event::Written => {
                    self.compare_stamp(index);
                    self.condemn(
                        index,
                        "it was written to or copied over while in use".into(),
                    );
                }
                Event::Unknown => {
                    if self
                        .stamp_now(index)
                        .is_some_and(|now| now != self.files[index].stamp)
                    {
                        self.doubtful.insert(index);
                    }
                }
            }
        }
        let (first, since) = self.next_check;
        let due = ((now - since).as_nanos() / PACE.as_nanos()) as usize;
        let due = due.min(MOST_DUE).min(count);
        if due > 0 {
            self.next_check = ((first + due) % count, now);
        }
        let opened = Vec::from_iter(self.opened.keys().copied());
        for index in (first..first + due)
            .map(|index| index % count)
            .chain(opened)
        {
            self.compare_stamp(index);
        }
        self.opened.retain(|_, &mut when| now - when < ATTENTION);
    }

    /// `None` if the file has been deleted or replaced, which leaves its mapping as it was.
    fn stamp_now(&self, index: usize) -> Option<FileStamp> {
        let file = &self.files[index];
        let now = FileStamp::from(file.path.metadata().ok()?);
        (now.identity == file.stamp.identity).then_some(now)
    }

    /// Ignores the time of the last change, which a new owner, mode or link moves too.
    fn compare_stamp(&mut self, index: usize) {
        let (then, Some(now)) = (self.files[index].stamp, self.stamp_now(index)) else {
            return;
        };
        if now.bytes != then.bytes {
            let (found, expected) = (now.bytes, then.bytes);
            let problem = format!(
                "it was truncated or copied over while in use, and had {found} bytes, not {expected}"
            );
            self.condemn(index, problem);
        } else if now.modified != then.modified {
            self.doubtful.insert(index);
        }
    }

    fn read_again(&mut self, index: usize) {
        self.compare_stamp(index);
        self.doubtful.remove(&index);
        if self.damage.is_some() {
            return;
        }
        let Some(now) = self.stamp_now(index) else {
            let problem = "it may have been written to while in use, and has been moved or \
                           deleted, so that it cannot be checked";
            return self.condemn(index, problem.into());
        };
        now.settle();
        self.files[index].stamp = now;
        let problem = match self.files[index].compare() {
            Ok(()) => return,
            Err(StoreError::Damaged { problem, .. }) => problem,
            Err(other) => other.to_string(),
        };
        self.condemn(index, format!("it was changed while in use, and {problem}"));
    }

    fn condemn(&mut self, index: usize, problem: String) {
        if self.damage.is_none() {
            Record::forget(&self.folder);
            self.damage = Some((index, problem));
        }
    }
}
