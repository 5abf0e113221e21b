//! Finds the edge types that hold the reverses of a type's edges.

use std::collections::{BTreeMap, HashMap};

use hopfeed_store::reverse_of;

use crate::Graph;
use crate::catalog;
use crate::error::{Examples, Quoted, RequestError};

pub(super) struct Reverses<'a> {
    graph: &'a Graph,
    /// By edge type: the types that the request pairs it with, or else those that are named so.
    paired: Vec<Vec<usize>>,
    /// By edge type: whether the request says what its reverse is, even if that is none.
    is_stated: Vec<bool>,
    is_hidden: Vec<bool>,
}

impl<'a> Reverses<'a> {
    pub fn new(
        graph: &'a Graph,
        stated: &BTreeMap<String, String>,
        is_hidden: Vec<bool>,
    ) -> Result<Self, RequestError> {
        let count = graph.edge_types.len();
        let mut reverses = Self {
            graph,
            paired: vec![Vec::new(); count],
            is_stated: vec![false; count],
            is_hidden,
        };
        for (name, reverse) in stated {
            let one = catalog::edge_type(graph, name)?;
            reverses.is_stated[one] = true;
            if !reverse.is_empty() {
                let other = catalog::edge_type(graph, reverse)?;
                reverses.require_opposed(other, one)?;
                reverses.is_stated[other] = true;
                reverses.pair(one, other);
                reverses.pair(other, one);
            }
        }
        let entries = graph.manifest.edge_types.iter().enumerate();
        let by_name: HashMap<_, _> = (entries.clone())
            .map(|(at, of)| ([&*of.source, &of.relation, &of.target], at))
            .collect();
        for (one, of) in entries {
            let relation = reverse_of(&of.relation);
            if let Some(&other) = by_name.get(&[&*of.target, &relation, &of.source]) {
                for (one, other) in [(one, other), (other, one)] {
                    if !reverses.is_stated[one] {
                        reverses.pair(one, other);
                    }
                }
            }
        }
        Ok(reverses)
    }

    fn pair(&mut self, one: usize, other: usize) {
        if !self.paired[one].contains(&other) {
            self.paired[one].push(other);
        }
    }

    /// The paired types and, with equal ends, the type itself; or else the only opposed type.
    ///
    /// Nothing tells whether `cited_by` is the reverse of `cites`. So that is an error about
    /// `purpose`, if the answer `matters` for a type that is in doubt.
    pub fn of(
        &self,
        edge_type: usize,
        purpose: &str,
        matters: impl Fn(usize) -> bool,
    ) -> Result<Vec<usize>, RequestError> {
        let holds_own = self.holds_own(edge_type);
        let doubtful = self.doubtful(edge_type);
        if !holds_own && doubtful.len() == 1 {
            return Ok(doubtful);
        }
        if doubtful.iter().any(|&other| matters(other)) {
            return Err(self.unclear(edge_type, purpose, &doubtful));
        }
        let mut found = self.paired[edge_type].clone();
        found.extend((holds_own && !found.contains(&edge_type)).then_some(edge_type));
        Ok(found)
    }

    /// The type into which a bidirectional batch mirrors this one's edges.
    pub fn mirror(&self, edge_type: usize) -> Result<Option<usize>, RequestError> {
        let reverses = self.of(edge_type, "a bidirectional batch", |_| {
            !self.holds_own(edge_type)
        })?;
        let mirror = reverses.into_iter().find(|&other| !self.is_hidden[other]);
        let edges = &self.graph.edge_types[edge_type];
        let has_none = self.is_stated[edge_type] && self.paired[edge_type].is_empty();
        if mirror.is_none() && edges.source != edges.target && !has_none {
            return Err(RequestError::invalid(format!(
                "{:?} has no reverse edge type, so a bidirectional batch cannot mirror its edges; \
                 build the store with reverse = true, or give it None in reverse_edge_types to \
                 leave them one-way",
                edges.name
            )));
        }
        Ok(mirror)
    }

    pub fn paired(&self, edge_type: usize) -> &[usize] {
        &self.paired[edge_type]
    }

    /// The other types that could be its reverse, where nothing says so of either.
    pub fn doubtful(&self, edge_type: usize) -> Vec<usize> {
        let is_open = |at: usize| {
            !self.is_stated[at]
                && self.paired[at].is_empty()
                && !self.graph.edge_types[at].undirected
        };
        if !is_open(edge_type) {
            return Vec::new();
        }
        (0..self.paired.len())
            .filter(|&other| other != edge_type && self.are_opposed(edge_type, other))
            .filter(|&other| is_open(other) && !self.is_hidden[other])
            .collect()
    }

    pub fn unclear(&self, edge_type: usize, purpose: &str, doubtful: &[usize]) -> RequestError {
        let name = |&at: &usize| Quoted::from(self.graph.edge_types[at].name.as_str());
        RequestError::invalid(format!(
            "{purpose} needs the reverse of {}, which could be in {}; pair the two in \
             reverse_edge_types, or give the first None there if it has no reverse",
            name(&edge_type),
            doubtful.iter().map(name).collect::<Examples>()
        ))
    }

    pub fn require_opposed(&self, edge_type: usize, other: usize) -> Result<(), RequestError> {
        let types = &self.graph.edge_types;
        match self.are_opposed(edge_type, other) {
            true => Ok(()),
            false => Err(not_opposed(&types[edge_type].name, &types[other].name)),
        }
    }

    fn holds_own(&self, edge_type: usize) -> bool {
        self.graph.edge_types[edge_type].undirected
            || (!self.is_stated[edge_type] && self.are_opposed(edge_type, edge_type))
    }

    fn are_opposed(&self, one: usize, other: usize) -> bool {
        let (one, other) = (&self.graph.edge_types[one], &self.graph.edge_types[other]);
        (one.source, one.target) == (other.target, other.source)
    }
}

pub(super) fn not_opposed(edge_type: &str, other: &str) -> RequestError {
    RequestError::invalid(format!(
        "{edge_type:?} does not run the other way from {other:?}, so it cannot hold its reverses"
    ))
}
