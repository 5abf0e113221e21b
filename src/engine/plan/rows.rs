//! Plans a request for the rows that another shard has referred the client to.

use std::ops::Range;
use std::sync::Arc;

use arrow_buffer::{ArrowNativeType, ScalarBuffer};
use bytemuck::Pod;
use hopfeed_proto as proto;
use hopfeed_store::quantization::Levels;

use super::resolver::Resolver;
use super::{at_most, quantizing, require};
use crate::catalog;
use crate::error::RequestError;
use crate::index::Owner;
use crate::pipeline::{Indices, ListedRows, Output, RowsOf, Selection, Sent};

const MAX_COLUMNS: u64 = 1 << 16;

pub(super) fn plan_rows(
    resolver: &mut Resolver,
    request: &proto::RowsRequest,
) -> Result<(Vec<Output>, Selection), RequestError> {
    let count = request.lists.iter().map(|list| list.columns.len() as u64);
    let remedy = "ask for them in several calls";
    at_most("columns", count.sum(), MAX_COLUMNS, remedy)?;
    let (graph, mut outputs, mut bytes) = (resolver.graph, Vec::new(), 0);
    for list in &request.lists {
        let owner = match list.type_name.contains('/') {
            true => resolver.edges(catalog::edge_type(graph, &list.type_name)?),
            false => resolver.nodes(catalog::node_type(graph, &list.type_name)?),
        };
        let (indices, span) = match owner {
            Owner::Nodes(_) => parse(&list.rows).map(|of| (Indices::Nodes(of.0), of.1))?,
            Owner::Edges(_) => parse(&list.rows).map(|of| (Indices::Positions(of.0), of.1))?,
        };
        require(
            span.end <= owner.num_ids(),
            "`rows` has a row that the type does not",
        )?;
        bytes += list.rows.len() as u64;
        for wanted in &list.columns {
            let column = resolver.stored_column(owner, &wanted.name)?;
            let levels = || {
                let table = numbers(&wanted.levels);
                let fits = wanted.levels.len() == 2 * column.values_per_row() * size_of::<f32>();
                require(fits, "`levels` are two float32 for each feature")?;
                Ok(Arc::new(Levels::from_table(table)))
            };
            let quantization = quantizing::quantization(&wanted.transfer_dtype)?;
            let codec = quantizing::of_rows(&column, quantization, levels)?;
            let own = codec.as_ref().and_then(|of| of.levels.as_ref());
            let is_alike = |own: &Arc<Levels>| wanted.levels == bytemuck::cast_slice(own.table());
            require(
                wanted.levels.is_empty() || own.is_none_or(is_alike),
                "`levels` are not those of the store's copy",
            )?;
            let held = column.rows.held();
            let rows = RowsOf::Listed(ListedRows {
                type_name: owner.name().into(),
                indices: indices.clone(),
                are_held: held.start <= span.start && span.end <= held.end,
            });
            outputs.extend(Sent::new(column, rows, codec).outputs());
        }
    }
    Ok((outputs, Selection::Listed { bytes }))
}

fn numbers<T: Pod>(bytes: &[u8]) -> Vec<T> {
    let numbers = bytes.chunks_exact(size_of::<T>());
    numbers.map(bytemuck::pod_read_unaligned).collect()
}

/// With the range that they lie in.
fn parse<T: ArrowNativeType + Pod + Ord + Into<u64>>(
    bytes: &[u8],
) -> Result<(ScalarBuffer<T>, Range<u64>), RequestError> {
    require(
        bytes.len().is_multiple_of(size_of::<T>()),
        "`rows` ends within a number",
    )?;
    let indices: Vec<T> = numbers(bytes);
    let least = indices
        .iter()
        .copied()
        .reduce(T::min)
        .map_or(u64::MAX, T::into);
    let most = indices.iter().copied().reduce(T::max).map(T::into);
    let end = most.map_or(0, |most: u64| most.saturating_add(1));
    Ok((indices.into(), least..end))
}
