//! The gRPC messages of Flight, written and read without a copy of the values in them.
//!
//! The stock path copies a chunk twice, into the IPC body and into tonic's buffer. Here a chunk is
//! laid out first, so that rows are gathered straight into the message and read straight out of it.

use std::ops::Range;

use arrow_ipc::convert::{IpcSchemaEncoder, try_schema_from_flatbuffer_bytes};
use arrow_ipc::{Buffer, FieldNode, MessageHeader, MetadataVersion, RecordBatchArgs};
use arrow_schema::{DataType, Schema};
use bytes::{BufMut, Bytes};
use flatbuffers::{FlatBufferBuilder, UnionWIPOffset, WIPOffset};
use hopfeed_store::Dtype;
use prost::encoding::{WireType, encode_key, encode_varint, encoded_len_varint, key_len};

use crate::{Chunk, Field, Footer, Piece, arrow_type, to_json};

/// gRPC puts a flag and a length before a message.
pub const PREFIX_BYTES: usize = 5;
/// The fields of `FlightData`.
pub const DATA_HEADER: u32 = 2;
pub const APP_METADATA: u32 = 3;
pub const DATA_BODY: u32 = 1000;
const DESCRIPTOR: u32 = 1;

/// pyarrow reads the body where it lies in the message, so this is its buffers' alignment.
const ALIGNMENT: usize = 64;
/// A message starts this far into its buffer, which aligns its values there too.
const LEAD_BYTES: usize = ALIGNMENT - PREFIX_BYTES;
/// The list's validity and offsets, then the values' validity and the values.
const BUFFERS_PER_LIST: usize = 4;
const OFFSETS_BYTES: usize = 2 * size_of::<i32>();
/// Room for the footer's JSON, with three numbers of the longest kind.
const FOOTER_BYTES: usize = 160;

/// The start of a gRPC message whose fields are all bytes. The values of the last field are left
/// for the caller to append, and `last` is its number and length.
pub fn message_head(fields: &[(u32, &[u8])], last: (u32, usize)) -> Vec<u8> {
    let mut head = vec![0; PREFIX_BYTES];
    let lengths = fields
        .iter()
        .map(|&(number, value)| (number, value.len(), value));
    for (number, length, value) in lengths.chain([(last.0, last.1, &[][..])]) {
        encode_key(number, WireType::LengthDelimited, &mut head);
        encode_varint(length as u64, &mut head);
        head.extend_from_slice(value);
    }
    let length = (head.len() - PREFIX_BYTES + last.1) as u32;
    head[1..PREFIX_BYTES].copy_from_slice(&length.to_be_bytes());
    head
}

fn field_bytes(number: u32, length: usize) -> usize {
    key_len(number) + encoded_len_varint(length as u64) + length
}

fn ipc_header(
    mut builder: FlatBufferBuilder,
    (header_type, header): (MessageHeader, WIPOffset<UnionWIPOffset>),
    body_bytes: usize,
) -> Vec<u8> {
    let mut message = arrow_ipc::MessageBuilder::new(&mut builder);
    message.add_version(MetadataVersion::V5);
    message.add_header_type(header_type);
    message.add_header(header);
    message.add_bodyLength(body_bytes as i64);
    let message = message.finish();
    builder.finish(message, None);
    builder.finished_data().to_vec()
}

fn schema_header(schema: &Schema) -> Vec<u8> {
    let mut builder = FlatBufferBuilder::with_capacity(4096);
    let header = IpcSchemaEncoder::new().schema_to_fb_offset(&mut builder, schema);
    ipc_header(builder, (MessageHeader::Schema, header.as_union_value()), 0)
}

/// `lengths` are those of the arrays, depth first. None has nulls.
fn batch_header(lengths: &[usize], buffers: &[Range<usize>], body_bytes: usize) -> Vec<u8> {
    let mut builder = FlatBufferBuilder::with_capacity(16 * (lengths.len() + buffers.len()) + 128);
    let nodes = lengths.iter().map(|&len| FieldNode::new(len as i64, 0));
    let buffers = (buffers.iter()).map(|at| Buffer::new(at.start as i64, at.len() as i64));
    let batch = RecordBatchArgs {
        length: lengths.first().map_or(0, |&rows| rows as i64),
        nodes: Some(builder.create_vector_from_iter(nodes)),
        buffers: Some(builder.create_vector_from_iter(buffers)),
        ..Default::default()
    };
    let header = arrow_ipc::RecordBatch::create(&mut builder, &batch).as_union_value();
    ipc_header(builder, (MessageHeader::RecordBatch, header), body_bytes)
}

/// The message that opens a reply.
pub fn schema_message(schema: &Schema) -> Bytes {
    let header = schema_header(schema);
    [message_head(&[], (DATA_HEADER, header.len())), header]
        .concat()
        .into()
}

/// `None` unless the header is the schema of a reply.
pub fn read_schema(data_header: &[u8]) -> Option<Vec<Field>> {
    let schema = try_schema_from_flatbuffer_bytes(data_header).ok()?;
    (schema.fields().iter().map(|field| Field::from_arrow(field))).collect()
}

/// Where a tensor's values lie in a chunk's body. Arrow's header is believed and not the chunk's
/// JSON, since a Flight proxy may have encoded the batch anew.
pub fn locate_pieces(data_header: &[u8], pieces: &[Piece]) -> Option<Vec<Range<usize>>> {
    let batch = (arrow_ipc::root_as_message(data_header).ok()?).header_as_record_batch()?;
    let buffers = batch.buffers().filter(|_| batch.compression().is_none())?;
    let locate = |piece: &Piece| {
        let index = (piece.tensor as usize + 1) * BUFFERS_PER_LIST - 1;
        let buffer = (index < buffers.len()).then(|| buffers.get(index))?;
        let start = usize::try_from(buffer.offset()).ok()?;
        let bytes = piece.body_bytes as usize;
        (bytes as i64 <= buffer.length()).then_some(start..start + bytes)
    };
    pieces.iter().map(locate).collect()
}

/// A record batch of one row, in which the lists of tensors without a piece are empty.
pub struct ChunkLayout {
    /// The message up to its body, and the lists' offsets.
    head: Vec<u8>,
    /// Those of the pieces, in the buffer.
    places: Vec<Range<usize>>,
    /// The closing brace of the JSON, in the buffer.
    json_end: usize,
    buffer_bytes: usize,
}

impl ChunkLayout {
    /// The pieces ascend by tensor, and get their `body_start` here.
    pub fn new(dtypes: &[Dtype], mut about: Chunk, is_last: bool) -> Self {
        let (mut lengths, mut buffers, mut offsets) = (Vec::new(), Vec::new(), Vec::new());
        let mut body_bytes = dtypes.len() * OFFSETS_BYTES;
        let mut pieces = about.pieces.iter_mut().peekable();
        for (tensor, dtype) in dtypes.iter().enumerate() {
            let mut values = 0..0;
            if let Some(piece) = pieces.next_if(|piece| piece.tensor as usize == tensor) {
                let start = body_bytes.next_multiple_of(ALIGNMENT);
                (piece.body_start, values) =
                    (start as u32, start..start + piece.body_bytes as usize);
                body_bytes = values.end;
            }
            let count = values.len() / dtype.size();
            lengths.extend([1, count]);
            buffers.extend([
                0..0,
                offsets.len()..offsets.len() + OFFSETS_BYTES,
                0..0,
                values,
            ]);
            offsets.put_u64_le((count as u64) << 32);
        }
        let body_bytes = body_bytes.next_multiple_of(OFFSETS_BYTES);
        let (header, mut json) = (
            batch_header(&lengths, &buffers, body_bytes),
            to_json(&about),
        );
        let unpadded = json.len();
        // Spaces after the JSON move the body. A longer length prefix may call for more of them.
        let around = field_bytes(DATA_HEADER, header.len()) + field_bytes(DATA_BODY, body_bytes);
        let body_start = |padded| around - body_bytes + field_bytes(APP_METADATA, padded);
        let least = unpadded + if is_last { FOOTER_BYTES } else { 0 };
        let padded = (least..).find(|&padded| body_start(padded) % ALIGNMENT == 0);
        json.resize(padded.expect("every 64th length fits"), b' ');

        let fields = [(DATA_HEADER, &header[..]), (APP_METADATA, &json)];
        let mut head = message_head(&fields, (DATA_BODY, body_bytes));
        let body = LEAD_BYTES + head.len();
        let json_start = body - (field_bytes(DATA_BODY, body_bytes) - body_bytes) - json.len();
        head.extend(offsets);
        let place = |piece: &Piece| {
            let start = body + piece.body_start as usize;
            start..start + piece.body_bytes as usize
        };
        Self {
            head,
            places: about.pieces.iter().map(place).collect(),
            json_end: json_start + unpadded - 1,
            buffer_bytes: body + body_bytes,
        }
    }

    pub fn buffer_bytes(&self) -> usize {
        self.buffer_bytes
    }

    /// The part of the buffer that is the message.
    pub fn message(&self) -> Range<usize> {
        LEAD_BYTES..self.buffer_bytes
    }

    /// Writes all but the values, and returns the place for each piece's.
    pub fn write<'a>(&self, buffer: &'a mut [u8]) -> Vec<&'a mut [u8]> {
        let (head, mut rest) = buffer[self.message()].split_at_mut(self.head.len());
        head.copy_from_slice(&self.head);
        let (mut at, mut places) = (LEAD_BYTES + head.len(), Vec::new());
        // The gaps are cleared, since the buffer may hold another client's rows.
        for place in &self.places {
            let (gap, values);
            (gap, rest) = rest.split_at_mut(place.start - at);
            (values, rest) = rest.split_at_mut(place.len());
            gap.fill(0);
            places.push(values);
            at = place.end;
        }
        rest.fill(0);
        places
    }

    /// For a chunk that was laid out as the last. The footer is known only after the gathering.
    pub fn write_footer(&self, buffer: &mut [u8], footer: &Footer) {
        let json = [&b",\"footer\":"[..], &to_json(footer), b"}"].concat();
        buffer[self.json_end..][..FOOTER_BYTES][..json.len()].copy_from_slice(&json);
    }
}

/// The parts of a `DoPut`'s messages, for `rows` of `width` values at the nodes `ids`.
pub fn write_messages(
    command: &[u8],
    ids: Bytes,
    rows: Bytes,
    dtype: Dtype,
    width: usize,
) -> Vec<Bytes> {
    const COMMAND_DESCRIPTOR: [u8; 2] = [0x08, 0x02];
    let item = arrow_schema::Field::new_list_field(arrow_type(dtype), true);
    let schema = schema_header(&Schema::new(vec![
        arrow_schema::Field::new("n_id", DataType::Int64, true),
        arrow_schema::Field::new_fixed_size_list("rows", item, width as i32, true),
    ]));
    let key = message_head(&[], (2, command.len()));
    let descriptor = [&COMMAND_DESCRIPTOR, &key[PREFIX_BYTES..], command].concat();
    let opening = message_head(&[(DESCRIPTOR, &descriptor)], (DATA_HEADER, schema.len()));

    let (count, body_bytes) = (ids.len() / size_of::<i64>(), ids.len() + rows.len());
    let buffers = [0..0, 0..ids.len(), 0..0, 0..0, ids.len()..body_bytes];
    let header = batch_header(&[count, count, count * width], &buffers, body_bytes);
    let head = message_head(&[(DATA_HEADER, &header)], (DATA_BODY, body_bytes));
    vec![[opening, schema, head].concat().into(), ids, rows]
}
