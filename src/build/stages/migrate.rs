//! Gives a store of format 1 dense edge ids. Each edge keeps its position, and its place in
//! `edge_index`, so only the files that hold ids are written anew.

use hopfeed_store::manifest::{ColumnEntry, EdgeTypeEntry, FORMAT_VERSION, Manifest};
use hopfeed_store::{Dtype, Edge, digest};

use super::edge_ids::{EdgeIds, Slots, id_dtype};
use super::partition::draft_files;
use super::seal::Sealing;
use super::{Space, StoredEdges};
use crate::Result;
use crate::work::Work;

pub fn space_to_migrate(old: &Manifest) -> Space {
    let edges = old
        .outdated_types()
        .map(|at| old.edge_types[at].num_edges());
    let edges: u64 = edges.sum();
    Space {
        store: 20 * edges,
        early_scratch: 8 * edges,
        late_scratch: 0,
    }
}

pub fn migrate_edges(work: &Work, old: &Manifest) -> Result<Manifest> {
    let mut manifest = Manifest {
        format_version: FORMAT_VERSION,
        ..old.clone()
    };
    let name = free_column_name(old);
    for index in old.outdated_types() {
        manifest.edge_types[index] = renumber(work, old, index, &name)?;
    }
    Ok(manifest)
}

fn free_column_name(manifest: &Manifest) -> String {
    let of_nodes = manifest.node_types.iter().flat_map(|nodes| &nodes.columns);
    let all = of_nodes.chain(manifest.edge_types.iter().flat_map(|edges| &edges.columns));
    let mut name = String::from("old_id");
    while all.clone().any(|column| column.name == name) {
        name.push('_');
    }
    name
}

fn renumber(work: &Work, manifest: &Manifest, index: usize, name: &str) -> Result<EdgeTypeEntry> {
    let old = &manifest.edge_types[index];
    let slots = Slots::of_entry(old.slots.as_ref().expect("it is outdated"), old.undirected);
    let slot_of = |target: u32, edge: Edge| slots.of(edge.id, (edge.source, target));
    let stored = StoredEdges::new(work, manifest, old);
    let pieces = stored.pieces(work)?;
    let ids = EdgeIds::assign(work, (index, slots), &pieces, |task, piece, shuffler| {
        stored.for_each(task, piece, |target, edge| {
            shuffler.add(slot_of(target, edge))
        })
    })?;

    let id_dtype = id_dtype(old.num_edges());
    let files = |stem: String, row_bytes: usize| draft_files(work, &stem, &old.bounds, row_bytes);
    let records = files(format!("edges{index}"), 4 + id_dtype.size());
    let old_ids = files(format!("edges{index}-column{}", old.columns.len()), 8);
    work.stage(("writing edges", "edges"), &pieces, |task, piece| {
        let map = ids.map()?;
        let [mut record_writer, mut id_writer] =
            [&records, &old_ids].map(|files| files.writer(task, piece.first_position, 2));
        stored.for_each(task, piece, |target, edge| {
            let id = map.id(slot_of(target, edge));
            let record = [edge.source, id as u32, (id >> 32) as u32];
            record_writer.write(&bytemuck::bytes_of(&record)[..records.row_bytes])?;
            id_writer.write(&edge.id.to_le_bytes())
        })?;
        record_writer.finish().and(id_writer.finish())
    })?;

    let mut sealing = Sealing::default();
    sealing.add_edge_rows(&records, &stored.offsets);
    sealing.add_edge_rows(&old_ids, &stored.offsets);
    ids.seal(&mut sealing);
    let sealed = sealing.run(work)?;
    let mut entry = EdgeTypeEntry {
        slots: ids.entry(&sealed),
        id_dtype,
        digest: digest::of_edge_type(old.num_edges(), old.undirected, &[], sealed.sum(&records)),
        former_digest: Some(old.digest.clone()),
        edges: sealed.parts(&records),
        ..old.clone()
    };
    let (sum, parts) = (sealed.sum(&old_ids), sealed.parts(&old_ids));
    let column = ColumnEntry::new(name.into(), (Dtype::Int64, Vec::new()), sum, parts);
    entry.columns.push(column);
    Ok(entry)
}
