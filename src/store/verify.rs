//! The full check of a store: checksums, then structure, then digests. It reads every byte.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;

use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use super::digest::EdgeHasher;
use super::frame::FrameEntry;
use super::manifest::{ColumnEntry, EdgeTypeEntry, Manifest, NodeTypeEntry, QuantizedEntry};
use super::opening::Opening;
use super::quantization::{FloatReader, Ranges};
use super::ragged::ListSpan;
use super::{
    Adjacency, Column, Edge, EdgeType, IdLayout, NEVER, NodeType, Rows, Store, StoreError, digest,
    verify_files,
};

/// Checks the newest version, and the checksums of the earlier ones' files.
pub fn verify(folder: &Path) -> Result<Store, StoreError> {
    let files = verify_files_of(folder, Store::open_unchecked(folder)?)?;
    if files.manifest.segments.is_empty() {
        return Ok(files);
    }
    let store = Store::map(Manifest::clone(&files.manifest), Opening::whole(folder))?;
    for (nodes, entry) in store.node_types.iter().zip(&store.manifest.node_types) {
        verify_lists(nodes)?;
        for (column, entry) in nodes.columns.iter().zip(&entry.columns) {
            let count = column.split().map(|split| split.len() as u64);
            let what = format!("the split {:?}", column.name);
            check(count == entry.num_true(), &what, "its size is wrong")?;
        }
    }
    for edges in &store.edge_types {
        let sources = &store.node_types[edges.source];
        verify_order(edges, sources, edges.adjacency.num_edges())?;
        verify_ids_are_dense(edges)?;
    }
    Ok(store)
}

/// Also takes a store whose edge ids have yet to be migrated.
pub fn verify_unmigrated(folder: &Path, manifest: &Manifest) -> Result<(), StoreError> {
    verify_files_of(folder, Store::open_files(folder, manifest.clone())?).map(drop)
}

/// For a store that was opened without its appends.
fn verify_files_of(folder: &Path, store: Store) -> Result<Store, StoreError> {
    verify_files(folder, &Vec::from_iter(store.manifest.all_files()))?;
    (store.node_types.iter().zip(&store.manifest.node_types)).try_for_each(verify_nodes)?;
    let outdated = Vec::from_iter(store.manifest.outdated_types());
    for (index, edges) in store.edge_types.iter().enumerate() {
        let (sources, entry) = (
            &store.node_types[edges.source],
            &store.manifest.edge_types[index],
        );
        match &entry.slots {
            Some(slots) if outdated.contains(&index) => {
                verify_edges((edges, entry), sources, slots.rows)?
            }
            _ => {
                verify_edges((edges, entry), sources, edges.adjacency.num_edges())?;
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
fn verify_column(
    (column, entry): (&Arc<Column>, &ColumnEntry),
    sum: impl Fn(&Rows) -> u128,
) -> Result<(), StoreError> {
    let what = format!("the column {:?}", column.name);
    for form in column.forms() {
        let (dtype, shape, sum) = (form.dtype, &form.row_shape, sum(&form.rows));
        let (found, of_files) = match &form.codec {
            Some(codec) => {
                let copy = entry
                    .quantized
                    .iter()
                    .find(|of| of.dtype == codec.quantization);
                let of_files = copy.and_then(|of| of.files_digest.as_ref());
                (digest::of_quantized(codec, dtype, shape, sum), of_files)
            }
            None => {
                let rows = digest::of_column(dtype, shape, sum);
                (
                    with_features(rows, entry.frame.as_ref()),
                    entry.files_digest.as_ref(),
                )
            }
        };
        check(
            found == *of_files.unwrap_or(&form.digest),
            &what,
            "its digest is wrong",
        )?;
    }
    let is_its_own = |(copy, of): (&Arc<Column>, &QuantizedEntry)| {
        is_copy_of(column, copy, of.files_digest.is_some())
    };
    let are_its_own = column.copies.iter().zip(&entry.quantized).all(is_its_own);
    check(are_its_own, &what, "a quantized copy has other rows")
}

fn with_features(rows: String, frame: Option<&FrameEntry>) -> String {
    frame
        .map(|frame| digest::of_frame(&rows, frame))
        .unwrap_or(rows)
}

/// A copy that `was_appended` to keeps the levels of the rows that it was made from.
fn is_copy_of(column: &Column, copy: &Column, was_appended: bool) -> bool {
    let (codec, all) = (
        copy.codec.as_ref().expect("it is a copy"),
        0..column.rows.count(),
    );
    if let Some(levels) = &codec.levels
        && !was_appended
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
        let (values, stored) = (reader.read(column.rows.row(row)), copy.rows.row(row));
        codec.encode_record(values, record).is_some() && record == stored
            || was_appended
                && codec.encode_later_record(values, record).is_some()
                && record == stored
    };
    all.into_par_iter()
        .map_init(scratch, is_same)
        .all(|same| same)
}

fn verify_nodes((nodes, entry): (&NodeType, &NodeTypeEntry)) -> Result<(), StoreError> {
    for (column, entry) in nodes.columns.iter().zip(&entry.columns) {
        match &column.values {
            Some(values) => verify_ragged(column, entry, values)?,
            None => verify_column((column, entry), |rows| {
                digest::sum_over_nodes(nodes.count, |node| rows.row(node.into()))
            })?,
        }
    }
    verify_lists(nodes)
}

fn verify_lists(nodes: &NodeType) -> Result<(), StoreError> {
    let what = format!("the index of the ids of {:?}", nodes.name);
    check(nodes.original_ids.is_indexed(), &what, "it is out of order")?;
    for column in &nodes.columns {
        if let Some(split) = column.split() {
            let marked = (0..nodes.count).filter(|&node| column.rows.row(node.into()) != [0]);
            let what = format!("the split {:?}", column.name);
            let agrees = marked.eq(split.iter().copied());
            check(agrees, &what, "its list differs from its mask")?;
        }
    }
    Ok(())
}

fn verify_ragged(column: &Column, entry: &ColumnEntry, values: &Column) -> Result<(), StoreError> {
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
            sum = sum.wrapping_add(span.hash(values.rows.stored_run(next, count), node));
            next += count;
        }
        check(next == end, &what, problem)?;
    }
    let spans = digest::of_column(column.dtype, &column.row_shape, sum);
    let found = with_features(
        digest::of_ragged(values.dtype, &spans),
        entry.frame.as_ref(),
    );
    check(
        found == *entry.files_digest.as_ref().unwrap_or(&entry.digest),
        &what,
        "its digest is wrong",
    )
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

fn sum_with_ids(adjacency: &Adjacency) -> u128 {
    let hash = |hasher: &mut EdgeHasher, node: u32| {
        let span = adjacency.span(node);
        let edge_at = |position| Ok::<_, Infallible>(adjacency.edge(position));
        let Ok(hash) = hasher.hash(node.into(), span.first..span.first + span.degree, edge_at);
        hash
    };
    ((0..adjacency.num_targets()).into_par_iter())
        .map_init(|| EdgeHasher::new(adjacency.id_dtype()), hash)
        .reduce(|| 0, u128::wrapping_add)
}

fn verify_order(edges: &EdgeType, sources: &NodeType, num_ids: u64) -> Result<(), StoreError> {
    let what = format!("the edge type {:?}", edges.name);
    let adjacency = &edges.adjacency;
    let covers = adjacency.offsets.cover_all_edges();
    check(covers, &what, "its offsets do not cover its edges")?;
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
    check(well_formed, &what, "edges are out of order or of range")
}

fn verify_edges(
    (edges, entry): (&EdgeType, &EdgeTypeEntry),
    sources: &NodeType,
    num_ids: u64,
) -> Result<(), StoreError> {
    verify_order(edges, sources, num_ids)?;
    let (what, adjacency) = (format!("the edge type {:?}", edges.name), &edges.adjacency);

    let sum = |rows: &Rows| {
        digest::sum_over_nodes(adjacency.num_targets(), |node| {
            let span = adjacency.span(node);
            rows.stored_run(span.first, span.degree)
        })
    };
    let of_edges = match adjacency.id_layout() {
        IdLayout::Stored => sum(adjacency.records()),
        IdLayout::Source | IdLayout::Position => sum_with_ids(adjacency),
    };
    let (expected, loops) =
        (entry.files_digest.clone()).unwrap_or((entry.digest.clone(), entry.added_loops.clone()));
    let found = digest::of_edge_type(num_ids, edges.undirected, &loops, of_edges);
    check(found == expected, &what, "its digest is wrong")?;
    (edges.columns.iter().zip(&entry.columns)).try_for_each(|column| verify_column(column, sum))
}
