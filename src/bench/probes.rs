//! Health checks beside the load, which are timed.

use std::time::{Duration, Instant};

use futures::future::join_all;
use futures::{StreamExt, stream};
use tokio::time::{MissedTickBehavior, interval};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use super::Run;
use crate::cli::{HEALTH_CHECK, call};

const INTERVAL: Duration = Duration::from_millis(50);

/// Never ends.
pub(super) async fn watch(run: &Run) {
    join_all((0..run.servers.locations.len()).map(|index| watch_one(run, index))).await;
}

/// A check does not wait for the one before, or a long pause would count as one slow answer.
async fn watch_one(run: &Run, index: usize) {
    let (endpoint, patience) = (run.servers.endpoint(index), run.servers.settings.patience);
    let mut clock = interval(INTERVAL);
    clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let ticks = stream::poll_fn(|context| clock.poll_tick(context).map(Some));
    let check = |_| async {
        let asked = Instant::now();
        let answers = call(
            &endpoint,
            HEALTH_CHECK,
            HealthCheckRequest::default(),
            patience,
        )
        .await;
        let answer: Option<HealthCheckResponse> = answers.ok().and_then(|mut all| all.pop());
        let is_serving = answer.map(|answer| answer.status() == ServingStatus::Serving);
        run.tally().count_check(index, is_serving, asked.elapsed());
    };
    ticks.for_each_concurrent(None, check).await;
}
