//! A store's versions. `manifest.json` is the newest, and lists the manifests of the earlier ones.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};

use super::manifest::{FORMAT_VERSION, FileEntry, Manifest, is_default};
use super::{StoreError, digest, published_name};

/// What made a version.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Change {
    /// `append`, `add` or `remove`. Empty for a build.
    pub command: String,
    /// For an append or a removal: its name if it had one, and when it was made, in seconds since 1970.
    #[serde(skip_serializing_if = "is_default")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub time: Option<i64>,
}

impl Change {
    pub fn now(command: &str) -> Self {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            command: command.into(),
            name: None,
            time: Some(now.as_secs() as i64),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct History {
    /// The lineage of the version that the build made. Absent in that one.
    #[serde(skip_serializing_if = "is_default")]
    pub first: Option<String>,
    /// Oldest first.
    pub earlier: Vec<EarlierVersion>,
    /// The data files that only those use.
    pub retained: Vec<FileEntry>,
    /// The version that each named append has made. A name outlasts its version.
    pub append_names: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EarlierVersion {
    pub summary: VersionSummary,
    pub fingerprint: String,
    pub manifest: FileEntry,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VersionSummary {
    pub version: u64,
    pub change: Change,
    pub num_nodes: u64,
    pub num_edges: u64,
}

impl Manifest {
    pub fn summary(&self) -> VersionSummary {
        VersionSummary {
            version: self.version,
            change: self.change.clone(),
            num_nodes: self.node_types.iter().map(|of| of.num_nodes()).sum(),
            num_edges: self.edge_types.iter().map(|of| of.num_edges()).sum(),
        }
    }

    /// The numbers of all versions, ascending.
    pub fn versions(&self) -> Vec<u64> {
        let earlier = self.history.earlier.iter().map(|of| of.summary.version);
        earlier.chain([self.version]).collect()
    }

    /// The same for all versions that stem from one build, or from builds of the same data.
    pub fn lineage(&self) -> String {
        self.history.first.clone().unwrap_or_else(|| {
            let nodes = self.node_types.iter().map(|of| (of.digest(), &of.columns));
            let edges = self
                .edge_types
                .iter()
                .map(|of| (of.digest.clone(), &of.columns));
            let digests = nodes
                .chain(edges)
                .flat_map(|(own, columns)| columns.iter().map(|of| of.digest.clone()).chain([own]));
            digest::checksum(String::from_iter(digests).as_bytes())
        })
    }

    /// The files of all versions.
    pub fn all_files(&self) -> impl Iterator<Item = &FileEntry> {
        let manifests = self.history.earlier.iter().map(|of| &of.manifest);
        self.files().chain(&self.history.retained).chain(manifests)
    }

    /// Where the manifest of an earlier version is.
    pub fn file_of_version(&self, version: u64) -> Result<&FileEntry, StoreError> {
        let mut earlier = self.history.earlier.iter();
        let found = earlier.find(|of| of.summary.version == version);
        found
            .map(|of| &of.manifest)
            .ok_or_else(|| StoreError::NoVersion {
                version,
                known: self.versions(),
            })
    }

    /// One of the versions of the store in `folder`, whose newest this is.
    pub fn of_version(&self, folder: &Path, version: Option<u64>) -> Result<Self, StoreError> {
        let Some(version) = version.filter(|&wanted| wanted != self.version) else {
            return Ok(self.clone());
        };
        let file = self.file_of_version(version)?;
        let path = file.path_in(folder)?;
        let json = std::fs::read(&path).map_err(StoreError::reading(&path))?;
        match digest::checksum(&json) == file.checksum {
            true => Self::from_json(folder, &json),
            false => Err(StoreError::Damaged {
                what: format!("{path:?}"),
                problem: "its checksum is wrong".into(),
            }),
        }
    }

    /// Makes this the version after `old`, which is kept. Returns the file that has to be written
    /// for that, and its content.
    pub fn follow(&mut self, old: &Self, change: Change) -> (FileEntry, Vec<u8>) {
        let archived = Self {
            format_version: FORMAT_VERSION,
            history: History {
                first: old.history.first.clone(),
                ..History::default()
            },
            ..old.clone()
        };
        let json = archived.to_json();
        let checksum = digest::checksum(&json);
        let file = FileEntry {
            path: published_name(&format!("version{}", old.version), &checksum),
            bytes: json.len() as u64,
            checksum,
        };
        (self.format_version, self.version) = (FORMAT_VERSION, old.version + 1);
        self.history = old.history.clone();
        self.history.first = Some(old.lineage());
        self.history.earlier.push(EarlierVersion {
            summary: old.summary(),
            fingerprint: old.fingerprint(),
            manifest: file.clone(),
        });
        (self.history.append_names).extend(change.name.clone().map(|name| (name, self.version)));
        self.change = change;
        self.retain(old.history.retained.iter().chain(old.files()));
        (file, json)
    }

    /// Keeps those of the earlier versions' files that this one does not use itself.
    pub fn retain<'a>(&mut self, files: impl Iterator<Item = &'a FileEntry>) {
        let mut seen: HashSet<String> = self.files().map(|file| file.path.clone()).collect();
        let others = files.filter(|file| seen.insert(file.path.clone()));
        self.history.retained = others.cloned().collect();
    }
}

/// Such as `1, 4 to 9`.
pub fn spell_versions(versions: &[u64]) -> String {
    let runs = versions.chunk_by(|one, next| one + 1 == *next);
    let spelled = runs.map(|run| match run {
        [first, .., last] => format!("{first} to {last}"),
        _ => run[0].to_string(),
    });
    Vec::from_iter(spelled).join(", ")
}
