//! Knows a file's format and compression by the bytes that it starts with.

use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use serde::{Deserialize, Serialize};
use zip::ZipArchive;

use super::files::{Part, in_archive};
use crate::spec::unpacked_name;
use crate::work::{Task, written_bytes};
use crate::{BuildError, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Signature {
    Gzip,
    Zstd,
    Zip,
    Parquet,
    Arrow,
    Npy,
    MatrixMarket,
    /// Has no signature.
    Text,
}

const SIGNATURES: [(&[u8], Signature); 11] = [
    (b"\x1f\x8b", Signature::Gzip),
    (b"\x28\xb5\x2f\xfd", Signature::Zstd),
    // The skippable frame that pzstd starts with.
    (b"\x50\x2a\x4d\x18", Signature::Zstd),
    (b"PK\x03\x04", Signature::Zip),
    (b"PAR1\x15", Signature::Parquet),
    (b"ARROW1\0\0", Signature::Arrow),
    (b"\xff\xff\xff\xff", Signature::Arrow),
    (b"\x93NUMPY", Signature::Npy),
    (b"%%MatrixMarket", Signature::MatrixMarket),
    (b"%MatrixMarket", Signature::MatrixMarket),
    (b"\xef\xbb\xbf%%MatrixMarket", Signature::MatrixMarket),
];

/// What a name promises. A file cut before its signature must not be taken for text.
const EXTENSIONS: [&str; 6] = ["parquet", "arrow", "feather", "npy", "npz", "mtx"];

const EMPTY: &str =
    "is empty (0 bytes), as a failed write leaves a file; write it again or remove it";

fn signature(path: &Path, content: impl Read) -> Result<Signature> {
    let mut start = Vec::new();
    (content.take(32).read_to_end(&mut start)).map_err(BuildError::reading(path))?;
    let found = (SIGNATURES.iter()).find(|(magic, _)| start.starts_with(magic));
    Ok(found.map_or(Signature::Text, |found| found.1))
}

fn outer(path: &Path) -> Result<Signature> {
    signature(path, File::open(path).map_err(BuildError::reading(path))?)
}

pub fn is_packed(path: &Path) -> Result<bool> {
    use Signature::{Gzip, Zip, Zstd};
    Ok(in_archive(path).is_some() || matches!(outer(path)?, Gzip | Zstd | Zip))
}

/// The content, decompressed. Only a file that is not compressed may start past its first byte.
pub fn open(path: &Path, start: u64) -> Result<Box<dyn Read>> {
    let failed = BuildError::reading(path);
    let mut file = File::open(path).map_err(&failed)?;
    Ok(match outer(path)? {
        Signature::Gzip => Box::new(MultiGzDecoder::new(BufReader::new(file))),
        Signature::Zstd => Box::new(zstd::Decoder::new(file).map_err(failed)?),
        _ => {
            file.seek(SeekFrom::Start(start)).map_err(failed)?;
            Box::new(file)
        }
    })
}

/// The format of the content.
pub fn format_of(path: &Path) -> Result<Signature> {
    if in_archive(path).is_some() || outer(path)? == Signature::Zip {
        return Ok(Signature::Npy);
    }
    let found = signature(path, open(path, 0)?)?;
    let name = path.to_string_lossy().to_lowercase();
    let unpacked = unpacked_name(&name);
    let promised = (EXTENSIONS.iter()).find(|name| unpacked.ends_with(&format!(".{name}")));
    let problem = match (found, promised) {
        (Signature::Gzip | Signature::Zstd | Signature::Zip, _) => {
            "is compressed twice; unpack it once".into()
        }
        (Signature::Text, Some(_)) if stored_bytes(path)? == 0 => EMPTY.into(),
        (Signature::Text, Some(extension)) => {
            format!("not a .{extension} file, or one that was cut short; save it again")
        }
        (Signature::Text, None) if unpacked != name && !is_packed(path)? => {
            "is not compressed as its name says, or was cut short; save or rename it".into()
        }
        _ => return Ok(found),
    };
    Err(BuildError::file(path, problem))
}

/// The one format of all parts.
pub fn common_format(parts: &[Part]) -> Result<Signature> {
    let (first, format) = (&parts[0].path, format_of(&parts[0].path)?);
    for Part { path, .. } in &parts[1..] {
        if format_of(path)? != format {
            let empty = [first, path]
                .into_iter()
                .find(|path| stored_bytes(path).is_ok_and(|size| size == 0));
            let problem = format!(
                "is not of the format of {first:?}; move it, or choose the files with a glob"
            );
            return Err(empty.map_or(BuildError::file(path, problem), |empty| {
                BuildError::file(empty, EMPTY)
            }));
        }
    }
    Ok(format)
}

/// Copies the content of a compressed file, or of an array in a `.npz`, so that it can be sought in.
pub fn unpack(task: &Task, path: &Path, copy: &Path) -> Result<()> {
    let write = |content: &mut dyn Read| {
        let mut buffer = vec![0; task.budget.scratch_buffer(1)];
        let mut sink = task.sink(copy.to_owned(), 0, task.budget.store_buffer(1));
        loop {
            match content
                .read(&mut buffer)
                .map_err(BuildError::reading(path))?
            {
                0 => return sink.finish(),
                count => sink.write(&buffer[..count])?,
            }
            task.advance(0)?;
        }
    };
    let (archive, array) = match in_archive(path) {
        Some((archive, array)) => (archive, Some(array.trim_end_matches(".npy"))),
        None if outer(path)? == Signature::Zip => (path, None),
        None => return write(&mut open(path, 0)?),
    };
    let damaged = |cause| BuildError::file(archive, format!("not a whole .npz file: {cause}"));
    let file = File::open(archive).map_err(BuildError::reading(archive))?;
    let mut zip = ZipArchive::new(BufReader::new(file)).map_err(damaged)?;
    let arrays: Vec<String> = (zip.file_names().flatten())
        .filter_map(|name| Some(name.strip_suffix(".npy")?.to_owned()))
        .collect();
    match (array, &arrays[..]) {
        (Some(array), _) if arrays.iter().any(|name| name == array) => {
            write(&mut zip.by_name(&format!("{array}.npy")).map_err(damaged)?)
        }
        (None, [only]) => write(&mut zip.by_name(&format!("{only}.npy")).map_err(damaged)?),
        (_, []) => Err(BuildError::file(
            archive,
            "is a zip archive with no array, as .pt and .xlsx are; unpack it, or save it as .npy or CSV",
        )),
        _ => Err(BuildError::file(
            archive,
            format!("holds the arrays {arrays:?}; name one as FILE.npz/ARRAY"),
        )),
    }
}

/// The size on disk, of the whole archive for an array in one.
pub fn stored_bytes(path: &Path) -> Result<u64> {
    written_bytes(in_archive(path).map_or(path, |(archive, _)| archive))
}
