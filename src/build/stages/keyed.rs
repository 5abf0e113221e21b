//! Writes the node columns whose rows name their nodes: shuffled by number, then put in place.

use hopfeed_schema::NO_NODE;
use hopfeed_store::Number;

use super::numbered::{NumberedRows, unknown_id};
use super::numbering::Numbering;
use crate::input::Extract;
use crate::plan::{ColumnPlan, Origin, Pass, Plan, column_pass_name, keyed_groups};
use crate::work::{Cursor, Ranges, RowFiles, Sink, Task, Work};
use crate::{BuildError, Result};

/// The columns that one pass reads.
struct Keyed<'a> {
    name: String,
    pass: &'a Pass,
    members: Vec<Member<'a>>,
    ranges: Ranges,
}

struct Member<'a> {
    column: &'a ColumnPlan,
    /// All members of a pass have them, or none.
    values: Option<&'a Extract>,
    fill: Option<Number>,
    files: &'a RowFiles,
}

impl<'a> Member<'a> {
    fn new(column: &'a ColumnPlan, files: &'a RowFiles) -> Self {
        let Origin::Keyed { values, fill, .. } = &column.origin else {
            unreachable!("only keyed columns are grouped");
        };
        Self {
            column,
            values: values.as_ref(),
            fill: *fill,
            files,
        }
    }

    fn filled_rows(&self, count: usize) -> Vec<u8> {
        let mut filler = Vec::new();
        self.column
            .dtype
            .append(self.fill.unwrap_or(Number::Integer(0)), &mut filler)
            .expect("the plan checked it");
        filler.repeat(count * self.files.row_bytes / filler.len())
    }
}

/// `files` has those of each column of each node type.
pub fn write_keyed(
    work: &Work,
    plan: &Plan,
    numberings: &[Numbering],
    files: &[Vec<RowFiles>],
) -> Result<()> {
    let mut all = Vec::new();
    for (index, (nodes, files)) in plan.nodes.iter().zip(files).enumerate() {
        for (places, pass) in keyed_groups(&nodes.columns) {
            let member = |&at: &usize| Member::new(&nodes.columns[at], &files[at]);
            let width: u64 = places.iter().map(|&at| files[at].row_bytes as u64).sum();
            let count = files[places[0]].count();
            all.push(Keyed {
                name: column_pass_name(index, places[0]),
                pass,
                members: places.iter().map(member).collect(),
                ranges: Ranges::new(work.budget, count, count * (width + 1))?,
            });
        }
    }
    let pieces: Vec<_> = all
        .iter()
        .flat_map(|keyed| keyed.pass.tasks(move |piece| (keyed, piece)))
        .collect();
    work.stage(
        ("shuffling rows", "rows"),
        &pieces,
        |task, (keyed, piece)| keyed.shuffle(task, (plan, numberings), *piece),
    )?;
    let parts = all.iter().flat_map(|keyed| {
        (0..keyed.ranges.count)
            .map(move |part| ((keyed, part), keyed.ranges.range(part).count() as u64))
    });
    let placed = work.stage(
        ("placing rows", "rows"),
        &parts.collect::<Vec<_>>(),
        |task, (keyed, part)| keyed.place(task, (plan, numberings), *part),
    )?;
    match placed.iter().sum::<u64>() == pieces.iter().map(|(_, rows)| rows).sum::<u64>() {
        true => Ok(()),
        false => Err(BuildError::ScratchLost),
    }
}

impl Keyed<'_> {
    fn shuffled(&self, part: usize, piece: usize) -> String {
        format!("{}-{part}-{piece}", self.name)
    }

    /// Writes the node's number, the row's own for a message, and its values.
    fn shuffle(&self, task: &Task, graph: (&Plan, &[Numbering]), piece: usize) -> Result<()> {
        let extracts = (self.members.iter().filter_map(|of| of.values.cloned())).collect();
        let mut reader = NumberedRows::open(task, graph, (&self.name, self.pass), piece, extracts)?;
        let mut sinks = task.sinks(self.ranges.count, 1, |part| self.shuffled(part, piece));
        for rows in self.pass.blocks(piece) {
            reader.read(&rows)?;
            for (at, (row, &number)) in rows.clone().zip(&reader.numbers[0]).enumerate() {
                if number == NO_NODE {
                    return Err(unknown_id(graph.0, self.pass.mentions[0], row, ""));
                }
                let sink = &mut sinks[self.ranges.index_of(number.into())];
                sink.write(&number.to_le_bytes())?;
                sink.write(&row.to_le_bytes())?;
                for (index, Member { values, files, .. }) in self.members.iter().enumerate() {
                    let width = files.row_bytes;
                    sink.write(
                        values.map_or(&[1], |_| &reader.values(index)[at * width..][..width]),
                    )?;
                }
            }
            task.advance(rows.end - rows.start)?;
        }
        sinks.into_iter().try_for_each(Sink::finish)
    }

    /// Returns how many rows it was given.
    fn place(
        &self,
        task: &Task,
        (plan, numberings): (&Plan, &[Numbering]),
        part: usize,
    ) -> Result<u64> {
        let (nodes, mention) = (self.ranges.range(part), self.pass.mentions[0]);
        let (count, table) = (
            (nodes.end - nodes.start) as usize,
            &plan.tables[mention.table],
        );
        let mut columns = Vec::from_iter(self.members.iter().map(|of| of.filled_rows(count)));
        let mut is_given = vec![false; count];

        for piece in 0..self.pass.pieces.len() {
            let path = task.consume(task.scratch(&self.shuffled(part, piece)));
            let mut shuffled = Cursor::whole(path, task.budget.scratch_buffer(2))?;
            while shuffled.remaining() > 0 {
                let (slot, row) = (
                    (u64::from(shuffled.value::<u32>()?) - nodes.start) as usize,
                    shuffled.value()?,
                );
                if std::mem::replace(&mut is_given[slot], true) {
                    return Err(table.explain(row, mention.field, |id| {
                        format!("the id {id} is repeated; list each once")
                    }));
                }
                for (member, rows) in self.members.iter().zip(&mut columns) {
                    let width = member.files.row_bytes;
                    rows[slot * width..][..width].copy_from_slice(shuffled.take(width)?);
                }
            }
        }
        if let Some(unfilled) = self.members.iter().find(|of| of.fill.is_none())
            && let Some(slot) = is_given.iter().position(|&is_given| !is_given)
        {
            let id = numberings[mention.nodes].spell(task, nodes.start + slot as u64)?;
            let problem = format!(
                "{} rows for {} nodes, and none for the id {id}; add the rest, or give {:?} a value \
                 for them with --fill (`fill` in a spec)",
                table.rows(),
                unfilled.files.count(),
                unfilled.column.name
            );
            return Err(BuildError::file(table.path(), problem));
        }
        for (member, rows) in self.members.iter().zip(columns) {
            let mut writer = member.files.writer(task, nodes.start, 1);
            writer.write(&rows)?;
            writer.finish()?;
        }
        Ok(is_given.iter().filter(|&&is_given| is_given).count() as u64)
    }
}
