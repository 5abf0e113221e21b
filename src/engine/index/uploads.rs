//! What a client holds and the server borrows: columns, laid out like stored ones, and sets.

use std::any::Any;
use std::fmt::Display;
use std::sync::Arc;

use hopfeed_store::{Column, Dtype, MAX_NAME_BYTES, digest};
use memmap2::MmapMut;

use super::{Bits, IndexError, Indexes, Owner};

/// No stored column's name has a slash.
pub const UPLOADED_PREFIX: &str = "supplied/";

impl Owner<'_> {
    /// The same on every server, however it holds the store.
    fn digest_of(self, dtype: impl Display, values: &[u8]) -> String {
        let own = match self {
            Self::Nodes(nodes) => &nodes.digest,
            Self::Edges(edges) => &edges.digest,
        };
        digest::checksum(format!("{dtype} {} {own}", digest::checksum(values)).as_bytes())
    }

    fn key(self, column: &str) -> String {
        match self {
            Self::Nodes(nodes) => format!("{column} {}", nodes.digest),
            Self::Edges(edges) => format!("{column} {}", edges.held_digest),
        }
    }
}

impl Indexes {
    /// `values` has one for each of the owner's ids. The column's name follows from them.
    pub fn upload(
        &self,
        owner: Owner,
        dtype: Dtype,
        values: &[u8],
    ) -> Result<Arc<Column>, IndexError> {
        let digest = owner.digest_of(dtype, values);
        let name = format!("{UPLOADED_PREFIX}{digest}");
        self.get(owner.key(&name), |room| {
            let size = dtype.size();
            let bytes = match owner {
                Owner::Nodes(_) => values.len(),
                Owner::Edges(edges) => edges.adjacency.held_positions().count() * size,
            };
            room.reserve(bytes as u64)?;
            let mut memory = MmapMut::map_anon(bytes)?;
            match owner {
                Owner::Nodes(_) => memory.copy_from_slice(values),
                Owner::Edges(edges) => {
                    let ids = (edges.adjacency.held_targets())
                        .flat_map(|target| edges.adjacency.in_edges(target))
                        .map(|edge| edge.id as usize);
                    for (row, id) in memory.chunks_exact_mut(size).zip(ids) {
                        row.copy_from_slice(&values[id * size..][..size]);
                    }
                }
            }
            let memory = memory.make_read_only()?;
            if let Owner::Edges(edges) = owner
                && let Some(owners) = edges.adjacency.position_owners()
            {
                let of = (edges.name.as_str(), owners.clone());
                return Ok(Column::sharded((name, dtype, digest), memory, of));
            }
            Ok(Column::in_memory(name, dtype, digest, memory))
        })
    }

    /// `bits` has one for each of the owner's ids. Returns the set's name.
    pub fn upload_set(&self, owner: Owner, bits: &[u8]) -> Result<String, IndexError> {
        let name = format!("{UPLOADED_PREFIX}{}", owner.digest_of("bit", bits));
        self.get(owner.key(&name), |room| {
            room.reserve(bits.len() as u64)?;
            Ok(Bits::from_bytes(bits))
        })?;
        Ok(name)
    }

    /// A [`Column`] or [`Bits`]. It may never have been uploaded for this owner, or been dropped.
    pub fn uploaded<T: Any + Send + Sync>(
        &self,
        owner: Owner,
        name: &str,
    ) -> Result<Arc<T>, IndexError> {
        (self.find(&owner.key(name))).ok_or_else(|| match self.may_wait {
            true => IndexError::NotSupplied {
                name: name.chars().take(MAX_NAME_BYTES / 2).collect(),
                owner: owner.name().into(),
            },
            false => IndexError::NotReady,
        })
    }
}
