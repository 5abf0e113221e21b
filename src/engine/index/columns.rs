//! Finds a type's columns by name, and gives a shard whole copies of those that steer its draws.

use std::sync::Arc;

use hopfeed_store::{Column, EdgeType, NodeType};
use memmap2::MmapMut;

use super::{IndexError, Indexes, UPLOADED_PREFIX};
use crate::Graph;
use crate::source::PeerError;

#[derive(Clone, Copy)]
pub enum Owner<'a> {
    Nodes(&'a NodeType),
    Edges(&'a EdgeType),
}

impl<'a> Owner<'a> {
    /// For a name that a peer has sent.
    pub fn named(graph: &'a Graph, name: &str) -> Result<Self, PeerError> {
        match graph.node_types.iter().find(|nodes| nodes.name == name) {
            Some(nodes) => Ok(Self::Nodes(nodes)),
            None => graph.edge_type(name).map(Self::Edges),
        }
    }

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
            Self::Edges(edges) => edges.adjacency.num_edges(),
        }
    }
}

impl Indexes {
    /// Stored or uploaded, by a name that a peer has sent.
    pub fn column(&self, owner: Owner, name: &str) -> Result<Arc<Column>, IndexError> {
        let stored = owner.columns().iter().find(|column| column.name == name);
        PeerError::unless(stored.is_some() || name.starts_with(UPLOADED_PREFIX))?;
        stored
            .cloned()
            .map_or_else(|| self.uploaded(owner, name), Ok)
    }

    /// [`Indexes::column`], made [`Indexes::at_hand`].
    pub fn steering(
        &self,
        graph: &Graph,
        owner: Owner,
        name: &str,
    ) -> Result<Arc<Column>, IndexError> {
        let column = self.column(owner, name)?;
        PeerError::unless(column.is_scalar())?;
        self.at_hand(graph, owner, column)
    }

    /// A column of one value a row, with every value here that a pick made here can read.
    pub fn at_hand(
        &self,
        graph: &Graph,
        owner: Owner,
        column: Arc<Column>,
    ) -> Result<Arc<Column>, IndexError> {
        let reads_only_own = matches!(owner, Owner::Edges(of) if of.adjacency.owners().is_some());
        if reads_only_own || graph.source.is_local(&column.rows) {
            return Ok(column);
        }
        if let Some(beneath) = &column.beneath {
            return Ok(column
                .laid_over(&self.at_hand(graph, owner, beneath.clone())?)
                .into());
        }
        let (Column { name, digest, .. }, count) = (&*column, column.rows.count());
        self.get(format!("whole {digest} {count} {name:?}"), |room| {
            let bytes = count * column.dtype.size() as u64;
            room.reserve(bytes)?;
            let mut memory = MmapMut::map_anon(bytes as usize)?;
            graph.stored_source().all_rows(&column.rows, &mut memory)?;
            let values = memory.make_read_only()?;
            Ok(Column::in_memory(
                name.clone(),
                column.dtype,
                digest.clone(),
                values,
            ))
        })
    }
}
