//! One client: it asks for batch after batch, as a trainer would.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use hopfeed_client::{CallOptions, Kind, LentBuffers, Route};
use hopfeed_proto::Reason;

use super::Run;
use super::digest::digest;

/// Why a batch was asked for again, as the report calls it.
fn cause(kind: Kind) -> &'static str {
    match kind {
        Kind::Refused(Reason::Overloaded) => "overloaded",
        Kind::Refused(Reason::Stalled) => "stalled",
        Kind::Refused(Reason::Draining) => "draining",
        Kind::Refused(Reason::Starting) => "starting",
        Kind::Refused(Reason::PeerDown) => "peer",
        Kind::Unreachable | Kind::Distrusted => "unreachable",
        Kind::Broken => "broken",
        Kind::Frozen => "frozen",
        _ if kind.is_retryable() => "unavailable",
        _ => "refused",
    }
}

/// The last batch is finished, since work that was half done would be missing from the rate.
pub(super) async fn work(run: Arc<Run>, number: usize) -> Result<(), String> {
    let (client, route) = (run.servers.client(number), Arc::new(Route::default()));
    route.pool.keep_at_least(1);
    let counting = run.clone();
    let options = CallOptions {
        on_retry: Some(Arc::new(move |kind, _| {
            counting.tally().count_retry(cause(kind))
        })),
        ..CallOptions::awaited()
    };
    loop {
        let number = run.batches_started.fetch_add(1, Relaxed) % run.load.batches;
        let (request, asked) = (run.workload.batch(number), Instant::now());
        let batch = client
            .get(&request, &route, LentBuffers::default(), &options)
            .await;
        let batch = batch
            .map_err(|error| format!("batch {number} did not arrive: {}", error.with_code()))?;
        let (latency, digested) = (asked.elapsed(), digest(&batch));
        let mut locations = run.servers.locations.iter();
        let replica = locations.position(|of| Some(of) == batch.location.as_ref());
        let replica = replica.expect("the client has no other servers");
        if !run.tally().count_batch(number, replica, &digested, latency) {
            let location = &run.servers.locations[replica];
            tracing::error!("batch {number} from {location} is not what it was the first time");
        }
        if run.started.elapsed() >= run.load.duration {
            return Ok(());
        }
    }
}
