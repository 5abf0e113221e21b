//! Where a hop's edges and a block of rows come from.
//!
//! The kernels read mapped files directly, so a source is asked once for a hop, a block or a scan,
//! and never for an edge.

use std::any::Any;
use std::fmt::Debug;
use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use hopfeed_schema::later::Vocabularies;
use hopfeed_store::quantization::{Codec, Ranges};
use hopfeed_store::{
    Column, Dtype, Edge, EdgeType, LocalReader, Number, Rows, Segment, Span, Store, copy_rows,
};

use crate::derive::{DegreesByShard, Derivation, Derived, EdgeFacts, EdgeQuery, ScannedEdge};
use crate::gather::{self, GatherError};
use crate::index::{IndexError, Indexes, ListedQuery, Owner, Suspect, SuspectQuery};
use crate::pipeline::{Hottest, PipelineError};
use crate::sample::{Chooser, HopRequest, SampleError, SampledEdges, SamplerConfig, StoredLinks};

/// Bounds the indices of a block, where rows are short.
const MOST_ROWS_PER_BLOCK: usize = 1 << 17;

/// A store, with the source of its edges and rows.
#[derive(Clone, Debug)]
pub struct Graph {
    /// It is shared, so that a request can read the same store through a source of its own.
    pub store: Arc<Store>,
    pub source: Arc<dyn GraphSource>,
    pub vocabularies: Arc<Vocabularies>,
    /// The same for all versions that are served under one name.
    pub(crate) series: u64,
    /// With a request's own rows: the source of the store beneath them.
    stored_source: Option<Arc<dyn GraphSource>>,
    pub(crate) derived: Option<Arc<Derived>>,
}

impl From<Store> for Graph {
    fn from(store: Store) -> Self {
        Self {
            store: Arc::new(store),
            source: Arc::new(LocalFiles),
            vocabularies: Arc::default(),
            series: 0,
            stored_source: None,
            derived: None,
        }
    }
}

impl Deref for Graph {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.store
    }
}

impl Graph {
    /// With the rows of one request laid over it.
    pub fn with_segment(&self, segment: Arc<Segment>) -> Result<Self, PeerError> {
        let store = (self.store.with_segment(segment.clone())).map_err(|_| PeerError::Malformed)?;
        Ok(Self {
            store: store.into(),
            source: self
                .source
                .with_segment(segment)
                .unwrap_or_else(|| self.source.clone()),
            stored_source: Some(self.source.clone()),
            ..self.clone()
        })
    }

    /// The same without the request's own rows.
    pub fn stored(&self) -> Self {
        Self {
            store: self.store.beneath.as_ref().unwrap_or(&self.store).clone(),
            source: self.stored_source.as_ref().unwrap_or(&self.source).clone(),
            stored_source: None,
            ..self.clone()
        }
    }

    /// The source of a column that is without the request's own rows.
    pub fn stored_source(&self) -> &dyn GraphSource {
        &**self.stored_source.as_ref().unwrap_or(&self.source)
    }

    /// For a name that a peer has sent.
    pub fn edge_type(&self, name: &str) -> Result<&EdgeType, PeerError> {
        (self.edge_types.iter().find(|edges| edges.name == name)).ok_or(PeerError::Malformed)
    }
}

/// The source of a store whose files are all here.
#[derive(Debug)]
pub struct LocalFiles;

impl GraphSource for LocalFiles {}

/// Each method's default reads the store's own files. A source overrides those for which it has
/// edges or rows beyond them. All of them may block.
pub trait GraphSource: Any + Debug + Send + Sync {
    /// Whether the mapped files hold all of a column's rows, or all of an edge type's records.
    fn is_local(&self, _rows: &Rows) -> bool {
        true
    }

    /// The source for the same store with a request's rows, if that has to be another.
    fn with_segment(&self, _segment: Arc<Segment>) -> Option<Arc<dyn GraphSource>> {
        None
    }

    /// The same for the graph that transforms make of the store.
    fn with_derivation(&self, _derivation: &Derivation) -> Option<Arc<dyn GraphSource>> {
        None
    }

    /// Has other shards work out their parts of the derivation's next step. The closure waits for
    /// them, and gives their degrees in order of shard.
    fn start_next_step(&self) -> Box<dyn FnOnce() -> Result<DegreesByShard, PeerError>> {
        Box::new(|| Ok(Vec::new()))
    }

    /// What other shards find among their own nodes' in-edges.
    fn other_facts(
        &self,
        _edges: &EdgeType,
        _column: Option<&Column>,
        _cancelled: &AtomicBool,
    ) -> Result<Vec<EdgeFacts>, PeerError> {
        Ok(Vec::new())
    }

    /// The in-edges of each target.
    fn find_spans(&self, edges: &EdgeType, targets: &[u32]) -> Result<Vec<Span>, PeerError> {
        let Ok(spans) = hopfeed_store::StoreReader::spans(&LocalReader, edges, targets);
        Ok(spans)
    }

    /// The chosen edges of each request of one hop. An empty list leaves the choice to the sampler,
    /// which then needs memory for only one edge type at a time.
    fn hop(
        &self,
        _requests: &[HopRequest],
        _chooser: Chooser,
    ) -> Result<Vec<Box<dyn HopEdges>>, SampleError> {
        Ok(Vec::new())
    }

    /// How many bytes of rows are worth reading at a time.
    fn block_bytes(&self) -> usize {
        4 << 20
    }

    /// `out` holds exactly one row for each index.
    fn rows(&self, rows: &Rows, indices: &[u64], out: &mut [u8]) -> Result<(), PeerError> {
        copy_rows(rows, indices, out);
        Ok(())
    }

    /// As [`GraphSource::rows`], with each row made into a record of `codec`.
    fn quantized_rows(
        &self,
        graph: &Graph,
        column: &Column,
        indices: &[u64],
        codec: &Codec,
        out: &mut [u8],
    ) -> Result<(), GatherError> {
        gather::quantize_local(graph, column, indices, codec, out)
    }

    /// Those of all the column's rows. It scans on the current pool.
    fn ranges(&self, column: &Column, cancelled: &AtomicBool) -> Result<Ranges, PeerError> {
        Ok(Ranges::of_column(column, column.rows.held(), cancelled))
    }

    /// Every row, in order.
    fn all_rows(&self, rows: &Rows, mut out: &mut [u8]) -> Result<(), PeerError> {
        out = &mut out[rows.held().start as usize * rows.row_bytes()..];
        for run in rows.runs(rows.held()) {
            let target = out.split_off_mut(..run.len());
            target.expect("`out` has every row").copy_from_slice(run);
        }
        Ok(())
    }

    /// The source and the target of the edge at each position.
    fn ends(&self, edges: &EdgeType, positions: &[u64]) -> Result<Vec<(u32, u32)>, PeerError> {
        Ok(positions
            .iter()
            .map(|&at| edges.adjacency.ends(at))
            .collect())
    }

    /// For each edge with one of the ascending ids, in any order: the id's rank, the ends and the
    /// position.
    fn find_ids(
        &self,
        edges: &EdgeType,
        ids: &[u64],
        cancelled: &AtomicBool,
    ) -> Result<Vec<u64>, PeerError> {
        Ok(gather::scan_for_ids(
            edges,
            ids,
            edges.adjacency.held_targets(),
            cancelled,
        ))
    }

    /// Visits the pages of the query among the in-edges that are not in the mapped files.
    fn other_listed_edges(
        &self,
        _edges: &EdgeType,
        _query: &ListedQuery,
        _cancelled: &AtomicBool,
        _visit: &mut dyn FnMut(Vec<(u64, u64)>),
    ) -> Result<(), PeerError> {
        Ok(())
    }

    /// As [`GraphSource::other_listed_edges`].
    fn other_suspects(
        &self,
        _edges: &EdgeType,
        _query: &SuspectQuery,
        _cancelled: &AtomicBool,
        _visit: &mut dyn FnMut(Vec<Suspect>),
    ) -> Result<(), PeerError> {
        Ok(())
    }

    /// As [`GraphSource::other_listed_edges`].
    fn other_edges(
        &self,
        _edges: &EdgeType,
        _query: &EdgeQuery,
        _cancelled: &AtomicBool,
        _visit: &mut dyn FnMut(Vec<ScannedEdge>),
    ) -> Result<(), PeerError> {
        Ok(())
    }

    /// The edges at which `split` is true, or all.
    fn stored_links(
        self: Arc<Self>,
        indexes: &Indexes,
        edges: &EdgeType,
        split: Option<&Column>,
    ) -> Result<Arc<dyn StoredLinks>, IndexError> {
        Ok(indexes.edge_list(edges, split)?)
    }

    /// Ranks the nodes where that takes other processes. `None` leaves it to the job. The closure
    /// gives a digest of the request's epoch.
    fn rank(
        self: Arc<Self>,
        _of: (&Graph, &Indexes),
        _wanted: &Hottest,
        _digest: &dyn Fn() -> String,
    ) -> Result<Option<Box<dyn Ranking>>, PipelineError> {
        Ok(None)
    }

    /// Is told of a column that a client has uploaded, since it may steer a hop.
    fn upload(&self, _owner: Owner, _dtype: Dtype, _values: &[u8]) -> Result<(), PeerError> {
        Ok(())
    }

    /// Builds the indexes that hops by this config need beyond this process's own.
    fn prepare(&self, _store: &Store, _config: &SamplerConfig) -> Result<(), PeerError> {
        Ok(())
    }
}

/// The likeliest nodes of an epoch, which a source has chosen and not yet listed.
pub trait Ranking: Debug + Send + Sync {
    fn num_nodes(&self) -> u64;

    /// For each node type, ascending.
    fn nodes(&self, cancelled: &AtomicBool) -> Result<Vec<Vec<u32>>, PeerError>;
}

/// Is handed a run of sources to relabel, with their targets' rows.
pub type Relabel<'a> = &'a mut dyn FnMut(&mut [u32], &[u32]) -> Result<(), SampleError>;

/// The edges that a source has chosen for one frontier.
pub trait HopEdges: Send + Sync {
    fn num_edges(&self) -> u64;

    /// The frontier's rows in the batch.
    fn rows(&self) -> Range<usize>;

    /// Appends the edges in the frontier's order, and hands `relabel` all their sources.
    fn draw(&self, edges: &mut SampledEdges, relabel: Relabel) -> Result<(), SampleError>;
}

impl dyn GraphSource {
    /// [`GraphSource::rows`], for node numbers too.
    pub fn copy_rows<I: Copy + Into<u64>>(
        &self,
        rows: &Rows,
        indices: &[I],
        out: &mut [u8],
    ) -> Result<(), PeerError> {
        if rows.row_bytes() == 0 {
            return Ok(());
        }
        if self.is_local(rows) {
            copy_rows(rows, indices, out);
            return Ok(());
        }
        self.rows(
            rows,
            &Vec::from_iter(indices.iter().map(|&at| at.into())),
            out,
        )
    }

    pub fn rows_per_block(&self, row_bytes: usize) -> usize {
        (self.block_bytes() / row_bytes.max(1)).clamp(1, MOST_ROWS_PER_BLOCK)
    }

    pub(crate) fn row_reader<'a, I>(
        &'a self,
        rows: &'a Rows,
        indices: &'a [I],
    ) -> RowReader<'a, I> {
        RowReader {
            source: self,
            rows,
            indices,
            block: Vec::new(),
            unread: 0..0,
        }
    }

    /// For a column of one value a row.
    pub(crate) fn numbers(&self, column: &Column, rows: &[u64]) -> Result<Vec<Number>, PeerError> {
        let mut reader = self.row_reader(&column.rows, rows);
        (rows
            .iter()
            .map(|_| Ok(column.dtype.read(reader.next_row()?))))
        .collect()
    }

    pub(crate) fn read_edges(
        &self,
        edges: &EdgeType,
        positions: &[u64],
    ) -> Result<Vec<Edge>, PeerError> {
        let adjacency = &edges.adjacency;
        let found = || positions.iter().map(|&at| adjacency.appended_edge(at));
        let stored = Vec::from_iter(found().filter_map(Result::err));
        let mut records = self.row_reader(adjacency.records(), &stored);
        let mut read = |position| {
            let record = bytemuck::cast_slice(records.next_row()?);
            Ok(adjacency.id_layout().edge(record, position))
        };
        found().map(|edge| edge.or_else(&mut read)).collect()
    }

    /// The ids of the edges at these positions, as one word each or two.
    pub(crate) fn id_words(
        &self,
        edges: &EdgeType,
        positions: &[u64],
    ) -> Result<Vec<u32>, PeerError> {
        let words_per_id = edges.adjacency.id_dtype().size() / 4;
        let mut words = Vec::with_capacity(positions.len() * words_per_id);
        for block in positions.chunks(MOST_ROWS_PER_BLOCK) {
            for edge in self.read_edges(edges, block)? {
                words.extend(&edge.to_words()[1..=words_per_id]);
            }
        }
        Ok(words)
    }
}

/// Hands out the rows of a list one by one, and holds only a block of them.
pub(crate) struct RowReader<'a, I> {
    source: &'a dyn GraphSource,
    rows: &'a Rows,
    /// The indices after the block.
    indices: &'a [I],
    /// It is of words, so that rows of any dtype are aligned.
    block: Vec<u64>,
    unread: Range<usize>,
}

impl<I: Copy + Into<u64>> RowReader<'_, I> {
    #[inline]
    pub fn next_row(&mut self) -> Result<&[u8], PeerError> {
        let width = self.rows.row_bytes();
        if self.unread.is_empty() {
            let count = self.source.rows_per_block(width).min(self.indices.len());
            let indices = self.indices.split_off(..count).expect("at most all");
            self.block.resize((count * width).div_ceil(8), 0);
            let out = &mut bytemuck::cast_slice_mut(&mut self.block)[..count * width];
            self.source.copy_rows(self.rows, indices, out)?;
            self.unread = 0..count;
        }
        let row = self
            .unread
            .next()
            .expect("no more rows are read than listed");
        Ok(&bytemuck::cast_slice(&self.block)[row * width..][..width])
    }
}

/// Why a source could not give what is at another shard.
#[derive(Clone, Debug, thiserror::Error)]
pub enum PeerError {
    /// The text names the peer.
    #[error("peer: {0}")]
    Down(Arc<str>),

    /// With the number of its reason, and what it is about.
    #[error("{message} (at shard {peer})")]
    Refused {
        peer: usize,
        reason: i32,
        subject: String,
        message: String,
    },

    #[error("a message between shards is malformed; run one release of hopfeed on all of them")]
    Malformed,

    #[error("the request was cancelled")]
    Cancelled,
}

impl PeerError {
    pub fn unless(holds: bool) -> Result<(), Self> {
        holds.then_some(()).ok_or(Self::Malformed)
    }
}
