//! Plans how a request samples: its fan-outs, its method and the rules of each edge type.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::resolver::{Resolver, number};
use super::{at_most, require};
use crate::flight::error::RequestError;
use crate::flight::{catalog, proto};
use crate::index::{Bits, MaskedType};
use crate::sample::{
    Clock, Completion, Direction, EdgeRecipe, Fanout, Layout, Method, Recipe, Scope, SeedList,
    TimeBounds,
};
use crate::store::{EdgeType, Store};

const MAX_HOPS: u64 = 256;

/// What to keep of the edges is left to the caller.
pub(super) fn plan(
    resolver: &mut Resolver,
    request: &proto::SampleRequest,
    seeds: &SeedList,
) -> Result<Recipe, RequestError> {
    let store = resolver.store;
    let fanouts = fanouts(store, request)?;
    let mut recipe = Recipe {
        hops: fanouts.first().map_or(request.fanout.len(), Vec::len),
        layout: match request.layout() {
            proto::Layout::Directional => Layout::Directional,
            proto::Layout::Blocks => Layout::Blocks,
            proto::Layout::Bidirectional => Layout::Bidirectional,
            proto::Layout::Induced => Layout::Induced,
        },
        method: match request.method() {
            proto::Method::Neighbor => Method::Neighbour,
            proto::Method::Labor => Method::Labor,
            proto::Method::LaborAcrossHops => Method::LaborAcrossHops,
        },
        scope: scope(request)?,
        edge_types: Vec::new(),
    };
    require(
        recipe.method == Method::Neighbour
            || (matches!(recipe.scope, Scope::Shared) && !request.replace),
        "LABOR does not combine with `disjoint`, `time` or `replace`",
    )?;

    let no_rule = proto::EdgeRule::default();
    let mut rules = vec![&no_rule; store.edge_types.len()];
    for (name, rule) in &request.edge_rules {
        rules[catalog::edge_type(store, name)?] = rule;
    }
    for (edge_type, fanouts) in fanouts.into_iter().enumerate() {
        let (rule, edges) = (rules[edge_type], &store.edge_types[edge_type]);
        let mut wanted = EdgeRecipe {
            fanouts,
            clock: clock(resolver, edge_type, rule)?,
            excluded: excluded(store, edges, rule, seeds)?,
            completion: completion(store, edges, rule)?,
            ..EdgeRecipe::default()
        };
        require(
            wanted.clock.is_none() || request.time.is_some(),
            "an edge rule names a time, so the request needs `time` and the seeds' times",
        )?;
        if let Some(column) = resolver.scalar(resolver.edges(edge_type), &rule.weight, "weights")? {
            wanted.weights = Some(resolver.indexes.edge_weights(edges, column)?);
        }
        wanted.held_out = held_out(resolver, edge_type, &rules)?;
        recipe.edge_types.push(wanted);
    }
    Ok(recipe)
}

/// For each edge type, the fan-out of each hop.
fn fanouts(
    store: &Store,
    request: &proto::SampleRequest,
) -> Result<Vec<Vec<Fanout>>, RequestError> {
    let mut lists = vec![&request.fanout; store.edge_types.len()];
    for (name, own) in &request.edge_fanouts {
        lists[catalog::edge_type(store, name)?] = &own.hops;
    }
    let hops = lists
        .first()
        .map_or(request.fanout.len(), |list| list.len());
    at_most("hops", hops as u64, MAX_HOPS, "shorten the fan-out list")?;
    require(
        lists.iter().all(|list| list.len() == hops),
        "every edge type needs a fan-out list of the same length",
    )?;
    let fanout = |&count: &i64| match count {
        -1 => Ok(Fanout::All),
        0.. if request.replace => Ok(Fanout::WithReplacement(count as u64)),
        0.. => Ok(Fanout::Distinct(count as u64)),
        _ => Err(RequestError::invalid(format!(
            "the fan-out {count} is negative; use -1 for all neighbours"
        ))),
    };
    (lists.iter().map(|list| list.iter().map(fanout).collect())).collect()
}

fn scope(request: &proto::SampleRequest) -> Result<Scope, RequestError> {
    let Some(time) = &request.time else {
        return Ok(match request.disjoint {
            true => Scope::Disjoint,
            false => Scope::Shared,
        });
    };
    let window = (!time.window.is_empty()).then(|| number("window", &time.window));
    let window = window.transpose()?;
    let is_negative = window.is_some_and(|window| window.float() < 0.0);
    require(
        !is_negative,
        "`window` is a length of time, so not negative",
    )?;
    Ok(Scope::Timed(TimeBounds {
        strict: time.strict,
        window,
        last: time.last,
    }))
}

fn clock(
    resolver: &mut Resolver,
    edge_type: usize,
    rule: &proto::EdgeRule,
) -> Result<Option<Clock>, RequestError> {
    let edges = &resolver.store.edge_types[edge_type];
    let own = resolver.scalar(resolver.edges(edge_type), &rule.time, "times")?;
    let of_sources = resolver.scalar(resolver.nodes(edges.source), &rule.source_time, "times")?;
    Ok((own.map(|column| Clock::of_edges(edges, column)))
        .or(of_sources.map(|column| Clock::of_sources(edges, column))))
}

fn excluded(
    store: &Store,
    edges: &EdgeType,
    rule: &proto::EdgeRule,
    seeds: &SeedList,
) -> Result<Vec<Direction>, RequestError> {
    let mut directions = Vec::new();
    if !rule.exclude_links && !rule.exclude_reversed_links {
        return Ok(directions);
    }
    let SeedList::Links(link_type, ..) = *seeds else {
        return Err(RequestError::invalid("only links can be excluded"));
    };
    let links = &store.edge_types[link_type];
    if rule.exclude_links {
        require(
            (edges.source, edges.target) == (links.source, links.target),
            "`exclude_links` is for edge types that have the ends of the links",
        )?;
        directions.push(Direction::Along);
    }
    if rule.exclude_reversed_links {
        require_opposed(edges, links)?;
        directions.push(Direction::Against);
    }
    Ok(directions)
}

fn completion(
    store: &Store,
    edges: &EdgeType,
    rule: &proto::EdgeRule,
) -> Result<Completion, RequestError> {
    if rule.ignored {
        return Ok(Completion::Nothing);
    }
    if rule.mirror_of.is_empty() || rule.mirror_of == edges.name {
        return Ok(Completion::Own);
    }
    let other = catalog::edge_type(store, &rule.mirror_of)?;
    require_opposed(edges, &store.edge_types[other])?;
    Ok(Completion::MirrorOf(other))
}

fn held_out(
    resolver: &mut Resolver,
    edge_type: usize,
    rules: &[&proto::EdgeRule],
) -> Result<Option<Arc<Bits>>, RequestError> {
    let store = resolver.store;
    let (edges, rule) = (&store.edge_types[edge_type], rules[edge_type]);
    let own = resolver.mask(resolver.edges(edge_type), &rule.mask)?;
    let mut others = BTreeMap::new();
    for name in &rule.mask_reverses_of {
        let other = catalog::edge_type(store, name)?;
        require_opposed(edges, &store.edge_types[other])?;
        let mask = resolver.mask(resolver.edges(other), &rules[other].mask)?;
        // Both directions of an undirected edge share their row of the mask already.
        let mask = mask.filter(|_| !(other == edge_type && edges.undirected));
        others.extend(mask.map(|mask| (other, mask)));
    }
    if own.is_none() && others.is_empty() {
        return Ok(None);
    }
    let reverses: Vec<MaskedType> = (others.iter())
        .map(|(&other, mask)| MaskedType {
            edges: &store.edge_types[other],
            mask,
        })
        .collect();
    Ok(Some(resolver.indexes.held_out(
        edges,
        own.as_deref(),
        &reverses,
    )?))
}

fn require_opposed(edges: &EdgeType, other: &EdgeType) -> Result<(), RequestError> {
    match (edges.source, edges.target) == (other.target, other.source) {
        true => Ok(()),
        false => Err(RequestError::invalid(format!(
            "{:?} does not run the other way from {:?}, so it cannot hold its reverses",
            edges.name, other.name
        ))),
    }
}
