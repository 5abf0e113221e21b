//! One attempt at one replica, which is given what the request needs and the replica lacks.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use hopfeed_proto::{Action, Field, MAX_REQUEST_BYTES, Reason, Request};
use tokio::time::timeout;

use crate::owners::Groups;
use crate::preparing::IndexSet;
use crate::remote::Forms;
use crate::replicas::{Backend, Replica};
use crate::sink::BufferSink;
use crate::{
    Batch, CallOptions, Endpoint, Error, Kind, LentBuffers, Route, TableWrite, Upload, embedded,
};

/// Beside one for each uploaded column.
const MOST_REUPLOADS: usize = 2;
/// The call that is sending the columns may be one that nobody awaits, and so has no deadline.
const MOST_WAIT_FOR_OTHER: Duration = Duration::from_secs(2);
/// The rest of a request is for its JSON and its seeds.
const MOST_UPLOADED_BYTES: usize = MAX_REQUEST_BYTES / 4 * 3;

pub(crate) struct Attempt<'a> {
    pub replica: &'a Replica,
    pub options: &'a CallOptions,
    /// The call's name in the server's log.
    pub id: &'a str,
    pub indexes: Option<IndexSet>,
}

/// A kind of call.
pub(crate) trait Work: Sync {
    type Output: Send;

    /// The request, if it is of a kind that may need indexes.
    fn request(&self) -> Option<&Request>;

    fn run(&self, attempt: Attempt) -> impl Future<Output = Result<Self::Output, Error>> + Send;
}

pub(crate) struct Get<'a> {
    pub request: &'a Request,
    pub route: &'a Arc<Route>,
    pub lent: Arc<LentBuffers>,
    pub groups: &'a Groups,
}

pub(crate) struct Act<'a>(pub &'a Action);

/// With the time of its first attempt.
pub(crate) struct Put<'a>(pub &'a TableWrite, pub Instant);

impl Work for Get<'_> {
    type Output = Batch;

    fn request(&self) -> Option<&Request> {
        Some(self.request)
    }

    async fn run(&self, attempt: Attempt<'_>) -> Result<Batch, Error> {
        // The call itself would build the indexes too, but under the deadline of a batch.
        if (attempt.indexes).is_some_and(|indexes| !attempt.replica.has_prepared(indexes)) {
            attempt.prepare(self.request).await?;
        }
        let progress = &attempt.options.progress;
        let get = |request| async {
            progress.is_preparing.store(false, Relaxed);
            match attempt.replica.backend()? {
                Backend::Remote(endpoint) => self.ask_server(&attempt, &endpoint, request).await,
                Backend::Embedded(engine) => {
                    let destination = (self.route.clone(), self.lent.clone());
                    embedded::get(&engine, request, destination, progress.clone()).await
                }
            }
        };
        attempt.with_uploads(self.request, get).await
    }
}

impl Get<'_> {
    async fn ask_server(
        &self,
        attempt: &Attempt<'_>,
        endpoint: &Endpoint,
        request: Request,
    ) -> Result<Batch, Error> {
        let group = attempt.replica.state().group.clone();
        let forms = match group.is_none_or(|group| group.is_worth_asking()) {
            true => Forms::Referred,
            false => Forms::Packed,
        };
        let sink = |fields: &[Field], header| {
            BufferSink::new(fields, header, self.route.clone(), self.lent.clone())
        };
        let reply = endpoint.get(request, forms, sink, attempt.id, &attempt.options.progress);
        let batch = (attempt.with_referred_rows(reply.await?, endpoint, self.groups)).await?;
        Ok(Batch {
            is_relayed: batch.is_relayed || forms != Forms::Referred,
            location: Some(endpoint.location.clone()),
            ..batch
        })
    }
}

impl Work for Act<'_> {
    type Output = Bytes;

    fn request(&self) -> Option<&Request> {
        match self.0 {
            Action::Prepare(request) => Some(request),
            _ => None,
        }
    }

    async fn run(&self, attempt: Attempt<'_>) -> Result<Bytes, Error> {
        match self.0 {
            Action::Prepare(request) => attempt.prepare(request).await,
            action => attempt.act(action.clone()).await,
        }
    }
}

impl Work for Put<'_> {
    type Output = Bytes;

    fn request(&self) -> Option<&Request> {
        None
    }

    async fn run(&self, attempt: Attempt<'_>) -> Result<Bytes, Error> {
        let (write, mut request) = (self.0, self.0.request.clone());
        request.age_seconds += self.1.elapsed().as_secs_f64();
        match attempt.replica.backend()? {
            Backend::Remote(endpoint) => {
                endpoint
                    .put(request, write, attempt.id, &attempt.options.progress)
                    .await
            }
            Backend::Embedded(engine) => Ok(embedded::write(&engine, request, write).await?),
        }
    }
}

/// The request with as many of the columns as fit.
fn carrying(request: &Request, uploads: &[&Arc<Upload>]) -> Request {
    let (mut request, mut bytes) = (request.clone(), 0);
    let fitting = uploads.iter().take_while(|upload| {
        bytes += upload.request.values.len();
        bytes <= MOST_UPLOADED_BYTES
    });
    (request.supplies).extend(fitting.map(|upload| upload.request.clone()));
    request
}

impl Attempt<'_> {
    async fn act(&self, action: Action) -> Result<Bytes, Error> {
        match self.replica.backend()? {
            Backend::Remote(endpoint) => {
                endpoint.act(action, self.id, &self.options.progress).await
            }
            Backend::Embedded(engine) => Ok(embedded::act(&engine, action).await?),
        }
    }

    pub async fn prepare(&self, request: &Request) -> Result<Bytes, Error> {
        self.options
            .progress
            .is_preparing
            .store(self.indexes.is_some(), Relaxed);
        let prepare = |request| self.act(Action::Prepare(Box::new(request)));
        let answer = self.with_uploads(request, prepare).await?;
        self.replica.state().prepared.extend(self.indexes);
        Ok(answer)
    }

    /// Sends the columns with the request, since behind a balancer of calls nothing else is sure to
    /// reach the same server.
    async fn with_uploads<T, Sending: Future<Output = Result<T, Error>>>(
        &self,
        request: &Request,
        send: impl Fn(Request) -> Sending,
    ) -> Result<T, Error> {
        let is_lacking = |outcome: &Result<T, Error>| {
            matches!(
                outcome,
                Err(Error {
                    kind: Kind::Refused(Reason::NotSupplied),
                    ..
                })
            )
        };
        let mut uploads = Vec::from_iter(&self.options.uploads);
        let mut unasked = uploads.clone();
        unasked.retain(|upload| self.replica.takes_unasked(&upload.name));
        let mut outcome = send(carrying(request, &unasked)).await;
        if !is_lacking(&outcome) || uploads.is_empty() {
            return outcome;
        }
        // Calls in flight miss a column together, and one of them sends it for all.
        let _alone = match self.replica.uploading.try_lock() {
            Ok(alone) => Some(alone),
            Err(_) => {
                self.options.progress.is_preparing.store(true, Relaxed);
                let alone = timeout(MOST_WAIT_FOR_OTHER, self.replica.uploading.lock()).await;
                outcome = send(request.clone()).await;
                alone.ok()
            }
        };
        for _ in 0..uploads.len() + MOST_REUPLOADS {
            let Some(lack) = outcome.as_ref().err().filter(|_| is_lacking(&outcome)) else {
                return outcome;
            };
            uploads.sort_by_key(|upload| upload.name != lack.subject);
            self.replica.note_lack(&lack.subject);
            outcome = send(carrying(request, &uploads)).await;
        }
        match is_lacking(&outcome) {
            false => outcome,
            true => Err(Error::new(
                Kind::Refused(Reason::OverLimit),
                "the server keeps dropping the columns that this loader sends; give it more \
                 --index-memory, or store them with `hopfeed add`",
            )),
        }
    }
}
