//! The workers' part in preparing a reload. Each is *offered* the candidate, and compiles and holds
//! it while it goes on serving. So a generation that the workers cannot take is rejected, and a
//! commit has nothing left that can fail.

use std::time::{Duration, Instant};

use saltern_protocol::WorkerState;

use super::{Action, Pool, Worker, WorkerId};

/// The time that the workers have for an offer. It is long enough to replace one that has stopped.
const DEADLINE: Duration = Duration::from_secs(15);

pub(super) struct Offer {
    made: Instant,
    /// The number of workers that died before they had answered.
    pub(super) deaths: usize,
    is_accepted: bool,
}

impl Pool {
    /// Offers the candidate to every worker, which leads to exactly one [`Action::Verdict`].
    pub(crate) fn offer(&mut self, now: Instant) {
        self.last_offer += 1;
        self.offer = Some(Offer { made: now, deaths: 0, is_accepted: false });
        for (id, worker) in &mut self.workers {
            worker.holds_offer = false;
            if worker.has_greeted {
                // Compiling may take long, so it is the ping that finds a worker which has stopped.
                worker.ping_sent.get_or_insert(now);
                self.actions.extend([Action::SendOffer(*id, self.last_offer), Action::Ping(*id)]);
            }
        }
    }

    /// Takes a worker's answer to an offer. Without a `refusal`, the worker holds the candidate.
    pub(crate) fn offer_answered(
        &mut self,
        id: WorkerId,
        offer: u64,
        refusal: Option<String>,
        now: Instant,
    ) {
        let is_open = self.offer.is_some() && offer == self.last_offer;
        let Some(worker) = self.heard_from(id, now) else { return };
        if !is_open {
            return;
        }
        match refusal {
            None => worker.holds_offer = true,
            Some(cause) => self.refuse_offer(cause),
        }
    }

    pub(crate) fn withdraw_offer(&mut self) {
        self.offer = None;
        for (id, worker) in self.workers.iter_mut().filter(|(_, worker)| worker.has_greeted) {
            worker.holds_offer = false;
            self.actions.push(Action::WithdrawOffer(*id));
        }
    }

    /// Gives the verdict on the open offer, once there is one.
    pub(super) fn decide_offer(&mut self, now: Instant) {
        let serving = self.count(WorkerState::Serving);
        let Some(offer) = self.offer.as_mut().filter(|offer| !offer.is_accepted) else { return };

        // If the candidate is what kills workers, those that happen to survive prove too little.
        let needed = if offer.deaths == 0 { 1 } else { self.size };
        let is_compiling =
            |worker: &Worker| worker.state() == WorkerState::Serving && !worker.holds_offer;

        if serving >= needed && !self.workers.values().any(is_compiling) {
            offer.is_accepted = true;
            self.actions.push(Action::Verdict(Ok(())));
        } else if offer.deaths > self.size + 1 {
            let cause = format!("{} of them died as they read it", offer.deaths);
            self.refuse_offer(cause);
        } else if now >= offer.made + DEADLINE {
            // A worker that is still compiling may never finish, so it is replaced.
            for worker in self.workers.values_mut().filter(|worker| is_compiling(worker)) {
                worker.is_outdated = true;
            }
            let seconds = DEADLINE.as_secs();
            let cause = format!("they had not read it in {seconds} s, with {serving} running");
            self.refuse_offer(cause);
        }
    }

    fn refuse_offer(&mut self, cause: String) {
        if self.offer.as_ref().is_some_and(|offer| !offer.is_accepted) {
            self.withdraw_offer();
            self.actions.push(Action::Verdict(Err(cause)));
        }
    }
}
