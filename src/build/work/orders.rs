//! The files by which a driver hands tasks to workers on other machines.
//!
//! An **assignment** lists some tasks of one stage, and is also the permission to run them. Several
//! attempts may hold one assignment, as when a machine that was given up for dead is still running.
//! That is safe by two rules:
//!
//! - Nothing that a task reads is deleted before its assignment is.
//! - An attempt opens a file, then checks that its assignment stands, and only then writes.
//!
//! So whatever it writes, however late, follows from whole inputs and goes to a file of its own
//! build: the very bytes that belong there.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use hopfeed_store::unique_name;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Disk, Folder};
use crate::{BuildError, Result};

/// Says what is being built.
const BRIEF: &str = "brief.json";

#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub stage: usize,
    /// How many tasks the stage has, as a check on the worker's plan.
    pub stage_tasks: usize,
    pub tasks: Vec<usize>,
}

/// A folder for each run of a driver, so that no assignment's name is ever used again.
#[derive(Clone)]
pub struct Orders(PathBuf);

impl Orders {
    pub fn begin(folder: &Folder, brief: &impl Serialize) -> Result<Self> {
        let orders = Self(folder.orders().join(unique_name()));
        folder.disk.create_folder(&orders.0)?;
        write(&folder.disk, &orders.0.join(BRIEF), brief)?;
        Ok(orders)
    }

    pub fn of_assignment(assignment: &Path) -> Self {
        Self(assignment.with_file_name(""))
    }

    /// False once the build has ended, or another run has taken it over.
    pub fn stand(&self) -> bool {
        stands(&self.0.join(BRIEF)).unwrap_or(false)
    }

    pub fn brief<Brief: DeserializeOwned>(&self) -> Result<Brief> {
        read(&self.0.join(BRIEF))
    }

    pub(super) fn assignment(&self, stage: usize, group: usize) -> PathBuf {
        self.0.join(format!("assignment{stage}-{group}.json"))
    }

    pub(super) fn note(&self, index: usize) -> PathBuf {
        self.0.join(format!("note{index}.json"))
    }
}

/// NFS answers a `stat` from its cache, but asks the server at each `open`.
pub fn stands(path: &Path) -> io::Result<bool> {
    match File::open(path) {
        Ok(_) => Ok(true),
        Err(cause) => match cause.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle => Ok(false),
            _ => Err(cause),
        },
    }
}

/// Opening a folder makes NFS forget which names it has missed there.
pub fn refresh(folder: &Path) -> Result<()> {
    (File::open(folder).map(drop)).map_err(BuildError::reading(folder))
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let json = fs::read(path).map_err(BuildError::reading(path))?;
    serde_json::from_slice(&json).map_err(|_| BuildError::ScratchLost)
}

pub fn write(disk: &Disk, path: &Path, value: &impl Serialize) -> Result<()> {
    // A path that is not UTF-8 is all that JSON cannot hold.
    let json = serde_json::to_vec(value).map_err(|cause| BuildError::invalid(cause.to_string()))?;
    disk.replace(path, &json)
}
