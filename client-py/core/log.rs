//! Keeps the core's log lines until a Python thread collects them.

use std::fmt::{Debug, Write};
use std::sync::Mutex;

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

/// Further lines are dropped while nobody collects them.
const MOST_LINES: usize = 1024;
/// In a forked child, the lock may be held by a thread that is not there.
const LOCK_TRIES: usize = 1000;

/// Each line has its level as Python numbers them.
static LINES: Mutex<Vec<(u8, String)>> = Mutex::new(Vec::new());

struct Collector;

pub fn start() {
    let _already_started = tracing::subscriber::set_global_default(Collector);
}

#[pyfunction]
pub fn take_log() -> Vec<(u8, String)> {
    LINES
        .try_lock()
        .map(|mut lines| std::mem::take(&mut *lines))
        .unwrap_or_default()
}

impl Subscriber for Collector {
    fn enabled(&self, about: &Metadata) -> bool {
        about.is_event() && *about.level() <= Level::INFO && about.target().starts_with("hopfeed")
    }

    fn event(&self, event: &Event) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(line, "{value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        let level = match *event.metadata().level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            _ => 20,
        };
        let try_lock = |_| {
            LINES
                .try_lock()
                .inspect_err(|_| std::thread::yield_now())
                .ok()
        };
        if let Some(mut lines) = (0..LOCK_TRIES)
            .find_map(try_lock)
            .filter(|lines| lines.len() < MOST_LINES)
        {
            lines.push((level, line));
        }
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
