//! A typed column of a node type or an edge type.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use memmap2::Mmap;

use super::error::require;
use super::manifest::ColumnEntry;
use super::opening::{Opening, open_sized};
use super::{Allotment, Bounds, Dtype, MAX_ROW_BYTES, Number, Owners, Rows, RowsName, StoreError};

/// Node columns are indexed by node number, edge columns by edge position.
#[derive(Debug)]
pub struct Column {
    pub name: String,
    pub dtype: Dtype,
    pub row_shape: Vec<u64>,
    pub digest: String,
    pub rows: Rows,
    split: Option<Mmap>,
    _allotment: Option<Allotment>,
}

impl Column {
    pub(super) fn open_all(
        entries: &[ColumnEntry],
        (owner, bounds): (&str, &Bounds),
        opening: Opening,
    ) -> Result<Vec<Arc<Self>>, StoreError> {
        super::require_names(entries.iter().map(|entry| entry.name.as_str()))?;
        (entries.iter())
            .map(|entry| Self::open(entry, (owner, bounds), opening).map(Arc::new))
            .collect()
    }

    fn open(
        entry: &ColumnEntry,
        (owner, bounds): (&str, &Bounds),
        opening: Opening,
    ) -> Result<Self, StoreError> {
        let rows_name = RowsName {
            owner: owner.into(),
            column: Some(entry.name.clone()),
        };
        let row_bytes = row_bytes(entry.dtype, &entry.row_shape);
        require(row_bytes <= MAX_ROW_BYTES, || {
            format!("the rows of {:?} are too wide", entry.name)
        })?;
        let split = (entry.split.as_ref())
            .map(|file| open_sized(file, file.bytes / 4, 4, opening.folder))
            .transpose()?;
        Ok(Self {
            name: entry.name.clone(),
            dtype: entry.dtype,
            row_shape: entry.row_shape.clone(),
            digest: entry.digest.clone(),
            rows: Rows::open(&entry.parts, bounds, row_bytes, (opening, rows_name))?,
            split,
            _allotment: None,
        })
    }

    /// A column of one value a row that is no part of a store.
    pub fn in_memory(name: String, dtype: Dtype, digest: String, values: Mmap) -> Self {
        Self {
            name,
            dtype,
            row_shape: Vec::new(),
            digest,
            rows: Rows::whole(values, dtype.size()),
            split: None,
            _allotment: None,
        }
    }

    /// The same, where each shard has only its own values.
    pub fn sharded(
        (name, dtype, digest): (String, Dtype, String),
        own_values: Mmap,
        (owner, owners): (&str, Owners),
    ) -> io::Result<Self> {
        let rows_name = RowsName {
            owner: owner.into(),
            column: Some(name.clone()),
        };
        Ok(Self {
            name,
            dtype,
            row_shape: Vec::new(),
            digest,
            rows: Rows::sharded((own_values, dtype.size()), owners, rows_name)?,
            split: None,
            _allotment: None,
        })
    }

    /// A column of float32 rows of this one's shape, that is no part of a store.
    pub fn reduced(&self, values: Mmap, allotment: Allotment) -> Self {
        let rows = Rows::whole(values, row_bytes(Dtype::Float32, &self.row_shape));
        if allotment.is_paged_out {
            rows.leave_on_disk();
        }
        Self {
            name: self.name.clone(),
            dtype: Dtype::Float32,
            row_shape: self.row_shape.clone(),
            digest: String::new(),
            rows,
            split: None,
            _allotment: Some(allotment),
        }
    }

    pub fn values_per_row(&self) -> usize {
        self.rows.row_bytes() / self.dtype.size()
    }

    /// Whether a row is one value. The methods below take that for granted.
    pub fn is_scalar(&self) -> bool {
        self.values_per_row() == 1
    }

    #[inline(always)]
    pub fn number(&self, row: u64) -> Number {
        self.dtype.read(self.rows.row(row))
    }

    #[inline(always)]
    pub fn order_key(&self, row: u64) -> u64 {
        self.dtype.order_key(self.rows.row(row))
    }

    pub fn count_true(&self, rows: Range<u64>) -> u64 {
        let count = |flags: &[u8]| flags.iter().filter(|&&flag| flag != 0).count() as u64;
        self.rows.runs(rows).map(count).sum()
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
