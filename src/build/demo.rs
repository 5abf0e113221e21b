//! A small synthetic graph in which a node's class shows faintly in its own features and clearly
//! in its neighbours', so a model that uses the edges does far better than one that does not.

use super::{Array, Edges, Graph, Nodes, PLAIN_NODE_TYPE, PLAIN_RELATION};
use crate::sample::{Key, Purpose};
use crate::store::Dtype;

const NODES: u64 = 20_000;
const PAIRS: u64 = 120_000;
const CLASSES: u64 = 8;
const FEATURES: u64 = 32;
const PERCENT_WITHIN_CLASS: u64 = 80;
/// The size of a class's mark on each feature, against noise of variance one.
const SIGNAL: f32 = 0.2;

/// The same graph on every machine: it is made with integers and exactly rounded arithmetic.
pub fn demo_graph() -> Graph {
    let [edge_key, centre_key, noise_key, split_key] =
        [0, 1, 2, 3].map(|part| Key::new(Purpose::Demo).with(part));
    let class = |node: u64| node % CLASSES;

    let (sources, targets) = (0..PAIRS)
        .map(|pair| {
            let draw = |index: u64, bound: u64| edge_key.with(pair).with(index).below(bound);
            // The smaller of two draws skews the degrees, as in real graphs.
            let source = draw(0, NODES).min(draw(1, NODES));
            let target = match draw(2, 100) {
                ..PERCENT_WITHIN_CLASS => draw(3, NODES / CLASSES) * CLASSES + class(source),
                _ => draw(3, NODES),
            };
            (source.min(target) as u32, source.max(target) as u32)
        })
        .collect::<std::collections::BTreeSet<_>>()
        .into_iter()
        .unzip();

    let features: Vec<f32> = (0..NODES * FEATURES)
        .map(|cell| {
            let centre = centre_key
                .with(class(cell / FEATURES))
                .with(cell % FEATURES);
            SIGNAL * roughly_normal(centre) + roughly_normal(noise_key.with(cell))
        })
        .collect();
    let labels: Vec<u64> = (0..NODES).map(class).collect();
    let mask = |tenths: std::ops::Range<u64>| {
        let members: Vec<bool> = (0..NODES)
            .map(|node| tenths.contains(&split_key.with(node).below(10)))
            .collect();
        Array::new(Dtype::Bool, &[NODES], &members)
    };
    let columns = [
        (
            "x",
            Array::new(Dtype::Float32, &[NODES, FEATURES], &features),
        ),
        ("y", Array::new(Dtype::Int64, &[NODES], &labels)),
        ("train_mask", mask(0..6)),
        ("val_mask", mask(6..8)),
        ("test_mask", mask(8..10)),
    ];
    Graph {
        node_types: vec![Nodes {
            name: PLAIN_NODE_TYPE.into(),
            count: NODES as u32,
            columns: columns.map(|(name, array)| (name.into(), array)).into(),
            original_ids: None,
        }],
        edge_types: vec![Edges {
            relation: PLAIN_RELATION.into(),
            sources,
            targets,
            undirected: true,
            ..Edges::default()
        }],
    }
}

/// Three uniform draws from -1 to 1 add up to a bell of variance one.
fn roughly_normal(key: Key) -> f32 {
    (0..3)
        .map(|draw| key.with(draw).below(1 << 16) as f32 / 32_768.0 - 1.0)
        .sum()
}
