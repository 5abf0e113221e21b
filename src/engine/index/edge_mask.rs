//! The positions of the edges that carry no messages: those masked, and the reverses of others.

use std::ops::Range;
use std::sync::Arc;

use hopfeed_store::{Column, EdgeType, Page, Span, prefetch};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::request_mask::{Overlay, Touched};
use super::{Bits, IndexError, Indexes, Owner, Room};
use crate::Graph;
use crate::source::PeerError;

/// An edge is kept if one of `any_of` is true at it, or that list is empty, and none of `none_of`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mask<Flags = Arc<Column>> {
    pub any_of: Vec<Flags>,
    pub none_of: Vec<Flags>,
}

impl<Flags> Mask<Flags> {
    /// Keeps the edges at which the column is true.
    pub fn of(column: Flags) -> Self {
        Self {
            any_of: vec![column],
            none_of: Vec::new(),
        }
    }

    pub fn columns(&self) -> impl Iterator<Item = &Flags> {
        self.any_of.iter().chain(&self.none_of)
    }

    fn try_map<T>(
        &self,
        convert: impl Fn(&Flags) -> Result<T, IndexError>,
    ) -> Result<Mask<T>, IndexError> {
        Ok(Mask {
            any_of: self.any_of.iter().map(&convert).collect::<Result<_, _>>()?,
            none_of: self
                .none_of
                .iter()
                .map(&convert)
                .collect::<Result<_, _>>()?,
        })
    }
}

impl Mask {
    pub(super) fn keeps(&self, position: u64) -> bool {
        let is_true = |column: &Arc<Column>| column.rows.row(position) != [0];
        (self.any_of.is_empty() || self.any_of.iter().any(is_true))
            && !self.none_of.iter().any(is_true)
    }
}

#[derive(Debug)]
pub struct HeldOut {
    pub(super) key: String,
    pub masking: Masking,
    /// It covers only the edges that are here.
    pub(super) positions: Positions,
}

#[derive(Debug)]
pub(super) enum Positions {
    Listed(Bits),
    Over(Overlay),
}

impl HeldOut {
    #[inline(always)]
    pub fn contains(&self, position: u64) -> bool {
        match &self.positions {
            Positions::Listed(bits) => bits.contains(position),
            Positions::Over(overlay) => overlay.contains(position),
        }
    }

    #[inline(always)]
    pub fn prefetch(&self, position: u64) {
        if let Positions::Listed(bits) = &self.positions {
            prefetch(bits.word(position));
        }
    }

    /// The same for the type without a request's rows, if that is at hand.
    fn beneath<'a>(&'a self, edges: &EdgeType) -> Option<&'a Self> {
        match &self.positions {
            Positions::Listed(_) => edges.beneath().is_none().then_some(self),
            Positions::Over(overlay) => Some(&overlay.beneath),
        }
    }

    fn over(key: String, overlay: Overlay) -> Arc<Self> {
        Arc::new(Self {
            key,
            masking: overlay.beneath.masking.clone(),
            positions: Positions::Over(overlay),
        })
    }

    fn to_bits(&self, held: Range<u64>) -> Bits {
        if let Positions::Listed(bits) = &self.positions {
            return bits.clone();
        }
        let bits = Bits::within(held.clone());
        held.into_par_iter()
            .filter(|&at| self.contains(at))
            .for_each(|at| bits.insert(at));
        bits
    }
}

/// What one edge type holds out, by name, so that a peer can work out its own part.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Masking {
    mask: Option<Mask<String>>,
    /// In the order in which they were added.
    reverses_of: Vec<Opposed>,
}

/// An edge type that runs the other way.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Opposed {
    edge_type: String,
    mask: Option<Mask<String>>,
    /// Whether it holds out the reverses of its own masked edges.
    is_closed: bool,
}

/// Selects the suspects among the edges that come from a range of sources.
#[derive(Debug, Serialize, Deserialize)]
pub struct SuspectQuery {
    pub edge_type: String,
    pub masking: Masking,
    with_parallels: bool,
    sources: Range<u32>,
}

/// An edge that is held out, or parallel to one that is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Suspect {
    source: u32,
    target: u32,
    /// Twice the id, plus one if the edge is kept.
    id_and_kept: u64,
}

impl SuspectQuery {
    pub fn page(&self, of: (&EdgeType, &HeldOut), targets: Range<u32>) -> Page<Suspect> {
        of.0.adjacency.page(targets, |target, span| {
            suspects_at(of, target, span, self.with_parallels)
                .filter(|suspect| self.sources.contains(&suspect.source))
        })
    }
}

impl Indexes {
    /// The edges that `mask` does not keep. Its columns have one byte a row.
    pub fn masked(&self, edges: &EdgeType, mask: &Mask) -> Result<Arc<HeldOut>, IndexError> {
        let digests = mask.try_map(|column| Ok(column.digest.clone()))?;
        let key = format!("mask {} {digests:?}", edges.held_digest);
        if let Some(beneath) = edges.beneath() {
            let stored =
                mask.try_map(|column| Ok(column.beneath.as_ref().unwrap_or(column).clone()))?;
            return Ok(HeldOut::over(
                key,
                Overlay::of_mask(edges, mask, self.masked(beneath, &stored)?),
            ));
        }
        self.get(key.clone(), |room| {
            let held = edges.adjacency.held_positions();
            room.reserve((held.end - held.start) / 8)?;
            let positions = Bits::within(held);
            room.scan(edges, |_, span| {
                if let Some((first, others)) = mask.any_of.split_first() {
                    (positions_at(first, span, false))
                        .filter(|&at| others.iter().all(|column| column.rows.row(at) == [0]))
                        .for_each(|at| positions.insert(at));
                }
                for column in &mask.none_of {
                    positions_at(column, span, true).for_each(|at| positions.insert(at));
                }
            });
            let masking = Masking {
                mask: Some(mask.try_map(|column| Ok(column.name.clone()))?),
                reverses_of: Vec::new(),
            };
            Ok(HeldOut {
                key,
                masking,
                positions: Positions::Listed(positions),
            })
        })
    }

    /// What `own` holds out, and the edges that run against those that `theirs` does. `theirs`
    /// follows from its own type's mask alone.
    ///
    /// Between two types, an edge that shares its id with one that runs against it follows that
    /// one alone. So a `rev_` relation keeps the reverses of a held-out edge's kept parallels.
    pub fn with_reverses<'a>(
        &self,
        graph: &Graph,
        (edges, own): (&'a EdgeType, Option<&HeldOut>),
        (other, theirs): (&'a EdgeType, &HeldOut),
    ) -> Result<Arc<HeldOut>, IndexError> {
        let shares_ids = !std::ptr::eq(edges, other);
        let own_key = own.map_or(&edges.held_digest, |own| &own.key);
        let key = format!("reverses ({own_key}) ({}) {shares_ids}", theirs.key);
        let own_beneath = own.map_or(Some(None), |own| own.beneath(edges).map(Some));
        if let Some((own_beneath, theirs_beneath)) = own_beneath.zip(theirs.beneath(other))
            && edges.beneath().or(other.beneath()).is_some()
        {
            let touched = Touched::new((edges, own), (other, theirs));
            let is_here = [edges, other]
                .iter()
                .all(|of| of.adjacency.owners().is_none());
            if touched.reads_lists() && !self.may_wait() {
                return Err(IndexError::NotReady);
            }
            if is_here || !touched.reads_lists() {
                let stored = |of: &'a EdgeType| of.beneath().unwrap_or(of);
                let beneath = self.with_reverses(
                    &graph.stored(),
                    (stored(edges), own_beneath),
                    (stored(other), theirs_beneath),
                )?;
                return Ok(HeldOut::over(key, touched.overlay(shares_ids, beneath)));
            }
        }
        self.get(key.clone(), |room| {
            let held = edges.adjacency.held_positions();
            room.reserve((held.end - held.start) / 8)?;
            let positions = own.map_or_else(
                || Bits::within(held.clone()),
                |own| own.to_bits(held.clone()),
            );
            let query = SuspectQuery {
                edge_type: other.name.clone(),
                masking: theirs.masking.clone(),
                with_parallels: shares_ids,
                sources: edges.adjacency.held_targets(),
            };
            // A page has all suspects between any two nodes, so passes can end between pages.
            let mut suspects = Vec::new();
            let per_pass = room.spare_bytes() as usize / size_of::<Suspect>();
            let mut add = |page: Vec<Suspect>| {
                suspects.extend(page);
                if suspects.len() >= per_pass {
                    hold_out_reverses(&room, edges, &mut suspects, &positions);
                    suspects.clear();
                }
            };
            let mut targets = other.adjacency.held_targets();
            while !targets.is_empty() {
                room.check()?;
                let page = query.page((other, theirs), targets.clone());
                targets.start = page.end;
                add(page.items);
            }
            graph
                .source
                .other_suspects(other, &query, room.abandoned, &mut add)?;
            hold_out_reverses(&room, edges, &mut suspects, &positions);

            let mut masking = own.map(|own| own.masking.clone()).unwrap_or_default();
            masking.reverses_of.push(Opposed {
                edge_type: query.edge_type,
                is_closed: !query.masking.reverses_of.is_empty(),
                mask: query.masking.mask,
            });
            Ok(HeldOut {
                key,
                masking,
                positions: Positions::Listed(positions),
            })
        })
    }

    /// This shard's part of what a peer holds out.
    pub fn held_out(
        &self,
        (graph, edges): (&Graph, &EdgeType),
        masking: &Masking,
    ) -> Result<Option<Arc<HeldOut>>, IndexError> {
        let masked = |edges: &EdgeType, mask: &Option<Mask<String>>| {
            let column = |name: &String| self.steering(graph, Owner::Edges(edges), name);
            (mask
                .as_ref()
                .map(|mask| self.masked(edges, &mask.try_map(column)?)))
            .transpose()
        };
        PeerError::unless(masking.reverses_of.len() <= graph.edge_types.len())?;
        let mut own = masked(edges, &masking.mask)?;
        for opposed in &masking.reverses_of {
            let other = graph.edge_type(&opposed.edge_type)?;
            if let Some(mut theirs) = masked(other, &opposed.mask)? {
                if opposed.is_closed {
                    theirs = self.with_reverses(graph, (other, Some(&theirs)), (other, &theirs))?;
                }
                own = Some(self.with_reverses(graph, (edges, own.as_deref()), (other, &theirs))?);
            }
        }
        Ok(own)
    }
}

fn positions_at(column: &Column, span: Span, value: bool) -> impl Iterator<Item = u64> {
    let flags = (span.first..).zip(
        column
            .rows
            .runs(span.first..span.first + span.degree)
            .flatten(),
    );
    flags.filter_map(move |(position, &flag)| ((flag != 0) == value).then_some(position))
}

fn suspects_at<'a>(
    (edges, held_out): (&'a EdgeType, &'a HeldOut),
    target: u32,
    span: Span,
    with_parallels: bool,
) -> impl Iterator<Item = Suspect> + 'a {
    let flagged = move || {
        let are_kept = (span.first..).map(|position| !held_out.contains(position));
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

fn hold_out_reverses(room: &Room, edges: &EdgeType, suspects: &mut [Suspect], held_out: &Bits) {
    fn equal_range(list: &[Suspect], end: impl Fn(&Suspect) -> u32, node: u32) -> &[Suspect] {
        let rest = &list[list.partition_point(|suspect| end(suspect) < node)..];
        &rest[..rest.partition_point(|suspect| end(suspect) == node)]
    }
    suspects.par_sort_unstable();
    room.scan(edges, |target, span| {
        let leaving = equal_range(suspects, |suspect| suspect.source, target);
        if leaving.is_empty() {
            return;
        }
        for (position, edge) in (span.first..).zip(edges.adjacency.edges(span)) {
            let opposite = equal_range(leaving, |suspect| suspect.target, edge.source);
            let kept_reverse =
                opposite.binary_search_by_key(&(2 * edge.id + 1), |of| of.id_and_kept);
            if !opposite.is_empty() && kept_reverse.is_err() {
                held_out.insert(position);
            }
        }
    });
}
