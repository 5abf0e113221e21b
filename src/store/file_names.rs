//! The names of a store's data files: a stem that says what a file holds, and digits that tell it
//! from every other file of that stem.

use std::hash::{BuildHasher, RandomState};

const EXTENSION: &str = ".hop";
const DIGITS: usize = 16;

/// The checksum in the name keeps a rebuild from rewriting a published file.
pub fn published_name(stem: &str, checksum: &str) -> String {
    format!("{stem}-{}{EXTENSION}", &checksum[..DIGITS])
}

/// `None` unless it is the name of a data file.
pub fn stem_of(name: &str) -> Option<&str> {
    let (stem, digits) = name.strip_suffix(EXTENSION)?.rsplit_once('-')?;
    (digits.len() == DIGITS && u64::from_str_radix(digits, 16).is_ok()).then_some(stem)
}

/// Differs between processes, also on different machines.
pub fn unique_name() -> String {
    format!("{:016x}", RandomState::new().hash_one(std::process::id()))
}
