//! Converts between the working state and version 1 of the format, which the hand-over has.
//!
//! Checks are not stored, so a master that has just started or upgraded checks every member.

use std::collections::{BTreeMap, BTreeSet};

use saltern_common::{Value, msgpack};
use saltern_config::availability::Portion;
use saltern_config::services::Policy;
use saltern_config::settings::Setting;
use saltern_config::strategy::Strategy;

use super::machine::{History, Hold, Phase, Progress, Rollout, Roster, Turn};
use super::returns::to_json;
use super::state::{Job, State};
use crate::format::v1::rollouts as v1;

impl From<&State> for v1::State {
    fn from(state: &State) -> Self {
        Self {
            rollouts: store_values(&state.rollouts),
            jobs: store_values(&state.jobs),
            jobs_started: state.jobs_started,
        }
    }
}

impl From<v1::State> for State {
    fn from(stored: v1::State) -> Self {
        let mut state = Self { jobs_started: stored.jobs_started, ..Self::default() };
        state.jobs = stored.jobs.into_iter().map(|(name, job)| (name, job.into())).collect();
        for (name, rollout) in stored.rollouts {
            let has_checks = !state.jobs.contains_key(&name);
            state.rollouts.insert(name, Rollout::restore(rollout, has_checks));
        }
        state
    }
}

impl From<&Rollout> for v1::Rollout {
    fn from(rollout: &Rollout) -> Self {
        Self {
            number: rollout.number,
            hold: rollout.hold.map(store_hold),
            members: rollout
                .members
                .after(None)
                .map(|(id, member)| (id.clone(), member.into()))
                .collect(),
            is_under_way: rollout.is_under_way,
            successes: rollout.successes,
            roots: rollout.roots.clone(),
            is_promoted: rollout.is_promoted,
            history: rollout.history.0.clone(),
        }
    }
}

impl Rollout {
    pub(super) fn restore(stored: v1::Rollout, has_checks: bool) -> Self {
        let members = stored.members.into_iter().map(|(id, member)| (id, member.into()));
        let mut rollout = Self::new(Roster::new(has_checks, members));
        rollout.number = stored.number;
        rollout.hold = stored.hold.map(|hold| match hold {
            v1::Hold::Paused => Hold::Paused,
            v1::Hold::Aborted => Hold::Aborted,
        });
        rollout.is_under_way = stored.is_under_way;
        rollout.successes = stored.successes;
        rollout.roots = stored.roots;
        rollout.is_promoted = stored.is_promoted;
        rollout.history = History(stored.history);
        rollout
    }
}

pub(super) fn store_hold(hold: Hold) -> v1::Hold {
    match hold {
        Hold::Paused => v1::Hold::Paused,
        Hold::Aborted => v1::Hold::Aborted,
    }
}

impl From<&Progress> for v1::Member {
    fn from(member: &Progress) -> Self {
        Self {
            phase: (&member.phase).into(),
            reason: member.reason.clone(),
            revision: member.revision.clone(),
            is_down: member.is_down,
            has_failed: member.has_failed,
            is_reverted: member.is_reverted,
            stale_turns: member.stale_turns,
            has_lost_key: member.has_lost_key,
            is_tolerated: member.is_tolerated,
        }
    }
}

impl From<v1::Member> for Progress {
    fn from(stored: v1::Member) -> Self {
        Self {
            phase: stored.phase.into(),
            reason: stored.reason,
            revision: stored.revision,
            is_down: stored.is_down,
            has_failed: stored.has_failed,
            is_reverted: stored.is_reverted,
            stale_turns: stored.stale_turns,
            has_lost_key: stored.has_lost_key,
            is_tolerated: stored.is_tolerated,
            ..Self::default()
        }
    }
}

impl From<&Phase> for v1::Phase {
    fn from(phase: &Phase) -> Self {
        match phase {
            Phase::Current => Self::Current,
            Phase::Owed => Self::Owed,
            Phase::Broken => Self::Broken,
            Phase::Turn(turn) => Self::Turn(v1::Turn {
                token: turn.ticket,
                delay: turn.delay,
                is_overdue: turn.is_overdue,
                rollout: turn.rollout_number,
                deadline: turn.deadline,
            }),
            Phase::Failed => Self::Failed,
        }
    }
}

impl From<v1::Phase> for Phase {
    fn from(stored: v1::Phase) -> Self {
        match stored {
            v1::Phase::Current => Self::Current,
            v1::Phase::Owed => Self::Owed,
            v1::Phase::Broken => Self::Broken,
            v1::Phase::Turn(turn) => Self::Turn(Turn {
                ticket: turn.token,
                delay: turn.delay,
                is_overdue: turn.is_overdue,
                rollout_number: turn.rollout,
                deadline: turn.deadline,
                last_sent: None,
            }),
            v1::Phase::Failed => Self::Failed,
        }
    }
}

impl From<&Job> for v1::Job {
    fn from(job: &Job) -> Self {
        Self {
            definition: job.definition.clone(),
            policy: store_policy(&job.policy),
            returns: job.returns.iter().map(|(id, packed)| (id.clone(), to_json(packed))).collect(),
            is_over: job.is_over,
            request: job.request.clone(),
        }
    }
}

impl From<v1::Job> for Job {
    fn from(stored: v1::Job) -> Self {
        let pack = |(id, json)| (id, msgpack::encode(&Value::from_json(&json)).into());
        Self {
            definition: stored.definition,
            policy: restore_policy(&stored.policy),
            returns: stored.returns.into_iter().map(pack).collect(),
            unsaved_returns: BTreeSet::new(),
            is_over: stored.is_over,
            strategy: stored.request.as_ref().map_or(Some(Strategy::default()), restore_strategy),
            request: stored.request,
        }
    }
}

pub(super) fn store_policy(policy: &Policy) -> v1::Policy {
    v1::Policy {
        max_parallel: match policy.max_parallel {
            Portion::Count(count) => v1::Portion::Count(count),
            Portion::Percent(percent) => v1::Portion::Percent(percent),
        },
        canary: policy.canary,
        min_healthy_time: policy.min_healthy_time,
        healthy_deadline: policy.healthy_deadline,
        splay: policy.splay,
        auto_revert: policy.auto_revert,
    }
}

fn restore_strategy(request: &v1::JobRequest) -> Option<Strategy> {
    let strategy = Strategy::parse(&Value::from_json(&request.update));
    strategy.inspect_err(|error| log::error!("a job's rollout cannot go on: {error}")).ok()
}

fn restore_policy(stored: &v1::Policy) -> Policy {
    Policy {
        max_parallel: match stored.max_parallel {
            v1::Portion::Count(count) => Portion::Count(count),
            v1::Portion::Percent(percent) => Portion::Percent(percent),
        },
        canary: stored.canary,
        min_healthy_time: stored.min_healthy_time,
        healthy_deadline: stored.healthy_deadline,
        splay: stored.splay,
        auto_revert: stored.auto_revert,
    }
}

fn store_values<'a, Key: Clone + Ord, Working, Stored: From<&'a Working>>(
    map: &'a BTreeMap<Key, Working>,
) -> BTreeMap<Key, Stored> {
    map.iter().map(|(key, value)| (key.clone(), value.into())).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value as Json, json};

    use super::*;

    /// A member whose flags are all false but one, so that two flags cannot be mixed up unseen.
    fn member(phase: Json, flag: &str) -> Json {
        json!({
            "phase": phase,
            "reason": "changed",
            "revision": "abc",
            "is_down": flag == "is_down",
            "has_failed": flag == "has_failed",
            "is_reverted": flag == "is_reverted",
            "stale_turns": 2,
            "has_lost_key": flag == "has_lost_key",
        })
    }

    fn job(max_parallel: Json) -> Json {
        json!({
            "definition": { "job": { "fun": "test.ping" } },
            "policy": {
                "max_parallel": max_parallel,
                "canary": 1,
                "min_healthy_time": { "secs": 10, "nanos": 0 },
                "healthy_deadline": { "secs": 300, "nanos": 0 },
                "splay": { "secs": 2, "nanos": 5 },
                "auto_revert": true,
            },
            "returns": { "a": true },
            "is_over": true,
        })
    }

    fn rollout(hold: Json) -> Json {
        let turn = json!({
            "token": u64::MAX,
            "delay": { "secs": 1, "nanos": 2 },
            "is_overdue": true,
            "rollout": 3,
            "deadline": "2026-12-25T11:25:09.418729401Z",
        });
        json!({
            "number": 4,
            "hold": hold,
            "members": {
                "a": member(json!("current"), ""),
                "b": member(json!("owed"), "has_lost_key"),
                "c": member(json!("broken"), "has_failed"),
                "d": member(json!({ "turn": turn }), "is_down"),
                "e": member(json!("failed"), "is_reverted"),
            },
            "is_under_way": true,
            "successes": 5,
            "roots": ["/srv/salt"],
        })
    }

    #[test]
    fn every_field_and_variant_keeps_its_name_and_value_on_disk_and_in_a_hand_over() {
        let sample = json!({
            "rollouts": {
                "nginx": rollout(Json::Null),
                "run-1": rollout(json!("paused")),
                "run-2": rollout(json!("aborted")),
            },
            "jobs": { "run-1": job(json!({ "count": 2 })), "run-2": job(json!({ "percent": 25 })) },
            "jobs_started": 2,
        });

        let loaded: v1::State = serde_json::from_value(sample.clone()).unwrap();
        let packed = rmp_serde::to_vec_named(&v1::State::from(&State::from(loaded))).unwrap();
        assert_eq!(rmp_serde::from_slice::<Json>(&packed).unwrap(), sample);

        let unpacked: v1::State = rmp_serde::from_slice(&packed).unwrap();
        assert_eq!(json!(v1::State::from(&State::from(unpacked))), sample);
    }
}
