//! `hopfeed shard`.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::iter::zip;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use hopfeed_store::manifest::{
    ColumnEntry, EdgeTypeEntry, FileEntry, MANIFEST_FILE, Manifest, NodeTypeEntry,
};
use hopfeed_store::{Shard, Topology};
use hopfeed_store::{StoreError, verify_file};
use rayon::prelude::*;

use super::Outcome;

/// List or copy the files of a store that one shard needs
#[derive(Debug, clap::Args)]
pub struct CopyShard {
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

impl CopyShard {
    pub fn run(self) -> Outcome {
        let problem = "`hopfeed shard` works on folders; a shard that is served from a bucket \
                       fetches its own files";
        for path in self.to.iter().chain([&self.store]) {
            hopfeed_bucket::refuse_url(path, problem)?;
        }
        let shard = Shard {
            index: self.shard,
            count: self.shards,
        };
        let topology = if self.topology {
            Topology::Whole
        } else {
            Topology::Own
        };
        let (manifest, json) = Manifest::read_with_json(&self.store)?;
        let files = files_of_all_versions(&self.store, &manifest, (shard, topology))?;
        let files = Vec::from_iter(&files);
        let Some(to) = &self.to else {
            let mut out = io::stdout().lock();
            let mut paths = files.iter().map(|file| &*file.path).chain([MANIFEST_FILE]);
            return Ok(paths.try_for_each(|path| writeln!(out, "{path}"))?);
        };

        let replaced = replaced_files(to, &manifest, (shard, &files))?;
        let is_lacking = |file: &&FileEntry| verify_file(to, file).is_err();
        let lacking: Vec<&FileEntry> = files.par_iter().copied().filter(is_lacking).collect();
        lacking
            .par_iter()
            .try_for_each(|file| -> Result<(), String> {
                // This also refuses a path that leaves the store.
                verify_file(&self.store, file).map_err(|error| error.to_string())?;
                let source = self.store.join(&file.path);
                (File::open(&source).and_then(|content| put(to, &file.path, content)))
                    .map_err(|cause| format!("cannot copy {source:?} to {to:?}: {cause}"))
            })?;
        put(to, MANIFEST_FILE, &*json)
            .map_err(|cause| format!("cannot write the manifest in {to:?}: {cause}"))?;
        for path in replaced {
            fs::remove_file(&path).map_err(|cause| format!("cannot delete {path:?}: {cause}"))?;
        }
        let size = |files: &[&FileEntry]| ByteSize(files.iter().map(|file| file.bytes).sum());
        writeln!(
            io::stdout(),
            "{to:?} holds {shard}: {}, of which {} were copied",
            size(&files),
            size(&lacking)
        )?;
        Ok(())
    }
}

/// A view stays on its version, so a shard needs them all.
fn files_of_all_versions(
    folder: &Path,
    manifest: &Manifest,
    (shard, topology): (Shard, Topology),
) -> Outcome<Vec<FileEntry>> {
    let mut files = Vec::from_iter(shard.files(manifest, topology)?.into_iter().cloned());
    for earlier in &manifest.history.earlier {
        let version = manifest.of_version(folder, Some(earlier.summary.version))?;
        files.extend(
            shard
                .files(&version, topology)?
                .into_iter()
                .chain([&earlier.manifest])
                .cloned(),
        );
    }
    let mut seen = HashSet::new();
    files.retain(|file| seen.insert(file.path.clone()));
    Ok(files)
}

/// The files in `folder` that `manifest` has replaced. Fails unless the folder is empty, or holds
/// an earlier state of the same store.
fn replaced_files(
    folder: &Path,
    manifest: &Manifest,
    (shard, files): (Shard, &[&FileEntry]),
) -> Outcome<Vec<PathBuf>> {
    let is_there = |file: &FileEntry| file.path_in(folder).is_ok_and(|path| path.exists());
    let earlier = match Manifest::read_unmigrated(folder) {
        Err(StoreError::NotAStore { .. }) => return Ok(Vec::new()),
        // The files' names hold their checksums, and so tell whose manifest this was.
        Err(StoreError::BadManifest { .. }) if files.iter().all(|file| is_there(file)) => {
            return Ok(Vec::new());
        }
        other => other?,
    };
    let kept: HashSet<_> = manifest.all_files().map(|file| &file.path).collect();
    let replaced =
        (earlier.all_files()).filter(|file| !kept.contains(&file.path) && is_there(file));
    let replaced = Vec::from_iter(replaced.map(|file| folder.join(&file.path)));
    // Such a folder is no shard's copy, and may have the only one of its columns.
    let is_whole_store = shard.count > 1 && earlier.files().all(is_there);
    let is_later =
        manifest.history.first == Some(earlier.lineage()) && manifest.version >= earlier.version;
    match (is_later || follows(manifest, &earlier)) && (replaced.is_empty() || !is_whole_store) {
        true => Ok(replaced),
        false => {
            let remedy = "delete it, or choose another folder";
            Err(format!("{folder:?} holds another store; {remedy}").into())
        }
    }
}

/// Whether `migrate` and then `add` could have made `later` of `earlier`.
fn follows(later: &Manifest, earlier: &Manifest) -> bool {
    let has_all = |later: &[ColumnEntry], earlier: &[ColumnEntry]| {
        let names: HashSet<_> = later.iter().map(|column| &column.name).collect();
        earlier.iter().all(|column| names.contains(&column.name))
    };
    let same_nodes = |(new, old): (&NodeTypeEntry, &NodeTypeEntry)| {
        (&new.name, &new.bounds, new.first_id) == (&old.name, &old.bounds, old.first_id)
            && new.original_ids == old.original_ids
            && has_all(&new.columns, &old.columns)
    };
    let same_edges = |(new, old): (&EdgeTypeEntry, &EdgeTypeEntry)| {
        (new.digest == old.digest || new.former_digest.as_ref() == Some(&old.digest))
            && new.name() == old.name()
            && has_all(&new.columns, &old.columns)
    };
    let counts = |of: &Manifest| (of.node_types.len(), of.edge_types.len());
    counts(later) == counts(earlier)
        && zip(&later.node_types, &earlier.node_types).all(same_nodes)
        && zip(&later.edge_types, &earlier.edge_types).all(same_edges)
}

/// The file appears whole or not at all, so a server that has the earlier one mapped is unharmed.
fn put(folder: &Path, path: &str, mut content: impl Read) -> io::Result<()> {
    let (target, partial) = (folder.join(path), folder.join(format!("{path}.partial")));
    let parent = target.parent().unwrap_or(folder);
    fs::create_dir_all(parent)?;
    let mut file = File::create(&partial)?;
    io::copy(&mut content, &mut file)?;
    file.sync_all()?;
    fs::rename(partial, &target)?;
    File::open(parent)?.sync_all()
}
