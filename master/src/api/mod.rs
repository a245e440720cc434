//! All that an operator can ask of the master, whichever front the request comes through.
//!
//! A front finds out who is asking, and calls [`Api::call`]. It gets a typed [`Answer`] or a
//! [`CommandError`], and only has to put that in its own words.

mod commands;
mod metrics;
mod principal;
mod status;

use std::os::fd::OwnedFd;
use std::rc::Rc;

use saltern_common::ipc::Generation;
use saltern_config::AnnotatedSettings;
use saltern_protocol::{
    ClientSettings, Command, Generations, LeaveVerdict, MemberList, MemberStatus, ReloadReport,
    Remotes, RolloutList, RolloutStatus, Status, UpgradeReport, Workers,
};
use serde::Serialize;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;

pub(crate) use commands::{Backend, Threads};
pub(crate) use principal::Principal;

use crate::shared::CommandError;

/// A front waits while this many calls have yet to be started.
const MAX_WAITING_CALLS: usize = 64;

/// A handle that any thread may use. The commands themselves run on the hub's thread.
#[derive(Clone)]
pub(crate) struct Api(mpsc::Sender<Call>);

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
    Members(MemberList),
    Member(MemberStatus),
    Leave(LeaveVerdict),
    Rollouts(RolloutList),
    Rollout(RolloutStatus),
    Upgrade(UpgradeReport),
    Stopping {
        pid: u32,
    },
    ClientSettings(ClientSettings),
}

enum Call {
    Command {
        principal: Principal,
        command: Box<Command>,
        connection: Option<OwnedFd>,
        reply: oneshot::Sender<Result<Answer, CommandError>>,
    },
    Metrics(oneshot::Sender<Result<String, CommandError>>),
}

impl Api {
    /// This must be called on the hub's thread.
    pub(crate) fn start(backend: Backend) -> Self {
        let (sender, mut calls) = mpsc::channel(MAX_WAITING_CALLS);
        let backend = Rc::new(backend);
        spawn_local(async move {
            while let Some(call) = calls.recv().await {
                spawn_local(answer(Rc::clone(&backend), call));
            }
        });
        Self(sender)
    }

    /// An upgrade that goes ahead never returns here. The next binary writes its report to
    /// `connection` instead, which other commands do not use.
    pub(crate) async fn call(
        &self,
        principal: Principal,
        command: Command,
        connection: Option<OwnedFd>,
    ) -> Result<Answer, CommandError> {
        principal.authorize()?;
        let command = Box::new(command);
        self.send(|reply| Call::Command { principal, command, connection, reply }).await
    }

    /// Returns the metrics as OpenMetrics text. They hold no secret, so they need no principal.
    pub(crate) async fn metrics(&self) -> Result<String, CommandError> {
        self.send(Call::Metrics).await
    }

    async fn send<T>(
        &self,
        call: impl FnOnce(oneshot::Sender<Result<T, CommandError>>) -> Call,
    ) -> Result<T, CommandError> {
        let (sender, reply) = oneshot::channel();
        self.0.send(call(sender)).await.map_err(|_| CommandError::Stopping)?;
        reply.await.map_err(|_| CommandError::Stopping)?
    }
}

async fn answer(backend: Rc<Backend>, call: Call) {
    match call {
        Call::Command { principal, command, connection, reply } => {
            let _ = reply.send(backend.run(principal, *command, connection).await);
        }
        Call::Metrics(reply) => {
            let _ = reply.send(backend.render_metrics().await);
        }
    }
}

#[cfg(test)]
mod tests {
    use nix::unistd::geteuid;

    use super::*;
    use crate::shared::testing::on_hub_thread;

    #[test]
    fn a_stranger_is_denied_before_the_command_is_passed_on() {
        on_hub_thread(async {
            let (sender, calls) = mpsc::channel(1);
            let api = Api(sender);
            let stranger = Principal::Local { uid: geteuid().as_raw() + 1, pid: None };
            let denied = api.call(stranger, Command::Status {}, None).await;
            assert!(matches!(denied, Err(CommandError::Denied(_))));
            assert!(calls.is_empty());

            drop(calls);
            let root = Principal::Local { uid: 0, pid: None };
            let too_late = api.call(root, Command::Status {}, None).await;
            assert!(matches!(too_late, Err(CommandError::Stopping)));
        });
    }
}
