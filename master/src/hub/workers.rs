//! Tells the pool what happens to the workers, and does what it decides.

use std::time::Instant;

use saltern_common::ipc::Lane;
use saltern_common::ipc::{Generation, Snapshot, ToMaster, ToWorker};
use tokio::sync::oneshot;

use super::{Commit, Confirmation, Hub};
use crate::workers::{Action, Death, WorkerEvent, WorkerId};

/// A reload's candidate, which the workers compile and hold until it is committed.
pub(super) struct Offer {
    snapshot: Snapshot,
    /// The reloader waits here until it is told whether every worker could compile it.
    verdict: Option<oneshot::Sender<Result<(), String>>>,
}

impl Hub {
    pub(super) fn offer(
        &mut self,
        snapshot: Snapshot,
        verdict: oneshot::Sender<Result<(), String>>,
        now: Instant,
    ) {
        self.pool.offer(now);
        self.offer = Some(Offer { snapshot, verdict: Some(verdict) });
    }

    pub(super) fn withdraw_offer(&mut self) {
        self.pool.withdraw_offer();
        self.offer = None;
    }

    /// Swaps the generation. The pool tells each worker to swap before it sends that worker another
    /// request, so no later request sees the old generation.
    pub(super) fn commit(
        &mut self,
        commit: Commit,
        confirmation: oneshot::Sender<Confirmation>,
        now: Instant,
    ) {
        if self.is_stopping() {
            return;
        }
        let Commit { running, listeners, touches_pillar } = commit;
        if touches_pillar && running.config().saltern.refresh_pillar {
            let before = self.parts.live.running();
            self.parts.refresher.add_outdated(before.snapshot.settings.clone());
        }
        self.pool.commit(running.generation(), running.config().worker_threads.count(), now);
        self.parts.live.swap(running);
        self.parts.network.listen(&listeners);
        self.offer = None;
        self.awaiting_confirmation = Some(confirmation);
    }

    pub(super) fn restart_workers(&mut self, waiter: oneshot::Sender<()>) {
        self.pool.replace(None);
        self.awaiting_restart.retain(|waiter| !waiter.is_closed());
        self.awaiting_restart.push(waiter);
    }

    pub(super) fn handle_worker_event(&mut self, event: WorkerEvent, now: Instant) {
        match event {
            WorkerEvent::Message(id, message) => self.handle_worker_message(id, message, now),
            WorkerEvent::Ended { id, death, status } => {
                let was_unexpected = self.pool.died(id, death, now);
                if was_unexpected {
                    let pid = self.processes.pid(id);
                    log::error!("worker {pid} died ({status}); its requests go to another");
                    self.parts.metrics.workers_lost.inc();
                }
                self.processes.forget(id);
            }
        }
    }

    fn handle_worker_message(&mut self, id: WorkerId, message: ToMaster, now: Instant) {
        match message {
            ToMaster::Hello => self.pool.greeted(id, now),
            ToMaster::Considered(offer, refusal) => {
                self.pool.offer_answered(id, offer, refusal, now);
            }
            ToMaster::Confirmed(generation) => self.pool.confirmed(id, generation, now),
            ToMaster::Pong => self.pool.ponged(id, now),
            ToMaster::Retiring if self.is_stopping() => {}
            ToMaster::Retiring => self.pool.replace(Some(id)),
            ToMaster::Responses(responses) => {
                for (request, response) in responses {
                    // The request may have been given to another worker meanwhile.
                    if self.pool.answered(id, request, now) {
                        self.handle_response(request, response, now);
                    }
                }
            }
        }
    }

    pub(super) async fn advance_pool(&mut self, now: Instant) {
        self.drop_abandoned(now);
        let is_pausing = self.is_pausing_for_upgrade(now);
        for lane in Lane::ALL {
            self.pool.set_paused(lane, is_pausing || self.reply_budget.is_spent(lane));
        }
        let actions = self.pool.advance(now);
        if let Some(due) = self.pool.next_batch(now) {
            self.tick.reset_at(due.into());
        }
        for action in actions {
            self.perform(action, now).await;
        }
        if !self.awaiting_restart.is_empty() && !self.pool.is_replacing() {
            for waiter in self.awaiting_restart.drain(..) {
                let _ = waiter.send(());
            }
        }
    }

    async fn perform(&mut self, action: Action, now: Instant) {
        match action {
            Action::Spawn(id) => {
                if let Err(error) = self.processes.spawn(id) {
                    log::error!("cannot start a worker: {error:#}");
                    self.pool.died(id, Death::Crashed, now);
                }
            }
            Action::Kill(id, fault) => {
                if let Some(fault) = fault {
                    log::error!("worker {} {fault}, and is replaced", self.processes.pid(id));
                    self.parts.metrics.workers_lost.inc();
                }
                self.processes.kill(id);
            }
            Action::Ping(id) => self.tell(id, ToWorker::Ping).await,
            Action::SendKeys(id) => self.tell(id, ToWorker::Keys(self.keys.clone())).await,
            Action::SendSnapshot(id) => {
                let snapshot = self.parts.live.running().snapshot.clone();
                self.tell(id, ToWorker::Snapshot(snapshot)).await;
            }

            Action::Send(id, batch) => self.send_requests(id, batch, now).await,
            Action::GiveUp(request) => self.give_up(request),

            Action::SendOffer(id, number) => {
                if let Some(offer) = &self.offer {
                    self.tell(id, ToWorker::Offer(number, offer.snapshot.clone())).await;
                }
            }
            Action::Verdict(verdict) => self.report_verdict(verdict),
            Action::WithdrawOffer(id) => self.tell(id, ToWorker::WithdrawOffer).await,
            Action::AdoptOffer(id) => self.tell(id, ToWorker::Adopt).await,
            Action::Confirmed(generation) => self.confirm(generation, Confirmation::Served),
            Action::Unserved(generation) => self.confirm(generation, Confirmation::NoWorkers),
        }
    }

    async fn tell(&mut self, id: WorkerId, message: ToWorker) {
        self.processes.send(id, &[message]).await;
    }

    fn report_verdict(&mut self, verdict: Result<(), String>) {
        let reloader = self.offer.as_mut().and_then(|offer| offer.verdict.take());
        if verdict.is_err() {
            self.offer = None;
        }
        if let Some(reloader) = reloader {
            let _ = reloader.send(verdict);
        }
    }

    fn confirm(&mut self, generation: Generation, confirmation: Confirmation) {
        let is_current = generation == self.parts.live.running().generation();
        if is_current && let Some(reloader) = self.awaiting_confirmation.take() {
            let _ = reloader.send(confirmation);
        }
    }
}
