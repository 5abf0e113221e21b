//! An immutable, partitioned, heterogeneous graph in memory-mapped files.
//!
//! Opening checks the manifest and every file's size but reads no data, so it is instant at any
//! size. [`verify`] reads everything. A [`Table`] is no part of a store: it is written, and lasts
//! only as long as its server.

mod adjacency;
mod column;
pub mod digest;
mod dtype;
mod error;
pub mod manifest;
mod mapped;
mod number;
mod original_ids;
mod paging;
mod rows;
mod space;
mod table;
mod verify;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

pub use adjacency::{Adjacency, Edge, Span};
pub use column::{Column, row_bytes};
pub use dtype::Dtype;
pub use error::StoreError;
use error::require;
use manifest::{EdgeTypeEntry, Manifest, NodeTypeEntry};
pub use mapped::{Mapping, map_file, prefetch, prefetch_all, read_scattered};
pub use number::Number;
pub use original_ids::{IdKind, OriginalIds, id_hash, integer_id};
pub use paging::leave_on_disk;
pub use rows::{Bounds, ROWS_PER_BLOCK, Rows};
pub use space::{Allotment, Space};
pub use table::{Stamp, Table, TableShape};
pub use verify::verify;

/// Node numbers are 32 bits, and the largest value is kept free to mean "none".
pub const MAX_NODES: u64 = u32::MAX as u64;
/// A row is never cut in two on the wire, so it has to fit a message with ease.
pub const MAX_ROW_BYTES: usize = 64 << 20;

#[derive(Debug)]
pub struct Store {
    pub manifest: Manifest,
    pub node_types: Vec<NodeType>,
    pub edge_types: Vec<EdgeType>,
}

#[derive(Debug)]
pub struct NodeType {
    pub name: String,
    pub count: u32,
    pub digest: String,
    pub columns: Vec<Arc<Column>>,
    pub time: Option<Arc<Column>>,
    pub original_ids: OriginalIds,
    bounds: Bounds,
}

#[derive(Debug)]
pub struct EdgeType {
    /// `source/relation/target`.
    pub name: String,
    /// Indices into [`Store::node_types`].
    pub source: usize,
    pub target: usize,
    /// Every edge but a loop is stored in both directions, under one id.
    pub undirected: bool,
    pub num_ids: u64,
    /// Some ids have no edge.
    pub has_gaps: bool,
    pub digest: String,
    pub adjacency: Adjacency,
    pub columns: Vec<Arc<Column>>,
    pub time: Option<Arc<Column>>,
    /// What comes before the source in the order of in-edges: `time`, or else the source type's.
    pub ordered_by: Option<Arc<Column>>,
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self, StoreError> {
        let manifest = Manifest::read(folder)?;
        require(manifest.format_version > 0, || "format 0".into())?;
        require(!manifest.node_types.is_empty(), || "no node types".into())?;
        require_names(manifest.node_types.iter().map(|nodes| nodes.name.as_str()))?;
        let node_types = (manifest.node_types.iter())
            .map(|entry| NodeType::open(entry, manifest.num_partitions, folder))
            .collect::<Result<Vec<_>, _>>()?;
        let edge_types = (manifest.edge_types.iter())
            .map(|entry| EdgeType::open(entry, &node_types, folder))
            .collect::<Result<Vec<_>, _>>()?;
        let names: HashSet<_> = edge_types.iter().map(|edges| &edges.name).collect();
        require(names.len() == edge_types.len(), || {
            "an edge type is listed twice".into()
        })?;
        Ok(Self {
            manifest,
            node_types,
            edge_types,
        })
    }

    /// Whether the graph has one node type and one edge type, so that names need no prefix.
    pub fn is_plain(&self) -> bool {
        self.node_types.len() == 1 && self.edge_types.len() == 1
    }

    pub fn bytes(&self) -> u64 {
        self.manifest.files().map(|file| file.bytes).sum()
    }
}

impl NodeType {
    fn open(entry: &NodeTypeEntry, partitions: usize, folder: &Path) -> Result<Self, StoreError> {
        let bounds = Bounds::new(&entry.bounds, partitions)?;
        require(bounds.total() <= MAX_NODES, || {
            format!("{:?} has more than {MAX_NODES} nodes", entry.name)
        })?;
        let count = bounds.total() as u32;
        let columns = Column::open_all(&entry.columns, &bounds, folder)?;
        Ok(Self {
            name: entry.name.clone(),
            count,
            digest: digest::of_node_type(count, entry),
            time: time_column(entry.time.as_deref(), &columns)?,
            columns,
            original_ids: OriginalIds::open(entry, count, folder)?,
            bounds,
        })
    }
}

impl EdgeType {
    /// Whether this is the second direction of an undirected edge, which shares the first's id.
    #[inline]
    pub fn is_opposite(&self, target: u32, edge: Edge) -> bool {
        self.undirected && edge.source > target
    }

    pub fn num_sort_keys(&self) -> u64 {
        self.num_ids << u8::from(self.undirected)
    }

    /// Ascends as the columns of `edge_index` do: by id, and then the opposite directions by id.
    #[inline]
    pub fn sort_key(&self, target: u32, edge: Edge) -> u64 {
        edge.id + self.num_ids * u64::from(self.is_opposite(target, edge))
    }

    fn open(
        entry: &EdgeTypeEntry,
        node_types: &[NodeType],
        folder: &Path,
    ) -> Result<Self, StoreError> {
        let find = |name: &str| {
            let index = node_types.iter().position(|nodes| nodes.name == name);
            index.ok_or_else(|| StoreError::BadManifest {
                problem: format!("an edge type ends at the unknown node type {name:?}"),
            })
        };
        require_names([entry.relation.as_str()])?;
        let (source, target) = (find(&entry.source)?, find(&entry.target)?);
        let adjacency = Adjacency::open(entry, &node_types[target].bounds, folder)?;
        let columns = Column::open_all(&entry.columns, adjacency.records().bounds(), folder)?;
        let time = time_column(entry.time.as_deref(), &columns)?;
        Ok(Self {
            name: entry.name(),
            source,
            target,
            undirected: entry.undirected,
            num_ids: entry.num_ids,
            has_gaps: entry.has_gaps,
            digest: entry.digest.clone(),
            ordered_by: time.clone().or(node_types[source].time.clone()),
            time,
            columns,
            adjacency,
        })
    }
}

fn time_column(
    name: Option<&str>,
    columns: &[Arc<Column>],
) -> Result<Option<Arc<Column>>, StoreError> {
    let found = (columns.iter()).find(|column| Some(&*column.name) == name && column.is_scalar());
    require(found.is_some() == name.is_some(), || {
        format!("{name:?} is no column of times")
    })?;
    Ok(found.cloned())
}

/// The name of the relation that holds another's edges in reverse.
pub fn reverse_of(relation: &str) -> String {
    format!("rev_{relation}")
}

/// The longest name of a type, a relation or a column.
pub const MAX_NAME_BYTES: usize = 100;

/// A name holds no `/`, which joins names, and nothing that could disturb a terminal.
pub fn is_valid_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && !name.contains(|letter: char| letter == '/' || letter.is_control())
}

fn require_names<'a>(names: impl IntoIterator<Item = &'a str>) -> Result<(), StoreError> {
    let mut seen = HashSet::new();
    names.into_iter().try_for_each(|name| {
        require(is_valid_name(name) && seen.insert(name), || {
            format!("the name {name:?} is invalid or listed twice")
        })
    })
}
