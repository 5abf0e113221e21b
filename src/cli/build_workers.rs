//! The two modes of `hopfeed build` in which a scheduler such as Ray runs its tasks.
//!
//! With `--delegate`, it prints each stage's round as a line of JSON, and reads a line for each
//! assignment. That line is what the same command printed when it was run with `--assignment`. Either
//! process ends when its standard input does, and so with its parent.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hopfeed_build::spec::Spec;
use hopfeed_build::{self as build, Report, Round, Workers};

use super::Outcome;

#[derive(Debug, clap::Args)]
pub struct Modes {
    /// Leave the tasks to about so many workers, each of which has --memory
    #[arg(long, value_name = "N", hide = true)]
    delegate: Option<NonZeroUsize>,
    /// Run only the tasks of this assignment of a build that delegates
    #[arg(long, value_name = "FILE", hide = true, conflicts_with = "delegate")]
    pub assignment: Option<PathBuf>,
}

impl Modes {
    pub fn workers(&self) -> Option<Workers> {
        self.delegate.map(|count| Workers {
            count,
            dispatch: Arc::new(dispatch),
        })
    }
}

fn dispatch(round: Round) -> Box<dyn Iterator<Item = Report>> {
    if print_line(&round).is_err() {
        return Box::new(std::iter::empty());
    }
    let lines = io::stdin().lines();
    Box::new(lines.map_while(|line| serde_json::from_str(&line.ok()?).ok()))
}

pub fn run_assignment(spec: &Spec, assignment: &Path) -> Outcome {
    std::thread::spawn(|| {
        _ = io::copy(&mut io::stdin(), &mut io::sink());
        // A task may stop anywhere.
        std::process::exit(1);
    });
    print_line(&build::run_assignment(spec, assignment, None)?)
}

fn print_line(message: &impl serde::Serialize) -> Outcome {
    let line = serde_json::to_string(message)?;
    Ok(writeln!(io::stdout(), "{line}")?)
}
