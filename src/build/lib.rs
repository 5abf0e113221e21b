//! Makes stores of any size in bounded memory.
//!
//! Each module uses only those listed after it: `run` runs the `stages` that a `plan` lays out from
//! a [`spec`] and the inferred schema of its `input`, as tasks of `work`. On another machine,
//! `assignment` runs a few of those tasks. `remote` stands between `run` and object storage.
//! `change` makes the later versions of a store from the same parts.

mod assignment;
mod change;
mod demo;
mod error;
mod import;
mod init;
mod input;
mod plan;
mod remote;
mod run;
mod stages;
mod work;

pub use assignment::{read_assigned_spec, run_assignment};
pub use change::{
    Append, Appended, GivenColumn, GivenTable, append, compact, read_manifest, remove,
};
pub use demo::demo_store;
pub use error::BuildError;
use error::Result;
pub use hopfeed_schema::spec;
pub use import::import;
pub use init::draft_spec;
pub use plan::MAX_PARTITIONS;
pub use run::{Options, Workers, add, build, check_place, migrate, publish, read_spec};
pub use work::{Fault, Report, Round, group_tasks};
