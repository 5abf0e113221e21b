//! Plans how a request samples: its fan-outs, its method and the rules of each edge type.

use std::collections::BTreeMap;

use hopfeed_proto as proto;
use hopfeed_store::Number;

use super::resolver::{Resolver, number};
use super::rules::{Rules, check_units};
use super::{at_most, choice, require};
use crate::Graph;
use crate::catalog;
use crate::error::RequestError;
use crate::index::BySource;
use crate::sample::{
    Completion, EdgeConfig, Fanout, Layout, Method, NodeChoice, SamplerConfig, Scope, SeedTimes,
    Seeds, TimeBounds,
};

pub(super) const MAX_HOPS: u64 = 256;

/// Also returns the splits that carry messages. What to keep of the edges is left to the caller.
pub(super) fn plan(
    resolver: &mut Resolver,
    request: &proto::SampleRequest,
    rules: &Rules,
    seeds: &Seeds,
) -> Result<(SamplerConfig, proto::Splits), RequestError> {
    let graph = resolver.graph;
    let fanouts = &rules.fanouts;
    let mut config = SamplerConfig {
        hops: fanouts.first().map_or(request.fanout.len(), Vec::len),
        choice: NodeChoice::Hops,
        sorts_nodes: request.sort_nodes,
        layout: match request.layout() {
            proto::Layout::Directional => Layout::Directional,
            proto::Layout::Blocks => Layout::Blocks,
            proto::Layout::Bidirectional => Layout::Bidirectional,
            proto::Layout::Induced => Layout::Induced,
        },
        method: match request.method() {
            proto::Method::Neighbor => Method::Neighbor,
            proto::Method::Labor => Method::Labor,
            proto::Method::LaborAcrossHops => Method::LaborAcrossHops,
        },
        scope: scope(request)?,
        as_of: as_of(request)?,
        independent: request.independent,
        aggregates: request.aggregate.is_some(),
        seed_edges: request.seed_edges,
        edge_types: Vec::new(),
    };
    require(
        config.method == Method::Neighbor
            || (matches!(config.scope, Scope::Shared) && !request.replace),
        "LABOR does not combine with `disjoint`, `time` or `replace`",
    )?;

    require(
        !config.aggregates || (config.layout.is_as_drawn() && config.hops > 0),
        "`aggregate` needs a hop, and does not combine with INDUCED or BIDIRECTIONAL",
    )?;

    config.choice = choice::plan(graph, (request, rules), &config, &seeds.list)?;

    let clocks = rules.clocks(resolver)?;
    if let Some((time, bounds)) = request.time.as_ref().zip(config.time_bounds()) {
        let of_all = config.as_of.map(|(_, time)| SeedTimes::OfBatch(vec![time]));
        check_units(
            resolver.graph,
            time,
            &resolver.time_columns,
            of_all.as_ref().unwrap_or(&seeds.times),
            bounds.window,
        )?;
    }
    let excluded = rules.excluded(&seeds.list)?;
    let splits = rules.splits(resolver, &seeds.list)?;
    let held_out = rules.held_out(resolver, splits)?;
    let filters = clocks.into_iter().zip(excluded).zip(held_out);
    for (edge_type, ((clock, excluded), held_out)) in filters.enumerate() {
        let (rule, edges) = (rules.given[edge_type], &graph.edge_types[edge_type]);
        let mut wanted = EdgeConfig {
            fanouts: fanouts[edge_type].clone(),
            clock,
            excluded,
            held_out,
            completion: rules.completion(edge_type)?,
            ..EdgeConfig::default()
        };
        if let Some(column) = resolver.scalar(resolver.edges(edge_type), &rule.weight, "weights")? {
            wanted.weights = Some(resolver.state.indexes.edge_weights(edges, column)?);
        }
        // A shared subgraph reads a hub once, but disjoint ones would each.
        let searches = match (config.layout, wanted.completion) {
            (_, Completion::Nothing) => false,
            (Layout::Bidirectional, Completion::MirrorOf(_)) => true,
            (layout, _) => {
                (layout == Layout::Induced || config.seed_edges)
                    && !matches!(config.scope, Scope::Shared)
            }
        };
        let is_biased = matches!(&config.choice, NodeChoice::Walks(of) if of.bias.is_some() && of.edge_types == [edge_type]);
        wanted.by_source = match searches || is_biased {
            true => Some(resolver.state.indexes.by_source(edges)?),
            false => BySource::as_stored(edges),
        };
        config.edge_types.push(wanted);
    }
    Ok((config, splits))
}

pub(super) fn by_edge_type<'a, T>(
    graph: &Graph,
    named: &'a BTreeMap<String, T>,
) -> Result<Vec<Option<&'a T>>, RequestError> {
    let mut values = vec![None; graph.edge_types.len()];
    for (name, value) in named {
        let earlier = values[catalog::edge_type(graph, name)?].replace(value);
        require(
            earlier.is_none(),
            "an edge type is named both in full and as \"\"",
        )?;
    }
    Ok(values)
}

/// For each edge type, the fan-out of each hop.
pub(super) fn fanouts(
    graph: &Graph,
    request: &proto::SampleRequest,
) -> Result<Vec<Vec<Fanout>>, RequestError> {
    let lists: Vec<_> = (by_edge_type(graph, &request.edge_fanouts)?.into_iter())
        .map(|own| own.map_or(&request.fanout, |own| &own.hops))
        .collect();
    let hops = lists
        .first()
        .map_or(request.fanout.len(), |list| list.len());
    at_most("hops", hops as u64, MAX_HOPS, "shorten the fan-out list")?;
    require(
        lists.iter().all(|list| list.len() == hops),
        "every edge type needs a fan-out list of the same length",
    )?;
    let of_list = |list: &&Vec<i64>| {
        list.iter()
            .map(|&count| fanout(count, request.replace))
            .collect()
    };
    lists.iter().map(of_list).collect()
}

pub(super) fn fanout(count: i64, replace: bool) -> Result<Fanout, RequestError> {
    match count {
        -1 => Ok(Fanout::All),
        0.. if replace => Ok(Fanout::WithReplacement(count as u64)),
        0.. => Ok(Fanout::Distinct(count as u64)),
        _ => Err(RequestError::invalid(format!(
            "the fan-out {count} is negative; use -1 for all neighbours"
        ))),
    }
}

fn scope(request: &proto::SampleRequest) -> Result<Scope, RequestError> {
    Ok(
        match (
            request.time.as_ref().filter(|time| time.at.is_empty()),
            request.disjoint,
        ) {
            (Some(time), _) => Scope::Timed(bounds(request, time)?),
            (None, true) => Scope::Disjoint,
            (None, false) => Scope::Shared,
        },
    )
}

fn as_of(request: &proto::SampleRequest) -> Result<Option<(TimeBounds, Number)>, RequestError> {
    let Some(time) = request.time.as_ref().filter(|time| !time.at.is_empty()) else {
        return Ok(None);
    };
    require(
        !request.disjoint && request.negatives.is_none(),
        "`at` does not combine with `disjoint` or `negatives`; give the seeds `times`",
    )?;
    Ok(Some((bounds(request, time)?, number("at", &time.at)?)))
}

fn bounds(request: &proto::SampleRequest, time: &proto::Time) -> Result<TimeBounds, RequestError> {
    let window = (!time.window.is_empty()).then(|| number("window", &time.window));
    let window = window.transpose()?;
    let is_negative = window.is_some_and(|window| window.float() < 0.0);
    require(
        !is_negative,
        "`window` is a length of time, so not negative",
    )?;
    // A stored link is an edge at its own time, and so would be in its own subgraph.
    let is_own_time = (request.seeds.iter())
        .any(|seeds| seeds.edge_type.is_some() && !seeds.time_column.is_empty());
    Ok(TimeBounds {
        strict: time.strict.unwrap_or(is_own_time),
        window,
        last: time.last,
    })
}
