//! `hopfeed migrate`.

use std::path::PathBuf;

use hopfeed_build as build;

use super::Outcome;
use super::build_flags::{Resources, report};

/// Bring a store that an earlier release wrote to the current format, in place
///
/// Edge ids become positions in edge_index, and where that changes them the old ones are kept as
/// the edge column old_id. If it is stopped the store stays as it was, and the same command goes on.
#[derive(Debug, clap::Args)]
pub struct Migrate {
    /// The store's folder
    store: PathBuf,
    #[command(flatten)]
    resources: Resources,
}

impl Migrate {
    pub fn run(self) -> Outcome {
        let options = self.resources.options(false);
        report(&self.store, || build::migrate(&self.store, &options))
    }
}
