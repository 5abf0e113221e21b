//! Every question that a peer can ask, and the work that answers it.

use std::ops::Range;
use std::sync::Arc;

use super::PipelineError;
use crate::gather::{NarrowAsked, ScanAsked};
use crate::index::{Indexes, ListedAsked, Owner, SUPPLIED_PREFIX, SupplyAsked, SuspectsAsked};
use crate::sample::{Allowance, HazardsAsked, PicksAsked};
use crate::store::shards::{PeerError, RowsAsked, TableName, Topic, decode, encode};
use crate::store::{Column, EdgeType, Rows, Store, copy_rows};

/// It may run again, after its memory was not free.
type Work = Arc<dyn Fn(Allowance) -> Result<Vec<u8>, PipelineError> + Send + Sync>;

pub(super) enum Question {
    Rows(RowsAsked),
    NarrowRows(NarrowAsked<'static>),
    Picks(PicksAsked<'static>),
    Ends(RowsAsked),
    Scan((Range<u32>, ScanAsked)),
    TrueCount((TableName, Range<u64>)),
    ListedEdges((Range<u32>, ListedAsked)),
    Suspects((Range<u32>, SuspectsAsked)),
    Hazards(HazardsAsked),
    Supply(SupplyAsked),
}

impl Question {
    pub fn decode(topic: Topic, bytes: &[u8]) -> Result<Self, PeerError> {
        match topic {
            Topic::Rows => decode(bytes).map(Self::Rows),
            Topic::NarrowRows => decode(bytes).map(Self::NarrowRows),
            Topic::Picks => decode(bytes).map(Self::Picks),
            Topic::Ends => decode(bytes).map(Self::Ends),
            Topic::Scan => decode(bytes).map(Self::Scan),
            Topic::TrueCount => decode(bytes).map(Self::TrueCount),
            Topic::ListedEdges => decode(bytes).map(Self::ListedEdges),
            Topic::Suspects => decode(bytes).map(Self::Suspects),
            Topic::Hazards => decode(bytes).map(Self::Hazards),
            Topic::Supply => decode(bytes).map(Self::Supply),
        }
    }

    /// Whether [`Question::plan`] may wait.
    pub fn needs_indexes(&self) -> bool {
        let is_supplied = |rows: &RowsAsked| {
            (rows.table.column.as_ref()).is_some_and(|name| name.starts_with(SUPPLIED_PREFIX))
        };
        match self {
            Self::Rows(rows) | Self::Ends(rows) => is_supplied(rows),
            Self::NarrowRows(asked) => is_supplied(&asked.rows),
            Self::Picks(asked) => asked.needs_indexes(),
            _ => true,
        }
    }

    pub fn plan(self, store: Arc<Store>, indexes: &Indexes) -> Result<Work, PipelineError> {
        let column_of = |table: &TableName| {
            let owner = Owner::named(&store, &table.owner)?;
            let column = table
                .column
                .as_ref()
                .map(|name| indexes.column(owner, name));
            Ok::<_, PipelineError>(column.transpose()?)
        };
        Ok(match self {
            Self::Rows(asked) => {
                let column = column_of(&asked.table)?;
                Arc::new(move |allowance| {
                    let rows = match &column {
                        Some(column) => &column.rows,
                        None => store.edge_type(&asked.table.owner)?.adjacency.records(),
                    };
                    let mut answer = vec![0; admit_rows(rows, &asked, allowance)?];
                    copy_rows(rows, &asked.indices, &mut answer);
                    Ok(answer)
                })
            }
            Self::NarrowRows(asked) => {
                let column = column_of(&asked.rows.table)?.ok_or(PeerError::Malformed)?;
                Arc::new(move |allowance| {
                    admit_rows(&column.rows, &asked.rows, allowance)?;
                    Ok(asked.answer(column.clone())?)
                })
            }
            Self::Picks(asked) => {
                let plan = asked.plan(&store, indexes)?;
                Arc::new(move |allowance| Ok(plan.answer(&store, allowance)?))
            }
            Self::Ends(asked) => Arc::new(move |allowance| {
                let adjacency = &store.edge_type(&asked.table.owner)?.adjacency;
                admit_rows(adjacency.records(), &asked, allowance)?;
                let ends = asked.indices.iter().map(|&at| adjacency.ends(at));
                Ok(encode(&Vec::from_iter(ends)))
            }),
            Self::Scan((targets, asked)) => Arc::new(move |allowance| {
                let edges = holding(&store, &asked.edge_type, &targets)?;
                Ok(encode(&asked.run(
                    edges,
                    targets.clone(),
                    allowance.cancelled,
                )))
            }),
            Self::TrueCount((table, rows)) => {
                let column: Arc<Column> = column_of(&table)?.ok_or(PeerError::Malformed)?;
                PeerError::unless(covers(column.rows.held(), &rows))?;
                Arc::new(move |_| Ok(encode(&column.count_true_in(rows.clone()))))
            }
            Self::ListedEdges((targets, asked)) => {
                let split = column_of(&TableName {
                    owner: asked.edge_type.clone(),
                    column: asked.split.clone(),
                })?;
                Arc::new(move |_| {
                    let edges = holding(&store, &asked.edge_type, &targets)?;
                    Ok(encode(
                        &asked.page((edges, split.as_deref()), targets.clone()),
                    ))
                })
            }
            Self::Suspects((targets, asked)) => {
                let edges = store.edge_type(&asked.edge_type)?;
                let held_out = indexes.held_out((&store, edges), &asked.masking)?;
                let held_out = held_out.ok_or(PeerError::Malformed)?;
                Arc::new(move |_| {
                    let edges = holding(&store, &asked.edge_type, &targets)?;
                    Ok(encode(&asked.page((edges, &held_out), targets.clone())))
                })
            }
            Self::Hazards(asked) => {
                let recipe = asked.rules.recipe(&store, indexes)?;
                Arc::new(move |_| {
                    let edges = store.edge_type(&asked.rules.edge_type)?;
                    Ok(encode(&asked.answer((edges, &recipe))?))
                })
            }
            Self::Supply(SupplyAsked {
                owner,
                dtype,
                values,
            }) => {
                let owner = Owner::named(&store, &owner)?;
                PeerError::unless(values.len() as u64 == owner.num_ids() * dtype.size() as u64)?;
                indexes.supply(owner, dtype, &values)?;
                Arc::new(|_| Ok(Vec::new()))
            }
        })
    }
}

/// Checks that they are here, and claims their bytes, which it returns.
fn admit_rows(
    rows: &Rows,
    asked: &RowsAsked,
    allowance: Allowance,
) -> Result<usize, PipelineError> {
    let held = rows.held();
    PeerError::unless(rows.row_bytes() > 0 && asked.indices.iter().all(|at| held.contains(at)))?;
    let bytes = asked.indices.len() * rows.row_bytes();
    (allowance.claim)(bytes as u64)?;
    Ok(bytes)
}

fn holding<'a>(
    store: &'a Store,
    edge_type: &str,
    targets: &Range<u32>,
) -> Result<&'a EdgeType, PeerError> {
    let edges = store.edge_type(edge_type)?;
    PeerError::unless(covers(edges.adjacency.held_targets(), targets)).map(|()| edges)
}

fn covers<T: Ord>(held: Range<T>, asked: &Range<T>) -> bool {
    held.start <= asked.start && asked.end <= held.end
}
