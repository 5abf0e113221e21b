//! Reads and writes `manifest.json`, with its checksum, in this format and in earlier ones.

use std::path::Path;
use std::{fs, io};

use serde::Deserialize;

use super::manifest::{FORMAT_VERSION, MANIFEST_FILE, Manifest};
use super::{StoreError, digest, format_1};

/// A manifest begins with these around the checksum of all its later bytes.
const BEFORE_CHECKSUM: &str = "{\n  \"checksum\": \"";
const AFTER_CHECKSUM: &str = "\",";

impl Manifest {
    /// Refuses a store whose edge ids have to be migrated.
    pub fn read(folder: &Path) -> Result<Self, StoreError> {
        Self::read_with_json(folder).map(|(manifest, _)| manifest)
    }

    /// The same, with the bytes that were read.
    pub fn read_with_json(folder: &Path) -> Result<(Self, Vec<u8>), StoreError> {
        let json = read_json(folder)?;
        Ok((Self::from_json(folder, &json)?, json))
    }

    /// [`Manifest::read`] for bytes from elsewhere. Errors name `folder` as their place.
    pub fn from_json(folder: &Path, json: &[u8]) -> Result<Self, StoreError> {
        let manifest = Self::parse(folder, json)?;
        let outdated = manifest.outdated_types().next();
        match outdated {
            Some(_) => Err(StoreError::NeedsMigration {
                folder: folder.to_owned(),
            }),
            None => Ok(manifest),
        }
    }

    /// The edge types of a store of format 1 whose ids have gaps, or are shared by two directions.
    pub fn outdated_types(&self) -> impl Iterator<Item = usize> {
        (0..self.edge_types.len())
            .filter(|&index| self.format_version == 1 && self.edge_types[index].slots.is_some())
    }

    pub fn read_unmigrated(folder: &Path) -> Result<Self, StoreError> {
        Self::parse(folder, &read_json(folder)?)
    }

    fn parse(folder: &Path, json: &[u8]) -> Result<Self, StoreError> {
        #[derive(Deserialize)]
        struct Versioned {
            format_version: u64,
        }

        let path = folder.join(MANIFEST_FILE);
        let damaged = |error| StoreError::BadManifest {
            problem: format!("{path:?}: {error}"),
        };
        // The version is read alone, because a newer format may differ in everything else.
        let found = serde_json::from_slice::<Versioned>(json)
            .map_err(damaged)?
            .format_version;
        if found > u64::from(FORMAT_VERSION) {
            return Err(StoreError::NewerFormat { path, found });
        }
        if found == 1 {
            return format_1::parse(json).map_err(damaged);
        }
        let members = checked_members(json).ok_or_else(|| StoreError::BadManifest {
            problem: format!("{path:?} does not match its checksum"),
        })?;
        serde_json::from_slice(&[b"{", members].concat()).map_err(damaged)
    }

    /// The content of `manifest.json`, which only a manifest of the current format can have.
    pub fn to_json(&self) -> Vec<u8> {
        assert_eq!(self.format_version, FORMAT_VERSION);
        let json = serde_json::to_vec_pretty(self).expect("it has only text keys");
        let (members, checksum) = (&json[1..], digest::checksum(&json[1..]));
        let head = format!("{BEFORE_CHECKSUM}{checksum}{AFTER_CHECKSUM}");
        [head.as_bytes(), members].concat()
    }
}

fn read_json(folder: &Path) -> Result<Vec<u8>, StoreError> {
    let path = folder.join(MANIFEST_FILE);
    fs::read(&path).map_err(|cause| match cause.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => StoreError::NotAStore {
            folder: folder.to_owned(),
        },
        _ => StoreError::Io { path, cause },
    })
}

/// What follows the checksum, if it matches.
fn checked_members(json: &[u8]) -> Option<&[u8]> {
    let (checksum, rest) = json
        .strip_prefix(BEFORE_CHECKSUM.as_bytes())?
        .split_at_checked(32)?;
    let members = rest.strip_prefix(AFTER_CHECKSUM.as_bytes())?;
    (digest::checksum(members).as_bytes() == checksum).then_some(members)
}
