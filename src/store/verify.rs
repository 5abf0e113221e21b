//! The full check of a store: checksums, then structure, then digests. It reads every byte.

use std::path::Path;
use std::sync::Arc;

use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use super::manifest::Manifest;
use super::quantization::{FloatReader, Ranges};
use super::ragged::ListSpan;
use super::{
    Column, Edge, EdgeType, NEVER, NodeType, Rows, Store, StoreError, digest, verify_files,
};

pub fn verify(folder: &Path) -> Result<Store, StoreError> {
    verify_store(folder, Store::open_unchecked(folder)?)
}

/// Also takes a store whose edge ids have yet to be migrated.
pub fn verify_unmigrated(folder: &Path, manifest: &Manifest) -> Result<(), StoreError> {
    verify_store(folder, Store::open_with(folder, manifest.clone())?).map(drop)
}

fn verify_store(folder: &Path, store: Store) -> Result<Store, StoreError> {
    verify_files(folder, &Vec::from_iter(store.manifest.files()))?;
    store.node_types.iter().try_for_each(verify_nodes)?;
    let outdated = Vec::from_iter(store.manifest.outdated_types());
    for (index, edges) in store.edge_types.iter().enumerate() {
        let sources = &store.node_types[edges.source];
        match &store.manifest.edge_types[index].slots {
            Some(slots) if outdated.contains(&index) => verify_edges(edges, sources, slots.rows)?,
            _ => {
                verify_edges(edges, sources, edges.adjacency.num_edges())?;
                verify_ids_are_dense(edges)?;
            }
        }
    }
    Ok(store)
}

fn check(holds: bool, what: &str, problem: &str) -> Result<(), StoreError> {
    if holds {
        return Ok(());
    }
    Err(StoreError::Damaged {
        what: what.into(),
        problem: problem.into(),
    })
}

/// `sum` adds up the hashes of some rows, as the column's digest does.
fn verify_column(column: &Arc<Column>, sum: impl Fn(&Rows) -> u128) -> Result<(), StoreError> {
    let what = format!("the column {:?}", column.name);
    for form in column.forms() {
        let (dtype, shape, sum) = (form.dtype, &form.row_shape, sum(&form.rows));
        let found = match &form.codec {
            Some(codec) => digest::of_quantized(codec, dtype, shape, sum),
            None => digest::of_column(dtype, shape, sum),
        };
        check(found == form.digest, &what, "its digest is wrong")?;
    }
    let are_its_own = column.copies.iter().all(|copy| is_copy_of(column, copy));
    check(are_its_own, &what, "a quantized copy has other rows")
}

fn is_copy_of(column: &Column, copy: &Column) -> bool {
    let (codec, all) = (
        copy.codec.as_ref().expect("it is a copy"),
        0..column.rows.count(),
    );
    if let Some(levels) = &codec.levels
        && Ranges::of_column(column, all.clone(), &NEVER)
            .levels(column.dtype)
            .as_ref()
            != Ok(levels)
    {
        return false;
    }
    let bytes = codec.record_bytes();
    let scratch = || (FloatReader::of(column), vec![0u16; bytes.div_ceil(2)]);
    let is_same = |(reader, words): &mut (FloatReader, Vec<u16>), row| {
        let record = &mut bytemuck::cast_slice_mut(words)[..bytes];
        let fits = codec.encode_record(reader.read(column.rows.row(row)), record);
        fits.is_some() && record == copy.rows.row(row)
    };
    all.into_par_iter()
        .map_init(scratch, is_same)
        .all(|same| same)
}

fn verify_nodes(nodes: &NodeType) -> Result<(), StoreError> {
    let what = format!("the index of the ids of {:?}", nodes.name);
    check(nodes.original_ids.is_indexed(), &what, "it is out of order")?;
    for column in &nodes.columns {
        match &column.values {
            Some(values) => verify_ragged(column, values)?,
            None => verify_column(column, |rows| {
                digest::sum_over_nodes(nodes.count, |node| rows.row(node.into()))
            })?,
        }
        if let Some(split) = column.split() {
            let marked = (0..nodes.count).filter(|&node| column.rows.row(node.into()) != [0]);
            let what = format!("the split {:?}", column.name);
            let agrees = marked.eq(split.iter().copied());
            check(agrees, &what, "its list differs from its mask")?;
        }
    }
    Ok(())
}

fn verify_ragged(column: &Column, values: &Column) -> Result<(), StoreError> {
    let (what, problem) = (
        format!("the column {:?}", column.name),
        "its spans do not cover its values",
    );
    let (nodes, bounds) = (column.rows.bounds(), values.rows.bounds());
    let (mut sum, mut next) = (0u128, 0);
    for partition in 0..nodes.sizes().len() {
        let end = bounds.start(partition + 1);
        for node in nodes.start(partition)..nodes.start(partition + 1) {
            let span = ListSpan(bytemuck::cast_slice(column.rows.row(node)));
            let count = span.num_values();
            check(span.start() == next && count <= end - next, &what, problem)?;
            sum = sum.wrapping_add(span.hash(values.rows.run(next, count), node));
            next += count;
        }
        check(next == end, &what, problem)?;
    }
    let spans = digest::of_column(column.dtype, &column.row_shape, sum);
    let found = digest::of_ragged(values.dtype, &spans);
    check(found == column.digest, &what, "its digest is wrong")
}

/// Compares sums of hashes, which takes no memory.
fn verify_ids_are_dense(edges: &EdgeType) -> Result<(), StoreError> {
    let (adjacency, hash) = (&edges.adjacency, |id: u64| {
        u128::from(xxh3_64(&id.to_le_bytes()))
    });
    let targets = (0..adjacency.num_targets()).into_par_iter();
    let ids = targets.flat_map_iter(|target| adjacency.in_edges(target).map(|edge| edge.id));
    let dense: u128 = (0..adjacency.num_edges()).into_par_iter().map(hash).sum();
    let what = format!("the edge type {:?}", edges.name);
    check(
        ids.map(hash).sum::<u128>() == dense,
        &what,
        "an id is used twice",
    )
}

fn verify_edges(edges: &EdgeType, sources: &NodeType, num_ids: u64) -> Result<(), StoreError> {
    let what = format!("the edge type {:?}", edges.name);
    let adjacency = &edges.adjacency;
    for (partition, size) in adjacency.records().bounds().sizes().enumerate() {
        let offsets = adjacency.offsets(partition);
        let covers = offsets[0] == 0 && offsets.last() == Some(&size) && offsets.is_sorted();
        check(covers, &what, "its offsets do not cover its edges")?;
    }
    let time = |position: u64, edge: Edge| match (&edges.time, &sources.time) {
        (Some(own), _) => own.dtype.order_key(own.rows.row(position)),
        (None, Some(time)) => time.dtype.order_key(time.rows.row(edge.source.into())),
        (None, None) => 0,
    };
    let well_formed = (0..adjacency.num_targets()).into_par_iter().all(|target| {
        (adjacency.in_edges(target)).all(|edge| edge.source < sources.count && edge.id < num_ids)
            && ((adjacency.span(target).first..).zip(adjacency.in_edges(target)))
                .map(|(position, edge)| (time(position, edge), edge))
                .is_sorted()
    });
    check(well_formed, &what, "edges are out of order or of range")?;

    let sum = |rows: &Rows| {
        digest::sum_over_nodes(adjacency.num_targets(), |node| {
            let span = adjacency.span(node);
            rows.run(span.first, span.degree)
        })
    };
    let found = digest::of_edge_type(
        num_ids,
        edges.undirected,
        &edges.added_loops,
        sum(adjacency.records()),
    );
    check(found == edges.digest, &what, "its digest is wrong")?;
    (edges.columns.iter()).try_for_each(|column| verify_column(column, sum))
}
