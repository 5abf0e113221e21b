//! The backend whose engine is in this process, and gathers straight into a batch's buffers.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use bytes::Bytes;
use hopfeed_engine::machine::{GivenBounds, MemoryLimits, is_in_memory};
use hopfeed_engine::pipeline::{Account, BatchSink, Pipeline, PipelineError, Reply, Settings};
use hopfeed_engine::{
    Catalog, Engine, Origin, Paged, PlannedWrite, RequestError, Versions, plan, require_whole,
};
use hopfeed_proto::{Action, Field, Reason, Request, WriteRequest, to_json};

use crate::sink::BufferSink;
use crate::{Batch, Error, Kind, LentBuffers, Progress, Route, TableWrite};

/// The process's own jobs need not be shielded from each other by starting again.
const TIME_SLICE: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Clone, Debug)]
pub struct EngineOptions {
    /// The processes that share the machine's cores and memory.
    pub processes: NonZeroUsize,
    pub threads: Option<NonZeroUsize>,
    pub bounds: GivenBounds,
    pub scratch: Option<PathBuf>,
    pub max_lease: Option<Duration>,
}

/// An error of the origin that is an [`Error`] is passed on as it is.
///
/// It reads the store's files, unless they have been checked before.
pub fn open_engine(
    name: String,
    origin: impl Origin + 'static,
    options: EngineOptions,
) -> Result<Engine, Error> {
    let failed = |cause: &dyn std::error::Error| {
        Error::new(Kind::Refused(Reason::Damaged), cause.to_string())
    };

    let mut limits = MemoryLimits::of_this_process();
    let resident_bytes = limits.page_cache();
    let origin = Paged::around(origin, resident_bytes);
    let graph = origin.open(None).map_err(|cause| {
        cause
            .downcast()
            .map_or_else(|other| failed(&*other), |error| *error)
    })?;
    limits.resident /= options.processes.get() as u64;
    let scratch = options.scratch.unwrap_or_else(std::env::temp_dir);
    let is_scratch_in_memory = is_in_memory(&scratch);
    let usual = GivenBounds {
        is_scratch_in_memory,
        ..options.bounds
    }
    .settings(limits);
    let own_cores = NonZeroUsize::new(Settings::default().threads.get() / options.processes);
    let threads = usual.threads.min(own_cores.unwrap_or(NonZeroUsize::MIN));
    let pipeline = Pipeline::new(Settings {
        threads: options.threads.unwrap_or(threads),
        max_lease: options.max_lease.unwrap_or(usual.max_lease),
        client_share: 1.0,
        max_calls: u32::MAX.into(),
        time_slice: TIME_SLICE,
        resident_bytes,
        scratch,
        ..usual
    });
    let catalog = Catalog([(name, Versions::new(graph, Some(origin), None))].into());
    Ok(Engine::new(
        Arc::new(catalog),
        pipeline.map_err(|cause| failed(&cause))?,
    ))
}

/// Makes a [`BufferSink`] once the engine knows the batch's shapes.
struct EngineSink {
    fields: Vec<Field>,
    route: Arc<Route>,
    lent: Arc<LentBuffers>,
    progress: Arc<Progress>,
}

impl BatchSink for EngineSink {
    type Output = Result<Batch, Error>;

    /// The buffers are the trainer's, as they are with a server.
    fn held_bytes(&self, _: &Reply) -> u64 {
        0
    }

    fn receive(&self, reply: Reply, cancelled: &AtomicBool) -> Result<Self::Output, PipelineError> {
        match BufferSink::new(
            &self.fields,
            reply.header,
            self.route.clone(),
            self.lent.clone(),
        ) {
            Ok(sink) => sink.gather(&reply.tensors, &self.progress, cancelled),
            Err(error) => Ok(Err(error)),
        }
    }
}

fn admitted(engine: &Engine) -> Result<Account, RequestError> {
    Ok(engine.pipeline.open("")?)
}

pub(crate) async fn get(
    engine: &Engine,
    request: Request,
    (route, lent): (Arc<Route>, Arc<LentBuffers>),
    progress: Arc<Progress>,
) -> Result<Batch, Error> {
    let account = admitted(engine)?;
    let job = match engine.plan(request, &account).await {
        Ok(job) => job,
        Err(error) => {
            return Err(engine
                .catalog
                .require_whole()
                .await
                .err()
                .unwrap_or(error)
                .into());
        }
    };
    let (store, fields) = (job.graph.clone(), plan::fields(&job.graph, &job.outputs));
    let sink = EngineSink {
        fields,
        route,
        lent,
        progress,
    };
    let outcome = engine.pipeline.run(job, &account, sink).await;
    // Damage may be the cause of a failure too.
    require_whole(&store).await?;
    let (batch, timings, _) = outcome.map_err(RequestError::from)?;
    Ok(Batch {
        footer: timings.footer(),
        ..batch?
    })
}

pub(crate) async fn act(engine: &Engine, action: Action) -> Result<Bytes, RequestError> {
    let answer = engine.act(action, &admitted(engine)?).await;
    engine.catalog.require_whole().await?;
    answer.map(Bytes::from)
}

pub(crate) async fn write(
    engine: &Engine,
    request: WriteRequest,
    rows: &TableWrite,
) -> Result<Bytes, RequestError> {
    let mut write = PlannedWrite::new(engine.pipeline.state().tables, request, Instant::now())?;
    let shape = write.shape();
    if (rows.width, rows.dtype.size()) != (shape.width as usize, shape.dtype.size()) {
        return Err(RequestError::invalid(
            "the rows are not of the table's width and dtype",
        ));
    }
    let ids = Vec::from_iter(
        rows.ids
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(i64::from_le_bytes),
    );
    write.add(&ids, rows.rows.clone().into())?;
    Ok(to_json(&engine.write(write).await?).into())
}
