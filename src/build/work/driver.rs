//! Hands the open tasks of a stage to workers, in groups, and waits for them.

use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::orders::{self, Assignment, Orders};
use super::{SMALLEST_HELD_MEMORY, Stage, Work};
use crate::{BuildError, Result};

/// More groups than workers even out their lengths, and each more costs a replay of the plan.
const GROUPS_FOR_WORKER: u64 = 4;
/// A group is worth a process with a row for so many bytes of its memory: 65,536 for a gigabyte.
const BYTES_FOR_ROW: u64 = 1 << 14;

/// The assignments of a stage. Each is to be run at least once, in any order, and may be run again.
#[derive(Debug, Serialize)]
pub struct Round {
    pub title: &'static str,
    /// The bytes that a worker's process needs for one assignment.
    pub memory: u64,
    pub assignments: Vec<PathBuf>,
}

/// What came of an assignment.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Report {
    Done,
    /// The build cannot succeed, on any machine.
    Failed(String),
}

/// Has a round run, and gives the reports in the order of its assignments. To end them early
/// interrupts the build.
pub type Dispatch = Arc<dyn Fn(Round) -> Box<dyn Iterator<Item = Report>> + Send + Sync>;

pub struct Driver {
    pub orders: Orders,
    pub workers: usize,
    pub dispatch: Dispatch,
}

impl Driver {
    /// `open` has the index and the size of each task to run.
    pub(super) fn run(&self, work: &Work, stage: &Stage, open: &[(usize, u64)]) -> Result<()> {
        let least = work.budget.share / BYTES_FOR_ROW;
        let groups = group_tasks(open, GROUPS_FOR_WORKER * self.workers as u64, least);
        let mut assignments = Vec::new();
        for (index, group) in groups.iter().enumerate() {
            let assignment = Assignment {
                stage: stage.number,
                stage_tasks: stage.tasks,
                tasks: group.iter().map(|(task, _)| *task).collect(),
            };
            assignments.push(self.orders.assignment(stage.number, index));
            orders::write(&work.disk, &assignments[index], &assignment)?;
        }
        let mut reports = (self.dispatch)(Round {
            title: stage.title,
            memory: work.budget.share + SMALLEST_HELD_MEMORY,
            assignments: assignments.clone(),
        });
        // In order, so that the earliest failure is the one reported, as without workers.
        for (group, assignment) in groups.iter().zip(&assignments) {
            match reports.next().ok_or(BuildError::Interrupted)? {
                Report::Done => work.disk.remove(assignment)?,
                Report::Failed(problem) => return Err(BuildError::Invalid { problem }),
            }
            (stage.progress).advance(group.iter().map(|(_, size)| size).sum());
        }
        orders::refresh(&work.scratch)?;
        orders::refresh(&work.drafts)?;
        match (open.iter()).all(|(task, _)| work.is_committed(stage.number, *task)) {
            true => Ok(()),
            false => Err(BuildError::Interrupted),
        }
    }
}

/// Cuts tasks into at most `most` runs, each but the last of the size `least` or more.
pub fn group_tasks(tasks: &[(usize, u64)], most: u64, least: u64) -> Vec<&[(usize, u64)]> {
    // One is added to each size, since a task without rows takes time too.
    let total: u64 = tasks.iter().map(|(_, size)| size + 1).sum();
    let (share, mut done) = (total.div_ceil(most).max(least), 0);
    let (mut groups, mut start, mut size) = (Vec::new(), 0, 0);
    for (index, (_, own)) in tasks.iter().enumerate() {
        let crosses_a_share = (done + own + 1) / share > done / share;
        (done, size) = (done + own + 1, size + own + 1);
        if crosses_a_share && size >= least || index + 1 == tasks.len() {
            groups.push(&tasks[start..=index]);
            (start, size) = (index + 1, 0);
        }
    }
    groups
}
