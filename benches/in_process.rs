//! Times the server's own work with no socket: the sampler alone, and sampling with gathering.
//!
//! Usage: `in_process STORE BATCH_SIZE THREADS BATCHES`. Requests run one at a time, on the
//! `train_mask` split at fan-out 15/10/5. Prints the mean milliseconds a batch as JSON.

use std::error::Error;
use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use hopfeed::flight::{Catalog, plan};
use hopfeed::pipeline::{Job, Pipeline, Settings};
use hopfeed::sample::Sampler;
use hopfeed::store::Store;
use serde_json::json;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const WARM_UP: u32 = 5;

fn main() -> Result<(), Box<dyn Error>> {
    // `cargo bench` adds a flag of its own.
    let arguments: Vec<String> = std::env::args().filter(|word| word != "--bench").collect();
    let [_, store, batch_size, threads, batches] = &arguments[..] else {
        return Err("usage: in_process STORE BATCH_SIZE THREADS BATCHES".into());
    };
    let (batch_size, batches): (u64, u32) = (batch_size.parse()?, batches.parse()?);
    let settings = Settings {
        threads: threads.parse()?,
        ..Settings::default()
    };
    let store = Arc::new(Store::open(store.as_ref())?);
    let catalog = Catalog([("graph".into(), store)].into());
    let mut epoch = 0;
    let mut next_job = || {
        epoch += 1;
        let seeds = json!({"split": "train_mask", "batch_size": batch_size, "shuffle": true});
        let request = json!({"sample": {"seeds": seeds, "fanout": [15, 10, 5], "epoch": epoch}});
        plan(&catalog, request.to_string().as_bytes())
    };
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

    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let pipeline = Pipeline::new(settings)?;
    let sampler = Arc::new(Sampler::new(settings.max_batch_edges));
    let sample_ms = mean_ms(&mut |job| {
        let sampler = sampler.clone();
        let sampling = pipeline.compute(move || job.run(&sampler, &AtomicBool::new(false)));
        black_box(runtime.block_on(sampling)??);
        Ok(())
    })?;
    let sample_and_gather_ms = mean_ms(&mut |job| {
        runtime.block_on(async {
            let mut delivery = pipeline.start(job).await?;
            while !delivery.is_finished() {
                black_box(delivery.next_chunk().await?);
            }
            Ok(())
        })
    })?;
    println!(
        "{}",
        json!({"sample_ms": sample_ms, "sample_and_gather_ms": sample_and_gather_ms})
    );
    Ok(())
}
