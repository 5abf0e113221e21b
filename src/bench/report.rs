//! What a run counts, and its summary as JSON or for a person.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use bytesize::ByteSize;
use hopfeed_proto::Request;
use hopfeed_proto::request::Kind;
use serde::Serialize;

use super::Run;
use super::digest::Digested;
use super::latencies::{Latencies, Percentiles};

#[derive(Default)]
pub(super) struct Tally {
    latencies: Latencies,
    /// The first one seen for each batch.
    digests: BTreeMap<u64, u64>,
    wrong: u64,
    bytes: u64,
    nodes: u64,
    edges: u64,
    /// Seconds in the queue, sampling and gathering.
    stages: [f64; 3],
    retries: BTreeMap<&'static str, u64>,
    replicas: Vec<ReplicaTally>,
}

#[derive(Clone, Default)]
struct ReplicaTally {
    batches: u64,
    answers: Latencies,
    not_serving: u64,
    unanswered: u64,
}

impl Tally {
    pub fn new(replicas: usize) -> Self {
        Self {
            replicas: vec![ReplicaTally::default(); replicas],
            ..Self::default()
        }
    }

    /// False if the batch is wrong.
    pub fn count_batch(
        &mut self,
        batch: u64,
        replica: usize,
        got: &Digested,
        latency: Duration,
    ) -> bool {
        self.latencies.add(latency);
        self.replicas[replica].batches += 1;
        self.bytes += got.bytes;
        self.nodes += got.nodes;
        self.edges += got.edges;
        self.stages[0] += got.footer.queue_seconds;
        self.stages[1] += got.footer.sample_seconds;
        self.stages[2] += got.footer.gather_seconds;
        let is_right = *self.digests.entry(batch).or_insert(got.digest) == got.digest;
        self.wrong += u64::from(!is_right);
        is_right
    }

    pub fn count_retry(&mut self, cause: &'static str) {
        *self.retries.entry(cause).or_default() += 1;
    }

    /// `is_serving` is `None` if there was no answer.
    pub fn count_check(&mut self, replica: usize, is_serving: Option<bool>, latency: Duration) {
        let replica = &mut self.replicas[replica];
        match is_serving {
            Some(is_serving) => {
                replica.answers.add(latency);
                replica.not_serving += u64::from(!is_serving);
            }
            None => replica.unanswered += 1,
        }
    }
}

#[derive(Serialize)]
pub struct Report {
    clients: usize,
    seconds: f64,
    pub(super) batches: u64,
    wrong: u64,
    batches_per_second: f64,
    bytes_per_second: f64,
    per_batch: Means,
    latency_ms: Option<Percentiles>,
    retries: BTreeMap<&'static str, u64>,
    servers: Vec<Server>,
    digests: BTreeMap<u64, String>,
    request: Request,
    /// Why the run counts as failed.
    pub error: Option<String>,
}

#[derive(Serialize)]
struct Means {
    bytes: f64,
    nodes: f64,
    edges: f64,
    queue_ms: f64,
    sample_ms: f64,
    gather_ms: f64,
    client_cpu_ms: f64,
}

#[derive(Serialize)]
struct Server {
    uri: String,
    batches: u64,
    health_checks: u64,
    not_serving: u64,
    unanswered: u64,
    health_ms: Option<Percentiles>,
}

impl Report {
    pub(super) fn new(run: &Run, cpu_seconds: f64, error: Option<String>) -> Self {
        let (tally, seconds) = (run.tally(), run.started.elapsed().as_secs_f64());
        let (batches, wrong) = (tally.latencies.count(), tally.wrong);
        let mean = |total: f64| total / batches.max(1) as f64;
        let [queue_ms, sample_ms, gather_ms] = tally.stages.map(|seconds| mean(seconds * 1e3));
        let servers =
            (run.servers.locations.iter().zip(&tally.replicas)).map(|(location, counts)| Server {
                uri: location.to_string(),
                batches: counts.batches,
                health_checks: counts.answers.count() + counts.unanswered,
                not_serving: counts.not_serving,
                unanswered: counts.unanswered,
                health_ms: counts.answers.percentiles(),
            });
        let remedy = "run `hopfeed verify` on each replica's store";
        let differing =
            (wrong > 0).then(|| format!("{wrong} of {batches} batches were wrong; {remedy}"));
        Self {
            clients: run.load.clients,
            seconds,
            batches,
            wrong,
            batches_per_second: batches as f64 / seconds,
            bytes_per_second: tally.bytes as f64 / seconds,
            per_batch: Means {
                bytes: mean(tally.bytes as f64),
                nodes: mean(tally.nodes as f64),
                edges: mean(tally.edges as f64),
                queue_ms,
                sample_ms,
                gather_ms,
                client_cpu_ms: mean(cpu_seconds * 1e3),
            },
            latency_ms: tally.latencies.percentiles(),
            retries: tally.retries.clone(),
            servers: servers.collect(),
            digests: (tally.digests.iter())
                .map(|(&batch, digest)| (batch, format!("{digest:016x}")))
                .collect(),
            request: run.workload.request.clone(),
            error: error.or(differing),
        }
    }

    pub fn print(&self, out: &mut impl Write, with_digests: bool) -> io::Result<()> {
        let size = |bytes: f64| ByteSize(bytes as u64).display().si();
        let spread =
            |of: &Option<Percentiles>| of.as_ref().map_or("none".into(), Percentiles::to_string);
        let mut line = |label: &str, text: String| writeln!(out, "{label:<12}{text}");
        let Self {
            clients,
            seconds,
            batches,
            wrong,
            ..
        } = self;
        let Means {
            bytes,
            nodes,
            edges,
            queue_ms,
            sample_ms,
            gather_ms,
            client_cpu_ms,
        } = self.per_batch;

        line("graph", self.subject())?;
        line(
            "batches",
            format!("{batches} in {seconds:.1} s, {wrong} wrong"),
        )?;
        let (rate, flow) = (self.batches_per_second, size(self.bytes_per_second));
        line("rate", format!("{rate:.1} batches/s, {flow}/s"))?;
        line(
            "a batch",
            format!("{}, {nodes:.0} nodes, {edges:.0} edges", size(bytes)),
        )?;
        line("latency", spread(&self.latency_ms))?;
        line(
            "stages",
            format!("queue {queue_ms:.2}, sample {sample_ms:.2}, gather {gather_ms:.2} ms a batch"),
        )?;
        line(
            "clients",
            format!("{clients}, using {client_cpu_ms:.2} ms of CPU a batch"),
        )?;
        let retries: Vec<String> = (self.retries.iter())
            .map(|(cause, count)| format!("{count} {cause:?}").to_lowercase())
            .collect();
        line(
            "retries",
            if retries.is_empty() {
                "none".into()
            } else {
                retries.join(", ")
            },
        )?;
        for server in &self.servers {
            let Server {
                uri,
                batches,
                health_checks,
                not_serving,
                unanswered,
                health_ms,
            } = server;
            line("server", format!("{uri}, {batches} batches"))?;
            line("  health", spread(health_ms))?;
            line(
                "  checks",
                format!("{health_checks}, {not_serving} not serving, {unanswered} unanswered"),
            )?;
        }
        for (batch, digest) in self.digests.iter().filter(|_| with_digests) {
            line("digest", format!("{batch} {digest}"))?;
        }
        Ok(())
    }

    /// Says which seeds were chosen, since the defaults depend on the graph.
    fn subject(&self) -> String {
        let graph = self.request.graph.escape_debug();
        let Some(Kind::Sample(sample)) = &self.request.kind else {
            return graph.to_string();
        };
        match &sample.seeds {
            Some(seeds) if !seeds.node_type.is_empty() && seeds.ids.is_empty() => format!(
                "{graph}, {} seeds of {}/{}, fan-out {:?}",
                seeds.batch_size,
                seeds.node_type,
                if seeds.all { "*" } else { &seeds.split },
                sample.fanout
            ),
            _ => graph.to_string(),
        }
    }
}
