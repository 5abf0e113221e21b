//! A graph described for a person.

use std::io::{self, Write};

use bytesize::ByteSize;
use hopfeed_proto::{ColumnInfo, EdgeTypeInfo, GraphInfo, NodeTypeInfo};
use hopfeed_store::frame::Stype;
use hopfeed_store::quantization::Quantization;
use hopfeed_store::{Dtype, MAX_ROW_BYTES, reverse_of, row_bytes};

use super::Outcome;
use super::column_summary::{of_feature, of_values, some_names};

const BAR_WIDTH: u64 = 40;

fn size(bytes: u64) -> bytesize::Display {
    ByteSize(bytes).display().si()
}

pub fn print(graph: &GraphInfo) -> Outcome {
    let out = &mut io::stdout().lock();
    let (name, bytes) = (graph.name.escape_debug(), size(graph.bytes));
    writeln!(
        out,
        "{name}: {bytes}, format {}, partitions {}, version {}",
        graph.format_version, graph.num_partitions, graph.version
    )?;
    for nodes in &graph.node_types {
        let ids = if nodes.text_ids { ", text ids" } else { "" };
        writeln!(out, "  {}: {} nodes{ids}", nodes.name, nodes.num_nodes)?;
        print_columns(out, &nodes.columns, nodes.num_nodes, &nodes.time_column)?;
    }
    for edges in &graph.edge_types {
        let direction = if edges.undirected { ", undirected" } else { "" };
        let loops =
            (edges.num_added_loops > 0).then(|| format!(", {} added loops", edges.num_added_loops));
        let keys = (edges.num_null_keys.zip(edges.num_dangling_keys))
            .map(|(null, dangling)| format!(", {null} null keys, {dangling} dangling keys"));
        writeln!(
            out,
            "  {}: {} edges{direction}{}",
            edges.name,
            edges.num_edges,
            loops.or(keys).unwrap_or_default()
        )?;
        print_columns(out, &edges.columns, edges.num_edges, &edges.time_column)?;
        print_degrees(out, edges)?;
    }
    for note in graph
        .node_types
        .iter()
        .filter_map(|nodes| direction_note(graph, nodes))
    {
        writeln!(out, "note: {note}")?;
    }
    Ok(())
}

fn print_columns(
    out: &mut impl Write,
    columns: &[ColumnInfo],
    rows: u64,
    time: &str,
) -> io::Result<()> {
    for column in columns {
        let (name, dtype, shape) = (
            &column.name,
            &column.dtype,
            [&[rows], &column.row_shape[..]].concat(),
        );
        write!(out, "    {name:<12} {dtype:<8} {shape:?}")?;
        if let Some(values) = column.num_values {
            write!(out, " lists of {values} values in all")?;
        } else if !column.is_only_quantized {
            let bytes = dtype.parse().map_or(0, |dtype| row_bytes(dtype, &shape));
            write!(out, ", {}", size(bytes as u64))?;
        }
        for copy in &column.quantized {
            let width = row_bytes(Dtype::Uint8, &column.row_shape).min(MAX_ROW_BYTES);
            let record = (copy.parse()).map_or(0, |copy: Quantization| copy.record_bytes(width));
            let kept = match column.is_only_quantized {
                true => "kept only",
                false => "a copy",
            };
            let bytes = size(rows.saturating_mul(record as u64));
            write!(out, ", {kept} in {copy} ({bytes})")?;
        }
        if let Some(members) = column.split_size {
            write!(out, ", {members} true")?;
        }
        if let names @ [_, ..] = &column.class_names[..] {
            write!(out, ", {} classes: {}", names.len(), some_names(names))?;
        }
        let unit = match (column.is_timestamp, column.is_seconds) {
            (true, _) => ", nanoseconds since 1970",
            (_, true) => ", seconds since 1970",
            _ => "",
        };
        let role = if name == time { ", the time" } else { "" };
        writeln!(out, "{unit}{role}{}", of_values(column, rows))?;
        if column.stype != Stype::Embedding.to_string() {
            for feature in &column.features {
                writeln!(out, "      {}", of_feature(feature, rows))?;
            }
        }
    }
    Ok(())
}

fn print_degrees(out: &mut impl Write, edges: &EdgeTypeInfo) -> io::Result<()> {
    let histogram = &edges.degree_histogram;
    let (nodes, tallest) = (
        histogram
            .iter()
            .fold(0, |sum: u64, &count| sum.saturating_add(count)),
        histogram.iter().max(),
    );
    let Some(&tallest) = tallest.filter(|_| edges.num_edges > 0) else {
        return Ok(());
    };
    let mean = edges.num_edges as f64 / nodes as f64;
    writeln!(
        out,
        "    in-degree: mean {mean:.1}, largest {}",
        edges.max_degree
    )?;
    for (bits, &count) in (0..=u64::BITS)
        .zip(histogram)
        .filter(|(_, count)| **count > 0)
    {
        let degrees = match bits {
            0 | 1 => bits.to_string(),
            _ => format!("{}-{}", 1u128 << (bits - 1), (1u128 << bits) - 1),
        };
        let bar = "#".repeat(count.saturating_mul(BAR_WIDTH).div_ceil(tallest) as usize);
        writeln!(out, "    {degrees:>21} {count:>11} {bar}")?;
    }
    Ok(())
}

/// Sampling follows in-edges, so a seed that only has out-edges learns from nothing.
fn direction_note(graph: &GraphInfo, nodes: &NodeTypeInfo) -> Option<String> {
    let ends = |edges: &EdgeTypeInfo| {
        let names: Vec<String> = edges.name.split('/').map(String::from).collect();
        <[String; 3]>::try_from(names).unwrap_or_default()
    };
    let is_one_way = |edges: &&EdgeTypeInfo| {
        let [source, relation, target] = ends(edges);
        let has_reverse = graph.edge_types.iter().map(ends).any(|[from, other, to]| {
            let is_paired = other == reverse_of(&relation) || relation == reverse_of(&other);
            is_paired && (from, to) == (target.clone(), source.clone())
        });
        source == nodes.name && edges.num_edges > 0 && !edges.undirected && !has_reverse
    };
    let one_way = graph.edge_types.iter().find(is_one_way)?;

    let splits = nodes
        .columns
        .iter()
        .filter(|column| column.name.ends_with("_mask"));
    let mut seeds: Vec<(u64, u64, String)> = splits
        .filter_map(|mask| {
            Some((
                mask.num_unreached,
                mask.split_size?,
                format!("seeds in {}", mask.name),
            ))
        })
        .collect();
    let incoming: Vec<_> = (graph.edge_types.iter())
        .filter(|edges| ends(edges)[2] == nodes.name)
        .collect();
    match incoming[..] {
        _ if !seeds.is_empty() => {}
        [] => seeds.push((nodes.num_nodes, nodes.num_nodes, "nodes".into())),
        [only] => seeds.push((
            *only.degree_histogram.first()?,
            nodes.num_nodes,
            "nodes".into(),
        )),
        _ => {}
    }
    let (unreached, all, what) = seeds
        .into_iter()
        .find(|(unreached, all, _)| *unreached > all / 10)?;
    let remedy = match ends(one_way)[2] == nodes.name {
        true => "--undirected was probably meant",
        false => "--undirected (`reverse = true` in a spec) was probably meant",
    };
    Some(format!(
        "{}: {unreached} of {all} {what} have no in-edges, so they get no neighbours. If {} lists \
         each edge in one direction only, {remedy}.",
        nodes.name, one_way.name
    ))
}
