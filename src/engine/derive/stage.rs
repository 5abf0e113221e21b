//! Plans the stages of a step: what each makes of a transform and of its input.

use std::ops::Range;

use hopfeed_proto::{self as proto, transform::Kind};
use hopfeed_store::manifest::EdgeTypeEntry;
use hopfeed_store::{Dtype, EdgeType, IdLayout, NodeType, OffsetLayout, Owners, is_valid_name};

use super::column_plans::plan_columns;
use super::columns::ColumnPlan;
use super::derived_digest;
use super::links::Split;
use crate::catalog::find;
use crate::plan::require;
use crate::{Graph, Quoted, RequestError};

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
    /// On a shard: the count of steps that they have been through.
    pub level: Option<usize>,
}

#[derive(Clone, Debug)]
pub(super) enum Change {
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
    pub(super) change: Change,
    pub(super) input: EdgeType,
    /// The result's, but for its counts.
    pub entry: EdgeTypeEntry,
    pub ends: (usize, usize),
    /// Where the result goes among the edge types.
    pub place: usize,
    /// Those of the result's targets, if its edges are divided among shards.
    pub owners: Option<Owners>,
    pub(super) targets: Range<u32>,
    pub(super) columns: Vec<ColumnPlan>,
    pub(super) level: Option<usize>,
}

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
            level: (graph.shard).map(|_| {
                graph
                    .derived
                    .as_ref()
                    .map_or(0, |of| of.derivation.num_steps)
            }),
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
        let shape = (sources.count, targets.count, ends.0 == ends.1);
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
            digest: derived_digest(&format!("{} {shape:?} {change:?}", edges.digest)),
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
            level: types.level,
        }
    }
}
