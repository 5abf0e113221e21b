//! Writes the types that appends have changed as a build would have, from the opened store.
//!
//! Its rows are read through their layers in order, so nothing is sorted but the index of the ids.

use std::ops::Range;
use std::sync::Arc;

use hopfeed_store::manifest::{
    ColumnEntry, EdgeTypeEntry, Manifest, NodeTypeEntry, OriginalIdsEntry,
};
use hopfeed_store::ragged::{ListSpan, START_WORDS};
use hopfeed_store::{
    Adjacency, BitBlock, Column, EdgeType, IdLayout, NodeType, OffsetLayout, Rows, Store, digest,
    id_hash,
};

use super::Space;
use super::offsets::Offsets;
use super::partition::{draft_files, even_bounds};
use super::seal::Sealing;
use crate::Result;
use crate::work::{RowFiles, Task, Work};

/// A hash and a number, while they are sorted.
const BYTES_FOR_ID: u64 = 16;

struct Compactor<'a> {
    work: &'a Work,
    /// No file of another compaction has this in its stem.
    version: u64,
}

/// Returns the store's manifest without segments.
pub fn compact_files(work: &Work, store: &Store, check_disk: bool) -> Result<Manifest> {
    let space = Space {
        store: store.bytes(),
        ..Space::default()
    };
    space.check(work, check_disk)?;
    let mut manifest = Manifest::clone(&store.manifest);
    let compactor = Compactor {
        work,
        version: manifest.version,
    };
    for (index, (nodes, entry)) in store
        .node_types
        .iter()
        .zip(&mut manifest.node_types)
        .enumerate()
    {
        if entry.num_appended > 0 {
            entry.bounds = balance(store, index)?;
            compactor.ids((index, nodes), entry)?;
            entry.num_appended = 0;
        }
        let columns = nodes.columns.iter().zip(&mut entry.columns).enumerate();
        for (place, (column, of)) in columns.filter(|(_, (column, _))| column.rows.has_layers()) {
            compactor.column(
                (&format!("nodes{index}-column{place}"), column),
                (&entry.bounds, None),
                of,
            )?;
        }
    }
    for (index, (edges, entry)) in store
        .edge_types
        .iter()
        .zip(&mut manifest.edge_types)
        .enumerate()
    {
        let targets = &manifest.node_types[edges.target].bounds;
        if entry.num_appended > 0 || *targets != store.manifest.node_types[edges.target].bounds {
            compactor.edges((index, edges), targets, entry)?;
        }
    }
    manifest.segments.clear();
    Ok(manifest)
}

/// The position of a node's first in-edge, or the end of all.
fn edges_before(adjacency: &Adjacency, node: u64) -> u64 {
    match node < adjacency.num_targets().into() {
        true => adjacency.span(node as u32).first,
        false => adjacency.num_edges(),
    }
}

fn balance(store: &Store, node_type: usize) -> Result<Vec<u64>> {
    let row_bytes = |columns: &[Arc<Column>]| {
        columns
            .iter()
            .map(|of| of.rows.row_bytes() as u128)
            .sum::<u128>()
    };
    let nodes = &store.node_types[node_type];
    even_bounds(nodes.count.into(), store.manifest.num_partitions, |node| {
        let incoming = store
            .edge_types
            .iter()
            .filter(|edges| edges.target == node_type);
        let of_edges = incoming.map(|edges| {
            u128::from(edges_before(&edges.adjacency, node)) * (8 + row_bytes(&edges.columns))
        });
        Ok(u128::from(node) * (1 + row_bytes(&nodes.columns)) + of_edges.sum::<u128>())
    })
}

/// `None` where it is the digest itself.
fn unless_same(of_files: String, digest: &str) -> Option<String> {
    (of_files != digest).then_some(of_files)
}

impl Compactor<'_> {
    fn files(&self, stem: &str, bounds: &[u64], row_bytes: usize) -> RowFiles {
        draft_files(
            self.work,
            &format!("{stem}-v{}", self.version),
            bounds,
            row_bytes,
        )
    }

    fn path(&self, stem: &str) -> std::path::PathBuf {
        self.work.drafts.join(format!("{stem}-v{}", self.version))
    }

    fn ids(&self, (index, nodes): (usize, &NodeType), entry: &mut NodeTypeEntry) -> Result<()> {
        let (work, ids, count) = (self.work, &nodes.original_ids, u64::from(nodes.count));
        if let Some(first) = ids.counted_from() {
            entry.first_id = first;
            return Ok(());
        }
        let [keys, offsets, order] =
            ["keys", "offsets", "order"].map(|of| self.path(&format!("nodes{index}-id-{of}")));
        let (kind, capacity) = (ids.kind(), work.budget.store_buffer(2));
        let key_bytes = work.once(|task| {
            let [mut of_keys, mut of_offsets] =
                [&keys, &offsets].map(|path| task.sink(path.clone(), 0, capacity));
            let mut end = 0u64;
            for node in 0..=nodes.count {
                if !kind.is_fixed() {
                    of_offsets.write(&end.to_le_bytes())?;
                }
                if node < nodes.count {
                    end +=
                        ids.with_key(node, |key| of_keys.write(key).map(|()| key.len() as u64))?;
                }
            }
            of_keys.finish().and(of_offsets.finish()).map(|()| end)
        })?;
        // Each task takes a range of hashes, so that it can sort its nodes in memory.
        let parts = (count * BYTES_FOR_ID)
            .div_ceil(work.budget.part_limit())
            .max(1);
        let tasks = Vec::from_iter((0..parts).map(|part| (part, count)));
        work.stage(("indexing ids", "nodes"), &tasks, |task, &part| {
            let (mut own, mut before) = (Vec::new(), 0);
            for node in 0..nodes.count {
                let hash = ids.with_key(node, id_hash);
                let of = ((u128::from(hash) * u128::from(parts)) >> 64) as u64;
                before += u64::from(of < part);
                own.extend((of == part).then_some((hash, node)));
            }
            let by_key =
                |one, other| ids.with_key(one, |one| ids.with_key(other, |other| one.cmp(other)));
            own.sort_unstable_by(|one, other| {
                one.0.cmp(&other.0).then_with(|| by_key(one.1, other.1))
            });
            let mut sink = task.sink(order.clone(), 4 * before, capacity);
            own.iter()
                .try_for_each(|(_, node)| sink.write(&node.to_le_bytes()))?;
            sink.finish()
        })?;
        let mut sealing = Sealing::default();
        sealing.add_file(&keys, key_bytes);
        sealing.add_file(&order, 4 * count);
        if !kind.is_fixed() {
            sealing.add_file(&offsets, 8 * (count + 1));
        }
        let sealed = sealing.run(work)?;
        entry.first_id = 0;
        entry.original_ids = Some(OriginalIdsEntry {
            kind,
            keys: sealed.file(&keys),
            offsets: (!kind.is_fixed()).then(|| sealed.file(&offsets)),
            order: sealed.file(&order),
        });
        Ok(())
    }

    fn copy(&self, rows: &Rows, files: &RowFiles) -> Result<()> {
        let pieces = self.work.budget.row_pieces(files.count(), files.row_bytes);
        let copied = self
            .work
            .stage(("copying columns", "rows"), &pieces, |task, piece| {
                let mut writer = files.writer(task, piece.start, 1);
                rows.runs(piece.clone())
                    .try_for_each(|run| writer.write(run))?;
                writer.finish()
            });
        copied.map(drop)
    }

    /// An edge column has the `offsets` of its type.
    fn column(
        &self,
        (stem, column): (&str, &Arc<Column>),
        (bounds, offsets): (&[u64], Option<&Offsets>),
        entry: &mut ColumnEntry,
    ) -> Result<()> {
        if let Some(values) = &column.values {
            return self.ragged((stem, column, values), bounds, entry);
        }
        for form in column.forms() {
            let stem = form
                .quantization()
                .map_or(stem.into(), |dtype| format!("{stem}-{dtype}"));
            let (files, mut sealing) = (
                self.files(&stem, bounds, form.rows.row_bytes()),
                Sealing::default(),
            );
            self.copy(&form.rows, &files)?;
            match offsets {
                Some(offsets) => sealing.add_edge_rows(&files, offsets),
                None => sealing.add_node_rows(&files, None),
            }
            let list = self.path(&format!("{stem}-split"));
            if let Some(split) = form.split() {
                self.work
                    .disk
                    .write_at(&list, 0, bytemuck::cast_slice(split))?;
                sealing.add_file(&list, 4 * split.len() as u64);
            }
            let sealed = sealing.run(self.work)?;
            let (sum, parts) = (sealed.sum(&files), sealed.parts(&files));
            let copy = entry
                .quantized
                .iter_mut()
                .find(|copy| Some(copy.dtype) == form.quantization());
            if let Some((codec, copy)) = form.codec.as_ref().zip(copy) {
                let of_files = digest::of_quantized(codec, form.dtype, &form.row_shape, sum);
                (copy.parts, copy.files_digest) = (parts, unless_same(of_files, &copy.digest));
                continue;
            }
            set_parts(
                entry,
                parts,
                digest::of_column(form.dtype, &form.row_shape, sum),
            );
            (entry.split, entry.split_size) = (form.is_split().then(|| sealed.file(&list)), None);
        }
        Ok(())
    }

    fn ragged(
        &self,
        (stem, spans, values): (&str, &Column, &Column),
        bounds: &[u64],
        entry: &mut ColumnEntry,
    ) -> Result<()> {
        let span = |node: u64| ListSpan(bytemuck::cast_slice(spans.rows.row(node)));
        let mut ends = vec![0];
        for nodes in bounds.windows(2) {
            ends.push(
                ends[ends.len() - 1]
                    + (nodes[0]..nodes[1])
                        .map(|node| span(node).num_values())
                        .sum::<u64>(),
            );
        }
        let of_spans = self.files(stem, bounds, spans.rows.row_bytes());
        let of_values = self.files(&format!("{stem}-values"), &ends, values.dtype.size());
        let tasks =
            Vec::from_iter((0..bounds.len() - 1).map(|at| (at, bounds[at + 1] - bounds[at])));
        let sums = self
            .work
            .stage(("copying lists", "rows"), &tasks, |task, &partition| {
                let (mut start, mut sum, mut moved) = (ends[partition], 0u128, Vec::new());
                let mut span_writer = of_spans.writer(task, bounds[partition], 2);
                let mut value_writer = of_values.writer(task, start, 2);
                for node in of_spans.rows_of(partition) {
                    let old = span(node);
                    let own = values
                        .rows
                        .run(old.start(), old.num_values())
                        .expect("a row's values lie together");
                    old.0.clone_into(&mut moved);
                    moved[..START_WORDS].copy_from_slice(&[start as u32, (start >> 32) as u32]);
                    sum = sum.wrapping_add(ListSpan(&moved).hash(own, node));
                    span_writer.write(bytemuck::cast_slice(&moved))?;
                    value_writer.write(own)?;
                    start += old.num_values();
                }
                span_writer
                    .finish()
                    .and(value_writer.finish())
                    .map(|()| sum)
            })?;
        let mut sealing = Sealing::default();
        sealing.add_files(&of_spans);
        sealing.add_files(&of_values);
        let (sealed, sum) = (
            sealing.run(self.work)?,
            sums.into_iter().fold(0, u128::wrapping_add),
        );
        let of_files = digest::of_ragged(
            values.dtype,
            &digest::of_column(spans.dtype, &spans.row_shape, sum),
        );
        set_parts(entry, sealed.parts(&of_spans), of_files);
        if let Some(entry) = &mut entry.values {
            (entry.parts, entry.bounds, entry.num_appended) = (sealed.parts(&of_values), ends, 0);
        }
        Ok(())
    }

    fn edges(
        &self,
        (index, edges): (usize, &EdgeType),
        targets: &[u64],
        entry: &mut EdgeTypeEntry,
    ) -> Result<()> {
        let (work, adjacency) = (self.work, &edges.adjacency);
        entry.bounds = targets
            .iter()
            .map(|&node| edges_before(adjacency, node))
            .collect();
        entry.num_appended = 0;
        let count = u64::from(adjacency.num_targets());
        let pieces = work
            .budget
            .pieces(count, 8 * (count + adjacency.num_edges()))
            .into_iter();
        let pieces = Vec::from_iter(pieces.map(|nodes| (nodes.clone(), nodes.end - nodes.start)));
        let patterns = work.stage(("choosing layouts", "nodes"), &pieces, |_, nodes| {
            Ok(Pattern::of(adjacency, nodes.clone()))
        })?;
        (entry.offset_layout, entry.id_layout) = Pattern::layouts(&patterns, adjacency);
        let mut offsets = Offsets {
            layout: entry.offset_layout,
            files: self.files(&format!("edges{index}-offsets"), targets, 8),
        };
        if offsets.layout == OffsetLayout::OneEach {
            offsets.files.paths.clear();
        }
        let tasks = Vec::from_iter(
            (0..offsets.files.paths.len()).map(|at| (at, targets[at + 1] - targets[at])),
        );
        work.stage(("writing offsets", "nodes"), &tasks, |task, &partition| {
            write_offsets(task, adjacency, &offsets, partition)
        })?;
        let records = self.files(
            &format!("edges{index}"),
            &entry.bounds,
            entry.record_bytes(),
        );
        work.stage(("writing edges", "nodes"), &pieces, |task, nodes| {
            let mut writer = records.writer(task, edges_before(adjacency, nodes.start), 1);
            for edge in nodes
                .clone()
                .flat_map(|node| adjacency.in_edges(node as u32))
            {
                writer.write(&bytemuck::bytes_of(&edge.to_words())[..records.row_bytes])?;
            }
            writer.finish()
        })?;
        let mut sealing = Sealing::default();
        sealing.add_edges(&records, &offsets, entry.id_layout, entry.id_dtype);
        let sealed = sealing.run(work)?;
        (entry.offsets, entry.edges) = (sealed.parts(&offsets.files), sealed.parts(&records));
        let of_files = digest::of_edge_type(
            adjacency.num_edges(),
            entry.undirected,
            &entry.added_loops,
            sealed.sum(&records),
        );
        entry.files_digest =
            unless_same(of_files, &entry.digest).map(|own| (own, entry.added_loops.clone()));
        for (place, (column, of)) in edges.columns.iter().zip(&mut entry.columns).enumerate() {
            self.column(
                (&format!("edges{index}-column{place}"), column),
                (&entry.bounds, Some(&offsets)),
                of,
            )?;
        }
        Ok(())
    }
}

/// `rows` is the digest of the parts without the column's features.
fn set_parts(
    entry: &mut ColumnEntry,
    parts: Vec<hopfeed_store::manifest::FileEntry>,
    rows: String,
) {
    let of_files = entry
        .frame
        .as_ref()
        .map(|frame| digest::of_frame(&rows, frame))
        .unwrap_or(rows);
    (entry.parts, entry.files_digest) = (parts, unless_same(of_files, &entry.digest));
}

/// What holds for all in-edges of some nodes.
#[derive(serde::Serialize, serde::Deserialize)]
struct Pattern {
    has_one_at_most: bool,
    ids_are_sources: bool,
    ids_are_positions: bool,
}

impl Pattern {
    fn of(adjacency: &Adjacency, nodes: Range<u64>) -> Self {
        let spans = || nodes.clone().map(|node| adjacency.span(node as u32));
        let edges = || spans().flat_map(|span| (span.first..).zip(adjacency.edges(span)));
        Self {
            has_one_at_most: spans().all(|span| span.degree <= 1),
            ids_are_sources: edges().all(|(_, edge)| edge.id == u64::from(edge.source)),
            ids_are_positions: edges().all(|(position, edge)| edge.id == position),
        }
    }

    fn layouts(all: &[Self], adjacency: &Adjacency) -> (OffsetLayout, IdLayout) {
        let offsets = match all.iter().all(|of| of.has_one_at_most) {
            true if adjacency.num_edges() == u64::from(adjacency.num_targets()) => {
                OffsetLayout::OneEach
            }
            true => OffsetLayout::Ranked,
            false => OffsetLayout::Listed,
        };
        let ids = match adjacency.num_edges() {
            1.. if all.iter().all(|of| of.ids_are_sources) => IdLayout::Source,
            1.. if all.iter().all(|of| of.ids_are_positions) => IdLayout::Position,
            _ => IdLayout::Stored,
        };
        (offsets, ids)
    }
}

fn write_offsets(
    task: &Task,
    adjacency: &Adjacency,
    offsets: &Offsets,
    partition: usize,
) -> Result<()> {
    let (nodes, path) = (
        offsets.files.rows_of(partition),
        &offsets.files.paths[partition],
    );
    let mut sink = task.sink(path.clone(), 0, task.budget.store_buffer(1));
    let first = edges_before(adjacency, nodes.start);
    let offset = |node: u64| edges_before(adjacency, node) - first;
    if offsets.layout == OffsetLayout::Listed {
        (nodes.start..=nodes.end).try_for_each(|node| sink.write(&offset(node).to_le_bytes()))?;
        return sink.finish();
    }
    for start in (nodes.start..=nodes.end).step_by(64) {
        let degrees =
            (start..nodes.end.min(start + 64)).map(|node| adjacency.span(node as u32).degree);
        let block: BitBlock = [
            offset(start),
            degrees.rfold(0, |bits, degree| bits << 1 | degree),
        ];
        sink.write(bytemuck::bytes_of(&block))?;
    }
    sink.finish()
}
