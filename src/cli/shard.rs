//! `hopfeed shard`.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use rayon::prelude::*;

use super::Outcome;
use crate::store::manifest::{FileEntry, MANIFEST_FILE, Manifest};
use crate::store::shards::{self, Topology};
use crate::store::verify_files;

/// List or copy the files of a store that one shard needs
#[derive(Debug, clap::Args)]
pub struct Shard {
    store: PathBuf,
    /// Counted from 0
    #[arg(long, value_name = "I")]
    shard: usize,
    /// How many there are
    #[arg(long, value_name = "N")]
    shards: usize,
    /// Also the edges of all other shards, so that this one samples without asking them
    #[arg(long)]
    topology: bool,
    /// Copy the files into this folder, apart from those that it has already
    #[arg(long, value_name = "FOLDER")]
    to: Option<PathBuf>,
}

impl Shard {
    pub fn run(self) -> Outcome {
        let shard = shards::Shard {
            index: self.shard,
            count: self.shards,
        };
        let topology = if self.topology {
            Topology::Whole
        } else {
            Topology::Own
        };
        let manifest = Manifest::read(&self.store)?;
        let files = shard.files(&manifest, topology)?;
        let Some(to) = &self.to else {
            let mut out = io::stdout().lock();
            let mut paths = files.iter().map(|file| &*file.path).chain([MANIFEST_FILE]);
            return Ok(paths.try_for_each(|path| writeln!(out, "{path}"))?);
        };

        require_same_store(to, &manifest)?;
        let is_lacking = |file: &&FileEntry| verify_files(to, &[file]).is_err();
        let lacking: Vec<&FileEntry> = files.par_iter().copied().filter(is_lacking).collect();
        lacking
            .par_iter()
            .try_for_each(|file| -> Result<(), String> {
                // This also refuses a path that leaves the store.
                verify_files(&self.store, &[file]).map_err(|error| error.to_string())?;
                copy(&self.store, to, &file.path)
            })?;
        copy(&self.store, to, MANIFEST_FILE)?;
        let size = |files: &[&FileEntry]| ByteSize(files.iter().map(|file| file.bytes).sum());
        println!(
            "{to:?} holds {shard}: {}, of which {} were copied",
            size(&files),
            size(&lacking)
        );
        Ok(())
    }
}

/// A folder takes a later state of its own store, but no file of it is ever replaced by another.
fn require_same_store(folder: &Path, manifest: &Manifest) -> Outcome {
    if !folder.join(MANIFEST_FILE).exists() {
        return Ok(());
    }
    let earlier = Manifest::read(folder)?;
    let kept: HashSet<_> = manifest
        .files()
        .map(|of| (&of.path, &of.checksum))
        .collect();
    match earlier
        .files()
        .all(|file| kept.contains(&(&file.path, &file.checksum)))
    {
        true => Ok(()),
        false => Err(format!(
            "{folder:?} holds another store; delete it, or choose another folder"
        )
        .into()),
    }
}

/// The file appears whole or not at all, so a server that has the earlier one mapped is unharmed.
fn copy(from: &Path, to: &Path, path: &str) -> Result<(), String> {
    let target = to.join(path);
    let folder = target.parent().unwrap_or(to);
    let copying = || -> io::Result<()> {
        let partial = to.join(format!("{path}.partial"));
        fs::create_dir_all(folder)?;
        let mut file = File::create(&partial)?;
        io::copy(&mut File::open(from.join(path))?, &mut file)?;
        file.sync_all()?;
        fs::rename(partial, &target)?;
        File::open(folder)?.sync_all()
    };
    copying().map_err(|cause| format!("cannot copy {:?} to {target:?}: {cause}", from.join(path)))
}
