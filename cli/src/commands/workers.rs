//! `saltern workers restart`.

use std::path::Path;

use anyhow::Result;
use saltern_client::control::Control;
use saltern_protocol::{Command, WorkerState, WorkerStatus, Workers};

use crate::output::Output;

pub(super) fn restart(dir: &Path, output: &Output) -> Result<bool> {
    let answer: Workers = Control::connect(dir)?.ask(&Command::WorkersRestart {})?;
    output.line(format!("The workers are now {}", describe(&answer.workers)));
    output.document(&answer);
    Ok(true)
}

pub(super) fn describe(workers: &[WorkerStatus]) -> String {
    workers.iter().map(describe_one).collect::<Vec<_>>().join(", ")
}

fn describe_one(worker: &WorkerStatus) -> String {
    match worker.state {
        WorkerState::Serving => {
            format!("{} (generation {})", worker.pid, worker.generation.unwrap_or_default())
        }
        WorkerState::Starting => format!("{} (starting)", worker.pid),
        WorkerState::Draining => format!("{} (draining)", worker.pid),
    }
}
