//! Edge types that a server has worked out from a store's own, and holds in memory or in scratch.

use std::sync::Arc;

use crate::manifest::{EdgeTypeEntry, Manifest};
use crate::quantization::Codec;
use crate::{Adjacency, Column, EdgeType, Mapped, Owners, Store, digests_of};

/// The in-edges of the targets that are here, laid out as in a partition's files.
#[derive(Clone, Debug)]
pub struct HeldEdges {
    /// A `u64` for each target, and one for the end.
    pub offsets: Mapped,
    pub records: Mapped,
    /// One for each column of the type's entry. The codec is for rows that are only quantized.
    pub columns: Vec<(Mapped, Option<Codec>)>,
}

/// Which shard owns which targets, and which positions.
#[derive(Clone, Debug)]
pub struct EdgeOwners {
    pub targets: Owners,
    pub positions: Owners,
}

impl EdgeType {
    /// The entry lists no files. To be sampled, each target's in-edges must be in order of source and id.
    pub fn derived(
        entry: &EdgeTypeEntry,
        (source, target): (usize, usize),
        held: &HeldEdges,
        owners: Option<EdgeOwners>,
    ) -> Self {
        let (name, positions) = (entry.name(), owners.as_ref().map(|of| &of.positions));
        let columns = (entry.columns.iter().zip(&held.columns))
            .map(|(column, rows)| Column::derived(column, rows.clone(), (&name, positions)).into());
        let columns: Vec<Arc<Column>> = columns.collect();
        let is_time = |column: &&Arc<Column>| Some(&column.name) == entry.time.as_ref();
        Self {
            held_digest: match positions {
                None => entry.digest.clone(),
                Some(owners) => format!("{} {name:?} in {owners:?}", entry.digest),
            },
            adjacency: Adjacency::derived(entry, held, owners),
            name,
            source,
            target,
            undirected: entry.undirected,
            added_loops: entry.added_loops.clone(),
            digest: entry.digest.clone(),
            time: columns.iter().find(is_time).cloned(),
            ordered_by: None,
            columns,
            beneath: None,
        }
    }
}

impl Store {
    /// The same nodes with other edge types, each of which has its entry.
    pub fn with_edge_types(
        self: &Arc<Self>,
        edge_types: Vec<EdgeType>,
        entries: Vec<EdgeTypeEntry>,
    ) -> Self {
        let own = &self.manifest;
        let manifest = Manifest {
            version: own.version,
            heterogeneous: own.heterogeneous,
            ..Manifest::new(own.num_partitions, own.node_types.clone(), entries)
        };
        Self {
            manifest: manifest.into(),
            node_types: self.node_types.clone(),
            digests: digests_of(&self.node_types, &edge_types).into(),
            edge_types,
            segments: Vec::new(),
            beneath: None,
            derived_from: Some(self.clone()),
            watch: None,
            ..**self
        }
    }
}
