//! A worker's part in a build: it replays the driver's plan up to its assignment, and runs that.
//!
//! The driver leaves notes of all that it learnt from files. So a replay lists no folder, opens no
//! input, and reads one small file for each stage.

use std::path::Path;

use hopfeed_bucket::ObjectUrl;
use hopfeed_store::digest::checksum;
use serde::{Deserialize, Serialize};

use super::input::{self, Part};
use super::plan::{Draft, Goal, Plan};
use super::remote::parse_spec;
use super::spec::Spec;
use super::work::{Disk, Fault, Orders, Paths, Report, Resources, Role, Work, Worker, stands};
use super::{BuildError, Result, read_spec, stages};

/// What a worker needs besides the spec.
#[derive(Serialize, Deserialize)]
pub(super) struct Brief {
    pub digest: String,
    pub spec_text: Option<String>,
    pub paths: Paths,
    pub partitions: usize,
    pub resources: Resources,
    pub parts: Vec<Vec<Part>>,
}

/// Is the same only where the same program has read the same spec.
pub(super) fn digest(spec: &Spec) -> String {
    checksum(format!("{} {spec:?}", env!("CARGO_PKG_VERSION")).as_bytes())
}

/// [`read_spec`] for a worker, which sends no request to a bucket and so needs no credentials.
pub fn read_assigned_spec(path: &Path, assignment: &Path) -> Result<Spec> {
    if !ObjectUrl::is_url(path) {
        return read_spec(path);
    }
    let brief: Brief = standing_orders(assignment)?.brief()?;
    parse_spec(path, brief.spec_text.ok_or(BuildError::OtherBuild)?)
}

fn standing_orders(assignment: &Path) -> Result<Orders> {
    let orders = Orders::of_assignment(assignment);
    match orders.stand() {
        true => Ok(orders),
        false => Err(BuildError::NoOrders {
            assignment: assignment.to_owned(),
        }),
    }
}

/// Runs the tasks of an assignment from a [`Round`](super::Round). An error is about this machine or
/// this attempt, so the assignment is worth another. `fault` is for tests.
pub fn run_assignment(spec: &Spec, assignment: &Path, fault: Option<Fault>) -> Result<Report> {
    let orders = standing_orders(assignment)?;
    let outcome = replay(spec, assignment, &orders, fault);
    match stands(assignment).map_err(BuildError::reading(assignment))? {
        true => outcome,
        // Another attempt has finished, so what this one met after that means nothing.
        false => Ok(Report::Done),
    }
}

fn replay(spec: &Spec, assignment: &Path, orders: &Orders, fault: Option<Fault>) -> Result<Report> {
    let brief: Brief = orders.brief()?;
    if brief.digest != digest(spec) {
        return Err(BuildError::OtherBuild);
    }
    brief.paths.refresh()?;
    let (disk, role) = (
        Disk::shared(fault, Some(assignment)),
        Role::Worker(Worker::new(assignment)?),
    );
    let mut work = Work::new(brief.paths, disk, brief.resources, role);
    let replay = || {
        let draft = Draft::with_parts(spec, Goal::Build, brief.parts)?;
        let tables = input::infer_schemas(&mut work, &draft.requests, &draft.parts)?;
        let plan = Plan::new(spec, &draft, tables, work.budget, brief.partitions)?;
        stages::build_graph(&work, &plan, brief.partitions, false)
    };
    let stop = replay().err().unwrap_or(BuildError::OtherBuild);
    work.into_report().ok_or(stop)
}
