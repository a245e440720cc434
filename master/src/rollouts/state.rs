//! Everything about the rollouts that outlives the master.

use std::collections::BTreeMap;

use saltern_common::MinionId;
use saltern_config::services::Policy;

use super::machine::{DownFor, Rollout};

#[derive(Default)]
pub(super) struct State {
    /// The rollouts of services and of jobs, by name.
    pub(super) rollouts: BTreeMap<String, Rollout>,
    /// The job of each rollout that `saltern rollout run` started, by the rollout's name.
    pub(super) jobs: BTreeMap<String, Job>,
    /// The number in the name of the latest job.
    pub(super) jobs_started: u64,
}

/// A function that is rolled out once, in place of a service.
pub(super) struct Job {
    /// The function, its arguments and the health check, as the minion extension takes them.
    pub(super) definition: serde_json::Value,
    pub(super) policy: Policy,
    pub(super) returns: BTreeMap<MinionId, serde_json::Value>,
    /// Once a job is over, the members that were away are not given it when they return.
    pub(super) is_over: bool,
}

impl State {
    pub(super) fn is_finished_job(&self, name: &str) -> bool {
        self.jobs.get(name).is_some_and(|job| job.is_over)
    }

    pub(super) fn remove_job(&mut self, name: &str) {
        self.jobs.remove(name);
        self.rollouts.remove(name);
    }

    /// Returns the members that the rollouts have down, leaving out the rollout named `except`.
    /// A job that is over does not count, because it has no way to bring a member back.
    pub(super) fn down_members(
        &self,
        except: Option<&str>,
    ) -> impl Iterator<Item = (&MinionId, DownFor)> {
        self.rollouts
            .iter()
            .filter(move |(name, _)| Some(name.as_str()) != except && !self.is_finished_job(name))
            .flat_map(|(_, rollout)| rollout.down_members())
    }
}
