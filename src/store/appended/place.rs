//! Finds where new edges belong among a type's others.

use std::convert::Infallible;

use crate::{Column, Edge, EdgeType, Rows, Span, collect_rows};

/// Reads a store, of which parts may be at other shards.
pub trait StoreReader {
    type Error;

    fn spans(&self, edges: &EdgeType, targets: &[u32]) -> Result<Vec<Span>, Self::Error>;

    fn edges(&self, edges: &EdgeType, positions: &[u64]) -> Result<Vec<Edge>, Self::Error>;

    fn rows(&self, rows: &Rows, indices: &[u64]) -> Result<Vec<u8>, Self::Error>;

    /// For a column of one value a row.
    fn order_keys(&self, column: &Column, indices: &[u64]) -> Result<Vec<u64>, Self::Error> {
        let (rows, dtype) = (self.rows(&column.rows, indices)?, column.dtype);
        let keys = rows
            .chunks_exact(dtype.size())
            .map(|row| dtype.order_key(row));
        Ok(keys.collect())
    }
}

/// For a store whose files are all here.
pub struct LocalReader;

impl StoreReader for LocalReader {
    type Error = Infallible;

    fn spans(&self, edges: &EdgeType, targets: &[u32]) -> Result<Vec<Span>, Infallible> {
        let mut spans = vec![Span::default(); targets.len()];
        edges.adjacency.find_spans(targets, &mut spans);
        Ok(spans)
    }

    fn edges(&self, edges: &EdgeType, positions: &[u64]) -> Result<Vec<Edge>, Infallible> {
        let mut found = Vec::with_capacity(positions.len());
        (edges.adjacency).read_edges(positions, |_, edge| found.push(edge));
        Ok(found)
    }

    fn rows(&self, rows: &Rows, indices: &[u64]) -> Result<Vec<u8>, Infallible> {
        Ok(collect_rows(rows, indices))
    }
}

/// Edges lie in this order, and then by id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EdgeKey {
    pub target: u32,
    /// An order key, or 0 where edges do not lie by time.
    pub time: u64,
    pub source: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Placed {
    /// The position of the first edge with a later key, or where that would be.
    pub place: u64,
    /// The id of the edge just before, if it has the same key.
    pub twin: Option<u64>,
}

/// All searches advance together, so that a shard makes a call for each step and not for each edge.
/// The first step looks at a target's last edge, since most rows are later than all before them.
pub fn find_places<Reader: StoreReader + ?Sized>(
    reader: &Reader,
    edges: &EdgeType,
    keys: &[EdgeKey],
) -> Result<Vec<Placed>, Reader::Error> {
    let (count, end) = (edges.adjacency.num_targets(), edges.adjacency.num_edges());
    let at_end = Placed {
        place: end,
        twin: None,
    };
    let mut placed = vec![at_end; keys.len()];
    let known = Vec::from_iter((0..keys.len()).filter(|&at| keys[at].target < count));
    let targets = Vec::from_iter(known.iter().map(|&at| keys[at].target));
    let mut open = Vec::new();
    for (at, span) in known.into_iter().zip(reader.spans(edges, &targets)?) {
        placed[at].place = span.first;
        open.extend((span.degree > 0).then_some((at, span.first + span.degree)));
    }
    let mut probes = Vec::from_iter(open.iter().map(|&(_, end)| end - 1));
    while !open.is_empty() {
        let found = reader.edges(edges, &probes)?;
        let times = match (&edges.time, &edges.ordered_by) {
            (Some(own), _) => reader.order_keys(own, &probes)?,
            (None, Some(of_sources)) => {
                let sources = Vec::from_iter(found.iter().map(|edge| edge.source.into()));
                reader.order_keys(of_sources, &sources)?
            }
            (None, None) => vec![0; probes.len()],
        };
        for (index, (at, end)) in open.iter_mut().enumerate() {
            let (key, other) = (keys[*at], (times[index], found[index].source));
            if other <= (key.time, key.source) {
                placed[*at] = Placed {
                    place: probes[index] + 1,
                    twin: (other == (key.time, key.source)).then_some(found[index].id),
                };
            } else {
                *end = probes[index];
            }
        }
        open.retain(|&(at, end)| placed[at].place < end);
        probes.clear();
        probes.extend(open.iter().map(|&(at, end)| placed[at].place.midpoint(end)));
    }
    Ok(placed)
}
