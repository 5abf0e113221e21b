//! The one file of an append: sections of rows, and then a table of them.

use std::collections::BTreeMap;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::quantization::Quantization;
use crate::{Mapped, StoreError};

const ALIGNMENT: usize = 64;

/// The derived order is that of the edges' positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct AppendedEdge {
    /// The position beneath its layer before which it lies.
    pub place: u64,
    pub target: u32,
    unused: u32,
    /// The order key of its time, or 0 where edges do not lie by time.
    pub time: u64,
    pub source: u32,
    /// Among the new edges of its type in its segment, which have their ids in this order.
    pub row: u32,
}

#[allow(unsafe_code)]
// SAFETY: it has only integers, and no padding.
unsafe impl Zeroable for AppendedEdge {}
#[allow(unsafe_code)]
// SAFETY: as above.
unsafe impl Pod for AppendedEdge {}

impl AppendedEdge {
    pub(super) fn new(place: u64, key: super::EdgeKey, row: u32) -> Self {
        Self {
            place,
            target: key.target,
            unused: 0,
            time: key.time,
            source: key.source,
            row,
        }
    }
}

/// What one type has in a segment.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Contents {
    /// New nodes or edges.
    pub added: u32,
    /// Where the new nodes' ids count up from this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_id: Option<i64>,
    pub sections: BTreeMap<String, Range<usize>>,
}

#[derive(Debug)]
pub struct Segment {
    bytes: Mapped,
    types: BTreeMap<String, Contents>,
}

pub(super) const EDGES: &str = "edges";
pub(super) const UPDATED: &str = "updated";
pub(super) const ID_KEYS: &str = "id-keys";
pub(super) const ID_OFFSETS: &str = "id-offsets";
pub(super) const ID_ORDER: &str = "id-order";

/// The section of a column's rows, or of one of its quantized forms.
pub(super) fn rows_section(column: &str, form: Option<Quantization>) -> String {
    match form {
        Some(form) => format!("{form}/{column}"),
        None => ["rows/", column].concat(),
    }
}

impl Segment {
    pub fn parse(bytes: Mapped) -> Result<Self, StoreError> {
        let table = bytes.split_last_chunk().and_then(|(rest, length)| {
            rest.get(rest.len().checked_sub(usize::from_le_bytes(*length))?..)
        });
        let types = serde_json::from_slice(table.unwrap_or_default());
        let types: BTreeMap<String, Contents> = types.map_err(|cause| StoreError::Damaged {
            what: "the file of an append".into(),
            problem: cause.to_string(),
        })?;
        let is_inside = |section: &Range<usize>| {
            section.start.is_multiple_of(ALIGNMENT) && bytes.get(section.clone()).is_some()
        };
        let mut sections = types.values().flat_map(|of| of.sections.values());
        require(sections.all(is_inside), || {
            "a section lies outside the file of its append".into()
        })?;
        Ok(Self { bytes, types })
    }

    pub fn bytes(&self) -> &Mapped {
        &self.bytes
    }

    pub(super) fn contents(&self, owner: &str) -> Option<&Contents> {
        self.types.get(owner)
    }

    /// A section that is left out is empty.
    pub(super) fn section(&self, of: &Contents, name: &str) -> Mapped {
        (self.bytes).slice(of.sections.get(name).cloned().unwrap_or_default())
    }

    /// The same, provided that it has this many items.
    pub(super) fn sized(
        &self,
        (of, name): (&Contents, &str),
        count: u64,
        item_bytes: usize,
    ) -> Result<Mapped, StoreError> {
        let section = self.section(of, name);
        let fits = count.checked_mul(item_bytes as u64) == Some(section.len() as u64);
        require(fits, || {
            format!("an append does not have {count} items of {item_bytes} bytes in {name:?}")
        })?;
        Ok(section)
    }

    /// Those of one type, ascending.
    pub fn edges(&self, edge_type: &str) -> &[AppendedEdge] {
        let section = self
            .contents(edge_type)
            .and_then(|of| of.sections.get(EDGES));
        let bytes = &self.bytes[section.cloned().unwrap_or_default()];
        bytemuck::try_cast_slice(bytes).unwrap_or_default()
    }
}

#[derive(Default)]
pub(super) struct SegmentWriter {
    words: Vec<u64>,
    types: BTreeMap<String, Contents>,
}

impl SegmentWriter {
    pub fn with_capacity(bytes: usize) -> Self {
        Self {
            words: Vec::with_capacity(bytes / 8),
            ..Self::default()
        }
    }

    pub fn contents(&mut self, owner: &str) -> &mut Contents {
        self.types.entry(owner.into()).or_default()
    }

    fn push(&mut self, bytes: &[u8]) -> Range<usize> {
        let start = (8 * self.words.len()).next_multiple_of(ALIGNMENT);
        self.words.resize((start + bytes.len()).div_ceil(8), 0);
        let place = start..start + bytes.len();
        bytemuck::cast_slice_mut(&mut self.words)[place.clone()].copy_from_slice(bytes);
        place
    }

    pub fn put<T: Pod>(&mut self, owner: &str, name: impl Into<String>, items: &[T]) {
        if !items.is_empty() {
            let place = self.push(bytemuck::cast_slice(items));
            self.contents(owner).sections.insert(name.into(), place);
        }
    }

    pub fn finish(mut self) -> Segment {
        let mut table = serde_json::to_vec(&self.types).expect("it has only text keys");
        table.resize(table.len().next_multiple_of(8), b' ');
        self.push(&table);
        self.words.push(table.len() as u64);
        Segment {
            bytes: self.words.into(),
            types: self.types,
        }
    }
}
