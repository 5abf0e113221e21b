//! The positions of the edges that carry no messages: those masked, and the reverses of others.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rayon::prelude::*;

use super::{Bits, IndexError, Indexes};
use crate::store::{Column, EdgeType};

/// Held-out edges are matched with their reverses about this many at a time, at 16 bytes each.
const HELD_OUT_PER_PASS: u64 = 1 << 24;

#[derive(Clone, Copy)]
pub struct MaskedType<'a> {
    pub edges: &'a EdgeType,
    pub mask: &'a Column,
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
    pub fn held_out(
        &self,
        edges: &EdgeType,
        mask: Option<&Column>,
        reverses: &[MaskedType],
    ) -> Result<Arc<Bits>, IndexError> {
        let mut key = format!("mask {} {:?}", edges.digest, mask.map(|own| &own.digest));
        for reverse in reverses {
            key += &format!(" {} {}", reverse.edges.digest, reverse.mask.digest);
        }
        self.get(key, |room| {
            room.claim(edges.adjacency.num_edges() / 8)?;
            let held_out = Bits::below(edges.adjacency.num_edges());
            if let Some(mask) = mask {
                edges.adjacency.for_each_target(|_, span| {
                    let flags = (span.first..).zip(mask.rows.run(span.first, span.degree));
                    (flags.filter(|flag| *flag.1 == 0)).for_each(|flag| held_out.insert(flag.0));
                });
            }
            for reverse in reverses {
                let count = reverse.edges.adjacency.num_edges() - reverse.mask.count_true();
                let passes = count.div_ceil(HELD_OUT_PER_PASS) as u32;
                for pass in 0..passes {
                    let suspects = suspects(*reverse, |source| source % passes == pass);
                    hold_out_reverses(edges, &suspects, &held_out);
                }
            }
            Ok(held_out)
        })
    }
}

fn suspects(
    MaskedType { edges, mask }: MaskedType,
    is_due: impl Fn(u32) -> bool + Sync,
) -> Vec<Suspect> {
    let adjacency = &edges.adjacency;
    let mut suspects = adjacency.flat_map_targets(&AtomicBool::new(false), |target, span| {
        let flagged = move || (adjacency.edges(span)).zip(mask.rows.run(span.first, span.degree));
        let mut sources: Vec<u32> = flagged()
            .filter(|&(edge, &kept)| kept == 0 && is_due(edge.source))
            .map(|(edge, _)| edge.source)
            .collect();
        sources.sort_unstable();
        flagged()
            .filter(move |(edge, _)| sources.binary_search(&edge.source).is_ok())
            .map(move |(edge, &kept)| Suspect {
                source: edge.source,
                target,
                id_and_kept: 2 * edge.id + u64::from(kept != 0),
            })
    });
    suspects.par_sort_unstable();
    suspects
}

/// Among parallel edges, one whose id is known on the other side follows that edge alone.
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
