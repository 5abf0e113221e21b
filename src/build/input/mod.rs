//! Input files of every format as tables, of which any range of rows can be read.

mod arrow_values;
mod block;
mod columnar;
mod convert;
mod facts;
mod fields;
mod files;
mod header;
mod layout;
mod matrix_market;
mod npy;
mod records;
mod row_reader;
mod signature;
mod survey;
mod table;
mod text;

pub use convert::{Conversion, NO_NODE, SPLITS, Typed, split_index};
pub use facts::{IdFacts, Kind, ValueFacts};
pub use files::{Part, SPLIT_COLUMN, in_archive, list};
pub use header::Role;
pub use matrix_market::{VALUE_COLUMN, has_values};
pub use row_reader::{Extract, RowReader};
pub use signature::{Signature, format_of};
pub use survey::survey;
pub use table::Table;
pub use text::read_small_table;

use super::spec::{EdgeLayout, Selection};

const BLANK_ID: &str = "the id is blank; fill it in";

/// What a build wants of one table.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub header: Option<bool>,
    pub header_flag: Option<&'static str>,
    pub layout: Option<EdgeLayout>,
    pub raw_is_bfloat16: bool,
    /// Rows with a blank id are dropped later, not refused.
    pub drops_blanks: bool,
    /// In the order of their default columns, each with the column chosen for it.
    pub ids: Vec<(Role, Option<Selection>)>,
    pub columns: Vec<ColumnRequest>,
}

#[derive(Clone, Debug)]
pub struct ColumnRequest {
    /// By default, all but the ids.
    pub selection: Option<Selection>,
    pub are_labels: bool,
}

impl Request {
    fn selections(&self) -> impl Iterator<Item = &Selection> {
        let of_ids = self.ids.iter().map(|(_, chosen)| chosen);
        (of_ids.chain(self.columns.iter().map(|column| &column.selection))).flatten()
    }
}

fn ascending(fields: impl Iterator<Item = usize>) -> Vec<usize> {
    let distinct: std::collections::BTreeSet<usize> = fields.collect();
    distinct.into_iter().collect()
}

/// Copies each item of `size` bytes to its place in `out`, where they lie `stride` apart.
pub fn interleave(items: &[u8], size: usize, out: &mut [u8], stride: usize) {
    fn of_size<const SIZE: usize>(items: &[u8], out: &mut [u8], stride: usize) {
        for (item, place) in items
            .as_chunks::<SIZE>()
            .0
            .iter()
            .zip(out.chunks_mut(stride))
        {
            place[..SIZE].copy_from_slice(item);
        }
    }
    match size {
        0 => {}
        1 => of_size::<1>(items, out, stride),
        2 => of_size::<2>(items, out, stride),
        4 => of_size::<4>(items, out, stride),
        8 => of_size::<8>(items, out, stride),
        _ => (items.chunks_exact(size).zip(out.chunks_mut(stride)))
            .for_each(|(item, place)| place[..size].copy_from_slice(item)),
    }
}
