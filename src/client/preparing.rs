//! Has replicas build a request's indexes in the background, so that no batch waits for them.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hopfeed_proto::request::Kind as RequestKind;
use hopfeed_proto::{Layout, Request, Splits, to_json};

use crate::attempt::Attempt;
use crate::error::Fault;
use crate::failover::{call_id, is_news, log};
use crate::replicas::Replica;
use crate::{CallOptions, Client};

const PAUSE: Duration = Duration::from_millis(500);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(30);
/// A client's timeout may be far longer.
const LONGEST_TRY: Duration = Duration::from_secs(60);

/// It is the same for requests that need the same indexes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct IndexSet(u64);

impl IndexSet {
    /// `None` if the request needs none.
    pub fn of(request: &Request) -> Option<Self> {
        let Some(RequestKind::Sample(sample)) = &request.kind else {
            return None;
        };
        let seeds = sample.seeds.as_ref()?;
        let kept = (sample.extras.iter())
            .filter(|of| of.neighborhood.as_ref().is_some_and(|over| over.keep));
        let kept = Vec::from_iter(kept.map(|extra| (&extra.source, &extra.neighborhood)));
        let splits =
            matches!(sample.splits(), Splits::Train | Splits::TrainAndVal).then_some(sample.splits);
        let is_bidirectional = sample.layout() == Layout::Bidirectional;
        let is_stored_links = seeds.edge_type.is_some() && (seeds.all || !seeds.split.is_empty());
        let has_rules = !sample.edge_rules.is_empty() || sample.time.is_some() || splits.is_some();
        let has_weights = sample.negatives.is_some() || !seeds.weight.is_empty();
        // Without a stored copy, their levels take a scan of the column.
        let in_int4 = (sample.transfer_dtypes.iter()).filter(|(_, dtype)| *dtype == "int4");
        let in_int4 = Vec::from_iter(in_int4);
        let has_columns = !kept.is_empty() || !in_int4.is_empty();
        let of_subgraphs = (
            &seeds.parts,
            &seeds.drawn,
            &sample.norms,
            &seeds.list_edge_type,
        );
        let searches = sample.choice.is_some() || sample.sort_nodes;
        let is_derived = request.transforms.is_some() || seeds.parts.is_some() || searches;
        if !(has_rules
            || has_weights
            || is_bidirectional
            || is_stored_links
            || has_columns
            || is_derived)
        {
            return None;
        }
        let mut hasher = DefaultHasher::new();
        to_json(&(&sample.edge_rules, &sample.negatives, &sample.time)).hash(&mut hasher);
        to_json(&(&request.transforms, of_subgraphs, searches)).hash(&mut hasher);
        (
            request.version,
            kept,
            in_int4,
            splits,
            is_bidirectional,
            sample.mask_reverses,
            &sample.reverse_edge_types,
        )
            .hash(&mut hasher);
        (
            &seeds.weight,
            &seeds.node_type,
            &seeds.edge_type,
            &seeds.split,
        )
            .hash(&mut hasher);
        Some(Self(hasher.finish()))
    }
}

impl Client {
    /// At every replica but `taken` that is up and lacks the indexes.
    pub(crate) fn prepare_others(
        &self,
        taken: &Arc<Replica>,
        request: &Request,
        indexes: IndexSet,
        options: &CallOptions,
    ) {
        for replica in self
            .replicas
            .all()
            .into_iter()
            .filter(|other| !Arc::ptr_eq(other, taken))
        {
            if replica.start_preparing(indexes) {
                let options = CallOptions {
                    uploads: options.uploads.clone(),
                    ..CallOptions::default()
                };
                let limit = self.replicas.settings.timeout.min(LONGEST_TRY);
                let preparing = prepare(replica, request.clone(), indexes, options, limit);
                tokio::spawn(self.closed.clone().run_until_cancelled_owned(preparing));
            }
        }
    }
}

/// Each try answers a call, so at most one follows the last use of a loader.
async fn prepare(
    replica: Arc<Replica>,
    request: Request,
    indexes: IndexSet,
    options: CallOptions,
    limit: Duration,
) {
    let pause = loop {
        let attempt = Attempt {
            replica: &replica,
            options: &options,
            id: &call_id(),
            indexes: Some(indexes),
        };
        match tokio::time::timeout(limit, attempt.prepare(&request)).await {
            Ok(Ok(_)) => break Duration::ZERO,
            Ok(Err(error)) => {
                log(
                    is_news(&replica, &error),
                    format_args!("{} could not be prepared: {error}", replica.name),
                );
                replica.note_failure(&error, Duration::ZERO);
                // One that is down waits for its probe.
                let is_soon = !matches!(error.kind.fault(), Fault::Request | Fault::Unfit);
                break if is_soon { PAUSE } else { PAUSE_AFTER_REFUSAL };
            }
            // A server drops a build that nobody waits for, so the next call would be too late.
            Err(_) if replica.was_wanted_meanwhile(indexes) => {}
            Err(_) => break Duration::ZERO,
        }
    };
    replica.stop_preparing(indexes, Instant::now() + pause);
}
