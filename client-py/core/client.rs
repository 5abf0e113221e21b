//! Makes clients, and starts their calls.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex};
use std::time::Instant;

use bytes::Bytes;
use hopfeed_client::{
    self as client, EngineOptions, File, Hints, LentBuffers, Location, Memory, Settings,
    TableWrite, TensorKey, Token,
};
use hopfeed_engine::machine::GivenBounds;
use hopfeed_proto::Action;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};

use crate::bucket::open_engine;
use crate::calls::{Call, CallOptions, Latch, Output, duration, exception, raised};
use crate::memory::{Borrowed, borrow};
use crate::process::OfProcess;
use crate::replies::{Reply, Route};
use crate::requests::{Request, Upload, parse};

const HINTS: Hints = Hints {
    credentials: "see token, tls_ca and client_cert in hopfeed.connect; a pickle holds no token",
    authority: "tls_ca",
    certificate: "client_cert",
};

/// The name of the argument or the variable that has given it, and its path.
type NamedFile = Option<(String, PathBuf)>;

#[pyfunction]
pub fn parse_uris(py: Python, uris: &str) -> PyResult<(Vec<String>, bool)> {
    let locations = Location::parse_all(uris).map_err(|error| raised(py, error))?;
    Ok((
        locations.iter().map(Location::to_string).collect(),
        locations[0].is_tls,
    ))
}

#[pyclass(frozen, module = "hopfeed._core")]
pub struct Access(client::Access);

#[pymethods]
impl Access {
    #[new]
    fn new(
        token: Option<String>,
        token_file: NamedFile,
        tls_files: [NamedFile; 3],
        tls_setting: Option<String>,
    ) -> Self {
        let file = |named: NamedFile| named.map(|(setting, path)| File { setting, path });
        let [authority, certificate, key] = tls_files.map(file);
        let token = token.map(Token::Text).or(file(token_file).map(Token::File));
        Self(client::Access {
            token,
            authority,
            certificate,
            key,
            tls_setting,
            hints: HINTS,
        })
    }

    fn check(&self, py: Python, is_tls: bool) -> PyResult<()> {
        self.0.check(is_tls).map_err(|error| raised(py, error))
    }
}

/// All connections of a process have one share of a server.
fn settings(timeout: f64, patience: f64) -> Settings {
    // Containers repeat process ids.
    static NONCE: LazyLock<u32> = LazyLock::new(|| fastrand::u32(..));
    Settings::new(
        duration(timeout),
        duration(patience),
        format!("{}-{:08x}", std::process::id(), *NONCE),
    )
}

fn json_output(json: Bytes) -> Output {
    Box::new(move |py| PyBytes::new(py, &json).into_py_any(py))
}

#[pyclass(frozen, module = "hopfeed._core")]
pub struct Client(OfProcess<client::Client>);

impl From<client::Client> for Client {
    fn from(client: client::Client) -> Self {
        Self(OfProcess::new(client))
    }
}

impl Client {
    fn start_action(&self, py: Python, action: Action, options: &CallOptions) -> PyResult<Call> {
        let (client, options) = (self.0.get(py)?.clone(), options.for_call());
        let progress = options.progress.clone();
        Call::in_background(py, progress, &[], async move {
            client.act(&action, &options).await.map(json_output)
        })
    }
}

#[pymethods]
impl Client {
    #[staticmethod]
    fn remote(
        py: Python,
        uris: &str,
        access: &Access,
        timeout: f64,
        patience: f64,
        expects_restart: bool,
    ) -> PyResult<Self> {
        let locations = Location::parse_all(uris).map_err(|error| raised(py, error))?;
        let settings = Settings {
            expects_restart,
            ..settings(timeout, patience)
        };
        Ok(client::Client::remote(locations, access.0.clone(), settings).into())
    }

    #[staticmethod]
    fn open(
        store_and_cache: (PathBuf, Option<PathBuf>),
        timeout: f64,
        processes: NonZeroUsize,
        threads: Option<NonZeroUsize>,
        sizes: [Option<u64>; 4],
        scratch: Option<PathBuf>,
        max_lease: Option<Bound<PyString>>,
    ) -> PyResult<Call> {
        let (folder, cache_dir) = store_and_cache;
        let parse_time = |text: Bound<PyString>| {
            let time = humantime::parse_duration(text.to_str()?).ok();
            let problem = "max_lease is a positive number of seconds, or a time such as '10m'";
            (time.filter(|time| !time.is_zero()))
                .ok_or_else(|| exception(text.py(), "ArgumentError", problem, ""))
        };
        let [requests, indexes, tables, scratch_bytes] = sizes;
        let bounds = GivenBounds {
            requests,
            indexes,
            tables,
            scratch: scratch_bytes,
            ..GivenBounds::default()
        };
        let options = EngineOptions {
            processes,
            threads,
            bounds,
            scratch,
            max_lease: max_lease.map(parse_time).transpose()?,
        };
        let (name, settings) = (
            folder.display().to_string(),
            settings(timeout, timeout / 4.0),
        );
        Ok(Call::on_demand(Default::default(), async move {
            let engine = open_engine(folder, cache_dir, options).await?;
            let client = Self::from(client::Client::embedded(name, engine, settings));
            Ok(Box::new(|py: Python| client.into_py_any(py)) as Output)
        }))
    }

    #[getter]
    fn name(&self, py: Python) -> PyResult<&str> {
        Ok(self.0.get(py)?.name())
    }

    fn close(&self) {
        self.0.try_get().inspect(|client| client.close());
    }

    fn each_replica(&self, py: Python) -> PyResult<Call> {
        let client = self.0.get(py)?.clone();
        Ok(Call::on_demand(Default::default(), async move {
            let replicas = Vec::from_iter(client.each_replica().await.into_iter().map(Self::from));
            Ok(Box::new(|py: Python| replicas.into_py_any(py)) as Output)
        }))
    }

    #[pyo3(signature = (request, route, options, *, after = Vec::new(), lent = HashMap::new(), on_demand = false))]
    #[allow(clippy::too_many_arguments)]
    fn get(
        &self,
        py: Python,
        request: &Request,
        route: &Route,
        options: &CallOptions,
        after: Vec<PyRef<Latch>>,
        lent: HashMap<TensorKey, Bound<PyAny>>,
        on_demand: bool,
    ) -> PyResult<Call> {
        let (client, request, route) =
            (self.0.get(py)?.clone(), request.0.clone(), route.0.clone());
        let lend = |(key, array)| Ok((key, Box::new(Borrowed::for_writing(&array)?) as Memory));
        let lent = LentBuffers(Mutex::new(
            lent.into_iter().map(lend).collect::<PyResult<_>>()?,
        ));
        let options = options.for_call();
        let progress = options.progress.clone();
        let work = async move {
            let started = Instant::now();
            let batch = client.get(&request, &route, lent, &options).await?;
            let seconds = started.elapsed().as_secs_f64();
            Ok(
                Box::new(move |py: Python| Reply::new(py, batch, seconds)?.into_py_any(py))
                    as Output,
            )
        };
        match on_demand && after.is_empty() {
            true => Ok(Call::on_demand(progress, work)),
            false => Call::in_background(py, progress, &after, work),
        }
    }

    fn act(&self, name: &str, fields: &Bound<PyAny>, options: &CallOptions) -> PyResult<Call> {
        let action = match name {
            "describe" => Action::Describe(parse(fields).map(Box::new)?),
            "lookup" => Action::Lookup(parse(fields).map(Box::new)?),
            "original_ids" => Action::OriginalIds(parse(fields).map(Box::new)?),
            "prepare" => Action::Prepare(parse(fields).map(Box::new)?),
            "derive" => Action::Derive(parse(fields).map(Box::new)?),
            "inspect" => Action::Inspect(parse(fields).map(Box::new)?),
            "open_table" => Action::OpenTable(parse(fields).map(Box::new)?),
            "renew_table" => Action::RenewTable(parse(fields).map(Box::new)?),
            "close_table" => Action::CloseTable(parse(fields).map(Box::new)?),
            _ => {
                return Err(PyValueError::new_err(format!(
                    "there is no action {name:?}"
                )));
            }
        };
        self.start_action(fields.py(), action, options)
    }

    fn upload(&self, py: Python, column: &Upload, options: &CallOptions) -> PyResult<Call> {
        self.start_action(py, Action::Supply(column.0.request.clone().into()), options)
    }

    fn write(
        &self,
        fields: &Bound<PyAny>,
        ids: &Bound<PyAny>,
        rows: &Bound<PyAny>,
        dtype: &str,
        width: usize,
    ) -> PyResult<Call> {
        let dtype = dtype
            .parse()
            .map_err(|_| PyValueError::new_err("there is no such dtype"))?;
        let write = TableWrite {
            request: parse(fields)?,
            ids: borrow(ids)?,
            rows: borrow(rows)?,
            dtype,
            width,
        };
        let (client, options) = (
            self.0.get(fields.py())?.clone(),
            client::CallOptions::default(),
        );
        Ok(Call::on_demand(options.progress.clone(), async move {
            client.write(&write, &options).await.map(json_output)
        }))
    }
}
