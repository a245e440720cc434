//! What each control command does.

use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use crossbeam_channel::Sender;
use nix::sys::signal::Signal;
use nix::unistd::{Uid, User};
use saltern_common::impact::{Impact, Question};
use saltern_config::{Files, Problem, Shown};
use saltern_store::KeyStore;
use serde_json::{Value as Json, json, to_value};
use tokio::net::unix::UCred;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::protocol::{Command, Generations, Remotes, Site, Status, Workers};
use crate::disk_threads::DiskThreads;
use crate::hub::{self, Input};
use crate::members::Members;
use crate::premises::private_dir;
use crate::reload::{Asker, History, Order, needing_restart};
use crate::rollouts::Rollouts;
use crate::shared::Shared;
use crate::{impact, plugins, state_file, upgrade};

const DISK_DEADLINE: Duration = Duration::from_secs(10);
const RESTART_DEADLINE: Duration = Duration::from_secs(300);
const STOPPING: &str = "the master is stopping";

pub(super) struct Commands {
    pub(super) shared: Arc<Shared>,
    pub(super) members: Rc<Members>,
    pub(super) rollouts: Rc<Rollouts>,
    pub(super) orders: Sender<(Order, Asker)>,
    pub(super) upgrades: Sender<upgrade::Asker>,
    pub(super) threads: Threads,
}

/// By what the work may hang on.
pub(super) struct Threads {
    config_files: DiskThreads,
    cache: DiskThreads,
    lookups: DiskThreads,
}

impl Default for Threads {
    fn default() -> Self {
        Self {
            config_files: DiskThreads::new(2),
            cache: DiskThreads::new(2),
            lookups: DiskThreads::new(2),
        }
    }
}

impl Commands {
    pub(super) async fn run(
        &self,
        command: Command,
        peer: UCred,
        connection: BorrowedFd<'_>,
    ) -> Result<Json> {
        let running = self.shared.running();
        Ok(match command {
            Command::Status {} => to_value(self.status().await?)?,
            Command::Reload { dry_run } => {
                self.order(if dry_run { Order::DryRun } else { Order::Reload }, "command", peer)
                    .await?
            }
            Command::ConfigRollback { generation } => {
                self.order(Order::Rollback(generation), "rollback", peer).await?
            }
            Command::ConfigShow { all } => {
                let generation = running.generation();
                let settings = move || {
                    let loaded = &running.loaded;
                    Shown::of(
                        &loaded.files,
                        &if all {
                            loaded.resolved_for_show()
                        } else {
                            loaded.files.settings.clone()
                        },
                    )
                };
                let mut shown = to_value(off_loop(&self.threads.lookups, settings).await?)?;
                shown["generation"] = generation.into();
                shown
            }
            Command::ConfigHistory {} => to_value(Generations {
                generations: off_loop(&self.threads.cache, move || {
                    History::new(&running.config().cachedir).entries()
                })
                .await??,
            })?,
            Command::WorkersRestart {} => {
                let restarted =
                    timeout(RESTART_DEADLINE, hub::ask(&self.shared, Input::RestartWorkers)).await;
                restarted
                    .context(
                        "the workers are still being replaced; `saltern status` shows how far",
                    )?
                    .context(STOPPING)?;
                to_value(Workers {
                    workers: hub::ask(&self.shared, Input::Describe)
                        .await
                        .context(STOPPING)?
                        .workers,
                })?
            }
            Command::GitUpdate {} => {
                let (shared, (done, fetched)) = (Arc::clone(&self.shared), oneshot::channel());
                std::thread::Builder::new().name("git".into()).spawn(move || {
                    let remotes = crate::remotes::Remotes::fetch_all(&shared, &running);
                    done.send(Remotes { remotes })
                })?;
                to_value(fetched.await?)?
            }
            Command::Members { selection, status } => {
                to_value(self.members.list(&selection, &status).await?)?
            }
            Command::MemberCanLeave { id } => {
                to_value(self.members.ask_leave(&id, None, false).await?)?
            }
            Command::MemberLeave { id, notice, force } => {
                to_value(self.members.ask_leave(&id, Some(notice), force).await?)?
            }
            Command::MemberReturn { id } => to_value(self.members.cancel_leave(&id).await?)?,
            Command::MemberTag { id, tags } => to_value(self.members.tag(&id, tags).await?)?,
            Command::RolloutList {} => to_value(self.rollouts.list().await?)?,
            Command::RolloutStatus { service } => to_value(self.rollouts.status(&service).await?)?,
            Command::RolloutStart { service, dry_run: true } => {
                to_value(self.rollouts.preview(&service).await?)?
            }
            Command::RolloutStart { service, .. } | Command::RolloutResume { service } => {
                to_value(self.rollouts.resume(&service).await?)?
            }
            Command::RolloutPause { service } => to_value(self.rollouts.pause(&service).await?)?,
            Command::RolloutAbort { service } => to_value(self.rollouts.abort(&service).await?)?,
            Command::RolloutRun { job } => to_value(self.rollouts.run(job).await?)?,
            Command::Upgrade {} => {
                // If it goes ahead, it is the next binary that answers.
                let (refusal, refused) = oneshot::channel();
                let asker = upgrade::Asker {
                    connection: Some(connection.try_clone_to_owned()?),
                    refusal: Some(refusal),
                };
                self.upgrades.try_send(asker).ok().context("another upgrade is waiting")?;
                to_value(refused.await.context(STOPPING)?)?
            }
            Command::Stop { notice } => {
                self.members.farewell.replace(notice);
                crate::signals::raise(Signal::SIGTERM);
                json!({ "pid": std::process::id() })
            }
            Command::Site {} => to_value(Site::of(running.config()))?,
        })
    }

    async fn order(&self, order: Order, trigger: &'static str, peer: UCred) -> Result<Json> {
        let (reply, report) = oneshot::channel();
        let asker = Asker {
            trigger,
            user: Some(off_loop(&self.threads.lookups, move || user_name(peer)).await?),
            reply: Some(reply),
        };
        self.orders
            .try_send((order, asker))
            .ok()
            .context("too many reloads are waiting; try again")?;
        let mut report = Arc::unwrap_or_clone(report.await.context(STOPPING)?);
        if let Some(after) = report.tried.take() {
            let question =
                Question { before: vec![self.shared.running().snapshot.settings.clone()], after };
            match if impact::may_touch_minions(&report.changes) {
                impact::assess(&question).await
            } else {
                Ok(Impact::default())
            } {
                Ok(impact) => report.impact = Some(impact),
                Err(error) => report.warnings.push(Problem::new(format!(
                    "cannot tell which minions this touches: {error:#}"
                ))),
            }
        }
        Ok(to_value(report)?)
    }

    async fn keys_error(&self) -> Option<String> {
        let pki_dir = self.shared.running().config().pki_dir.clone();
        let look =
            move || KeyStore::new(&pki_dir).accepted_dir().err().map(|error| error.to_string());
        off_loop(&self.threads.config_files, look).await.unwrap_or_default()
    }

    async fn status(&self) -> Result<Status> {
        let shared = Arc::clone(&self.shared);
        let on_disk = off_loop(&self.threads.config_files, move || {
            let mut files = Files::read(&shared.config_dir).with_overrides(&shared.overrides);
            files.looked_up = shared.running().loaded.files.looked_up.clone();
            saltern_host::compile(files, &shared.config_dir)
        })
        .await;
        let load = hub::ask(&self.shared, Input::Describe).await.context(STOPPING)?;
        let running = self.shared.running();
        let dir = private_dir(&running.config().cachedir);
        let (pending_changes, file_errors) = match on_disk {
            Ok(Ok(loaded)) => {
                let changes = loaded.changes_since(&running.loaded);
                (
                    changes.iter().map(|change| change.path.clone()).collect(),
                    needing_restart(&loaded, &changes),
                )
            }
            Ok(Err(rejection)) => (Vec::new(), rejection.errors),
            Err(error) => (Vec::new(), vec![Problem::new(error.to_string())]),
        };
        Ok(Status {
            pid: std::process::id(),
            release: env!("CARGO_PKG_VERSION").into(),
            generation: running.generation(),
            restored_from: running.restored_from,
            files_differ: !pending_changes.is_empty() || !file_errors.is_empty(),
            pending_changes,
            file_errors,
            last_reload: (**self.shared.last_reload.load()).clone(),
            workers: load.workers,
            crash_loop: load.crash_loop,
            reaction_loop: load.reaction_loop,
            remotes: self.shared.remotes.status(running.config()),
            python: plugins::status(&self.shared),
            storage_error: load.storage_error,
            keys_error: self.keys_error().await,
            set_aside: off_loop(&self.threads.cache, move || state_file::set_aside(&dir))
                .await
                .unwrap_or_default(),
            events_dropped: self.shared.metrics.dropped("event").get(),
            minions_connected: load.minions_connected,
            event_readers: load.event_readers,
            requests_in_flight: load.requests_in_flight,
            queued: load.queued,
        })
    }
}

async fn off_loop<T: Send + 'static>(
    threads: &DiskThreads,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let done = async { threads.reserve().await?.run(work).await };
    timeout(DISK_DEADLINE, done).await.context("the disk does not answer")?
}

/// With the login that it came from, where the kernel knows one: `root (alice)` after sudo.
fn user_name(peer: UCred) -> String {
    let name = |uid: u32| {
        User::from_uid(Uid::from_raw(uid))
            .ok()
            .flatten()
            .map_or_else(|| uid.to_string(), |user| user.name)
    };
    let login = peer.pid().and_then(|pid| {
        std::fs::read_to_string(format!("/proc/{pid}/loginuid")).ok()?.parse().ok()
    });
    match login.filter(|login| ![peer.uid(), u32::MAX].contains(login)) {
        Some(login) => format!("{} ({})", name(peer.uid()), name(login)),
        None => name(peer.uid()),
    }
}
