//! A list of stored links of which each shard holds one part.
//!
//! The list is in order of id, which says nothing of an edge's owner. So the ids are cut into a run
//! for each shard, with about equally many links in each, and a shard lists the edges of its run.
//! Every call describes the parts, so a replica that lacks its own builds it then.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use hopfeed_engine::index::{
    EdgeList, IndexError, Indexes, ListPart, ListedQuery, Owner, RunningSums, point_at,
};
use hopfeed_engine::sample::{StoredLinks, WeightedList};
use hopfeed_engine::source::PeerError;
use hopfeed_engine::{Graph, GraphSource};
use hopfeed_store::{Column, EdgeType, NEVER};
use serde::{Deserialize, Serialize};

use crate::ShardedSource;
use crate::rpc::{RpcMethod, encode};

/// Links are counted in this many buckets of ids, and a part is a run of buckets.
const BUCKETS: u64 = 1 << 12;

type Listed<'a> = (&'a EdgeType, Option<&'a Column>);

#[derive(Debug, Serialize, Deserialize)]
struct Parts {
    edge_type: String,
    split: Option<String>,
    /// Where each shard's part starts, and the last ends: among the ids, and in the list.
    ids: Vec<u64>,
    places: Vec<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct PartWeights {
    column: String,
    /// For each part, the weight of those before it. Sums go on from there, so they are rounded
    /// as a single server's are. The list's whole weight comes last.
    before: Vec<f64>,
}

#[derive(Deserialize)]
pub struct LinksRequest {
    parts: Parts,
    question: Question,
}

#[derive(Serialize, Deserialize)]
enum Question {
    /// The edges' positions at these places of the list.
    Positions(Vec<u64>),
    /// The weight of the list up to the end of this shard's part.
    Total(PartWeights),
    /// The places at which the running sums pass these points.
    Places(PartWeights, Vec<f64>),
}

/// One shard's hold on the list.
#[derive(Clone, Debug)]
pub struct DividedLinks {
    source: Arc<ShardedSource>,
    parts: Arc<Parts>,
    own: Arc<EdgeList>,
}

#[derive(Debug)]
struct DividedWeights {
    links: DividedLinks,
    weights: Arc<PartWeights>,
    own: Arc<RunningSums>,
}

fn bucket_width(edges: &EdgeType) -> u64 {
    edges.adjacency.num_edges().div_ceil(BUCKETS).max(1)
}

/// For each bucket, the links among the in-edges of these targets.
pub fn count_links(
    query: &ListedQuery,
    of: Listed,
    targets: Range<u32>,
    cancelled: &AtomicBool,
) -> Vec<u64> {
    query.counts(of, (targets, bucket_width(of.0)), cancelled)
}

impl ShardedSource {
    pub fn divided_links(
        self: Arc<Self>,
        indexes: &Indexes,
        (edges, split): Listed,
    ) -> Result<DividedLinks, IndexError> {
        let chosen = split.map(|column| (&column.name, &column.digest));
        let key = format!("parts {} {} {chosen:?}", self.fingerprint, edges.name);
        let parts = indexes.get_sized(key, 0, |cancelled| self.parts((edges, split), cancelled))?;
        DividedLinks::new(self, indexes, (edges, split), parts)
    }

    fn parts(&self, of: Listed, cancelled: &AtomicBool) -> Result<Parts, IndexError> {
        let (adjacency, shards) = (&of.0.adjacency, self.own.count as u64);
        let query = ListedQuery::new(of.0, of.1, 0..adjacency.num_edges());
        let calls = self.call_all(RpcMethod::LinkCounts, &query);
        let mut counts = count_links(&query, of, adjacency.held_targets(), cancelled);
        for call in calls {
            let theirs: Vec<u64> = call.decoded(cancelled)?;
            PeerError::unless(theirs.len() == counts.len())?;
            (counts.iter_mut().zip(theirs)).for_each(|(count, more)| *count += more);
        }
        let total: u64 = counts.iter().sum();
        let (mut bucket, mut place, mut ids, mut places) = (0, 0, Vec::new(), Vec::new());
        for shard in 0..=shards {
            // Empty buckets are passed over, so that the first part has none to scan for.
            while bucket < counts.len() && place + counts[bucket] <= total * shard / shards {
                place += counts[bucket];
                bucket += 1;
            }
            ids.push((bucket as u64 * bucket_width(of.0)).min(adjacency.num_edges()));
            places.push(place);
        }
        Ok(Parts {
            edge_type: query.edge_type,
            split: query.split,
            ids,
            places,
        })
    }
}

impl DividedLinks {
    fn new(
        source: Arc<ShardedSource>,
        indexes: &Indexes,
        of: Listed,
        parts: Arc<Parts>,
    ) -> Result<Self, IndexError> {
        let at = source.own.index;
        let (ids, count) = (
            parts.ids[at]..parts.ids[at + 1],
            parts.places[at + 1] - parts.places[at],
        );
        let own = indexes.edge_list_part(&*source, of, ListPart { ids, count })?;
        PeerError::unless(own.count() == count)?;
        Ok(Self { source, parts, own })
    }

    fn own_places(&self) -> Range<u64> {
        let at = self.source.own.index;
        self.parts.places[at]..self.parts.places[at + 1]
    }

    fn own_positions(&self, places: &[u64]) -> Vec<u64> {
        let first = self.own_places().start;
        Vec::from_iter(places.iter().map(|place| self.own.position(place - first)))
    }

    fn own_places_past(&self, sums: &RunningSums, points: &[f64]) -> Vec<u64> {
        let first = self.own_places().start;
        Vec::from_iter(points.iter().map(|&point| first + sums.item_past(point)))
    }

    /// With the weight of the list up to their end.
    fn own_sums(
        &self,
        indexes: &Indexes,
        column: &Column,
        weights: &PartWeights,
    ) -> Result<(Arc<RunningSums>, f64), IndexError> {
        let before = weights.before.get(self.source.own.index);
        let before = *before.ok_or(PeerError::Malformed)?;
        let sums = indexes.edge_sums(&*self.source, column, &self.own, Some(before))?;
        let total = sums.total(self.own.count()).max(before);
        Ok((sums, total))
    }

    /// Gets a number for each key, from the shard between whose `bounds` it lies.
    fn look_up<Key: Copy + PartialOrd>(
        &self,
        (keys, bounds): (&[Key], &[Key]),
        here: impl Fn(&[Key]) -> Vec<u64>,
        question: impl Fn(Vec<Key>) -> Question,
    ) -> Result<Vec<u64>, PeerError> {
        let shard_of = |key: &Key| bounds[1..].partition_point(|end| end <= key);
        let shards = Vec::from_iter(keys.iter().map(shard_of));
        let mut shares = vec![Vec::new(); self.source.own.count];
        (keys.iter().zip(&shards)).for_each(|(&key, &shard)| shares[shard].push(key));
        let asked = self.source.peers().filter(|&peer| !shares[peer].is_empty());
        let calls = Vec::from_iter(asked.map(|peer| {
            let request = (&*self.parts, question(shares[peer].clone()));
            (peer, self.source.call(peer, RpcMethod::Links, &request))
        }));
        let mut answers = vec![Vec::new().into_iter(); shares.len()];
        answers[self.source.own.index] = here(&shares[self.source.own.index]).into_iter();
        for (peer, call) in calls {
            answers[peer] = call.decoded::<Vec<u64>>(&NEVER)?.into_iter();
        }
        let found = shards.into_iter().map(|shard| answers[shard].next());
        found.collect::<Option<_>>().ok_or(PeerError::Malformed)
    }

    fn tell_all(&self, question: Question) -> Result<(), PeerError> {
        (self.source).tell_all(RpcMethod::Links, &(&*self.parts, question))
    }

    /// Has the shards sum their parts in turn.
    fn weigh(&self, indexes: &Indexes, column: &Column) -> Result<PartWeights, IndexError> {
        self.prepare()?;
        let mut weights = PartWeights {
            column: column.name.clone(),
            before: vec![0.0],
        };
        for shard in 0..self.source.own.count {
            let total = if shard == self.source.own.index {
                self.own_sums(indexes, column, &weights)?.1
            } else {
                let request = (&*self.parts, Question::Total(weights.clone()));
                (self.source.call(shard, RpcMethod::Links, &request)).decoded(&NEVER)?
            };
            weights.before.push(total);
        }
        match weights.total() > 0.0 {
            true => Ok(weights),
            false => Err(IndexError::NoWeight {
                column: weights.column,
            }),
        }
    }
}

impl StoredLinks for DividedLinks {
    fn count(&self) -> u64 {
        self.parts.places[self.source.own.count]
    }

    fn positions(&self, places: &[u64]) -> Result<Vec<u64>, PeerError> {
        let here = |places: &[u64]| self.own_positions(places);
        self.look_up((places, &self.parts.places), here, Question::Positions)
    }

    fn by_weight(
        &self,
        (_, indexes): (&dyn GraphSource, &Indexes),
        column: &Column,
    ) -> Result<Arc<dyn WeightedList>, IndexError> {
        let (store, name) = (&self.source.fingerprint, &column.name);
        let key = format!("part weights {store} {name:?} {:?}", self.parts);
        // Weighing needs this shard's sums, and one index cannot be built within another's build.
        let weights = match indexes.find(&key) {
            Some(known) => known,
            None => {
                let weights = self.weigh(indexes, column)?;
                indexes.get_sized(key, 0, |_| Ok::<_, IndexError>(weights))?
            }
        };
        Ok(Arc::new(DividedWeights {
            links: self.clone(),
            own: self.own_sums(indexes, column, &weights)?.0,
            weights,
        }))
    }

    fn prepare(&self) -> Result<(), PeerError> {
        self.tell_all(Question::Positions(Vec::new()))
    }
}

impl PartWeights {
    fn total(&self) -> f64 {
        self.before.last().copied().unwrap_or(0.0)
    }
}

impl WeightedList for DividedWeights {
    fn items_at(&self, shares: &[f64]) -> Result<Vec<u64>, PeerError> {
        let total = self.weights.total();
        let points = Vec::from_iter(shares.iter().map(|&share| point_at(share, total)));
        self.links.look_up(
            (&points, &self.weights.before),
            |points| self.links.own_places_past(&self.own, points),
            |points| Question::Places((*self.weights).clone(), points),
        )
    }

    fn prepare(&self) -> Result<(), PeerError> {
        (self.links).tell_all(Question::Places((*self.weights).clone(), Vec::new()))
    }
}

impl LinksRequest {
    /// Builds what this shard lacks. Returns the work that gives the answer.
    pub fn plan(
        self,
        graph: &Graph,
        indexes: &Indexes,
    ) -> Result<Box<dyn Fn() -> Vec<u8> + Send + Sync>, IndexError> {
        let (Self { parts, question }, source) = (self, ShardedSource::of(graph)?);
        let edges = graph.edge_type(&parts.edge_type)?;
        for bounds in [&parts.ids, &parts.places] {
            let ends_in_time = bounds.last() <= Some(&edges.adjacency.num_edges());
            let has_all = bounds.len() == source.own.count + 1;
            PeerError::unless(has_all && bounds.is_sorted() && ends_in_time)?;
        }
        let split = (parts.split.as_ref())
            .map(|name| indexes.steering(graph, Owner::Edges(edges), name))
            .transpose()?;
        let links = DividedLinks::new(source, indexes, (edges, split.as_deref()), parts.into())?;
        let sums = |weights: &PartWeights| {
            let column = indexes.column(Owner::Edges(edges), &weights.column)?;
            PeerError::unless(column.is_scalar())?;
            links.own_sums(indexes, &column, weights)
        };
        Ok(match question {
            Question::Positions(places) => {
                let own = links.own_places();
                PeerError::unless(places.iter().all(|place| own.contains(place)))?;
                Box::new(move || encode(&links.own_positions(&places)))
            }
            Question::Total(weights) => {
                let (_, total) = sums(&weights)?;
                Box::new(move || encode(&total))
            }
            Question::Places(weights, points) => {
                let (sums, _) = sums(&weights)?;
                Box::new(move || encode(&links.own_places_past(&sums, &points)))
            }
        })
    }
}
