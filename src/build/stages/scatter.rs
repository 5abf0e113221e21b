//! Reads the edges, and shuffles them into the buckets of their targets.

use hopfeed_schema::{Conversion, NO_NODE, put_column};
use hopfeed_store::manifest::ForeignKeyEntry;
use serde::{Deserialize, Serialize};

use super::buckets::Buckets;
use super::dropped::{check_dangling, check_dropped};
use super::numbered::{NumberedRows, unknown_id};
use super::numbering::Numbering;
use crate::Result;
use crate::plan::{Origin, Plan, edge_pass_name};
use crate::spec::SelfLoops;
use crate::work::{Sink, Task, Work};

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Scattered {
    /// For each edge type that the input gives.
    pub records: u64,
    unknown: u64,
    /// A null foreign key does not count as unknown.
    null_keys: u64,
    removed_loops: u64,
}

impl Scattered {
    pub fn of_foreign_key(self) -> ForeignKeyEntry {
        ForeignKeyEntry {
            num_null: self.null_keys,
            num_dangling: self.unknown,
        }
    }
}

/// Returns what became of each input's rows.
pub fn scatter(
    work: &Work,
    plan: &Plan,
    numberings: &[Numbering],
    all: &[Buckets],
) -> Result<Vec<Scattered>> {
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
        totals[*input].null_keys += output.null_keys;
        totals[*input].removed_loops += output.removed_loops;
    }
    for (input, total) in plan.inputs.iter().zip(&totals) {
        match input.foreign_key {
            Some(_) => check_dangling(input, total.of_foreign_key())?,
            None => check_dropped(work, plan, input, total.unknown)?,
        }
        if total.removed_loops > 0 {
            tracing::info!("{}: removed {} loops", input.name, total.removed_loops);
        }
    }
    Ok(totals)
}

fn scatter_piece(
    task: &Task,
    graph: (&Plan, &[Numbering]),
    outputs: &[&Buckets],
    piece: usize,
) -> Result<Scattered> {
    let (input, record) = (outputs[0].input, &outputs[0].record);
    let of_columns = (input.columns.iter()).filter_map(|column| column.extract().cloned());
    let of_key = (input.foreign_key).map(|_| input.pass.mentions[0].extract(Conversion::NullIds));
    let extracts = of_key.into_iter().chain(of_columns).collect();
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
    let (value_bytes, mut own_rows) = (record.width - record.head(), Vec::new());

    for rows in input.pass.blocks(piece) {
        reader.read(&rows)?;
        let [sources, targets] = match &reader.numbers[..] {
            [keys] => {
                own_rows.clear();
                own_rows.extend(rows.start as u32..rows.end as u32);
                [&own_rows, keys]
            }
            ends => [&ends[0], &ends[1]],
        };
        gather_values(outputs[0], &reader, [sources, targets], &mut values);
        // Each kept direction as (source, target, row of the block, whether the build added it).
        kept.clear();
        for (row, (&source, &target)) in (0u32..).zip(sources.iter().zip(targets)) {
            if target == NO_NODE
                && input.foreign_key.is_some()
                && reader.values(0)[row as usize] != 0
            {
                done.null_keys += 1;
            } else if source == NO_NODE || target == NO_NODE {
                if !input
                    .foreign_key
                    .map_or(input.drop_unknown, |key| key.drops_dangling)
                {
                    let (end, remedy) = match input.foreign_key {
                        Some(_) => (0, ", or give such keys no edge with `drop_unknown = true`"),
                        None => (
                            usize::from(source != NO_NODE),
                            ", or drop such edges with --drop-unknown (`drop_unknown` in a spec)",
                        ),
                    };
                    let mention = input.pass.mentions[end];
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
fn gather_values(
    buckets: &Buckets,
    reader: &NumberedRows,
    [sources, targets]: [&Vec<u32>; 2],
    values: &mut Vec<u8>,
) {
    let record = &buckets.record;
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
