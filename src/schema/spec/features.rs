//! What a spec says of a table's features, and of the times that PyTorch Frame's models read.

use hopfeed_store::frame::Stype;
use hopfeed_store::{Dtype, Number};
use serde::Deserialize;
use toml::Value;

use super::{Classes, ColumnSpec, NodeSpec, Selection, Spec};
use crate::facts::timestamp;

/// Written in full as a table, or as the name of its stype.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, remote = "Self")]
pub struct FeatureSpec {
    pub stype: Stype,
    /// By default, the column with the feature's name.
    pub column: Option<Selection>,
    /// What parts the items of a cell of text.
    pub separator: Option<String>,
    /// Its timestamps are those of a local clock, so later ones must come without a zone too.
    #[serde(default)]
    pub local_clock: bool,
    pub categories: Option<Categories>,
    /// The rarer ones are unknown.
    pub max_categories: Option<usize>,
    /// Features are in order of this, and then of their names.
    #[serde(default)]
    pub position: i64,
}

/// A vocabulary that is given, and not fitted.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Value")]
pub enum Categories {
    /// The values are the codes below this.
    Codes(usize),
    Named(Vec<String>),
}

/// The last time whose rows count towards statistics and vocabularies.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "Value")]
pub enum FitUntil {
    /// In nanoseconds since 1970.
    Timestamp(i64),
    Number(Number),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum TimeUnit {
    #[serde(rename = "s")]
    Seconds,
    #[serde(rename = "ns")]
    Nanoseconds,
}

/// What becomes of a timestamp's fraction, where it is stored as seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fraction {
    Refused,
    Dropped,
}

impl Spec {
    pub fn has_frames(&self) -> bool {
        self.nodes.values().any(|nodes| nodes.stypes.is_some())
    }

    /// `None` if times are kept in nanoseconds.
    pub fn times_in_seconds(&self) -> Option<Fraction> {
        match self.time_unit {
            Some(TimeUnit::Seconds) => Some(Fraction::Dropped),
            Some(TimeUnit::Nanoseconds) => None,
            None => self.has_frames().then_some(Fraction::Refused),
        }
    }
}

impl NodeSpec {
    /// In the order in which they are stored.
    pub fn features(&self) -> Vec<(&String, &FeatureSpec)> {
        let mut features = Vec::from_iter(self.stypes.iter().flatten());
        features.sort_by_key(|(name, of)| (of.stype, of.position, *name));
        features
    }
}

impl FeatureSpec {
    pub fn of(stype: Stype) -> Self {
        Self {
            stype,
            column: None,
            separator: None,
            local_clock: false,
            categories: None,
            max_categories: None,
            position: 0,
        }
    }

    pub fn selection(&self, name: &str) -> Selection {
        self.column.clone().unwrap_or_else(|| name.into())
    }

    /// An embedding is read as any other column. NaN in a missing row would spoil a model's weights.
    pub fn as_column(&self, name: &str) -> ColumnSpec {
        ColumnSpec {
            column: Some(self.selection(name)),
            dtype: Some(Dtype::Float32),
            fill: Some(0.0),
            classes: Some(Classes::Wanted(false)),
            ..ColumnSpec::default()
        }
    }
}

impl<'de> Deserialize<'de> for FeatureSpec {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parsed = match Value::deserialize(deserializer)? {
            table @ Value::Table(_) => Self::deserialize(table),
            name => name.try_into().map(Self::of),
        };
        parsed.map_err(serde::de::Error::custom)
    }
}

impl TryFrom<Value> for Categories {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        const EXPECTED: &str = "expected a count, or a list of text, integers or booleans";
        let name = |value: Value| match value {
            Value::String(name) => Ok(name),
            Value::Integer(integer) => Ok(integer.to_string()),
            Value::Boolean(truth) => Ok(truth.to_string()),
            _ => Err(EXPECTED),
        };
        match value {
            Value::Integer(count) => count.try_into().map(Self::Codes).map_err(|_| EXPECTED),
            Value::Array(names) => {
                (names.into_iter().map(name).collect::<Result<_, _>>()).map(Self::Named)
            }
            _ => Err(EXPECTED),
        }
    }
}

impl TryFrom<Value> for FitUntil {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let parsed = match value {
            Value::Integer(integer) => Some(Self::Number(Number::Integer(integer.into()))),
            Value::Float(float) if !float.is_nan() => Some(Self::Number(Number::Float(float))),
            Value::Datetime(date) => timestamp(&date.to_string()).map(Self::Timestamp),
            Value::String(date) => timestamp(&date).map(Self::Timestamp),
            _ => None,
        };
        parsed.ok_or("expected a number, or a date such as 2024-01-31 or 2024-01-31T23:59:00Z")
    }
}
