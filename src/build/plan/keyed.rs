//! Groups the columns whose rows name their nodes, so that their table is read once for all.

use indexmap::IndexMap;

use super::{ColumnPlan, Origin, Pass};
use crate::input::InputTable;
use crate::work::Budget;

/// The places of the columns that have their ids from one table, and their values from one.
pub fn keyed_groups(columns: &[ColumnPlan]) -> impl Iterator<Item = (Vec<usize>, &Pass)> {
    let mut groups = IndexMap::new();
    for (place, column) in columns.iter().enumerate() {
        if let Origin::Keyed { pass, values, .. } = &column.origin {
            let tables = (pass.mentions[0].table, values.as_ref().map(|of| of.table));
            let (places, _) = groups.entry(tables).or_insert((Vec::new(), pass));
            places.push(place);
        }
    }
    groups.into_values()
}

/// Sizes the pass of each group's first column for the rows of the whole group.
pub(super) fn size_passes(columns: &mut [ColumnPlan], tables: &[InputTable], budget: Budget) {
    for places in Vec::from_iter(keyed_groups(columns).map(|(places, _)| places)) {
        let row_bytes = places.iter().map(|&at| columns[at].row_bytes()).sum();
        if let Origin::Keyed { pass, values, .. } = &mut columns[places[0]].origin {
            let others = values.as_ref().map(|of| of.table);
            *pass = Pass::new(
                budget,
                tables,
                pass.mentions.clone(),
                others.as_slice(),
                row_bytes,
            );
        }
    }
}
