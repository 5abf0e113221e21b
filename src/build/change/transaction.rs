//! Replaces a store's manifest by one that was made from it, in a folder or in a bucket.
//!
//! Writers of a folder wait for its lock. A writer of a bucket that another has overtaken starts
//! again from that one's manifest. So neither loses the other's work.

use std::collections::HashSet;
use std::path::Path;

use hopfeed_bucket::{Cache, ErrorKind, ObjectUrl, Publication, RemoteStore, refuse_url};
use hopfeed_store::manifest::{FORMAT_VERSION, FileEntry, Manifest};
use hopfeed_store::stem_of;
use hopfeed_store::versions::Change;

use crate::work::{Folder, Role, Work};
use crate::{BuildError, Options, Result};

/// Each lost race means that another writer has finished, so this many can be at work at once.
const MOST_ATTEMPTS: usize = 64;

/// What a transaction needs of a store in a bucket.
pub(super) struct Reads<'a> {
    pub files: &'a dyn Fn(&Manifest) -> Vec<FileEntry>,
    /// Whether they stay in the cache for the next transaction.
    pub are_worth_keeping: bool,
}

/// Of a store in a folder or in a bucket.
pub fn read_manifest(store: &Path) -> Result<Manifest> {
    Ok(match ObjectUrl::of_path(store)? {
        Some(url) => RemoteStore::at(&url)?.manifest()?,
        None => Manifest::read(store)?,
    })
}

/// `edit` writes its files as drafts. If it returns the manifest that it was given, nothing changes.
pub(super) fn transact(
    store: &Path,
    options: &Options,
    reads: Reads,
    edit: impl Fn(&mut Work, &Manifest) -> Result<Manifest>,
) -> Result<Manifest> {
    if let Some(scratch) = &options.scratch {
        refuse_url(scratch, "--scratch is a folder on a disk")?;
    }
    let Some(url) = ObjectUrl::of_path(store)? else {
        Manifest::read(store)?;
        return in_folder(store, options, &edit);
    };
    let (remote, cache) = (
        RemoteStore::at(&url)?,
        Cache::at(options.cache_dir.as_deref()),
    );
    for _ in 0..MOST_ATTEMPTS {
        let (copy, base) = cache.fetch_to_change(&remote, reads.files)?;
        let publish = |manifest: Manifest| {
            if manifest == remote.parse(&base)? {
                return Ok(manifest);
            }
            remote.check_conditional_writes(Some(&base))?;
            remote.publish(&Publication {
                base: Some(&base),
                manifest: &manifest,
                folder: &copy.folder,
                keeps_files: true,
                salt: &Publication::new_salt(),
                memory: options.memory / 2,
            })?;
            Ok(manifest)
        };
        match in_folder(&copy.folder, options, &edit).and_then(publish) {
            Err(BuildError::Bucket(error)) if error.kind == ErrorKind::Changed => {
                tracing::info!("another writer has changed {store:?}, so this one starts again");
            }
            Ok(manifest) if !reads.are_worth_keeping => {
                copy.discard();
                return Ok(manifest);
            }
            outcome => return outcome,
        }
    }
    Err(remote.overtaken().into())
}

fn in_folder(
    path: &Path,
    options: &Options,
    edit: &impl Fn(&mut Work, &Manifest) -> Result<Manifest>,
) -> Result<Manifest> {
    let folder = Folder::wait_for(path, options.scratch.as_deref(), options.disk())?;
    let (old, resources) = (Manifest::read(path)?, options.resources());
    let edited = folder.begin("change", resources).and_then(|()| {
        let role = Role::Alone(resources);
        edit(
            &mut Work::new(folder.paths(), folder.disk.clone(), resources, role),
            &old,
        )
    });
    let outcome = match edited {
        Ok(mut manifest) if manifest != old => {
            manifest.format_version = FORMAT_VERSION;
            let kept: HashSet<_> = old.all_files().map(|file| &*file.path).collect();
            match folder.publish(&manifest, &kept) {
                // The caller would take an error to mean that nothing has changed, and do it twice.
                // The old manifest may come back, so its files stay.
                Err(error) if Manifest::read(path).is_ok_and(|now| now == manifest) => {
                    tracing::warn!("the change is made, but a crash could undo it: {error}");
                    return Ok(manifest);
                }
                published => published.map(|()| manifest),
            }
        }
        unchanged => unchanged,
    };
    if let Err(error) = folder.clear() {
        tracing::warn!("the next change will delete what this one has left: {error}");
    }
    outcome
}

/// Makes `manifest` the version after `old`, whose manifest becomes a draft.
pub(crate) fn follow(
    work: &Work,
    manifest: &mut Manifest,
    old: &Manifest,
    change: Change,
) -> Result<()> {
    let (file, json) = manifest.follow(old, change);
    let draft = work
        .drafts
        .join(stem_of(&file.path).expect("it is a data file"));
    work.disk.replace(&draft, &json)?;
    work.disk.sync(&draft)
}
