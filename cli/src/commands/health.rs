//! `saltern health`.

use std::path::Path;

use anyhow::Result;
use saltern_client::control::Control;
use saltern_protocol::{Command, Health};

use crate::output::{BAD, GOOD, Output, paint, plain};

pub(super) fn run(dir: &Path, output: &Output) -> Result<bool> {
    let health: Health = Control::connect(dir)?.ask(&Command::Health {})?;
    if health.ok {
        output.line(paint(GOOD, "ok"));
    }
    for problem in &health.problems {
        output.line(format!("{} {}", paint(BAD, "problem:"), plain(problem)));
    }
    output.document(&health);
    Ok(health.ok)
}
