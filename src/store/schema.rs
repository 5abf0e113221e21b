//! How a store's tables became its nodes, edges and columns, so that later rows become theirs alike.
//!
//! A table's column is given as in a spec: by its name, or by its position where there is no header.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::frame::Exact;
use super::manifest::is_default;

/// By the names of the types. A reverse relation and those of a foreign key have no entry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Schema {
    pub nodes: BTreeMap<String, NodeSchema>,
    pub edges: BTreeMap<String, EdgeSchema>,
}

/// What node types and edge types have in common.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TableSchema {
    /// Types with the same number were read from the same files. `None` if there were none.
    pub group: Option<usize>,
    /// The count of columns, and their names if there were any.
    pub width: usize,
    #[serde(skip_serializing_if = "is_default")]
    pub names: Vec<String>,
    /// Whether text had a row of names, or else what the spec said of that.
    #[serde(skip_serializing_if = "is_default")]
    pub header: Option<bool>,
    #[serde(skip_serializing_if = "is_default")]
    pub delimiter: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub quote: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub comments: Option<bool>,
    /// The column of a node's id, or those of an edge's ends. `None` is found by its usual name.
    pub ids: Vec<Option<String>>,
    /// An end or a key that names no node gives no edge.
    #[serde(skip_serializing_if = "is_default")]
    pub drop_unknown: bool,
    /// By stored column. One without an entry is read under its own name.
    pub columns: BTreeMap<String, ColumnSchema>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NodeSchema {
    pub table: TableSchema,
    pub ids: IdOrigin,
    /// `NA`, `1.0` and the like are ids as they are spelled.
    #[serde(skip_serializing_if = "is_default")]
    pub text_ids: bool,
    /// For a table without a key: the column that holds later rows' numbers.
    #[serde(skip_serializing_if = "is_default")]
    pub numbered_by: Option<String>,
    /// By the name of the edge type from this table: the column with its key.
    #[serde(skip_serializing_if = "is_default")]
    pub foreign_keys: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub features: BTreeMap<String, FeatureSchema>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IdOrigin {
    /// The type's table lists them.
    #[default]
    Listed,
    /// They count its rows.
    Numbered,
    /// They are whatever the ends of the edges name.
    Occurring,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EdgeSchema {
    pub table: TableSchema,
    /// It also gives the edges of its `rev_` relation.
    #[serde(skip_serializing_if = "is_default")]
    pub reverse: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub coalesce: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub multigraph: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub doubles_loops: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub adds_loops: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub removes_loops: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ColumnSchema {
    /// The columns of the type's table. Empty if it came from elsewhere.
    #[serde(skip_serializing_if = "is_default")]
    pub from: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub reading: Reading,
    #[serde(skip_serializing_if = "is_default")]
    pub fill: Option<Exact>,
    /// How merged edges give one value, as in a spec.
    #[serde(skip_serializing_if = "is_default")]
    pub reduce: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Reading {
    /// Numbers, or labels if the column has classes.
    #[default]
    Values,
    /// Labels, of which a new one is a new class.
    Labels,
    /// Labels, of which the spec has listed all.
    ListedLabels,
    /// Timestamps, which are stored without their fraction of a second.
    WholeSeconds,
    /// Whether a row names this one of train, val and test.
    Split(usize),
    /// A mask from a list of nodes or a draw among them. A later row is in it only if it says so.
    Members,
    /// A mask of the edges whose ends draw a number in this part of 0 to 1.
    Drawn { seed: u64, share: [Exact; 2] },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FeatureSchema {
    /// Empty for the constant of a table without features.
    pub from: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub separator: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub local_clock: bool,
}
