//! The graph that a request's transforms make of a store. `docs/transforms.md` has the rules.
//!
//! Each **stage** makes one edge type from another, laid out as a stored one is, and is kept as an
//! index. So all that reads a store reads the result too. A shard holds the in-edges of its own nodes,
//! and to make them it reads only the stages before at its peers, so no waits form a cycle.

mod column_plans;
mod columns;
mod facts;
mod layout;
mod links;
mod part;
mod scan;
mod stage;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

pub use facts::EdgeFacts;
use hopfeed_proto::{self as proto, to_json};
use hopfeed_store::digest::checksum;
use hopfeed_store::manifest::EdgeTypeEntry;
use hopfeed_store::{EdgeOwners, EdgeType, Owners, Shard};
pub use layout::Degrees;
use part::Part;
pub use scan::{EdgeQuery, ScannedEdge};
use serde::{Deserialize, Serialize};
use stage::{Stage, Step, Types};

use crate::index::{IndexError, Indexes};
use crate::plan::{at_most, require};
use crate::source::PeerError;
use crate::{Graph, RequestError};

/// No stored digest starts so.
const DERIVED_PREFIX: &str = "derived-";
const MAX_STEPS: u64 = 1024;

/// For each shard, those of each stage of one step.
pub type DegreesByShard = Vec<Vec<Degrees>>;

/// A request's transforms, and how many of their steps have been applied.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Derivation {
    /// In JSON, since the encoding between shards cannot leave out fields.
    transforms: String,
    num_steps: usize,
}

/// What a derived graph keeps beside its store.
#[derive(Debug)]
pub(crate) struct Derived {
    derivation: Derivation,
    /// Holding them tells the indexes that they are in use.
    _parts: Vec<Arc<Part>>,
}

/// A graph between two steps.
struct Deriving<'a> {
    stored: &'a Graph,
    derivation: Derivation,
    edge_types: Vec<EdgeType>,
    entries: Vec<EdgeTypeEntry>,
    parts: Vec<Arc<Part>>,
}

fn derived_digest(about: &str) -> String {
    format!("{DERIVED_PREFIX}{}", checksum(about.as_bytes()))
}

fn is_derived(digest: &str) -> bool {
    digest.starts_with(DERIVED_PREFIX)
}

/// Those by which a call chooses its version of the store.
pub(crate) fn stored_digests<'a>(
    digests: &'a BTreeMap<String, String>,
    transforms: Option<&proto::Transforms>,
) -> Cow<'a, BTreeMap<String, String>> {
    if transforms.is_none() && !digests.values().any(|digest| is_derived(digest)) {
        return Cow::Borrowed(digests);
    }
    let of_inputs = transforms.into_iter().flat_map(|of| &of.digests);
    let stored = of_inputs.chain(digests).filter(|of| !is_derived(of.1));
    Cow::Owned(
        stored
            .map(|(name, digest)| (name.clone(), digest.clone()))
            .collect(),
    )
}

pub(crate) fn of_request(
    stored: Arc<Graph>,
    indexes: &Indexes,
    request: &proto::Request,
) -> Result<Arc<Graph>, RequestError> {
    let Some(proto::Transforms { steps, .. }) = &request.transforms else {
        let problem = "the request pins a derived type, and lacks the `transforms` that make it";
        return require(
            !request.digests.values().any(|digest| is_derived(digest)),
            problem,
        )
        .map(|()| stored);
    };
    require(
        request.new_rows.is_empty(),
        "new rows do not combine with transforms; have the build change the edges instead",
    )?;
    at_most("transforms", steps.len() as u64, MAX_STEPS, "apply fewer")?;
    let derivation = Derivation {
        transforms: String::from_utf8(to_json(steps)).expect("JSON is text"),
        num_steps: Step::all(steps).count(),
    };
    let graph = derivation.apply(&stored, indexes)?;
    let mut pinned = request.digests.iter();
    match pinned.find(|&(name, digest)| graph.digests.get(name) != Some(digest)) {
        Some((name, _)) => Err(RequestError::Changed {
            name: name.as_str().into(),
        }),
        None => Ok(graph.into()),
    }
}

/// The request's transforms, with the digests of all that they have read of the graph's store.
pub fn pinned(graph: &Graph, request: &proto::Request) -> Option<proto::Transforms> {
    let (mut transforms, stored) = (request.transforms.clone()?, graph.derived_from.as_ref()?);
    for edges in &stored.edge_types {
        let is_read = |step: &proto::Transform| ["", &edges.name].contains(&&*step.edge_type);
        if transforms.steps.iter().any(is_read) {
            let ends = [edges.source, edges.target].map(|end| stored.node_types[end].name.clone());
            let columns = (edges.columns.iter()).map(|of| format!("{}/{}", edges.name, of.name));
            for name in columns.chain(ends).chain([edges.name.clone()]) {
                let digest = stored.digests[&name].clone();
                transforms.digests.insert(name, digest);
            }
        }
    }
    Some(transforms)
}

/// For a peer: works out this shard's parts of the step after those that the graph has.
pub fn next_step(graph: &Graph, indexes: &Indexes) -> Result<Vec<Degrees>, RequestError> {
    let derivation = &graph
        .derived
        .as_ref()
        .ok_or(PeerError::Malformed)?
        .derivation;
    let transforms = derivation.transforms()?;
    let step = Step::all(&transforms).nth(derivation.num_steps);
    let degrees = |stage: &Stage| {
        let part = stage.part(indexes, || graph.clone())?;
        // This shard may hold the whole topology, and the caller hears from every owner.
        let owners = graph.node_types[stage.ends.1].owners.as_ref();
        let own = owners.ok_or(PeerError::Malformed)?.own();
        let offsets: &[u64] = bytemuck::cast_slice(&part.edges.offsets);
        let first = (own.start - u64::from(part.targets.start)) as usize;
        Ok(Degrees::of(&offsets[first..=first + own.count()]))
    };
    Stage::plan(step.ok_or(PeerError::Malformed)?, Types::of(graph))?
        .iter()
        .map(degrees)
        .collect()
}

/// An edge type with all its in-edges here, in their stored order, and with no columns. With
/// `reversed`, they run the other way. The part is to be held for as long as the type is read.
pub(crate) fn whole_topology(
    graph: &Graph,
    indexes: &Indexes,
    (edge_type, reversed): (usize, bool),
) -> Result<(EdgeType, Arc<Part>), RequestError> {
    let mut stage = Stage::of_topology(Types::of(graph), edge_type, reversed);
    let part = stage.part(indexes, || graph.clone())?;
    part.degrees.describe(&mut stage.entry);
    Ok((
        EdgeType::derived(&stage.entry, stage.ends, &part.edges, None),
        part,
    ))
}

impl Derivation {
    pub fn is_empty(&self) -> bool {
        self.transforms.is_empty()
    }

    fn transforms(&self) -> Result<Vec<proto::Transform>, PeerError> {
        serde_json::from_str(&self.transforms).map_err(|_| PeerError::Malformed)
    }

    pub fn apply(&self, stored: &Graph, indexes: &Indexes) -> Result<Graph, RequestError> {
        let mut deriving = Deriving {
            stored,
            derivation: Self {
                num_steps: 0,
                ..self.clone()
            },
            edge_types: stored.edge_types.clone(),
            entries: stored.manifest.edge_types.clone(),
            parts: Vec::new(),
        };
        for step in Step::all(&self.transforms()?).take(self.num_steps) {
            deriving.apply(step, indexes)?;
        }
        Ok(deriving.graph())
    }
}

impl Deriving<'_> {
    fn graph(&self) -> Graph {
        let (mut graph, derivation) = (self.stored.clone(), self.derivation.clone());
        let store = (graph.store).with_edge_types(self.edge_types.clone(), self.entries.clone());
        graph.store = store.into();
        graph.source = (graph.source.with_derivation(&derivation)).unwrap_or(graph.source);
        let _parts = self.parts.clone();
        graph.derived = Some(Arc::new(Derived { derivation, _parts }));
        graph
    }

    fn apply(&mut self, step: Step, indexes: &Indexes) -> Result<(), RequestError> {
        let types = Types {
            nodes: &self.stored.node_types,
            edges: &self.edge_types,
            entries: &self.entries,
            level: self.stored.shard.map(|_| self.derivation.num_steps),
        };
        let stages = Stage::plan(step, types)?;
        let (parts, by_shard) = match stages.first().and_then(|stage| stage.owners.as_ref()) {
            Some(owners) => self.with_peers(&stages, owners.shard, indexes)?,
            None => {
                let parts = self.parts(&stages, indexes)?;
                let own = degrees_of(&parts);
                (parts, vec![own].into())
            }
        };
        for (index, (mut stage, part)) in stages.into_iter().zip(parts).enumerate() {
            let degrees = || by_shard.iter().map(|of| &of[index]);
            Degrees::sum(degrees()).describe(&mut stage.entry);
            let owners = stage.owners.map(|targets| EdgeOwners {
                positions: Owners::of_counts(targets.shard, degrees().map(|of| of.total)),
                targets,
            });
            let edges = EdgeType::derived(&stage.entry, stage.ends, &part.edges, owners);
            let replaced = stage.place..self.entries.len().min(stage.place + 1);
            self.edge_types.splice(replaced.clone(), [edges]);
            self.entries.splice(replaced, [stage.entry]);
            self.parts.push(part);
        }
        self.derivation.num_steps += 1;
        Ok(())
    }

    fn parts(&self, stages: &[Stage], indexes: &Indexes) -> Result<Vec<Arc<Part>>, RequestError> {
        stages
            .iter()
            .map(|stage| stage.part(indexes, || self.graph()))
            .collect()
    }

    /// This shard's parts, and the degrees of every shard's.
    fn with_peers(
        &self,
        stages: &[Stage],
        own: Shard,
        indexes: &Indexes,
    ) -> Result<(Vec<Arc<Part>>, Arc<DegreesByShard>), RequestError> {
        let key = format!(
            "degrees {:?}",
            Vec::from_iter(stages.iter().map(|of| (&of.entry.digest, &of.owners)))
        );
        if let Some(all) = indexes.find(&key) {
            return Ok((self.parts(stages, indexes)?, all));
        }
        if !indexes.may_wait() {
            return Err(IndexError::NotReady.into());
        }
        let wait_for_peers = self.graph().source.start_next_step();
        let (parts, mut all) = (self.parts(stages, indexes)?, wait_for_peers()?);
        all.insert(own.index, degrees_of(&parts));
        PeerError::unless(all.iter().all(|of| of.len() == stages.len()))?;
        Ok((
            parts,
            indexes.get_sized(key, 0, |_| Ok::<_, IndexError>(all))?,
        ))
    }
}

fn degrees_of(parts: &[Arc<Part>]) -> Vec<Degrees> {
    parts.iter().map(|part| part.degrees.clone()).collect()
}
