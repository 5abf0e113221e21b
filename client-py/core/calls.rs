//! A call in flight, its options, and how its failure becomes an exception.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt, MaybeDone, maybe_done};
use hopfeed_client::{self as client, Error, Kind, Progress};
use hopfeed_proto::Reason;
use hopfeed_store::locked;
use pyo3::prelude::*;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::process::{OfProcess, runtime};
use crate::requests::Upload;

/// Longer times, and infinity, count as this.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// Makes a call's result into a Python object.
pub type Output = Box<dyn FnOnce(Python) -> PyResult<Py<PyAny>> + Send>;
type Running = MaybeDone<BoxFuture<'static, Result<Output, Error>>>;

pub fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).map_or(LONGEST, |time| time.min(LONGEST))
}

/// One of the package's own, by its name.
pub fn exception(py: Python, name: &str, message: &str, subject: &str) -> PyErr {
    let made = py.import("hopfeed._base.errors").and_then(|errors| {
        let error = errors.getattr(name)?.call1((message,))?;
        error.setattr("_subject", subject).map(|()| error)
    });
    made.map_or_else(|other| other, PyErr::from_value)
}

pub fn raised(py: Python, error: Error) -> PyErr {
    use Reason::*;
    let name = match error.kind {
        Kind::BadSetting | Kind::Refused(InvalidRequest | NewerThanServer) => "ArgumentError",
        Kind::Refused(UnknownGraph | UnknownName) => "NotFoundError",
        Kind::Refused(LostTable) => "LostTableError",
        Kind::Refused(OutOfRange) => "OutOfRangeError",
        Kind::Refused(GraphChanged | NotPeer | NoSuchVersion) => "GraphChangedError",
        Kind::TooLarge | Kind::Refused(OverLimit | NotSupplied) => "LimitError",
        Kind::Refused(BadCredentials | NeedsTls | OtherUser) => "AccessError",
        Kind::BadReply | Kind::Refused(ServerBug | Damaged | Unimplemented) => "ServerError",
        Kind::Deadline => "DeadlineError",
        _ => "UnavailableError",
    };
    exception(py, name, &error.message, &error.subject)
}

/// What calls can wait for without the GIL.
#[pyclass(frozen, module = "hopfeed._core")]
pub struct Latch(CancellationToken);

#[pymethods]
impl Latch {
    #[new]
    fn new() -> Self {
        Self(CancellationToken::new())
    }

    fn open(&self) {
        self.0.cancel();
    }
}

/// Counts retries, and those of them at another replica.
#[pyclass(frozen, module = "hopfeed._core")]
pub struct Retries(Arc<[AtomicU64; 2]>);

#[pymethods]
impl Retries {
    #[new]
    fn new() -> Self {
        Self(Arc::default())
    }

    fn take(&self) -> (u64, u64) {
        // A failover is counted after its retry, so it is never taken before it.
        let failovers = self.0[1].swap(0, Relaxed);
        (self.0[0].swap(0, Relaxed), failovers)
    }
}

#[pyclass(frozen, module = "hopfeed._core")]
pub struct CallOptions(client::CallOptions);

#[pymethods]
impl CallOptions {
    #[new]
    #[pyo3(signature = (*, timeout = 0.0, is_patient = false, fails_fast = false, uploads = Vec::new(), retries = None))]
    fn new(
        timeout: f64,
        is_patient: bool,
        fails_fast: bool,
        uploads: Vec<PyRef<Upload>>,
        retries: Option<&Retries>,
    ) -> Self {
        let count_in = |counts: Arc<[AtomicU64; 2]>| -> client::RetryObserver {
            Arc::new(move |_, is_failover| {
                counts[0].fetch_add(1, Relaxed);
                counts[1].fetch_add(is_failover.into(), Relaxed);
            })
        };
        Self(client::CallOptions {
            timeout: (timeout > 0.0).then(|| duration(timeout)),
            is_patient,
            fails_fast,
            uploads: uploads.iter().map(|upload| upload.0.clone()).collect(),
            progress: Arc::default(),
            on_retry: retries.map(|retries| count_in(retries.0.clone())),
        })
    }
}

impl CallOptions {
    /// Each call has its own progress.
    pub fn for_call(&self) -> client::CallOptions {
        client::CallOptions {
            progress: Arc::default(),
            ..self.0.clone()
        }
    }
}

/// Dropping it cancels it.
#[pyclass(frozen, module = "hopfeed._core")]
pub struct Call {
    running: OfProcess<Mutex<Running>>,
    progress: Arc<Progress>,
}

impl Call {
    /// It runs only within [`Call::wait`], which saves two hand-overs between threads.
    pub fn on_demand(
        progress: Arc<Progress>,
        work: impl Future<Output = Result<Output, Error>> + Send + 'static,
    ) -> Self {
        let caught = AssertUnwindSafe(work).catch_unwind().map(|outcome| {
            let bug = "hopfeed's core has failed, and standard error has the details; report a bug";
            outcome.unwrap_or_else(|_| Err(Error::new(Kind::Refused(Reason::ServerBug), bug)))
        });
        Self {
            running: OfProcess::new(Mutex::new(maybe_done(caught.boxed()))),
            progress,
        }
    }

    /// It starts on the core's threads as soon as the latches are open.
    pub fn in_background(
        py: Python,
        progress: Arc<Progress>,
        after: &[PyRef<Latch>],
        work: impl Future<Output = Result<Output, Error>> + Send + 'static,
    ) -> PyResult<Self> {
        let (mut task, latches) = (
            JoinSet::new(),
            Vec::from_iter(after.iter().map(|latch| latch.0.clone())),
        );
        let work = async move {
            for latch in latches {
                latch.cancelled().await;
            }
            work.await
        };
        task.spawn_on(work, runtime(py)?.handle());
        Ok(Self::on_demand(progress, async move {
            task.join_next()
                .await
                .expect("it has a task")
                .expect("the task ends")
        }))
    }
}

#[pymethods]
impl Call {
    fn wait(&self, py: Python, seconds: f64) -> PyResult<bool> {
        let (running, runtime) = (self.running.get(py)?, runtime(py)?);
        let is_done = |running: &mut Running| running.now_or_never().is_some();
        let _entered = runtime.enter();
        if seconds == 0.0 {
            return Ok(running
                .try_lock()
                .is_ok_and(|mut running| is_done(&mut running)));
        }
        self.progress.set_awaited(true);
        let waiting = || {
            runtime
                .block_on(tokio::time::timeout(
                    duration(seconds),
                    &mut *locked(running),
                ))
                .is_ok()
        };
        Ok(py.detach(waiting))
    }

    fn result(&self, py: Python) -> PyResult<Py<PyAny>> {
        let outcome = std::pin::Pin::new(&mut *locked(self.running.get(py)?)).take_output();
        outcome
            .expect("the call has ended, and its result is taken once")
            .map_err(|error| raised(py, error))?(py)
    }

    fn cancel(&self) {
        if let Some(Ok(mut running)) = self.running.try_get().map(Mutex::try_lock) {
            *running = MaybeDone::Gone;
        }
    }
}
