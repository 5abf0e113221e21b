//! New rows in the store's own form, and the segment that they become.

use std::ops::Range;

use super::segment::{EDGES, ID_KEYS, ID_OFFSETS, ID_ORDER, SegmentWriter, UPDATED, rows_section};
use super::{AppendedEdge, EdgeKey, Segment, StoreReader, find_places};
use crate::ragged::{ListSpan, START_WORDS};
use crate::{Column, EdgeType, IdKind, NodeType, Store, id_hash};

/// It has an entry for each type of its store.
#[derive(Debug, Default)]
pub struct Delta {
    pub nodes: Vec<NewNodes>,
    pub edges: Vec<NewEdges>,
}

#[derive(Clone, Debug, Default)]
pub struct NewNodes {
    /// The keys of the new nodes' ids, one after another, ...
    pub keys: Vec<u8>,
    /// ... and where each ends.
    pub key_ends: Vec<u64>,
    /// The nodes whose rows are replaced. In each column, their rows follow those of the new ones.
    pub updated: Vec<u32>,
    /// One for each column, unless there is no row.
    pub columns: Vec<NewColumn>,
}

/// In order of their ids.
#[derive(Clone, Debug, Default)]
pub struct NewEdges {
    pub keys: Vec<EdgeKey>,
    pub columns: Vec<NewColumn>,
    /// The loops that new nodes were given.
    pub added_loops: Range<u64>,
    /// The ids of earlier added loops, which the input has now listed.
    pub listed_loops: Vec<u64>,
    /// Rows of a foreign key without an edge, ...
    pub num_null: u64,
    pub num_dangling: u64,
    /// ... and earlier ones that an update has given theirs.
    pub num_filled: u64,
}

#[derive(Clone, Debug, Default)]
pub struct NewColumn {
    /// The rows of each of the column's forms. A span's start counts from the first of `values`.
    pub forms: Vec<Vec<u8>>,
    pub values: Vec<u8>,
    /// The classes that the column did not have, in order of their codes.
    pub classes: Vec<String>,
}

impl NewNodes {
    pub fn num_added(&self) -> u32 {
        self.key_ends.len() as u32
    }

    pub fn is_empty(&self) -> bool {
        self.key_ends.is_empty() && self.updated.is_empty()
    }

    pub fn key(&self, row: usize) -> &[u8] {
        let start = row.checked_sub(1).map_or(0, |before| self.key_ends[before]);
        &self.keys[start as usize..self.key_ends[row] as usize]
    }

    pub fn push_key(&mut self, key: &[u8]) {
        self.keys.extend_from_slice(key);
        self.key_ends.push(self.keys.len() as u64);
    }

    /// The first id, if they count up.
    fn first_id(&self, kind: IdKind) -> Option<i64> {
        let ids = self
            .keys
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(i64::from_le_bytes);
        let first = ids.clone().next().filter(|_| kind == IdKind::Int64)?;
        let is_in_turn = |(id, row): (i64, i64)| first.checked_add(row) == Some(id);
        ids.zip(0..).all(is_in_turn).then_some(first)
    }

    fn write(&self, nodes: &NodeType, out: &mut SegmentWriter) {
        let (name, kind) = (&*nodes.name, nodes.original_ids.kind());
        let contents = out.contents(name);
        (contents.added, contents.first_id) = (self.num_added(), self.first_id(kind));
        if contents.first_id.is_none() && contents.added > 0 {
            let mut order = Vec::from_iter(0..self.num_added());
            order.sort_by_cached_key(|&row| {
                (id_hash(self.key(row as usize)), self.key(row as usize))
            });
            out.put(name, ID_KEYS, &self.keys);
            out.put(name, ID_ORDER, &order);
            if !kind.is_fixed() {
                out.put(name, ID_OFFSETS, &[&[0], &self.key_ends[..]].concat());
            }
        }
        out.put(name, UPDATED, &self.updated);
        for (column, new) in nodes.columns.iter().zip(&self.columns) {
            new.write(name, column, out);
        }
    }
}

impl NewEdges {
    /// With `stored_places`, they are those in the store's files, and not among its layers.
    fn write<Reader: StoreReader + ?Sized>(
        &self,
        (edges, reader): (&EdgeType, &Reader),
        stored_places: bool,
        out: &mut SegmentWriter,
    ) -> Result<(), Reader::Error> {
        let place = |place: u64| match stored_places {
            true => edges.adjacency.stored_position(place),
            false => place,
        };
        let places = find_places(reader, edges, &self.keys)?.into_iter();
        let rows = places.zip(&self.keys).zip(0..);
        let mut placed = Vec::from_iter(
            rows.map(|((found, &key), row)| AppendedEdge::new(place(found.place), key, row)),
        );
        placed.sort_unstable();
        out.contents(&edges.name).added = placed.len() as u32;
        out.put(&edges.name, EDGES, &placed);
        for (column, new) in edges.columns.iter().zip(&self.columns) {
            new.write(&edges.name, column, out);
        }
        Ok(())
    }
}

impl NewColumn {
    fn write(&self, owner: &str, column: &std::sync::Arc<Column>, out: &mut SegmentWriter) {
        let Some(values) = &column.values else {
            for (form, rows) in column.forms().zip(&self.forms) {
                out.put(owner, rows_section(&form.name, form.quantization()), rows);
            }
            return;
        };
        let words = self.forms[0].as_chunks().0.iter().copied();
        let mut spans = Vec::from_iter(words.map(u32::from_le_bytes));
        for span in spans.chunks_exact_mut(column.values_per_row()) {
            let start = values.rows.count() + ListSpan(span).start();
            span[..START_WORDS].copy_from_slice(&[start as u32, (start >> 32) as u32]);
        }
        out.put(owner, rows_section(&column.name, None), &spans);
        out.put(owner, rows_section(&values.name, None), &self.values);
    }

    fn bytes(&self) -> usize {
        self.values.len() + self.forms.iter().map(Vec::len).sum::<usize>()
    }
}

impl Delta {
    pub fn is_empty(&self) -> bool {
        let changes_nothing = |of: &NewEdges| of.keys.is_empty() && of.listed_loops.is_empty();
        self.nodes.iter().all(NewNodes::is_empty) && self.edges.iter().all(changes_nothing)
    }

    /// For [`Store::with_segment`].
    pub fn to_layer<Reader: StoreReader + ?Sized>(
        &self,
        store: &Store,
        reader: &Reader,
    ) -> Result<Segment, Reader::Error> {
        self.write(store, reader, false)
    }

    /// For the file of an append, which will be merged with the store's other segments.
    pub fn to_segment(&self, store: &Store) -> Segment {
        let Ok(segment) = self.write(store, &super::LocalReader, true);
        segment
    }

    fn write<Reader: StoreReader + ?Sized>(
        &self,
        store: &Store,
        reader: &Reader,
        stored_places: bool,
    ) -> Result<Segment, Reader::Error> {
        let of_nodes = self.nodes.iter().map(|of| (2 * of.keys.len(), &of.columns));
        let of_edges =
            (self.edges.iter()).map(|of| (size_of::<AppendedEdge>() * of.keys.len(), &of.columns));
        let bytes = (of_nodes.chain(of_edges)).map(|(own, columns)| {
            own + 512 + columns.iter().map(|of| of.bytes() + 128).sum::<usize>()
        });
        let mut out = SegmentWriter::with_capacity(bytes.sum());
        for (nodes, new) in store.node_types.iter().zip(&self.nodes) {
            if !new.is_empty() {
                new.write(nodes, &mut out);
            }
        }
        for (edges, new) in store.edge_types.iter().zip(&self.edges) {
            if !new.keys.is_empty() {
                new.write((edges, reader), stored_places, &mut out)?;
            }
        }
        Ok(out.finish())
    }
}
