//! The first rows of every column of a table of which nothing is known.

use hopfeed_schema::Values;

use super::layout::Layout;
use super::signature::{Signature, common_format};
use super::{Part, Request};
use crate::spec::EmptyRows;
use crate::{BuildError, Result};

/// A column's values and their count, or why it cannot be read.
pub type ColumnSample = Result<(Values, usize)>;

/// A part that cannot be read counts as one with rows, so that its error is shown.
pub fn has_rows(part: &Part) -> bool {
    let is_empty = |(_, sample): &(String, ColumnSample)| matches!(sample, Ok((_, 0)));
    part.source.metadata().is_ok_and(|file| file.len() > 0)
        && !first_rows(std::slice::from_ref(part), 1).is_ok_and(|all| all.iter().all(is_empty))
}

/// By the columns' names. Text is taken to start with a header, and lists may have any length.
pub fn first_rows(parts: &[Part], most: usize) -> Result<Vec<(String, ColumnSample)>> {
    let signature = common_format(parts)?;
    if !matches!(
        signature,
        Signature::Parquet | Signature::Arrow | Signature::Text
    ) {
        return Err(BuildError::file(
            &parts[0].path,
            "its columns have no names",
        ));
    }
    let request = Request {
        header: Some(true),
        empty_rows: Some(EmptyRows::Skipped),
        ..Request::default()
    };
    let mut layout = Layout::read(parts, signature, &request)?;
    let names = [&layout.fields.names[..], &layout.fields.constants].concat();
    let all = Vec::from_iter(0..names.len());
    layout.ragged.clone_from(&all);
    let read = |fields: &[usize]| -> Result<Vec<(Values, usize)>> {
        let read = |part: &Part| layout.open(part, fields, (0, None), most)?.read(most);
        let block = (parts.iter().find_map(|part| read(part).transpose())).transpose()?;
        Ok(match block {
            Some(block) => Vec::from_iter(block.columns.into_iter().map(|of| (of, block.rows))),
            None => Vec::from_iter(fields.iter().map(|_| (Values::Missing, 0))),
        })
    };
    let samples: Vec<ColumnSample> = match read(&all) {
        Ok(samples) => samples.into_iter().map(Ok).collect(),
        Err(error) if signature == Signature::Text => return Err(error),
        // One column of a type that cannot be read need not cost the others.
        Err(_) => (all.iter().map(|&field| Ok(read(&[field])?.remove(0)))).collect(),
    };
    Ok(names.into_iter().zip(samples).collect())
}
