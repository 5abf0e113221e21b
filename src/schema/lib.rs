//! The spec, and how the values of a table become ids and columns. It opens no file.
//!
//! An Arrow array or cells of text become [`Values`]. [`IdFacts`] and [`ValueFacts`] sum up what they
//! hold, a [`Typing`] follows from those and from the [`spec`], and its [`Conversion`] gives the bytes.
//! Rows that come [`later`] take the same conversions, which the store has remembered.

mod arrow;
mod convert;
mod draw;
mod facts;
mod features;
mod header;
pub mod later;
mod masks;
mod merging;
pub mod spec;
mod strided;
mod text_lists;
mod typing;
mod values;

pub use arrow::{arrow_lists, arrow_values};
pub use convert::{Conversion, NO_NODE, SPLITS, Typed, converted_keys, split_index, split_of_mask};
pub use draw::Draw;
pub use facts::{
    IdFacts, Kind, MAX_CLASS_BYTES, MAX_CLASSES, ValueFacts, boolean, is_null, is_word,
};
pub use features::{
    CALENDAR_PARTS, Encoder, Feature, calendar_parts, category_kind, format_seconds, plain_category,
};
pub use header::Header;
pub use masks::{are_rival_masks, rows_in_both};
pub use merging::{EdgeColumn, MergeRule};
pub use strided::{put_column, take_column};
pub use typing::{NamedColumn, Typing};
pub use values::{Cells, Lists, Misfit, Numbers, Texts, Values};

/// In nanoseconds.
pub const SECOND: i64 = 1_000_000_000;

/// Whether two plain times are dates, of which the later is in a finer unit.
pub fn are_other_units(earlier: f64, later: f64) -> bool {
    // In seconds since 1970, this is 1973.
    const LEAST_DATE: f64 = 1e8;
    earlier >= LEAST_DATE && later >= 100.0 * earlier
}

/// A user's text for a message: escaped, and cut if it is long.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
