//! Who asks for a reload, and for what kind.

use std::os::fd::OwnedFd;

use bytes::Bytes;
use crossbeam_channel::Sender;
use saltern_common::ipc::Generation;
use saltern_protocol::Outcome;
use saltern_protocol::{ReloadReport, UpgradeReport};
use tokio::sync::oneshot;

use crate::shared::CommandError;
use crate::upgrade::UpgradeRequest;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReloadKind {
    Reload,
    /// A reload only if the files have been edited since they were last read. So a rollback holds,
    /// and a broken file is rejected once.
    IfEdited,
    DryRun,
    /// A reload of an earlier generation: the chosen one, or else the one before.
    Rollback(Option<Generation>),
    /// A reload that commits only if those of the other masters do.
    WithOthers,
}

/// What set a reload off, or made the first generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trigger {
    Start,
    LastGood,
    Signal,
    Watch,
    Command,
    Rollback,
}

pub(super) struct ReloadRequester {
    pub(super) trigger: Trigger,
    pub(super) user: Option<String>,
    pub(super) reply: Option<oneshot::Sender<Findings>>,
    pub(super) ballot: Option<Ballot>,
}

/// Lets a reload that is prepared say so, and wait to hear whether it is to be committed.
pub(crate) struct Ballot {
    vote: oneshot::Sender<ReloadReport>,
    verdict: oneshot::Receiver<bool>,
}

impl Ballot {
    /// Also returns where the vote arrives, and where the verdict goes.
    pub(crate) fn new() -> (Self, oneshot::Receiver<ReloadReport>, oneshot::Sender<bool>) {
        let (vote, votes) = oneshot::channel();
        let (verdicts, verdict) = oneshot::channel();
        (Self { vote, verdict }, votes, verdicts)
    }

    pub(super) fn cast(self, report: &ReloadReport) -> bool {
        log::info!("the reload is prepared, and waits for the other masters");
        let _ = self.vote.send(ReloadReport { result: Outcome::Valid, ..report.clone() });
        self.verdict.blocking_recv().unwrap_or(false)
    }
}

/// What a reload has found.
#[derive(Clone)]
pub(crate) struct Findings {
    pub(crate) report: ReloadReport,
    /// The settings that a dry run found valid, as msgpack.
    pub(crate) rehearsed_settings: Option<Bytes>,
}

/// Lets the API ask things of the reloader's thread.
#[derive(Clone)]
pub(crate) struct ReloadHandle {
    pub(super) reloads: Sender<(ReloadKind, ReloadRequester)>,
    pub(super) upgrades: Sender<UpgradeRequest>,
}

impl Trigger {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Start => "start",
            Self::LastGood => "last-good",
            Self::Signal => "signal",
            Self::Watch => "watch",
            Self::Command => "command",
            Self::Rollback => "rollback",
        }
    }
}

impl ReloadRequester {
    /// A requester that is no user, and waits for no reply.
    pub(super) fn anonymous(trigger: Trigger) -> Self {
        Self { trigger, user: None, reply: None, ballot: None }
    }
}

impl ReloadHandle {
    pub(crate) async fn reload(
        &self,
        kind: ReloadKind,
        trigger: Trigger,
        user: String,
    ) -> Result<Findings, CommandError> {
        self.ask(kind, ReloadRequester { user: Some(user), ..ReloadRequester::anonymous(trigger) })
            .await
    }

    pub(crate) async fn reload_with_others(
        &self,
        user: String,
        ballot: Ballot,
    ) -> Result<Findings, CommandError> {
        let trigger = Trigger::Command;
        let requester =
            ReloadRequester { trigger, user: Some(user), reply: None, ballot: Some(ballot) };
        self.ask(ReloadKind::WithOthers, requester).await
    }

    async fn ask(
        &self,
        kind: ReloadKind,
        mut requester: ReloadRequester,
    ) -> Result<Findings, CommandError> {
        let (sender, reply) = oneshot::channel();
        requester.reply = Some(sender);
        if self.reloads.try_send((kind, requester)).is_err() {
            return Err(CommandError::Busy("too many reloads are waiting; try again".into()));
        }
        reply.await.map_err(|_| CommandError::Stopping)
    }

    /// Returns only if the upgrade is refused. Otherwise the next binary answers on `connection`.
    pub(crate) async fn upgrade(
        &self,
        connection: Option<OwnedFd>,
    ) -> Result<UpgradeReport, CommandError> {
        let (refusal, report) = oneshot::channel();
        if self.upgrades.try_send(UpgradeRequest { connection, refusal }).is_err() {
            return Err(CommandError::Busy("another upgrade is waiting".into()));
        }
        report.await.map_err(|_| CommandError::Stopping)
    }
}
