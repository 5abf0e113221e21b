//! The graphs that a server holds, and the names by which requests refer to their parts.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashSet;
use hopfeed_proto::{Reason, Refusal, Request};
use hopfeed_store::Column;

use super::error::{Examples, Quoted, RequestError};
use crate::derive::stored_digests;
use crate::{Graph, Pin, Versions};

/// Stores by the names of their graphs.
#[derive(Debug, Default)]
pub struct Catalog(pub BTreeMap<String, Arc<Versions>>);

impl Catalog {
    /// Each graph is the only version of its store.
    pub fn of<'a, G: Into<Graph>>(graphs: impl IntoIterator<Item = (&'a str, G)>) -> Self {
        let only = |(name, graph): (&str, G)| (name.into(), Versions::only(graph.into()));
        Self(graphs.into_iter().map(only).collect())
    }

    pub fn versions(&self, name: &str) -> Result<(&str, &Arc<Versions>), RequestError> {
        let index = find("graph", name, self.0.keys().map(String::as_str))?;
        let (name, versions) = self.0.iter().nth(index).expect("just found");
        Ok((name, versions))
    }

    /// The graph's name and the version that the request was made for, as it is stored.
    pub fn graph_of(
        &self,
        request: &Request,
        may_wait: bool,
    ) -> Result<(&str, Arc<Graph>), RequestError> {
        let (name, versions) = self.versions(&request.graph)?;
        let pin = Pin {
            version: request.version,
            digests: &stored_digests(&request.digests, request.transforms.as_ref()),
        };
        let graph = versions.pinned(pin, may_wait)?;
        if !request.lineage.is_empty() && request.lineage != graph.manifest.lineage() {
            let problem = "the store was built anew since this request was exported, so its numbers and codes may differ; export the request again";
            return Err(Refusal::new(Reason::GraphChanged, problem).into());
        }
        Ok((name, graph))
    }

    /// The same for a call that is only about nodes. It may wait for the version to be opened.
    pub fn pinned(
        &self,
        name: &str,
        version: u64,
        digests: &BTreeMap<String, String>,
    ) -> Result<(&str, Arc<Graph>), RequestError> {
        let ((name, versions), digests) = (self.versions(name)?, &stored_digests(digests, None));
        Ok((name, versions.pinned(Pin { version, digests }, true)?))
    }
}

/// An empty name stands for the only one there is.
pub(crate) fn find<'a>(
    kind: &'static str,
    name: &str,
    known: impl ExactSizeIterator<Item = &'a str> + Clone,
) -> Result<usize, RequestError> {
    let listed = || known.clone().map(Quoted::from).collect::<Examples>();
    match known.clone().position(|other| other == name) {
        Some(index) => Ok(index),
        None if name.is_empty() && known.len() == 1 => Ok(0),
        None if name.is_empty() => Err(RequestError::invalid(format!(
            "the request does not name its {kind}; choose from {}",
            listed()
        ))),
        None => Err(RequestError::Unknown {
            kind,
            name: name.into(),
            known: listed(),
        }),
    }
}

pub fn node_type(graph: &Graph, name: &str) -> Result<usize, RequestError> {
    let known = graph.node_types.iter().map(|nodes| nodes.name.as_str());
    find("node type", name, known)
}

pub fn edge_type(graph: &Graph, name: &str) -> Result<usize, RequestError> {
    let known = graph.edge_types.iter().map(|edges| edges.name.as_str());
    find("edge type", name, known)
}

/// A column with the index and the name of the type that owns it.
#[derive(Clone, Copy)]
pub struct OwnedColumn<'a> {
    pub owner: usize,
    owner_name: &'a str,
    pub column: &'a Arc<Column>,
}

impl OwnedColumn<'_> {
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.owner_name, self.column.name)
    }

    fn names(&self) -> [Name<'_>; 2] {
        [None, Some(self.owner_name)].map(|owner| (owner, &*self.column.name))
    }
}

/// A column's name, with or without that of its type.
type Name<'a> = (Option<&'a str>, &'a str);

fn split_name(name: &str) -> Name<'_> {
    (name.rsplit_once('/')).map_or((None, name), |(owner, name)| (Some(owner), name))
}

/// The columns of all node types, or of all edge types.
pub struct Columns<'a> {
    kind: &'static str,
    pub all: Vec<OwnedColumn<'a>>,
}

impl<'a> Columns<'a> {
    pub fn of_nodes(graph: &'a Graph) -> Self {
        let types = graph.node_types.iter();
        Self::new("node column", types.map(|of| (&of.name, &of.columns)))
    }

    pub fn of_edges(graph: &'a Graph) -> Self {
        let types = graph.edge_types.iter();
        Self::new("edge column", types.map(|of| (&of.name, &of.columns)))
    }

    pub fn splits(graph: &'a Graph) -> Self {
        let mut all = Self::of_nodes(graph).all;
        all.retain(|owned| owned.column.is_split());
        Self { kind: "split", all }
    }

    fn new(
        kind: &'static str,
        types: impl Iterator<Item = (&'a String, &'a Vec<Arc<Column>>)>,
    ) -> Self {
        let all = types.enumerate().flat_map(|(owner, (name, columns))| {
            columns.iter().map(move |column| OwnedColumn {
                owner,
                owner_name: name,
                column,
            })
        });
        let all = all.collect();
        Self { kind, all }
    }

    /// Those of the names that match no column.
    pub fn unknown<'b>(&self, names: impl IntoIterator<Item = &'b String>) -> Vec<String> {
        let known: HashSet<_> = self.all.iter().flat_map(OwnedColumn::names).collect();
        let is_unknown = |name: &&String| !known.contains(&split_name(name));
        names.into_iter().filter(is_unknown).cloned().collect()
    }

    /// Those that any of the names matches, once each and in the store's order.
    pub fn matching(&self, names: &[String]) -> Result<Vec<OwnedColumn<'a>>, RequestError> {
        if names.is_empty() {
            return Ok(Vec::new());
        }
        if let Some(name) = self.unknown(names).first() {
            let known = self.all.iter().map(|owned| owned.full_name());
            return Err(RequestError::Unknown {
                kind: self.kind,
                name: name.as_str().into(),
                known: known.map(|name| Quoted::from(name.as_str())).collect(),
            });
        }
        let wanted: HashSet<_> = names.iter().map(|name| split_name(name)).collect();
        let is_wanted = |owned: &OwnedColumn| owned.names().iter().any(|of| wanted.contains(of));
        Ok(self.all.iter().copied().filter(is_wanted).collect())
    }

    pub fn only(&self, name: &str) -> Result<OwnedColumn<'a>, RequestError> {
        match self.matching(&[name.into()])?[..] {
            [only] => Ok(only),
            _ => Err(RequestError::invalid(format!(
                "several types have the {} {}; write it as TYPE/NAME",
                self.kind,
                Quoted::from(name)
            ))),
        }
    }
}
