//! The edges of a type or of a split in the order of `edge_index`, to take links from.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::{Bits, IndexError, Indexes};
use crate::store::{Column, EdgeType};

/// The position of each listed edge. There are high words only where positions need them.
#[derive(Debug)]
pub struct EdgeList {
    pub(super) key: String,
    low: Vec<AtomicU32>,
    high: Vec<AtomicU32>,
}

impl EdgeList {
    pub fn count(&self) -> u64 {
        self.low.len() as u64
    }

    pub fn position(&self, place: u64) -> u64 {
        let high = (self.high.get(place as usize)).map_or(0, |word| word.load(Relaxed));
        u64::from(self.low[place as usize].load(Relaxed)) | u64::from(high) << 32
    }
}

impl Indexes {
    /// The edges at which `split` is true, or all.
    pub fn edge_list(
        &self,
        edges: &EdgeType,
        split: Option<&Column>,
    ) -> Result<Arc<EdgeList>, IndexError> {
        let chosen = split.map_or("all", |column| &column.digest);
        let key = format!("edges {} {chosen}", edges.digest);
        self.get(key.clone(), |room| {
            let total = edges.adjacency.num_edges();
            let count = split.map_or(total, Column::count_true);
            let is_wide = total > u32::MAX.into();
            room.claim(count * if is_wide { 8 } else { 4 })?;
            let zeros = |count: u64| (0..count).map(|_| AtomicU32::new(0)).collect();
            let list = EdgeList {
                key,
                low: zeros(count),
                high: zeros(if is_wide { count } else { 0 }),
            };

            let for_each_chosen = |visit: &(dyn Fn(u64, u64) + Sync)| {
                edges.adjacency.for_each_target(|target, span| {
                    let flags = split.map(|column| column.rows.run(span.first, span.degree));
                    for (rank, edge) in edges.adjacency.edges(span).enumerate() {
                        if flags.is_none_or(|flags| flags[rank] != 0) {
                            visit(edges.sort_key(target, edge), span.first + rank as u64);
                        }
                    }
                });
            };
            let members = Bits::below(edges.num_ids << u8::from(edges.undirected));
            for_each_chosen(&|sort_key, _| members.insert(sort_key));
            let place_of = members.ranks();
            for_each_chosen(&|sort_key, position| {
                let place = place_of(sort_key) as usize;
                list.low[place].store(position as u32, Relaxed);
                if let Some(high) = list.high.get(place) {
                    high.store((position >> 32) as u32, Relaxed);
                }
            });
            Ok(list)
        })
    }
}
