//! `hopfeed info`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use arrow_flight::Criteria;
use arrow_flight::flight_service_client::FlightServiceClient;

use super::{Outcome, graph_name, remote};
use crate::flight::proto::{ColumnInfo, GraphInfo};
use crate::flight::{MAX_REQUEST_BYTES, describe};
use crate::store::Store;

/// Show the types and columns of a store, or of a server's graphs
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
                print(graph)?;
            }
        }
        Ok(())
    }
}

fn of_store(folder: &Path) -> Outcome<GraphInfo> {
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

pub(super) fn print(graph: &GraphInfo) -> Outcome {
    let mut out = io::stdout().lock();
    writeln!(
        out,
        "{}: {:.1} MB, format {}, partitions {}",
        graph.name.escape_debug(),
        graph.bytes as f64 / 1e6,
        graph.format_version,
        graph.num_partitions
    )?;
    for nodes in &graph.node_types {
        writeln!(out, "  {}: {} nodes", nodes.name, nodes.num_nodes)?;
        print_columns(&mut out, &nodes.columns, nodes.num_nodes)?;
    }
    for edges in &graph.edge_types {
        writeln!(out, "  {}: {} edges", edges.name, edges.num_edges)?;
        print_columns(&mut out, &edges.columns, edges.num_edges)?;
    }
    Ok(())
}

fn print_columns(out: &mut impl Write, columns: &[ColumnInfo], rows: u64) -> io::Result<()> {
    for column in columns {
        let shape = [&[rows], &column.row_shape[..]].concat();
        let split = (column.split_size).map_or(String::new(), |size| format!(", {size} true"));
        let (name, dtype) = (&column.name, &column.dtype);
        writeln!(out, "    {name:<12} {dtype:<8} {shape:?}{split}")?;
    }
    Ok(())
}
