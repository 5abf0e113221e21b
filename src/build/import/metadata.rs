//! The schema of GraphBolt's `metadata.yaml`.

use std::path::PathBuf;

use indexmap::IndexMap;
use serde::Deserialize;
use serde_norway::Value;

pub type OtherKeys = IndexMap<String, Value>;

#[derive(Deserialize)]
pub struct Metadata {
    pub graph: Option<Graph>,
    pub feature_data: Option<Vec<Feature>>,
    pub tasks: Option<Vec<Task>>,
    #[serde(flatten)]
    pub other: OtherKeys,
}

#[derive(Deserialize)]
pub struct Graph {
    pub nodes: Vec<Nodes>,
    pub edges: Vec<Edges>,
    /// What DGL's samplers read, such as weights and times.
    pub feature_data: Option<Vec<Feature>>,
    #[serde(flatten)]
    pub other: OtherKeys,
}

#[derive(Deserialize)]
pub struct Nodes {
    pub r#type: Option<String>,
    pub num: u64,
}

#[derive(Deserialize)]
pub struct Edges {
    pub r#type: Option<String>,
    pub format: Format,
    pub path: PathBuf,
}

#[derive(Deserialize)]
pub struct Feature {
    pub domain: Domain,
    pub r#type: Option<String>,
    pub name: String,
    pub format: Format,
    pub path: PathBuf,
}

#[derive(Deserialize)]
pub struct Task {
    pub name: Option<String>,
    pub train_set: Option<Vec<ItemSet>>,
    pub validation_set: Option<Vec<ItemSet>>,
    pub test_set: Option<Vec<ItemSet>>,
    #[serde(flatten)]
    pub other: OtherKeys,
}

#[derive(Deserialize)]
pub struct ItemSet {
    pub r#type: Option<String>,
    pub data: Vec<Items>,
}

#[derive(Deserialize)]
pub struct Items {
    pub name: Option<String>,
    pub format: Format,
    pub path: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Csv,
    Numpy,
    Torch,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Domain {
    Node,
    Edge,
    Graph,
}

pub fn parse(text: &str) -> serde_norway::Result<Metadata> {
    // Only an untyped value can resolve merge keys, and it forgets the lines that errors name.
    if !text.contains("<<") {
        return serde_norway::from_str(text);
    }
    let mut value: Value = serde_norway::from_str(text)?;
    value.apply_merge()?;
    serde_norway::from_value(value)
}

impl Task {
    pub fn sets(&self) -> impl Iterator<Item = (&'static str, &ItemSet)> {
        let splits = [
            ("train", &self.train_set),
            ("val", &self.validation_set),
            ("test", &self.test_set),
        ];
        let sets = splits.map(|(split, sets)| sets.iter().flatten().map(move |set| (split, set)));
        sets.into_iter().flatten()
    }
}

impl ItemSet {
    pub fn named(&self, names: &[&str]) -> Option<&Items> {
        let has_name = |items: &&Items| items.name.as_deref().is_some_and(|n| names.contains(&n));
        self.data.iter().find(has_name)
    }
}
