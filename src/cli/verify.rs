//! `hopfeed verify`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use hopfeed_store as store;
use hopfeed_store::manifest::Manifest;
use hopfeed_store::{Shard, Topology};

use super::Outcome;
use super::cache::{CacheFlag, remote_store};

/// Read a whole store and check its checksums, structure and digests
#[derive(Debug, clap::Args)]
pub struct Verify {
    /// The store's folder, or its URL, from which every byte is then downloaded
    store: PathBuf,
    /// Check only the checksums of this shard's files
    #[arg(long, value_name = "I", requires = "shards")]
    shard: Option<usize>,
    /// How many shards there are
    #[arg(long, value_name = "N", requires = "shard")]
    shards: Option<usize>,
    #[command(flatten)]
    cache: CacheFlag,
}

impl Verify {
    pub fn run(self) -> Outcome {
        let shard = (self.shard.zip(self.shards)).map(|(index, count)| Shard { index, count });
        let verify = |folder: &Path| match shard {
            Some(shard) => self.verify_shard(folder, shard),
            None => self.verify_all(folder),
        };
        let Some(remote) = remote_store(&self.store)? else {
            return verify(&self.store);
        };
        let part = (shard.unwrap_or(Shard::ONLY), Topology::Own);
        (self.cache.cache().with_fresh_copy(&remote, part, verify)?)
            .map_err(|error| format!("{:?}: {error}", self.store).into())
    }

    fn verify_all(&self, folder: &Path) -> Outcome {
        let store = store::verify(folder)?;
        let (files, bytes) = (
            store.manifest.all_files().count(),
            store
                .manifest
                .all_files()
                .map(|file| file.bytes)
                .sum::<u64>(),
        );
        writeln!(
            io::stdout(),
            "{:?} is whole: {files} files, {bytes} bytes",
            self.store
        )?;
        Ok(())
    }

    fn verify_shard(&self, folder: &Path, shard: Shard) -> Outcome {
        let manifest = Manifest::read(folder)?;
        let files = shard.files(&manifest, shard.topology_in(folder)?)?;
        (store::verify_files(folder, &files))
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
