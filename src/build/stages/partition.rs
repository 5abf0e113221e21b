//! Chooses the range of nodes that each partition holds, and so every file of the store.

use hopfeed_store::OffsetLayout;
use hopfeed_store::manifest::Manifest;
use serde::{Deserialize, Serialize};

use super::buckets::Buckets;
use super::count::Degrees;
use super::numbering::Numbering;
use super::offsets::Offsets;
use crate::Result;
use crate::plan::{ColumnPlan, Owner, Plan};
use crate::work::{RowFiles, Task, Work};

pub struct EdgeFiles {
    pub offsets: Offsets,
    pub records: RowFiles,
    pub columns: Vec<RowFiles>,
}

pub struct Partitions {
    /// For each node type.
    pub node_bounds: Vec<Vec<u64>>,
    pub node_columns: Vec<Vec<RowFiles>>,
    pub edges: Vec<EdgeFiles>,
}

#[derive(Serialize, Deserialize)]
struct Bounds {
    nodes: Vec<Vec<u64>>,
    edges: Vec<Vec<u64>>,
}

pub fn draft_files(work: &Work, stem: &str, bounds: &[u64], row_bytes: usize) -> RowFiles {
    let path = |partition: usize| work.drafts.join(format!("part{partition}-{stem}"));
    RowFiles {
        paths: (0..bounds.len() - 1).map(path).collect(),
        bounds: bounds.to_vec(),
        row_bytes,
    }
}

/// How the stems of a type's columns start. A removal moves columns to the places of others, whose
/// stems they must not take.
pub fn owner_stem(manifest: &Manifest, owner: Owner) -> String {
    let stem = match owner {
        Owner::Nodes(index) => format!("nodes{index}"),
        Owner::Edges(index) => format!("edges{index}"),
    };
    match manifest.num_removed {
        0 => stem,
        removed => format!("{stem}-r{removed}"),
    }
}

/// `owner` is `nodes0`, `edges2` or the like.
pub fn column_files(
    work: &Work,
    owner: &str,
    (index, column): (usize, &ColumnPlan),
    bounds: &[u64],
) -> RowFiles {
    draft_files(
        work,
        &format!("{owner}-column{index}"),
        bounds,
        column.row_bytes(),
    )
}

pub fn partition(
    work: &Work,
    plan: &Plan,
    numberings: &[Numbering],
    edges: &[(&Buckets, &Degrees)],
    partitions: usize,
) -> Result<Partitions> {
    let offsets = |index: usize, bounds: &[u64]| {
        let layout = edges[index].1.offset_layout;
        let mut files = draft_files(work, &format!("edges{index}-offsets"), bounds, 8);
        if layout == OffsetLayout::OneEach {
            files.paths.clear();
        }
        Offsets { layout, files }
    };
    let bounds = work.once(|task| {
        let mut bounds = Bounds {
            nodes: Vec::new(),
            edges: Vec::new(),
        };
        for (index, (nodes, numbering)) in plan.nodes.iter().zip(numberings).enumerate() {
            let incoming: Vec<_> = (edges.iter().copied())
                .filter(|(buckets, _)| buckets.edges.target == index)
                .collect();
            let listed =
                (incoming.iter()).filter(|(_, of)| of.offset_layout == OffsetLayout::Listed);
            let node_bytes = 8 * listed.count() + nodes.fixed_row_bytes();
            bounds.nodes.push(balance(
                task,
                (numbering.count(), node_bytes.max(1)),
                &incoming,
                partitions,
            )?);
        }
        for (buckets, degrees) in edges {
            let nodes = &bounds.nodes[buckets.edges.target];
            let firsts = nodes
                .iter()
                .map(|&node| degrees.edges_before(task, buckets, node));
            let firsts: Vec<u64> = firsts.collect::<Result<_>>()?;
            if degrees.offset_layout == OffsetLayout::Listed {
                // Each list ends with the count of its partition's edges.
                for (partition, path) in
                    offsets(buckets.index, nodes).files.paths.iter().enumerate()
                {
                    let size = |bounds: &[u64]| bounds[partition + 1] - bounds[partition];
                    work.disk
                        .write_at(path, 8 * size(nodes), &size(&firsts).to_le_bytes())?;
                }
            }
            bounds.edges.push(firsts);
        }
        Ok(bounds)
    })?;

    let columns = |owner: String, columns: &[ColumnPlan], bounds: &[u64]| -> Vec<RowFiles> {
        (columns.iter().enumerate())
            .map(|column| column_files(work, &owner, column, bounds))
            .collect()
    };
    Ok(Partitions {
        node_columns: (plan.nodes.iter().zip(&bounds.nodes).enumerate())
            .map(|(index, (nodes, bounds))| {
                columns(format!("nodes{index}"), &nodes.columns, bounds)
            })
            .collect(),
        edges: (edges.iter().zip(&bounds.edges).enumerate())
            .map(|(index, ((buckets, degrees), positions))| EdgeFiles {
                offsets: offsets(index, &bounds.nodes[buckets.edges.target]),
                records: draft_files(
                    work,
                    &format!("edges{index}"),
                    positions,
                    record_bytes(buckets, degrees),
                ),
                columns: columns(format!("edges{index}"), &buckets.input.columns, positions),
            })
            .collect(),
        node_bounds: bounds.nodes,
    })
}

fn record_bytes(buckets: &Buckets, degrees: &Degrees) -> usize {
    (degrees.id_layout).record_bytes(buckets.record.id_dtype.size())
}

/// Cuts a node type so that its columns and in-edges weigh the same in each partition.
fn balance(
    task: &Task,
    (count, node_bytes): (u64, usize),
    incoming: &[(&Buckets, &Degrees)],
    partitions: usize,
) -> Result<Vec<u64>> {
    let bytes_before = |node: u64| -> Result<u128> {
        let mut bytes = u128::from(node) * node_bytes as u128;
        for (buckets, degrees) in incoming {
            let of_columns = buckets.record.width - buckets.record.head();
            let edge_bytes = (record_bytes(buckets, degrees) + of_columns) as u128;
            bytes += u128::from(degrees.edges_before(task, buckets, node)?) * edge_bytes;
        }
        Ok(bytes)
    };
    even_bounds(count, partitions, bytes_before)
}

/// `bytes_before` says what the nodes before one weigh.
pub fn even_bounds(
    count: u64,
    partitions: usize,
    bytes_before: impl Fn(u64) -> Result<u128>,
) -> Result<Vec<u64>> {
    let (total, mut bounds) = (bytes_before(count)?, vec![0]);
    for partition in 1..partitions {
        // A hub may have taken more than its share, so the rest is divided anew each time.
        let (mut low, mut high) = (bounds[partition - 1], count);
        let taken = bytes_before(low)?;
        let share = taken + (total - taken) / (partitions + 1 - partition) as u128;
        while low < high {
            let middle = low.midpoint(high);
            match bytes_before(middle)? < share {
                true => low = middle + 1,
                false => high = middle,
            }
        }
        bounds.push(low);
    }
    bounds.push(count);
    Ok(bounds)
}
