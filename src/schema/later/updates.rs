//! A table of nodes may list an edge in each row. An update has to list those edges as they are.

use foldhash::HashMap;
use hopfeed_store::{Delta, Edge, EdgeType, StoreReader};

use super::duplicates::EDGES_PER_READ;
use super::edges::EdgeList;
use super::{Converter, Failure};

impl Converter<'_> {
    pub(super) fn check_repeated<Reader: StoreReader + ?Sized>(
        &self,
        list: &EdgeList,
        delta: &Delta,
        reader: &Reader,
    ) -> Result<(), Failure<Reader::Error>> {
        let of = (list.edge_type, &list.repeated[..]);
        if of.1.is_empty() {
            return Ok(());
        }
        let twins = self.twins(of, self.own_times(of.0, of.1), delta, reader)?;
        let pairs =
            of.1.iter()
                .zip(twins)
                .map(|(&edge, twin)| twin.map(|twin| (edge, twin)).ok_or(edge.row));
        let changed = match pairs.collect::<Result<Vec<_>, _>>() {
            Ok(_) if list.schema.is_some_and(|schema| schema.coalesce) => None,
            Ok(pairs) => self
                .first_change(of.0, &pairs, false, reader)?
                .map(|(row, _)| row),
            Err(row) => Some(row),
        };
        changed.map_or(Ok(()), |row| {
            let name = &self.store.edge_types[of.0].name;
            let problem = format!("an update cannot change the row's edge of {name:?}; keep it as it is, or build again");
            Err(list.table.refuse(row, problem).into())
        })
    }

    /// A row may give no edge only if the store shows that the row before it gave none either.
    pub(super) fn check_edgeless<Reader: StoreReader + ?Sized>(
        &self,
        list: &EdgeList,
        reader: &Reader,
    ) -> Result<(), Failure<Reader::Error>> {
        let Some(&(_, first_row)) = list.edgeless.first() else {
            return Ok(());
        };
        let stored = &self.store.edge_types[list.edge_type];
        let doubtful = match self.edges[list.edge_type]
            .of_nodes
            .and_then(|of| of.own_end)
        {
            // An edge does not remember its row, so only the row's own node can lead to it.
            None => Ok(Some(first_row)),
            Some(0) if !stored.undirected => first_source(stored, &list.edgeless, reader),
            Some(_) => first_target(stored, &list.edgeless, reader),
        };
        doubtful.map_err(Failure::Reading)?.map_or(Ok(()), |row| {
            let name = &stored.name;
            let problem = format!(
                "the row gives no edge of {name:?}, but the stored row may have given one, and an update deletes no edge; keep its ends, or build again"
            );
            Err(list.table.refuse(row, problem).into())
        })
    }
}

/// A loop that the build added is from no row.
fn is_listed(stored: &EdgeType, edge: &Edge) -> bool {
    !stored.added_loops.iter().any(|ids| ids.contains(&edge.id))
}

/// The row of one of these nodes that an edge comes from. It reads all edges, which lie by target.
fn first_source<Reader: StoreReader + ?Sized>(
    stored: &EdgeType,
    nodes: &[(u32, usize)],
    reader: &Reader,
) -> Result<Option<usize>, Reader::Error> {
    let (rows, count) = (
        HashMap::from_iter(nodes.iter().copied()),
        stored.adjacency.num_edges(),
    );
    for first in (0..count).step_by(EDGES_PER_READ) {
        let edges = reader.edges(stored, &Vec::from_iter((first..count).take(EDGES_PER_READ)))?;
        let mut listed = edges.iter().filter(|edge| is_listed(stored, edge));
        if let Some(&row) = listed.find_map(|edge| rows.get(&edge.source)) {
            return Ok(Some(row));
        }
    }
    Ok(None)
}

/// The row of the first of these nodes that an edge goes to.
fn first_target<Reader: StoreReader + ?Sized>(
    stored: &EdgeType,
    nodes: &[(u32, usize)],
    reader: &Reader,
) -> Result<Option<usize>, Reader::Error> {
    let spans = reader.spans(stored, &Vec::from_iter(nodes.iter().map(|of| of.0)))?;
    for (&(_, row), span) in nodes.iter().zip(spans) {
        // A node has at most one added loop, so two edges are enough to tell.
        let edges = reader.edges(
            stored,
            &Vec::from_iter(span.first..span.first + span.degree.min(2)),
        )?;
        if edges.iter().any(|edge| is_listed(stored, edge)) {
            return Ok(Some(row));
        }
    }
    Ok(None)
}
