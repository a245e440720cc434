//! `saltern minion reload`, which is a job that runs a function of saltern's minion extension.

use std::path::Path;

use anyhow::Result;

use super::run;
use crate::arguments::{RunArgs, TargetKind};
use crate::output::Output;

pub(super) fn reload(
    dir: &Path,
    kind: TargetKind,
    target: String,
    output: &Output,
) -> Result<bool> {
    let args = RunArgs { kind, target, function: "saltern.reload".into(), ..RunArgs::default() };
    run::run(dir, &args, output)
}
