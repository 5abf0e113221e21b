//! The tensors that a reply can have, and what each is made from.

use std::sync::Arc;

use arrow_buffer::{Buffer, ScalarBuffer};
use hopfeed_store::Dtype;

use super::extra::{FirstRows, Neighborhood, Sources};
use super::{Coverage, PipelineError, RowsOf, Sent, SharedTable};
use crate::Graph;
use crate::gather::{Reduction, Tensor};
use crate::sample::{Neighborhoods, Roots, SampledEdges, Subgraph};

/// One tensor of a reply. The number is the index of its node type or edge type.
#[derive(Clone, Debug)]
pub enum Output {
    NodeIds(usize),
    EdgeIndex(usize),
    EdgeIds(usize),
    Groups(usize),
    LaborWeights(usize),
    /// The place of a link type among the seeds' types, and its name.
    LinkRows(usize, String),
    LinkIds(usize),
    SeedPositions(SeedOwner),
    /// The int4 levels of the output after it.
    Levels(Sent),
    Column(Sent),
    /// The scales of the output before it.
    Scales(Sent),
    /// Where the lists of the ragged output before it start.
    Offsets(Sent),
    SeedEdges(usize),
    SeedRows(usize),
    /// The place of a pair of types among PageRank's, and its name.
    RankedEdges(usize, String),
    Ranks(usize, String),
    Walks {
        node_type: usize,
        width: u32,
        are_negative: bool,
    },
    NodeNorms(usize, Arc<Coverage>),
    EdgeNorms(usize, Arc<Coverage>),
    /// Those of the nodes that are read, in an edge type.
    StoredDegrees(usize),
    /// Each node's own row, or a reduction of its neighbours'.
    Table(
        Arc<SharedTable>,
        FirstRows,
        Option<(Neighborhood, Reduction)>,
    ),
    Degrees(FirstRows, Neighborhood),
}

#[derive(Clone, Copy, Debug)]
pub enum SeedOwner {
    Nodes(usize),
    Links(usize),
}

/// What a job has found, in buffers that its tensors can share.
#[derive(Default)]
pub(super) struct SampledBatch {
    pub nodes: Vec<Nodes>,
    pub edges: Vec<Edges>,
    pub nodes_per_hop: Vec<Vec<u32>>,
    pub edges_per_hop: Vec<Vec<u32>>,
    seed_positions: ScalarBuffer<u64>,
    /// The seeds, where they are stored links.
    pub links: Edges,
    /// By link type.
    link_rows: Vec<Edges>,
    seed_edges: Vec<Edges>,
    ranked: Vec<Edges>,
    pub ranked_per_hop: Vec<Vec<u32>>,
    walks: [ScalarBuffer<u32>; 2],
}

#[derive(Clone, Default)]
pub(super) struct Nodes {
    pub numbers: ScalarBuffer<u32>,
    pub groups: ScalarBuffer<u32>,
    pub seeds: ScalarBuffer<u32>,
    pub seed_rows: ScalarBuffer<u32>,
}

#[derive(Clone, Default)]
pub(super) struct Edges {
    pub sources: ScalarBuffer<u32>,
    pub targets: ScalarBuffer<u32>,
    pub id_words: ScalarBuffer<u32>,
    pub positions: ScalarBuffer<u64>,
    pub weights: ScalarBuffer<f32>,
    pub neighborhoods: Arc<Neighborhoods>,
}

impl From<SampledEdges> for Edges {
    fn from(sampled: SampledEdges) -> Self {
        Self {
            sources: sampled.sources.into(),
            targets: sampled.targets.into(),
            id_words: sampled.id_words.unwrap_or_default().into(),
            positions: sampled.positions.unwrap_or_default().into(),
            weights: sampled.weights.into(),
            neighborhoods: sampled.neighborhoods.into(),
        }
    }
}

impl SampledBatch {
    pub fn of_batch(roots: Roots, subgraph: Subgraph) -> Self {
        let mut batch = Self {
            seed_positions: roots.positions.into(),
            walks: subgraph.walks.map(Into::into),
            ..Self::default()
        };
        if let Some(links) = roots.links {
            batch.links.positions = links.edge_positions.into();
            let ends = |[sources, targets]: [Vec<u32>; 2]| Edges {
                sources: sources.into(),
                targets: targets.into(),
                ..Edges::default()
            };
            batch.link_rows = links.rows.into_iter().map(ends).collect();
        }
        for sampled in subgraph.nodes {
            batch.nodes.push(Nodes {
                numbers: sampled.numbers.into(),
                groups: sampled.groups.into(),
                seed_rows: sampled.seed_rows.into(),
                ..Nodes::default()
            });
            batch.nodes_per_hop.push(sampled.per_hop);
        }
        for (node_type, seeds) in roots.nodes {
            batch.nodes[node_type].seeds = seeds.into();
        }
        let with_counts = |mut sampled: SampledEdges| {
            (std::mem::take(&mut sampled.per_hop), Edges::from(sampled))
        };
        (batch.edges_per_hop, batch.edges) = subgraph.edges.into_iter().map(with_counts).unzip();
        (batch.ranked_per_hop, batch.ranked) = subgraph.ranked.into_iter().map(with_counts).unzip();
        batch.seed_edges = subgraph.seed_edges.into_iter().map(Edges::from).collect();
        batch
    }

    pub fn bytes(&self) -> u64 {
        let of_nodes = (self.nodes.iter()).flat_map(|of| [of.numbers.inner(), of.groups.inner()]);
        let edges = || {
            self.edges
                .iter()
                .chain(&self.seed_edges)
                .chain(&self.ranked)
        };
        let of_edges = edges().flat_map(|of| {
            let ends = [&of.sources, &of.targets, &of.id_words].map(ScalarBuffer::inner);
            (ends.into_iter()).chain([of.positions.inner(), of.weights.inner()])
        });
        let summed = edges().map(|of| 4 * of.neighborhoods.sources.capacity());
        (of_nodes.chain(of_edges).map(Buffer::capacity).chain(summed)).sum::<usize>() as u64
    }
}

impl Output {
    pub fn dtype(&self, graph: &Graph) -> Dtype {
        match self {
            Self::NodeIds(_) | Self::Groups(_) => Dtype::Uint32,
            Self::EdgeIndex(_) | Self::LinkRows(..) | Self::SeedEdges(_) => Dtype::Uint32,
            Self::SeedRows(_) | Self::RankedEdges(..) | Self::Walks { .. } => Dtype::Uint32,
            Self::Ranks(..) | Self::NodeNorms(..) | Self::EdgeNorms(..) => Dtype::Float32,
            Self::Table(table, _, None) => table.spec.shape.dtype,
            Self::Degrees(..) | Self::StoredDegrees(_) | Self::Offsets(_) => Dtype::Int64,
            Self::EdgeIds(of) | Self::LinkIds(of) => graph.edge_types[*of].adjacency.id_dtype(),
            Self::LaborWeights(_) | Self::Table(..) => Dtype::Float32,
            Self::Levels(_) | Self::Scales(_) => Dtype::Float32,
            Self::SeedPositions(_) => Dtype::Uint64,
            Self::Column(sent) => sent.dtype(),
        }
    }

    /// The bytes of values that are worked out whole, before the first chunk.
    pub(super) fn made_bytes(&self, graph: &Graph, sampled: &SampledBatch) -> u64 {
        let (rows, row_bytes) = match self {
            Self::Table(table, rows, _) => {
                let width = table.spec.shape.width as usize;
                (rows, width * self.dtype(graph).size())
            }
            Self::Degrees(rows, _) => (rows, size_of::<i64>()),
            Self::Column(Sent {
                column,
                rows: RowsOf::Whole(rows, _),
                ..
            }) => (rows, column.values_per_row() * size_of::<f32>()),
            Self::Levels(sent) => {
                return 2 * (sent.column.values_per_row() * size_of::<f32>()) as u64;
            }
            Self::Offsets(sent) => return sent.bytes_for_lists(sampled),
            Self::NodeNorms(of, _) => return 8 * sampled.nodes[*of].numbers.len() as u64,
            Self::EdgeNorms(of, _) => return 4 * sampled.edges[*of].sources.len() as u64,
            // A span is read for each.
            Self::StoredDegrees(_) => return 48 * sampled.nodes[0].numbers.len() as u64,
            _ => return 0,
        };
        (rows.of(sampled).len() as u64).saturating_mul(row_bytes as u64)
    }

    pub(super) fn tensor(
        &self,
        sources: &Sources,
        before: Option<&Tensor>,
    ) -> Result<Tensor, PipelineError> {
        let (graph, sampled) = (sources.graph, sources.sampled);
        let SampledBatch {
            nodes,
            edges,
            links,
            ..
        } = sampled;
        let vector = |values: &Buffer| Tensor::vector(self.dtype(graph), values.clone());
        let ends = |edges: &Edges| Tensor::edge_index(edges.sources.clone(), edges.targets.clone());
        Ok(match *self {
            Self::NodeIds(of) => vector(nodes[of].numbers.inner()),
            Self::Groups(of) => vector(nodes[of].groups.inner()),
            Self::EdgeIds(of) => vector(edges[of].id_words.inner()),
            Self::LaborWeights(of) => vector(edges[of].weights.inner()),
            Self::SeedPositions(_) => vector(sampled.seed_positions.inner()),
            Self::EdgeIndex(of) => ends(&edges[of]),
            Self::LinkRows(of, _) => ends(&sampled.link_rows[of]),
            Self::LinkIds(of) => {
                let ids = graph
                    .source
                    .id_words(&graph.edge_types[of], &links.positions)?;
                vector(&ids.into())
            }
            Self::Levels(ref sent) => {
                let levels = sent.codec.as_ref().and_then(|codec| codec.levels.as_ref());
                Tensor::levels(levels.expect("it is int4"), &sent.column.row_shape)
            }
            Self::Column(ref sent) => sent.tensor(sources)?,
            Self::Scales(_) => Tensor::scales_of(before.expect("scales follow their rows")),
            Self::Offsets(_) => Tensor::offsets_of(before.expect("offsets follow their values")),
            Self::SeedEdges(of) => ends(&sampled.seed_edges[of]),
            Self::SeedRows(of) => vector(nodes[of].seed_rows.inner()),
            Self::RankedEdges(of, _) => ends(&sampled.ranked[of]),
            Self::Ranks(of, _) => vector(sampled.ranked[of].weights.inner()),
            Self::Walks {
                width,
                are_negative,
                ..
            } => {
                let rows = sampled.walks[usize::from(are_negative)].inner();
                Tensor::matrix(Dtype::Uint32, width, rows.clone())
            }
            Self::NodeNorms(of, ref counts) => {
                vector(&counts.node_norms(graph, sampled, of).into())
            }
            Self::EdgeNorms(of, ref counts) => {
                vector(&counts.edge_norms(graph, sampled, of).into())
            }
            Self::StoredDegrees(of) => {
                let edges = &graph.edge_types[of];
                let spans = graph
                    .source
                    .find_spans(edges, &nodes[edges.target].numbers)?;
                vector(&Vec::from_iter(spans.into_iter().map(|span| span.degree)).into())
            }
            Self::Table(ref table, ref rows, None) => sources.table_rows(table, rows),
            Self::Table(ref table, ref rows, Some(how)) => {
                sources.table_reduced(table, rows, how)?
            }
            Self::Degrees(ref rows, over) => sources.degrees(rows, over)?,
        })
    }
}
