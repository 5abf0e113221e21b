//! Plans seeds that are links: their types, their list and their negatives.

use std::collections::HashMap;

use hopfeed_proto as proto;

use super::resolver::Resolver;
use super::rules::Rules;
use super::{at_most, node_numbers, require};
use crate::Graph;
use crate::catalog;
use crate::error::RequestError;
use crate::sample::{LinkList, LinkSeeds, LinkType, Negatives, NodePool};

const MAX_LINK_TYPES: u64 = 1024;
const MAX_RELATION_BYTES: usize = 255;

pub(super) fn is_stored(given: &proto::Seeds) -> bool {
    given.all || !given.split.is_empty()
}

pub(super) fn plan(
    resolver: &mut Resolver,
    rules: &Rules,
    given: &proto::Seeds,
    wanted: Option<&proto::Negatives>,
) -> Result<LinkSeeds, RequestError> {
    let graph = resolver.graph;
    let names = Vec::from_iter(given.edge_type.iter().chain(&given.edge_types));
    let (count, remedy) = (names.len() as u64, "ask for fewer at once");
    at_most("types of links", count, MAX_LINK_TYPES, remedy)?;
    let types = (names.iter()).map(|name| link_type(graph, name, is_stored(given)));
    let mut types = types.collect::<Result<Vec<_>, _>>()?;
    let type_of = types_of_links(given, &types)?;
    require(
        given.ids.len() == given.target_ids.len(),
        "links need as many `target_ids` as `ids`",
    )?;
    let list = match types[0].stored.filter(|_| is_stored(given)) {
        Some(mut edge_type) => {
            if !given.list_edge_type.is_empty() {
                edge_type = catalog::edge_type(graph, &given.list_edge_type)?;
                let edges = &graph.edge_types[edge_type];
                let problem = "`list_edge_type` must join the same node types as `edge_type`";
                require((edges.source, edges.target) == types[0].ends, problem)?;
            }
            let split = resolver.mask(resolver.edges(edge_type), &given.split)?;
            let (edges, indexes) = (&graph.edge_types[edge_type], resolver.state.indexes);
            let list = (graph.source.clone()).stored_links(indexes, edges, split.as_deref())?;
            LinkList::Stored(edge_type, list)
        }
        None => listed(graph, given, (&types, &type_of))?,
    };
    for of in &mut types {
        of.negatives = (wanted.map(|wanted| negatives(resolver, rules, of, wanted))).transpose()?;
    }
    Ok(LinkSeeds {
        types,
        list,
        type_of,
    })
}

/// The node types at the ends of links that are given as pairs.
pub(super) fn ends_of(graph: &Graph, name: &str) -> Result<[usize; 2], RequestError> {
    link_type(graph, name, false).map(|of| of.ends.into())
}

/// Links that are given as pairs may be of any relation between two of the store's node types.
fn link_type(graph: &Graph, name: &str, must_be_stored: bool) -> Result<LinkType, RequestError> {
    let stored = catalog::edge_type(graph, name);
    let (name, ends) = match (&stored, &Vec::from_iter(name.splitn(4, '/'))[..]) {
        (Err(_), &[source, relation, target])
            if !must_be_stored && ![source, relation, target].contains(&"") =>
        {
            require(
                relation.len() <= MAX_RELATION_BYTES && !relation.contains(char::is_control),
                "the relation of the links is too long, or has a control character",
            )?;
            let [source, target] = [source, target].map(|end| catalog::node_type(graph, end));
            (name, (source?, target?))
        }
        (Err(_), _) => return Err(stored.expect_err("it is unknown")),
        (Ok(index), _) => {
            let edges = &graph.edge_types[*index];
            (edges.name.as_str(), (edges.source, edges.target))
        }
    };
    Ok(LinkType {
        name: name.into(),
        ends,
        stored: stored.ok(),
        negatives: None,
    })
}

/// Empty for links of one `edge_type`.
fn types_of_links(given: &proto::Seeds, types: &[LinkType]) -> Result<Vec<u32>, RequestError> {
    if given.edge_type.is_some() {
        require(
            given.node_type.is_empty() && given.id_types.is_empty() && types.len() == 1,
            "`edge_type` takes the place of `node_type`, `edge_types` and `id_types`",
        )?;
        return Ok(Vec::new());
    }
    require(
        given.node_type.is_empty() && !is_stored(given) && given.id_types.len() == given.ids.len(),
        "`edge_types` is for links that are given as pairs, with one of `id_types` for each",
    )?;
    let places: HashMap<&str, u32> = types.iter().map(|of| &*of.name).zip(0..).collect();
    require(places.len() == types.len(), "`edge_types` has a type twice")?;
    let found = (given.id_types.iter()).map(|name| places.get(name.as_str()).copied());
    (found.collect::<Option<_>>())
        .ok_or_else(|| RequestError::invalid("each of `id_types` must be one of `edge_types`"))
}

fn listed(
    graph: &Graph,
    given: &proto::Seeds,
    (types, type_of): (&[LinkType], &[u32]),
) -> Result<LinkList, RequestError> {
    let numbers =
        |node_type: usize, ids| node_numbers("seeds", ids, graph.node_types[node_type].count);
    let runs = (type_of.chunk_by(u32::eq)).map(|run| (run[0] as usize, run.len()));
    let whole = type_of.is_empty().then_some((0, given.ids.len()));
    let mut list = Vec::with_capacity(given.ids.len());
    for (of, length) in runs.chain(whole) {
        let (part, (source, target)) = (list.len()..list.len() + length, types[of].ends);
        let sources = numbers(source, &given.ids[part.clone()])?;
        let targets = numbers(target, &given.target_ids[part])?;
        list.extend(sources.into_iter().zip(targets));
    }
    Ok(LinkList::Listed(list))
}

fn negatives(
    resolver: &mut Resolver,
    rules: &Rules,
    links: &LinkType,
    wanted: &proto::Negatives,
) -> Result<Negatives, RequestError> {
    let amount = wanted.amount;
    require(amount > 0.0, "the `amount` of negatives must be positive")?;
    require(
        !wanted.triplet || amount.fract() == 0.0,
        "triplets need a whole `amount` of negatives",
    )?;
    if wanted.strict {
        rules.check_strict_negatives(links)?;
    }
    let edges = (links.stored.filter(|_| wanted.strict)).map(|at| &resolver.graph.edge_types[at]);
    let mut pool = |node_type: usize, weight: &str, time: &str| {
        let (nodes, indexes) = (resolver.nodes(node_type), resolver.state.indexes);
        let time = if time.is_empty() {
            rules.node_time(node_type)
        } else {
            time
        };
        let by_time = match resolver.times(nodes, time)? {
            Some(times) => Some((times.clone(), indexes.time_order(&times)?)),
            None => None,
        };
        let weights = (resolver.scalar(nodes, weight, "weights")?).map(|weights| {
            let sums = match &by_time {
                Some((_, order)) => indexes.sums_by_time(&*resolver.graph.source, &weights, order),
                None => indexes.node_sums(&*resolver.graph.source, &weights, None),
            };
            sums.map(|sums| (weights, sums))
        });
        Ok::<_, RequestError>(NodePool {
            count: nodes.num_ids() as u32,
            weights: weights.transpose()?,
            by_time,
        })
    };
    let sources =
        (!wanted.triplet).then(|| pool(links.ends.0, &wanted.source_weight, &wanted.source_time));
    Ok(Negatives {
        amount,
        sources: sources.transpose()?,
        targets: pool(links.ends.1, &wanted.target_weight, &wanted.target_time)?,
        is_strict: wanted.strict,
        by_source: (edges.map(|edges| resolver.state.indexes.by_source(edges))).transpose()?,
    })
}
