//! Estimates the disk that a build takes at its fullest, and refuses one that cannot fit.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bytesize::ByteSize;

use super::buckets::Record;
use crate::input::InputTable;
use crate::plan::{Copies, Mention, NodeIds, NodePlan, Origin, Plan};
use crate::work::Work;
use crate::{BuildError, Result};

/// A note and a number.
const BYTES_FOR_ANSWER: u64 = 6;

#[derive(Clone, Copy, Debug, Default)]
pub struct Space {
    pub store: u64,
    /// The most scratch before the store is begun, and while it is written.
    pub early_scratch: u64,
    pub late_scratch: u64,
}

impl Space {
    pub fn of(plan: &Plan) -> Self {
        let count = |nodes: &NodePlan| plan.estimated_count(nodes);
        let is_mapped = |nodes: usize| !matches!(plan.nodes[nodes].ids, NodeIds::Counted { .. });
        let key_bytes = |table: &InputTable| {
            table
                .id_facts
                .iter()
                .map(|ids| ids.bytes)
                .max()
                .unwrap_or(0)
                .max(8 * table.rows())
        };
        let (mut questions, mut answers, mut space) = (0, 0, Self::default());
        for Mention { table, .. } in (plan.passes().flat_map(|(_, pass)| &pass.mentions))
            .filter(|mention| is_mapped(mention.nodes))
        {
            questions += key_bytes(&plan.tables[*table]);
            answers += BYTES_FOR_ANSWER * plan.tables[*table].rows();
        }
        let mut of_frames = 0;
        for nodes in &plan.nodes {
            space.store += count(nodes) * nodes.fixed_row_bytes() as u64;
            if let Some(frame) = &nodes.frame {
                // Lists and text are taken to be as large as the files of their table.
                let has_lists = frame.columns().any(|of| of.stype.is_ragged());
                let lists = u64::from(has_lists) * plan.tables[frame.table].bytes;
                space.store += lists;
                of_frames = of_frames.max(8 * count(nodes) * frame.features.len() as u64 + lists);
            }
            if let NodeIds::Listed { table, .. } = nodes.ids {
                space.store += key_bytes(&plan.tables[table]) + 4 * count(nodes);
                questions += key_bytes(&plan.tables[table]) + 4 * count(nodes);
            }
            for column in &nodes.columns {
                if let Origin::Keyed { pass, .. } = &column.origin {
                    space.late_scratch += plan.tables[pass.mentions[0].table].rows()
                        * (12 + column.row_bytes() as u64);
                }
            }
        }
        let mut buckets = 0;
        for edges in &plan.edges {
            let (input, targets) = (&plan.inputs[edges.input], count(&plan.nodes[edges.target]));
            let records = input.rows * (1 + u64::from(input.undirected));
            let width = Record::new(input, input.rows).width as u64;
            buckets += records * width + 8 * targets;
            space.store += records * (width - 4) + 8 * targets;
            if plan.source_time(edges).is_some() {
                space.late_scratch += records * 10;
            }
        }
        space.early_scratch = questions.max(buckets) + answers;
        space.late_scratch += buckets + of_frames;
        space.with_copies(&plan.copies)
    }

    /// The rows that `:only` drops stay counted, since they last until the store is published.
    pub fn with_copies(mut self, copies: &[Copies]) -> Self {
        self.store += copies.iter().map(|of| of.bytes).sum::<u64>();
        self
    }

    /// Only once, since a resumed build has used some of the room.
    pub fn check(self, work: &Work, is_wanted: bool) -> Result<()> {
        work.once(|_| if is_wanted { self.fit(work) } else { Ok(()) })
    }

    fn fit(self, work: &Work) -> Result<()> {
        let device = |path: &Path| {
            path.metadata()
                .map(|found| found.dev())
                .map_err(BuildError::reading(path))
        };
        let needs = match device(&work.scratch)? == device(&work.store)? {
            true => vec![(
                &work.store,
                self.early_scratch.max(self.late_scratch + self.store),
            )],
            false => vec![
                (&work.store, self.store),
                (&work.scratch, self.early_scratch.max(self.late_scratch)),
            ],
        };
        for (folder, needed) in needs {
            let free = fs4::available_space(folder).map_err(BuildError::reading(folder))?;
            if needed > free {
                let [needed, free] = [needed, free].map(|bytes| ByteSize(bytes).display().si());
                let folder = folder.clone();
                return Err(BuildError::NoSpace {
                    folder,
                    needed,
                    free,
                });
            }
        }
        Ok(())
    }
}
