//! `hopfeed cluster`.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use bytesize::ByteSize;
use hopfeed_bucket::{Cache, ObjectUrl, Place};
use hopfeed_build::spec::{ColumnSpec, NodeSpec, Spec};
use hopfeed_build::{self as build, Options};
use hopfeed_engine::Graph;
use hopfeed_engine::communities::Communities;
use hopfeed_engine::index::{Indexes, LEAST_BYTES};
use hopfeed_engine::machine::MemoryLimits;
use hopfeed_store::{CLUSTER_COLUMN, Column, NEVER, Shard, Space, Store, Topology};
use npyz::WriterBuilder;

use super::Outcome;
use super::build_flags::Resources;

/// Coarse graphs and reversed edges take this much memory, and beyond that scratch files.
const EDGE_BYTES_IN_MEMORY: u64 = 64 << 20;

/// Cut a store's nodes into communities of about equal size, as the node column `cluster`
///
/// Edges count in both directions, and all node types are cut together. No part is more than 4% from
/// the mean size. The result is the same on every machine, and is a new version of the store.
#[derive(Debug, clap::Args)]
pub struct Cluster {
    /// The store's folder or URL
    store: PathBuf,
    /// How many parts
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    parts: u32,
    /// Replace the column if the store has it already
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    resources: Resources,
}

impl Cluster {
    pub fn run(self) -> Outcome {
        let (started, options) = (Instant::now(), self.resources.options(self.overwrite));
        let place = Place::at(&self.store, Cache::at(options.cache_dir.as_deref()))?;
        let as_outcome = |error| error as Box<dyn std::error::Error>;
        let manifest = place.manifest().map_err(as_outcome)?;
        let mut columns = manifest.node_types.iter().flat_map(|nodes| &nodes.columns);
        if !self.overwrite && columns.any(|column| column.name == CLUSTER_COLUMN) {
            return Err(format!(
                "the store has {CLUSTER_COLUMN:?} already; pass --overwrite to replace it"
            )
            .into());
        }
        let whole = (Shard::ONLY, Topology::Own);
        let graph = Graph::from(
            place
                .with_files(None, whole, Store::open)
                .map_err(as_outcome)?,
        );
        let scratch = match &options.scratch {
            Some(folder) => folder.clone(),
            None if ObjectUrl::is_url(&self.store) => std::env::temp_dir(),
            None => self.store.clone(),
        };
        let columns = self.find(&graph, &options, &scratch)?;
        let cut = share_cut(&graph, &columns);
        // The new column must not vouch for what was made of damaged bytes.
        graph.check_unchanged()?;

        let (folder, mut spec) = (
            tempfile::tempdir_in(options.scratch.clone().unwrap_or_else(std::env::temp_dir))?,
            Spec::default(),
        );
        for (index, (nodes, column)) in graph.node_types.iter().zip(columns.iter()).enumerate() {
            let path = folder.path().join(format!("{index}.npy"));
            write_npy(&path, column).map_err(|cause| format!("cannot write {path:?}: {cause}"))?;
            let mut own = NodeSpec::default();
            own.columns
                .insert(CLUSTER_COLUMN.into(), ColumnSpec::of_file(&path));
            spec.nodes.insert(nodes.name.clone(), own);
        }
        let types = (graph.node_types.iter().map(|of| &of.digest))
            .chain(graph.edge_types.iter().map(|of| &of.digest));
        let made_from = types.cloned().collect();
        build::add(
            &spec,
            &self.store,
            &Options {
                made_from,
                ..options
            },
        )?;
        tracing::info!(
            "wrote {:?} in {:.1} s",
            self.store,
            started.elapsed().as_secs_f64()
        );

        let mut sizes = vec![0u64; self.parts as usize];
        (columns.iter().flat_map(|column| parts_of(column)))
            .for_each(|&part| sizes[part as usize] += 1);
        sizes.sort_unstable();
        let (count, least, most) = (sizes.len(), sizes[0], sizes[sizes.len() - 1]);
        let percent = 100.0 * cut;
        Ok(writeln!(
            io::stdout(),
            "{count} parts of {least} to {most} nodes; {percent:.2}% of the edges join two parts"
        )?)
    }

    fn find(
        &self,
        graph: &Graph,
        options: &Options,
        scratch: &Path,
    ) -> Outcome<Arc<Vec<Arc<Column>>>> {
        let wanted = Communities::of_all(graph, self.parts.into());
        wanted
            .check(graph)
            .map_err(|error| format!("--parts: {error}"))?;
        let (needed, usable) = (
            wanted.bytes(graph),
            MemoryLimits::of_this_process().usable(),
        );
        let allowed = self.resources.memory.unwrap_or(usable);
        if needed > allowed {
            let (needed, allowed) = (ByteSize(needed), ByteSize(allowed));
            return Err(format!(
                "these nodes need {needed}, and --memory or the machine allows {allowed}"
            )
            .into());
        }
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = options.threads.map_or(cores, usize::from);
        let scratch = Space::scratch(scratch.into(), u64::MAX, usable.saturating_sub(needed));
        // An index takes memory while half of the limit is free, and each reversed type is one.
        let in_memory = EDGE_BYTES_IN_MEMORY + graph.edge_types.len() as u64 * LEAST_BYTES;
        let indexes = Indexes::new(2 * (needed + in_memory), scratch, threads);
        Ok(wanted.columns(graph, &indexes)?)
    }
}

fn parts_of(column: &Column) -> &[i32] {
    bytemuck::cast_slice(column.rows.part(0))
}

fn share_cut(graph: &Graph, columns: &[Arc<Column>]) -> f64 {
    let (mut cut, mut total) = (0, 0);
    for edges in &graph.edge_types {
        let (sources, targets) = (
            parts_of(&columns[edges.source]),
            parts_of(&columns[edges.target]),
        );
        let adjacency = &edges.adjacency;
        let counts =
            adjacency.flat_map_targets(adjacency.held_targets(), &NEVER, |target, span| {
                [adjacency
                    .edges(span)
                    .filter(|edge| sources[edge.source as usize] != targets[target as usize])
                    .count() as u64]
            });
        (cut, total) = (
            cut + counts.iter().sum::<u64>(),
            total + adjacency.num_edges(),
        );
    }
    cut as f64 / total.max(1) as f64
}

fn write_npy(path: &Path, column: &Column) -> io::Result<()> {
    let (file, parts) = (
        BufWriter::new(std::fs::File::create(path)?),
        parts_of(column),
    );
    let options = npyz::WriteOptions::new()
        .default_dtype()
        .shape(&[parts.len() as u64]);
    let mut writer = options.writer(file).begin_nd()?;
    writer.extend(parts.iter().copied())?;
    writer.finish()
}
