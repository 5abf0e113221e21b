//! Writes new columns for stored edges. Each is laid out by edge id in scratch, and then fetched
//! in the store's order. The ends that a table lists go the same way, to be compared.

use hopfeed_store::manifest::{EdgeTypeEntry, Manifest};

use super::count::loop_values;
use super::edge_ids::{EdgeIds, Slots};
use super::numbered::NumberedRows;
use super::numbering::Numbering;
use super::partition::{column_files, owner_stem};
use super::row_lookup::RowLookup;
use super::stored_edges::{Piece, StoredEdges};
use super::write_columns::write_in_order;
use crate::Result;
use crate::plan::{ColumnPlan, NewEdgeColumns, Plan, edge_pass_name};
use crate::work::{Cursor, RowFiles, Task, Work};

/// A listed edge's source and target, and its row as two words.
type Ends = [u32; 4];
/// Stands for the ends of a loop that the build added, which no table lists.
const UNLISTED: Ends = [u32::MAX; 4];

pub struct EdgeColumn<'a> {
    pub plan: &'a ColumnPlan,
    pub edge_type: usize,
    pub files: RowFiles,
}

pub struct EdgeColumnWriter<'a> {
    pub work: &'a Work,
    pub plan: &'a Plan,
    pub manifest: &'a Manifest,
    /// For each edge type.
    pub stored: &'a [StoredEdges],
}

impl EdgeColumnWriter<'_> {
    /// Fails unless every edge has the ends that its row lists.
    pub fn check_ends(&self, set: &NewEdgeColumns, numberings: &[Numbering]) -> Result<()> {
        let (work, edge_type) = (self.work, set.types[0]);
        // Either direction of an undirected edge may be the one that its row lists.
        let may_swap = set.by_input_row && self.manifest.edge_types[edge_type].undirected;
        for &input in &set.ends {
            let (name, pass) = (edge_pass_name(input), &self.plan.inputs[input].pass);
            let listed = self.scratch_rows(&format!("ends{input}"), set.rows, size_of::<Ends>());
            let tasks = Vec::from_iter(pass.tasks(|piece| piece));
            work.stage(("reading ends", "rows"), &tasks, |task, &piece| {
                let graph = (self.plan, numberings);
                let mut reader = NumberedRows::open(task, graph, (&name, pass), piece, Vec::new())?;
                let mut writer = listed.writer(task, pass.pieces[piece].start, 1);
                for rows in pass.blocks(piece) {
                    reader.read(&rows)?;
                    let pairs = reader.numbers[0].iter().zip(&reader.numbers[1]);
                    for ((&source, &target), row) in pairs.zip(rows) {
                        let ends: Ends = [source, target, row as u32, (row >> 32) as u32];
                        writer.write(bytemuck::bytes_of(&ends))?;
                    }
                }
                writer.finish()
            })?;
            let by_id = self.by_id(set, listed, bytemuck::bytes_of(&UNLISTED))?;
            let lookup = self.look_up(&by_id, edge_type)?;
            let stored = &self.stored[edge_type];
            let pieces = stored.pieces(work)?;
            work.stage(("checking ends", "edges"), &pieces, |task, piece| {
                let mut replies = lookup.exchange.replies(task, &piece.index.to_string())?;
                stored.for_each(task, piece, |target, edge| {
                    let reply = replies
                        .next(size_of::<Ends>())?
                        .expect("all are asked about");
                    let ends @ [from, to, low, high]: Ends = bytemuck::pod_read_unaligned(reply);
                    let is_swapped = may_swap && (to, from) == (edge.source, target);
                    if (from, to) == (edge.source, target) || is_swapped || ends == UNLISTED {
                        return Ok(());
                    }
                    let (row, mention) = (u64::from(high) << 32 | u64::from(low), pass.mentions[0]);
                    Err(self.plan.tables[mention.table].explain(row, mention.field, |id| {
                        format!(
                            "the edge from {id} is not the store's edge {row}; list the edges in \
                             the order of {}, or if these columns are not their ends, name the \
                             ends with `source` and `target` in a spec",
                            if set.by_input_row { "the build's input" } else { "edge_index" }
                        )
                    }))
                })
            })?;
            work.discard(&by_id.paths[0])?;
        }
        Ok(())
    }

    /// `places` says which of a type's columns each new one will be.
    pub fn write<'a>(
        &self,
        set: &'a NewEdgeColumns,
        places: impl Fn(&EdgeTypeEntry) -> Vec<(usize, &'a ColumnPlan)>,
    ) -> Result<Vec<EdgeColumn<'a>>> {
        let listed = Vec::from_iter(set.columns.iter().enumerate().map(|(index, plan)| {
            let name = format!("edges{}-new{index}", set.types[0]);
            self.scratch_rows(&name, set.rows, plan.row_bytes())
        }));
        write_in_order(
            self.work,
            &self.plan.tables,
            set.columns.iter().zip(&listed),
        )?;
        let of_types = set
            .types
            .iter()
            .map(|&at| (at, places(&self.manifest.edge_types[at])));
        let (of_types, mut columns) = (Vec::from_iter(of_types), Vec::new());
        for (index, (plan, listed)) in set.columns.iter().zip(listed).enumerate() {
            let by_id = self.by_id(set, listed, &loop_values(std::slice::from_ref(plan)))?;
            for &(edge_type, ref places) in &of_types {
                let (entry, stored) = (
                    &self.manifest.edge_types[edge_type],
                    &self.stored[edge_type],
                );
                let (owner, column) = (
                    owner_stem(self.manifest, crate::plan::Owner::Edges(edge_type)),
                    places[index],
                );
                let files = column_files(self.work, &owner, column, &entry.bounds);
                let (lookup, pieces) =
                    (self.look_up(&by_id, edge_type)?, stored.pieces(self.work)?);
                let tasks = Vec::from_iter(pieces.iter().map(|piece| (piece, piece.1)));
                (self.work).stage(("writing edge columns", "edges"), &tasks, |task, piece| {
                    copy_replies(task, &lookup, piece, &files)
                })?;
                columns.push(EdgeColumn {
                    plan,
                    edge_type,
                    files,
                });
            }
            self.work.discard(&by_id.paths[0])?;
        }
        Ok(columns)
    }

    fn scratch_rows(&self, name: &str, rows: u64, row_bytes: usize) -> RowFiles {
        RowFiles {
            paths: vec![self.work.scratch.join(name)],
            bounds: vec![0, rows],
            row_bytes,
        }
    }

    /// Gives each used slot its row of `listed`, or `for_loops` past the last.
    fn by_id(&self, set: &NewEdgeColumns, listed: RowFiles, for_loops: &[u8]) -> Result<RowFiles> {
        let (work, entry) = (self.work, &self.manifest.edge_types[set.types[0]]);
        let Some(stored) = entry.slots.as_ref().filter(|_| set.by_input_row) else {
            return Ok(listed);
        };
        let ids = EdgeIds {
            slots: Slots::of_entry(stored, entry.undirected),
            used: (stored.used.as_ref()).map(|file| work.store.join(&file.path)),
        };
        let (width, one_way) = (listed.row_bytes, ids.slots.one_way());
        let by_id = RowFiles {
            paths: vec![listed.paths[0].with_extension("by-id")],
            bounds: vec![0, entry.num_edges()],
            row_bytes: width,
        };
        let mut tasks = Vec::new();
        for first_slot in (0..=u64::from(entry.undirected)).map(|way| way * one_way) {
            for (rows, size) in work.budget.row_pieces(one_way, width) {
                tasks.push(((first_slot, rows), size));
            }
        }
        work.stage(
            ("ordering by id", "rows"),
            &tasks,
            |task, (first_slot, rows)| {
                let (map, byte) = (ids.map()?, |row: u64| row.min(set.rows) * width as u64);
                let (bytes, capacity) = (
                    byte(rows.start)..byte(rows.end),
                    task.budget.scratch_buffer(2),
                );
                let mut cursor = Cursor::new(listed.paths[0].clone(), bytes, capacity);
                let mut writer = by_id.writer(task, map.id(first_slot + rows.start), 1);
                for row in rows.clone() {
                    let value = if row < set.rows {
                        cursor.take(width)?
                    } else {
                        for_loops
                    };
                    if map.is_used(first_slot + row) {
                        writer.write(value)?;
                    }
                }
                writer.finish()
            },
        )?;
        work.discard(&listed.paths[0])?;
        Ok(by_id)
    }

    /// Has the rows at the ids of a type's edges ready, as replies to each of its pieces.
    fn look_up(&self, by_id: &RowFiles, edge_type: usize) -> Result<RowLookup> {
        let (work, stored) = (self.work, &self.stored[edge_type]);
        let (pieces, stem) = (stored.pieces(work)?, by_id.paths[0].file_stem());
        let name = format!("{}-for{edge_type}", stem.unwrap_or_default().display());
        let lookup = RowLookup::new(work, name, by_id.clone(), pieces.len())?;
        work.stage(("reading edge ids", "edges"), &pieces, |task, piece| {
            let mut asker = lookup.exchange.asker(task, &piece.index.to_string());
            stored.for_each(task, piece, |_, edge| lookup.ask(&mut asker, edge.id))?;
            asker.finish()
        })?;
        RowLookup::answer_all(work, std::iter::once(&lookup))?;
        Ok(lookup)
    }
}

fn copy_replies(
    task: &Task,
    lookup: &RowLookup,
    (piece, edges): &(Piece, u64),
    files: &RowFiles,
) -> Result<()> {
    let mut replies = lookup.exchange.replies(task, &piece.index.to_string())?;
    let mut writer = files.writer(task, piece.first_position, 1);
    for _ in 0..*edges {
        writer.write(replies.next(files.row_bytes)?.expect("all are asked about"))?;
    }
    writer.finish()
}
