//! The actions: what a graph holds, the translation of original ids, and uploaded columns.

pub mod tables;

use std::collections::BTreeMap;

use hopfeed_proto::{self as proto, Action, supply_request, to_json};
use hopfeed_store::manifest::{ColumnEntry, Manifest};
use hopfeed_store::{Dtype, IdKind, NodeType, Store, digest};

use crate::catalog::{self, Catalog};
use crate::error::{Examples, Quoted, RequestError};
use crate::index::{Indexes, Owner};
use crate::pipeline::{Account, ServerState};
use crate::plan;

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
            let (name, store) = catalog.pinned(&request.graph, &BTreeMap::new())?;
            Ok(to_json(&describe(name, store)))
        }
        Action::Lookup(request) => {
            let ids = &nodes_of(catalog, &request)?.original_ids;
            account.hold_reply(request.original_ids.len() as u64 * ITEM_BYTES)?;
            translated.numbers = lookup(&request.original_ids, |id| ids.number(id))?;
            Ok(to_json(&translated))
        }
        Action::OriginalIds(request) => {
            let nodes = nodes_of(catalog, &request)?;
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

fn nodes_of<'a>(
    catalog: &'a Catalog,
    request: &proto::IdTranslation,
) -> Result<&'a NodeType, RequestError> {
    let (_, store) = catalog.pinned(&request.graph, &request.digests)?;
    Ok(&store.node_types[catalog::node_type(store, &request.node_type)?])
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
    let (_, store) = catalog.pinned(&request.graph, &request.digests)?;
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

fn lookup(ids: &[String], number: impl Fn(&str) -> Option<u32>) -> Result<Vec<i64>, RequestError> {
    let numbers = ids.iter().map(|id| number(id).map(i64::from));
    numbers.collect::<Option<_>>().ok_or_else(|| {
        let unknown = ids.iter().filter(|id| number(id).is_none());
        let found: Examples = unknown.map(|id| Quoted::from(id.as_str())).collect();
        RequestError::UnknownIds { found }
    })
}

/// What `hopfeed info` prints and the action "describe" answers.
pub fn describe(name: &str, store: &Store) -> proto::GraphInfo {
    describe_manifest(name, &store.manifest)
}

/// It needs none of the store's files, which may be in a bucket.
pub fn describe_manifest(name: &str, manifest: &Manifest) -> proto::GraphInfo {
    let columns = |columns: &[ColumnEntry]| {
        let describe = |column: &ColumnEntry| proto::ColumnInfo {
            name: column.name.clone(),
            dtype: column.dtype.to_string(),
            row_shape: column.row_shape.clone(),
            digest: column.digest.clone(),
            split_size: column.split.as_ref().map(|split| split.bytes / 4),
            num_classes: column.num_classes,
            class_names: column.class_names.clone(),
            is_timestamp: column.is_timestamp,
            num_unreached: column.num_unreached,
            quantized: (column.quantized.iter().map(|of| of.dtype.to_string())).collect(),
            is_only_quantized: column.is_only_quantized(),
        };
        columns.iter().map(describe).collect()
    };
    proto::GraphInfo {
        name: name.into(),
        format_version: manifest.format_version,
        num_partitions: manifest.num_partitions as u32,
        bytes: (manifest.files()).fold(0, |sum, file| file.bytes.saturating_add(sum)),
        node_types: (manifest.node_types.iter())
            .map(|entry| (entry, entry.bounds.last().copied().unwrap_or(0)))
            .map(|(entry, count)| proto::NodeTypeInfo {
                name: entry.name.clone(),
                num_nodes: count,
                digest: digest::of_node_type(count as u32, entry),
                columns: columns(&entry.columns),
                time_column: entry.time.clone().unwrap_or_default(),
                text_ids: (entry.original_ids.as_ref()).is_some_and(|ids| ids.kind == IdKind::Text),
            })
            .collect(),
        edge_types: (manifest.edge_types.iter())
            .map(|entry| proto::EdgeTypeInfo {
                name: entry.name(),
                num_edges: entry.num_edges(),
                num_ids: entry.num_edges(),
                digest: entry.digest.clone(),
                columns: columns(&entry.columns),
                undirected: entry.undirected,
                num_added_loops: entry.num_added_loops(),
                former_digest: entry.former_digest.clone().unwrap_or_default(),
                time_column: entry.time.clone().unwrap_or_default(),
                degree_histogram: entry.degree_histogram.clone(),
                max_degree: entry.max_degree,
            })
            .collect(),
    }
}
