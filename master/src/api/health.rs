//! Decides what an operator should look into.
//!
//! A leave, a pending key, a failed job and a rollout that someone has paused are part of a usual
//! day, and are no problems.

use std::time::Duration;

use saltern_common::MinionId;
use saltern_protocol::{
    Outcome, Presence, PythonStatus, RemoteStatus, ServiceStatus, Status, WorkerState,
};
use tokio::time::timeout;

use super::handlers::Handlers;
use crate::format::v1::cluster::messages::{Request, Standing};

const PATIENCE: Duration = Duration::from_secs(1);

impl Handlers {
    pub(super) async fn problems(&self, status: &Status) -> Vec<String> {
        let mut problems = of_master(status);
        problems.extend(status.remotes.iter().flat_map(of_remote));
        problems.extend(of_python(&status.python));
        problems.extend(self.problems_of_cluster(status));
        if self.reactor.is_paused() {
            problems.push("reactions are off until `salt-run reactor.set_leader True`".into());
        }

        let index = timeout(PATIENCE, self.index.fresh_state()).await.ok().and_then(Result::ok);
        let index = index.unwrap_or_else(|| self.index.state());
        let audit_error = self.audit.writer.error();
        problems.extend(audit_error.map(|error| format!("the audit log is not written: {error}")));
        problems.extend(index.error.map(|error| format!("the index of jobs is not kept: {error}")));
        if let Some((id, error)) = index.a_failing_pillar {
            let all = some_of(&[id], index.failing_pillars);
            problems.push(format!("the pillar of {all} fails: {error}"));
        }

        let census = self.members.census().await;
        let failed = census.count(Presence::Failed);
        if failed > 0 {
            let all = some_of(&census.some_failed, failed);
            problems.push(format!("members have failed: {all}; `saltern members` says why"));
        }
        for Standing { name, fault, .. } in self.standings().await {
            problems.extend(fault.map(|fault| format!("the rollout {name} {fault}")));
        }
        problems
    }

    /// In a cluster only the leader has the rollouts. If it does not answer, none are returned.
    pub(super) async fn standings(&self) -> Vec<Standing> {
        let follower = self.cluster.as_ref().filter(|it| it.peers.agreement.term().is_none());
        let Some(cluster) = follower else { return self.rollouts.standings().await };
        let Some(leader) = cluster.leader() else { return Vec::new() };
        cluster.peers.ask(&leader, &Request::Standings, PATIENCE).await.unwrap_or_default()
    }

    fn problems_of_cluster(&self, status: &Status) -> Vec<String> {
        let (Some(cluster), Some(status)) = (&self.cluster, &status.cluster) else {
            return Vec::new();
        };
        let mut problems = status.problems.clone();
        match (&status.etcd_error, &status.leader) {
            (Some(error), _) => problems.push(format!("etcd is away: {error}")),
            (None, None) => problems.push("the cluster has no leader".into()),
            (None, Some(_)) => {}
        }
        for name in cluster.names() {
            if cluster.describe(&name).status == Presence::Failed {
                problems.push(format!("the master {name} has failed"));
            }
        }
        problems
    }
}

fn some_of(named: &[MinionId], total: usize) -> String {
    let names = Vec::from_iter(named.iter().map(MinionId::as_str)).join(", ");
    match total.saturating_sub(named.len()) {
        0 => names,
        rest => format!("{names} and {rest} more"),
    }
}

fn of_master(status: &Status) -> Vec<String> {
    let mut problems = Vec::new();
    if !status.workers.iter().any(|worker| worker.state == WorkerState::Serving) {
        problems.push("no worker is serving; the log says why".into());
    } else if status.crash_loop.is_some() {
        problems.push("workers die as they start; the log says why".into());
    }
    // Files that have been put back need no reload.
    if status.last_reload.result == Outcome::Rejected && status.files_differ {
        let error = status.last_reload.errors.first().map(ToString::to_string).unwrap_or_default();
        problems.push(format!("the last reload was rejected: {error}"));
    }
    if status.cache_full {
        problems.push("the disk of `cachedir` is full".into());
    }
    let faults = [
        ("the accepted keys cannot be read:", &status.keys_error),
        ("returns cannot be stored:", &status.storage_error),
        ("reactions are looping at", &status.reaction_loop),
    ];
    for (what, cause) in faults {
        problems.extend(cause.as_ref().map(|cause| format!("{what} {cause}")));
    }
    for path in &status.set_aside {
        problems.push(format!("{} is damaged; read the log, then remove it", path.display()));
    }
    problems
}

fn of_remote(remote: &RemoteStatus) -> Option<String> {
    let missing = remote.missing_refs.first().map(|name| format!("it lacks {name}"));
    let lost = remote.mirror_missing.then(|| "its mirror is gone".into());
    let cause = remote.error.clone().or(lost).or(missing).or(remote.copy_error.clone())?;
    Some(format!("the git remote {}: {cause}", remote.url))
}

fn of_python(python: &PythonStatus) -> Vec<String> {
    let mut problems: Vec<_> = python.not_loaded.iter().map(ToString::to_string).collect();
    // The keeper of a cache runs for a while before it finds that the cache is still down.
    let may_be_down = |it: &&ServiceStatus| it.pid.is_none() || it.name.starts_with("cache ");
    for service in python.services.iter().filter(may_be_down) {
        let name = &service.name;
        problems.extend(service.error.as_ref().map(|error| format!("{name} has ended: {error}")));
    }
    for returner in &python.returners {
        let name = &returner.name;
        problems
            .extend(returner.error.as_ref().map(|it| format!("the returner {name} is down: {it}")));
    }
    problems
}
