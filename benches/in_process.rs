//! Times the engine's own work with no socket: the sampler alone, and sampling with gathering.
//!
//! Usage: `in_process STORE THREADS BATCHES SAMPLE_JSON`. The `SampleRequest` runs one batch at a
//! time, each in another epoch. Prints means for a batch as JSON, and the time of the first plan,
//! which builds the indexes.

#![allow(clippy::print_stdout)]

use std::error::Error;
use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hopfeed_client::{CallOptions, Client, LentBuffers, Route};
use hopfeed_engine::pipeline::{Pipeline, Settings};
use hopfeed_engine::plan::plan_request;
use hopfeed_engine::sample::Limits;
use hopfeed_engine::{Catalog, Engine};
use hopfeed_proto::Request;
use hopfeed_store::Store;
use serde_json::{Value, json};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const WARM_UP: u32 = 5;
const PATIENCE: Duration = Duration::from_secs(600);

fn main() -> Result<(), Box<dyn Error>> {
    // `cargo bench` adds a flag of its own.
    let arguments: Vec<String> = std::env::args().filter(|word| word != "--bench").collect();
    let [_, store, threads, batches, sample] = &arguments[..] else {
        return Err("usage: in_process STORE THREADS BATCHES SAMPLE_JSON".into());
    };
    let (batches, mut sample): (u32, Value) = (batches.parse()?, sample.parse()?);
    let settings = Settings {
        threads: threads.parse()?,
        ..Settings::default()
    };

    let catalog = Arc::new(Catalog::of([("graph", Store::open(store.as_ref())?)]));
    let pipeline = Pipeline::new(settings)?;
    let mut epoch = 0;
    let mut next_request = || {
        epoch += 1;
        sample["epoch"] = epoch.into();
        serde_json::from_value::<Request>(json!({"sample": sample}))
    };
    let plan = |request| plan_request(&catalog, pipeline.state(), &request);
    let started = Instant::now();
    plan(next_request()?)?;
    let prepare_ms = started.elapsed().as_secs_f64() * 1e3;
    let mut mean_ms = |run: &mut dyn FnMut(Request) -> Result<(), Box<dyn Error>>| {
        let mut total = Duration::ZERO;
        for batch in 0..WARM_UP + batches {
            let started = Instant::now();
            run(next_request()?)?;
            if batch >= WARM_UP {
                total += started.elapsed();
            }
        }
        Ok::<_, Box<dyn Error>>((total / batches).as_secs_f64() * 1e3)
    };

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()?;
    let (mut nodes, mut edges) = (0, 0);
    let sample_ms = mean_ms(&mut |request| {
        let job = plan(request)?;
        let sampling = pipeline.compute(move || job.run(Limits::unlimited(), &Default::default()));
        let reply = runtime.block_on(sampling)??;
        nodes += reply.num_nodes;
        edges += reply.num_edges;
        Ok(())
    })?;
    let _entered = runtime.enter();
    let engine = Engine::new(catalog.clone(), pipeline.clone());
    let settings = hopfeed_client::Settings::new(PATIENCE, PATIENCE, "benchmark".into());
    let client = Client::embedded("graph".into(), engine, settings);
    let (route, options) = (Arc::new(Route::default()), CallOptions::default());
    // As in a loader, a batch reuses the memory of the one before.
    route.pool.keep_at_least(1);
    let sample_and_gather_ms = mean_ms(&mut |request| {
        black_box(runtime.block_on(client.get(
            &request,
            &route,
            LentBuffers::default(),
            &options,
        ))?);
        Ok(())
    })?;
    let runs = u64::from(WARM_UP + batches);
    let means = json!({
        "sample_ms": sample_ms,
        "sample_and_gather_ms": sample_and_gather_ms,
        "nodes": nodes / runs,
        "edges": edges / runs,
        "prepare_ms": prepare_ms,
    });
    println!("{means}");
    Ok(())
}
