//! The hub's turns before, during and after its service.

use std::mem::take;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use saltern_config::cluster::EnginePlacement;
use saltern_protocol::WorkerState;
use tokio::time::timeout;

use super::Hub;
use crate::sys::systemd;
use crate::workers::WorkerEvent;

const START_DEADLINE: Duration = Duration::from_secs(30);
const UPGRADE_DEADLINE: Duration = Duration::from_secs(4);
/// The wait for engines has a limit, because not every engine reads the bus.
const ENGINES_DEADLINE: Duration = Duration::from_secs(5);
const CLUSTER_DEADLINE: Duration = Duration::from_secs(30);
/// A stop waits this long for the requests in flight.
const DRAIN_DEADLINE: Duration = Duration::from_secs(20);
/// Each later step of a stop waits this long.
const FLUSH_DEADLINE: Duration = Duration::from_secs(2);
const NO_WORKERS: &str = "the workers do not start; the log says why";

impl Hub {
    /// Returns once every worker is ready, or a stop was asked for.
    pub(crate) async fn start_workers(&mut self) -> Result<()> {
        let is_done = |hub: &Self| !hub.pool.is_replacing() || hub.is_stopping();
        ensure!(self.run_until(Some(START_DEADLINE), is_done).await, NO_WORKERS);
        Ok(())
    }

    /// Returns as soon as one worker is ready, because during an upgrade minions are waiting.
    pub(crate) async fn start_first_worker(&mut self) -> Result<()> {
        let is_done = |hub: &Self| {
            let is_any_ready =
                hub.pool.workers().any(|worker| worker.state == WorkerState::Serving);
            is_any_ready || !hub.pool.is_replacing() || hub.is_stopping()
        };
        ensure!(self.run_until(Some(UPGRADE_DEADLINE), is_done).await, NO_WORKERS);
        Ok(())
    }

    /// Minions fire their start events as soon as they are served, and engines must not miss those.
    pub(crate) async fn wait_for_engines(&mut self) {
        let running = self.parts.live.running();
        let cluster = running.config().saltern.cluster.as_ref();
        let runs_engines = running.host.is_some()
            && cluster.is_none_or(|cluster| cluster.engines == EnginePlacement::All);
        let engines = if runs_engines { running.config().plugins.engines.len() } else { 0 };
        let is_done =
            |hub: &Self| hub.parts.event_sockets.reader_count() >= engines || hub.is_stopping();
        self.run_until(Some(ENGINES_DEADLINE), is_done).await;
    }

    /// Takes turns until `is_ready`, for a limited time, before minions are served.
    pub(crate) async fn wait_for_cluster(&mut self, is_ready: impl Fn() -> bool) {
        if !self.run_until(Some(CLUSTER_DEADLINE), |hub| is_ready() || hub.is_stopping()).await {
            log::warn!("serving before this master has caught up with its cluster");
        }
    }

    /// Returns when a stop is asked for.
    pub(crate) async fn serve(&mut self) {
        self.run_until(None, Self::is_stopping).await;
    }

    pub(crate) async fn stop(mut self) {
        systemd::stopping();
        log::info!("stopping, with {} requests to finish", self.pending.len());
        self.parts.members.fire_master_leaving(take(&mut self.leave_notice));
        self.enqueue_reactions(Instant::now());
        self.parts.network.stop_listening();
        // The accept loops take what the kernel still holds, and those connections count too.
        tokio::task::yield_now().await;

        let is_drained = |hub: &Self| hub.pending.is_empty() && hub.parts.network.is_drained();
        if !self.run_until(Some(DRAIN_DEADLINE), is_drained).await {
            log::warn!("stopped with {} requests unanswered", self.pending.len());
        }

        self.settle_copies(None);
        while self.parts.jobs.release_rekeyed(Timestamp::MAX) {}
        let is_flushed = |Self { parts, .. }: &Self| {
            parts.python.returners.is_flushed()
                && parts.event_sockets.is_flushed()
                && parts.jobs.is_flushed()
        };
        self.run_until(Some(FLUSH_DEADLINE), is_flushed).await;
        if let Ok(Err(error)) = timeout(FLUSH_DEADLINE, self.parts.members.save()).await {
            log::error!("the latest leaves, tags and queued jobs are lost: {error:#}");
        }
        if let Ok(Err(error)) = timeout(FLUSH_DEADLINE, self.parts.rollouts.save_to_disk()).await {
            log::error!("the latest pauses and aborts of rollouts are lost: {error:#}");
        }

        self.parts.audit.writer.flush().await;
        self.processes.kill_all();
        let _ = timeout(FLUSH_DEADLINE, self.reap_workers()).await;
    }

    async fn reap_workers(&mut self) {
        while !self.processes.is_empty() {
            if let Some(WorkerEvent::Ended { id, .. }) = self.inbox.workers.recv().await {
                self.processes.forget(id);
            }
        }
    }
}
