//! What an operator asks of rollouts.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use saltern_common::{Map, MinionId, Value, python};
use saltern_config::services::{JOB_PREFIX, Policy, check_health};
use saltern_config::settings::Setting;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::machine::{Hold, Question, Report, Rollout, World};
use super::member::{Member, Phase};
use super::messages::read_report;
use super::{Job, Rollouts, draw};
use crate::control::protocol::{Presence, RolloutJob, RolloutList, RolloutMember, RolloutStatus};

const PREVIEW_DEADLINE: Duration = Duration::from_secs(120);
const PREVIEWS_AT_ONCE: usize = 32;
const JOBS_KEPT: usize = 20;

impl Rollouts {
    pub(crate) async fn list(&self) -> Result<RolloutList> {
        self.survey_if_new().await?;
        let names: Vec<_> = self.state.borrow().rollouts.keys().cloned().collect();
        Ok(RolloutList {
            rollouts: names.iter().filter_map(|name| self.describe(name).ok()).collect(),
        })
    }

    pub(crate) async fn status(&self, name: &str) -> Result<RolloutStatus> {
        self.survey_if_new().await?;
        self.describe(name)
    }

    pub(crate) async fn pause(&self, name: &str) -> Result<RolloutStatus> {
        self.change(name, Rollout::pause).await
    }

    pub(crate) async fn resume(&self, name: &str) -> Result<RolloutStatus> {
        self.change(name, Rollout::resume).await
    }

    pub(crate) async fn abort(&self, name: &str) -> Result<RolloutStatus> {
        self.change(name, Rollout::abort).await
    }

    /// Checks every member now, apart from the rollout itself, and lists them in the order of their turns.
    pub(crate) async fn preview(&self, name: &str) -> Result<RolloutStatus> {
        let mut status = self.status(name).await?;
        ensure!(!name.starts_with(JOB_PREFIX), "only a service has a dry run");
        let (ticket, (sender, mut answers)) = (draw(), mpsc::unbounded_channel());
        self.previews.borrow_mut().insert(ticket, sender);
        let mut waiting: Vec<_> = status
            .members
            .iter()
            .rev()
            .map(|member| member.id.clone())
            .filter(|id| self.members.is_up(id))
            .collect();
        let (count, mut heard) = (waiting.len(), BTreeMap::new());
        let gather = async {
            while heard.len() < count {
                let open = (count - waiting.len()).saturating_sub(heard.len());
                let next = std::iter::from_fn(|| waiting.pop())
                    .take(PREVIEWS_AT_ONCE.saturating_sub(open));
                next.for_each(|id| self.ask(name, &id, Question::Check { ticket }));
                heard.extend(answers.recv().await);
            }
        };
        let _ = timeout(PREVIEW_DEADLINE, gather).await;
        self.previews.borrow_mut().remove(&ticket);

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
        self.change(&name, |_| {}).await
    }

    fn add_job(&self, job: Job, ids: &[MinionId]) -> Result<String> {
        let mut state = self.state.borrow_mut();
        if state.jobs.len() >= JOBS_KEPT {
            let over =
                state.jobs.iter().filter(|(_, job)| job.is_over).map(|(name, _)| name.clone());
            let oldest = over
                .min_by_key(|name| (name.len(), name.clone()))
                .with_context(|| format!("{JOBS_KEPT} jobs are being rolled out; abort one"))?;
            state.jobs.remove(&oldest);
            state.rollouts.remove(&oldest);
        }
        state.jobs_started += 1;
        let name = format!("{JOB_PREFIX}{}", state.jobs_started);
        state.jobs.insert(name.clone(), job);
        state.rollouts.insert(name.clone(), Rollout::owing(ids));
        Ok(name)
    }

    async fn change(&self, name: &str, change: impl FnOnce(&mut Rollout)) -> Result<RolloutStatus> {
        self.status(name).await?;
        ensure!(
            !self.state.borrow().jobs.get(name).is_some_and(|job| job.is_over),
            "{name} is over"
        );
        self.state.borrow_mut().rollouts.get_mut(name).map(change);
        self.stirred.notify_one();
        self.save().await.context("it holds, but is not stored")?;
        self.describe(name)
    }

    /// So that a command which follows a reload sees what that has added.
    async fn survey_if_new(&self) -> Result<()> {
        let running = self.shared.running();
        let is_new = running.config().saltern.services.0.iter().any(|service| {
            !self
                .sources
                .borrow()
                .get(&service.name)
                .is_some_and(|sources| sources.is_from(&running))
        });
        if is_new { self.survey().await } else { Ok(()) }
    }

    fn describe(&self, name: &str) -> Result<RolloutStatus> {
        let state = self.state.borrow();
        let (rollout, job) = (
            state
                .rollouts
                .get(name)
                .with_context(|| format!("there is no service or job `{name}`"))?,
            state.jobs.get(name),
        );
        self.in_world(name, |world| {
            let describe = |id: &MinionId| {
                let (state, reason) = self.describe_member(id, &rollout.members[id], world);
                let result = job.and_then(|job| job.returns.get(id).cloned());
                RolloutMember {
                    id: id.clone(),
                    state: state.into(),
                    reason,
                    result,
                    diffs: BTreeMap::new(),
                }
            };
            let members: Vec<_> = rollout.in_order().into_iter().map(describe).collect();
            let first = |state: &str| members.iter().find(|member| member.state == state);
            let (state, reason) = match (rollout.hold, rollout.obstacle()) {
                (Some(Hold::Aborted), _) => ("aborted", String::new()),
                (_, Some((id, member))) => ("paused", format!("{id}: {}", member.reason)),
                (Some(Hold::Paused), _) => ("paused", "by an operator".into()),
                _ if job.is_some_and(|job| job.is_over) => ("done", String::new()),
                _ if first("updating").is_some() => ("running", String::new()),
                _ if world.is_unsettled || first("checking").is_some() => {
                    ("checking", String::new())
                }
                _ => match first("owed") {
                    Some(next) => (
                        "running",
                        rollout
                            .objection(&next.id, world)
                            .map(|why| format!("{} waits: {why}", next.id))
                            .unwrap_or_default(),
                    ),
                    None => ("done", String::new()),
                },
            };
            Ok(RolloutStatus {
                service: name.into(),
                rollout: rollout.number,
                state: state.into(),
                reason,
                members,
            })
        })
    }

    fn describe_member(
        &self,
        id: &MinionId,
        member: &Member,
        world: &World<'_>,
    ) -> (&'static str, String) {
        let is_unchecked = world.drift_check.is_some() && member.check.is_pending();
        let presence = self.members.describe(id).status;
        let state = match &member.phase {
            Phase::Turn(turn) if turn.is_overdue => "overdue",
            Phase::Turn(_) => "updating",
            Phase::Failed => "failed",
            Phase::Broken => "broken",
            _ if !(world.is_up)(id) && presence == Presence::Alive => {
                return ("checking", "it has yet to connect".into());
            }
            phase if !(world.is_up)(id) && (is_unchecked || *phase == Phase::Owed) => {
                return (
                    "skipped",
                    format!(
                        "it is {}, and stays owed",
                        if presence == Presence::None { "not known" } else { presence.name() }
                    ),
                );
            }
            _ if is_unchecked => "checking",
            Phase::Owed => "owed",
            Phase::Current => "current",
        };
        (state, member.reason.clone())
    }
}
