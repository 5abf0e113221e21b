//! `hopfeed init`.

use std::io::{self, Write};
use std::path::PathBuf;

use super::Outcome;

/// Print a draft spec for a folder of tables
///
/// Keys, times and stypes are guessed from the names of the columns and from their first rows, and
/// each guess is marked. Save the draft, correct it, and pass it to `hopfeed build --spec`.
#[derive(Debug, clap::Args)]
pub struct Init {
    /// Holds a file or a folder for each table, on a disk or in object storage
    folder: PathBuf,
}

impl Init {
    pub fn run(self) -> Outcome {
        let spec = hopfeed_build::draft_spec(&self.folder)?;
        Ok(io::stdout().write_all(spec.as_bytes())?)
    }
}
