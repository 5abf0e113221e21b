//! Finds the tables of a folder: each of its files, and each of its folders.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::input::Part;
use crate::plan::{is_hidden, list_parts};
use crate::spec::{Files, unpacked_name};
use crate::{BuildError, Result};

const EXTENSIONS: [&str; 6] = ["parquet", "pq", "arrow", "feather", "csv", "tsv"];

pub struct FoundTable {
    pub name: String,
    /// Absolute, so that the spec can be saved anywhere.
    pub file: String,
}

impl FoundTable {
    pub fn parts(&self) -> Result<Vec<Part>> {
        list_parts(Path::new(""), &Files::One(PathBuf::from(&self.file)))
    }
}

/// In order of name.
pub fn list(folder: &Path) -> Result<Vec<FoundTable>> {
    let (failed, mut tables) = (BuildError::reading(folder), BTreeMap::new());
    for entry in
        std::fs::read_dir(std::path::absolute(folder).map_err(&failed)?).map_err(&failed)?
    {
        let path = entry.map_err(&failed)?.path();
        let Some((file, entry)) = path
            .to_str()
            .zip(path.file_name().and_then(|of| of.to_str()))
        else {
            return Err(BuildError::file(&path, "a spec needs names in UTF-8"));
        };
        let Some(name) = table_name(folder, entry, path.is_dir())? else {
            continue;
        };
        if let Some(other) = tables.insert(name.to_owned(), file.to_owned()) {
            let problem = format!("would be the same table as {other:?}; move one away");
            return Err(BuildError::file(&path, problem));
        }
    }
    let table = |(name, file)| FoundTable { name, file };
    Ok(tables.into_iter().map(table).collect())
}

fn table_name<'a>(folder: &Path, entry: &'a str, is_folder: bool) -> Result<Option<&'a str>> {
    if entry == "_SUCCESS" || entry.starts_with("part-") || is_folder && entry.contains('=') {
        let problem = "holds the parts of one table; give the folder that has one for each table";
        return Err(BuildError::file(folder, problem));
    }
    let (stem, extension) = unpacked_name(entry).rsplit_once('.').unwrap_or((entry, ""));
    let is_table = EXTENSIONS.contains(&&*extension.to_lowercase());
    Ok(match is_table {
        _ if is_hidden(entry) => None,
        true => Some(stem.trim_end_matches(".snappy")),
        false => is_folder.then_some(entry),
    })
}
