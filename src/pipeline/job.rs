//! A validated request, and the synchronous work that turns it into tensors.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow_buffer::{Buffer, ScalarBuffer};

use crate::gather::{Tensor, find_edge_range, find_edges};
use crate::sample::{Epoch, Recipe, SampleError, Sampler};
use crate::store::{Column, Dtype, Store};

/// One tensor of a reply. The number is the index of its node type or edge type.
#[derive(Clone, Debug)]
pub enum Output {
    NodeIds(usize),
    EdgeIndex(usize),
    EdgeIds(usize),
    NodeColumn(usize, Arc<Column>),
    EdgeColumn(usize, Arc<Column>),
}

#[derive(Debug)]
pub struct Job {
    pub store: Arc<Store>,
    pub outputs: Vec<Output>,
    pub selection: Selection,
}

/// Which nodes and edges the outputs are about. All numbers in here are in range.
#[derive(Debug)]
pub enum Selection {
    Batch {
        epoch: Epoch,
        index: u64,
        places: Range<u64>,
        recipe: Recipe,
    },
    Nodes(RowList),
    /// These places in the column's split.
    Split(Arc<Column>, RowList),
    /// These rows of an edge type's `edge_index`.
    Edges(usize, RowList),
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

#[derive(Clone)]
struct Edges {
    sources: ScalarBuffer<u32>,
    targets: ScalarBuffer<u32>,
    id_words: Buffer,
    positions: ScalarBuffer<u64>,
}

impl Job {
    pub fn run(self, sampler: &Sampler, cancelled: &AtomicBool) -> Result<Reply, SampleError> {
        let store = &self.store;
        let mut nodes: Vec<ScalarBuffer<u32>> = Vec::new();
        let mut edges = Vec::new();
        let (mut nodes_per_hop, mut edges_per_hop) = (Vec::new(), Vec::new());
        // A read has a single output, so it may stand in for every type.
        match self.selection {
            Selection::Batch {
                epoch,
                index,
                places,
                recipe,
            } => {
                let (seeds, key) = (epoch.seeds(places), epoch.batch_key(index));
                let subgraph = sampler.sample(store, &recipe, &seeds, key, cancelled)?;
                for sampled in subgraph.nodes {
                    nodes.push(sampled.numbers.into());
                    nodes_per_hop.push(sampled.per_hop);
                }
                for sampled in subgraph.edges {
                    edges.push(Edges {
                        sources: sampled.sources.into(),
                        targets: sampled.targets.into(),
                        id_words: Buffer::from_vec(sampled.id_words.unwrap_or_default()),
                        positions: sampled.positions.unwrap_or_default().into(),
                    });
                    edges_per_hop.push(sampled.per_hop);
                }
            }
            Selection::Nodes(rows) => {
                nodes.resize(store.node_types.len(), rows.map(|row| row as u32))
            }
            Selection::Split(column, places) => {
                let split = column.split().unwrap_or_default();
                let numbers = places.map(|place| split[place as usize]);
                nodes.resize(store.node_types.len(), numbers);
            }
            Selection::Edges(edge_type, rows) => {
                let found = read_edges(store, edge_type, &rows, cancelled)?;
                edges.resize(store.edge_types.len(), found);
            }
        }
        let tensors = (self.outputs.iter())
            .map(|output| output.tensor(store, &nodes, &edges))
            .collect();
        Ok(Reply {
            tensors,
            nodes_per_hop,
            edges_per_hop,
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
            id_words: Buffer::default(),
            positions: found.positions.into(),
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

impl Output {
    pub fn dtype(&self, store: &Store) -> Dtype {
        match self {
            Self::NodeIds(_) | Self::EdgeIndex(_) => Dtype::Uint32,
            Self::EdgeIds(edge_type) => store.edge_types[*edge_type].adjacency.id_dtype(),
            Self::NodeColumn(_, column) | Self::EdgeColumn(_, column) => column.dtype,
        }
    }

    fn tensor(&self, store: &Store, nodes: &[ScalarBuffer<u32>], edges: &[Edges]) -> Tensor {
        match *self {
            Self::NodeIds(of) => Tensor::vector(self.dtype(store), nodes[of].inner().clone()),
            Self::EdgeIds(of) => Tensor::vector(self.dtype(store), edges[of].id_words.clone()),
            Self::EdgeIndex(of) => {
                Tensor::edge_index(edges[of].sources.clone(), edges[of].targets.clone())
            }
            Self::NodeColumn(of, ref column) => Tensor::node_rows(column, nodes[of].clone()),
            Self::EdgeColumn(of, ref column) => {
                Tensor::edge_rows(column, edges[of].positions.clone())
            }
        }
    }
}
