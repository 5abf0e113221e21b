//! The second pass over a table's features, which turns their cells into the values of a frame.

use foldhash::HashMap;
use hopfeed_schema::{Encoder, Misfit, put_column};
use hopfeed_store::MAX_ROW_BYTES;
use hopfeed_store::frame::{FeatureEntry, Statistics};

use super::Frame;
use super::ragged::ListWriter;
use crate::Result;
use crate::input::Cells;
use crate::plan::{FeaturePlan, FrameColumn};
use crate::work::{RowWriter, Task};

struct FeatureBlock<'a> {
    plan: &'a FeaturePlan,
    codes: HashMap<&'a str, i32>,
    /// The values of the current block, and where each row's end.
    values: Vec<u8>,
    ends: Vec<usize>,
}

enum Output<'a> {
    Rows(RowWriter<'a>),
    Lists(ListWriter<'a>),
}

/// Returns what [`ListWriter::finish`] gives for each column, or nothing if it is not ragged.
pub fn encode_piece(
    task: &Task,
    frame: Frame,
    entries: &[FeatureEntry],
    piece: usize,
) -> Result<Vec<Vec<u64>>> {
    let columns: Vec<FrameColumn> = frame.plan.columns().collect();
    let first_row = frame.plan.pass.pieces[piece].start;
    let output = |column: &FrameColumn| match column.stype.is_ragged() {
        true => Output::Lists(ListWriter::new(task, frame, column, (piece, columns.len()))),
        false => {
            Output::Rows((frame.files(task.work, column)).writer(task, first_row, columns.len()))
        }
    };
    let mut outputs = Vec::from_iter(columns.iter().map(output));
    let encoders = frame.plan.features.iter().zip(entries);
    let mut encoders = Vec::from_iter(encoders.map(|(plan, entry)| FeatureBlock::new(plan, entry)));
    let mut rows = Vec::new();
    frame.read(task, piece, |first, cells| {
        (encoders.iter_mut()).try_for_each(|encoder| encoder.encode(cells))?;
        for (column, output) in columns.iter().zip(&mut outputs) {
            let own = &encoders[column.first..][..column.features.len()];
            match output {
                Output::Rows(writer) => {
                    let (width, size) = (column.row_bytes(), column.row_bytes() / own.len());
                    rows.resize(cells.rows() * width, 0);
                    for (place, encoder) in own.iter().enumerate() {
                        put_column(&encoder.values, size, &mut rows[place * size..], width);
                    }
                    writer.write(&rows)?;
                }
                Output::Lists(writer) => {
                    for row in 0..cells.rows() {
                        let lists = own.iter().map(|encoder| encoder.list(row));
                        if lists.clone().map(<[u8]>::len).sum::<usize>() > MAX_ROW_BYTES {
                            let problem = format!(
                                "this row of {:?} is over the limit of {MAX_ROW_BYTES} bytes",
                                column.name
                            );
                            return Err(cells.error(Misfit { row, problem }));
                        }
                        writer.write(first + row as u64, lists)?;
                    }
                }
            }
        }
        Ok(())
    })?;
    let finish = |output| match output {
        Output::Rows(writer) => writer.finish().map(|()| Vec::new()),
        Output::Lists(writer) => writer.finish(),
    };
    outputs.into_iter().map(finish).collect()
}

impl<'a> FeatureBlock<'a> {
    fn new(plan: &'a FeaturePlan, entry: &'a FeatureEntry) -> Self {
        let names = match &entry.statistics {
            Some(Statistics::Categories { names, .. }) => &names[..],
            _ => &[],
        };
        let codes = (names.iter().zip(0..)).map(|(name, code)| (&**name, code));
        Self {
            plan,
            codes: codes.collect(),
            values: Vec::new(),
            ends: Vec::new(),
        }
    }

    fn list(&self, row: usize) -> &[u8] {
        &self.values[row.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[row]]
    }

    fn encode(&mut self, cells: &Cells) -> Result<()> {
        let (plan, codes, out, ends) = (self.plan, &self.codes, &mut self.values, &mut self.ends);
        let mut encoder = Encoder::default();
        out.clear();
        ends.clear();
        plan.each_row(cells, |given, row| {
            encoder.encode(
                &plan.feature,
                (given, row),
                |name| codes.get(name).copied(),
                out,
            )?;
            ends.push(out.len());
            Ok(())
        })
    }
}
