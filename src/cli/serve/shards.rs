//! The flags of `hopfeed serve` that make it a shard.

use std::path::Path;
use std::time::Duration;

use hopfeed_bucket::ObjectUrl;
use hopfeed_cluster::PeerSettings;
use hopfeed_store::StoreError;
use hopfeed_store::{Shard, Topology};

use super::access::GuardFlags;
use super::limits::{memory_or_none, time};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Shards")]
pub struct ShardFlags {
    /// Hold only this shard's partitions; shards are counted from 0
    #[arg(long, value_name = "I", requires = "peers")]
    shard: Option<usize>,
    /// The URIs of all shards in order, this one's too; `|` separates the replicas of one shard
    #[arg(
        long,
        value_name = "URI[|URI...],...",
        value_delimiter = ',',
        requires = "shard"
    )]
    peers: Vec<String>,
    /// Whose edges to read from this shard's own disk
    #[arg(long, value_enum, default_value_t = TopologyFlag::Auto)]
    topology: TopologyFlag,
    /// Keep copies of this much of the other shards' most wanted rows
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = memory_or_none)]
    pub hot_rows: u64,
    /// Send every row itself, where clients would fetch it from its owner in --peers
    #[arg(long, requires = "shard")]
    relay: bool,
    /// Count another shard's replica as down after this long without an answer
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = time)]
    peer_timeout: Duration,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum TopologyFlag {
    /// Those of all shards if their files are in the store's folder, and else its own
    Auto,
    /// Its own, and ask the others for their picks
    Own,
    /// Those of all shards
    Whole,
}

impl ShardFlags {
    /// `None` unless it is a shard.
    pub fn peers(&self, access: &GuardFlags) -> Option<PeerSettings> {
        let listed = self.peers.iter().map(|uri| uri.trim());
        Some(PeerSettings {
            index: self.shard?,
            uris: listed
                .filter(|uri| !uri.is_empty())
                .map(String::from)
                .collect(),
            credentials: access.credentials(),
            patience: self.peer_timeout,
            relays: self.relay,
        })
    }

    pub fn topology(&self, shard: Shard, folder: &Path) -> Result<Topology, StoreError> {
        match self.topology {
            TopologyFlag::Auto if ObjectUrl::is_url(folder) => Ok(Topology::Own),
            TopologyFlag::Auto => shard.topology_in(folder),
            TopologyFlag::Own => Ok(Topology::Own),
            TopologyFlag::Whole => Ok(Topology::Whole),
        }
    }
}
