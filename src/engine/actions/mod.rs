//! The actions: what a graph holds, the translation of original ids, and uploaded columns.

mod describe;
pub mod tables;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use describe::{describe, describe_manifest};
use hopfeed_proto::{self as proto, Action, supply_request, to_json};
use hopfeed_store::Dtype;

use crate::catalog::{self, Catalog, Columns};
use crate::derive::{self, EdgeFacts};
use crate::error::{Examples, Quoted, RequestError};
use crate::index::Owner;
use crate::pipeline::{Account, ServerState};
use crate::{Graph, plan};

/// An item of a reply beside its text: as a string in a list, and the marks around it.
const ITEM_BYTES: u64 = 64;
/// A reply's text is in a list, in JSON that is copied as it grows, and then in a message.
const REPLY_COPIES: u64 = 3;

/// For the actions that only need a thread which may wait.
pub fn act(
    catalog: &Catalog,
    state: ServerState,
    action: Action,
    account: &Account,
) -> Result<Vec<u8>, RequestError> {
    let mut translated = proto::IdTranslation::default();
    match action {
        Action::Describe(request) => {
            let (name, versions) = catalog.versions(&request.graph)?;
            let (graph, behind) = versions.to_describe(request.version)?;
            let mut info = describe(name, &graph);
            if let Some(why) = behind {
                let later = Some(versions.latest_known()).filter(|&known| known > info.version);
                (info.behind, info.later_version) = (why, later.unwrap_or(0));
            }
            Ok(to_json(&info))
        }
        Action::Lookup(request) => {
            let (graph, node_type) = nodes_of(catalog, &request)?;
            let ids = &graph.node_types[node_type].original_ids;
            account.hold_reply(request.original_ids.len() as u64 * ITEM_BYTES)?;
            translated.numbers = lookup(&request.original_ids, |id| {
                ids.number(id).map(i64::from).or(request.unknown)
            })?;
            Ok(to_json(&translated))
        }
        Action::OriginalIds(request) => {
            let (graph, node_type) = nodes_of(catalog, &request)?;
            let nodes = &graph.node_types[node_type];
            let numbers = plan::node_numbers("nodes", &request.numbers, nodes.count)?;
            let ids = numbers.iter().map(|&number| nodes.original_ids.id(number));
            account.hold_reply(ids.clone().map(|id| reply_bytes(&id)).sum())?;
            translated.original_ids = ids.collect();
            Ok(to_json(&translated))
        }
        Action::Derive(request) => {
            let (name, graph) = plan::graph_of(catalog, state, &request)?;
            let stored = graph.derived_from.as_ref().unwrap_or(&graph.store);
            Ok(to_json(&proto::GraphInfo {
                lineage: stored.manifest.lineage(),
                transforms: derive::pinned(&graph, &request),
                ..describe(name, &graph)
            }))
        }
        Action::Inspect(request) => Ok(to_json(&inspect(catalog, state, *request)?)),
        Action::Supply(request) => Ok(to_json(&upload(catalog, state, &request)?)),
        Action::OpenTable(request) => tables::open(catalog, state, &request),
        Action::CloseTable(hold) => tables::close(state, &hold),
        Action::Prepare(_) | Action::RenewTable(_) => unreachable!("the engine answers these"),
    }
}

fn nodes_of(
    catalog: &Catalog,
    request: &proto::IdTranslation,
) -> Result<(Arc<Graph>, usize), RequestError> {
    let (_, graph) = catalog.pinned(&request.graph, request.version, &request.digests)?;
    catalog::node_type(&graph, &request.node_type).map(|index| (graph, index))
}

/// The graph of an action, given its name, its version and its digests.
fn transformed(
    catalog: &Catalog,
    state: ServerState,
    (name, (version, digests)): (&str, (u64, &BTreeMap<String, String>)),
    transforms: &Option<proto::Transforms>,
) -> Result<Arc<Graph>, RequestError> {
    let request = proto::Request {
        graph: name.into(),
        digests: digests.clone(),
        version,
        transforms: transforms.clone(),
        ..Default::default()
    };
    Ok(plan::graph_of(catalog, state, &request)?.1)
}

fn inspect(
    catalog: &Catalog,
    state: ServerState,
    request: proto::InspectRequest,
) -> Result<proto::Inspection, RequestError> {
    let pin = (request.version, &request.digests);
    let graph = &transformed(catalog, state, (&request.graph, pin), &request.transforms)?;
    let edge_type = catalog::edge_type(graph, &request.edge_type)?;
    let (edges, mut columns) = (&graph.edge_types[edge_type], Columns::of_edges(graph));
    columns.all.retain(|owned| owned.owner == edge_type);
    let column = (!request.column.is_empty()).then(|| columns.only(&request.column));
    let column = column.transpose()?.map(|owned| &**owned.column);
    let found = EdgeFacts::of(graph, state.indexes, edges, column)?;
    Ok(proto::Inspection {
        is_symmetric: edges.source == edges.target && found.is_symmetric(),
        num_loops: found.num_loops,
        hash: found.along,
        reverse_hash: found.against,
        num_pairs: found.num_pairs,
        is_sorted_by_target: found.num_unsorted == 0,
        is_coalesced_by_target: found.num_uncoalesced == 0,
    })
}

/// The columns that come with a request.
pub fn upload_all(
    catalog: &Catalog,
    state: ServerState,
    request: &proto::Request,
) -> Result<(), RequestError> {
    (request.supplies.iter()).try_for_each(|column| upload(catalog, state, column).map(drop))
}

fn upload(
    catalog: &Catalog,
    state: ServerState,
    request: &proto::SupplyRequest,
) -> Result<proto::Supplied, RequestError> {
    let (pin, indexes) = ((request.version, &request.digests), state.indexes);
    let store = &transformed(catalog, state, (&request.graph, pin), &request.transforms)?;
    let owner = match &request.owner {
        Some(supply_request::Owner::NodeType(name)) => {
            Owner::Nodes(&store.node_types[catalog::node_type(store, name)?])
        }
        Some(supply_request::Owner::EdgeType(name)) => {
            Owner::Edges(&store.edge_types[catalog::edge_type(store, name)?])
        }
        None => return Err(RequestError::invalid("give `node_type` or `edge_type`")),
    };
    let dtype = (request.dtype != "bit").then(|| request.dtype.parse::<Dtype>());
    let dtype = dtype.transpose().map_err(|_| {
        let dtype = Quoted::from(request.dtype.as_str());
        RequestError::invalid(format!("there is no dtype {dtype}; write it as in numpy"))
    })?;
    let (ids, bytes) = (owner.num_ids(), request.values.len() as u64);
    if bytes != dtype.map_or(ids.div_ceil(8), |dtype| ids * dtype.size() as u64) {
        return Err(RequestError::invalid(format!(
            "`values` has {bytes} bytes, which is not a {} for each of the {ids} ids",
            request.dtype
        )));
    }
    let name = match dtype {
        Some(dtype) => indexes.upload(owner, dtype, &request.values)?.name.clone(),
        None => indexes.upload_set(owner, &request.values)?,
    };
    if let Some(dtype) = dtype {
        store.source.upload(owner, dtype, &request.values)?;
    }
    Ok(proto::Supplied { name })
}

fn reply_bytes(id: &str) -> u64 {
    let escaped = id
        .bytes()
        .filter(|byte| matches!(byte, ..b' ' | b'"' | b'\\'));
    // The longest escape, `\u001f`, has five more bytes than what it stands for.
    ITEM_BYTES + REPLY_COPIES * (id.len() + 5 * escaped.count()) as u64
}

fn lookup(ids: &[String], number: impl Fn(&str) -> Option<i64>) -> Result<Vec<i64>, RequestError> {
    let numbers = ids.iter().map(|id| number(id));
    numbers.collect::<Option<_>>().ok_or_else(|| {
        let unknown = ids.iter().filter(|id| number(id).is_none());
        let found: Examples = unknown.map(|id| Quoted::from(id.as_str())).collect();
        RequestError::UnknownIds { found }
    })
}
