//! `saltern upgrade`.

use std::path::Path;

use anyhow::Result;
use saltern_client::control::Control;
use saltern_protocol::{Command, UpgradeReport};

use crate::output::{BAD, GOOD, Output, indented, paint};

pub(super) fn run(dir: &Path, output: &Output) -> Result<bool> {
    let report: UpgradeReport = Control::connect(dir)?.ask(&Command::Upgrade {})?;
    let UpgradeReport { result, release, connections, pause_ms, .. } = &report;
    let summary = match &report.reason {
        None => format!(
            "{}: saltern {release} took over {connections} connections in {pause_ms:.0} ms",
            paint(GOOD, result)
        ),
        Some(reason) => format!(
            "{}: saltern {release} serves on\n{}",
            paint(BAD, result.replace('_', " ")),
            indented(&reason.into())
        ),
    };
    output.line(summary);
    output.document(&report);
    Ok(report.reason.is_none())
}
