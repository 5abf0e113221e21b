//! A load generator that checks what it gets. `docs/sizing.md` describes it.

mod clients;
mod digest;
mod latencies;
mod probes;
mod report;
mod workload;

use std::error::Error;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use hopfeed_client::{Access, Client, Endpoint, Location, Settings};
use hopfeed_engine::metrics;
use nix::sys::resource::{UsageWho, getrusage};
pub use report::Report;
use report::Tally;
use tokio::runtime;
use tokio::sync::oneshot;
use workload::Workload;
pub use workload::{Shape, Wanted};

pub struct Load {
    pub clients: usize,
    pub duration: Duration,
    /// How many different ones.
    pub batches: u64,
}

pub struct Servers {
    pub locations: Vec<Location>,
    pub access: Access,
    pub settings: Settings,
}

impl Servers {
    /// Each has a share of a server of its own, and starts with another server.
    fn client(&self, number: usize) -> Client {
        let client_name = format!("{}-{number}", self.settings.client_name);
        let (mut locations, settings) = (self.locations.clone(), self.settings.clone());
        locations.rotate_left(number % self.locations.len());
        Client::remote(
            locations,
            self.access.clone(),
            Settings {
                client_name,
                ..settings
            },
        )
    }

    fn endpoint(&self, index: usize) -> Endpoint {
        Endpoint::new(
            self.locations[index].clone(),
            self.access.clone().into(),
            self.settings.clone(),
        )
    }
}

/// What the clients and the health checks share.
struct Run {
    servers: Servers,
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
    servers: Servers,
    graph: Option<String>,
    wanted: Wanted,
    load: Load,
) -> Result<Report, Box<dyn Error>> {
    let runtime = runtime::Builder::new_multi_thread().enable_all().build()?;
    let workload = runtime.block_on(Workload::prepare(&servers, graph, wanted))?;
    let run = Arc::new(Run {
        tally: Mutex::new(Tally::new(servers.locations.len())),
        servers,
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
        let client = tokio::spawn(clients::work(run.clone(), number));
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
