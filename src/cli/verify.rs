//! `hopfeed verify`.

use std::path::PathBuf;

use super::Outcome;
use crate::store;

/// Read a whole store and check its checksums, structure and digests
#[derive(Debug, clap::Args)]
pub struct Verify {
    store: PathBuf,
}

impl Verify {
    pub fn run(self) -> Outcome {
        let store = store::verify(&self.store)?;
        let (files, bytes) = (store.manifest.files().count(), store.bytes());
        println!("{:?} is whole: {files} files, {bytes} bytes", self.store);
        Ok(())
    }
}
