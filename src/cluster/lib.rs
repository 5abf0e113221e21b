//! The calls between the shards of a group. `docs/shards.md` says how a group behaves.
//!
//! The other shards of a group are a shard's **peers**. `source` gets from them what the engine
//! needs and this shard lacks, and `handlers` answers their calls.
//!
//! There is no membership protocol: each shard is told the URIs of all, and sends each heartbeats to
//! learn whether it is up and which versions of the store it has. A peer may have several **replicas**, and
//! `failover` spreads the calls over those that are up.

mod answering;
mod failover;
mod handlers;
mod hops;
mod hot_rows;
mod identity;
mod link;
mod ranking;
mod replicas;
mod rows;
mod rpc;
mod source;
mod stored_links;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use answering::Answering;
use hopfeed_client::{Access, Endpoint, Location, Settings};
use hopfeed_engine::metrics::Metrics;
use hopfeed_engine::{Catalog, Graph};
use hopfeed_store::{Shard, Store, StoreError, Topology};
pub use hot_rows::{hot_copies, keep_hot_rows};
use identity::{Identity, Membership};
use link::Link;
use replicas::{Replicas, Trouble};
use source::ShardedSource;
pub use source::block_bytes;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, Notify, watch};
use tokio::task::JoinSet;

pub const HEARTBEAT_PAUSE: Duration = Duration::from_millis(250);
/// A call between shards is a Flight `DoAction` with this header.
pub const PEER_HEADER: &str = "hopfeed-peer";
/// Its value changes with any call, answer or draw. Shards that differ in it refuse each other.
const VERSION: &str = "9";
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
    /// For each shard, this one too, the URIs of its replicas with `|` between them.
    pub uris: Vec<String>,
    pub credentials: Access,
    /// How long a peer may be silent before it counts as down.
    pub patience: Duration,
    /// Whether it keeps clients from fetching rows at `uris`.
    pub relays: bool,
}

/// The other shards of this one's group.
pub struct Peers {
    pub own: Shard,
    /// The URIs of each shard's replicas, to which clients are referred. Empty if it relays.
    pub owners: Vec<Vec<String>>,
    /// By shard, apart from this one.
    replicas: Vec<Option<Arc<Replicas>>>,
    changed: watch::Sender<()>,
    runtime: Handle,
    metrics: Arc<Metrics>,
    hot: hot_rows::AllHotCopies,
}

impl Peers {
    /// Calls will run on `runtime`. No peer is asked until [`Peers::watch`] has heard from it.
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
        let (mut uris, mut replicas, changed) = (Vec::new(), Vec::new(), watch::Sender::new(()));
        for (peer, listed) in settings.uris.iter().enumerate() {
            let locations = Location::parse_all(&listed.replace('|', ","))
                .and_then(|all| access.check(all[0].is_tls).map(|()| all))
                .map_err(|error| ClusterError::BadPeer {
                    index: peer,
                    problem: error.message,
                })?;
            uris.push(locations.iter().map(Location::to_string).collect());
            let link = |location| {
                let settings = Settings::new(patience, patience, format!("shard-{index}"));
                let endpoint = Endpoint::new(location, access.clone(), settings);
                Arc::new(Link::new(peer, endpoint, patience))
            };
            replicas.push((peer != index).then(|| {
                Arc::new(Replicas {
                    peer,
                    links: locations.into_iter().map(link).collect(),
                    patience,
                    metrics: metrics.clone(),
                    changed: changed.clone(),
                    hurry: Notify::new(),
                    hedging: Mutex::new(()),
                })
            }));
        }
        let peers = Self {
            own: Shard { index, count },
            owners: if settings.relays { Vec::new() } else { uris },
            replicas,
            changed,
            runtime: runtime.clone(),
            metrics,
            hot: Default::default(),
        };
        peers.troubles();
        Ok(Arc::new(peers))
    }

    /// What is wrong with each peer that cannot be asked. It also brings the gauges up to date.
    pub fn troubles(&self) -> Vec<Trouble> {
        let all = || self.replicas.iter().flatten();
        let troubles = Vec::from_iter(all().filter_map(|of| of.trouble()));
        let down: usize = all().map(|of| of.links.len() - of.count_up()).sum();
        self.metrics.peers_down.set(troubles.len() as i64);
        self.metrics.peer_replicas_down.set(down as i64);
        troubles
    }

    /// Opens this shard's part of a version of a store, which its peers know as `name`.
    pub fn open(
        self: &Arc<Self>,
        (folder, version): (&Path, Option<u64>),
        name: &str,
        topology: Topology,
    ) -> Result<Graph, StoreError> {
        let mut graph = Graph::from(Store::open_shard((folder, version), self.own, topology)?);
        if graph.shard.is_some() {
            graph.source = Arc::new(ShardedSource::new(self.clone(), name, &graph));
        }
        Ok(graph)
    }

    /// Sends the peers heartbeats for as long as it is kept.
    pub fn watch(self: &Arc<Self>, catalog: Arc<Catalog>) -> Watch {
        let own = Arc::new(Membership::new(self.own, catalog));
        let (changes, mut heartbeats) = (self.changed.subscribe(), JoinSet::new());
        for replicas in self.replicas.iter().flatten() {
            for link in &replicas.links {
                heartbeats.spawn(replicas.clone().follow(link.clone(), own.clone()));
            }
        }
        Watch {
            peers: self.clone(),
            changes,
            heartbeats,
        }
    }
}

pub struct Watch {
    pub peers: Arc<Peers>,
    changes: watch::Receiver<()>,
    heartbeats: JoinSet<()>,
}

impl Watch {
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
