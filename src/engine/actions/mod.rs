//! The actions: what a graph holds, the translation of original ids, and uploaded columns.

mod describe;
pub mod tables;

use std::sync::Arc;

pub use describe::{describe, describe_manifest};
use hopfeed_proto::{self as proto, Action, supply_request, to_json};
use hopfeed_store::Dtype;

use crate::catalog::{self, Catalog};
use crate::error::{Examples, Quoted, RequestError};
use crate::index::{Indexes, Owner};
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
        Action::Supply(request) => Ok(to_json(&upload(catalog, state.indexes, &request)?)),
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

/// The columns that come with a request.
pub fn upload_all(
    catalog: &Catalog,
    indexes: &Indexes,
    request: &proto::Request,
) -> Result<(), RequestError> {
    (request.supplies.iter()).try_for_each(|column| upload(catalog, indexes, column).map(drop))
}

fn upload(
    catalog: &Catalog,
    indexes: &Indexes,
    request: &proto::SupplyRequest,
) -> Result<proto::Supplied, RequestError> {
    let (_, store) = &catalog.pinned(&request.graph, request.version, &request.digests)?;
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
