//! Writes local files to objects of new names, the large ones in parts.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Mutex;

use bytes::Bytes;
use hopfeed_store::locked;
use object_store::multipart::PartId;
use object_store::{MultipartId, PutOptions};

use crate::transfer::{CONNECTIONS, PIECE_BYTES, Progress, on_threads, pieces};
use crate::{Bucket, BucketError, ObjectUrl, Result};

/// S3 takes no more for one object.
const MOST_PARTS: u64 = 10_000;

pub(crate) struct Upload {
    pub path: PathBuf,
    pub bytes: u64,
    /// No other content may ever be written here.
    pub url: ObjectUrl,
}

/// An upload in parts, from its first part until it is complete.
#[derive(Default)]
struct Multipart {
    id: Option<MultipartId>,
    parts: Vec<(usize, PartId)>,
}

impl Upload {
    fn part_bytes(&self) -> u64 {
        PIECE_BYTES.max(self.bytes.div_ceil(MOST_PARTS))
    }

    fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let mut content = vec![0; (range.end - range.start) as usize];
        (File::open(&self.path).and_then(|file| file.read_exact_at(&mut content, range.start)))
            .map_err(BucketError::disk(&self.url, &self.path))?;
        Ok(content.into())
    }
}

impl Bucket {
    /// `url` names them all. The parts on their way take at most `memory`, or one part's.
    pub(crate) fn upload(&self, url: &ObjectUrl, uploads: &[Upload], memory: u64) -> Result<()> {
        let states = Vec::from_iter(uploads.iter().map(|_| Mutex::<Multipart>::default()));
        let mut jobs = Vec::new();
        for (upload, state) in uploads.iter().zip(&states) {
            let parts = pieces(upload.bytes, upload.part_bytes()).enumerate();
            jobs.extend(parts.map(|part| (upload, state, part)));
        }
        let largest = uploads.iter().map(Upload::part_bytes).max();
        let threads = CONNECTIONS.min((memory / largest.unwrap_or(PIECE_BYTES)) as usize);
        let progress = Progress::start("uploading", url, uploads.iter().map(|of| of.bytes).sum());
        let outcome = on_threads(url, threads, jobs, |(upload, state, (index, range))| {
            let (content, url) = (upload.read(range)?, &upload.url);
            let put = || {
                (self.client()).put_opts(&url.key, content.clone().into(), PutOptions::default())
            };
            match content.len() as u64 == upload.bytes {
                true => _ = self.send(url, put)?,
                false => self.put_part(upload, state, index, &content)?,
            }
            progress.advance(content.len() as u64);
            Ok(())
        });
        // The parts of an unfinished upload are in no listing, and are paid for.
        for (Upload { url, .. }, state) in uploads.iter().zip(&states) {
            if let Some(id) = &locked(state).id {
                let _ = self.wait(url, self.client().abort_multipart(&url.key, id));
            }
        }
        outcome.map(drop)
    }

    /// The first part to get here begins the upload, and the last completes it.
    fn put_part(
        &self,
        upload: &Upload,
        state: &Mutex<Multipart>,
        index: usize,
        content: &Bytes,
    ) -> Result<()> {
        let (client, url) = (self.client(), &upload.url);
        let id = match &mut locked(state).id {
            Some(id) => id.clone(),
            id => (id.insert(self.send(url, || client.create_multipart(&url.key))?)).clone(),
        };
        let put = || client.put_part(&url.key, &id, index, content.clone().into());
        let part = self.send(url, put)?;
        let mut state = locked(state);
        state.parts.push((index, part));
        if (state.parts.len() as u64) < upload.bytes.div_ceil(upload.part_bytes()) {
            return Ok(());
        }
        state.parts.sort_by_key(|(index, _)| *index);
        let parts = Vec::from_iter(state.parts.iter().map(|(_, part)| part.clone()));
        let complete = || client.complete_multipart(&url.key, &id, parts.clone());
        // After a lost reply, a second attempt is told that there is no such upload.
        if let Err(error) = self.send(url, complete)
            && (self.find(url)?).is_none_or(|object| object.bytes != upload.bytes)
        {
            return Err(error);
        }
        state.id = None;
        Ok(())
    }
}
