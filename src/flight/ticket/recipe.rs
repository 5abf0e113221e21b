//! Plans how a request samples: its fan-outs, its method and the rules of each edge type.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::resolver::{Resolver, number};
use super::{at_most, require};
use crate::flight::error::RequestError;
use crate::flight::{catalog, proto};
use crate::index::{BySource, HeldOut};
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
            proto::Method::Neighbor => Method::Neighbor,
            proto::Method::Labor => Method::Labor,
            proto::Method::LaborAcrossHops => Method::LaborAcrossHops,
        },
        scope: scope(request)?,
        aggregates: request.aggregate.is_some(),
        seed_edges: request.seed_edges,
        edge_types: Vec::new(),
    };
    require(
        recipe.method == Method::Neighbor
            || (matches!(recipe.scope, Scope::Shared) && !request.replace),
        "LABOR does not combine with `disjoint`, `time` or `replace`",
    )?;

    require(
        !recipe.aggregates || (recipe.layout.is_as_drawn() && recipe.hops > 0),
        "`aggregate` needs a hop, and does not combine with INDUCED or BIDIRECTIONAL",
    )?;

    let no_rule = proto::EdgeRule::default();
    let rules: Vec<_> = (by_edge_type(store, &request.edge_rules)?.into_iter())
        .map(|rule| rule.unwrap_or(&no_rule))
        .collect();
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
            wanted.weights = Some(resolver.holdings.indexes.edge_weights(edges, column)?);
        }
        wanted.held_out = held_out(resolver, edge_type, &rules)?;
        // A shared subgraph reads a hub once, but disjoint ones would each.
        let searches = match (recipe.layout, wanted.completion) {
            (_, Completion::Nothing) => false,
            (Layout::Bidirectional, Completion::MirrorOf(_)) => true,
            (layout, _) => {
                (layout == Layout::Induced || recipe.seed_edges)
                    && !matches!(recipe.scope, Scope::Shared)
            }
        };
        wanted.by_source = match searches {
            true => Some(resolver.holdings.indexes.by_source(edges)?),
            false => BySource::as_stored(edges),
        };
        recipe.edge_types.push(wanted);
    }
    Ok(recipe)
}

fn by_edge_type<'a, T>(
    store: &Store,
    named: &'a BTreeMap<String, T>,
) -> Result<Vec<Option<&'a T>>, RequestError> {
    let mut values = vec![None; store.edge_types.len()];
    for (name, value) in named {
        let earlier = values[catalog::edge_type(store, name)?].replace(value);
        require(
            earlier.is_none(),
            "an edge type is named both in full and as \"\"",
        )?;
    }
    Ok(values)
}

/// For each edge type, the fan-out of each hop.
fn fanouts(
    store: &Store,
    request: &proto::SampleRequest,
) -> Result<Vec<Vec<Fanout>>, RequestError> {
    let lists: Vec<_> = (by_edge_type(store, &request.edge_fanouts)?.into_iter())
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
) -> Result<Option<Arc<HeldOut>>, RequestError> {
    let (store, edges) = (resolver.store, &resolver.store.edge_types[edge_type]);
    let mut held_out = held_out_within(resolver, edge_type, rules[edge_type])?;
    for other in reverse_types(store, edges, rules[edge_type])? {
        if other != edge_type
            && let Some(theirs) = held_out_within(resolver, other, rules[other])?
        {
            let (own, theirs) = (
                (edges, held_out.as_deref()),
                (&store.edge_types[other], &*theirs),
            );
            held_out = Some(resolver.holdings.indexes.with_reverses(own, theirs)?);
        }
    }
    Ok(held_out)
}

/// What a type's mask holds out of the type itself.
fn held_out_within(
    resolver: &mut Resolver,
    edge_type: usize,
    rule: &proto::EdgeRule,
) -> Result<Option<Arc<HeldOut>>, RequestError> {
    let (store, edges) = (resolver.store, &resolver.store.edge_types[edge_type]);
    let Some(mask) = resolver.mask(resolver.edges(edge_type), &rule.mask)? else {
        return Ok(None);
    };
    let masked = resolver.holdings.indexes.masked(edges, &mask)?;
    // Without parallel edges, the only reverse of an undirected edge shares its row of the mask.
    let is_symmetric = edges.undirected && store.manifest.edge_types[edge_type].coalesced;
    if is_symmetric || !reverse_types(store, edges, rule)?.contains(&edge_type) {
        return Ok(Some(masked));
    }
    let closed = resolver
        .holdings
        .indexes
        .with_reverses((edges, Some(&masked)), (edges, &masked));
    Ok(Some(closed?))
}

fn reverse_types(
    store: &Store,
    edges: &EdgeType,
    rule: &proto::EdgeRule,
) -> Result<BTreeSet<usize>, RequestError> {
    let find = |name: &String| {
        let other = catalog::edge_type(store, name)?;
        require_opposed(edges, &store.edge_types[other]).map(|()| other)
    };
    rule.mask_reverses_of.iter().map(find).collect()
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
