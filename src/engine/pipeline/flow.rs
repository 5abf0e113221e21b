//! Tells the work of one loader from that of another, without the loaders' help.

use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::mem::discriminant;

use super::{Account, Job, Selection};

/// The requests of one client that have the same options, and so take about equally long.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Flow(u64);

impl Flow {
    /// For work that is like no other.
    pub fn single() -> Self {
        Self(RandomState::new().hash_one(()))
    }

    pub fn of(job: &Job, account: &Account) -> Self {
        let mut hasher = DefaultHasher::new();
        (
            account.client(),
            &job.graph_name,
            discriminant(&job.selection),
        )
            .hash(&mut hasher);
        (job.outputs.len(), job.least_bytes().checked_ilog2()).hash(&mut hasher);
        if let Selection::Batch(batch) = &job.selection {
            let config = &batch.config;
            (discriminant(&config.method), discriminant(&config.layout)).hash(&mut hasher);
            discriminant(&config.scope).hash(&mut hasher);
            for of in &config.edge_types {
                (of.weights.is_some(), of.held_out.is_some()).hash(&mut hasher);
                (of.fanouts.iter()).for_each(|fanout| fanout.count(u64::MAX).hash(&mut hasher));
            }
        }
        Self(hasher.finish())
    }
}
