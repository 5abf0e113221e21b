//! The names, dtypes and shapes under which a job's tensors are delivered.

use hopfeed_proto::{Field, Quantized};

use crate::Graph;
use crate::pipeline::{FirstRows, Output, RowsOf, SeedOwner, Sent};

pub fn fields(graph: &Graph, outputs: &[Output]) -> Vec<Field> {
    outputs.iter().map(|output| field(graph, output)).collect()
}

fn field<'a>(graph: &'a Graph, output: &'a Output) -> Field {
    let nodes = |index: usize| &graph.node_types[index].name;
    let edges = |index: usize| &graph.edge_types[index].name;
    let stacked = |count: i64, row_shape: &[u64]| {
        let dims = row_shape.iter().map(|&dim| dim as i64);
        [count].into_iter().chain(dims).collect()
    };
    let seeds = |owner: SeedOwner| match owner {
        SeedOwner::Nodes(index) => nodes(index),
        SeedOwner::Links(index) => edges(index),
    };
    let of_first = |rows: &FirstRows| (nodes(rows.node_type), rows.name.clone());
    let of_column = |sent: &'a Sent| match sent.rows {
        RowsOf::Nodes(of, _) => (nodes(of), sent.column.name.clone()),
        RowsOf::Edges(of) => (edges(of), sent.column.name.clone()),
        RowsOf::Seeds(of) => (seeds(of), format!("seed/{}", sent.column.name)),
        RowsOf::Neighbors(of, _) => (edges(of), format!("aggregate/{}", sent.column.name)),
        RowsOf::First(ref rows) | RowsOf::Whole(ref rows, _) => of_first(rows),
        RowsOf::Listed(ref rows) => (&rows.type_name, sent.column.name.clone()),
    };
    // No column's name has a slash, or is one of the first three.
    let (owner, name) = match output {
        Output::NodeIds(of) => (nodes(*of), "n_id".into()),
        Output::EdgeIndex(of) => (edges(*of), "edge_index".into()),
        Output::EdgeIds(of) => (edges(*of), "e_id".into()),
        Output::Groups(of) => (nodes(*of), "sampled/batch".into()),
        Output::LaborWeights(of) => (edges(*of), "sampled/weight".into()),
        Output::LinkRows(_, name) => (name, "input/pairs".into()),
        Output::LinkIds(of) => (edges(*of), "input/e_id".into()),
        Output::SeedPositions(of) => (seeds(*of), "input/position".into()),
        Output::SeedEdges(of) => (edges(*of), "sampled/seed_edges".into()),
        Output::SeedRows(of) => (nodes(*of), "input/rows".into()),
        Output::RankedEdges(_, name) => (name, "sampled/ppr_edges".into()),
        Output::Ranks(_, name) => (name, "sampled/ppr_weight".into()),
        Output::NodeNorms(of, _) => (nodes(*of), "sampled/node_norm".into()),
        Output::EdgeNorms(of, _) => (edges(*of), "sampled/edge_norm".into()),
        Output::StoredDegrees(of) => (nodes(graph.edge_types[*of].target), "degree".into()),
        Output::Walks {
            node_type,
            are_negative,
            ..
        } => {
            let name = if *are_negative {
                "negative_walks"
            } else {
                "walks"
            };
            (nodes(*node_type), format!("sampled/{name}"))
        }
        Output::Table(_, rows, _) | Output::Degrees(rows, _) => of_first(rows),
        Output::Column(sent) => of_column(sent),
        Output::Levels(sent) => {
            let (owner, name) = of_column(sent);
            (owner, format!("levels/{name}"))
        }
        Output::Offsets(sent) => {
            let (owner, name) = of_column(sent);
            (owner, format!("offsets/{name}"))
        }
        Output::Scales(sent) => {
            let (owner, name) = of_column(sent);
            (owner, format!("scale/{name}"))
        }
    };
    let shape: Vec<i64> = match output {
        Output::EdgeIndex(_)
        | Output::LinkRows(..)
        | Output::SeedEdges(_)
        | Output::RankedEdges(..) => vec![2, -1],
        Output::Walks { width, .. } => vec![-1, (*width).into()],
        Output::Table(table, ..) => vec![-1, table.spec.shape.width.into()],
        Output::Levels(sent) => stacked(2, &sent.column.row_shape),
        Output::Column(Sent { column, codec, .. }) => match codec {
            _ if column.values.is_some() => vec![-1],
            Some(codec) => stacked(-1, &codec.code_shape(&column.row_shape)),
            None => stacked(-1, &column.row_shape),
        },
        _ => vec![-1],
    };
    let quantized = match output {
        Output::Column(sent) => sent.codec.as_ref().map(|codec| Quantized {
            quantization: codec.quantization,
            wide_dtype: sent.unquantized_dtype(),
            wide_shape: stacked(-1, &sent.column.row_shape),
        }),
        _ => None,
    };
    Field {
        owner: owner.clone(),
        name,
        dtype: output.dtype(graph),
        shape,
        quantized,
    }
}
