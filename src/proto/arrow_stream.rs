//! Reads an Arrow stream that a client has sent, in memory that its size bounds.

use std::panic::catch_unwind;

use arrow_array::RecordBatch;
use arrow_buffer::Buffer;
use arrow_ipc::reader::StreamDecoder;
use bytes::{Buf, Bytes};

const CONTINUATION: u32 = u32::MAX;
/// A boolean takes a bit, and so no array of real values has more than this many for a byte.
const VALUES_PER_BYTE: i64 = 8;
/// An array of nulls takes no bytes at all.
const SPARE_VALUES: i64 = 1 << 16;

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
    (decoded.map_err(|_| no_stream(&"a buffer is out of place"))?)
        .map_err(|cause| no_stream(&cause))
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
