//! Chooses the rows of other shards that a shard keeps a copy of.
//!
//! A node is drawn about as often as it is the source of an edge, so the hottest are those that
//! come up most in an even sample of all edges.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use hopfeed_engine::Graph;
use hopfeed_engine::index::IndexError;
use hopfeed_engine::sample::likeliest;
use hopfeed_store::{Column, NodeType, RankedSet, RowsName, Store, locked, map_memory};
use memmap2::MmapMut;

use crate::ShardedSource;

/// Edges that are looked at for each row that fits, and in any case.
const EDGES_PER_ROW: u64 = 16;
const LEAST_EDGES: u64 = 1 << 25;
const EDGES_PER_CALL: usize = 1 << 16;

/// The copies of some files' rows. Appends change no file, so their versions share one.
#[derive(Default)]
pub struct HotCopies {
    paths: Vec<String>,
    columns: Mutex<HashMap<RowsName, Arc<HotRows>>>,
}

/// All that are in use, each with the name of its graph.
#[derive(Default)]
pub struct AllHotCopies(Mutex<Vec<(String, Weak<HotCopies>)>>);

impl AllHotCopies {
    pub fn of(&self, graph: &str, store: &Store) -> Arc<HotCopies> {
        let files = store
            .manifest
            .files()
            .filter(|file| !store.manifest.segments.contains(file));
        let (paths, mut all) = (
            Vec::from_iter(files.map(|file| file.path.clone())),
            locked(&self.0),
        );
        all.retain(|(_, copies)| copies.strong_count() > 0);
        let mut own = all
            .iter()
            .filter(|of| of.0 == graph)
            .filter_map(|of| of.1.upgrade());
        own.find(|copies| copies.paths == paths).unwrap_or_else(|| {
            let copies = Arc::new(HotCopies {
                paths,
                ..HotCopies::default()
            });
            all.push((graph.into(), Arc::downgrade(&copies)));
            copies
        })
    }

    fn empty(&self) {
        let all = Vec::from_iter(locked(&self.0).iter().filter_map(|of| of.1.upgrade()));
        all.iter()
            .for_each(|copies| locked(&copies.columns).clear());
    }
}

impl HotCopies {
    pub fn of(&self, name: &RowsName) -> Option<Arc<HotRows>> {
        locked(&self.columns).get(name).cloned()
    }
}

pub struct HotRows {
    slots: Arc<RankedSet>,
    row_bytes: usize,
    memory: MmapMut,
}

impl HotRows {
    #[inline(always)]
    pub fn row(&self, node: u64) -> Option<&[u8]> {
        let slot = self.slots.rank(node as u32)? as usize;
        Some(&self.memory[slot * self.row_bytes..][..self.row_bytes])
    }
}

/// The bytes of one node, in all columns and their copies.
fn node_bytes(nodes: &NodeType) -> u64 {
    let forms = nodes.columns.iter().flat_map(Column::forms);
    forms.map(|of| of.rows.row_bytes() as u64).sum()
}

/// Those of all graphs. They change with a graph's files.
pub fn hot_copies(graphs: &[Arc<Graph>]) -> Vec<Weak<HotCopies>> {
    let sources = graphs
        .iter()
        .filter_map(|graph| ShardedSource::of(graph).ok());
    sources.map(|source| Arc::downgrade(&source.hot)).collect()
}

/// Drops all earlier copies, and waits for the peers. Returns the bytes that the new ones take.
pub fn keep_hot_rows(graphs: &[Arc<Graph>], budget: u64) -> Result<u64, IndexError> {
    if let Some(source) = graphs
        .iter()
        .find_map(|graph| ShardedSource::of(graph).ok())
    {
        source.peers.hot.empty();
    }
    let all_types = || {
        graphs
            .iter()
            .flat_map(|graph| graph.node_types.iter().map(move |of| (graph, of)))
    };
    let row_bytes = Vec::from_iter(all_types().map(|(_, nodes)| node_bytes(nodes)));
    let with_rows = all_types().filter(|(_, nodes)| node_bytes(nodes) > 0);
    let budget = budget.saturating_sub(with_rows.map(|(_, of)| RankedSet::bytes(of.count)).sum());
    let Some(&widest) = row_bytes
        .iter()
        .max()
        .filter(|&&bytes| (1..=budget).contains(&bytes))
    else {
        return Ok(0);
    };
    let edge_types = graphs.iter().flat_map(|graph| &graph.edge_types);
    let num_edges: u64 = edge_types.map(|edges| edges.adjacency.num_edges()).sum();
    let sampled = (budget / widest)
        .saturating_mul(EDGES_PER_ROW)
        .max(LEAST_EDGES);
    let mut counts = Vec::new();
    for graph in graphs {
        counts.extend(count_sources(graph, num_edges.div_ceil(sampled).max(1))?);
    }
    let chosen = likeliest(&counts, &row_bytes, budget);
    drop(counts);

    let mut bytes = 0;
    for ((graph, nodes), hot) in all_types().zip(chosen).filter(|(_, hot)| !hot.is_empty()) {
        copy_hot_rows(graph, nodes, &hot)?;
        bytes += hot.len() as u64 * node_bytes(nodes) + RankedSet::bytes(nodes.count);
    }
    Ok(bytes)
}

/// The `hot` nodes ascend.
fn copy_hot_rows(graph: &Graph, nodes: &NodeType, hot: &[u32]) -> Result<(), IndexError> {
    let Ok(source) = ShardedSource::of(graph) else {
        return Ok(());
    };
    let slots = Arc::new(RankedSet::new(nodes.count, hot.iter().copied()));
    for rows in nodes
        .columns
        .iter()
        .flat_map(Column::forms)
        .map(|form| &form.rows)
    {
        let Some(sharding) = rows.sharding() else {
            continue;
        };
        let (row_bytes, count) = (
            rows.row_bytes(),
            graph.source.rows_per_block(rows.row_bytes()),
        );
        let mut memory = map_memory((hot.len() * row_bytes) as u64)?;
        for (hot, out) in hot
            .chunks(count)
            .zip(memory.chunks_mut((count * row_bytes).max(1)))
        {
            graph.source.copy_rows(rows, hot, out)?;
        }
        let copies = HotRows {
            slots: slots.clone(),
            row_bytes,
            memory,
        };
        locked(&source.hot.columns).insert(sharding.name.clone(), copies.into());
    }
    Ok(())
}

/// By node type, how often each node of another shard is the source of every `step`th edge.
fn count_sources(graph: &Graph, step: u64) -> Result<Vec<Vec<f32>>, IndexError> {
    let zeros = |nodes: &NodeType| vec![0f32; nodes.count as usize];
    let mut counts = Vec::from_iter(graph.node_types.iter().map(zeros));
    for edges in &graph.edge_types {
        let records = edges.adjacency.records();
        let mut positions = (0..records.count()).step_by(step as usize).peekable();
        while positions.peek().is_some() {
            let block = Vec::from_iter(positions.by_ref().take(EDGES_PER_CALL));
            let mut words = vec![0u32; block.len() * records.row_bytes() / 4];
            graph
                .source
                .rows(records, &block, bytemuck::cast_slice_mut(&mut words))?;
            for &source in words.iter().step_by(records.row_bytes() / 4) {
                // A damaged store is found out by the requests that read it.
                if let Some(count) = counts[edges.source].get_mut(source as usize) {
                    *count += 1.0;
                }
            }
        }
    }
    for (nodes, counts) in graph.node_types.iter().zip(&mut counts) {
        let own = (nodes.owners.as_ref()).map_or(0..nodes.count.into(), |owners| owners.own());
        counts[own.start as usize..own.end as usize].fill(0.0);
        // Every shard has the rows of appends, and an earlier version must not be given them.
        for column in nodes
            .columns
            .iter()
            .filter(|column| column.rows.has_layers())
        {
            let appended = (0..)
                .zip(&mut *counts)
                .filter(|(node, _)| !column.rows.is_stored(*node));
            appended.for_each(|(_, count)| *count = 0.0);
        }
    }
    Ok(counts)
}
