//! Cuts a graph's nodes into communities of about equal size, for the server and `hopfeed cluster`.

use std::io;
use std::sync::Arc;

use hopfeed_partition::{Relation, Resources, heap_bytes, partition};
use hopfeed_store::digest::checksum;
use hopfeed_store::{CLUSTER_COLUMN, Column, Dtype, EdgeType, MAX_NODES, Mapped};

use crate::derive::{EdgeFacts, whole_topology};
use crate::index::{IndexError, Indexes};
use crate::plan::at_most;
use crate::{Graph, RequestError};

/// Parts of some node types, by the edge types between them. Both lists ascend.
pub struct Communities {
    pub count: u64,
    pub node_types: Vec<usize>,
    pub edge_types: Vec<usize>,
}

impl Communities {
    pub fn of_all(graph: &Graph, count: u64) -> Self {
        Self {
            count,
            node_types: (0..graph.node_types.len()).collect(),
            edge_types: (0..graph.edge_types.len()).collect(),
        }
    }

    fn sizes(&self, graph: &Graph) -> Vec<u32> {
        Vec::from_iter(self.node_types.iter().map(|&of| graph.node_types[of].count))
    }

    /// The memory that working them out takes, beside scratch files.
    pub fn bytes(&self, graph: &Graph) -> u64 {
        heap_bytes(
            self.sizes(graph).into_iter().map(u64::from).sum(),
            self.count,
        )
    }

    pub fn check(&self, graph: &Graph) -> Result<(), RequestError> {
        let nodes = self.sizes(graph).into_iter().map(u64::from).sum();
        at_most("nodes", nodes, MAX_NODES, "leave out some node types")?;
        match (1..=nodes.min(i32::MAX as u64)).contains(&self.count) {
            true => Ok(()),
            false => Err(RequestError::invalid(format!(
                "{nodes} nodes cannot be cut into {} parts; ask for 1 to as many as there are nodes",
                self.count
            ))),
        }
    }

    /// An int32 column for each of the node types.
    pub fn columns(
        &self,
        graph: &Graph,
        indexes: &Indexes,
    ) -> Result<Arc<Vec<Arc<Column>>>, RequestError> {
        self.check(graph)?;
        let (sizes, place) = (self.sizes(graph), |of| {
            self.node_types.binary_search(&of).ok()
        });
        let ends = |edges: &EdgeType| place(edges.source).zip(place(edges.target));
        let mut edge_types = self.edge_types.clone();
        edge_types.retain(|&of| ends(&graph.edge_types[of]).is_some());
        let about = Vec::from_iter(
            edge_types
                .iter()
                .map(|&of| &graph.edge_types[of])
                .map(|edges| (&edges.digest, ends(edges))),
        );
        let digest = checksum(format!("{} {sizes:?} {about:?}", self.count).as_bytes());
        let key = format!("communities {digest}");
        if let Some(columns) = indexes.find(&key) {
            return Ok(columns);
        }
        let mut lists = Vec::new();
        for (&edge_type, is_mirrored) in
            edge_types
                .iter()
                .zip(are_mirrored(graph, indexes, &edge_types)?)
        {
            let (edges, weight) = (&graph.edge_types[edge_type], 1 + u32::from(is_mirrored));
            let whole = |reversed| {
                whole_topology(graph, indexes, (edge_type, reversed))
                    .map(|of| (of.0, weight, Some(of.1)))
            };
            lists.push(match edges.adjacency.owners() {
                None => (edges.clone(), weight, None),
                Some(_) => whole(false)?,
            });
            lists.extend((!is_mirrored).then(|| whole(true)).transpose()?);
        }
        let relations = Vec::from_iter(lists.iter().filter_map(|(edges, weight, _)| {
            Some(Relation {
                adjacency: &edges.adjacency,
                ends: ends(edges)?,
                weight: *weight,
            })
        }));
        Ok(indexes.get_large(key, |arena| {
            let working = arena.hold(self.bytes(graph))?;
            let resources = Resources {
                zeros: &|bytes| arena.zeros::<u8>(bytes).map_err(io::Error::other),
                cancelled: arena.abandoned(),
            };
            let parts = partition(&sizes, &relations, self.count as u32, resources)
                .map_err(|cause| cause.downcast().unwrap_or_else(IndexError::Allocation))?;
            drop(working);
            let (mut rest, mut columns) = (&parts[..], Vec::new());
            for (place, &size) in sizes.iter().enumerate() {
                let mut values = arena.zeros::<u32>(size.into())?;
                values.items_mut().copy_from_slice(
                    rest.split_off(..size as usize)
                        .expect("each node has a part"),
                );
                let digest = format!("{digest} {place}");
                columns.push(
                    Column::in_memory(
                        CLUSTER_COLUMN.into(),
                        Dtype::Int32,
                        digest,
                        Mapped::from(values),
                    )
                    .into(),
                );
            }
            Ok::<_, IndexError>(columns)
        })?)
    }
}

/// For each of the types, whether its reverses are among their edges, and so need not be worked out.
fn are_mirrored(
    graph: &Graph,
    indexes: &Indexes,
    edge_types: &[usize],
) -> Result<Vec<bool>, IndexError> {
    let types = Vec::from_iter(edge_types.iter().map(|&of| &graph.edge_types[of]));
    let sums = types.iter().map(|edges| match edges.undirected {
        true => Ok(EdgeFacts::default()),
        false => EdgeFacts::of(graph, indexes, edges, None),
    });
    let sums = sums.collect::<Result<Vec<_>, _>>()?;
    let between = |ends: (usize, usize)| {
        let all = types
            .iter()
            .zip(&sums)
            .filter(|(of, _)| (of.source, of.target) == ends);
        all.map(|of| *of.1).sum::<EdgeFacts>()
    };
    let is_mirrored = |(edges, own): (&&EdgeType, &EdgeFacts)| {
        let (source, target) = (edges.source, edges.target);
        source == target && own.is_symmetric()
            || between((source, target)).along == between((target, source)).against
    };
    Ok(types.iter().zip(&sums).map(is_mirrored).collect())
}
