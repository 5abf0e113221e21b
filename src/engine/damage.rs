//! Withholds whatever was read from a store whose files have changed.

use std::sync::Arc;

use super::{Catalog, RequestError};
use crate::Graph;
use crate::metrics::Unavailable;
use crate::pipeline::PipelineError;

/// To be awaited after the reading, and before what was read counts as sent.
pub async fn require_whole(graph: &Arc<Graph>) -> Result<(), RequestError> {
    if graph.is_unchanged() {
        return Ok(());
    }
    let graph = graph.clone();
    let checking = tokio::task::spawn_blocking(move || graph.check_unchanged());
    let checked = checking.await.map_err(|_| PipelineError::Panicked)?;
    checked.map_err(|damage| Unavailable::Damaged(damage.to_string().into()).into())
}

impl Catalog {
    pub async fn require_whole(&self) -> Result<(), RequestError> {
        for graph in self.0.values().flat_map(|versions| versions.held()) {
            require_whole(&graph).await?;
        }
        Ok(())
    }
}
