//! An immutable, partitioned, heterogeneous graph in memory-mapped files.
//!
//! Opening checks the manifest, and the files that have not been checked before. [`verify`] reads
//! everything. A [`Table`] is no part of a store: it is written, and lasts only as long as its
//! server.

#[cfg(not(all(target_endian = "little", target_pointer_width = "64")))]
compile_error!("stores are mapped as they lie on disk, which needs a 64-bit little-endian machine");

mod adjacency;
mod appended;
mod column;
mod copy;
mod derived;
pub mod digest;
mod dtype;
mod error;
mod file_names;
mod format_1;
pub mod frame;
mod integrity;
mod key;
mod layout;
mod locks;
pub mod manifest;
mod manifest_file;
mod mapped;
mod number;
mod offsets;
mod opening;
mod original_ids;
mod paging;
mod permutation;
mod placement;
pub mod quantization;
pub mod ragged;
mod ranked_set;
mod rows;
pub mod schema;
mod search;
mod space;
mod table;
mod verify;
pub mod versions;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

pub use adjacency::{Adjacency, Edge, NEVER, Page, Span, id_from_words};
pub use appended::{
    AppendedEdge, Delta, EdgeKey, Insertions, LocalReader, MergedList, NewColumn, NewEdges,
    NewNodes, Placed, Segment, SortedKeys, StoreReader, find_places,
};
pub use column::{Column, VALUES_SUFFIX, row_bytes};
pub use copy::{collect_rows, copy_rows};
pub use derived::{EdgeOwners, HeldEdges};
pub use dtype::Dtype;
pub use error::StoreError;
use error::require;
pub use file_names::{published_name, stem_of, unique_name};
pub use integrity::{FileWatch, boot_id, check_files_once, verify_file, verify_files};
pub use key::{DRAW_VERSION, Key, Purpose};
pub use layout::{BitBlock, IdLayout, OffsetLayout, rank_in};
pub use locks::locked;
use manifest::{EdgeTypeEntry, FileEntry, Manifest, NodeTypeEntry};
pub use mapped::{
    Mapped, Mapping, map_file, map_memory, prefetch, prefetch_all, prefetch_early, read_scattered,
};
pub use number::Number;
use opening::{Opening, Segments};
pub use original_ids::{IdKind, OriginalIds, id_hash, integer_id};
pub use paging::leave_on_disk;
pub use permutation::Permutation;
pub use placement::{Owners, RowsName, Shard, Sharding, Topology};
pub use ranked_set::RankedSet;
pub use rows::{Bounds, ROWS_PER_BLOCK, Rows};
pub use search::search_together;
pub use space::{Allotment, Allotted, Space};
pub use table::{Table, TableShape, WriteStamp};
pub use verify::{verify, verify_unmigrated};

/// Node numbers are 32 bits, and the largest value is kept free to mean "none".
pub const MAX_NODES: u64 = u32::MAX as u64;
/// The node column in which `hopfeed cluster` keeps each node's part.
pub const CLUSTER_COLUMN: &str = "cluster";
/// A row is never cut in two on the wire, so it has to fit a message with ease.
pub const MAX_ROW_BYTES: usize = 64 << 20;

#[derive(Debug)]
pub struct Store {
    pub manifest: Arc<Manifest>,
    pub node_types: Vec<NodeType>,
    pub edge_types: Vec<EdgeType>,
    /// `None` if all of it is here.
    pub shard: Option<Shard>,
    /// The size of the files that are mapped.
    pub held_bytes: u64,
    /// The digests of the types and the columns, by their full names.
    pub digests: Arc<HashMap<String, String>>,
    /// Those of its appends, or only that of a request's rows.
    pub segments: Vec<Arc<Segment>>,
    /// Where a request's rows lie over a store: that store. The manifest and `digests` are its own.
    pub beneath: Option<Arc<Store>>,
    /// Where transforms have changed its edge types: the store as it is on disk.
    pub derived_from: Option<Arc<Store>>,
    watch: Option<FileWatch>,
}

#[derive(Clone, Debug)]
pub struct NodeType {
    pub name: String,
    pub count: u32,
    pub digest: String,
    pub columns: Vec<Arc<Column>>,
    pub time: Option<Arc<Column>>,
    pub original_ids: OriginalIds,
    /// `None` if all rows are here.
    pub owners: Option<Owners>,
    bounds: Arc<Bounds>,
}

#[derive(Clone, Debug)]
pub struct EdgeType {
    /// `source/relation/target`.
    pub name: String,
    /// Indices into [`Store::node_types`].
    pub source: usize,
    pub target: usize,
    /// Every edge but a loop is stored in both directions.
    pub undirected: bool,
    /// The ids of the loops that the build added.
    pub added_loops: Vec<Range<u64>>,
    pub digest: String,
    /// The digest, and which part of the edges is here. It tells their indexes from others.
    pub held_digest: String,
    pub adjacency: Adjacency,
    pub columns: Vec<Arc<Column>>,
    pub time: Option<Arc<Column>>,
    /// What comes before the source in the order of in-edges: `time`, or else the source type's.
    pub ordered_by: Option<Arc<Column>>,
    beneath: Option<(Arc<Store>, usize)>,
}

impl Store {
    /// Opens the newest version. It checks the files, and watches them for as long as it is kept.
    pub fn open(folder: &Path) -> Result<Self, StoreError> {
        Self::open_version(folder, None)
    }

    pub fn open_version(folder: &Path, version: Option<u64>) -> Result<Self, StoreError> {
        with_manifest(folder, version, |manifest| {
            let files = Vec::from_iter(manifest.files());
            let map = || Self::map(manifest.clone(), Opening::whole(folder));
            Self::watched(folder, &files, map)
        })
    }

    /// For an append, which takes too little time to be worth a watch. The files that it reads,
    /// which are all but the `absent`, are its caller's to check. Unless it `merges_edges`, the
    /// edge types lack the edges of earlier appends.
    pub fn open_to_append(
        folder: &Path,
        (manifest, absent): (Manifest, &HashSet<String>),
        merges_edges: bool,
    ) -> Result<Self, StoreError> {
        let opening = Opening {
            absent: Some(absent),
            segments: if merges_edges {
                Segments::Merged
            } else {
                Segments::NodesOnly
            },
            ..Opening::whole(folder)
        };
        Self::map(manifest, opening)
    }

    /// The same where some columns' rows are not in the folder. `absent` gives their files' paths,
    /// and a read of them panics.
    pub fn open_without(
        folder: &Path,
        absent: impl FnOnce(&Manifest) -> HashSet<String>,
    ) -> Result<Self, StoreError> {
        let manifest = Manifest::read(folder)?;
        let absent = absent(&manifest);
        let files = Vec::from_iter((manifest.files()).filter(|file| !absent.contains(&file.path)));
        let opening = Opening {
            absent: Some(&absent),
            ..Opening::whole(folder)
        };
        Self::watched(folder, &files, || Self::map(manifest.clone(), opening))
    }

    /// For describing a store. It checks only the manifest and the files' sizes, and leaves out the
    /// appends, so no row of it may be given out.
    pub fn open_unchecked(folder: &Path) -> Result<Self, StoreError> {
        Self::open_files(folder, Manifest::read(folder)?)
    }

    fn open_files(folder: &Path, manifest: Manifest) -> Result<Self, StoreError> {
        let opening = Opening {
            segments: Segments::Ignored,
            ..Opening::whole(folder)
        };
        Self::map(manifest, opening)
    }

    /// Opens only what one shard holds of a version, by default of the newest.
    pub fn open_shard(
        (folder, version): (&Path, Option<u64>),
        shard: Shard,
        topology: Topology,
    ) -> Result<Self, StoreError> {
        with_manifest(folder, version, |manifest| {
            let files = shard.files(manifest, topology)?;
            let opening = Opening {
                shard: (shard.count > 1).then_some(shard),
                fingerprint: &manifest.fingerprint(),
                topology,
                ..Opening::whole(folder)
            };
            let store = Self::watched(folder, &files, || Self::map(manifest.clone(), opening))
                .map_err(|error| shard.explain(error, manifest.num_partitions))?;
            Ok(Self {
                held_bytes: files.iter().map(|file| file.bytes).sum(),
                ..store
            })
        })
    }

    fn watched(
        folder: &Path,
        files: &[&FileEntry],
        map: impl FnOnce() -> Result<Self, StoreError>,
    ) -> Result<Self, StoreError> {
        let (store, watch) = FileWatch::start(folder, files, map)?;
        let watch = Some(watch);
        Ok(Self { watch, ..store })
    }

    /// See [`FileWatch::is_unchanged`].
    pub fn is_unchanged(&self) -> bool {
        self.watch().is_none_or(FileWatch::is_unchanged)
    }

    /// Fails unless all that has been read from the store so far is right. It may read files.
    pub fn check_unchanged(&self) -> Result<(), StoreError> {
        self.watch().map_or(Ok(()), FileWatch::check)
    }

    fn watch(&self) -> Option<&FileWatch> {
        let stored = self.beneath.as_ref().or(self.derived_from.as_ref());
        stored.map_or(self, |store| store).watch.as_ref()
    }

    fn map(manifest: Manifest, opening: Opening) -> Result<Self, StoreError> {
        require(manifest.format_version > 0, || "format 0".into())?;
        require(!manifest.node_types.is_empty(), || "no node types".into())?;
        require_names(manifest.node_types.iter().map(|nodes| nodes.name.as_str()))?;
        let node_types = (manifest.node_types.iter())
            .map(|entry| NodeType::open(entry, manifest.num_partitions, opening))
            .collect::<Result<Vec<_>, _>>()?;
        let edge_types = (manifest.edge_types.iter())
            .map(|entry| EdgeType::open(entry, &node_types, opening))
            .collect::<Result<Vec<_>, _>>()?;
        let names: HashSet<_> = edge_types.iter().map(|edges| &edges.name).collect();
        require(names.len() == edge_types.len(), || {
            "an edge type is listed twice".into()
        })?;
        let mut store = Self {
            digests: digests_of(&node_types, &edge_types).into(),
            segments: Vec::new(),
            beneath: None,
            derived_from: None,
            watch: None,
            shard: opening.shard,
            held_bytes: (manifest.files()).fold(0, |sum, file| file.bytes.saturating_add(sum)),
            manifest: manifest.into(),
            node_types,
            edge_types,
        };
        if opening.segments != Segments::Ignored && !store.manifest.segments.is_empty() {
            store.open_segments(opening)?;
        }
        Ok(store)
    }

    fn open_segments(&mut self, opening: Opening) -> Result<(), StoreError> {
        let open = |file| {
            Ok(Arc::new(Segment::parse(mapped::map_entry(
                opening.folder,
                file,
            )?)?))
        };
        let segments =
            (self.manifest.segments.iter().map(open)).collect::<Result<Vec<_>, StoreError>>()?;
        let merges_edges = opening.segments == Segments::Merged;
        self.lay(&segments, merges_edges)?;
        self.segments = segments;
        let mut nodes = self.node_types.iter().zip(&self.manifest.node_types);
        let mut edges = self.edge_types.iter().zip(&self.manifest.edge_types);
        let are_whole = nodes.all(|(of, entry)| entry.num_nodes() == u64::from(of.count))
            && edges
                .all(|(of, entry)| !merges_edges || entry.num_edges() == of.adjacency.num_edges());
        require(are_whole, || {
            "its appends do not have the rows that it counts".into()
        })
    }

    /// Whether the graph has one node type and one edge type, so that names need no prefix.
    pub fn is_plain(&self) -> bool {
        self.node_types.len() == 1 && self.edge_types.len() == 1 && !self.manifest.heterogeneous
    }

    pub fn bytes(&self) -> u64 {
        self.manifest.files().map(|file| file.bytes).sum()
    }
}

impl NodeType {
    fn open(
        entry: &NodeTypeEntry,
        partitions: usize,
        opening: Opening,
    ) -> Result<Self, StoreError> {
        let bounds = Bounds::new(&entry.bounds, partitions)?;
        require(bounds.total() <= MAX_NODES, || {
            format!("{:?} has more than {MAX_NODES} nodes", entry.name)
        })?;
        let count = bounds.total() as u32;
        let columns = Column::open_all(&entry.columns, (&entry.name, &bounds), opening)?;
        Ok(Self {
            name: entry.name.clone(),
            count,
            digest: entry.digest(),
            time: time_column(entry.time.as_deref(), &columns)?,
            columns,
            original_ids: OriginalIds::open(entry, count, opening.folder)?,
            owners: opening.owners(&bounds),
            bounds: bounds.into(),
        })
    }
}

impl EdgeType {
    #[inline]
    pub fn is_added_loop(&self, id: u64) -> bool {
        self.added_loops.iter().any(|ids| ids.contains(&id))
    }

    fn open(
        entry: &EdgeTypeEntry,
        node_types: &[NodeType],
        opening: Opening,
    ) -> Result<Self, StoreError> {
        let find = |name: &str| {
            let index = node_types.iter().position(|nodes| nodes.name == name);
            index.ok_or_else(|| StoreError::BadManifest {
                problem: format!("an edge type ends at the unknown node type {name:?}"),
            })
        };
        require_names([entry.relation.as_str()])?;
        let (source, target) = (find(&entry.source)?, find(&entry.target)?);
        let adjacency = Adjacency::open(entry, &node_types[target].bounds, opening.of_topology())?;
        let (name, positions) = (entry.name(), adjacency.records().bounds());
        let columns = Column::open_all(&entry.columns, (&name, positions), opening)?;
        let time = time_column(entry.time.as_deref(), &columns)?;
        Ok(Self {
            held_digest: match adjacency.owners() {
                None => entry.digest.clone(),
                Some(_) => format!("{} {name:?} in {}", entry.digest, opening.fingerprint),
            },
            name,
            source,
            target,
            undirected: entry.undirected,
            added_loops: entry.added_loops.clone(),
            digest: entry.digest.clone(),
            ordered_by: time.clone().or(node_types[source].time.clone()),
            time,
            columns,
            adjacency,
            beneath: None,
        })
    }

    /// Where a request's rows have given it edges or targets: what it is without them.
    pub fn beneath(&self) -> Option<&Self> {
        (self.beneath.as_ref()).map(|(store, index)| &store.edge_types[*index])
    }

    /// The edges that a request's rows have given it.
    pub fn own_edges(&self) -> Option<&Arc<Insertions>> {
        let (beneath, layers) = (self.beneath()?, self.adjacency.layers());
        layers.get(beneath.adjacency.layers().len())
    }
}

fn digests_of(node_types: &[NodeType], edge_types: &[EdgeType]) -> HashMap<String, String> {
    let of_nodes = (node_types.iter()).map(|of| (&of.name, &of.digest, &of.columns));
    let of_edges = (edge_types.iter()).map(|of| (&of.name, &of.digest, &of.columns));
    let mut digests = HashMap::new();
    for (owner, digest, columns) in of_nodes.chain(of_edges) {
        digests.insert(owner.clone(), digest.clone());
        digests
            .extend((columns.iter()).map(|of| (format!("{owner}/{}", of.name), of.digest.clone())));
    }
    digests
}

/// Starts again if a build has published another manifest, and deleted files, while `open` ran.
fn with_manifest(
    folder: &Path,
    version: Option<u64>,
    open: impl Fn(&Manifest) -> Result<Store, StoreError>,
) -> Result<Store, StoreError> {
    loop {
        let manifest = Manifest::read(folder)?;
        let opened = manifest
            .of_version(folder, version)
            .and_then(|of| open(&of));
        if opened.is_ok() || Manifest::read(folder)? == manifest {
            return opened;
        }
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

/// A graph is named after its store's folder.
pub fn graph_name(store: &Path) -> String {
    let absolute = std::path::absolute(store).unwrap_or_else(|_| store.to_owned());
    let name = absolute.file_name().unwrap_or("graph".as_ref());
    name.to_string_lossy().into_owned()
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
