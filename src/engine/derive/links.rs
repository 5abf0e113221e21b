//! What a random split of a type's links, and dropping its loops, need to know of all its edges.

use std::ops::Range;

use hopfeed_store::{Allotted, BitBlock, EdgeType, Key, Permutation, Purpose, rank_in};
use rayon::prelude::*;

use super::{EdgeQuery, ScannedEdge};
use crate::index::{Arena, BySource, IndexError};
use crate::sample::EdgeConfig;
use crate::{Graph, RequestError};

const PAIRS_PER_ROUND: u64 = 1 << 18;

/// The ids of the edges that a query selects.
pub struct RankedIds {
    blocks: Allotted,
    pub count: u64,
}

impl RankedIds {
    pub fn of(
        query: EdgeQuery,
        (graph, edges): (&Graph, &EdgeType),
        arena: &Arena,
    ) -> Result<Self, IndexError> {
        let mut memory = arena.zeros::<BitBlock>(edges.adjacency.num_edges() / 64 + 1)?;
        let (blocks, mut count) = (memory.items_mut::<BitBlock>(), 0);
        query.for_each_page((&*graph.source, edges), arena, &mut |page| {
            (page.iter()).for_each(|edge| blocks[edge.id as usize / 64][1] |= 1 << (edge.id % 64));
        })?;
        for [before, bits] in blocks {
            *before = count;
            count += u64::from(bits.count_ones());
        }
        Ok(Self {
            blocks: memory,
            count,
        })
    }

    /// How many of them are below this id.
    #[inline]
    pub fn rank(&self, id: u64) -> u64 {
        rank_in(self.blocks.items()[id as usize / 64], id)
    }
}

#[derive(Clone, Debug)]
pub struct Split {
    pub seed: u64,
    pub undirected: bool,
    pub links: Range<u64>,
    /// Whether the links' reverses follow them.
    pub is_mirrored: bool,
    pub negatives: Range<u64>,
}

/// A type's links in their random order.
pub struct ShuffledLinks {
    /// `None` if every edge is a link.
    links: Option<RankedIds>,
    order: Permutation,
    wanted: Range<u64>,
}

impl Split {
    pub fn num_links(&self) -> u64 {
        self.links.end - self.links.start
    }

    fn key(&self) -> Key {
        Key::new(Purpose::LinkSplit).with(self.seed)
    }

    pub fn shuffled(
        &self,
        of: (&Graph, &EdgeType),
        arena: &Arena,
    ) -> Result<ShuffledLinks, RequestError> {
        let links = (self.undirected).then(|| RankedIds::of(EdgeQuery::Ascending, of, arena));
        let links = links.transpose()?;
        let count = (links.as_ref()).map_or(of.1.adjacency.num_edges(), |ids| ids.count);
        if self.links.end > count {
            return Err(RequestError::OutOfRange {
                what: "links",
                found: [self.links.end].into_iter().collect(),
                range: format!("{:?} has {count}", of.1.name),
            });
        }
        Ok(ShuffledLinks {
            links,
            order: Permutation::new(self.key().with(0), count),
            wanted: self.links.clone(),
        })
    }

    /// A source and a target for each. All pairs are tried in a random order, so none comes twice.
    pub fn negatives(
        &self,
        (graph, edges): (&Graph, &EdgeType),
        by_source: Option<BySource>,
        arena: &Arena,
    ) -> Result<Allotted, RequestError> {
        let [sources, targets] =
            [edges.source, edges.target].map(|end| u64::from(graph.node_types[end].count));
        let too_few = || {
            RequestError::invalid(format!(
                "{:?} leaves fewer than {} pairs of nodes without an edge; lower neg_sampling_ratio",
                edges.name, self.negatives.end
            ))
        };
        if self.negatives.end > sources * targets {
            return Err(too_few());
        }
        let mut memory = arena.zeros::<[u32; 2]>(self.negatives.end - self.negatives.start)?;
        let (out, order) = (
            memory.items_mut(),
            Permutation::new(self.key().with(1), sources * targets),
        );
        let config = EdgeConfig {
            by_source,
            ..EdgeConfig::default()
        };
        let (mut tried, mut found) = (0, 0);
        while !out.is_empty() && found < self.negatives.end {
            let count = (sources * targets - tried).min(PAIRS_PER_ROUND);
            let count = count.min(2 * (self.negatives.end - found) + 64);
            if count == 0 {
                return Err(too_few());
            }
            let cells = (tried..tried + count)
                .into_par_iter()
                .map(|at| order.at(at));
            let pairs: Vec<_> = (cells.map(|at| ((at / targets) as u32, (at % targets) as u32)))
                .filter(|pair| pair.0 != pair.1 || edges.source != edges.target)
                .collect();
            let are_edges =
                config.are_eligible(&*graph.source, edges, &pairs, arena.abandoned())?;
            for (pair, _) in pairs.into_iter().zip(are_edges).filter(|of| !of.1) {
                if self.negatives.contains(&found) {
                    out[(found - self.negatives.start) as usize] = <[u32; 2]>::from(pair);
                }
                found += 1;
            }
            tried += count;
        }
        Ok(memory)
    }
}

impl ShuffledLinks {
    /// The edge's place among the wanted links, if it is one.
    #[inline]
    pub fn place(&self, edge: &ScannedEdge) -> Option<u64> {
        let link = match &self.links {
            None => edge.id,
            Some(links) => (edge.source <= edge.target).then(|| links.rank(edge.id))?,
        };
        let place = Some(self.order.at(link)).filter(|place| self.wanted.contains(place))?;
        Some(place - self.wanted.start)
    }
}
