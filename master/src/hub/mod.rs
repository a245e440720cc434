//! The master's one loop. Every request, reply, commit and rotation passes through here.
//!
//! | File | Job |
//! |---|---|
//! | [`inbox`], [`handle`] | the ways in |
//! | [`requests`] | a request's way to a worker and back, after [`triage`] has chosen its lane |
//! | [`spool`], [`reply_budget`] | bound the memory of large returns and large replies |
//! | [`launches`] | starts a job only if its sender will get the reply |
//! | [`effects`] | what a worker's response makes the master do |
//! | [`copies`] | drops an event that a minion has also sent to another master |
//! | [`workers`] | carries out what the pool decides, including a reload's offer and commit |
//! | [`life_cycle`], [`upgrade`] | the start, the stop and the hand-over |

mod copies;
mod effects;
mod handle;
mod inbox;
mod launches;
mod life_cycle;
mod pending;
mod reply_budget;
mod requests;
mod spool;
mod triage;
mod upgrade;
mod workers;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use handle::HubCommand;
pub(crate) use handle::{Commit, Confirmation, HubHandle, HubStatus};
use inbox::Input;
pub(crate) use inbox::{Inbox, Senders, channels};
use launches::Launch;
use pending::Pending;
use reply_budget::ReplyBudget;
use saltern_common::ipc::{Keys, Lane, Notice, RequestId};
use saltern_common::{MinionId, map};
use saltern_protocol::WorkerStatus;
use spool::Spool;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Interval, MissedTickBehavior};
use tokio_util::sync::CancellationToken;
use triage::Triage;
use upgrade::PendingUpgrade;
use workers::Offer;

use crate::audit::Audit;
use crate::events::{Bus, EventSockets, Reactor, SeenReturns};
use crate::index::{Index, Note};
use crate::jobs::{Jobs, PillarRefresher, own};
use crate::keys::{KeyRotator, KeyUpdate, NoticedKey};
use crate::members::Members;
use crate::metrics::Metrics;
use crate::net::Network;
use crate::peers::Peers;
use crate::python::Python;
use crate::rollouts::Rollouts;
use crate::shared::{LiveConfig, UpgradeGate};
use crate::sys::inherited_fds::InheritedFds;
use crate::sys::systemd::Watchdog;
use crate::workers::{Pool, Processes, WorkerSummary};

const TICK: Duration = Duration::from_millis(100);

/// The parts that the hub passes requests and effects between.
pub(crate) struct Parts {
    pub(crate) live: LiveConfig,
    /// This is cancelled when the master stops serving. In a cluster, it first takes its leave.
    pub(crate) stop: CancellationToken,
    pub(crate) stop_request: CancellationToken,
    pub(crate) metrics: Metrics,
    pub(crate) gate: UpgradeGate,
    pub(crate) fds: InheritedFds,
    pub(crate) network: Rc<Network>,
    /// A thread holds this while it changes keys on the disk, so the hub only ever tries the lock.
    pub(crate) rotator: Arc<Mutex<KeyRotator>>,
    pub(crate) python: Python,
    pub(crate) peers: Option<Rc<Peers>>,
    pub(crate) bus: Bus,
    pub(crate) audit: Rc<Audit>,
    pub(crate) index: Index,
    pub(crate) seen_returns: Rc<RefCell<SeenReturns>>,
    pub(crate) event_sockets: Rc<EventSockets>,
    pub(crate) reactor: Rc<Reactor>,
    pub(crate) jobs: Rc<Jobs>,
    pub(crate) refresher: Rc<PillarRefresher>,
    pub(crate) members: Rc<Members>,
    pub(crate) rollouts: Rc<Rollouts>,
}

pub(crate) struct Hub {
    parts: Rc<Parts>,
    inbox: Inbox,
    tick: Interval,
    watchdog: Watchdog,

    pool: Pool,
    processes: Processes,
    /// The keys that each new worker is sent.
    keys: Keys,

    triage: Triage,
    pending: HashMap<RequestId, Pending>,
    last_request: RequestId,
    spool: Spool,
    reply_budget: ReplyBudget,
    /// The jobs that wait for a safe moment to start.
    launches: JoinSet<Launch>,
    /// These are in the order in which they are due.
    maybe_copies: BTreeMap<(Instant, u64), copies::MaybeCopy>,
    /// Why the latest return could not be stored, if it could not.
    storage_error: Option<String>,

    offer: Option<Offer>,
    awaiting_confirmation: Option<oneshot::Sender<Confirmation>>,
    awaiting_restart: Vec<oneshot::Sender<()>>,
    upgrade: Option<PendingUpgrade>,
    /// What the master will announce when it stops.
    leave_notice: Notice,
}

impl Hub {
    pub(crate) fn new(
        parts: Rc<Parts>,
        inbox: Inbox,
        processes: Processes,
        keys: Keys,
    ) -> Result<Self> {
        let running = parts.live.running();
        let spool = Spool::start(&running.config().cachedir, inbox.spool_sender.clone())?;
        let pool_size = running.config().worker_threads.count();
        let mut tick = tokio::time::interval(TICK);
        tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            parts,
            inbox,
            tick,
            watchdog: Watchdog::new(),
            pool: Pool::new(running.generation(), pool_size, Instant::now()),
            processes,
            keys,
            triage: Triage::default(),
            pending: HashMap::new(),
            last_request: 0,
            spool,
            reply_budget: ReplyBudget::default(),
            launches: JoinSet::new(),
            maybe_copies: BTreeMap::new(),
            storage_error: None,
            offer: None,
            awaiting_confirmation: None,
            awaiting_restart: Vec::new(),
            upgrade: None,
            leave_notice: Notice::default(),
        })
    }

    /// Takes turns until `is_done`, and says whether that came within the limit.
    async fn run_until(
        &mut self,
        limit: Option<Duration>,
        is_done: impl Fn(&Self) -> bool,
    ) -> bool {
        let deadline = limit.map(|limit| Instant::now() + limit);
        let mut inputs = Vec::new();
        while !is_done(self) {
            if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                return false;
            }
            tokio::select! {
                () = self.inbox.receive(&mut inputs) => {}
                Some(Ok(launch)) = self.launches.join_next() => self.launch(launch, Instant::now()),
                () = self.reply_budget.freed() => {}
                _ = self.tick.tick() => {}
            }
            let now = Instant::now();
            for input in inputs.drain(..) {
                self.handle(input, now);
            }
            self.settle_copies(Some(now));
            self.try_upgrade(now);
            self.enqueue_reactions(now);
            self.advance_pool(now).await;
            self.spool_next(now);
            self.watchdog.feed(now);
        }
        true
    }

    fn handle(&mut self, input: Input, now: Instant) {
        match input {
            Input::Request(request) => self.enqueue(request, now),
            Input::TrustedRequest(request) => self.enqueue_trusted(request, now),
            Input::Worker(event) => self.handle_worker_event(event, now),
            Input::Spool(written) => self.handle_spooled(written, now),
            Input::Python(outcome) => self.handle_ask_outcome(outcome),
            Input::Event(event) => self.parts.bus.fire(&event.tag, event.data),
            Input::Command(command) => self.handle_command(command, now),
            Input::Keys(KeyUpdate::Rotated(keys)) => self.rotate(keys, now),
            Input::Keys(KeyUpdate::MinionKeys(changes)) => {
                for (minion, change) in changes {
                    let is_deleted = matches!(change, NoticedKey::Deleted);
                    self.parts
                        .audit
                        .notice_key(&minion, if is_deleted { "delete" } else { "accept" });
                    if is_deleted {
                        self.parts.index.note(Note::KeyDeleted(minion.clone()));
                    }
                    if let Err(error) = self.change_key(&minion, change) {
                        log::error!("{error:#}");
                    }
                }
            }
        }
    }

    fn handle_command(&mut self, command: HubCommand, now: Instant) {
        match command {
            HubCommand::Offer(snapshot, reply) => self.offer(snapshot, reply, now),
            HubCommand::WithdrawOffer => self.withdraw_offer(),
            HubCommand::Commit(commit, reply) => self.commit(commit, reply, now),
            HubCommand::RestartWorkers(reply) => self.restart_workers(reply),
            HubCommand::Upgrade(plan, failure) => self.begin_upgrade(plan, failure, now),
            HubCommand::Status(reply) => {
                let _ = reply.send(self.status(now));
            }
            HubCommand::Stop(notice, reply) => {
                self.leave_notice = notice;
                self.parts.stop_request.cancel();
                let _ = reply.send(());
            }
        }
    }

    fn change_key(&self, minion: &MinionId, change: NoticedKey) -> Result<()> {
        let has_key_gone = self.parts.members.change_key(minion, change)?;
        if has_key_gone {
            self.parts.rollouts.forget(minion);
        }
        Ok(())
    }

    /// Workers are sent the new keys ahead of any sign-in that a job under those keys can cause.
    fn rotate(&mut self, keys: Keys, now: Instant) {
        if let Err(error) = self.parts.jobs.rotate(&keys) {
            return log::error!("cannot use the new publish key: {error:#}");
        }
        self.keys = keys;
        self.pool.share_keys();
        self.parts.metrics.rotations.inc();
        if !self.parts.jobs.is_speaker() {
            return;
        }
        self.parts.bus.fire("key", map! { "rotate_aes_key" => true });

        let running = self.parts.live.running();
        if running.config().ping_on_rotate
            && let Some(ping) = own::ping_all(&running.snapshot)
        {
            self.enqueue(ping, now);
        }
    }

    fn status(&self, now: Instant) -> HubStatus {
        let describe = |worker: WorkerSummary| WorkerStatus {
            pid: self.processes.pid(worker.id),
            generation: worker.generation,
            state: worker.state,
        };
        HubStatus {
            workers: self.pool.workers().map(describe).collect(),
            crash_loop: self.pool.crash_loop(now),
            reaction_loop: self.parts.reactor.looping_tag(now),
            storage_error: self.storage_error.clone(),
            minions_connected: self.parts.jobs.connection_count(),
            event_readers: self.parts.event_sockets.reader_count(),
            requests_in_flight: self.pool.in_flight(),
            queued: Lane::ALL.map(|lane| (lane.name().into(), self.pool.queued(lane))).into(),
        }
    }

    fn is_stopping(&self) -> bool {
        self.parts.stop.is_cancelled()
    }
}
