//! The column of times of each type: the one that the request names, or else the declared one.

use hopfeed_proto as proto;

use super::Rules;
use crate::Graph;
use crate::catalog;
use crate::error::RequestError;
use crate::plan::require;
use crate::plan::resolver::Resolver;
use crate::sample::Clock;

/// By type, the column that the request names. An empty name says that the type has no times.
pub(super) struct NamedTimes<'a> {
    of_nodes: Vec<Option<&'a str>>,
    of_edges: Vec<Option<&'a str>>,
}

impl<'a> NamedTimes<'a> {
    pub fn new(
        graph: &Graph,
        request: &'a proto::SampleRequest,
        rules: &[&'a proto::EdgeRule],
    ) -> Result<Self, RequestError> {
        let mut named = Self {
            of_nodes: vec![None; graph.node_types.len()],
            of_edges: vec![None; rules.len()],
        };
        for (owner, column) in request.time.iter().flat_map(|time| &time.columns) {
            *match owner.contains('/') {
                true => &mut named.of_edges[catalog::edge_type(graph, owner)?],
                false => &mut named.of_nodes[catalog::node_type(graph, owner)?],
            } = Some(column);
        }
        for (name, rule) in named.of_edges.iter_mut().zip(rules) {
            require(
                request.time.is_some() || (rule.time.is_empty() && rule.source_time.is_empty()),
                "an edge rule names a time, so the request needs `time` and the seeds' times",
            )?;
            if !rule.time.is_empty() {
                *name = Some(&rule.time);
            }
        }
        Ok(named)
    }
}

impl<'a> Rules<'a> {
    /// Empty if the type has no times, or the request has no `time`.
    pub fn node_time(&self, node_type: usize) -> &'a str {
        let declared = (self.graph.node_types[node_type].time.as_ref())
            .filter(|_| self.request.time.is_some());
        (self.named_times.of_nodes[node_type]).unwrap_or(declared.map_or("", |column| &column.name))
    }

    /// A reverse relation that the request leaves out goes by the same column as its forward one.
    fn edge_time(&self, edge_type: usize) -> Result<&'a str, RequestError> {
        let named = &self.named_times;
        if let Some(name) = named.of_edges[edge_type] {
            return Ok(name);
        }
        let (types, mut paired) = (
            &self.graph.edge_types,
            self.reverses.paired(edge_type).iter(),
        );
        let edges = &types[edge_type];
        let declared = edges.time.as_ref().map_or("", |column| &column.name);
        let with_time = |&other: &usize| {
            let theirs = types[other].time.as_ref().map(|column| &*column.name);
            Some((other, named.of_edges[other].or(theirs)?)).filter(|(_, name)| !name.is_empty())
        };
        let Some((other, name)) = paired.find_map(with_time) else {
            return Ok(declared);
        };
        let has = |at: usize| types[at].columns.iter().any(|column| column.name == name);
        let is_stated = named.of_edges[other].is_some();
        if has(edge_type) && (is_stated || declared.is_empty()) {
            return Ok(name);
        }
        if has(other) && !declared.is_empty() {
            return Ok(declared);
        }
        Err(RequestError::invalid(format!(
            "there are times for {:?} and none for its reverse {:?}, which would let the future \
             in; give that type its times too, or None in a dict by type",
            types[other].name, edges.name
        )))
    }

    /// By edge type. An edge that has a time, and whose source has one, is bound by both.
    pub fn clocks(&self, resolver: &mut Resolver) -> Result<Vec<Option<Clock>>, RequestError> {
        let (types, named) = (&self.graph.edge_types, &self.named_times);
        let Some(time) = &self.request.time else {
            return Ok(vec![None; types.len()]);
        };
        let own_times = (0..types.len()).map(|at| match self.is_read[at] {
            true => self.edge_time(at),
            false => Ok(self.given[at].time.as_str()),
        });
        let own_times = own_times.collect::<Result<Vec<_>, _>>()?;
        let is_unguarded = |&other: &usize| {
            self.is_read[other] && own_times[other].is_empty() && named.of_edges[other].is_none()
        };

        let mut clocks = Vec::new();
        for (edge_type, (edges, rule)) in types.iter().zip(&self.given).enumerate() {
            if !own_times[edge_type].is_empty() || edges.time.is_some() {
                let doubtful = self.reverses.doubtful(edge_type);
                if named.of_edges[edge_type] != Some("") && doubtful.iter().any(is_unguarded) {
                    let purpose = "keeping the future out";
                    return Err(self.reverses.unclear(edge_type, purpose, &doubtful));
                }
            }
            let (source_time, is_source_named) = match self.is_read[edge_type] {
                _ if rule.time.is_empty() && !rule.source_time.is_empty() => {
                    (rule.source_time.as_str(), true)
                }
                true => (
                    self.node_time(edges.source),
                    named.of_nodes[edges.source].is_some(),
                ),
                false => ("", false),
            };
            let own = (resolver.times(resolver.edges(edge_type), own_times[edge_type])?)
                .map(|column| Clock::of_edges(edges, column));
            let of_sources = (resolver.times(resolver.nodes(edges.source), source_time)?)
                .map(|column| Clock::of_sources(edges, column));
            clocks.push(match (own, of_sources) {
                (Some(own), Some(of_sources)) => {
                    // The window and "last" go by the first.
                    let (first, second) =
                        match is_source_named && named.of_edges[edge_type].is_none() {
                            true => (of_sources, own),
                            false => (own, of_sources),
                        };
                    Some(first.with_second(second, edges, resolver.state.indexes)?)
                }
                (own, of_sources) => own.or(of_sources),
            });
        }
        let is_declared = self.graph.node_types.iter().any(|of| of.time.is_some())
            || types.iter().any(|of| of.time.is_some());
        let of_negatives = (self.request.negatives.iter())
            .any(|of| !of.source_time.is_empty() || !of.target_time.is_empty());
        require(
            is_declared
                || of_negatives
                || !time.columns.is_empty()
                || clocks.iter().any(Option::is_some),
            "the store declares no times, so `time` would restrict nothing; name them in its \
             `columns`",
        )?;
        Ok(clocks)
    }
}
