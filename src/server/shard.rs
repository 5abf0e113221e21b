//! A shard's readiness, which follows its peers', and the copying of its hot rows.

use std::sync::{Arc, Weak};
use std::time::Duration;

use bytesize::ByteSize;
use hopfeed_cluster::{
    Answering, ClusterError, HEARTBEAT_PAUSE, PeerSettings, Peers, Watch, hot_copies, keep_hot_rows,
};
use hopfeed_engine::metrics::Unavailable;
use hopfeed_engine::{Catalog, Engine, RequestError};

use super::Server;
use super::gate::Gate;
use crate::flight::Flight;

/// Enough for every peer to hear from this shard once more.
const LAST_WORDS: Duration = HEARTBEAT_PAUSE.saturating_mul(3);
const HOT_ROWS_PAUSE: Duration = Duration::from_secs(1);

impl Server {
    /// For opening the stores of a shard. The server must have been made for one.
    pub fn peers(&self, settings: &PeerSettings) -> Result<Arc<Peers>, ClusterError> {
        Peers::new(
            settings,
            &self.gate.streams,
            self.gate.pipeline.metrics.clone(),
        )
    }

    /// Answers its peers from now on, and returns once a replica of each has answered with the
    /// same stores.
    ///
    /// Only until then is a peer of which no replica matches an error. Later it counts as down,
    /// since its address may for a moment be another server's.
    pub async fn serve_as_shard(
        &mut self,
        (catalog, peers): (Catalog, &Arc<Peers>),
        hot_bytes: u64,
    ) -> Result<(), ClusterError> {
        let (gate, catalog) = (self.gate.clone(), Arc::new(catalog));

        let engine = Engine::new(catalog.clone(), gate.pipeline.clone());
        (gate.answering).get_or_init(|| Answering::new(peers.own, engine));
        let flight = Arc::new(Flight::new(
            catalog.clone(),
            gate.pipeline.clone(),
            &peers.owners,
        ));
        let mut watch = peers.watch(catalog.clone());
        while !follow(&gate, &watch, &flight).await {
            if let Some(trouble) = peers.troubles().into_iter().find(|of| of.is_mismatch) {
                // So that a peer which is starting too learns it, and does not wait for ever.
                tokio::time::sleep(LAST_WORDS).await;
                return Err(ClusterError::Mismatch(trouble.text));
            }
            watch.changed().await;
        }
        if hot_bytes > 0 && peers.own.count > 1 {
            let copying = copy_hot_rows(gate.clone(), catalog, hot_bytes);
            (self.until_draining).spawn(gate.clone().supervise("copying hot rows", copying));
        }
        let following = async move {
            loop {
                watch.changed().await;
                follow(&gate, &watch, &flight).await;
            }
        };
        // It goes on while the server drains, since the last calls need their peers too.
        self.run_in_background("watching peers", following);
        Ok(())
    }

    /// Returns once the peers have turned to another replica, or have ended their own calls.
    pub(super) async fn until_peers_have_left(&self) {
        let answering = self.gate.answering.get();
        if let Some(answering) = answering.filter(|_| self.gate.pipeline.settings.has_peers()) {
            answering.until_unasked(LAST_WORDS).await;
        }
    }
}

/// Serves if and only if all peers are up, and says whether they are.
async fn follow(gate: &Gate, watch: &Watch, flight: &Arc<Flight>) -> bool {
    let troubles = watch.peers.troubles().into_iter();
    let phase = match troubles.min_by_key(|of| of.is_unknown) {
        // Each restart would otherwise tell trainers that a peer is down.
        Some(trouble) if trouble.is_unknown => Err(Unavailable::Starting),
        Some(trouble) => Err(Unavailable::Peer(trouble.text)),
        None => Ok(flight.clone()),
    };
    let is_ready = phase.is_ok();
    gate.enter(phase).await;
    is_ready
}

/// The copies are made again when the group's newest version has other files.
async fn copy_hot_rows(gate: Arc<Gate>, catalog: Arc<Catalog>, budget: u64) {
    let mut done = Vec::new();
    loop {
        let graphs = Vec::from_iter(catalog.0.values().filter_map(|versions| versions.current()));
        let asked = hot_copies(&graphs);
        if graphs.len() == catalog.0.len()
            && !(asked.iter().map(Weak::as_ptr)).eq(done.iter().map(Weak::as_ptr))
        {
            let copying = (gate.pipeline).with_state(move |_| keep_hot_rows(&graphs, budget));
            let copied = copying
                .await
                .map_err(RequestError::from)
                .and_then(|copied| Ok(copied?));
            match copied.map_err(|error| error.refusal()) {
                Ok(bytes) => {
                    gate.pipeline.metrics.hot_rows.set(bytes as i64);
                    tracing::info!("{} of hot rows are here", ByteSize(bytes));
                    done = asked;
                }
                Err(error) if error.reason.is_retryable() => {
                    tracing::debug!(%error, "no hot rows yet")
                }
                Err(error) => {
                    tracing::error!(%error, "no hot rows");
                    done = asked;
                }
            }
        } else {
            drop(graphs);
        }
        tokio::time::sleep(HOT_ROWS_PAUSE).await;
    }
}
