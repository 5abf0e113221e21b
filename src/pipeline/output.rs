//! The tensors that a reply can have, and what each is made from.

use std::sync::Arc;

use arrow_buffer::{Buffer, ScalarBuffer};

use crate::gather::Tensor;
use crate::sample::{Roots, Subgraph};
use crate::store::{Column, Dtype, Store};

/// One tensor of a reply. The number is the index of its node type or edge type.
#[derive(Clone, Debug)]
pub enum Output {
    NodeIds(usize),
    EdgeIndex(usize),
    EdgeIds(usize),
    NodeColumn(usize, Arc<Column>),
    EdgeColumn(usize, Arc<Column>),
    Groups(usize),
    LaborWeights(usize),
    LinkRows(usize),
    LinkIds(usize),
    SeedPositions(SeedOwner),
    SeedColumn(SeedOwner, Arc<Column>),
}

#[derive(Clone, Copy, Debug)]
pub enum SeedOwner {
    Nodes(usize),
    Links(usize),
}

/// What a job has found, in buffers that its tensors can share.
#[derive(Default)]
pub(super) struct Material {
    pub nodes: Vec<Nodes>,
    pub edges: Vec<Edges>,
    pub nodes_per_hop: Vec<Vec<u32>>,
    pub edges_per_hop: Vec<Vec<u32>>,
    seed_positions: ScalarBuffer<u64>,
    /// The seeds, where they are links.
    links: Edges,
}

#[derive(Clone, Default)]
pub(super) struct Nodes {
    pub numbers: ScalarBuffer<u32>,
    pub groups: ScalarBuffer<u32>,
}

#[derive(Clone, Default)]
pub(super) struct Edges {
    pub sources: ScalarBuffer<u32>,
    pub targets: ScalarBuffer<u32>,
    pub id_words: ScalarBuffer<u32>,
    pub positions: ScalarBuffer<u64>,
    pub weights: ScalarBuffer<f32>,
}

impl Material {
    pub fn of_batch(roots: Roots, subgraph: Subgraph) -> Self {
        let mut material = Self {
            seed_positions: roots.positions.into(),
            ..Self::default()
        };
        if let Some(links) = roots.links {
            material.links = Edges {
                sources: links.source_rows.into(),
                targets: links.target_rows.into(),
                positions: links.edge_positions.into(),
                ..Edges::default()
            };
        }
        for sampled in subgraph.nodes {
            material.nodes.push(Nodes {
                numbers: sampled.numbers.into(),
                groups: sampled.groups.into(),
            });
            material.nodes_per_hop.push(sampled.per_hop);
        }
        for sampled in subgraph.edges {
            material.edges.push(Edges {
                sources: sampled.sources.into(),
                targets: sampled.targets.into(),
                id_words: sampled.id_words.unwrap_or_default().into(),
                positions: sampled.positions.unwrap_or_default().into(),
                weights: sampled.weights.into(),
            });
            material.edges_per_hop.push(sampled.per_hop);
        }
        material
    }
}

impl Output {
    pub fn dtype(&self, store: &Store) -> Dtype {
        match self {
            Self::NodeIds(_) | Self::EdgeIndex(_) | Self::Groups(_) | Self::LinkRows(_) => {
                Dtype::Uint32
            }
            Self::EdgeIds(of) | Self::LinkIds(of) => store.edge_types[*of].adjacency.id_dtype(),
            Self::LaborWeights(_) => Dtype::Float32,
            Self::SeedPositions(_) => Dtype::Uint64,
            Self::NodeColumn(_, column)
            | Self::EdgeColumn(_, column)
            | Self::SeedColumn(_, column) => column.dtype,
        }
    }

    pub(super) fn tensor(&self, store: &Store, material: &Material) -> Tensor {
        let Material {
            nodes,
            edges,
            links,
            ..
        } = material;
        let vector = |values: &Buffer| Tensor::vector(self.dtype(store), values.clone());
        let ends = |edges: &Edges| Tensor::edge_index(edges.sources.clone(), edges.targets.clone());
        match *self {
            Self::NodeIds(of) => vector(nodes[of].numbers.inner()),
            Self::Groups(of) => vector(nodes[of].groups.inner()),
            Self::EdgeIds(of) => vector(edges[of].id_words.inner()),
            Self::LaborWeights(of) => vector(edges[of].weights.inner()),
            Self::SeedPositions(_) => vector(material.seed_positions.inner()),
            Self::EdgeIndex(of) => ends(&edges[of]),
            Self::LinkRows(_) => ends(links),
            Self::LinkIds(of) => {
                let id_words = |&at| &store.edge_types[of].adjacency.record(at)[1..];
                vector(&links.positions.iter().flat_map(id_words).copied().collect())
            }
            Self::NodeColumn(of, ref column) => {
                Tensor::node_rows(column, nodes[of].numbers.clone())
            }
            Self::EdgeColumn(of, ref column) => {
                Tensor::edge_rows(column, edges[of].positions.clone())
            }
            Self::SeedColumn(SeedOwner::Nodes(of), ref column) => {
                let seeds = material.nodes_per_hop[of][0] as usize;
                Tensor::node_rows(column, nodes[of].numbers.slice(0, seeds))
            }
            Self::SeedColumn(SeedOwner::Links(_), ref column) => {
                Tensor::edge_rows(column, links.positions.clone())
            }
        }
    }
}
