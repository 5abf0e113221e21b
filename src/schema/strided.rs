//! Copies between columns and rows. The usual sizes get loops in which a copy is one instruction.

use std::ops::Range;

/// Copies each item of `size` bytes to its place in `rows`, where they lie `width` apart.
pub fn put_column(items: &[u8], size: usize, rows: &mut [u8], width: usize) {
    #[inline(always)]
    fn copy(items: &[u8], size: usize, rows: &mut [u8], width: usize) {
        for (item, row) in items.chunks_exact(size).zip(rows.chunks_mut(width)) {
            row[..size].copy_from_slice(item);
        }
    }
    match size {
        0 => {}
        1 => copy(items, 1, rows, width),
        2 => copy(items, 2, rows, width),
        4 => copy(items, 4, rows, width),
        8 => copy(items, 8, rows, width),
        _ => copy(items, size, rows, width),
    }
}

/// Replaces `items` with the bytes at `place` in each row of `width`.
pub fn take_column(rows: &[u8], width: usize, place: Range<usize>, items: &mut Vec<u8>) {
    #[inline(always)]
    fn copy(rows: &[u8], width: usize, start: usize, size: usize, items: &mut [u8]) {
        for (item, row) in items.chunks_exact_mut(size).zip(rows.chunks_exact(width)) {
            item.copy_from_slice(&row[start..start + size]);
        }
    }
    items.resize(rows.len() / width * place.len(), 0);
    match place.len() {
        0 => {}
        1 => copy(rows, width, place.start, 1, items),
        4 => copy(rows, width, place.start, 4, items),
        8 => copy(rows, width, place.start, 8, items),
        size => copy(rows, width, place.start, size, items),
    }
}
