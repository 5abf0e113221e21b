//! How large a batch may grow, and the memory that it reserves before each step.

use std::sync::atomic::AtomicBool;

use hopfeed_store::NEVER;

use super::{Layout, SampleError};

/// The highest limit on edges. With the seeds it keeps a batch under 2^31 rows.
pub const MAX_EDGE_LIMIT: u64 = 2_000_000_000;

/// A row's node and group, its slots in a table that is being doubled, and its in-edges' span.
const NODE_BYTES: u64 = 48;
/// Both ends, the id and the position.
const EDGE_BYTES: u64 = 24;
/// Its rank and weight, in a task's list and in the joined one.
const LISTED_EDGE_BYTES: u64 = 24;
/// It and its image, while they are sorted and in the result.
const MIRRORED_EDGE_BYTES: u64 = 120;

pub type Reserver<'a> = &'a (dyn Fn(u64) -> Result<(), SampleError> + Sync);

#[derive(Clone, Copy)]
pub struct Limits<'a> {
    pub max_edges: u64,
    pub max_nodes: u64,
    /// Is told the bytes that the batch may hold in all, before it takes them.
    pub reserve: Reserver<'a>,
    /// The same for the scratch of the workers that draw from hubs, which comes on top.
    pub reserve_scratch: Reserver<'a>,
    pub cancelled: &'a AtomicBool,
}

/// The size of a batch after its next step. The nodes are the most that it could have.
pub(super) struct Size {
    pub edges: u64,
    pub listed_edges: u64,
    pub nodes: u64,
}

impl Limits<'_> {
    pub fn unlimited() -> Self {
        Self {
            max_edges: MAX_EDGE_LIMIT,
            max_nodes: u64::MAX,
            reserve: &|_| Ok(()),
            reserve_scratch: &|_| Ok(()),
            cancelled: &NEVER,
        }
    }

    pub(super) fn check_edges(&self, edges: u64) -> Result<(), SampleError> {
        at_most("edges", edges, self.max_edges.min(MAX_EDGE_LIMIT))?;
        SampleError::unless_cancelled(self.cancelled)
    }

    /// For picks that are listed and are part of no batch.
    pub fn reserve_picks(&self, edges: u64, nodes: u64) -> Result<(), SampleError> {
        self.check_edges(edges)?;
        let size = Size {
            edges,
            listed_edges: edges,
            nodes,
        };
        self.reserve_for(size, Layout::Directional)
    }

    pub(super) fn check_nodes(&self, nodes: u64) -> Result<(), SampleError> {
        at_most("nodes", nodes, self.max_nodes)
    }

    /// The edges must have been checked.
    pub(super) fn reserve_for(&self, size: Size, layout: Layout) -> Result<(), SampleError> {
        let edge_bytes = match layout {
            Layout::Bidirectional => EDGE_BYTES + MIRRORED_EDGE_BYTES,
            _ => EDGE_BYTES,
        };
        (self.reserve)(
            size.edges * edge_bytes
                + size.listed_edges * LISTED_EDGE_BYTES
                + size.nodes * NODE_BYTES,
        )
    }
}

fn at_most(what: &'static str, count: u64, limit: u64) -> Result<(), SampleError> {
    match count > limit {
        true => Err(SampleError::TooMany { what, count, limit }),
        false => Ok(()),
    }
}
