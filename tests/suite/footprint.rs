//! What a job really allocates, against what it claims from `--memory`.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hopfeed_engine::Catalog;
use hopfeed_engine::pipeline::{Job, Pipeline};
use hopfeed_engine::plan::plan_request;
use hopfeed_engine::sample::Limits;
use hopfeed_store::Dtype;
use serde_json::json;

use crate::combinations::random_request;
use crate::extras::add_extras;
use crate::graphs::{self, Random};
use crate::saved::Array;
use crate::serving::settings;

/// Scratch space of one task, which does not grow with the batch.
const FIXED_BYTES: i64 = 300_000;

thread_local! {
    /// Bytes now, and at most.
    static HELD: Cell<(i64, i64)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(bytes: i64) {
    let (now, most) = HELD.get();
    HELD.set((now + bytes, most.max(now + bytes)));
}

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as i64);
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as i64);
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as i64 - layout.size() as i64);
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as i64));
        unsafe { System.dealloc(block, layout) }
    }
}

fn plan(catalog: &Catalog, pipeline: &Pipeline, ticket: &str) -> Job {
    let request = serde_json::from_str(ticket).unwrap();
    plan_request(catalog, pipeline.state(), &request).unwrap()
}

/// The bytes that it took and that it claimed: at most, and for its reply.
fn taken_and_claimed(job: &Job) -> [(i64, i64); 2] {
    let [claimed, scratch] = [0; 2].map(AtomicU64::new);
    let limits = Limits {
        reserve: &|bytes| {
            claimed.fetch_max(bytes, Relaxed);
            Ok(())
        },
        reserve_scratch: &|bytes| {
            scratch.fetch_max(bytes, Relaxed);
            Ok(())
        },
        ..Limits::unlimited()
    };
    HELD.set((0, 0));
    let reply = job.run(limits, &Default::default()).unwrap();
    let (kept, most) = HELD.get();
    let claimed = job.least_bytes() + claimed.into_inner() + scratch.into_inner();
    [(most, claimed as i64), (kept, reply.list_bytes() as i64)]
}

#[test]
fn a_draw_at_a_hub_takes_no_more_than_it_claims() {
    let pipeline = Pipeline::new(settings(1, 1 << 16)).unwrap();
    let one_thread = rayon::ThreadPoolBuilder::new()
        .num_threads(1)
        .build()
        .unwrap();
    let mut graph = graphs::star(200_000);
    // One heavy edge makes nearly every try fail, so that all weights are read.
    let weights = Vec::from_iter((0..200_000).map(|edge| if edge == 0 { 1e9f32 } else { 1.0 }));
    let weights = Array::new(Dtype::Float32, &[200_000], &weights);
    graph.edge_types[0].columns.push(("skewed".into(), weights));
    let catalog = Catalog::of([("g", graph.to_store(1))]);
    for (method, weight, is_large) in [
        ("NEIGHBOR", "skewed", true),
        ("LABOR", "skewed", false),
        ("LABOR", "", false),
    ] {
        let rules = json!({"": {"weight": weight}});
        let sample =
            json!({"seeds": {"ids": [0]}, "fanout": [9], "method": method, "edge_rules": rules});
        let ticket = json!({"sample": sample}).to_string();
        let job = plan(&catalog, &pipeline, &ticket);
        let [(taken, claimed), _] = one_thread.install(|| taken_and_claimed(&job));
        assert!(
            taken <= claimed + FIXED_BYTES,
            "{taken} > {claimed}: {ticket}"
        );
        assert_eq!(taken > FIXED_BYTES, is_large, "{taken}: {ticket}");
    }
}

#[test]
fn a_job_takes_no_more_than_it_claims() {
    let pipeline = Pipeline::new(settings(1, 1 << 16)).unwrap();
    let one_thread = rayon::ThreadPoolBuilder::new()
        .num_threads(1)
        .build()
        .unwrap();
    let (mut large, mut excesses) = (0, Vec::new());
    for case in 0..6 {
        let random = &mut Random::new(case);
        let mut graph = graphs::random_of_sizes(random, &[3_000, 200_000], &[150_000]);
        // Without hubs, which would make these requests slow.
        for edges in &mut graph.edge_types {
            for (ends, of) in [
                (&mut edges.sources, edges.source_type),
                (&mut edges.targets, edges.target_type),
            ] {
                ends.fill_with(|| random.below(graph.node_types[of].count.into()) as u32);
            }
        }
        graphs::add_reverse(&mut graph, random);
        let graph = graphs::with_rule_columns(graph, random);
        let catalog = Catalog::of([("g", graph.to_store(1))]);
        let rows = json!({"start": 0, "stop": 100_000});
        let sample =
            json!({"seeds": {"node_type": "n0", "ids": [0, 1], "batch_size": 2}, "fanout": [5, 5]});
        let mut tickets = vec![
            json!({"read": {"edge_index": graph.to_store(1).edge_types[0].name, "range": rows}}),
            json!({"hottest": {"sample": sample, "row_bytes": {"n0": 1}, "budget": 1_000_000}}),
        ];
        for _ in 0..25 {
            let mut request = random_request(&graph, random);
            if request.seeds.len() > 100 {
                (request.fanouts.iter_mut()).for_each(|hops| hops.push(random.choose(&[3, 10])));
            }
            if tickets.len() % 3 == 0 {
                add_extras(
                    &mut request,
                    &graph,
                    &[],
                    &mut Random::new(tickets.len() as u64),
                );
            }
            tickets.push(request.ticket(&graph));
        }
        for ticket in tickets.iter().map(ToString::to_string) {
            let job = plan(&catalog, &pipeline, &ticket);
            for (taken, claimed) in one_thread.install(|| taken_and_claimed(&job)) {
                large += u32::from(taken > 3 * FIXED_BYTES);
                if taken > claimed + FIXED_BYTES {
                    let options = ticket.replace(
                        |letter: char| letter.is_numeric() || ",.-\"".contains(letter),
                        "",
                    );
                    excesses.push(format!("{taken} > {claimed}: {options:.2000}"));
                }
            }
        }
    }
    assert!(excesses.is_empty(), "{}", excesses.join("\n"));
    assert!(large > 30, "{large}");
}
