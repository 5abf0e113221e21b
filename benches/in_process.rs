//! Times the server's own work with no socket: the sampler alone, and sampling with gathering.
//!
//! Usage: `in_process STORE THREADS BATCHES SAMPLE_JSON`. The `SampleRequest` runs one batch at a
//! time, each in another epoch. Prints means for a batch as JSON, and the time of the first plan,
//! which builds the indexes.

use std::error::Error;
use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hopfeed::internals::{Allowance, Catalog, ChunkSize, Job, Pipeline, Settings, Store, plan};
use serde_json::{Value, json};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const WARM_UP: u32 = 5;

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
    let store = Arc::new(Store::open(store.as_ref())?);
    let catalog = Catalog([("graph".into(), store)].into());
    let pipeline = Pipeline::new(settings)?;
    let mut epoch = 0;
    let mut next_job = || {
        epoch += 1;
        sample["epoch"] = epoch.into();
        let ticket = json!({"sample": sample}).to_string();
        plan(&catalog, pipeline.holdings(), ticket.as_bytes())
    };
    let started = Instant::now();
    next_job()?;
    let prepare_ms = started.elapsed().as_secs_f64() * 1e3;
    let mut mean_ms = |run: &mut dyn FnMut(Job) -> Result<(), Box<dyn Error>>| {
        let mut total = Duration::ZERO;
        for batch in 0..WARM_UP + batches {
            let started = Instant::now();
            run(next_job()?)?;
            if batch >= WARM_UP {
                total += started.elapsed();
            }
        }
        Ok::<_, Box<dyn Error>>((total / batches).as_secs_f64() * 1e3)
    };

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()?;
    let account = pipeline.open("benchmark")?;
    let (mut nodes, mut edges) = (0, 0);
    let total = |counts: &[Vec<u32>]| counts.iter().flatten().map(|&n| u64::from(n)).sum::<u64>();
    let sample_ms = mean_ms(&mut |job| {
        let sampling =
            pipeline.compute(move || job.run(Allowance::unlimited(), &Default::default()));
        let reply = runtime.block_on(sampling)??;
        nodes += total(&reply.nodes_per_hop);
        edges += total(&reply.edges_per_hop);
        Ok(())
    })?;
    let sample_and_gather_ms = mean_ms(&mut |job| {
        runtime.block_on(async {
            let mut delivery = pipeline.start(job, &account, ChunkSize::Usual).await?;
            while !delivery.is_finished() {
                black_box(delivery.next_chunk().await?);
            }
            Ok(())
        })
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
