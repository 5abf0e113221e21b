//! Infers the facts of one file. Text is read whole. Of a binary file, only what its metadata and
//! its first rows leave open is read.

use hopfeed_schema::{IdFacts, Misfit, ValueFacts, Values};
use hopfeed_store::{Dtype, row_bytes};
use serde::{Deserialize, Serialize};

use super::block::Block;
use super::files::Part;
use super::layout::{Format, Layout, row_error};
use super::text::Mark;
use super::{BLANK_ID, Purpose, Request, signature};
use crate::Result;
use crate::work::Task;

const ROWS_BETWEEN_MARKS: u64 = 1 << 17;
/// Rows are read a few at a time while their width is unknown.
const CAUTIOUS_ROWS: usize = 16;

#[derive(Default, Serialize, Deserialize)]
pub struct PartFacts {
    pub rows: u64,
    pub marks: Vec<Mark>,
    pub held_bytes: u64,
    /// The mean of the first rows, since a file's size says little of what it decompresses to.
    pub feature_bytes: u64,
    pub ids: Vec<IdFacts>,
    pub columns: Vec<ValueFacts>,
}

impl PartFacts {
    pub fn new(layout: &Layout) -> Self {
        Self {
            ids: vec![IdFacts::default(); layout.id_fields().len()],
            columns: vec![ValueFacts::default(); layout.columns.len()],
            ..Self::default()
        }
    }

    pub fn merge(&mut self, later: &Self) {
        for (facts, more) in self.ids.iter_mut().zip(&later.ids) {
            facts.merge(more, self.rows);
        }
        for (facts, more) in self.columns.iter_mut().zip(&later.columns) {
            facts.merge(more, self.rows);
        }
        self.held_bytes = self.held_bytes.max(later.held_bytes);
        self.feature_bytes = self.feature_bytes.max(later.feature_bytes);
        self.rows += later.rows;
    }
}

struct Observer<'a> {
    request: &'a Request,
    layout: &'a Layout,
    is_text: bool,
    /// The indices of the ids and of the columns about which more can be learnt.
    open_ids: Vec<usize>,
    open_columns: Vec<usize>,
    total: PartFacts,
}

impl Observer<'_> {
    fn open_fields(&self) -> Vec<usize> {
        let id_fields = self.layout.id_fields();
        let of_ids = self.open_ids.iter().map(|&index| id_fields[index]);
        let of_columns = (self.open_columns.iter()).flat_map(|&index| &self.layout.columns[index]);
        super::ascending(of_ids.chain(of_columns.copied()))
    }

    fn block_rows(&self, task: &Task) -> usize {
        if self.is_text {
            return task.budget.block_rows(16 * self.open_fields().len());
        }
        let shapes =
            (self.open_columns.iter()).flat_map(|&index| &self.total.columns[index].shapes);
        let sizes = shapes.map(|shape| Some(16 + row_bytes(Dtype::Float64, shape.as_ref()?)));
        match sizes.sum::<Option<usize>>().filter(|_| self.total.rows > 0) {
            Some(bytes) => task.budget.block_rows(bytes + 64),
            None => CAUTIOUS_ROWS,
        }
    }

    fn observe(&mut self, block: &Block, fields: &[usize]) -> std::result::Result<(), Misfit> {
        let values = |field: usize| &block.columns[fields.partition_point(|&at| at < field)];
        let (layout, mut found) = (self.layout, PartFacts::new(self.layout));
        for index in std::mem::take(&mut self.open_ids) {
            let (field, facts) = (layout.id_fields()[index], &mut found.ids[index]);
            let is_key = index >= layout.ids.len();
            let is_open = match is_key {
                true => facts.observe_keys(values(field), block.rows)?,
                false => facts.observe(values(field), block.rows)?,
            };
            self.open_ids.extend(is_open.then_some(index));
            if let Some(row) = (facts.first_blank).filter(|_| !is_key && !self.request.drops_blanks)
            {
                let (row, problem) = (row as usize, BLANK_ID.into());
                return Err(Misfit { row, problem });
            }
        }
        self.open_columns.retain(|&index| {
            let columns: Vec<&Values> =
                layout.columns[index].iter().map(|&at| values(at)).collect();
            found.columns[index].observe(
                &columns,
                block.rows,
                self.request.columns[index].purpose == Purpose::Labels,
            )
        });
        found.rows = block.rows as u64;
        self.total.merge(&found);
        Ok(())
    }
}

pub fn facts_of_part(
    task: &Task,
    request: &Request,
    layout: &Layout,
    part: &Part,
) -> Result<PartFacts> {
    let is_inferred = |&at: &usize| {
        matches!(
            request.columns[at].purpose,
            Purpose::Values | Purpose::Labels
        )
    };
    let mut observer = Observer {
        request,
        layout,
        is_text: matches!(layout.format, Format::Text(_)),
        open_ids: (0..layout.id_fields().len()).collect(),
        open_columns: (0..layout.columns.len()).filter(is_inferred).collect(),
        total: PartFacts::new(layout),
    };
    let has_marks = observer.is_text && !signature::is_packed(&part.path)?;
    let (mut fields, mut most) = (observer.open_fields(), observer.block_rows(task));
    let mut reader = layout.open(part, &fields, (0, None), most)?;
    let (mut reported, mut next_mark) = (0, ROWS_BETWEEN_MARKS);

    while let Some(block) = reader.read(most)? {
        let total = &mut observer.total;
        total.held_bytes = reader.held_bytes().max(total.held_bytes);
        if has_marks && total.rows >= next_mark {
            total.marks.push(Mark {
                row: total.rows,
                byte: block.byte,
                line: block.lines[0],
            });
            next_mark = total.rows + ROWS_BETWEEN_MARKS;
        }
        (observer.observe(&block, &fields))
            .map_err(|misfit| row_error(part, &block, reader.next_row, misfit))?;
        // Compressed text is taken to be a quarter of its size.
        let position = block.byte / if has_marks { 1 } else { 4 };
        task.advance(position - std::mem::replace(&mut reported, position))?;

        // A file that states its rows can also be opened anywhere.
        if !observer.is_text && most == CAUTIOUS_ROWS {
            most = observer.block_rows(task);
            if most != CAUTIOUS_ROWS && reader.rows.is_some() && !observer.open_fields().is_empty()
            {
                fields = observer.open_fields();
                reader = layout.open(part, &fields, (reader.next_row, None), most)?;
            }
        }
        if reader.rows.is_some() && observer.open_fields().is_empty() {
            break;
        }
    }
    observer.total.rows = reader.rows.unwrap_or(observer.total.rows);
    let features = (0..layout.columns.len()).filter(|at| !is_inferred(at));
    let fields = super::ascending(features.flat_map(|at| &layout.columns[at]).copied());
    if !fields.is_empty()
        && let Some(block) =
            (layout.open(part, &fields, (0, None), CAUTIOUS_ROWS)?).read(CAUTIOUS_ROWS)?
    {
        let bytes: usize = block.columns.iter().map(|of| of.bytes(block.rows)).sum();
        observer.total.feature_bytes = (bytes / block.rows.max(1)) as u64;
    }
    Ok(observer.total)
}
