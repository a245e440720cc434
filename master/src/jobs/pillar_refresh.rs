//! After a reload, has the minions whose pillar it changed fetch their pillar again.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use saltern_common::Value;
use saltern_common::impact::ImpactQuery;
use tokio::sync::{Notify, mpsc};
use tokio::time::sleep;

use super::own;
use crate::net::RawRequest;
use crate::shared::{CommandError, LiveConfig};
use crate::workers::{WorkerClient, impact};

/// The most generations that are compared at once, when reloads come faster than they are assessed.
const MAX_OUTDATED: usize = 8;
/// Reloads often come in runs, and a minion need only refresh after the last.
const SETTLING: Duration = Duration::from_millis(500);

pub(crate) struct PillarRefresher {
    live: LiveConfig,
    workers: WorkerClient,
    requests: mpsc::Sender<RawRequest>,
    /// The settings that minions may still have their pillar from, each as msgpack.
    outdated: RefCell<Vec<Bytes>>,
    /// The outdated settings that the refresh which is under way began with.
    in_progress: RefCell<Vec<Bytes>>,
    wake: Notify,
}

impl PillarRefresher {
    pub(crate) fn new(
        live: LiveConfig,
        workers: WorkerClient,
        requests: mpsc::Sender<RawRequest>,
    ) -> Rc<Self> {
        Rc::new(Self {
            live,
            workers,
            requests,
            outdated: RefCell::default(),
            in_progress: RefCell::default(),
            wake: Notify::new(),
        })
    }

    /// Notes that minions may have their pillar from `settings`, which are no longer in force.
    pub(crate) fn add_outdated(&self, settings: Bytes) {
        let mut outdated = self.outdated.borrow_mut();
        // The oldest settings stay, because most minions have their pillar from those.
        if outdated.len() == MAX_OUTDATED {
            outdated.remove(1);
        }
        outdated.push(settings);
        self.wake.notify_one();
    }

    /// The outdated settings for which no refresh has ended yet.
    pub(crate) fn outstanding(&self) -> Vec<Bytes> {
        [self.in_progress.borrow().clone(), self.outdated.borrow().clone()].concat()
    }

    /// This never returns.
    pub(crate) async fn run(self: Rc<Self>) {
        loop {
            self.wake.notified().await;
            sleep(SETTLING).await;
            if let Err(error) = self.refresh().await {
                log::error!("no pillar was refreshed after the reload: {error:#}");
            }
            self.in_progress.take();
        }
    }

    async fn refresh(&self) -> Result<()> {
        let before = self.outdated.take();
        if before.is_empty() {
            return Ok(());
        }
        self.in_progress.replace(before.clone());
        let after = self.live.running().snapshot.settings.clone();
        let parallel = self.live.running().config().worker_threads.count();
        let query = ImpactQuery { before, after };
        let impact = impact::assess(&self.workers, parallel, &query, Rc::default()).await?;
        let mut waiting: VecDeque<_> = impact.pillar.into_keys().chain(impact.python).collect();
        log::info!("the reload changed the pillar of {} minions", waiting.len());

        while !waiting.is_empty() {
            let running = self.live.running();
            let settings = &running.config().saltern;
            if !settings.refresh_pillar {
                break;
            }
            let count = waiting.len().min(settings.refreshes_per_second.count());
            let minions = waiting.drain(..count).map(|id| Value::from(&id)).collect();
            if let Some(request) = own::refresh_pillar(&running.snapshot, minions) {
                self.requests.send(request).await.map_err(|_| CommandError::Stopping)?;
            }
            sleep(Duration::from_secs(1)).await;
        }
        Ok(())
    }
}
