//! Everything about the rollouts that outlives the master.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use saltern_common::{MinionId, Value};
use saltern_config::secrets;
use saltern_config::services::Policy;
use saltern_config::strategy::Strategy;

use super::machine::{DownFor, Progress, Rollout};
use crate::format::v1::rollouts::JobRequest;
use crate::format::v2::RolloutHead;

#[derive(Default)]
pub(super) struct State {
    /// The rollouts of services and of jobs, by name.
    pub(super) rollouts: BTreeMap<String, Rollout>,
    /// The job of each rollout that `saltern rollout run` started, by the rollout's name.
    pub(super) jobs: BTreeMap<String, Job>,
    /// The number in the name of the latest job.
    pub(super) jobs_started: u64,
    pub(super) saved: Saved,
    /// The members that a job had down when it ended, until the other rollouts have taken note.
    pub(super) released: Vec<MinionId>,
}

/// What the disk has been given of all but the members, so that only differences are written.
#[derive(Default)]
pub(super) struct Saved {
    pub(super) jobs_started: u64,
    pub(super) heads: BTreeMap<String, RolloutHead>,
    /// The rollouts that have been removed since.
    pub(super) removed: Vec<String>,
}

/// A function that is rolled out once, in place of a service.
pub(super) struct Job {
    /// The function, its arguments and the health check, as the minion extension takes them.
    pub(super) definition: serde_json::Value,
    pub(super) policy: Policy,
    /// A machine that lacks the time zone of the job's window cannot read this, and the job waits.
    pub(super) strategy: Option<Strategy>,
    /// A job that an earlier release started has none.
    pub(super) request: Option<JobRequest>,
    /// What the function returned on each member, as msgpack.
    pub(super) returns: BTreeMap<MinionId, Bytes>,
    pub(super) unsaved_returns: BTreeSet<MinionId>,
    /// Once a job is over, the members that were away are not given it when they return.
    pub(super) is_over: bool,
}

impl Job {
    /// Returns the function and its arguments, with secrets masked.
    pub(super) fn call(&self) -> String {
        let job = Value::from_json(&self.definition["job"]);
        secrets::describe_call(job.field("fun"), job.field("arg"))
    }
}

impl State {
    pub(super) fn is_finished_job(&self, name: &str) -> bool {
        self.jobs.get(name).is_some_and(|job| job.is_over)
    }

    pub(super) fn end_job(&mut self, name: &str) {
        if let (Some(job), Some(rollout)) = (self.jobs.get_mut(name), self.rollouts.get_mut(name)) {
            job.is_over = true;
            self.released.extend(rollout.members.release());
        }
    }

    /// Removes a rollout, and frees its memory on another thread.
    pub(super) fn remove(&mut self, name: &str) {
        let job = self.jobs.remove(name);
        let Some(mut rollout) = self.rollouts.remove(name) else { return };
        self.released.extend(rollout.members.release());
        self.saved.heads.remove(name);
        self.saved.removed.push(name.into());
        tokio::task::spawn_blocking(move || drop((rollout, job)));
    }

    /// Returns the names of the rollouts that can still do something.
    pub(super) fn open_names(&self) -> Vec<String> {
        self.rollouts.keys().filter(|name| !self.is_finished_job(name)).cloned().collect()
    }

    /// Returns the name of a rollout that has the member down.
    pub(super) fn holder_of(&self, id: &MinionId) -> Option<&str> {
        let holds =
            |rollout: &Rollout| rollout.members.get(id).and_then(Progress::down_for).is_some();
        let mut holders = self.rollouts.iter().filter(|(_, rollout)| holds(rollout));
        holders.find(|(name, _)| !self.is_finished_job(name)).map(|(name, _)| name.as_str())
    }

    /// Says why the rollouts have a member down, leaving out the rollout named `except`. A job that
    /// is over does not count, because it has no way to bring a member back.
    pub(super) fn down_for(&self, id: &MinionId, except: &str) -> Option<DownFor> {
        self.rollouts
            .iter()
            .filter(|(name, _)| *name != except && !self.is_finished_job(name))
            .filter_map(|(_, rollout)| rollout.members.get(id)?.down_for())
            .max()
    }
}
