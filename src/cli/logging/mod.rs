//! Logs, which go to standard error. `HOPFEED_LOG` filters them.

mod queue;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{self, IsTerminal};
use std::panic::{self, PanicHookInfo};

use queue::LOG;
use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    /// An object a line
    Json,
}

impl LogFormat {
    pub fn start(self) {
        let wanted = std::env::var("HOPFEED_LOG")
            .ok()
            .filter(|text| !text.is_empty());
        // An unknown word counts as a module's name, and by itself would silence all the rest.
        let wanted = wanted.as_deref().unwrap_or("info");
        // reqwest logs whole URLs, with the signatures of Azure and the passwords of proxies.
        let filter = EnvFilter::new(format!("warn,{wanted},reqwest=off"));
        let logs = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_writer(&LOG)
            .with_target(false);
        match self {
            Self::Text => logs.with_ansi(io::stderr().is_terminal()).init(),
            Self::Json => {
                logs.json().flatten_event(true).with_span_list(false).init();
                panic::set_hook(Box::new(log_panic));
            }
        }
    }

    pub fn report_failure(self, error: &dyn std::error::Error) {
        match self {
            Self::Text => LOG.write(format!("error: {error}\n").as_bytes(), false),
            Self::Json => tracing::error!("{error}"),
        }
        flush();
    }
}

/// From now on, lines are dropped rather than wait for a reader. Call [`flush`] before exiting.
pub fn never_block() -> io::Result<()> {
    LOG.start()?;
    panic::set_hook(Box::new(log_panic));
    Ok(())
}

/// Waits for the queued lines, unless nobody reads them.
pub fn flush() {
    LOG.flush();
}

fn log_panic(panic: &PanicHookInfo) {
    let backtrace = Backtrace::capture();
    match backtrace.status() {
        BacktraceStatus::Captured => tracing::error!("{panic}\n{backtrace}"),
        _ => tracing::error!("{panic}"),
    }
}
