//! Logs, which go to standard error. `HOPFEED_LOG` filters them.

use std::io::{self, IsTerminal};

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
        let filter = EnvFilter::new(format!("warn,{}", wanted.as_deref().unwrap_or("info")));
        let logs = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_writer(io::stderr)
            .with_target(false);
        match self {
            Self::Text => logs.with_ansi(io::stderr().is_terminal()).init(),
            Self::Json => {
                logs.json().flatten_event(true).with_span_list(false).init();
                std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
            }
        }
    }

    pub fn report_failure(self, error: &dyn std::error::Error) {
        match self {
            Self::Text => eprintln!("error: {error}"),
            Self::Json => tracing::error!("{error}"),
        }
    }
}
