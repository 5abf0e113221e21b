//! Runs the tasks of one assignment, once the replay of the plan has come to their stage.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::orders::{self, Assignment, Orders};
use super::{Report, Work};
use crate::{BuildError, Result};

pub struct Worker {
    pub orders: Orders,
    path: PathBuf,
    pub(super) assignment: Assignment,
    pub(super) report: OnceLock<Report>,
}

impl Worker {
    pub fn new(assignment: &Path) -> Result<Self> {
        Ok(Self {
            orders: Orders::of_assignment(assignment),
            path: assignment.to_owned(),
            assignment: orders::read(assignment)?,
            report: OnceLock::new(),
        })
    }

    /// `attempt` runs a task, and returns what it consumed. Always ends the replay with an error.
    pub(super) fn run(
        &self,
        work: &Work,
        stage_tasks: usize,
        attempt: impl Fn(usize) -> Result<Vec<PathBuf>>,
    ) -> BuildError {
        if stage_tasks != self.assignment.stage_tasks {
            return BuildError::OtherBuild;
        }
        let report = match self.run_tasks(work, attempt) {
            Ok(()) => Report::Done,
            Err(error) if error.may_pass([&work.scratch, &work.drafts]) => return error,
            Err(error) => Report::Failed(error.to_string()),
        };
        _ = self.report.set(report);
        BuildError::Abandoned
    }

    fn run_tasks(
        &self,
        work: &Work,
        attempt: impl Fn(usize) -> Result<Vec<PathBuf>>,
    ) -> Result<()> {
        let mut consumed = Vec::new();
        for &task in &self.assignment.tasks {
            if !work.is_committed(self.assignment.stage, task) {
                consumed.extend(attempt(task)?);
            }
        }
        // This fails if the assignment is gone. Its tasks may then be on a new one, and need the files.
        work.disk.hand_in(&self.path)?;
        (consumed.iter().take_while(|_| self.orders.stand()))
            .try_for_each(|file| work.disk.remove(file))
    }
}
