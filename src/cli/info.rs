//! `hopfeed info`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use arrow_flight::Criteria;
use arrow_flight::flight_service_client::FlightServiceClient;

use super::{Outcome, graph_name, remote, summary};
use crate::flight::proto::GraphInfo;
use crate::flight::{MAX_REQUEST_BYTES, describe};
use crate::store::Store;

/// Show the types, columns, splits and degrees of a store, or of a server's graphs
#[derive(Debug, clap::Args)]
pub struct Info {
    /// A store's folder, or grpc://HOST:PORT
    #[arg(value_name = "STORE|URI")]
    place: PathBuf,
    /// Print one line of JSON for each graph
    #[arg(long)]
    json: bool,
}

impl Info {
    pub fn run(self) -> Outcome {
        let graphs = match self.place.to_str().filter(|place| place.contains("://")) {
            Some(uri) => of_server(uri)?,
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
    Ok(describe(&graph_name(folder), &Store::open(folder)?))
}

fn of_server(uri: &str) -> Outcome<Vec<GraphInfo>> {
    remote::call(uri, async |channel| {
        let mut client =
            FlightServiceClient::new(channel).max_decoding_message_size(MAX_REQUEST_BYTES);
        let mut flights = client.list_flights(Criteria::default()).await?.into_inner();
        let mut graphs = Vec::new();
        while let Some(flight) = flights.message().await? {
            graphs.push(serde_json::from_slice(&flight.app_metadata)?);
        }
        Ok(graphs)
    })
}
