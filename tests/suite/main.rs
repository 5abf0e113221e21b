//! One test program, because each takes long to link.

mod access;
mod bad_requests;
mod bench;
mod budget;
mod building;
mod changed_files;
mod client;
mod client_faults;
mod combinations;
mod command_line;
mod damaged_stores;
mod delegating;
mod edge_ids;
mod encoding;
mod extras;
mod fairness;
mod faults;
mod footprint;
mod frozen;
mod graphs;
mod groups;
#[path = "../fuzz/harness.rs"]
mod harness;
mod huge_builds;
mod indexes;
mod input_files;
mod input_values;
mod kernels;
mod large_offsets;
#[path = "../../src/bench/latencies.rs"]
mod latencies;
mod links;
mod machine;
mod numbers;
mod operating;
mod overload;
mod parsers;
mod process_memory;
mod protocol;
mod running;
mod sampling;
mod saved;
mod serving;
mod shard_processes;
mod shard_replicas;
mod shards;
mod specs;
mod splits;
mod table_shapes;
mod tables;
#[path = "../fuzz/tickets.rs"]
mod tickets;
mod transfer;
mod uniformity;
mod verifier;
mod weights;
