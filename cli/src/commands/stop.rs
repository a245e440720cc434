use std::path::Path;

use anyhow::Result;
use saltern_master::control::protocol::Command;

use crate::arguments::Absence;
use crate::client::control::Control;
use crate::output::Output;

pub(super) fn run(dir: &Path, absence: &Absence, output: &Output) -> Result<bool> {
    let mut control = Control::connect(dir)?;
    let answer: serde_json::Value = control.ask(&Command::Stop { notice: absence.notice() })?;
    control.wait_for_end()?;
    output.line("stopped");
    output.document(&answer);
    Ok(true)
}
