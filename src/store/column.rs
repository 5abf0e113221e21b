//! A typed column of a node type or an edge type.

use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

use super::error::require;
use super::manifest::ColumnEntry;
use super::rows::open_sized;
use super::{Bounds, Dtype, MAX_ROW_BYTES, Rows, StoreError};

/// Node columns are indexed by node number, edge columns by edge position.
#[derive(Debug)]
pub struct Column {
    pub name: String,
    pub dtype: Dtype,
    pub row_shape: Vec<u64>,
    pub digest: String,
    pub rows: Rows,
    split: Option<Mmap>,
}

impl Column {
    pub(super) fn open_all(
        entries: &[ColumnEntry],
        bounds: &Bounds,
        folder: &Path,
    ) -> Result<Vec<Arc<Self>>, StoreError> {
        super::require_names(entries.iter().map(|entry| entry.name.as_str()))?;
        (entries.iter())
            .map(|entry| Self::open(entry, bounds, folder).map(Arc::new))
            .collect()
    }

    fn open(entry: &ColumnEntry, bounds: &Bounds, folder: &Path) -> Result<Self, StoreError> {
        let row_bytes = row_bytes(entry.dtype, &entry.row_shape);
        require(row_bytes <= MAX_ROW_BYTES, || {
            format!("the rows of {:?} are too wide", entry.name)
        })?;
        let split = (entry.split.as_ref())
            .map(|file| open_sized(file, file.bytes / 4, 4, folder))
            .transpose()?;
        Ok(Self {
            name: entry.name.clone(),
            dtype: entry.dtype,
            row_shape: entry.row_shape.clone(),
            digest: entry.digest.clone(),
            rows: Rows::open(&entry.parts, bounds, row_bytes, folder)?,
            split,
        })
    }

    /// For a node column of one boolean a row: the nodes at which it is true, ascending.
    pub fn split(&self) -> Option<&[u32]> {
        self.split.as_deref().map(bytemuck::cast_slice)
    }
}

/// Saturates, so that an absurd shape fails the limit instead of wrapping under it.
pub fn row_bytes(dtype: Dtype, row_shape: &[u64]) -> usize {
    (row_shape.iter()).fold(dtype.size(), |bytes, &dim| {
        bytes.saturating_mul(dim as usize)
    })
}
