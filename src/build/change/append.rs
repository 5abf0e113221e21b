//! Adds rows to a store as one more segment. It takes time for those rows, and not for the store's.

use std::cell::Cell;
use std::collections::HashSet;
use std::path::Path;

use hopfeed_schema::later::{Converter, Mode, Vocabularies, reads_edges};
use hopfeed_schema::quoted;
use hopfeed_store::manifest::{ColumnEntry, FileEntry, Manifest};
use hopfeed_store::versions::Change;
use hopfeed_store::{
    Delta, Segment, Store, check_files_once, digest, is_valid_name, published_name,
};

use super::describe::describe;
use super::tables::{GivenColumn, GivenTable, Tables};
use super::transaction::{Reads, follow, read_manifest, transact};
use crate::plan::{Draft, Goal};
use crate::remote::{Site, unread_rows};
use crate::spec::{Files, NodeSpec, Spec};
use crate::work::Work;
use crate::{BuildError, Options, Result};

/// Each is a mapping, and a step in the search for an id. Past this, an append compacts first.
const MOST_SEGMENTS: usize = 256;
/// A server holds about 20 bytes of each in its own memory. Past this too, an append compacts first.
const MOST_APPENDED_EDGES: u64 = 100_000_000;

#[derive(Clone, Debug, Default)]
pub struct Append {
    pub tables: Vec<GivenTable>,
    pub columns: Vec<GivenColumn>,
    /// A row whose id the store has replaces that node's columns.
    pub update: bool,
    /// A second append of this name does nothing.
    pub name: Option<String>,
    /// For a store that does not remember its own.
    pub spec: Option<Spec>,
}

#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Appended {
    /// The first that has the rows.
    pub version: u64,
    /// An append of the same name had made it.
    pub is_repeat: bool,
    pub num_nodes: u64,
    pub num_updated: u64,
    pub num_edges: u64,
    /// Edges that `drop_unknown` has left out.
    pub num_dropped: u64,
    pub num_classes: u64,
}

pub fn append(store: &Path, given: &Append, options: &Options) -> Result<Appended> {
    if let Some(name) = (given.name.as_ref()).filter(|name| !is_valid_name(&name.replace('/', "-")))
    {
        let problem = format!(
            "an append's name has 1 to 100 bytes and no control character, unlike {name:.200?}"
        );
        return Err(BuildError::invalid(problem));
    }
    let manifest = read_manifest(store)?;
    if let Some(repeat) = given.repeat_in(&manifest) {
        return Ok(repeat);
    }
    let edges: u64 = manifest.edge_types.iter().map(|of| of.num_appended).sum();
    if manifest.segments.len() >= MOST_SEGMENTS || edges >= MOST_APPENDED_EDGES {
        tracing::info!(
            "compacting first, after {} appends",
            manifest.segments.len()
        );
        super::compact(store, None, options)?;
    }
    with_local_files(given, options, |given| {
        let (outcome, mode) = (Cell::new(Appended::default()), given.mode());
        let reads = Reads {
            files: &|manifest| {
                let unread = unread_files(manifest, mode);
                manifest
                    .files()
                    .filter(|file| !unread.contains(&file.path))
                    .cloned()
                    .collect()
            },
            are_worth_keeping: true,
        };
        transact(store, options, reads, |work, old| {
            let (manifest, appended) = match given.repeat_in(old) {
                Some(repeat) => (old.clone(), repeat),
                None => given.apply(work, old, options)?,
            };
            outcome.set(appended);
            Ok(manifest)
        })?;
        Ok(outcome.get())
    })
}

/// The rows of the wide columns, which are most of a store. They are read only to be compared.
fn unread_files(manifest: &Manifest, mode: Mode) -> HashSet<String> {
    let compares = manifest
        .schema
        .as_ref()
        .is_none_or(|schema| reads_edges((manifest, schema), mode));
    let of_edges = || manifest.edge_types.iter().flat_map(|edges| &edges.columns);
    unread_rows(manifest, |column: &ColumnEntry| {
        compares && of_edges().any(|other| std::ptr::eq(column, other))
    })
}

/// Runs `append` with copies of the files that are in buckets.
fn with_local_files(
    given: &Append,
    options: &Options,
    append: impl Fn(&Append) -> Result<Appended>,
) -> Result<Appended> {
    let of_columns = given.columns.iter().map(|column| vec![column.file.clone()]);
    let lists = given
        .tables
        .iter()
        .map(|table| table.files.clone())
        .chain(of_columns);
    let lists = Vec::from_iter(lists);
    if !lists
        .iter()
        .flatten()
        .any(|path| hopfeed_bucket::ObjectUrl::is_url(path))
    {
        return append(given);
    }
    let table = |(index, files): (usize, _)| {
        let file = Some(Files::List(files));
        (
            index.to_string(),
            NodeSpec {
                file,
                ..NodeSpec::default()
            },
        )
    };
    let spec = Spec {
        nodes: lists.into_iter().enumerate().map(table).collect(),
        ..Spec::default()
    };
    let parent = options.scratch.clone().unwrap_or_else(std::env::temp_dir);
    let folder = tempfile::tempdir_in(&parent).map_err(BuildError::writing(&parent))?;
    let (mut site, mut appended) = (
        Site::claim(&spec, folder.path(), options, Goal::Build)?,
        None,
    );
    let outcome = site.fetch_inputs(&spec, options).and_then(|local| {
        let mut lists = local.nodes.into_values().map(|nodes| match nodes.file {
            Some(Files::List(files)) => files,
            _ => unreachable!("only the paths have changed"),
        });
        let mut given = given.clone();
        (given.tables.iter_mut().zip(&mut lists)).for_each(|(table, files)| table.files = files);
        (given.columns.iter_mut().zip(lists.flatten()))
            .for_each(|(column, file)| column.file = file);
        site.check_inputs()?;
        appended = Some(append(&given)?);
        Ok(Vec::new())
    });
    site.close(outcome).map(|_| appended.unwrap_or_default())
}

impl Append {
    fn mode(&self) -> Mode {
        if self.update {
            Mode::Update
        } else {
            Mode::Append
        }
    }

    fn repeat_in(&self, manifest: &Manifest) -> Option<Appended> {
        Some(Appended {
            version: *manifest.history.append_names.get(self.name.as_ref()?)?,
            is_repeat: true,
            ..Appended::default()
        })
    }

    fn apply(
        &self,
        work: &mut Work,
        old: &Manifest,
        options: &Options,
    ) -> Result<(Manifest, Appended)> {
        let schema = match (&old.schema, &self.spec) {
            (Some(own), _) => own.clone(),
            (None, Some(spec)) => Draft::schema_of_spec(spec, old)?,
            (None, None) => {
                return Err(BuildError::invalid(
                    "an earlier release built this store, so it does not remember how its tables \
                     were read; give the spec of that build with --spec, once",
                ));
            }
        };
        let (unread, folder) = (unread_files(old, self.mode()), work.store.clone());
        let read = Vec::from_iter(old.files().filter(|file| !unread.contains(&file.path)));
        check_files_once(&folder, &read)?;
        let store = Store::open_to_append(
            &folder,
            (old.clone(), &unread),
            reads_edges((old, &schema), self.mode()),
        )?;
        let vocabularies = Vocabularies::default();
        let converter = Converter::new((&store, &schema), &vocabularies, self.mode());
        let tables = Tables::read(work, (&store, &schema), &self.tables, &self.columns)?;
        let delta = tables.convert(work, converter, options.memory)?;
        let is_listed = |name: &String| {
            schema.edges.contains_key(name)
                || schema
                    .nodes
                    .values()
                    .any(|of| of.foreign_keys.contains_key(name))
        };
        let mut appended = Appended {
            version: old.version,
            is_repeat: false,
            num_classes: report_classes(&store, &delta),
            num_nodes: delta.nodes.iter().map(|of| u64::from(of.num_added())).sum(),
            num_updated: delta.nodes.iter().map(|of| of.updated.len() as u64).sum(),
            num_edges: delta.edges.iter().map(|of| of.keys.len() as u64).sum(),
            num_dropped: (delta.edges.iter().zip(&store.edge_types))
                .filter(|(_, of)| is_listed(&of.name))
                .map(|(new, _)| new.num_dangling)
                .sum(),
        };
        if delta.is_empty() && self.name.is_none() && old.schema.is_some() {
            return Ok((old.clone(), appended));
        }
        let mut manifest = old.clone();
        // The sync mostly waits for the disk.
        let written = std::thread::scope(|scope| {
            let writing =
                scope.spawn(|| write_segment(work, &delta.to_segment(&store), old.version + 1));
            describe(&store, &delta, &mut manifest);
            writing
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        manifest.segments.push(written?);
        manifest.schema = Some(schema.clone());
        // The new checksum must not vouch for what was made of damaged bytes.
        check_files_once(&folder, &read)?;
        let change = Change {
            name: self.name.clone(),
            ..Change::now("append")
        };
        follow(work, &mut manifest, old, change)?;
        appended.version = manifest.version;
        Ok((manifest, appended))
    }
}

/// A model has an output for each class, and a new one may be a slip of the pen. Returns their count.
fn report_classes(store: &Store, delta: &Delta) -> u64 {
    let of_nodes = (store.node_types.iter().zip(&delta.nodes))
        .map(|(of, new)| (&of.name, &of.columns, &new.columns));
    let of_edges = (store.edge_types.iter().zip(&delta.edges))
        .map(|(of, new)| (&of.name, &of.columns, &new.columns));
    let mut count = 0;
    for (owner, columns, new) in of_nodes.chain(of_edges) {
        for (column, new) in columns
            .iter()
            .zip(new)
            .filter(|(_, new)| !new.classes.is_empty())
        {
            let names =
                Vec::from_iter(new.classes.iter().take(10).map(|name| quoted(name))).join(", ");
            tracing::warn!(
                "{:?} of {owner:?} has new classes ({}): {names}",
                column.name,
                new.classes.len()
            );
            count += new.classes.len() as u64;
        }
    }
    count
}

fn write_segment(work: &Work, segment: &Segment, version: u64) -> Result<FileEntry> {
    let (stem, bytes) = (format!("append{version}"), segment.bytes());
    let draft = work.drafts.join(&stem);
    work.disk.write_at(&draft, 0, bytes)?;
    let checksum = digest::checksum(bytes);
    work.disk.sync(&draft)?;
    Ok(FileEntry {
        path: published_name(&stem, &checksum),
        bytes: bytes.len() as u64,
        checksum,
    })
}
