//! Seeds that are links: their types, their negatives, and the rows that their ends get.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use hopfeed_store::{Column, Number};

use super::{Key, Negatives, SampleError, Scope, WeightedList};
use crate::index::{IndexError, Indexes};
use crate::source::PeerError;
use crate::{Graph, GraphSource};

/// A source and a target.
pub type Link = (u32, u32);

#[derive(Debug)]
pub struct LinkSeeds {
    pub types: Vec<LinkType>,
    pub list: LinkList,
    /// With several types: for each link of the list, which of `types` it is of.
    pub type_of: Vec<u32>,
}

#[derive(Debug)]
pub struct LinkType {
    pub name: String,
    /// The node types of the sources and of the targets.
    pub ends: (usize, usize),
    /// The edge type, if the store holds it.
    pub stored: Option<usize>,
    pub negatives: Option<Negatives>,
}

#[derive(Debug)]
pub enum LinkList {
    Listed(Vec<Link>),
    /// With the index of their edge type.
    Stored(usize, Arc<dyn StoredLinks>),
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

/// The links of one batch. Its positives are numbered through the types in turn.
#[derive(Debug, Default)]
pub struct Links {
    /// By link type.
    pub positives: Vec<Vec<Link>>,
    /// The positions of the positives, if they are stored edges.
    pub edge_positions: Vec<u64>,
    /// By link type, the rows of the sources and of the targets: positives, and then negatives.
    pub rows: Vec<[Vec<u32>; 2]>,
    /// In order of their roots.
    runs: Vec<Run>,
}

/// The roots of a disjoint batch that are one end of one link type. They take its positives in turn.
#[derive(Debug)]
struct Run {
    first_root: u32,
    first_positive: u32,
    num_positives: u32,
}

impl LinkSeeds {
    /// The most rows that a batch of this many links starts with.
    pub fn num_roots(&self, links: u64) -> u64 {
        // Each type rounds its own count of negatives up.
        let rounded = self.types.len() as u64 - 1;
        (self.types[0].negatives.as_ref())
            .map_or(0, |all| all.count(links).saturating_add(rounded))
            .saturating_add(links)
            .saturating_mul(2)
    }

    /// Sorts `positions` by type, and returns the positives at them.
    pub(super) fn at(&self, graph: &Graph, positions: &mut [u64]) -> Result<Links, SampleError> {
        let mut links = Links::default();
        match &self.list {
            LinkList::Listed(list) => {
                let type_at = |&at: &u64| self.type_of.get(at as usize).map_or(0, |&of| of);
                positions.sort_by_key(type_at);
                links.positives = vec![Vec::new(); self.types.len()];
                for run in positions.chunk_by(|left, right| type_at(left) == type_at(right)) {
                    links.positives[type_at(&run[0]) as usize] =
                        run.iter().map(|&at| list[at as usize]).collect();
                }
            }
            LinkList::Stored(edge_type, list) => {
                links.edge_positions = list.positions(positions)?;
                let edges = &graph.edge_types[*edge_type];
                links.positives = vec![graph.source.ends(edges, &links.edge_positions)?];
            }
        }
        Ok(links)
    }

    /// By type, the sources and the targets, with the negatives' after the positives'. `times` has
    /// one for each positive, or none.
    pub(super) fn ends(
        &self,
        graph: &Graph,
        (links, mut times): (&Links, &[Number]),
        key: Key,
        cancelled: &AtomicBool,
    ) -> Result<Vec<[Vec<u32>; 2]>, SampleError> {
        let of_type = |(of, positives): (&LinkType, &Vec<Link>)| {
            let own_times = times.split_off(..positives.len()).unwrap_or_default();
            let (mut sources, mut targets): (Vec<_>, Vec<_>) = positives.iter().copied().unzip();
            if let Some(negatives) = &of.negatives {
                let mut key = key.with_list(&sources).with_list(&targets);
                if self.types.len() > 1 {
                    key = key.with_list(of.name.as_bytes());
                }
                let edges = of.stored.map(|index| &graph.edge_types[index]);
                let drawn = negatives.draw(
                    &*graph.source,
                    edges,
                    (positives, own_times),
                    key,
                    cancelled,
                )?;
                if negatives.sources.is_some() {
                    sources.extend(drawn.iter().map(|link| link.0));
                }
                targets.extend(drawn.iter().map(|link| link.1));
            }
            Ok([sources, targets])
        };
        let by_type = self.types.iter().zip(&links.positives);
        by_type.map(of_type).collect()
    }
}

impl Links {
    /// The positive that a root of a disjoint batch belongs to.
    pub fn positive_of(&self, root: u32) -> u32 {
        let run = &self.runs[self.runs.partition_point(|run| run.first_root <= root) - 1];
        run.first_positive + (root - run.first_root) % run.num_positives
    }

    /// Gives the ends their rows as PyG does: one each if disjoint, and else one for each node, in
    /// ascending order. Returns the roots by node type.
    pub(super) fn place(
        &mut self,
        types: &[LinkType],
        ends: &[[Vec<u32>; 2]],
        scope: Scope,
    ) -> Vec<(usize, Vec<u32>)> {
        let mut roots: Vec<(usize, Vec<u32>)> = Vec::new();
        // Returns which of `roots` has the nodes, and from which row on.
        let mut add = |node_type: usize, nodes: &[u32]| {
            let list = (roots.iter().position(|of| of.0 == node_type)).unwrap_or_else(|| {
                roots.push((node_type, Vec::new()));
                roots.len() - 1
            });
            let start = roots[list].1.len();
            roots[list].1.extend(nodes);
            (list, start)
        };
        let places = (types.iter().zip(ends))
            .map(|(of, [sources, targets])| [add(of.ends.0, sources), add(of.ends.1, targets)]);
        let places = Vec::from_iter(places);
        let is_shared = matches!(scope, Scope::Shared);
        for (_, nodes) in roots.iter_mut().filter(|_| is_shared) {
            nodes.sort_unstable();
            nodes.dedup();
        }
        let mut first_positive = 0;
        for ((ends, places), positives) in ends.iter().zip(places).zip(&self.positives) {
            self.rows.push([0, 1].map(|end| {
                let (list, start) = places[end];
                let row = |(index, node): (usize, &u32)| match is_shared {
                    true => roots[list].1.partition_point(|other| other < node) as u32,
                    false => (start + index) as u32,
                };
                // Triplets have fewer sources than targets, and use them in turn.
                let in_turn = ends[end].iter().enumerate().cycle();
                in_turn.take(ends[1].len()).map(row).collect()
            }));
            let num_positives = positives.len() as u32;
            for (list, start) in places.into_iter().filter(|_| num_positives > 0) {
                let before: usize = roots[..list].iter().map(|of| of.1.len()).sum();
                self.runs.push(Run {
                    first_root: (before + start) as u32,
                    first_positive,
                    num_positives,
                });
            }
            first_positive += num_positives;
        }
        self.runs.sort_unstable_by_key(|run| run.first_root);
        roots
    }
}
