//! The nodes that have an in-edge whose second time is later than its first.
//!
//! An edge may have a time of its own and its source another. Mostly the first implies the second,
//! and then a draw need not look at that.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hopfeed_store::{Column, EdgeType};

use super::{Bits, IndexError, Indexes};

#[derive(Clone, Debug)]
pub struct LateEdges {
    /// Among the targets that are here, which end at `end`.
    targets: Arc<Bits>,
    end: u32,
    /// Those to which a request has given such an edge, ascending.
    of_request: Vec<u32>,
    pub is_empty: bool,
}

impl LateEdges {
    #[inline(always)]
    pub fn has(&self, target: u32) -> bool {
        target < self.end && self.targets.contains(target.into())
            || self.of_request.binary_search(&target).is_ok()
    }
}

fn is_late(
    [first, second]: [&Column; 2],
    is_first_of_sources: bool,
    (position, source): (u64, u32),
) -> bool {
    let (of_first, of_second) = match is_first_of_sources {
        true => (source.into(), position),
        false => (position, source.into()),
    };
    let (time, key) = (first.number(of_first), second.order_key(of_second));
    !time.is_nan() && u128::from(key) >= second.dtype.first_key_after(time)
}

impl Indexes {
    /// One of the two columns is of the edges, and the other of their sources.
    pub fn late_edges(
        &self,
        edges: &EdgeType,
        columns: [&Column; 2],
        is_first_of_sources: bool,
    ) -> Result<Arc<LateEdges>, IndexError> {
        let stored = columns.map(|column| column.beneath.as_deref().unwrap_or(column));
        let late = self.stored_late_edges(
            edges.beneath().unwrap_or(edges),
            stored,
            is_first_of_sources,
        )?;
        let Some(own) = edges.own_edges() else {
            return Ok(late);
        };
        let mut late = LateEdges::clone(&late);
        for position in own.positions() {
            let (source, target) = edges.adjacency.ends(position);
            if is_late(columns, is_first_of_sources, (position, source)) {
                late.of_request.push(target);
                late.is_empty = false;
            }
        }
        Ok(late.into())
    }

    fn stored_late_edges(
        &self,
        edges: &EdgeType,
        columns: [&Column; 2],
        is_first_of_sources: bool,
    ) -> Result<Arc<LateEdges>, IndexError> {
        let digests = [&edges.held_digest, &columns[0].digest, &columns[1].digest];
        self.get(format!("late {digests:?} {is_first_of_sources}"), |room| {
            let held = edges.adjacency.held_targets();
            room.reserve(held.len() as u64 / 8)?;
            let targets = Bits::within(held.start.into()..held.end.into());
            let is_empty = AtomicBool::new(true);
            room.scan(edges, |target, span| {
                let mut rows = (span.first..).zip(edges.adjacency.edges(span));
                if rows.any(|(at, edge)| is_late(columns, is_first_of_sources, (at, edge.source))) {
                    targets.insert(target.into());
                    is_empty.store(false, Relaxed);
                }
            });
            Ok(LateEdges {
                targets: targets.into(),
                end: held.end,
                of_request: Vec::new(),
                is_empty: is_empty.into_inner(),
            })
        })
    }
}
