//! The body of a `DoGet` response: the schema at once, then the chunks, then the status.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, future, stream};
use hopfeed_engine::Graph;
use hopfeed_engine::metrics::Metrics;
use hopfeed_engine::pipeline::{Account, Job, Pipeline, PipelineError, Selection};
use hopfeed_engine::{RequestError, plan, require_whole};
use hopfeed_proto::framing::schema_message;
use hopfeed_proto::{Field, arrow_schema};
use http_body::Frame;
use http_body_util::StreamBody;
use tonic::Status;
use tonic::body::Body;

use super::delivery::{ChunkSink, Delivery};
use super::stall::unless_stalled;
use super::{status, trailers};

/// No work starts until the body is read, and dropping the body stops it.
pub(super) fn reply_body(
    pipeline: Arc<Pipeline>,
    job: Job,
    account: Account,
    sink: ChunkSink,
) -> Body {
    // pyarrow's `do_get` cannot be cancelled until it has the schema, so that never waits.
    let opening = opening_message(&job);
    let of_stall = (account.clone(), pipeline.clone());
    let chunks = stream::once(async move {
        let (graph, graph_name) = (job.graph.clone(), job.graph_name.clone());
        let (is_batch, asked) = (matches!(job.selection, Selection::Batch(_)), Instant::now());
        let sampled = pipeline.run(job, &account, sink).await;
        if sampled.is_err() {
            require_whole(&graph).await?;
        }
        let sending = Sending {
            graph,
            delivery: Delivery::new(sampled?),
            metrics: pipeline.metrics.clone(),
            graph_name,
            batch_asked: is_batch.then_some(asked),
        };
        Ok::<_, RequestError>(stream::try_unfold(
            Some(sending),
            async |sending| match sending {
                Some(sending) => sending.next().await.map(Some),
                None => Ok(None),
            },
        ))
    });
    // A chunk may be gathered on this thread, and a panic there is to fail only its own call.
    let chunks = AssertUnwindSafe(chunks.try_flatten()).catch_unwind();
    let chunks = chunks.map(|message| message.unwrap_or(Err(PipelineError::Panicked.into())));
    let messages = stream::once(future::ok(opening)).chain(chunks);
    // It ends between messages, so that a reader that comes back finds a status.
    let messages = unless_stalled(messages, (of_stall.0, &of_stall.1), Err);
    Body::new(StreamBody::new(with_status(messages)))
}

/// Encoding a schema takes as long as a small batch, and a loader's requests all have the same.
fn opening_message(job: &Job) -> Bytes {
    const MOST_KEPT: usize = 8;
    const MOST_KEPT_FIELDS: usize = 256;
    /// The fields, and whether the graph is plain.
    type Key = (Vec<Field>, bool);
    thread_local!(static LATEST: RefCell<VecDeque<(Key, Bytes)>> = RefCell::default());

    let key = (plan::fields(&job.graph, &job.outputs), job.graph.is_plain());
    LATEST.with_borrow_mut(|latest| {
        if let Some((_, message)) = latest.iter().find(|(own, _)| *own == key) {
            return message.clone();
        }
        let message = schema_message(&arrow_schema(&key.0, key.1));
        if key.0.len() <= MOST_KEPT_FIELDS {
            latest.truncate(MOST_KEPT - 1);
            latest.push_front((key, message.clone()));
        }
        message
    })
}

struct Sending {
    graph: Arc<Graph>,
    delivery: Delivery,
    metrics: Arc<Metrics>,
    graph_name: String,
    batch_asked: Option<Instant>,
}

impl Sending {
    /// The next message, and what is left after it.
    async fn next(mut self) -> Result<(Bytes, Option<Self>), RequestError> {
        let message = self.delivery.next_message().await;
        let is_last = message.as_ref().is_ok_and(|message| message.is_last);
        // The footer vouches for every row before it, and damage may be the cause of a failure.
        if is_last || message.is_err() {
            require_whole(&self.graph).await?;
        }
        let timings = self.delivery.timings;
        let (message, metrics, graph_name) = (
            message?.into_bytes(&timings),
            &self.metrics,
            &[&self.graph_name],
        );
        metrics
            .sent_bytes
            .with_label_values(graph_name)
            .inc_by(message.len() as u64);
        if !is_last {
            return Ok((message, Some(self)));
        }
        metrics.add_stages([timings.queue, timings.sample, timings.gather, timings.send]);
        if let Some(asked) = self.batch_asked {
            let reply = self.delivery.reply();
            metrics.batch_seconds.observe(asked.elapsed().as_secs_f64());
            metrics.batches.with_label_values(graph_name).inc();
            metrics
                .nodes
                .with_label_values(graph_name)
                .inc_by(reply.num_nodes);
            metrics
                .edges
                .with_label_values(graph_name)
                .inc_by(reply.num_edges);
        }
        Ok((message, None))
    }
}

/// Ends the messages with gRPC's trailers: the first error, or OK if there was none.
fn with_status(
    messages: impl Stream<Item = Result<Bytes, RequestError>> + Send + 'static,
) -> impl Stream<Item = Result<Frame<Bytes>, Status>> {
    stream::unfold(Some(Box::pin(messages)), |messages| async move {
        let mut messages = messages?;
        let status = match messages.next().await {
            Some(Ok(message)) => return Some((Ok(Frame::data(message)), Some(messages))),
            Some(Err(error)) => status(error),
            None => Status::ok(""),
        };
        Some((trailers(status), None))
    })
}
