//! Reads Parquet and Arrow IPC files, whose columns are found by name in each.

use std::fmt::Display;
use std::fs::File;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use arrow_array::RecordBatch;
use arrow_buffer::Buffer;
use arrow_data::ArrayData;
use arrow_ipc::reader::{FileDecoder, StreamDecoder, read_footer_length};
use arrow_schema::{ArrowError, DataType, FieldRef, Fields, Schema, SchemaRef, TimeUnit};
use bytes::Bytes;
use hopfeed_schema::{arrow_lists, arrow_values, quoted};
use hopfeed_store::map_file;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::basic::Type as PhysicalType;
use parquet::schema::types::TypePtr;

use super::block::{Block, BlockReader};
use super::files::Part;
use crate::{BuildError, Result};

/// Writers cut pages and dictionaries at 1 MiB. A reader holds both, and a compressed page.
const PARQUET_COLUMN_BYTES: i64 = 3 << 20;
const IPC_MAGIC: &[u8] = b"ARROW1";
const IPC_TRAILER_BYTES: usize = 10;
const IPC_END_OF_STREAM: &[u8] = b"\xff\xff\xff\xff\0\0\0\0";

type Batches = Box<dyn Iterator<Item = std::result::Result<RecordBatch, ArrowError>>>;
type Unreadable = Box<dyn std::error::Error>;

pub struct ColumnarReader {
    path: PathBuf,
    pub schema: SchemaRef,
    rows: Option<u64>,
    held_bytes: u64,
    /// The addresses of a mapped file. What lies elsewhere was decompressed.
    mapped: Option<Range<usize>>,
    names: Vec<String>,
    /// For each name: whether its lists may have any length.
    are_ragged: Vec<bool>,
    batches: Batches,
    pending: Option<RecordBatch>,
    next_row: u64,
}

fn damaged(path: &Path, cause: impl Display) -> BuildError {
    BuildError::file(
        path,
        format!("is damaged or cut short ({cause}); write it again"),
    )
}

/// The decoders panic on some damage.
fn guarded<T>(
    path: &Path,
    decode: impl FnOnce() -> std::result::Result<T, Unreadable>,
) -> Result<T> {
    let decoded = catch_unwind(AssertUnwindSafe(decode));
    (decoded.unwrap_or_else(|_| Err("its decoder failed".into()))).map_err(|why| damaged(path, why))
}

impl ColumnarReader {
    pub fn parquet(part: &Part, names: &[String], first_row: u64, block: usize) -> Result<Self> {
        let file = File::open(&part.source).map_err(BuildError::reading(&part.path))?;
        let builder = guarded(&part.path, || {
            let metadata =
                with_int96_in_microseconds(ArrowReaderMetadata::load(&file, Default::default())?)?;
            Ok(ParquetRecordBatchReaderBuilder::new_with_metadata(
                file, metadata,
            ))
        })?;
        let (schema, metadata) = (builder.schema().clone(), builder.metadata().clone());
        let roots = find(&part.path, &schema, names)?;
        let mask = ProjectionMask::roots(builder.parquet_schema(), roots);
        let (mut groups, mut skip, mut rows, mut held_bytes) = (Vec::new(), first_row, 0, 0);
        for (index, group) in metadata.row_groups().iter().enumerate() {
            rows += group.num_rows().max(0) as u64;
            match rows > first_row {
                true => groups.push(index),
                false => skip = first_row - rows,
            }
            let held = (group.columns().iter().enumerate())
                .filter(|(leaf, _)| mask.leaf_included(*leaf))
                .map(|(_, chunk)| chunk.uncompressed_size().clamp(0, PARQUET_COLUMN_BYTES) as u64);
            held_bytes = held_bytes.max(held.sum());
        }
        let builder =
            (builder.with_projection(mask).with_row_groups(groups)).with_batch_size(block);
        let batches = guarded(&part.path, || match skip {
            0 => Ok(builder.build()?),
            _ => Ok(builder.with_offset(skip as usize).build()?),
        })?;
        Ok(Self {
            rows: Some(rows),
            held_bytes,
            next_row: first_row,
            ..Self::new(part, schema, names, Box::new(batches))
        })
    }

    /// The file is mapped, so a record batch takes no memory unless it is compressed.
    pub fn ipc(part: &Part, names: &[String]) -> Result<Self> {
        let map = map_file(&part.source).map_err(BuildError::reading(&part.path))?;
        let content = Buffer::from(Bytes::from_owner(map));
        let start = content.as_ptr().addr();
        let mapped = Some(start..start + content.len());
        let (schema, batches) = guarded(&part.path, || match content.starts_with(IPC_MAGIC) {
            true => ipc_file(content, names),
            false => ipc_stream(content),
        })?;
        find(&part.path, &schema, names)?;
        Ok(Self {
            mapped,
            ..Self::new(part, schema, names, batches)
        })
    }

    pub fn with_ragged(self, are_ragged: Vec<bool>) -> Self {
        Self { are_ragged, ..self }
    }

    fn new(part: &Part, schema: SchemaRef, names: &[String], batches: Batches) -> Self {
        Self {
            path: part.path.clone(),
            schema,
            rows: None,
            held_bytes: 0,
            mapped: None,
            names: names.to_vec(),
            are_ragged: vec![false; names.len()],
            batches,
            pending: None,
            next_row: 0,
        }
    }
}

fn has_int96(stored: &TypePtr) -> bool {
    match stored.is_primitive() {
        true => stored.get_physical_type() == PhysicalType::INT96,
        false => stored.get_fields().iter().any(has_int96),
    }
}

fn in_microseconds(field: &FieldRef) -> FieldRef {
    let kind = match field.data_type() {
        DataType::Timestamp(..) => DataType::Timestamp(TimeUnit::Microsecond, None),
        DataType::List(item) => DataType::List(in_microseconds(item)),
        DataType::LargeList(item) => DataType::LargeList(in_microseconds(item)),
        DataType::FixedSizeList(item, len) => DataType::FixedSizeList(in_microseconds(item), *len),
        other => other.clone(),
    };
    field.as_ref().clone().with_data_type(kind).into()
}

/// As nanoseconds, the decoder lets a far date such as 9999-12-31 wrap around unnoticed.
fn with_int96_in_microseconds(
    found: ArrowReaderMetadata,
) -> parquet::errors::Result<ArrowReaderMetadata> {
    let stored = found.parquet_schema().root_schema().get_fields();
    let field = |(field, stored): (&FieldRef, &TypePtr)| match has_int96(stored) {
        true => in_microseconds(field),
        false => field.clone(),
    };
    let fields: Fields = found
        .schema()
        .fields()
        .iter()
        .zip(stored)
        .map(field)
        .collect();
    if fields == *found.schema().fields() {
        return Ok(found);
    }
    let options = ArrowReaderOptions::new().with_schema(Schema::new(fields).into());
    ArrowReaderMetadata::try_new(found.metadata().clone(), options)
}

fn unmapped_bytes(data: &ArrayData, mapped: &Range<usize>) -> u64 {
    let own = (data.buffers().iter()).filter(|buffer| !mapped.contains(&buffer.as_ptr().addr()));
    let of_children = data
        .child_data()
        .iter()
        .map(|child| unmapped_bytes(child, mapped));
    own.map(|buffer| buffer.len() as u64)
        .chain(of_children)
        .sum()
}

fn find(path: &Path, schema: &SchemaRef, names: &[String]) -> Result<Vec<usize>> {
    let mut by_name = foldhash::HashMap::<_, Vec<_>>::default();
    for (position, field) in schema.fields().iter().enumerate() {
        by_name.entry(field.name()).or_default().push(position);
    }
    let position = |name: &String| {
        let mut named = by_name.get(name).into_iter().flatten().copied();
        match (named.next(), named.next()) {
            (Some(position), None) => Ok(position),
            (None, _) => Err(format!(
                "lacks the column {} of the first file",
                quoted(name)
            )),
            _ => Err(format!("has several columns named {}", quoted(name))),
        }
    };
    let positions = names.iter().map(position);
    (positions.collect::<std::result::Result<_, _>>()).map_err(|why| BuildError::file(path, why))
}

/// The decoders would take the values as they lie.
fn check_byte_order(schema: arrow_ipc::Schema) -> std::result::Result<(), Unreadable> {
    match schema.endianness().equals_to_target_endianness() {
        true => Ok(()),
        false => Err("it was written on a big-endian machine".into()),
    }
}

fn ipc_file(
    content: Buffer,
    names: &[String],
) -> std::result::Result<(SchemaRef, Batches), Unreadable> {
    let (body, trailer) = (content.split_last_chunk::<IPC_TRAILER_BYTES>()).ok_or("no footer")?;
    let start = (body.len().checked_sub(read_footer_length(*trailer)?)).ok_or("no footer")?;
    let footer = arrow_ipc::root_as_footer(&body[start..]).map_err(|cause| cause.to_string())?;
    let stored = footer.schema().ok_or("no schema")?;
    check_byte_order(stored)?;
    let schema = arrow_ipc::convert::try_fb_to_schema(stored)?;
    let names = foldhash::HashSet::from_iter(names);
    let wanted = (0..schema.fields().len()).filter(|&at| names.contains(schema.field(at).name()));
    let mut decoder =
        FileDecoder::new(schema.clone().into(), footer.version()).with_projection(wanted.collect());
    let whole = content.clone();
    let message = move |block: &arrow_ipc::Block| {
        let length = (block.bodyLength()).saturating_add(block.metaDataLength().into()) as usize;
        let start = block.offset() as usize;
        let is_inside = start
            .checked_add(length)
            .is_some_and(|end| end <= whole.len());
        (is_inside.then(|| whole.slice_with_length(start, length)))
            .ok_or_else(|| ArrowError::IpcError("a message lies outside the file".into()))
    };
    for block in footer.dictionaries().iter().flatten() {
        decoder.read_dictionary(block, &message(block)?)?;
    }
    let blocks: Vec<arrow_ipc::Block> = footer.recordBatches().iter().flatten().copied().collect();
    let batches = blocks.into_iter().filter_map(move |block| {
        (message(&block).and_then(|bytes| decoder.read_record_batch(&block, &bytes))).transpose()
    });
    Ok((schema.into(), Box::new(batches)))
}

fn ipc_stream(mut content: Buffer) -> std::result::Result<(SchemaRef, Batches), Unreadable> {
    // The format lets a stream just stop, but then one cut between batches would pass for whole.
    if !content.ends_with(IPC_END_OF_STREAM) {
        return Err("the stream was not closed".into());
    }
    // A message starts with a marker and a length, as the end of the stream does.
    let opening = arrow_ipc::root_as_message(&content[IPC_END_OF_STREAM.len()..]);
    let opening = opening.map_err(|cause| cause.to_string())?;
    check_byte_order(opening.header_as_schema().ok_or("no schema")?)?;
    let mut decoder = StreamDecoder::new();
    let first = decoder.decode(&mut content)?;
    let schema = decoder.schema().ok_or("no schema")?;
    let rest = std::iter::from_fn(move || match decoder.decode(&mut content) {
        Ok(None) => decoder.finish().err().map(Err),
        batch => batch.transpose(),
    });
    Ok((schema, Box::new(first.map(Ok).into_iter().chain(rest))))
}

impl BlockReader for ColumnarReader {
    fn stated_rows(&self) -> Option<u64> {
        self.rows
    }

    fn held_bytes(&self) -> u64 {
        self.held_bytes
    }

    fn read(&mut self, most: usize) -> Result<Option<Block>> {
        let batch = loop {
            match self.pending.take() {
                Some(batch) if batch.num_rows() > 0 => break batch,
                _ => self.pending = guarded(&self.path, || Ok(self.batches.next().transpose()?))?,
            }
            let Some(batch) = &self.pending else {
                return Ok(None);
            };
            if let Some(mapped) = &self.mapped {
                let held = batch
                    .columns()
                    .iter()
                    .map(|array| unmapped_bytes(&array.to_data(), mapped));
                self.held_bytes = self.held_bytes.max(held.sum());
            }
        };
        let rows = most.min(batch.num_rows());
        self.pending =
            (rows < batch.num_rows()).then(|| batch.slice(rows, batch.num_rows() - rows));
        let schema = batch.schema();
        let by_name: foldhash::HashMap<&String, _> = (schema
            .fields()
            .iter()
            .map(|field| field.name())
            .zip(batch.columns()))
        .collect();
        let column = |(name, &is_ragged): (&String, &bool)| {
            let convert = if is_ragged { arrow_lists } else { arrow_values };
            convert(&by_name[name].slice(0, rows)).map_err(|misfit| BuildError::Row {
                path: self.path.clone(),
                place: format!("index {}", self.next_row + misfit.row as u64),
                problem: format!("column {} {}", quoted(name), misfit.problem),
            })
        };
        let columns = self.names.iter().zip(&self.are_ragged).map(column);
        let columns = columns.collect::<Result<_>>()?;
        self.next_row += rows as u64;
        Ok(Some(Block::new(rows, columns)))
    }
}
