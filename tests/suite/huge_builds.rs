//! The paths that only a huge build takes, on small inputs.

use std::fs;

use hopfeed_build::{Options, add, build, group_tasks};
use hopfeed_store::{Dtype, verify};

#[test]
fn wide_ids_give_the_order_and_the_columns_of_narrow_ones() {
    let folder = tempfile::tempdir().unwrap();
    let spec = |edges: &str| {
        let path = folder.path().join("graph.toml");
        let text = format!("nodes.n = {{}}\nedges.'n/to/n' = {{ file = 'e', {edges} }}");
        fs::write(&path, text).unwrap();
        hopfeed_build::read_spec(&path).unwrap()
    };
    fs::write(
        folder.path().join("e"),
        "2,0,10\n1,0,11\n1,0,12\n0,0,13\n2,1,14\n",
    )
    .unwrap();
    let (store, options) = (
        folder.path().join("g"),
        Options {
            partitions: 2,
            wide_edge_ids: true,
            ..Options::default()
        },
    );
    build(
        &spec("undirected = true, columns.built = 2"),
        &store,
        &options,
    )
    .unwrap();
    add(&spec("columns.added = 2"), &store, &options).unwrap();

    let edges = verify(&store).unwrap().edge_types.remove(0);
    assert_eq!(edges.adjacency.id_dtype(), Dtype::Uint64);
    let ids: Vec<u64> = (0..3)
        .flat_map(|node| edges.adjacency.in_edges(node))
        .map(|edge| edge.id)
        .collect();
    assert_eq!(ids, [3, 6, 7, 5, 1, 2, 8, 0, 4]);
    let rows: [u64; 9] = [3, 1, 2, 0, 1, 2, 4, 0, 4];
    for column in [&edges.columns[0], &edges.columns[1]] {
        assert!(
            (0..)
                .zip(rows)
                .all(|(position, row)| column.rows.row(position) == (10 + row).to_le_bytes())
        );
    }
}

fn lengths(sizes: &[u64], most: u64, least: u64) -> Vec<usize> {
    let tasks: Vec<_> = sizes.iter().copied().enumerate().collect();
    let groups = group_tasks(&tasks, most, least);
    assert_eq!(groups.concat(), tasks);
    groups.iter().map(|group| group.len()).collect()
}

#[test]
fn small_tasks_share_a_group_and_large_ones_do_not() {
    assert_eq!(lengths(&[9; 1000], 4, 0), [250; 4]);
    assert_eq!(lengths(&[9; 1000], 4, 6000), [600, 400]);
    assert_eq!(lengths(&[0; 6], 2, 0), [3, 3]);
    assert_eq!(lengths(&[900, 800, 1, 2, 3], 8, 10), [1, 1, 3]);
}
