//! What a shard says of itself, and how it differs from what a peer expects.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hopfeed_engine::{Catalog, VersionId};
use hopfeed_store::{Shard, locked};
use serde::{Deserialize, Serialize};

use crate::HEARTBEAT_PAUSE;

#[derive(Debug, Serialize, Deserialize)]
pub struct Identity {
    pub(crate) shard: Shard,
    /// The versions that it can answer for, by graph.
    pub(crate) graphs: BTreeMap<String, Vec<VersionId>>,
}

impl Identity {
    pub fn new(shard: Shard, catalog: &Catalog) -> Self {
        let graphs = (catalog.0.iter()).map(|(name, of)| (name.clone(), of.on_offer()));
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
        let shares_none = |&(name, own): &(&String, &Vec<VersionId>)| {
            !own.iter().any(|id| other.graphs[name].contains(id))
        };
        let (name, _) = self.graphs.iter().find(shares_none)?;
        Some(format!(
            "has another store for the graph {name:?}; copy every shard's files from one store \
             with `hopfeed shard`"
        ))
    }
}

/// A replica that has not answered for this long no longer says which versions its shard has.
const NEWS_LASTS: Duration = HEARTBEAT_PAUSE.saturating_mul(8);

/// A shard's own stores, and what it has heard of its peers'.
pub(crate) struct Membership {
    shard: Shard,
    catalog: Arc<Catalog>,
    /// By shard and URI.
    heard: Mutex<BTreeMap<(usize, String), (Instant, Identity)>>,
    is_reloading: Arc<AtomicBool>,
}

impl Membership {
    pub fn new(shard: Shard, catalog: Arc<Catalog>) -> Self {
        Self {
            shard,
            catalog,
            heard: Mutex::default(),
            is_reloading: Arc::default(),
        }
    }

    pub fn identity(&self) -> Identity {
        Identity::new(self.shard, &self.catalog)
    }

    /// Takes up a version that a replica has newly told of, and works out which all shards have.
    pub fn note(&self, replica: (usize, String), is_peer: bool, theirs: Identity) {
        let (mut heard, own) = (locked(&self.heard), self.identity());
        let is_news = heard
            .get(&replica)
            .is_none_or(|(_, before)| before.graphs != theirs.graphs);
        let is_ahead = |(name, ids): (&String, &Vec<VersionId>)| {
            (own.graphs.get(name).zip(ids.first()))
                .is_some_and(|(own, newest)| !own.contains(newest))
        };
        if is_news && theirs.graphs.iter().any(is_ahead) && !self.is_reloading.swap(true, Relaxed) {
            let (catalog, is_reloading) = (self.catalog.clone(), self.is_reloading.clone());
            tokio::task::spawn_blocking(move || {
                catalog
                    .0
                    .values()
                    .for_each(|versions| _ = versions.reload());
                is_reloading.store(false, Relaxed);
            });
        }
        if !is_peer {
            heard.remove(&replica);
            return;
        }
        heard.insert(replica, (Instant::now(), theirs));
        for (name, ids) in own.graphs {
            let has = |peer: usize, id: &VersionId| {
                let replicas = || {
                    heard
                        .iter()
                        .filter(move |((shard, _), _)| *shard == peer)
                        .map(|of| of.1)
                };
                let last = replicas().map(|(when, _)| *when).max();
                let mut fresh = replicas().filter(|(when, _)| Some(*when + NEWS_LASTS) >= last);
                peer == self.shard.index || fresh.any(|(_, of)| of.graphs[&name].contains(id))
            };
            let shared = ids
                .into_iter()
                .filter(|id| (0..self.shard.count).all(|peer| has(peer, id)));
            let fresh = heard
                .values()
                .filter(|(when, _)| when.elapsed() < NEWS_LASTS);
            let newest = fresh.filter_map(|(_, of)| of.graphs[&name].first());
            let latest = newest.map(|id| id.number).max().unwrap_or(0);
            self.catalog.0[&name].set_shared(shared.collect(), latest);
        }
    }
}
