//! Writes the quantized copies of columns. It starts from a finished manifest, so a copy has the
//! same bytes whether it is made with its column or added later.

use std::ops::Range;
use std::path::PathBuf;

use bytemuck::{cast_slice, cast_slice_mut};
use hopfeed_store::digest;
use hopfeed_store::manifest::{ColumnEntry, Manifest, QuantizedEntry};
use hopfeed_store::quantization::{
    Codec, Levels, Losses, Quantization, Ranges, Trial, erasure_sample, erasure_warning, medians,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::float_rows::FloatRows;
use super::partition::draft_files;
use super::seal::Sealing;
use crate::plan::{Copies, Owner};
use crate::work::{Cursor, RowFiles, RowWriter, Task, Work};
use crate::{BuildError, Result};

/// A copy while it is written.
struct Draft {
    codec: Codec,
    files: RowFiles,
    levels: Option<PathBuf>,
}

pub fn quantize(work: &Work, mut manifest: Manifest, planned: &[Copies]) -> Result<Manifest> {
    for copies in planned {
        let columns = columns_of(&mut manifest, copies.owner);
        let place = (columns.iter()).position(|column| column.name == copies.column);
        let place = place.expect("the plan has found it");
        let rows = FloatRows::new(work, &manifest, copies.owner, place)?;
        let (name, written) = (rows.name.clone(), write_copies(work, &rows, copies)?);
        let column = &mut columns_of(&mut manifest, copies.owner)[place];
        // A resumed addition may find its own copies published.
        (column.quantized).retain(|copy| !copies.to_write.contains(&copy.dtype));
        column.quantized.extend(written);
        column.quantized.sort_by_key(|copy| copy.dtype);
        if let Some(only) = copies.only {
            keep_only(column, &name, only);
        }
    }
    Ok(manifest)
}

fn columns_of(manifest: &mut Manifest, owner: Owner) -> &mut [ColumnEntry] {
    match owner {
        Owner::Nodes(index) => &mut manifest.node_types[index].columns,
        Owner::Edges(index) => &mut manifest.edge_types[index].columns,
    }
}

fn keep_only(column: &mut ColumnEntry, name: &str, only: Quantization) {
    for other in column.quantized.extract_if(.., |copy| copy.dtype != only) {
        let dtype = other.dtype;
        tracing::warn!("{name:?} is kept only in {only}, so its copy in {dtype} is dropped");
    }
    column.parts.clear();
    column.files_digest = None;
    column.digest = column.quantized[0].digest.clone();
}

fn write_copies(work: &Work, rows: &FloatRows, copies: &Copies) -> Result<Vec<QuantizedEntry>> {
    let mut drafts = Vec::new();
    // A copy that the store has is judged too, before the rows are dropped for it.
    let held = copies.only.filter(|_| copies.to_write.is_empty());
    for &dtype in copies.to_write.iter().chain(&held) {
        let codec = match Codec::new(dtype, rows.width()) {
            Some(codec) => codec,
            None => Codec::int4(find_levels(work, rows)?.into()),
        };
        check_erasure(work, rows, &codec, copies)?;
        let stem = format!("{}-{dtype}", rows.stem);
        drafts.push(Draft {
            files: draft_files(work, &stem, &rows.files.bounds, codec.record_bytes()),
            levels: (codec.levels.as_ref()).map(|_| work.drafts.join(format!("{stem}-levels"))),
            codec,
        });
    }
    if held.is_some() {
        return Ok(Vec::new());
    }
    work.stage(("quantizing", "rows"), &rows.pieces(work), |task, piece| {
        write_records(task, rows, piece, &drafts)
    })?;

    let mut sealing = Sealing::default();
    for draft in &drafts {
        match &rows.offsets {
            Some(offsets) => sealing.add_edge_rows(&draft.files, offsets),
            None => sealing.add_node_rows(&draft.files, None),
        }
        if let Some((path, levels)) = draft.levels.as_ref().zip(draft.codec.levels.as_ref()) {
            let table: &[u8] = cast_slice(levels.table());
            work.once(|_| work.disk.write_at(path, 0, table))?;
            sealing.add_file(path, table.len() as u64);
        }
    }
    let (sealed, column) = (sealing.run(work)?, rows.column);
    let entry = |draft: &Draft| {
        let sum = sealed.sum(&draft.files);
        QuantizedEntry {
            dtype: draft.codec.quantization,
            digest: digest::of_quantized(&draft.codec, column.dtype, &column.row_shape, sum),
            files_digest: None,
            parts: sealed.parts(&draft.files),
            levels: draft.levels.as_ref().map(|path| sealed.file(path)),
        }
    };
    Ok(drafts.iter().map(entry).collect())
}

/// Scans the rows in pieces, and returns a way to read what each piece has found.
fn scan<'a, T: Serialize + DeserializeOwned>(
    (work, rows): (&'a Work, &'a FloatRows),
    stage: &'static str,
    of_piece: impl Fn(&Task, &Range<u64>) -> Result<T> + Sync,
) -> Result<impl Fn(&Task, &Range<u64>) -> Result<T> + 'a> {
    let name = format!("{}-{}", rows.stem, stage.replace(' ', "-"));
    let path = move |piece: &Range<u64>| work.scratch.join(format!("{name}{}", piece.start));
    work.stage((stage, "rows"), &rows.pieces(work), |task, piece| {
        let bytes = postcard::to_extend(&of_piece(task, piece)?, Vec::new());
        (work.disk).write_at(&path(piece), 0, &bytes.expect("its lists have lengths"))
    })?;
    Ok(move |task: &Task, piece: &Range<u64>| {
        let mut file = Cursor::whole(task.consume(path(piece)), 0)?;
        let found = postcard::from_bytes(file.take(file.remaining() as usize)?);
        found.map_err(|_| BuildError::ScratchLost)
    })
}

/// Floats pass between tasks as their bits, since JSON has no infinity and may round.
fn find_levels(work: &Work, rows: &FloatRows) -> Result<Levels> {
    let levels_of = |task: &Task, ranges: &Ranges| {
        let levels = ranges.levels(rows.column.dtype);
        levels.map_err(|row| rows.explain(task, row, Quantization::Int4))
    };
    let found = scan((work, rows), "finding ranges", |task, piece| {
        let (mut ranges, mut reader) = (Ranges::new(rows.width()), rows.reader());
        rows.for_each(task, piece, |index, row| {
            ranges.add(index, reader.read(row));
            Ok(())
        })?;
        levels_of(task, &ranges).map(|_| ranges)
    })?;
    let bits: Vec<u32> = work.once(|task| {
        let mut all = Ranges::new(rows.width());
        for (piece, _) in &rows.pieces(work) {
            all = all.joined(found(task, piece)?);
        }
        Ok(cast_slice(levels_of(task, &all)?.table()).to_vec())
    })?;
    Ok(Levels::from_table(cast_slice(&bits).to_vec()))
}

fn sample(task: &Task, rows: &FloatRows) -> Result<Vec<f64>> {
    let (mut sample, mut reader) = (Vec::new(), rows.reader());
    for index in erasure_sample(rows.count(), rows.width()) {
        rows.for_each(task, &(index..index + 1), |_, row| {
            reader.read_exactly(row, &mut sample);
            Ok(())
        })?;
    }
    Ok(sample)
}

/// A sample would miss a flag that is set in few rows.
fn erasure_in_all_rows(work: &Work, rows: &FloatRows, codec: &Codec) -> Result<Option<String>> {
    let bits: Vec<u64> =
        work.once(|task| Ok(cast_slice(&medians(&sample(task, rows)?, codec.width)).to_vec()))?;
    let found = scan((work, rows), "counting losses", |task, piece| {
        let (mut trial, mut reader) = (Trial::new(codec, cast_slice(&bits)), rows.reader());
        let mut values = Vec::new();
        rows.for_each(task, piece, |_, row| {
            values.clear();
            reader.read_exactly(row, &mut values);
            trial.add(&values);
            Ok(())
        })?;
        Ok(trial.losses)
    })?;
    work.once(|task| {
        let mut all = Losses::new(codec.width);
        for (piece, _) in &rows.pieces(work) {
            all = all.joined(found(task, piece)?);
        }
        Ok(all.warning(&rows.name, codec.quantization))
    })
}

fn check_erasure(work: &Work, rows: &FloatRows, codec: &Codec, copies: &Copies) -> Result<()> {
    let warning = match copies.only {
        Some(_) => erasure_in_all_rows(work, rows, codec)?,
        None => work.once(|task| Ok(erasure_warning(&rows.name, codec, &sample(task, rows)?)))?,
    };
    match warning {
        Some(warning) if copies.is_stored && copies.only.is_some() => {
            return Err(BuildError::invalid(format!(
                "{warning} Dropping the column's own rows cannot be undone, so they stay; leave \
                 out :only, or add the rows again with --overwrite"
            )));
        }
        Some(warning) if !work.is_replay() => tracing::warn!("{warning}"),
        _ => {}
    }
    Ok(())
}

fn write_records(
    task: &Task,
    rows: &FloatRows,
    piece: &Range<u64>,
    drafts: &[Draft],
) -> Result<()> {
    let writer = |draft: &Draft| draft.files.writer(task, piece.start, drafts.len());
    let mut writers: Vec<RowWriter> = drafts.iter().map(writer).collect();
    // Words, because codes of 16 bits have to be aligned.
    let longest = drafts.iter().map(|draft| draft.files.row_bytes).max();
    let mut words = vec![0u16; longest.unwrap_or(0).div_ceil(2)];
    let mut reader = rows.reader();
    rows.for_each(task, piece, |index, row| {
        for (Draft { codec, files, .. }, writer) in drafts.iter().zip(&mut writers) {
            let record = &mut cast_slice_mut(&mut words)[..files.row_bytes];
            if codec.encode_record(reader.read(row), record).is_none() || !reader.all_fit {
                return Err(rows.explain(task, index, codec.quantization));
            }
            writer.write(record)?;
        }
        Ok(())
    })?;
    writers.into_iter().try_for_each(RowWriter::finish)
}
