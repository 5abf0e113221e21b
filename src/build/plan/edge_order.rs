//! Checks that a table of new edge columns lists the edges as the store's input did.
//!
//! Rewriting a table, as Spark does, reorders its rows. A sample of the rows is enough to see that.

use crate::build::Result;
use crate::build::input::{Conversion, Extract, Role, RowReader, Table, converted_keys};
use crate::store::{Edge, EdgeType, IdKind, Store};

const PLACES: u64 = 8;
const ROWS_AT_A_PLACE: u64 = 64;
/// A hub's in-edges take too long to search.
const MAX_DEGREE: u64 = 1 << 20;

/// The ends are the table's ids if it was asked for them, or else its columns of the usual names.
pub fn check(tables: &[Table], table: usize, store: &Store, edges: &EdgeType) -> Result<()> {
    let file = &tables[table];
    let usual = |role: Role| {
        file.layout
            .fields
            .names
            .iter()
            .position(|name| role.is_usual(name))
    };
    let fields = match (
        &file.layout.ids[..],
        usual(Role::Source),
        usual(Role::Target),
    ) {
        (&[source, target], ..) | (_, Some(source), Some(target)) => [source, target],
        _ => {
            tracing::warn!(
                "{:?} is taken to list the edges as the build's input did; `source` and `target` in a spec have that checked",
                file.path()
            );
            return Ok(());
        }
    };
    let extracts = fields.map(|field| Extract {
        table,
        fields: vec![field],
        conversion: Conversion::Keys(IdKind::Text),
    });
    let starts =
        (0..PLACES.min(file.rows())).map(|place| file.easy_start(file.rows() / PLACES * place));
    for start in starts.collect::<std::collections::BTreeSet<u64>>() {
        let rows = (file.rows() - start).min(ROWS_AT_A_PLACE) as usize;
        let mut reader = RowReader::new(tables, extracts.to_vec(), start, rows);
        reader.read(rows)?;
        let [sources, targets] = [(0, edges.source), (1, edges.target)].map(|(end, nodes)| {
            let ids = &store.node_types[nodes].original_ids;
            converted_keys(&reader.outputs[end])
                .map(|(_, key)| ids.number(&String::from_utf8_lossy(key)))
        });
        if let Some((row, _)) = (start..)
            .zip(sources.zip(targets))
            .find(|&(id, ends)| !may_be(edges, id, ends))
        {
            return Err(file.explain(row, fields[0], |id| {
                format!("the edge from {id} is not the store's edge {row}; list the edges in the order of the build's input")
            }));
        }
    }
    Ok(())
}

fn may_be(edges: &EdgeType, id: u64, ends: (Option<u32>, Option<u32>)) -> bool {
    let (Some(source), Some(target)) = ends else {
        return edges.has_gaps;
    };
    let is_there = |edge: Edge| edge.source == source && (edge.id == id || edges.has_gaps);
    edges.has_gaps && source == target
        || edges.adjacency.span(target).degree > MAX_DEGREE
        || edges.adjacency.in_edges(target).any(is_there)
}
