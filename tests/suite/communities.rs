//! Communities are balanced, the same at any count of threads, and find what was planted.

use hopfeed_engine::communities::Communities;
use hopfeed_engine::index::Indexes;
use hopfeed_store::Space;

use crate::graphs::{self, Random};
use crate::saved::Graph;

/// Through all node types in turn.
fn parts(graph: &Graph, count: u64, (partitions, threads): (usize, usize)) -> Vec<u64> {
    let graph = graph.to_store(partitions).into();
    let indexes = Indexes::new(1 << 30, Space::memory(1 << 30), threads);
    let columns = Communities::of_all(&graph, count)
        .columns(&graph, &indexes)
        .unwrap();
    let values = |column: &hopfeed_store::Column| {
        Vec::from_iter((0..column.rows.count()).map(|node| column.number(node).float() as u64))
    };
    columns.iter().flat_map(|column| values(column)).collect()
}

#[test]
fn parts_of_any_graph_are_balanced_and_the_same_at_any_count_of_threads() {
    for case in 0..24 {
        let random = &mut Random::new(70_000 + case);
        let graph = graphs::random_of_sizes(random, &[1, 9, 300, 5_000], &[0, 20, 2_000, 20_000]);
        let nodes: u64 = graph.node_types.iter().map(|of| u64::from(of.count)).sum();
        let count = random.choose(&[1, 2, 3, 7, 64, 500, nodes]).min(nodes);
        let (found, mut sizes) = (parts(&graph, count, (1, 1)), vec![0; count as usize]);
        assert!(found == parts(&graph, count, (3, 4)), "case {case}");
        found.iter().for_each(|&part| sizes[part as usize] += 1);
        let mean = nodes as f64 / count as f64;
        let allowed = (0.96 * mean).min(mean.floor())..=(1.04 * mean).max(mean.ceil());
        assert!(
            sizes.iter().all(|&size| allowed.contains(&f64::from(size))),
            "case {case}: {sizes:?}"
        );
    }
}

#[test]
fn planted_blocks_are_found_though_each_edge_runs_one_way() {
    let (random, blocks, size) = (&mut Random::new(71_000), 40, 250);
    let pairs = Vec::from_iter((0..120_000).map(|_| {
        let (source, other) = (random.below(blocks * size), random.below(blocks * size));
        let target = if random.one_in(5) {
            other
        } else {
            other - other % blocks + source % blocks
        };
        (source as u32, target as u32)
    }));
    let found = parts(
        &graphs::plain((blocks * size) as u32, &pairs),
        blocks,
        (1, 2),
    );
    let mut overlaps = vec![vec![0; blocks as usize]; blocks as usize];
    (found.iter().zip(0..))
        .for_each(|(&part, node)| overlaps[part as usize][(node % blocks) as usize] += 1);
    let recovered: u64 = overlaps.iter().map(|of| of.iter().max().unwrap()).sum();
    assert!(recovered > blocks * size * 97 / 100, "{recovered}");
}

#[test]
fn a_grid_is_cut_about_as_by_straight_lines() {
    let side = 120;
    let across = (0..side * side)
        .filter(|node| node % side > 0)
        .map(|node| (node - 1, node));
    let pairs = Vec::from_iter(across.chain((side..side * side).map(|node| (node - side, node))));
    let found = parts(&graphs::plain(side * side, &pairs), 16, (1, 2));
    let cut = pairs
        .iter()
        .filter(|pair| found[pair.0 as usize] != found[pair.1 as usize])
        .count();
    assert!(cut < 6 * side as usize * 13 / 10, "{cut}");
}
