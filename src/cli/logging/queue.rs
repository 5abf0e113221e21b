//! Writes lines to standard error, and never fails.
//!
//! A server leaves the writing to a thread, so that no request waits for a slow reader. Lines that
//! do not fit its queue, or that standard error refuses, are lost and counted.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use hopfeed_store::locked;
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

const MOST_QUEUED_BYTES: usize = 1 << 20;
/// How long a warning or an error waits to be written, since the process may end right after it.
const URGENT_PATIENCE: Duration = Duration::from_millis(100);
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

pub static LOG: LogQueue = LogQueue {
    state: Mutex::new(State {
        has_thread: false,
        lines: VecDeque::new(),
        bytes: 0,
        lost: 0,
        is_behind: false,
    }),
    filled: Condvar::new(),
    emptied: Condvar::new(),
};

pub struct LogQueue {
    state: Mutex<State>,
    filled: Condvar,
    emptied: Condvar,
}

struct State {
    has_thread: bool,
    lines: VecDeque<Vec<u8>>,
    /// This includes the line that is being written.
    bytes: usize,
    lost: u64,
    /// Once a line has waited in vain, no other waits until the queue has been empty.
    is_behind: bool,
}

impl LogQueue {
    pub fn start(&'static self) -> io::Result<()> {
        let writer = std::thread::Builder::new().name("log".into());
        writer.spawn(|| self.write_lines())?;
        locked(&self.state).has_thread = true;
        Ok(())
    }

    pub fn flush(&self) {
        self.wait_until_empty(FLUSH_PATIENCE);
    }

    fn wait_until_empty(&self, patience: Duration) {
        let state = locked(&self.state);
        let waited = (self.emptied).wait_timeout_while(state, patience, |state| state.bytes > 0);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.is_behind = state.bytes > 0;
    }

    pub fn write(&self, line: &[u8], is_urgent: bool) {
        let mut state = locked(&self.state);
        if !state.has_thread {
            let _ = io::stderr().write_all(line);
            return;
        }
        if state.bytes >= MOST_QUEUED_BYTES {
            state.lost += 1;
            return;
        }
        state.bytes += line.len();
        state.lines.push_back(line.into());
        let should_wait = is_urgent && !state.is_behind;
        drop(state);
        self.filled.notify_one();
        if should_wait {
            self.wait_until_empty(URGENT_PATIENCE);
        }
    }

    fn write_lines(&self) {
        loop {
            let line = self.next_line();
            let is_written = io::stderr().write_all(&line).is_ok();
            let mut state = locked(&self.state);
            state.bytes -= line.len();
            state.lost += u64::from(!is_written);
            if state.bytes > 0 {
                continue;
            }
            let lost = if is_written { state.lost } else { 0 };
            state.lost -= lost;
            // The warning below must not wait, since only this thread can write it.
            state.is_behind = lost > 0;
            drop(state);
            self.emptied.notify_all();
            if lost > 0 {
                tracing::warn!(lines = lost, "the log has lost lines");
            }
        }
    }

    fn next_line(&self) -> Vec<u8> {
        let mut state = locked(&self.state);
        loop {
            if let Some(line) = state.lines.pop_front() {
                return line;
            }
            state = (self.filled.wait(state)).unwrap_or_else(PoisonError::into_inner);
        }
    }
}

/// The subscriber hands over each event in one write.
pub struct Entry {
    queue: &'static LogQueue,
    is_urgent: bool,
}

impl Write for Entry {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.queue.write(line, self.is_urgent);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl MakeWriter<'_> for &'static LogQueue {
    type Writer = Entry;

    fn make_writer(&self) -> Entry {
        Entry {
            queue: self,
            is_urgent: false,
        }
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Entry {
        Entry {
            queue: self,
            is_urgent: *event.level() <= Level::WARN,
        }
    }
}
