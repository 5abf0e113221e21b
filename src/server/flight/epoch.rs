//! `GetFlightInfo` and `GetSchema`: an epoch as one self-contained ticket for each batch.

use std::collections::BTreeMap;

use arrow_flight::flight_descriptor::DescriptorType;
use arrow_flight::{FlightDescriptor, FlightEndpoint, FlightInfo, Ticket};
use arrow_schema::{ArrowError, Schema};
use hopfeed_engine::Graph;
use hopfeed_engine::catalog::{Catalog, Columns, OwnedColumn};
use hopfeed_engine::pipeline::{Account, Output, RowsOf, ServerState};
use hopfeed_engine::plan::{self, EpochPlan};
use hopfeed_engine::sample::SeedList;
use hopfeed_engine::{RequestError, describe};
use hopfeed_proto::request::Kind;
use hopfeed_proto::{self as proto, Encoded, Reason, Refusal, to_json};
use hopfeed_store::DRAW_VERSION;

use super::intake::hold_parsed;

/// A `FlightInfo` is one message, built in memory.
const MAX_LISTED_BYTES: u64 = 64 << 20;

fn schema(graph: &Graph, outputs: &[Output]) -> Schema {
    proto::arrow_schema(&plan::fields(graph, outputs), graph.is_plain())
}

pub(super) fn unencodable(cause: ArrowError) -> Refusal {
    Refusal::new(
        Reason::ServerBug,
        format!("the server could not encode its reply; report a bug: {cause}"),
    )
}

/// A path names a graph, and stands for every column of all its nodes of the first type.
fn request_of(
    catalog: &Catalog,
    descriptor: &FlightDescriptor,
) -> Result<proto::Request, RequestError> {
    const NODES_PER_BATCH: u64 = 1 << 20;
    match (descriptor.r#type(), &descriptor.path[..]) {
        (DescriptorType::Cmd, _) => {
            let request = proto::Request::decode(&descriptor.cmd)?;
            let problem = "`supplies` are for DoGet and \"prepare\"; use the action \"supply\"";
            plan::require(request.supplies.is_empty(), problem).map(|()| request)
        }
        (DescriptorType::Path, [name]) => {
            let (_, graph) = catalog.pinned(name, 0, &BTreeMap::new())?;
            let seeds = proto::Seeds {
                node_type: graph.node_types[0].name.clone(),
                all: true,
                batch_size: NODES_PER_BATCH,
                ..Default::default()
            };
            Ok(proto::Request {
                graph: name.clone(),
                version: graph.manifest.version,
                kind: Some(Kind::Sample(proto::SampleRequest {
                    seeds: Some(seeds),
                    ..Default::default()
                })),
                ..Default::default()
            })
        }
        _ => Err(RequestError::invalid(
            "a descriptor is a request as its command, or a graph's name as its path",
        )),
    }
}

pub(super) fn schema_of(
    catalog: &Catalog,
    state: ServerState,
    descriptor: &FlightDescriptor,
    account: &Account,
) -> Result<Schema, RequestError> {
    hold_parsed(account, &descriptor.cmd, 1)?;
    let request = request_of(catalog, descriptor)?;
    let (_, graph) = &plan::graph_of(catalog, state, &request)?;
    let outputs = match &request.kind {
        // An epoch without batches still has a schema.
        Some(Kind::Sample(sample)) => plan::plan_epoch(graph, state, sample)?.outputs,
        _ => plan::plan_request(catalog, state, &request)?.outputs,
    };
    Ok(schema(graph, &outputs))
}

pub(super) fn flight_info(
    catalog: &Catalog,
    state: ServerState,
    descriptor: FlightDescriptor,
    account: &Account,
) -> Result<FlightInfo, RequestError> {
    // The request, the copy that the tickets are cut from, and one ticket while it is written.
    hold_parsed(account, &descriptor.cmd, 3)?;
    let mut request = request_of(catalog, &descriptor)?;
    plan::require(
        request.new_rows.is_empty(),
        "`new_rows` are for one batch, from DoGet or DoExchange",
    )?;
    let (name, graph) = plan::graph_of(catalog, state, &request)?;
    let graph = &graph;
    request.transforms = hopfeed_engine::derive::pinned(graph, &request);
    (request.graph, request.version) = (name.into(), graph.manifest.version);
    let (outputs, tickets) = match request.kind.clone() {
        Some(Kind::Sample(sample)) => {
            let sample = plan::with_numbers(graph, &sample)?.into_owned();
            let plan = plan::plan_epoch(graph, state, &sample)?;
            let tickets = batch_tickets(graph, &plan, request, sample, account)?;
            (plan.outputs, tickets)
        }
        _ => {
            let job = plan::plan_request(catalog, state, &request)?;
            (job.outputs, vec![to_json(&request)])
        }
    };
    let mut info = FlightInfo::new()
        .try_with_schema(&schema(graph, &outputs))
        .map_err(unencodable)?;
    info.endpoint = (tickets.into_iter())
        .map(|json| FlightEndpoint::new().with_ticket(Ticket::new(json)))
        .collect();
    if descriptor.r#type() == DescriptorType::Path {
        info.app_metadata = to_json(&describe(name, graph)).into();
    }
    Ok(info.with_descriptor(descriptor).with_ordered(true))
}

/// The tickets spell out their columns, digests and draw version, so each means one batch forever.
fn batch_tickets(
    graph: &Graph,
    plan: &EpochPlan,
    mut request: proto::Request,
    mut sample: proto::SampleRequest,
    account: &Account,
) -> Result<Vec<Vec<u8>>, RequestError> {
    let node_columns = names_of_sent(Columns::of_nodes(graph), plan);
    let edge_columns = names_of_sent(Columns::of_edges(graph), plan);
    let columns = node_columns
        .iter()
        .chain(&edge_columns)
        .chain(&plan.used_columns);
    request.edge_type_order = graph.edge_types.iter().map(|of| of.name.clone()).collect();
    let node_types = graph.node_types.iter().map(|nodes| &nodes.name);
    let used = node_types.chain(&request.edge_type_order).chain(columns);
    request.digests = used
        .filter_map(|name| Some((name.clone(), graph.digests.get(name)?.clone())))
        .collect();
    sample.node_columns = Some(proto::Names {
        names: node_columns,
    });
    sample.edge_columns = Some(proto::Names {
        names: edge_columns,
    });
    sample.draw_version = DRAW_VERSION;
    // Each ticket has only a part of the links, by which it might be judged otherwise.
    if matches!(plan.batch.seeds.list, SeedList::Links(..)) {
        sample.set_splits(plan.splits);
    }

    let epoch = &plan.batch.seeds.epoch;
    let inline = sample.seeds.take_if(|seeds| !seeds.ids.is_empty());
    let ticket = |index: u64| {
        let mut sample = sample.clone();
        sample.batch_index = index;
        if let Some(seeds) = &inline {
            sample.seeds = Some(part_of(seeds, &epoch.positions(index)?));
        }
        Ok::<_, RequestError>(to_json(&proto::Request {
            lineage: request.lineage.clone(),
            graph: request.graph.clone(),
            digests: request.digests.clone(),
            edge_type_order: request.edge_type_order.clone(),
            version: request.version,
            transforms: request.transforms.clone(),
            supplies: Vec::new(),
            new_rows: Vec::new(),
            kind: Some(Kind::Sample(sample)),
        }))
    };
    let has_times = sample.seeds.iter().any(|seeds| !seeds.times.is_empty());
    if has_times && epoch.num_batches() > 1 {
        let problem = "the `times` of a stored list are those of one batch; give `time_column`";
        return Err(RequestError::invalid(problem));
    }
    let batches = epoch.num_batches();
    let remedy = "use larger batches, or write the tickets yourself with `batch_index`";
    let bytes = batches.saturating_mul(ticket(0)?.len() as u64);
    plan::at_most("bytes of tickets", bytes, MAX_LISTED_BYTES, remedy)?;
    // As a list, and again as a message.
    account.hold_reply(3 * bytes)?;
    (0..batches).map(ticket).collect()
}

/// The seeds at these positions of a list that is given in the request.
fn part_of(seeds: &proto::Seeds, positions: &[u64]) -> proto::Seeds {
    fn part<T: Clone>(list: &[T], positions: &[u64]) -> Vec<T> {
        (positions
            .iter()
            .filter_map(|&at| list.get(at as usize))
            .cloned())
        .collect()
    }
    proto::Seeds {
        node_type: seeds.node_type.clone(),
        edge_type: seeds.edge_type.clone(),
        edge_types: seeds.edge_types.clone(),
        ids: part(&seeds.ids, positions),
        target_ids: part(&seeds.target_ids, positions),
        id_types: part(&seeds.id_types, positions),
        times: part(&seeds.times, positions),
        time_column: seeds.time_column.clone(),
        columns: seeds.columns.clone(),
        ..Default::default()
    }
}

fn names_of_sent(columns: Columns, plan: &EpochPlan) -> Vec<String> {
    let is_sent = |owned: &&OwnedColumn| {
        plan.outputs.iter().any(|output| match output {
            Output::Column(sent) => {
                matches!(sent.rows, RowsOf::Nodes(..) | RowsOf::Edges(_))
                    && std::sync::Arc::ptr_eq(&sent.column, owned.column)
            }
            _ => false,
        })
    };
    (columns
        .all
        .iter()
        .filter(is_sent)
        .map(OwnedColumn::full_name))
    .collect()
}
