//! A small synthetic graph in which a node's class shows faintly in its own features and clearly
//! in its neighbours', so a model that uses the edges does far better than one that does not.

use std::collections::BTreeSet;
use std::path::Path;

use hopfeed_store::Store;
use hopfeed_store::{Key, Purpose};
use npyz::WriterBuilder;

use super::spec::{ColumnSpec, EdgeSpec, Files, NodeSpec, Spec};
use super::{BuildError, Options, Result};

const NODES: u64 = 20_000;
const PAIRS: u64 = 120_000;
const CLASSES: u64 = 8;
const FEATURES: u64 = 32;
const PERCENT_WITHIN_CLASS: u64 = 80;
/// The size of a class's mark on each feature, against noise of variance one.
const SIGNAL: f32 = 0.2;

/// The store is built in a temporary folder, whose files live on in their mappings.
pub fn demo_store() -> Result<Store> {
    let folder = tempfile::tempdir().map_err(BuildError::writing(&std::env::temp_dir()))?;
    let spec = write_inputs(folder.path())?;
    let store = folder.path().join("store");
    let quiet = tracing::subscriber::NoSubscriber::new();
    tracing::subscriber::with_default(quiet, || super::build(&spec, &store, &Options::default()))?;
    Ok(Store::open(&store)?)
}

fn save<T: npyz::AutoSerialize>(
    path: &Path,
    shape: &[u64],
    values: impl Iterator<Item = T>,
) -> Result<ColumnSpec> {
    let write = || {
        let file = std::io::BufWriter::new(std::fs::File::create(path)?);
        let mut array = npyz::WriteOptions::new()
            .default_dtype()
            .shape(shape)
            .writer(file)
            .begin_nd()?;
        array.extend(values)?;
        array.finish()
    };
    write().map_err(BuildError::writing(path))?;
    Ok(ColumnSpec::of_file(path))
}

/// The same graph on every machine: it is made with integers and exactly rounded arithmetic.
fn write_inputs(folder: &Path) -> Result<Spec> {
    let [edge_key, centre_key, noise_key, split_key] =
        [0, 1, 2, 3].map(|part| Key::new(Purpose::Demo).with(part));
    let class = |node: u64| node % CLASSES;

    let pairs: BTreeSet<[u32; 2]> = (0..PAIRS)
        .map(|pair| {
            let draw = |index: u64, bound: u64| edge_key.with(pair).with(index).below(bound);
            // The smaller of two draws skews the degrees, as in real graphs.
            let source = draw(0, NODES).min(draw(1, NODES));
            let target = match draw(2, 100) {
                ..PERCENT_WITHIN_CLASS => draw(3, NODES / CLASSES) * CLASSES + class(source),
                _ => draw(3, NODES),
            };
            [source.min(target) as u32, source.max(target) as u32]
        })
        .collect();
    let edges = folder.join("edges");
    save(
        &edges,
        &[pairs.len() as u64, 2],
        pairs.into_iter().flatten(),
    )?;

    let features = (0..NODES * FEATURES).map(|cell| {
        let centre = centre_key
            .with(class(cell / FEATURES))
            .with(cell % FEATURES);
        SIGNAL * roughly_normal(centre) + roughly_normal(noise_key.with(cell))
    });
    let labels = (0..NODES).map(|node| class(node) as i64);
    let mut nodes = NodeSpec::default();
    nodes.columns.insert(
        "x".into(),
        save(&folder.join("x"), &[NODES, FEATURES], features)?,
    );
    nodes
        .columns
        .insert("y".into(), save(&folder.join("y"), &[NODES], labels)?);
    for (name, tenths) in [
        ("train_mask", 0..6),
        ("val_mask", 6..8),
        ("test_mask", 8..10),
    ] {
        let members = (0..NODES).map(|node| tenths.contains(&split_key.with(node).below(10)));
        nodes
            .columns
            .insert(name.into(), save(&folder.join(name), &[NODES], members)?);
    }
    let edges = EdgeSpec {
        file: Some(Files::One(edges)),
        undirected: true,
        multigraph: true,
        ..EdgeSpec::default()
    };
    Ok(Spec::plain(nodes, edges))
}

/// Three uniform draws from -1 to 1 add up to a bell of variance one.
fn roughly_normal(key: Key) -> f32 {
    (0..3)
        .map(|draw| key.with(draw).below(1 << 16) as f32 / 32_768.0 - 1.0)
        .sum()
}
