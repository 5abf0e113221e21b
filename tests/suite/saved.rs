//! A graph in memory, which is saved as input files and built like any other.

use std::fs;
use std::path::Path;

use hopfeed_build::spec::{ColumnSpec, EdgeLayout, EdgeSpec, Files, NodeSpec, Spec};
use hopfeed_build::{Options, build};
use hopfeed_store::{Dtype, Store};
use tempfile::TempDir;

#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub node_types: Vec<Nodes>,
    pub edge_types: Vec<Edges>,
}

#[derive(Clone, Debug, Default)]
pub struct Nodes {
    pub name: String,
    pub count: u32,
    pub columns: Vec<(String, Array)>,
    /// Absent where a node's id is its number.
    pub ids: Option<Vec<String>>,
    pub time: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Edges {
    pub source_type: usize,
    pub target_type: usize,
    pub relation: String,
    pub sources: Vec<u32>,
    pub targets: Vec<u32>,
    pub undirected: bool,
    pub time: Option<String>,
    pub columns: Vec<(String, Array)>,
}

impl Edges {
    /// The columns of `edge_index`, each as its source, its target and its row in the input.
    pub fn by_id(&self) -> Vec<(u32, u32, u32)> {
        let listed = (self.sources.iter().zip(&self.targets).zip(0..))
            .map(|((&source, &target), row)| (source, target, row));
        if !self.undirected {
            return listed.collect();
        }
        let upward = listed.map(|(a, b, row)| (a.min(b), a.max(b), row));
        let downward = (upward.clone().filter(|(a, b, _)| a != b)).map(|(a, b, row)| (b, a, row));
        upward.chain(downward).collect()
    }
}

/// The content of a `.npy` file.
#[derive(Clone, Debug)]
pub struct Array(pub Vec<u8>);

impl Array {
    pub fn new<T: bytemuck::NoUninit>(dtype: Dtype, shape: &[u64], values: &[T]) -> Self {
        let code = format!("<{}{}", &dtype.to_string()[..1], dtype.size());
        Self::of_code(&code, shape, bytemuck::cast_slice(values))
    }

    pub fn of_code(code: &str, shape: &[u64], values: &[u8]) -> Self {
        let dims: String = shape.iter().map(|dim| format!("{dim},")).collect();
        let header = format!("{{'descr': '{code}', 'fortran_order': False, 'shape': ({dims})}}\n");
        let length = (header.len() as u16).to_le_bytes();
        Self([b"\x93NUMPY\x01\0", &length[..], header.as_bytes(), values].concat())
    }
}

impl Graph {
    pub fn name_of(&self, edges: &Edges) -> String {
        let [source, target] =
            [edges.source_type, edges.target_type].map(|end| &self.node_types[end].name);
        format!("{source}/{}/{target}", edges.relation)
    }

    /// A number past the last node stands for an id that no node has.
    fn id(&self, node_type: usize, number: u32) -> String {
        match &self.node_types[node_type].ids {
            None => number.to_string(),
            Some(ids) => ids
                .get(number as usize)
                .map_or("404404".into(), String::clone),
        }
    }

    pub fn save(&self, folder: &Path) -> Spec {
        let mut names = (0..).map(|index| folder.join(format!("input{index}")));
        let mut file = |content: &[u8]| {
            let path = names.next().unwrap();
            fs::write(&path, content).unwrap();
            Some(Files::One(path))
        };
        let mut spec = Spec::default();
        for nodes in &self.node_types {
            let mut saved = NodeSpec {
                time: nodes.time.clone(),
                ..NodeSpec::default()
            };
            match &nodes.ids {
                None => saved.count = Some(nodes.count.into()),
                Some(ids) => saved.file = file(format!("id\n{}", ids.join("\n")).as_bytes()),
            }
            for (name, array) in &nodes.columns {
                saved.columns.insert(
                    name.clone(),
                    ColumnSpec {
                        file: file(&array.0),
                        ..ColumnSpec::default()
                    },
                );
            }
            spec.nodes.insert(nodes.name.clone(), saved);
        }
        for edges in &self.edge_types {
            let mut saved = EdgeSpec {
                undirected: edges.undirected,
                multigraph: true,
                time: edges.time.clone(),
                ..EdgeSpec::default()
            };
            if [edges.source_type, edges.target_type]
                .iter()
                .all(|&end| self.node_types[end].ids.is_none())
            {
                let ends = [&edges.sources[..], &edges.targets].concat();
                saved.file = file(&Array::new(Dtype::Uint32, &[2, ends.len() as u64 / 2], &ends).0);
                saved.layout = Some(EdgeLayout::Columns);
            } else {
                let row = |(&source, &target)| {
                    format!(
                        "{},{}\n",
                        self.id(edges.source_type, source),
                        self.id(edges.target_type, target)
                    )
                };
                let rows: String = edges.sources.iter().zip(&edges.targets).map(row).collect();
                saved.file = file(format!("src,dst\n{rows}").as_bytes());
            }
            for (name, array) in &edges.columns {
                saved.columns.insert(
                    name.clone(),
                    ColumnSpec {
                        file: file(&array.0),
                        ..ColumnSpec::default()
                    },
                );
            }
            spec.edges.insert(self.name_of(edges), saved);
        }
        spec
    }

    pub fn write(&self, store: &Path, partitions: usize) {
        let inputs = TempDir::new().unwrap();
        build(
            &self.save(inputs.path()),
            store,
            &Options {
                partitions,
                ..Options::default()
            },
        )
        .unwrap();
    }

    pub fn to_store(&self, partitions: usize) -> Store {
        let folder = TempDir::new().unwrap();
        self.write(folder.path(), partitions);
        Store::open(folder.path()).unwrap()
    }
}
