//! All that an operator can ask of the master, whichever front the request comes through.
//!
//! A front finds out who is asking, and calls [`Api::call`]. It gets a typed [`Answer`] or a
//! [`CommandError`], and only has to put that in its own words.

mod audit;
mod cluster;
mod commands;
mod fleet;
mod handlers;
mod health;
mod jobs;
mod keys;
mod logins;
mod members;
mod metrics;
mod principal;
mod publishing;
mod returns;
mod status;
mod tokens;

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::rc::Rc;

pub(crate) use fleet::{Fleet, Grains};
use futures_util::future::LocalBoxFuture;
pub(crate) use handlers::{Handlers, Threads};
pub(crate) use keys::{KeyAction, KeyChange, KeyFilter, KeyList};
pub(crate) use logins::SaltCall;
pub(crate) use principal::Principal;
pub(crate) use publishing::{JobRequest, Launched, Publisher};
pub(crate) use returns::{FoldedJob, JobDetails, ReturnsFilter};
use saltern_common::ipc::Generation;
use saltern_config::AnnotatedSettings;
use saltern_protocol::{
    AuditEntries, AuditEntry, ClientSettings, Command, Generations, Health, JobList, LeaveVerdict,
    MemberReport, MemberReports, MemberStatus, NewToken, QueuedJob, QueuedJobs, ReloadReport,
    Remotes, RolloutHistory, RolloutList, RolloutStatus, Status, TokenInfo, TokenList,
    UpgradeReport, Workers,
};
use saltern_protocol::{
    ClusterMembers, ClusterReload, ClusterRemotes, MasterStatus, MasterVerdict, StepDown,
};
use serde::Serialize;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;

use crate::format::v1::cluster::messages::Request;
use crate::peers::Responder;
use crate::shared::{CommandError, UpgradeGate};

/// A front waits while this many calls have yet to be started.
const MAX_WAITING_CALLS: usize = 64;

/// A handle that any thread may use. The commands themselves run on the hub's thread.
#[derive(Clone)]
pub(crate) struct Api {
    calls: mpsc::Sender<ApiCall>,
    gate: UpgradeGate,
}

/// As JSON, each variant is the object that `docs/control.md` describes.
#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum Answer {
    Status(Box<Status>),
    Reload(Box<ReloadReport>),
    Settings {
        #[serde(flatten)]
        settings: AnnotatedSettings,
        generation: Generation,
    },
    Generations(Generations),
    Workers(Workers),
    Remotes(Remotes),
    Health(Health),
    Members(MemberReports),
    MemberReport(Box<MemberReport>),
    Jobs(JobList),
    QueuedJobs(QueuedJobs),
    QueuedJob(QueuedJob),
    Audit(AuditEntries),
    History(RolloutHistory),
    Copy {
        path: PathBuf,
    },
    NewToken(NewToken),
    Tokens(TokenList),
    Token(TokenInfo),
    Member(MemberStatus),
    Leave(LeaveVerdict),
    Rollouts(RolloutList),
    Rollout(RolloutStatus),
    Upgrade(UpgradeReport),
    Stopping {
        pid: u32,
    },
    ClientSettings(ClientSettings),
    Masters(ClusterMembers),
    Master(MasterStatus),
    MasterLeave(MasterVerdict),
    StepDown(StepDown),
    ClusterReload(Box<ClusterReload>),
    AllRemotes(ClusterRemotes),
    /// The answer of the cluster's leader.
    Forwarded(serde_json::Value),
}

impl Answer {
    /// Whether the answer may grow with the fleet.
    pub(crate) fn may_be_large(&self) -> bool {
        match self {
            Self::Members(_) | Self::Rollout(_) | Self::Rollouts(_) | Self::Forwarded(_) => true,
            Self::Jobs(_) | Self::QueuedJobs(_) | Self::QueuedJob(_) | Self::Audit(_) => true,
            Self::ClusterReload(reload) => reload.report.impact.is_some(),
            Self::Reload(report) => report.impact.is_some(),
            _ => false,
        }
    }
}

/// Something that is to be done on the hub's thread.
type Work = Box<dyn FnOnce(Rc<Handlers>) -> LocalBoxFuture<'static, ()> + Send>;

enum ApiCall {
    Command {
        principal: Principal,
        command: Box<Command>,
        connection: Option<OwnedFd>,
        reply: oneshot::Sender<Result<Answer, CommandError>>,
    },
    Denied(Principal, String),
    Work(Work),
}

impl Api {
    /// This must be called on the hub's thread.
    pub(crate) fn start(
        handlers: Handlers,
        gate: UpgradeGate,
        from_others: mpsc::Receiver<(Request, Responder)>,
    ) -> Self {
        let (sender, mut calls) = mpsc::channel(MAX_WAITING_CALLS);
        let handlers = Rc::new(handlers);
        spawn_local(cluster::serve(Rc::clone(&handlers), from_others));
        spawn_local(async move {
            while let Some(call) = calls.recv().await {
                spawn_local(answer(Rc::clone(&handlers), call));
            }
        });
        Self { calls: sender, gate }
    }

    /// A refusal goes into the audit log, unless very many calls are waiting.
    pub(crate) fn admit(&self, principal: &Principal) -> Result<(), CommandError> {
        principal.authorize().inspect_err(|denial| {
            let _ = self.calls.try_send(ApiCall::Denied(principal.clone(), denial.to_string()));
        })
    }

    /// An upgrade that goes ahead never returns here. The next binary writes its report to
    /// `connection` instead, which other commands do not use.
    pub(crate) async fn call(
        &self,
        principal: Principal,
        command: Command,
        connection: Option<OwnedFd>,
    ) -> Result<Answer, CommandError> {
        self.admit(&principal)?;
        // An upgrade drops the commands that are under way. A stop must not be lost like that, nor
        // the audit entry of a job that has begun.
        let must_finish = matches!(
            command,
            Command::Stop { .. } | Command::RolloutRun { .. } | Command::TokenRevoke { .. }
        );
        let _guard = must_finish.then(|| self.gate.guard());
        let command = Box::new(command);
        self.send(|reply| ApiCall::Command { principal, command, connection, reply }).await
    }

    /// Returns the metrics as OpenMetrics text. They hold no secret, so they need no principal.
    pub(crate) async fn metrics(&self) -> Result<String, CommandError> {
        self.on_hub(async |handlers| handlers.render_metrics().await).await
    }

    /// Fails if a load balancer should send this master no new minion.
    pub(crate) async fn health(&self) -> Result<(), CommandError> {
        self.on_hub(async |handlers| handlers.fitness().await).await
    }

    /// Adds an entry to the audit log, for what a front has decided by itself.
    pub(crate) async fn record(&self, entry: AuditEntry) {
        let record = async move |handlers: Rc<Handlers>| {
            handlers.record(entry);
            Ok(())
        };
        let _ = self.on_hub(record).await;
    }

    /// The work is finished even if its caller goes away.
    async fn on_hub<T: Send + 'static>(
        &self,
        work: impl AsyncFnOnce(Rc<Handlers>) -> Result<T, CommandError> + Send + 'static,
    ) -> Result<T, CommandError> {
        self.send(|reply| {
            ApiCall::Work(Box::new(|handlers| {
                Box::pin(async move {
                    let _ = reply.send(work(handlers).await);
                })
            }))
        })
        .await
    }

    async fn send<T>(
        &self,
        call: impl FnOnce(oneshot::Sender<Result<T, CommandError>>) -> ApiCall,
    ) -> Result<T, CommandError> {
        let (sender, reply) = oneshot::channel();
        self.calls.send(call(sender)).await.map_err(|_| CommandError::Stopping)?;
        reply.await.map_err(|_| CommandError::Stopping)?
    }
}

async fn answer(handlers: Rc<Handlers>, call: ApiCall) {
    match call {
        ApiCall::Command { principal, command, connection, mut reply } => {
            // A dry run may keep the workers busy for long, and is of no use without its caller.
            let is_dry_run = matches!(
                *command,
                Command::Reload { dry_run: true } | Command::ClusterReload { dry_run: true }
            );
            let answer = tokio::select! {
                answer = handlers.run_and_audit(principal, *command, connection) => answer,
                () = reply.closed(), if is_dry_run => return,
            };
            let _ = reply.send(answer);
        }
        ApiCall::Denied(principal, cause) => handlers.record_denial(principal, cause).await,
        ApiCall::Work(work) => work(handlers).await,
    }
}

#[cfg(test)]
mod tests {
    use nix::unistd::geteuid;
    use saltern_common::ipc::Notice;

    use super::*;
    use crate::shared::testing::on_hub_thread;

    #[test]
    fn a_stranger_is_denied_before_the_command_is_passed_on() {
        on_hub_thread(async {
            let (sender, mut calls) = mpsc::channel(1);
            let api = Api { calls: sender, gate: UpgradeGate::default() };
            let stranger = Principal::Local { uid: geteuid().as_raw() + 1, pid: None };
            let denied = api.call(stranger, Command::Status {}, None).await;
            assert!(matches!(denied, Err(CommandError::Denied(_))));
            assert!(matches!(calls.try_recv(), Ok(ApiCall::Denied(..))));
            assert!(calls.is_empty());

            drop(calls);
            let root = Principal::Local { uid: 0, pid: None };
            let too_late = api.call(root, Command::Status {}, None).await;
            assert!(matches!(too_late, Err(CommandError::Stopping)));
        });
    }

    #[test]
    fn no_upgrade_overtakes_a_stop_that_is_on_its_way_to_the_hub() {
        on_hub_thread(async {
            let (sender, mut calls) = mpsc::channel(1);
            let gate = UpgradeGate::default();
            let api = Api { calls: sender, gate: gate.clone() };
            let root = Principal::Local { uid: 0, pid: None };
            let stop = Command::Stop { notice: Notice::default() };
            let caller = spawn_local(async move { api.call(root, stop, None).await });

            let call = calls.recv().await;
            assert!(!gate.can_upgrade());
            drop(call);
            assert!(caller.await.unwrap().is_err());
            assert!(gate.can_upgrade());
        });
    }
}
