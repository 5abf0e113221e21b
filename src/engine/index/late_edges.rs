//! The nodes that have an in-edge whose second time is later than its first.
//!
//! An edge may have a time of its own and its source another. Mostly the first implies the second,
//! and then a draw need not look at that.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hopfeed_store::{Column, EdgeType};

use super::{Bits, IndexError, Indexes};

#[derive(Debug)]
pub struct LateEdges {
    /// Among the targets that are here.
    pub targets: Bits,
    pub is_empty: bool,
}

impl Indexes {
    /// One of the two columns is of the edges, and the other of their sources.
    pub fn late_edges(
        &self,
        edges: &EdgeType,
        [first, second]: [&Column; 2],
        is_first_of_sources: bool,
    ) -> Result<Arc<LateEdges>, IndexError> {
        let digests = [&edges.held_digest, &first.digest, &second.digest];
        self.get(format!("late {digests:?} {is_first_of_sources}"), |room| {
            let held = edges.adjacency.held_targets();
            room.reserve(held.len() as u64 / 8)?;
            let targets = Bits::within(held.start.into()..held.end.into());
            let is_empty = AtomicBool::new(true);
            room.scan(edges, |target, span| {
                let mut rows = (span.first..).zip(edges.adjacency.edges(span));
                let has_late = rows.any(|(position, edge)| {
                    let (of_first, of_second) = match is_first_of_sources {
                        true => (edge.source.into(), position),
                        false => (position, edge.source.into()),
                    };
                    let (time, key) = (first.number(of_first), second.order_key(of_second));
                    !time.is_nan() && u128::from(key) >= second.dtype.first_key_after(time)
                });
                if has_late {
                    targets.insert(target.into());
                    is_empty.store(false, Relaxed);
                }
            });
            let is_empty = is_empty.into_inner();
            Ok(LateEdges { targets, is_empty })
        })
    }
}
