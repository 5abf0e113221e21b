//! Checksums of files, and digests of content that partitioning does not change.
//!
//! A digest adds up one hash for each node, of the bytes that the node owns and seeded by its
//! number. A sum can be taken in any order and in any number of pieces.

use std::ops::Range;

use rayon::prelude::*;
use xxhash_rust::xxh3::{Xxh3, xxh3_128, xxh3_128_with_seed};

use super::frame::FrameEntry;
use super::manifest::NodeTypeEntry;
use super::quantization::Codec;
use super::{Dtype, Edge};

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

/// `spans` is the digest of a column with the spans' shape, and the sum over spans and values.
pub fn of_ragged(values: Dtype, spans: &str) -> String {
    checksum(format!("ragged {values} {spans}").as_bytes())
}

/// The same codes mean something else under other names, so the digest of the `rows` is not enough.
pub fn of_frame(rows: &str, frame: &FrameEntry) -> String {
    let features = serde_json::to_string(frame).expect("it has only text keys");
    checksum(format!("frame {rows} {features}").as_bytes())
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

/// A node owns the source and the id of each of its in-edges, whether or not the id is stored.
pub fn of_edge_type(ids: u64, undirected: bool, added_loops: &[Range<u64>], sum: u128) -> String {
    let loops = added_loops.iter().map(|ids| format!(" {ids:?}"));
    let loops: String = loops.collect();
    checksum(format!("edges {ids} {undirected} {sum:032x}{loops}").as_bytes())
}

/// The digest of a type or a column after an append, which adds or replaces these bytes.
///
/// It goes by the earlier digest and not by the content, since a hub's hash would have to be made
/// anew from all its edges.
pub fn after_append(earlier: &str, changes: &[&[u8]]) -> String {
    let changes = Vec::from_iter(changes.iter().map(|bytes| checksum(bytes)));
    checksum(format!("append {earlier} {}", changes.join(" ")).as_bytes())
}

/// Hashes a node's in-edges as records with ids, where the files have none.
pub struct EdgeHasher {
    record_bytes: usize,
    block: Vec<[u32; 3]>,
}

impl EdgeHasher {
    const BLOCK_EDGES: u64 = 256;

    pub fn new(id_dtype: Dtype) -> Self {
        Self {
            record_bytes: 4 + id_dtype.size(),
            block: vec![[0; 3]; Self::BLOCK_EDGES as usize],
        }
    }

    /// `edge_at` is asked for each of the node's positions in turn.
    #[inline(always)]
    pub fn hash<E>(
        &mut self,
        node: u64,
        positions: Range<u64>,
        mut edge_at: impl FnMut(u64) -> Result<Edge, E>,
    ) -> Result<u128, E> {
        // A streaming hasher takes longer to set up than most nodes take to hash.
        if positions.end - positions.start <= Self::BLOCK_EDGES {
            return Ok(xxh3_128_with_seed(self.fill(positions, edge_at)?, node));
        }
        let mut hasher = Xxh3::with_seed(node);
        for first in positions.clone().step_by(Self::BLOCK_EDGES as usize) {
            let block = first..positions.end.min(first + Self::BLOCK_EDGES);
            hasher.update(self.fill(block, &mut edge_at)?);
        }
        Ok(hasher.digest128())
    }

    #[inline(always)]
    fn fill<E>(
        &mut self,
        positions: Range<u64>,
        mut edge_at: impl FnMut(u64) -> Result<Edge, E>,
    ) -> Result<&[u8], E> {
        let (bytes, mut end): (&mut [u8], _) = (bytemuck::cast_slice_mut(&mut self.block), 0);
        for position in positions {
            // The next record overwrites the high word of a narrow id.
            bytes[end..][..12].copy_from_slice(bytemuck::bytes_of(&edge_at(position)?.to_words()));
            end += self.record_bytes;
        }
        Ok(&bytes[..end])
    }
}

pub(super) fn sum_over_nodes<'a>(count: u32, owned: impl Fn(u32) -> &'a [u8] + Sync) -> u128 {
    (0..count)
        .into_par_iter()
        .map(|node| xxh3_128_with_seed(owned(node), node.into()))
        .reduce(|| 0, u128::wrapping_add)
}
