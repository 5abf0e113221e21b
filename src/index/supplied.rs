//! What a client holds and the server borrows: columns, laid out like stored ones, and sets.

use std::any::Any;
use std::fmt::Display;
use std::sync::Arc;

use memmap2::MmapMut;

use super::{Bits, IndexError, Indexes};
use crate::store::{Column, Dtype, EdgeType, NodeType, digest};

/// No stored column's name has a slash.
pub const SUPPLIED_PREFIX: &str = "supplied/";

#[derive(Clone, Copy)]
pub enum Owner<'a> {
    Nodes(&'a NodeType),
    Edges(&'a EdgeType),
}

impl<'a> Owner<'a> {
    pub fn name(self) -> &'a str {
        match self {
            Self::Nodes(nodes) => &nodes.name,
            Self::Edges(edges) => &edges.name,
        }
    }

    pub fn columns(self) -> &'a [Arc<Column>] {
        match self {
            Self::Nodes(nodes) => &nodes.columns,
            Self::Edges(edges) => &edges.columns,
        }
    }

    /// The bound on its node numbers or edge ids.
    pub fn num_ids(self) -> u64 {
        match self {
            Self::Nodes(nodes) => nodes.count.into(),
            Self::Edges(edges) => edges.num_ids,
        }
    }

    fn digest_of(self, dtype: impl Display, values: &[u8]) -> String {
        let content = format!("{dtype} {}", digest::checksum(values));
        digest::checksum(self.key(&content).as_bytes())
    }

    fn key(self, column: &str) -> String {
        match self {
            Self::Nodes(nodes) => format!("{column} {}", nodes.digest),
            Self::Edges(edges) => format!("{column} {}", edges.digest),
        }
    }
}

impl Indexes {
    /// `values` has one for each of the owner's ids. The column's name follows from them.
    pub fn supply(
        &self,
        owner: Owner,
        dtype: Dtype,
        values: &[u8],
    ) -> Result<Arc<Column>, IndexError> {
        let digest = owner.digest_of(dtype, values);
        let name = format!("{SUPPLIED_PREFIX}{digest}");
        self.get(owner.key(&name), |room| {
            let size = dtype.size();
            let bytes = match owner {
                Owner::Nodes(_) => values.len(),
                Owner::Edges(edges) => edges.adjacency.num_edges() as usize * size,
            };
            room.claim(bytes as u64)?;
            let mut memory = MmapMut::map_anon(bytes)?;
            match owner {
                Owner::Nodes(_) => memory.copy_from_slice(values),
                Owner::Edges(edges) => {
                    let ids = (0..edges.adjacency.num_targets())
                        .flat_map(|target| edges.adjacency.in_edges(target))
                        .map(|edge| edge.id as usize);
                    for (row, id) in memory.chunks_exact_mut(size).zip(ids) {
                        row.copy_from_slice(&values[id * size..][..size]);
                    }
                }
            }
            Ok(Column::in_memory(
                name,
                dtype,
                digest,
                memory.make_read_only()?,
            ))
        })
    }

    /// `bits` has one for each of the owner's ids. Returns the set's name.
    pub fn supply_set(&self, owner: Owner, bits: &[u8]) -> Result<String, IndexError> {
        let name = format!("{SUPPLIED_PREFIX}{}", owner.digest_of("bit", bits));
        self.get(owner.key(&name), |room| {
            room.claim(bits.len() as u64)?;
            Ok(Bits::from_bytes(bits))
        })?;
        Ok(name)
    }

    /// A [`Column`] or [`Bits`]. `None` if it was never supplied for this owner, or was dropped.
    pub fn supplied<T: Any + Send + Sync>(&self, owner: Owner, name: &str) -> Option<Arc<T>> {
        self.find(&owner.key(name))
    }
}
