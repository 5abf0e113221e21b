//! Plans a request for the nodes that are most worth caching.

use hopfeed_proto::{self as proto, to_json};
use hopfeed_store::digest::checksum;

use super::{choice, plan_epoch, require};
use crate::Graph;
use crate::catalog;
use crate::error::RequestError;
use crate::pipeline::{Hottest, Output, Selection, ServerState};

pub(super) fn plan_hottest(
    graph: &Graph,
    state: ServerState,
    request: &proto::HottestRequest,
) -> Result<(Vec<Output>, Selection), RequestError> {
    let mut sample = request.sample.clone().unwrap_or_default();
    choice::as_hops(&mut sample);
    let seeds = sample.seeds.get_or_insert_default();
    require(
        seeds.batch_size > 0 && seeds.places.is_none() && seeds.positions.is_none(),
        "`hottest` needs a `sample` whose seeds are a whole list with a `batch_size`",
    )?;
    // Only the start of a long epoch is looked at, so that has to be a fair sample.
    (seeds.shuffle, seeds.drop_last) = (true, false);
    seeds.times.clear();
    seeds.time_column.clear();
    (sample.time, sample.independent) = (None, false);
    sample.cached.clear();
    sample.extras.clear();
    for rule in sample.edge_rules.values_mut() {
        rule.time.clear();
        rule.source_time.clear();
    }
    if let Some(negatives) = &mut sample.negatives {
        negatives.strict = false;
    }

    let mut row_bytes = vec![0; graph.node_types.len()];
    for (name, &bytes) in &request.row_bytes {
        row_bytes[catalog::node_type(graph, name)?] = bytes;
    }
    let wanted = Hottest {
        batch: plan_epoch(graph, state, &sample)?.batch,
        row_bytes,
        budget: request.budget,
    };
    let digest = || checksum(&to_json(&sample));
    let ranking = (graph.source.clone()).rank((graph, state.indexes), &wanted, &digest)?;
    let selection = ranking.map_or_else(|| Selection::Hottest(wanted.into()), Selection::Ranked);
    Ok((
        (0..graph.node_types.len()).map(Output::NodeIds).collect(),
        selection,
    ))
}
