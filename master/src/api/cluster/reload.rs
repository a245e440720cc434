//! `reload --cluster`: every master prepares its own files, and then all commit or none does.
//!
//! The decision is one record in etcd, which the first writer settles for good. The master that was
//! asked writes it when all have voted. A master that loses touch with it writes a refusal, and
//! goes by whatever the record then says.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use saltern_cluster::Transaction;
use saltern_common::crypto;
use saltern_config::Problem;
use saltern_protocol::{
    ClusterMembers, ClusterReload, Command, MasterReload, Outcome, ReloadReport,
};
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::{COMMAND_DEADLINE, expected_others, from_json};
use crate::api::handlers::{Prepared, Result};
use crate::api::{Answer, Handlers};
use crate::cluster::Cluster;
use crate::format::v1::cluster::messages::Request;
use crate::format::v1::cluster::records::RELOADS;
use crate::reload::{Ballot, OUTVOTED, ReloadKind, Trigger};
use crate::shared::CommandError;

/// A master that has voted waits this long to be told the decision, and then looks for it.
const DECISION_DEADLINE: Duration = Duration::from_secs(320);
/// If it cannot reach etcd for this long either, it keeps its settings.
const LOOKUP_DEADLINE: Duration = Duration::from_secs(30);
const RETRY_DELAY: Duration = Duration::from_millis(500);
const RECORD_LIFETIME: Duration = Duration::from_secs(3600);

impl Handlers {
    pub(in crate::api) async fn reload_all(&self, dry_run: bool, user: &str) -> Result<Answer> {
        let cluster = self.cluster()?;
        let mut names = expected_others(cluster);
        let absent: Vec<_> =
            cluster.names().into_iter().filter(|name| !names.contains(name)).collect();
        names.insert(0, cluster.peers.name.clone());
        let reports = if dry_run {
            join_all(names.iter().map(|name| self.rehearse_on(cluster, name, user))).await
        } else {
            cluster.peers.agreement.require_etcd()?;
            self.vote_and_commit(cluster, &names, user.into()).await?
        };
        let masters = names.into_iter().zip(reports).map(|(name, report)| MasterReload {
            report: report.unwrap_or_else(|error| unanswered(cluster, &name, &error)),
            name,
        });
        let mut reload = summarize(masters.collect());
        for name in absent.iter().filter(|name| **name != cluster.peers.name) {
            let message = format!("{name} is away, and reads its files when it starts");
            reload.report.warnings.push(Problem::new(message));
        }
        if reload.report.result == Outcome::Applied
            && let Ok(ClusterMembers { differing_settings, .. }) = self.list_masters().await
            && !differing_settings.is_empty()
        {
            let message = format!("the masters now differ in {}", differing_settings.join(", "));
            reload.report.warnings.push(Problem::new(message));
        }
        Ok(Answer::ClusterReload(reload.into()))
    }

    async fn rehearse_on(&self, cluster: &Cluster, name: &str, by: &str) -> Result<ReloadReport> {
        if name == cluster.peers.name {
            self.reload(ReloadKind::DryRun, Trigger::Command, by).await
        } else {
            self.forward(cluster, name, by, &Command::Reload { dry_run: true }).await
        }
    }

    async fn vote_and_commit(
        &self,
        cluster: &Cluster,
        names: &[String],
        user: String,
    ) -> Result<Vec<Result<ReloadReport>>> {
        let own = &cluster.peers.name;
        let id = crypto::nonce().map_err(CommandError::failed)?;
        let ask = async |name: &str, request: Request| -> Result<ReloadReport> {
            from_json(&cluster.peers.ask::<String>(name, &request, COMMAND_DEADLINE).await?)
        };
        let prepare = async |name: &String| {
            if name == own {
                return self.prepare_reload(id.clone(), user.clone(), own).await;
            }
            ask(name, Request::PrepareReload { id: id.clone(), user: user.clone() }).await
        };
        let votes = join_all(names.iter().map(prepare)).await;
        let is_for = |vote: &Result<ReloadReport>| {
            vote.as_ref().is_ok_and(|report| report.result != Outcome::Rejected)
        };
        // Only this master could commit, so a refusal needs no record.
        let commits = if votes.iter().all(is_for) {
            decide(cluster, &id, true).await.ok()
        } else {
            Some(false)
        };
        let finish = async |(name, vote): (&String, Result<ReloadReport>)| match vote {
            Ok(report) if report.result != Outcome::Valid => Ok(report),
            Ok(_) if name == own => self.finish_reload(&id, commits).await,
            Ok(_) => ask(name, Request::FinishReload { id: id.clone(), commits }).await,
            Err(error) => Err(error),
        };
        Ok(join_all(names.iter().zip(votes).map(finish)).await)
    }

    /// The result is `valid` if this master has prepared a generation, and waits for the decision.
    pub(super) async fn prepare_reload(
        &self,
        id: String,
        user: String,
        coordinator: &str,
    ) -> Result<ReloadReport> {
        let cluster = Rc::clone(self.cluster()?);
        let busy = || CommandError::Busy("another reload of the cluster is under way".into());
        let turn = Arc::clone(&self.cluster_reload).try_lock_owned().map_err(|_| busy())?;
        let (ballot, vote, verdict) = Ballot::new();
        let reloader = self.reloader.clone();
        let mut outcome = spawn_local(async move {
            let findings = reloader.reload_with_others(user, ballot).await;
            drop(turn);
            findings
        });
        let report = tokio::select! {
            biased;
            Ok(report) = vote => report,
            ended = &mut outcome => return Ok(ended.map_err(CommandError::failed)??.report),
        };
        let (decision, told) = oneshot::channel();
        self.prepared.replace(Some(Prepared { id: id.clone(), decision, outcome }));
        let coordinator = coordinator.to_owned();
        spawn_local(async move {
            verdict.send(learn_decision(&cluster, &id, &coordinator, told).await)
        });
        Ok(report)
    }

    pub(super) async fn finish_reload(
        &self,
        id: &str,
        commits: Option<bool>,
    ) -> Result<ReloadReport> {
        let prepared = self.prepared.borrow_mut().take_if(|prepared| prepared.id == id);
        let Some(Prepared { decision, outcome, .. }) = prepared else {
            return Err(CommandError::NotFound("it has restarted since it prepared".into()));
        };
        let _ = decision.send(commits);
        Ok(outcome.await.map_err(CommandError::failed)??.report)
    }
}

async fn learn_decision(
    cluster: &Cluster,
    id: &str,
    coordinator: &str,
    told: oneshot::Receiver<Option<bool>>,
) -> bool {
    let peers = &cluster.peers;
    let process = peers.heartbeat_of(coordinator).map_or(0, |beat| beat.process);
    let is_gone = || coordinator != peers.name && peers.is_other_process(coordinator, process);
    let told = tokio::select! {
        told = told => told.ok().flatten(),
        _ = peers.wait_until(DECISION_DEADLINE, is_gone) => None,
    };
    if let Some(commits) = told {
        return commits;
    }
    let deadline = Instant::now() + LOOKUP_DEADLINE;
    while Instant::now() < deadline {
        if let Ok(commits) = decide(cluster, id, false).await {
            return commits;
        }
        sleep(RETRY_DELAY).await;
    }
    log::error!("neither {coordinator} nor etcd says whether the others have reloaded");
    false
}

/// Returns the decision that stands, which is `wish` unless another was written first.
async fn decide(cluster: &Cluster, id: &str, wish: bool) -> anyhow::Result<bool> {
    let records = &cluster.peers.agreement.records;
    let name = format!("{RELOADS}{id}");
    let lease = records.etcd.grant(RECORD_LIFETIME).await?;
    records.commit(Transaction::default().if_at(&name, 0).put_leased(&name, &wish, lease)).await?;
    records.get(&name).await?.map_or(Ok(false), |record| record.decode())
}

fn unanswered(cluster: &Cluster, name: &str, error: &CommandError) -> ReloadReport {
    let mut message = error.to_string();
    if cluster.peers.heartbeat_of(name).is_none() && name != cluster.peers.name {
        message += &format!("; if it is to stay away, run `saltern cluster leave {name}`");
    }
    ReloadReport { errors: vec![Problem::new(message)], ..ReloadReport::new("command", None) }
}

/// The first of `masters` is the one that was asked.
fn summarize(masters: Vec<MasterReload>) -> ClusterReload {
    let mut report = masters[0].report.clone();
    let has = |outcome| masters.iter().any(|master| master.report.result == outcome);
    let first = [Outcome::Rejected, Outcome::Applied].into_iter().find(|outcome| has(*outcome));
    report.result = first.unwrap_or(report.result);
    report.errors.clear();
    for MasterReload { name, report: own } in &masters {
        let named = |error: &Problem| Problem {
            message: format!("on {name}: {}", error.message),
            ..error.clone()
        };
        report.errors.extend(own.errors.iter().map(named));
    }
    // That the others were called off goes without saying, if a cause is known.
    if report.errors.iter().any(|error| !error.message.ends_with(OUTVOTED)) {
        report.errors.retain(|error| !error.message.ends_with(OUTVOTED));
    }
    ClusterReload { report, masters }
}
