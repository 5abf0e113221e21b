//! Reads an Arrow stream that a client has sent, in memory that its size bounds.

use std::panic::catch_unwind;

use arrow_array::cast::AsArray;
use arrow_array::{Array, RecordBatch};
use arrow_buffer::Buffer;
use arrow_ipc::reader::StreamDecoder;
use arrow_schema::DataType;
use bytes::{Buf, Bytes};

const CONTINUATION: u32 = u32::MAX;
/// A boolean takes a bit, and so no array of real values has more than this many for a byte.
const VALUES_PER_BYTE: i64 = 8;
/// An array of nulls takes no bytes at all.
const SPARE_VALUES: i64 = 1 << 16;
/// What a short stream may stand for.
const SPARE_BYTES: f64 = 64e6;

/// The error completes a sentence about the stream.
pub fn read_stream(stream: &Bytes) -> Result<Vec<RecordBatch>, String> {
    let no_stream = |cause: &dyn std::fmt::Display| format!("it is no Arrow stream: {cause:.200}");
    check_sizes(stream).ok_or_else(|| no_stream(&"it is cut short, or is a file"))??;
    let decode = || {
        let (mut decoder, mut rest) = (StreamDecoder::new(), Buffer::from(stream.clone()));
        let mut batches = Vec::new();
        while !rest.is_empty() {
            batches.extend(decoder.decode(&mut rest)?);
        }
        decoder.finish().map(|()| batches)
    };
    // The decoder panics at a buffer that lies outside its message.
    let decoded = catch_unwind(std::panic::AssertUnwindSafe(decode));
    let batches: Vec<RecordBatch> = (decoded
        .map_err(|_| no_stream(&"a buffer is out of place"))?)
    .map_err(|cause| no_stream(&cause))?;
    let columns = batches.iter().flat_map(RecordBatch::columns);
    let bytes: f64 = columns.map(|column| spread_bytes(column)).sum();
    if bytes > SPARE_BYTES + 16.0 * stream.len() as f64 {
        let problem = "its dictionaries, views or null lists stand for far more than it holds";
        return Err(format!("{problem}; send fewer rows"));
    }
    Ok(batches)
}

/// About what an array takes once each row has its own text, and each null list its share of values.
fn spread_bytes(array: &dyn Array) -> f64 {
    let of_views = |views: &[u128]| views.iter().map(|&view| f64::from(view as u32)).sum();
    let of_lists = |values: &dyn Array, longest: Option<usize>| {
        let missing = array.null_count() as f64 * longest.unwrap_or(0) as f64;
        spread_bytes(values) * (1.0 + missing / values.len().max(1) as f64)
    };
    match array.data_type() {
        DataType::Dictionary(..) => {
            let values = array.as_any_dictionary().values();
            let longest = match values.data_type() {
                DataType::Utf8 => values.as_string::<i32>().offsets().lengths().max(),
                DataType::LargeUtf8 => values.as_string::<i64>().offsets().lengths().max(),
                other => other.primitive_width(),
            };
            array.len() as f64 * longest.map_or_else(|| spread_bytes(values), |bytes| bytes as f64)
        }
        DataType::Utf8View => of_views(array.as_string_view().views()),
        DataType::BinaryView => of_views(array.as_binary_view().views()),
        DataType::Utf8 => array.as_string::<i32>().values().len() as f64,
        DataType::LargeUtf8 => array.as_string::<i64>().values().len() as f64,
        DataType::Binary => array.as_binary::<i32>().values().len() as f64,
        DataType::LargeBinary => array.as_binary::<i64>().values().len() as f64,
        DataType::FixedSizeBinary(width) => array.len() as f64 * f64::from(*width),
        DataType::List(_) => {
            let lists = array.as_list::<i32>();
            of_lists(lists.values(), lists.offsets().lengths().max())
        }
        DataType::LargeList(_) => {
            let lists = array.as_list::<i64>();
            of_lists(lists.values(), lists.offsets().lengths().max())
        }
        DataType::FixedSizeList(..) => spread_bytes(array.as_fixed_size_list().values()),
        other => array.len() as f64 * other.primitive_width().unwrap_or(1) as f64,
    }
}

/// `None` if it cannot be cut into messages.
fn check_sizes(mut rest: &[u8]) -> Option<Result<(), String>> {
    let most_values = rest.len() as i64 * VALUES_PER_BYTE + SPARE_VALUES;
    while !rest.is_empty() {
        let length = match rest.try_get_u32_le().ok()? {
            CONTINUATION => rest.try_get_u32_le().ok()?,
            length => length,
        };
        if length == 0 {
            break;
        }
        let message = arrow_ipc::root_as_message(rest.split_off(..length as usize)?).ok()?;
        rest.split_off(..usize::try_from(message.bodyLength()).ok()?)?;
        let of_dictionary = message
            .header_as_dictionary_batch()
            .and_then(|of| of.data());
        let Some(batch) = message.header_as_record_batch().or(of_dictionary) else {
            continue;
        };
        if batch.compression().is_some() {
            return Some(Err("it is compressed; send it plain".into()));
        }
        // A buffer that is not aligned is copied, and many could lie on the same bytes.
        let buffers = batch
            .buffers()
            .into_iter()
            .flatten()
            .map(|of| i128::from(of.length()).abs());
        if buffers.sum::<i128>() > message.bodyLength().into() {
            return Some(Err("its buffers overlap".into()));
        }
        let lengths = batch
            .nodes()
            .into_iter()
            .flatten()
            .map(|node| node.length());
        if !lengths
            .chain([batch.length()])
            .all(|length| (0..=most_values).contains(&length))
        {
            return Some(Err("it states more values than it holds".into()));
        }
    }
    Some(Ok(()))
}
