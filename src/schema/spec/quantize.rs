//! Which quantized copies of its columns a store is to have.

use std::str::FromStr;

use hopfeed_store::quantization::Quantization;
use indexmap::IndexMap;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use toml::Value;

use super::{ColumnSpec, EdgeSpec, Spec};

/// One copy, written as `int8` or as `int8:only`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantize {
    pub dtype: Quantization,
    /// The column's own rows are not kept.
    pub is_only: bool,
}

const EXPECTED: &str =
    "each copy is one of int8, int4, float16 or bfloat16, or as in int8:only to keep nothing else";

impl FromStr for Quantize {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let only = text.strip_suffix(":only");
        Ok(Self {
            dtype: only.unwrap_or(text).parse().map_err(|_| EXPECTED)?,
            is_only: only.is_some(),
        })
    }
}

pub(super) fn one_or_more<'de, D: Deserializer<'de>>(given: D) -> Result<Vec<Quantize>, D::Error> {
    let parse = |value: &Value| value.as_str().ok_or(EXPECTED)?.parse();
    let parsed: Result<_, _> = match Value::deserialize(given)? {
        Value::Array(values) => values.iter().map(parse).collect(),
        value => parse(&value).map(|one| vec![one]),
    };
    parsed.map_err(D::Error::custom)
}

fn full_names<'a>(
    owner: &'a str,
    columns: &'a IndexMap<String, ColumnSpec>,
) -> impl Iterator<Item = (String, Quantize)> {
    columns.iter().flat_map(move |(name, column)| {
        (column.quantize.iter()).map(move |&copy| (format!("{owner}/{name}"), copy))
    })
}

impl Spec {
    /// All that is asked for, each with a column's name, or with `TYPE/NAME`.
    pub fn copies(&self) -> Vec<(String, Quantize)> {
        let of_nodes = (self.nodes.iter()).flat_map(|(name, of)| full_names(name, &of.columns));
        let of_edges = (self.edges.iter()).flat_map(|(name, of)| full_names(name, &of.columns));
        (of_nodes.chain(of_edges).chain(self.quantize.clone())).collect()
    }

    /// A column that has only `quantize`, in a type with a `file`. In an addition it may mean the
    /// store's rows or that file's.
    pub fn ambiguous_column(&self) -> Option<String> {
        let of_nodes = (self.nodes.iter()).map(|(name, of)| (name, &of.file, &of.columns));
        let of_edges = (self.edges.iter()).map(|(name, of)| (name, &of.file, &of.columns));
        of_nodes.chain(of_edges).find_map(|(owner, file, columns)| {
            let (name, _) = columns.iter().find(|(_, of)| of.is_only_quantize())?;
            file.is_some().then(|| format!("{owner}/{name}"))
        })
    }

    /// For an addition, in which a column that has only `quantize` is one of the store. Its copies
    /// stay asked for, and the columns that are left are those to read.
    pub fn without_stored_columns(&self) -> Self {
        let mut spec = Self {
            quantize: self.copies(),
            ..self.clone()
        };
        let drop_stored = |columns: &mut IndexMap<String, ColumnSpec>| {
            columns.retain(|_, column| {
                let is_stored = column.is_only_quantize();
                column.quantize.clear();
                !is_stored
            });
        };
        (spec.nodes.values_mut()).for_each(|nodes| drop_stored(&mut nodes.columns));
        (spec.edges.values_mut()).for_each(|edges| drop_stored(&mut edges.columns));
        // A type that is listed would not get the new columns of its reverse relation.
        (spec.edges).retain(|name, edges| self.edges[name].columns.is_empty() || edges.has_input());
        spec
    }
}

impl EdgeSpec {
    fn has_input(&self) -> bool {
        self.file.is_some() || !self.columns.is_empty() || !self.split.files.is_empty()
    }
}

impl ColumnSpec {
    /// Any key that is about a column's rows asks for new ones.
    fn is_only_quantize(&self) -> bool {
        let has_source = self.file.is_some()
            || self.column.is_some()
            || self.id.is_some()
            || self.id_file.is_some()
            || self.header.is_some()
            || self.delimiter.is_some()
            || self.quote.is_some()
            || self.comments.is_some();
        let changes_rows = self.dtype.is_some()
            || self.shape.is_some()
            || self.fill.is_some()
            || self.classes.is_some()
            || self.reduce.is_some()
            || self.split.is_some();
        !self.quantize.is_empty() && !has_source && !changes_rows
    }
}
