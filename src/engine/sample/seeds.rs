//! From a list of nodes or links to the rows that one batch starts with.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use hopfeed_store::{Column, EdgeType, Number};

use super::{Epoch, Key, Negatives, Order, Purpose, SampleError, Scope, WeightedList};
use crate::index::{IndexError, Indexes};
use crate::source::PeerError;
use crate::{Graph, GraphSource};

#[derive(Debug)]
pub struct Seeds {
    pub list: SeedList,
    pub times: SeedTimes,
    pub epoch: Epoch,
}

/// The number is the index of the node type or the edge type.
#[derive(Debug)]
pub enum SeedList {
    Nodes(usize, NodeList),
    /// Each with its own type.
    MixedNodes(Vec<(usize, u32)>),
    Links(usize, LinkList, Option<Negatives>),
}

#[derive(Debug)]
pub enum NodeList {
    Listed(Vec<u32>),
    /// The true rows of a column that has a [`Column::split`].
    Split(Arc<Column>),
    All,
}

#[derive(Debug)]
pub enum LinkList {
    Listed(Vec<(u32, u32)>),
    Stored(Arc<dyn StoredLinks>),
}

/// The edges of a type or of a split in order of id. Parts of the list may be at other shards.
pub trait StoredLinks: Debug + Send + Sync {
    fn count(&self) -> u64;

    /// The position of the edge at each of these places in the list.
    fn positions(&self, places: &[u64]) -> Result<Vec<u64>, PeerError>;

    /// `weights` is a column of the edges.
    fn by_weight(
        &self,
        of: (&dyn GraphSource, &Indexes),
        weights: &Column,
    ) -> Result<Arc<dyn WeightedList>, IndexError>;

    /// Has other shards build their parts, and waits for them.
    fn prepare(&self) -> Result<(), PeerError> {
        Ok(())
    }
}

#[derive(Debug)]
pub enum SeedTimes {
    None,
    /// One for each position of the list.
    OfList(Vec<Number>),
    /// One for each seed of the batch.
    OfBatch(Vec<Number>),
    /// A column of the type of the nodes, or of the stored links.
    Column(Arc<Column>),
}

/// The first rows of a batch. In a disjoint batch each starts a subgraph, and they are numbered
/// through all of `nodes`.
#[derive(Debug)]
pub struct Roots {
    /// A node type and some of its nodes. No type is listed twice.
    pub nodes: Vec<(usize, Vec<u32>)>,
    /// One for each root, or none.
    pub times: Vec<Number>,
    /// Where the seeds are in their list.
    pub positions: Vec<u64>,
    pub links: Option<Links>,
    pub key: Key,
}

#[derive(Debug)]
pub struct Links {
    pub positives: Vec<(u32, u32)>,
    /// The positions of the positives, if they are stored edges.
    pub edge_positions: Vec<u64>,
    /// The rows of the positives and then the negatives.
    pub source_rows: Vec<u32>,
    pub target_rows: Vec<u32>,
    num_sources: u32,
}

impl SeedList {
    /// The most rows that a batch of this many seeds starts with.
    pub fn num_roots(&self, seeds: u64) -> u64 {
        match self {
            Self::Links(.., negatives) => (negatives.as_ref())
                .map_or(0, |negatives| negatives.count(seeds))
                .saturating_add(seeds)
                .saturating_mul(2),
            _ => seeds,
        }
    }
}

impl Seeds {
    /// Has other shards build the indexes that [`Seeds::roots`] needs, and waits for them.
    pub fn prepare(&self) -> Result<(), PeerError> {
        match (&self.epoch.order, &self.list) {
            (Order::Weighted(list, _), _) => list.prepare(),
            (_, SeedList::Links(_, LinkList::Stored(list), _)) => list.prepare(),
            _ => Ok(()),
        }
    }

    pub fn roots(
        &self,
        graph: &Graph,
        (batch_index, scope): (u64, Scope),
        cancelled: &AtomicBool,
    ) -> Result<Roots, SampleError> {
        let mut positions = self.epoch.positions(batch_index)?;
        let key_for = |purpose| self.epoch.key(purpose).with(batch_index);
        let (nodes, times, links) = match &self.list {
            SeedList::Nodes(node_type, list) => {
                let nodes: Vec<u32> = positions.iter().map(|&at| list.at(at)).collect();
                let times = self.times(graph, &positions, nodes.iter().map(|&node| node.into()))?;
                (vec![(*node_type, nodes)], times, None)
            }
            SeedList::MixedNodes(list) => {
                positions.sort_by_key(|&at| list[at as usize].0);
                let seeds: Vec<_> = positions.iter().map(|&at| list[at as usize]).collect();
                let nodes = (seeds.chunk_by(|left, right| left.0 == right.0))
                    .map(|run| (run[0].0, run.iter().map(|seed| seed.1).collect()));
                (
                    nodes.collect(),
                    self.times(graph, &positions, [].into_iter())?,
                    None,
                )
            }
            SeedList::Links(edge_type, list, negatives) => {
                let edges = &graph.edge_types[*edge_type];
                let mut links = list.at(graph, &positions, edges)?;
                let times = self.times(graph, &positions, links.edge_positions.iter().copied())?;
                let (mut sources, mut targets): (Vec<_>, Vec<_>) =
                    links.positives.iter().copied().unzip();
                if let Some(negatives) = negatives {
                    let key = (key_for(Purpose::Negatives).with_list(&sources)).with_list(&targets);
                    let drawn = negatives.draw(
                        &*graph.source,
                        edges,
                        (&links.positives, &times),
                        key,
                        cancelled,
                    )?;
                    if negatives.sources.is_some() {
                        sources.extend(drawn.iter().map(|link| link.0));
                    }
                    targets.extend(drawn.iter().map(|link| link.1));
                }
                let of_ends = |ends: usize| times.iter().copied().cycle().take(ends);
                let times = of_ends(sources.len())
                    .chain(of_ends(targets.len()))
                    .collect();
                let ends = [(edges.source, sources), (edges.target, targets)];
                (links.place(ends, scope), times, Some(links))
            }
        };
        let key = (nodes.iter()).fold(key_for(Purpose::Neighbors), |key, (_, list)| {
            key.with_list(list)
        });
        Ok(Roots {
            nodes,
            times,
            positions,
            links,
            key,
        })
    }

    /// `rows` are those of the seeds in a column of their type.
    fn times(
        &self,
        graph: &Graph,
        positions: &[u64],
        rows: impl Iterator<Item = u64>,
    ) -> Result<Vec<Number>, SampleError> {
        Ok(match &self.times {
            SeedTimes::None => Vec::new(),
            SeedTimes::OfList(times) => positions.iter().map(|&at| times[at as usize]).collect(),
            SeedTimes::OfBatch(times) => times.clone(),
            SeedTimes::Column(column) => {
                let times: Vec<Number> = graph.source.numbers(column, &Vec::from_iter(rows))?;
                if times.iter().any(|time| time.is_nan()) {
                    let column = column.name.clone();
                    return Err(SampleError::NoSeedTime { column });
                }
                times
            }
        })
    }
}

impl NodeList {
    fn at(&self, position: u64) -> u32 {
        match self {
            Self::Listed(nodes) => nodes[position as usize],
            Self::Split(column) => column.split().unwrap_or_default()[position as usize],
            Self::All => position as u32,
        }
    }
}

impl LinkList {
    fn at(&self, graph: &Graph, positions: &[u64], edges: &EdgeType) -> Result<Links, SampleError> {
        let (positives, edge_positions) = match self {
            Self::Listed(links) => {
                let listed = positions.iter().map(|&at| links[at as usize]);
                (listed.collect(), Vec::new())
            }
            Self::Stored(list) => {
                let stored = list.positions(positions)?;
                (graph.source.ends(edges, &stored)?, stored)
            }
        };
        Ok(Links {
            positives,
            edge_positions,
            source_rows: Vec::new(),
            target_rows: Vec::new(),
            num_sources: 0,
        })
    }
}

impl Links {
    /// The positive that a root of a disjoint batch belongs to.
    pub fn positive_of(&self, root: u32) -> u32 {
        root.checked_sub(self.num_sources).unwrap_or(root) % self.positives.len() as u32
    }

    /// Gives the ends their rows as PyG does: one each if disjoint, and else one for each node, in
    /// ascending order. Triplets have fewer sources than targets, and use them in turn.
    fn place(&mut self, ends: [(usize, Vec<u32>); 2], scope: Scope) -> Vec<(usize, Vec<u32>)> {
        let [(source_type, sources), (target_type, targets)] = ends;
        let (mut roots, targets_start) = match source_type == target_type {
            true => (
                vec![(source_type, [&sources[..], &targets].concat())],
                sources.len(),
            ),
            false => (
                vec![
                    (source_type, sources.clone()),
                    (target_type, targets.clone()),
                ],
                0,
            ),
        };
        let is_shared = matches!(scope, Scope::Shared);
        for (_, nodes) in roots.iter_mut().filter(|_| is_shared) {
            nodes.sort_unstable();
            nodes.dedup();
        }
        let rows = |ends: &[u32], nodes: &[u32], start: usize| -> Vec<u32> {
            let row = |(index, end): (usize, &u32)| match is_shared {
                true => nodes.partition_point(|node| node < end) as u32,
                false => (start + index) as u32,
            };
            (ends.iter().enumerate().cycle().take(targets.len()).map(row)).collect()
        };
        self.num_sources = sources.len() as u32;
        self.source_rows = rows(&sources, &roots[0].1, 0);
        self.target_rows = rows(&targets, &roots[roots.len() - 1].1, targets_start);
        roots
    }
}
