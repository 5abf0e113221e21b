//! A store in a bucket is built in a folder of the cache, and published from there.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::PathBuf;

use hopfeed_bucket::{Cache, ErrorKind, Head, LockedFolder, ObjectUrl, Publication, RemoteStore};
use hopfeed_schema::later::LABEL_COLUMNS;
use hopfeed_store::digest::checksum;
use hopfeed_store::manifest::{ColumnEntry, MANIFEST_FILE, Manifest};

use super::as_quoted;
use crate::plan::Goal;
use crate::spec::Spec;

use crate::work::{Disk, INPUTS};
use crate::{BuildError, Options, Result};

const STORE: &str = "store";
/// Says on which manifest which build has filled the folder, and then has that publication's salt.
const OWNER: &str = "owner";

pub struct Output {
    store: RemoteStore,
    work: LockedFolder,
    /// The manifest as it was when the build began.
    base: Option<Head>,
    is_addition: bool,
    salt: String,
}

impl Output {
    pub fn claim(url: &ObjectUrl, options: &Options, goal: Goal) -> Result<Self> {
        let (store, folder) = (RemoteStore::at(url)?, PathBuf::from(url.to_string()));
        let base = match goal {
            Goal::Build => store.claim()?,
            _ => Some(store.head()?),
        };
        let path = Cache::at(options.cache_dir.as_deref()).place("build", &store)?;
        let Some(work) = LockedFolder::try_lock(&path).map_err(BuildError::writing(&path))? else {
            return Err(BuildError::Busy { folder });
        };
        let check = || -> Result<()> {
            match &base {
                Some(_) if goal == Goal::Build && !options.overwrite => {
                    return Err(BuildError::Exists { folder });
                }
                Some(head) if goal != Goal::Build => _ = store.parse(head)?,
                _ => {}
            }
            Ok(store.check_conditional_writes(base.as_ref())?)
        };
        if let Err(error) = check() {
            // What a stopped build has left is of use for as long as its base stands.
            let noted = fs::read_to_string(work.path.join(OWNER)).unwrap_or_default();
            if !noted.starts_with(&name_of(base.as_ref())) {
                work.remove();
            }
            return Err(error);
        }
        Ok(Self {
            store,
            work,
            base,
            is_addition: goal != Goal::Build,
            salt: String::new(),
        })
    }

    /// The manifest that it replaces, if that can be read.
    pub fn base(&self) -> Option<Manifest> {
        self.store.parse(self.base.as_ref()?).ok()
    }

    pub fn folder(&self) -> PathBuf {
        self.work.path.join(STORE)
    }

    /// Keeps what the same build has left on the same manifest. For an addition, it fetches the files
    /// that are read.
    pub fn prepare(&mut self, spec: &Spec, fingerprint: &str) -> Result<()> {
        let (disk, folder, owner) = (Disk::local(None), self.folder(), self.work.path.join(OWNER));
        // After a restart, an addition no longer knows whether its own columns are in the folder.
        let boot = (self.is_addition).then(|| hopfeed_store::boot_id().ok());
        let build = checksum(format!("{fingerprint} {boot:?}").as_bytes());
        let build = name_of(self.base.as_ref()) + &build;
        let noted = fs::read_to_string(&owner).unwrap_or_default();
        let addition = self.base.as_ref().filter(|_| self.is_addition);
        if let Some(salt) = noted.strip_prefix(&build) {
            self.salt = salt.into();
        } else {
            disk.remove(&owner)?;
            disk.create_folder(&folder)?;
            for entry in fs::read_dir(&folder).map_err(BuildError::reading(&folder))? {
                match entry.map_err(BuildError::reading(&folder))?.path() {
                    path if path.ends_with(INPUTS) => {}
                    path if path.is_dir() => disk.remove_folder(&path)?,
                    path => disk.remove(&path)?,
                }
            }
            if let Some(head) = addition {
                disk.replace(&folder.join(MANIFEST_FILE), &head.json)?;
            }
            self.salt = Publication::new_salt();
            disk.replace(&owner, format!("{build}{}", self.salt).as_bytes())?;
        }
        addition.map_or(Ok(()), |head| self.fetch_to_add(spec, head))
    }

    fn fetch_to_add(&self, spec: &Spec, head: &Head) -> Result<()> {
        let (manifest, folder) = (self.store.parse(head)?, self.folder());
        let unread = unread_files(spec, &manifest);
        let read = (manifest.files()).filter(|file| !unread.contains(&file.path));
        if let Err(error) = self.store.fetch(&Vec::from_iter(read), &folder) {
            let is_overtaken = error.kind == ErrorKind::Damaged && self.store.head()? != *head;
            return Err(if is_overtaken {
                self.store.overtaken()
            } else {
                error
            }
            .into());
        }
        // A store is published only if all its names are there. A read of an empty file fails.
        for path in unread.iter().map(|name| folder.join(name)) {
            (File::options().create(true).append(true).open(&path))
                .map_err(BuildError::writing(&path))?;
        }
        Ok(())
    }

    pub fn publish(&self, memory: u64) -> Result<()> {
        let folder = self.folder();
        Ok(self.store.publish(&Publication {
            base: self.base.as_ref(),
            manifest: &Manifest::read(&folder)?,
            folder: &folder,
            keeps_files: self.is_addition,
            salt: &self.salt,
            memory,
        })?)
    }

    /// Says whose copy the folder is, where a message is about it.
    pub fn with_url(&self, text: &str) -> String {
        match text.contains(&as_quoted(self.folder())) && !text.contains("://") {
            true => format!(
                "{:?} is built in the cache, which --cache-dir moves: {text}",
                self.store.url.to_string()
            ),
            false => text.into(),
        }
    }

    /// The next attempt then keeps only the copies of its input.
    pub fn disown(&self) {
        let _ = fs::remove_file(self.work.path.join(OWNER));
    }

    pub fn remove(self) {
        self.work.remove();
    }
}

fn name_of(base: Option<&Head>) -> String {
    checksum(format!("{base:?}").as_bytes())
}

/// The rows of the wide columns that an addition does not read, which are most of a store.
pub fn unread_files(spec: &Spec, manifest: &Manifest) -> HashSet<String> {
    let copies = spec.copies();
    unread_rows(manifest, |column| {
        (copies.iter()).any(|(asked, _)| asked.rsplit('/').next() == Some(&column.name))
    })
}

/// The rows of the wide columns, apart from masks, labels and those that are wanted.
pub fn unread_rows(
    manifest: &Manifest,
    is_wanted: impl Fn(&ColumnEntry) -> bool,
) -> HashSet<String> {
    let is_read = |column: &ColumnEntry| {
        let name = &*column.name;
        column.row_shape.iter().all(|&size| size == 1)
            || name.ends_with("_mask")
            || LABEL_COLUMNS
                .iter()
                .any(|label| name.eq_ignore_ascii_case(label))
            || is_wanted(column)
    };
    let of_nodes = manifest.node_types.iter().flat_map(|nodes| &nodes.columns);
    let of_edges = manifest.edge_types.iter().flat_map(|edges| &edges.columns);
    let mut unread = HashSet::new();
    for column in of_nodes.chain(of_edges).filter(|column| !is_read(column)) {
        let copies = || column.quantized.iter();
        let of_lists = column.values.iter().flat_map(|values| &values.parts);
        let rows = Vec::from_iter(
            (column.parts.iter().chain(of_lists)).chain(copies().flat_map(|of| &of.parts)),
        );
        // Where a column has other files, opening it may take reading its rows.
        if rows.len() + copies().flat_map(|of| &of.levels).count() == column.num_files() {
            unread.extend(rows.into_iter().map(|file| file.path.clone()));
        }
    }
    unread
}
