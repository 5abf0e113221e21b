//! Fetches rows of a column on disk, in any order, through an exchange.

use crate::Result;
use crate::work::{Asker, Cursor, Exchange, Ranges, RowFiles, Work};

pub struct RowLookup {
    pub exchange: Exchange,
    buckets: Ranges,
    from: RowFiles,
    askers: usize,
}

impl RowLookup {
    /// The askers are named by their numbers.
    pub fn new(work: &Work, name: String, from: RowFiles, askers: usize) -> Result<Self> {
        let buckets = Ranges::new(
            work.budget,
            from.count(),
            from.count() * from.row_bytes.max(1) as u64,
        )?;
        Ok(Self {
            exchange: Exchange {
                name,
                buckets: buckets.count,
            },
            buckets,
            from,
            askers,
        })
    }

    #[inline]
    pub fn ask(&self, asker: &mut Asker, row: u64) -> Result<()> {
        asker.ask(self.buckets.index_of(row), &row.to_le_bytes())
    }

    pub fn answer_all<'a>(work: &Work, lookups: impl Iterator<Item = &'a Self>) -> Result<()> {
        let tasks = lookups.flat_map(|lookup| {
            (0..lookup.buckets.count).map(move |bucket| {
                let rows = lookup.buckets.range(bucket);
                ((lookup, bucket), rows.end - rows.start)
            })
        });
        work.stage(
            ("looking up rows", "rows"),
            &tasks.collect::<Vec<_>>(),
            |task, &(lookup, bucket)| {
                let (held, width) = (lookup.buckets.range(bucket), lookup.from.row_bytes);
                let rows = lookup.from.read(held.clone())?;
                for asker in (0..lookup.askers).map(|asker| asker.to_string()) {
                    let path = task.consume(lookup.exchange.questions(task, &asker, bucket));
                    let mut questions = Cursor::whole(path, task.budget.scratch_buffer(2))?;
                    let mut answers = lookup.exchange.answers(task, &asker, bucket);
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
