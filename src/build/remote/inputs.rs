//! Copies a spec's objects to the disk, since a build reads its input several times.
//!
//! `objects/` has each copy under a name that only this content of this URL has, so a build that
//! was stopped keeps what is still current. The **mirror** is a tree of links to them, with a folder
//! for each scheme, bucket and part of a key, in which tables are found as in any other folder.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::path::{self, Path, PathBuf};

use hopfeed_bucket::{Bucket, BucketError, Download, ErrorKind, LockedFolder, Object, ObjectUrl};
use hopfeed_store::digest::checksum;

use super::{as_quoted, listing};
use crate::plan::list_parts;
use crate::spec::{Files, Spec};
use crate::work::{Disk, Folder, INPUTS};
use crate::{BuildError, Options, Result};

const MIRROR: &str = "mirror.hop";
const OBJECTS: &str = "objects";
const LEAST_KEPT_BYTES: u64 = 32 << 20;
const MAKE_ROOM: &str = "move the copies with --scratch, or pass --skip-disk-check";

pub struct Inputs {
    folder: LockedFolder,
    /// The store's folder, if it was made only to hold these.
    made: Option<PathBuf>,
    buckets: Vec<BucketInputs>,
}

struct BucketInputs {
    bucket: Bucket,
    /// Each URL of the spec, with the objects of its table once they are known.
    tables: BTreeMap<ObjectUrl, Vec<Object>>,
}

/// `folder` is where a relative path starts.
fn url_of(folder: &Path, path: &Path) -> Result<Option<ObjectUrl>> {
    if let Some(url) = ObjectUrl::of_path(path)? {
        return Ok(Some(url));
    }
    let folder = ObjectUrl::of_path(folder)?.filter(|_| path.is_relative());
    Ok((folder.map(|url| url.join(&path.to_string_lossy()))).transpose()?)
}

pub fn urls_of(spec: &Spec) -> Result<BTreeSet<ObjectUrl>> {
    let mut copy = spec.clone();
    let urls = (copy.paths_mut().into_iter()).map(|path| url_of(&spec.folder, path));
    urls.filter_map(Result::transpose).collect()
}

/// The mirror and the rest, for a path in one. Only the rest may be taken for a glob.
pub fn split_at_mirror(path: &Path) -> Option<(&Path, &Path)> {
    let mirror = (path.ancestors().filter(|above| above.ends_with(MIRROR))).last()?;
    Some((mirror, path.strip_prefix(mirror).ok()?))
}

impl Inputs {
    /// The copies lie where the scratch files do, so that all workers see them. `may_replace` is
    /// `None` for a folder that stands in for a URL, and so is not checked.
    pub fn claim(
        urls: BTreeSet<ObjectUrl>,
        store: &Path,
        options: &Options,
        may_replace: Option<bool>,
    ) -> Result<Self> {
        let mut buckets: Vec<BucketInputs> = Vec::new();
        let urls = Vec::from_iter(urls);
        let place = |url: &ObjectUrl| (url.scheme(), url.bucket().to_owned());
        for urls in urls.chunk_by(|one, next| place(one) == place(next)) {
            buckets.push(BucketInputs {
                bucket: Bucket::of(&urls[0])?,
                tables: urls.iter().map(|url| (url.clone(), Vec::new())).collect(),
            });
        }
        let is_new = !store.exists();
        if let Some(may_replace) = may_replace
            && !is_new
            && !Folder::has_unfinished_work(store)
        {
            Folder::lock(store, None, Disk::local(None))?.check(may_replace)?;
        }
        let absolute = |path: &Path| path::absolute(path).map_err(BuildError::writing(path));
        let (store, scratch) = (absolute(store)?, options.scratch.as_deref().map(absolute));
        let path = match scratch.transpose()?.filter(|of| !of.starts_with(&store)) {
            Some(scratch) => {
                let store_hash = checksum(store.as_os_str().as_encoded_bytes());
                scratch.join(format!("hopfeed-{}-{INPUTS}", &store_hash[..16]))
            }
            None => store.join(INPUTS),
        };
        // A glob's results have no `.` in them, and must start with the mirror.
        let path: PathBuf = path.components().collect();
        let folder = LockedFolder::try_lock(&path).map_err(BuildError::writing(&path))?;
        Ok(Self {
            made: is_new.then(|| store.clone()),
            folder: folder.ok_or(BuildError::Busy { folder: store })?,
            buckets,
        })
    }

    fn mirror(&self) -> PathBuf {
        self.folder.path.join(MIRROR)
    }

    fn mirrored(&self, url: &ObjectUrl) -> PathBuf {
        let names = [url.scheme(), url.bucket()].into_iter();
        (self.mirror()).join(PathBuf::from_iter(
            names.chain(url.key().split_terminator('/')),
        ))
    }

    /// Returns the spec with paths in the mirror in place of its URLs.
    pub fn fetch(&mut self, spec: &Spec, check_disk: bool) -> Result<Spec> {
        let (disk, objects) = (Disk::local(None), self.folder.path.join(OBJECTS));
        disk.remove_folder(&self.mirror())?;
        disk.create_folder(&objects)?;
        let mut buckets = std::mem::take(&mut self.buckets);
        let chosen = buckets.iter_mut().try_for_each(|of| {
            (of.tables.iter_mut())
                .try_for_each(|(url, table)| self.choose(&of.bucket, url).map(|all| *table = all))
        });
        self.buckets = buckets;
        chosen?;

        let all = self.buckets.iter().flat_map(|of| of.tables.values());
        let names: HashSet<String> = all.flatten().map(Object::identity).collect();
        for entry in fs::read_dir(&objects).map_err(BuildError::reading(&objects))? {
            let name = entry.map_err(BuildError::reading(&objects))?.file_name();
            if !names.contains(Download::final_name(&name.to_string_lossy())) {
                disk.remove(&objects.join(name))?;
            }
        }
        for of in &self.buckets {
            of.fetch(&objects, check_disk, |url| self.mirrored(url))?;
        }
        let mut local = spec.clone();
        for path in local.paths_mut() {
            if let Some(url) = url_of(&spec.folder, path)? {
                *path = self.mirrored(&url);
            }
        }
        Ok(local)
    }

    /// The objects of a table. Empty files stand in for them, so that a folder which is no table is
    /// refused before any is downloaded.
    fn choose(&self, bucket: &Bucket, url: &ObjectUrl) -> Result<Vec<Object>> {
        let found = listing::find(bucket, url)?;
        listing::stand_in(&found, |url| self.mirrored(url))?;
        let parts = list_parts(Path::new(""), &Files::One(self.mirrored(url)))?;
        let files: HashSet<&Path> = parts.iter().map(|part| part.file()).collect();
        let (chosen, others): (Vec<_>, Vec<_>) = (found.objects.into_iter())
            .partition(|object| files.contains(&*self.mirrored(&object.url)));
        // An empty file that is left would pass for a part without rows.
        for object in others {
            Disk::local(None).remove(&self.mirrored(&object.url))?;
        }
        // The folder has what another table's listing has found, and this one has not.
        match chosen.len() == files.len() {
            true => Ok(chosen),
            false => Err(changed(url)),
        }
    }

    pub fn check_unchanged(&self) -> Result<()> {
        for BucketInputs { bucket, tables } in &self.buckets {
            for (url, objects) in tables {
                let now = match listing::find(bucket, url) {
                    Err(BuildError::Bucket(error)) if error.kind == ErrorKind::NotFound => {
                        return Err(changed(url));
                    }
                    other => other?,
                };
                let now: HashSet<String> = now.objects.iter().map(Object::identity).collect();
                if let Some(gone) = objects.iter().find(|of| !now.contains(&of.identity())) {
                    return Err(changed(&gone.url));
                }
            }
        }
        Ok(())
    }

    /// Puts URLs in place of the paths in the mirror.
    pub fn with_urls(&self, text: &str) -> String {
        let urls = self.buckets.iter().flat_map(|of| of.tables.keys());
        let schemes: BTreeSet<&str> = urls.map(ObjectUrl::scheme).collect();
        schemes.into_iter().fold(text.into(), |text, scheme| {
            let folder = as_quoted(self.mirror().join(scheme));
            text.replace(&format!("{folder}/"), &format!("{scheme}://"))
        })
    }

    /// After an error in the spec or the data, the next attempt need not fetch large copies again.
    pub fn worth_keeping(&self) -> Option<&Path> {
        let copies = fs::read_dir(self.folder.path.join(OBJECTS))
            .into_iter()
            .flatten();
        let bytes: u64 = (copies.flatten().flat_map(|copy| copy.metadata()))
            .map(|of| of.len())
            .sum();
        (bytes >= LEAST_KEPT_BYTES).then_some(&self.folder.path)
    }

    pub fn has_no_copies(&self) -> bool {
        !fs::read_dir(self.folder.path.join(OBJECTS)).is_ok_and(|mut all| all.next().is_some())
    }

    pub fn remove(self) {
        self.folder.remove();
        // This fails, as it should, unless the folder is empty.
        let _ = self.made.map(fs::remove_dir);
    }
}

impl BucketInputs {
    /// Downloads each object once, and puts a link to it in place of its empty file.
    fn fetch(
        &self,
        folder: &Path,
        check_disk: bool,
        mirrored: impl Fn(&ObjectUrl) -> PathBuf,
    ) -> Result<()> {
        let mut objects = BTreeMap::new();
        for object in self.tables.values().flatten() {
            let known = objects.entry(&object.url).or_insert(object);
            if known.identity() != object.identity() {
                return Err(changed(&object.url));
            }
        }
        let copy = |object: &Object| folder.join(object.identity());
        let downloads = Vec::from_iter(objects.values().map(|of| Download::of(of, copy(of))));
        let first = self.tables.keys().next().expect("a table is in the bucket");
        let mut common = std::iter::successors(Some(first.clone()), ObjectUrl::parent);
        let holds = |above: &ObjectUrl, url: &ObjectUrl| url == above || url.below(above).is_some();
        let common = common.find(|above| self.tables.keys().all(|url| holds(above, url)));
        let remedy = check_disk.then_some(MAKE_ROOM);
        (self.bucket).download(common.as_ref().unwrap_or(first), &downloads, remedy)?;
        for (url, object) in objects {
            let link = mirrored(url);
            Disk::local(None).remove(&link)?;
            std::os::unix::fs::symlink(copy(object), &link).map_err(BuildError::writing(&link))?;
        }
        Ok(())
    }
}

fn changed(url: &ObjectUrl) -> BuildError {
    let problem = "it has changed or was deleted during the build, so no store was published; wait \
                   until it is written, and try again";
    BucketError::new(ErrorKind::Changed, url, problem).into()
}
