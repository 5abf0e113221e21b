//! The positions of the edges that carry no messages: those masked, and the reverses of others.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use rayon::prelude::*;

use super::{Bits, IndexError, Indexes};
use crate::store::{Column, EdgeType, Span};

/// Edges are matched with their reverses about this many at a time, at 16 bytes each.
const SUSPECTS_PER_PASS: u64 = 1 << 24;

#[derive(Debug)]
pub struct HeldOut {
    pub(super) key: String,
    pub positions: Bits,
}

/// An edge that is held out, or parallel to one that is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Suspect {
    source: u32,
    target: u32,
    /// Twice the id, plus one if the edge is kept.
    id_and_kept: u64,
}

impl Indexes {
    /// The edges at which `mask` is false.
    pub fn masked(&self, edges: &EdgeType, mask: &Column) -> Result<Arc<HeldOut>, IndexError> {
        let key = format!("mask {} {}", edges.digest, mask.digest);
        self.get(key.clone(), |room| {
            room.claim(edges.adjacency.num_edges() / 8)?;
            let positions = Bits::below(edges.adjacency.num_edges());
            edges.adjacency.for_each_target(|_, span| {
                let flags = (span.first..).zip(mask.rows.run(span.first, span.degree));
                (flags.filter(|flag| *flag.1 == 0)).for_each(|flag| positions.insert(flag.0));
            });
            Ok(HeldOut { key, positions })
        })
    }

    /// What `own` holds out, and the edges that run against those that `theirs` does.
    ///
    /// Between two types, an edge that shares its id with one that runs against it follows that
    /// one alone. So a `rev_` relation keeps the twins of a held-out edge's kept parallels.
    pub fn with_reverses(
        &self,
        (edges, own): (&EdgeType, Option<&HeldOut>),
        (other, theirs): (&EdgeType, &HeldOut),
    ) -> Result<Arc<HeldOut>, IndexError> {
        let has_twins = !std::ptr::eq(edges, other);
        let own_key = own.map_or(&edges.digest, |own| &own.key);
        let key = format!("reverses ({own_key}) ({}) {has_twins}", theirs.key);
        self.get(key.clone(), |room| {
            let count = edges.adjacency.num_edges();
            room.claim(count / 8)?;
            let positions = own.map_or_else(|| Bits::below(count), |own| own.positions.clone());
            let at = |target, span| suspects_at((other, theirs), target, span, has_twins);
            let total = AtomicU64::new(0);
            other.adjacency.for_each_target(|target, span| {
                total.fetch_add(at(target, span).count() as u64, Relaxed);
            });
            let passes = total.into_inner().div_ceil(SUSPECTS_PER_PASS) as u32;
            for pass in 0..passes {
                let never = AtomicBool::new(false);
                let mut suspects = other.adjacency.flat_map_targets(&never, |target, span| {
                    at(target, span).filter(move |suspect| suspect.source % passes == pass)
                });
                suspects.par_sort_unstable();
                hold_out_reverses(edges, &suspects, &positions);
            }
            Ok(HeldOut { key, positions })
        })
    }
}

fn suspects_at<'a>(
    (edges, held_out): (&'a EdgeType, &'a HeldOut),
    target: u32,
    span: Span,
    with_parallels: bool,
) -> impl Iterator<Item = Suspect> + 'a {
    let flagged = move || {
        let are_kept = (span.first..).map(|position| !held_out.positions.contains(position));
        edges.adjacency.edges(span).zip(are_kept)
    };
    let mut sources = Vec::new();
    if with_parallels {
        sources.extend(flagged().filter_map(|(edge, kept)| (!kept).then_some(edge.source)));
        sources.sort_unstable();
    }
    flagged()
        .filter(move |(edge, kept)| !kept || sources.binary_search(&edge.source).is_ok())
        .map(move |(edge, kept)| Suspect {
            source: edge.source,
            target,
            id_and_kept: 2 * edge.id + u64::from(kept),
        })
}

fn hold_out_reverses(edges: &EdgeType, suspects: &[Suspect], held_out: &Bits) {
    fn equal_range(list: &[Suspect], end: impl Fn(&Suspect) -> u32, node: u32) -> &[Suspect] {
        let rest = &list[list.partition_point(|suspect| end(suspect) < node)..];
        &rest[..rest.partition_point(|suspect| end(suspect) == node)]
    }
    edges.adjacency.for_each_target(|target, span| {
        let leaving = equal_range(suspects, |suspect| suspect.source, target);
        if leaving.is_empty() {
            return;
        }
        for (position, edge) in (span.first..).zip(edges.adjacency.edges(span)) {
            let opposite = equal_range(leaving, |suspect| suspect.target, edge.source);
            let kept_twin = opposite.binary_search_by_key(&(2 * edge.id + 1), |of| of.id_and_kept);
            if !opposite.is_empty() && kept_twin.is_err() {
                held_out.insert(position);
            }
        }
    });
}
