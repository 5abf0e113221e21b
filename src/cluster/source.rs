//! The source of a graph whose edges and rows are divided among shards.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use hopfeed_engine::derive::{DegreesByShard, Derivation, EdgeFacts, EdgeQuery, ScannedEdge};
use hopfeed_engine::gather::GatherError;
use hopfeed_engine::index::{IndexError, Indexes, ListedQuery, Owner, Suspect, SuspectQuery};
use hopfeed_engine::pipeline::{Hottest, PipelineError};
use hopfeed_engine::sample::{Chooser, HopRequest, SampleError, SamplerConfig, StoredLinks};
use hopfeed_engine::source::{GraphSource, HopEdges, LocalFiles, PeerError, Ranking};
use hopfeed_engine::{Graph, VersionId};
use hopfeed_store::quantization::{Codec, Ranges};
use hopfeed_store::{
    Column, Dtype, EdgeType, NEVER, NodeType, Page, Rows, RowsName, Segment, Shard, Span, Store,
    digest,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Peers;
use crate::failover::Call;
use crate::hot_rows::HotCopies;
use crate::replicas::Replicas;
use crate::rpc::{Envelope, Pending, RpcMethod, encode, raw};

/// A call costs as much CPU time as half a megabyte in it.
const BYTES_PER_CALL: usize = 4 << 20;
const MOST_BLOCK_BYTES: usize = 32 << 20;

/// How many bytes of rows a shard of this many fetches at a time.
pub fn block_bytes(shards: usize) -> usize {
    (shards * BYTES_PER_CALL).min(MOST_BLOCK_BYTES)
}

/// The nodes that a shard owns, whichever edges it holds.
pub fn nodes_at(nodes: &NodeType, shard: usize) -> Range<u32> {
    (nodes.owners.as_ref().expect("it is a shard")).nodes(shard)
}

pub fn own_nodes(nodes: &NodeType) -> Range<u32> {
    let owners = nodes.owners.as_ref().expect("it is a shard");
    owners.nodes(owners.shard.index)
}

#[derive(Clone)]
pub struct ShardedSource {
    pub(crate) peers: Arc<Peers>,
    pub own: Shard,
    graph: String,
    version: VersionId,
    /// The rows of one request, which go with each of its calls.
    segment: Option<Arc<Segment>>,
    /// So do its transforms.
    derivation: Derivation,
    /// Tells the indexes of this store, with those rows or transforms, from all others.
    pub fingerprint: String,
    /// Whether the in-edges are sharded too, and not only the rows.
    has_sharded_edges: bool,
    pub hot: Arc<HotCopies>,
}

impl fmt::Debug for ShardedSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.own.fmt(formatter)
    }
}

#[derive(Serialize, Deserialize)]
pub struct ScanRequest {
    pub edge_type: String,
    /// They ascend.
    #[serde(with = "raw")]
    pub ids: Vec<u64>,
}

/// Hands a peer a column that steers its picks too.
#[derive(Serialize, Deserialize)]
pub struct UploadRequest {
    pub owner: String,
    pub dtype: Dtype,
    #[serde(with = "raw")]
    pub values: Vec<u8>,
}

impl ShardedSource {
    pub fn new(peers: Arc<Peers>, graph: &str, store: &Store) -> Self {
        let version = VersionId::of(&store.manifest);
        Self {
            own: peers.own,
            hot: peers.hot.of(graph, store),
            peers,
            graph: graph.into(),
            fingerprint: version.fingerprint.clone(),
            version,
            segment: None,
            derivation: Derivation::default(),
            has_sharded_edges: store
                .edge_types
                .iter()
                .any(|of| of.adjacency.owners().is_some()),
        }
    }

    /// The source of a graph that peers ask about.
    pub fn of(graph: &Graph) -> Result<Arc<Self>, PeerError> {
        let source: Arc<dyn Any + Send + Sync> = graph.source.clone();
        source.downcast().map_err(|_| PeerError::Malformed)
    }

    pub fn is_derived(&self) -> bool {
        !self.derivation.is_empty()
    }

    pub fn peers(&self) -> impl Iterator<Item = usize> {
        (0..self.own.count).filter(|&peer| peer != self.own.index)
    }

    pub fn call(&self, peer: usize, method: RpcMethod, request: &impl Serialize) -> Pending {
        self.call_with(peer, method, request, &Bytes::new())
    }

    /// For a request that ends with the same encoded `rest` for every peer.
    pub fn call_with(
        &self,
        peer: usize,
        method: RpcMethod,
        start: &impl Serialize,
        rest: &Bytes,
    ) -> Pending {
        let (replicas, call) = self.addressed(peer, method, start, rest);
        let calling = async move { replicas.call_any(&call).await };
        Pending::start(&self.peers.runtime, calling)
    }

    fn addressed(
        &self,
        peer: usize,
        method: RpcMethod,
        start: &impl Serialize,
        rest: &Bytes,
    ) -> (Arc<Replicas>, Call) {
        let envelope = Envelope {
            method,
            graph: &self.graph,
            version: self.version.clone(),
            segment: self.segment.as_ref().map_or(&[], |segment| segment.bytes()),
            derivation: self.derivation.clone(),
            to: Shard {
                index: peer,
                ..self.own
            },
        };
        let replicas = self.peers.replicas[peer].clone();
        let body = [encode(&(envelope, start)).into(), rest.clone()];
        let call = Call { method, body };
        (replicas.expect("a shard does not call itself"), call)
    }

    pub fn call_all(&self, method: RpcMethod, request: &impl Serialize) -> Vec<Pending> {
        let request = encode(request).into();
        (self
            .peers()
            .map(|peer| self.call_with(peer, method, &(), &request)))
        .collect()
    }

    /// For a request whose answer says only that it is done. It goes to every replica that is up.
    pub fn tell_all(&self, method: RpcMethod, request: &impl Serialize) -> Result<(), PeerError> {
        let request = encode(request).into();
        let calls = Vec::from_iter(self.peers().map(|peer| {
            let (replicas, call) = self.addressed(peer, method, &(), &request);
            let calling = async move { replicas.call_each(&call).await };
            Pending::start(&self.peers.runtime, calling)
        }));
        (calls.into_iter()).try_for_each(|call| call.bytes(&NEVER).map(drop))
    }

    /// Asks each peer about its targets, as `(targets, query)`, until its [`Page`]s end.
    fn for_each_page<T: DeserializeOwned>(
        &self,
        edges: &EdgeType,
        (method, query): (RpcMethod, &impl Serialize),
        cancelled: &AtomicBool,
        visit: &mut dyn FnMut(Vec<T>),
    ) -> Result<(), PeerError> {
        let Some(owners) = edges.adjacency.owners() else {
            return Ok(());
        };
        let mut left = Vec::from_iter(self.peers().map(|peer| (peer, owners.nodes(peer))));
        while !left.is_empty() {
            if cancelled.load(Relaxed) {
                return Err(PeerError::Cancelled);
            }
            let calls: Vec<_> = (left.iter())
                .map(|(peer, targets)| self.call(*peer, method, &(targets, query)))
                .collect();
            for ((_, targets), call) in left.iter_mut().zip(calls) {
                let page: Page<T> = call.decoded(cancelled)?;
                targets.start = page.end;
                visit(page.items);
            }
            left.retain(|(_, targets)| !targets.is_empty());
        }
        Ok(())
    }
}

impl GraphSource for ShardedSource {
    fn is_local(&self, rows: &Rows) -> bool {
        rows.sharding().is_none()
    }

    fn with_segment(&self, segment: Arc<Segment>) -> Option<Arc<dyn GraphSource>> {
        Some(Arc::new(Self {
            fingerprint: format!("{} {}", self.fingerprint, digest::checksum(segment.bytes())),
            segment: Some(segment),
            ..self.clone()
        }))
    }

    fn with_derivation(&self, derivation: &Derivation) -> Option<Arc<dyn GraphSource>> {
        let digest = digest::checksum(&encode(derivation));
        Some(Arc::new(Self {
            fingerprint: format!("{} {digest}", self.fingerprint),
            derivation: derivation.clone(),
            ..self.clone()
        }))
    }

    fn start_next_step(&self) -> Box<dyn FnOnce() -> Result<DegreesByShard, PeerError>> {
        let calls = self.call_all(RpcMethod::NextStep, &());
        Box::new(|| calls.into_iter().map(|call| call.decoded(&NEVER)).collect())
    }

    fn other_facts(
        &self,
        edges: &EdgeType,
        column: Option<&Column>,
        cancelled: &AtomicBool,
    ) -> Result<Vec<EdgeFacts>, PeerError> {
        let name = RowsName {
            owner: edges.name.clone(),
            column: column.map(|column| column.name.clone()),
            copy: None,
        };
        let calls = self.call_all(RpcMethod::Facts, &name);
        calls
            .into_iter()
            .map(|call| call.decoded(cancelled))
            .collect()
    }

    fn find_spans(&self, edges: &EdgeType, targets: &[u32]) -> Result<Vec<Span>, PeerError> {
        let Some(owners) = edges.adjacency.owners() else {
            return LocalFiles.find_spans(edges, targets);
        };
        let targets = Vec::from_iter(targets.iter().map(|&target| target.into()));
        let here = |target: u64| edges.adjacency.span(target as u32);
        self.ask_owners((edges, owners), RpcMethod::Spans, &targets, here)
    }

    fn hop(
        &self,
        requests: &[HopRequest],
        chooser: Chooser,
    ) -> Result<Vec<Box<dyn HopEdges>>, SampleError> {
        match self.has_sharded_edges {
            true => self.fetch_hop(requests, chooser),
            false => LocalFiles.hop(requests, chooser),
        }
    }

    fn block_bytes(&self) -> usize {
        block_bytes(self.own.count)
    }

    fn rows(&self, rows: &Rows, indices: &[u64], out: &mut [u8]) -> Result<(), PeerError> {
        match self.is_local(rows) {
            true => LocalFiles.rows(rows, indices, out),
            false => self.fetch_rows(rows, indices, out),
        }
    }

    fn quantized_rows(
        &self,
        graph: &Graph,
        column: &Column,
        indices: &[u64],
        codec: &Codec,
        out: &mut [u8],
    ) -> Result<(), GatherError> {
        match self.is_local(&column.rows) {
            true => LocalFiles.quantized_rows(graph, column, indices, codec, out),
            false => self.fetch_quantized((graph, column), indices, codec, out),
        }
    }

    fn ranges(&self, column: &Column, cancelled: &AtomicBool) -> Result<Ranges, PeerError> {
        let calls = (column.rows.sharding()).map(|of| self.call_all(RpcMethod::Ranges, &of.name));
        let own = LocalFiles.ranges(column, cancelled)?;
        (calls.into_iter().flatten())
            .try_fold(own, |all, call| Ok(all.joined(call.decoded(cancelled)?)))
    }

    fn all_rows(&self, rows: &Rows, out: &mut [u8]) -> Result<(), PeerError> {
        self.fetch_peers_rows(rows, out)?;
        LocalFiles.all_rows(rows, out)
    }

    fn ends(&self, edges: &EdgeType, positions: &[u64]) -> Result<Vec<(u32, u32)>, PeerError> {
        let Some(owners) = edges.adjacency.position_owners() else {
            return LocalFiles.ends(edges, positions);
        };
        let here = |position| edges.adjacency.ends(position);
        self.ask_owners((edges, owners), RpcMethod::Ends, positions, here)
    }

    fn find_ids(
        &self,
        edges: &EdgeType,
        ids: &[u64],
        cancelled: &AtomicBool,
    ) -> Result<Vec<u64>, PeerError> {
        let calls = self.has_sharded_edges.then(|| {
            let (edge_type, ids) = (edges.name.clone(), ids.to_vec());
            self.call_all(RpcMethod::Scan, &ScanRequest { edge_type, ids })
        });
        let mut all = LocalFiles.find_ids(edges, ids, cancelled)?;
        for call in calls.into_iter().flatten() {
            all.extend(call.decoded::<Vec<u64>>(cancelled)?);
        }
        Ok(all)
    }

    fn other_listed_edges(
        &self,
        edges: &EdgeType,
        query: &ListedQuery,
        cancelled: &AtomicBool,
        visit: &mut dyn FnMut(Vec<(u64, u64)>),
    ) -> Result<(), PeerError> {
        self.for_each_page(edges, (RpcMethod::ListedEdges, query), cancelled, visit)
    }

    fn other_suspects(
        &self,
        edges: &EdgeType,
        query: &SuspectQuery,
        cancelled: &AtomicBool,
        visit: &mut dyn FnMut(Vec<Suspect>),
    ) -> Result<(), PeerError> {
        self.for_each_page(edges, (RpcMethod::Suspects, query), cancelled, visit)
    }

    fn other_edges(
        &self,
        edges: &EdgeType,
        query: &EdgeQuery,
        cancelled: &AtomicBool,
        visit: &mut dyn FnMut(Vec<ScannedEdge>),
    ) -> Result<(), PeerError> {
        let request = (&edges.name, query);
        self.for_each_page(edges, (RpcMethod::Edges, &request), cancelled, visit)
    }

    fn stored_links(
        self: Arc<Self>,
        indexes: &Indexes,
        edges: &EdgeType,
        split: Option<&Column>,
    ) -> Result<Arc<dyn StoredLinks>, IndexError> {
        Ok(match self.has_sharded_edges {
            true => Arc::new(self.divided_links(indexes, (edges, split))?),
            false => indexes.edge_list(edges, split)?,
        })
    }

    fn rank(
        self: Arc<Self>,
        of: (&Graph, &Indexes),
        wanted: &Hottest,
        digest: &dyn Fn() -> String,
    ) -> Result<Option<Box<dyn Ranking>>, PipelineError> {
        Ok(match self.has_sharded_edges {
            true => Some(Box::new(self.rank_together(of, wanted, &digest())?)),
            false => None,
        })
    }

    fn upload(&self, owner: Owner, dtype: Dtype, values: &[u8]) -> Result<(), PeerError> {
        if !self.has_sharded_edges {
            return Ok(());
        }
        let (owner, values) = (owner.name().into(), values.to_vec());
        self.tell_all(
            RpcMethod::Upload,
            &UploadRequest {
                owner,
                dtype,
                values,
            },
        )
    }

    fn prepare(&self, store: &Store, config: &SamplerConfig) -> Result<(), PeerError> {
        match self.has_sharded_edges {
            true => self.prepare_peers(store, &config.edge_types),
            // A peer works the transforms out before it answers any call.
            false if self.is_derived() => self.prepare_peers(store, &[]),
            false => Ok(()),
        }
    }
}
