//! Plans a request for the nodes that are most worth caching.

use super::{plan_epoch, require};
use crate::flight::error::RequestError;
use crate::flight::{catalog, proto};
use crate::pipeline::{Holdings, Output, Selection};
use crate::store::Store;

pub(super) fn plan_hottest(
    store: &Store,
    holdings: Holdings,
    request: &proto::HottestRequest,
) -> Result<(Vec<Output>, Selection), RequestError> {
    let mut sample = request.sample.clone().unwrap_or_default();
    let seeds = sample.seeds.get_or_insert_default();
    require(
        seeds.batch_size > 0 && seeds.places.is_none() && seeds.positions.is_none(),
        "`hottest` needs a `sample` whose seeds are a whole list with a `batch_size`",
    )?;
    // Only the start of a long epoch is looked at, so that has to be a fair sample.
    (seeds.shuffle, seeds.drop_last) = (true, false);
    seeds.times.clear();
    seeds.time_column.clear();
    sample.time = None;
    sample.cached.clear();
    sample.extras.clear();
    for rule in sample.edge_rules.values_mut() {
        rule.time.clear();
        rule.source_time.clear();
    }
    if let Some(negatives) = &mut sample.negatives {
        negatives.strict = false;
    }

    let mut row_bytes = vec![0; store.node_types.len()];
    for (name, &bytes) in &request.row_bytes {
        row_bytes[catalog::node_type(store, name)?] = bytes;
    }
    let selection = Selection::Hottest {
        batch: Box::new(plan_epoch(store, holdings, &sample)?.batch),
        row_bytes,
        budget: request.budget,
    };
    Ok((
        (0..store.node_types.len()).map(Output::NodeIds).collect(),
        selection,
    ))
}
