//! GraphBolt's `OnDiskDataset`: a `metadata.yaml` that lists a graph's files.

use std::fs::{self, File};
use std::io::BufReader;
use std::mem;
use std::path::{Path, PathBuf};

use hopfeed_store::Dtype;
use indexmap::IndexMap;
use npyz::{DType, NpyHeader, TypeChar};
use tracing::warn;

use super::metadata::{
    Domain, Edges, Feature, Format, Graph, ItemSet, Items, Nodes, OtherKeys, Task, parse,
};
use super::{add_edge_type, choose, edges_from_array, edges_from_text};
use crate::BuildError;
use crate::spec::{ColumnSpec, Files, NodeSpec, PLAIN_EDGES, PLAIN_NODES, Spec};

pub const METADATA: &str = "metadata.yaml";

/// Older data sets use the second.
const SEED_NAMES: [&str; 2] = ["seeds", "seed_nodes"];
const UNLABELLED: f64 = -1.0;
const PICKLE: &str = "is in torch's format, a pickle, which can run code when opened; save it \
                      with numpy.save, and write `format: numpy` in metadata.yaml";

type Columns = IndexMap<String, ColumnSpec>;

pub fn import(folder: &Path, task: Option<&str>) -> Result<Spec, BuildError> {
    let path = folder.join(METADATA);
    let text = fs::read_to_string(&path).map_err(BuildError::reading(&path))?;
    let metadata = parse(&text).map_err(|cause| BuildError::file(&path, cause.to_string()))?;
    let Some(graph) = &metadata.graph else {
        let problem = "has no `graph`. A preprocessed topology is a pickle, which is never \
                       opened; name the folder that it was made from";
        return Err(BuildError::file(&path, problem));
    };
    let spec = Spec {
        folder: folder.to_owned(),
        ..Spec::default()
    };
    let mut importer = Importer { path, spec };
    importer.report_lists(&metadata.other);
    importer.report_lists(&graph.other);
    importer.add_types(graph)?;
    for feature in metadata.feature_data.iter().flatten() {
        // GraphBolt's feature store gives a flat array a second dimension. Its graph does not.
        importer.add_feature(feature, Some(vec![1]))?;
    }
    for feature in graph.feature_data.iter().flatten() {
        importer.add_feature(feature, None)?;
    }
    importer.add_chosen_task(&metadata.tasks.unwrap_or_default(), task)?;
    use_pyg_names(&mut importer.spec);
    Ok(importer.spec)
}

struct Importer {
    /// Of `metadata.yaml`.
    path: PathBuf,
    spec: Spec,
}

impl Importer {
    fn refuse(&self, problem: String) -> BuildError {
        BuildError::file(&self.path, problem)
    }

    /// Any key is allowed as a remark, but a list of entries is a misspelt section.
    fn report_lists(&self, other: &OtherKeys) {
        for (key, value) in other {
            if value[0].is_mapping() {
                warn!(
                    "{:?}: {key:?} is left out: GraphBolt has no such section",
                    self.path
                );
            }
        }
    }

    fn add_types(&mut self, graph: &Graph) -> Result<(), BuildError> {
        let is_plain = matches!(
            (&graph.nodes[..], &graph.edges[..]),
            ([Nodes { r#type: None, .. }], [Edges { r#type: None, .. }])
        );
        let untyped = || {
            let problem = "give a `type` to each entry of `nodes` and `edges`, or have one of \
                           each with none";
            BuildError::file(&self.path, problem)
        };
        for nodes in &graph.nodes {
            let name = nodes.r#type.as_deref().or(is_plain.then_some(PLAIN_NODES));
            let name = name.ok_or_else(untyped)?;
            let counted = NodeSpec {
                count: Some(nodes.num),
                ..NodeSpec::default()
            };
            if self.spec.nodes.insert(name.into(), counted).is_some() {
                return Err(self.refuse(format!("{name:?} is listed twice; remove one")));
            }
        }
        for edges in &graph.edges {
            let parts: Vec<&str> = match &edges.r#type {
                Some(name) => name.split(':').collect(),
                None if is_plain => PLAIN_EDGES.split('/').collect(),
                None => return Err(untyped()),
            };
            let file = self.spec.folder.join(&edges.path);
            let edges = match edges.format {
                Format::Csv => edges_from_text(&file)?,
                Format::Numpy => edges_from_array(&file),
                Format::Torch => return Err(BuildError::file(&file, PICKLE)),
            };
            add_edge_type(&mut self.spec, &parts, edges, &self.path)?;
        }
        Ok(())
    }

    /// The full path of an array, and its header.
    fn array(&self, path: &Path, format: Format) -> Result<(PathBuf, NpyHeader), BuildError> {
        let file = self.spec.folder.join(path);
        match format {
            Format::Torch => return Err(BuildError::file(&file, PICKLE)),
            Format::Csv => {
                return Err(self.refuse(format!(
                    "save {path:?} with numpy.save; only edges may be csv"
                )));
            }
            // DGL copies arrays to the same path under `preprocessed/`, so these fail there too.
            Format::Numpy if path.is_absolute() => {
                return Err(self.refuse(format!("write {path:?} relative to this file's folder")));
            }
            Format::Numpy => {}
        }
        let reader = BufReader::new(File::open(&file).map_err(BuildError::reading(&file))?);
        let header = NpyHeader::from_reader(reader).map_err(|cause| {
            BuildError::file(
                &file,
                format!("not a .npy file as numpy.save writes it: {cause}"),
            )
        })?;
        Ok((file, header))
    }

    fn add_feature(
        &mut self,
        feature: &Feature,
        flat_shape: Option<Vec<u64>>,
    ) -> Result<(), BuildError> {
        let (name, owner) = (&feature.name, feature.r#type.as_deref());
        if let Domain::Graph = feature.domain {
            warn!(
                "{:?}: {name:?} is left out: it belongs to no nodes or edges",
                self.path
            );
            return Ok(());
        }
        let (file, header) = self.array(&feature.path, feature.format)?;
        let columns = match feature.domain {
            Domain::Node => &mut type_named(&mut self.spec.nodes, owner, &self.path)?.columns,
            _ => &mut type_named(&mut self.spec.edges, owner, &self.path)?.columns,
        };
        match columns.get(name).map(|known| &known.file) {
            None => {}
            // One file may be listed both for the sampler and for the model.
            Some(Some(Files::One(known))) if *known == file => return Ok(()),
            Some(_) => {
                return Err(self.refuse(format!("two features are called {name:?}; rename one")));
            }
        }
        let column = ColumnSpec {
            shape: flat_shape.filter(|_| header.shape().len() == 1),
            ..ColumnSpec::of_file(file)
        };
        columns.insert(name.clone(), column);
        Ok(())
    }

    fn add_chosen_task(&mut self, tasks: &[Task], wanted: Option<&str>) -> Result<(), BuildError> {
        let (mut names, mut candidates) = (Vec::new(), Vec::new());
        for (position, task) in tasks.iter().enumerate() {
            let name = task.name.clone().unwrap_or_else(|| position.to_string());
            let is_wanted = wanted == Some(&name);
            if wanted.is_none() || is_wanted {
                self.report_lists(&task.other);
                if !self.has_only_node_sets(task)? {
                    warn!(
                        "{:?}: the task {name:?} is left out: its seeds are links or unnamed, \
                         not nodes; load its sets in the training script",
                        self.path
                    );
                    match is_wanted {
                        true => return Ok(()),
                        false => continue,
                    }
                }
            }
            names.push(name);
            candidates.push(task);
        }
        match choose(&self.path, "task", &names, wanted)? {
            Some(chosen) => self.add_task(candidates[chosen]),
            None => Ok(()),
        }
    }

    fn has_only_node_sets(&self, task: &Task) -> Result<bool, BuildError> {
        for (_, set) in task.sets() {
            let is_of_links = set.r#type.as_ref().is_some_and(|name| name.contains(':'));
            let Some(seeds) = set.named(&SEED_NAMES).filter(|_| !is_of_links) else {
                return Ok(false);
            };
            if seeds.format != Format::Torch {
                let (_, header) = self.array(&seeds.path, seeds.format)?;
                if !matches!(header.shape(), [_] | [_, 1]) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    fn add_task(&mut self, task: &Task) -> Result<(), BuildError> {
        let mut labelled: IndexMap<Option<&str>, Vec<Labels>> = IndexMap::new();
        for (split, set) in task.sets() {
            let is_readable = |items: &&Items| items.format != Format::Torch;
            let seeds = set.named(&SEED_NAMES).filter(is_readable);
            let labels = seeds.and(set.named(&["labels"]).filter(is_readable));
            self.report_unused(set, [seeds, labels]);
            let Some(seeds) = seeds else { continue };

            let (ids, ids_header) = self.array(&seeds.path, seeds.format)?;
            let owner = set.r#type.as_deref();
            let nodes = type_named(&mut self.spec.nodes, owner, &self.path)?;
            if nodes
                .split
                .files
                .insert(split.into(), ids.clone())
                .is_some()
            {
                return Err(self.refuse(format!("a type has two {split} sets; join them")));
            }
            if let Some(labels) = labels {
                let (file, header) = self.array(&labels.path, labels.format)?;
                // The sets are joined end to end, where one's surplus could hide another's lack.
                if header.shape().first() != ids_header.shape().first() {
                    let (ours, theirs) = (header.shape(), ids_header.shape());
                    let problem = format!(
                        "has the shape {ours:?}, and {ids:?} has {theirs:?}; save a row for each \
                         seed"
                    );
                    return Err(BuildError::file(&file, problem));
                }
                let is_signed = matches!(header.dtype(), DType::Plain(plain)
                    if matches!(plain.type_char(), TypeChar::Int | TypeChar::Float));
                labelled.entry(owner).or_default().push(Labels {
                    ids,
                    file,
                    is_signed,
                });
            }
        }
        for (owner, sets) in labelled {
            let columns = &mut type_named(&mut self.spec.nodes, owner, &self.path)?.columns;
            let name = ["y", "labels"]
                .into_iter()
                .find(|&name| !columns.contains_key(name));
            let Some(name) = name else {
                let problem = "features take both names for a task's labels, \"y\" and \"labels\"; \
                               rename one";
                return Err(self.refuse(problem.into()));
            };
            columns.insert(name.into(), label_column(&sets));
        }
        Ok(())
    }

    fn report_unused(&self, set: &ItemSet, used: [Option<&Items>; 2]) {
        for items in &set.data {
            if used.iter().flatten().any(|&used| std::ptr::eq(used, items)) {
                continue;
            }
            let file = self.spec.folder.join(&items.path);
            match items.format {
                Format::Torch => warn!("{file:?} is left out: it {PICKLE}"),
                _ => warn!("{file:?} is left out: a set gives only its seeds, and their labels"),
            }
        }
    }
}

/// The labels of one set.
struct Labels {
    ids: PathBuf,
    file: PathBuf,
    is_signed: bool,
}

fn label_column(sets: &[Labels]) -> ColumnSpec {
    ColumnSpec {
        file: Some(Files::List(
            sets.iter().map(|set| set.file.clone()).collect(),
        )),
        id_file: Some(Files::List(
            sets.iter().map(|set| set.ids.clone()).collect(),
        )),
        fill: Some(UNLABELLED),
        // The fill must fit.
        dtype: sets
            .iter()
            .any(|set| !set.is_signed)
            .then_some(Dtype::Int64),
        ..ColumnSpec::default()
    }
}

/// A type may go unnamed where there is only one.
fn type_named<'a, T>(
    types: &'a mut IndexMap<String, T>,
    name: Option<&str>,
    metadata: &Path,
) -> Result<&'a mut T, BuildError> {
    let position = match name {
        Some(name) => types.get_index_of(&name.replace(':', "/")),
        None => (types.len() == 1).then_some(0),
    };
    let Some(position) = position else {
        let known: Vec<_> = types.keys().map(|name| name.replace('/', ":")).collect();
        let given = name.map_or("no type".into(), |name| format!("the type {name:?}"));
        let problem = format!("a feature or a set has {given}; give it one of {known:?}");
        return Err(BuildError::file(metadata, problem));
    };
    Ok(&mut types[position])
}

fn use_pyg_names(spec: &mut Spec) {
    for nodes in spec.nodes.values_mut() {
        for (old, new) in [("feat", "x"), ("label", "y"), ("labels", "y")] {
            rename_if_free(&mut nodes.columns, old, new);
        }
    }
    for edges in spec.edges.values_mut() {
        rename_if_free(&mut edges.columns, "feat", "edge_attr");
    }
    // A batch of one node type and one edge type has all its columns side by side.
    if spec.nodes.len() == 1 && spec.edges.len() == 1 {
        for name in spec.nodes[0].columns.keys() {
            let new = format!("edge_{name}");
            if rename_if_free(&mut spec.edges[0].columns, name, &new) {
                warn!("nodes and edges both have {name:?}, so the edges' column is {new:?}");
            }
        }
    }
}

fn rename_if_free(columns: &mut Columns, old: &str, new: &str) -> bool {
    let renames = columns.contains_key(old) && !columns.contains_key(new);
    if renames {
        let renamed = |(name, column)| (if name == old { new.into() } else { name }, column);
        *columns = mem::take(columns).into_iter().map(renamed).collect();
    }
    renames
}
