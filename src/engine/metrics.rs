//! What a server counts. `docs/monitoring.md` says what each series means.
//!
//! Label values come from fixed lists and the graphs' names, never from a request.

use std::sync::Arc;
use std::time::Duration;

use hopfeed_proto::Reason;
use hopfeed_store::locked;
use nix::sys::resource::{Usage, UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use prometheus::core::Collector;
use prometheus::{
    Counter, CounterVec, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts,
    Registry, TextEncoder, exponential_buckets,
};

#[derive(Debug)]
pub struct Metrics {
    pub batches: IntCounterVec,
    pub nodes: IntCounterVec,
    pub edges: IntCounterVec,
    pub sent_bytes: IntCounterVec,
    pub batch_seconds: Histogram,
    pub calls: IntCounterVec,
    pub errors: IntCounterVec,
    pub serving: IntGauge,
    pub connections: IntGauge,
    pub calls_in_flight: IntGauge,
    pub queue_length: IntGauge,
    pub memory_used: IntGauge,
    pub memory_limit: IntGauge,
    pub index_memory: IntGauge,
    pub tables: IntGauge,
    pub table_memory: IntGauge,
    pub scratch: IntGauge,
    pub threads: IntGauge,
    pub peer_calls: IntCounterVec,
    pub peer_bytes: IntCounterVec,
    pub peer_retries: IntCounter,
    pub peers_down: IntGauge,
    pub peer_replicas_down: IntGauge,
    pub peer_memory: IntGauge,
    pub hot_rows: IntGauge,
    stage_seconds: CounterVec,
    unavailable: IntCounterVec,
    major_page_faults: IntCounter,
    cpu_seconds: Counter,
    registry: std::sync::Mutex<Registry>,
}

/// Why a call should be made again, later or elsewhere.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Unavailable {
    #[error("overloaded: {0}; ask again later")]
    Overloaded(&'static str),

    #[error("stalled: the call made no progress for the server's --stall-timeout; ask again")]
    Stalled,

    #[error("draining: the server is shutting down; ask another")]
    Draining,

    #[error("starting: the server is opening its stores or greeting its peers; ask again later")]
    Starting,

    /// The text names the shard.
    #[error("peer: {0}")]
    Peer(Arc<str>),

    /// The text says what the task did.
    #[error("broken: the task of {0} has died; ask another server, and restart this one")]
    Broken(&'static str),

    /// The text names the file and the cause.
    #[error("{0}")]
    Damaged(Arc<str>),
}

impl Unavailable {
    pub fn reason(&self) -> Reason {
        match self {
            Self::Overloaded(_) => Reason::Overloaded,
            Self::Stalled => Reason::Stalled,
            Self::Draining => Reason::Draining,
            Self::Starting => Reason::Starting,
            Self::Peer(_) => Reason::PeerDown,
            Self::Broken(_) => Reason::Broken,
            Self::Damaged(_) => Reason::Damaged,
        }
    }
}

pub const PEER_CALL_KINDS: [&str; 3] = ["rows", "picks", "other"];
const REASONS: [&str; 7] = [
    "overloaded",
    "stalled",
    "draining",
    "starting",
    "peer",
    "broken",
    "damaged",
];
const STAGES: [&str; 4] = ["queue", "sample", "gather", "send"];

impl Default for Metrics {
    fn default() -> Self {
        fn added<C: Collector + Clone + 'static>(to: &Registry, made: prometheus::Result<C>) -> C {
            let collector = made.expect("the name is valid");
            (to.register(Box::new(collector.clone()))).expect("the name is new");
            collector
        }
        let registry = Registry::new();
        let named = |name: &str, help: &str| Opts::new(name, help).namespace("hopfeed");
        let gauge = |name, help| added(&registry, IntGauge::with_opts(named(name, help)));
        let by =
            |label, name, help| added(&registry, IntCounterVec::new(named(name, help), &[label]));

        let build =
            named("build_info", "Always 1").const_label("version", env!("CARGO_PKG_VERSION"));
        added(&registry, IntGauge::with_opts(build)).set(1);
        let stages = named("stage_seconds_total", "Time of finished replies, by stage");
        let faults = named("major_page_faults_total", "Page faults that read the disk");
        let retries = named("peer_retries_total", "Calls made again at another replica");
        let cpu = named("cpu_seconds_total", "User and system time of the process");
        let batch = HistogramOpts::from(named("batch_seconds", "From the queue to the last chunk"))
            .buckets(exponential_buckets(0.001, 2.0, 17).expect("they ascend"));
        let metrics = Self {
            batches: by("graph", "batches_total", "Batches sent whole"),
            nodes: by("graph", "nodes_total", "Nodes in those batches"),
            edges: by("graph", "edges_total", "Edges in those batches"),
            sent_bytes: by("graph", "sent_bytes_total", "Bytes of all streams' chunks"),
            calls: by("method", "calls_total", "Calls received"),
            errors: by("code", "errors_total", "Calls that failed, by gRPC status"),
            unavailable: by("reason", "unavailable_total", "Calls told to ask again"),
            serving: gauge("serving", "1 unless starting, draining or without a peer"),
            connections: gauge("connections", "Open TCP connections"),
            calls_in_flight: gauge("calls_in_flight", "Flight calls, queued ones included"),
            queue_length: gauge("queue_length", "Requests that wait for a worker or memory"),
            memory_used: gauge("memory_used_bytes", "Reserved by requests"),
            memory_limit: gauge("memory_limit_bytes", "--memory"),
            index_memory: gauge("index_memory_bytes", "Indexes and supplied columns"),
            tables: gauge("tables", "Writable tables that jobs have open"),
            table_memory: gauge("table_memory_bytes", "Tables in memory"),
            scratch: gauge("scratch_bytes", "Tables and indexes in scratch files"),
            threads: gauge("threads", "--threads"),
            peer_calls: by("kind", "peer_calls_total", "Calls made to other shards"),
            peer_bytes: by(
                "kind",
                "peer_bytes_total",
                "Bytes of those calls, both ways",
            ),
            peer_retries: added(&registry, IntCounter::with_opts(retries)),
            peers_down: gauge("peers_down", "Other shards of which no replica is up"),
            peer_replicas_down: gauge("peer_replicas_down", "Other shards' replicas not up"),
            peer_memory: gauge("peer_memory_bytes", "Reserved by other shards' calls"),
            hot_rows: gauge("hot_row_bytes", "Copies of other shards' rows"),
            batch_seconds: added(&registry, Histogram::with_opts(batch)),
            stage_seconds: added(&registry, CounterVec::new(stages, &["stage"])),
            major_page_faults: added(&registry, IntCounter::with_opts(faults)),
            cpu_seconds: added(&registry, Counter::with_opts(cpu)),
            registry: registry.into(),
        };
        metrics.add_stages([Duration::ZERO; 4]);
        start_at_zero(&metrics.unavailable, REASONS);
        start_at_zero(&metrics.peer_calls, PEER_CALL_KINDS);
        start_at_zero(&metrics.peer_bytes, PEER_CALL_KINDS);
        metrics
    }
}

/// `rate` misses the first increase of a series that did not exist before.
pub fn start_at_zero<'a>(counters: &IntCounterVec, labels: impl IntoIterator<Item = &'a str>) {
    for label in labels {
        counters.with_label_values(&[label]);
    }
}

pub fn cpu_seconds(usage: &Usage) -> f64 {
    (usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6
}

impl Metrics {
    pub fn add_graph(&self, name: &str) {
        for counters in [&self.batches, &self.nodes, &self.edges, &self.sent_bytes] {
            start_at_zero(counters, [name]);
        }
    }

    /// In the order of the stages.
    pub fn add_stages(&self, spent: [Duration; 4]) {
        for (stage, spent) in STAGES.into_iter().zip(spent) {
            (self.stage_seconds.with_label_values(&[stage])).inc_by(spent.as_secs_f64());
        }
    }

    pub fn counted(&self, why: Unavailable) -> Unavailable {
        let reason = match why {
            Unavailable::Overloaded(_) => REASONS[0],
            Unavailable::Stalled => REASONS[1],
            Unavailable::Draining => REASONS[2],
            Unavailable::Starting => REASONS[3],
            Unavailable::Peer(_) => REASONS[4],
            Unavailable::Broken(_) => REASONS[5],
            Unavailable::Damaged(_) => REASONS[6],
        };
        self.unavailable.with_label_values(&[reason]).inc();
        why
    }

    pub fn gather(&self) -> Vec<prometheus::proto::MetricFamily> {
        // Locked, so that two scrapes at once do not both add the difference.
        let registry = locked(&self.registry);
        if let Ok(usage) = getrusage(UsageWho::RUSAGE_SELF) {
            let faults = &self.major_page_faults;
            faults.inc_by((usage.major_page_faults() as u64).saturating_sub(faults.get()));
            (self.cpu_seconds).inc_by((cpu_seconds(&usage) - self.cpu_seconds.get()).max(0.0));
        }
        registry.gather()
    }

    /// In Prometheus's text format.
    pub fn text(&self) -> String {
        (TextEncoder::new().encode_to_string(&self.gather())).expect("no family is empty")
    }
}
