//! Reads a type's edges a page at a time, wherever they are.

use std::ops::Range;

use hopfeed_store::{EdgeType, Page};
use serde::{Deserialize, Serialize};

use crate::GraphSource;
use crate::index::{Arena, IndexError};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum EdgeQuery {
    To(Range<u32>),
    From(Range<u32>),
    Loops,
    /// Those whose source is not above their target.
    Ascending,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ScannedEdge {
    pub source: u32,
    pub target: u32,
    pub id: u64,
    pub position: u64,
}

impl EdgeQuery {
    pub fn page(&self, edges: &EdgeType, targets: Range<u32>) -> Page<ScannedEdge> {
        let wanted = match self {
            Self::To(wanted) => wanted.start.max(targets.start)..wanted.end.min(targets.end),
            _ => targets.clone(),
        };
        let mut page = edges.adjacency.page(wanted.clone(), |target, span| {
            let all = (edges
                .adjacency
                .edges(span)
                .zip(span.first..span.first + span.degree))
            .map(move |(edge, position)| ScannedEdge {
                source: edge.source,
                target,
                id: edge.id,
                position,
            });
            all.filter(|edge| self.selects(edge))
        });
        if page.end >= wanted.end {
            page.end = targets.end;
        }
        page
    }

    #[inline(always)]
    fn selects(&self, edge: &ScannedEdge) -> bool {
        match self {
            Self::To(_) => true,
            Self::From(sources) => sources.contains(&edge.source),
            Self::Loops => edge.source == edge.target,
            Self::Ascending => edge.source <= edge.target,
        }
    }

    /// Each target's edges come together, and in their order.
    pub(super) fn for_each_page(
        &self,
        (source, edges): (&dyn GraphSource, &EdgeType),
        arena: &Arena,
        visit: &mut dyn FnMut(Vec<ScannedEdge>),
    ) -> Result<(), IndexError> {
        let held = edges.adjacency.held_targets();
        let mut targets = held.clone();
        while !targets.is_empty() {
            arena.check()?;
            let page = self.page(edges, targets.clone());
            targets.start = page.end;
            visit(page.items);
        }
        match self {
            Self::To(wanted) if held.start <= wanted.start && wanted.end <= held.end => Ok(()),
            _ => Ok(source.other_edges(edges, self, arena.abandoned(), visit)?),
        }
    }
}
