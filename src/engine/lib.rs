//! Plans requests, samples batches and gathers their rows, for a server or in a trainer's process.
//!
//! A request is validated once, by `plan`, into a job. The `pipeline` gives the job memory and a
//! worker, and hands the result to a [`pipeline::BatchSink`].

mod actions;
pub mod catalog;
pub mod communities;
mod damage;
pub mod derive;
mod error;
pub mod gather;
pub mod index;
pub mod machine;
pub mod metrics;
pub mod pipeline;
pub mod plan;
pub mod sample;
mod service;
pub mod source;
mod versions;

pub use actions::{describe, describe_manifest, tables::PlannedWrite};
pub use catalog::Catalog;
pub use damage::require_whole;
pub use error::{Quoted, RequestError};
pub use service::Engine;
pub use source::{Graph, GraphSource};
pub use versions::{Origin, OriginError, Paged, Pin, VersionId, Versions};
