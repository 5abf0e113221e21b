//! `manifest.json`: the list of a store's types, columns and files. See `docs/store-format.md`.

use std::ops::Range;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::error::require;
use super::frame::FrameEntry;
use super::quantization::Quantization;
use super::schema::Schema;
use super::versions::{Change, History};
use super::{Dtype, IdKind, IdLayout, OffsetLayout, StoreError, digest};

pub const MANIFEST_FILE: &str = "manifest.json";
/// The newest format that this release reads, and the one that it writes.
pub const FORMAT_VERSION: u32 = 2;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    pub format_version: u32,
    #[serde(default = "first_version")]
    pub version: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub change: Change,
    pub num_partitions: usize,
    pub node_types: Vec<NodeTypeEntry>,
    pub edge_types: Vec<EdgeTypeEntry>,
    /// Clients are to show the types by name, even if there is only one of each kind.
    #[serde(default, skip_serializing_if = "is_default")]
    pub heterogeneous: bool,
    /// One for each append since the store was built or compacted, oldest first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub segments: Vec<FileEntry>,
    /// Counts the columns that were removed, whose files' stems the later ones must not take.
    #[serde(default, skip_serializing_if = "is_default")]
    pub num_removed: u64,
    /// Absent in a store of format 1.
    #[serde(default, skip_serializing_if = "is_default")]
    pub schema: Option<Schema>,
    /// The manifest of an earlier version has only its `first`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub history: History,
}

fn first_version() -> u64 {
    1
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeTypeEntry {
    pub name: String,
    /// Partition `p` holds the nodes `bounds[p]..bounds[p + 1]`.
    pub bounds: Vec<u64>,
    /// The nodes that follow those, in the segments.
    #[serde(default, skip_serializing_if = "is_default")]
    pub num_appended: u64,
    /// Absent until nodes are appended, since it follows from the rest.
    #[serde(default, skip_serializing_if = "is_default")]
    pub digest: Option<String>,
    pub columns: Vec<ColumnEntry>,
    /// Absent where a node's id is its number plus `first_id`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub original_ids: Option<OriginalIdsEntry>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub first_id: i64,
    /// Its table has no key, so an addition does not look for one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_keyless: bool,
    /// The column of times, which orders the edges from these nodes unless they have their own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EdgeTypeEntry {
    pub source: String,
    pub relation: String,
    pub target: String,
    /// Partition `p` holds the edge positions `bounds[p]..bounds[p + 1]`.
    pub bounds: Vec<u64>,
    /// The edges in the segments, which `bounds` leave out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub num_appended: u64,
    /// Every edge but a loop is stored in both directions.
    pub undirected: bool,
    /// Edges with the same ends were merged.
    #[serde(default, skip_serializing_if = "is_default")]
    pub coalesced: bool,
    /// Absent where an edge's id is its row in the input.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slots: Option<SlotsEntry>,
    /// The ids of the loops that the build added, which are no links to predict.
    #[serde(default, skip_serializing_if = "is_default")]
    pub added_loops: Vec<Range<u64>>,
    /// Only for the relation from a table to the one that its foreign key names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub foreign_key: Option<ForeignKeyEntry>,
    pub id_dtype: Dtype,
    /// The column of times, which orders each node's in-edges.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time: Option<String>,
    /// Entry `b` counts the targets whose in-degree has `b` bits: 0, 1, 2 to 3, 4 to 7 and so on.
    #[serde(default)]
    pub degree_histogram: Vec<u64>,
    #[serde(default)]
    pub max_degree: u64,
    pub digest: String,
    /// Once edges were appended: the digest of the partitions' files alone, and their added loops.
    #[serde(default, skip_serializing_if = "is_default")]
    pub files_digest: Option<(String, Vec<Range<u64>>)>,
    /// The digest before a migration changed the ids, by which older checkpoints know the type.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former_digest: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub offset_layout: OffsetLayout,
    #[serde(default, skip_serializing_if = "is_default")]
    pub id_layout: IdLayout,
    /// For each partition, if the layout has files: where each node's in-edges start.
    pub offsets: Vec<FileEntry>,
    /// For each partition: each edge's `u32` source, and its id if that is stored.
    pub edges: Vec<FileEntry>,
    pub columns: Vec<ColumnEntry>,
}

/// The rows of a table that its foreign key gave no edge.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ForeignKeyEntry {
    pub num_null: u64,
    pub num_dangling: u64,
}

/// How the input's rows became edge ids, so that `add` can take a column by those rows.
///
/// Each row has a **slot**, and so has each loop that could be added. In an undirected type the
/// opposite directions follow in as many slots again. An id counts the used slots before its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SlotsEntry {
    pub rows: u64,
    pub loops: u64,
    /// For each 64 slots, two `u64`: the used slots before them, and a bit for each. Absent where
    /// all are used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub used: Option<FileEntry>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ColumnEntry {
    pub name: String,
    pub dtype: Dtype,
    pub row_shape: Vec<u64>,
    pub digest: String,
    /// Once rows were appended: the digest of `parts` alone.
    #[serde(default, skip_serializing_if = "is_default")]
    pub files_digest: Option<String>,
    /// Empty where only a quantized copy is kept. The column then has that copy's digest.
    pub parts: Vec<FileEntry>,
    /// They are listed here, so that they go when the column is replaced.
    #[serde(default, skip_serializing_if = "is_default")]
    pub quantized: Vec<QuantizedEntry>,
    /// For a node column of one boolean a row: the ascending `u32` numbers of the true rows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub split: Option<FileEntry>,
    /// With `split`: the count of true rows, where the segments have changed it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub split_size: Option<u64>,
    /// With `split`: how many of its nodes have no in-edge of any type.
    #[serde(default, skip_serializing_if = "is_default")]
    pub num_unreached: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub num_classes: Option<u64>,
    /// What each value stands for, where the input had labels.
    #[serde(default, skip_serializing_if = "is_default")]
    pub class_names: Vec<String>,
    /// The values are nanoseconds since 1970, in UTC.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_timestamp: bool,
    /// The values are seconds since 1970, in UTC.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_seconds: bool,
    /// For a node column of one number a row.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub summary: Option<SummaryEntry>,
    /// Makes the column [ragged](super::ragged), and its own rows the spans.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub values: Option<ValuesEntry>,
    /// The features that it holds, unless it is an embedding.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub frame: Option<FrameEntry>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SummaryEntry {
    pub num_nan: u64,
    /// The least and the greatest of the other values, in decimal.
    pub range: Option<[String; 2]>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ValuesEntry {
    pub dtype: Dtype,
    /// Partition `p` holds the values `bounds[p]..bounds[p + 1]`.
    pub bounds: Vec<u64>,
    /// The values in the segments.
    #[serde(default, skip_serializing_if = "is_default")]
    pub num_appended: u64,
    pub parts: Vec<FileEntry>,
}

/// A copy of a column of floats, whose rows have more than one value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct QuantizedEntry {
    pub dtype: Quantization,
    pub digest: String,
    /// As a column's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub files_digest: Option<String>,
    /// For each partition: a record for each row.
    pub parts: Vec<FileEntry>,
    /// For int4: each feature's lowest level, and then each feature's step, as `f32`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub levels: Option<FileEntry>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OriginalIdsEntry {
    pub kind: IdKind,
    /// The ids one after another, by node number.
    pub keys: FileEntry,
    /// Where each id starts, and the end of the last, as `u64`. Absent for ids of eight bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub offsets: Option<FileEntry>,
    /// The `u32` node numbers, by the hash of their ids and then by the ids' bytes.
    pub order: FileEntry,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileEntry {
    /// Relative to the store, with `/` between its parts.
    pub path: String,
    pub bytes: u64,
    pub checksum: String,
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Manifest {
    /// The first version of a store.
    pub fn new(
        num_partitions: usize,
        node_types: Vec<NodeTypeEntry>,
        edge_types: Vec<EdgeTypeEntry>,
    ) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            version: first_version(),
            change: Change::default(),
            num_partitions,
            node_types,
            edge_types,
            heterogeneous: false,
            segments: Vec::new(),
            num_removed: 0,
            schema: None,
            history: History::default(),
        }
    }

    /// Equal only for versions that are the same in every file. It stays when a later one is made.
    pub fn fingerprint(&self) -> String {
        let types = (&self.node_types, &self.edge_types);
        let own = (self.version, types, &self.segments, &self.schema);
        digest::checksum(&serde_json::to_vec(&own).expect("it has only text keys"))
    }

    /// Those of this version.
    pub fn files(&self) -> impl Iterator<Item = &FileEntry> {
        self.files_of(0..usize::MAX, 0..usize::MAX)
    }

    /// The columns of some partitions, the in-edges of some, and what belongs to no partition.
    pub(super) fn files_of(
        &self,
        columns: Range<usize>,
        topology: Range<usize>,
    ) -> impl Iterator<Item = &FileEntry> {
        let mut files = Vec::new();
        for nodes in &self.node_types {
            if let Some(ids) = &nodes.original_ids {
                files.extend([&ids.keys, &ids.order].into_iter().chain(&ids.offsets));
            }
            files.extend(nodes.columns.iter().flat_map(|of| of.files(&columns)));
        }
        for edges in &self.edge_types {
            files.extend(edges.slots.iter().flat_map(|slots| &slots.used));
            files.extend(within(&edges.offsets, &topology));
            files.extend(within(&edges.edges, &topology));
            files.extend(edges.columns.iter().flat_map(|of| of.files(&columns)));
        }
        files.into_iter().chain(&self.segments)
    }
}

fn within<'a>(files: &'a [FileEntry], partitions: &Range<usize>) -> &'a [FileEntry] {
    &files[partitions.start.min(files.len())..partitions.end.min(files.len())]
}

impl ColumnEntry {
    /// A column of which nothing more is known. `sum` is that of its digest.
    pub fn new(
        name: String,
        (dtype, row_shape): (Dtype, Vec<u64>),
        sum: u128,
        parts: Vec<FileEntry>,
    ) -> Self {
        Self {
            name,
            dtype,
            digest: digest::of_column(dtype, &row_shape, sum),
            row_shape,
            parts,
            files_digest: None,
            quantized: Vec::new(),
            split: None,
            split_size: None,
            num_unreached: 0,
            num_classes: None,
            class_names: Vec::new(),
            is_timestamp: false,
            is_seconds: false,
            summary: None,
            values: None,
            frame: None,
        }
    }

    /// Whether the column's own rows were dropped for a copy's.
    pub fn is_only_quantized(&self) -> bool {
        self.parts.is_empty() && self.quantized.len() == 1
    }

    /// For a column with `split`.
    pub fn num_true(&self) -> Option<u64> {
        (self.split_size).or(self.split.as_ref().map(|split| split.bytes / 4))
    }

    /// With those of its copies.
    pub fn num_files(&self) -> usize {
        self.files(&(0..usize::MAX)).len()
    }

    fn files(&self, partitions: &Range<usize>) -> Vec<&FileEntry> {
        let of_copies = (self.quantized.iter())
            .flat_map(|copy| within(&copy.parts, partitions).iter().chain(&copy.levels));
        (within(&self.parts, partitions)
            .iter()
            .chain((self.values.iter()).flat_map(|values| within(&values.parts, partitions)))
            .chain(&self.split)
            .chain(of_copies))
        .collect()
    }
}

impl FileEntry {
    pub fn path_in(&self, folder: &Path) -> Result<PathBuf, StoreError> {
        let mut parts = Path::new(&self.path).components();
        require(
            parts.all(|part| matches!(part, Component::Normal(_))),
            || format!("the path {:?} leaves the store", self.path),
        )?;
        Ok(folder.join(&self.path))
    }

    pub(super) fn require_size(&self, path: &Path, found: u64) -> Result<(), StoreError> {
        let (path, expected) = (path.to_owned(), self.bytes);
        match found == expected {
            true => Ok(()),
            false => Err(StoreError::WrongSize {
                path,
                expected,
                found,
            }),
        }
    }
}

impl NodeTypeEntry {
    pub fn num_nodes(&self) -> u64 {
        (self.bounds.last().unwrap_or(&0)).saturating_add(self.num_appended)
    }

    pub fn digest(&self) -> String {
        let of_files = || digest::of_node_type(self.num_nodes() as u32, self);
        self.digest.clone().unwrap_or_else(of_files)
    }
}

impl EdgeTypeEntry {
    /// That of its `rev_` relation, which the store need not have.
    pub fn reverse_name(&self) -> String {
        format!(
            "{}/{}/{}",
            self.target,
            crate::reverse_of(&self.relation),
            self.source
        )
    }

    pub fn num_edges(&self) -> u64 {
        (self.bounds.last().unwrap_or(&0)).saturating_add(self.num_appended)
    }

    pub fn record_bytes(&self) -> usize {
        self.id_layout.record_bytes(self.id_dtype.size())
    }

    pub fn num_added_loops(&self) -> u64 {
        (self.added_loops.iter()).fold(0, |sum, ids| {
            sum.saturating_add(ids.end.saturating_sub(ids.start))
        })
    }

    pub fn name(&self) -> String {
        format!("{}/{}/{}", self.source, self.relation, self.target)
    }
}
