//! Reads a plain graph from the files that `hopfeed build` is given.

use std::path::{Path, PathBuf};

use super::header::{self, Hints};
use super::numbering::{Ids, Numbering};
use super::table::Table;
use super::{Array, BuildError, Edges, Graph, Nodes, PLAIN_NODE_TYPE, PLAIN_RELATION, cells, npy};
use crate::store::Dtype;

/// How an array of edges is laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EdgeLayout {
    /// `[2, E]`, as PyG's `edge_index`.
    Columns,
    /// `[E, 2]`, as a table.
    Rows,
}

/// A **source** is a `.npy` file, or a selection of the table's columns.
#[derive(Clone, Debug, Default)]
pub struct Inputs {
    pub edges: PathBuf,
    pub edges_header: Option<bool>,
    pub edges_layout: Option<EdgeLayout>,
    pub source_column: Option<String>,
    pub target_column: Option<String>,
    pub undirected: bool,
    pub nodes: Option<PathBuf>,
    pub nodes_header: Option<bool>,
    pub id_column: Option<String>,
    pub num_nodes: Option<u64>,
    pub text_ids: bool,
    /// Names with their sources.
    pub node_columns: Vec<(String, String)>,
    pub edge_columns: Vec<(String, String)>,
    /// A column of the node table, or `NAME=FILE.npy`.
    pub splits: Vec<String>,
    pub dtypes: Vec<(String, Dtype)>,
}

enum EdgeFile {
    Table(Table, Vec<usize>),
    Array(Array, EdgeLayout),
}

impl Inputs {
    pub fn read(&self) -> Result<Graph, BuildError> {
        let is_column = |name: &String| {
            (self.node_columns.iter().chain(&self.edge_columns)).any(|column| column.0 == *name)
        };
        if let Some((name, _)) = self.dtypes.iter().find(|(name, _)| !is_column(name)) {
            let problem = format!("--dtype names {name:?}, which is no node or edge column");
            return Err(BuildError::invalid(problem));
        }

        let nodes = self.nodes.as_deref().map(|path| self.node_table(path));
        let nodes = nodes.transpose()?;
        let node_table = nodes.as_ref().map(|(table, _)| table);
        let mut node_columns = self.columns(&self.node_columns, node_table, "--nodes")?;
        let edge_file = self.edge_file()?;
        let ends = self.ends(&edge_file);
        let numbering = match (&nodes, self.num_nodes, node_columns.first()) {
            (Some((table, column)), ..) => Numbering::of_table(table, *column)?,
            (None, Some(count), _) => Numbering::of_rows(count, "--num-nodes")?,
            (None, None, Some((_, array))) => {
                let counted_by = format!("rows in {:?}", self.node_columns[0].1);
                Numbering::of_rows(array.num_rows(), &counted_by)?
            }
            (None, None, None) => Numbering::of_occurring(ends, self.text_ids)?,
        };
        check_rows(
            &self.node_columns,
            &node_columns,
            numbering.count.into(),
            "nodes",
        )?;
        for split in &self.splits {
            node_columns.extend(split_masks(split, node_table, &numbering)?);
        }

        let (sources, targets) = (numbering.numbers(ends[0])?, numbering.numbers(ends[1])?);
        let edge_table = match &edge_file {
            EdgeFile::Table(table, _) => Some(table),
            EdgeFile::Array(..) => None,
        };
        let edge_columns = self.columns(&self.edge_columns, edge_table, "--edges")?;
        check_rows(
            &self.edge_columns,
            &edge_columns,
            sources.len() as u64,
            "edges",
        )?;
        Ok(Graph {
            node_types: vec![Nodes {
                name: PLAIN_NODE_TYPE.into(),
                count: numbering.count,
                columns: node_columns,
                original_ids: numbering.original_ids(),
            }],
            edge_types: vec![Edges {
                relation: PLAIN_RELATION.into(),
                sources,
                targets,
                undirected: self.undirected,
                columns: edge_columns,
                ..Edges::default()
            }],
        })
    }

    fn node_table(&self, path: &Path) -> Result<(Table, usize), BuildError> {
        if is_npy(path) {
            let problem = "--nodes takes a text table; give arrays with --node-column NAME=FILE";
            return Err(BuildError::file(path, problem));
        }
        let splits = self.splits.iter().filter(|split| !is_npy(split));
        let mut selections = selections(&self.node_columns);
        selections.extend(splits.map(String::as_str));
        let hints = Hints {
            header: self.nodes_header,
            header_flag: "--nodes-header",
            roles: &[(header::ID, self.id_column.as_deref())],
            selections,
        };
        let mut table = Table::read(path)?;
        let columns = header::settle(&mut table, &hints)?;
        Ok((table, columns[0]))
    }

    fn edge_file(&self) -> Result<EdgeFile, BuildError> {
        let refuse = |problem: &str| Err(BuildError::file(&self.edges, problem));
        if !is_npy(&self.edges) {
            if self.edges_layout.is_some() {
                return refuse("--edges-layout is for a .npy file");
            }
            let hints = Hints {
                header: self.edges_header,
                header_flag: "--edges-header",
                roles: &[
                    (header::SOURCE, self.source_column.as_deref()),
                    (header::TARGET, self.target_column.as_deref()),
                ],
                selections: selections(&self.edge_columns),
            };
            let mut table = Table::read(&self.edges)?;
            let columns = header::settle(&mut table, &hints)?;
            return Ok(EdgeFile::Table(table, columns));
        }
        if self.source_column.is_some() || self.target_column.is_some() {
            return refuse("--source-column and --target-column are for a text table");
        }
        let array = npy::read(&self.edges, None)?;
        let layout = match (&array.shape[..], self.edges_layout) {
            _ if !array.holds_integers() => {
                return refuse(&format!("holds {}; save edges as integers", array.dtype));
            }
            ([2, 2], None) => {
                return refuse("a 2 by 2 array reads both ways; choose with --edges-layout");
            }
            ([2, _], None | Some(EdgeLayout::Columns)) => EdgeLayout::Columns,
            ([_, 2], None | Some(EdgeLayout::Rows)) => EdgeLayout::Rows,
            (shape, _) => {
                let expected = "edges are columns, as [2, E], or rows, as [E, 2]";
                return refuse(&format!("has the shape {shape:?}; {expected}"));
            }
        };
        Ok(EdgeFile::Array(array, layout))
    }

    /// The sources and the targets.
    fn ends<'a>(&'a self, file: &'a EdgeFile) -> [Ids<'a>; 2] {
        [0, 1].map(|end| match file {
            EdgeFile::Table(table, columns) => Ids::Column(table, columns[end]),
            EdgeFile::Array(array, layout) => {
                let len = (array.shape[0] * array.shape[1] / 2) as usize;
                let (first, step) = match layout {
                    EdgeLayout::Columns => (end * len, 1),
                    EdgeLayout::Rows => (end, 2),
                };
                Ids::Strided {
                    path: &self.edges,
                    array,
                    first,
                    step,
                    len,
                }
            }
        })
    }

    fn columns(
        &self,
        sources: &[(String, String)],
        table: Option<&Table>,
        table_flag: &str,
    ) -> Result<Vec<(String, Array)>, BuildError> {
        let read = |(name, source): &(String, String)| {
            let declared = self.dtypes.iter().rfind(|declared| declared.0 == *name);
            let dtype = declared.map(|declared| declared.1);
            let array = match table {
                _ if is_npy(source) => npy::read(Path::new(source), dtype)?,
                Some(table) => cells::array(table, &table.columns(source)?, dtype)?,
                None => {
                    return Err(BuildError::invalid(format!(
                        "{source:?} is not a .npy file, and there is no text table in \
                         {table_flag} to take it from"
                    )));
                }
            };
            Ok((name.clone(), array))
        };
        sources.iter().map(read).collect()
    }
}

fn is_npy(path: impl AsRef<Path>) -> bool {
    (path.as_ref().extension()).is_some_and(|extension| extension.eq_ignore_ascii_case("npy"))
}

fn selections(sources: &[(String, String)]) -> Vec<&str> {
    let sources = sources.iter().map(|(_, source)| source.as_str());
    sources.filter(|source| !is_npy(source)).collect()
}

fn check_rows(
    sources: &[(String, String)],
    columns: &[(String, Array)],
    expected: u64,
    owners: &str,
) -> Result<(), BuildError> {
    for ((_, source), (name, array)) in sources.iter().zip(columns) {
        let rows = array.num_rows();
        if rows != expected {
            let problem = format!("{rows} rows for {expected} {owners}; {name:?} needs one each");
            return Err(BuildError::file(Path::new(source), problem));
        }
    }
    Ok(())
}

fn split_masks(
    split: &str,
    table: Option<&Table>,
    numbering: &Numbering,
) -> Result<Vec<(String, Array)>, BuildError> {
    let (name, path) = match (split.split_once('='), table) {
        (Some((name, path)), _) if is_npy(path) => (name, Path::new(path)),
        (None, Some(table)) if !is_npy(split) => {
            return cells::split_masks(table, table.column(split)?);
        }
        _ => {
            return Err(BuildError::invalid(format!(
                "--split {split:?} is neither a column of --nodes nor NAME=FILE.npy"
            )));
        }
    };
    let array = &npy::read(path, None)?;
    let shape = [u64::from(numbering.count)];
    let mask = if array.dtype == Dtype::Bool && array.shape == shape {
        array.clone()
    } else if array.holds_integers() && array.row_bytes() == array.dtype.size() {
        let ids = Ids::Strided {
            path,
            array,
            first: 0,
            step: 1,
            len: array.num_rows() as usize,
        };
        let mut mask = vec![0u8; numbering.count as usize];
        for (index, number) in numbering.numbers(ids)?.into_iter().enumerate() {
            // This also catches a mask of 0 and 1 that was saved as integers.
            if std::mem::replace(&mut mask[number as usize], 1) == 1 {
                let problem =
                    format!("index {index} repeats an id; list each once, or save booleans");
                return Err(BuildError::file(path, problem));
            }
        }
        Array::new(Dtype::Bool, &shape, &mask)
    } else {
        let problem = format!("a split is a list of integer ids, or {} booleans", shape[0]);
        return Err(BuildError::file(path, problem));
    };
    let name = name.strip_suffix("_mask").unwrap_or(name);
    Ok(vec![(format!("{name}_mask"), mask)])
}
