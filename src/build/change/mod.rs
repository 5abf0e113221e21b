//! Appends to a store, compacts it, or removes columns. Each is one `transaction` on its manifest.

mod append;
mod describe;
mod tables;
mod transaction;

use std::collections::HashSet;
use std::path::Path;

pub use append::{Append, Appended, append};
use hopfeed_store::Store;
use hopfeed_store::manifest::{ColumnEntry, Manifest};
use hopfeed_store::versions::Change;
pub use tables::{GivenColumn, GivenTable};
pub(crate) use transaction::follow;
pub use transaction::read_manifest;
use transaction::{Reads, transact};

use crate::stages::compact_files;
use crate::{BuildError, Options, Result};

/// Rewrites the newest version without segments, under its own number and with its own digests.
/// With `keep`, it also drops all but that many versions. Returns the new manifest.
pub fn compact(store: &Path, keep: Option<usize>, options: &Options) -> Result<Manifest> {
    let reads = Reads {
        files: &|manifest| {
            let earlier = manifest.history.earlier.iter().map(|of| &of.manifest);
            let own = manifest.files().filter(|_| !manifest.segments.is_empty());
            own.chain(earlier).cloned().collect()
        },
        are_worth_keeping: false,
    };
    transact(store, options, reads, |work, old| {
        let mut manifest = old.clone();
        if !old.segments.is_empty() {
            let opened = Store::open(&work.store)?;
            let compacted = compact_files(work, &opened, options.check_disk);
            // The new checksums must not vouch for what was made of damaged bytes.
            opened.check_unchanged()?;
            manifest = compacted?;
        }
        let earlier = &mut manifest.history.earlier;
        earlier.drain(..keep.map_or(0, |keep| (earlier.len() + 1).saturating_sub(keep.max(1))));
        let (mut seen, mut used) = (HashSet::new(), Vec::new());
        for kept in &manifest.history.earlier {
            let kept = old.of_version(&work.store, Some(kept.summary.version))?;
            used.extend(
                kept.files()
                    .filter(|file| seen.insert(file.path.clone()))
                    .cloned(),
            );
        }
        manifest.retain(used.iter());
        Ok(manifest)
    })
}

/// Makes a version without these columns, each given as `NAME` or as `TYPE/NAME`.
pub fn remove(store: &Path, names: &[String], options: &Options) -> Result<Manifest> {
    let reads = Reads {
        files: &|_| Vec::new(),
        are_worth_keeping: true,
    };
    transact(store, options, reads, |work, old| {
        let mut manifest = old.clone();
        for name in names {
            remove_column(&mut manifest, name)?;
        }
        let change = Change::now("remove");
        follow(work, &mut manifest, old, change).map(|()| manifest)
    })
}

fn remove_column(manifest: &mut Manifest, given: &str) -> Result<()> {
    let (owner, name) = given
        .rsplit_once('/')
        .map_or((None, given), |(owner, name)| (Some(owner), name));
    // A relation and its reverse have the same columns.
    let mut owners = Vec::from_iter(owner.map(String::from));
    for edges in &manifest.edge_types {
        let reverse = edges.reverse_name();
        if [&*edges.name(), &reverse].map(Some).contains(&owner) {
            owners.extend([edges.name(), reverse]);
        }
    }
    let nodes =
        (manifest.node_types.iter_mut()).map(|of| (of.name.clone(), &of.time, &mut of.columns));
    let edges = (manifest.edge_types.iter_mut()).map(|of| (of.name(), &of.time, &mut of.columns));
    let (mut known, removed) = (Vec::new(), manifest.num_removed);
    for (own, time, columns) in nodes.chain(edges) {
        known.extend(
            columns
                .iter()
                .map(|column| format!("{own}/{}", column.name)),
        );
        let is_named = |column: &ColumnEntry| column.name == name;
        if !(owner.is_none() || owners.contains(&own)) || !columns.iter().any(is_named) {
            continue;
        }
        if time.as_deref() == Some(name) {
            return Err(BuildError::invalid(format!(
                "the edges are in order of {name:?} of {own:?}; to remove it, build again"
            )));
        }
        columns.retain(|column| !is_named(column));
        manifest.num_removed += 1;
        if let Some(schema) = &mut manifest.schema {
            let of_nodes = schema.nodes.get_mut(&own).map(|of| &mut of.table);
            let table = of_nodes.or(schema.edges.get_mut(&own).map(|of| &mut of.table));
            table.map(|table| table.columns.remove(name));
        }
    }
    known.truncate(50);
    match manifest.num_removed > removed {
        true => Ok(()),
        false => Err(BuildError::invalid(format!(
            "the store has no column {given:?}; choose from {known:?}"
        ))),
    }
}
