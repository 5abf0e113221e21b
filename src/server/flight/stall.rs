//! Drops a stream that nobody reads.
//!
//! HTTP/2 does not poll a body while its client takes nothing, so the body cannot watch the time
//! itself. A task beside it does.

use std::sync::{Arc, Mutex};

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use hopfeed_engine::RequestError;
use hopfeed_engine::metrics::Unavailable;
use hopfeed_engine::pipeline::{Account, Pipeline};
use tokio::task::JoinSet;
use tokio::time::Instant;
use tracing::Instrument;

struct Watched<T> {
    items: BoxStream<'static, T>,
    /// `None` while the reader is the one that waits.
    unread_since: Option<Instant>,
}

/// If the next item is not asked for in time, the call's memory is given back, and the rest gives
/// way to what `last` makes of the error.
pub(super) fn unless_stalled<T: Send + 'static, Items: Stream<Item = T> + Send + 'static>(
    items: Items,
    (account, pipeline): (Account, &Pipeline),
    last: fn(RequestError) -> T,
) -> impl Stream<Item = T> + use<T, Items> {
    let (patience, metrics) = (pipeline.settings.stall_timeout, pipeline.metrics.clone());
    let watched = Arc::new(Mutex::new(Watched {
        items: items.boxed(),
        unread_since: Some(Instant::now()),
    }));
    let shared = Arc::downgrade(&watched);
    let watching = async move {
        let mut left = patience;
        loop {
            tokio::time::sleep(left).await;
            let Some(shared) = shared.upgrade() else {
                break;
            };
            let Ok(mut watched) = shared.lock() else {
                break;
            };
            let unread = watched.unread_since.map(|since| since.elapsed());
            left = patience.saturating_sub(unread.unwrap_or_default());
            if left.is_zero() {
                tracing::warn!("aborted a stream that nobody reads");
                account.release();
                let error = metrics.counted(Unavailable::Stalled).into();
                watched.items = stream::iter([last(error)]).boxed();
                break;
            }
        }
    };
    let mut aborted_on_drop = JoinSet::new();
    aborted_on_drop.spawn(watching.in_current_span());
    stream::poll_fn(move |context| {
        let _watcher = &aborted_on_drop;
        let mut watched = watched.lock().expect("not polled after a panic");
        let polled = watched.items.poll_next_unpin(context);
        watched.unread_since = polled.is_ready().then(Instant::now);
        polled
    })
}
