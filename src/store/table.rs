//! Rows for the nodes of one type that can be written, each with the time of its last write.

use std::io;

use memmap2::MmapMut;

use super::{Allotment, Dtype, Rows};

#[derive(Debug)]
pub struct Table {
    rows: Rows<MmapMut>,
    stamps: MmapMut,
    _allotment: Allotment,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableShape {
    pub num_rows: u32,
    pub width: u32,
    pub dtype: Dtype,
}

/// When a write was meant to be made, on any clock that starts at 0.
pub type WriteStamp = u64;

impl TableShape {
    pub fn row_bytes(self) -> usize {
        self.width as usize * self.dtype.size()
    }

    pub fn bytes(self) -> u64 {
        u64::from(self.num_rows) * (self.row_bytes() + size_of::<WriteStamp>()) as u64
    }
}

impl Table {
    /// The allotment is of [`TableShape::bytes`].
    pub fn zeros(shape: TableShape, allotment: Allotment) -> io::Result<Self> {
        let zeros = |row_bytes: usize| allotment.zeros(shape.num_rows as u64 * row_bytes as u64);
        let rows = Rows::whole(zeros(shape.row_bytes())?, shape.row_bytes());
        if allotment.is_paged_out {
            rows.leave_on_disk();
        }
        Ok(Self {
            rows,
            stamps: zeros(size_of::<WriteStamp>())?,
            _allotment: allotment,
        })
    }

    pub fn rows(&self) -> &Rows<MmapMut> {
        &self.rows
    }

    /// `rows` has one for each of `nodes`. Returns how many were left alone for a newer write.
    pub fn write(&mut self, stamp: WriteStamp, nodes: &[u32], rows: &[u8]) -> u64 {
        let (width, mut outdated) = (self.rows.row_bytes(), 0);
        assert_eq!(rows.len(), nodes.len() * width);
        // Part of a page is written only once the rest of it has been read.
        self.rows.paged_in(nodes).for_each(drop);
        let stamps: &mut [WriteStamp] = bytemuck::cast_slice_mut(&mut self.stamps);
        for (&node, row) in nodes.iter().zip(rows.chunks_exact(width)) {
            if stamps[node as usize] > stamp {
                outdated += 1;
            } else {
                stamps[node as usize] = stamp;
                self.rows.row_mut(node.into()).copy_from_slice(row);
            }
        }
        outdated
    }
}
