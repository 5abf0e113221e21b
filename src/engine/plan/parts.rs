//! Finds each node's part: in the columns that a request names, or by working out communities.

use std::collections::BTreeSet;
use std::sync::Arc;

use hopfeed_proto as proto;
use hopfeed_store::Column;

use super::require;
use super::resolver::Resolver;
use crate::communities::Communities;
use crate::index::Parts;
use crate::{Graph, RequestError, catalog};

pub(super) fn plan(
    resolver: &mut Resolver,
    given: &proto::Parts,
) -> Result<Arc<Parts>, RequestError> {
    let columns = columns(resolver, given)?;
    Ok(resolver.state.indexes.parts(&columns, given.count as u32)?)
}

/// Each with its node type, in the store's order.
pub(super) fn columns(
    resolver: &mut Resolver,
    given: &proto::Parts,
) -> Result<Vec<(usize, Arc<Column>)>, RequestError> {
    let graph = resolver.graph;
    let mut wanted = Communities::of_all(graph, given.count);
    if given.columns.is_empty() {
        if let Some(named) = &given.node_types {
            wanted.node_types = indices(graph, &named.names, catalog::node_type)?;
        }
        if let Some(named) = &given.edge_types {
            wanted.edge_types = indices(graph, &named.names, catalog::edge_type)?;
        }
        let columns = wanted.columns(graph, resolver.state.indexes)?;
        return Ok(wanted
            .node_types
            .into_iter()
            .zip(columns.iter().cloned())
            .collect());
    }
    wanted.node_types = indices(graph, given.columns.keys(), catalog::node_type)?;
    require(
        wanted.node_types.len() == given.columns.len(),
        "a node type has two columns of parts",
    )?;
    wanted.check(graph)?;
    let mut columns = Vec::new();
    for (name, column) in &given.columns {
        let node_type = catalog::node_type(graph, name)?;
        let column = resolver.scalar(resolver.nodes(node_type), column, "parts")?;
        columns.push((
            node_type,
            column.ok_or_else(|| RequestError::invalid("a column of parts has no name"))?,
        ));
    }
    columns.sort_by_key(|of| of.0);
    Ok(columns)
}

/// Ascending, and each once.
fn indices<'a>(
    graph: &Graph,
    names: impl IntoIterator<Item = &'a String>,
    find: fn(&Graph, &str) -> Result<usize, RequestError>,
) -> Result<Vec<usize>, RequestError> {
    let found = names.into_iter().map(|name| find(graph, name));
    Ok(found
        .collect::<Result<BTreeSet<_>, _>>()?
        .into_iter()
        .collect())
}
