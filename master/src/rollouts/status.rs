//! A rollout and its members, in the words that an operator reads.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use saltern_common::MinionId;

use super::machine::{Hold, Rollout, World};
use super::member::{Member, Phase};
use super::{Job, Rollouts};
use crate::control::protocol::{Presence, RolloutMember, RolloutStatus};

pub(super) fn unknown(name: &str) -> String {
    format!("there is no service or job `{name}`")
}

impl Rollouts {
    pub(super) fn describe(&self, name: &str) -> Result<RolloutStatus> {
        let state = self.state.borrow();
        let rollout = state.rollouts.get(name).with_context(|| unknown(name))?;
        let job = state.jobs.get(name);
        self.in_world(name, |world| {
            let describe = |id: &MinionId| {
                let (state, reason) = self.describe_member(id, &rollout.members[id], world);
                RolloutMember {
                    id: id.clone(),
                    state: state.into(),
                    reason,
                    result: job.and_then(|job| job.returns.get(id).cloned()),
                    diffs: BTreeMap::new(),
                }
            };
            let members: Vec<_> = rollout.in_order().into_iter().map(describe).collect();
            let (state, reason) = self.sum_up(name, rollout, job, &members, world);
            Ok(RolloutStatus {
                service: name.into(),
                rollout: rollout.number,
                state: state.into(),
                reason,
                members,
            })
        })
    }

    /// `--watch` ends at `done`, `aborted` and `paused`. So after an edit it is `checking`, until the
    /// members have said whether the earlier verdict stands.
    fn sum_up(
        &self,
        name: &str,
        rollout: &Rollout,
        job: Option<&Job>,
        members: &[RolloutMember],
        world: &World<'_>,
    ) -> (&'static str, String) {
        let survey_error = self.survey_error(name);
        if rollout.hold == Some(Hold::Aborted) {
            let is_in_doubt = survey_error.is_none() && rollout.may_be_superseded(world);
            return (if is_in_doubt { "checking" } else { "aborted" }, String::new());
        }
        if let Some((id, member)) = rollout.standing_obstacle(world) {
            return ("paused", format!("{id}: {}", member.reason));
        }
        if rollout.hold == Some(Hold::Paused) {
            return ("paused", "by an operator".into());
        }
        if job.is_some_and(|job| job.is_over) {
            return ("done", rollout.shortfall(world));
        }
        if let Some(error) = survey_error {
            // `rollout run` must go on following a job that will go on by itself.
            return (if job.is_some() { "running" } else { "paused" }, error);
        }
        let first = |state: &str| members.iter().find(|member| member.state == state);
        if first("updating").is_some() {
            let waits = |error| format!("turns wait until they can be stored: {error}");
            return ("running", self.save_error.borrow().as_ref().map(waits).unwrap_or_default());
        }
        let is_in_doubt = world.is_unsettled
            || first("checking").is_some()
            || rollout.members.values().any(Member::is_obstacle)
            || self.sources.borrow().get(name).is_some_and(|sources| sources.has_unseen());
        match first("owed") {
            _ if is_in_doubt => ("checking", String::new()),
            Some(next) => {
                let waits = |why| format!("{} waits: {why}", next.id);
                ("running", rollout.objection(&next.id, world).map(waits).unwrap_or_default())
            }
            None => ("done", rollout.shortfall(world)),
        }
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
            Phase::Owed if member.has_lost_key => {
                return ("skipped", "its key was deleted or replaced".into());
            }
            _ if member.missing_since.is_some() => {
                return ("skipped", "the target no longer matches it".into());
            }
            _ if !(world.is_up)(id) && presence == Presence::Alive => {
                return ("checking", "it has yet to connect".into());
            }
            phase if !(world.is_up)(id) && (is_unchecked || *phase == Phase::Owed) => {
                let status = if presence == Presence::None { "not known" } else { presence.name() };
                return ("skipped", format!("it is {status}, and stays owed"));
            }
            Phase::Current if member.check.is_late() => {
                return ("skipped", "it does not answer its check".into());
            }
            _ if is_unchecked => "checking",
            Phase::Owed => "owed",
            Phase::Current => "current",
        };
        (state, member.reason.clone())
    }
}
