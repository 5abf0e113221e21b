//! Adds columns to a store. Its files are only read, and the new manifest lists them as they are.

use std::collections::HashMap;

use hopfeed_store::manifest::{ColumnEntry, FORMAT_VERSION, Manifest};

use super::add_edge_columns::EdgeColumnWriter;
use super::disjoint::check_edge_splits;
use super::numbering::number_nodes;
use super::partition::{column_files, owner_stem};
use super::seal::Sealing;
use super::{NodeColumns, Space, StoredEdges};
use crate::Result;
use crate::plan::{Addition, ColumnPlan, Owner};
use crate::work::{RowFiles, Work};

pub fn space_to_add(addition: &Addition, manifest: &Manifest) -> Space {
    let mut space = Space::of(&addition.plan);
    for set in &addition.edge_columns {
        let edges = manifest.edge_types[set.types[0]].num_edges();
        let widths = || set.columns.iter().map(|column| column.row_bytes() as u64);
        let bytes: u64 = widths().sum();
        // One column is looked up at a time, and so are the ends.
        let widest = widths().chain(set.ends.iter().map(|_| 16)).max();
        space.store += edges * bytes * set.types.len() as u64;
        space.late_scratch += set.rows * bytes + edges * (10 + 2 * widest.unwrap_or(0));
    }
    space
}

/// A new column replaces its namesake, or follows the others.
fn places<'a>(old: &[ColumnEntry], new: &'a [ColumnPlan]) -> Vec<(usize, &'a ColumnPlan)> {
    let (mut free, taken) = (old.len().., places_by_name(old));
    let place = |column: &'a ColumnPlan| {
        let namesake = taken.get(&column.name).copied();
        (namesake.or_else(|| free.next()).unwrap_or_default(), column)
    };
    new.iter().map(place).collect()
}

fn places_by_name(columns: &[ColumnEntry]) -> HashMap<String, usize> {
    (columns.iter().map(|column| column.name.clone()).zip(0..)).collect()
}

fn put(columns: &mut Vec<ColumnEntry>, new: impl IntoIterator<Item = ColumnEntry>) {
    let taken = places_by_name(columns);
    for column in new {
        match taken.get(&column.name) {
            Some(&place) => columns[place] = column,
            None => columns.push(column),
        }
    }
}

pub fn add_columns(work: &Work, addition: &Addition, old: &Manifest) -> Result<Manifest> {
    let plan = &addition.plan;
    let stored = |entry| StoredEdges::new(work, old, entry);
    let stored: Vec<StoredEdges> = old.edge_types.iter().map(stored).collect();
    let node_files: Vec<Vec<RowFiles>> = (old.node_types.iter().zip(&plan.nodes).enumerate())
        .map(|(index, (entry, nodes))| {
            let files = |column| {
                column_files(
                    work,
                    &owner_stem(old, Owner::Nodes(index)),
                    column,
                    &entry.bounds,
                )
            };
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
    let numberings = number_nodes(work, plan)?;
    node_columns.write(work, &numberings, &old.node_types)?;

    let writer = EdgeColumnWriter {
        work,
        plan,
        manifest: old,
        stored: &stored,
    };
    let mut edge_columns = Vec::new();
    for set in &addition.edge_columns {
        writer.check_ends(set, &numberings)?;
        edge_columns.extend(writer.write(set, |entry| places(&entry.columns, &set.columns))?);
    }
    for (index, entry) in old.edge_types.iter().enumerate() {
        let new = edge_columns.iter().filter(|new| new.edge_type == index);
        let new = new.map(|column| (column.plan, &column.files));
        check_edge_splits(work, &entry.name(), &entry.columns, new)?;
    }
    let mut sealing = Sealing::default();
    (edge_columns.iter())
        .for_each(|column| sealing.add_edge_rows(&column.files, &stored[column.edge_type].offsets));
    let offsets = Vec::from_iter(stored.iter().map(|edges| (edges.target, &edges.offsets)));
    let (entries, sealed) = node_columns.seal(work, &offsets, sealing)?;

    let mut manifest = Manifest {
        format_version: FORMAT_VERSION,
        ..old.clone()
    };
    for (nodes, entries) in manifest.node_types.iter_mut().zip(entries) {
        put(&mut nodes.columns, entries);
    }
    for of_type in edge_columns.chunk_by(|one, next| one.edge_type == next.edge_type) {
        let entries = (of_type.iter()).map(|of| sealed.column(of.plan, &of.files, None));
        put(
            &mut manifest.edge_types[of_type[0].edge_type].columns,
            entries,
        );
    }
    Ok(manifest)
}
