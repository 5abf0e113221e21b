//! Publishes a store in a bucket: its files first, and then its manifest by a conditional write.
//!
//! No lock is held, and no clock is trusted. Two rules make it safe to delete:
//!
//! - A publication gives its files names that no other has, and apart from them lists only files of
//!   the manifest that it replaces. So a name that a manifest has dropped never comes back.
//! - A writer deletes only objects that it had listed before its manifest took effect. Their writers
//!   had read a manifest that is replaced by now, so none of them can still publish.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use hopfeed_store::digest::checksum;
use hopfeed_store::manifest::{FileEntry, MANIFEST_FILE, Manifest};
use hopfeed_store::{published_name, stem_of, unique_name};
use object_store::{PutMode, UpdateVersion};
use serde_json::Value;

use crate::bucket::retrying;
use crate::settings::UPLOAD_TIMEOUT;
use crate::upload::Upload;
use crate::{Bucket, BucketError, ErrorKind, Head, Object, ObjectUrl, RemoteStore, Result};

pub struct Publication<'a> {
    /// The manifest to replace, or `None` where there was none.
    pub base: Option<&'a Head>,
    pub manifest: &'a Manifest,
    /// It holds the manifest's files, apart from those that stay.
    pub folder: &'a Path,
    /// Whether the files that `base` lists too stay as they are. Otherwise all are written anew.
    pub keeps_files: bool,
    /// From [`Publication::new_salt`]. A second attempt on the same base that has the same salt
    /// skips the files that the first has written. No other publication may have it.
    pub salt: &'a str,
    /// For the parts that are on their way.
    pub memory: u64,
}

impl Publication<'_> {
    pub fn new_salt() -> String {
        checksum(unique_name().as_bytes())
    }
}

impl RemoteStore {
    /// The manifest that a new store would replace. It refuses a folder that holds something else.
    pub fn claim(&self) -> Result<Option<Head>> {
        let head = self.find_head()?;
        let found = self.bucket.list_level(&self.url)?;
        let is_data = |url: &&ObjectUrl| stem_of(url.name()).is_some();
        let objects = || found.objects.iter().map(|object| &object.url);
        if head.is_some() && objects().any(|url| is_data(&url)) {
            return Ok(head);
        }
        if self.find_head()? != head {
            return Err(self.overtaken());
        }
        // Data files without a manifest are left from a killed build.
        let foreign = (objects().find(|url| !is_data(url))).or(found.folders.first());
        let problem = match foreign {
            Some(entry) => format!("it is not a store and holds {:?}", entry.name()),
            None if self.bucket.find(&self.url)?.is_some() => "it is an object".into(),
            None => return Ok(head),
        };
        let problem = format!("{problem}; build into a new or empty folder");
        Err(BucketError::new(ErrorKind::Invalid, &self.url, problem))
    }

    /// Fails unless this process may write here, and the server keeps to conditions. Others would
    /// let one writer silently undo another's work.
    pub fn check_conditional_writes(&self, base: Option<&Head>) -> Result<()> {
        let probe = (self.url).join(&published_name("probe", &Publication::new_salt()))?;
        let put = |mode: PutMode| {
            let content = Bytes::from_static(b"probe");
            let put = || {
                let (content, options) = (content.clone().into(), mode.clone().into());
                self.bucket.client().put_opts(&probe.key, content, options)
            };
            self.bucket.send(&self.url, put)
        };
        put(PutMode::Overwrite)?;
        let other = UpdateVersion {
            e_tag: Some("\"0x1\"".into()),
            version: Some("1".into()),
        };
        let outcomes = [PutMode::Create, PutMode::Update(other)].map(put);
        self.delete(vec![probe]);
        for outcome in outcomes {
            let cause = match outcome {
                Err(error) if error.kind == ErrorKind::Changed => continue,
                Err(error) if error.kind != ErrorKind::Invalid => return Err(error),
                // A writer that has published may have deleted the probe.
                _ if self.find_head()?.as_ref() != base => return Err(self.overtaken()),
                Err(error) => format!("does not take conditional writes ({error})"),
                Ok(_) => "ignores the conditions of writes".into(),
            };
            let problem = format!(
                "the server {cause}, so two writers could lose each other's work; build into a \
                 folder, and copy that with its manifest.json last"
            );
            return Err(BucketError::new(ErrorKind::Invalid, &self.url, problem));
        }
        Ok(())
    }

    /// Fails with [`ErrorKind::Changed`], and changes nothing, if `base` is no longer the manifest.
    pub fn publish(&self, publication: &Publication) -> Result<()> {
        let base = publication.base;
        let old = base.filter(|_| publication.keeps_files);
        let old = old.map(|head| self.parse(head)).transpose()?;
        let kept: HashSet<_> = (old.iter().flat_map(Manifest::all_files))
            .map(|file| (&file.path, &file.checksum))
            .collect();
        let is_new = |file: &&FileEntry| !kept.contains(&(&file.path, &file.checksum));
        let (mut names, mut uploads) = (HashMap::new(), Vec::new());
        for file in publication.manifest.all_files().filter(is_new) {
            let unique = checksum(format!("{} {}", publication.salt, file.checksum).as_bytes());
            let name = published_name(stem_of(&file.path).unwrap_or("file"), &unique);
            let upload = Upload {
                path: publication.folder.join(&file.path),
                bytes: file.bytes,
                url: self.url.join(&name)?,
            };
            uploads.extend(names.insert(&*file.path, name).is_none().then_some(upload));
        }
        let manifest = renamed(publication.manifest, &names);
        let json = Bytes::from(manifest.to_json());
        // The same bytes would keep their ETag, so other writers could still publish what this deletes.
        if base.is_some_and(|head| head.json == json) {
            return Ok(());
        }
        let own = Vec::from_iter(uploads.iter().map(|upload| upload.url.clone()));

        let mut now = self.find_head()?;
        let mut found = HashMap::new();
        if now.as_ref() == base {
            let written = self.data_files()?;
            uploads.retain(|upload| written.get(upload.url.name()) != Some(&upload.bytes));
            let writer = Bucket::with_timeout(&self.url, Some(UPLOAD_TIMEOUT))?;
            writer.upload(&self.url, &uploads, publication.memory)?;
            // In this order, since the manifest of an earlier attempt may take effect at any time.
            found = self.data_files()?;
            now = self.find_head()?;
        }
        if now.as_ref() == base {
            let unlisted = self.unlisted(&manifest, found)?;
            let Err(failure) = self.put_manifest(&json, base) else {
                self.delete(unlisted);
                return Ok(());
            };
            let doubt = "; if `hopfeed info` does not show the new store, run the command again";
            now = self.find_head().map_err(|error| error.adding(doubt))?;
            if now.as_ref() == base {
                // A write that got no answer may still be on its way.
                return Err(match failure.kind {
                    ErrorKind::Interrupted | ErrorKind::Unavailable => failure.adding(doubt),
                    _ => failure,
                });
            }
            // The reply was lost, or the library's second attempt has met the first.
            if now.as_ref().is_some_and(|head| head.json == json) {
                self.delete(unlisted);
                return Ok(());
            }
        }
        // Another writer may have added to this very store already.
        let lists_own = |head: &Head| {
            let text = String::from_utf8_lossy(&head.json);
            head.json == json || own.iter().any(|url| text.contains(url.name()))
        };
        if now.as_ref().is_some_and(lists_own) {
            return Ok(());
        }
        self.delete(own);
        Err(self.overtaken())
    }

    fn put_manifest(&self, json: &Bytes, base: Option<&Head>) -> Result<()> {
        let key = self.url.join(MANIFEST_FILE)?.key;
        let mode = base.map_or(PutMode::Create, |of| PutMode::Update(of.version.clone()));
        retrying(|| {
            let client = self.bucket.client();
            let put = client.put_opts(&key, json.clone().into(), mode.clone().into());
            self.bucket.wait(&self.url, put).map(drop)
        })
    }

    /// The size of each, by its name.
    fn data_files(&self) -> Result<HashMap<String, u64>> {
        let objects = self.bucket.list_level(&self.url)?.objects.into_iter();
        let sized = objects.map(|Object { url, bytes, .. }| (url.name().to_owned(), bytes));
        Ok(sized.filter(|(name, _)| stem_of(name).is_some()).collect())
    }

    /// Those of `found` that the manifest does not list. It fails unless all that it lists are there.
    fn unlisted(&self, manifest: &Manifest, found: HashMap<String, u64>) -> Result<Vec<ObjectUrl>> {
        let mut listed = HashSet::new();
        for file in manifest.all_files() {
            if found.get(&file.path) != Some(&file.bytes) {
                let problem = "it is missing or has another size, so the store was not changed";
                let url = self.url.join(&file.path)?;
                return Err(BucketError::new(ErrorKind::Damaged, url, problem));
            }
            listed.insert(&file.path);
        }
        let others = found.keys().filter(|name| !listed.contains(name));
        others.map(|name| self.url.join(name)).collect()
    }

    /// What stays costs only room, and the next publication deletes it.
    fn delete(&self, urls: Vec<ObjectUrl>) {
        let delete = || {
            let keys = Vec::from_iter(urls.iter().map(|url| Ok(url.key.clone())));
            let deleted = (self.bucket.client()).delete_stream(stream::iter(keys).boxed());
            let is_gone = |error: &_| matches!(error, object_store::Error::NotFound { .. });
            (deleted.filter(move |each| std::future::ready(!each.as_ref().is_err_and(is_gone))))
                .try_collect::<Vec<_>>()
        };
        if let Err(error) = self.bucket.send(&self.url, delete) {
            tracing::warn!("objects that the store does not need were not deleted: {error}");
        }
    }

    /// For a writer whose base has been replaced.
    pub fn overtaken(&self) -> BucketError {
        let problem = "another writer has published this store meanwhile, and its work is kept; \
                       run the command again";
        BucketError::new(ErrorKind::Changed, &self.url, problem)
    }
}

/// It goes by the JSON, so that no kind of file can be forgotten.
fn renamed(manifest: &Manifest, names: &HashMap<&str, String>) -> Manifest {
    fn rename(value: &mut Value, names: &HashMap<&str, String>) {
        match value {
            Value::Object(members) if members.contains_key("checksum") => {
                let path = members.get("path").and_then(Value::as_str);
                if let Some(name) = path.and_then(|path| names.get(path)) {
                    members.insert("path".into(), name.clone().into());
                }
            }
            Value::Object(members) => members.values_mut().for_each(|each| rename(each, names)),
            Value::Array(items) => items.iter_mut().for_each(|each| rename(each, names)),
            _ => {}
        }
    }
    let mut value = serde_json::to_value(manifest).expect("it has only text keys");
    rename(&mut value, names);
    serde_json::from_value(value).expect("only names have changed")
}
