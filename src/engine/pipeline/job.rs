//! A validated request, and the synchronous work that turns it into tensors.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hopfeed_proto as proto;
use hopfeed_store::Column;

use super::extra::Sources;
use super::output::{Edges, Nodes, Output, SampledBatch};
use super::{PipelineError, SharedTable, TableViews};
use crate::Graph;
use crate::gather::{Tensor, find_edges};
use crate::sample::{Limits, Roots, SampleError, SamplerConfig, SeedRules, Seeds, hottest, sample};
use crate::source::Ranking;

/// Its position, node and time, and its row with a table of its own.
const ROOT_BYTES: u64 = 160;
/// Half of a link's slot and list, in the table of an edge type that excludes it.
const EXCLUDED_END_BYTES: u64 = 64;
/// Three chances, and its number if it is chosen.
const RANKED_NODE_BYTES: u64 = 20;
/// Its ends and its position, and its id while it is searched for.
const READ_EDGE_BYTES: u64 = 128;

#[derive(Debug)]
pub struct Job {
    pub graph_name: String,
    pub graph: Arc<Graph>,
    pub outputs: Vec<Output>,
    pub selection: Selection,
}

/// Which nodes and edges the outputs are about. All numbers in here are in range.
#[derive(Debug)]
pub enum Selection {
    Batch(Box<Batch>),
    Hottest(Box<Hottest>),
    /// The same, where the source has done the ranking.
    Ranked(Box<dyn Ranking>),
    Nodes(RowList),
    /// These places in the column's split.
    Split(Arc<Column>, RowList),
    /// These rows of an edge type's `edge_index`.
    Edges(usize, RowList),
    /// The outputs list their own rows, in this many bytes.
    Listed {
        bytes: u64,
    },
}

/// The likeliest nodes of the batch's epoch, as far as their rows fit the budget.
#[derive(Debug)]
pub struct Hottest {
    pub batch: Batch,
    /// By node type.
    pub row_bytes: Vec<u64>,
    pub budget: u64,
}

#[derive(Debug)]
pub struct Batch {
    pub seeds: Seeds,
    pub index: u64,
    pub config: SamplerConfig,
}

impl Batch {
    pub fn roots(&self, graph: &Graph, cancelled: &AtomicBool) -> Result<Roots, SampleError> {
        (self.seeds).roots(graph, (self.index, self.config.scope), cancelled)
    }

    pub fn roots_bytes(&self) -> u64 {
        let places = self.seeds.epoch.places(self.index).unwrap_or_default();
        let exclusions: u64 = (self
            .config
            .edge_types
            .iter()
            .map(|of| of.excluded.len() as u64))
        .sum();
        self.seeds.list.num_roots(places.end - places.start)
            * (ROOT_BYTES + exclusions * EXCLUDED_END_BYTES)
    }
}

/// A range is spelled out only once its job has a permit, since that may take a hundred megabytes.
#[derive(Debug)]
pub enum RowList {
    Listed(Vec<u64>),
    Range(Range<u64>),
}

impl RowList {
    fn len(&self) -> u64 {
        match self {
            Self::Listed(rows) => rows.len() as u64,
            Self::Range(rows) => rows.end.saturating_sub(rows.start),
        }
    }

    fn map<T, List: FromIterator<T>>(&self, convert: impl Fn(u64) -> T) -> List {
        match self {
            Self::Listed(rows) => rows.iter().copied().map(convert).collect(),
            Self::Range(rows) => rows.clone().map(convert).collect(),
        }
    }
}

#[derive(Debug)]
pub struct Reply {
    /// One for each output.
    pub tensors: Vec<Tensor>,
    pub header: proto::Header,
    pub num_nodes: u64,
    pub num_edges: u64,
}

impl Reply {
    pub fn bytes(&self) -> usize {
        self.tensors.iter().map(Tensor::bytes).sum()
    }

    /// The memory of the lists that its tensors are made from.
    pub fn list_bytes(&self) -> u64 {
        let lists: HashMap<_, _> = self.tensors.iter().flat_map(Tensor::lists).collect();
        lists.values().sum::<usize>() as u64
    }
}

fn counts_by_type<'a>(
    names: impl Iterator<Item = &'a String>,
    counts: &[Vec<u32>],
) -> BTreeMap<String, proto::Counts> {
    (names.zip(counts))
        .map(|(name, hops)| (name.clone(), proto::Counts { hops: hops.clone() }))
        .collect()
}

impl Job {
    /// The memory that it is known to need before it runs. Sampling reserves more.
    pub fn least_bytes(&self) -> u64 {
        match &self.selection {
            Selection::Batch(batch) => batch.roots_bytes(),
            Selection::Hottest(wanted) => {
                let counts = self.graph.node_types.iter().map(|of| u64::from(of.count));
                wanted.batch.roots_bytes() + counts.sum::<u64>() * RANKED_NODE_BYTES
            }
            Selection::Ranked(ranking) => ranking.num_nodes() * 4,
            Selection::Nodes(rows) | Selection::Split(_, rows) => rows.len() * 4,
            Selection::Edges(_, rows) => rows.len() * READ_EDGE_BYTES,
            Selection::Listed { bytes } => *bytes,
        }
    }

    pub fn tables(&self) -> Vec<&Arc<SharedTable>> {
        let tables = self.outputs.iter().filter_map(|output| match output {
            Output::Table(table, ..) => Some(table),
            _ => None,
        });
        tables.collect()
    }

    /// `tables` are the views of [`Job::tables`].
    pub fn run(&self, limits: Limits, tables: &TableViews) -> Result<Reply, PipelineError> {
        let (graph, cancelled) = (&self.graph, limits.cancelled);
        let mut sampled = SampledBatch::default();
        let (mut configs, mut rules) = (&[][..], SeedRules::default());
        let listed = |numbers| Nodes {
            numbers,
            ..Nodes::default()
        };
        let by_type = |all: Vec<Vec<u32>>| all.into_iter().map(|of| listed(of.into())).collect();
        // A read is of a single type, so it may stand in for every type.
        let of_every_type = |numbers| vec![listed(numbers); graph.node_types.len()];
        match &self.selection {
            Selection::Batch(batch) => {
                let roots = batch.roots(graph, cancelled)?;
                (configs, rules) = (
                    &batch.config.edge_types,
                    SeedRules::new(&batch.config, &roots),
                );
                let subgraph = sample(graph, &batch.config, (&roots, &rules), limits)?;
                sampled = SampledBatch::of_batch(roots, subgraph);
            }
            Selection::Hottest(wanted) => {
                let epoch = (&wanted.batch.seeds, &wanted.batch.config);
                let room = (&wanted.row_bytes[..], wanted.budget);
                sampled.nodes = by_type(hottest(graph, epoch, room, cancelled)?);
            }
            Selection::Ranked(ranking) => sampled.nodes = by_type(ranking.nodes(cancelled)?),
            Selection::Nodes(rows) => sampled.nodes = of_every_type(rows.map(|row| row as u32)),
            Selection::Split(column, places) => {
                let split = column.split().unwrap_or_default();
                sampled.nodes = of_every_type(places.map(|place| split[place as usize]));
            }
            Selection::Edges(edge_type, rows) => {
                let found = read_edges(graph, *edge_type, rows, cancelled)?;
                sampled.edges = vec![found; graph.edge_types.len()];
            }
            Selection::Listed { .. } => {}
        }
        let made = self.outputs.iter().map(|of| of.made_bytes(graph, &sampled));
        if let made @ 1.. = made.fold(0, u64::saturating_add) {
            (limits.reserve)(made.saturating_add(sampled.bytes()))?;
        }
        let sources = Sources {
            graph,
            sampled: &sampled,
            tables,
            configs,
            rules: &rules,
            cancelled,
        };
        let mut tensors = Vec::new();
        for output in &self.outputs {
            tensors.push(output.tensor(&sources, tensors.last())?);
        }
        let shape = |tensor: &Tensor| proto::Shape {
            dims: tensor.shape.clone(),
            ..Default::default()
        };
        let node_types = graph.node_types.iter().map(|nodes| &nodes.name);
        let edge_types = graph.edge_types.iter().map(|edges| &edges.name);
        let ranked_types = self.outputs.iter().filter_map(|output| match output {
            Output::RankedEdges(_, name) => Some(name),
            _ => None,
        });
        let mut num_sampled_edges = counts_by_type(edge_types, &sampled.edges_per_hop);
        num_sampled_edges.extend(counts_by_type(ranked_types, &sampled.ranked_per_hop));
        Ok(Reply {
            header: proto::Header {
                shapes: tensors.iter().map(shape).collect(),
                num_sampled_nodes: counts_by_type(node_types, &sampled.nodes_per_hop),
                num_sampled_edges,
                ..Default::default()
            },
            tensors,
            num_nodes: sampled.nodes.iter().map(|of| of.numbers.len() as u64).sum(),
            num_edges: sampled.edges.iter().map(|of| of.sources.len() as u64).sum(),
        })
    }
}

fn read_edges(
    graph: &Graph,
    edge_type: usize,
    rows: &RowList,
    cancelled: &AtomicBool,
) -> Result<Edges, SampleError> {
    let (source, edge_type) = (&*graph.source, &graph.edge_types[edge_type]);
    let found = match rows {
        RowList::Listed(rows) => find_edges(source, edge_type, rows, cancelled),
        RowList::Range(rows) => {
            find_edges(source, edge_type, &Vec::from_iter(rows.clone()), cancelled)
        }
    };
    match found? {
        Some(found) => Ok(Edges {
            sources: found.sources.into(),
            targets: found.targets.into(),
            positions: found.positions.into(),
            ..Edges::default()
        }),
        None if cancelled.load(Ordering::Relaxed) => Err(SampleError::Cancelled),
        None => Err(SampleError::Damaged {
            edge_type: edge_type.name.clone(),
        }),
    }
}
