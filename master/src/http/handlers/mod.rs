//! What each route does. A handler is called only for a caller who has the route's role.

pub(super) mod cluster;
pub(super) mod jobs;
pub(super) mod master;
pub(super) mod members;
pub(super) mod rollouts;
pub(super) mod session;

use std::collections::BTreeMap;

use saltern_common::ipc::Notice;
use schemars::JsonSchema;
use serde::Deserialize;

const USUAL_LIMIT: usize = 100;
const MAX_LIMIT: usize = 10_000;
/// The most jobs, or entries of the audit log, in one answer.
const MAX_ENTRIES: usize = 1000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Nothing {}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct DryRun {
    /// Changes nothing, and says what would change.
    #[serde(default)]
    dry_run: bool,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Leave {
    /// The default is ten minutes.
    seconds: Option<f64>,
    reason: Option<String>,
    permanent: bool,
    /// Takes the leave even if it breaks `min_alive`.
    force: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Tags {
    /// An empty value removes its tag.
    tags: BTreeMap<String, String>,
}

impl Leave {
    fn notice(&self) -> Notice {
        Notice { seconds: self.seconds, reason: self.reason.clone(), permanent: self.permanent }
    }
}

fn page<T>(items: Vec<T>, offset: Option<usize>, limit: Option<usize>) -> Vec<T> {
    let limit = limit.unwrap_or(USUAL_LIMIT).min(MAX_LIMIT);
    items.into_iter().skip(offset.unwrap_or(0)).take(limit).collect()
}
