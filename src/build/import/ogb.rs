//! The folders of the Open Graph Benchmark's node and link tasks.
//!
//! `raw/` has one of four layouts: plain or heterogeneous, as text or as `.npz` archives. Each
//! file is claimed as it goes into the spec, and whatever stays unclaimed is reported.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use tracing::{info, warn};

use super::archive::Archive;
use super::mirrored::is_mirrored;
use super::unclaimed::{TEXT_SUFFIXES, Unclaimed, entries, file_name, spellings};
use super::{add_edge_type, choose, edges_from_array, edges_from_text};
use crate::BuildError;
use crate::input::read_small_table;
use crate::spec::{ColumnSpec, EdgeSpec, Inference, NodeSpec, Spec};

type Columns = IndexMap<String, ColumnSpec>;
type Layout = fn(&mut Unclaimed, &Path) -> Result<Spec, BuildError>;

/// Each layout, by a file that only it has.
const LAYOUTS: [(&str, Layout); 4] = [
    ("data.npz", plain_arrays),
    ("edge_index_dict.npz", typed_arrays),
    ("triplet-type-list", typed_text),
    ("edge", plain_text),
];
/// Joins an edge type's source, relation and target.
const SEPARATOR: &str = "___";
/// `read_small_table` stops here.
const MAX_LISTED_ROWS: usize = 1000;

pub struct Location {
    /// Holds `split/`, and bears the data set's name.
    root: PathBuf,
    raw: PathBuf,
    layout: Layout,
}

impl Location {
    pub fn of(folder: &Path) -> Option<Self> {
        // `.` and `..` hide a folder's name. Links stay, because the name is often the link's.
        let folder = match folder.file_name() {
            Some(_) => folder.to_owned(),
            None => folder.canonicalize().ok()?,
        };
        let (root, raw) = match folder.parent() {
            _ if folder.join("raw").is_dir() => (folder.clone(), folder.join("raw")),
            Some(parent) if folder.ends_with("raw") => (parent.to_owned(), folder.clone()),
            _ => (folder.clone(), folder),
        };
        let has = |name: &str| spellings(&raw, name).iter().any(|path| path.is_file());
        let &(_, layout) = LAYOUTS.iter().find(|(marker, _)| has(marker))?;
        Some(Self { root, raw, layout })
    }
}

pub fn import(location: &Location, split: Option<&str>) -> Result<Spec, BuildError> {
    let splits = location.root.join("split");
    let mut unclaimed = Unclaimed::default();
    unclaimed.add_folder(&location.raw)?;
    unclaimed.forget(&splits);
    let mut spec = (location.layout)(&mut unclaimed, &location.raw)?;

    let folders = entries(&splits)?.into_iter().filter(|path| path.is_dir());
    let names: Vec<String> = folders.map(|path| file_name(&path)).collect();
    let is_plain_text = spellings(&location.raw, "edge")
        .iter()
        .any(|path| path.is_file());
    if is_plain_text && is_mirrored(&location.root, &names, &spec) {
        info!("the reverse of each edge is added, as OGB's loader does for this data set");
        for edges in spec.edges.values_mut() {
            (edges.undirected, edges.multigraph, edges.doubles_loops) = (true, true, true);
        }
    }
    if let Some(chosen) = choose(&location.root, "split", &names, split)? {
        let folder = splits.join(&names[chosen]);
        unclaimed.add_folder(&folder)?;
        add_splits(&mut unclaimed, &folder, &mut spec)?;
    }
    unclaimed.report();
    spec.folder = location.root.clone();
    Ok(spec)
}

fn plain_text(unclaimed: &mut Unclaimed, raw: &Path) -> Result<Spec, BuildError> {
    let edges = text_edges(unclaimed, raw)?;
    let count = text_count(&unclaimed.require(raw, "num-node-list")?)?;
    let mut nodes = counted_nodes(count);
    nodes.columns = text_columns(unclaimed, raw, "node")?;
    // ogbn-proteins ships its one extra column without the prefix.
    for (stem, name) in [("node-label", "y"), ("species", "node_species")] {
        if !nodes.columns.contains_key(name)
            && let Some(path) = unclaimed.claim(raw, stem)
        {
            nodes.columns.insert(name.into(), text_column(name, path)?);
        }
    }
    Ok(Spec::plain(nodes, edges))
}

fn typed_text(unclaimed: &mut Unclaimed, raw: &Path) -> Result<Spec, BuildError> {
    let mut spec = Spec::default();
    let counts = unclaimed.require(raw, "num-node-dict")?;
    for (name, cell) in cells_by_type(&counts)? {
        let mut nodes = counted_nodes(parse_count(&counts, &cell)?);
        nodes.columns = text_columns(unclaimed, &raw.join("node-feat").join(&name), "node")?;
        spec.nodes.insert(name, nodes);
    }
    if let Some(flags) = unclaimed.claim(raw, "nodetype-has-label") {
        for name in flagged_types(&flags)? {
            let path = unclaimed.require(&raw.join("node-label").join(&name), "node-label")?;
            let nodes = type_named(&mut spec.nodes, &name, &flags)?;
            nodes.columns.insert("y".into(), text_column("y", path)?);
        }
    }

    let list = unclaimed.require(raw, "triplet-type-list")?;
    let mut triplets = read_small_table(&list)?;
    if triplets.len() >= MAX_LISTED_ROWS {
        let problem = format!("lists {MAX_LISTED_ROWS} or more edge types; use --spec for so many");
        return Err(BuildError::file(&list, problem));
    }
    triplets.sort();
    for triplet in &triplets {
        let parts: Vec<&str> = triplet.iter().map(String::as_str).collect();
        let edges = text_edges(
            unclaimed,
            &raw.join("relations").join(parts.join(SEPARATOR)),
        )?;
        add_edge_type(&mut spec, &parts, edges, &list)?;
    }
    Ok(spec)
}

fn plain_arrays(unclaimed: &mut Unclaimed, raw: &Path) -> Result<Spec, BuildError> {
    let mut data = Archive::open(unclaimed.require(raw, "data.npz")?)?;
    let mut nodes = counted_nodes(data.count("num_nodes_list")?);
    let mut edges = edges_from_array(&data.path.join("edge_index"));
    edges.count = Some(data.count("num_edges_list")?);
    for key in &data.keys {
        let columns = match key.as_str() {
            "edge_index" | "num_nodes_list" | "num_edges_list" => continue,
            _ if key.starts_with("node_") => &mut nodes.columns,
            _ if key.starts_with("edge_") => &mut edges.columns,
            _ => {
                warn!(
                    "{:?} is left out: its name lacks node_ or edge_",
                    data.path.join(key)
                );
                continue;
            }
        };
        columns.insert(column_name(key), ColumnSpec::of_file(data.path.join(key)));
    }
    if let Some(labels) = unclaimed.claim(raw, "node-label.npz") {
        let column = Archive::open(labels)?.labels("node_label")?;
        nodes.columns.insert("y".into(), column);
    }
    Ok(Spec::plain(nodes, edges))
}

fn typed_arrays(unclaimed: &mut Unclaimed, raw: &Path) -> Result<Spec, BuildError> {
    let mut spec = Spec::default();
    let mut counts = Archive::open(unclaimed.require(raw, "num_nodes_dict.npz")?)?;
    for name in counts.keys.clone() {
        let nodes = counted_nodes(counts.count(&name)?);
        spec.nodes.insert(name, nodes);
    }
    let mut counts = Archive::open(unclaimed.require(raw, "num_edges_dict.npz")?)?;
    let ends = Archive::open(unclaimed.require(raw, "edge_index_dict.npz")?)?;
    for key in BTreeSet::from_iter(ends.keys.iter().chain(&counts.keys.clone())) {
        let mut edges = edges_from_array(&ends.path.join(key));
        edges.count = Some(counts.count(key)?);
        let parts: Vec<&str> = key.split(SEPARATOR).collect();
        add_edge_type(&mut spec, &parts, edges, &ends.path)?;
    }

    // Each archive is one column, with an array for each type that has it.
    for stem in unclaimed.stems(raw, &[".npz"]) {
        let of_nodes = stem.contains("node_") || stem == "node-label";
        if !of_nodes && !stem.contains("edge_") {
            continue;
        }
        let mut archive = Archive::open(unclaimed.require(raw, &format!("{stem}.npz"))?)?;
        for key in &archive.keys.clone() {
            let owner = key.replace(SEPARATOR, "/");
            let columns = match of_nodes {
                true => &mut type_named(&mut spec.nodes, key, &archive.path)?.columns,
                false => &mut type_named(&mut spec.edges, &owner, &archive.path)?.columns,
            };
            let column = match stem == "node-label" {
                true => archive.labels(key)?,
                false => ColumnSpec::of_file(archive.path.join(key)),
            };
            columns.insert(column_name(&stem), column);
        }
    }
    Ok(spec)
}

fn add_splits(unclaimed: &mut Unclaimed, folder: &Path, spec: &mut Spec) -> Result<(), BuildError> {
    let mut lists_in = Vec::new();
    if let Some(flags) = unclaimed.claim(folder, "nodetype-has-split") {
        for name in flagged_types(&flags)? {
            lists_in.push((folder.join(&name), name));
        }
    } else {
        for name in spec.nodes.keys() {
            let mut places = vec![folder.join(name)];
            places.extend((spec.nodes.len() == 1).then(|| folder.to_owned()));
            let has_lists = |place: &PathBuf| !unclaimed.stems(place, &TEXT_SUFFIXES).is_empty();
            let found = places.into_iter().find(has_lists);
            lists_in.extend(found.map(|place| (place, name.clone())));
        }
    }
    for (lists, name) in lists_in {
        let split = &mut type_named(&mut spec.nodes, &name, folder)?.split;
        for (stem, name) in [("train", "train"), ("valid", "val"), ("test", "test")] {
            split
                .files
                .insert(name.into(), unclaimed.require(&lists, stem)?);
        }
    }
    Ok(())
}

fn counted_nodes(count: u64) -> NodeSpec {
    NodeSpec {
        count: Some(count),
        ..NodeSpec::default()
    }
}

fn type_named<'a, T>(
    types: &'a mut IndexMap<String, T>,
    name: &str,
    named_in: &Path,
) -> Result<&'a mut T, BuildError> {
    let problem = format!("names the type {name:?}, which the graph lacks; correct or remove it");
    (types.get_mut(name)).ok_or_else(|| BuildError::file(named_in, problem))
}

fn column_name(stem: &str) -> String {
    match stem {
        "node-feat" | "node_feat" | "node_feat_dict" => "x",
        "edge-feat" | "edge_feat" | "edge_feat_dict" => "edge_attr",
        "node-label" => "y",
        other => other,
    }
    .into()
}

fn text_edges(unclaimed: &mut Unclaimed, folder: &Path) -> Result<EdgeSpec, BuildError> {
    let count = text_count(&unclaimed.require(folder, "num-edge-list")?)?;
    Ok(EdgeSpec {
        count: Some(count),
        columns: text_columns(unclaimed, folder, "edge")?,
        ..edges_from_text(&unclaimed.require(folder, "edge")?)?
    })
}

/// The features and the extra files of `owner`, which is `node` or `edge`.
fn text_columns(
    unclaimed: &mut Unclaimed,
    folder: &Path,
    owner: &str,
) -> Result<Columns, BuildError> {
    let mut columns = Columns::new();
    for stem in unclaimed.stems(folder, &TEXT_SUFFIXES) {
        let rest = stem.strip_prefix(owner).unwrap_or_default();
        let name = match rest {
            "-feat" => column_name(&stem),
            _ if rest.starts_with('_') => stem.clone(),
            _ => continue,
        };
        let column = text_column(&name, unclaimed.require(folder, &stem)?)?;
        columns.insert(name, column);
    }
    Ok(columns)
}

fn text_column(name: &str, path: PathBuf) -> Result<ColumnSpec, BuildError> {
    let head = read_small_table(&path)?;
    let is_narrow = head.first().is_none_or(|row| row.len() == 1);
    Ok(ColumnSpec {
        header: Some(false),
        // OGB's loader gives every text file two dimensions.
        shape: is_narrow.then(|| vec![1]),
        inference: match name {
            "y" => Inference::OgbLabels,
            _ => Inference::OgbFeatures,
        },
        ..ColumnSpec::of_file(path)
    })
}

/// Counts are listed by graph, and a store holds one graph.
pub(super) fn of_the_one_graph<T>(path: &Path, mut graphs: Vec<T>) -> Result<T, BuildError> {
    let problem = match (graphs.pop(), graphs.is_empty()) {
        (Some(only), true) => return Ok(only),
        (Some(_), false) => {
            "lists several graphs, as a graph-level task does, and a store holds one; join them \
             with PyG's Batch or dgl.batch, and pass that to hopfeed.build"
        }
        (None, _) => "lists no graph; download or save the data set again",
    };
    Err(BuildError::file(path, problem))
}

pub(super) fn parse_count(path: &Path, cell: &str) -> Result<u64, BuildError> {
    let problem = format!("{cell:?} is no count; write one whole number");
    cell.parse().map_err(|_| BuildError::file(path, problem))
}

fn text_count(path: &Path) -> Result<u64, BuildError> {
    let row = of_the_one_graph(path, read_small_table(path)?)?;
    parse_count(path, &row.join(","))
}

/// A table whose header names the node types, sorted as OGB's loader sorts them.
fn cells_by_type(path: &Path) -> Result<Vec<(String, String)>, BuildError> {
    let mut rows = read_small_table(path)?.into_iter();
    let names = rows.next().unwrap_or_default();
    let cells = of_the_one_graph(path, rows.collect())?;
    if cells.len() != names.len() || BTreeSet::from_iter(&names).len() != names.len() {
        let problem = format!("has {cells:?} under {names:?}; give each type one column");
        return Err(BuildError::file(path, problem));
    }
    let mut by_type: Vec<_> = names.into_iter().zip(cells).collect();
    by_type.sort();
    Ok(by_type)
}

fn flagged_types(path: &Path) -> Result<Vec<String>, BuildError> {
    let flagged = |(name, flag): (String, String)| match flag.to_lowercase().as_str() {
        "true" | "1" => Some(Ok(name)),
        "false" | "0" => None,
        _ => {
            let problem = format!("has {flag:?} for {name:?}; write True or False");
            Some(Err(BuildError::file(path, problem)))
        }
    };
    cells_by_type(path)?
        .into_iter()
        .filter_map(flagged)
        .collect()
}
