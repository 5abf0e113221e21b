//! `hopfeed versions`, `compact` and `remove`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use bytesize::ByteSize;
use hopfeed_build::{self as build, read_manifest};
use hopfeed_store::manifest::{FileEntry, Manifest};
use hopfeed_store::versions::{VersionSummary, spell_versions};

use super::Outcome;
use super::build_flags::Resources;

/// List a store's versions, oldest first
#[derive(Debug, clap::Args)]
pub struct Versions {
    /// The store's folder or URL
    store: PathBuf,
    /// Print one line of JSON for each version
    #[arg(long)]
    json: bool,
}

/// Merge a store's appends into its files, and drop old versions
///
/// No batch changes, and the newest version keeps its number. Servers go on serving meanwhile.
#[derive(Debug, clap::Args)]
pub struct Compact {
    /// The store's folder or URL
    store: PathBuf,
    /// Keep only the newest N versions, and delete the files that none of them uses [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    keep: Option<u32>,
    #[command(flatten)]
    resources: Resources,
}

/// Make a new version of a store without some columns
#[derive(Debug, clap::Args)]
pub struct Remove {
    /// The store's folder or URL
    store: PathBuf,
    /// That column of every type, or as TYPE/NAME of one
    #[arg(long, value_name = "NAME", required = true)]
    column: Vec<String>,
    #[command(flatten)]
    resources: Resources,
}

impl Versions {
    pub fn run(self) -> Outcome {
        let (manifest, out) = (read_manifest(&self.store)?, &mut io::stdout().lock());
        let earlier = manifest.history.earlier.iter().map(|of| of.summary.clone());
        let mut versions = earlier.chain([manifest.summary()]);
        if self.json {
            return versions
                .try_for_each(|of| Ok(writeln!(out, "{}", serde_json::to_string(&of)?)?));
        }
        writeln!(
            out,
            "{:>7} {:>13} {:>14}  made by",
            "version", "nodes", "edges"
        )?;
        for of in versions {
            writeln!(
                out,
                "{:>7} {:>13} {:>14}  {}",
                of.version,
                of.num_nodes,
                of.num_edges,
                maker(&of)
            )?;
        }
        report(&manifest)
    }
}

impl Compact {
    pub fn run(self) -> Outcome {
        let keep = self.keep.map(|count| count as usize);
        report(&build::compact(
            &self.store,
            keep,
            &self.resources.options(false),
        )?)
    }
}

impl Remove {
    pub fn run(self) -> Outcome {
        report(&build::remove(
            &self.store,
            &self.column,
            &self.resources.options(false),
        )?)
    }
}

fn maker(VersionSummary { change, .. }: &VersionSummary) -> String {
    let command = if change.command.is_empty() {
        "build"
    } else {
        &change.command
    };
    let name = change.name.as_ref().map(|name| format!(" {name:?}"));
    // A manifest from elsewhere may have any number, and the formatter takes only years to 9999.
    let seconds = change
        .time
        .and_then(|time| u64::try_from(time).ok())
        .filter(|&time| time < 1 << 37);
    let time =
        seconds.map(|seconds| humantime::format_rfc3339(UNIX_EPOCH + Duration::from_secs(seconds)));
    let time = time.map(|time| format!(" at {time}"));
    format!(
        "{}{}{}",
        command.escape_debug(),
        name.unwrap_or_default(),
        time.unwrap_or_default()
    )
}

fn bytes<'a>(files: impl Iterator<Item = &'a FileEntry>) -> u64 {
    files.fold(0, |sum, file| sum.saturating_add(file.bytes))
}

/// Says what the versions take, and what a compaction would gain.
fn report(manifest: &Manifest) -> Outcome {
    let (out, own) = (&mut io::stdout().lock(), bytes(manifest.files()));
    let size = |bytes| ByteSize(bytes).display().si();
    write!(out, "version {} takes {}", manifest.version, size(own))?;
    match manifest.segments.len() {
        0 => writeln!(out)?,
        1 => writeln!(out, ", with an append that is not compacted")?,
        count => writeln!(out, ", with {count} appends that are not compacted")?,
    }
    let versions = manifest.versions();
    let earlier = &versions[..versions.len() - 1];
    if !earlier.is_empty() {
        let more = size(bytes(manifest.all_files()) - own);
        writeln!(
            out,
            "the earlier versions ({}) take {more} more, which `hopfeed compact --keep 1` frees",
            spell_versions(earlier)
        )?;
    }
    Ok(())
}
