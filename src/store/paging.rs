//! Decides which tables of the stores are expected in the page cache, and which on disk.

use super::{Rows, Store};

/// Leaves the largest tables on disk until the rest fit `memory`: columns first, since a batch
/// waits for each hop's edges in turn. Returns how many bytes that is.
pub fn leave_on_disk<'a>(stores: impl Iterator<Item = &'a Store>, memory: u64) -> u64 {
    let (mut tables, mut total): (Vec<(bool, &Rows)>, u64) = (Vec::new(), 0);
    for store in stores {
        let of_nodes = store.node_types.iter().flat_map(|nodes| &nodes.columns);
        let of_edges = store.edge_types.iter().flat_map(|edges| &edges.columns);
        let columns = of_nodes.chain(of_edges);
        let columns = columns.flat_map(|column| column.forms().chain(&column.values));
        tables.extend(columns.map(|column| (true, &column.rows)));
        tables.extend((store.edge_types.iter()).map(|edges| (false, edges.adjacency.records())));
        total += store.held_bytes;
    }
    // A column this small stays in the cache by itself, where advice would only cost time.
    tables.retain(|(_, rows)| rows.held_bytes() > memory / 16);
    tables.sort_by_key(|&(is_column, rows)| (is_column, rows.held_bytes()));
    let mut on_disk = 0;
    while total - on_disk > memory
        && let Some((_, rows)) = tables.pop()
    {
        rows.leave_on_disk();
        on_disk += rows.held_bytes();
    }
    on_disk
}
