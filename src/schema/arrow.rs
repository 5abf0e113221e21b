//! Turns an Arrow array into [`Values`].

use arrow_array::cast::AsArray;
use arrow_array::types::{Float64Type, Int64Type};
use arrow_array::{Array, ArrayRef};
use arrow_buffer::{Buffer, NullBuffer};
use arrow_cast::{CastOptions, cast_with_options};
use arrow_schema::{DataType, Field, TimeUnit};
use hopfeed_store::Dtype;

use super::facts::FAR_TIME;
use super::values::{Cells, Lists, Misfit, Numbers, Texts, Values};

const NANOSECONDS_A_DAY: i64 = 86_400_000_000_000;

pub fn arrow_values(array: &ArrayRef) -> Result<Values, Misfit> {
    use DataType as Arrow;
    let fixed = |dtype: Dtype| {
        let data = array.to_data();
        let (start, length) = (data.offset() * dtype.size(), data.len() * dtype.size());
        scalars(
            array,
            dtype,
            data.buffers()[0].slice_with_length(start, length),
        )
    };
    Ok(Values::Numbers(match array.data_type() {
        Arrow::Null => return Ok(Values::Missing),
        Arrow::Int8 => fixed(Dtype::Int8),
        Arrow::Int16 => fixed(Dtype::Int16),
        Arrow::Int32 => fixed(Dtype::Int32),
        Arrow::Int64 => fixed(Dtype::Int64),
        Arrow::UInt8 => fixed(Dtype::Uint8),
        Arrow::UInt16 => fixed(Dtype::Uint16),
        Arrow::UInt32 => fixed(Dtype::Uint32),
        Arrow::UInt64 => fixed(Dtype::Uint64),
        Arrow::Float16 => fixed(Dtype::Float16),
        Arrow::Float32 => fixed(Dtype::Float32),
        Arrow::Float64 => fixed(Dtype::Float64),
        Arrow::Boolean => {
            let bytes = array.as_boolean().values().iter().map(u8::from);
            scalars(array, Dtype::Bool, Buffer::from_vec(bytes.collect()))
        }
        Arrow::Date32 => timestamps(array, NANOSECONDS_A_DAY)?,
        Arrow::Timestamp(TimeUnit::Second, _) => timestamps(array, 1_000_000_000)?,
        Arrow::Timestamp(TimeUnit::Millisecond, _) | Arrow::Date64 => timestamps(array, 1_000_000)?,
        Arrow::Timestamp(TimeUnit::Microsecond, _) => timestamps(array, 1_000)?,
        Arrow::Timestamp(TimeUnit::Nanosecond, _) => timestamps(array, 1)?,
        // Databases export integer keys so, and a float would round them.
        Arrow::Decimal32(_, 0)
        | Arrow::Decimal64(_, 0)
        | Arrow::Decimal128(_, 0)
        | Arrow::Decimal256(_, 0) => return arrow_values(&cast(array, &Arrow::Int64)?),
        decimal if decimal.is_numeric() => {
            let floats = cast(array, &Arrow::Float64)?;
            let bytes = floats.as_primitive::<Float64Type>().values().inner();
            scalars(array, Dtype::Float64, bytes.clone())
        }
        Arrow::Dictionary(_, inner) => return arrow_values(&cast(array, inner)?),
        Arrow::Utf8 | Arrow::LargeUtf8 | Arrow::Utf8View => return text(array),
        Arrow::Binary | Arrow::LargeBinary | Arrow::BinaryView | Arrow::FixedSizeBinary(_) => {
            return binary(array);
        }
        Arrow::List(item) | Arrow::LargeList(item) | Arrow::FixedSizeList(item, _) => {
            return list(array, item);
        }
        Arrow::Struct(_) => {
            return Err(misfit(
                0,
                "is a struct; write its numbers as a list, in Spark with vector_to_array",
            ));
        }
        other => {
            return Err(misfit(
                0,
                format!("is of type {other}; write numbers, text, or lists of numbers"),
            ));
        }
    }))
}

/// The same, but lists may have any length.
pub fn arrow_lists(array: &ArrayRef) -> Result<Values, Misfit> {
    let (DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _)) =
        array.data_type()
    else {
        return arrow_values(array);
    };
    let item = item.as_ref().clone().with_nullable(true);
    let lists = cast(array, &DataType::LargeList(item.into()))?;
    let (lists, first) = (lists.as_list::<i64>(), lists.as_list::<i64>().offsets()[0]);
    let offsets = Vec::from_iter(lists.offsets().iter().map(|at| (at - first) as usize));
    let items = (lists.values()).slice(first as usize, offsets[lists.len()]);
    let items = arrow_values(&items).map_err(|inner| Misfit {
        row: offsets[1..].partition_point(|&end| end <= inner.row),
        ..inner
    })?;
    Ok(Values::Lists(Lists {
        items: items.into(),
        offsets,
        nulls: lists.nulls().cloned(),
    }))
}

fn misfit(row: usize, problem: impl Into<String>) -> Misfit {
    Misfit {
        row,
        problem: problem.into(),
    }
}

fn cast(array: &ArrayRef, to: &DataType) -> Result<ArrayRef, Misfit> {
    let options = CastOptions {
        safe: false,
        ..CastOptions::default()
    };
    cast_with_options(array, to, &options)
        .map_err(|cause| misfit(0, format!("cannot be read as {to} from here on: {cause}")))
}

fn scalars(array: &ArrayRef, dtype: Dtype, bytes: Buffer) -> Numbers {
    Numbers {
        dtype,
        row_shape: Vec::new(),
        bytes,
        nulls: array
            .nulls()
            .filter(|nulls| nulls.null_count() > 0)
            .cloned(),
        is_timestamp: false,
        is_zoned: false,
    }
}

fn timestamps(array: &ArrayRef, nanoseconds: i64) -> Result<Numbers, Misfit> {
    let ticks = cast(array, &DataType::Int64)?;
    let scaled = |(row, ticks): (usize, Option<i64>)| {
        (ticks.unwrap_or(0).checked_mul(nanoseconds))
            .ok_or_else(|| misfit(row, format!("has a time that {FAR_TIME}")))
    };
    let values = ticks.as_primitive::<Int64Type>().iter().enumerate();
    let values: Vec<i64> = values.map(scaled).collect::<Result<_, _>>()?;
    Ok(Numbers {
        is_timestamp: true,
        is_zoned: matches!(array.data_type(), DataType::Timestamp(_, Some(zone)) if !["UTC", "Etc/UTC", "+00:00"].contains(&&**zone)),
        ..scalars(array, Dtype::Int64, Buffer::from_vec(values))
    })
}

fn text(array: &ArrayRef) -> Result<Values, Misfit> {
    let mut cells = Cells::default();
    (cast(array, &DataType::Utf8View)?.as_string_view().iter())
        .for_each(|cell| cells.push(cell.unwrap_or_default()));
    Ok(Values::Text(Texts::typed(cells, array.logical_nulls())))
}

/// Old writers leave text unmarked. Other bytes are spelled as PostgreSQL spells them in a CSV.
fn binary(array: &ArrayRef) -> Result<Values, Misfit> {
    let is_uuid = array.data_type() == &DataType::FixedSizeBinary(16);
    let is_text = |text: &&str| !text.starts_with("\\x") && !text.contains(char::is_control);
    let mut cells = Cells::default();
    for bytes in cast(array, &DataType::LargeBinary)?.as_binary::<i64>() {
        let bytes = bytes.unwrap_or_default();
        if let Some(text) = (str::from_utf8(bytes).ok()).filter(|text| !is_uuid && is_text(text)) {
            cells.push(text);
            continue;
        }
        let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
        let mut hex = String::from_iter(digits.filter_map(|at| char::from_digit(at.into(), 16)));
        match bytes.len() {
            0 => {}
            16 => [8, 13, 18, 23]
                .into_iter()
                .for_each(|at| hex.insert(at, '-')),
            _ => hex.insert_str(0, "\\x"),
        }
        cells.push(&hex);
    }
    Ok(Values::Text(Texts::typed(cells, array.logical_nulls())))
}

fn list(array: &ArrayRef, item: &Field) -> Result<Values, Misfit> {
    let length = |row: usize| match array.data_type() {
        DataType::List(_) => array.as_list::<i32>().value_length(row) as usize,
        DataType::LargeList(_) => array.as_list::<i64>().value_length(row) as usize,
        _ => array.as_fixed_size_list().value_length() as usize,
    };
    let mut present = (0..array.len()).filter(|&row| array.is_valid(row));
    let Some(width) = present.next().map(length) else {
        return Ok(Values::Missing);
    };
    if let Some(row) = present.find(|&row| length(row) != width) {
        let found = length(row);
        let problem = format!(
            "has {found} values here and {width} above; give every row as many, or make it a \
             sequence_numerical in `stypes`"
        );
        return Err(misfit(row, problem));
    }
    // The cast gives a null row its share of values.
    let item = item.clone().with_nullable(true);
    let fixed = cast(array, &DataType::FixedSizeList(item.into(), width as i32))?;
    let of_row = |inner: Misfit| misfit(inner.row / width.max(1), inner.problem);
    match arrow_values(fixed.as_fixed_size_list().values()).map_err(of_row)? {
        Values::Numbers(mut numbers) => {
            numbers.row_shape.insert(0, width as u64);
            let null_rows = (array.nulls().filter(|nulls| nulls.null_count() > 0))
                .map(|nulls| nulls.expand(numbers.width()));
            numbers.nulls = NullBuffer::union(numbers.nulls.as_ref(), null_rows.as_ref());
            Ok(Values::Numbers(numbers))
        }
        Values::Missing => Ok(Values::Missing),
        Values::Text(_) | Values::Lists(_) => Err(misfit(
            0,
            "is a list of text; write lists of numbers, or make it multicategorical in `stypes`",
        )),
    }
}
