//! The body of a `DoGet` response: the schema at once, then the chunks, then the status.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, future, stream};
use http::HeaderMap;
use http_body::Frame;
use http_body_util::StreamBody;
use tonic::Status;
use tonic::body::Body;

use super::error::RequestError;
use super::framing::Framer;
use super::{proto, schema};
use crate::pipeline::{Delivery, Job, Pipeline, Reply};
use crate::store::Store;

/// No work starts until the body is read, and dropping the body stops it.
pub(super) fn reply_body(pipeline: Arc<Pipeline>, job: Job) -> Result<Body, RequestError> {
    // pyarrow's `do_get` cannot be cancelled until it has the schema, so that never waits.
    let (framer, opening) = Framer::new(schema::schema(&job.store, &job.outputs))?;
    let chunks = stream::once(async move {
        let store = job.store.clone();
        let delivery = pipeline.start(job).await?;
        let header = header(&store, delivery.reply());
        Ok::<_, RequestError>(chunk_messages(delivery, framer, header))
    });
    let messages = stream::once(future::ok(opening)).chain(chunks.try_flatten());
    Ok(Body::new(StreamBody::new(with_status(messages))))
}

fn chunk_messages(
    delivery: Delivery,
    framer: Framer,
    header: proto::Header,
) -> impl Stream<Item = Result<Vec<Bytes>, RequestError>> {
    let start = (delivery, framer, Some(header));
    stream::try_unfold(start, |(mut delivery, mut framer, header)| async move {
        if header.is_none() && delivery.is_finished() {
            return Ok(None);
        }
        let pieces = delivery.next_chunk().await?;
        let timings = delivery.timings();
        let chunk = proto::Chunk {
            header,
            pieces: Vec::new(),
            footer: delivery.is_finished().then_some(proto::Footer {
                queue_seconds: timings.queue.as_secs_f64(),
                sample_seconds: timings.sample.as_secs_f64(),
                gather_seconds: timings.gather.as_secs_f64(),
            }),
        };
        let message = framer.chunk(&pieces, chunk)?;
        Ok(Some((message, (delivery, framer, None))))
    })
}

fn header(store: &Store, reply: &Reply) -> proto::Header {
    fn by_name<'a>(
        names: impl Iterator<Item = &'a String>,
        counts: &[Vec<u32>],
    ) -> BTreeMap<String, proto::Counts> {
        (names.zip(counts))
            .map(|(name, hops)| (name.clone(), proto::Counts { hops: hops.clone() }))
            .collect()
    }
    let node_types = store.node_types.iter().map(|nodes| &nodes.name);
    let edge_types = store.edge_types.iter().map(|edges| &edges.name);
    proto::Header {
        shapes: (reply.tensors.iter())
            .map(|tensor| proto::Shape {
                dims: tensor.shape.clone(),
            })
            .collect(),
        num_sampled_nodes: by_name(node_types, &reply.nodes_per_hop),
        num_sampled_edges: by_name(edge_types, &reply.edges_per_hop),
    }
}

/// Ends the messages with gRPC's trailers: the first error, or OK if there was none.
fn with_status(
    messages: impl Stream<Item = Result<Vec<Bytes>, RequestError>> + Send + 'static,
) -> impl Stream<Item = Result<Frame<Bytes>, Status>> {
    let frames = stream::unfold(Some(Box::pin(messages)), |messages| async move {
        let mut messages = messages?;
        let status = match messages.next().await {
            Some(Ok(buffers)) => {
                let frames = buffers.into_iter().map(Frame::data).map(Ok).collect();
                return Some((frames, Some(messages)));
            }
            Some(Err(error)) => error.into(),
            None => Status::ok(""),
        };
        let mut trailers = HeaderMap::new();
        let written = status.add_header(&mut trailers);
        Some((vec![written.map(|()| Frame::trailers(trailers))], None))
    });
    frames.flat_map(stream::iter)
}
