//! `saltern stop`.

use std::path::Path;

use anyhow::Result;
use saltern_client::control::Control;
use saltern_protocol::Command;

use crate::arguments::LeaveArgs;
use crate::output::Output;

pub(super) fn run(dir: &Path, leave: &LeaveArgs, output: &Output) -> Result<bool> {
    let mut control = Control::connect(dir)?;
    let answer: serde_json::Value = control.ask(&Command::Stop { notice: leave.notice() })?;
    control.wait_for_end()?;
    output.line("stopped");
    output.document(&answer);
    Ok(true)
}
