//! Chooses a batch's nodes, and completes its edges. `docs/sampling.md` has the rules.
//!
//! [`Seeds`] give a batch's [`Roots`]. At each hop and edge type, an edge filter says which in-edges are
//! eligible, a strategy picks among them, and the expansion reads the picks and gives their sources
//! rows. The work runs on the current rayon pool, and the result does not depend on the pool's size.

mod builder;
mod choose;
mod choosing;
mod completing;
mod config;
mod cutoff;
pub mod drawn;
mod epoch;
mod expand;
mod filter;
mod hash_table;
mod hops;
mod hottest;
mod induce;
mod limits;
mod links;
mod members;
mod mirror;
mod negatives;
mod neighbors;
mod page_rank;
mod pick;
mod relabel;
mod row_keys;
mod seeds;
mod seen;
mod stepping;
mod strategy;
mod time;
mod walks;

use std::sync::atomic::{AtomicBool, Ordering};

use builder::SubgraphBuilder;
pub use choose::{Choice, Chooser, Draw, HopRequest, Keep};
pub use config::{
    Completion, Direction, EdgeConfig, Exclusion, Layout, Method, NodeChoice, SamplerConfig, Scope,
};
pub use cutoff::{Cutoff, Tally, likeliest, tally};
pub use epoch::{Cut, Epoch, Order, WeightedList};
pub use expand::Expansion;
pub use filter::{EdgeFilter, Frontier, SeedRules};
pub(crate) use hopfeed_store::{DRAW_VERSION, Key, Permutation, Purpose};
pub use hottest::{HazardStep, Reach, count_seeds, hottest, most_counted_roots};
pub use limits::{Limits, MAX_EDGE_LIMIT};
pub use links::{Link, LinkList, LinkSeeds, LinkType, Links, StoredLinks};
pub use negatives::{Negatives, NodePool};
pub use neighbors::Neighbors;
pub use page_rank::PageRank;
pub use pick::Fanout;
pub use relabel::Relabeller;
pub use seeds::{NodeList, Roots, SeedList, SeedTimes, Seeds};
pub use time::{Clock, TimeBounds};
pub use walks::{Bias, Walks};

use crate::Graph;
use crate::source::PeerError;

pub const MAX_SEEDS: u64 = 1 << 24;

#[derive(Debug, thiserror::Error)]
pub enum SampleError {
    #[error(
        "the batch would have {count} {what} or more, and the limit is {limit}; lower the batch \
         size or the fan-out, or raise the server's --max-batch-{what}"
    )]
    TooMany {
        what: &'static str,
        count: u64,
        limit: u64,
    },

    #[error("the {bytes} bytes that the batch needs are not free")]
    NoMemory { bytes: u64 },

    #[error(
        "strict negatives are impossible: {} joined to every target that could be drawn; leave \
         out such links, or do without strict negatives",
        source_node.map_or("every source is".into(), |node| format!("the source {node} is"))
    )]
    NoNegative { source_node: Option<u32> },

    #[error("a seed's time in the column {column:?} is NaN; leave out the seeds that have none")]
    NoSeedTime { column: String },

    #[error("the edges of {edge_type:?} are damaged; run `hopfeed verify` on the store")]
    Damaged { edge_type: String },

    #[error(transparent)]
    Peer(#[from] PeerError),

    #[error("the request was cancelled")]
    Cancelled,
}

impl SampleError {
    pub fn unless_cancelled(cancelled: &AtomicBool) -> Result<(), Self> {
        match cancelled.load(Ordering::Relaxed) {
            true => Err(Self::Cancelled),
            false => Ok(()),
        }
    }
}

/// Holds every type of the store, reached or not, in the store's order.
#[derive(Debug)]
pub struct Subgraph {
    pub nodes: Vec<SampledNodes>,
    pub edges: Vec<SampledEdges>,
    /// Empty unless the config asks for them.
    pub seed_edges: Vec<SampledEdges>,
    /// With PageRank: for each of its pairs of types, the edges from ranked nodes to their targets.
    pub ranked: Vec<SampledEdges>,
    /// Where walks choose no nodes: their rows, and those of the negative ones.
    pub walks: [Vec<u32>; 2],
}

#[derive(Debug, Default)]
pub struct SampledNodes {
    /// The node of each row: the seeds, then the others as they first appeared.
    pub numbers: Vec<u32>,
    /// In a disjoint batch, the seed or the positive link that each row belongs to.
    pub groups: Vec<u32>,
    /// The seeds, then the nodes that each hop added.
    pub per_hop: Vec<u32>,
    /// Where the rows are sorted: that of each seed.
    pub seed_rows: Vec<u32>,
}

/// Edges by hop and then by target. The ends are rows of [`SampledNodes::numbers`].
#[derive(Debug, Default)]
pub struct SampledEdges {
    pub sources: Vec<u32>,
    pub targets: Vec<u32>,
    /// The ids as stored: one word each, or two with the low one first.
    pub id_words: Option<Vec<u32>>,
    pub positions: Option<Vec<u64>>,
    /// LABOR's weights, or PageRank's ranks.
    pub weights: Vec<f32>,
    /// Empty unless the edges are as drawn.
    pub per_hop: Vec<u32>,
    /// Where the config aggregates.
    pub neighborhoods: Neighborhoods,
}

/// For each row of the targets' type, the nodes that its aggregate is over.
#[derive(Debug, Default)]
pub struct Neighborhoods {
    /// Where each row's sources start, and the end of the last.
    pub starts: Vec<u32>,
    pub sources: Vec<u32>,
}

/// The roots must exist, and be at most [`MAX_SEEDS`].
pub fn sample(
    graph: &Graph,
    config: &SamplerConfig,
    (roots, rules): (&Roots, &SeedRules),
    limits: Limits,
) -> Result<Subgraph, SampleError> {
    let expected = expected_nodes(graph, config, roots);
    let filters: Vec<EdgeFilter> = (graph.edge_types.iter().zip(&config.edge_types))
        .map(|(edges, wanted)| EdgeFilter::new(&*graph.source, edges, wanted, rules))
        .collect();
    let mut builder = SubgraphBuilder {
        graph,
        config,
        filters: &filters,
        reached: seeded(graph, config, roots, &expected),
        seed_keys: config
            .has_independent_seeds()
            .then(|| roots.seed_keys(graph)),
        limits,
        num_edges: 0,
        replaced_edges: 0,
    };
    let key = match config.has_independent_seeds() {
        true => roots.batch_key,
        false => roots.key,
    };
    limits.check_nodes(roots.count().into())?;
    let (mut layers, mut drawn) = (builder.first_layers(), builder.no_edges());
    let (mut visited, mut ranked, mut walks) = (None, Vec::new(), Default::default());
    match &config.choice {
        NodeChoice::Hops => (layers, drawn) = builder.hop(key)?,
        NodeChoice::Revisits => visited = Some(builder.revisit(key)?),
        NodeChoice::PageRank(ranking) => (layers, ranked) = builder.rank(ranking)?,
        NodeChoice::Walks(wanted) => {
            let rows = builder.walk(wanted, key.with(0))?;
            match config.sorts_nodes {
                true => visited = Some(builder.visited_on(wanted, &rows)),
                false => {
                    walks = [
                        rows,
                        wanted.negative_walks(graph, &roots.nodes[0].1, key.with(1)),
                    ]
                }
            }
        }
    }
    if config.sorts_nodes {
        layers = builder.sort_rows(visited.unwrap_or_else(|| builder.visited()))?;
    }
    let edges = builder.complete(drawn)?;
    let mut seed_edges = Vec::new();
    if config.seed_edges {
        seed_edges = builder.edges_from(&seeded(graph, config, roots, &expected))?;
    }

    let nodes = (builder.reached.into_iter().zip(layers)).map(|(relabeller, ends)| {
        let (numbers, mut groups) = relabeller.finish();
        if let Some(links) = &roots.links {
            (groups.iter_mut()).for_each(|group| *group = links.positive_of(*group));
        }
        SampledNodes {
            numbers,
            groups,
            per_hop: (ends.windows(2).map(|pair| (pair[1] - pair[0]) as u32)).collect(),
            seed_rows: Vec::new(),
        }
    });
    let mut nodes: Vec<_> = nodes.collect();
    let mut groups = 0..;
    for (node_type, seeds) in roots.nodes.iter().filter(|_| config.sorts_nodes) {
        let own = &mut nodes[*node_type];
        own.seed_rows = (seeds.iter().zip(&mut groups))
            .map(|(&seed, group)| own.row_of(seed, group))
            .collect();
    }
    Ok(Subgraph {
        nodes,
        edges,
        seed_edges,
        ranked,
        walks,
    })
}

impl SampledNodes {
    /// For rows that are sorted.
    fn row_of(&self, node: u32, group: u32) -> u32 {
        let start = self.groups.partition_point(|&other| other < group);
        let end = match self.groups.is_empty() {
            true => self.numbers.len(),
            false => self.groups.partition_point(|&other| other <= group),
        };
        (start + self.numbers[start..end].partition_point(|&other| other < node)) as u32
    }
}

/// For each node type, the rows of its roots.
fn seeded(
    graph: &Graph,
    config: &SamplerConfig,
    roots: &Roots,
    expected: &[u64],
) -> Vec<Relabeller> {
    let mut all: Vec<Relabeller> = (graph.node_types.iter().zip(expected))
        .map(|(nodes, &expected)| match config.scope {
            Scope::Shared => Relabeller::shared(nodes.count, expected),
            Scope::Disjoint | Scope::Timed(_) => Relabeller::disjoint(nodes.count),
        })
        .collect();
    let mut first_group = 0;
    for (node_type, seeds) in &roots.nodes {
        all[*node_type].add_seeds(seeds, first_group);
        first_group += seeds.len() as u32;
    }
    all
}

/// A guess at the rows of each type, from mean degrees. It steers speed, never the result.
fn expected_nodes(graph: &Graph, config: &SamplerConfig, roots: &Roots) -> Vec<u64> {
    let mut total = vec![0u64; graph.node_types.len()];
    for (node_type, seeds) in &roots.nodes {
        total[*node_type] = seeds.len() as u64;
    }
    let mut frontier = total.clone();
    for hop in 0..config.kept_hops() {
        let mut next = vec![0u64; total.len()];
        for (edges, wanted) in graph.edge_types.iter().zip(&config.edge_types) {
            let degree = edges.adjacency.mean_degree();
            let picks = wanted.fanouts[hop].count(degree).min(degree);
            let added = frontier[edges.target].saturating_mul(picks);
            next[edges.source] = next[edges.source].saturating_add(added);
            total[edges.source] = total[edges.source].saturating_add(added);
        }
        frontier = match config.layout {
            Layout::Blocks => total.clone(),
            _ => next,
        };
    }
    total
}
