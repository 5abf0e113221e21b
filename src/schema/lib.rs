//! The spec, and how the values of a table become ids and columns. It opens no file.
//!
//! An Arrow array or cells of text become [`Values`]. [`IdFacts`] and [`ValueFacts`] sum up what they
//! hold, a [`Typing`] follows from those and from the [`spec`], and its [`Conversion`] gives the bytes.

mod arrow;
mod convert;
mod facts;
mod features;
pub mod spec;
mod strided;
mod text_lists;
mod typing;
mod values;

pub use arrow::{arrow_lists, arrow_values};
pub use convert::{Conversion, NO_NODE, SPLITS, Typed, converted_keys, split_index, split_of_mask};
pub use facts::{
    IdFacts, Kind, MAX_CLASS_BYTES, MAX_CLASSES, ValueFacts, boolean, is_null, is_word,
};
pub use features::{
    CALENDAR_PARTS, Feature, calendar_parts, category_kind, format_seconds, plain_category,
};
pub use strided::{put_column, take_column};
pub use typing::{NamedColumn, Typing};
pub use values::{Cells, Lists, Misfit, Numbers, Texts, Values};

/// In nanoseconds.
pub const SECOND: i64 = 1_000_000_000;

/// A user's text for a message: escaped, and cut if it is long.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
