//! The banner and the sizes of a Matrix Market file. Its entries are a table of text.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use hopfeed_schema::quoted;
use serde::{Deserialize, Serialize};

use super::records::Records;
use super::signature::{self, Signature};
use super::text::TextFormat;
use crate::spec::Dialect;
use crate::{BuildError, Result};

pub const VALUE_COLUMN: &str = "value";
pub const COLUMNS: [&str; 3] = ["source", "target", VALUE_COLUMN];
/// The format's own limit.
const MAX_BANNER_BYTES: u64 = 1024;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Matrix {
    /// The rows, which are the sources, and the columns.
    pub shape: [u64; 2],
    pub entries: u64,
    pub has_values: bool,
    pub is_symmetric: bool,
    pub is_real: bool,
}

pub fn read_format(path: &Path) -> Result<TextFormat> {
    let mut banner = Vec::new();
    let mut start = BufReader::new(signature::open(path, 0)?.take(MAX_BANNER_BYTES));
    (start.read_until(b'\n', &mut banner)).map_err(BuildError::reading(path))?;
    let banner = String::from_utf8_lossy(&banner).to_lowercase();
    let words: Vec<&str> = banner.split_whitespace().skip(1).take(4).collect();
    let [
        "matrix",
        "coordinate",
        field @ ("real" | "double" | "integer" | "unsigned-integer" | "pattern"),
        symmetry @ ("general" | "symmetric"),
    ] = words[..]
    else {
        let problem = format!(
            "{} is no graph; save a coordinate matrix that is real, integer or pattern, and \
             general or symmetric",
            quoted(&words.join(" "))
        );
        return Err(BuildError::line(path, 1, problem));
    };

    let mut records = Records::new(path, signature::open(path, 0)?, Dialect::default(), 0, 1);
    let sizes: Option<Vec<u64>> = match records.advance()? {
        true => records.cells().map(|cell| cell.parse().ok()).collect(),
        false => None,
    };
    let Some(&[rows, columns, entries]) = sizes.as_deref() else {
        return Err(records.error("expected the counts of rows, columns and entries"));
    };
    let has_values = field != "pattern";
    // The entries may have another delimiter than the sizes.
    let of_sizes = std::mem::take(&mut records.dialect);
    let dialect = if records.advance()? {
        records.dialect
    } else {
        of_sizes
    };
    Ok(TextFormat {
        dialect: Dialect {
            width: 2 + usize::from(has_values),
            ..dialect
        },
        banner: String::new(),
        header: None,
        matrix: Some(Matrix {
            shape: [rows, columns],
            entries,
            has_values,
            is_symmetric: symmetry == "symmetric",
            is_real: matches!(field, "real" | "double"),
        }),
    })
}

/// `None` for a file of another format.
pub fn matrix_in(path: &Path) -> Result<Option<Matrix>> {
    match signature::format_of(path)? {
        Signature::MatrixMarket => Ok(read_format(path)?.matrix),
        _ => Ok(None),
    }
}
