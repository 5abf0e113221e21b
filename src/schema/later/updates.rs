//! A table of nodes may list an edge in each row. An update has to list those edges as they are.

use foldhash::HashMap;
use hopfeed_store::{Delta, EdgeType, StoreReader};

use super::duplicates::EDGES_PER_READ;
use super::edges::EdgeList;
use super::{Converter, Failure};

/// A row, and the column that differs if the store has its edge.
type Change<'a> = (usize, Option<&'a str>);

impl Converter<'_> {
    pub(super) fn check_updates<Reader: StoreReader + ?Sized>(
        &self,
        list: &EdgeList,
        delta: &Delta,
        reader: &Reader,
    ) -> Result<(), Failure<Reader::Error>> {
        let rows = list.repeated.iter().map(|of| of.row);
        let Some(first_row) = rows.chain(list.edgeless.iter().map(|of| of.1)).min() else {
            return Ok(());
        };
        let stored = &self.store.edge_types[list.edge_type];
        let name = &stored.name;
        // An edge does not remember its row, so only the row's own node can lead to it.
        let own_end = self.edges[list.edge_type]
            .of_nodes
            .and_then(|of| of.own_end);
        let Some(own_end) = own_end.filter(|_| !stored.undirected) else {
            let problem = format!(
                "this row cannot be updated, since the store cannot tell which edge of {name:?} it gave; replace whole columns with `hopfeed add --overwrite`, or build again with foreign keys"
            );
            return Err(list.table.refuse(first_row, problem).into());
        };
        let lost = match (own_end, self.fed_reverse(list.edge_type, list.schema)) {
            _ if list.edgeless.is_empty() => Ok(None),
            (0, Some(reverse)) => {
                first_target(&self.store.edge_types[reverse], &list.edgeless, reader)
            }
            (0, None) => first_source(stored, &list.edgeless, reader),
            _ => first_target(stored, &list.edgeless, reader),
        };
        let changed = match lost.map_err(Failure::Reading)? {
            Some(row) => Some((row, None)),
            None => self.first_unlike_stored(list, delta, reader)?,
        };
        changed.map_or(Ok(()), |(row, column)| {
            let cause = match column {
                Some(column) => format!("its {column:?} differs; keep that as it is"),
                None => "the stored row gave another or none; keep its ends and its time, with a blank for an end that was dropped".into(),
            };
            let problem = format!("an update cannot change the row's edge of {name:?}, and {cause}, or build again");
            Err(list.table.refuse(row, problem).into())
        })
    }

    /// The first row whose edge the store does not have as it is listed.
    fn first_unlike_stored<Reader: StoreReader + ?Sized>(
        &self,
        list: &EdgeList,
        delta: &Delta,
        reader: &Reader,
    ) -> Result<Option<Change<'_>>, Failure<Reader::Error>> {
        let (of, stored) = (
            (list.edge_type, &list.repeated[..]),
            &self.store.edge_types[list.edge_type],
        );
        if of.1.is_empty() {
            return Ok(None);
        }
        let twins = self.twins(of, self.own_times(of.0, of.1), delta, reader)?;
        let pairs = of.1.iter().zip(twins).map(|(&edge, twin)| {
            let listed = twin.filter(|twin| !stored.is_added_loop(twin.id));
            listed.map(|twin| (edge, twin)).ok_or(edge.row)
        });
        Ok(match pairs.collect::<Result<Vec<_>, _>>() {
            Ok(pairs) => self
                .first_change(of.0, &pairs, false, reader)?
                .map(|(row, column)| (row, Some(column))),
            Err(row) => Some((row, None)),
        })
    }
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
        let mut listed = edges.iter().filter(|edge| !stored.is_added_loop(edge.id));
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
        if edges.iter().any(|edge| !stored.is_added_loop(edge.id)) {
            return Ok(Some(row));
        }
    }
    Ok(None)
}
