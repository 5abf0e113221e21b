//! `hopfeed build`.

use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use clap::builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser};

use super::{Outcome, graph_name, info};
use crate::build::{EdgeLayout, Folder, Inputs, MAX_PARTITIONS};
use crate::flight::describe;
use crate::store::{Dtype, Store};

/// Build a store from .npy files and delimited text
#[derive(Debug, clap::Args)]
#[command(
    after_help = "A SOURCE is a .npy file, or columns of the table by name or by position \
                        from 0: `label`, `f1,f2` or `f1..f64`."
)]
pub struct Build {
    /// The folder to write
    store: PathBuf,
    /// A table with a row for each edge, or a .npy array of shape [2, E] or [E, 2]
    #[arg(long, value_name = "FILE")]
    edges: PathBuf,
    /// A table with a row for each node
    #[arg(long, value_name = "FILE")]
    nodes: Option<PathBuf>,
    /// A column with a row for each node, such as x=features.npy or y=label
    #[arg(long, value_name = "NAME=SOURCE", value_parser = named::<String>)]
    node_column: Vec<(String, String)>,
    /// A column with a row for each edge
    #[arg(long, value_name = "NAME=SOURCE", value_parser = named::<String>)]
    edge_column: Vec<(String, String)>,
    /// A column of the node table that says train, val or test; or NAME=ids.npy for NAME_mask
    #[arg(long, value_name = "SOURCE")]
    split: Vec<String>,
    /// Also store each edge in reverse, under the same id
    #[arg(long)]
    undirected: bool,
    /// How many ranges of nodes to cut the store into; batches do not depend on it
    #[arg(long, value_name = "N", default_value_t = 1,
          value_parser = clap::value_parser!(u16).range(1..=MAX_PARTITIONS as i64))]
    partitions: u16,
    /// Replace the store that the folder holds
    #[arg(long)]
    overwrite: bool,

    /// The type of a column read from text [default: int64, bool or float32]
    #[arg(long, value_name = "NAME=DTYPE", value_parser = named::<Dtype>)]
    dtype: Vec<(String, Dtype)>,
    /// Ids are row numbers below this, whether or not they have edges
    #[arg(long, value_name = "N", conflicts_with = "nodes")]
    num_nodes: Option<u64>,
    /// The column of --nodes with the ids [default: the first]
    #[arg(long, value_name = "COLUMN", requires = "nodes")]
    id_column: Option<String>,
    /// The column of --edges that messages come from [default: the first]
    #[arg(long, value_name = "COLUMN")]
    source_column: Option<String>,
    /// The column of --edges that messages go to [default: the second]
    #[arg(long, value_name = "COLUMN")]
    target_column: Option<String>,
    /// Whether the first row of --edges is a header, where its cells do not tell
    #[arg(long, value_name = "yes|no", value_parser = BoolishValueParser::new())]
    edges_header: Option<bool>,
    /// Whether the first row of --nodes is a header, where its cells do not tell
    #[arg(long, value_name = "yes|no", value_parser = BoolishValueParser::new(), requires = "nodes")]
    nodes_header: Option<bool>,
    /// Whether the edges of a .npy array are its columns or its rows, where its shape does not tell
    #[arg(long, value_name = "LAYOUT", value_parser = layout_parser())]
    edges_layout: Option<EdgeLayout>,
    /// Without --nodes, accept ids that look like floats, or that mix text and numbers
    #[arg(long)]
    text_ids: bool,
}

impl Build {
    pub fn run(self) -> Outcome {
        let folder = Folder::claim(&self.store, self.overwrite)?;
        let inputs = Inputs {
            edges: self.edges,
            edges_header: self.edges_header,
            edges_layout: self.edges_layout,
            source_column: self.source_column,
            target_column: self.target_column,
            undirected: self.undirected,
            nodes: self.nodes,
            nodes_header: self.nodes_header,
            id_column: self.id_column,
            num_nodes: self.num_nodes,
            text_ids: self.text_ids,
            node_columns: self.node_column,
            edge_columns: self.edge_column,
            splits: self.split,
            dtypes: self.dtype,
        };
        inputs.read()?.write(folder, self.partitions.into())?;
        let store = Store::open(&self.store)?;
        info::print(&describe(&graph_name(&self.store), &store))
    }
}

fn named<T: FromStr<Err: Display>>(text: &str) -> Result<(String, T), String> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    let value = value.parse().map_err(|error: T::Err| error.to_string())?;
    Ok((name.into(), value))
}

fn layout_parser() -> impl TypedValueParser<Value = EdgeLayout> {
    PossibleValuesParser::new(["columns", "rows"]).map(|layout| match layout.as_str() {
        "columns" => EdgeLayout::Columns,
        _ => EdgeLayout::Rows,
    })
}
