//! What a graph must satisfy before anything is written.

use std::collections::HashSet;

use super::{BuildError, Graph};
use crate::store::{MAX_NAME_BYTES, MAX_ROW_BYTES, is_valid_name};

/// Every file of every partition is a mapping, and Linux allows a process 65,530 by default.
pub const MAX_PARTITIONS: usize = 1024;

/// What a batch carries besides its columns.
const RESERVED_NAMES: [&str; 9] = [
    "n_id",
    "e_id",
    "edge_index",
    "input_id",
    "batch",
    "batch_size",
    "num_nodes",
    "num_sampled_nodes",
    "num_sampled_edges",
];

impl Graph {
    pub(super) fn check(&self, partitions: usize) -> Result<(), BuildError> {
        let require = |holds: bool, problem: String| match holds {
            true => Ok(()),
            false => Err(BuildError::invalid(problem)),
        };
        require(
            (1..=MAX_PARTITIONS).contains(&partitions),
            format!("a store has 1 to {MAX_PARTITIONS} partitions, not {partitions}"),
        )?;
        let of_nodes = self.node_types.iter().map(|nodes| &nodes.columns);
        let of_edges = self.edge_types.iter().map(|edges| &edges.columns);
        let is_plain = self.node_types.len() == 1 && self.edge_types.len() == 1;
        let mut taken = HashSet::new();
        for columns in of_nodes.chain(of_edges) {
            // A plain graph's batch has node and edge columns side by side.
            if !is_plain {
                taken.clear();
            }
            for (name, array) in columns {
                require(
                    is_valid_name(name),
                    format!("{name:?} is no column name; use 1 to {MAX_NAME_BYTES} bytes and no /"),
                )?;
                require(
                    !RESERVED_NAMES.contains(&name.as_str()) && taken.insert(name),
                    format!("a batch has something called {name:?} already; rename the column"),
                )?;
                require(
                    array.row_bytes() <= MAX_ROW_BYTES,
                    format!("a row of {name:?} is over the limit of {MAX_ROW_BYTES} bytes"),
                )?;
            }
        }
        Ok(())
    }
}
