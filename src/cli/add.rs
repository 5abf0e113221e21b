//! `hopfeed add`.

use std::path::PathBuf;

use hopfeed_build as build;
use hopfeed_build::spec::Spec;

use super::Outcome;
use super::build_flags::{Copies, Resources, SOURCE_HELP, Tables, report};

/// Add columns, splits or quantized copies to a store, without rebuilding its edges
///
/// The rows of --nodes may be in any order. An array goes row by row with --nodes, or else with the
/// node numbers. Edge columns have a row for each row of the build's input, or for each edge in
/// edge_index. --quantize also takes a column that the store has. The result is a new version, which
/// servers take up by themselves.
#[derive(Debug, clap::Args)]
#[command(after_help = SOURCE_HELP)]
pub struct Add {
    /// The store's folder or URL
    store: PathBuf,
    /// A TOML file with the columns of any number of types
    #[arg(long, value_name = "FILE")]
    spec: Option<PathBuf>,
    /// The node type, or the edge type as SOURCE/RELATION/TARGET, where the store has several
    #[arg(long = "type", value_name = "NAME", conflicts_with = "spec")]
    type_name: Option<String>,
    /// Replace the columns that the store has already
    #[arg(long)]
    overwrite: bool,
    /// For `hopfeed.embed`: the digest of a column that the new ones were made from
    #[arg(long, hide = true, value_name = "DIGEST")]
    made_from: Vec<String>,
    #[command(flatten)]
    tables: Tables,
    #[command(flatten)]
    copies: Copies,
    #[command(flatten)]
    resources: Resources,
}

impl Add {
    pub fn run(self) -> Outcome {
        let mut spec = match &self.spec {
            Some(path) => hopfeed_build::read_spec(path)?,
            None => self.of_flags()?,
        };
        for (name, copy) in self.copies.quantize {
            let name = match &self.type_name {
                Some(owner) if !name.contains('/') => format!("{owner}/{name}"),
                _ => name,
            };
            spec.quantize.push((name, copy));
        }
        let options = build::Options {
            made_from: self.made_from,
            ..self.resources.options(self.overwrite)
        };
        report(&self.store, || build::add(&spec, &self.store, &options))
    }

    fn of_flags(&self) -> Outcome<Spec> {
        let (tables, store, mut spec) = (
            &self.tables,
            build::read_manifest(&self.store)?,
            Spec::default(),
        );
        let (mut nodes, mut edges) = tables.specs()?;
        tables.refine([&mut nodes.columns, &mut edges.columns].into_iter())?;
        if !tables.node_column.is_empty() || !tables.split.is_empty() {
            spec.nodes.insert(
                self.choose(store.node_types.iter().map(|nodes| nodes.name.clone()))?,
                nodes,
            );
        }
        if !tables.edge_column.is_empty() || !tables.edge_split.is_empty() {
            spec.edges.insert(
                self.choose(store.edge_types.iter().map(|edges| edges.name()))?,
                edges,
            );
        }
        Ok(spec)
    }

    fn choose(&self, known: impl Iterator<Item = String>) -> Outcome<String> {
        match (&self.type_name, &known.collect::<Vec<_>>()[..]) {
            (Some(name), _) | (None, [name]) => Ok(name.clone()),
            (None, known) => Err(format!("choose one of {known:?} with --type").into()),
        }
    }
}
