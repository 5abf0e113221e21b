//! The Arrow schema of a reply: one list column for each tensor, described by its metadata.

use std::collections::HashMap;

use arrow_schema::{DataType, Field, Schema};

use crate::pipeline::{FirstRows, Output, RowsOf, SeedOwner, Sent};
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
    let of_first = |rows: &FirstRows| (nodes(rows.node_type), rows.name.clone());
    let of_column = |sent: &Sent| match sent.rows {
        RowsOf::Nodes(of, _) => (nodes(of), sent.column.name.clone()),
        RowsOf::Edges(of) => (edges(of), sent.column.name.clone()),
        RowsOf::Seeds(of) => (seeds(of), format!("seed/{}", sent.column.name)),
        RowsOf::Neighbors(of, _) => (edges(of), format!("aggregate/{}", sent.column.name)),
        RowsOf::First(ref rows) | RowsOf::Whole(ref rows, _) => of_first(rows),
    };
    // No column's name has a slash, or is one of the first three.
    let ((owner_kind, owner), name) = match output {
        Output::NodeIds(of) => (nodes(*of), "n_id".into()),
        Output::EdgeIndex(of) => (edges(*of), "edge_index".into()),
        Output::EdgeIds(of) => (edges(*of), "e_id".into()),
        Output::Groups(of) => (nodes(*of), "sampled/batch".into()),
        Output::LaborWeights(of) => (edges(*of), "sampled/weight".into()),
        Output::LinkRows(of) => (edges(*of), "input/pairs".into()),
        Output::LinkIds(of) => (edges(*of), "input/e_id".into()),
        Output::SeedPositions(of) => (seeds(*of), "input/position".into()),
        Output::SeedEdges(of) => (edges(*of), "sampled/seed_edges".into()),
        Output::Table(_, rows, _) | Output::Degrees(rows, _) => of_first(rows),
        Output::Column(sent) => of_column(sent),
        Output::Scales(sent) => {
            let (owner, name) = of_column(sent);
            (owner, format!("scale/{name}"))
        }
    };
    let shape: Vec<i64> = match output {
        Output::EdgeIndex(_) | Output::LinkRows(_) | Output::SeedEdges(_) => vec![2, -1],
        Output::Table(table, ..) => vec![-1, table.spec.shape.width.into()],
        Output::Column(sent) => rows(&sent.column),
        _ => vec![-1],
    };
    let dtype = output.dtype(store);
    let mut metadata = HashMap::from([
        (owner_kind.to_owned(), owner.clone()),
        ("name".to_owned(), name.clone()),
        ("dtype".to_owned(), dtype.to_string()),
        ("shape".to_owned(), format!("{shape:?}")),
    ]);
    if let Output::Column(
        sent @ Sent {
            narrow: Some(_), ..
        },
    ) = output
    {
        metadata.insert("wide_dtype".to_owned(), sent.wide_dtype().to_string());
    }
    let label = if store.is_plain() {
        name
    } else {
        format!("{owner}/{name}")
    };
    let item = Field::new_list_field(arrow_type(dtype), false);
    Field::new_list(label, item, false).with_metadata(metadata)
}

pub(super) fn arrow_type(dtype: Dtype) -> DataType {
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
