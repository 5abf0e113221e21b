//! `hopfeed verify`.

use std::io::{self, Write};
use std::path::PathBuf;

use hopfeed_store as store;
use hopfeed_store::Shard;
use hopfeed_store::manifest::Manifest;

use super::Outcome;

/// Read a whole store and check its checksums, structure and digests
#[derive(Debug, clap::Args)]
pub struct Verify {
    store: PathBuf,
    /// Check only the checksums of this shard's files
    #[arg(long, value_name = "I", requires = "shards")]
    shard: Option<usize>,
    /// How many shards there are
    #[arg(long, value_name = "N", requires = "shard")]
    shards: Option<usize>,
}

impl Verify {
    pub fn run(self) -> Outcome {
        if let Some((index, count)) = self.shard.zip(self.shards) {
            return self.verify_shard(Shard { index, count });
        }
        let store = store::verify(&self.store)?;
        let (files, bytes) = (store.manifest.files().count(), store.bytes());
        writeln!(
            io::stdout(),
            "{:?} is whole: {files} files, {bytes} bytes",
            self.store
        )?;
        Ok(())
    }

    fn verify_shard(&self, shard: Shard) -> Outcome {
        let manifest = Manifest::read(&self.store)?;
        let files = shard.files(&manifest, shard.topology_in(&self.store)?)?;
        (store::verify_files(&self.store, &files))
            .map_err(|error| shard.explain(error, manifest.num_partitions))?;
        let (count, bytes) = (
            files.len(),
            files.iter().map(|file| file.bytes).sum::<u64>(),
        );
        writeln!(
            io::stdout(),
            "{:?} holds all of {shard}: {count} files, {bytes} bytes",
            self.store
        )?;
        Ok(())
    }
}
