//! The types generated from `proto/`, with their proto3 JSON.

#![allow(clippy::all)]

include!(concat!(env!("OUT_DIR"), "/hopfeed.v1.rs"));
include!(concat!(env!("OUT_DIR"), "/hopfeed.v1.serde.rs"));

/// For reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
