//! Finds the edges between two nodes by binary search, also where in-edges lie by time.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use hopfeed_store::EdgeType;

use super::{IndexError, Indexes};

/// Each node's ranks by (source, rank), at its edges' positions. `None` where they lie so.
#[derive(Clone, Debug)]
pub struct BySource(Option<Arc<Vec<AtomicU32>>>);

impl BySource {
    /// For a type that needs no index.
    pub fn as_stored(edges: &EdgeType) -> Option<Self> {
        edges.ordered_by.is_none().then_some(Self(None))
    }

    pub fn is_index(&self) -> bool {
        self.0.is_some()
    }

    /// The ascending positions of the edges from `source` to `target`.
    pub fn between<'a>(
        &'a self,
        edges: &'a EdgeType,
        source: u32,
        target: u32,
    ) -> impl Iterator<Item = u64> + 'a {
        // The index is that of the edges beneath a request's own.
        let beneath = edges.beneath().filter(|_| self.is_index());
        let merged = beneath.map(|beneath| {
            let is_stored = target < beneath.adjacency.num_targets();
            let stored = is_stored.then(|| self.search(beneath, source, target));
            let mut positions = Vec::from_iter(stored.into_iter().flatten());
            if let Some(own) = edges.own_edges() {
                positions
                    .iter_mut()
                    .for_each(|at| *at = own.position_over(*at));
                let is_between = |&at: &u64| edges.adjacency.ends(at) == (source, target);
                positions.extend(own.positions_to(target).filter(is_between));
                positions.sort_unstable();
            }
            positions
        });
        let whole = beneath
            .is_none()
            .then(|| self.search(edges, source, target));
        whole
            .into_iter()
            .flatten()
            .chain(merged.into_iter().flatten())
    }

    fn search<'a>(
        &'a self,
        edges: &'a EdgeType,
        source: u32,
        target: u32,
    ) -> impl Iterator<Item = u64> + 'a {
        let span = edges.adjacency.span(target);
        let first_held = edges.adjacency.held_positions().start;
        let position = move |place: u64| match &self.0 {
            None => span.first + place,
            Some(ranks) => {
                span.first
                    + u64::from(ranks[(span.first - first_held + place) as usize].load(Relaxed))
            }
        };
        let source_at = move |position: u64| edges.adjacency.edge(position).source;
        let (mut low, mut high) = (0, span.degree);
        while low < high {
            let middle = low.midpoint(high);
            match source_at(position(middle)) < source {
                true => low = middle + 1,
                false => high = middle,
            }
        }
        ((low..span.degree).map(position)).take_while(move |&at| source_at(at) == source)
    }
}

impl Indexes {
    pub fn by_source(&self, edges: &EdgeType) -> Result<BySource, IndexError> {
        if let Some(as_stored) = BySource::as_stored(edges) {
            return Ok(as_stored);
        }
        let edges = edges.beneath().unwrap_or(edges);
        let ranks = self.get(format!("sources {}", edges.held_digest), |room| {
            let held = edges.adjacency.held_positions();
            room.reserve(4 * (held.end - held.start))?;
            let ranks: Vec<_> = held.clone().map(|_| AtomicU32::new(0)).collect();
            room.scan(edges, |_, span| {
                let degree = u32::try_from(span.degree).expect("no degree needs over 32 bits");
                let sources = edges.adjacency.edges(span).map(|edge| edge.source);
                let mut sorted: Vec<(u32, u32)> = sources.zip(0..degree).collect();
                sorted.sort_unstable();
                for (slot, (_, rank)) in ranks[(span.first - held.start) as usize..]
                    .iter()
                    .zip(sorted)
                {
                    slot.store(rank, Relaxed);
                }
            });
            Ok(ranks)
        })?;
        Ok(BySource(Some(ranks)))
    }
}
