//! A typed column of a node type or an edge type.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use memmap2::Mmap;

use super::error::require;
use super::manifest::{ColumnEntry, QuantizedEntry};
use super::opening::{Opening, open_sized};
use super::quantization::{Codec, Levels, Quantization};
use super::ragged::START_WORDS;
use super::{
    Allotment, Bounds, Dtype, MAX_ROW_BYTES, Mapped, Number, Owners, Rows, RowsName, StoreError,
};

/// What follows a ragged column's name in that of its values.
pub const VALUES_SUFFIX: &str = "/values";

/// Node columns are indexed by node number, edge columns by edge position.
#[derive(Clone, Debug)]
pub struct Column {
    pub name: String,
    /// With `codec`, the dtype of the rows before they were quantized.
    pub dtype: Dtype,
    pub row_shape: Vec<u64>,
    pub digest: String,
    pub rows: Rows,
    /// Where `rows` are quantized records: in a copy, and in a column that is kept only so.
    pub codec: Option<Codec>,
    pub copies: Vec<Arc<Column>>,
    /// Where the column is [ragged](super::ragged).
    pub values: Option<Arc<Column>>,
    /// Where a request's own rows lie over the column: what it is without them.
    pub beneath: Option<Arc<Column>>,
    split: Option<Split>,
    _allotment: Option<Arc<Allotment>>,
}

/// The ascending `u32` numbers of a column's true rows.
#[derive(Debug)]
struct Split {
    stored: Mapped,
    /// With the column's layers, once it is asked for.
    merged: OnceLock<Vec<u32>>,
}

/// A column is cloned to be given another layer.
impl Clone for Split {
    fn clone(&self) -> Self {
        Self::from(self.stored.clone())
    }
}

impl From<Mapped> for Split {
    fn from(stored: Mapped) -> Self {
        let merged = OnceLock::new();
        Self { stored, merged }
    }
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
        let row_bytes = row_bytes(entry.dtype, &entry.row_shape);
        require(row_bytes <= MAX_ROW_BYTES, || {
            format!("the rows of {:?} are too wide", entry.name)
        })?;
        let rows = |parts, row_bytes, copy| {
            let name = RowsName {
                owner: owner.into(),
                column: Some(entry.name.clone()),
                copy,
            };
            Rows::open(parts, bounds, row_bytes, (opening, name))
        };
        let column = |digest: &String, rows| Self {
            row_shape: entry.row_shape.clone(),
            ..Self::of_rows(entry.name.clone(), entry.dtype, digest.clone(), rows)
        };
        let mut copies = Vec::new();
        for copy in &entry.quantized {
            let codec = codec_of(copy, entry, opening)?;
            let rows = rows(&copy.parts, codec.record_bytes(), Some(copy.dtype))?;
            copies.push(Self {
                codec: Some(codec),
                ..column(&copy.digest, rows)
            });
        }
        if let Some(only) = copies.pop_if(|_| entry.is_only_quantized()) {
            return require(only.digest == entry.digest, || {
                format!("{:?} does not have the digest of its rows", entry.name)
            })
            .map(|()| only);
        }
        let split = (entry.split.as_ref())
            .map(|file| open_sized(file, file.bytes / 4, 4, opening.folder).map(Split::from))
            .transpose()?;
        Ok(Self {
            copies: copies.into_iter().map(Arc::new).collect(),
            values: Self::open_values(entry, (owner, bounds), opening)?.map(Arc::new),
            split,
            ..column(&entry.digest, rows(&entry.parts, row_bytes, None)?)
        })
    }

    fn open_values(
        entry: &ColumnEntry,
        (owner, nodes): (&str, &Bounds),
        opening: Opening,
    ) -> Result<Option<Self>, StoreError> {
        let Some(values) = &entry.values else {
            return Ok(None);
        };
        let has_spans = entry.dtype == Dtype::Uint32
            && matches!(entry.row_shape[..], [words] if words > START_WORDS as u64);
        require(has_spans && !owner.contains('/'), || {
            format!("{:?} cannot be ragged", entry.name)
        })?;
        let bounds = Bounds::new(&values.bounds, nodes.sizes().len())?;
        let name = format!("{}{VALUES_SUFFIX}", entry.name);
        let rows_name = RowsName {
            owner: owner.into(),
            column: Some(name.clone()),
            copy: None,
        };
        let size = values.dtype.size();
        let rows = Rows::open(&values.parts, &bounds, size, (opening, rows_name))?;
        Ok(Some(Self::of_rows(name, values.dtype, String::new(), rows)))
    }

    /// It has one value a row.
    fn of_rows(name: String, dtype: Dtype, digest: String, rows: Rows) -> Self {
        Self {
            name,
            dtype,
            row_shape: Vec::new(),
            digest,
            rows,
            codec: None,
            copies: Vec::new(),
            values: None,
            beneath: None,
            split: None,
            _allotment: None,
        }
    }

    /// A column of one value a row that is no part of a store.
    pub fn in_memory(
        name: String,
        dtype: Dtype,
        digest: String,
        values: impl Into<Mapped>,
    ) -> Self {
        Self::of_rows(
            name,
            dtype,
            digest,
            Rows::whole(values.into(), dtype.size()),
        )
    }

    /// The rows that a request has laid over it.
    pub fn own_rows(&self) -> impl Iterator<Item = &[u8]> {
        let own = self.rows.layers().last().filter(|_| self.beneath.is_some());
        own.into_iter().flat_map(|layer| layer.added_rows())
    }

    /// This column, with `whole` in place of the one beneath it.
    pub fn laid_over(&self, whole: &Arc<Self>) -> Self {
        let mut rows = whole.rows.clone();
        let own = self.rows.layers().last().expect("it lies over another");
        rows.lay(own.clone(), None);
        Self {
            beneath: Some(whole.clone()),
            ..Self::of_rows(self.name.clone(), self.dtype, self.digest.clone(), rows)
        }
    }

    /// The same, where each shard has only its own values.
    pub fn sharded(
        (name, dtype, digest): (String, Dtype, String),
        own_values: Mmap,
        (owner, owners): (&str, Owners),
    ) -> Self {
        let rows_name = RowsName {
            owner: owner.into(),
            column: Some(name.clone()),
            copy: None,
        };
        let rows = Rows::sharded((own_values.into(), dtype.size()), owners, rows_name);
        Self::of_rows(name, dtype, digest, rows)
    }

    /// A column of a derived edge type, with the rows that are here.
    pub(super) fn derived(
        entry: &ColumnEntry,
        (values, codec): (Mapped, Option<Codec>),
        (owner, owners): (&str, Option<&Owners>),
    ) -> Self {
        let name = RowsName {
            owner: owner.into(),
            column: Some(entry.name.clone()),
            copy: None,
        };
        let unquantized = row_bytes(entry.dtype, &entry.row_shape);
        let width = codec.as_ref().map_or(unquantized, Codec::record_bytes);
        let rows = Rows::in_memory((values, width), owners, name);
        Self {
            row_shape: entry.row_shape.clone(),
            codec,
            ..Self::of_rows(entry.name.clone(), entry.dtype, entry.digest.clone(), rows)
        }
    }

    /// A column of float32 rows of this one's shape, that is no part of a store.
    pub fn reduced(&self, values: Mmap, allotment: Allotment) -> Self {
        let rows = Rows::whole(values.into(), row_bytes(Dtype::Float32, &self.row_shape));
        if allotment.is_paged_out {
            rows.leave_on_disk();
        }
        Self {
            row_shape: self.row_shape.clone(),
            _allotment: Some(allotment.into()),
            ..Self::of_rows(self.name.clone(), Dtype::Float32, String::new(), rows)
        }
    }

    /// The column, and then its copies.
    pub fn forms(self: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        [self].into_iter().chain(&self.copies)
    }

    /// That of its forms whose rows are quantized so.
    pub fn stored_as(self: &Arc<Self>, quantization: Quantization) -> Option<&Arc<Self>> {
        (self.forms()).find(|form| form.quantization() == Some(quantization))
    }

    pub fn quantization(&self) -> Option<Quantization> {
        self.codec.as_ref().map(|codec| codec.quantization)
    }

    #[inline(always)]
    pub fn values_per_row(&self) -> usize {
        match &self.codec {
            Some(codec) => codec.width,
            None => self.rows.row_bytes() / self.dtype.size(),
        }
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
        let Split { stored, merged } = self.split.as_ref()?;
        let stored: &[u32] = bytemuck::cast_slice(stored);
        let [lowest, others @ ..] = self.rows.layers() else {
            return Some(stored);
        };
        let merge = || (others.iter()).fold(lowest.true_rows(stored), |all, of| of.true_rows(&all));
        Some(merged.get_or_init(merge))
    }

    pub fn is_split(&self) -> bool {
        self.split.is_some()
    }
}

fn codec_of(
    copy: &QuantizedEntry,
    column: &ColumnEntry,
    opening: Opening,
) -> Result<Codec, StoreError> {
    let width = row_bytes(Dtype::Uint8, &column.row_shape);
    let codec = match (Codec::new(copy.dtype, width), &copy.levels) {
        (None, Some(levels)) => {
            let table = open_sized(levels, 2 * width as u64, size_of::<f32>(), opening.folder)?;
            let levels = Levels::from_table(bytemuck::cast_slice(&table).to_vec());
            Some(Codec::int4(levels.into()))
        }
        (codec, _) => codec,
    };
    (codec.filter(|_| width > 1 && column.dtype.is_float())).ok_or_else(|| {
        StoreError::BadManifest {
            problem: format!("{:?} cannot have its copy in {}", column.name, copy.dtype),
        }
    })
}

/// Saturates, so that an absurd shape fails the limit instead of wrapping under it.
pub fn row_bytes(dtype: Dtype, row_shape: &[u64]) -> usize {
    (row_shape.iter()).fold(dtype.size(), |bytes, &dim| {
        bytes.saturating_mul(dim as usize)
    })
}
