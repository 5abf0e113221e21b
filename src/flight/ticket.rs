//! Validates a request against its graph, once, and turns it into a [`Job`].
//!
//! Nothing here reads a mapped file, so it may run beside the sockets.

use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::catalog::{self, Catalog, Columns, OwnedColumn};
use super::error::{Examples, RequestError};
use super::proto::{self, read_request::What, request::Kind};
use crate::pipeline::{Job, Output, RowList, Selection};
use crate::sample::{DRAW_VERSION, EdgeRecipe, Epoch, Fanout, MAX_SEEDS, Recipe, SeedList};
use crate::store::Store;

const MAX_HOPS: u64 = 256;
const MAX_READ_ROWS: u64 = 1 << 24;

/// A sampling request, apart from its batch index.
pub(super) struct EpochPlan {
    pub epoch: Epoch,
    pub recipe: Recipe,
    pub outputs: Vec<Output>,
}

pub(super) fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, RequestError> {
    serde_json::from_slice(json).map_err(|cause| RequestError::Malformed { cause })
}

/// The job that a ticket's JSON asks for.
pub fn plan(catalog: &Catalog, ticket: &[u8]) -> Result<Job, RequestError> {
    plan_request(catalog, &parse(ticket)?)
}

pub(super) fn plan_request(
    catalog: &Catalog,
    request: &proto::Request,
) -> Result<Job, RequestError> {
    let (_, store) = catalog.pinned(&request.graph, &request.digests)?;
    let (outputs, selection) = match &request.kind {
        Some(Kind::Sample(sample)) => plan_batch(store, sample)?,
        Some(Kind::Read(read)) => plan_read(store, read)?,
        None => return Err(RequestError::invalid("a request needs `sample` or `read`")),
    };
    Ok(Job {
        store: Arc::clone(store),
        outputs,
        selection,
    })
}

fn plan_batch(
    store: &Store,
    request: &proto::SampleRequest,
) -> Result<(Vec<Output>, Selection), RequestError> {
    let EpochPlan {
        epoch,
        recipe,
        outputs,
    } = plan_epoch(store, request)?;
    let index = request.batch_index;
    let places = epoch
        .places(index)
        .ok_or_else(|| RequestError::OutOfRange {
            what: "batch index",
            found: [index].into_iter().collect(),
            range: format!("the epoch has {} batches", epoch.num_batches()),
        })?;
    let selection = Selection::Batch {
        epoch,
        index,
        places,
        recipe,
    };
    Ok((outputs, selection))
}

pub(super) fn plan_epoch(
    store: &Store,
    request: &proto::SampleRequest,
) -> Result<EpochPlan, RequestError> {
    if request.draw_version > DRAW_VERSION {
        return Err(RequestError::invalid(format!(
            "draw_version {} is newer than this server's {DRAW_VERSION}; upgrade the server",
            request.draw_version
        )));
    }
    let seeds = (request.seeds.as_ref())
        .ok_or_else(|| RequestError::invalid("a sample request needs `seeds`"))?;
    let (seed_type, list) = seed_list(store, seeds)?;
    let epoch = Epoch {
        list,
        seed: request.seed,
        number: request.epoch,
        batch_size: (seeds.batch_size > 0).then_some(seeds.batch_size),
        shuffle: seeds.shuffle,
        drop_last: seeds.drop_last,
    };
    let largest = epoch.places(0).map_or(0, |places| places.end);
    at_most("seeds", largest, MAX_SEEDS, "use a smaller batch_size")?;

    let node_columns = chosen(Columns::of_nodes(store), request.node_columns.as_ref())?;
    let edge_columns = chosen(Columns::of_edges(store), request.edge_columns.as_ref())?;
    let keep_ids = request.edge_ids.unwrap_or(true);
    let fanouts = fanouts(store, request)?;
    let recipe = Recipe {
        seed_type,
        hops: fanouts.first().map_or(request.fanout.len(), Vec::len),
        edge_types: (fanouts.into_iter().enumerate())
            .map(|(index, fanouts)| EdgeRecipe {
                fanouts,
                keep_ids,
                keep_positions: edge_columns.iter().any(|owned| owned.owner == index),
            })
            .collect(),
    };

    let mut outputs: Vec<Output> = (0..store.node_types.len()).map(Output::NodeIds).collect();
    for index in 0..store.edge_types.len() {
        outputs.push(Output::EdgeIndex(index));
        outputs.extend(keep_ids.then_some(Output::EdgeIds(index)));
    }
    outputs.extend((node_columns.iter()).map(|of| Output::NodeColumn(of.owner, of.column.clone())));
    outputs.extend((edge_columns.iter()).map(|of| Output::EdgeColumn(of.owner, of.column.clone())));
    Ok(EpochPlan {
        epoch,
        recipe,
        outputs,
    })
}

fn chosen<'a>(
    columns: Columns<'a>,
    names: Option<&proto::Names>,
) -> Result<Vec<OwnedColumn<'a>>, RequestError> {
    match names {
        None => Ok(columns.all),
        Some(wanted) => columns.matching(&wanted.names),
    }
}

fn seed_list(store: &Store, seeds: &proto::Seeds) -> Result<(usize, SeedList), RequestError> {
    let node_type = catalog::node_type(store, &seeds.node_type)?;
    let count = store.node_types[node_type].count;
    let list = match (&seeds.ids[..], seeds.split.as_str(), seeds.all) {
        (ids, "", false) => SeedList::Listed(node_numbers("seeds", ids, count)?),
        ([], "", true) => SeedList::All(count),
        ([], split, false) => {
            let mut splits = Columns::splits(store);
            splits.all.retain(|owned| owned.owner == node_type);
            SeedList::Split(splits.only(split)?.column.clone())
        }
        _ => {
            let problem = "seeds take only one of `ids`, `split` and `all`";
            return Err(RequestError::invalid(problem));
        }
    };
    Ok((node_type, list))
}

/// For each edge type, the fan-out of each hop.
fn fanouts(
    store: &Store,
    request: &proto::SampleRequest,
) -> Result<Vec<Vec<Fanout>>, RequestError> {
    let mut lists = vec![&request.fanout; store.edge_types.len()];
    for (name, own) in &request.edge_fanouts {
        lists[catalog::edge_type(store, name)?] = &own.hops;
    }
    let hops = lists
        .first()
        .map_or(request.fanout.len(), |list| list.len());
    at_most("hops", hops as u64, MAX_HOPS, "shorten the fan-out list")?;
    if lists.iter().any(|list| list.len() != hops) {
        let problem = "every edge type needs a fan-out list of the same length";
        return Err(RequestError::invalid(problem));
    }
    let fanout = |&count: &i64| match count {
        -1 => Ok(Fanout::All),
        0.. if request.replace => Ok(Fanout::WithReplacement(count as u64)),
        0.. => Ok(Fanout::Distinct(count as u64)),
        _ => Err(RequestError::invalid(format!(
            "the fan-out {count} is negative; use -1 for all neighbours"
        ))),
    };
    (lists.iter().map(|list| list.iter().map(fanout).collect())).collect()
}

fn plan_read(
    store: &Store,
    request: &proto::ReadRequest,
) -> Result<(Vec<Output>, Selection), RequestError> {
    let edge_rows = |edge_type: usize| {
        let edges = &store.edge_types[edge_type];
        let count = match edges.has_gaps && request.range.is_none() {
            true => edges.num_ids,
            false => edges.adjacency.num_edges(),
        };
        rows(request, count).map(|rows| Selection::Edges(edge_type, rows))
    };
    let (output, selection) = match &request.what {
        Some(What::NodeColumn(name)) => {
            let OwnedColumn { owner, column, .. } = Columns::of_nodes(store).only(name)?;
            let rows = rows(request, column.rows.count())?;
            let output = Output::NodeColumn(owner, column.clone());
            (output, Selection::Nodes(rows))
        }
        Some(What::Split(name)) => {
            let OwnedColumn { owner, column, .. } = Columns::splits(store).only(name)?;
            let places = rows(request, column.split().unwrap_or_default().len() as u64)?;
            let selection = Selection::Split(column.clone(), places);
            (Output::NodeIds(owner), selection)
        }
        Some(What::EdgeColumn(name)) => {
            let OwnedColumn { owner, column, .. } = Columns::of_edges(store).only(name)?;
            (Output::EdgeColumn(owner, column.clone()), edge_rows(owner)?)
        }
        Some(What::EdgeIndex(name)) => {
            let edge_type = catalog::edge_type(store, name)?;
            (Output::EdgeIndex(edge_type), edge_rows(edge_type)?)
        }
        None => {
            let problem = "a read needs one of `node_column`, `edge_column`, `edge_index`, `split`";
            return Err(RequestError::invalid(problem));
        }
    };
    Ok((vec![output], selection))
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

pub(super) fn node_numbers(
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

pub(super) fn at_most(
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
