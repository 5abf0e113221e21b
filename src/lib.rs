//! hopfeed samples neighbourhoods of a memory-mapped graph and streams them over Arrow Flight.
//!
//! Each module uses only those listed after it: [`cli`], `bench`, [`server`], [`cluster`],
//! `client`, [`flight`], [`pipeline`], [`metrics`], [`gather`], [`build`], [`sample`], [`index`],
//! [`store`]. Everything from [`gather`] on is synchronous. `docs/architecture.md` follows a request
//! through them.

#![deny(unsafe_code)]

#[cfg(not(all(target_endian = "little", target_pointer_width = "64")))]
compile_error!("stores are mapped as they lie on disk, which needs a 64-bit little-endian machine");

mod bench;
pub mod build;
pub mod cli;
mod client;
pub mod cluster;
pub mod flight;
pub mod gather;
pub mod index;
pub mod metrics;
pub mod pipeline;
pub mod sample;
pub mod server;
pub mod store;
