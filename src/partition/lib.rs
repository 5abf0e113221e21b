//! Cuts a graph into parts of about equally many nodes, with few edges between them.
//!
//! The method is deep multilevel partitioning (Gottesbüren and others, 2021). Label propagation
//! merges nodes level by level until few are left. On the way back, blocks are halved as soon as they
//! have enough nodes, and each level is refined. So no step looks at a coarse graph with many parts.
//!
//! It runs on the current rayon pool. Every parallel step reads a frozen state and is committed in a
//! fixed order, so the result does not depend on the pool's size.

mod balance;
mod bisect;
mod blocks;
mod coarsen;
mod contract;
mod graph;
mod ratings;
mod refine;

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use blocks::{Blocks, Goal};
use coarsen::Hierarchy;
pub use contract::Groups;
pub use graph::Relation;
use graph::{Graph, StoredGraph};
use hopfeed_store::{Allotted, Key, Purpose};

/// The heap that a node takes on all levels together, and that a part takes.
const NODE_BYTES: u64 = 64;
const PART_BYTES: u64 = 128;
/// A block is halved once each half would have this many nodes of the level.
const NODES_PER_BLOCK: u32 = 1000;
/// A graph with more edges gets fewer rounds of refinement and fewer tries.
const MOST_THOROUGH_LINKS: u64 = 1 << 24;

#[derive(Clone, Copy)]
pub struct Resources<'a> {
    /// Gives this many bytes, for arrays that follow the edges.
    pub zeros: &'a (dyn Fn(u64) -> io::Result<Allotted> + Sync),
    pub cancelled: &'a AtomicBool,
}

/// What all steps of one run share.
#[derive(Clone, Copy)]
struct Context<'a> {
    resources: Resources<'a>,
    key: Key,
    is_thorough: bool,
}

impl Context<'_> {
    fn with(self, word: u64) -> Self {
        let key = self.key.with(word);
        Self { key, ..self }
    }

    fn check(self) -> io::Result<()> {
        match self.resources.cancelled.load(Relaxed) {
            true => Err(io::ErrorKind::Interrupted.into()),
            false => Ok(()),
        }
    }
}

/// The heap of a run, apart from some megabytes for each thread, and 40 bytes for each link of the hub
/// that a thread is at. Coarse edges are in [`Resources::zeros`].
pub fn heap_bytes(nodes: u64, parts: u64) -> u64 {
    nodes * NODE_BYTES + parts * PART_BYTES
}

/// The part of each node, with the nodes numbered through their types in turn.
///
/// The relations together must have each edge in both directions. There are from 1 to as many
/// parts as nodes. No part is more than 4% from the mean size, or else it is that size rounded.
pub fn partition(
    sizes: &[u32],
    relations: &[Relation],
    num_parts: u32,
    resources: Resources,
) -> io::Result<Vec<u32>> {
    let graph = StoredGraph::new(sizes, relations);
    let (total, goal) = (graph.num_nodes(), Goal::new(graph.num_nodes(), num_parts));
    if num_parts == 1 {
        return Ok(vec![0; total as usize]);
    }
    let context = Context {
        resources,
        key: Key::new(Purpose::Communities),
        is_thorough: graph.num_links() <= MOST_THOROUGH_LINKS,
    };
    let blocks_among = |nodes: u32| (nodes / NODES_PER_BLOCK).max(2).min(num_parts);
    let cap = |nodes: u32| total / blocks_among(nodes) / blocks::SLACK_DIVISOR;
    let mut hierarchy = Hierarchy::new(&graph, 2 * NODES_PER_BLOCK, cap, context)?;
    let mut blocks = Blocks::one(hierarchy.coarsest(), goal, 0..num_parts);
    loop {
        let (level, is_finest) = (hierarchy.coarsest(), hierarchy.depth() == 0);
        let context = context.with(hierarchy.depth() as u64);
        let wanted = if is_finest {
            num_parts
        } else {
            blocks_among(level.num_nodes())
        };
        if blocks.count() > 1 {
            refine::refine(level, &mut blocks, is_finest, context)?;
        }
        if bisect::extend(level, &mut blocks, wanted, context)? {
            refine::refine(level, &mut blocks, is_finest, context)?;
        }
        if !hierarchy.uncoarsen(&mut blocks.labels) {
            return Ok(blocks.labels);
        }
    }
}
