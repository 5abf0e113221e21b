//! Shuffles a node type's ids into buckets, each of which answers the mentions of its ids.

use std::ops::Range;

use super::id_files::write_key;
use super::id_map::{IdMap, bucket_of};
use super::numbering::{Numbering, askers, order_stem};
use crate::Result;
use crate::plan::{IdFiles, NodeIds, Plan};
use crate::work::{Cursor, Exchange, Sink, Task, Work, even_share};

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
    fn shuffled(&self, bucket: usize, piece: usize) -> String {
        format!("{}-map{bucket}-{piece}", self.exchange.name)
    }

    /// Returns how many ids each bucket got.
    fn shuffle(&self, task: &Task, piece: usize) -> Result<Vec<u32>> {
        let buckets = self.exchange.buckets;
        let (mut sinks, mut counts) = (
            task.sinks(buckets, 1, |bucket| self.shuffled(bucket, piece)),
            vec![0; buckets],
        );
        self.files
            .each_key(task, self.pieces[piece].clone(), |number, key| {
                let bucket = bucket_of(key, buckets);
                counts[bucket] += 1;
                sinks[bucket].write(&number.to_le_bytes())?;
                write_key(&mut sinks[bucket], self.files.kind, key)
            })?;
        sinks.into_iter().try_for_each(Sink::finish)?;
        Ok(counts)
    }

    /// `ranks` are the places of the bucket's ids in the store's index.
    fn answer(&self, task: &Task, plan: &Plan, bucket: usize, ranks: &Range<u64>) -> Result<()> {
        let open = |path| Cursor::whole(task.consume(path), task.budget.scratch_buffer(2));
        let shuffled =
            (0..self.pieces.len()).map(|piece| open(task.scratch(&self.shuffled(bucket, piece))));
        let count = (ranks.end - ranks.start) as usize;
        let map = IdMap::load(
            self.files.kind,
            self.exchange.buckets,
            count,
            shuffled.collect::<Result<_>>()?,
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
            let mut answers = self.exchange.answers(task, asker, bucket);
            map.answer(
                open(self.exchange.questions(task, asker, bucket))?,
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
        |task, (ids, piece)| ids.shuffle(task, *piece),
    )?;

    let (mut counts, mut tasks) = (&counts[..], Vec::new());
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
        for bucket in 0..ids.exchange.buckets {
            let count: u64 = own.iter().map(|piece| u64::from(piece[bucket])).sum();
            tasks.push((
                (ids, bucket, rank..rank + count),
                even_share(mentions, ids.exchange.buckets, bucket),
            ));
            rank += count;
        }
    }
    work.stage(
        ("looking up ids", "ids"),
        &tasks,
        |task, (ids, bucket, ranks)| ids.answer(task, plan, *bucket, ranks),
    )?;
    Ok(())
}
