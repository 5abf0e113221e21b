//! The Flight actions: what a graph holds, and the translation of original ids.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::catalog::{self, Catalog};
use super::error::{Examples, Quoted, RequestError};
use super::{proto, ticket, to_json};
use crate::store::{Column, Store};

/// The name and the description of each action.
pub(super) const ACTIONS: [(&str, &str); 3] = [
    ("describe", "A graph's types, columns and digests"),
    ("lookup", "Original ids to node numbers"),
    ("original_ids", "Node numbers to original ids"),
];

pub(super) fn act(catalog: &Catalog, name: &str, body: &[u8]) -> Result<Vec<u8>, RequestError> {
    match name {
        "describe" => {
            let request: proto::DescribeRequest =
                ticket::parse(if body.is_empty() { b"{}" } else { body })?;
            let (name, store) = catalog.pinned(&request.graph, &BTreeMap::new())?;
            Ok(to_json(&describe(name, store)))
        }
        "lookup" | "original_ids" => {
            let request: proto::IdTranslation = ticket::parse(body)?;
            let (_, store) = catalog.pinned(&request.graph, &request.digests)?;
            let nodes = &store.node_types[catalog::node_type(store, &request.node_type)?];
            let mut answer = proto::IdTranslation::default();
            if name == "lookup" {
                answer.numbers = lookup(&request.original_ids, |id| nodes.original_ids.number(id))?;
            } else {
                let numbers = ticket::node_numbers("nodes", &request.numbers, nodes.count)?;
                let ids = numbers.iter().map(|&number| nodes.original_ids.id(number));
                answer.original_ids = ids.collect();
            }
            Ok(to_json(&answer))
        }
        _ => Err(RequestError::Unknown {
            kind: "action",
            name: name.into(),
            known: ACTIONS
                .iter()
                .map(|action| Quoted::from(action.0))
                .collect(),
        }),
    }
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
    let columns = |columns: &[Arc<Column>]| {
        let describe = |column: &Arc<Column>| proto::ColumnInfo {
            name: column.name.clone(),
            dtype: column.dtype.to_string(),
            row_shape: column.row_shape.clone(),
            digest: column.digest.clone(),
            split_size: column.split().map(|split| split.len() as u64),
            num_classes: column.num_classes,
        };
        columns.iter().map(describe).collect()
    };
    proto::GraphInfo {
        name: name.into(),
        format_version: store.manifest.format_version,
        num_partitions: store.manifest.num_partitions as u32,
        bytes: store.bytes(),
        node_types: (store.node_types.iter())
            .map(|nodes| proto::NodeTypeInfo {
                name: nodes.name.clone(),
                num_nodes: nodes.count.into(),
                digest: nodes.digest.clone(),
                columns: columns(&nodes.columns),
                text_ids: nodes.original_ids.is_text(),
            })
            .collect(),
        edge_types: (store.edge_types.iter())
            .map(|edges| proto::EdgeTypeInfo {
                name: edges.name.clone(),
                num_edges: edges.adjacency.num_edges(),
                num_ids: edges.num_ids,
                digest: edges.digest.clone(),
                columns: columns(&edges.columns),
            })
            .collect(),
    }
}
