//! The master's one loop: every request, reply, commit and rotation passes through here, in order.

mod requests;
mod seen_returns;
mod triage;
mod upgrade;

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use saltern_common::crypto::PrivateKey;
use saltern_common::ipc::{
    Answer, Generation, Keys, Lane, RequestId, Snapshot, ToMaster, ToWorker,
};
use saltern_common::{Map, MinionId, Value, map, msgpack};
use tokio::sync::{mpsc, oneshot};
use tokio::time::MissedTickBehavior;

use requests::Pending;
pub(crate) use requests::Requester;
use seen_returns::SeenReturns;
use triage::Triage;

use crate::bus::Bus;
use crate::control::protocol::{CrashLoop, WorkerState, WorkerStatus};
use crate::estate::Estate;
use crate::impact::Refresher;
use crate::keeper::KeyChange;
use crate::members::Members;
use crate::net::{Accepting, Listeners, Network};
use crate::pool::{Action, Death, Pool, Processes, WorkerId};
use crate::premises::private_dir;
use crate::publisher::Publisher;
use crate::rollouts::Rollouts;
use crate::shared::{Running, Shared};
use crate::systemd::{self, Watchdog};
use crate::upgrade::Order;

pub(crate) const INBOX: usize = 1024;
const TICK: Duration = Duration::from_millis(100);
const START_DEADLINE: Duration = Duration::from_secs(30);
const UPGRADE_DEADLINE: Duration = Duration::from_secs(4);
/// Not every engine reads the bus.
const ENGINES_DEADLINE: Duration = Duration::from_secs(5);
/// For the requests in flight at a stop...
const DRAIN_DEADLINE: Duration = Duration::from_secs(20);
/// ...and then for peers to read what they have been sent.
const FLUSH_DEADLINE: Duration = Duration::from_secs(2);

pub(crate) enum Input {
    Request(Bytes, Requester),
    Worker(WorkerId, ToMaster),
    /// From the plug-in host, with the question's topic. `None` if the host has changed meanwhile.
    Answered(RequestId, Option<(String, Answer)>),
    /// Its sender left while it waited for the plug-in host.
    Abandoned(RequestId),
    WorkerEnded {
        id: WorkerId,
        death: Death,
        how: String,
    },
    /// A reload's candidate, for the workers to compile. The answer says why they cannot.
    Offer(Snapshot, oneshot::Sender<Result<(), String>>),
    WithdrawOffer,
    Commit {
        running: Arc<Running>,
        listeners: Listeners,
        /// Is told whether workers serve the generation.
        confirmed: oneshot::Sender<bool>,
        touches_minions: bool,
    },
    /// A job of the master's own.
    Publish {
        kind: &'static str,
        target: Value,
        function: &'static str,
    },
    /// For a worker, from the master itself.
    Own(Bytes, oneshot::Sender<Bytes>),
    KeysChanged(BTreeMap<MinionId, KeyChange>),
    Upgrade(Box<Order>),
    Rotate(Keys),
    Fire(String, Map),
    Describe(oneshot::Sender<Load>),
    RestartWorkers(oneshot::Sender<()>),
}

/// What the hub is doing just now.
pub(crate) struct Load {
    pub(crate) workers: Vec<WorkerStatus>,
    pub(crate) crash_loop: Option<CrashLoop>,
    pub(crate) reaction_loop: Option<String>,
    pub(crate) storage_error: Option<String>,
    pub(crate) minions_connected: usize,
    pub(crate) event_readers: usize,
    pub(crate) requests_in_flight: usize,
    pub(crate) queued: BTreeMap<String, usize>,
}

pub(crate) async fn ask<T>(
    shared: &Shared,
    question: impl FnOnce(oneshot::Sender<T>) -> Input,
) -> Option<T> {
    let (reply, answer) = oneshot::channel();
    shared.hub.send(question(reply)).await.ok()?;
    answer.await.ok()
}

pub(crate) async fn ask_worker(shared: &Shared, request: &Map) -> Result<Map> {
    let reply = ask(shared, |reply| Input::Own(msgpack::encode_map(request).into(), reply)).await;
    let reply = msgpack::decode_map(&reply.context("the master is stopping")?)
        .context("no worker could answer")?;
    match reply.text("error") {
        Some(error) => bail!("{error}"),
        None => Ok(reply),
    }
}

pub(crate) struct Hub {
    shared: Arc<Shared>,
    inbox: mpsc::Receiver<Input>,
    tick: tokio::time::Interval,
    watchdog: Watchdog,
    keys: Keys,
    pool: Pool,
    processes: Processes,
    network: Rc<Network>,
    accepting: Vec<Accepting>,
    pub(crate) members: Rc<Members>,
    pub(crate) rollouts: Rc<Rollouts>,
    pub(crate) estate: Estate,
    bus: Bus,
    refresher: Rc<Refresher>,
    triage: Triage,
    seen_returns: SeenReturns,
    pending: HashMap<RequestId, Pending>,
    last_request: RequestId,
    offered: Option<Snapshot>,
    awaiting_verdict: Option<oneshot::Sender<Result<(), String>>>,
    awaiting_confirmation: Option<oneshot::Sender<bool>>,
    awaiting_restart: Vec<oneshot::Sender<()>>,
    /// With when it was ordered.
    upgrade: Option<(Order, Instant)>,
    storage_error: Option<String>,
}

impl Hub {
    pub(crate) async fn new(
        shared: &Arc<Shared>,
        inbox: mpsc::Receiver<Input>,
        master_key: PrivateKey,
        keys: Keys,
        estate: Estate,
    ) -> Result<Self> {
        let running = shared.running();
        let bus = Bus::new(shared);
        let members = Members::new(shared, &bus, Publisher::new(shared, master_key, &keys)?);
        let mut tick = tokio::time::interval(TICK);
        tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            shared: Arc::clone(shared),
            inbox,
            tick,
            watchdog: Watchdog::new(),
            keys,
            pool: Pool::new(
                running.generation(),
                running.config().worker_threads.count(),
                Instant::now(),
            ),
            processes: Processes::listen(
                &private_dir(&running.config().sock_dir),
                shared.hub.clone(),
            )
            .await?,
            network: Network::new(shared, &members),
            accepting: Vec::new(),
            rollouts: Rollouts::new(shared, &bus, &members),
            members,
            bus,
            refresher: Refresher::spawn(shared),
            triage: Triage::default(),
            seen_returns: SeenReturns::default(),
            pending: HashMap::new(),
            last_request: 0,
            offered: None,
            awaiting_verdict: None,
            awaiting_confirmation: None,
            awaiting_restart: Vec::new(),
            upgrade: None,
            storage_error: None,
            estate,
        })
    }

    /// Returns once every worker is ready, or a stop was asked for. In an upgrade minions are waiting, and one will do.
    pub(crate) async fn start_workers(&mut self, is_upgrade: bool) -> Result<()> {
        let is_ready = |hub: &Self| {
            let has_one = hub.pool.workers().any(|(_, state, _)| state == WorkerState::Serving);
            !hub.pool.is_replacing() || hub.shared.is_stopping() || (is_upgrade && has_one)
        };
        if !self
            .run_until(Some(if is_upgrade { UPGRADE_DEADLINE } else { START_DEADLINE }), is_ready)
            .await
        {
            bail!("the workers do not start; the log says why");
        }
        Ok(())
    }

    pub(crate) fn begin(&mut self) -> Result<()> {
        self.members.begin();
        self.rollouts.begin();
        self.bus.accept(&self.estate)
    }

    /// Minions fire their start events as soon as they are served, and engines must not miss those.
    pub(crate) async fn wait_for_engines(&mut self) {
        let running = self.shared.running();
        let engines = running.host.as_ref().map_or(0, |_| running.config().plugins.engines.len());
        let all_listen = |hub: &Self| hub.bus.readers.len() >= engines || hub.shared.is_stopping();
        self.run_until(Some(ENGINES_DEADLINE), all_listen).await;
    }

    pub(crate) async fn serve(&mut self) {
        self.run_until(None, |hub| hub.shared.is_stopping()).await;
    }

    pub(crate) async fn stop(mut self) {
        systemd::stopping();
        log::info!("stopping, with {} requests to finish", self.pending.len());
        self.members.say_farewell();
        self.take_reactions(Instant::now());
        self.accepting.clear();
        tokio::task::yield_now().await;
        if !self
            .run_until(Some(DRAIN_DEADLINE), |hub| {
                hub.pending.is_empty() && hub.network.is_drained()
            })
            .await
        {
            log::warn!("stopped with {} requests unanswered", self.pending.len());
        }
        self.members.release_rekeyed_jobs(jiff::Timestamp::MAX);
        self.run_until(Some(FLUSH_DEADLINE), |hub| {
            hub.shared.plugins.stores.is_flushed()
                && hub.bus.readers.is_flushed()
                && hub.members.publisher.subscribers.is_flushed()
        })
        .await;
        if let Ok(Err(error)) = tokio::time::timeout(FLUSH_DEADLINE, self.members.save()).await {
            log::error!("cannot store the members: {error:#}");
        }
        self.processes.kill_all();
        let reaped = async {
            while !self.processes.is_empty() {
                if let Some(Input::WorkerEnded { id, .. }) = self.inbox.recv().await {
                    self.processes.forget(id);
                }
            }
        };
        let _ = tokio::time::timeout(FLUSH_DEADLINE, reaped).await;
    }

    /// Whether `done` came true in time.
    async fn run_until(&mut self, limit: Option<Duration>, done: impl Fn(&Self) -> bool) -> bool {
        let deadline = limit.map(|limit| Instant::now() + limit);
        let mut inputs = Vec::new();
        while !done(self) {
            if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                return false;
            }
            tokio::select! {
                _ = self.inbox.recv_many(&mut inputs, 64) => {}
                _ = self.tick.tick() => {}
            }
            let now = Instant::now();
            inputs.drain(..).for_each(|input| self.take(input, now));
            self.try_upgrade(now);
            self.take_reactions(now);
            let actions = self.pool.advance(now);
            if let Some(due) = self.pool.next_batch(now) {
                self.tick.reset_at(due.into());
            }
            for action in actions {
                self.perform(action, now).await;
            }
            if !self.awaiting_restart.is_empty() && !self.pool.is_replacing() {
                self.awaiting_restart.drain(..).for_each(|waiter| _ = waiter.send(()));
            }
            self.watchdog.feed(now);
        }
        true
    }

    fn take(&mut self, input: Input, now: Instant) {
        match input {
            Input::Request(payload, requester) => self.enqueue(payload, requester, now),
            Input::Answered(request, answer) => self.resume(request, answer),
            Input::Abandoned(request) => _ = self.dequeue(request),
            Input::Worker(id, ToMaster::Hello) => self.pool.greeted(id, now),
            Input::Worker(id, ToMaster::Confirmed(generation)) => {
                self.pool.confirmed(id, generation, now)
            }
            Input::Worker(id, ToMaster::Considered(offer, refusal)) => {
                self.pool.considered(id, offer, refusal, now)
            }
            Input::Worker(id, ToMaster::Pong) => self.pool.ponged(id, now),
            Input::Worker(id, ToMaster::Retiring) if !self.shared.is_stopping() => {
                self.pool.replace(Some(id))
            }
            Input::Worker(_, ToMaster::Retiring) => {}
            Input::Worker(id, ToMaster::Responses(responses)) => {
                for (request, response) in responses {
                    if self.pool.answered(id, request, now) {
                        self.finish(request, response, now);
                    }
                }
            }
            Input::WorkerEnded { id, death, how } => {
                if self.pool.died(id, death, now) {
                    log::error!(
                        "worker {} died ({how}); its requests go to another",
                        self.processes.pid(id)
                    );
                    self.shared.metrics.workers_lost.inc();
                }
                self.processes.forget(id);
            }
            Input::Offer(snapshot, verdict) => {
                self.pool.offer(now);
                self.offered = Some(snapshot);
                self.awaiting_verdict = Some(verdict);
            }
            Input::WithdrawOffer => {
                self.pool.withdraw_offer();
                self.offered = None;
            }
            Input::Commit { running, listeners, confirmed, touches_minions }
                if !self.shared.is_stopping() =>
            {
                if touches_minions && running.config().saltern.refresh_pillar {
                    self.refresher.outdate(self.shared.running().snapshot.settings.clone());
                }
                self.pool.commit(
                    running.generation(),
                    running.config().worker_threads.count(),
                    now,
                );
                self.shared.running.store(running);
                self.listen(&listeners);
                self.offered = None;
                self.awaiting_confirmation = Some(confirmed);
            }
            Input::Commit { .. } => {}
            Input::Publish { kind, target, function } => self.publish(kind, target, function, now),
            Input::Own(payload, reply) => self.enqueue_own(payload, reply, now),
            Input::KeysChanged(changes) => {
                for (minion, change) in changes {
                    if let Err(error) = self.change_key(&minion, change) {
                        log::error!("{error:#}");
                    }
                }
            }
            Input::Upgrade(order) => self.upgrade = Some((*order, now)),
            Input::Rotate(keys) => self.rotate(keys, now),
            Input::Fire(tag, data) => self.bus.fire(&tag, data),
            Input::Describe(reply) => _ = reply.send(self.describe(now)),
            Input::RestartWorkers(waiter) => {
                self.pool.replace(None);
                self.awaiting_restart.retain(|waiter| !waiter.is_closed());
                self.awaiting_restart.push(waiter);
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
            Action::SendKeys(id) => {
                self.processes.send(id, &[ToWorker::Keys(self.keys.clone())]).await
            }
            Action::SendSnapshot(id) => {
                self.processes
                    .send(id, &[ToWorker::Snapshot(self.shared.running().snapshot.clone())])
                    .await
            }
            Action::SendOffer(id, number) => {
                if let Some(snapshot) = self.offered.clone() {
                    self.processes.send(id, &[ToWorker::Offer(number, snapshot)]).await;
                }
            }
            Action::AdoptOffer(id) => self.processes.send(id, &[ToWorker::Adopt]).await,
            Action::WithdrawOffer(id) => self.processes.send(id, &[ToWorker::WithdrawOffer]).await,
            Action::Verdict(verdict) => {
                self.offered.take_if(|_| verdict.is_err());
                if let Some(reloader) = self.awaiting_verdict.take() {
                    let _ = reloader.send(verdict);
                }
            }
            Action::Ping(id) => self.processes.send(id, &[ToWorker::Ping]).await,
            Action::Send(id, batch) => self.send(id, batch, now).await,
            Action::Kill(id, fault) => {
                if let Some(fault) = fault {
                    log::error!("worker {} {fault}, and is replaced", self.processes.pid(id));
                    self.shared.metrics.workers_lost.inc();
                }
                self.processes.kill(id);
            }
            Action::GiveUp(request) => self.give_up(request),
            Action::Confirmed(generation) => self.confirm(generation, true),
            Action::Unserved(generation) => self.confirm(generation, false),
        }
    }

    fn confirm(&mut self, generation: Generation, is_served: bool) {
        let is_current = generation == self.shared.running().generation();
        if let Some(reloader) = self.awaiting_confirmation.take_if(|_| is_current) {
            let _ = reloader.send(is_served);
        }
    }

    fn change_key(&self, minion: &MinionId, change: KeyChange) -> Result<()> {
        if self.members.change_key(minion, change)? {
            self.rollouts.forget(minion);
        }
        Ok(())
    }

    /// Workers are sent the new keys ahead of any sign-in that a job under them can cause.
    fn rotate(&mut self, keys: Keys, now: Instant) {
        if let Err(error) = self.members.rotate(&keys) {
            return log::error!("cannot use the new publish key: {error:#}");
        }
        self.keys = keys;
        self.pool.share_keys();
        self.shared.metrics.rotations.inc();
        self.bus.fire("key", map! { "rotate_aes_key" => true });
        if self.shared.running().config().ping_on_rotate {
            self.publish("glob", "*".into(), "test.ping", now);
        }
    }

    pub(crate) fn listen(&mut self, listeners: &Listeners) {
        let mut before = std::mem::take(&mut self.accepting);
        for (role, listener) in &listeners.active {
            let kept = before
                .extract_if(.., |old| old.role == *role && Arc::ptr_eq(&old.listener, listener))
                .next();
            match kept.map_or_else(|| self.network.accept(*role, Arc::clone(listener)), Ok) {
                Ok(accepting) => self.accepting.push(accepting),
                Err(error) => log::error!("cannot accept connections for {role:?}: {error}"),
            }
        }
    }

    fn describe(&self, now: Instant) -> Load {
        Load {
            workers: self
                .pool
                .workers()
                .map(|(id, state, generation)| WorkerStatus {
                    pid: self.processes.pid(id),
                    generation,
                    state,
                })
                .collect(),
            crash_loop: self.pool.crash_loop(now),
            reaction_loop: self.bus.reactor.borrow().looping_tag(now).map(Into::into),
            storage_error: self.storage_error.clone(),
            minions_connected: self.members.publisher.subscribers.len(),
            event_readers: self.bus.readers.len(),
            requests_in_flight: self.pool.in_flight(),
            queued: Lane::ALL.map(|lane| (lane.name().into(), self.pool.queued(lane))).into(),
        }
    }
}
