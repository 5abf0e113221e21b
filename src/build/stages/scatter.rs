//! Reads the edges, and shuffles them into the buckets of their targets.

use hopfeed_schema::{NO_NODE, put_column};
use serde::{Deserialize, Serialize};

use super::buckets::Buckets;
use super::dropped::check_dropped;
use super::numbered::{NumberedRows, unknown_id};
use super::numbering::Numbering;
use crate::Result;
use crate::plan::{Origin, Plan, edge_pass_name};
use crate::spec::SelfLoops;
use crate::work::{Sink, Task, Work};

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Scattered {
    /// For each edge type that the input gives.
    records: u64,
    unknown: u64,
    removed_loops: u64,
}

/// Returns how many records each input has given to each of its edge types.
pub fn scatter(
    work: &Work,
    plan: &Plan,
    numberings: &[Numbering],
    all: &[Buckets],
) -> Result<Vec<u64>> {
    let inputs = plan.inputs.iter().enumerate();
    let tasks: Vec<_> = inputs
        .flat_map(|(index, input)| input.pass.tasks(move |piece| (index, piece)))
        .collect();
    let outputs = work.stage(
        ("shuffling edges", "edges"),
        &tasks,
        |task, &(input, piece)| {
            let outputs: Vec<&Buckets> = all
                .iter()
                .filter(|buckets| buckets.edges.input == input)
                .collect();
            scatter_piece(task, (plan, numberings), &outputs, piece)
        },
    )?;

    let mut totals = vec![Scattered::default(); plan.inputs.len()];
    for (((input, _), _), output) in tasks.iter().zip(outputs) {
        totals[*input].records += output.records;
        totals[*input].unknown += output.unknown;
        totals[*input].removed_loops += output.removed_loops;
    }
    for (input, total) in plan.inputs.iter().zip(&totals) {
        check_dropped(work, plan, input, total.unknown)?;
        if total.removed_loops > 0 {
            tracing::info!("{}: removed {} loops", input.name, total.removed_loops);
        }
    }
    Ok(totals.iter().map(|total| total.records).collect())
}

fn scatter_piece(
    task: &Task,
    graph: (&Plan, &[Numbering]),
    outputs: &[&Buckets],
    piece: usize,
) -> Result<Scattered> {
    let (input, record) = (outputs[0].input, &outputs[0].record);
    let extracts = input
        .columns
        .iter()
        .filter_map(|column| column.extract().cloned())
        .collect();
    let name = edge_pass_name(outputs[0].edges.input);
    let mut reader = NumberedRows::open(task, graph, (&name, &input.pass), piece, extracts)?;
    let mut sinks: Vec<Vec<Sink>> = (outputs.iter())
        .map(|buckets| {
            task.sinks(buckets.targets.count, outputs.len(), |bucket| {
                buckets.name(bucket, piece)
            })
        })
        .collect();
    let (mut done, mut values, mut kept) = (Scattered::default(), Vec::new(), Vec::new());
    let value_bytes = record.width - record.head();

    for rows in input.pass.blocks(piece) {
        reader.read(&rows)?;
        gather_values(outputs[0], &reader, &mut values);
        // Each kept direction as (source, target, row of the block, whether the build added it).
        kept.clear();
        for (row, (&source, &target)) in
            (0u32..).zip(reader.numbers[0].iter().zip(&reader.numbers[1]))
        {
            if source == NO_NODE || target == NO_NODE {
                if !input.drop_unknown {
                    let mention = input.pass.mentions[usize::from(source != NO_NODE)];
                    let remedy =
                        ", or drop such edges with --drop-unknown (`drop_unknown` in a spec)";
                    return Err(unknown_id(
                        graph.0,
                        mention,
                        rows.start + u64::from(row),
                        remedy,
                    ));
                }
                done.unknown += 1;
            } else if source == target && input.self_loops == Some(SelfLoops::Remove) {
                done.removed_loops += 1;
            } else {
                kept.push((source, target, row, false));
                if input.undirected && source != target || input.doubles_loops {
                    kept.push((target, source, row, true));
                }
            }
        }
        done.records += kept.len() as u64;
        for (buckets, sinks) in outputs.iter().zip(&mut sinks) {
            let (targets, is_reversed) = (buckets.targets, buckets.edges.is_reversed);
            for &(from, to, row, is_added) in &kept {
                let ends = if is_reversed { (to, from) } else { (from, to) };
                let sink = &mut sinks[targets.index_of(ends.1.into())];
                let values = &values[row as usize * value_bytes..][..value_bytes];
                let is_marked =
                    is_added && (input.refuses_both_directions || from == to && !input.coalesce);
                let first = rows.start + buckets.slots.one_way() * u64::from(is_marked);
                record.write(sink, ends, first + u64::from(row), values)?;
            }
        }
        task.advance(rows.end - rows.start)?;
    }
    sinks.into_iter().flatten().try_for_each(Sink::finish)?;
    Ok(done)
}

/// Lays each edge's rows of all columns side by side.
fn gather_values(buckets: &Buckets, reader: &NumberedRows, values: &mut Vec<u8>) {
    let (record, [sources, targets]) = (&buckets.record, [0, 1].map(|end| &reader.numbers[end]));
    let (stride, mut extract) = (record.width - record.head(), 0);
    values.resize(sources.len() * stride, 0);
    for (column, place) in buckets.input.columns.iter().zip(&record.columns) {
        let out = &mut values[place.start - record.head()..];
        if let Origin::Drawn(draw) = &column.origin {
            let is_drawn = draw.of_edges([0, 1].map(|end| buckets.input.pass.mentions[end].nodes));
            for (row, (&source, &target)) in out.chunks_mut(stride).zip(sources.iter().zip(targets))
            {
                row[0] = is_drawn(source, target).into();
            }
        } else {
            put_column(reader.values(extract), place.len(), out, stride);
            extract += 1;
        }
    }
}
