//! Gives a column's rows as quantized records, whether or not the store has them so.

use std::sync::Arc;

use hopfeed_store::quantization::{Codec, FloatReader, LOOKAHEAD, Quantization, prefetch_row};
use hopfeed_store::{Column, ROWS_PER_BLOCK, id_from_words};

use super::GatherError;
use crate::Graph;

/// Records that are made here are read again while they are in the second-level cache.
const LOCAL_BLOCK_BYTES: usize = 128 << 10;

#[derive(Debug, thiserror::Error)]
#[error("{value} does not fit {problem}")]
pub struct DoesNotFit {
    pub column: String,
    value: String,
    problem: String,
}

impl DoesNotFit {
    /// `index` is a node's number or an edge's position.
    pub fn at(graph: &Graph, column: &Column, index: u64, quantization: Quantization) -> Self {
        let has_it = |of: &[Arc<Column>]| of.iter().any(|own| std::ptr::eq(&**own, column));
        let row = match graph.edge_types.iter().find(|of| has_it(&of.columns)) {
            Some(edges) => match graph.source.id_words(edges, &[index]) {
                Ok(words) => format!("edge {} of {:?}", id_from_words(&words), edges.name),
                Err(_) => format!("an edge of {:?}", edges.name),
            },
            None => match graph.node_types.iter().find(|of| has_it(&of.columns)) {
                Some(nodes) if !graph.is_plain() => format!("node {index} of {:?}", nodes.name),
                _ => format!("node {index}"),
            },
        };
        Self {
            value: format!("a value of {:?} at {row}", column.name),
            ..Self::sum(column, Some(quantization))
        }
    }

    /// For a sum of rows, which is in float32 unless it is quantized.
    pub fn sum(column: &Column, quantization: Option<Quantization>) -> Self {
        Self {
            column: column.name.clone(),
            value: format!("a sum of rows of {:?}", column.name),
            problem: match quantization {
                Some(quantization) => format!("{quantization}; {}", quantization.remedy()),
                None => "float32; scale the column".into(),
            },
        }
    }
}

/// Writes the record of each of a column's rows at its place in `out`. The error is a place.
pub fn quantize_scattered(
    column: &Column,
    (rows, places): (&[&[u8]], impl IntoIterator<Item = usize>),
    codec: &Codec,
    out: &mut [u8],
) -> Result<(), usize> {
    let (mut reader, width) = (FloatReader::of(column), codec.record_bytes());
    for (at, (row, place)) in rows.iter().zip(places).enumerate() {
        (rows.get(at + LOOKAHEAD / 2)).inspect(|later| prefetch_row(later));
        let written = codec.encode_record(reader.read(row), &mut out[place * width..][..width]);
        written.filter(|()| reader.all_fit).ok_or(place)?;
    }
    Ok(())
}

/// For rows that are in the mapped files.
pub(crate) fn quantize_local(
    graph: &Graph,
    column: &Column,
    indices: &[u64],
    codec: &Codec,
    out: &mut [u8],
) -> Result<(), GatherError> {
    let outs = out.chunks_mut(ROWS_PER_BLOCK * codec.record_bytes());
    for (indices, out) in column.rows.paged_in(indices).zip(outs) {
        let rows = Vec::from_iter(indices.iter().map(|&index| column.rows.row(index)));
        quantize_scattered(column, (&rows, 0..), codec, out)
            .map_err(|place| DoesNotFit::at(graph, column, indices[place], codec.quantization))?;
    }
    Ok(())
}

/// Visits the rows at these indices, a block at a time. With a `codec`, the rows are its records,
/// which the column does not have. Otherwise they are as stored, and may not be in any cache yet.
pub(super) fn for_each_block<I: Copy + Into<u64>>(
    graph: &Graph,
    (column, codec): (&Column, Option<&Codec>),
    indices: &[I],
    mut visit: impl FnMut(&[&[u8]]) -> Result<(), GatherError>,
) -> Result<(), GatherError> {
    let (source, stored) = (&*graph.source, &column.rows);
    if codec.is_none() && source.is_local(stored) {
        let mut rows = Vec::with_capacity(indices.len().min(ROWS_PER_BLOCK));
        return stored.paged_in(indices).try_for_each(|indices| {
            rows.clear();
            stored.list_rows(indices, &mut rows);
            visit(&rows)
        });
    }
    let width = codec.map_or(stored.row_bytes(), Codec::record_bytes);
    let count = match source.is_local(stored) && !stored.is_on_disk() {
        true => (LOCAL_BLOCK_BYTES / width).max(1),
        false => source.rows_per_block(width),
    };
    // It is of words, so that rows of any dtype are aligned.
    let mut words = vec![0u64; (count.min(indices.len()) * width).div_ceil(8)];
    for indices in indices.chunks(count) {
        let indices = Vec::from_iter(indices.iter().map(|&index| index.into()));
        let block = &mut bytemuck::cast_slice_mut(&mut words)[..indices.len() * width];
        match codec {
            Some(codec) => source.quantized_rows(graph, column, &indices, codec, block)?,
            None => source.rows(stored, &indices, block)?,
        }
        visit(&Vec::from_iter(block.chunks_exact(width)))?;
    }
    Ok(())
}
