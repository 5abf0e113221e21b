//! The Arrow schema of a reply: one list column for each tensor, described by its metadata.

use std::collections::HashMap;

use arrow_schema::{DataType, Field, Schema};

use crate::pipeline::{Output, SeedOwner};
use crate::store::{Column, Dtype, Store};

pub(super) fn schema(store: &Store, outputs: &[Output]) -> Schema {
    let fields: Vec<Field> = outputs.iter().map(|output| field(store, output)).collect();
    Schema::new(fields)
}

fn field(store: &Store, output: &Output) -> Field {
    let nodes = |index: usize| ("node_type", &store.node_types[index].name);
    let edges = |index: usize| ("edge_type", &store.edge_types[index].name);
    let rows = |column: &Column| {
        let dims = column.row_shape.iter().map(|&dim| dim as i64);
        [-1].into_iter().chain(dims).collect()
    };
    let seeds = |owner: SeedOwner| match owner {
        SeedOwner::Nodes(index) => nodes(index),
        SeedOwner::Links(index) => edges(index),
    };
    // No column's name has a slash, or is one of the first three.
    let ((owner_kind, owner), name, shape) = match output {
        Output::NodeIds(of) => (nodes(*of), "n_id", vec![-1]),
        Output::EdgeIndex(of) => (edges(*of), "edge_index", vec![2, -1]),
        Output::EdgeIds(of) => (edges(*of), "e_id", vec![-1]),
        Output::NodeColumn(of, column) => (nodes(*of), column.name.as_str(), rows(column)),
        Output::EdgeColumn(of, column) => (edges(*of), column.name.as_str(), rows(column)),
        Output::Groups(of) => (nodes(*of), "sampled/batch", vec![-1]),
        Output::LaborWeights(of) => (edges(*of), "sampled/weight", vec![-1]),
        Output::LinkRows(of) => (edges(*of), "input/pairs", vec![2, -1]),
        Output::LinkIds(of) => (edges(*of), "input/e_id", vec![-1]),
        Output::SeedPositions(of) => (seeds(*of), "input/position", vec![-1]),
        Output::SeedColumn(of, column) => (seeds(*of), column.name.as_str(), rows(column)),
    };
    let name = match output {
        Output::SeedColumn(..) => format!("seed/{name}"),
        _ => name.to_owned(),
    };
    let dtype = output.dtype(store);
    let metadata = HashMap::from([
        (owner_kind.to_owned(), owner.clone()),
        ("name".to_owned(), name.clone()),
        ("dtype".to_owned(), dtype.to_string()),
        ("shape".to_owned(), format!("{shape:?}")),
    ]);
    let label = if store.is_plain() {
        name
    } else {
        format!("{owner}/{name}")
    };
    let item = Field::new_list_field(arrow_type(dtype), false);
    Field::new_list(label, item, false).with_metadata(metadata)
}

fn arrow_type(dtype: Dtype) -> DataType {
    match dtype {
        // Arrow packs its booleans into bits, which neither the store nor torch does.
        Dtype::Bool | Dtype::Uint8 => DataType::UInt8,
        // Arrow has no bfloat16, so its bits travel.
        Dtype::Bfloat16 | Dtype::Uint16 => DataType::UInt16,
        Dtype::Uint32 => DataType::UInt32,
        Dtype::Uint64 => DataType::UInt64,
        Dtype::Int8 => DataType::Int8,
        Dtype::Int16 => DataType::Int16,
        Dtype::Int32 => DataType::Int32,
        Dtype::Int64 => DataType::Int64,
        Dtype::Float16 => DataType::Float16,
        Dtype::Float32 => DataType::Float32,
        Dtype::Float64 => DataType::Float64,
    }
}
