//! Turns columns of a table into typed arrays.

use half::{bf16, f16};

use super::table::Table;
use super::{Array, BuildError};
use crate::store::Dtype;

/// float32 holds every whole number up to this, and only some above it.
const FLOAT32_EXACT: f64 = (1 << 24) as f64;

/// One column gives the shape `[rows]`, several give `[rows, columns]`.
pub fn array(table: &Table, columns: &[usize], dtype: Option<Dtype>) -> Result<Array, BuildError> {
    let cells =
        || (0..table.num_rows()).flat_map(|row| columns.iter().map(move |&column| (row, column)));
    let dtype = dtype.unwrap_or_else(|| {
        infer(table, || {
            cells().map(|(row, column)| table.cell(row, column))
        })
    });
    let mut bytes = Vec::with_capacity(table.num_rows() * columns.len() * dtype.size());
    for (row, column) in cells() {
        let cell = table.cell(row, column);
        if append(&mut bytes, cell, dtype).is_none() {
            let name = (table.names.as_ref())
                .map_or(column.to_string(), |names| format!("{:?}", names[column]));
            let problem = match cell {
                "" => format!("column {name} is empty; fill it in, with nan if need be"),
                _ => format!(
                    "{cell:?} in column {name} is not a valid {dtype}; write plain numbers with a \
                     decimal point, or choose a wider type with --dtype"
                ),
            };
            return Err(table.error(row, problem));
        }
    }
    let mut shape = vec![table.num_rows() as u64];
    shape.extend((columns.len() > 1).then_some(columns.len() as u64));
    Ok(Array {
        dtype,
        shape,
        bytes: bytes.into(),
    })
}

fn infer<'a, Cells: Iterator<Item = &'a str>>(table: &Table, cells: impl Fn() -> Cells) -> Dtype {
    if cells().all(|cell| cell.parse::<i128>().is_ok()) {
        return Dtype::Int64;
    }
    if cells().all(|cell| boolean(cell).is_some()) {
        return Dtype::Bool;
    }
    let is_large = |value: f64| value.is_finite() && value.abs() > FLOAT32_EXACT;
    if let Some(cell) = cells().find(|cell| cell.parse().is_ok_and(is_large)) {
        tracing::warn!(
            "{:?}: float32 keeps only 7 digits of {cell}; --dtype NAME=float64 keeps 15",
            table.path
        );
    }
    Dtype::Float32
}

fn boolean(cell: &str) -> Option<bool> {
    cell.to_ascii_lowercase().parse().ok()
}

/// `None` where the cell is no value of the type, or would become infinite in it.
fn append(bytes: &mut Vec<u8>, cell: &str, dtype: Dtype) -> Option<()> {
    fn whole<T: TryFrom<i128>>(cell: &str) -> Option<T> {
        let digits = match cell.split_once('.') {
            Some((digits, decimals)) if decimals.bytes().all(|digit| digit == b'0') => digits,
            _ => cell,
        };
        digits.parse::<i128>().ok()?.try_into().ok()
    }
    fn float<T: Copy + Into<f64>>(cell: &str, value: Option<T>) -> Option<T> {
        let spells_infinity = || !cell.contains(|letter: char| letter.is_ascii_digit());
        value.filter(|&value| !value.into().is_infinite() || spells_infinity())
    }
    let wide = || cell.parse::<f64>().ok();
    match dtype {
        Dtype::Bool => {
            let bit = || whole::<u8>(cell).filter(|&bit| bit <= 1);
            bytes.push(boolean(cell).map(u8::from).or_else(bit)?);
        }
        Dtype::Int8 => bytes.extend(whole::<i8>(cell)?.to_le_bytes()),
        Dtype::Int16 => bytes.extend(whole::<i16>(cell)?.to_le_bytes()),
        Dtype::Int32 => bytes.extend(whole::<i32>(cell)?.to_le_bytes()),
        Dtype::Int64 => bytes.extend(whole::<i64>(cell)?.to_le_bytes()),
        Dtype::Uint8 => bytes.extend(whole::<u8>(cell)?.to_le_bytes()),
        Dtype::Uint16 => bytes.extend(whole::<u16>(cell)?.to_le_bytes()),
        Dtype::Uint32 => bytes.extend(whole::<u32>(cell)?.to_le_bytes()),
        Dtype::Uint64 => bytes.extend(whole::<u64>(cell)?.to_le_bytes()),
        Dtype::Float16 => bytes.extend(float(cell, wide().map(f16::from_f64))?.to_le_bytes()),
        Dtype::Bfloat16 => bytes.extend(float(cell, wide().map(bf16::from_f64))?.to_le_bytes()),
        Dtype::Float32 => bytes.extend(float(cell, cell.parse::<f32>().ok())?.to_le_bytes()),
        Dtype::Float64 => bytes.extend(float(cell, wide())?.to_le_bytes()),
    }
    Some(())
}

/// A column of `train`, `val` and `test` as three masks.
pub fn split_masks(table: &Table, column: usize) -> Result<Vec<(String, Array)>, BuildError> {
    let mut masks =
        ["train_mask", "val_mask", "test_mask"].map(|name| (name, vec![0u8; table.num_rows()]));
    for row in 0..table.num_rows() {
        let cell = table.cell(row, column);
        let mask = match cell.to_lowercase().as_str() {
            "train" | "training" => 0,
            "val" | "valid" | "validation" => 1,
            "test" | "testing" => 2,
            "" | "none" => continue,
            _ => {
                let problem = format!("{cell:?} is no split; write train, val, test or none");
                return Err(table.error(row, problem));
            }
        };
        masks[mask].1[row] = 1;
    }
    let shape = [table.num_rows() as u64];
    let named = masks.map(|(name, mask)| (name.into(), Array::new(Dtype::Bool, &shape, &mask)));
    Ok(named.into())
}
