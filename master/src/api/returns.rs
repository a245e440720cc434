//! Reads the returns of one job, for a front that cannot reach the job cache.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use saltern_common::event::TRIMMED;
use saltern_common::fold::{Fold, Group, GroupOutcome, Groups};
use saltern_common::returns::has_succeeded;
use saltern_common::{Jid, MinionId, Value, lock};
use saltern_config::Config;
use saltern_protocol::{JobFilter, JobSummary};
use saltern_store::{JobCache, disk};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Api;
use super::handlers::{Folds, Handlers, Result, run_blocking};
use crate::shared::CommandError;

const USUAL_LIMIT: usize = 20;
const MAX_LIMIT: usize = 1000;
/// The returns of one answer may take this much on the disk. The rest are trimmed.
const MAX_BYTES: u64 = 8 << 20;
/// One request folds returns for this long, and the next goes on from there.
const FOLD_TIME: Duration = Duration::from_millis(500);
const MAX_FOLDS: usize = 8;
const MAX_GROUPS: usize = 100;
const MAX_NAMED: usize = 50;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ReturnsFilter {
    /// Gives only this minion's return.
    minion: Option<String>,
    /// The returns are in the order of `failed`, and then of `succeeded`.
    offset: Option<usize>,
    pub(crate) limit: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct JobDetails {
    #[serde(flatten)]
    pub(crate) summary: JobSummary,
    /// One page of returns, each with `return`, `retcode` and `success`.
    pub(crate) returns: BTreeMap<String, serde_json::Value>,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct FoldedJob {
    /// The minions by their results, the failed first.
    results: Vec<ResultGroup>,
    /// The minions by the causes of their failures.
    failures: Vec<ResultGroup>,
    /// How many groups there are beyond these.
    omitted: usize,
    /// How many returns have yet to be read. Ask again to go on.
    unread: usize,
}

#[derive(Serialize, JsonSchema)]
struct ResultGroup {
    label: String,
    outcome: GroupOutcome,
    count: usize,
    /// The first 50.
    minions: Vec<String>,
}

impl Api {
    pub(crate) async fn show_job(&self, jid: Jid, filter: ReturnsFilter) -> Result<JobDetails> {
        self.on_hub(async move |handlers| {
            let summary = handlers.summary_of(&jid).await?;
            let running = handlers.live.running();
            let read = move || read_page(running.config(), &jid, summary, &filter);
            run_blocking(&handlers.threads.readers, read).await
        })
        .await
    }

    pub(crate) async fn fold_job(&self, jid: Jid) -> Result<FoldedJob> {
        self.on_hub(async move |handlers| {
            let summary = handlers.summary_of(&jid).await?;
            let running = handlers.live.running();
            let folds = Arc::clone(&handlers.folds);
            let fold = move || folds.advance(running.config(), jid, &summary);
            run_blocking(&handlers.threads.readers, fold).await
        })
        .await
    }

    /// Returns the login that has started the job through a front, if one has.
    pub(crate) async fn login_behind(&self, jid: Jid) -> Result<Option<String>> {
        self.on_hub(async move |handlers| {
            let running = handlers.live.running();
            let read = move || {
                let request = cache_of(running.config()).request(&jid).ok()?;
                request.field("kwargs").field("saltern").field("login").as_str().map(String::from)
            };
            run_blocking(&handlers.threads.readers, read).await
        })
        .await
    }
}

impl Handlers {
    async fn summary_of(&self, jid: &Jid) -> Result<JobSummary> {
        let filter =
            JobFilter { jid: Some(jid.to_string()), limit: Some(1), ..JobFilter::default() };
        let missing = || {
            CommandError::NotFound(format!("the job cache has no job {jid}; it may have expired"))
        };
        self.list_jobs(filter).await?.jobs.pop().ok_or_else(missing)
    }
}

fn cache_of(config: &Config) -> JobCache {
    JobCache::new(&config.cachedir, config.hash_type)
}

/// Reads a return, if that leaves something of `budget`.
fn read_return(
    cache: &JobCache,
    jid: &Jid,
    summary: &JobSummary,
    id: &str,
    budget: &mut u64,
) -> Option<Value> {
    let path = cache.stored(jid).ok()?.return_path(&MinionId::parse(id).ok()?);
    *budget = budget.checked_sub(path.metadata().ok()?.len())?;
    let stored = disk::read_value(&path).ok()?;
    let is_on_master = ["runner.", "wheel."].iter().any(|kind| summary.function.starts_with(kind));
    Some(if is_on_master { stored.field("return").clone() } else { stored })
}

fn read_page(
    config: &Config,
    jid: &Jid,
    summary: JobSummary,
    filter: &ReturnsFilter,
) -> JobDetails {
    let cache = cache_of(config);
    let all = summary.failed.iter().chain(&summary.succeeded);
    let wanted = all.filter(|id| filter.minion.as_ref().is_none_or(|minion| minion == *id));
    let limit = filter.limit.unwrap_or(USUAL_LIMIT).min(MAX_LIMIT);
    let mut budget = MAX_BYTES;
    let mut returns = BTreeMap::new();
    for id in wanted.skip(filter.offset.unwrap_or(0)).take(limit) {
        let shown = match read_return(&cache, jid, &summary, id, &mut budget) {
            Some(Value::Map(load)) => load.pick(&["return", "retcode", "success"]).to_json(),
            _ => serde_json::json!({ "return": TRIMMED }),
        };
        returns.insert(id.clone(), shown);
    }
    JobDetails { summary, returns }
}

impl Folds {
    fn advance(&self, config: &Config, jid: Jid, summary: &JobSummary) -> FoldedJob {
        let mut all = lock(&self.0);
        let known = all.iter().position(|(other, ..)| *other == jid).and_then(|at| all.remove(at));
        let (jid, mut seen, mut fold) = known.unwrap_or((jid, BTreeSet::new(), Fold::default()));
        let cache = cache_of(config);
        let began = Instant::now();
        let mut unread = 0;
        for id in summary.failed.iter().chain(&summary.succeeded) {
            if seen.contains(id) {
                continue;
            }
            if began.elapsed() >= FOLD_TIME {
                unread += 1;
                continue;
            }
            let mut budget = MAX_BYTES;
            match read_return(&cache, &jid, summary, id, &mut budget) {
                Some(load) => fold.add(id, has_succeeded(&load), load.field("return")),
                None => fold.add(id, summary.failed.binary_search(id).is_err(), &TRIMMED.into()),
            };
            seen.insert(id.clone());
        }

        let (results, omitted_results) = describe(&fold.results);
        let (failures, omitted_failures) = describe(&fold.failures);
        all.truncate(MAX_FOLDS - 1);
        all.push_front((jid, seen, fold));
        FoldedJob { results, failures, omitted: omitted_results + omitted_failures, unread }
    }
}

/// Returns the first groups, and how many are left out.
fn describe(groups: &Groups) -> (Vec<ResultGroup>, usize) {
    let mut groups = groups.sorted();
    let omitted = groups.len().saturating_sub(MAX_GROUPS);
    groups.truncate(MAX_GROUPS);
    groups.sort_by_key(|group| group.outcome);
    let describe = |Group { label, outcome, minions }: &Group| ResultGroup {
        label: label.clone(),
        outcome: *outcome,
        count: minions.len(),
        minions: minions.iter().take(MAX_NAMED).cloned().collect(),
    };
    (groups.into_iter().map(describe).collect(), omitted)
}
