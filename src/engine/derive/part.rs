//! Builds what this process holds of a stage's result.

use std::ops::Range;
use std::sync::Arc;

use hopfeed_store::HeldEdges;
use rayon::prelude::*;

use super::columns::Values;
use super::layout::{Lists, NO_ORIGIN};
use super::links::RankedIds;
use super::stage::{Change, Stage};
use super::{Degrees, EdgeQuery, ScannedEdge};
use crate::index::{Arena, BySource, Indexes};
use crate::{Graph, RequestError};

const ADDED_PER_PAGE: usize = 1 << 20;

#[derive(Debug)]
pub struct Part {
    pub(super) targets: Range<u32>,
    pub(super) edges: HeldEdges,
    pub(super) degrees: Degrees,
}

/// The result's id for an edge of the input, if it has that edge.
type NewId<'a> = Box<dyn Fn(&ScannedEdge) -> Option<u64> + Sync + 'a>;

impl Stage {
    /// `graph` gives the graph that has the input, and is called only if the part has to be built.
    pub fn part(
        &self,
        indexes: &Indexes,
        graph: impl FnOnce() -> Graph,
    ) -> Result<Arc<Part>, RequestError> {
        let columns = Vec::from_iter(self.entry.columns.iter().map(|of| &of.digest));
        // A build waits for peers to make all steps before it. With the level in its key, it cannot be
        // one of those steps of another request.
        let about = (self.entry.id_dtype, columns, &self.targets, self.level);
        let key = format!("{} {about:?}", self.entry.digest);
        if let Some(part) = indexes.find(&key) {
            return Ok(part);
        }
        let searches = matches!(&self.change, Change::Split(of) if !of.negatives.is_empty());
        let by_source = searches
            .then(|| indexes.by_source(&self.input))
            .transpose()?;
        let graph = graph();
        indexes.get_large(key, |arena| self.build(&graph, by_source, arena))
    }

    fn build(
        &self,
        graph: &Graph,
        by_source: Option<BySource>,
        arena: &Arena,
    ) -> Result<Part, RequestError> {
        let mut listed = self.lists(graph, by_source, arena)?;
        if !matches!(self.change, Change::Copy) {
            listed.sort();
        }
        let merges = matches!(self.change, Change::Symmetrize);
        let merged = merges.then(|| listed.merged(arena)).transpose()?;
        let mut columns = Vec::new();
        for plan in &self.columns {
            let lists = (&listed, merged.as_ref().unwrap_or(&listed), merges);
            let codec = match &plan.values {
                Values::Rows(column) => column.codec.clone(),
                Values::One | Values::Id => None,
            };
            columns.push((plan.write((graph, &self.input), lists, arena)?, codec));
        }
        let Lists {
            offsets, records, ..
        } = merged.unwrap_or(listed);
        Ok(Part {
            targets: self.targets.clone(),
            degrees: Degrees::of(offsets.items()),
            edges: HeldEdges {
                offsets: offsets.into(),
                records: records.into(),
                columns,
            },
        })
    }

    fn lists(
        &self,
        graph: &Graph,
        by_source: Option<BySource>,
        arena: &Arena,
    ) -> Result<Lists, RequestError> {
        let (input, count) = ((graph, &self.input), self.input.adjacency.num_edges());
        let same = || -> Option<NewId> { Some(Box::new(|edge| Some(edge.id))) };
        let (loops, links, mut negatives);
        negatives = None;
        // For the input's edges as they are, and with their ends swapped.
        let new_ids: [Option<NewId>; 2] = match &self.change {
            Change::Copy | Change::AddLoops => [same(), None],
            Change::Reverse => [None, same()],
            Change::Symmetrize => [same(), same()],
            Change::RemoveLoops => {
                loops = RankedIds::of(EdgeQuery::Loops, input, arena)?;
                let id = |edge: &ScannedEdge| {
                    (edge.source != edge.target).then(|| edge.id - loops.rank(edge.id))
                };
                [Some(Box::new(id)), None]
            }
            Change::Split(split) => {
                links = split.shuffled(input, arena)?;
                negatives = Some((split.num_links(), split.negatives(input, by_source, arena)?));
                let mirrored: NewId = Box::new(|edge| Some(links.place(edge)? + split.num_links()));
                [
                    Some(Box::new(|edge| links.place(edge))),
                    split.is_mirrored.then_some(mirrored),
                ]
            }
        };
        let stream = |targets: Range<u32>, visit: &mut dyn FnMut(Vec<ScannedEdge>)| {
            let queries = [
                EdgeQuery::To(targets.clone()),
                EdgeQuery::From(targets.clone()),
            ];
            for (query, new_id) in queries.iter().zip(&new_ids) {
                let Some(new_id) = new_id else { continue };
                let swaps = matches!(query, EdgeQuery::From(_));
                query.for_each_page((&*graph.source, &self.input), arena, &mut |mut page| {
                    page.par_iter_mut()
                        .for_each(|edge| renumber(edge, new_id(edge), swaps));
                    visit(page);
                })?;
            }
            if let Change::AddLoops = self.change {
                visit_added(
                    targets.map(|node| ([node, node], count + u64::from(node))),
                    visit,
                );
            } else if let Some((first_id, pairs)) = &negatives {
                visit_added(pairs.items().iter().copied().zip(*first_id..), visit);
            }
            Ok(())
        };
        let shape = (self.entry.record_bytes() / 4, !self.columns.is_empty());
        Ok(Lists::of(&stream, self.targets.clone(), shape, arena)?)
    }
}

/// An edge without a new id gets a target that no node is, and so is left out.
#[inline]
fn renumber(edge: &mut ScannedEdge, id: Option<u64>, swaps_ends: bool) {
    if swaps_ends {
        (edge.source, edge.target) = (edge.target, edge.source);
    }
    match id {
        Some(id) => edge.id = id,
        None => edge.target = u32::MAX,
    }
}

fn visit_added(
    added: impl Iterator<Item = ([u32; 2], u64)>,
    visit: &mut dyn FnMut(Vec<ScannedEdge>),
) {
    let edges = added.map(|([source, target], id)| ScannedEdge {
        source,
        target,
        id,
        position: NO_ORIGIN,
    });
    let mut edges = edges.peekable();
    while edges.peek().is_some() {
        visit(edges.by_ref().take(ADDED_PER_PAGE).collect());
    }
}
