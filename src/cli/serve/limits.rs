//! The flags of `hopfeed serve` that bound its work.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use hopfeed_engine::machine::{GivenBounds, MemoryLimits, is_in_memory};
use hopfeed_engine::pipeline::Settings;
use hopfeed_engine::sample::MAX_EDGE_LIMIT;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Limits")]
pub struct LimitFlags {
    /// Workers that sample and gather [default: one a core, as far as the memory goes]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// For all requests together [default: a quarter of what the process may use]
    #[arg(long, value_name = "SIZE", value_parser = memory)]
    memory: Option<u64>,
    /// For the indexes of masks, weights and stored links, and for columns that clients supply
    /// [default: an eighth of what the process may use, and at most 2GiB]
    #[arg(long, value_name = "SIZE", value_parser = memory)]
    index_memory: Option<u64>,
    /// For jobs' writable tables [default: a quarter of what the process may use]
    #[arg(long, value_name = "SIZE", value_parser = memory_or_none)]
    table_memory: Option<u64>,
    /// For tables and kept means that do not fit their memory [default: the temporary folder]
    #[arg(long, value_name = "FOLDER", value_parser = folder)]
    scratch: Option<PathBuf>,
    /// The most to keep in --scratch [default: 64GiB, or less where it counts as memory]
    #[arg(long, value_name = "SIZE", value_parser = memory_or_none)]
    scratch_size: Option<u64>,
    /// Drop a table that no request has named for this long, or for less if its job says so
    #[arg(long, value_name = "TIME", default_value = shown(Settings::default().max_lease),
          value_parser = time)]
    max_lease: Duration,
    /// Flight calls at once, queued ones included
    #[arg(long, value_name = "N", default_value_t = Settings::default().max_calls,
          value_parser = clap::value_parser!(u64).range(1..=1 << 20))]
    max_calls: u64,
    /// The part of --memory and of --max-calls that one client may hold
    #[arg(long, value_name = "SHARE", default_value_t = Settings::default().client_share,
          value_parser = share)]
    client_share: f64,
    /// Refuse a batch with more edges
    #[arg(long, value_name = "N", default_value_t = Settings::default().max_batch_edges,
          value_parser = clap::value_parser!(u64).range(..=MAX_EDGE_LIMIT))]
    max_batch_edges: u64,
    /// Refuse a batch with more nodes
    #[arg(long, value_name = "N", default_value_t = Settings::default().max_batch_nodes)]
    max_batch_nodes: u64,
    /// Tell a request that has waited this long for memory to ask again
    #[arg(long, value_name = "TIME", default_value = shown(Settings::default().queue_timeout),
          value_parser = time)]
    queue_timeout: Duration,
    /// Abort a stream whose client has taken no chunk for this long
    #[arg(long, value_name = "TIME", default_value = shown(Settings::default().stall_timeout),
          value_parser = time)]
    stall_timeout: Duration,
    /// The size of a stream's messages; batches do not depend on it
    #[arg(long, value_name = "N", default_value_t = Settings::default().chunk_bytes as u32,
          value_parser = clap::value_parser!(u32).range(64..=64 << 20))]
    chunk_bytes: u32,
}

impl LimitFlags {
    pub fn settings(&self, limits: MemoryLimits, hot_rows: u64) -> Settings {
        let scratch = (self.scratch.clone()).unwrap_or(Settings::default().scratch);
        let given = GivenBounds {
            requests: self.memory,
            indexes: self.index_memory,
            tables: self.table_memory,
            scratch: self.scratch_size,
            hot_rows,
            is_scratch_in_memory: is_in_memory(&scratch),
        };
        let usual = given.settings(limits);
        Settings {
            threads: self.threads.unwrap_or(usual.threads),
            chunk_bytes: self.chunk_bytes as usize,
            max_batch_edges: self.max_batch_edges,
            max_batch_nodes: self.max_batch_nodes,
            scratch,
            max_lease: self.max_lease,
            max_calls: self.max_calls,
            client_share: self.client_share,
            queue_timeout: self.queue_timeout,
            stall_timeout: self.stall_timeout,
            ..usual
        }
    }
}

fn memory(text: &str) -> Result<u64, String> {
    match text.parse::<ByteSize>()?.as_u64() {
        bytes if bytes < 1 << 20 => Err("the least is 1MiB; give a unit, as in 8GiB".into()),
        bytes => Ok(bytes.min(i64::MAX as u64)),
    }
}

pub fn memory_or_none(text: &str) -> Result<u64, String> {
    match text.parse::<ByteSize>()?.as_u64() {
        0 => Ok(0),
        _ => memory(text),
    }
}

fn folder(text: &str) -> Result<PathBuf, String> {
    let tried = tempfile::tempfile_in(text).map(|_| text.into());
    tried.map_err(|cause| format!("no file can be made there: {cause}"))
}

fn share(text: &str) -> Result<f64, &'static str> {
    (text
        .parse()
        .ok()
        .filter(|&share| share > 0.0 && share <= 1.0))
    .ok_or("a share is above 0 and at most 1, as in 0.25")
}

pub fn time(text: &str) -> Result<Duration, &'static str> {
    let sensible = Duration::from_millis(1)..=Duration::from_secs(365 * 24 * 3600);
    (humantime::parse_duration(text)
        .ok()
        .filter(|time| sensible.contains(time)))
    .ok_or("a time has a unit, as in 30s or 500ms, and is from 1ms to a year")
}

fn shown(time: Duration) -> &'static str {
    humantime::format_duration(time).to_string().leak()
}
