//! An edge type's rules by name, from which a peer makes its own config.

use hopfeed_engine::Graph;
use hopfeed_engine::index::{BySource, IndexError, Indexes, Masking, Owner};
use hopfeed_engine::sample::{Clock, EdgeConfig, Exclusion};
use hopfeed_engine::source::PeerError;
use hopfeed_store::EdgeType;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NamedRules {
    pub edge_type: String,
    weights: Option<String>,
    masking: Option<Masking>,
    /// The column, and whether it is of the sources.
    clock: Option<(String, bool)>,
    /// It is of the sources if the first is not.
    second_clock: Option<String>,
    excluded: Vec<Exclusion>,
    has_source_index: bool,
}

impl NamedRules {
    pub fn of(edges: &EdgeType, config: &EdgeConfig) -> Self {
        Self {
            edge_type: edges.name.clone(),
            weights: (config.weights.as_ref()).map(|weights| weights.column.name.clone()),
            masking: (config.held_out.as_ref()).map(|held_out| held_out.masking.clone()),
            clock: (config.clock.as_ref()).map(|of| (of.column.name.clone(), of.is_of_sources)),
            second_clock: (config.clock.as_ref().and_then(Clock::second))
                .map(|of| of.column.name.clone()),
            excluded: config.excluded.clone(),
            has_source_index: config.by_source.as_ref().is_some_and(BySource::is_index),
        }
    }

    pub fn need_indexes(&self) -> bool {
        self.weights.is_some()
            || self.masking.is_some()
            || self.clock.is_some()
            || self.has_source_index
    }

    pub fn config(&self, graph: &Graph, indexes: &Indexes) -> Result<EdgeConfig, IndexError> {
        let edges = graph.edge_type(&self.edge_type)?;
        PeerError::unless(self.excluded.is_sorted_by(|left, right| left < right))?;
        let (own, sources) = (
            Owner::Edges(edges),
            Owner::Nodes(&graph.node_types[edges.source]),
        );
        let mut config = EdgeConfig {
            excluded: self.excluded.clone(),
            by_source: match self.has_source_index {
                true => Some(indexes.by_source(edges)?),
                false => BySource::as_stored(edges),
            },
            ..EdgeConfig::default()
        };
        if let Some(name) = &self.weights {
            config.weights =
                Some(indexes.edge_weights(edges, indexes.steering(graph, own, name)?)?);
        }
        if let Some(masking) = &self.masking {
            config.held_out = indexes.held_out((graph, edges), masking)?;
        }
        let clock = |name: &str, is_of_sources: bool| match is_of_sources {
            true => (indexes.steering(graph, sources, name))
                .map(|times| Clock::of_sources(edges, times)),
            false => {
                (indexes.steering(graph, own, name)).map(|times| Clock::of_edges(edges, times))
            }
        };
        if let Some((name, is_of_sources)) = &self.clock {
            let first = clock(name, *is_of_sources)?;
            config.clock = Some(match &self.second_clock {
                Some(name) => first.with_second(clock(name, !is_of_sources)?, edges, indexes)?,
                None => first,
            });
        }
        Ok(config)
    }
}
