//! Links of a type that the store does not hold.
//!
//! Its name may be a slip for a stored relation. So a request is refused wherever that relation's
//! links would have had a protection which these lack.

use super::Rules;
use super::splits::SplitColumns;
use crate::error::{Examples, Quoted, RequestError};
use crate::sample::LinkType;

impl Rules<'_> {
    /// The stored types that join the same node types, in either direction.
    fn beside(&self, links: &LinkType) -> impl Iterator<Item = usize> {
        let (source, target) = links.ends;
        let joins = move |&at: &usize| {
            let edges = &self.graph.edge_types[at];
            [(source, target), (target, source)].contains(&(edges.source, edges.target))
        };
        (0..self.graph.edge_types.len()).filter(joins)
    }

    fn refuse_unstored(&self, links: &LinkType, problem: &str, remedy: &str) -> RequestError {
        let name = |at: usize| Quoted::from(self.graph.edge_types[at].name.as_str());
        let beside: Examples = self.beside(links).map(name).collect();
        let or_else = match beside.is_empty() {
            true => String::new(),
            false => format!("if the links are edges of {beside}, name that type, and otherwise "),
        };
        RequestError::invalid(format!(
            "the store has no edge type {}, so {problem}; {or_else}{remedy}",
            Quoted::from(links.name.as_str())
        ))
    }

    /// The edge type whose edges `exclude` leaves out.
    pub(super) fn excluded_type(&self, links: &LinkType) -> Result<usize, RequestError> {
        let (problem, remedy) = ("exclude would keep no edge out", "leave exclude out");
        (links.stored).ok_or_else(|| self.refuse_unstored(links, problem, remedy))
    }

    pub fn check_strict_negatives(&self, links: &LinkType) -> Result<(), RequestError> {
        match links.stored.is_none() && self.beside(links).next().is_some() {
            true => Err(self.refuse_unstored(
                links,
                "strict negatives would avoid no edge",
                "do without strict negatives",
            )),
            false => Ok(()),
        }
    }

    pub(super) fn check_unstored_splits(&self, links: &LinkType) -> Result<(), RequestError> {
        let types = &self.graph.edge_types;
        let has_splits = |at: usize| SplitColumns::of(&types[at], self.given[at]).is_some();
        if self.beside(links).any(has_splits) && self.default_splits()?.iter().any(Option::is_some)
        {
            return Err(self.refuse_unstored(
                links,
                "it cannot be told which splits of the edges the links may see",
                "say which edges carry messages with edge_mask (in a ticket, with `splits`)",
            ));
        }
        Ok(())
    }
}
