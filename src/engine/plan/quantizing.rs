//! Decides what a transfer dtype makes of a column's rows, and of their sums.

use std::sync::Arc;

use hopfeed_store::quantization::{Codec, Levels, Quantization};
use hopfeed_store::{Column, Dtype};

use crate::error::{Quoted, RequestError};

/// `None` for an empty name.
pub(super) fn quantization(name: &str) -> Result<Option<Quantization>, RequestError> {
    let parsed = (!name.is_empty()).then(|| name.parse()).transpose();
    parsed.map_err(|_| {
        let name = Quoted::from(name);
        RequestError::invalid(format!(
            "a transfer dtype is float16, bfloat16, int8 or int4, not {name}"
        ))
    })
}

/// Rows that it would not shorten travel as they are stored. `levels` is asked only if it has to be.
pub(super) fn of_rows(
    column: &Arc<Column>,
    wanted: Option<Quantization>,
    levels: impl FnOnce() -> Result<Arc<Levels>, RequestError>,
) -> Result<Option<Codec>, RequestError> {
    let (Some(wanted), width) = (wanted, column.values_per_row()) else {
        return Ok(None);
    };
    let is_shorter =
        column.dtype.is_float() && wanted.record_bytes(width) < column.rows.row_bytes();
    Ok(
        match (column.stored_as(wanted), Codec::new(wanted, width)) {
            (Some(stored), _) => stored.codec.clone(),
            _ if !is_shorter => column.codec.clone(),
            (None, None) => Some(Codec::int4(levels()?)),
            (None, codec) => codec,
        },
    )
}

/// `summed` is the codec of the rows that are added. Only int4 rows have an int4 sum, since no
/// other sum is sure to fit the levels, and only where a scale can stretch those.
pub(super) fn of_sums(
    column: &Column,
    wanted: Option<Quantization>,
    summed: Option<&Codec>,
) -> Option<Codec> {
    let (wanted, width) = (wanted?, column.values_per_row());
    let of_int4 = summed.filter(|codec| codec.levels.as_ref().is_some_and(|of| of.surround_zero()));
    let codec = Codec::new(wanted, width).or(of_int4.map(Codec::of_sums));
    codec.filter(|codec| codec.record_bytes() < width * Dtype::Float32.size())
}
