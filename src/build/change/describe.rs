//! Brings what a manifest says of its types up to date with an append.

use std::ops::Range;

use hopfeed_store::digest::after_append;
use hopfeed_store::manifest::{ColumnEntry, EdgeTypeEntry, Manifest, NodeTypeEntry};
use hopfeed_store::{
    AppendedEdge, Column, Delta, EdgeType, NewColumn, NewEdges, NewNodes, NodeType, Number, Store,
};

use crate::stages::Summary;

/// `store` is the one that `manifest` describes so far.
pub(super) fn describe(store: &Store, delta: &Delta, manifest: &mut Manifest) {
    let mut first_reached = vec![Vec::new(); store.node_types.len()];
    for ((edges, new), entry) in store
        .edge_types
        .iter()
        .zip(&delta.edges)
        .zip(&mut manifest.edge_types)
    {
        let added_targets = delta.nodes[edges.target].num_added();
        if !new.keys.is_empty() || added_targets > 0 || !new.listed_loops.is_empty() {
            first_reached[edges.target].extend(count_degrees(
                (store, edges),
                new,
                added_targets,
                entry,
            ));
            describe_edges(edges, (new, added_targets), entry);
        }
        if let Some(key) = &mut entry.foreign_key {
            // The store does not know which of the two a filled key was.
            let of_null = key.num_null.min(new.num_filled);
            key.num_null = key.num_null - of_null + new.num_null;
            key.num_dangling =
                key.num_dangling.saturating_sub(new.num_filled - of_null) + new.num_dangling;
        }
    }
    for (index, (nodes, entry)) in store
        .node_types
        .iter()
        .zip(&mut manifest.node_types)
        .enumerate()
    {
        describe_nodes(nodes, &delta.nodes[index], entry);
        if nodes.columns.iter().any(|column| column.is_split()) {
            count_splits(
                (store, index),
                &delta.nodes[index],
                std::mem::take(&mut first_reached[index]),
                entry,
            );
        }
    }
}

/// For nodes that ascend: the in-degree that each has before this append.
fn degrees(store: &Store, edges: &EdgeType, targets: &[u32]) -> Vec<u64> {
    let stored = |&target: &u32| edges.adjacency.stored_span(target).degree;
    let mut degrees = Vec::from_iter(targets.iter().map(stored));
    for segment in &store.segments {
        let mut rest = segment.edges(&edges.name);
        for (&target, degree) in targets.iter().zip(&mut degrees) {
            rest = &rest[gallop(rest, |edge| edge.target < target)..];
            *degree += gallop(rest, |edge| edge.target == target) as u64;
        }
    }
    degrees
}

/// `partition_point`, in steps that grow with the result and not with the list.
fn gallop(edges: &[AppendedEdge], holds: impl Fn(&AppendedEdge) -> bool) -> usize {
    let mut end = 1;
    while edges.get(end - 1).is_some_and(&holds) {
        end *= 2;
    }
    end / 2 + edges[end / 2..(end - 1).min(edges.len())].partition_point(holds)
}

/// Returns the targets that had no in-edge of this type, and have one now.
fn count_degrees(
    (store, edges): (&Store, &EdgeType),
    new: &NewEdges,
    added_targets: u32,
    entry: &mut EdgeTypeEntry,
) -> Vec<u32> {
    let mut all = Vec::from_iter(new.keys.iter().map(|key| key.target));
    all.sort_unstable();
    let lists = || all.chunk_by(u32::eq);
    let targets = Vec::from_iter(lists().map(|list| list[0]));
    let known = targets.partition_point(|&target| target < edges.adjacency.num_targets());
    let mut before = degrees(store, edges, &targets[..known]);
    before.resize(targets.len(), 0);
    let (histogram, bits) = (&mut entry.degree_histogram, |degree: u64| {
        (u64::BITS - degree.leading_zeros()) as usize
    });
    histogram.resize(bits(u64::MAX) + 1, 0);
    histogram[0] += u64::from(added_targets);
    for (list, &before) in lists().zip(&before) {
        let degree = before + list.len() as u64;
        histogram[bits(before)] = histogram[bits(before)].saturating_sub(1);
        histogram[bits(degree)] += 1;
        entry.max_degree = entry.max_degree.max(degree);
    }
    while histogram.pop_if(|count| *count == 0).is_some() {}
    let first = targets
        .into_iter()
        .zip(before)
        .filter(|&(_, degree)| degree == 0);
    first.map(|(target, _)| target).collect()
}

fn describe_edges(
    edges: &EdgeType,
    (new, added_targets): (&NewEdges, u32),
    entry: &mut EdgeTypeEntry,
) {
    (entry.files_digest).get_or_insert_with(|| (entry.digest.clone(), entry.added_loops.clone()));
    for &id in &new.listed_loops {
        let around = |ids: &Range<u64>| match ids.contains(&id) {
            true => [ids.start..id, id + 1..ids.end],
            false => [ids.clone(), 0..0],
        };
        entry.added_loops = entry.added_loops.iter().flat_map(around).collect();
    }
    entry.added_loops.push(new.added_loops.clone());
    entry.added_loops.retain(|ids| !ids.is_empty());
    let keys = new.keys.iter().map(|key| {
        [
            u64::from(key.target) << 32 | u64::from(key.source),
            key.time,
        ]
    });
    let keys = Vec::from_iter(keys);
    let rest = format!(
        "{added_targets} {:?} {:?}",
        new.added_loops, new.listed_loops
    );
    entry.digest = after_append(
        &entry.digest,
        &[bytemuck::cast_slice(&keys), rest.as_bytes()],
    );
    entry.former_digest = None;
    if new.keys.is_empty() {
        return;
    }
    entry.num_appended += new.keys.len() as u64;
    // They are about the rows of the build's input, which are no longer all.
    entry.slots = None;
    for ((column, rows), of) in edges
        .columns
        .iter()
        .zip(&new.columns)
        .zip(&mut entry.columns)
    {
        describe_column(column, rows, entry.digest.as_bytes(), of);
    }
}

fn describe_nodes(nodes: &NodeType, new: &NewNodes, entry: &mut NodeTypeEntry) {
    if new.num_added() > 0 {
        let ids = [&new.keys, bytemuck::cast_slice(&new.key_ends)];
        entry.digest = Some(after_append(&entry.digest(), &ids));
        entry.num_appended += u64::from(new.num_added());
    }
    for ((column, rows), of) in nodes
        .columns
        .iter()
        .zip(&new.columns)
        .zip(&mut entry.columns)
    {
        describe_column(column, rows, bytemuck::cast_slice(&new.updated), of);
        if column.is_scalar() && of.frame.is_none() && of.class_names.is_empty() {
            summarize(column, (&rows.forms[0], &new.updated), of);
        }
    }
}

/// `places` stands for where the rows go.
fn describe_column(
    column: &std::sync::Arc<Column>,
    new: &NewColumn,
    places: &[u8],
    entry: &mut ColumnEntry,
) {
    let classes = format!("{:?}", new.classes);
    let chain = |digest: &mut String, of_files: &mut Option<String>, rows: &[u8]| {
        of_files.get_or_insert_with(|| digest.clone());
        *digest = after_append(digest, &[rows, &new.values, places, classes.as_bytes()]);
    };
    for (form, rows) in column.forms().zip(&new.forms) {
        match entry
            .quantized
            .iter_mut()
            .find(|copy| Some(copy.dtype) == form.quantization())
        {
            Some(copy) => chain(&mut copy.digest, &mut copy.files_digest, rows),
            None => chain(&mut entry.digest, &mut entry.files_digest, rows),
        }
    }
    if entry.is_only_quantized() {
        entry.digest = entry.quantized[0].digest.clone();
    }
    if let Some(values) = &mut entry.values {
        values.num_appended += (new.values.len() / values.dtype.size()) as u64;
    }
    entry.class_names.extend(new.classes.iter().cloned());
    if !entry.class_names.is_empty() {
        entry.num_classes = Some(entry.class_names.len() as u64);
    }
}

/// The range and the count of classes still cover the values that an update has replaced.
fn summarize(column: &Column, (rows, updated): (&[u8], &[u32]), entry: &mut ColumnEntry) {
    let (mut summary, dtype) = (Summary::default(), column.dtype);
    rows.chunks_exact(dtype.size())
        .for_each(|value| summary.add(dtype, value));
    entry.num_classes = entry
        .num_classes
        .zip(summary.num_classes(dtype))
        .map(|(old, new)| old.max(new));
    let (Some(all), new) = (&mut entry.summary, summary.entry(dtype)) else {
        return;
    };
    let replaced = updated
        .iter()
        .filter(|&&node| column.number(node.into()).is_nan());
    all.num_nan = (all.num_nan + new.num_nan).saturating_sub(replaced.count() as u64);
    let ends = all.range.iter().chain(&new.range).flatten();
    let ends = Vec::from_iter(ends.filter_map(|end| end.parse::<Number>().ok()));
    let order = |one: &&Number, other: &&Number| one.compare(**other).expect("no end is NaN");
    let range = ends.iter().min_by(order).zip(ends.iter().max_by(order));
    all.range = range.map(|(least, most)| [least.to_string(), most.to_string()]);
}

/// `first_reached` are the nodes that have got their first in-edge of some type.
fn count_splits(
    (store, index): (&Store, usize),
    new: &NewNodes,
    mut first_reached: Vec<u32>,
    entry: &mut NodeTypeEntry,
) {
    let nodes = &store.node_types[index];
    first_reached.sort_unstable();
    let added = nodes.count..nodes.count + new.num_added();
    let rows = Vec::from_iter(added.chain(new.updated.iter().copied()).zip(0..));
    let mut changed = Vec::from_iter(rows.iter().map(|&(node, row)| (node, Some(row))));
    changed.extend(first_reached.iter().map(|&node| (node, None)));
    changed.sort_unstable_by_key(|&(node, row): &(u32, Option<usize>)| (node, row.is_none()));
    changed.dedup_by_key(|(node, _)| *node);
    let known = Vec::from_iter(
        changed
            .iter()
            .map(|of| of.0)
            .filter(|&node| node < nodes.count),
    );
    let mut was_reached = vec![false; changed.len()];
    for edges in store
        .edge_types
        .iter()
        .filter(|edges| edges.target == index)
    {
        let degrees = degrees(store, edges, &known);
        (was_reached.iter_mut().zip(degrees)).for_each(|(was, degree)| *was |= degree > 0);
    }
    for (at, (column, entry)) in nodes.columns.iter().zip(&mut entry.columns).enumerate() {
        let Some(mut size) = entry.num_true() else {
            continue;
        };
        for (&(node, row), &was_reached) in changed.iter().zip(&was_reached) {
            let was_in = node < nodes.count && column.rows.row(node.into()) != [0];
            let is_in = row.map_or(was_in, |row| new.columns[at].forms[0][row] != 0);
            let is_reached = was_reached || first_reached.binary_search(&node).is_ok();
            size = size + u64::from(is_in) - u64::from(was_in);
            let unreached = entry.num_unreached + u64::from(is_in && !is_reached);
            entry.num_unreached = unreached.saturating_sub((was_in && !was_reached).into());
        }
        entry.split_size = Some(size);
    }
}
