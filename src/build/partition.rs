//! Chooses the range of nodes that each partition holds.

use super::csc::Csc;
use super::{Array, Graph};

impl Graph {
    /// Cuts a node type so that its columns and in-edges weigh the same in each partition.
    pub(super) fn balanced_bounds(
        &self,
        node_type: usize,
        sorted: &[Csc],
        partitions: usize,
    ) -> Vec<u64> {
        let width = |columns: &[(String, Array)]| -> u128 {
            (columns.iter().map(|(_, array)| array.row_bytes() as u128)).sum()
        };
        let nodes = &self.node_types[node_type];
        let bytes_before = |node: u64| {
            let incoming = (self.edge_types.iter().zip(sorted))
                .filter(|(edges, _)| edges.target_type == node_type)
                .map(|(edges, csc)| {
                    let edge_bytes = csc.record_bytes() as u128 + width(&edges.columns);
                    u128::from(csc.offsets[node as usize]) * edge_bytes
                });
            u128::from(node) * (8 + width(&nodes.columns)) + incoming.sum::<u128>()
        };
        let total = bytes_before(nodes.count.into());
        let bound = |partition: usize| {
            let share = total * partition as u128 / partitions as u128;
            let (mut low, mut high) = (0, u64::from(nodes.count));
            while low < high {
                let middle = low.midpoint(high);
                if bytes_before(middle) < share {
                    low = middle + 1;
                } else {
                    high = middle;
                }
            }
            low
        };
        (0..=partitions).map(bound).collect()
    }
}
