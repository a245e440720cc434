//! A rollout and its members, in the words that an operator reads.

use std::collections::BTreeMap;

use saltern_common::MinionId;
use saltern_protocol::{MemberState, RolloutState};
use saltern_protocol::{Presence, RolloutMember, RolloutStatus};

use super::Rollouts;
use super::machine::{Conditions, Hold, Phase, Progress, Rollout};
use super::sources::Sources;
use super::state::Job;
use crate::shared::CommandError;

/// A [`RolloutStatus`] whose states are still enums.
pub(super) struct Summary {
    pub(super) name: String,
    number: u64,
    pub(super) state: RolloutState,
    pub(super) reason: String,
    /// The members, in the order of their turns.
    pub(super) members: Vec<MemberSummary>,
}

pub(super) struct MemberSummary {
    pub(super) id: MinionId,
    pub(super) state: MemberState,
    pub(super) reason: String,
    job_return: Option<serde_json::Value>,
    pub(super) diffs: BTreeMap<String, String>,
}

impl From<Summary> for RolloutStatus {
    fn from(summary: Summary) -> Self {
        let members = summary.members.into_iter().map(|member| RolloutMember {
            id: member.id,
            state: member.state.name().into(),
            reason: member.reason,
            result: member.job_return,
            diffs: member.diffs,
        });
        Self {
            service: summary.name,
            rollout: summary.number,
            state: summary.state.name().into(),
            reason: summary.reason,
            members: members.collect(),
        }
    }
}

pub(super) fn no_such_rollout(name: &str) -> CommandError {
    CommandError::NotFound(format!("there is no service or job `{name}`"))
}

impl Rollouts {
    pub(super) fn summarize(&self, name: &str) -> Result<Summary, CommandError> {
        let state = self.state.borrow();
        let rollout = state.rollouts.get(name).ok_or_else(|| no_such_rollout(name))?;
        let job = state.jobs.get(name);

        self.with_conditions(name, |conditions| {
            let mut members = Vec::with_capacity(rollout.members.len());
            for id in rollout.in_turn_order() {
                let (state, reason) = self.member_state(id, &rollout.members[id], conditions);
                members.push(MemberSummary {
                    id: id.clone(),
                    state,
                    reason,
                    job_return: job.and_then(|job| job.returns.get(id).cloned()),
                    diffs: BTreeMap::new(),
                });
            }

            let (state, reason) = self.rollout_state(name, rollout, job, &members, conditions);
            Ok(Summary { name: name.into(), number: rollout.number, state, reason, members })
        })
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
        members: &[MemberSummary],
        conditions: &Conditions<'_>,
    ) -> (RolloutState, String) {
        let scan_error = self.scan_error(name);
        if rollout.is_aborted() {
            let is_in_doubt = scan_error.is_none() && rollout.may_be_superseded(conditions);
            let state = if is_in_doubt { RolloutState::Checking } else { RolloutState::Aborted };
            return (state, String::new());
        }
        if let Some((id, member)) = rollout.lasting_blocker(conditions) {
            return (RolloutState::Paused, format!("{id}: {}", member.reason));
        }
        if rollout.hold == Some(Hold::Paused) {
            return (RolloutState::Paused, "by an operator".into());
        }
        if job.is_some_and(|job| job.is_over) {
            return (RolloutState::Done, rollout.shortfall(conditions));
        }
        if let Some(error) = scan_error {
            // A job will go on by itself, so `rollout run` must keep following it.
            let state = if job.is_some() { RolloutState::Running } else { RolloutState::Paused };
            return (state, error);
        }

        let first_in = |state| members.iter().find(|member| member.state == state);
        if first_in(MemberState::Updating).is_some() {
            let reason = match &*self.save_error.borrow() {
                Some(error) => format!("turns wait until they can be stored: {error}"),
                None => String::new(),
            };
            return (RolloutState::Running, reason);
        }

        let is_in_doubt = conditions.is_unsettled
            || first_in(MemberState::Checking).is_some()
            || rollout.members.values().any(Progress::is_blocker)
            || self.sources.borrow().get(name).is_some_and(Sources::has_unscanned_files);
        if is_in_doubt {
            return (RolloutState::Checking, String::new());
        }

        let Some(next) = first_in(MemberState::Owed) else {
            return (RolloutState::Done, rollout.shortfall(conditions));
        };
        let reason = match rollout.reason_to_wait(&next.id, conditions) {
            Some(reason) => format!("{} waits: {reason}", next.id),
            None => String::new(),
        };
        (RolloutState::Running, reason)
    }

    /// Returns the state of a member, and the reason for it.
    fn member_state(
        &self,
        id: &MinionId,
        member: &Progress,
        conditions: &Conditions<'_>,
    ) -> (MemberState, String) {
        let is_unchecked = conditions.has_checks() && member.check.is_pending();
        let is_up = (conditions.is_up)(id);
        let presence = self.members.describe(id).status;

        let state = match &member.phase {
            Phase::Turn(turn) if turn.is_overdue => MemberState::Overdue,
            Phase::Turn(_) => MemberState::Updating,
            Phase::Failed => MemberState::Failed,
            Phase::Broken => MemberState::Broken,
            Phase::Owed if member.has_lost_key => {
                return (MemberState::Skipped, "its key was deleted or replaced".into());
            }
            _ if member.untargeted_since.is_some() => {
                return (MemberState::Skipped, "the target no longer matches it".into());
            }
            _ if !is_up && presence == Presence::Alive => {
                return (MemberState::Checking, "it has yet to connect".into());
            }
            phase if !is_up && (is_unchecked || *phase == Phase::Owed) => {
                let status =
                    if presence == Presence::None { "not connected" } else { presence.name() };
                return (MemberState::Skipped, format!("it is {status}, and stays owed"));
            }
            Phase::Current if member.check.is_late() => {
                return (MemberState::Skipped, "it does not answer its check".into());
            }
            _ if is_unchecked => MemberState::Checking,
            Phase::Owed => MemberState::Owed,
            Phase::Current => MemberState::Current,
        };
        (state, member.reason.clone())
    }
}
