//! Plans a batch's extras: rows of tables, and reductions over whole neighbourhoods.

use std::collections::HashSet;
use std::sync::Arc;

use hopfeed_proto::{self as proto, extra::Source};
use hopfeed_store::{Column, MAX_NAME_BYTES};

use super::resolver::Resolver;
use super::{at_most, quantizing, require, sending};
use crate::Graph;
use crate::catalog::{self, Columns, OwnedColumn};
use crate::error::RequestError;
use crate::gather::Reduction;
use crate::pipeline::{FirstRows, Neighborhood, Output, RowsOf, Sent, ServerState, SharedTable};
use crate::sample::SamplerConfig;

const MAX_EXTRAS: u64 = 1024;

pub(super) fn plan(
    resolver: &mut Resolver,
    request: &proto::SampleRequest,
    config: &SamplerConfig,
) -> Result<Vec<Output>, RequestError> {
    let count = request.extras.len() as u64;
    at_most("extras", count, MAX_EXTRAS, "ask for them in several calls")?;
    let (mut outputs, mut names) = (Vec::new(), HashSet::new());
    for extra in &request.extras {
        require(
            (1..=MAX_NAME_BYTES).contains(&extra.name.len()) && names.insert(&extra.name),
            "each extra needs a `name` of its own, of up to 100 bytes",
        )?;
        require(
            extra.hops as usize <= config.kept_hops(),
            "an extra's `hops` are more than the batch has",
        )?;
        let mut planner = Planner {
            resolver,
            request,
            config,
            extra,
        };
        outputs.extend(match &extra.neighborhood {
            None => planner.own_rows()?,
            Some(wanted) => planner.reduced(wanted)?,
        });
    }
    Ok(outputs)
}

/// The table, provided that it is of this graph.
pub(super) fn table_of(
    graph: &Graph,
    state: ServerState,
    id: &str,
) -> Result<Arc<SharedTable>, RequestError> {
    let table = state.tables.get(id)?;
    // It may have been opened on another version, with the same nodes.
    let nodes_of = |graph: &Graph| {
        let nodes = graph.node_types.get(table.spec.node_type);
        nodes.map(|nodes| (nodes.name.clone(), nodes.digest.clone()))
    };
    let is_own =
        table.spec.graph.series == graph.series && nodes_of(&table.spec.graph) == nodes_of(graph);
    let problem = "the table is of another graph, or has no rows for the nodes that are new since it was made";
    require(is_own, problem).map(|()| table)
}

struct Planner<'a, 'b> {
    resolver: &'a mut Resolver<'b>,
    request: &'a proto::SampleRequest,
    config: &'a SamplerConfig,
    extra: &'a proto::Extra,
}

impl Planner<'_, '_> {
    fn first_rows(&self, node_type: usize) -> FirstRows {
        FirstRows {
            name: format!("extra/{}", self.extra.name),
            node_type,
            hops: self.extra.hops as usize,
        }
    }

    fn table(&self, id: &str) -> Result<Arc<SharedTable>, RequestError> {
        table_of(self.resolver.graph, self.resolver.state, id)
    }

    /// `column` is the stored one, or its kept reduction. The rows are summed as they are stored.
    fn sums(
        &mut self,
        stored: OwnedColumn,
        column: Arc<Column>,
        rows: RowsOf,
    ) -> Result<Vec<Output>, RequestError> {
        self.resolver.used.push(stored.full_name());
        let wanted = sending::transfer_dtype(self.request, stored)?;
        let codec = quantizing::of_sums(&column, wanted, None);
        let mut sent = Sent::new(column, rows, codec);
        sent.row_codec
            .take_if(|_| matches!(sent.rows, RowsOf::Whole(..)));
        Ok(sent.outputs().collect())
    }

    fn own_rows(&mut self) -> Result<Vec<Output>, RequestError> {
        match &self.extra.source {
            Some(Source::Column(name)) => {
                let stored = Columns::of_nodes(self.resolver.graph).only(name)?;
                let rows = RowsOf::First(self.first_rows(stored.owner));
                self.resolver.used.push(stored.full_name());
                let wanted = sending::transfer_dtype(self.request, stored)?;
                let place = (self.resolver.graph, self.resolver.state.indexes);
                let sent = sending::of_column(place, stored.column, rows, wanted)?;
                Ok(sent.outputs().collect())
            }
            Some(Source::Table(id)) => {
                let table = self.table(id)?;
                let rows = self.first_rows(table.spec.node_type);
                Ok(vec![Output::Table(table, rows, None)])
            }
            None => Err(RequestError::invalid("an extra needs `column` or `table`")),
        }
    }

    fn reduced(&mut self, wanted: &proto::Neighborhood) -> Result<Vec<Output>, RequestError> {
        let graph = self.resolver.graph;
        let over = Neighborhood {
            edge_type: catalog::edge_type(graph, &wanted.edge_type)?,
            without_loops: wanted.without_loops,
        };
        let edges = &graph.edge_types[over.edge_type];
        let rows = self.first_rows(edges.target);
        let reduction = match wanted.reduction() {
            proto::Reduction::Sum => Some(Reduction::Sum),
            proto::Reduction::Mean => Some(Reduction::Mean),
            proto::Reduction::Count => None,
        };
        require(
            !wanted.keep || matches!(self.extra.source, Some(Source::Column(_))),
            "only the reduction of a column can be kept",
        )?;
        match (&self.extra.source, reduction) {
            (None, None) => Ok(vec![Output::Degrees(rows, over)]),
            (Some(Source::Table(id)), Some(reduction)) => {
                let table = self.table(id)?;
                require(
                    table.spec.node_type == edges.source,
                    "an extra's table is not of its edge type's sources",
                )?;
                Ok(vec![Output::Table(table, rows, Some((over, reduction)))])
            }
            (Some(Source::Column(name)), Some(reduction)) => {
                let mut of_sources = Columns::of_nodes(graph);
                of_sources.all.retain(|owned| owned.owner == edges.source);
                let stored = of_sources.only(name)?;
                sending::refuse_ragged(stored.column)?;
                let rules = &self.config.edge_types[over.edge_type];
                // Every shard would keep a row for every node, and every request with rows of its own.
                if !wanted.keep
                    || rules.depends_on_seeds()
                    || graph.shard.is_some()
                    || graph.beneath.is_some()
                {
                    let rows = RowsOf::Whole(rows, (over, reduction));
                    return self.sums(stored, stored.column.clone(), rows);
                }
                let indexes = self.resolver.state.indexes;
                let kept = over.kept((graph, rules), (stored.column, reduction), indexes)?;
                self.sums(stored, kept, RowsOf::First(rows))
            }
            _ => Err(RequestError::invalid(
                "SUM and MEAN need a `column` or a `table`, and COUNT takes neither",
            )),
        }
    }
}
