//! The command line, one file for each subcommand.

mod add;
mod build;
mod build_flags;
mod health;
mod info;
mod remote;
mod serve;
mod summary;
mod verify;

use std::io::{self, IsTerminal};
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Samples graph neighbourhoods and streams them to trainers over Arrow Flight.
#[derive(Debug, Parser)]
#[command(name = "hopfeed", version)]
enum Command {
    Build(Box<build::Build>),
    Add(Box<add::Add>),
    Info(info::Info),
    Verify(verify::Verify),
    Serve(serve::Serve),
    Health(health::Health),
}

pub fn main() -> ExitCode {
    let command = Command::parse();
    let filter = EnvFilter::builder()
        .with_default_directive(LevelFilter::INFO.into())
        .with_env_var("HOPFEED_LOG")
        .from_env_lossy();
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        .init();

    let outcome = match command {
        Command::Build(build) => build.run(),
        Command::Add(add) => add.run(),
        Command::Info(info) => info.run(),
        Command::Verify(verify) => verify.run(),
        Command::Serve(serve) => serve.run(),
        Command::Health(health) => health.run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// A graph is named after its store's folder.
fn graph_name(store: &Path) -> String {
    let absolute = std::path::absolute(store).unwrap_or_else(|_| store.to_owned());
    let name = absolute.file_name().unwrap_or("graph".as_ref());
    name.to_string_lossy().into_owned()
}
