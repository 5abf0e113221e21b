//! Plans GraphSAINT's norms, whose counts come from epochs like the request's own.

use std::collections::BTreeMap;
use std::sync::Arc;

use hopfeed_proto::{self as proto, to_json};
use hopfeed_store::digest::checksum;

use super::resolver::Resolver;
use super::{at_most, plan_epoch, require};
use crate::RequestError;
use crate::index::Arena;
use crate::pipeline::Coverage;

/// The counts are then the same for every loader and rank, and are not of any one's own batches.
const SEED: u64 = u64::MAX;
/// Counting holds an indexer, for a time that grows with this.
const MAX_COVERAGE: u64 = 10_000;

pub(super) fn plan(
    resolver: &Resolver,
    request: &proto::SampleRequest,
) -> Result<Option<Arc<Coverage>>, RequestError> {
    let (Some(wanted), Some(seeds)) = (request.norms, &request.seeds) else {
        return Ok(None);
    };
    require(
        request.sort_nodes && !request.disjoint && request.time.is_none() && seeds.drawn.is_some(),
        "`norms` need `sort_nodes` and seeds that are `drawn`, without `disjoint` or `time`",
    )?;
    require(
        wanted.coverage > 0 && wanted.batch_size > 0,
        "`norms` need a `coverage` and a `batch_size`",
    )?;
    let (graph, state) = (resolver.graph, resolver.state);
    let nodes: u64 = graph.node_types.iter().map(|of| u64::from(of.count)).sum();
    at_most(
        "samples of each node",
        wanted.coverage.into(),
        MAX_COVERAGE,
        "lower sample_coverage",
    )?;
    at_most(
        "draws in an epoch with norms",
        seeds.num_draws,
        MAX_COVERAGE.saturating_mul(nodes),
        "lower num_steps or batch_size",
    )?;
    let epoch = proto::SampleRequest {
        seeds: Some(proto::Seeds {
            node_type: seeds.node_type.clone(),
            all: true,
            drawn: seeds.drawn.clone(),
            num_draws: seeds.num_draws,
            batch_size: wanted.batch_size,
            ..Default::default()
        }),
        seed: SEED,
        epoch: 0,
        batch_index: 0,
        node_columns: Some(Default::default()),
        edge_columns: Some(Default::default()),
        edge_ids: Some(false),
        transfer_dtypes: BTreeMap::new(),
        cached: BTreeMap::new(),
        norms: None,
        ..request.clone()
    };
    require(
        graph.beneath.is_none(),
        "`norms` do not combine with `new_rows`",
    )?;
    let plan = plan_epoch(graph, state, &epoch)?;
    let types = (graph.node_types.iter().map(|of| &of.name))
        .chain(graph.edge_types.iter().map(|of| &of.name));
    let digests = Vec::from_iter(
        types
            .chain(&plan.used_columns)
            .map(|name| (name, graph.digests.get(name))),
    );
    let key = format!(
        "coverage {} {}",
        wanted.coverage,
        checksum(&to_json(&(&epoch, digests)))
    );
    let count = |arena: &Arena| {
        Coverage::count(
            (graph, plan.batch),
            wanted.coverage,
            (state.settings, arena),
        )
    };
    Ok(Some(state.indexes.get_large(key, count)?))
}
