//! `hopfeed bench`.

use std::io::{self, Write};
use std::num::NonZeroU64;
use std::time::Duration;

use hopfeed_client::{File, Location, Settings};
use hopfeed_proto::Request;

use super::Outcome;
use super::remote::AccessFlags;
use super::serve::time;
use crate::bench::{self, Load, Servers, Shape, Wanted};

/// Ask servers for batches as trainers would, check them, and report the speed
#[derive(Debug, clap::Args)]
pub struct Bench {
    /// Replicas that hold the same graph: grpc://HOST:PORT or grpc+tls://HOST:PORT
    #[arg(value_name = "URI", required = true, value_delimiter = ',')]
    uris: Vec<String>,
    /// Each has its own connections, and asks for one batch at a time
    #[arg(long, value_name = "N", default_value_t = 2,
          value_parser = clap::value_parser!(u16).range(1..))]
    clients: u16,
    /// How long to start new batches; Ctrl-C reports sooner
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = time)]
    duration: Duration,
    /// How many different batches to cycle over
    #[arg(long, value_name = "N", default_value = "64")]
    batches: NonZeroU64,
    /// Fail if one batch makes no progress for this long, with all its retries
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = time)]
    timeout: Duration,
    /// A server counts as frozen if it takes longer to give a sign of life
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = time)]
    ping_timeout: Duration,
    /// Also print each batch's digest, to compare with another run's
    #[arg(long)]
    digests: bool,
    /// Print the report, with the digests, as one line of JSON
    #[arg(long)]
    json: bool,

    /// Needed if the servers hold several
    #[arg(long, value_name = "NAME", help_heading = "Batches")]
    graph: Option<String>,
    #[command(flatten)]
    shape: Shape,
    /// In place of the flags above: a request with "sample", as JSON or the path of a file
    #[arg(
        long,
        value_name = "JSON|FILE",
        conflicts_with = "Shape",
        help_heading = "Batches"
    )]
    request: Option<String>,
    #[command(flatten)]
    access: AccessFlags,
}

fn parse_request(given: &str) -> Outcome<Request> {
    let json = match given.trim_start().starts_with('{') {
        true => given.to_owned(),
        false => File::new("--request", given).text()?,
    };
    Ok(serde_json::from_str(&json).map_err(|cause| format!("--request is malformed: {cause}"))?)
}

impl Bench {
    pub fn run(self) -> Outcome {
        let locations = Location::parse_all(&self.uris.join(","))?;
        let name = format!("bench-{}", std::process::id());
        let servers = Servers {
            access: self.access.access(&locations[0])?,
            settings: Settings::new(self.timeout, self.ping_timeout, name),
            locations,
        };
        let wanted = match &self.request {
            Some(given) => Wanted::Request(Box::new(parse_request(given)?)),
            None => Wanted::Shape(self.shape),
        };
        let load = Load {
            clients: self.clients.into(),
            duration: self.duration,
            batches: self.batches.get(),
        };
        let report = bench::run(servers, self.graph, wanted, load)?;

        let out = &mut io::stdout().lock();
        if self.json {
            writeln!(out, "{}", serde_json::to_string(&report)?)?;
        } else {
            report.print(out, self.digests)?;
        }
        match report.error {
            Some(error) => Err(error.into()),
            None => Ok(()),
        }
    }
}
