//! A group of real shards on free ports, each in a folder that has only its own files.

use std::fs;
use std::path::Path;
use std::time::Duration;

use hopfeed_cluster::PeerSettings;
use hopfeed_engine::Catalog;
use hopfeed_engine::pipeline::Settings;
use hopfeed_store::Store;
use hopfeed_store::manifest::{MANIFEST_FILE, Manifest};
use hopfeed_store::{Shard, Topology};
use tempfile::TempDir;

use crate::saved::Graph;
use crate::serving::{Served, eventually};

pub struct Group {
    pub shards: Vec<Served>,
    /// A server of the whole store.
    pub single: Served,
}

impl Group {
    pub fn of(graph: &Graph, partitions: usize, shards: &[(Topology, u64)], of: Settings) -> Self {
        let folder = TempDir::new().unwrap();
        graph.write(folder.path(), partitions);
        Self::of_store(folder.path(), shards, of)
    }

    /// For each shard: its topology, and the bytes of its hot rows.
    pub fn of_store(store: &Path, wanted: &[(Topology, u64)], settings: Settings) -> Self {
        Self::at("127.0.0.1", store, wanted, settings)
    }

    /// The shards know each other as `host`.
    pub fn at(host: &str, store: &Path, wanted: &[(Topology, u64)], settings: Settings) -> Self {
        let of_shards = Settings {
            shards: wanted.len(),
            ..settings.clone()
        };
        let mut shards = Vec::from_iter(wanted.iter().map(|_| Served::starting(of_shards.clone())));
        let uris = Vec::from_iter(
            shards
                .iter()
                .map(|of| of.uri.replace("http://127.0.0.1", host)),
        );
        std::thread::scope(|scope| {
            for (index, (served, &(topology, hot))) in shards.iter_mut().zip(wanted).enumerate() {
                let peers = served.server.peers(&PeerSettings {
                    index,
                    uris: uris.clone(),
                    credentials: Default::default(),
                    patience: Duration::from_secs(60),
                    relays: false,
                });
                let peers = peers.unwrap();
                let folder = own_files(store, peers.own, topology);
                let part = peers.open((folder.path(), None), "g", topology);
                let catalog = Catalog::of([("g", part.unwrap())]);
                scope.spawn(move || {
                    let serving = served.server.serve_as_shard((catalog, &peers), hot);
                    served.runtime.block_on(serving).unwrap();
                });
            }
        });
        eventually(|| shards.iter().all(|of| of.metric("serving", "") == 1.0));
        let single = Served::store(Store::open(store).unwrap(), Settings::default());
        Self { shards, single }
    }
}

fn own_files(store: &Path, shard: Shard, topology: Topology) -> TempDir {
    let (folder, manifest) = (TempDir::new().unwrap(), Manifest::read(store).unwrap());
    let files = shard.files(&manifest, topology).unwrap();
    for path in files.iter().map(|file| &*file.path).chain([MANIFEST_FILE]) {
        let target = folder.path().join(path);
        fs::create_dir_all(target.parent().unwrap()).unwrap();
        fs::hard_link(store.join(path), target).unwrap();
    }
    folder
}
