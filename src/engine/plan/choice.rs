//! Plans how a batch's nodes are chosen, where that is not by plain hops.

use std::collections::BTreeSet;

use hopfeed_proto::{self as proto, sample_request::Choice};

use super::config::{MAX_HOPS, fanout};
use super::rules::Rules;
use super::{at_most, require};
use crate::sample::{Bias, Layout, Method, NodeChoice, PageRank, SamplerConfig, SeedList, Walks};
use crate::{Graph, RequestError, catalog};

/// `p` and `q` lie between this and its inverse.
const LEAST_BIAS: f64 = 1e-12;

/// The name of the edge type from ranked nodes to their targets.
pub fn ranked_name(graph: &Graph, (source, target): (usize, usize)) -> String {
    format!(
        "{}/ppr/{}",
        graph.node_types[source].name, graph.node_types[target].name
    )
}

pub(super) fn plan(
    graph: &Graph,
    (request, rules): (&proto::SampleRequest, &Rules),
    config: &SamplerConfig,
    seeds: &SeedList,
) -> Result<NodeChoice, RequestError> {
    let has_whole_hops = !config.aggregates && request.extras.is_empty() && !config.seed_edges;
    require(
        !request.sort_nodes
            || (config.layout == Layout::Induced
                && has_whole_hops
                && !matches!(seeds, SeedList::Links(_))),
        "`sort_nodes` is for INDUCED and seeds that are nodes, without `extras` or `seed_edges`",
    )?;
    let Some(choice) = request
        .choice
        .as_ref()
        .filter(|of| **of != Choice::Revisit(false))
    else {
        return Ok(NodeChoice::Hops);
    };
    let takes_latest = config.time_bounds().is_some_and(|bounds| bounds.last);
    require(
        config.method == Method::Neighbor && !takes_latest && has_whole_hops,
        "`revisit`, `walks` and `page_rank` do not combine with LABOR, `last`, `aggregate`, `extras` or `seed_edges`",
    )?;
    require(
        matches!(choice, Choice::PageRank(_)) || !config.has_independent_seeds(),
        "`revisit` and `walks` do not combine with `independent`",
    )?;
    require(
        matches!(choice, Choice::Revisit(_)) || config.hops == 0,
        "`walks` and `page_rank` take the place of the fan-outs",
    )?;
    Ok(match choice {
        Choice::Revisit(_) => require(request.sort_nodes, "`revisit` needs `sort_nodes`")
            .map(|()| NodeChoice::Revisits)?,
        Choice::Walks(wanted) => {
            let fits = match request.sort_nodes {
                true => wanted.negatives == 0,
                false => config.layout == Layout::Directional,
            };
            require(
                fits,
                "walks give a subgraph with `sort_nodes`, and else no layout but their rows and `negatives`",
            )?;
            NodeChoice::Walks(walks(graph, wanted, seeds)?)
        }
        Choice::PageRank(wanted) => {
            let fits =
                config.layout != Layout::Bidirectional && !request.sort_nodes && !request.replace;
            require(
                fits,
                "`page_rank` does not combine with BIDIRECTIONAL, `sort_nodes` or `replace`",
            )?;
            NodeChoice::PageRank(page_rank(graph, wanted, rules)?)
        }
    })
}

fn walks(graph: &Graph, wanted: &proto::Walks, seeds: &SeedList) -> Result<Walks, RequestError> {
    let edge_types = (wanted.edge_types.iter()).map(|name| catalog::edge_type(graph, name));
    let edge_types = edge_types.collect::<Result<Vec<_>, _>>()?;
    let (&SeedList::Nodes(start, _), false) = (seeds, edge_types.is_empty()) else {
        return Err(RequestError::invalid(
            "walks need `edge_types`, and seeds that are nodes of one type",
        ));
    };
    let (steps, mut at) = (wanted.steps as usize, start);
    let turns = edge_types.len() + usize::from(steps > edge_types.len());
    for edges in edge_types
        .iter()
        .cycle()
        .take(turns)
        .map(|&of| &graph.edge_types[of])
    {
        if edges.target != at {
            return Err(RequestError::invalid(format!(
                "the metapath does not connect: a walk at {:?} cannot step along the in-edges of {:?}",
                graph.node_types[at].name, edges.name
            )));
        }
        at = edges.source;
    }
    let keeps_type = edge_types
        .iter()
        .all(|&of| graph.edge_types[of].source == start);
    require(
        keeps_type || !(wanted.stay || wanted.any_type),
        "`stay` and `any_type` are for edges within one node type",
    )?;
    require(
        !(wanted.stay && wanted.any_type),
        "`stay` does not combine with `any_type`",
    )?;
    let [p, q] = [wanted.p, wanted.q].map(|given| if given == 0.0 { 1.0 } else { given });
    let are_in_range = [p, q]
        .iter()
        .all(|given| (LEAST_BIAS..=1.0 / LEAST_BIAS).contains(given));
    require(are_in_range, "`p` and `q` are from 1e-12 to 1e12")?;
    let bias = ([p, q] != [1.0; 2]).then(|| Bias {
        back: 1.0 / p,
        away: 1.0 / q,
    });
    require(
        bias.is_none() || (keeps_type && edge_types.len() == 1),
        "`p` and `q` are for one edge type within one node type",
    )?;
    Ok(Walks {
        edge_types,
        takes_any_type: wanted.any_type,
        steps,
        per_seed: wanted.per_seed.max(1).into(),
        stays: wanted.stay,
        bias,
        negatives: wanted.negatives.into(),
    })
}

fn page_rank(
    graph: &Graph,
    wanted: &proto::PageRank,
    rules: &Rules,
) -> Result<PageRank, RequestError> {
    at_most("hops", wanted.top.len() as u64, MAX_HOPS, "shorten `top`")?;
    require(
        (0.001..1.0).contains(&wanted.alpha),
        "PageRank's `alpha` is from 0.001 to below 1",
    )?;
    require(
        (1e-9..=1.0).contains(&wanted.epsilon),
        "PageRank's `epsilon` is from 1e-9 to 1",
    )?;
    let edge_types = Vec::from_iter((0..rules.given.len()).filter(|&of| !rules.given[of].ignored));
    // The node types that one step or more lead to.
    let reached_from = |start: usize| {
        let (mut found, mut open) = (BTreeSet::new(), vec![start]);
        while let Some(at) = open.pop() {
            let steps = edge_types
                .iter()
                .map(|&of| &graph.edge_types[of])
                .filter(|of| of.target == at);
            open.extend(
                steps
                    .map(|of| of.source)
                    .filter(|&source| found.insert(source)),
            );
        }
        found
    };
    let pairs = (0..graph.node_types.len()).flat_map(|target| {
        reached_from(target)
            .into_iter()
            .map(move |source| (source, target))
    });
    let pairs = Vec::from_iter(BTreeSet::from_iter(pairs));
    let is_taken = |&pair: &(usize, usize)| graph.digests.contains_key(&ranked_name(graph, pair));
    require(
        !pairs.iter().any(is_taken),
        "`page_rank` names its edges \"ppr\", and so does the graph",
    )?;
    Ok(PageRank {
        top: (wanted.top.iter().map(|&count| fanout(count, false))).collect::<Result<_, _>>()?,
        alpha: wanted.alpha,
        epsilon: wanted.epsilon,
        edge_types,
        pairs,
    })
}

/// Hops that reach nodes about as often as the request's own choice does, to rank them for a cache.
pub(super) fn as_hops(request: &mut proto::SampleRequest) {
    const MOST_HOPS: usize = 4;
    match request.choice.take() {
        Some(Choice::Walks(walks)) => {
            request.fanout = vec![0; MOST_HOPS.min(walks.steps as usize)];
            request.edge_fanouts.clear();
            for (turn, name) in walks.edge_types.iter().enumerate() {
                let own = request.edge_fanouts.entry(name.clone()).or_default();
                own.hops.resize(request.fanout.len(), 0);
                let every = if walks.any_type {
                    1
                } else {
                    walks.edge_types.len()
                };
                own.hops
                    .iter_mut()
                    .skip(turn % every)
                    .step_by(every)
                    .for_each(|count| *count = 1);
            }
        }
        Some(Choice::PageRank(ranking)) => {
            let hidden = request.edge_rules.iter().filter(|of| of.1.ignored);
            let none = || proto::Fanout {
                hops: vec![0; ranking.top.len()],
            };
            request.edge_fanouts = hidden.map(|of| (of.0.clone(), none())).collect();
            request.fanout = ranking.top;
        }
        Some(Choice::Revisit(_)) | None => {}
    }
    request.norms = None;
}
