//! A seeded random graph that comes in stages: a build, and then the tables of each append.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use arrow_array::{ArrayRef, FixedSizeListArray, RecordBatch, StringArray, UInt32Array};
use arrow_array::{BooleanArray, Float32Array, Float64Array, Int32Array, Int64Array};
use arrow_ipc::writer::StreamWriter;
use arrow_schema::Field;
use hopfeed_build::{Append, Appended, BuildError, GivenTable, Options, append};
use tempfile::TempDir;

use crate::graphs::{self, Random};
use crate::layouts;
use crate::saved::{Array, Edges, Graph, Nodes};

pub type Tables = Vec<(String, RecordBatch)>;

pub struct Growing {
    pub whole: Graph,
    /// By type, the count of its rows after each stage.
    nodes: Vec<Vec<u32>>,
    edges: Vec<Vec<u32>>,
}

impl Array {
    fn parts(&self) -> (&str, Vec<u64>, &[u8]) {
        let end = 10 + usize::from(u16::from_le_bytes([self.0[8], self.0[9]]));
        let header = std::str::from_utf8(&self.0[10..end]).unwrap();
        let dims = header
            .split(['(', ')'])
            .nth(1)
            .unwrap()
            .split_terminator(',');
        let code = header.split('\'').nth(3).unwrap();
        (
            &code[1..],
            dims.map(|dim| dim.parse().unwrap()).collect(),
            &self.0[end..],
        )
    }

    fn pick(&self, rows: &[u32]) -> Self {
        let (code, mut shape, bytes) = self.parts();
        let size = bytes.len() / shape[0].max(1) as usize;
        let picked = rows
            .iter()
            .flat_map(|&row| &bytes[row as usize * size..][..size]);
        shape[0] = rows.len() as u64;
        Self::of_code(
            &format!("<{code}"),
            &shape,
            &Vec::from_iter(picked.copied()),
        )
    }

    fn to_arrow(&self) -> ArrayRef {
        let (code, shape, bytes) = self.parts();
        let values: ArrayRef = match code {
            "b1" => Arc::new(BooleanArray::from_iter(
                bytes.iter().map(|&flag| Some(flag != 0)),
            )),
            "i4" => Arc::new(Int32Array::from(read::<i32>(bytes))),
            "i8" => Arc::new(Int64Array::from(read::<i64>(bytes))),
            "f4" => Arc::new(Float32Array::from(read::<f32>(bytes))),
            "f8" => Arc::new(Float64Array::from(read::<f64>(bytes))),
            other => panic!("no test has a column of {other}"),
        };
        let item = Arc::new(Field::new_list_field(values.data_type().clone(), false));
        match shape[..] {
            [_, width] => Arc::new(FixedSizeListArray::new(item, width as i32, values, None)),
            _ => values,
        }
    }
}

fn read<T: bytemuck::Pod>(bytes: &[u8]) -> Vec<T> {
    Vec::from_iter(
        bytes
            .chunks(size_of::<T>())
            .map(bytemuck::pod_read_unaligned),
    )
}

fn picked(columns: &[(String, Array)], rows: &[u32]) -> Vec<(String, Array)> {
    Vec::from_iter(
        columns
            .iter()
            .map(|(name, array)| (name.clone(), array.pick(rows))),
    )
}

fn ids_of(nodes: &Nodes, numbers: impl Iterator<Item = u32>) -> ArrayRef {
    match &nodes.ids {
        None => Arc::new(UInt32Array::from_iter_values(numbers)),
        Some(ids) => Arc::new(StringArray::from_iter_values(
            numbers.map(|at| &ids[at as usize]),
        )),
    }
}

fn table(ids: Vec<(&str, ArrayRef)>, columns: &[(String, Array)], rows: &[u32]) -> RecordBatch {
    let columns = columns
        .iter()
        .map(|(name, array)| (&**name, array.pick(rows).to_arrow()));
    RecordBatch::try_from_iter(ids.into_iter().chain(columns)).unwrap()
}

pub fn node_table(nodes: &Nodes, rows: &[u32]) -> RecordBatch {
    table(
        vec![("id", ids_of(nodes, rows.iter().copied()))],
        &nodes.columns,
        rows,
    )
}

pub fn to_stream(batch: &RecordBatch) -> Vec<u8> {
    let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref()).unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap()
}

/// `how` has all but the tables.
pub fn append_tables(
    store: &Path,
    tables: &Tables,
    how: Append,
    options: &Options,
) -> Result<Appended, BuildError> {
    let folder = TempDir::new().unwrap();
    let tables = tables.iter().enumerate().map(|(index, (name, batch))| {
        let file = folder.path().join(format!("{index}.arrows"));
        std::fs::write(&file, to_stream(batch)).unwrap();
        GivenTable {
            name: name.clone(),
            files: vec![file],
        }
    });
    append(
        store,
        &Append {
            tables: tables.collect(),
            ..how
        },
        options,
    )
}

impl Growing {
    pub fn random(random: &mut Random, stages: usize) -> Self {
        let mut graph = match random.one_in(3) {
            true => layouts::random_graph(random),
            false => graphs::random_of_sizes(random, &[2, 30, 300, 900], &[0, 40, 700, 2_000]),
        };
        if random.one_in(3) {
            graphs::add_reverse(&mut graph, random);
        }
        for nodes in &mut graph.node_types {
            let id = |node: u64| format!("n{:x}", (node + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
            nodes.ids = random
                .one_in(2)
                .then(|| (0..nodes.count.into()).map(id).collect());
        }
        let mut grown = Self::in_stages(graph, random, stages);
        grown.whole = graphs::with_rule_columns(grown.whole, random);
        // A build gives the times of an empty table the dtype of another's.
        for (edges, counts) in grown.whole.edge_types.iter_mut().zip(&grown.edges) {
            edges.time.take_if(|_| counts[0] == 0);
        }
        grown
    }

    /// Sorts the edges by the stage that brings them. Their columns stay with the ids.
    pub fn in_stages(mut whole: Graph, random: &mut Random, stages: usize) -> Self {
        let cut = |of: &Nodes| {
            let least = random
                .choose(&[1, of.count / 2 + 1, of.count])
                .min(of.count);
            let more = u64::from(of.count - least) + 1;
            let mut counts = Vec::from_iter((1..stages).map(|_| least + random.below(more) as u32));
            counts.push(of.count);
            counts.sort_unstable();
            counts
        };
        let nodes = Vec::from_iter(whole.node_types.iter().map(cut));
        let sort = |edges: &mut Edges| {
            let stage_of = |end: usize, node| nodes[end].partition_point(|&count| count <= node);
            // Where none comes later than it must, a build keeps its compact layout.
            let latest = random.choose(&[1, stages as u64]);
            let mut staged = Vec::from_iter(edges.sources.iter().zip(&edges.targets).map(
                |(&from, &to)| {
                    let first =
                        stage_of(edges.source_type, from).max(stage_of(edges.target_type, to));
                    (first.max(random.below(latest) as usize), (from, to))
                },
            ));
            staged.sort_by_key(|edge| edge.0);
            (edges.sources, edges.targets) = staged.iter().map(|edge| edge.1).unzip();
            Vec::from_iter(
                (0..stages).map(|stage| staged.partition_point(|of| of.0 <= stage) as u32),
            )
        };
        let edges = whole.edge_types.iter_mut().map(sort).collect();
        Self {
            whole,
            nodes,
            edges,
        }
    }

    pub fn after(&self, stage: usize) -> Graph {
        let mut graph = self.whole.clone();
        for (nodes, counts) in graph.node_types.iter_mut().zip(&self.nodes) {
            nodes.count = counts[stage];
            nodes.columns = picked(&nodes.columns, &Vec::from_iter(0..nodes.count));
            nodes
                .ids
                .iter_mut()
                .for_each(|ids| ids.truncate(counts[stage] as usize));
        }
        for (edges, counts) in graph.edge_types.iter_mut().zip(&self.edges) {
            edges.columns = picked(&edges.columns, &Vec::from_iter(0..counts[stage]));
            edges.sources.truncate(counts[stage] as usize);
            edges.targets.truncate(counts[stage] as usize);
        }
        graph
    }

    /// The same with both directions of each undirected edge listed, so that they have the ids that
    /// the stages have given them.
    pub fn with_listed_directions(&self, stage: usize) -> Graph {
        let mut graph = self.after(stage);
        for (edges, counts) in graph.edge_types.iter_mut().zip(&self.edges) {
            let of_stage = |(&start, &end): (&u32, &u32)| {
                let cut = |ends: &[u32]| ends[start as usize..end as usize].to_vec();
                let own = Edges {
                    sources: cut(&edges.sources),
                    targets: cut(&edges.targets),
                    undirected: edges.undirected,
                    ..Edges::default()
                };
                own.by_id()
                    .into_iter()
                    .map(move |(source, target, row)| ((source, target), start + row))
            };
            let stages = [0].iter().chain(counts).zip(&counts[..=stage]);
            let (pairs, rows): (Vec<_>, Vec<_>) = stages.flat_map(of_stage).unzip();
            (edges.sources, edges.targets) = pairs.into_iter().unzip();
            (edges.columns, edges.undirected) = (picked(&edges.columns, &rows), false);
        }
        graph
    }

    /// The rows that a stage after the first brings.
    pub fn tables(&self, stage: usize) -> Tables {
        let (graph, rows) = (&self.whole, |counts: &[u32]| -> Range<u32> {
            counts[stage - 1]..counts[stage]
        });
        let nodes = (graph.node_types.iter().zip(&self.nodes)).map(|(of, counts)| {
            (
                of.name.clone(),
                node_table(of, &Vec::from_iter(rows(counts))),
            )
        });
        let edges = graph
            .edge_types
            .iter()
            .zip(&self.edges)
            .map(|(of, counts)| {
                let end = |node_type: usize, ends: &[u32]| {
                    ids_of(
                        &graph.node_types[node_type],
                        rows(counts).map(|row| ends[row as usize]),
                    )
                };
                let ends = vec![
                    ("src", end(of.source_type, &of.sources)),
                    ("dst", end(of.target_type, &of.targets)),
                ];
                (
                    graph.name_of(of),
                    table(ends, &of.columns, &Vec::from_iter(rows(counts))),
                )
            });
        nodes.chain(edges).collect()
    }

    pub fn append(&self, store: &Path, stage: usize) -> Appended {
        append_tables(
            store,
            &self.tables(stage),
            Append::default(),
            &Options::default(),
        )
        .unwrap()
    }

    /// Gives some of the nodes that there are after a stage the `x` and `odd` of others.
    pub fn change_nodes(&mut self, stage: usize, random: &mut Random) -> Tables {
        let change = |(nodes, counts): (&mut Nodes, &Vec<u32>)| {
            let changed = Vec::from_iter((0..counts[stage]).rev().filter(|_| random.one_in(5)));
            let mut rows = Vec::from_iter(0..nodes.count);
            for &node in &changed {
                rows[node as usize] = random.below(nodes.count.into()) as u32;
            }
            (nodes.columns[..2].iter_mut()).for_each(|(_, array)| *array = array.pick(&rows));
            (nodes.name.clone(), node_table(nodes, &changed))
        };
        self.whole
            .node_types
            .iter_mut()
            .zip(&self.nodes)
            .map(change)
            .collect()
    }
}
