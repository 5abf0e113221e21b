//! Plans the columns of a batch: which travel, in what dtype, and which of their rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use hopfeed_proto as proto;
use hopfeed_store::Column;
use hopfeed_store::quantization::Quantization;

use super::resolver::Resolver;
use super::{quantizing, require};
use crate::Graph;
use crate::catalog::{Columns, OwnedColumn};
use crate::error::RequestError;
use crate::gather::Reduction;
use crate::index::Indexes;
use crate::pipeline::{RowsOf, Sent};

pub(super) fn plan(
    resolver: &mut Resolver,
    request: &proto::SampleRequest,
) -> Result<Vec<Sent>, RequestError> {
    let graph = resolver.graph;
    let (of_nodes, of_edges) = (Columns::of_nodes(graph), Columns::of_edges(graph));
    of_nodes.matching(&of_edges.unknown(request.transfer_dtypes.keys()))?;
    of_nodes.matching(&request.cached.keys().cloned().collect::<Vec<_>>())?;
    let indexes = resolver.state.indexes;
    let sent = |owned: OwnedColumn, rows: RowsOf| {
        let wanted = transfer_dtype(request, owned)?;
        of_column((graph, indexes), owned.column, rows, wanted)
    };

    let mut all = Vec::new();
    for owned in chosen(&of_nodes, request.node_columns.as_ref())? {
        let cached = setting(&request.cached, owned).map(|name| resolver.set(owned.owner, name));
        all.push(sent(
            owned,
            RowsOf::Nodes(owned.owner, cached.transpose()?),
        )?);
    }
    for owned in chosen(&of_edges, request.edge_columns.as_ref())? {
        all.push(sent(owned, RowsOf::Edges(owned.owner))?);
    }
    if let Some(aggregate) = &request.aggregate {
        require(!aggregate.columns.is_empty(), "`aggregate` needs `columns`")?;
        let reduction = match aggregate.mean {
            true => Reduction::Mean,
            false => Reduction::Sum,
        };
        for owned in of_nodes.matching(&aggregate.columns)? {
            resolver.used.push(owned.full_name());
            for (index, edges) in graph.edge_types.iter().enumerate() {
                let is_ignored =
                    (request.edge_rules.get(&edges.name)).is_some_and(|rule| rule.ignored);
                if edges.source == owned.owner && !is_ignored {
                    all.push(sent(owned, RowsOf::Neighbors(index, reduction))?);
                }
            }
        }
    }
    Ok(all)
}

pub(super) fn transfer_dtype(
    request: &proto::SampleRequest,
    owned: OwnedColumn,
) -> Result<Option<Quantization>, RequestError> {
    let Some(name) = setting(&request.transfer_dtypes, owned) else {
        return Ok(None);
    };
    require(!name.is_empty(), "a transfer dtype is empty")?;
    quantizing::quantization(name)
}

pub(super) fn of_column(
    (graph, indexes): (&Graph, &Indexes),
    column: &Arc<Column>,
    rows: RowsOf,
    wanted: Option<Quantization>,
) -> Result<Sent, RequestError> {
    if matches!(rows, RowsOf::Neighbors(..) | RowsOf::Nodes(_, Some(_))) {
        refuse_ragged(column)?;
    }
    let codec = quantizing::of_rows(column, wanted, || Ok(indexes.levels(graph, column)?))?;
    let mut sent = Sent::new(column.clone(), rows, codec);
    if matches!(sent.rows, RowsOf::Neighbors(..)) {
        sent.codec = quantizing::of_sums(column, wanted, sent.row_codec.as_ref());
    }
    Ok(sent)
}

pub(super) fn refuse_ragged(column: &Column) -> Result<(), RequestError> {
    match column.values {
        None => Ok(()),
        Some(_) => Err(RequestError::invalid_column(
            &column.name,
            format!(
                "the rows of {:?} are lists of any length, which cannot be summed or cached",
                column.name
            ),
        )),
    }
}

/// What is said of a column by its full name, or else by its own.
fn setting<'a>(settings: &'a BTreeMap<String, String>, owned: OwnedColumn) -> Option<&'a str> {
    if settings.is_empty() {
        return None;
    }
    (settings
        .get(&owned.full_name())
        .or(settings.get(&owned.column.name)))
    .map(String::as_str)
}

fn chosen<'a>(
    columns: &Columns<'a>,
    names: Option<&proto::Names>,
) -> Result<Vec<OwnedColumn<'a>>, RequestError> {
    names.map_or_else(
        || Ok(columns.all.clone()),
        |wanted| columns.matching(&wanted.names),
    )
}
