//! One test program, because each takes long to link.

mod bad_requests;
mod command_line;
mod damaged_stores;
mod graphs;
mod input_files;
mod large_offsets;
mod protocol;
mod sampling;
mod serving;
mod uniformity;
mod verifier;
