//! What only one master of a fleet may do at a time: rollouts, the schedule, and key rotation.
//!
//! They can be stopped, and started again, while the rest of the master serves on.

use std::io;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use saltern_cluster::Revision;
use saltern_common::lock;
use tokio::sync::mpsc;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::keys::{KeyRotator, KeyUpdate};
use crate::python::Engines;
use crate::rollouts::Rollouts;
use crate::shared::LiveConfig;
use crate::sys::tasks::TaskGroup;

pub(crate) struct Duties {
    pub(crate) live: LiveConfig,
    pub(crate) rollouts: Rc<Rollouts>,
    pub(crate) scheduler: Engines,
    pub(crate) rotator: Arc<Mutex<KeyRotator>>,
    pub(crate) key_updates: mpsc::Sender<KeyUpdate>,
}

impl Duties {
    /// The duties run until the group that this returns is stopped, or `stop` is cancelled.
    pub(crate) fn start(&self, stop: &CancellationToken) -> io::Result<TaskGroup> {
        let tasks = TaskGroup::new(stop);
        tasks.spawn_local(Rc::clone(&self.rollouts).run(tasks.token().clone()));

        let scheduler = self.scheduler.clone();
        let group = tasks.clone();
        tasks.repeat("schedule", move || scheduler.reconcile(&group))?;

        // The leader of a cluster rotates the key in etcd instead.
        if self.live.running().config().saltern.cluster.is_some() {
            return Ok(tasks);
        }
        let live = self.live.clone();
        let rotator = Arc::clone(&self.rotator);
        let key_updates = self.key_updates.clone();
        tasks.repeat("key rotation", move || {
            lock(&rotator).rotate_if_due(live.running().config(), &key_updates)
        })?;
        Ok(tasks)
    }

    /// Does the duties during each term in which this master leads its cluster, until `stop`.
    pub(crate) async fn follow(
        self,
        mut terms: watch::Receiver<Option<Revision>>,
        stop: CancellationToken,
    ) {
        while let Ok(term) = terms.wait_for(Option::is_some).await.map(|term| *term) {
            let tasks = match self.start(&stop) {
                Ok(tasks) => tasks,
                Err(error) => return log::error!("cannot start the leader's duties: {error}"),
            };
            let _ = terms.wait_for(|now| *now != term).await;
            tasks.stop().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use saltern_common::crypto::Secret;

    use super::*;
    use crate::events::testing::recorded_bus;
    use crate::jobs::testing::jobs;
    use crate::members::testing::{members, workers_of};
    use crate::metrics::Metrics;
    use crate::python::{Calls, EngineKind};
    use crate::shared::testing::{live_config, on_hub_thread};
    use crate::shared::{EventSender, UpgradeGate};
    use crate::state::Store;

    fn duties(live: &LiveConfig, key_updates: mpsc::Sender<KeyUpdate>) -> Duties {
        let running = live.running();
        let store = Store::new(running.config());
        let (bus, _) = recorded_bus(live);
        let jobs = jobs(live, &bus);
        let workers = workers_of(&[]);
        let members = members(live, &bus, &jobs, workers.clone());
        let events = EventSender::new(mpsc::channel(1).0);
        let gate = UpgradeGate::default();
        let calls = Calls::new(live.clone(), Metrics::new(), gate, events, mpsc::channel(1).0);
        let rotator = KeyRotator::open(running.config(), &store, Secret::new("")).unwrap();
        Duties {
            live: live.clone(),
            rollouts: Rollouts::new(
                live.clone(),
                Metrics::new(),
                &store,
                bus,
                jobs,
                workers,
                members,
            ),
            scheduler: Engines::new(
                EngineKind::Scheduler,
                live.clone(),
                calls,
                crate::shared::Lead::default(),
            ),
            rotator: Arc::new(Mutex::new(rotator)),
            key_updates,
        }
    }

    #[test]
    fn duties_leave_nothing_running_when_stopped_and_work_again_when_started() {
        on_hub_thread(async {
            let (live, _root) = live_config("publish_session: 1\nschedule: {job: {seconds: 9}}");
            let (sender, mut updates) = mpsc::channel(8);
            let duties = duties(&live, sender);
            let stop = CancellationToken::new();

            for _ in 0..2 {
                let epoch = lock(&duties.rotator).keys().epoch;
                let term = duties.start(&stop).unwrap();
                while !matches!(
                    updates.recv().await,
                    Some(KeyUpdate::Rotated(keys)) if keys.epoch > epoch
                ) {}

                term.stop().await;
                assert_eq!(Rc::strong_count(&duties.rollouts), 1);
                assert_eq!(Arc::strong_count(&duties.rotator), 1);
                assert!(!stop.is_cancelled());
            }
        });
    }
}
