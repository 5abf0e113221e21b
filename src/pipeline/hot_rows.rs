//! Chooses the rows of other shards that a shard keeps a copy of.
//!
//! A node is drawn about as often as it is the source of an edge, so the hottest are those that
//! come up most in an even sample of all edges.

use std::sync::Arc;

use crate::index::IndexError;
use crate::sample::likeliest;
use crate::store::{NodeType, Store};

/// Edges that are looked at for each row that fits, and in any case.
const EDGES_PER_ROW: u64 = 16;
const LEAST_EDGES: u64 = 1 << 25;
const EDGES_PER_CALL: usize = 1 << 16;

/// Waits for the peers. Returns the bytes that the copies take.
pub fn keep_hot_rows(stores: &[Arc<Store>], budget: u64) -> Result<u64, IndexError> {
    let all_types = || stores.iter().flat_map(|store| &store.node_types);
    let row_bytes = Vec::from_iter(all_types().map(NodeType::row_bytes));
    let with_rows = all_types().filter(|nodes| nodes.row_bytes() > 0);
    let budget = budget.saturating_sub(with_rows.map(NodeType::hot_slot_bytes).sum());
    let Some(&widest) = row_bytes
        .iter()
        .max()
        .filter(|&&bytes| (1..=budget).contains(&bytes))
    else {
        return Ok(0);
    };
    let edge_types = stores.iter().flat_map(|store| &store.edge_types);
    let num_edges: u64 = edge_types.map(|edges| edges.adjacency.num_edges()).sum();
    let sampled = (budget / widest)
        .saturating_mul(EDGES_PER_ROW)
        .max(LEAST_EDGES);
    let mut counts = Vec::new();
    for store in stores {
        counts.extend(count_sources(store, num_edges.div_ceil(sampled).max(1))?);
    }
    let chosen = likeliest(&counts, &row_bytes, budget);
    drop(counts);

    let mut bytes = 0;
    for (nodes, hot) in all_types().zip(chosen).filter(|(_, hot)| !hot.is_empty()) {
        nodes.keep_hot::<IndexError>(&hot)?;
        bytes += hot.len() as u64 * nodes.row_bytes() + nodes.hot_slot_bytes();
    }
    Ok(bytes)
}

/// By node type, how often each node of another shard is the source of every `step`th edge.
fn count_sources(store: &Store, step: u64) -> Result<Vec<Vec<f32>>, IndexError> {
    let zeros = |nodes: &NodeType| vec![0f32; nodes.count as usize];
    let mut counts = Vec::from_iter(store.node_types.iter().map(zeros));
    for edges in &store.edge_types {
        let records = edges.adjacency.records();
        let mut positions = (0..records.count()).step_by(step as usize).peekable();
        while positions.peek().is_some() {
            let block = Vec::from_iter(positions.by_ref().take(EDGES_PER_CALL));
            let mut words = vec![0u32; block.len() * records.row_bytes() / 4];
            records.fetch(&block, bytemuck::cast_slice_mut(&mut words))?;
            for &source in words.iter().step_by(records.row_bytes() / 4) {
                // A damaged store is found out by the requests that read it.
                if let Some(count) = counts[edges.source].get_mut(source as usize) {
                    *count += 1.0;
                }
            }
        }
    }
    for (nodes, counts) in store.node_types.iter().zip(&mut counts) {
        let own = (nodes.owners.as_ref()).map_or(0..nodes.count.into(), |owners| owners.own());
        counts[own.start as usize..own.end as usize].fill(0.0);
    }
    Ok(counts)
}
