//! The second pass over a table's features, which turns their cells into the values of a frame.

use foldhash::HashMap;
use hopfeed_schema::{Misfit, Values, calendar_parts, put_column};
use hopfeed_store::MAX_ROW_BYTES;
use hopfeed_store::frame::{FeatureEntry, Statistics, Stype};

use super::Frame;
use super::ragged::ListWriter;
use crate::Result;
use crate::input::Cells;
use crate::plan::{FeaturePlan, FrameColumn};
use crate::work::{RowWriter, Task};

/// The code of a missing value, and of a category that is not in the vocabulary.
const NO_CATEGORY: i32 = -1;

struct Encoder<'a> {
    plan: &'a FeaturePlan,
    /// By category: its code, and the last row that had it.
    codes: HashMap<&'a str, (i32, u64)>,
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
    let mut encoders = Vec::from_iter(encoders.map(|(plan, entry)| Encoder::new(plan, entry)));
    let mut rows = Vec::new();
    frame.read(task, piece, |first, cells| {
        (encoders.iter_mut()).try_for_each(|encoder| encoder.encode(first, cells))?;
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

#[inline(always)]
fn push_float(number: f64, out: &mut Vec<u8>) -> std::result::Result<(), String> {
    let narrow = number as f32;
    out.extend(narrow.to_le_bytes());
    match narrow.is_infinite() && number.is_finite() {
        true => Err(format!("has {number:e}, which float32 cannot hold")),
        false => Ok(()),
    }
}

impl<'a> Encoder<'a> {
    fn new(plan: &'a FeaturePlan, entry: &'a FeatureEntry) -> Self {
        let names = match &entry.statistics {
            Some(Statistics::Categories { names, .. }) => &names[..],
            _ => &[],
        };
        let codes = (names.iter().zip(0..)).map(|(name, code)| (&**name, (code, u64::MAX)));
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

    fn encode(&mut self, first: u64, cells: &Cells) -> Result<()> {
        let (plan, codes, out, ends) =
            (self.plan, &mut self.codes, &mut self.values, &mut self.ends);
        let (feature, mut numbers) = (&plan.feature, Vec::new());
        out.clear();
        ends.clear();
        plan.each_row(cells, |given, row| {
            let (values, start) = (given.unwrap_or(&Values::Missing), out.len());
            match feature.stype {
                Stype::Numerical => push_float(plan.number(given, row)?, out)?,
                Stype::Timestamp => {
                    out.extend(bytemuck::bytes_of(&calendar_parts(
                        plan.number(given, row)?,
                    )));
                }
                Stype::SequenceNumerical => {
                    feature.numbers(values, row, &mut numbers)?;
                    (numbers.drain(..)).try_for_each(|number| push_float(number, out))?;
                }
                Stype::TextEmbedded | Stype::Embedding => {
                    out.extend(feature.text(values, row)?.unwrap_or_default().as_bytes());
                }
                Stype::Categorical | Stype::Multicategorical => {
                    let node = first + row as u64;
                    let is_there = feature.categories(values, row, |name| {
                        if let Some((code, last_row)) = codes.get_mut(name)
                            && std::mem::replace(last_row, node) != node
                        {
                            out.extend(code.to_le_bytes());
                        }
                    })?;
                    // A list just leaves out what is unknown.
                    if out.len() == start && (!is_there || feature.stype == Stype::Categorical) {
                        out.extend(NO_CATEGORY.to_le_bytes());
                    }
                }
            }
            ends.push(out.len());
            Ok(())
        })
    }
}
