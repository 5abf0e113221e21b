//! Decides which files a table has, and in what order, from its files, folders and globs.

use std::fs;
use std::path::{Path, PathBuf};

use crate::input::{InputTable, Part, in_archive};
use crate::remote::split_at_mirror;
use crate::spec::Files;
use crate::{BuildError, Result};

/// The column that says which split a file of [`Files::BySplit`] is.
pub const SPLIT_COLUMN: &str = "__split__";

/// Folders whose presence means that the files beside them are not the table.
const WARNING_SIGNS: [(&str, &str); 3] = [
    ("_temporary", "the job that writes it has not finished"),
    (
        "_delta_log",
        "a Delta table keeps deleted rows in its files",
    ),
    (".hoodie", "a Hudi table keeps deleted rows in its files"),
];

pub fn list(folder: &Path, files: &Files) -> Result<Vec<Part>> {
    let given: Vec<(&PathBuf, Option<&String>)> = match files {
        Files::One(path) => vec![(path, None)],
        Files::List(paths) => paths.iter().map(|path| (path, None)).collect(),
        Files::BySplit(paths) => paths
            .iter()
            .map(|(name, path)| (path, Some(name)))
            .collect(),
    };
    let mut parts = Vec::new();
    for (path, split) in given {
        let (folder, path) = split_at_mirror(path).unwrap_or((folder, path));
        let found = expand(folder, path)?;
        let has_doubtful_order = !found.is_sorted_by_key(|(path, _)| path.as_os_str());
        for (path, mut constants) in found {
            constants.extend(split.map(|split| (SPLIT_COLUMN.into(), split.clone())));
            parts.push(Part {
                source: path.clone(),
                path,
                constants,
                stamp: None,
                has_doubtful_order,
            });
        }
    }
    match parts.is_empty() {
        true => Err(BuildError::invalid("a list of files is empty")),
        false => Ok(parts),
    }
}

/// Refuses to go row by row with a table that may have been made in another order of the parts.
pub fn check_order(one: &InputTable, other: &InputTable) -> Result<()> {
    let is_doubtful = |table: &InputTable| table.parts.iter().any(|part| part.has_doubtful_order);
    let are_alike = is_doubtful(one) && is_doubtful(other) && one.starts == other.starts;
    let problem = "goes row by row with another file, but part 2 comes before part 10 here, and \
        after it in pandas and pyarrow; list the parts in order, or pad their numbers with zeros";
    match [one, other].into_iter().find(|table| is_doubtful(table)) {
        Some(table) if !are_alike => Err(BuildError::file(table.path(), problem)),
        _ => Ok(()),
    }
}

type Found = (PathBuf, Vec<(String, String)>);

fn expand(folder: &Path, given: &Path) -> Result<Vec<Found>> {
    let (path, text) = (folder.join(given), given.to_string_lossy());
    if in_archive(&path).is_some() {
        return Ok(vec![(path, Vec::new())]);
    }
    let (mut files, mut root) = (Vec::new(), path.clone());
    if path.exists() || !is_wild(&text) {
        walk(&path, &mut files)?;
    } else {
        let fixed = (given.iter()).take_while(|name| !is_wild(&name.to_string_lossy()));
        root = folder.join(fixed.collect::<PathBuf>());
        check_signs(&root)?;
        let pattern = Path::new(&glob::Pattern::escape(&folder.to_string_lossy())).join(given);
        let refuse = |cause: &dyn std::fmt::Display| BuildError::file(&path, cause.to_string());
        for found in glob::glob(&pattern.to_string_lossy()).map_err(|cause| refuse(&cause))? {
            let found = found.map_err(|cause| refuse(&cause))?;
            if !below(&found, &root).any(|name| is_hidden(&name)) {
                check_signs(found.parent().unwrap_or(&found))?;
                walk(&found, &mut files)?;
            }
        }
    }
    if files.is_empty() {
        return Err(BuildError::file(&path, "there is no data file here"));
    }
    files.sort_by_cached_key(|file| natural_order(&file.to_string_lossy()));
    // A pattern with `**` finds a file both by itself and through its folder.
    files.dedup();
    let with_constants = |file: PathBuf| {
        let constants = below(file.parent().unwrap_or(&file), &root).filter_map(hive_constant);
        let constants = constants.collect();
        (file, constants)
    };
    Ok(files.into_iter().map(with_constants).collect())
}

fn below<'a>(path: &'a Path, root: &Path) -> impl Iterator<Item = String> + use<'a> {
    // A glob's results do not keep a leading `./`.
    let depth = root.iter().filter(|name| *name != ".").count();
    let names = path.iter().filter(|name| *name != ".").skip(depth);
    names.map(|name| name.to_string_lossy().into_owned())
}

/// Gives a part the wanted constants of all its folders, also those above the path that was given.
pub fn add_outer_constants(part: &mut Part, is_wanted: impl Fn(&String) -> bool) {
    let folders = part.path.parent().into_iter().flatten().rev();
    for constant in folders.filter_map(|name| hive_constant(name.to_string_lossy().into())) {
        if is_wanted(&constant.0) && part.constants.iter().all(|own| own.0 != constant.0) {
            part.constants.push(constant);
        }
    }
}

fn hive_constant(folder: String) -> Option<(String, String)> {
    let (name, value) = folder.split_once('=')?;
    let value = match value {
        "__HIVE_DEFAULT_PARTITION__" => "".into(),
        _ => percent_encoding::percent_decode_str(value).decode_utf8_lossy(),
    };
    Some((name.into(), value.into()))
}

pub fn is_wild(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// Markers and checksums, as Spark and pyarrow skip them.
pub fn is_hidden(name: &str) -> bool {
    name.starts_with('.') || name.starts_with('_') && !name.contains('=')
}

fn check_signs(folder: &Path) -> Result<()> {
    match (WARNING_SIGNS.iter()).find(|(name, _)| folder.join(name).is_dir()) {
        None => Ok(()),
        Some((name, reason)) => Err(BuildError::file(
            folder,
            format!("holds {name}, and {reason}; write the table out again as plain files"),
        )),
    }
}

fn walk(path: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    let failed = BuildError::reading(path);
    let metadata = fs::metadata(path).map_err(&failed)?;
    if metadata.is_file() {
        files.push(path.to_owned());
        return Ok(());
    }
    if !metadata.is_dir() {
        let problem = "a build reads its input more than once, so save it to a file first";
        return Err(BuildError::file(path, problem));
    }
    check_signs(path)?;
    for entry in fs::read_dir(path).map_err(&failed)? {
        let entry = entry.map_err(&failed)?;
        if !is_hidden(&entry.file_name().to_string_lossy()) {
            walk(&entry.path(), files)?;
        }
    }
    Ok(())
}

/// Sorts `part.2` before `part.10`.
fn natural_order(name: &str) -> (Vec<u8>, String) {
    let mut key = Vec::new();
    for run in (name.as_bytes()).chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
        if run[0].is_ascii_digit() {
            key.resize(key.len() + 40usize.saturating_sub(run.len()), b'0');
        }
        key.extend(run);
    }
    (key, name.into())
}
