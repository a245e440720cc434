//! What an operator asks of rollouts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use saltern_common::{Map, MinionId, Value, python};
use saltern_config::services::{JOB_PREFIX, Policy, check_health};
use saltern_config::settings::Setting;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::machine::{Report, Rollout};
use super::messages::read_report;
use super::status::unknown;
use super::{Job, Rollouts, draw};
use crate::control::protocol::{RolloutJob, RolloutList, RolloutStatus};

const SURVEY_DEADLINE: Duration = Duration::from_secs(10);
const PREVIEW_DEADLINE: Duration = Duration::from_secs(120);
const PREVIEWS_AT_ONCE: usize = 32;
const JOBS_KEPT: usize = 20;

/// A dry run that is under way.
pub(super) struct Preview {
    pub(super) service: String,
    /// Those that have been asked, and have yet to answer.
    pub(super) asked: BTreeSet<MinionId>,
    pub(super) answers: mpsc::UnboundedSender<(MinionId, Value)>,
}

impl Rollouts {
    pub(crate) async fn list(&self) -> Result<RolloutList> {
        let has_looked = self.look_at_sources().await;
        let running = self.shared.running();
        let services = running.config().saltern.services.0.iter();
        let mut names: BTreeSet<_> = services.map(|service| service.name.clone()).collect();
        names.extend(self.state.borrow().rollouts.keys().cloned());
        let rollouts = names.iter().map(|name| self.describe_after_look(name, has_looked));
        Ok(RolloutList { rollouts: rollouts.collect::<Result<_>>()? })
    }

    pub(crate) async fn status(&self, name: &str) -> Result<RolloutStatus> {
        let has_looked = is_job(name) || self.look_at_sources().await;
        self.describe_after_look(name, has_looked)
    }

    /// It waits for no worker, since every moment counts.
    pub(crate) async fn pause(&self, name: &str) -> Result<RolloutStatus> {
        self.change(name, Rollout::pause).await
    }

    /// It also goes on without the roots that have gone.
    pub(crate) async fn resume(&self, name: &str) -> Result<RolloutStatus> {
        let resume = |rollout: &mut Rollout| {
            rollout.roots.clear();
            rollout.resume();
        };
        self.change(name, resume).await?;
        self.status(name).await
    }

    /// It looks first, so that an edit which was made before it does not count as a newer change.
    pub(crate) async fn abort(&self, name: &str) -> Result<RolloutStatus> {
        self.status(name).await?;
        self.change(name, Rollout::abort).await
    }

    /// Checks every member now, apart from the rollout itself, and lists them in the order of their turns.
    pub(crate) async fn preview(&self, name: &str) -> Result<RolloutStatus> {
        let mut status = self.status(name).await?;
        ensure!(!is_job(name), "only a service has a dry run");
        let takes_part = |id: &MinionId| {
            let state = self.state.borrow();
            let member = state.rollouts.get(name).and_then(|rollout| rollout.members.get(id));
            member.is_some_and(|member| member.is_targeted()) && self.members.is_up(id)
        };
        let ids = status.members.iter().map(|member| member.id.clone()).filter(takes_part);
        let heard = self.gather_checks(name, ids.collect()).await;

        for member in &mut status.members {
            let answer = heard.get(&member.id).unwrap_or(&Value::Nil);
            let (state, reason) = match read_report(answer, false).filter(|_| !answer.is_nil()) {
                Some(Report::Current { .. }) => ("current", String::new()),
                Some(Report::Owed { reason, .. }) => ("owed", reason),
                Some(Report::Broken(reason)) => ("broken", reason),
                _ => ("skipped", "it is away, or does not answer".into()),
            };
            let diffs = answer.field("diffs").as_map().into_iter().flat_map(|diffs| diffs.iter());
            (member.state, member.reason) = (state.into(), reason);
            member.diffs =
                diffs.map(|(path, diff)| (python::str(path), python::str(diff))).collect();
        }
        (status.state, status.reason) = ("preview".into(), String::new());
        Ok(status)
    }

    pub(crate) async fn run(&self, job: RolloutJob) -> Result<RolloutStatus> {
        let policy = Policy::parse(&Value::from_json(&job.update))
            .map_err(|invalid| invalid.inside("update"))?;
        let health = Value::from_json(&job.health);
        check_health(&health)?;
        let health = Value::from(Map::parse(&health)?).to_json();
        let is_barred =
            self.shared.running().config().publisher_acl_blacklist.has_function(&job.function);
        ensure!(!is_barred, "`publisher_acl_blacklist` does not allow {}", job.function);
        let ids = self
            .members
            .select([(job.selection.kind.as_str(), (&job.selection.target).into())])
            .await?
            .concat();
        ensure!(!ids.is_empty(), "no accepted minion matches the target");
        let groups = self.members.groups().await?;
        self.groups.replace(groups);
        let definition =
            json!({ "job": { "fun": job.function, "arg": job.arguments }, "health": health });
        let name = self
            .add_job(Job { definition, policy, returns: BTreeMap::new(), is_over: false }, &ids)?;
        // Whoever is told of a failure will try again, so the job must not also run later.
        if let Err(error) = self.save().await {
            self.state.borrow_mut().remove_job(&name);
            return Err(error.context("the job cannot be stored, and will not run"));
        }
        self.stirred.notify_one();
        self.describe(&name)
    }

    /// The answers of those that give one in time.
    async fn gather_checks(&self, name: &str, ids: Vec<MinionId>) -> BTreeMap<MinionId, Value> {
        let ticket = draw();
        let (sender, mut answers) = mpsc::unbounded_channel();
        let preview = Preview { service: name.into(), asked: BTreeSet::new(), answers: sender };
        self.previews.borrow_mut().insert(ticket, preview);
        let mut heard = BTreeMap::new();
        let gather = async {
            for (number, id) in ids.iter().enumerate() {
                if number >= PREVIEWS_AT_ONCE {
                    heard.extend(answers.recv().await);
                }
                if let Some(preview) = self.previews.borrow_mut().get_mut(&ticket) {
                    preview.asked.insert(id.clone());
                }
                self.ask(name, id, ticket);
            }
            while heard.len() < ids.len() {
                heard.extend(answers.recv().await);
            }
        };
        let _ = timeout(PREVIEW_DEADLINE, gather).await;
        self.previews.borrow_mut().remove(&ticket);
        heard
    }

    fn add_job(&self, job: Job, ids: &[MinionId]) -> Result<String> {
        let mut state = self.state.borrow_mut();
        if state.jobs.len() >= JOBS_KEPT {
            let over =
                state.jobs.iter().filter(|(_, job)| job.is_over).map(|(name, _)| name.clone());
            let oldest = over
                .min_by_key(|name| (name.len(), name.clone()))
                .with_context(|| format!("{JOBS_KEPT} jobs are being rolled out; abort one"))?;
            state.remove_job(&oldest);
        }
        state.jobs_started += 1;
        let name = format!("{JOB_PREFIX}{}", state.jobs_started);
        state.jobs.insert(name.clone(), job);
        state.rollouts.insert(name.clone(), Rollout::owing(ids));
        Ok(name)
    }

    async fn change(&self, name: &str, change: impl FnOnce(&mut Rollout)) -> Result<RolloutStatus> {
        self.add_if_service(name);
        {
            let mut state = self.state.borrow_mut();
            ensure!(!state.jobs.get(name).is_some_and(|job| job.is_over), "{name} is over");
            change(state.rollouts.get_mut(name).with_context(|| unknown(name))?);
        }
        self.stirred.notify_one();
        self.save().await.context("it holds, but is not stored")?;
        self.describe(name)
    }

    /// So that an answer takes in every edit, reload and fetch that came before its question. False
    /// if no worker had time for it.
    async fn look_at_sources(&self) -> bool {
        let has_looked = timeout(SURVEY_DEADLINE, self.survey()).await.is_ok();
        self.stirred.notify_one();
        has_looked
    }

    fn describe_after_look(&self, name: &str, has_looked: bool) -> Result<RolloutStatus> {
        self.add_if_service(name);
        self.with_rollout(name, Rollout::drop_spent_holds);
        let mut status = self.describe(name)?;
        if status.state == "done" && !has_looked && !is_job(name) {
            status.state = "checking".into();
            status.reason = "no worker has had time to look at its sources".into();
        }
        Ok(status)
    }

    /// A reload may have added a service that no survey has seen yet.
    fn add_if_service(&self, name: &str) {
        if self.shared.running().config().saltern.services.named(name).is_some() {
            self.state.borrow_mut().rollouts.entry(name.into()).or_default();
        }
    }
}

fn is_job(name: &str) -> bool {
    name.starts_with(JOB_PREFIX)
}
