//! Reads a `.npy` file. The usual kind is mapped, not copied.

use std::path::Path;

use bytes::Bytes;
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};

use super::{Array, BuildError};
use crate::store::{Dtype, map_file, row_bytes};

/// `declared` is what the user says the values are. Only bfloat16 needs saying: numpy has no name
/// for it, and saves it as two raw bytes.
pub fn read(path: &Path, declared: Option<Dtype>) -> Result<Array, BuildError> {
    let refuse = |problem: String| BuildError::file(path, problem);
    let file = Bytes::from_owner(map_file(path).map_err(BuildError::reading(path))?);
    let mut rest = &file[..];
    let header = NpyHeader::from_reader(&mut rest)
        .map_err(|cause| refuse(format!("not a .npy file as numpy.save writes it: {cause}")))?;
    let (dtype, is_big_endian) = element_type(&header.dtype(), declared).map_err(refuse)?;

    let shape = header.shape().to_vec();
    if shape.is_empty() {
        return Err(refuse("holds one value, not rows of them".into()));
    }
    let expected = row_bytes(dtype, &shape);
    if rest.len() != expected {
        return Err(refuse(format!(
            "the shape {shape:?} needs {expected} bytes and the file has {}; it was cut short or \
             appended to, so save it again",
            rest.len()
        )));
    }

    let mut bytes = file.slice_ref(rest);
    if header.order() == Order::Fortran && shape.len() > 1 {
        bytes = to_row_major(&bytes, &shape, dtype.size()).into();
    }
    if is_big_endian {
        let mut swapped = Vec::from(bytes);
        (swapped.chunks_exact_mut(dtype.size())).for_each(<[u8]>::reverse);
        bytes = swapped.into();
    }
    if dtype == Dtype::Bool && bytes.iter().any(|&byte| byte > 1) {
        bytes = bytes.iter().map(|&byte| byte.min(1)).collect();
    }
    Ok(Array {
        dtype,
        shape,
        bytes,
    })
}

fn element_type(saved: &DType, declared: Option<Dtype>) -> Result<(Dtype, bool), String> {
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
        TypeChar::RawData if bits == 16 && declared == Some(Dtype::Bfloat16) => "bfloat16".into(),
        TypeChar::RawData if bits == 16 => {
            let remedy = "if they are bfloat16, pass --dtype NAME=bfloat16";
            return Err(format!("the values are two raw bytes each; {remedy}"));
        }
        _ => return Err(unsupported()),
    };
    let dtype: Dtype = name.parse().map_err(|_| unsupported())?;
    match declared {
        Some(declared) if declared != dtype => Err(format!(
            "holds {dtype}, and --dtype says {declared}; an array keeps its dtype, so save it as \
             the one you want"
        )),
        _ => Ok((dtype, plain.endianness() == Endianness::Big)),
    }
}

fn to_row_major(values: &[u8], shape: &[u64], size: usize) -> Vec<u8> {
    let mut out = Vec::with_capacity(values.len());
    let strides: Vec<usize> = (0..shape.len())
        .map(|axis| row_bytes(Dtype::Uint8, &shape[..axis]).saturating_mul(size))
        .collect();
    let (mut index, mut at) = (vec![0; shape.len()], 0);
    while out.len() < values.len() {
        out.extend_from_slice(&values[at..at + size]);
        // Counts like an odometer whose last axis turns fastest.
        for axis in (0..shape.len()).rev() {
            index[axis] += 1;
            at += strides[axis];
            if index[axis] < shape[axis] {
                break;
            }
            at -= strides[axis] * index[axis] as usize;
            index[axis] = 0;
        }
    }
    out
}
