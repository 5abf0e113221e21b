//! A load generator that checks what it gets. `docs/sizing.md` describes it.

mod clients;
mod digest;
mod frames;
mod probes;
mod report;
mod workload;

use std::error::Error;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use nix::sys::resource::{UsageWho, getrusage};
use tokio::runtime;
use tokio::sync::oneshot;

use clients::Client;
pub use report::Report;
use report::Tally;
use workload::Workload;
pub use workload::{Shape, Wanted};

use crate::client::Remote;
use crate::metrics;

pub struct Load {
    pub clients: usize,
    pub duration: Duration,
    /// How many different ones.
    pub batches: u64,
    /// For one batch, with its retries.
    pub timeout: Duration,
}

struct Replica {
    remote: Remote,
    /// As its last health check found.
    is_serving: AtomicBool,
    calls: AtomicUsize,
}

/// What the clients and the health checks share.
struct Run {
    replicas: Vec<Replica>,
    workload: Workload,
    load: Load,
    started: Instant,
    batches_started: AtomicU64,
    tally: Mutex<Tally>,
}

impl Run {
    fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().expect("counting does not panic")
    }
}

/// An error is returned only before the first batch. A later one is in the report.
pub fn run(
    remotes: Vec<Remote>,
    graph: Option<String>,
    wanted: Wanted,
    load: Load,
) -> Result<Report, Box<dyn Error>> {
    let runtime = runtime::Builder::new_multi_thread().enable_all().build()?;
    let workload = runtime.block_on(Workload::prepare(&remotes, graph, wanted, load.timeout))?;
    let replica = |remote| Replica {
        remote,
        is_serving: true.into(),
        calls: 0.into(),
    };
    let run = Arc::new(Run {
        tally: Mutex::new(Tally::new(remotes.len())),
        replicas: remotes.into_iter().map(replica).collect(),
        workload,
        load,
        started: Instant::now(),
        batches_started: 0.into(),
    });

    // On the clients' threads, a health check would wait behind their digests.
    let probe_runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let (stop, stopped) = oneshot::channel::<()>();
    let cpu_before = cpu_seconds()?;
    let outcome = thread::scope(|scope| {
        scope.spawn(|| {
            probe_runtime.block_on(async {
                tokio::select! {
                    () = probes::watch(&run) => {}
                    _ = stopped => {}
                }
            })
        });
        let _stop = stop;
        runtime.block_on(drive(&run))
    });
    match Report::new(&run, cpu_seconds()? - cpu_before, outcome.err()) {
        Report {
            batches: 0,
            error: Some(error),
            ..
        } => Err(error.into()),
        report => Ok(report),
    }
}

async fn drive(run: &Arc<Run>) -> Result<(), String> {
    let clients = (0..run.load.clients).map(|number| async move {
        let client = tokio::spawn(Client::new(run.clone(), number).work());
        client.await.map_err(|panic| panic.to_string())?
    });
    tokio::select! {
        ended = try_join_all(clients) => ended.map(drop),
        Ok(()) = tokio::signal::ctrl_c() => Ok(()),
    }
}

fn cpu_seconds() -> nix::Result<f64> {
    getrusage(UsageWho::RUSAGE_SELF).map(|usage| metrics::cpu_seconds(&usage))
}
