//! The columns that make up a node type's frame, as PyTorch Frame lays a table out.
//!
//! A **feature** is one column of the user's table. Those of one stype lie side by side in one
//! stored column, so that a row costs one cache miss. Embeddings and texts are wide, and each has its own.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A semantic type, under PyTorch Frame's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stype {
    Numerical,
    Categorical,
    Multicategorical,
    SequenceNumerical,
    Timestamp,
    Embedding,
    TextEmbedded,
}

/// The attribute of a batch that the frame becomes.
pub const FRAME: &str = "tf";
const EMBEDDING_PREFIX: &str = "tf.embedding.";

impl Stype {
    /// The stored column that holds a feature of this stype.
    pub fn column_name(self, feature: &str) -> String {
        match self {
            Self::Embedding => format!("{EMBEDDING_PREFIX}{feature}"),
            Self::TextEmbedded => format!("{FRAME}.text.{feature}"),
            _ => format!("{FRAME}.{self}"),
        }
    }

    pub fn is_ragged(self) -> bool {
        matches!(
            self,
            Self::Multicategorical | Self::SequenceNumerical | Self::TextEmbedded
        )
    }

    pub fn has_categories(self) -> bool {
        matches!(self, Self::Categorical | Self::Multicategorical)
    }
}

impl fmt::Display for Stype {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// An embedding has no statistics, so any column can be one by its name.
pub fn embedded_feature(column: &str) -> Option<&str> {
    column.strip_prefix(EMBEDDING_PREFIX)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FrameEntry {
    pub stype: Stype,
    pub features: Vec<FeatureEntry>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FeatureEntry {
    pub name: String,
    /// Among all rows, fitted or not.
    pub num_missing: u64,
    /// Absent for text, and where no fitted row has a number or a time.
    pub statistics: Option<Statistics>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "lowercase")]
pub enum Statistics {
    /// Of the finite values. The quantiles are the least, the quartiles and the greatest.
    Numbers {
        mean: Exact,
        std: Exact,
        quantiles: [Exact; 5],
    },
    /// The oldest, the median and the newest, in seconds since 1970.
    Times([i64; 3]),
    /// A category's code is its place here.
    Categories {
        kind: CategoryKind,
        names: Vec<String>,
        counts: Vec<u64>,
    },
}

/// What the names of categories spell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CategoryKind {
    Text,
    Integer,
    Float,
    Bool,
}

impl fmt::Display for CategoryKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// A float that is saved as text, since the parser of JSON may round a number's last digit.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Exact(pub f64);

impl PartialEq for Exact {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_bits() == other.0.to_bits()
    }
}

impl From<Exact> for String {
    fn from(Exact(float): Exact) -> Self {
        format!("{float:?}")
    }
}

impl TryFrom<String> for Exact {
    type Error = std::num::ParseFloatError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}
