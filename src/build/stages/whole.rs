//! Builds a whole graph: numbers the nodes, sorts the edges, and describes the files.

use hopfeed_store::digest;
use hopfeed_store::manifest::{EdgeTypeEntry, Manifest, NodeTypeEntry, OriginalIdsEntry};

use super::buckets::Buckets;
use super::count::{Degrees, count};
use super::disjoint::check_edge_splits;
use super::edge_ids::EdgeIds;
use super::frames::write_frames;
use super::numbering::{Numbering, number_nodes, order_stem};
use super::partition::{EdgeFiles, partition};
use super::scatter::{Scattered, scatter};
use super::seal::{Sealed, Sealing};
use super::side_ends::check_side_ends;
use super::summary::check_time_units;
use super::write_edges::write_edges;
use super::{NodeColumns, Space, quantize};
use crate::Result;
use crate::plan::{ColumnPlan, Plan, time_column};
use crate::work::Work;

pub fn build_graph(
    work: &Work,
    plan: &Plan,
    num_partitions: usize,
    check_disk: bool,
) -> Result<Manifest> {
    Space::of(plan).check(work, check_disk)?;
    (plan.inputs.iter()).try_for_each(|input| check_side_ends(work, &plan.tables, input))?;
    let numberings = number_nodes(work, plan)?;
    let buckets =
        (0..plan.edges.len()).map(|index| Buckets::new(work.budget, plan, &numberings, index));
    let buckets: Vec<Buckets> = buckets.collect::<Result<_>>()?;
    let scattered = scatter(work, plan, &numberings, &buckets)?;
    (plan
        .inputs
        .iter()
        .filter(|input| input.foreign_key.is_none()))
    .try_for_each(|input| plan.tables[input.pass.mentions[0].table].release(work))?;
    let records = Vec::from_iter(scattered.iter().map(|of| of.records));
    let degrees = count(work, &buckets, &records)?;
    let edges: Vec<(&Buckets, &Degrees)> = buckets.iter().zip(&degrees).collect();
    let ids = edges.iter().map(|&edges| assign_ids(work, edges));
    let ids: Vec<EdgeIds> = ids.collect::<Result<_>>()?;
    let partitions = partition(work, plan, &numberings, &edges, num_partitions)?;
    let node_columns = NodeColumns {
        plan,
        files: &partitions.node_columns,
    };
    node_columns.write(work, &numberings, &[])?;
    let frames = write_frames(work, plan, &partitions.node_bounds)?;
    plan.tables
        .iter()
        .try_for_each(|table| table.release(work))?;
    write_edges(work, plan, (&edges, &ids), &partitions)?;
    let of_types = buckets.iter().zip(&partitions.edges);
    for (buckets, files) in of_types.filter(|(buckets, _)| !buckets.edges.is_reversed) {
        let columns = buckets.input.columns.iter().zip(&files.columns);
        check_edge_splits(work, &buckets.input.name, &[], columns)?;
    }

    let mut sealing = Sealing::default();
    (numberings.iter().enumerate())
        .for_each(|(index, ids)| add_id_files(work, index, ids, &mut sealing));
    (edges.iter().zip(&partitions.edges))
        .for_each(|(&edges, files)| add_edge_files(edges, files, &mut sealing));
    ids.iter().for_each(|ids| ids.seal(&mut sealing));
    let offsets: Vec<_> = (plan.edges.iter().zip(&partitions.edges))
        .map(|(edges, files)| (edges.target, &files.offsets))
        .collect();
    let (mut columns, sealed) = node_columns.seal(work, &offsets, sealing)?;
    (columns.iter_mut().zip(frames)).for_each(|(columns, frame)| columns.extend(frame));

    let node_type = |(index, columns): (usize, _)| {
        let numbering: &Numbering = &numberings[index];
        NodeTypeEntry {
            name: plan.nodes[index].name.clone(),
            bounds: partitions.node_bounds[index].clone(),
            num_appended: 0,
            digest: None,
            columns,
            original_ids: numbering.kept_ids().map(|files| OriginalIdsEntry {
                kind: files.kind,
                keys: sealed.file(&files.keys),
                offsets: (!files.kind.is_fixed()).then(|| sealed.file(&files.offsets)),
                order: sealed.file(&work.drafts.join(order_stem(index))),
            }),
            first_id: numbering.listing.counts_from.unwrap_or(0),
            is_keyless: plan.nodes[index].is_keyless,
            time: time_name(&plan.nodes[index].columns),
        }
    };
    let manifest = Manifest::new(
        num_partitions,
        columns.into_iter().enumerate().map(node_type).collect(),
        (edges.iter().zip(&partitions.edges).zip(&ids))
            .map(|((&edges, files), ids)| {
                edge_type((plan, &scattered), edges, (files, ids), &sealed)
            })
            .collect(),
    );
    check_time_units(&manifest)?;
    quantize(work, manifest, &plan.copies)
}

fn assign_ids(work: &Work, (buckets, degrees): (&Buckets, &Degrees)) -> Result<EdgeIds> {
    let sizes = degrees
        .group_starts
        .windows(2)
        .map(|ends| ends[1] - ends[0]);
    let (groups, slots) = (
        Vec::from_iter(sizes.enumerate()),
        (buckets.index, buckets.slots),
    );
    EdgeIds::assign(work, slots, &groups, |task, &group, shuffler| {
        buckets.for_each_counted(task, group, |record| shuffler.add(buckets.slot_of(record)))
    })
}

fn time_name(columns: &[ColumnPlan]) -> Option<String> {
    time_column(columns).map(|time| columns[time].name.clone())
}

fn add_id_files(work: &Work, index: usize, numbering: &Numbering, sealing: &mut Sealing) {
    if let Some(files) = numbering.kept_ids() {
        sealing.add_file(&files.keys, numbering.listing.bytes);
        sealing.add_file(&work.drafts.join(order_stem(index)), 4 * numbering.count());
        if !files.kind.is_fixed() {
            sealing.add_file(&files.offsets, 8 * (numbering.count() + 1));
        }
    }
}

fn add_edge_files(
    (buckets, degrees): (&Buckets, &Degrees),
    files: &EdgeFiles,
    sealing: &mut Sealing,
) {
    let offsets = &files.offsets;
    (files.columns.iter()).for_each(|rows| sealing.add_edge_rows(rows, offsets));
    sealing.add_edges(
        &files.records,
        offsets,
        degrees.id_layout,
        buckets.record.id_dtype,
    );
}

fn edge_type(
    (plan, scattered): (&Plan, &[Scattered]),
    (buckets, degrees): (&Buckets, &Degrees),
    (files, ids): (&EdgeFiles, &EdgeIds),
    sealed: &Sealed,
) -> EdgeTypeEntry {
    let (input, counts) = (buckets.input, &degrees.total);
    // The added loops end the first direction, and only the loops that stand once have no second.
    let single_loops = match input.doubles_loops && !input.coalesce {
        true => counts.added_loops,
        false => counts.loops,
    };
    let one_way = match input.undirected {
        true => counts.edges.midpoint(single_loops),
        false => counts.edges,
    };
    let added = one_way - counts.added_loops..one_way;
    let added_loops = Vec::from_iter(Some(added).filter(|ids| !ids.is_empty()));
    let sum = sealed.sum(&files.records);
    EdgeTypeEntry {
        source: plan.nodes[buckets.edges.source].name.clone(),
        relation: buckets.edges.relation.clone(),
        target: plan.nodes[buckets.edges.target].name.clone(),
        bounds: files.records.bounds.clone(),
        num_appended: 0,
        undirected: input.undirected,
        coalesced: input.coalesce,
        slots: ids.entry(sealed),
        foreign_key: (input.foreign_key.filter(|_| !buckets.edges.is_reversed))
            .map(|_| scattered[buckets.edges.input].of_foreign_key()),
        id_dtype: buckets.record.id_dtype,
        time: time_name(&input.columns),
        degree_histogram: counts.histogram.clone(),
        max_degree: counts.max_degree,
        digest: digest::of_edge_type(counts.edges, input.undirected, &added_loops, sum),
        files_digest: None,
        former_digest: None,
        added_loops,
        offset_layout: degrees.offset_layout,
        id_layout: degrees.id_layout,
        offsets: sealed.parts(&files.offsets.files),
        edges: sealed.parts(&files.records),
        columns: (input.columns.iter().zip(&files.columns))
            .map(|(column, files)| sealed.column(column, files, None))
            .collect(),
    }
}
