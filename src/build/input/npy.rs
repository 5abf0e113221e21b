//! Reads any range of rows of a `.npy` file, in any order and endianness.

use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use arrow_buffer::Buffer;
use hopfeed_schema::{Numbers, Values, put_column, take_column};
use hopfeed_store::{Dtype, MAX_ROW_BYTES, row_bytes};
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};
use serde::{Deserialize, Serialize};

use super::block::{Block, BlockReader};
use super::files::Part;
use crate::spec::EdgeLayout;
use crate::work::written_bytes;
use crate::{BuildError, Result};

/// numpy's own limit is 10,000.
const MAX_HEADER_BYTES: u32 = 1 << 16;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct NpyFormat {
    /// An array of edges has two columns. Any other has one, of whole rows.
    pub is_edges: bool,
    pub layout: Option<EdgeLayout>,
    /// numpy has no name for bfloat16, and saves it as two raw bytes.
    pub raw_is_bfloat16: bool,
}

pub struct NpyReader {
    path: PathBuf,
    file: File,
    data_start: u64,
    dtype: Dtype,
    is_big_endian: bool,
    rows: u64,
    row_shape: Vec<u64>,
    /// Each value of a row lies in a run of its own, as in Fortran order.
    is_columnar: bool,
    /// For edges: the ends to read.
    ends: Option<Vec<usize>>,
    next_row: u64,
}

impl NpyReader {
    pub fn open(part: &Part, format: NpyFormat, fields: &[usize], first_row: u64) -> Result<Self> {
        let refuse = |problem: String| BuildError::file(&part.path, problem);
        let not_npy = |cause| refuse(format!("not a .npy file as numpy.save writes it: {cause}"));
        let file = File::open(&part.source).map_err(BuildError::reading(&part.path))?;
        let (header, data_start) = read_header(&file).map_err(not_npy)?;
        let (dtype, is_big_endian) = element_type(&header.dtype(), format).map_err(refuse)?;

        let shape = header.shape();
        let Some((&(mut rows), mut row_shape)) = shape.split_first() else {
            return Err(refuse("holds one value, not rows of them".into()));
        };
        let length = written_bytes(&part.source)?;
        let (expected, found) = (row_bytes(dtype, shape), length - data_start);
        if expected as u64 != found {
            return Err(refuse(format!(
                "the shape {shape:?} needs {expected} bytes and the file has {found}; it was cut \
                 short or appended to, so save it again"
            )));
        }
        let mut is_columnar = header.order() == Order::Fortran;
        if format.is_edges {
            if edge_layout(dtype, shape, format.layout).map_err(refuse)? == EdgeLayout::Columns {
                (rows, is_columnar) = (shape[1], !is_columnar);
            }
            row_shape = &[2];
        }
        if row_bytes(dtype, row_shape) > MAX_ROW_BYTES {
            return Err(refuse(format!(
                "a row is over the limit of {MAX_ROW_BYTES} bytes"
            )));
        }
        Ok(Self {
            path: part.path.clone(),
            file,
            data_start,
            dtype,
            is_big_endian,
            rows,
            row_shape: row_shape.to_vec(),
            is_columnar,
            ends: format.is_edges.then(|| fields.to_vec()),
            next_row: first_row,
        })
    }

    fn values(&self, first: u64, count: usize) -> Result<Vec<u8>> {
        let size = self.dtype.size();
        let mut bytes = vec![0; count * size];
        (self
            .file
            .read_exact_at(&mut bytes, self.data_start + first * size as u64))
        .map_err(BuildError::reading(&self.path))?;
        if self.is_big_endian {
            bytes.chunks_exact_mut(size).for_each(<[u8]>::reverse);
        }
        if self.dtype == Dtype::Bool {
            bytes.iter_mut().for_each(|byte| *byte = (*byte).min(1));
        }
        Ok(bytes)
    }

    /// The next rows' value at a row-major index.
    fn run(&self, mut index: usize, rows: usize) -> Result<Vec<u8>> {
        let mut run = 0;
        for &dim in self.row_shape.iter().rev() {
            run = run * dim + index as u64 % dim;
            index /= dim as usize;
        }
        self.values(run * self.rows + self.next_row, rows)
    }

    fn whole_rows(&self, rows: usize) -> Result<Vec<u8>> {
        let (width, size) = (row_bytes(Dtype::Uint8, &self.row_shape), self.dtype.size());
        if !self.is_columnar {
            return self.values(self.next_row * width as u64, rows * width);
        }
        let mut bytes = vec![0; rows * width * size];
        for index in 0..width {
            let run = self.run(index, rows)?;
            put_column(&run, size, &mut bytes[index * size..], width * size);
        }
        Ok(bytes)
    }

    fn column(&self, bytes: Vec<u8>, row_shape: &[u64]) -> Values {
        Values::Numbers(Numbers {
            dtype: self.dtype,
            row_shape: row_shape.to_vec(),
            bytes: Buffer::from_vec(bytes),
            nulls: None,
            is_timestamp: false,
            is_zoned: false,
        })
    }
}

impl BlockReader for NpyReader {
    fn stated_rows(&self) -> Option<u64> {
        Some(self.rows)
    }

    /// An array without rows gives one empty block, which tells its type and shape.
    fn read(&mut self, most: usize) -> Result<Option<Block>> {
        if self.next_row >= self.rows.max(1) {
            return Ok(None);
        }
        let rows = most.min((self.rows - self.next_row) as usize);
        let columns = match &self.ends {
            None => vec![self.column(self.whole_rows(rows)?, &self.row_shape)],
            Some(ends) if self.is_columnar => (ends.iter())
                .map(|&end| Ok(self.column(self.run(end, rows)?, &[])))
                .collect::<Result<_>>()?,
            Some(ends) => {
                let (pairs, size) = (self.whole_rows(rows)?, self.dtype.size());
                let of_end = |end: usize| {
                    let mut bytes = Vec::new();
                    take_column(&pairs, 2 * size, end * size..(end + 1) * size, &mut bytes);
                    self.column(bytes, &[])
                };
                ends.iter().copied().map(of_end).collect()
            }
        };
        self.next_row += rows.max(1) as u64;
        Ok(Some(Block::new(rows, columns)))
    }
}

fn read_header(file: &File) -> std::io::Result<(NpyHeader, u64)> {
    let mut start = [0; 12];
    file.read_exact_at(&mut start, 0)?;
    // From version 2 on the length is four bytes, and the parser would allocate whatever they say.
    if start[6] > 1 && bytemuck::pod_read_unaligned::<u32>(&start[8..]) > MAX_HEADER_BYTES {
        return Err(std::io::Error::other("its header is too long"));
    }
    let mut reader = BufReader::new(file);
    let header = NpyHeader::from_reader(reader.by_ref())?;
    Ok((header, reader.stream_position()?))
}

fn element_type(saved: &DType, format: NpyFormat) -> std::result::Result<(Dtype, bool), String> {
    let unsupported = || {
        let saved = saved.descr();
        format!("the dtype {saved} is not supported; save floats, integers or booleans")
    };
    let DType::Plain(plain) = saved else {
        return Err(unsupported());
    };
    let bits = plain.size_field().saturating_mul(8);
    let name = match plain.type_char() {
        TypeChar::Bool => "bool".into(),
        TypeChar::Int => format!("int{bits}"),
        TypeChar::Uint => format!("uint{bits}"),
        TypeChar::Float => format!("float{bits}"),
        TypeChar::RawData if bits == 16 && format.raw_is_bfloat16 => "bfloat16".into(),
        TypeChar::RawData if bits == 16 => {
            let remedy = "if they are bfloat16, pass --dtype NAME=bfloat16";
            return Err(format!("the values are two raw bytes each; {remedy}"));
        }
        _ => return Err(unsupported()),
    };
    let dtype = name.parse().map_err(|_| unsupported())?;
    Ok((dtype, plain.endianness() == Endianness::Big))
}

fn edge_layout(
    dtype: Dtype,
    shape: &[u64],
    chosen: Option<EdgeLayout>,
) -> std::result::Result<EdgeLayout, String> {
    match (shape, chosen) {
        _ if dtype.is_float() || dtype == Dtype::Bool => {
            Err(format!("holds {dtype}; save edges as integers"))
        }
        ([2, 2], None) => Err("a 2 by 2 array reads both ways; choose with --edges-layout".into()),
        ([2, _], None | Some(EdgeLayout::Columns)) => Ok(EdgeLayout::Columns),
        ([_, 2], None | Some(EdgeLayout::Rows)) => Ok(EdgeLayout::Rows),
        ([2, _] | [_, 2], Some(_)) => Err(format!(
            "has the shape {shape:?}, which is the other layout"
        )),
        _ => Err(format!(
            "has the shape {shape:?}; edges are columns, as [2, E], or rows, as [E, 2]"
        )),
    }
}
