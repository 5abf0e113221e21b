//! `hopfeed serve`.

use std::io;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use bytesize::ByteSize;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use super::{Outcome, graph_name};
use crate::build::demo_store;
use crate::flight::Catalog;
use crate::pipeline::Settings;
use crate::sample::MAX_EDGE_LIMIT;
use crate::server::Server;
use crate::store::{Store, leave_on_disk};

/// Serve stores over Arrow Flight; prints the URI once it listens
#[derive(Debug, clap::Args)]
pub struct Serve {
    /// The stores' folders, whose names become the graphs' names
    #[arg(value_name = "STORE", required_unless_present = "demo")]
    stores: Vec<PathBuf>,
    /// Serve a small synthetic graph, named "demo"
    #[arg(long)]
    demo: bool,
    /// Port 0 takes any free port
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8815")]
    listen: String,
    /// Workers that sample and gather [default: one a core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Refuse a batch with more edges
    #[arg(long, value_name = "N", default_value_t = Settings::default().max_batch_edges,
          value_parser = clap::value_parser!(u64).range(..=MAX_EDGE_LIMIT))]
    max_batch_edges: u64,
    /// For the indexes of masks, weights and stored links, and for columns that clients supply
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(Settings::default().index_bytes))]
    index_memory: ByteSize,
    /// Where the stores' large tables are expected to be; batches do not depend on it
    #[arg(long, value_enum, default_value_t = Paging::Auto)]
    paging: Paging,
    /// The size of a stream's messages; batches do not depend on it
    #[arg(long, value_name = "N", default_value_t = Settings::default().chunk_bytes as u32,
          value_parser = clap::value_parser!(u32).range(64..=64 << 20))]
    chunk_bytes: u32,
    /// Stop when standard input closes, so that the server cannot outlive its parent
    #[arg(long)]
    stop_with_stdin: bool,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Paging {
    /// On disk, as far as they do not fit the machine's or the container's memory
    Auto,
    /// In the page cache
    Resident,
    /// On disk
    Disk,
}

impl Paging {
    /// The bytes of the stores that may be expected in the page cache.
    fn memory(self) -> u64 {
        match self {
            Self::Resident => u64::MAX,
            Self::Disk => 0,
            Self::Auto => memory_limit() / 5 * 4,
        }
    }
}

fn memory_limit() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    // Without /proc nothing is known, and asking about the cgroup would panic.
    if system.total_memory() == 0 {
        return u64::MAX;
    }
    let cgroup = system.cgroup_limits();
    cgroup.map_or(system.total_memory(), |limits| limits.total_memory)
}

impl Serve {
    pub fn run(self) -> Outcome {
        let catalog = self.catalog()?;
        let settings = Settings {
            threads: self.threads.unwrap_or(Settings::default().threads),
            chunk_bytes: self.chunk_bytes as usize,
            max_batch_edges: self.max_batch_edges,
            index_bytes: self.index_memory.as_u64(),
        };
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(settings.threads.get())
            .thread_name("socket")
            .enable_all()
            .build()?;
        runtime.block_on(async {
            let stop = stop_request(self.stop_with_stdin)?;
            let graphs: Vec<String> = catalog.0.keys().cloned().collect();
            let server = Server::bind(&self.listen, catalog, settings).await?;
            let address = server.address();
            if !address.ip().is_loopback() {
                tracing::warn!("anyone who can reach {address} can read the graphs");
            }
            tracing::info!(?graphs, threads = settings.threads, "serving");
            println!("grpc://{address}");
            Ok(server.run(stop).await?)
        })
    }

    fn catalog(&self) -> Outcome<Catalog> {
        let mut graphs = Vec::new();
        for folder in &self.stores {
            graphs.push((graph_name(folder), Store::open(folder)?));
        }
        if self.demo {
            graphs.push(("demo".into(), demo_store()?));
        }
        let on_disk = leave_on_disk(graphs.iter().map(|graph| &graph.1), self.paging.memory());
        if on_disk > 0 {
            tracing::info!("{} of the stores will be read from disk", ByteSize(on_disk));
        }
        let mut catalog = Catalog::default();
        for (name, store) in graphs {
            if catalog.0.insert(name.clone(), Arc::new(store)).is_some() {
                let remedy = "rename a folder, or serve it through a link of another name";
                return Err(format!("two graphs would be named {name:?}; {remedy}").into());
            }
        }
        Ok(catalog)
    }
}

fn stop_request(with_stdin: bool) -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let (closing, closed) = oneshot::channel::<()>();
    if with_stdin {
        // A thread of its own, because tokio would wait at exit for a read that never returns.
        std::thread::spawn(move || {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            drop(closing);
        });
    }
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = closed, if with_stdin => {}
        }
    })
}
