//! The undirected, weighted graph of one level: the store's own, or a contracted one.

use hopfeed_store::{Adjacency, Allotted};

/// A neighbour, and the weight of the edges to it.
pub type Link = [u32; 2];

pub trait Graph: Sync {
    fn num_nodes(&self) -> u32;

    fn num_links(&self) -> u64;

    /// How many of the store's nodes it stands for.
    fn weight(&self, node: u32) -> u32;

    /// At least the count of its links.
    fn degree(&self, node: u32) -> u64;

    /// It has no loops. `buffer` is for a graph that does not hold them so.
    fn links<'a>(&'a self, node: u32, buffer: &'a mut Vec<Link>) -> &'a [Link];

    /// Nodes that are worth a hand-over between threads.
    fn nodes_per_task(&self) -> usize {
        const LINKS_PER_TASK: u64 = 1 << 14;
        (LINKS_PER_TASK / (4 + self.num_links() / u64::from(self.num_nodes().max(1)))).max(1)
            as usize
    }
}

/// In-edges that are all here.
#[derive(Clone, Copy)]
pub struct Relation<'a> {
    pub adjacency: &'a Adjacency,
    /// The places of the sources' and the targets' types.
    pub ends: (usize, usize),
    pub weight: u32,
}

pub struct StoredGraph<'a> {
    /// Each type's first node, and the end of the last.
    starts: Vec<u32>,
    by_target: Vec<Vec<Relation<'a>>>,
}

impl<'a> StoredGraph<'a> {
    pub fn new(sizes: &[u32], relations: &[Relation<'a>]) -> Self {
        let (mut starts, mut by_target) = (vec![0], vec![Vec::new(); sizes.len()]);
        (sizes.iter()).for_each(|size| starts.push(starts[starts.len() - 1] + size));
        (relations.iter()).for_each(|&relation| by_target[relation.ends.1].push(relation));
        Self { starts, by_target }
    }

    /// With the node's number in its own type.
    fn relations(&self, node: u32) -> (&[Relation<'a>], u32) {
        let node_type = self.starts[1..].partition_point(|&end| end <= node);
        (&self.by_target[node_type], node - self.starts[node_type])
    }
}

impl Graph for StoredGraph<'_> {
    fn num_nodes(&self) -> u32 {
        self.starts[self.starts.len() - 1]
    }

    fn num_links(&self) -> u64 {
        (self.by_target.iter().flatten())
            .map(|of| of.adjacency.num_edges())
            .sum()
    }

    fn weight(&self, _: u32) -> u32 {
        1
    }

    fn degree(&self, node: u32) -> u64 {
        let (relations, own) = self.relations(node);
        relations
            .iter()
            .map(|of| of.adjacency.span(own).degree)
            .sum()
    }

    fn links<'b>(&'b self, node: u32, buffer: &'b mut Vec<Link>) -> &'b [Link] {
        let (relations, own) = self.relations(node);
        buffer.clear();
        for &Relation {
            adjacency,
            ends,
            weight,
        } in relations
        {
            let (span, first) = (adjacency.span(own), self.starts[ends.0]);
            match adjacency.record_words(span) {
                Some(words) => {
                    let records = words.chunks_exact(adjacency.records().row_bytes() / 4);
                    buffer.extend(records.map(|record| [first + record[0], weight]));
                }
                None => buffer.extend(
                    adjacency
                        .edges(span)
                        .map(|edge| [first + edge.source, weight]),
                ),
            }
        }
        if buffer
            .iter()
            .fold(false, |found, link| found | (link[0] == node))
        {
            buffer.retain(|link| link[0] != node);
        }
        buffer
    }
}

/// Its links lie in chunks, since their count shows only as they are made.
#[derive(Default)]
pub struct CoarseGraph {
    pub weights: Vec<u32>,
    /// For each node: its chunk, its first link there, and the count of its links.
    pub places: Vec<[u32; 3]>,
    pub chunks: Vec<Chunk>,
    pub num_links: u64,
}

pub enum Chunk {
    Small(Vec<Link>),
    Large(Allotted),
}

impl Graph for CoarseGraph {
    fn num_nodes(&self) -> u32 {
        self.weights.len() as u32
    }

    fn num_links(&self) -> u64 {
        self.num_links
    }

    fn weight(&self, node: u32) -> u32 {
        self.weights[node as usize]
    }

    fn degree(&self, node: u32) -> u64 {
        self.places[node as usize][2].into()
    }

    fn links<'a>(&'a self, node: u32, _: &'a mut Vec<Link>) -> &'a [Link] {
        let [chunk, first, count] = self.places[node as usize].map(|word| word as usize);
        let links: &[Link] = match &self.chunks[chunk] {
            Chunk::Small(links) => links,
            Chunk::Large(links) => links.items(),
        };
        &links[first..][..count]
    }
}
