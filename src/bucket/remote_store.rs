//! Reads a store in a bucket: its manifest, and then the files that the manifest lists.

use std::path::Path;

use bytes::Bytes;
use hopfeed_store::manifest::{FileEntry, MANIFEST_FILE, Manifest};
use hopfeed_store::{StoreError, check_files_once, stem_of, verify_file};
use object_store::{GetOptions, UpdateVersion};

use crate::download::remove_if_there;
use crate::{Bucket, BucketError, Download, ErrorKind, ObjectUrl, Result};

const MOVE_CACHE: &str = "choose another folder with --cache-dir or HOPFEED_CACHE_DIR";

pub struct RemoteStore {
    pub url: ObjectUrl,
    pub bucket: Bucket,
}

/// A store's `manifest.json` as it was read, which a publication names as the one it replaces.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Head {
    pub json: Bytes,
    pub(crate) version: UpdateVersion,
}

impl RemoteStore {
    pub fn at(url: &ObjectUrl) -> Result<Self> {
        Ok(Self {
            url: url.clone(),
            bucket: Bucket::of(url)?,
        })
    }

    /// `None` if there is no manifest, or no bucket.
    pub(crate) fn find_head(&self) -> Result<Option<Head>> {
        let key = self.url.join(MANIFEST_FILE)?.key;
        let read = || async {
            let reply = (self.bucket.client().get_opts(&key, GetOptions::new())).await?;
            let version = UpdateVersion {
                e_tag: reply.meta.e_tag.clone(),
                version: reply.meta.version.clone(),
            };
            let json = reply.bytes().await?;
            Ok(Head { json, version })
        };
        match self.bucket.send(&self.url, read) {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        }
    }

    pub fn head(&self) -> Result<Head> {
        if let Some(head) = self.find_head()? {
            return Ok(head);
        }
        // A listing tells of a missing bucket.
        self.bucket.list_level(&self.url)?;
        let problem = "it is not a store: it has no manifest.json; make one with `hopfeed build`";
        Err(BucketError::new(ErrorKind::NotFound, &self.url, problem))
    }

    pub fn parse(&self, head: &Head) -> Result<Manifest> {
        let manifest = Manifest::from_json(Path::new(&self.url.to_string()), &head.json)
            .map_err(BucketError::of_store(&self.url))?;
        let is_data = |name: &str| stem_of(name).is_some() && !name.contains('/');
        if let Some(file) = manifest.all_files().find(|file| !is_data(&file.path)) {
            let problem = format!("its manifest lists {:?}, which is no data file", file.path);
            return Err(BucketError::new(ErrorKind::Damaged, &self.url, problem));
        }
        Ok(manifest)
    }

    /// The current one. It reads nothing else.
    pub fn manifest(&self) -> Result<Manifest> {
        self.parse(&self.head()?)
    }

    /// Runs `read` on the current manifest. It starts again if a writer has published another
    /// meanwhile, and so may have deleted a file.
    pub fn with_manifest<T>(&self, read: impl Fn(&Head, &Manifest) -> Result<T>) -> Result<T> {
        let mut head = self.head()?;
        loop {
            match read(&head, &self.parse(&head)?) {
                Err(error) if error.kind == ErrorKind::Damaged => match self.head()? {
                    now if now == head => return Err(error),
                    now => head = now,
                },
                outcome => return outcome,
            }
        }
    }

    /// Sees to it that `folder` has these files, and that they match their checksums. It fetches
    /// only what is missing or damaged. No other process may write to the folder meanwhile.
    pub fn fetch(&self, files: &[&FileEntry], folder: &Path) -> Result<()> {
        let download = |file: &&FileEntry| {
            let url = self.url.join(&file.path)?;
            Ok(Download::unpinned(url, file.bytes, folder.join(&file.path)))
        };
        let downloads = files.iter().map(download).collect::<Result<Vec<_>>>()?;
        let mut is_second_try = false;
        loop {
            (self
                .bucket
                .download(&self.url, &downloads, Some(MOVE_CACHE)))
            .map_err(as_damage)?;
            let error = match check_files_once(folder, files) {
                Err(error @ StoreError::Damaged { .. }) => error,
                other => return other.map_err(BucketError::of_store(&self.url)),
            };
            tracing::debug!("{error}");
            let mut damaged = self.url.clone();
            for file in (files.iter()).filter(|file| verify_file(folder, file).is_err()) {
                damaged = self.url.join(&file.path)?;
                let path = folder.join(&file.path);
                remove_if_there(&path).map_err(BucketError::disk(&damaged, &path))?;
            }
            // The first time, the local disk or the network may be at fault.
            if std::mem::replace(&mut is_second_try, true) {
                let problem = "it is damaged: its checksum is wrong; build the store again";
                return Err(BucketError::new(ErrorKind::Damaged, damaged, problem));
            }
        }
    }
}

fn as_damage(mut error: BucketError) -> BucketError {
    match error.kind {
        ErrorKind::NotFound | ErrorKind::Damaged => {
            error.kind = ErrorKind::Damaged;
            error.adding(", so it is not what the store's manifest lists; build the store again")
        }
        _ => error,
    }
}
