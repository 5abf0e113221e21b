//! `hopfeed info`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use arrow_flight::{Criteria, FlightInfo};
use hopfeed_bucket::{ObjectUrl, redact_urls};
use hopfeed_engine::{describe, describe_manifest};
use hopfeed_proto::GraphInfo;
use hopfeed_store::Store;

use super::cache::remote_store;
use super::remote::AccessFlags;
use super::{Outcome, graph_name, summary};

const LIST_FLIGHTS: &str = "/arrow.flight.protocol.FlightService/ListFlights";

/// Show the types, columns, splits and degrees of a store, or of a server's graphs
#[derive(Debug, clap::Args)]
pub struct Info {
    /// A store's folder or URL, grpc://HOST:PORT or grpc+tls://HOST:PORT
    #[arg(value_name = "STORE|URI")]
    place: PathBuf,
    /// Print one line of JSON for each graph
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    access: AccessFlags,
}

impl Info {
    pub fn run(self) -> Outcome {
        let is_server = |place: &&str| {
            (place.split_once("://")).is_some_and(|(scheme, _)| !ObjectUrl::is_scheme(scheme))
        };
        let graphs = match self.place.to_str().filter(is_server) {
            Some(uri) => {
                of_server(uri, &self.access).map_err(|error| redact_urls(&error.to_string()))?
            }
            None => vec![of_store(&self.place)?],
        };
        for graph in &graphs {
            if self.json {
                writeln!(io::stdout(), "{}", serde_json::to_string(graph)?)?;
            } else {
                summary::print(graph)?;
            }
        }
        Ok(())
    }
}

pub(super) fn of_store(folder: &Path) -> Outcome<GraphInfo> {
    if let Some(remote) = remote_store(folder)? {
        return Ok(describe_manifest(remote.url.name(), &remote.manifest()?));
    }
    Ok(describe(
        &graph_name(folder),
        &Store::open_unchecked(folder)?,
    ))
}

fn of_server(uri: &str, access: &AccessFlags) -> Outcome<Vec<GraphInfo>> {
    let flights: Vec<FlightInfo> = access.call(uri, LIST_FLIGHTS, Criteria::default())?;
    let graphs = (flights.iter()).map(|flight| serde_json::from_slice(&flight.app_metadata));
    Ok(graphs.collect::<Result<_, _>>()?)
}
