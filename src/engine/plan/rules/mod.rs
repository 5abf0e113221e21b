//! Decides which edges a request may see, from what it says and from what the store declares.
//!
//! Every client gets these rules, since it only passes on what its user said.

mod masks;
mod reverses;
mod splits;
mod times;
mod units;
mod unstored;

use std::sync::LazyLock;

use hopfeed_proto::{self as proto, sample_request::Choice};
use reverses::{Reverses, not_opposed};
use times::NamedTimes;
pub(super) use units::{TimeColumn, check_units};

use super::config::{by_edge_type, fanouts};
use super::require;
use crate::Graph;
use crate::catalog;
use crate::error::RequestError;
use crate::sample::{Completion, Direction, Exclusion, Fanout, LinkType, SeedList};

static NO_RULE: LazyLock<proto::EdgeRule> = LazyLock::new(Default::default);

pub(super) struct Rules<'a> {
    graph: &'a Graph,
    request: &'a proto::SampleRequest,
    /// By edge type, then by hop.
    pub fanouts: Vec<Vec<Fanout>>,
    /// By edge type.
    pub given: Vec<&'a proto::EdgeRule>,
    /// By edge type: whether its edges can reach the batch. The others need no rules.
    is_read: Vec<bool>,
    reverses: Reverses<'a>,
    named_times: NamedTimes<'a>,
}

impl<'a> Rules<'a> {
    pub fn new(graph: &'a Graph, request: &'a proto::SampleRequest) -> Result<Self, RequestError> {
        let fanouts = fanouts(graph, request)?;
        let given: Vec<_> = (by_edge_type(graph, &request.edge_rules)?.into_iter())
            .map(|rule| rule.unwrap_or(&NO_RULE))
            .collect();
        let completes = request.seed_edges
            || matches!(request.choice, Some(Choice::PageRank(_)))
            || matches!(
                request.layout(),
                proto::Layout::Bidirectional | proto::Layout::Induced
            );
        let mut is_read: Vec<_> = (given.iter().zip(&fanouts))
            .map(|(rule, hops)| {
                (completes && !rule.ignored) || hops.iter().any(|hop| hop.count(1) > 0)
            })
            .collect();
        for over in request.extras.iter().flat_map(|of| &of.neighborhood) {
            is_read[catalog::edge_type(graph, &over.edge_type)?] = true;
        }
        if let Some(Choice::Walks(walks)) = &request.choice {
            for name in &walks.edge_types {
                is_read[catalog::edge_type(graph, name)?] = true;
            }
        }
        let is_hidden = (given.iter().zip(&is_read)).map(|(rule, &read)| rule.ignored && !read);
        Ok(Self {
            graph,
            request,
            reverses: Reverses::new(graph, &request.reverse_edge_types, is_hidden.collect())?,
            named_times: NamedTimes::new(graph, request, &given)?,
            fanouts,
            given,
            is_read,
        })
    }

    /// By edge type, the ways in which its edges may not join the ends of a positive link.
    pub fn excluded(&self, seeds: &SeedList) -> Result<Vec<Vec<Exclusion>>, RequestError> {
        let mut excluded = vec![Vec::new(); self.given.len()];
        let SeedList::Links(links) = seeds else {
            let is_wanted = |of: &&proto::EdgeRule| of.exclude_links || of.exclude_reversed_links;
            let exclude = self.request.exclude();
            require(
                !self.given.iter().any(is_wanted) && exclude == proto::Exclude::Nothing,
                "only links can be excluded",
            )?;
            return Ok(excluded);
        };
        for (rule, edges) in self.given.iter().zip(&self.graph.edge_types) {
            let has_links = |ends| links.types.iter().any(|of| of.ends == ends);
            require(
                !rule.exclude_links || has_links((edges.source, edges.target)),
                "`exclude_links` is for edge types that have the ends of the links",
            )?;
            if rule.exclude_reversed_links && !has_links((edges.target, edges.source)) {
                return Err(not_opposed(&edges.name, &links.types[0].name));
            }
        }
        for (link_type, of) in links.types.iter().enumerate() {
            let ways = [Direction::Along, Direction::Against];
            for (direction, flags) in ways.into_iter().zip(self.excluded_by(of)?) {
                for (list, _) in excluded.iter_mut().zip(flags).filter(|of| of.1) {
                    list.push(Exclusion {
                        link_type,
                        direction,
                    });
                }
            }
        }
        Ok(excluded)
    }

    /// By edge type: whether it loses the edges along these links, and whether those against them.
    fn excluded_by(&self, links: &LinkType) -> Result<[Vec<bool>; 2], RequestError> {
        let stated = (self.given.iter().zip(&self.graph.edge_types)).map(|(rule, edges)| {
            (
                rule.exclude_links && links.ends == (edges.source, edges.target),
                rule.exclude_reversed_links && links.ends == (edges.target, edges.source),
            )
        });
        let (mut along, mut against): (Vec<_>, Vec<_>) = stated.unzip();
        let exclude = self.request.exclude();
        if exclude == proto::Exclude::Nothing {
            return Ok([along, against]);
        }
        let link_type = self.excluded_type(links)?;
        along[link_type] |= self.is_read[link_type];
        if exclude == proto::Exclude::LinksAndReverses {
            let reverses = (self.reverses).of(link_type, "exclude", |other| self.is_read[other])?;
            for &reverse in reverses.iter().filter(|&&reverse| self.is_read[reverse]) {
                against[reverse] = true;
                // Where a type holds its own reverses, its reverse relation has copies of those too.
                along[reverse] |= reverses.contains(&link_type);
            }
        }
        Ok([along, against])
    }

    pub fn completion(&self, edge_type: usize) -> Result<Completion, RequestError> {
        let rule = self.given[edge_type];
        if rule.ignored {
            return Ok(Completion::Nothing);
        }
        let mirror = if !rule.mirror_of.is_empty() {
            Some(catalog::edge_type(self.graph, &rule.mirror_of)?)
        } else if self.request.layout() == proto::Layout::Bidirectional {
            self.reverses.mirror(edge_type)?
        } else {
            None
        };
        match mirror.filter(|&other| other != edge_type) {
            None => Ok(Completion::Own),
            Some(other) => (self.reverses.require_opposed(edge_type, other))
                .map(|()| Completion::MirrorOf(other)),
        }
    }
}
