//! Makes stores: files are read into a [`Graph`] in memory, which is sorted and written out.

mod array;
mod cells;
mod csc;
mod demo;
mod error;
mod folder;
mod header;
mod inputs;
mod limits;
mod npy;
mod numbering;
mod partition;
mod table;
mod write;

pub use array::Array;
pub use demo::demo_graph;
pub use error::BuildError;
pub use folder::Folder;
pub use inputs::{EdgeLayout, Inputs};
pub use limits::MAX_PARTITIONS;

#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub node_types: Vec<Nodes>,
    pub edge_types: Vec<Edges>,
}

#[derive(Clone, Debug, Default)]
pub struct Nodes {
    pub name: String,
    pub count: u32,
    /// One row for each node.
    pub columns: Vec<(String, Array)>,
    /// Absent where a node's id is its number.
    pub original_ids: Option<OriginalIds>,
}

#[derive(Clone, Debug)]
pub struct OriginalIds {
    /// False if every id is an integer, written in decimal.
    pub is_text: bool,
    pub by_number: Vec<String>,
}

/// An edge's id is its index in `sources` and `targets`.
#[derive(Clone, Debug, Default)]
pub struct Edges {
    /// Indices into [`Graph::node_types`].
    pub source_type: usize,
    pub target_type: usize,
    pub relation: String,
    pub sources: Vec<u32>,
    pub targets: Vec<u32>,
    /// Also store each edge but a loop in reverse. Both ends must be of one type.
    pub undirected: bool,
    /// One row for each id.
    pub columns: Vec<(String, Array)>,
}

/// The names of a plain graph's one node type and one relation.
const PLAIN_NODE_TYPE: &str = "node";
const PLAIN_RELATION: &str = "to";
