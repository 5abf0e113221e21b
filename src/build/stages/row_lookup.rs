//! Fetches rows of a column on disk, in any order, through an exchange.

use crate::build::Result;
use crate::build::work::{Asker, Cursor, Exchange, Ranges, RowFiles, Work};

pub struct RowLookup {
    pub exchange: Exchange,
    shards: Ranges,
    from: RowFiles,
    askers: usize,
}

impl RowLookup {
    /// The askers are named by their numbers.
    pub fn new(work: &Work, name: String, from: RowFiles, askers: usize) -> Result<Self> {
        let shards = Ranges::new(
            work.budget,
            from.count(),
            from.count() * from.row_bytes.max(1) as u64,
        )?;
        Ok(Self {
            exchange: Exchange {
                name,
                shards: shards.count,
            },
            shards,
            from,
            askers,
        })
    }

    #[inline]
    pub fn ask(&self, asker: &mut Asker, row: u64) -> Result<()> {
        asker.ask(self.shards.index_of(row), &row.to_le_bytes())
    }

    pub fn answer_all<'a>(work: &Work, lookups: impl Iterator<Item = &'a Self>) -> Result<()> {
        let jobs = lookups.flat_map(|lookup| {
            (0..lookup.shards.count).map(move |shard| {
                let rows = lookup.shards.range(shard);
                ((lookup, shard), rows.end - rows.start)
            })
        });
        work.stage(
            ("looking up rows", "rows"),
            &jobs.collect::<Vec<_>>(),
            |task, &(lookup, shard)| {
                let (held, width) = (lookup.shards.range(shard), lookup.from.row_bytes);
                let rows = lookup.from.read(held.clone())?;
                for asker in (0..lookup.askers).map(|asker| asker.to_string()) {
                    let path = task.consume(lookup.exchange.questions(task, &asker, shard));
                    let mut questions = Cursor::whole(path, task.budget.scratch_buffer(2))?;
                    let mut answers = lookup.exchange.answers(task, &asker, shard);
                    while questions.remaining() > 0 {
                        let row = (questions.value::<u64>()? - held.start) as usize;
                        answers.write(&rows[row * width..][..width])?;
                    }
                    answers.finish()?;
                }
                Ok(())
            },
        )?;
        Ok(())
    }
}
