//! What an operator asks of rollouts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use saltern_common::{Map, Value};
use saltern_config::services::{JOB_PREFIX, Policy, check_health};
use saltern_config::settings::Setting;
use saltern_config::strategy::Strategy;
use saltern_protocol::RolloutState;
use saltern_protocol::{RolloutHistory, RolloutJob, RolloutList, RolloutStatus};
use serde_json::json;
use tokio::time::timeout;

use super::Rollouts;
use super::machine::{Conditions, Rollout};
use super::state::Job;
use super::status::{Summary, no_such_rollout};
use crate::format::v1::rollouts::JobRequest;

use crate::shared::CommandError;
use crate::sys::turns;

const SCAN_DEADLINE: Duration = Duration::from_secs(10);
const MAX_JOBS: usize = 20;

type Result<T> = std::result::Result<T, CommandError>;

/// Whether an answer takes in every edit, reload and fetch that came before the command.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Freshness {
    Fresh,
    /// No worker had time for a scan.
    Unscanned,
}

impl Rollouts {
    pub(crate) async fn list(&self) -> Result<RolloutList> {
        let freshness = self.scan_for_command().await;
        self.caught_up().await;

        let running = self.live.running();
        let services = running.config().saltern.services.0.iter();
        let mut names: BTreeSet<_> = services.map(|service| service.name.clone()).collect();
        names.extend(self.state.borrow().rollouts.keys().cloned());

        let mut rollouts = Vec::new();
        for name in names {
            // A rollout may be removed while the ones before it are being listed.
            if let Ok(summary) = self.summarize_after_scan(&name, freshness).await {
                rollouts.push(summary.into_status().await);
            }
        }
        Ok(RolloutList { rollouts })
    }

    pub(crate) async fn status(&self, name: &str) -> Result<RolloutStatus> {
        Ok(self.scan_and_summarize(name).await?.into_status().await)
    }

    /// Pauses without a scan, which would wait for a worker while further turns begin.
    pub(crate) async fn pause(&self, name: &str) -> Result<RolloutStatus> {
        self.change_and_save(name, Rollout::pause).await
    }

    /// Resumes, and goes on without any root that has gone.
    pub(crate) async fn resume(&self, name: &str, user: &str) -> Result<RolloutStatus> {
        let resume = |rollout: &mut Rollout| {
            rollout.roots.clear();
            rollout.asked_by = Some(user.into());
            rollout.resume();
        };
        self.change_and_save(name, resume).await?;
        self.status(name).await
    }

    /// Scans first, so that a change which the canaries have not had is never promoted.
    pub(crate) async fn promote(&self, name: &str) -> Result<RolloutStatus> {
        let summary = self.scan_and_summarize(name).await?;
        let promote = |rollout: &mut Rollout, conditions: &Conditions<'_>| {
            let may_promote = summary.state == RolloutState::Paused
                && rollout.awaits_promotion(conditions)
                && !rollout.has_blocker();
            if may_promote {
                rollout.promote();
            }
            may_promote
        };
        if self.with_rollout(name, promote) != Some(true) {
            let state = summary.state.name();
            return Err(CommandError::Refused(format!(
                "{name} is {state}, and does not wait for a promotion; that takes \
                 `auto_promote: false`, and canaries that are healthy"
            )));
        }
        self.change_and_save(name, |_| {}).await
    }

    pub(crate) fn history(&self, name: &str) -> Result<RolloutHistory> {
        self.add_if_service(name);
        self.fire_events();
        let state = self.state.borrow();
        let rollout = state.rollouts.get(name).ok_or_else(|| no_such_rollout(name))?;
        let mut rollouts = rollout.history.0.clone();
        if let Some(job) = state.jobs.get(name) {
            for past in &mut rollouts {
                past.cause = job.call();
                past.user = job.request.as_ref().map(|request| request.user.clone());
            }
        }
        Ok(RolloutHistory { service: name.into(), rollouts })
    }

    /// Scans first, so that an edit from before the abort does not count as a newer change.
    pub(crate) async fn abort(&self, name: &str) -> Result<RolloutStatus> {
        if !is_job(name) {
            self.scan_for_command().await;
        }
        self.change_and_save(name, Rollout::abort).await
    }

    /// Checks every member now, without telling the rollout, and lists them in the order of turns.
    pub(crate) async fn start_dry_run(&self, name: &str) -> Result<RolloutStatus> {
        let summary = self.scan_and_summarize(name).await?;
        if is_job(name) {
            return Err(CommandError::Invalid("only a service has a dry run".into()));
        }
        Ok(self.dry_run(summary).await.into_status().await)
    }

    /// Starts the rollout of a job.
    pub(crate) async fn run_job(&self, request: RolloutJob, user: &str) -> Result<RolloutStatus> {
        let job = parse_job(&request, user)
            .map_err(|error| CommandError::Invalid(format!("{error:#}")))?;
        let function = &request.function;
        let is_barred = self.live.running().config().publisher_acl_blacklist.has_function(function);
        if is_barred {
            let reason = format!("`publisher_acl_blacklist` does not allow {function}");
            return Err(CommandError::Denied(reason));
        }

        let selection = &request.selection;
        let ids = self.workers.select(&selection.kind, (&selection.target).into()).await?;
        if ids.is_empty() {
            return Err(CommandError::NotFound("no accepted minion matches the target".into()));
        }
        self.members.update_groups().await?;

        let rollout = turns::aside_if_large(ids.len(), move || Rollout::for_job(ids)).await;
        if self.peers.as_ref().is_some_and(|peers| peers.agreement.term().is_none()) {
            return Err(CommandError::NotLeader);
        }
        let name = self.add_job(job, rollout)?;
        // An operator who is told of a failure will try again, so the job must not also run later.
        if let Err(error) = self.save().await {
            self.state.borrow_mut().remove(&name);
            if self.peers.is_some() {
                let doubt =
                    format!("the job may have been stored ({error}); see `saltern rollout list`");
                return Err(CommandError::TimedOut(doubt));
            }
            let error = error.context("the job cannot be stored, and will not run");
            return Err(CommandError::NotStored(error));
        }
        self.wake.notify_one();
        let lost_lead =
            |_| CommandError::TimedOut(format!("{name} has begun under another leader"));
        Ok(self.summarize(&name).await.map_err(lost_lead)?.into_status().await)
    }

    /// Returns the new job's name. If there is no room, the oldest finished job is dropped.
    fn add_job(&self, job: Job, rollout: Rollout) -> Result<String> {
        let mut state = self.state.borrow_mut();
        if state.jobs.len() >= MAX_JOBS {
            let finished = state.jobs.keys().filter(|name| state.is_finished_job(name));
            // The names end in a number, so a shorter name is an older one.
            let Some(oldest) = finished.min_by_key(|name| (name.len(), *name)).cloned() else {
                let reason = format!("{MAX_JOBS} jobs are being rolled out; abort one");
                return Err(CommandError::Busy(reason));
            };
            state.remove(&oldest);
        }

        state.jobs_started += 1;
        let name = format!("{JOB_PREFIX}{}", state.jobs_started);
        state.jobs.insert(name.clone(), job);
        state.rollouts.insert(name.clone(), rollout);
        Ok(name)
    }

    async fn change_and_save(
        &self,
        name: &str,
        change: impl FnOnce(&mut Rollout),
    ) -> Result<RolloutStatus> {
        self.add_if_service(name);
        self.caught_up().await;
        {
            let mut state = self.state.borrow_mut();
            if state.is_finished_job(name) {
                return Err(CommandError::Refused(format!("{name} is over")));
            }
            change(state.rollouts.get_mut(name).ok_or_else(|| no_such_rollout(name))?);
        }
        // The step goes into the history, which is saved with it.
        self.fire_events();
        self.wake.notify_one();

        if let Err(error) = self.save().await {
            return Err(error.downcast().unwrap_or_else(CommandError::not_stored));
        }
        Ok(self.summarize(name).await?.into_status().await)
    }

    async fn scan_and_summarize(&self, name: &str) -> Result<Summary> {
        // A job has no sources to scan.
        let freshness = if is_job(name) { Freshness::Fresh } else { self.scan_for_command().await };
        self.summarize_after_scan(name, freshness).await
    }

    async fn scan_for_command(&self) -> Freshness {
        let scanned = timeout(SCAN_DEADLINE, self.scan()).await;
        self.wake.notify_one();
        if scanned.is_ok() { Freshness::Fresh } else { Freshness::Unscanned }
    }

    async fn summarize_after_scan(&self, name: &str, freshness: Freshness) -> Result<Summary> {
        self.add_if_service(name);
        self.caught_up().await;
        self.with_rollout(name, |rollout, _| rollout.drop_spent_holds());

        let mut summary = self.summarize(name).await?;
        let may_miss_an_edit = freshness == Freshness::Unscanned && !is_job(name);
        if summary.state == RolloutState::Done && may_miss_an_edit {
            summary.state = RolloutState::Checking;
            summary.reason = "no worker has had time to look at its sources".into();
        }
        Ok(summary)
    }

    /// Makes a rollout for a service that a reload has added, and that no scan has seen yet.
    fn add_if_service(&self, name: &str) {
        if self.is_service(name) {
            self.state.borrow_mut().rollouts.entry(name.into()).or_default();
        }
    }
}

fn is_job(name: &str) -> bool {
    name.starts_with(JOB_PREFIX)
}

fn parse_job(request: &RolloutJob, user: &str) -> anyhow::Result<Job> {
    let update = Value::from_json(&request.update);
    let policy = Policy::parse(&update).map_err(|invalid| invalid.inside("update"))?;
    let strategy = Strategy::parse(&update).map_err(|invalid| invalid.inside("update"))?;

    let health = Value::from_json(&request.health);
    check_health(&health)?;
    let health = Value::from(Map::parse(&health)?).to_json();

    let definition = json!({
        "job": { "fun": request.function, "arg": request.arguments },
        "health": health,
    });
    Ok(Job {
        definition,
        policy,
        strategy: Some(strategy),
        request: Some(JobRequest {
            user: user.into(),
            time: Timestamp::now(),
            update: request.update.clone(),
        }),
        returns: BTreeMap::new(),
        unsaved_returns: BTreeSet::new(),
        is_over: false,
    })
}
