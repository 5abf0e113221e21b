//! From a list of nodes or links to the rows that one batch starts with.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use hopfeed_store::{Column, Number};
use indexmap::IndexSet;

use super::{
    Epoch, Key, LinkList, LinkSeeds, Links, Order, Purpose, SampleError, Scope, StoredLinks,
};
use crate::Graph;
use crate::index::Parts;
use crate::source::PeerError;

#[derive(Debug)]
pub struct Seeds {
    pub list: SeedList,
    pub times: SeedTimes,
    pub epoch: Epoch,
}

/// The number is the index of the node type.
#[derive(Debug)]
pub enum SeedList {
    Nodes(usize, NodeList),
    /// Each with its own type.
    MixedNodes(Vec<(usize, u32)>),
    /// All nodes of these types, each given with its count, one type after another.
    AllOf(Vec<(usize, u32)>),
    /// An item of the list stands for all nodes of a part.
    Parts(Arc<Parts>),
    Links(LinkSeeds),
}

#[derive(Debug)]
pub enum NodeList {
    Listed(Vec<u32>),
    /// The true rows of a column that has a [`Column::split`].
    Split(Arc<Column>),
    All,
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
    /// It follows from the request's numbers alone, and `key` also from the nodes.
    pub batch_key: Key,
    pub key: Key,
}

impl Roots {
    pub fn count(&self) -> u32 {
        self.nodes.iter().map(|(_, nodes)| nodes.len() as u32).sum()
    }

    /// They go by original ids, since the number of a new row depends on the rows before it.
    pub fn seed_keys(&self, graph: &Graph) -> Vec<Key> {
        let keys = self.nodes.iter().flat_map(|(node_type, nodes)| {
            let ids = &graph.node_types[*node_type].original_ids;
            nodes
                .iter()
                .map(|&node| ids.with_key(node, |id| self.batch_key.with_list(id)))
        });
        keys.collect()
    }
}

impl SeedList {
    /// The most rows that a batch of this many seeds starts with.
    pub fn num_roots(&self, seeds: u64) -> u64 {
        match self {
            Self::Links(links) => links.num_roots(seeds),
            Self::Parts(parts) => parts.most_nodes(seeds),
            _ => seeds,
        }
    }

    /// With their edge type.
    pub fn stored_links(&self) -> Option<(usize, &dyn StoredLinks)> {
        match self {
            Self::Links(LinkSeeds {
                list: LinkList::Stored(edge_type, list),
                ..
            }) => Some((*edge_type, &**list)),
            _ => None,
        }
    }
}

impl Seeds {
    /// Has other shards build the indexes that [`Seeds::roots`] needs, and waits for them.
    pub fn prepare(&self) -> Result<(), PeerError> {
        match (&self.epoch.order, &self.list) {
            (Order::Weighted(list, _), _) => list.prepare(),
            (_, list) => list.stored_links().map_or(Ok(()), |of| of.1.prepare()),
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
                let nodes = by_type(&mut positions, |at| list[at as usize]);
                (nodes, self.times(graph, &positions, [].into_iter())?, None)
            }
            SeedList::AllOf(types) => {
                let node_at = |mut at: u64| {
                    let mut types = types
                        .iter()
                        .map(|&(node_type, count)| (node_type, u64::from(count)));
                    let own = types
                        .find(|&(_, count)| at.checked_sub(count).map(|rest| at = rest).is_none());
                    (own.expect("the position is in the list").0, at as u32)
                };
                (by_type(&mut positions, node_at), Vec::new(), None)
            }
            SeedList::Parts(parts) => {
                // A part comes twice where a rank's batch wraps around.
                let distinct = IndexSet::<u64>::from_iter(positions.iter().copied());
                let nodes = (parts.by_type.iter()).map(|members| {
                    (
                        members.node_type,
                        Vec::from_iter(distinct.iter().map(|&part| members.of(part))).concat(),
                    )
                });
                (nodes.collect(), Vec::new(), None)
            }
            SeedList::Links(seeds) => {
                let mut links = seeds.at(graph, &mut positions)?;
                let times = self.times(graph, &positions, links.edge_positions.iter().copied())?;
                let key = key_for(Purpose::Negatives);
                let ends = seeds.ends(graph, (&links, &times), key, cancelled)?;
                let nodes = links.place(&seeds.types, &ends, scope);
                let timed = (nodes.iter().filter(|_| !times.is_empty())).map(|of| of.1.len());
                let time_of = |root: usize| times[links.positive_of(root as u32) as usize];
                let times = (0..timed.sum()).map(time_of).collect();
                (nodes, times, Some(links))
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
            batch_key: key_for(Purpose::Neighbors),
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

/// Sorts the positions by the type of their nodes, and returns those nodes.
fn by_type(positions: &mut [u64], node_at: impl Fn(u64) -> (usize, u32)) -> Vec<(usize, Vec<u32>)> {
    positions.sort_by_key(|&at| node_at(at).0);
    let seeds = Vec::from_iter(positions.iter().map(|&at| node_at(at)));
    let runs = seeds.chunk_by(|left, right| left.0 == right.0);
    runs.map(|run| (run[0].0, run.iter().map(|seed| seed.1).collect()))
        .collect()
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
