//! `hopfeed serve`.

mod access;
mod limits;
mod shards;
mod stores;

use std::ffi::OsStr;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use access::GuardFlags;
use bytesize::ByteSize;
use hopfeed_bucket::ObjectUrl;
use hopfeed_build::read_manifest;
use hopfeed_cluster::{PeerSettings, Peers};
use hopfeed_engine::Catalog;
use hopfeed_engine::machine::MemoryLimits;
use hopfeed_engine::pipeline::Settings;
use hopfeed_server::Server;
use hopfeed_store::{Shard, Topology};

use limits::LimitFlags;
pub use limits::time;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use shards::ShardFlags;
use tokio::runtime::{Builder, Handle};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use super::cache::CacheFlag;
use super::{Outcome, allocators, logging};

const USUAL_HTTP: &str = "127.0.0.1:9815";

/// Serve stores over Arrow Flight; prints the URI once it serves
#[derive(Debug, clap::Args)]
pub struct Serve {
    /// The stores' folders or URLs, whose names become the graphs' names [env: HOPFEED_STORES,
    /// with `:` between them]
    #[arg(value_name = "STORE")]
    stores: Vec<PathBuf>,
    /// Serve a small synthetic graph, named "demo"
    #[arg(long)]
    demo: bool,
    /// Port 0 takes any free port
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8815")]
    listen: String,
    /// For /metrics and /healthz, or `off` [default: 127.0.0.1:9815, if it is free]
    #[arg(long, value_name = "HOST:PORT")]
    http: Option<String>,
    /// Where the stores' large tables are expected to be; batches do not depend on it
    #[arg(long, value_enum, default_value_t = Paging::Auto)]
    paging: Paging,
    /// How often to look for a new version of each store, or `off`; a client that asks for the
    /// newest makes the server look at once
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = interval)]
    reload_interval: Interval,
    /// How long calls in progress get after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "20s", value_parser = time)]
    drain_timeout: Duration,
    /// Stop when standard input closes, so that the server cannot outlive its parent
    #[arg(long)]
    stop_with_stdin: bool,
    #[command(flatten)]
    cache: CacheFlag,
    #[command(flatten)]
    limits: LimitFlags,
    #[command(flatten)]
    shard: ShardFlags,
    #[command(flatten)]
    access: GuardFlags,
}

/// `None` is never. Without the alias, clap would take the flag to be optional.
type Interval = Option<Duration>;

fn interval(text: &str) -> Result<Interval, &'static str> {
    (text != "off").then(|| time(text)).transpose()
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Paging {
    /// On disk, as far as they do not fit the memory that the process may use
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
            Self::Auto => MemoryLimits::of_this_process().page_cache(),
        }
    }
}

impl Serve {
    pub fn run(mut self) -> Outcome {
        if self.stores.is_empty() {
            self.stores = split_stores(&std::env::var_os("HOPFEED_STORES").unwrap_or_default());
        }
        for store in &self.stores {
            ObjectUrl::of_path(store)?;
        }
        if self.stores.is_empty() && !self.demo {
            return Err("there is nothing to serve; give a STORE, or --demo".into());
        }
        logging::never_block()?;
        // Each call in flight may have a connection, and the usual soft limit is 1,024 files.
        if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
            let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
        }
        let peers = self.shard.peers(&self.access);
        if peers.is_some() && self.demo {
            return Err("the demo graph has no shards; give a STORE".into());
        }
        let limits = self.limits_beside_stores(peers.as_ref())?;
        let settings = Settings {
            shards: peers.as_ref().map_or(1, |peers| peers.uris.len()),
            resident_bytes: self.paging.memory(),
            ..self.limits.settings(limits, self.shard.hot_rows)
        };
        allocators::return_large_blocks(settings.memory_bytes);
        // Parallel work outside the pipeline would otherwise start a thread for each core.
        rayon::ThreadPoolBuilder::new()
            .num_threads(settings.threads.get())
            .build_global()?;
        let streams = Builder::new_multi_thread()
            .worker_threads(settings.threads.get())
            .thread_name("socket")
            // A task may gather a chunk, so by default a request would go unseen for 61 of them.
            .event_interval(1)
            // A peer's call must find one while every client's call is waiting in one.
            .max_blocking_threads(u32::MAX as usize)
            .enable_all()
            .build()?;
        let control = Builder::new_current_thread().enable_all().build()?;
        let outcome =
            control.block_on(Arc::new(self).serve((settings, peers), streams.handle().clone()));
        // Nobody is left to want an index that is being built.
        streams.shutdown_background();
        control.shutdown_background();
        logging::flush();
        outcome
    }

    /// Under `ulimit -v`, the stores' mappings take their whole size from what the rest may have.
    fn limits_beside_stores(&self, peers: Option<&PeerSettings>) -> Outcome<MemoryLimits> {
        const LEAST_LEFT: u64 = 64 << 20;
        let mut limits = MemoryLimits::of_this_process();
        if limits.address_space == u64::MAX {
            return Ok(limits);
        }
        let (index, count) = peers.map_or((0, 1), |peers| (peers.index, peers.uris.len()));
        let (shard, mut mapped) = (Shard { index, count }, 0);
        for folder in &self.stores {
            let topology =
                peers.map_or(Ok(Topology::Own), |_| self.shard.topology(shard, folder))?;
            let manifest = read_manifest(folder)?;
            mapped += (shard.files(&manifest, topology)?.iter())
                .map(|file| file.bytes)
                .sum::<u64>();
        }
        if limits.address_space < mapped + LEAST_LEFT {
            let (mapped, lacking) = (ByteSize(mapped), mapped + LEAST_LEFT - limits.address_space);
            return Err(format!(
                "the limit on address space is too low for a server that maps {mapped} of \
                 stores; raise `ulimit -v` by {} or more, or limit the memory with a cgroup",
                ByteSize(lacking)
            )
            .into());
        }
        limits.address_space -= mapped;
        Ok(limits)
    }

    async fn serve(
        self: Arc<Self>,
        (settings, peers): (Settings, Option<PeerSettings>),
        streams: Handle,
    ) -> Outcome {
        let mut stop = Box::pin(stop_request(self.stop_with_stdin)?);
        // Unhandled, this ends a process whose log outgrows `ulimit -f`.
        let _file_too_large = signal(SignalKind::from_raw(libc::SIGXFSZ))?;
        let access = self.access.access(!self.stores.is_empty())?;
        let mut server = Server::new(settings.clone(), access, streams).await?;
        let address = server.listen_for_grpc(&self.listen).await?;
        let http = self.listen_for_http(&mut server).await?;
        let peers = peers.map(|peers| server.peers(&peers)).transpose()?;
        let catalog = tokio::select! {
            catalog = self.clone().open(&mut server, peers) => catalog?,
            () = &mut stop => return Ok(()),
        };
        let graphs = Vec::from_iter(catalog.0.keys());
        let (http, memory) = (
            http.map(tracing::field::display),
            ByteSize(settings.memory_bytes),
        );
        let [index_memory, table_memory, scratch_size] = [
            settings.index_bytes,
            settings.table_bytes,
            settings.scratch_bytes,
        ]
        .map(ByteSize);
        tracing::info!(
            ?graphs, %address, http, threads = settings.threads, %memory, %index_memory,
            %table_memory, %scratch_size, "serving"
        );
        let uri = format!("{}://{address}", self.access.scheme());
        // Standard output may be a full pipe, and this thread answers health.
        tokio::task::spawn_blocking(move || {
            logging::flush();
            let _ = writeln!(io::stdout(), "{uri}");
        });

        tokio::select! {
            () = stop => {}
            damage = server.until_damaged(&catalog) => return Err(damage.into()),
        }
        tokio::select! {
            () = server.drain(self.drain_timeout) => {}
            () = stop_request(false)? => {}
        }
        Ok(())
    }

    /// Returns the graphs once the server serves them.
    async fn open(
        self: Arc<Self>,
        server: &mut Server,
        peers: Option<Arc<Peers>>,
    ) -> Outcome<Catalog> {
        let (flags, of_stores) = (self.clone(), peers.clone());
        let opening = move || {
            flags
                .catalog(of_stores.as_ref())
                .map_err(|error| error.to_string())
        };
        let catalog = tokio::task::spawn_blocking(opening).await??;
        let served = Catalog(catalog.0.clone());
        match &peers {
            Some(peers) => {
                server
                    .serve_as_shard((catalog, peers), self.shard.hot_rows)
                    .await?
            }
            None => server.serve(catalog).await,
        }
        if let Some(interval) = self.reload_interval {
            server.reload_every(interval, &served);
        }
        Ok(served)
    }

    async fn listen_for_http(&self, server: &mut Server) -> Outcome<Option<SocketAddr>> {
        Ok(match self.http.as_deref() {
            Some("off") => None,
            Some(address) => Some(server.listen_for_http(address).await?),
            // A second server on one machine should need only another --listen.
            None => (server.listen_for_http(USUAL_HTTP).await)
                .inspect_err(|error| tracing::info!("no /metrics: {error}"))
                .ok(),
        })
    }
}

/// The `:` before a URL's `//` parts no stores.
fn split_stores(listed: &OsStr) -> Vec<PathBuf> {
    let mut stores: Vec<PathBuf> = Vec::new();
    for piece in std::env::split_paths(listed) {
        let mut joined = stores.last().cloned().unwrap_or_default().into_os_string();
        joined.extend([":".as_ref(), piece.as_os_str()]);
        // A user and a password have a `:` too, and must be refused and not shown.
        let text = piece.to_string_lossy();
        let goes_on = text.starts_with("//") || text.contains('@') && !text.starts_with('/');
        match stores.last_mut() {
            Some(last) if goes_on && ObjectUrl::is_url(joined.as_ref()) => *last = joined.into(),
            _ if text.is_empty() => {}
            _ => stores.push(piece),
        }
    }
    stores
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
