//! The rollouts as records of the store: one for each member and return, and a few for the rest.

use std::collections::BTreeMap;
use std::mem::take;

use super::Rollouts;
use super::machine::Rollout;
use super::state::{Job, Saved, State};
use super::stored::{store_hold, store_policy};
use crate::format::v1::rollouts as v1;
use crate::format::v2::{RolloutHead, RolloutRecord};
use crate::state::{Change, Key, Stored};
use crate::sys::turns::SLICE;

type Changes = Vec<Change<RolloutRecord>>;

impl Stored for Rollouts {
    type Record = RolloutRecord;

    fn mark_all_changed(&self) {
        let state = &mut *self.state.borrow_mut();
        state.saved = Saved::default();
        for rollout in state.rollouts.values_mut() {
            rollout.members.unsaved =
                rollout.members.after(None).map(|(id, _)| id.clone()).collect();
        }
        for job in state.jobs.values_mut() {
            job.unsaved_returns = job.returns.keys().cloned().collect();
        }
    }

    fn take_changes(&self, changes: &mut Changes) -> bool {
        // Half of an abort must never be stored.
        !self.catch_up() || self.state.borrow_mut().take_changes(changes)
    }
}

impl State {
    /// Puts the records together.
    pub(super) fn assemble(records: Vec<RolloutRecord>) -> Self {
        let mut stored = v1::State::default();
        let mut heads = BTreeMap::new();
        let mut members = BTreeMap::<_, BTreeMap<_, _>>::new();
        let mut returns = BTreeMap::<_, BTreeMap<_, _>>::new();
        for record in records {
            match record {
                RolloutRecord::JobsStarted(count) => stored.jobs_started = count,
                RolloutRecord::Rollout { name, head } => _ = heads.insert(name, head),
                RolloutRecord::Job { name, definition, policy, request } => {
                    let returns = BTreeMap::new();
                    let job = v1::Job { definition, policy, returns, is_over: false, request };
                    stored.jobs.insert(name, job);
                }
                RolloutRecord::Member { name, id, member } => {
                    members.entry(name).or_default().insert(id, member);
                }
                RolloutRecord::Return { name, id, packed } => {
                    returns.entry(name).or_default().insert(id, packed);
                }
            }
        }
        for (name, head) in heads.clone() {
            let members = members.remove(&name).unwrap_or_default();
            stored.rollouts.insert(
                name,
                v1::Rollout {
                    number: head.number,
                    hold: head.hold,
                    members,
                    is_under_way: head.is_under_way,
                    successes: head.successes,
                    roots: head.roots,
                    is_promoted: head.is_promoted,
                    history: head.history,
                },
            );
        }

        let mut state = Self::from(stored);
        for (name, job) in &mut state.jobs {
            job.returns = returns.remove(name).unwrap_or_default();
            job.is_over = heads.get(name).is_none_or(|head| head.is_over);
        }
        for rollout in state.rollouts.values_mut() {
            rollout.members.unsaved.clear();
        }
        state.saved = Saved { jobs_started: state.jobs_started, heads, removed: Vec::new() };
        state
    }

    /// Adds a slice of the changes to `changes`, and returns whether there may be more.
    pub(super) fn take_changes(&mut self, changes: &mut Changes) -> bool {
        let Self { rollouts, jobs, saved, jobs_started, .. } = self;
        changes.extend(take(&mut saved.removed).into_iter().map(Change::DeleteFamily));
        if saved.jobs_started != *jobs_started {
            saved.jobs_started = *jobs_started;
            changes.push(Change::Put(
                Key::new("", "jobs started"),
                RolloutRecord::JobsStarted(*jobs_started),
            ));
        }

        let end = changes.len() + SLICE;
        for (name, rollout) in rollouts {
            let mut job = jobs.get_mut(name);
            add_head(name, rollout, job.as_deref(), saved, changes);
            while changes.len() < end
                && let Some(id) = rollout.members.unsaved.pop_first()
            {
                let key = Key::new(name, format!("member {id}"));
                changes.push(match rollout.members.get(&id) {
                    Some(member) => Change::Put(
                        key,
                        RolloutRecord::Member { name: name.clone(), member: member.into(), id },
                    ),
                    None => Change::Delete(key),
                });
            }
            while changes.len() < end
                && let Some(job) = &mut job
                && let Some(id) = job.unsaved_returns.pop_first()
            {
                let key = Key::new(name, format!("return {id}"));
                let packed = job.returns.get(&id).cloned().unwrap_or_default();
                changes.push(Change::Put(
                    key,
                    RolloutRecord::Return { name: name.clone(), id, packed },
                ));
            }
        }
        changes.len() >= end
    }
}

/// Adds the head if it has changed. A job's definition never changes, and is written once.
fn add_head(
    name: &str,
    rollout: &Rollout,
    job: Option<&Job>,
    saved: &mut Saved,
    changes: &mut Changes,
) {
    let head = RolloutHead {
        number: rollout.number,
        hold: rollout.hold.map(store_hold),
        is_under_way: rollout.is_under_way,
        successes: rollout.successes,
        roots: rollout.roots.clone(),
        is_over: job.is_some_and(|job| job.is_over),
        is_promoted: rollout.is_promoted,
        history: rollout.history.0.clone(),
    };
    let before = saved.heads.insert(name.into(), head.clone());
    if let (None, Some(job)) = (&before, job) {
        let definition = job.definition.clone();
        let record = RolloutRecord::Job {
            name: name.into(),
            definition,
            policy: store_policy(&job.policy),
            request: job.request.clone(),
        };
        changes.push(Change::Put(Key::new(name, "job"), record));
    }
    if before.as_ref() != Some(&head) {
        changes.push(Change::Put(
            Key::new(name, "head"),
            RolloutRecord::Rollout { name: name.into(), head },
        ));
    }
}
