//! The chunks of one reply, gathered a few ahead of their reader.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::budget::Claim;
use super::chunking::Chunking;
use super::{Outcome, Pipeline, PipelineError, Reply, received};
use crate::gather::{Cutter, GatherError, Piece};

type Gathered = Result<(Vec<Piece>, Duration), GatherError>;

#[derive(Clone, Copy, Debug, Default)]
pub struct Timings {
    pub queue: Duration,
    pub sample: Duration,
    /// Summed over the workers.
    pub gather: Duration,
    /// While the reader had a chunk and had not asked for the next.
    pub send: Duration,
}

#[derive(Debug)]
pub struct Delivery {
    pipeline: Arc<Pipeline>,
    reply: Arc<Reply>,
    chunking: Chunking,
    _memory: Claim,
    cutter: Cutter,
    gathering: VecDeque<Outcome<Gathered>>,
    timings: Timings,
    chunks_taken: u64,
    last_taken: Instant,
}

impl Delivery {
    pub(super) fn new(
        pipeline: Arc<Pipeline>,
        reply: Reply,
        chunking: Chunking,
        memory: Claim,
        timings: Timings,
    ) -> Self {
        tracing::debug!("stream started");
        let mut delivery = Self {
            pipeline,
            reply: Arc::new(reply),
            chunking,
            _memory: memory,
            cutter: Cutter::default(),
            gathering: VecDeque::new(),
            timings,
            chunks_taken: 0,
            last_taken: Instant::now(),
        };
        delivery.gather_ahead();
        delivery
    }

    pub fn reply(&self) -> &Reply {
        &self.reply
    }

    pub fn timings(&self) -> Timings {
        self.timings
    }

    pub fn is_finished(&self) -> bool {
        self.gathering.is_empty()
    }

    /// The pieces of the next chunk. There are none once the delivery is finished.
    pub async fn next_chunk(&mut self) -> Result<Vec<Piece>, PipelineError> {
        let Some(oldest) = self.gathering.front_mut() else {
            return Ok(Vec::new());
        };
        self.timings.send += self.last_taken.elapsed();
        let (pieces, spent) = received(oldest.await)??;
        self.gathering.pop_front();
        self.timings.gather += spent;
        self.chunks_taken += 1;
        self.last_taken = Instant::now();
        self.gather_ahead();
        Ok(pieces)
    }

    fn gather_ahead(&mut self) {
        let (pipeline, chunking) = (&self.pipeline, &self.chunking);
        while self.gathering.len() < chunking.window {
            let slices = (self.cutter).next_chunk(&self.reply.tensors, chunking.bytes);
            if slices.is_empty() {
                break;
            }
            let (reply, buffers) = (self.reply.clone(), chunking.buffers.clone());
            self.gathering.push_back(pipeline.spawn(move || {
                let started = Instant::now();
                let mut pieces = Vec::new();
                for slice in slices {
                    slice.gather(&reply.tensors, &buffers, &mut pieces)?;
                }
                Ok((pieces, started.elapsed()))
            }));
        }
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        tracing::debug!(
            complete = self.is_finished(),
            chunks = self.chunks_taken,
            bytes = self.reply.bytes(),
            timings = ?self.timings,
            "stream ended"
        );
    }
}
