//! What a server and a trainer's own process both ask of the engine.

use std::sync::Arc;

use hopfeed_proto::request::Kind;
use hopfeed_proto::{self as proto, Action, to_json};

use crate::actions::{self, tables};
use crate::index::IndexError;
use crate::pipeline::{Account, Job, Pipeline, PipelineError, ServerState};
use crate::{Catalog, PlannedWrite, RequestError, plan};

/// With up to this many seeds or rows, planning takes less time than a hand-over between threads.
const MOST_INLINE_IDS: usize = 8192;

/// The same for the Arrow of new rows.
const MOST_INLINE_BYTES: usize = 16 << 10;

#[derive(Clone, Debug)]
pub struct Engine {
    pub catalog: Arc<Catalog>,
    pub pipeline: Arc<Pipeline>,
}

/// Whether planning it takes little time once its indexes are there. Links may have to be looked
/// up in the store.
fn is_quick_to_plan(request: &proto::Request) -> bool {
    let ids = match &request.kind {
        Some(Kind::Sample(sample)) => (sample.seeds.as_ref())
            .filter(|seeds| seeds.edge_type.is_none())
            .map(|seeds| {
                seeds.ids.len()
                    + seeds.original_ids.len()
                    + seeds.positions.as_ref().map_or(0, |of| of.values.len())
            }),
        Some(Kind::Read(read)) => Some(read.ids.len()),
        _ => None,
    };
    let new_bytes: usize = request.new_rows.iter().map(|table| table.arrow.len()).sum();
    request.supplies.is_empty()
        && new_bytes <= MOST_INLINE_BYTES
        && ids.is_some_and(|ids| ids <= MOST_INLINE_IDS)
}

impl Engine {
    pub fn new(catalog: Arc<Catalog>, pipeline: Arc<Pipeline>) -> Self {
        (catalog.0.keys()).for_each(|name| pipeline.metrics.add_graph(name));
        Self { catalog, pipeline }
    }

    /// Runs `work` on a thread that may wait. The call keeps its account until the work ends, also
    /// if its client has left by then.
    pub async fn with_state<T: Send + 'static>(
        &self,
        account: &Account,
        work: impl FnOnce(&Catalog, ServerState, &Account) -> Result<T, RequestError> + Send + 'static,
    ) -> Result<T, RequestError> {
        let (catalog, account) = (self.catalog.clone(), account.clone());
        let working = (self.pipeline).with_state(move |state| work(&catalog, state, &account));
        (working.await?).map_err(|error| error.unless_crowded(&self.pipeline.metrics))
    }

    pub async fn plan(
        &self,
        request: proto::Request,
        account: &Account,
    ) -> Result<Job, RequestError> {
        if is_quick_to_plan(&request) && !self.pipeline.settings.has_peers() {
            let state = self.pipeline.state();
            let indexes = &state.indexes.without_waiting();
            match plan::plan_request(&self.catalog, ServerState { indexes, ..state }, &request) {
                Err(RequestError::Pipeline(PipelineError::Index(IndexError::NotReady))) => {}
                planned => return planned,
            }
        }
        let planning = self.with_state(account, move |catalog, state, _| {
            actions::upload_all(catalog, state, &request)?;
            plan::plan_request(catalog, state, &request)
        });
        planning.await
    }

    /// Returns the answer's JSON.
    pub async fn act(&self, action: Action, account: &Account) -> Result<Vec<u8>, RequestError> {
        match action {
            Action::Prepare(request) => self.prepare(*request, account).await,
            // It is answered at once, so that busy workers cannot cost a job its table.
            Action::RenewTable(hold) => tables::renew(self.pipeline.state(), &hold),
            other => {
                let acting = self.with_state(account, move |catalog, state, account| {
                    actions::act(catalog, state, other, account)
                });
                acting.await
            }
        }
    }

    /// Also starts on the request's batch, since only that shows whether it has negatives.
    async fn prepare(
        &self,
        request: proto::Request,
        account: &Account,
    ) -> Result<Vec<u8>, RequestError> {
        let planning = self.with_state(account, move |catalog, state, _| {
            let (_, graph) = &plan::graph_of(catalog, state, &request)?;
            let Some(Kind::Sample(sample)) = &request.kind else {
                return Err(RequestError::invalid("only `sample` can be prepared"));
            };
            actions::upload_all(catalog, state, &request)?;
            let plan = plan::plan_epoch(graph, state, sample)?;
            plan.batch.seeds.prepare()?;
            graph.source.prepare(graph, &plan.batch.config)?;
            Ok((graph.clone(), plan.prepared(graph)?, plan.batch))
        });
        let (graph, prepared, batch) = planning.await?;
        (self.pipeline.try_roots(graph, batch, account)).await?;
        Ok(to_json(&prepared))
    }

    pub async fn write(&self, write: PlannedWrite) -> Result<proto::Written, RequestError> {
        let outdated = self.pipeline.write(write.whole()?).await?;
        Ok(proto::Written {
            is_repeat: outdated.is_none(),
            num_outdated: outdated.unwrap_or(0),
        })
    }
}
