//! Plans a read of the rows of one column or table.

use std::sync::Arc;

use hopfeed_proto::{self as proto, read_request::What};
use hopfeed_store::Column;

use super::resolver::Resolver;
use super::{all_below, at_most, extras, parts, quantizing, require, sending};
use crate::Graph;
use crate::catalog::{self, Columns, OwnedColumn};
use crate::error::RequestError;
use crate::pipeline::{FirstRows, Output, RowList, RowsOf, Selection, ServerState};

const MAX_READ_ROWS: u64 = 1 << 24;

pub(super) fn plan_read(
    graph: &Graph,
    state: ServerState,
    request: &proto::ReadRequest,
) -> Result<(Vec<Output>, Selection), RequestError> {
    let edge_rows = |edge_type: usize| {
        let count = graph.edge_types[edge_type].adjacency.num_edges();
        rows(request, count).map(|rows| Selection::Edges(edge_type, rows))
    };
    let quantization = quantizing::quantization(&request.transfer_dtype)?;
    let sent = |column: &Arc<Column>, rows| {
        let sent = sending::of_column((graph, state.indexes), column, rows, quantization);
        sent.map(|sent| sent.outputs().collect())
    };
    Ok(match &request.what {
        Some(What::NodeColumn(name)) => {
            let OwnedColumn { owner, column, .. } = Columns::of_nodes(graph).only(name)?;
            let rows = rows(request, column.rows.count())?;
            (
                sent(column, RowsOf::Nodes(owner, None))?,
                Selection::Nodes(rows),
            )
        }
        Some(What::Split(name)) => {
            let OwnedColumn { owner, column, .. } = Columns::splits(graph).only(name)?;
            let places = rows(request, column.split().unwrap_or_default().len() as u64)?;
            let selection = Selection::Split(column.clone(), places);
            (vec![Output::NodeIds(owner)], selection)
        }
        Some(What::EdgeColumn(name)) => {
            let OwnedColumn { owner, column, .. } = Columns::of_edges(graph).only(name)?;
            (sent(column, RowsOf::Edges(owner))?, edge_rows(owner)?)
        }
        Some(What::EdgeIndex(name)) => {
            let edge_type = catalog::edge_type(graph, name)?;
            (vec![Output::EdgeIndex(edge_type)], edge_rows(edge_type)?)
        }
        Some(What::Table(id)) => {
            require(
                quantization.is_none(),
                "a table's rows travel in its own dtype",
            )?;
            let table = extras::table_of(graph, state, id)?;
            let selection = Selection::Nodes(rows(request, table.spec.shape.num_rows.into())?);
            let all = FirstRows {
                name: "rows".into(),
                node_type: table.spec.node_type,
                hops: 0,
            };
            (vec![Output::Table(table, all, None)], selection)
        }
        Some(What::Degree(name)) => {
            let edge_type = catalog::edge_type(graph, name)?;
            let rows = rows(
                request,
                graph.edge_types[edge_type].adjacency.num_targets().into(),
            )?;
            (
                vec![Output::StoredDegrees(edge_type)],
                Selection::Nodes(rows),
            )
        }
        Some(What::Part(wanted)) => {
            let node_type = catalog::node_type(graph, &wanted.node_type)?;
            let rows = rows(request, graph.node_types[node_type].count.into())?;
            let given = wanted.parts.clone().unwrap_or_default();
            require(
                given.columns.is_empty(),
                "parts that are in a column are read as that column",
            )?;
            let columns = parts::columns(&mut Resolver::new(graph, state), &given)?;
            let own = columns.iter().find(|of| of.0 == node_type);
            let own = own.ok_or_else(|| RequestError::invalid("the node type is in no part"))?;
            (
                sent(&own.1, RowsOf::Nodes(node_type, None))?,
                Selection::Nodes(rows),
            )
        }
        None => {
            let problem = "a read needs one of `node_column`, `edge_column`, `edge_index`, `split`, `table`, `degree`, `part`";
            return Err(RequestError::invalid(problem));
        }
    })
}

fn rows(request: &proto::ReadRequest, count: u64) -> Result<RowList, RequestError> {
    let remedy = "read them in several calls";
    let Some(proto::Range { start, stop }) = request.range else {
        at_most("rows", request.ids.len() as u64, MAX_READ_ROWS, remedy)?;
        all_below("rows", &request.ids, count)?;
        return Ok(RowList::Listed(
            request.ids.iter().map(|&row| row as u64).collect(),
        ));
    };
    if !request.ids.is_empty() {
        return Err(RequestError::invalid("give `ids` or `range`, not both"));
    }
    if start > stop || stop > count {
        return Err(RequestError::OutOfRange {
            what: "range",
            found: [start, stop].into_iter().collect(),
            range: format!("it must ascend and end by {count}"),
        });
    }
    at_most("rows", stop - start, MAX_READ_ROWS, remedy)?;
    Ok(RowList::Range(start..stop))
}
