//! What to build, and from which files: `graph.toml`, described in `docs/spec.md`.
//!
//! Flags and imported folders become a [`Spec`] too, so there is one way into a build.

mod dialect;
mod features;
mod paths;
mod quantize;
mod roles;
mod syntax;

use std::path::PathBuf;
use std::str::FromStr;

pub use dialect::{DELIMITERS, Dialect, EmptyRows, MARKS, Marked, is_number};
pub use features::{Categories, FeatureSpec, FitUntil, Fraction, TimeUnit};
use hopfeed_store::{Dtype, Number};
use indexmap::IndexMap;
pub use quantize::Quantize;
pub use roles::{Found, IdSearch, Role, Wanted, is_index, may_be_triples};
use serde::{Deserialize, Serialize};
pub use syntax::{Delimiter, Quote, Syntax};
use toml::Value;

/// The names of a plain graph's one node type and one edge type.
pub const PLAIN_NODES: &str = "node";
pub const PLAIN_EDGES: &str = "node/to/node";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Spec {
    pub nodes: IndexMap<String, NodeSpec>,
    /// By `source/relation/target`.
    pub edges: IndexMap<String, EdgeSpec>,
    pub fit_until: Option<FitUntil>,
    /// In which timestamps that are times are stored.
    pub time_unit: Option<TimeUnit>,
    /// Clients show the types by name, even if there is only one of each kind.
    pub heterogeneous: bool,
    /// Where relative paths start.
    #[serde(skip)]
    pub folder: PathBuf,
    /// The text of a spec that lies in a bucket, which workers get from their driver.
    #[serde(skip)]
    pub fetched_text: Option<String>,
    /// Copies that flags ask for, by a column's name or by `TYPE/NAME`.
    #[serde(skip)]
    pub quantize: Vec<(String, Quantize)>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NodeSpec {
    pub file: Option<Files>,
    pub header: Option<bool>,
    pub delimiter: Option<Delimiter>,
    pub quote: Option<Quote>,
    pub comments: Option<bool>,
    /// It selects no column if the table has no key.
    #[serde(deserialize_with = "column_or_false")]
    pub id: Option<Selection>,
    /// Ids are row numbers below this.
    pub count: Option<u64>,
    /// With `id = false`: the column in which later rows may state their numbers.
    pub numbered_by: Option<String>,
    pub text_ids: bool,
    pub columns: IndexMap<String, ColumnSpec>,
    pub split: Split,
    pub time: Option<String>,
    /// By column: the node type whose ids it holds.
    pub foreign_keys: IndexMap<String, String>,
    /// Keys that name no node give no edge.
    pub drop_unknown: bool,
    pub stypes: Option<IndexMap<String, FeatureSpec>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EdgeSpec {
    pub file: Option<Files>,
    pub header: Option<bool>,
    pub delimiter: Option<Delimiter>,
    pub quote: Option<Quote>,
    pub comments: Option<bool>,
    pub source: Option<Selection>,
    pub target: Option<Selection>,
    pub layout: Option<EdgeLayout>,
    /// The rows that `file` must have.
    pub count: Option<u64>,
    pub undirected: bool,
    /// With `undirected`: a pair that is listed in both directions is two edges.
    pub multigraph: bool,
    /// With `undirected`: a loop is its own reverse and so is stored twice, as by OGB's loader.
    #[serde(skip)]
    pub doubles_loops: bool,
    pub reverse: bool,
    pub coalesce: bool,
    pub self_loops: Option<SelfLoops>,
    pub drop_unknown: bool,
    pub columns: IndexMap<String, ColumnSpec>,
    pub split: Split,
    pub time: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, remote = "Self")]
pub struct ColumnSpec {
    /// By default, the table of the type.
    pub file: Option<Files>,
    pub header: Option<bool>,
    pub delimiter: Option<Delimiter>,
    pub quote: Option<Quote>,
    pub comments: Option<bool>,
    /// By default, every column of `file` but its ids.
    pub column: Option<Selection>,
    /// The column of `file` that says whose row it is. Without one, rows are in order.
    pub id: Option<Selection>,
    /// The same ids in a file of their own, row by row with `file`.
    pub id_file: Option<Files>,
    pub dtype: Option<Dtype>,
    pub shape: Option<Vec<u64>>,
    pub fill: Option<f64>,
    pub classes: Option<Classes>,
    pub reduce: Option<Reduction>,
    /// Makes a mask of the rows that name this split.
    pub split: Option<String>,
    #[serde(deserialize_with = "quantize::one_or_more")]
    pub quantize: Vec<Quantize>,
    #[serde(skip)]
    pub inference: Inference,
    /// Timestamps are stored as seconds.
    #[serde(skip)]
    pub in_seconds: Option<Fraction>,
}

/// How the dtype of a column of text follows from its cells.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Inference {
    #[default]
    Exact,
    /// As in OGB's loader, floats are float32 and a missing value is NaN.
    OgbFeatures,
    /// The same, but whole floats are classes, and so int64.
    OgbLabels,
}

/// Files, folders or globs, whose rows follow one another.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(
    untagged,
    expecting = "a path, a list of paths, or a path for each split"
)]
pub enum Files {
    One(PathBuf),
    List(Vec<PathBuf>),
    BySplit(IndexMap<String, PathBuf>),
}

/// Columns of a table. Each part is a name, a position from 0, a list `a,b` or a range `a..b`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Value")]
pub struct Selection(pub Vec<String>);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Value")]
pub struct Split {
    /// Says `train`, `val` or `test` for each row.
    pub column: Option<Selection>,
    /// For each split: booleans, or a list of node ids.
    pub files: IndexMap<String, PathBuf>,
    /// For each split: the share to draw at random.
    pub shares: IndexMap<String, f64>,
    pub seed: u64,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "true, false or a list of names")]
pub enum Classes {
    Wanted(bool),
    Named(Vec<String>),
}

/// How an array of edges is laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum EdgeLayout {
    /// [2, E], as PyG's edge_index
    Columns,
    /// [E, 2], as a table
    Rows,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum SelfLoops {
    /// Give a loop to each node that has none
    Add,
    Remove,
}

/// How the rows of coalesced edges become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Reduction {
    #[serde(alias = "add")]
    #[value(alias = "add")]
    Sum,
    Mean,
    Min,
    Max,
    First,
    Last,
}

impl Spec {
    /// A graph of one node type and one edge type.
    pub fn plain(nodes: NodeSpec, edges: EdgeSpec) -> Self {
        Self {
            nodes: [(PLAIN_NODES.into(), nodes)].into(),
            edges: [(PLAIN_EDGES.into(), edges)].into(),
            ..Self::default()
        }
    }
}

impl NodeSpec {
    /// Whether its table has no key, so that its ids are row numbers.
    pub fn is_keyless(&self) -> bool {
        self.id.as_ref().is_some_and(|id| id.0.is_empty())
    }
}

fn column_or_false<'de, D: serde::Deserializer<'de>>(id: D) -> Result<Option<Selection>, D::Error> {
    match Value::deserialize(id)? {
        Value::Boolean(false) => Ok(Some(Selection(Vec::new()))),
        column => (Selection::try_from(column).map(Some)).map_err(serde::de::Error::custom),
    }
}

impl FromStr for Spec {
    type Err = toml::de::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        toml::from_str(text)
    }
}

/// Without the extension of its compression.
pub fn unpacked_name(name: &str) -> &str {
    name.trim_end_matches(".gz").trim_end_matches(".zst")
}

impl ColumnSpec {
    pub fn fill_value(&self) -> Option<Number> {
        let float = Number::Float(self.fill?);
        Some(float.whole().map_or(float, Number::Integer))
    }

    /// Every column of a file, with a row for each node or edge.
    pub fn of_file(path: impl Into<PathBuf>) -> Self {
        Self {
            file: Some(Files::One(path.into())),
            ..Self::default()
        }
    }

    /// Says no more than how to merge a column that `split` or `time` makes.
    pub fn is_only_reduction(&self) -> bool {
        self.reduce.is_some() && self.file.is_none() && self.column.is_none()
    }

    /// A file, known by its extension or by how its path starts, or else columns of the type's table.
    pub fn of_source(source: &str) -> Self {
        const EXTENSIONS: [&str; 8] = [
            ".npy", ".npz", ".parquet", ".arrow", ".feather", ".csv", ".tsv", ".txt",
        ];
        let name = source.to_lowercase();
        let is_file = |extension: &&str| unpacked_name(&name).ends_with(extension);
        let is_path = ["/", "./", "../", "s3:/", "gs:/", "az:/"]
            .iter()
            .any(|start| name.starts_with(start));
        if is_path || EXTENSIONS.iter().any(is_file) || name.contains(".npz/") {
            return Self::of_file(source);
        }
        Self {
            column: Some(source.into()),
            ..Self::default()
        }
    }
}

impl<'de> Deserialize<'de> for ColumnSpec {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parsed = match Value::deserialize(deserializer)? {
            Value::String(source) => Ok(Self::of_source(&source)),
            table @ Value::Table(_) => Self::deserialize(table),
            columns => columns.try_into().map(|selection| Self {
                column: Some(selection),
                ..Self::default()
            }),
        };
        parsed.map_err(serde::de::Error::custom)
    }
}

impl From<&str> for Selection {
    fn from(text: &str) -> Self {
        Self(vec![text.into()])
    }
}

impl TryFrom<Value> for Selection {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let part = |value: &Value| match value {
            Value::String(name) => Ok(name.clone()),
            Value::Integer(position) => Ok(position.to_string()),
            _ => Err("expected a column's name or position, or a list of them"),
        };
        match &value {
            Value::Array(parts) if !parts.is_empty() => parts.iter().map(part).collect(),
            _ => part(&value).map(|part| vec![part]),
        }
        .map(Self)
    }
}

impl TryFrom<Value> for Split {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let mut split = Self::default();
        let Value::Table(table) = value else {
            split.column = Some(Selection::try_from(value)?);
            return Ok(split);
        };
        for (name, value) in table {
            match (name.as_str(), value) {
                ("seed", Value::Integer(seed)) => split.seed = seed as u64,
                ("seed", _) => return Err("the seed is an integer"),
                (_, Value::String(path)) => _ = split.files.insert(name, path.into()),
                (_, Value::Float(share)) => _ = split.shares.insert(name, share),
                _ => return Err("a split is a file, or a share such as 0.1"),
            }
        }
        Ok(split)
    }
}
