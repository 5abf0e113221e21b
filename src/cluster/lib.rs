//! The calls between the shards of a group. `docs/shards.md` says how a group behaves.
//!
//! The other shards of a group are a shard's **peers**. `source` gets from them what the engine
//! needs and this shard lacks, and `handlers` answers their calls.
//!
//! There is no membership protocol: each shard is told the URIs of all, and sends each heartbeats to
//! learn whether it is up and has the same store.

mod answering;
mod handlers;
mod hazards;
mod hops;
mod hot_rows;
mod identity;
mod link;
mod rows;
mod rpc;
mod source;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use answering::Answering;
use hopfeed_client::{Access, Endpoint, Location, Settings};
use hopfeed_engine::Graph;
use hopfeed_engine::metrics::Metrics;
use hopfeed_store::{Shard, Store, StoreError, Topology};
pub use hot_rows::keep_hot_rows;
pub use identity::Identity;
use link::{PeerLink, Trouble};
use source::ShardedSource;
pub use source::block_bytes;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;

pub const HEARTBEAT_PAUSE: Duration = Duration::from_millis(250);
/// A call between shards is a Flight `DoAction` with this header.
pub const PEER_HEADER: &str = "hopfeed-peer";
/// Its value changes with any call, answer or draw. Shards that differ in it refuse each other.
const VERSION: &str = "3";
const HEARTBEAT: &str = "heartbeat";
const RPC: &str = "rpc";

#[derive(Debug, thiserror::Error)]
pub enum ClusterError {
    #[error("there is no shard {index} among the {count} --peers; shards are counted from 0")]
    NotListed { index: usize, count: usize },

    #[error("cannot use shard {index} of --peers: {problem}")]
    BadPeer { index: usize, problem: String },

    #[error("{0}")]
    Mismatch(Arc<str>),
}

pub struct PeerSettings {
    pub index: usize,
    /// The URIs of all shards, this one too.
    pub uris: Vec<String>,
    pub credentials: Access,
    /// How long a peer may be silent before it counts as down.
    pub patience: Duration,
}

/// The other shards of this one's group.
pub struct Peers {
    pub own: Shard,
    /// By shard, apart from this one.
    links: Vec<Option<Arc<PeerLink>>>,
    metrics: Arc<Metrics>,
}

impl Peers {
    /// Calls will run on `runtime`. Every peer is down until [`Peers::watch`] has heard from it.
    pub fn new(
        settings: &PeerSettings,
        runtime: &Handle,
        metrics: Arc<Metrics>,
    ) -> Result<Arc<Self>, ClusterError> {
        let (index, count) = (settings.index, settings.uris.len());
        if index >= count {
            return Err(ClusterError::NotListed { index, count });
        }
        let (access, patience) = (Arc::new(settings.credentials.clone()), settings.patience);
        let link = |(peer, uri): (usize, &String)| {
            let location = Location::parse(uri).and_then(|of| access.check(of.is_tls).map(|()| of));
            let location = location.map_err(|error| ClusterError::BadPeer {
                index: peer,
                problem: error.message,
            })?;
            let endpoint = Endpoint::new(
                location,
                access.clone(),
                Settings::new(patience, patience, format!("shard-{index}")),
            );
            Ok((peer != index)
                .then(|| PeerLink::new(peer, endpoint, patience, runtime.clone(), metrics.clone())))
        };
        let links = (settings.uris.iter().enumerate().map(link)).collect::<Result<_, _>>()?;
        metrics.peers_down.set(count as i64 - 1);
        Ok(Arc::new(Self {
            own: Shard { index, count },
            links,
            metrics,
        }))
    }

    /// Opens this shard's part of a store, which its peers know as `name`.
    pub fn open(
        self: &Arc<Self>,
        folder: &Path,
        name: &str,
        topology: Topology,
    ) -> Result<Graph, StoreError> {
        let mut graph = Graph::from(Store::open_shard(folder, self.own, topology)?);
        if graph.shard.is_some() {
            graph.source = Arc::new(ShardedSource::new(self.clone(), name, &graph));
        }
        Ok(graph)
    }

    /// Sends the peers heartbeats for as long as it is kept.
    pub fn watch(self: &Arc<Self>, own: Arc<Identity>) -> Watch {
        let (changed, changes) = watch::channel(());
        let mut heartbeats = JoinSet::new();
        for link in self.links.iter().flatten() {
            let (link, own, changed) = (link.clone(), own.clone(), changed.clone());
            heartbeats.spawn(async move {
                loop {
                    if link.heartbeat(&own).await {
                        changed.send_replace(());
                    }
                    tokio::time::sleep(HEARTBEAT_PAUSE).await;
                }
            });
        }
        Watch {
            peers: self.clone(),
            changes,
            _changed: changed,
            heartbeats,
        }
    }
}

pub struct Watch {
    peers: Arc<Peers>,
    changes: watch::Receiver<()>,
    /// So that a group of one waits forever.
    _changed: watch::Sender<()>,
    heartbeats: JoinSet<()>,
}

impl Watch {
    /// What is wrong with each peer that cannot be asked.
    pub fn troubles(&self) -> Vec<Trouble> {
        let links = self.peers.links.iter().flatten();
        let troubles = Vec::from_iter(links.filter_map(|link| link.trouble()));
        self.peers.metrics.peers_down.set(troubles.len() as i64);
        troubles
    }

    /// Passes on the panic of a heartbeat, whose peer would otherwise seem never to change again.
    pub async fn changed(&mut self) {
        tokio::select! {
            _ = self.changes.changed() => {}
            Some(Err(error)) = self.heartbeats.join_next() => {
                std::panic::resume_unwind(Box::new(error))
            }
        }
    }
}
