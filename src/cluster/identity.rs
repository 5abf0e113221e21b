//! What a shard says of itself, and how it differs from what a peer expects.

use std::collections::BTreeMap;

use hopfeed_engine::Catalog;
use hopfeed_store::Shard;
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub struct Identity {
    pub(crate) shard: Shard,
    /// The fingerprint of each graph's store.
    pub(crate) graphs: BTreeMap<String, String>,
}

impl Identity {
    pub fn new(shard: Shard, catalog: &Catalog) -> Self {
        let graphs = (catalog.0.iter()).map(|(name, of)| (name.clone(), of.manifest.fingerprint()));
        Self {
            shard,
            graphs: graphs.collect(),
        }
    }

    /// Why `other` cannot be this one's shard `index`.
    pub(crate) fn objection_to(&self, other: &Self, index: usize) -> Option<String> {
        let (own, theirs) = (self.shard, other.shard);
        let names = |of: &Self| Vec::from_iter(of.graphs.keys().cloned());
        if theirs.count != own.count {
            return Some(format!(
                "is one of {} shards, and this server of {}; give all the same --peers",
                theirs.count, own.count
            ));
        }
        if theirs.index != index {
            return Some(format!(
                "says that it is shard {}; check its --shard, and the order of --peers",
                theirs.index
            ));
        }
        if names(self) != names(other) {
            return Some(format!(
                "serves the graphs {:?}, and this server {:?}; a graph is named after its folder",
                names(other),
                names(self)
            ));
        }
        let (name, _) = (self.graphs.iter()).find(|&(name, own)| other.graphs[name] != *own)?;
        Some(format!(
            "has another store for the graph {name:?}; copy every shard's files from one store \
             with `hopfeed shard`, and restart all"
        ))
    }
}
