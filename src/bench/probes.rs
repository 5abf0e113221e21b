//! Health checks beside the load. They are timed, and keep the clients off a replica that is down.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures::future::join_all;
use futures::{StreamExt, stream};
use tokio::time::{MissedTickBehavior, interval, timeout};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::Run;

const INTERVAL: Duration = Duration::from_millis(50);

/// Never ends.
pub(super) async fn watch(run: &Run) {
    join_all((0..run.replicas.len()).map(|index| watch_one(run, index))).await;
}

/// A check does not wait for the one before, or a long pause would count as one slow answer.
async fn watch_one(run: &Run, index: usize) {
    let replica = &run.replicas[index];
    let client = HealthClient::new(replica.remote.connection(None));
    let mut clock = interval(INTERVAL);
    clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let ticks = stream::poll_fn(|context| clock.poll_tick(context).map(Some));
    let check = |_| async {
        let (mut client, asked) = (client.clone(), Instant::now());
        let checking = client.check(HealthCheckRequest::default());
        let is_serving = match timeout(replica.remote.patience, checking).await {
            Ok(Ok(answer)) => Some(answer.get_ref().status() == ServingStatus::Serving),
            _ => None,
        };
        let latency = asked.elapsed();
        replica.is_serving.store(is_serving == Some(true), Relaxed);
        run.tally().count_check(index, is_serving, latency);
    };
    ticks.for_each_concurrent(None, check).await;
}
