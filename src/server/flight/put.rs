//! Checks the whole stream of a `DoPut` against its table, and turns it into a write.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, RecordBatch};
use arrow_buffer::Buffer;
use arrow_flight::FlightData;
use arrow_ipc::convert::try_schema_from_flatbuffer_bytes;
use arrow_ipc::reader::read_record_batch;
use arrow_schema::{ArrowError, DataType, Schema, SchemaRef};
use futures::TryStreamExt;
use hopfeed_engine::pipeline::{Account, Tables};
use hopfeed_engine::plan::{at_most, require};
use hopfeed_engine::{PlannedWrite, Quoted, RequestError};
use hopfeed_proto::arrow_type;
use hopfeed_store::TableShape;
use tonic::{Status, Streaming};

use super::intake::parsed;
use super::status;

/// A message takes far more memory than an empty one's bytes are counted as.
const MAX_MESSAGES: u64 = 4096;

pub(super) async fn receive(mut stream: Streaming<FlightData>) -> Result<Vec<FlightData>, Status> {
    let mut messages = Vec::new();
    while let Some(message) = stream.try_next().await? {
        messages.push(message);
        let (count, remedy) = (messages.len() as u64, "send larger record batches");
        at_most("messages of a call", count, MAX_MESSAGES, remedy).map_err(status)?;
    }
    Ok(messages)
}

pub(super) fn plan(
    tables: &Tables,
    messages: Vec<FlightData>,
    arrived: Instant,
    account: &Account,
) -> Result<PlannedWrite, RequestError> {
    let descriptor = (messages.first()).and_then(|first| first.flight_descriptor.as_ref());
    let no_descriptor = || RequestError::invalid("a write starts with its descriptor");
    let request = parsed(account, &descriptor.ok_or_else(no_descriptor)?.cmd)?;
    let mut write = PlannedWrite::new(tables, request, arrived)?;
    let mut messages = (messages.into_iter()).filter(|message| !message.data_header.is_empty());
    if let Some(first) = messages.next() {
        let schema = try_schema_from_flatbuffer_bytes(&first.data_header).map_err(undecodable)?;
        check_schema(&schema, write.shape())?;
        let schema = Arc::new(schema);
        for message in messages {
            add(&mut write, &decoded(message, schema.clone())?)?;
        }
    }
    Ok(write)
}

fn undecodable(cause: impl ToString) -> RequestError {
    let cause = cause.to_string();
    RequestError::invalid(format!("the write is no Arrow stream: {cause:.200}"))
}

fn check_schema(schema: &Schema, shape: TableShape) -> Result<(), RequestError> {
    let columns: Vec<_> = (schema.fields().iter())
        .map(|field| (field.name().as_str(), field.data_type()))
        .collect();
    let [
        ("n_id", DataType::Int64),
        ("rows", DataType::FixedSizeList(item, width)),
    ] = columns[..]
    else {
        return Err(RequestError::invalid(
            "a write has the columns `n_id`, of int64, and `rows`, of fixed-size lists",
        ));
    };
    let wanted = arrow_type(shape.dtype);
    let problem = format!(
        "the write's rows are {width} values of {}, and the table's are {} of \"{wanted}\"",
        Quoted::from(item.data_type().to_string().as_str()),
        shape.width
    );
    let is_same = i64::from(*width) == i64::from(shape.width) && *item.data_type() == wanted;
    require(is_same, &problem)
}

fn decoded(message: FlightData, schema: SchemaRef) -> Result<RecordBatch, RequestError> {
    let header = arrow_ipc::root_as_message(&message.data_header).map_err(undecodable)?;
    let no_batch = || ArrowError::IpcError("a message is no record batch".into());
    let batch = (header.header_as_record_batch()).ok_or_else(|| undecodable(no_batch()))?;
    // It could unpack to any size.
    require(batch.compression().is_none(), "a write is not compressed")?;
    let body = Buffer::from(message.data_body.clone());
    let (dictionaries, version) = (HashMap::new(), header.version());
    read_record_batch(&body, batch, schema, &dictionaries, None, &version).map_err(undecodable)
}

fn add(write: &mut PlannedWrite, batch: &RecordBatch) -> Result<(), RequestError> {
    let ids = batch.column(0).as_primitive::<Int64Type>();
    let rows = batch.column(1).as_fixed_size_list();
    let nulls = ids.null_count() + rows.null_count() + rows.values().null_count();
    require(nulls == 0, "a write has no nulls")?;
    let shape = write.shape();
    let values = rows.values().to_data();
    let start = values.offset() * shape.dtype.size();
    let values = values.buffers()[0].slice_with_length(start, ids.len() * shape.row_bytes());
    write.add(ids.values(), values)
}
