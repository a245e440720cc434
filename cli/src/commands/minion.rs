use std::path::Path;

use anyhow::Result;

use super::run;
use crate::arguments::{Run, TargetKind};
use crate::output::Output;

pub(super) fn reload(
    dir: &Path,
    kind: TargetKind,
    target: String,
    output: &Output,
) -> Result<bool> {
    let job = Run {
        kind,
        target,
        function: "saltern.reload".into(),
        arguments: Vec::new(),
        timeout: None,
        queue: None,
    };
    run::run(dir, &job, output)
}
