//! Reads a piece of a pass with its ids turned into node numbers.

use std::ops::Range;

use hopfeed_schema::{Conversion, NO_NODE};

use super::numbering::{Numbering, asker_name};
use crate::input::{Extract, RowReader};
use crate::plan::{Mention, Pass, Plan};
use crate::work::{Replies, Task};
use crate::{BuildError, Result};

enum Numbers {
    /// They are this output of the reader.
    Read(usize),
    Replied(Replies),
}

pub struct NumberedRows<'a> {
    reader: RowReader<'a>,
    sources: Vec<Numbers>,
    /// For each mention, the numbers of the rows that were read last.
    pub numbers: Vec<Vec<u32>>,
}

impl<'a> NumberedRows<'a> {
    /// Consumes the piece's share of the exchanges.
    pub fn open(
        task: &Task,
        (plan, numberings): (&'a Plan, &[Numbering]),
        (name, pass): (&str, &Pass),
        piece: usize,
        mut extracts: Vec<Extract>,
    ) -> Result<Self> {
        let mut sources = Vec::new();
        for (index, mention) in pass.mentions.iter().enumerate() {
            let Numbering {
                listing, exchange, ..
            } = &numberings[mention.nodes];
            sources.push(match exchange {
                Some(exchange) => {
                    Numbers::Replied(exchange.replies(task, &asker_name(name, index, piece))?)
                }
                None => {
                    let (first, count) = (listing.counts_from.unwrap_or(0), listing.count as u32);
                    let conversion = Conversion::Numbers { first, count };
                    extracts.push(mention.extract(conversion));
                    Numbers::Read(extracts.len() - 1)
                }
            });
        }
        Ok(Self {
            reader: pass.reader(&plan.tables, extracts, piece),
            numbers: vec![Vec::new(); sources.len()],
            sources,
        })
    }

    pub fn read(&mut self, rows: &Range<u64>) -> Result<()> {
        let count = (rows.end - rows.start) as usize;
        self.reader.read(count)?;
        for (source, numbers) in self.sources.iter_mut().zip(&mut self.numbers) {
            numbers.resize(count, 0);
            match source {
                Numbers::Read(output) => {
                    bytemuck::cast_slice_mut(numbers)
                        .copy_from_slice(&self.reader.outputs[*output]);
                }
                Numbers::Replied(replies) => {
                    for number in numbers {
                        *number = replies
                            .next(4)?
                            .map_or(NO_NODE, bytemuck::pod_read_unaligned);
                    }
                }
            }
        }
        Ok(())
    }

    /// The rows of one of the extracts that were given.
    pub fn values(&self, extract: usize) -> &[u8] {
        &self.reader.outputs[extract]
    }
}

pub fn unknown_id(plan: &Plan, mention: Mention, row: u64, other_remedy: &str) -> BuildError {
    let known_as = &plan.nodes[mention.nodes].known_as;
    plan.tables[mention.table].explain(row, mention.field, |id| {
        format!("the id {id} is not {known_as}{other_remedy}")
    })
}
