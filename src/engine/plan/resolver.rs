//! Finds the columns and reads the numbers that steer a sample request.

use std::sync::Arc;

use hopfeed_store::{Column, Dtype, Number};

use super::rules::TimeColumn;
use crate::Graph;
use crate::catalog;
use crate::error::{Quoted, RequestError};
use crate::index::{Bits, Owner, UPLOADED_PREFIX};
use crate::pipeline::ServerState;

pub(super) struct Resolver<'a> {
    pub graph: &'a Graph,
    pub state: ServerState<'a>,
    /// The full names of the stored columns found so far.
    pub used: Vec<String>,
    pub time_columns: Vec<TimeColumn>,
}

impl<'a> Resolver<'a> {
    pub fn new(graph: &'a Graph, state: ServerState<'a>) -> Self {
        Self {
            graph,
            state,
            used: Vec::new(),
            time_columns: Vec::new(),
        }
    }

    pub fn nodes(&self, node_type: usize) -> Owner<'a> {
        Owner::Nodes(&self.graph.node_types[node_type])
    }

    pub fn edges(&self, edge_type: usize) -> Owner<'a> {
        Owner::Edges(&self.graph.edge_types[edge_type])
    }

    /// Stored or uploaded. The name may start with its owner's.
    pub fn column(&mut self, owner: Owner, name: &str) -> Result<Arc<Column>, RequestError> {
        match self.stored_column(owner, name) {
            Err(_) if name.starts_with(UPLOADED_PREFIX) => {
                if self.has_new_rows(owner) {
                    return Err(RequestError::invalid_column(
                        name,
                        format!(
                            "a column that the client holds has no values for the new rows of {:?}; store it with `hopfeed add`",
                            owner.name()
                        ),
                    ));
                }
                Ok(self.state.indexes.uploaded(owner, name)?)
            }
            stored => stored,
        }
    }

    fn has_new_rows(&self, owner: Owner) -> bool {
        match (owner, &self.graph.beneath) {
            (Owner::Edges(edges), _) => edges.beneath().is_some(),
            (Owner::Nodes(nodes), Some(stored)) => stored.digests[&nodes.name] != nodes.digest,
            (Owner::Nodes(_), None) => false,
        }
    }

    pub fn stored_column(&mut self, owner: Owner, name: &str) -> Result<Arc<Column>, RequestError> {
        let own = (name.strip_prefix(owner.name())).and_then(|rest| rest.strip_prefix('/'));
        let is_wanted = |column: &&Arc<Column>| column.name == own.unwrap_or(name);
        if let Some(column) = owner.columns().iter().find(is_wanted) {
            self.used.push(format!("{}/{}", owner.name(), column.name));
            return Ok(column.clone());
        }
        let full_name = |column: &Arc<Column>| format!("{}/{}", owner.name(), column.name);
        Err(RequestError::Unknown {
            kind: "column",
            name: name.into(),
            known: (owner.columns().iter())
                .map(|column| Quoted::from(full_name(column).as_str()))
                .collect(),
        })
    }

    pub fn set(&self, node_type: usize, name: &str) -> Result<Arc<Bits>, RequestError> {
        // A request's own rows are in no set.
        let stored = self.graph.beneath.as_deref().unwrap_or(self.graph);
        Ok((self.state.indexes).uploaded(Owner::Nodes(&stored.node_types[node_type]), name)?)
    }

    /// [`Resolver::scalar_in_place`], for a column that draws read at any row.
    pub fn scalar(
        &mut self,
        owner: Owner,
        name: &str,
        role: &str,
    ) -> Result<Option<Arc<Column>>, RequestError> {
        let column = self.scalar_in_place(owner, name, role)?;
        Ok(
            (column.map(|column| self.state.indexes.at_hand(self.graph, owner, column)))
                .transpose()?,
        )
    }

    /// A column of one value a row, unless `name` is empty. `role` says what it is wanted as.
    pub fn scalar_in_place(
        &mut self,
        owner: Owner,
        name: &str,
        role: &str,
    ) -> Result<Option<Arc<Column>>, RequestError> {
        if name.is_empty() {
            return Ok(None);
        }
        let column = self.column(owner, name)?;
        match column.is_scalar() {
            true => Ok(Some(column)),
            false => Err(RequestError::invalid_column(
                &column.name,
                format!(
                    "{role} need one value a row, and the rows of {:?} have the shape {:?}",
                    column.name, column.row_shape
                ),
            )),
        }
    }

    /// [`Resolver::scalar`], for times.
    pub fn times(&mut self, owner: Owner, name: &str) -> Result<Option<Arc<Column>>, RequestError> {
        let column = self.times_in_place(owner, name)?;
        Ok(
            (column.map(|column| self.state.indexes.at_hand(self.graph, owner, column)))
                .transpose()?,
        )
    }

    /// It notes the column, since all of a request's times must have one unit.
    pub fn times_in_place(
        &mut self,
        owner: Owner,
        name: &str,
    ) -> Result<Option<Arc<Column>>, RequestError> {
        let Some(column) = self.scalar_in_place(owner, name, "times")? else {
            return Ok(None);
        };
        let (graph, manifest) = (self.graph, &self.graph.manifest);
        let entries = match owner {
            Owner::Nodes(_) => {
                &manifest.node_types[catalog::node_type(graph, owner.name())?].columns
            }
            Owner::Edges(_) => {
                &manifest.edge_types[catalog::edge_type(graph, owner.name())?].columns
            }
        };
        let entry = entries.iter().find(|of| of.name == column.name);
        self.time_columns.push(TimeColumn {
            owner: owner.name().into(),
            is_timestamp: entry.is_some_and(|of| of.is_timestamp),
            is_seconds: entry.is_some_and(|of| of.is_seconds),
            column: column.clone(),
        });
        Ok(Some(column))
    }

    pub fn mask(&mut self, owner: Owner, name: &str) -> Result<Option<Arc<Column>>, RequestError> {
        match self.scalar(owner, name, "masks")? {
            // The build cannot tell the dtype of a column without rows.
            Some(column) if column.dtype != Dtype::Bool && column.rows.count() > 0 => {
                Err(RequestError::invalid_column(
                    &column.name,
                    format!(
                        "a mask is boolean, and {:?} is {}; build it with the dtype bool",
                        column.name, column.dtype
                    ),
                ))
            }
            found => Ok(found),
        }
    }
}

pub(super) fn number(field: &str, text: &str) -> Result<Number, RequestError> {
    let parsed = text.parse().ok().filter(|number: &Number| !number.is_nan());
    parsed.ok_or_else(|| {
        RequestError::invalid(format!("{} in `{field}` is no number", Quoted::from(text)))
    })
}
