//! The stages of a build, in order. `docs/architecture.md` follows an edge through them.

mod add;
mod add_edge_columns;
mod answering;
mod buckets;
mod coalesce;
mod compact;
mod count;
mod disjoint;
mod dropped;
mod edge_ids;
mod float_rows;
mod frames;
mod id_files;
mod id_map;
mod keyed;
mod layout;
mod migrate;
mod numbered;
mod numbering;
mod occurring;
mod offsets;
mod partition;
mod quantize;
mod random_splits;
mod row_lookup;
mod scatter;
mod seal;
mod side_ends;
mod sorter;
mod space;
mod splits;
mod stored_edges;
mod summary;
mod whole;
mod write_columns;
mod write_edges;

pub use add::{add_columns, space_to_add};
pub use compact::compact_files;
use disjoint::{Written, check_disjoint};
use hopfeed_store::manifest::{ColumnEntry, NodeTypeEntry};
pub use migrate::{migrate_edges, space_to_migrate};
use numbering::Numbering;
use offsets::Offsets;
pub use quantize::quantize;

use seal::{Sealed, Sealing};
use space::Space;
use splits::{NodeColumn, SplitList};
use stored_edges::StoredEdges;
pub use summary::Summary;
pub use whole::build_graph;

use super::Result;
use super::plan::Plan;
use super::work::{RowFiles, Work};

/// The node columns of a plan, with the files of each.
struct NodeColumns<'a> {
    plan: &'a Plan,
    files: &'a [Vec<RowFiles>],
}

impl NodeColumns<'_> {
    /// `stored` has the node types of the store that the columns are added to, if there is one.
    fn write(&self, work: &Work, numberings: &[Numbering], stored: &[NodeTypeEntry]) -> Result<()> {
        let plans = self.plan.nodes.iter().flat_map(|nodes| &nodes.columns);
        write_columns::write_in_order(
            work,
            &self.plan.tables,
            plans.zip(self.files.iter().flatten()),
        )?;
        keyed::write_keyed(work, self.plan, numberings, self.files)?;
        for (index, (nodes, files)) in self.plan.nodes.iter().zip(self.files).enumerate() {
            let stored = stored.get(index).map_or(&[][..], |entry| &entry.columns);
            let columns = Written::all(work, stored, nodes.columns.iter().zip(files));
            random_splits::draw_splits(work, &nodes.name, &columns)?;
            check_disjoint(work, &nodes.name, &columns, |task, node| {
                let id = numberings[index].spell(task, node)?;
                Ok(format!("nodes, such as the id {id}"))
            })?;
        }
        Ok(())
    }

    /// Lists the splits and seals all files. `offsets` has the targets and files of each edge type.
    fn seal(
        &self,
        work: &Work,
        offsets: &[(usize, &Offsets)],
        mut sealing: Sealing,
    ) -> Result<(Vec<Vec<ColumnEntry>>, Sealed)> {
        let mut columns = Vec::new();
        for (index, (nodes, files)) in self.plan.nodes.iter().zip(self.files).enumerate() {
            let incoming =
                || (offsets.iter().filter(|(target, _)| *target == index)).map(|(_, files)| *files);
            let column = |(plan, files)| NodeColumn {
                plan,
                files,
                incoming: incoming().collect(),
            };
            columns.extend(nodes.columns.iter().zip(files).map(column));
        }
        let splits = splits::list_splits(work, &columns)?;
        (columns.iter()).for_each(|column| sealing.add_node_column(column.plan, column.files));
        for SplitList { path, members, .. } in splits.iter().flatten() {
            sealing.add_file(path, 4 * members);
        }
        let sealed = sealing.run(work)?;
        let mut entries = (columns.iter().zip(&splits))
            .map(|(column, split)| sealed.column(column.plan, column.files, split.as_ref()));
        let of_types =
            (self.files.iter()).map(|files| entries.by_ref().take(files.len()).collect());
        Ok((of_types.collect(), sealed))
    }
}
