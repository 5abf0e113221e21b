//! `hopfeed append`.

use std::io::{self, Write};
use std::path::PathBuf;

use hopfeed_build::{self as build, Appended, GivenColumn, GivenTable};

use super::Outcome;
use super::build_flags::{Resources, named};

/// Add rows to a store's tables, as a new version
///
/// The rows are read as those of the build were. Node numbers, edge ids and class codes stay as they
/// are. If any row is refused, nothing changes. Servers take up the new version by themselves.
#[derive(Debug, clap::Args)]
#[command(after_help = "A FILE may be a folder or a glob, also at an s3://, gs:// or az:// URL.")]
#[command(group = clap::ArgGroup::new("rows").required(true).multiple(true))]
pub struct Append {
    /// The store's folder or URL
    store: PathBuf,
    /// New edges, where the store has one table of edges
    #[arg(long, value_name = "FILE", num_args = 1, group = "rows")]
    edges: Vec<PathBuf>,
    /// New nodes, where the store has one table of nodes
    #[arg(long, value_name = "FILE", num_args = 1, group = "rows")]
    nodes: Vec<PathBuf>,
    /// New rows of a node type, or of an edge type as SOURCE/RELATION/TARGET or RELATION
    #[arg(long, value_name = "NAME=FILE", value_parser = named::<PathBuf>, num_args = 1.., group = "rows")]
    table: Vec<(String, PathBuf)>,
    /// A column of the new nodes that is in a file of its own, such as x=features.npy; the store
    /// remembers which columns of a table it reads
    #[arg(long, value_name = "NAME=FILE", value_parser = named::<PathBuf>, group = "rows")]
    node_column: Vec<(String, PathBuf)>,
    /// The same for the new edges
    #[arg(long, value_name = "NAME=FILE", value_parser = named::<PathBuf>, group = "rows")]
    edge_column: Vec<(String, PathBuf)>,
    /// The same for any type
    #[arg(long, value_name = "TYPE/NAME=FILE", value_parser = named::<PathBuf>, group = "rows")]
    column: Vec<(String, PathBuf)>,
    /// Let a row whose id the store has replace that node's columns
    #[arg(long)]
    update: bool,
    /// Do nothing if the store has had an append of this name, so that a pipeline can retry
    #[arg(long, value_name = "TEXT")]
    name: Option<String>,
    /// The spec that the store was built with, if an earlier release built it
    #[arg(long, value_name = "FILE", group = "rows")]
    spec: Option<PathBuf>,
    /// Print the outcome as one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    resources: Resources,
}

impl Append {
    pub fn run(self) -> Outcome {
        let given = build::Append {
            tables: self.tables(),
            columns: self.columns(),
            update: self.update,
            name: self.name.clone(),
            spec: self.spec.as_deref().map(build::read_spec).transpose()?,
        };
        let appended = build::append(&self.store, &given, &self.resources.options(false))?;
        let line = match self.json {
            true => serde_json::to_string(&appended)?,
            false => describe(appended),
        };
        Ok(writeln!(io::stdout(), "{line}")?)
    }

    /// The files of one name are the parts of one table.
    fn tables(&self) -> Vec<GivenTable> {
        let nodes = self.nodes.iter().map(|file| ("nodes", file));
        let edges = self.edges.iter().map(|file| ("edges", file));
        let named = self.table.iter().map(|(name, file)| (&**name, file));
        let mut tables = indexmap::IndexMap::<_, Vec<_>>::new();
        for (name, file) in nodes.chain(edges).chain(named) {
            tables.entry(name).or_default().push(file.clone());
        }
        let table = |(name, files): (&str, _)| GivenTable {
            name: name.into(),
            files,
        };
        tables.into_iter().map(table).collect()
    }

    fn columns(&self) -> Vec<GivenColumn> {
        let lists = [
            ("nodes/", &self.node_column),
            ("edges/", &self.edge_column),
            ("", &self.column),
        ];
        let columns = lists.into_iter().flat_map(|(owner, columns)| {
            columns.iter().map(move |(name, file)| GivenColumn {
                name: format!("{owner}{name}"),
                file: file.clone(),
            })
        });
        columns.collect()
    }
}

fn describe(appended: Appended) -> String {
    let Appended {
        version,
        num_nodes,
        num_updated,
        num_edges,
        ..
    } = appended;
    if appended.is_repeat {
        return format!(
            "an append of this name has made version {version}, so nothing has changed"
        );
    }
    let rare = [
        ("new classes", appended.num_classes),
        ("dropped for an unknown id", appended.num_dropped),
    ];
    let rare = String::from_iter(
        rare.iter()
            .filter(|of| of.1 > 0)
            .map(|(what, count)| format!(", {what} {count}")),
    );
    format!(
        "version {version}: new nodes {num_nodes}, updated nodes {num_updated}, new edges {num_edges}{rare}"
    )
}
