//! Finds the objects that a URL may stand for: a file, an array in a `.npz`, a folder or a glob.
//!
//! It may find more than the table has. `plan::parts` chooses among them, as it does on a disk.

use std::fs::{self, File};
use std::path::PathBuf;

use glob::{MatchOptions, Pattern};
use hopfeed_bucket::{Bucket, BucketError, ErrorKind, Listing, ObjectUrl};

use crate::plan::{is_hidden, is_wild};
use crate::{BuildError, Result};

pub fn find(bucket: &Bucket, url: &ObjectUrl) -> Result<Listing> {
    let only = |object| Listing {
        objects: vec![object],
        ..Listing::default()
    };
    // The right to a folder's objects need not cover the folder's own key. And the reply to a HEAD
    // has no body, so only the listing's can say that a token has expired.
    let refusal = match bucket.find(url) {
        Ok(Some(object)) if object.bytes > 0 => return Ok(only(object)),
        Ok(empty) => Ok(empty),
        Err(error) if matches!(error.kind, ErrorKind::Denied | ErrorKind::Invalid) => Err(error),
        Err(error) => return Err(error.into()),
    };
    let within = bucket.list(url)?;
    if !within.objects.is_empty() || !within.folders.is_empty() {
        return Ok(visible(within, url));
    }
    if is_wild(url.key()) {
        return matching(bucket, url);
    }
    let archive = match (refusal?, url.parent()) {
        (None, Some(parent)) => bucket
            .find(&parent)
            .ok()
            .flatten()
            .filter(|of| of.bytes > 0),
        (empty, _) => empty,
    };
    let problem = "there is no such object, and none below it";
    let missing = || BucketError::new(ErrorKind::NotFound, url, problem).into();
    archive.map(only).ok_or_else(missing)
}

/// For a URL that can only be a folder.
pub fn within(bucket: &Bucket, url: &ObjectUrl) -> Result<Listing> {
    let found = bucket.list(url)?;
    if found.objects.is_empty() {
        let problem = "there is no object below it";
        return Err(BucketError::new(ErrorKind::NotFound, url, problem).into());
    }
    Ok(visible(found, url))
}

/// Makes a listing's folders on the disk, and an empty file for each of its objects.
pub fn stand_in(found: &Listing, path_of: impl Fn(&ObjectUrl) -> PathBuf) -> Result<()> {
    for folder in found.folders.iter().map(&path_of) {
        fs::create_dir_all(&folder).map_err(BuildError::writing(&folder))?;
    }
    for path in found.objects.iter().map(|of| path_of(&of.url)) {
        (fs::create_dir_all(path.parent().unwrap_or(&path)).and_then(|()| File::create(&path)))
            .map_err(BuildError::writing(&path))?;
    }
    Ok(())
}

fn matching(bucket: &Bucket, url: &ObjectUrl) -> Result<Listing> {
    let mut above = std::iter::successors(url.parent(), ObjectUrl::parent);
    let root = (above.find(|folder| !is_wild(folder.key()))).expect("a bucket's key is empty");
    let text = url.below(&root).expect("it is above");
    let compile = |text: &str| {
        Pattern::new(text).map_err(|cause| BucketError::new(ErrorKind::Invalid, url, cause))
    };
    let (pattern, first) = (compile(text)?, text.split('/').next().unwrap_or(text));
    // A bucket may hold far more than the table, so only the folders that match are listed.
    let (mut found, first) = (bucket.list_level(&root)?, compile(first)?);
    let is_entered =
        |folder: &&ObjectUrl| first.matches(folder.name()) && !is_hidden(folder.name());
    for within in bucket.list_each(&root, found.folders.iter().filter(is_entered).collect())? {
        found.objects.extend(within.objects);
        found.folders.extend(within.folders);
    }
    let options = MatchOptions {
        require_literal_separator: true,
        ..MatchOptions::new()
    };
    found.objects.retain(|object| {
        let path = object.url.below(&root).unwrap_or_default();
        let ends = path.match_indices('/').map(|(end, _)| end);
        (ends.chain([path.len()])).any(|end| pattern.matches_with(&path[..end], options))
    });
    Ok(visible(found, &root))
}

/// Leaves out what lies under a hidden name. The folders that stay are the hidden ones themselves,
/// since some of those show that the files beside them are not the table.
fn visible(mut found: Listing, root: &ObjectUrl) -> Listing {
    let is_visible =
        |url: &ObjectUrl| !(url.below(root).unwrap_or_default().split('/')).any(is_hidden);
    found.objects.retain(|object| is_visible(&object.url));
    (found.folders)
        .retain(|url| is_hidden(url.name()) && url.parent().is_some_and(|of| is_visible(&of)));
    found.folders.insert(root.clone());
    found
}
