//! Lays a request's own rows over its graph.

use std::sync::Arc;

use arrow_array::RecordBatch;
use hopfeed_proto as proto;
use hopfeed_schema::later::{Binding, Converter, Failure, Mode, Owner, Refused, types_of_tables};
use hopfeed_schema::{Header, Misfit, Values, arrow_lists, arrow_values};
use hopfeed_store::{Edge, EdgeType, Rows, Span, StoreReader};

use super::{at_most, require};
use crate::error::{Quoted, RequestError};
use crate::source::PeerError;
use crate::{Graph, GraphSource};

/// The rows of all of a request's tables.
pub const MAX_NEW_ROWS: u64 = 10_000;
const REMEDY: &str = "send fewer in each request, or append them to the store";

impl StoreReader for dyn GraphSource {
    type Error = PeerError;

    fn spans(&self, edges: &EdgeType, targets: &[u32]) -> Result<Vec<Span>, PeerError> {
        self.find_spans(edges, targets)
    }

    fn edges(&self, edges: &EdgeType, positions: &[u64]) -> Result<Vec<Edge>, PeerError> {
        self.read_edges(edges, positions)
    }

    fn rows(&self, rows: &Rows, indices: &[u64]) -> Result<Vec<u8>, PeerError> {
        let mut out = vec![0; indices.len() * rows.row_bytes()];
        if !out.is_empty() {
            self.copy_rows(rows, indices, &mut out)?;
        }
        Ok(out)
    }
}

fn refusal(table: &str, row: Option<usize>, problem: &str) -> RequestError {
    let row = row.map_or(String::new(), |row| format!(", row {row}"));
    // What follows is a remedy in the flags of a build.
    let cause = problem
        .rsplit_once("; ")
        .filter(|(_, remedy)| remedy.contains(" --"));
    let problem = cause.map_or(problem, |(cause, _)| cause);
    RequestError::invalid(format!(
        "in the new table {}{row}: {problem}",
        Quoted::from(table)
    ))
}

/// The graph as it would be after an append of the tables.
pub(super) fn lay(graph: &Graph, tables: &[proto::NewRows]) -> Result<Graph, RequestError> {
    let schema = graph.manifest.schema.as_ref().ok_or_else(|| {
        RequestError::invalid(
            "an earlier release built this store, so it does not remember how its tables were \
             read; run `hopfeed append STORE --spec FILE` once",
        )
    })?;
    let names = Vec::from_iter(tables.iter().map(|table| &*table.table));
    let types = types_of_tables(graph, schema, &names).map_err(RequestError::invalid)?;
    let mut converter = Converter::new((graph, schema), &graph.vocabularies, Mode::Request);
    let mut num_rows = 0;
    for (table, types) in tables.iter().zip(&types) {
        require(
            !table.arrow.is_empty(),
            "each of `new_rows` needs its rows, as an Arrow stream",
        )?;
        let batches = proto::read_stream(&table.arrow)
            .map_err(|problem| refusal(&table.table, None, &problem))?;
        num_rows += batches
            .iter()
            .map(|batch| batch.num_rows() as u64)
            .sum::<u64>();
        at_most("new rows", num_rows, MAX_NEW_ROWS, REMEDY)?;
        convert(&mut converter, (&table.table, types), &batches)?;
    }
    let name_of = |owner: Owner| {
        let table = types.iter().position(|types| types.contains(&owner));
        table.map_or(owner.name(graph), |table| names[table])
    };
    let delta = converter
        .finish(&*graph.source)
        .map_err(|failure| match failure {
            Failure::Refused(Refused {
                owner,
                row,
                problem,
            }) => refusal(name_of(owner), row, &problem),
            Failure::Reading(error) => error.into(),
        })?;
    Ok(graph.with_segment(Arc::new(delta.to_layer(graph, &*graph.source)?))?)
}

fn convert(
    converter: &mut Converter,
    (name, types): (&str, &[Owner]),
    batches: &[RecordBatch],
) -> Result<(), RequestError> {
    let Some(first) = batches.iter().find(|batch| batch.num_rows() > 0) else {
        return Ok(());
    };
    let names = Vec::from_iter(
        first
            .schema_ref()
            .fields()
            .iter()
            .map(|of| of.name().clone()),
    );
    let header = Header {
        width: names.len(),
        names: &names,
        constants: &[],
    };
    let bindings = converter
        .bind(types, header, &[])
        .map_err(|problem| refusal(name, None, &problem))?;
    let mut first_row = 0;
    for batch in batches.iter().filter(|batch| batch.num_rows() > 0) {
        let refuse = |Misfit { row, problem }| refusal(name, Some(first_row + row), &problem);
        let mut columns = Vec::from_iter(names.iter().map(|_| Values::Missing));
        for (field, is_ragged) in bindings.iter().flat_map(Binding::fields) {
            let read = if is_ragged { arrow_lists } else { arrow_values };
            columns[field] = read(batch.column(field)).map_err(|Misfit { row, problem }| {
                let problem = format!("column {} {problem}", Quoted::from(&*names[field]));
                refuse(Misfit { row, problem })
            })?;
        }
        for binding in &bindings {
            (converter.add(binding, batch.num_rows(), &|field| &columns[field])).map_err(refuse)?;
        }
        first_row += batch.num_rows();
    }
    Ok(())
}
