//! Opens the stores that a server is given, at its start and for each later version.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use hopfeed_bucket::Place;
use hopfeed_build::demo_store;
use hopfeed_cluster::Peers;
use hopfeed_engine::{Catalog, Graph, Origin, OriginError, Paged, Versions};
use hopfeed_store::manifest::Manifest;
use hopfeed_store::{Shard, Store, Topology, leave_on_disk};

use super::Serve;

/// How long a request waits for a new version to be fetched and opened, before it is told to retry.
const PATIENCE: Duration = Duration::from_secs(2);

struct Served {
    place: Place,
    peers: Option<Arc<Peers>>,
    topology: Topology,
}

impl std::fmt::Debug for Served {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.place.fmt(out)
    }
}

impl Origin for Served {
    fn manifest(&self) -> Result<Manifest, OriginError> {
        self.place.manifest()
    }

    fn open(&self, version: Option<u64>) -> Result<Graph, OriginError> {
        let (name, topology) = (self.place.graph_name(), self.topology);
        let shard = self.peers.as_ref().map_or(Shard::ONLY, |peers| peers.own);
        let graph = self
            .place
            .with_files(version, (shard, topology), |folder| match &self.peers {
                Some(peers) => peers.open((folder, version), &name, topology),
                None => Store::open_version(folder, version).map(Graph::from),
            })?;
        if self.peers.is_some() {
            tracing::info!(
                graph = name,
                ?topology,
                "{shard} holds {}",
                ByteSize(graph.held_bytes)
            );
        }
        Ok(graph)
    }
}

impl Serve {
    fn served(&self, store: &Path, peers: Option<&Arc<Peers>>) -> Result<Served, OriginError> {
        Ok(Served {
            topology: peers.map_or(Ok(Topology::Own), |peers| {
                self.shard.topology(peers.own, store)
            })?,
            place: Place::at(store, self.cache.cache())?,
            peers: peers.cloned(),
        })
    }

    /// Health is answered meanwhile, however long the downloads take.
    pub(super) fn catalog(&self, peers: Option<&Arc<Peers>>) -> Result<Catalog, OriginError> {
        let mut graphs = Vec::new();
        for store in &self.stores {
            let served = self.served(store, peers)?;
            graphs.push((served.place.graph_name(), served.open(None)?, Some(served)));
        }
        if self.demo {
            let demo = demo_store().map_err(|error| error.to_string())?;
            graphs.push(("demo".into(), demo.into(), None));
        }
        let memory = self.paging.memory().saturating_sub(self.shard.hot_rows);
        let on_disk = leave_on_disk(graphs.iter().map(|graph| &*graph.1.store), memory);
        if on_disk > 0 {
            tracing::info!("{} of the stores will be read from disk", ByteSize(on_disk));
        }
        let total: u64 = graphs.iter().map(|graph| graph.1.held_bytes).sum();
        let mut catalog = Catalog::default();
        for (name, graph, served) in graphs {
            let share = graph.held_bytes as f64 / total.max(1) as f64;
            let origin = served.map(|served| Paged::around(served, (memory as f64 * share) as u64));
            let versions = Versions::new(graph, origin, Some(PATIENCE));
            if catalog.0.insert(name.clone(), versions).is_some() {
                let remedy = "rename a folder, or serve it through a link of another name";
                return Err(format!("two graphs would be named {name:?}; {remedy}").into());
            }
        }
        Ok(catalog)
    }
}
