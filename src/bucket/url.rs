//! `s3://BUCKET/KEY`, and the same with `gs` and `az`. The key is literal text, as for the clouds'
//! own tools, so `%20` is three characters and `?` is no query.

use std::fmt;
use std::path::Path;

use object_store::path::Path as Key;

use crate::{BucketError, ErrorKind, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Cloud {
    S3,
    Google,
    Azure,
}

const SCHEMES: [(&str, Cloud); 3] = [
    ("s3", Cloud::S3),
    ("gs", Cloud::Google),
    ("az", Cloud::Azure),
];
/// After a `?`, these show a signed query and not a glob.
const QUERY_SIGNS: [&str; 5] = ["&", "sig=", "signature=", "token=", "credential="];
const HIDDEN: &str = "***";

/// An object, or a folder of objects. It holds no secret, so it can be shown.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectUrl {
    pub(crate) cloud: Cloud,
    pub(crate) bucket: String,
    pub(crate) key: Key,
}

impl ObjectUrl {
    /// `None` for a local path. It also takes `s3:/BUCKET`, which libraries of paths make of a URL.
    pub fn of_path(path: &Path) -> Result<Option<Self>> {
        let text = path.to_string_lossy();
        let Some((scheme, rest)) = text.split_once(":/").filter(|(of, _)| could_be_scheme(of))
        else {
            return Ok(None);
        };
        let refuse = |problem: &str| {
            let shown = redact_urls(&format!("{scheme}://{}", rest.trim_start_matches('/')));
            Err(BucketError::new(ErrorKind::Invalid, shown, problem))
        };
        let Some(&(_, cloud)) = SCHEMES.iter().find(|(known, _)| *known == scheme) else {
            return match rest.starts_with('/') {
                true => refuse("only s3://, gs:// and az:// name object storage"),
                false => Ok(None),
            };
        };
        let rest = rest.strip_prefix('/').unwrap_or(rest);
        if user_end(rest).is_some() || query_start(rest).is_some() {
            return refuse(
                "a URL cannot hold a user, a password or a signed query; give credentials in \
                 environment variables",
            );
        }
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-._".contains(letter);
        if !bucket.starts_with(|first: char| first.is_ascii_alphanumeric())
            || !bucket.chars().all(is_plain)
        {
            return refuse("it does not start with the name of a bucket");
        }
        match Key::parse(key) {
            Ok(parsed) if path.to_str().is_some() && !key.starts_with('/') => Ok(Some(Self {
                cloud,
                bucket: bucket.into(),
                key: parsed,
            })),
            _ => refuse("a key is UTF-8 with no `.`, `..`, `//` or control character in its path"),
        }
    }

    /// Whether [`ObjectUrl::of_path`] takes this for a URL, be it a valid one or not.
    pub fn is_url(path: &Path) -> bool {
        !matches!(Self::of_path(path), Ok(None))
    }

    pub fn is_scheme(text: &str) -> bool {
        SCHEMES.iter().any(|(scheme, _)| *scheme == text)
    }

    pub fn scheme(&self) -> &'static str {
        let found = SCHEMES.iter().find(|(_, cloud)| *cloud == self.cloud);
        found.expect("each cloud has a scheme").0
    }

    pub fn bucket(&self) -> &str {
        &self.bucket
    }

    /// It has no `/` at either end, and is empty for a whole bucket.
    pub fn key(&self) -> &str {
        self.key.as_ref()
    }

    /// The last part of the key, or else the bucket.
    pub fn name(&self) -> &str {
        self.key.filename().unwrap_or(&self.bucket)
    }

    pub(crate) fn with_key(&self, key: Key) -> Self {
        Self {
            cloud: self.cloud,
            bucket: self.bucket.clone(),
            key,
        }
    }

    pub fn parent(&self) -> Option<Self> {
        let above = self.key().rsplit_once('/').map_or("", |(above, _)| above);
        let above = Key::parse(above).expect("a part of a key is one");
        (!self.key().is_empty()).then(|| self.with_key(above))
    }

    /// Follows a relative path, in which `..` goes up as far as the bucket.
    pub fn join(&self, path: &str) -> Result<Self> {
        let refuse = |problem: &str| {
            BucketError::new(ErrorKind::Invalid, self, format!("{path:?} {problem}"))
        };
        let mut names = Vec::from_iter(self.key().split_terminator('/'));
        for name in path.split('/') {
            match name {
                "" | "." => {}
                ".." => _ = names.pop().ok_or_else(|| refuse("leaves the bucket"))?,
                _ => names.push(name),
            }
        }
        let key = Key::parse(names.join("/")).map_err(|_| refuse("has a control character"))?;
        Ok(self.with_key(key))
    }

    /// The rest of the key, if this lies within `folder`.
    pub fn below(&self, folder: &Self) -> Option<&str> {
        match folder.key() {
            "" => Some(self.key()).filter(|key| !key.is_empty()),
            above => self.key().strip_prefix(above)?.strip_prefix('/'),
        }
    }
}

impl fmt::Display for ObjectUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.key().is_empty() { "" } else { "/" };
        let (scheme, bucket, key) = (self.scheme(), &self.bucket, self.key());
        write!(formatter, "{scheme}://{bucket}{slash}{key}")
    }
}

/// For a place that takes only local paths. `problem` says what to do instead.
pub fn refuse_url(path: &Path, problem: &str) -> Result<()> {
    match ObjectUrl::of_path(path)? {
        Some(url) => Err(BucketError::new(ErrorKind::Invalid, url, problem)),
        None => Ok(()),
    }
}

fn could_be_scheme(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphabetic())
        && (text.chars()).all(|letter| letter.is_ascii_alphanumeric() || letter == '+')
}

/// Where the `@` after a user and password is. A secret key may hold a `/`.
fn user_end(after_scheme: &str) -> Option<usize> {
    let authority = after_scheme.split('/').next().unwrap_or_default();
    match authority.contains(':') {
        true => after_scheme.rfind('@'),
        false => authority.rfind('@'),
    }
}

fn query_start(text: &str) -> Option<usize> {
    let start = text.find('?')?;
    let query = text[start..].to_lowercase();
    (QUERY_SIGNS.iter().any(|sign| query.contains(sign))).then_some(start)
}

/// Libraries of paths make one slash of a URL's two. Any other `:/` may start a secret key.
fn starts_after_schemes(text: &str) -> impl Iterator<Item = usize> {
    text.match_indices(":/").filter_map(|(at, _)| {
        let is_known = SCHEMES
            .iter()
            .any(|(scheme, _)| text[..at].ends_with(scheme));
        match text[at..].starts_with("://") {
            true => Some(at + 3),
            false => is_known.then_some(at + 2),
        }
    })
}

/// Hides the users, passwords and signed queries of all URLs in a text.
pub fn redact_urls(text: &str) -> String {
    let starts = Vec::from_iter(starts_after_schemes(text).chain([text.len()]));
    let mut redacted = text[..starts[0]].to_owned();
    for piece in starts.windows(2).map(|ends| &text[ends[0]..ends[1]]) {
        let (mut url, rest) = piece.split_at(piece.find(['"', '\n']).unwrap_or(piece.len()));
        let query = query_start(url);
        url = &url[..query.unwrap_or(url.len())];
        match user_end(url) {
            Some(end) => redacted.extend([HIDDEN, &url[end..]]),
            None => redacted += url,
        }
        redacted.extend(query.into_iter().flat_map(|_| ["?", HIDDEN]));
        redacted += rest;
    }
    redacted
}
