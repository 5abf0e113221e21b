//! Gives nodes their numbers, and finds the number of every id that the input mentions.
//!
//! Ids and mentions are both shuffled by hash, so each bucket meets all mentions of its ids.

use hopfeed_schema::{Conversion, converted_keys, is_null};

use super::answering::answer;
use super::id_files::{IdWriter, Listing};
use super::id_map::{self, bucket_of};
use super::occurring;
use crate::Result;
use crate::input::{Extract, RowReader};
use crate::plan::{IdFiles, NodeIds, Pass, Plan, node_count};
use crate::work::{Exchange, Task, Work, even_share, written_bytes};

/// One node type's numbers.
#[derive(Default)]
pub struct Numbering {
    pub listing: Listing,
    /// Absent where the plan knows that ids count up.
    pub files: Option<IdFiles>,
    /// Holds the numbers of the mentions, unless they follow from `listing.counts_from`.
    pub exchange: Option<Exchange>,
}

impl Numbering {
    pub fn count(&self) -> u64 {
        self.listing.count
    }

    /// The ids that the store has to keep.
    pub fn kept_ids(&self) -> Option<&IdFiles> {
        self.files
            .as_ref()
            .filter(|_| self.listing.counts_from.is_none())
    }

    pub fn spell(&self, task: &Task, number: u64) -> Result<String> {
        let first = i128::from(self.listing.counts_from.unwrap_or(0));
        let counted = || Ok(format!("\"{}\"", first + i128::from(number)));
        self.kept_ids()
            .map_or_else(counted, |files| files.spell(task, number))
    }
}

pub fn asker_name(pass: &str, mention: usize, piece: usize) -> String {
    format!("{pass}.{mention}.{piece}")
}

pub fn order_stem(nodes: usize) -> String {
    format!("nodes{nodes}-id-order")
}

pub fn number_nodes(work: &Work, plan: &Plan) -> Result<Vec<Numbering>> {
    let mut all = list_tables(work, plan)?;
    for (index, numbering) in all.iter_mut().enumerate() {
        let listing = &numbering.listing;
        let held = match plan.nodes[index].ids {
            NodeIds::Occurring {
                kind,
                mentions,
                bytes,
                ..
            } => {
                // How many are distinct is not known yet, so there is room for the worst.
                mentions.min(u32::MAX.into()) * occurring::bytes_for_id(kind) + bytes
            }
            NodeIds::Stored { .. } if askers(plan.passes(), index).is_empty() => continue,
            _ if listing.counts_from.is_some() => continue,
            _ => listing.count * id_map::BYTES_FOR_ID + listing.bytes,
        };
        numbering.exchange = Some(Exchange {
            name: format!("ids{index}"),
            buckets: work.budget.check_parts(work.budget.parts(held))?,
        });
    }
    ask(work, plan, &all)?;
    list_occurring(work, plan, &mut all)?;
    for (nodes, numbering) in plan.nodes.iter().zip(&all) {
        plan.check_node_rows(nodes, numbering.count())?;
    }
    answer(work, plan, &all)?;
    for files in all
        .iter()
        .filter(|one| one.kept_ids().is_none())
        .flat_map(|one| &one.files)
    {
        work.discard(&files.keys)?;
    }
    Ok(all)
}

pub fn askers<'a>(passes: impl Iterator<Item = (String, &'a Pass)>, nodes: usize) -> Vec<String> {
    let mut names = Vec::new();
    for (name, pass) in passes {
        for mention in (0..pass.mentions.len()).filter(|&at| pass.mentions[at].nodes == nodes) {
            names.extend((0..pass.pieces.len()).map(|piece| asker_name(&name, mention, piece)));
        }
    }
    names
}

fn list_tables(work: &Work, plan: &Plan) -> Result<Vec<Numbering>> {
    let (mut all, mut tasks) = (Vec::new(), Vec::new());
    for (index, nodes) in plan.nodes.iter().enumerate() {
        let mut numbering = Numbering::default();
        match nodes.ids {
            NodeIds::Counted { first, count } => {
                (numbering.listing.count, numbering.listing.counts_from) =
                    (count.into(), Some(first));
            }
            NodeIds::Stored { ref files, count } => {
                (numbering.listing.count, numbering.listing.bytes) =
                    (count.into(), written_bytes(&files.keys)?);
                numbering.files = Some(files.clone());
            }
            NodeIds::Listed { kind, .. } | NodeIds::Occurring { kind, .. } => {
                let draft = |part: &str| work.drafts.join(format!("nodes{index}-id-{part}"));
                numbering.files = Some(IdFiles {
                    kind,
                    keys: draft("keys"),
                    offsets: draft("offsets"),
                });
            }
        }
        if let (NodeIds::Listed { table, .. }, Some(files)) = (&nodes.ids, &numbering.files) {
            tasks.push(((index, *table, files.clone()), plan.tables[*table].rows()));
        }
        all.push(numbering);
    }
    let listings = work.stage(
        ("listing nodes", "nodes"),
        &tasks,
        |task, (_, table, files)| list_table(task, plan, *table, files),
    )?;
    for (((index, ..), _), listing) in tasks.iter().zip(listings) {
        all[*index].listing = listing;
    }
    Ok(all)
}

fn list_table(task: &Task, plan: &Plan, table: usize, files: &IdFiles) -> Result<Listing> {
    let (file, block_rows) = (&plan.tables[table], task.budget.block_rows(32));
    let (field, conversion) = (file.layout.ids[0], Conversion::Keys(files.kind));
    let extract = Extract {
        table,
        fields: vec![field],
        conversion,
    };
    let mut reader = RowReader::new(&plan.tables, vec![extract], 0, block_rows);
    let mut ids = IdWriter::new(task, files)?;
    for first in (0..file.rows()).step_by(block_rows) {
        let rows = (file.rows() - first).min(block_rows as u64);
        reader.read(rows as usize)?;
        for (row, (_, key)) in (first..).zip(converted_keys(&reader.outputs[0])) {
            if key.is_empty() {
                return Err(file.explain(row, field, |id| {
                    format!("the id {id} is not like the others")
                }));
            }
            ids.push(key)?;
        }
        task.advance(rows)?;
    }
    ids.finish()
}

fn ask(work: &Work, plan: &Plan, all: &[Numbering]) -> Result<()> {
    let mapped = |nodes: usize| all[nodes].exchange.as_ref().zip(all[nodes].files.as_ref());
    let passes: Vec<(String, &Pass)> = (plan.passes())
        .filter(|(_, pass)| {
            pass.mentions
                .iter()
                .any(|mention| mapped(mention.nodes).is_some())
        })
        .collect();
    let tasks: Vec<_> = (passes.iter())
        .flat_map(|(name, pass)| pass.tasks(move |piece| (name, *pass, piece)))
        .collect();
    work.stage(
        ("shuffling ids", "rows"),
        &tasks,
        |task, &(name, pass, piece)| {
            let (mut extracts, mut askers) = (Vec::new(), Vec::new());
            for (index, mention) in pass.mentions.iter().enumerate() {
                if let Some((exchange, files)) = mapped(mention.nodes) {
                    extracts.push(mention.extract(Conversion::Keys(files.kind)));
                    let asker = exchange.asker(task, &asker_name(name, index, piece));
                    // Elsewhere a missing value is simply not found among the nodes.
                    let skips_nulls = plan.tables[mention.table].is_text()
                        && matches!(
                            plan.nodes[mention.nodes].ids,
                            NodeIds::Occurring {
                                keeps_nulls: false,
                                ..
                            }
                        );
                    askers.push((asker, exchange.buckets, files.kind.is_fixed(), skips_nulls));
                }
            }
            let mut reader = pass.reader(&plan.tables, extracts, piece);
            for rows in pass.blocks(piece) {
                reader.read((rows.end - rows.start) as usize)?;
                for ((asker, buckets, is_fixed, skips_nulls), keys) in
                    askers.iter_mut().zip(&reader.outputs)
                {
                    converted_keys(keys).try_for_each(
                        |(framed, key)| match <&[u8; 8]>::try_from(key) {
                            Ok(key) if *is_fixed => asker.ask(bucket_of(key, *buckets), key),
                            _ if key.is_empty() => asker.skip(),
                            _ if *skips_nulls && str::from_utf8(key).is_ok_and(is_null) => {
                                asker.skip()
                            }
                            _ => asker.ask(bucket_of(key, *buckets), framed),
                        },
                    )?;
                }
                task.advance(rows.end - rows.start)?;
            }
            askers
                .into_iter()
                .try_for_each(|(asker, ..)| asker.finish())
        },
    )?;
    Ok(())
}

fn list_occurring(work: &Work, plan: &Plan, all: &mut [Numbering]) -> Result<()> {
    let mut types = Vec::new();
    for (index, (nodes, numbering)) in plan.nodes.iter().zip(&*all).enumerate() {
        if let (NodeIds::Occurring { mentions, .. }, Some(files), Some(exchange)) =
            (&nodes.ids, &numbering.files, &numbering.exchange)
        {
            let of_edges = askers(plan.passes().take(plan.inputs.len()), index);
            types.push((index, files.clone(), exchange.clone(), of_edges, *mentions));
        }
    }
    let buckets = types
        .iter()
        .flat_map(|(_, files, exchange, askers, mentions)| {
            let size = |bucket: usize| even_share(*mentions, exchange.buckets, bucket);
            (0..exchange.buckets)
                .map(move |bucket| ((files.kind, exchange, bucket, askers), size(bucket)))
        });
    let counts = work.stage(
        ("finding the nodes", "ids"),
        &buckets.collect::<Vec<_>>(),
        |task, &(kind, exchange, bucket, askers)| {
            occurring::sort_bucket(task, kind, exchange, bucket, askers)
        },
    )?;
    let (mut counts, mut tasks) = (counts.into_iter(), Vec::new());
    for (_, files, exchange, ..) in &types {
        let count = node_count(counts.by_ref().take(exchange.buckets).sum())?;
        tasks.push(((files, exchange), count.into()));
    }
    let listings = work.stage(
        ("numbering the nodes", "nodes"),
        &tasks,
        |task, (files, exchange)| occurring::merge(task, files, exchange),
    )?;
    for ((index, ..), listing) in types.iter().zip(listings) {
        all[*index].listing = listing;
    }
    Ok(())
}
