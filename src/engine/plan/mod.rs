//! Validates a request against its graph, once, and turns it into a [`Job`].

mod batch;
mod choice;
mod config;
mod extras;
mod fields;
mod hottest;
mod links;
mod named_seeds;
mod new_rows;
mod norms;
mod parts;
mod quantizing;
mod read;
mod resolver;
mod rows;
mod rules;
mod seeds;
mod sending;

use std::sync::Arc;

pub use batch::{EpochPlan, plan_epoch};
pub use fields::fields;
use hopfeed_proto::{self as proto, request::Kind};
pub use named_seeds::with_numbers;
use resolver::Resolver;

use super::catalog::Catalog;
use super::error::{Examples, RequestError};
use crate::pipeline::{Job, Selection, ServerState};
use crate::{Graph, derive};

/// The name of the request's graph, and the graph after the request's transforms or with its rows.
pub fn graph_of<'a>(
    catalog: &'a Catalog,
    state: ServerState,
    request: &proto::Request,
) -> Result<(&'a str, Arc<Graph>), RequestError> {
    let (name, graph) = catalog.graph_of(request, state.indexes.may_wait())?;
    let graph = derive::of_request(graph, state.indexes, request)?;
    let mut later_types = graph.edge_types.iter().map(|edges| &edges.name);
    if !(request.edge_type_order.iter()).all(|wanted| later_types.any(|own| own == wanted)) {
        return Err(RequestError::Reordered);
    }
    if request.new_rows.is_empty() {
        return Ok((name, graph));
    }
    let is_listed =
        |sample: &proto::SampleRequest| !sample.seeds.as_ref().is_some_and(links::is_stored);
    require(
        matches!(&request.kind, Some(Kind::Sample(sample)) if is_listed(sample)),
        "`new_rows` are for a `sample` that lists its seeds",
    )?;
    Ok((name, new_rows::lay(&graph, &request.new_rows)?.into()))
}

pub fn plan_request(
    catalog: &Catalog,
    state: ServerState,
    request: &proto::Request,
) -> Result<Job, RequestError> {
    let (name, graph) = graph_of(catalog, state, request)?;
    let graph = &graph;
    let (outputs, selection) = match &request.kind {
        Some(Kind::Sample(sample)) => {
            let EpochPlan { batch, outputs, .. } = plan_epoch(graph, state, sample)?;
            let epoch = &batch.seeds.epoch;
            if epoch.places(batch.index).is_none() {
                return Err(RequestError::OutOfRange {
                    what: "batch index",
                    found: [batch.index].into_iter().collect(),
                    range: format!("the epoch has {} batches", epoch.num_batches()),
                });
            }
            (outputs, Selection::Batch(Box::new(batch)))
        }
        Some(Kind::Read(read)) => read::plan_read(graph, state, read)?,
        Some(Kind::Hottest(wanted)) => hottest::plan_hottest(graph, state, wanted)?,
        Some(Kind::Rows(wanted)) => rows::plan_rows(&mut Resolver::new(graph, state), wanted)?,
        None => {
            return Err(RequestError::invalid(
                "a request needs `sample`, `read`, `hottest` or `rows`",
            ));
        }
    };
    Ok(Job {
        graph_name: name.into(),
        graph: Arc::clone(graph),
        outputs,
        selection,
    })
}

pub fn require(holds: bool, problem: &str) -> Result<(), RequestError> {
    match holds {
        true => Ok(()),
        false => Err(RequestError::invalid(problem)),
    }
}

pub fn node_numbers(
    what: &'static str,
    numbers: &[i64],
    count: u32,
) -> Result<Vec<u32>, RequestError> {
    all_below(what, numbers, count.into())?;
    Ok(numbers.iter().map(|&number| number as u32).collect())
}

fn all_below(what: &'static str, numbers: &[i64], count: u64) -> Result<(), RequestError> {
    let is_outside = |number: &&i64| !u64::try_from(**number).is_ok_and(|number| number < count);
    let found: Examples = numbers.iter().filter(is_outside).collect();
    if found.is_empty() {
        return Ok(());
    }
    Err(RequestError::OutOfRange {
        what,
        found,
        range: format!("use numbers from 0 to below {count}, not original ids"),
    })
}

pub fn at_most(
    what: &'static str,
    count: u64,
    limit: u64,
    remedy: &'static str,
) -> Result<(), RequestError> {
    if count <= limit {
        return Ok(());
    }
    Err(RequestError::TooMany {
        what,
        count,
        limit,
        remedy,
    })
}
