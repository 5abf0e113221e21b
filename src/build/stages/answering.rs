//! Deals a node type's ids out to shards, each of which answers the mentions of its ids.

use std::ops::Range;

use super::id_files::write_key;
use super::id_map::{IdMap, shard_of};
use super::numbering::{Numbering, askers, order_stem};
use crate::build::Result;
use crate::build::plan::{IdFiles, NodeIds, Plan};
use crate::build::work::{Cursor, Exchange, Sink, Task, Work, even_share};

/// A node type whose mentions wait for their numbers.
struct Mapped<'a> {
    index: usize,
    files: &'a IdFiles,
    exchange: &'a Exchange,
    pieces: Vec<Range<u64>>,
    askers: Vec<String>,
    has_index: bool,
}

impl Mapped<'_> {
    fn dealt(&self, shard: usize, piece: usize) -> String {
        format!("{}-map{shard}-{piece}", self.exchange.name)
    }

    /// Returns how many ids each shard got.
    fn deal(&self, task: &Task, piece: usize) -> Result<Vec<u32>> {
        let shards = self.exchange.shards;
        let (mut sinks, mut counts) = (
            task.sinks(shards, 1, |shard| self.dealt(shard, piece)),
            vec![0; shards],
        );
        self.files
            .each_key(task, self.pieces[piece].clone(), |number, key| {
                let shard = shard_of(key, shards);
                counts[shard] += 1;
                sinks[shard].write(&number.to_le_bytes())?;
                write_key(&mut sinks[shard], self.files.kind, key)
            })?;
        sinks.into_iter().try_for_each(Sink::finish)?;
        Ok(counts)
    }

    /// `ranks` are the places of the shard's ids in the store's index.
    fn answer(&self, task: &Task, plan: &Plan, shard: usize, ranks: &Range<u64>) -> Result<()> {
        let open = |path| Cursor::whole(task.consume(path), task.budget.scratch_buffer(2));
        let dealt =
            (0..self.pieces.len()).map(|piece| open(task.scratch(&self.dealt(shard, piece))));
        let count = (ranks.end - ranks.start) as usize;
        let map = IdMap::load(
            self.files.kind,
            self.exchange.shards,
            count,
            dealt.collect::<Result<_>>()?,
        )?;
        if let (Some((row, first)), NodeIds::Listed { table, .. }) =
            (map.first_repeat(), &plan.nodes[self.index].ids)
        {
            let (file, row) = (&plan.tables[*table], u64::from(row));
            let place = file.place(first.into(), file.layout.ids[0], row);
            return Err(file.explain(row, file.layout.ids[0], |id| {
                format!("the id {id} is on {place} too; list each node once")
            }));
        }
        if self.has_index {
            let path = task.work.drafts.join(order_stem(self.index));
            let mut order = task.sink(path, 4 * ranks.start, task.budget.store_buffer(1));
            map.numbers()
                .try_for_each(|number| order.write(&number.to_le_bytes()))?;
            order.finish()?;
        }
        for asker in &self.askers {
            let mut answers = self.exchange.answers(task, asker, shard);
            map.answer(
                open(self.exchange.questions(task, asker, shard))?,
                &mut answers,
            )?;
            answers.finish()?;
            task.advance(0)?;
        }
        Ok(())
    }
}

pub fn answer(work: &Work, plan: &Plan, all: &[Numbering]) -> Result<()> {
    let mapped = all.iter().enumerate().filter_map(|(index, numbering)| {
        Some(Mapped {
            index,
            files: numbering.files.as_ref()?,
            exchange: numbering.exchange.as_ref()?,
            pieces: work
                .budget
                .pieces(numbering.count(), numbering.listing.bytes),
            askers: askers(plan.passes(), index),
            has_index: numbering.kept_ids().is_some()
                && !matches!(plan.nodes[index].ids, NodeIds::Stored { .. }),
        })
    });
    let mapped: Vec<Mapped> = mapped.collect();
    let pieces = mapped.iter().flat_map(|ids| {
        (ids.pieces.iter().enumerate())
            .map(move |(piece, numbers)| ((ids, piece), numbers.end - numbers.start))
    });
    let counts = work.stage(
        ("indexing nodes", "nodes"),
        &pieces.collect::<Vec<_>>(),
        |task, (ids, piece)| ids.deal(task, *piece),
    )?;

    let (mut counts, mut jobs) = (&counts[..], Vec::new());
    for ids in &mapped {
        let (own, mut rank) = (counts.split_off(..ids.pieces.len()).unwrap_or_default(), 0);
        let mentions = plan.passes().flat_map(|(_, pass)| {
            let rows = pass.pieces.last().map_or(0, |piece| piece.end);
            pass.mentions
                .iter()
                .filter(|mention| mention.nodes == ids.index)
                .map(move |_| rows)
        });
        let mentions: u64 = mentions.sum();
        for shard in 0..ids.exchange.shards {
            let count: u64 = own.iter().map(|piece| u64::from(piece[shard])).sum();
            jobs.push((
                (ids, shard, rank..rank + count),
                even_share(mentions, ids.exchange.shards, shard),
            ));
            rank += count;
        }
    }
    work.stage(
        ("looking up ids", "ids"),
        &jobs,
        |task, (ids, shard, ranks)| ids.answer(task, plan, *shard, ranks),
    )?;
    Ok(())
}
