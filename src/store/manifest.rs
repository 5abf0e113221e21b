//! `manifest.json`: the list of a store's types, columns and files. See `docs/store-format.md`.

use std::ops::Range;
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::{Dtype, IdKind, StoreError, digest};

pub const MANIFEST_FILE: &str = "manifest.json";
/// The newest format that this release reads, and the one that it writes.
pub const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub format_version: u32,
    pub num_partitions: usize,
    pub node_types: Vec<NodeTypeEntry>,
    pub edge_types: Vec<EdgeTypeEntry>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeTypeEntry {
    pub name: String,
    /// Partition `p` holds the nodes `bounds[p]..bounds[p + 1]`.
    pub bounds: Vec<u64>,
    pub columns: Vec<ColumnEntry>,
    /// Absent where a node's id is its number plus `first_id`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub original_ids: Option<OriginalIdsEntry>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub first_id: i64,
    /// The column of times, which orders the edges from these nodes unless they have their own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EdgeTypeEntry {
    pub source: String,
    pub relation: String,
    pub target: String,
    /// Partition `p` holds the edge positions `bounds[p]..bounds[p + 1]`.
    pub bounds: Vec<u64>,
    /// Every edge but a loop is stored in both directions, under one id.
    pub undirected: bool,
    pub num_ids: u64,
    /// Edges with the same ends were merged under the lowest of their ids.
    #[serde(default, skip_serializing_if = "is_default")]
    pub coalesced: bool,
    /// Some ids have no edge, because it was dropped or merged.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_gaps: bool,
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
    /// For each partition: where each node's in-edges start, and the end of the last, as `u64`.
    pub offsets: Vec<FileEntry>,
    /// For each partition: a `u32` source and an id for each edge.
    pub edges: Vec<FileEntry>,
    pub columns: Vec<ColumnEntry>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ColumnEntry {
    pub name: String,
    pub dtype: Dtype,
    pub row_shape: Vec<u64>,
    pub digest: String,
    pub parts: Vec<FileEntry>,
    /// For a node column of one boolean a row: the ascending `u32` numbers of the true rows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub split: Option<FileEntry>,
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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
pub struct FileEntry {
    /// Relative to the store, with `/` between its parts.
    pub path: String,
    pub bytes: u64,
    pub checksum: String,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Manifest {
    pub fn read(folder: &Path) -> Result<Self, StoreError> {
        #[derive(Deserialize)]
        struct Versioned {
            format_version: u64,
        }

        let path = folder.join(MANIFEST_FILE);
        let json = fs::read(&path).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => StoreError::NotAStore {
                folder: folder.to_owned(),
            },
            _ => StoreError::Io {
                path: path.clone(),
                cause,
            },
        })?;
        let damaged = |error| StoreError::BadManifest {
            problem: format!("{path:?}: {error}"),
        };
        // The version is read alone, because a newer format may differ in everything else.
        let found = serde_json::from_slice::<Versioned>(&json)
            .map_err(damaged)?
            .format_version;
        if found > u64::from(FORMAT_VERSION) {
            return Err(StoreError::NewerFormat { path, found });
        }
        serde_json::from_slice(&json).map_err(damaged)
    }

    /// Equal only for stores that are the same in every file.
    pub fn fingerprint(&self) -> String {
        digest::checksum(&serde_json::to_vec(self).expect("it has only text keys"))
    }

    pub fn files(&self) -> impl Iterator<Item = &FileEntry> {
        self.files_of(0..usize::MAX, 0..usize::MAX)
    }

    /// The columns of some partitions, the in-edges of some, and what belongs to no partition.
    pub(super) fn files_of(
        &self,
        columns: Range<usize>,
        topology: Range<usize>,
    ) -> impl Iterator<Item = &FileEntry> {
        fn within<'a>(files: &'a [FileEntry], partitions: &Range<usize>) -> &'a [FileEntry] {
            &files[partitions.start.min(files.len())..partitions.end.min(files.len())]
        }
        let mut files = Vec::new();
        for nodes in &self.node_types {
            if let Some(ids) = &nodes.original_ids {
                files.extend([&ids.keys, &ids.order].into_iter().chain(&ids.offsets));
            }
            for column in &nodes.columns {
                files.extend(within(&column.parts, &columns).iter().chain(&column.split));
            }
        }
        for edges in &self.edge_types {
            files.extend(within(&edges.offsets, &topology));
            files.extend(within(&edges.edges, &topology));
            files.extend(
                edges
                    .columns
                    .iter()
                    .flat_map(|of| within(&of.parts, &columns)),
            );
        }
        files.into_iter()
    }
}

impl EdgeTypeEntry {
    pub fn name(&self) -> String {
        format!("{}/{}/{}", self.source, self.relation, self.target)
    }
}
