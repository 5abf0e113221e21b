//! The nodes of each part, for batches that start with whole parts.

use std::sync::Arc;

use hopfeed_partition::Groups;
use hopfeed_store::Column;

use super::{IndexError, Indexes};

#[derive(Debug)]
pub struct Parts {
    pub by_type: Vec<Members>,
    /// Entry `n` is the count of nodes in the `n` largest parts.
    most_nodes: Vec<u64>,
}

/// The nodes of one type, by part and then ascending.
#[derive(Debug)]
pub struct Members {
    pub node_type: usize,
    groups: Groups,
}

impl Parts {
    pub fn count(&self) -> u64 {
        self.most_nodes.len() as u64 - 1
    }

    /// The most nodes that this many different parts have.
    pub fn most_nodes(&self, parts: u64) -> u64 {
        self.most_nodes[parts.min(self.count()) as usize]
    }
}

impl Members {
    fn new(node_type: usize, column: &Column, count: u32) -> Result<Self, IndexError> {
        let part = |node| {
            let value = column.number(node);
            let part = value
                .whole()
                .filter(|part| (0..count.into()).contains(part));
            part.map(|part| part as u32)
                .ok_or_else(|| IndexError::BadPart {
                    column: column.name.clone(),
                    value,
                    count,
                })
        };
        let parts = (0..column.rows.count())
            .map(part)
            .collect::<Result<Vec<_>, _>>()?;
        let groups = Groups::by_label(&parts, count);
        Ok(Self { node_type, groups })
    }

    pub fn of(&self, part: u64) -> &[u32] {
        self.groups.of(part as u32)
    }
}

impl Indexes {
    /// Each column is with its node type, and has all its rows here.
    pub fn parts(
        &self,
        columns: &[(usize, Arc<Column>)],
        count: u32,
    ) -> Result<Arc<Parts>, IndexError> {
        let digests = Vec::from_iter(columns.iter().map(|(of, column)| (of, &column.digest)));
        self.get(format!("members {count} {digests:?}"), |room| {
            let words = (columns.iter()).map(|(_, column)| column.rows.count() + u64::from(count));
            room.reserve(4 * words.sum::<u64>() + 8 * u64::from(count))?;
            let by_type = (columns.iter()).map(|(of, column)| Members::new(*of, column, count));
            let by_type = by_type.collect::<Result<Vec<_>, _>>()?;
            let size = |part| by_type.iter().map(|of| of.of(part).len() as u64).sum();
            let mut most_nodes = Vec::from_iter((0..count.into()).map(size));
            most_nodes.sort_unstable_by(|left: &u64, right| right.cmp(left));
            most_nodes.insert(0, 0);
            (1..most_nodes.len()).for_each(|parts| most_nodes[parts] += most_nodes[parts - 1]);
            Ok(Parts {
                by_type,
                most_nodes,
            })
        })
    }
}
