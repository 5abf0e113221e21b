//! Turns another tool's folder into a [`Spec`]. See `docs/importing.md`.
//!
//! Only counts, names, labels and the heads of files are read here. Pickles are never opened, because
//! loading one runs its code.

mod archive;
mod graphbolt;
mod metadata;
mod mirrored;
mod ogb;
mod unclaimed;

use std::fs;
use std::path::{self, Path};

use super::BuildError;
use super::input::read_small_table;
use super::spec::{EdgeLayout, EdgeSpec, Files, Spec};

/// `split` names one of an OGB folder's splits, or one of a GraphBolt data set's tasks.
pub fn import(folder: &Path, split: Option<&str>) -> Result<Spec, BuildError> {
    hopfeed_bucket::refuse_url(folder, "--from reads a folder on a disk; download it first")?;
    fs::read_dir(folder).map_err(BuildError::reading(folder))?;
    let absolute = path::absolute(folder).map_err(BuildError::reading(folder))?;
    if absolute.join(graphbolt::METADATA).exists() {
        return graphbolt::import(&absolute, split);
    }
    match ogb::Location::of(&absolute) {
        Some(location) => ogb::import(&location, split),
        None => Err(BuildError::file(
            folder,
            "holds neither OGB's raw files, such as raw/edge.csv.gz, nor GraphBolt's \
             metadata.yaml; name the data set's own folder, or use --edges or --spec",
        )),
    }
}

/// The position of the name that `--split` asks for, or else of the only one.
fn choose(
    path: &Path,
    what: &str,
    names: &[String],
    wanted: Option<&str>,
) -> Result<Option<usize>, BuildError> {
    let problem = match (wanted, names.len()) {
        (None, 0) => return Ok(None),
        (None, 1) => return Ok(Some(0)),
        (None, _) => format!("has several {what}s; pass --split with one of {names:?}"),
        (Some(wanted), 0) => format!("has no {what} {wanted:?}, nor any other; leave out --split"),
        (Some(wanted), _) => match names.iter().position(|name| name == wanted) {
            None => format!("has no {what} {wanted:?}; pass --split with one of {names:?}"),
            found => return Ok(found),
        },
    };
    Err(BuildError::file(path, problem))
}

/// Edges from text with no header. With more than two columns, the ends would be a guess.
fn edges_from_text(path: &Path) -> Result<EdgeSpec, BuildError> {
    let width = read_small_table(path)?.first().map_or(2, Vec::len);
    if width != 2 {
        let problem = format!("has {width} columns; keep only the source and the target");
        return Err(BuildError::file(path, problem));
    }
    Ok(EdgeSpec {
        file: Some(Files::One(path.to_owned())),
        header: Some(false),
        ..EdgeSpec::default()
    })
}

/// Edges from an array of shape `[2, E]`.
fn edges_from_array(path: &Path) -> EdgeSpec {
    EdgeSpec {
        file: Some(Files::One(path.to_owned())),
        layout: Some(EdgeLayout::Columns),
        ..EdgeSpec::default()
    }
}

/// Adds an edge type, given as its source, relation and target.
fn add_edge_type(
    spec: &mut Spec,
    parts: &[&str],
    edges: EdgeSpec,
    listed_in: &Path,
) -> Result<(), BuildError> {
    let refuse = |problem: &str| {
        let problem = format!("the edge type {parts:?} {problem}");
        Err(BuildError::file(listed_in, problem))
    };
    let [source, _, target] = *parts else {
        return refuse("needs three parts: a source, a relation and a target");
    };
    if let Some(end) = [source, target]
        .iter()
        .find(|&&end| !spec.nodes.contains_key(end))
    {
        return refuse(&format!("ends at {end:?}; add that to the node types"));
    }
    match spec.edges.insert(parts.join("/"), edges) {
        Some(_) => refuse("is listed twice; remove one"),
        None => Ok(()),
    }
}
