//! A rollout and its members, in the words that an operator reads.

use std::collections::BTreeMap;

use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_protocol::{MemberState, RolloutState};
use saltern_protocol::{Presence, RolloutMember, RolloutStatus};

use super::Rollouts;
use super::machine::{Conditions, Count, Group, Hold, Phase, Progress, Rank, Rollout};
use super::returns::to_json;
use super::sources::Sources;
use super::state::Job;
use crate::format::v1::cluster::messages::Standing;
use crate::shared::CommandError;
use crate::sys::turns::{self, SLICE};

/// A [`RolloutStatus`] whose states are still enums.
pub(super) struct Summary {
    pub(super) name: String,
    number: u64,
    pub(super) state: RolloutState,
    pub(super) reason: String,
    /// The members, in the order of their ids.
    pub(super) members: Vec<MemberSummary>,
    job: Option<String>,
    user: Option<String>,
    started: Option<Timestamp>,
    awaits_promotion: bool,
}

pub(super) struct MemberSummary {
    pub(super) id: MinionId,
    pub(super) state: MemberState,
    pub(super) reason: String,
    rank: Rank,
    group: Group,
    job_return: Option<Bytes>,
    pub(super) diffs: BTreeMap<String, String>,
}

impl Summary {
    /// Unpacking the returns may take long, so that is done on another thread.
    pub(super) async fn into_status(self) -> RolloutStatus {
        turns::aside(move || self.into()).await
    }
}

impl From<Summary> for RolloutStatus {
    fn from(mut summary: Summary) -> Self {
        summary.members.sort_by_cached_key(|member| (member.rank, member.group.clone()));
        let members = summary.members.into_iter().map(|member| RolloutMember {
            id: member.id,
            state: member.state.name().into(),
            reason: member.reason,
            result: member.job_return.as_deref().map(to_json),
            diffs: member.diffs,
            group: if let Group::Named(name) = member.group { Some(name) } else { None },
        });
        Self {
            service: summary.name,
            rollout: summary.number,
            state: summary.state.name().into(),
            reason: summary.reason,
            members: members.collect(),
            job: summary.job,
            user: summary.user,
            started: summary.started,
            awaits_promotion: summary.awaits_promotion,
        }
    }
}

pub(super) fn no_such_rollout(name: &str) -> CommandError {
    CommandError::NotFound(format!("there is no service or job `{name}`"))
}

impl Rollouts {
    /// This asks no worker, and looks at no member.
    pub(crate) async fn standings(&self) -> Vec<Standing> {
        self.caught_up().await;
        let all = self.state.borrow();
        let standing = |(name, rollout): (&String, &Rollout)| {
            let Summary { state, reason, awaits_promotion, .. } =
                self.summary_without_members(name).ok()?;
            let is_meant = rollout.hold.is_some() || awaits_promotion;
            let has_stopped = state == RolloutState::Paused && (rollout.has_blocker() || !is_meant);
            let failures = rollout.tolerated_failures();
            let fault = if has_stopped {
                Some(format!("has stopped: {reason}"))
            } else {
                (failures > 0 && !all.is_finished_job(name))
                    .then(|| format!("has failed on {failures} of its members"))
            };
            Some(Standing { name: name.clone(), state: state.name().into(), fault })
        };
        all.rollouts.iter().filter_map(standing).collect()
    }

    /// The state is that of one moment. The members are listed afterwards, a slice at a time, so
    /// those of a rollout that is `done` have all their results.
    pub(super) async fn summarize(&self, name: &str) -> Result<Summary, CommandError> {
        self.caught_up().await;
        let mut summary = self.summary_without_members(name)?;
        while self.add_members(&mut summary) == SLICE {
            tokio::task::yield_now().await;
        }
        Ok(summary)
    }

    pub(super) fn summary_without_members(&self, name: &str) -> Result<Summary, CommandError> {
        let state = self.state.borrow();
        let rollout = state.rollouts.get(name).ok_or_else(|| no_such_rollout(name))?;
        let job = state.jobs.get(name);
        let (state, reason) = self
            .with_conditions(name, |conditions| self.rollout_state(name, rollout, job, conditions));
        let (user, started) =
            match (job.and_then(|job| job.request.as_ref()), rollout.history.0.last()) {
                (Some(request), _) => (Some(request.user.clone()), Some(request.time)),
                (None, Some(latest)) => (latest.user.clone(), Some(latest.started)),
                (None, None) => (None, None),
            };
        Ok(Summary {
            name: name.into(),
            number: rollout.number,
            state,
            reason,
            members: Vec::new(),
            job: job.map(Job::call),
            user,
            started,
            awaits_promotion: self
                .with_conditions(name, |conditions| rollout.awaits_promotion(conditions)),
        })
    }

    /// Adds the next slice of members, and returns how many there were.
    fn add_members(&self, Summary { name, members, .. }: &mut Summary) -> usize {
        let state = self.state.borrow();
        let Some(rollout) = state.rollouts.get(name) else { return 0 };
        let job = state.jobs.get(name);
        let returns = job.map(|job| &job.returns);
        let is_finished = job.is_some_and(|job| job.is_over) && !rollout.is_aborted();
        let last = members.last().map(|member| member.id.clone());
        let before = members.len();
        self.with_conditions(name, |conditions| {
            for (id, member) in rollout.members.after(last.as_ref()).take(SLICE) {
                // What a job has done or left out does not depend on who is connected now.
                let state = match member.phase {
                    Phase::Current if job.is_some() => MemberState::Current,
                    Phase::Owed if is_finished => MemberState::Skipped,
                    _ => member.state(conditions.see(id), rollout.members.has_checks),
                };
                members.push(MemberSummary {
                    id: id.clone(),
                    state,
                    reason: self.reason_for(state, id, member, is_finished),
                    rank: member.rank(),
                    group: member.group.clone(),
                    job_return: returns.and_then(|returns| returns.get(id).cloned()),
                    diffs: BTreeMap::new(),
                });
            }
        });
        members.len() - before
    }

    /// Returns the state of a rollout, and the reason for it.
    ///
    /// `--watch` ends at `done`, `aborted` and `paused`. So after an edit the state is `checking`,
    /// until the members have said whether the earlier state still holds.
    fn rollout_state(
        &self,
        name: &str,
        rollout: &Rollout,
        job: Option<&Job>,
        conditions: &Conditions<'_>,
    ) -> (RolloutState, String) {
        let scan_error = self.scan_error(name);
        if rollout.is_aborted() {
            let is_in_doubt = scan_error.is_none() && rollout.may_be_superseded();
            let state = if is_in_doubt { RolloutState::Checking } else { RolloutState::Aborted };
            return (state, String::new());
        }
        if let Some((id, member)) = rollout.lasting_blocker() {
            return (RolloutState::Paused, format!("{id}: {}", member.reason));
        }
        if rollout.hold == Some(Hold::Paused) {
            return (RolloutState::Paused, "by an operator".into());
        }
        if job.is_some_and(|job| job.is_over) {
            return (RolloutState::Done, rollout.shortfall());
        }
        if job.is_some_and(|job| job.strategy.is_none()) {
            let reason =
                "this master cannot read its window; install tzdata and run `saltern upgrade`";
            return (RolloutState::Paused, reason.into());
        }
        if let Some(error) = scan_error {
            // A job will go on by itself, so `rollout run` must keep following it.
            let state = if job.is_some() { RolloutState::Running } else { RolloutState::Paused };
            return (state, error);
        }

        if rollout.has_any(Count::ShownUpdating) {
            let reason = match &*self.save_error.borrow() {
                Some(error) => format!("turns wait until they can be stored: {error}"),
                None => String::new(),
            };
            return (RolloutState::Running, reason);
        }

        let is_in_doubt = conditions.is_unsettled
            || rollout.has_any(Count::ShownChecking)
            || rollout.has_blocker()
            || self.sources.borrow().get(name).is_some_and(Sources::has_unscanned_files);
        if is_in_doubt {
            return (RolloutState::Checking, String::new());
        }

        let waits_for_window = job.is_some() && rollout.waits_for_window(conditions);
        if !rollout.has_any(Count::ShownOwed) && !waits_for_window {
            return (RolloutState::Done, rollout.shortfall());
        }
        let reason = rollout.reason_to_wait(conditions).unwrap_or_default();
        if rollout.awaits_promotion(conditions) {
            return (RolloutState::Paused, reason);
        }
        (RolloutState::Running, reason)
    }

    /// Says why a member is in this state.
    fn reason_for(
        &self,
        state: MemberState,
        id: &MinionId,
        member: &Progress,
        is_finished: bool,
    ) -> String {
        let is_up = self.members.is_up(id);
        match state {
            MemberState::Checking if !is_up => "it has yet to connect".into(),
            MemberState::Skipped if member.has_lost_key && member.phase == Phase::Owed => {
                "its key was deleted or replaced".into()
            }
            MemberState::Skipped if member.untargeted_since.is_some() => {
                "the target no longer matches it".into()
            }
            MemberState::Skipped if is_finished => "it was away, and is left out".into(),
            MemberState::Skipped if is_up => "it does not answer its check".into(),
            MemberState::Skipped => match self.members.status(id) {
                Presence::None => "it is not connected, and stays owed".into(),
                presence => format!("it is {}, and stays owed", presence.name()),
            },
            _ => member.reason.clone(),
        }
    }
}
