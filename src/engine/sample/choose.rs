//! Chooses among the in-edges of a frontier: in the mapped files, or at the graph's source.

use std::ops::Range;
use std::sync::atomic::AtomicBool;

use serde::{Deserialize, Serialize};

use super::expand::Expansion;
use super::filter::{EdgeFilter, Frontier};
use super::limits::Reserver;
use super::relabel::Relabeller;
use super::row_keys::RowKeys;
use super::strategy::{self, Induced, Joining, Labor, Latest, Priority, Rejection, Strategy};
use super::{Fanout, Key, Method, SampleError, SampledEdges};
use crate::source::HopEdges;

/// Some of the eligible in-edges of each node of a frontier.
#[derive(Clone, Copy)]
pub struct HopRequest<'a, 'f> {
    pub filter: &'a EdgeFilter<'a>,
    pub frontier: Frontier<'f>,
    pub choice: Choice<'f>,
    pub keep: Keep,
}

#[derive(Clone, Copy)]
pub enum Choice<'f> {
    Drawn(Draw),
    /// All whose sources are in the target's subgraph of these.
    Among(&'f Relabeller),
    /// One from the node's own entry in `sources`, if there is any. Of parallel ones, that with
    /// its entry in `ids`, which may be empty.
    From {
        sources: &'f [u32],
        ids: &'f [u64],
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Draw {
    pub method: Method,
    /// Among the latest edges only.
    pub last: bool,
    pub fanout: Fanout,
    pub key: Key,
}

/// What is wanted of an edge, beside its ends.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Keep {
    pub ids: bool,
    pub positions: bool,
}

impl Keep {
    pub fn lists(self) -> SampledEdges {
        SampledEdges {
            id_words: self.ids.then(Vec::new),
            positions: self.positions.then(Vec::new),
            ..SampledEdges::default()
        }
    }
}

#[derive(Clone, Copy)]
pub struct Chooser<'r> {
    /// Is told the count of listed picks as it grows.
    pub make_room: Reserver<'r>,
    pub reserve_scratch: Reserver<'r>,
    pub cancelled: &'r AtomicBool,
}

pub enum Chosen<'a> {
    Here(Expansion<'a>),
    Fetched(Box<dyn HopEdges>),
}

impl<'r> Chooser<'r> {
    /// For work whose size its caller bounds.
    pub fn unlimited(cancelled: &'r AtomicBool) -> Self {
        Self {
            make_room: &|_| Ok(()),
            reserve_scratch: &|_| Ok(()),
            cancelled,
        }
    }

    pub fn choose<'a>(self, request: HopRequest<'a, '_>) -> Result<Chosen<'a>, SampleError> {
        match request.filter.source.hop(&[request], self)?.pop() {
            Some(fetched) => Ok(Chosen::Fetched(fetched)),
            None => self.here(request).map(Chosen::Here),
        }
    }

    /// The chosen edges. Their sources are node numbers, and are not checked.
    pub fn list(self, request: HopRequest) -> Result<SampledEdges, SampleError> {
        let mut edges = request.keep.lists();
        let is_wanted = |_: &mut [u32], _: &[u32]| SampleError::unless_cancelled(self.cancelled);
        self.choose(request)?.draw(&mut edges, is_wanted)?;
        SampleError::unless_cancelled(self.cancelled).map(|()| edges)
    }

    /// For nodes whose in-edges are here.
    pub fn here<'a>(self, request: HopRequest<'a, '_>) -> Result<Expansion<'a>, SampleError> {
        let HopRequest {
            filter, frontier, ..
        } = request;
        let Draw {
            method,
            last,
            fanout,
            key,
        } = match request.choice {
            Choice::Drawn(draw) => draw,
            Choice::Among(sources) => {
                return self.listed(Induced::new(filter, frontier, sources), request);
            }
            Choice::From { sources, ids } => {
                return self.listed(
                    Joining {
                        filter,
                        frontier,
                        sources,
                        ids,
                    },
                    request,
                );
            }
        };
        let keys = RowKeys::new(key, frontier);
        let latest_by = filter.clock().filter(|_| last);
        let (is_labor, by_source) = (
            method != Method::Neighbor,
            filter.edges.ordered_by.is_none(),
        );
        if is_labor && filter.has_weights() {
            self.listed(Priority::new(key, fanout, by_source), request)
        } else if is_labor {
            self.listed(Labor::new(key, fanout, by_source), request)
        } else if filter.passes_all() {
            let mut spans = filter.spans(frontier);
            if latest_by.is_some() {
                (spans.iter_mut()).for_each(|span| *span = span.last(fanout.count(span.degree)));
            }
            Ok(Expansion::uniform(
                filter.edges,
                frontier.first_row,
                spans,
                fanout,
                keys,
            ))
        } else if let Some(clock) = latest_by {
            self.listed(Latest::new(keys, fanout, clock), request)
        } else {
            self.listed(Rejection::new(keys, fanout), request)
        }
    }

    fn listed<'a>(
        self,
        strategy: impl Strategy,
        request: HopRequest<'a, '_>,
    ) -> Result<Expansion<'a>, SampleError> {
        let (filter, frontier) = (request.filter, request.frontier);
        let mut spans = filter.spans(frontier);
        strategy.narrow(&mut spans);
        // Any other count is at most a degree.
        if let Choice::Drawn(draw) = request.choice
            && let Fanout::WithReplacement(draws) = draw.fanout
            && spans.iter().any(|span| span.degree > 0)
        {
            (self.make_room)(draws)?;
        }
        let targets = (frontier, &spans[..]);
        let picks = strategy::pick_all(strategy, filter, targets, self)?;
        Ok(Expansion::listed(
            filter.edges,
            frontier.first_row,
            spans,
            picks,
        ))
    }
}

impl Chosen<'_> {
    pub fn num_edges(&self) -> u64 {
        match self {
            Self::Here(expansion) => expansion.num_edges(),
            Self::Fetched(fetched) => fetched.num_edges(),
        }
    }

    /// Edges that take memory already.
    pub fn num_listed(&self) -> u64 {
        match self {
            Self::Here(expansion) => expansion.num_listed(),
            Self::Fetched(fetched) => fetched.num_edges(),
        }
    }

    pub fn rows(&self) -> Range<usize> {
        match self {
            Self::Here(expansion) => expansion.rows(),
            Self::Fetched(fetched) => fetched.rows(),
        }
    }

    /// As [`Expansion::draw`].
    pub fn draw(
        &self,
        edges: &mut SampledEdges,
        mut relabel: impl FnMut(&mut [u32], &[u32]) -> Result<(), SampleError> + Send,
    ) -> Result<(), SampleError> {
        match self {
            Self::Here(expansion) => expansion.draw(edges, relabel),
            Self::Fetched(fetched) => fetched.draw(edges, &mut relabel),
        }
    }
}
