//! Copies scattered rows into one buffer.

use super::{Mapping, ROWS_PER_BLOCK, Rows, read_scattered};

/// `out` holds exactly one row for each index.
pub fn copy_rows<I: Copy + Into<u64>>(rows: &Rows<impl Mapping>, indices: &[I], out: &mut [u8]) {
    let width = rows.row_bytes();
    assert_eq!(out.len(), indices.len() * width);
    let mut block = Vec::with_capacity(ROWS_PER_BLOCK.min(indices.len()));
    for (indices, out) in rows
        .paged_in(indices)
        .zip(out.chunks_mut(ROWS_PER_BLOCK * width))
    {
        block.clear();
        rows.list_rows(indices, &mut block);
        // With the width a constant, a narrow row is a few moves instead of a call to `memcpy`.
        match width {
            1 => copy_block(1, &block, out),
            2 => copy_block(2, &block, out),
            4 => copy_block(4, &block, out),
            8 => copy_block(8, &block, out),
            12 => copy_block(12, &block, out),
            14 => copy_block(14, &block, out),
            16 => copy_block(16, &block, out),
            32 => copy_block(32, &block, out),
            64 => copy_block(64, &block, out),
            _ => copy_block(width, &block, out),
        }
    }
}

/// The same into a new list, which is not zeroed first.
pub fn collect_rows(rows: &Rows, indices: &[u64]) -> Vec<u8> {
    let mut out = Vec::with_capacity(indices.len() * rows.row_bytes());
    for indices in rows.paged_in(indices) {
        let mut block = Vec::with_capacity(indices.len());
        rows.list_rows(indices, &mut block);
        read_scattered(&block, indices, |row, _| out.extend_from_slice(row));
    }
    out
}

/// Only a row's first cache line is prefetched: asking for the others too measured slower.
#[inline(always)]
fn copy_block(width: usize, block: &[&[u8]], out: &mut [u8]) {
    read_scattered(block, out.chunks_exact_mut(width), |row, target| {
        target.copy_from_slice(&row[..width]);
    });
}
