//! Drafts a spec for a folder of tables, from their schemas and their first rows.

mod keys;
mod profile;
mod tables;
mod times;

use std::fmt::Write;
use std::path::Path;

use hopfeed_bucket::ObjectUrl;
use hopfeed_store::frame::Stype;
use profile::{ColumnProfile, SAMPLE_ROWS};
use tables::FoundTable;

use crate::input::has_rows;
use crate::remote::Preview;
use crate::{BuildError, Result};

struct Table {
    name: String,
    /// As the spec is to name it.
    file: String,
    columns: Vec<ColumnProfile>,
}

/// Returns the text of the spec.
pub fn draft_spec(folder: &Path) -> Result<String> {
    let Some(url) = ObjectUrl::of_path(folder)? else {
        return draft(folder, None);
    };
    let preview = Preview::of(&url)?;
    draft(preview.folder(), Some(&preview)).map_err(|error| match error {
        BuildError::Bucket(_) => error,
        _ => BuildError::invalid(preview.with_url(&error.to_string())),
    })
}

fn draft(folder: &Path, preview: Option<&Preview>) -> Result<String> {
    let shown = |text: &str| preview.map_or(text.into(), |of| of.with_url(text));
    let (mut tables, mut left_out) = (Vec::new(), Vec::new());
    for found in tables::list(folder)? {
        match profile(&found, preview) {
            Ok(mut columns) => {
                for why in columns.iter_mut().filter_map(|of| of.stype.as_mut().err()) {
                    *why = shown(why);
                }
                tables.push(Table {
                    name: found.name,
                    file: shown(&found.file),
                    columns,
                });
            }
            Err(error @ BuildError::Bucket(_)) => return Err(error),
            Err(error) => left_out.push(error),
        }
    }
    if tables.is_empty() {
        let problem = "holds no table; each is a Parquet, Arrow or CSV file, or a folder of them";
        return Err((left_out.into_iter().next()).unwrap_or(BuildError::file(folder, problem)));
    }
    let mut spec = format!(
        "# A draft from the names of the columns and the first {SAMPLE_ROWS} rows of each table. Check\n\
         # each guess, and remove the features that give a label away.\n"
    );
    for error in left_out {
        _ = writeln!(
            spec,
            "# Left out, to be written by hand: {}",
            comment(&shown(&error.to_string()))
        );
    }
    if tables.iter().any(|table| table.time().is_some()) {
        spec += "\ntime_unit = \"s\"  # guess: as in RelBench, the rows of one second see each other\n\
                 # fit_until = 2024-01-31  # keeps later rows out of statistics and vocabularies\n";
    }
    let ids = keys::find_ids(&tables);
    for (table, &id) in tables.iter().zip(&ids) {
        let foreign_key = |column| keys::find_target((&tables, &ids), column);
        spec += &table.section(id, foreign_key);
    }
    Ok(spec)
}

fn profile(table: &FoundTable, preview: Option<&Preview>) -> Result<Vec<ColumnProfile>> {
    crate::plan::check_name(&table.name, "node type")?;
    let parts = table.parts()?;
    let Some(preview) = preview else {
        return profile::profile_columns(&parts);
    };
    // Spark leaves parts without rows.
    let mut count = 0;
    for part in &parts {
        preview.fetch(&part.source, SAMPLE_ROWS)?;
        count += 1;
        if has_rows(part) {
            break;
        }
    }
    profile::profile_columns(&parts[..count])
}

impl Table {
    fn time(&self) -> Option<&ColumnProfile> {
        times::candidates(&self.columns).into_iter().next()
    }

    fn section<'a>(
        &'a self,
        id: Option<usize>,
        foreign_key: impl Fn(&'a ColumnProfile) -> Option<&'a Table>,
    ) -> String {
        let mut lines = vec![
            format!("\n[nodes.{}]", key(&self.name)),
            format!("file = {}", string(&self.file)),
            match id.map(|at| (string(&self.columns[at].name), self.columns[at].is_unique)) {
                Some((name, true)) => {
                    format!("id = {name}  # guess: by its name, and no value repeats")
                }
                Some((name, false)) => {
                    format!("id = {name}  # guess: by its name, but a value repeats or is null")
                }
                None => "id = false  # guess: no column looks like a key".into(),
            },
            times::lines(&self.columns),
        ];
        let (mut features, mut notes) = (Vec::new(), Vec::new());
        let others = (self.columns.iter().enumerate()).filter(|&(at, _)| Some(at) != id);
        for (_, column) in others {
            let name = key(&column.name);
            if let Some(target) = foreign_key(column) {
                let target = string(&target.name);
                lines.push(format!(
                    "foreign_keys.{name} = {target}  # guess: by its name"
                ));
                continue;
            }
            match &column.stype {
                _ if keys::looks_like_key(column) => notes.push(format!(
                    "# foreign_keys.{name} = \"\"  # it looks like a key, and no table has a key of its name"
                )),
                Ok(Stype::TextEmbedded) => notes.push(format!(
                    "# stypes.{name} = \"text_embedded\"  # guess: free text, which needs hopfeed.embed"
                )),
                Ok(stype) => features.push(format!(
                    "stypes.{name} = \"{stype}\"  # guess: {}",
                    column.reason
                )),
                Err(why) => notes.push(format!("# Left out: {name}, {}", comment(why))),
            }
        }
        if features.is_empty() {
            lines.push("stypes = {}  # no features, so the rows get a constant one; delete this line to add any".into());
        }
        [lines, features, notes].concat().join("\n") + "\n"
    }
}

/// JSON's escapes are TOML's too, which also wants one for the character DEL.
fn string(text: &str) -> String {
    (serde_json::Value::from(text).to_string()).replace('\x7f', "\\u007f")
}

fn key(name: &str) -> String {
    let is_bare = |letter: char| letter.is_ascii_alphanumeric() || "_-".contains(letter);
    match !name.is_empty() && name.chars().all(is_bare) {
        true => name.into(),
        false => string(name),
    }
}

fn comment(text: &str) -> String {
    text.replace(char::is_control, " ")
}
