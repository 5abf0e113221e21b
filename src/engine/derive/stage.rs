//! One stage: what it makes of a transform and its input, and the edges of its result.

use std::ops::Range;
use std::sync::Arc;

use hopfeed_proto::{self as proto, transform::Kind};
use hopfeed_store::digest::checksum;
use hopfeed_store::manifest::EdgeTypeEntry;
use hopfeed_store::{
    Dtype, EdgeType, HeldEdges, IdLayout, NodeType, OffsetLayout, Owners, is_valid_name,
};
use rayon::prelude::*;

use super::column_plans::plan_columns;
use super::columns::{ColumnPlan, Values};
use super::layout::{Lists, NO_ORIGIN};
use super::links::{RankedIds, Split};
use super::{DERIVED_PREFIX, Degrees, EdgeQuery, Part, ScannedEdge};
use crate::catalog::find;
use crate::index::{Arena, BySource, Indexes};
use crate::plan::require;
use crate::{Graph, Quoted, RequestError};

const ADDED_PER_PAGE: usize = 1 << 20;

/// A transform takes one step. Only `undirected` has a second, which reverses the first one's result.
/// That changes no pair, and turns ids that go by target into ids that go by source, as PyG's do.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub transform: &'a proto::Transform,
    pub is_second: bool,
}

#[derive(Clone, Copy)]
pub struct Types<'a> {
    pub nodes: &'a [NodeType],
    pub edges: &'a [EdgeType],
    pub entries: &'a [EdgeTypeEntry],
}

#[derive(Clone, Debug)]
enum Change {
    /// Each target's edges stay in their order.
    Copy,
    Reverse,
    /// Both directions, merged, with their positions as ids.
    Symmetrize,
    AddLoops,
    RemoveLoops,
    Split(Split),
}

pub struct Stage {
    change: Change,
    input: EdgeType,
    /// The result's, but for its counts.
    pub entry: EdgeTypeEntry,
    pub ends: (usize, usize),
    /// Where the result goes among the edge types.
    pub place: usize,
    /// Those of the result's targets, if its edges are divided among shards.
    pub owners: Option<Owners>,
    targets: Range<u32>,
    columns: Vec<ColumnPlan>,
}

/// The result's id for an edge of the input, if it has that edge.
type NewId<'a> = Box<dyn Fn(&ScannedEdge) -> Option<u64> + Sync + 'a>;

impl<'a> Step<'a> {
    pub fn all(transforms: &'a [proto::Transform]) -> impl Iterator<Item = Self> {
        transforms.iter().flat_map(|transform| {
            let has_two = matches!(transform.kind, Some(Kind::Undirected(_)));
            let stages = [false, true].into_iter().take(1 + usize::from(has_two));
            stages.map(move |is_second| Self {
                transform,
                is_second,
            })
        })
    }

    fn change(self) -> Result<Change, RequestError> {
        let range = |given: Option<proto::Range>| {
            let proto::Range { start, stop } = given.unwrap_or_default();
            require(
                start <= stop && stop < 1 << 56,
                "the ranges of a split must ascend",
            )
            .map(|()| start..stop)
        };
        Ok(match &self.transform.kind {
            Some(Kind::Undirected(_)) if !self.is_second => Change::Symmetrize,
            Some(Kind::Reverse(true) | Kind::Undirected(_)) => Change::Reverse,
            Some(Kind::AddLoops(_)) => Change::AddLoops,
            Some(Kind::RemoveLoops(true)) => Change::RemoveLoops,
            Some(Kind::Split(split)) => Change::Split(Split {
                seed: split.seed,
                undirected: split.undirected,
                links: range(split.links)?,
                is_mirrored: split.undirected && split.labels.is_none(),
                negatives: range(split.labels.as_ref().and_then(|of| of.negatives))?,
            }),
            _ => return Err(RequestError::invalid("a transform must say what it does")),
        })
    }
}

impl<'a> Types<'a> {
    pub fn of(graph: &'a Graph) -> Self {
        Self {
            nodes: &graph.node_types,
            edges: &graph.edge_types,
            entries: &graph.manifest.edge_types,
        }
    }
}

impl Stage {
    /// The stages of one step, which all read the types as they are before it.
    pub fn plan(step: Step, types: Types) -> Result<Vec<Self>, RequestError> {
        let proto::Transform {
            edge_type, into, ..
        } = step.transform;
        if edge_type.is_empty()
            && into.is_empty()
            && step.transform.kind == Some(Kind::Reverse(true))
        {
            return (0..types.edges.len())
                .map(|input| Self::of_input(step, types, input))
                .collect();
        }
        let name = if step.is_second && !into.is_empty() {
            into
        } else {
            edge_type
        };
        let input = find("edge type", name, types.edges.iter().map(|of| &*of.name))?;
        let mut stage = Self::of_input(step, types, input)?;
        if !into.is_empty() {
            let ends = into.strip_prefix(&format!("{}/", stage.entry.source));
            let relation = ends.and_then(|of| of.strip_suffix(&format!("/{}", stage.entry.target)));
            let relation = relation.filter(|of| is_valid_name(of)).ok_or_else(|| {
                let (name, own) = (Quoted::from(into.as_str()), stage.entry.name());
                RequestError::invalid(format!("{name} is no name for edges like those of {own:?}"))
            })?;
            stage.entry.relation = relation.into();
        }
        let name = stage.entry.name();
        let namesake = types.edges.iter().position(|edges| edges.name == name);
        if !into.is_empty() {
            stage.place = namesake.unwrap_or(types.edges.len());
        } else if namesake.is_some_and(|other| other != input) {
            let problem =
                format!("the graph has {name:?} already, so the result needs another name");
            return Err(RequestError::invalid(problem));
        }
        Ok(vec![stage])
    }

    fn of_input(step: Step, types: Types, input: usize) -> Result<Self, RequestError> {
        let change = step.change()?;
        let (source, target) = (types.edges[input].source, types.edges[input].target);
        let takes_any_ends = matches!(
            change,
            Change::Reverse
                | Change::Split(Split {
                    undirected: false,
                    ..
                })
        );
        if source != target && !takes_any_ends {
            return Err(RequestError::invalid(format!(
                "this transform is for edges within one node type, and {:?} joins two",
                types.edges[input].name
            )));
        }
        let is_sharded = types.edges[input].adjacency.owners().is_some();
        let mut stage = Self::new(types, input, change, is_sharded);
        stage.columns = plan_columns(
            step,
            (&stage.input, &types.entries[input]),
            &stage.entry.digest,
        )?;
        stage.entry.columns = stage.columns.iter().map(|of| of.entry.clone()).collect();
        let has_labels =
            matches!(&step.transform.kind, Some(Kind::Split(of)) if of.labels.is_some());
        stage.entry.time.take_if(|_| has_labels);
        Ok(stage)
    }

    /// All in-edges of a type or of its reverse, with no columns.
    pub fn of_topology(types: Types, input: usize, reversed: bool) -> Self {
        let change = if reversed {
            Change::Reverse
        } else {
            Change::Copy
        };
        Self::new(types, input, change, false)
    }

    fn new(types: Types, input: usize, change: Change, is_sharded: bool) -> Self {
        let (edges, of_input) = (&types.edges[input], &types.entries[input]);
        let ends = match change {
            Change::Reverse => (edges.target, edges.source),
            _ => (edges.source, edges.target),
        };
        let (sources, targets) = (&types.nodes[ends.0], &types.nodes[ends.1]);
        let (count, was_undirected) = (edges.adjacency.num_edges(), edges.undirected);
        let (most_edges, undirected, added_loops) = match &change {
            Change::Copy | Change::Reverse => (count, was_undirected, edges.added_loops.clone()),
            Change::Symmetrize => (2 * count, true, Vec::new()),
            Change::AddLoops => (
                count + u64::from(targets.count),
                was_undirected,
                edges.added_loops.clone(),
            ),
            Change::RemoveLoops => (count, was_undirected, Vec::new()),
            Change::Split(split) => (
                2 * split.num_links() + split.negatives.end,
                split.is_mirrored,
                Vec::new(),
            ),
        };
        let about = format!(
            "{} {} {} {change:?}",
            edges.digest, sources.count, targets.count
        );
        let owners = targets.owners.clone().filter(|_| is_sharded);
        let entry = EdgeTypeEntry {
            source: sources.name.clone(),
            relation: of_input.relation.clone(),
            target: targets.name.clone(),
            undirected,
            added_loops,
            id_dtype: match most_edges > u32::MAX.into() {
                true => Dtype::Uint64,
                false => of_input.id_dtype,
            },
            id_layout: match change {
                Change::Symmetrize => IdLayout::Position,
                _ => IdLayout::Stored,
            },
            time: of_input.time.clone(),
            digest: format!("{DERIVED_PREFIX}{}", checksum(about.as_bytes())),
            bounds: Vec::new(),
            num_appended: 0,
            coalesced: false,
            slots: None,
            foreign_key: None,
            degree_histogram: Vec::new(),
            max_degree: 0,
            files_digest: None,
            former_digest: None,
            offset_layout: OffsetLayout::Listed,
            offsets: Vec::new(),
            edges: Vec::new(),
            columns: Vec::new(),
        };
        Self {
            targets: (owners.as_ref()).map_or(0..targets.count, |of| of.nodes(of.shard.index)),
            change,
            input: edges.clone(),
            entry,
            ends,
            place: input,
            owners,
            columns: Vec::new(),
        }
    }

    /// `graph` gives the graph that has the input, and is called only if the part has to be built.
    pub fn part(
        &self,
        indexes: &Indexes,
        graph: impl FnOnce() -> Graph,
    ) -> Result<Arc<Part>, RequestError> {
        let columns = Vec::from_iter(self.entry.columns.iter().map(|of| &of.digest));
        let key = format!(
            "{} {} {columns:?} {:?}",
            self.entry.digest, self.entry.id_dtype, self.targets
        );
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
