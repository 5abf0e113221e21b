//! Every question that a peer can ask, and the work that answers it.

use std::ops::Range;
use std::sync::Arc;

use super::PipelineError;
use crate::gather::{NarrowAsked, ScanAsked};
use crate::index::{Indexes, ListedAsked, Owner, SUPPLIED_PREFIX, SupplyAsked, SuspectsAsked};
use crate::sample::{Allowance, HazardsAsked, PicksAsked};
use crate::store::shards::{PeerError, RowsAsked, TableName, Topic, decode, encode};
use crate::store::{Column, EdgeType, Rows, Store, collect_rows};

type Outcome<T> = Result<T, PipelineError>;
type Planner = dyn FnOnce(&Store, &Indexes) -> Outcome<Work> + Send;
type Worker = dyn Fn(&Store, Allowance) -> Outcome<Vec<u8>> + Send + Sync;

pub(super) struct Question {
    /// Whether planning may wait.
    pub needs_indexes: bool,
    pub plan: Box<Planner>,
}

pub(super) struct Work {
    /// The memory that it is known to need. It may claim more.
    pub least_bytes: u64,
    /// It runs again after its memory was not free.
    pub run: Arc<Worker>,
}

fn question(
    needs_indexes: bool,
    plan: impl FnOnce(&Store, &Indexes) -> Outcome<Work> + Send + 'static,
) -> Question {
    let plan = Box::new(plan);
    Question {
        needs_indexes,
        plan,
    }
}

fn work(
    least_bytes: u64,
    run: impl Fn(&Store, Allowance) -> Outcome<Vec<u8>> + Send + Sync + 'static,
) -> Outcome<Work> {
    let run = Arc::new(run);
    Ok(Work { least_bytes, run })
}

impl Question {
    pub fn decode(topic: Topic, bytes: &[u8]) -> Result<Self, PeerError> {
        Ok(match topic {
            Topic::Rows => rows(decode(bytes)?),
            Topic::Run => run_of_rows(decode(bytes)?),
            Topic::NarrowRows => narrow_rows(decode(bytes)?),
            Topic::Picks => picks(decode(bytes)?),
            Topic::Ends => ends(decode(bytes)?),
            Topic::Scan => scan(decode(bytes)?),
            Topic::TrueCount => true_count(decode(bytes)?),
            Topic::ListedEdges => listed_edges(decode(bytes)?),
            Topic::Suspects => suspects(decode(bytes)?),
            Topic::Hazards => hazards(decode(bytes)?),
            Topic::Supply => supply(decode(bytes)?),
        })
    }
}

fn rows(asked: RowsAsked) -> Question {
    question(is_supplied(&asked.table), |store, indexes| {
        let column = column_of(&asked.table, store, indexes)?;
        let bytes = bytes_of(rows_of(&asked.table, store, &column)?, &asked)?;
        work(bytes, move |store, _| {
            Ok(collect_rows(
                rows_of(&asked.table, store, &column)?,
                &asked.indices,
            ))
        })
    })
}

fn run_of_rows((table, rows): (TableName, Range<u64>)) -> Question {
    question(is_supplied(&table), move |store, indexes| {
        let column = holding_rows(column_of(&table, store, indexes)?, &rows)?;
        let bytes = (rows.end - rows.start) * column.rows.row_bytes() as u64;
        work(bytes, move |_, _| {
            Ok(Vec::from_iter(column.rows.runs(rows.clone())).concat())
        })
    })
}

fn narrow_rows(asked: NarrowAsked<'static>) -> Question {
    question(is_supplied(&asked.rows.table), |store, indexes| {
        let column = column_of(&asked.rows.table, store, indexes)?.ok_or(PeerError::Malformed)?;
        let bytes = bytes_of(&column.rows, &asked.rows)?;
        work(bytes, move |_, _| Ok(asked.answer(column.clone())?))
    })
}

fn picks(asked: PicksAsked) -> Question {
    question(asked.needs_indexes(), |store, indexes| {
        let plan = asked.plan(store, indexes)?;
        work(
            0,
            move |store, allowance| Ok(plan.answer(store, allowance)?),
        )
    })
}

fn ends(asked: RowsAsked) -> Question {
    question(false, |store, _| {
        work(
            bytes_of(rows_of(&asked.table, store, &None)?, &asked)?,
            move |store, _| {
                let adjacency = &store.edge_type(&asked.table.owner)?.adjacency;
                Ok(encode(&Vec::from_iter(
                    asked.indices.iter().map(|&at| adjacency.ends(at)),
                )))
            },
        )
    })
}

fn scan(asked: ScanAsked) -> Question {
    question(false, |_, _| {
        work(0, move |store, allowance| {
            let edges = store.edge_type(&asked.edge_type)?;
            let owners = store.node_types[edges.target]
                .owners
                .as_ref()
                .expect("it is a shard");
            Ok(encode(&asked.run(
                edges,
                owners.nodes(owners.group.own.index),
                allowance.cancelled,
            )))
        })
    })
}

fn true_count((table, rows): (TableName, Range<u64>)) -> Question {
    question(is_supplied(&table), move |store, indexes| {
        let column = holding_rows(column_of(&table, store, indexes)?, &rows)?;
        work(0, move |_, _| {
            Ok(encode(&column.count_true_in(rows.clone())))
        })
    })
}

fn listed_edges((targets, asked): (Range<u32>, ListedAsked)) -> Question {
    let table = TableName {
        owner: asked.edge_type.clone(),
        column: asked.split.clone(),
    };
    question(is_supplied(&table), move |store, indexes| {
        let split = column_of(&table, store, indexes)?;
        work(0, move |store, _| {
            let edges = holding_edges(store, &asked.edge_type, &targets)?;
            Ok(encode(
                &asked.page((edges, split.as_deref()), targets.clone()),
            ))
        })
    })
}

fn suspects((targets, asked): (Range<u32>, SuspectsAsked)) -> Question {
    question(true, |store, indexes| {
        let held_out =
            indexes.held_out((store, store.edge_type(&asked.edge_type)?), &asked.masking)?;
        let held_out = held_out.ok_or(PeerError::Malformed)?;
        work(0, move |store, _| {
            let edges = holding_edges(store, &asked.edge_type, &targets)?;
            Ok(encode(&asked.page((edges, &held_out), targets.clone())))
        })
    })
}

fn hazards(asked: HazardsAsked) -> Question {
    question(asked.rules.need_indexes(), |store, indexes| {
        let recipe = asked.rules.recipe(store, indexes)?;
        work(0, move |store, _| {
            Ok(encode(&asked.answer((
                store.edge_type(&asked.rules.edge_type)?,
                &recipe,
            ))?))
        })
    })
}

fn supply(asked: SupplyAsked) -> Question {
    question(true, move |store, indexes| {
        let (owner, values) = (Owner::named(store, &asked.owner)?, &asked.values);
        PeerError::unless(values.len() as u64 == owner.num_ids() * asked.dtype.size() as u64)?;
        indexes.supply(owner, asked.dtype, values)?;
        work(0, |_, _| Ok(Vec::new()))
    })
}

fn is_supplied(table: &TableName) -> bool {
    (table.column.as_ref()).is_some_and(|name| name.starts_with(SUPPLIED_PREFIX))
}

fn column_of(table: &TableName, store: &Store, indexes: &Indexes) -> Outcome<Option<Arc<Column>>> {
    let owner = Owner::named(store, &table.owner)?;
    Ok((table
        .column
        .as_ref()
        .map(|name| indexes.column(owner, name)))
    .transpose()?)
}

fn rows_of<'a>(
    table: &TableName,
    store: &'a Store,
    column: &'a Option<Arc<Column>>,
) -> Outcome<&'a Rows> {
    Ok(match column {
        Some(column) => &column.rows,
        None => store.edge_type(&table.owner)?.adjacency.records(),
    })
}

/// Provided that they are all here.
fn bytes_of(rows: &Rows, asked: &RowsAsked) -> Result<u64, PeerError> {
    let held = rows.held();
    PeerError::unless(rows.row_bytes() > 0 && asked.indices.iter().all(|at| held.contains(at)))?;
    Ok((asked.indices.len() * rows.row_bytes()) as u64)
}

fn holding_rows(column: Option<Arc<Column>>, rows: &Range<u64>) -> Result<Arc<Column>, PeerError> {
    (column.filter(|column| covers(column.rows.held(), rows))).ok_or(PeerError::Malformed)
}

fn holding_edges<'a>(
    store: &'a Store,
    edge_type: &str,
    targets: &Range<u32>,
) -> Result<&'a EdgeType, PeerError> {
    let edges = store.edge_type(edge_type)?;
    PeerError::unless(covers(edges.adjacency.held_targets(), targets)).map(|()| edges)
}

fn covers<T: Ord>(held: Range<T>, asked: &Range<T>) -> bool {
    [&held.start, &asked.start, &asked.end, &held.end].is_sorted()
}
