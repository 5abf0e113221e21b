//! One test program, because each takes long to link.

mod bad_requests;
mod building;
mod combinations;
mod command_line;
mod damaged_stores;
mod faults;
mod graphs;
#[path = "../fuzz/harness.rs"]
mod harness;
mod indexes;
mod input_files;
mod large_offsets;
mod links;
mod parsers;
mod protocol;
mod sampling;
mod saved;
mod serving;
mod specs;
mod transfer;
mod uniformity;
mod verifier;
mod weights;
