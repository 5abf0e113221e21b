//! `DoExchange` is `DoGet` for a request whose new rows come as the call's own record batches.

use arrow_flight::FlightData;
use bytes::BufMut;
use hopfeed_engine::RequestError;
use hopfeed_proto as proto;

/// The request that the first message has as its command.
pub(super) fn command(messages: &[FlightData]) -> Result<bytes::Bytes, RequestError> {
    let descriptor = (messages.first()).and_then(|first| first.flight_descriptor.as_ref());
    let command = descriptor.map(|descriptor| descriptor.cmd.clone());
    command.ok_or_else(|| RequestError::invalid("an exchange starts with a request as its command"))
}

/// Gives the messages to the one table of the request that has no rows of its own.
pub(super) fn fill_in(
    request: &mut proto::Request,
    messages: &[FlightData],
) -> Result<(), RequestError> {
    let mut open = request
        .new_rows
        .iter_mut()
        .filter(|table| table.arrow.is_empty());
    let (Some(table), None) = (open.next(), open.next()) else {
        return Err(RequestError::invalid(
            "the request of an exchange has exactly one of `new_rows` without `arrow`",
        ));
    };
    let mut stream = Vec::new();
    for message in messages.iter().filter(|of| !of.data_header.is_empty()) {
        let (length, padded) = (
            message.data_header.len(),
            message.data_header.len().next_multiple_of(8),
        );
        stream.put_u32_le(u32::MAX);
        stream.put_u32_le(padded as u32);
        stream.put_slice(&message.data_header);
        stream.put_bytes(0, padded - length);
        // A body may lack its last padding.
        let stated =
            arrow_ipc::root_as_message(&message.data_header).map_or(0, |of| of.bodyLength());
        stream.put_slice(&message.data_body);
        stream.put_bytes(
            0,
            (stated as usize)
                .saturating_sub(message.data_body.len())
                .min(64),
        );
    }
    table.arrow = stream.into();
    Ok(())
}
