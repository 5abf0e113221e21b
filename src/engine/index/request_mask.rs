//! What a mask holds out of an edge type that a request has given rows.
//!
//! Only the pairs of nodes that the request's edges join can differ from the stored index.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use hopfeed_store::{EdgeType, Insertions, Span};

use super::edge_mask::Positions;
use super::{HeldOut, Mask};

#[derive(Debug)]
pub(super) struct Overlay {
    pub beneath: Arc<HeldOut>,
    own: Option<Arc<Insertions>>,
    /// Whether each is held out. It has all of the request's edges.
    decided: HashMap<u64, bool>,
}

impl Overlay {
    pub fn of_mask(edges: &EdgeType, mask: &Mask, beneath: Arc<HeldOut>) -> Self {
        let own = edges.own_edges().cloned();
        let positions = own.iter().flat_map(|own| own.positions());
        let decided = positions.map(|at| (at, !mask.keeps(at))).collect();
        Self {
            beneath,
            own,
            decided,
        }
    }

    #[inline(never)]
    pub fn contains(&self, position: u64) -> bool {
        self.decided.get(&position).copied().unwrap_or_else(|| {
            let span = Span {
                first: position,
                degree: 0,
            };
            (self.beneath).contains(
                self.own
                    .as_ref()
                    .map_or(span, |own| own.split(span).1)
                    .first,
            )
        })
    }
}

/// The pairs of nodes between which a request's rows may change what `with_reverses` holds out.
pub(super) struct Touched<'a> {
    edges: (&'a EdgeType, Option<&'a HeldOut>),
    other: (&'a EdgeType, &'a HeldOut),
    /// As the source and the target in `edges`.
    pairs: HashSet<(u32, u32)>,
    /// The counts of the sources and the targets that are in the store.
    stored: (u32, u32),
}

impl<'a> Touched<'a> {
    pub fn new(
        edges: (&'a EdgeType, Option<&'a HeldOut>),
        other: (&'a EdgeType, &'a HeldOut),
    ) -> Self {
        let decided = |of: Option<&'a HeldOut>| match of.map(|of| &of.positions) {
            Some(Positions::Over(overlay)) => Vec::from_iter(overlay.decided.keys().copied()),
            _ => Vec::new(),
        };
        let own = edges
            .0
            .own_edges()
            .into_iter()
            .flat_map(|own| own.positions());
        let forward = own
            .chain(decided(edges.1))
            .map(|at| edges.0.adjacency.ends(at));
        let backward = decided(Some(other.1))
            .into_iter()
            .map(|at| other.0.adjacency.ends(at));
        let stored = |of: &EdgeType| of.beneath().unwrap_or(of).adjacency.num_targets();
        Self {
            pairs: forward
                .chain(backward.map(|(from, to)| (to, from)))
                .collect(),
            stored: (stored(other.0), stored(edges.0)),
            edges,
            other,
        }
    }

    fn is_stored(&self, &(source, target): &(u32, u32)) -> bool {
        source < self.stored.0 && target < self.stored.1
    }

    /// Whether whole lists have to be searched, since a pair may have stored edges too.
    pub fn reads_lists(&self) -> bool {
        self.pairs.iter().any(|pair| self.is_stored(pair))
    }

    /// By pair, the positions and the ids of a type's edges between it.
    fn between(&self, edges: &EdgeType, is_reversed: bool) -> HashMap<(u32, u32), Vec<(u64, u64)>> {
        let turned = |(one, other)| {
            if is_reversed {
                (other, one)
            } else {
                (one, other)
            }
        };
        let mut targets = BTreeMap::<u32, bool>::new();
        for pair in &self.pairs {
            *targets.entry(turned(*pair).1).or_default() |= self.is_stored(pair);
        }
        let (adjacency, mut found) = (&edges.adjacency, HashMap::<_, Vec<_>>::default());
        for (target, is_searched) in targets {
            let mut note = |(position, edge): (u64, hopfeed_store::Edge)| {
                let pair = turned((edge.source, target));
                if self.pairs.contains(&pair) {
                    found.entry(pair).or_default().push((position, edge.id));
                }
            };
            if is_searched {
                let span = adjacency.span(target);
                (span.first..).zip(adjacency.edges(span)).for_each(note);
            } else if let Some(own) = edges.own_edges() {
                (own.positions_to(target)).for_each(|at| note((at, adjacency.edge(at))));
            }
        }
        found
    }

    pub fn overlay(self, shares_ids: bool, beneath: Arc<HeldOut>) -> Overlay {
        let ((edges, own), (other, theirs)) = (self.edges, self.other);
        let (opposite, mut decided) = (self.between(other, true), HashMap::default());
        for (pair, listed) in self.between(edges, false) {
            let opposite = opposite.get(&pair).into_iter().flatten();
            let (held, kept): (Vec<_>, Vec<_>) = opposite.partition(|of| theirs.contains(of.0));
            let kept =
                HashSet::from_iter(kept.into_iter().map(|&(_, id)| id).filter(|_| shares_ids));
            for (position, id) in listed {
                let is_reverse = !held.is_empty() && !kept.contains(&id);
                decided.insert(
                    position,
                    is_reverse || own.is_some_and(|own| own.contains(position)),
                );
            }
        }
        Overlay {
            beneath,
            own: edges.own_edges().cloned(),
            decided,
        }
    }
}
