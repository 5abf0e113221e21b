//! The command line, one file for each subcommand.

mod add;
mod allocators;
mod append;
mod bench;
mod build;
mod build_flags;
mod build_workers;
mod bus_error;
mod cache;
mod cluster;
mod column_summary;
mod environment;
mod health;
mod info;
mod init;
mod logging;
mod migrate;
mod publish;
mod remote;
mod serve;
mod shard;
mod summary;
mod verify;
mod versions;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
pub use health::HEALTH_CHECK;
use hopfeed_bucket::redact_urls;
use hopfeed_store::graph_name;
use logging::LogFormat;
pub use remote::call;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Samples graph neighbourhoods and streams them to trainers over Arrow Flight.
#[derive(Debug, Parser)]
#[command(name = "hopfeed", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// How logs are written to standard error; HOPFEED_LOG filters them
    #[arg(long, global = true, value_enum, default_value_t = LogFormat::Text)]
    log_format: LogFormat,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    Init(init::Init),
    Build(Box<build::Build>),
    Add(Box<add::Add>),
    Append(Box<append::Append>),
    Cluster(cluster::Cluster),
    Compact(versions::Compact),
    Versions(versions::Versions),
    Remove(versions::Remove),
    Migrate(migrate::Migrate),
    Publish(publish::Publish),
    Info(info::Info),
    Verify(verify::Verify),
    Shard(shard::CopyShard),
    Serve(Box<serve::Serve>),
    Health(health::Health),
    Bench(Box<bench::Bench>),
}

/// Runs the command line that the process was given.
pub fn main() -> ExitCode {
    allocators::fit_to_limits();
    let matches = match environment::with_variables(Arguments::command()).try_get_matches() {
        Ok(matches) => matches,
        Err(error) => match redact_urls(&error.to_string()) {
            shown if shown == error.to_string() || !error.use_stderr() => error.exit(),
            shown => {
                let _ = io::stderr().write_all(shown.as_bytes());
                return ExitCode::from(error.exit_code() as u8);
            }
        },
    };
    let Arguments {
        command,
        log_format,
    } = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    log_format.start();
    if let Err(error) = bus_error::report_from_now_on(log_format) {
        log_format.report_failure(&error);
        return ExitCode::FAILURE;
    }

    let outcome = match command {
        Command::Init(init) => init.run(),
        Command::Build(build) => build.run(),
        Command::Add(add) => add.run(),
        Command::Append(append) => append.run(),
        Command::Cluster(cluster) => cluster.run(),
        Command::Compact(compact) => compact.run(),
        Command::Versions(versions) => versions.run(),
        Command::Remove(remove) => remove.run(),
        Command::Migrate(migrate) => migrate.run(),
        Command::Publish(publish) => publish.run(),
        Command::Info(info) => info.run(),
        Command::Verify(verify) => verify.run(),
        Command::Shard(shard) => shard.run(),
        Command::Serve(serve) => serve.run(),
        Command::Health(health) => health.run(),
        Command::Bench(bench) => bench.run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log_format.report_failure(&*error);
            ExitCode::FAILURE
        }
    }
}
