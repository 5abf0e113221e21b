//! Copies scattered rows into one buffer, with the next rows' cache lines already on their way.

use crate::store::{Rows, prefetch};

const CACHE_LINE: usize = 64;
/// Cache lines requested ahead of the copy.
const LINES_AHEAD: usize = 64;
/// Past this much of a row, the hardware's own prefetcher has caught on.
const MOST_LINES_PER_ROW: usize = 16;

/// `out` holds exactly one row for each index.
pub fn copy_rows<I: Copy + Into<u64>>(rows: &Rows, indices: &[I], out: &mut [u8]) {
    // With the width a constant, a narrow row is one move instead of a call to `memcpy`.
    match rows.row_bytes() {
        1 => copy_rows_of(1, rows, indices, out),
        2 => copy_rows_of(2, rows, indices, out),
        4 => copy_rows_of(4, rows, indices, out),
        8 => copy_rows_of(8, rows, indices, out),
        width => copy_rows_of(width, rows, indices, out),
    }
}

#[inline(always)]
fn copy_rows_of<I: Copy + Into<u64>>(width: usize, rows: &Rows, indices: &[I], out: &mut [u8]) {
    assert_eq!(out.len(), indices.len() * width);
    let lines = width.div_ceil(CACHE_LINE).min(MOST_LINES_PER_ROW);
    let ahead = LINES_AHEAD / (lines + 1);
    for (at, (target, &index)) in out.chunks_exact_mut(width).zip(indices).enumerate() {
        if let Some(&later) = indices.get(at + ahead) {
            let row = rows.row(later.into()).as_ptr();
            for line in 0..lines {
                prefetch(row.wrapping_add(line * CACHE_LINE));
            }
            // A wide row seldom starts on a line, so it reaches into one more.
            if width > 8 {
                prefetch(row.wrapping_add(width - 1));
            }
        }
        target.copy_from_slice(&rows.row(index.into())[..width]);
    }
}
