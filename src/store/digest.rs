//! Checksums of files, and digests of content that partitioning does not change.
//!
//! A digest adds up one hash for each node, of the bytes that the node owns and seeded by its
//! number. A sum can be taken in any order and in any number of pieces.

use std::ops::Range;

use rayon::prelude::*;
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use super::Dtype;
use super::manifest::NodeTypeEntry;
use super::quantization::Codec;

pub fn checksum(bytes: &[u8]) -> String {
    in_hex(xxh3_128(bytes))
}

pub fn in_hex(hash: u128) -> String {
    format!("{hash:032x}")
}

/// Covers the count of nodes and their original ids.
pub fn of_node_type(count: u32, entry: &NodeTypeEntry) -> String {
    let ids = match &entry.original_ids {
        None => entry.first_id.to_string(),
        Some(ids) => {
            let offsets = ids.offsets.as_ref().map_or("", |file| &file.checksum);
            format!("{:?} {} {offsets}", ids.kind, ids.keys.checksum).to_lowercase()
        }
    };
    checksum(format!("nodes {count} {}", ids.trim_end()).as_bytes())
}

/// A node owns its row of a node column, and the rows of its in-edges in an edge column.
pub fn of_column(dtype: Dtype, row_shape: &[u64], sum: u128) -> String {
    let dims: Vec<String> = row_shape.iter().map(u64::to_string).collect();
    checksum(format!("column {dtype} [{}] {sum:032x}", dims.join(",")).as_bytes())
}

/// For a copy of a column of this dtype and shape. The sum is over the copy's own records.
pub fn of_quantized(codec: &Codec, dtype: Dtype, row_shape: &[u64], sum: u128) -> String {
    let levels = codec.levels.as_ref().map_or(&[][..], |of| of.table());
    let (levels, rows) = (
        checksum(bytemuck::cast_slice(levels)),
        of_column(dtype, row_shape, sum),
    );
    checksum(format!("quantized {} {levels} {rows}", codec.quantization).as_bytes())
}

/// A node owns the records of its in-edges.
pub fn of_edge_type(ids: u64, undirected: bool, added_loops: &[Range<u64>], sum: u128) -> String {
    let loops = added_loops.iter().map(|ids| format!(" {ids:?}"));
    let loops: String = loops.collect();
    checksum(format!("edges {ids} {undirected} {sum:032x}{loops}").as_bytes())
}

pub(super) fn sum_over_nodes<'a>(count: u32, owned: impl Fn(u32) -> &'a [u8] + Sync) -> u128 {
    (0..count)
        .into_par_iter()
        .map(|node| xxh3_128_with_seed(owned(node), node.into()))
        .reduce(|| 0, u128::wrapping_add)
}
