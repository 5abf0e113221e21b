//! A validated request, and the synchronous work that turns it into tensors.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::output::{Edges, Material, Nodes, Output};
use crate::gather::{Tensor, find_edge_range, find_edges};
use crate::sample::{Recipe, Roots, SampleError, Sampler, Seeds, hottest};
use crate::store::{Column, Store};

#[derive(Debug)]
pub struct Job {
    pub store: Arc<Store>,
    pub outputs: Vec<Output>,
    pub selection: Selection,
}

/// Which nodes and edges the outputs are about. All numbers in here are in range.
#[derive(Debug)]
pub enum Selection {
    Batch(Box<Batch>),
    /// The likeliest nodes of the batch's epoch, as far as their rows fit the budget.
    Hottest {
        batch: Box<Batch>,
        row_bytes: Vec<u64>,
        budget: u64,
    },
    Nodes(RowList),
    /// These places in the column's split.
    Split(Arc<Column>, RowList),
    /// These rows of an edge type's `edge_index`.
    Edges(usize, RowList),
}

#[derive(Debug)]
pub struct Batch {
    pub seeds: Seeds,
    pub index: u64,
    pub recipe: Recipe,
}

impl Batch {
    pub fn roots(&self, store: &Store, cancelled: &AtomicBool) -> Result<Roots, SampleError> {
        (self.seeds).roots(store, (self.index, self.recipe.scope), cancelled)
    }
}

/// A range is spelled out only once its job has a turn, since that may take a hundred megabytes.
#[derive(Debug)]
pub enum RowList {
    Listed(Vec<u64>),
    Range(Range<u64>),
}

impl RowList {
    fn map<T, List: FromIterator<T>>(self, convert: impl Fn(u64) -> T) -> List {
        match self {
            Self::Listed(rows) => rows.into_iter().map(convert).collect(),
            Self::Range(rows) => rows.map(convert).collect(),
        }
    }
}

#[derive(Debug)]
pub struct Reply {
    /// One for each output.
    pub tensors: Vec<Tensor>,
    /// For each type, the counts hop by hop. Empty unless a batch was sampled.
    pub nodes_per_hop: Vec<Vec<u32>>,
    pub edges_per_hop: Vec<Vec<u32>>,
}

impl Job {
    pub fn run(self, sampler: &Sampler, cancelled: &AtomicBool) -> Result<Reply, SampleError> {
        let store = &self.store;
        let mut material = Material::default();
        let listed = |numbers| Nodes {
            numbers,
            ..Nodes::default()
        };
        // A read is of a single type, so it may stand in for every type.
        let of_every_type = |numbers| vec![listed(numbers); store.node_types.len()];
        match self.selection {
            Selection::Batch(batch) => {
                let roots = batch.roots(store, cancelled)?;
                let subgraph = sampler.sample(store, &batch.recipe, &roots, cancelled)?;
                material = Material::of_batch(roots, subgraph);
            }
            Selection::Hottest {
                batch,
                row_bytes,
                budget,
            } => {
                let epoch = (&batch.seeds, &batch.recipe);
                let nodes = hottest(store, epoch, (&row_bytes, budget), cancelled)?;
                material.nodes = nodes
                    .into_iter()
                    .map(|nodes| listed(nodes.into()))
                    .collect();
            }
            Selection::Nodes(rows) => material.nodes = of_every_type(rows.map(|row| row as u32)),
            Selection::Split(column, places) => {
                let split = column.split().unwrap_or_default();
                material.nodes = of_every_type(places.map(|place| split[place as usize]));
            }
            Selection::Edges(edge_type, rows) => {
                let found = read_edges(store, edge_type, &rows, cancelled)?;
                material.edges = vec![found; store.edge_types.len()];
            }
        }
        let mut tensors = Vec::new();
        for output in &self.outputs {
            tensors.push(output.tensor(store, &material, tensors.last()));
        }
        Ok(Reply {
            tensors,
            nodes_per_hop: material.nodes_per_hop,
            edges_per_hop: material.edges_per_hop,
        })
    }
}

fn read_edges(
    store: &Store,
    edge_type: usize,
    rows: &RowList,
    cancelled: &AtomicBool,
) -> Result<Edges, SampleError> {
    let edge_type = &store.edge_types[edge_type];
    let found = match rows {
        RowList::Listed(rows) => find_edges(edge_type, rows, cancelled),
        RowList::Range(rows) => find_edge_range(edge_type, rows.clone(), cancelled),
    };
    match found {
        Some(found) => Ok(Edges {
            sources: found.sources.into(),
            targets: found.targets.into(),
            positions: found.positions.into(),
            ..Edges::default()
        }),
        None if cancelled.load(Ordering::Relaxed) => Err(SampleError::Cancelled),
        None if edge_type.has_gaps && matches!(rows, RowList::Listed(_)) => {
            Err(SampleError::UnusedId {
                edge_type: edge_type.name.clone(),
            })
        }
        None => Err(SampleError::Damaged {
            edge_type: edge_type.name.clone(),
        }),
    }
}
