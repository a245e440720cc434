//! What each command does.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::thread;
use std::time::Duration;

use bytes::Bytes;
use saltern_common::impact::{Impact, ImpactQuery};
use saltern_common::ipc::Notice;
use saltern_config::diff::Change;
use saltern_config::{AnnotatedSettings, Problem};
use saltern_protocol::RemoteStatus;
use saltern_protocol::{ClientSettings, Command, Generations, ReloadReport, Remotes, Workers};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::Answer;
use super::cluster::needs_leader;
use super::handlers::{Handlers, Result, run_blocking};
use crate::members::LeaveRequest;
use crate::reload::{Findings, History, ReloadKind, Trigger};
use crate::shared::CommandError;
use crate::workers::impact;

const RESTART_DEADLINE: Duration = Duration::from_secs(300);

impl Handlers {
    pub(super) async fn run(
        &self,
        user: &str,
        command: Command,
        connection: Option<OwnedFd>,
    ) -> Result<Answer> {
        match (&self.cluster, &command) {
            (Some(cluster), _) if needs_leader(&command) => {
                self.run_on_leader(cluster, user, &command).await
            }
            (Some(cluster), Command::GitUpdate {}) => self.update_git_everywhere(cluster).await,
            _ => self.run_here(user, command, connection).await,
        }
    }

    pub(super) async fn run_here(
        &self,
        user: &str,
        command: Command,
        connection: Option<OwnedFd>,
    ) -> Result<Answer> {
        let Self { members, rollouts, .. } = self;
        let rollout = |status: Result<_>| status.map(Answer::Rollout);
        match command {
            Command::Status {} => Ok(Answer::Status(self.status().await?.into())),
            Command::Health {} => self.health().await.map(Answer::Health),
            Command::Site {} => {
                Ok(Answer::ClientSettings(ClientSettings::of(self.live.running().config())))
            }
            Command::WorkersRestart {} => self.restart_workers().await,
            Command::GitUpdate {} => {
                Ok(Answer::Remotes(Remotes { remotes: self.fetch_remotes().await? }))
            }
            Command::Upgrade {} => self.reloader.upgrade(connection).await.map(Answer::Upgrade),
            Command::Stop { notice } => Ok(self.stop(notice).await),

            Command::Reload { dry_run } => {
                let kind = if dry_run { ReloadKind::DryRun } else { ReloadKind::Reload };
                Ok(Answer::Reload(self.reload(kind, Trigger::Command, user).await?.into()))
            }
            Command::ConfigRollback { generation } => {
                let kind = ReloadKind::Rollback(generation);
                Ok(Answer::Reload(self.reload(kind, Trigger::Rollback, user).await?.into()))
            }
            Command::ConfigShow { all } => self.show_settings(all).await,
            Command::ConfigHistory {} => self.show_history().await,

            Command::Members { selection, status } => {
                self.list_members(selection, status).await.map(Answer::Members)
            }
            Command::MemberShow { id } => {
                Ok(Answer::MemberReport(self.show_member(&id).await?.into()))
            }
            Command::JobsList { filter } => self.list_jobs(filter).await.map(Answer::Jobs),
            Command::JobsQueued {} => Ok(Answer::QueuedJobs(self.list_queued().await)),
            Command::JobsCancel { jid } => self.cancel_job(&jid).await.map(Answer::QueuedJob),
            Command::Audit { filter } => self.audit_entries(filter).await.map(Answer::Audit),
            Command::TokenCreate { name, role, seconds } => {
                self.create_token(name, role, seconds, user).await.map(Answer::NewToken)
            }
            Command::TokenList {} => Ok(Answer::Tokens(self.list_tokens())),
            Command::TokenRevoke { name } => self.revoke_token(&name).await.map(Answer::Token),
            Command::Backup {} => self.copy_records().await,
            Command::MemberCanLeave { id } => self.ask_leave(&id, LeaveRequest::Check).await,
            Command::MemberLeave { id, notice, force } => {
                self.ask_leave(&id, leave_request(notice, force)).await
            }
            Command::MemberReturn { id } => members.cancel_leave(&id).await.map(Answer::Member),
            Command::MemberTag { id, tags } => members.tag(&id, tags).await.map(Answer::Member),

            Command::RolloutList {} => rollouts.list().await.map(Answer::Rollouts),
            Command::RolloutStatus { service } => rollout(rollouts.status(&service).await),
            Command::RolloutStart { service, dry_run: true } => {
                rollout(rollouts.start_dry_run(&service).await)
            }
            Command::RolloutStart { service, .. } | Command::RolloutResume { service } => {
                rollout(rollouts.resume(&service, user).await)
            }
            Command::RolloutPause { service } => rollout(rollouts.pause(&service).await),
            Command::RolloutPromote { service } => rollout(rollouts.promote(&service).await),
            Command::RolloutAbort { service } => rollout(rollouts.abort(&service).await),
            Command::RolloutRun { job } => rollout(rollouts.run_job(job, user).await),
            Command::RolloutHistory { service } => rollouts.history(&service).map(Answer::History),
            Command::ClusterMembers {} => self.list_masters().await.map(Answer::Masters),
            Command::ClusterStepDown {} => self.cluster()?.step_down().await.map(Answer::StepDown),
            Command::ClusterCanLeave { name } => {
                self.ask_master_leave(name, LeaveRequest::Check).await
            }
            Command::ClusterLeave { name, notice, force } => {
                self.ask_master_leave(name, leave_request(notice, force)).await
            }
            Command::ClusterReturn { name } => self.return_master(name).await,
            Command::ClusterTag { name, tags } => self.tag_master(name, tags).await,
            Command::ClusterReload { dry_run } => self.reload_all(dry_run, user).await,
        }
    }

    pub(super) async fn reload(
        &self,
        kind: ReloadKind,
        trigger: Trigger,
        user: &str,
    ) -> Result<ReloadReport> {
        let Findings { mut report, rehearsed_settings } =
            self.reloader.reload(kind, trigger, user.into()).await?;
        if let Some(settings) = rehearsed_settings {
            self.add_impact(&mut report, settings).await;
        }
        Ok(report)
    }

    /// Says in the report of a dry run which minions the settings `after` would touch.
    async fn add_impact(&self, report: &mut ReloadReport, after: Bytes) {
        if !report.changes.iter().any(Change::touches_pillar) {
            report.impact = Some(Impact::default());
            return;
        }
        let before = vec![self.live.running().snapshot.settings.clone()];
        let parallel = self.live.running().config().worker_threads.count();
        let progress = Rc::default();
        self.dry_run.replace(Rc::downgrade(&progress));
        match impact::assess(&self.workers, parallel, &ImpactQuery { before, after }, progress)
            .await
        {
            Ok(impact) => report.impact = Some(impact),
            Err(error) => {
                let message = format!("cannot tell which minions this touches: {error:#}");
                report.warnings.push(Problem::new(message));
            }
        }
    }

    async fn show_settings(&self, with_defaults: bool) -> Result<Answer> {
        let running = self.live.running();
        let generation = running.generation();
        let annotate = move || {
            let loaded = &running.loaded;
            if with_defaults {
                AnnotatedSettings::of(&loaded.files, &loaded.resolved_for_show())
            } else {
                AnnotatedSettings::of(&loaded.files, &loaded.files.settings)
            }
        };
        let settings = run_blocking(&self.threads.lookups, annotate).await?;
        Ok(Answer::Settings { settings, generation })
    }

    async fn show_history(&self) -> Result<Answer> {
        let history = History::new(&self.live.running().config().cachedir);
        let entries = run_blocking(&self.threads.cache, move || history.entries()).await?;
        Ok(Answer::Generations(Generations { generations: entries.map_err(CommandError::failed)? }))
    }

    async fn copy_records(&self) -> Result<Answer> {
        // A disk that takes no change may still give what it has.
        let _ = self.members.save().await;
        let _ = self.rollouts.save_to_disk().await;
        self.audit.writer.flush().await;
        let store = self.store.clone();
        let path = run_blocking(&self.threads.cache, move || store.copy_database()).await?;
        Ok(Answer::Copy { path: path.map_err(CommandError::Failed)? })
    }

    async fn restart_workers(&self) -> Result<Answer> {
        let Ok(restarted) = timeout(RESTART_DEADLINE, self.hub.restart_workers()).await else {
            return Err(CommandError::TimedOut(
                "the workers are still being replaced; `saltern status` shows how far".into(),
            ));
        };
        restarted?;
        Ok(Answer::Workers(Workers { workers: self.hub.status().await?.workers }))
    }

    pub(super) async fn fetch_remotes(&self) -> Result<Vec<RemoteStatus>> {
        let git = self.git.clone();
        let (sender, fetched) = oneshot::channel();
        let fetch = move || sender.send(git.fetch_all());
        thread::Builder::new().name("git".into()).spawn(fetch).map_err(CommandError::failed)?;
        fetched.await.map_err(CommandError::failed)
    }

    async fn ask_leave(&self, id: &str, request: LeaveRequest) -> Result<Answer> {
        self.rollouts.caught_up().await;
        self.members.ask_leave(id, request).await.map(Answer::Leave)
    }

    async fn stop(&self, notice: Notice) -> Answer {
        if let Some(cluster) = &self.cluster {
            cluster.stop_notice.replace(notice.clone());
        }
        // This fails only if the master has all but stopped already.
        let _ = self.hub.stop(notice).await;
        Answer::Stopping { pid: std::process::id() }
    }
}

fn leave_request(notice: Notice, force: bool) -> LeaveRequest {
    if force { LeaveRequest::Forced(notice) } else { LeaveRequest::IfAllowed(notice) }
}
