//! Copies just the first rows of the tables in a bucket's folder, for `hopfeed init`.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use hopfeed_bucket::{Bucket, Object, ObjectUrl};
use parquet::file::FOOTER_SIZE;
use parquet::file::metadata::{FooterTail, ParquetMetaDataReader, RowGroupMetaData};
use tempfile::TempDir;

use super::{as_quoted, listing};
use crate::input::{Signature, format_of};
use crate::{BuildError, Result};

/// What is copied of any object. For text, it holds the first rows.
const HEAD_BYTES: u64 = 16 << 20;

/// A folder in which an empty file stands in for each object, until that is fetched.
pub struct Preview {
    url: ObjectUrl,
    bucket: Bucket,
    copy: TempDir,
    objects: HashMap<PathBuf, Object>,
}

impl Preview {
    pub fn of(url: &ObjectUrl) -> Result<Self> {
        let bucket = Bucket::of(url)?;
        let found = listing::within(&bucket, url)?;
        // Other users of the machine may have no right to the bucket.
        let copy = (tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o700))
            .tempdir())
        .map_err(BuildError::writing(&std::env::temp_dir()))?;
        let path = |of: &ObjectUrl| copy.path().join(of.below(url).unwrap_or_default());
        listing::stand_in(&found, path)?;
        let objects = found.objects.into_iter().map(|of| (path(&of.url), of));
        Ok(Self {
            url: url.clone(),
            objects: objects.collect(),
            bucket,
            copy,
        })
    }

    pub fn folder(&self) -> &Path {
        self.copy.path()
    }

    /// Puts the URL in place of the folder.
    pub fn with_url(&self, text: &str) -> String {
        text.replace(&as_quoted(self.folder()), &self.url.to_string())
    }

    /// Fills a file as far as a reader of its first `rows` goes. The rest may be holes.
    pub fn fetch(&self, path: &Path, rows: usize) -> Result<()> {
        let (object, failed) = (&self.objects[path], BuildError::writing(path));
        let fetch = |range| self.bucket.fetch_range(object, range, path);
        fetch(0..object.bytes.min(HEAD_BYTES))?;
        if object.bytes <= HEAD_BYTES {
            return Ok(());
        }
        let file = (File::options().read(true).write(true).open(path)).map_err(&failed)?;
        let end = match format_of(path)? {
            Signature::Parquet => self.end_of_rows(object, (path, &file), rows)?,
            Signature::Arrow => object.bytes,
            _ if crate::input::is_packed(path)? => HEAD_BYTES,
            // Half a line would pass for a row with too few cells.
            _ => {
                let last = memchr::memrchr(b'\n', &fs::read(path).map_err(&failed)?);
                return last.map_or(Ok(()), |at| file.set_len(at as u64 + 1).map_err(failed));
            }
        };
        Ok(fetch(HEAD_BYTES..end.clamp(HEAD_BYTES, object.bytes))?)
    }

    /// Fetches a Parquet file's footer, which says where the row groups of its first `rows` end.
    fn end_of_rows(
        &self,
        object: &Object,
        (path, file): (&Path, &File),
        rows: usize,
    ) -> Result<u64> {
        let (mut tail, start) = ([0; FOOTER_SIZE], object.bytes - FOOTER_SIZE as u64);
        self.bucket.fetch_range(object, start..object.bytes, path)?;
        (file.read_exact_at(&mut tail, start)).map_err(BuildError::reading(path))?;
        // The reader is left to report a damaged footer.
        let length = FooterTail::try_new(&tail).map_or(0, |tail| tail.metadata_length() as u64);
        (self.bucket).fetch_range(object, start.saturating_sub(length)..start, path)?;
        let Ok(footer) = ParquetMetaDataReader::new().parse_and_finish(file) else {
            return Ok(0);
        };
        let mut left = rows as i64;
        let is_read = |group: &&RowGroupMetaData| {
            let after = left.saturating_sub(group.num_rows());
            std::mem::replace(&mut left, after) > 0
        };
        let groups = footer.row_groups().iter().take_while(is_read);
        let ends = groups.flat_map(RowGroupMetaData::columns).map(|chunk| {
            let start = (chunk.dictionary_page_offset()).unwrap_or(chunk.data_page_offset());
            start.saturating_add(chunk.compressed_size()).max(0) as u64
        });
        Ok(ends.max().unwrap_or(0))
    }
}
