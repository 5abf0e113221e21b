//! Lets a build read and write object storage, though its stages know only local files.
//!
//! Before the stages, `inputs` copies the objects that the spec names to the disk. After them,
//! `output` publishes the folder that they have written in the store's bucket.

mod inputs;
mod listing;
mod output;
mod preview;

use std::path::{Path, PathBuf};

use hopfeed_bucket::{
    Bucket, BucketError, ErrorKind, LockedFolder, ObjectUrl, redact_urls, refuse_url,
};
use hopfeed_store::Store;
use hopfeed_store::manifest::Manifest;
use inputs::Inputs;
pub use inputs::split_at_mirror;
use output::Output;
pub use output::unread_rows;
pub use preview::Preview;

use crate::plan::Goal;
use crate::spec::Spec;
use crate::work::{Folder, INPUTS};
use crate::{BuildError, Options, Result};

/// Where a build runs: a local folder, and what it has to do with buckets.
pub struct Site {
    /// The store's own, or one that stands in for its URL.
    pub folder: PathBuf,
    output: Option<Output>,
    inputs: Option<Inputs>,
}

impl Site {
    /// It refuses what it can before anything is downloaded.
    pub fn claim(spec: &Spec, store: &Path, options: &Options, goal: Goal) -> Result<Self> {
        if let Some(scratch) = &options.scratch {
            refuse_url(scratch, "--scratch is a folder on a disk")?;
        }
        let urls = inputs::urls_of(spec)?;
        let output = (ObjectUrl::of_path(store)?)
            .map(|url| Output::claim(&url, options, goal))
            .transpose()?;
        let folder = output.as_ref().map_or(store.into(), Output::folder);
        let inputs = (!urls.is_empty()).then(|| {
            let may_replace = output
                .is_none()
                .then_some(options.overwrite || goal != Goal::Build);
            Inputs::claim(urls, &folder, options, may_replace)
        });
        Ok(Self {
            inputs: inputs.transpose()?,
            folder,
            output,
        })
    }

    /// The number after that of the store which a build replaces, so that no number means two graphs.
    pub fn next_version(&self) -> u64 {
        let base = match &self.output {
            Some(output) => output.base(),
            None => Manifest::read_unmigrated(&self.folder).ok(),
        };
        base.map_or(1, |manifest| manifest.version + 1)
    }

    pub fn is_in_bucket(&self) -> bool {
        self.output.is_some()
    }

    /// Returns the spec with local paths in place of its URLs.
    pub fn fetch_inputs(&mut self, spec: &Spec, options: &Options) -> Result<Spec> {
        match &mut self.inputs {
            Some(inputs) => inputs.fetch(spec, options.check_disk),
            None => Ok(spec.clone()),
        }
    }

    /// Makes the folder ready for the build with this fingerprint.
    pub fn prepare(&mut self, spec: &Spec, fingerprint: &str) -> Result<()> {
        (self.output.as_mut()).map_or(Ok(()), |output| output.prepare(spec, fingerprint))
    }

    /// Fails if an input is no longer the object that was copied.
    pub fn check_inputs(&self) -> Result<()> {
        self.inputs.as_ref().map_or(Ok(()), Inputs::check_unchanged)
    }

    /// Publishes the folder's store in the bucket, if it belongs in one.
    pub fn upload(&self, options: &Options) -> Result<()> {
        (self.output.as_ref()).map_or(Ok(()), |output| output.publish(options.memory / 2))
    }

    /// Deletes the local copies, unless the same command can go on from them. What is returned
    /// names URLs in place of those copies.
    pub fn close(self, outcome: Result<Vec<String>>) -> Result<Vec<String>> {
        let goes_on = match &outcome {
            Ok(_) => false,
            Err(BuildError::Bucket(error)) => error.may_pass(),
            Err(BuildError::Displaced) => true,
            Err(_) => Folder::has_unfinished_work(&self.folder),
        };
        let with_urls = |text: String| {
            let text = match &self.inputs {
                Some(inputs) => inputs.with_urls(&text),
                None => text,
            };
            match &self.output {
                Some(output) => output.with_url(&text),
                None => text,
            }
        };
        let outcome = match outcome {
            Ok(lines) => Ok(lines.into_iter().map(with_urls).collect()),
            Err(error) => Err(match with_urls(error.to_string()) {
                problem if problem == error.to_string() => error,
                problem => BuildError::Invalid { problem },
            }),
        };
        // A build that was killed here may have had other inputs.
        let left = self.folder.join(INPUTS);
        if outcome.is_ok()
            && self.inputs.is_none()
            && left.exists()
            && let Ok(Some(left)) = LockedFolder::try_lock(&left)
        {
            left.remove();
        }
        let of_failure = (self.inputs.as_ref()).filter(|_| outcome.is_err() && !goes_on);
        if let Some(path) = of_failure.and_then(Inputs::worth_keeping) {
            tracing::warn!("the copies of the input stay in {path:?} for the next attempt");
            (self.output.iter()).for_each(Output::disown);
            return outcome;
        }
        if let Some(inputs) = self.inputs.filter(|of| !goes_on || of.has_no_copies()) {
            inputs.remove();
        }
        if let Some(output) = self.output.filter(|_| !goes_on) {
            output.remove();
        }
        outcome
    }
}

/// The store that an addition starts from, whose files are in `folder`.
pub fn open_to_add(spec: &Spec, store: &Path, folder: &Path) -> Result<Store> {
    Ok(match ObjectUrl::is_url(store) {
        true => Store::open_without(folder, |manifest| output::unread_files(spec, manifest))?,
        false => Store::open(folder)?,
    })
}

/// The text of a spec, if it is in a bucket.
pub fn fetch_spec(path: &Path) -> Result<Option<String>> {
    let Some(url) = ObjectUrl::of_path(path)? else {
        return Ok(None);
    };
    let text = String::from_utf8(Bucket::of(&url)?.read(&url)?.into());
    let not_text = |_| BucketError::new(ErrorKind::Invalid, &url, "a spec is text in UTF-8");
    Ok(Some(text.map_err(not_text)?))
}

/// Paths in the spec start at its own folder.
pub fn parse_spec(path: &Path, text: String) -> Result<Spec> {
    // The parser quotes the line at fault.
    let spec = (text.parse::<Spec>())
        .map_err(|cause| BuildError::file(path, redact_urls(&cause.to_string())))?;
    Ok(Spec {
        folder: path.parent().unwrap_or(path).to_owned(),
        fetched_text: ObjectUrl::is_url(path).then_some(text),
        ..spec
    })
}

/// A path as messages quote it, without the quotes.
fn as_quoted(path: impl AsRef<Path>) -> String {
    let quoted = format!("{:?}", path.as_ref());
    quoted[1..quoted.len() - 1].into()
}
