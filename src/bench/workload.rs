//! The fixed set of batches that a run asks for.

use std::num::NonZeroU64;

use futures::future::try_join_all;
use hopfeed_client::{CallOptions, Client};
use hopfeed_proto::request::Kind;
use hopfeed_proto::{
    self as proto, Action, ColumnInfo, GraphInfo, NodeTypeInfo, Request, SampleRequest,
};
use hopfeed_store::Dtype;
use serde::de::DeserializeOwned;

use super::Servers;

const USUAL_SPLIT: &str = "train_mask";

pub enum Wanted {
    Shape(Shape),
    Request(Box<Request>),
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Batches")]
pub struct Shape {
    /// The seeds' type [default: one with the split, or else the one with most in-edges]
    #[arg(long, value_name = "NAME")]
    node_type: Option<String>,
    /// The boolean column of the seeds [default: train_mask, or else all nodes]
    #[arg(long, value_name = "NAME")]
    split: Option<String>,
    /// Seeds in a batch
    #[arg(long, value_name = "N", default_value = "1024")]
    batch_size: NonZeroU64,
    /// In-edges to draw at each hop, from the seeds outward; -1 takes all
    #[arg(
        long,
        value_name = "N,N",
        default_value = "15,10,5",
        value_delimiter = ',',
        allow_hyphen_values = true
    )]
    fanout: Vec<i64>,
    /// The node columns to send [default: all]
    #[arg(long, value_name = "NAME,NAME", value_delimiter = ',')]
    node_columns: Option<Vec<String>>,
    /// Quantize the features, which are the columns whose rows are vectors of floats
    #[arg(long, value_name = "DTYPE", value_parser = ["float16", "bfloat16", "int8", "int4"])]
    transfer_dtype: Option<String>,
    /// Reduce the last hop's node features on the server
    #[arg(long, value_name = "HOW", value_parser = ["mean", "sum"])]
    aggregate: Option<String>,
}

pub(super) struct Workload {
    /// Of the first batch. It pins the graph, and names its columns.
    pub request: Request,
    batches_per_epoch: u64,
}

impl Workload {
    /// Every replica has to answer, and to hold what the first one holds. Each builds its indexes
    /// now, so that they are not timed.
    pub async fn prepare(
        servers: &Servers,
        graph: Option<String>,
        wanted: Wanted,
    ) -> Result<Self, String> {
        let graph = match &wanted {
            Wanted::Request(request) if graph.is_none() => request.graph.clone(),
            _ => graph.unwrap_or_default(),
        };
        let version = match &wanted {
            Wanted::Request(request) => request.version,
            Wanted::Shape(_) => 0,
        };
        let alone = |location: &_| {
            Client::remote(
                vec![Clone::clone(location)],
                servers.access.clone(),
                servers.settings.clone(),
            )
        };
        let replicas = Vec::from_iter(servers.locations.iter().map(alone));
        let describe = Action::Describe(proto::DescribeRequest { graph, version }.into());
        let graph: GraphInfo = act(&replicas[0], &describe).await?;
        let (mut sample, mut digests) = match wanted {
            Wanted::Shape(shape) => (shape.request(&graph)?, Default::default()),
            Wanted::Request(request) => match request.kind {
                Some(Kind::Sample(sample)) => (sample, request.digests),
                _ => return Err("--request needs \"sample\", since it is for batches".into()),
            },
        };

        let types = (graph.node_types.iter().map(|of| (&of.name, &of.digest)))
            .chain(graph.edge_types.iter().map(|of| (&of.name, &of.digest)))
            .map(|(name, digest)| (name.clone(), digest));
        let edge_type_order = graph.edge_types.iter().map(|of| of.name.clone()).collect();
        let columns = node_columns(&graph).chain(edge_columns(&graph));
        for (name, digest) in types.chain(columns.map(|(name, column)| (name, &column.digest))) {
            digests.entry(name).or_insert_with(|| digest.clone());
        }
        (sample.node_columns).get_or_insert_with(|| names(node_columns(&graph)));
        (sample.edge_columns).get_or_insert_with(|| names(edge_columns(&graph)));
        sample.batch_index = 0;
        let seeds = sample.seeds.clone().unwrap_or_default();
        let request = Request {
            graph: graph.name,
            digests,
            edge_type_order,
            version: graph.version,
            kind: Some(Kind::Sample(sample)),
            ..Request::default()
        };

        let prepare = Action::Prepare(request.clone().into());
        let preparing = replicas.iter().map(|replica| act(replica, &prepare));
        let prepared: Vec<proto::Prepared> = try_join_all(preparing).await?;
        let places = match (prepared[0].num_seeds, seeds.num_draws) {
            (0, _) => {
                return Err("there are no seeds; choose another --split or --node-type".into());
            }
            (listed, 0) => listed,
            (_, drawn) => drawn,
        };
        Ok(Self {
            request,
            // An epoch's short last batch would flatter the rate.
            batches_per_epoch: places.checked_div(seeds.batch_size).unwrap_or(1).max(1),
        })
    }

    pub fn batch(&self, batch: u64) -> Request {
        let mut request = self.request.clone();
        if let Some(Kind::Sample(sample)) = &mut request.kind {
            sample.epoch = sample.epoch.wrapping_add(batch / self.batches_per_epoch);
            sample.batch_index = batch % self.batches_per_epoch;
        }
        request
    }
}

impl Shape {
    fn request(self, graph: &GraphInfo) -> Result<SampleRequest, String> {
        let mut request = SampleRequest {
            seeds: Some(self.seeds(graph)),
            fanout: self.fanout,
            node_columns: self.node_columns.map(|names| proto::Names { names }),
            ..Default::default()
        };
        if let Some(dtype) = self.transfer_dtype {
            let columns = node_columns(graph).chain(edge_columns(graph));
            request.transfer_dtypes = (features("--transfer-dtype", columns)?.into_iter())
                .map(|name| (name, dtype.clone()))
                .collect();
        }
        if let Some(how) = self.aggregate {
            let sent = node_columns(graph).filter(|(name, column)| {
                (request.node_columns.as_ref()).is_none_or(|sent| {
                    sent.names.contains(name) || sent.names.contains(&column.name)
                })
            });
            request.aggregate = Some(proto::Aggregate {
                columns: features("--aggregate", sent)?,
                mean: how == "mean",
            });
        }
        Ok(request)
    }

    /// A name that the graph lacks is passed on, because the server lists the right ones.
    fn seeds(&self, graph: &GraphInfo) -> proto::Seeds {
        let split = self.split.as_deref().unwrap_or(USUAL_SPLIT);
        let has_split = |nodes: &NodeTypeInfo| {
            (nodes.columns.iter()).any(|column| column.name == split && column.split_size() > 0)
        };
        let in_edges = |nodes: &NodeTypeInfo| -> u64 {
            (graph.edge_types.iter())
                .filter(|edges| edges.name.rsplit('/').next() == Some(&nodes.name))
                .map(|edges| edges.num_edges)
                .sum()
        };
        let nodes = (graph.node_types.iter())
            .filter(|nodes| {
                self.node_type
                    .as_ref()
                    .is_none_or(|name| *name == nodes.name)
            })
            .max_by_key(|nodes| (has_split(nodes), in_edges(nodes), nodes.num_nodes));
        let all = self.split.is_none() && !nodes.is_some_and(has_split);
        let node_type = nodes.map(|nodes| &nodes.name).or(self.node_type.as_ref());
        proto::Seeds {
            node_type: node_type.cloned().unwrap_or_default(),
            split: if all { "" } else { split }.into(),
            all,
            batch_size: self.batch_size.get(),
            shuffle: true,
            ..Default::default()
        }
    }
}

/// A column with its full name.
type Named<'a> = (String, &'a ColumnInfo);

fn named<'a>(owner: &'a str, columns: &'a [ColumnInfo]) -> impl Iterator<Item = Named<'a>> {
    (columns.iter()).map(move |column| (format!("{owner}/{}", column.name), column))
}

fn node_columns(graph: &GraphInfo) -> impl Iterator<Item = Named<'_>> {
    (graph.node_types.iter()).flat_map(|of| named(&of.name, &of.columns))
}

fn edge_columns(graph: &GraphInfo) -> impl Iterator<Item = Named<'_>> {
    (graph.edge_types.iter()).flat_map(|of| named(&of.name, &of.columns))
}

fn names<'a>(columns: impl Iterator<Item = Named<'a>>) -> proto::Names {
    let names = columns.map(|(name, _)| name).collect();
    proto::Names { names }
}

fn features<'a>(
    flag: &str,
    columns: impl Iterator<Item = Named<'a>>,
) -> Result<Vec<String>, String> {
    let found = names(columns.filter(|(_, column)| {
        column.dtype.parse().is_ok_and(Dtype::is_float) && !column.row_shape.is_empty()
    }));
    match found.names.is_empty() {
        true => Err(format!(
            "{flag} needs a column whose rows are vectors of floats; leave it out"
        )),
        false => Ok(found.names),
    }
}

async fn act<T: DeserializeOwned>(replica: &Client, action: &Action) -> Result<T, String> {
    let (uri, options) = (
        replica.name(),
        CallOptions {
            fails_fast: true,
            ..CallOptions::awaited()
        },
    );
    let answer = replica.act(action, &options).await;
    let answer = answer
        .map_err(|error| format!("{uri:?} did not {}: {}", action.name(), error.with_code()))?;
    serde_json::from_slice(&answer)
        .map_err(|cause| format!("{uri:?} is not a hopfeed server of this version: {cause}"))
}
