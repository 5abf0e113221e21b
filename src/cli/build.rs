//! `hopfeed build`.

use std::path::{Path, PathBuf};

use hopfeed_build::spec::{ColumnSpec, EdgeLayout, SelfLoops, Spec};
use hopfeed_build::{self as build, MAX_PARTITIONS, Options};

use super::Outcome;
use super::build_flags::{Copies, Resources, SOURCE_HELP, Tables, report};
use super::build_workers::{Modes, run_assignment};

/// Build a store from Parquet, Arrow, text, .npy or Matrix Market files, in bounded memory
#[derive(Debug, clap::Args)]
#[command(after_help = SOURCE_HELP)]
#[command(group = clap::ArgGroup::new("input").args(["edges", "spec", "from"]).required(true))]
pub struct Build {
    /// The folder to write, or an s3://, gs:// or az:// URL
    store: PathBuf,
    /// A TOML file that describes any number of node and edge types
    #[arg(long, value_name = "FILE")]
    spec: Option<PathBuf>,
    /// An OGB folder or a GraphBolt OnDiskDataset; --split chooses among its splits or tasks
    #[arg(long, value_name = "FOLDER", conflicts_with_all = ["nodes", "node_column", "edge_column", "edge_split", "reading", "delimiter", "quote", "comments"])]
    from: Option<PathBuf>,
    /// How many ranges of nodes to cut the store into; batches do not depend on it
    #[arg(long, value_name = "N", default_value_t = 1,
          value_parser = clap::value_parser!(u16).range(1..=MAX_PARTITIONS as i64))]
    partitions: u16,
    /// Replace the store that the folder holds
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    tables: Tables,
    #[command(flatten)]
    copies: Copies,
    #[command(flatten)]
    reading: Reading,
    #[command(flatten)]
    changes: Changes,
    #[command(flatten)]
    resources: Resources,
    #[command(flatten)]
    modes: Modes,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Ids and times")]
#[group(id = "reading", conflicts_with = "spec")]
struct Reading {
    /// Ids are row numbers below this, whether or not they have edges
    #[arg(long, value_name = "N", conflicts_with = "nodes")]
    num_nodes: Option<u64>,
    /// The column of --edges that messages come from [default: `src` or the like, or else the first]
    #[arg(long, value_name = "COLUMN")]
    source_column: Option<String>,
    /// The column of --edges that messages go to [default: `dst` or the like, or else the second]
    #[arg(long, value_name = "COLUMN")]
    target_column: Option<String>,
    /// Whether the edges of a .npy array are its columns or its rows, where its shape does not tell
    #[arg(long, value_name = "LAYOUT")]
    edges_layout: Option<EdgeLayout>,
    /// Accept ids that look like floats or missing values, or that mix text and numbers
    #[arg(long, conflicts_with = "num_nodes")]
    text_ids: bool,
    /// The edge column, or else the column of --edges, by which to order each node's in-edges
    #[arg(long, value_name = "NAME")]
    edge_time: Option<String>,
    /// The same for nodes: in-edges are ordered by the time of their sources
    #[arg(long, value_name = "NAME")]
    node_time: Option<String>,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Changes to the edges of every type")]
struct Changes {
    /// Also store each edge in reverse; between two types, as rev_RELATION
    #[arg(long)]
    undirected: bool,
    /// With --undirected: a pair that is listed in both directions is two parallel edges
    #[arg(long, conflicts_with = "coalesce")]
    multigraph: bool,
    /// Merge the edges that have the same source and target
    #[arg(long)]
    coalesce: bool,
    /// Add or remove loops, within one node type
    #[arg(long, value_name = "WHAT")]
    self_loops: Option<SelfLoops>,
    /// Drop and count the edges with an end that is no node
    #[arg(long)]
    drop_unknown: bool,
}

impl Build {
    pub fn run(self) -> Outcome {
        let mut spec = match (&self.spec, &self.from) {
            (Some(path), _) => match &self.modes.assignment {
                Some(assignment) => build::read_assigned_spec(path, assignment)?,
                None => build::read_spec(path)?,
            },
            (_, Some(folder)) => self.imported(folder)?,
            _ => self.plain()?,
        };
        self.changes.apply(&mut spec)?;
        spec.quantize = self.copies.quantize;
        if let Some(assignment) = &self.modes.assignment {
            return run_assignment(&spec, assignment);
        }
        let options = Options {
            partitions: self.partitions.into(),
            workers: self.modes.workers(),
            ..self.resources.options(self.overwrite)
        };
        let build = || build::build(&spec, &self.store, &options);
        match options.workers {
            // Standard output is for the rounds.
            Some(_) => Ok(build().map(drop)?),
            None => report(&self.store, build),
        }
    }

    fn imported(&self, folder: &Path) -> Outcome<Spec> {
        if self.tables.split.len() > 1 {
            return Err("with --from, --split names one of the folder's splits or tasks".into());
        }
        let mut spec = build::import(folder, self.tables.split.first().map(String::as_str))?;
        let nodes = spec.nodes.values_mut().map(|nodes| &mut nodes.columns);
        self.tables
            .refine(nodes.chain(spec.edges.values_mut().map(|edges| &mut edges.columns)))?;
        Ok(spec)
    }

    fn plain(&self) -> Outcome<Spec> {
        let ((mut nodes, mut edges), reading) = (self.tables.specs()?, &self.reading);
        (nodes.count, nodes.text_ids) = (reading.num_nodes, reading.text_ids);
        (nodes.time, edges.time) = (reading.node_time.clone(), reading.edge_time.clone());
        edges.source = reading.source_column.as_deref().map(Into::into);
        edges.target = reading.target_column.as_deref().map(Into::into);
        edges.layout = reading.edges_layout;
        for (columns, time) in [
            (&mut nodes.columns, &nodes.time),
            (&mut edges.columns, &edges.time),
        ] {
            if let Some(time) = time {
                columns
                    .entry(time.clone())
                    .or_insert_with(|| ColumnSpec::of_source(time));
            }
        }
        self.tables
            .refine([&mut nodes.columns, &mut edges.columns].into_iter())?;
        Ok(Spec::plain(nodes, edges))
    }
}

impl Changes {
    fn apply(&self, spec: &mut Spec) -> Outcome {
        for (name, edges) in &mut spec.edges {
            let is_one_type = name.split('/').next() == name.rsplit('/').next();
            edges.undirected |= self.undirected && is_one_type && !edges.reverse;
            edges.reverse |= self.undirected && !is_one_type;
            edges.multigraph |= self.multigraph;
            edges.coalesce |= self.coalesce;
            edges.drop_unknown |= self.drop_unknown;
            edges.self_loops = self.self_loops.filter(|_| is_one_type).or(edges.self_loops);
        }
        for nodes in spec.nodes.values_mut() {
            nodes.drop_unknown |= self.drop_unknown && !nodes.foreign_keys.is_empty();
        }
        if self.self_loops.is_some() && spec.edges.values().all(|edges| edges.self_loops.is_none())
        {
            return Err("--self-loops needs edges within one node type, and there are none".into());
        }
        Ok(())
    }
}
