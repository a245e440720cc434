//! Everything about the rollouts that outlives the master.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use saltern_common::MinionId;
use saltern_config::services::Policy;

use super::machine::{DownFor, Rollout};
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
    /// What the function returned on each member, as msgpack.
    pub(super) returns: BTreeMap<MinionId, Bytes>,
    pub(super) unsaved_returns: BTreeSet<MinionId>,
    /// Once a job is over, the members that were away are not given it when they return.
    pub(super) is_over: bool,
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

    /// Says why the rollouts have a member down, leaving out the rollout named `except`. A job that
    /// is over does not count, because it has no way to bring a member back.
    pub(super) fn down_for(&self, id: &MinionId, except: Option<&str>) -> Option<DownFor> {
        self.rollouts
            .iter()
            .filter(|(name, _)| Some(name.as_str()) != except && !self.is_finished_job(name))
            .filter_map(|(_, rollout)| rollout.members.get(id)?.down_for())
            .max()
    }
}
