//! The data sets that list each edge once, and to which OGB's loader adds the other direction.
//!
//! They have `add_inverse_edge` in the `master.csv` of the `ogb` package. Their folders do not say so.

use std::path::Path;

use super::unclaimed::file_name;
use crate::spec::Spec;

struct DataSet {
    /// The folder's name as OGB's loader has it, and as the archive does.
    name: &'static str,
    archive: &'static str,
    /// The name of its split, unless that is a word which others may use.
    split: Option<&'static str>,
    nodes: u64,
    edges: u64,
}

const MIRRORED: [DataSet; 5] = [
    DataSet {
        name: "ogbn_proteins",
        archive: "proteins",
        split: Some("species"),
        nodes: 132_534,
        edges: 39_561_252,
    },
    DataSet {
        name: "ogbn_products",
        archive: "products",
        split: Some("sales_ranking"),
        nodes: 2_449_029,
        edges: 61_859_140,
    },
    DataSet {
        name: "ogbl_ppa",
        archive: "ppassoc",
        split: Some("throughput"),
        nodes: 576_289,
        edges: 21_231_931,
    },
    DataSet {
        name: "ogbl_collab",
        archive: "collab",
        split: None,
        nodes: 235_868,
        edges: 1_179_052,
    },
    DataSet {
        name: "ogbl_ddi",
        archive: "ddi",
        split: None,
        nodes: 4_267,
        edges: 1_067_911,
    },
];

/// A renamed folder is known by its counts, or by the name of its split.
pub fn is_mirrored(root: &Path, splits: &[String], spec: &Spec) -> bool {
    let names = [Some(root.to_owned()), root.canonicalize().ok()];
    let names = names
        .iter()
        .flatten()
        .map(|path| file_name(path).to_lowercase().replace('-', "_"));
    let names: Vec<String> = names.collect();
    MIRRORED.iter().any(|set| {
        (names.iter()).any(|name| name.contains(set.name) || name == set.archive)
            || splits.iter().any(|split| Some(split.as_str()) == set.split)
            || spec
                .nodes
                .values()
                .any(|nodes| nodes.count == Some(set.nodes))
                && spec
                    .edges
                    .values()
                    .any(|edges| edges.count == Some(set.edges))
    })
}
