//! What the reloader and the API ask of the hub, from any thread.

use std::collections::BTreeMap;
use std::sync::Arc;

use saltern_common::ipc::{Notice, Snapshot};
use saltern_protocol::{CrashLoop, WorkerStatus};
use tokio::sync::{mpsc, oneshot};

use crate::net::Listeners;
use crate::shared::{CommandError, Running};
use crate::upgrade::Plan;

#[derive(Clone)]
pub(crate) struct HubHandle(pub(super) mpsc::Sender<HubCommand>);

pub(super) enum HubCommand {
    Offer(Snapshot, oneshot::Sender<Result<(), String>>),
    WithdrawOffer,
    Commit(Commit, oneshot::Sender<Confirmation>),
    /// The reply is only sent if the upgrade fails.
    Upgrade(Box<Plan>, oneshot::Sender<anyhow::Error>),
    Status(oneshot::Sender<HubStatus>),
    RestartWorkers(oneshot::Sender<()>),
    Stop(Notice, oneshot::Sender<()>),
}

/// A generation that is to come into force.
pub(crate) struct Commit {
    pub(crate) running: Arc<Running>,
    pub(crate) listeners: Listeners,
    /// Whether a minion's pillar may differ from that of the generation before.
    pub(crate) touches_pillar: bool,
}

pub(crate) enum Confirmation {
    /// Every worker serves the new generation, and there is at least one.
    Served,
    /// The generation is in force, but every worker has died and none starts.
    NoWorkers,
}

/// What the hub is doing just now.
pub(crate) struct HubStatus {
    pub(crate) workers: Vec<WorkerStatus>,
    pub(crate) crash_loop: Option<CrashLoop>,
    pub(crate) reaction_loop: Option<String>,
    pub(crate) storage_error: Option<String>,
    pub(crate) minions_connected: usize,
    pub(crate) event_readers: usize,
    pub(crate) requests_in_flight: usize,
    /// The number of requests that wait in each lane.
    pub(crate) queued: BTreeMap<String, usize>,
}

/// The methods that are not `async` block, so the hub's own thread must not call them.
impl HubHandle {
    /// Has every worker compile the snapshot and hold it.
    pub(crate) fn offer(&self, snapshot: Snapshot) -> Result<(), CommandError> {
        let verdict = self.ask_blocking(|reply| HubCommand::Offer(snapshot, reply))?;
        verdict.map_err(|cause| {
            CommandError::Refused(format!("the workers cannot take this generation: {cause}"))
        })
    }

    pub(crate) fn withdraw_offer(&self) {
        let _ = self.0.blocking_send(HubCommand::WithdrawOffer);
    }

    /// Swaps the generation in the master, and waits until each worker has swapped or is replaced.
    pub(crate) fn commit(&self, commit: Commit) -> Result<Confirmation, CommandError> {
        self.ask_blocking(|reply| HubCommand::Commit(commit, reply))
    }

    /// Returns only if this binary serves on, and then says why.
    pub(crate) fn upgrade(&self, plan: Plan) -> anyhow::Error {
        self.ask_blocking(|reply| HubCommand::Upgrade(plan.into(), reply))
            .unwrap_or_else(Into::into)
    }

    /// Blocks until the hub has taken a turn, and returns false if it has stopped.
    pub(crate) fn is_alive(&self) -> bool {
        self.ask_blocking(HubCommand::Status).is_ok()
    }

    pub(crate) async fn status(&self) -> Result<HubStatus, CommandError> {
        self.ask(HubCommand::Status).await
    }

    /// Returns once every worker has been replaced.
    pub(crate) async fn restart_workers(&self) -> Result<(), CommandError> {
        self.ask(HubCommand::RestartWorkers).await
    }

    /// Returns once the stop has begun. The master announces its leave with `notice`.
    pub(crate) async fn stop(&self, notice: Notice) -> Result<(), CommandError> {
        self.ask(|reply| HubCommand::Stop(notice, reply)).await
    }

    async fn ask<T>(
        &self,
        command: impl FnOnce(oneshot::Sender<T>) -> HubCommand,
    ) -> Result<T, CommandError> {
        let (sender, reply) = oneshot::channel();
        self.0.send(command(sender)).await.map_err(|_| CommandError::Stopping)?;
        reply.await.map_err(|_| CommandError::Stopping)
    }

    fn ask_blocking<T>(
        &self,
        command: impl FnOnce(oneshot::Sender<T>) -> HubCommand,
    ) -> Result<T, CommandError> {
        let (sender, reply) = oneshot::channel();
        self.0.blocking_send(command(sender)).map_err(|_| CommandError::Stopping)?;
        reply.blocking_recv().map_err(|_| CommandError::Stopping)
    }
}
