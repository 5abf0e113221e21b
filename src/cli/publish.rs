//! `hopfeed publish`, with which `hopfeed.build` puts a store in place once its text is embedded.

use std::path::PathBuf;

use hopfeed_build as build;

use super::Outcome;
use super::build_flags::Resources;

#[derive(Debug, clap::Args)]
#[command(hide = true)]
pub struct Publish {
    store: PathBuf,
    /// The finished store's folder, which is used up; without it, the place is only checked
    #[arg(long)]
    finished: Option<PathBuf>,
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    resources: Resources,
}

impl Publish {
    pub fn run(self) -> Outcome {
        let options = self.resources.options(self.overwrite);
        match &self.finished {
            Some(finished) => _ = build::publish(finished, &self.store, &options)?,
            None => build::check_place(&self.store, &options)?,
        }
        Ok(())
    }
}
