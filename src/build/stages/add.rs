//! Adds columns to a store. Its files are only read, and the new manifest lists them as they are.

use std::ops::Range;

use super::numbering::number_nodes;
use super::partition::column_files;
use super::row_lookup::RowLookup;
use super::seal::Sealing;
use super::write_columns::write_in_order;
use super::{NodeColumns, Space};
use crate::build::Result;
use crate::build::plan::{Addition, ColumnPlan};
use crate::build::work::{Cursor, RowFiles, Task, Work};
use crate::store::manifest::{ColumnEntry, EdgeTypeEntry, FileEntry, Manifest};

/// A new column of one edge type.
struct EdgeColumn<'a> {
    plan: &'a ColumnPlan,
    edge_type: usize,
    /// The store's edges, which give the id at each position.
    records: RowFiles,
    pieces: Vec<Range<u64>>,
    by_id: RowLookup,
    files: RowFiles,
}

pub fn space_to_add(addition: &Addition, manifest: &Manifest) -> Space {
    let mut space = Space::of(&addition.plan);
    for (columns, types) in &addition.edge_columns {
        for (column, &index) in columns
            .iter()
            .flat_map(|column| types.iter().map(move |index| (column, index)))
        {
            let edges = manifest.edge_types[index]
                .bounds
                .last()
                .copied()
                .unwrap_or(0);
            space.store += edges * column.row_bytes() as u64;
            space.late_scratch += edges * (10 + 2 * column.row_bytes() as u64);
        }
    }
    space
}

/// A new column replaces its namesake, or follows the others.
fn places<'a>(old: &[ColumnEntry], new: &'a [ColumnPlan]) -> Vec<(usize, &'a ColumnPlan)> {
    let mut free = old.len()..;
    let place = |column: &'a ColumnPlan| {
        let namesake = old.iter().position(|old| old.name == column.name);
        (namesake.or_else(|| free.next()).unwrap_or_default(), column)
    };
    new.iter().map(place).collect()
}

fn put(columns: &mut Vec<ColumnEntry>, new: ColumnEntry) {
    match columns.iter_mut().find(|old| old.name == new.name) {
        Some(old) => *old = new,
        None => columns.push(new),
    }
}

pub fn add_columns(work: &Work, addition: &Addition, old: &Manifest) -> Result<Manifest> {
    let plan = &addition.plan;
    let stored = |files: &[FileEntry], bounds: &[u64], row_bytes: usize| RowFiles {
        paths: files
            .iter()
            .map(|file| work.store.join(&file.path))
            .collect(),
        bounds: bounds.to_vec(),
        row_bytes,
    };
    let offsets: Vec<(usize, RowFiles)> = (old.edge_types.iter())
        .filter_map(|edges| {
            let target = old
                .node_types
                .iter()
                .position(|nodes| nodes.name == edges.target)?;
            Some((
                target,
                stored(&edges.offsets, &old.node_types[target].bounds, 8),
            ))
        })
        .collect();
    let node_files: Vec<Vec<RowFiles>> = (old.node_types.iter().zip(&plan.nodes).enumerate())
        .map(|(index, (entry, nodes))| {
            let files =
                |column| column_files(work, &format!("nodes{index}"), column, &entry.bounds);
            places(&entry.columns, &nodes.columns)
                .into_iter()
                .map(files)
                .collect()
        })
        .collect();
    let node_columns = NodeColumns {
        plan,
        files: &node_files,
    };
    node_columns.write(work, &number_nodes(work, plan)?)?;

    let records =
        |entry: &EdgeTypeEntry| stored(&entry.edges, &entry.bounds, 4 + entry.id_dtype.size());
    let edge_columns = write_edge_columns(work, addition, old, records)?;
    let mut sealing = Sealing::default();
    (edge_columns.iter())
        .for_each(|column| sealing.add_edge_rows(&column.files, &offsets[column.edge_type].1));
    let offsets: Vec<_> = offsets
        .iter()
        .map(|(target, files)| (*target, files))
        .collect();
    let (entries, sealed) = node_columns.seal(work, &offsets, sealing)?;

    let mut manifest = old.clone();
    for (nodes, entries) in manifest.node_types.iter_mut().zip(entries) {
        entries
            .into_iter()
            .for_each(|entry| put(&mut nodes.columns, entry));
    }
    for column in &edge_columns {
        put(
            &mut manifest.edge_types[column.edge_type].columns,
            sealed.column(column.plan, &column.files, None),
        );
    }
    Ok(manifest)
}

/// Writes each column by id to scratch, and fetches its rows in the order of the store's edges.
fn write_edge_columns<'a>(
    work: &Work,
    addition: &'a Addition,
    old: &Manifest,
    records: impl Fn(&EdgeTypeEntry) -> RowFiles,
) -> Result<Vec<EdgeColumn<'a>>> {
    let (mut columns, mut by_id) = (Vec::new(), Vec::new());
    for (plans, types) in &addition.edge_columns {
        for &edge_type in types {
            let (entry, owner) = (&old.edge_types[edge_type], format!("edges{edge_type}"));
            for (place, plan) in places(&entry.columns, plans) {
                let (name, records) = (format!("by-id{}", columns.len()), records(entry));
                let rows = RowFiles {
                    paths: vec![work.scratch.join(&name)],
                    bounds: vec![0, entry.num_ids],
                    row_bytes: plan.row_bytes(),
                };
                let pieces = work.budget.pieces(
                    records.count(),
                    records.count() * (8 + plan.row_bytes() as u64),
                );
                columns.push(EdgeColumn {
                    plan,
                    edge_type,
                    by_id: RowLookup::new(work, name, rows.clone(), pieces.len())?,
                    records,
                    pieces,
                    files: column_files(work, &owner, (place, plan), &entry.bounds),
                });
                by_id.push(rows);
            }
        }
    }
    write_in_order(
        work,
        &addition.plan.tables,
        columns.iter().map(|column| column.plan).zip(&by_id),
    )?;
    let jobs = columns.iter().flat_map(|column| {
        (column.pieces.iter().enumerate())
            .map(move |(piece, rows)| ((column, piece), rows.end - rows.start))
    });
    let jobs: Vec<_> = jobs.collect();
    work.stage(
        ("reading edge ids", "edges"),
        &jobs,
        |task, (column, piece)| column.ask(task, *piece),
    )?;
    RowLookup::answer_all(work, columns.iter().map(|column| &column.by_id))?;
    by_id
        .iter()
        .try_for_each(|rows| work.discard(&rows.paths[0]))?;
    work.stage(
        ("writing edge columns", "edges"),
        &jobs,
        |task, (column, piece)| column.write(task, *piece),
    )?;
    Ok(columns)
}

impl EdgeColumn<'_> {
    fn ask(&self, task: &Task, piece: usize) -> Result<()> {
        let (mut asker, width) = (
            self.by_id.exchange.asker(task, &piece.to_string()),
            self.records.row_bytes,
        );
        for (partition, rows) in self.records.shares(self.pieces[piece].clone()) {
            let bytes = rows.start * width as u64..rows.end * width as u64;
            let mut records = Cursor::new(
                self.records.paths[partition].clone(),
                bytes,
                task.budget.scratch_buffer(2),
            );
            for _ in rows {
                let mut id = [0; 8];
                id[..width - 4].copy_from_slice(&records.take(width)?[4..]);
                self.by_id.ask(&mut asker, u64::from_le_bytes(id))?;
            }
        }
        asker.finish()
    }

    fn write(&self, task: &Task, piece: usize) -> Result<()> {
        let mut replies = self.by_id.exchange.replies(task, &piece.to_string())?;
        let mut writer = self.files.writer(task, self.pieces[piece].start, 1);
        for _ in self.pieces[piece].clone() {
            writer.write(
                replies
                    .next(self.files.row_bytes)?
                    .expect("every id is asked about"),
            )?;
        }
        writer.finish()
    }
}
