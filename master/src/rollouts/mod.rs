//! Rollouts: each one's [`machine`], joined to the members, the source files, the disk and the bus.
//! All of this runs on the hub's thread.
//!
//! | To follow | Read |
//! |---|---|
//! | an edited file or a changed target | [`scan`], [`sources`] |
//! | a check or a turn, and its report | [`machine`], [`groups`], [`messages`], [`returns`] |
//! | an operator's command | [`commands`], [`dry_run`], [`status`] |
//! | the leader of a cluster, and the other masters | [`shared`] |
//! | what outlives the master | [`state`], [`records`], [`stored`] |

mod commands;
mod dry_run;
mod groups;
mod machine;
mod messages;
mod records;
mod returns;
mod scan;
mod shared;
mod sources;
mod state;
mod status;
mod stored;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;

use anyhow::Result;
use dry_run::DryRun;
use machine::{Advance, Conditions, InstructionKind, Rollout, RolloutEvent};
use messages::ExtensionSync;
use saltern_common::{MinionId, map};
use saltern_config::strategy::Strategy;
use saltern_protocol::Presence;
use scan::{SCAN_INTERVAL, Scan};
use sources::Sources;
use state::State;
use tokio::sync::{Mutex, Notify};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::events::Bus;
use crate::format::v1::rollouts as v1;
use crate::format::v2::RolloutRecord;
use crate::jobs::Jobs;
use crate::members::Members;
use crate::metrics::Metrics;
use crate::peers::Peers;
use crate::shared::CommandError;
use crate::shared::LiveConfig;
use crate::state::{Found, RecordKind, Store, Writer};
use crate::sys::clock;
use crate::sys::throttle::Outage;
use crate::sys::turns::{SLICE, take_last};
use crate::workers::WorkerClient;

const RECORDS: RecordKind = RecordKind {
    name: "rollouts",
    version: 1,
    if_lost: "pauses are forgotten; members still know what they are owed",
};

pub(crate) struct Rollouts {
    live: LiveConfig,
    metrics: Metrics,
    bus: Bus,
    jobs: Rc<Jobs>,
    workers: WorkerClient,
    members: Rc<Members>,
    state: RefCell<State>,
    /// What the scans have found of each service, by its name.
    sources: RefCell<HashMap<String, Sources>>,
    last_scan: RefCell<Option<Scan>>,
    /// A scan holds this lock, so that its results never overwrite those of a newer one.
    scan_lock: Mutex<()>,
    /// The dry runs that are under way, by ticket.
    dry_runs: RefCell<HashMap<u64, DryRun>>,
    /// The minions that were lately told to sync the extension.
    syncs: RefCell<HashMap<MinionId, ExtensionSync>>,
    writer: Writer<RolloutRecord>,
    /// Why the last save failed, if it did.
    save_error: RefCell<Option<String>>,
    /// No member is sent a turn unless [`run`](Self::run) is at work.
    is_running: Cell<bool>,
    /// Makes the rollouts advance before the next scan is due.
    wake: Notify,
    peers: Option<Rc<Peers>>,
    replica: shared::Replica,
    /// Saves to etcd go one at a time, so that an older record never lands on a newer one.
    share_lock: Mutex<()>,
}

fn random() -> u64 {
    RandomState::new().hash_one(())
}

impl Rollouts {
    pub(crate) fn new(
        live: LiveConfig,
        metrics: Metrics,
        store: &Store,
        bus: Bus,
        jobs: Rc<Jobs>,
        workers: WorkerClient,
        members: Rc<Members>,
    ) -> Rc<Self> {
        Rc::new(Self {
            live,
            metrics,
            bus,
            peers: jobs.peers.clone(),
            jobs,
            workers,
            members,
            state: RefCell::default(),
            sources: RefCell::default(),
            last_scan: RefCell::default(),
            scan_lock: Mutex::default(),
            dry_runs: RefCell::default(),
            syncs: RefCell::default(),
            writer: Writer::new(store, RECORDS),
            save_error: RefCell::default(),
            is_running: Cell::new(false),
            wake: Notify::new(),
            replica: shared::Replica::default(),
            share_lock: Mutex::default(),
        })
    }

    pub(crate) fn load(&self) -> Result<()> {
        self.state.replace(match self.writer.load::<v1::State>()? {
            Found::OldFile(file) => file.into(),
            Found::Records(records) => State::assemble(records),
        });
        if self.peers.is_some() {
            self.begin_as_follower();
        }
        Ok(())
    }

    /// Returns the state for an upgrade, and that it has yet to be saved: the next binary may be
    /// one that keeps it elsewhere.
    pub(crate) fn pack(&self) -> (v1::State, bool) {
        while !self.catch_up() {}
        // Events are not carried over, so they are fired before the upgrade.
        self.fire_events();
        // In a cluster, the next binary begins a term of its own from the records in etcd.
        if self.peers.is_some() {
            return (v1::State::default(), false);
        }
        (v1::State::from(&*self.state.borrow()), true)
    }

    pub(crate) fn unpack(&self, (stored, _): (v1::State, bool)) {
        if self.peers.is_none() {
            self.state.replace(stored.into());
            self.writer.rewrite();
        }
    }

    /// Scans and advances the rollouts until `stop` is cancelled. An advance that has begun is
    /// finished, so no turn is stored without being sent.
    pub(crate) async fn run(self: Rc<Self>, stop: CancellationToken) {
        let mut outage = Outage::default();
        self.is_running.set(true);
        while !stop.is_cancelled() {
            if self.is_scan_due() && stop.run_until_cancelled(self.scan()).await.is_none() {
                break;
            }
            if let Some(Err(error)) = stop.run_until_cancelled(self.find_groups()).await
                && self.metrics.may_log("groups")
            {
                log::error!("cannot look up the groups of `spread_by`, so turns wait: {error}");
            }
            if let Some(error) = outage.begins(self.advance().await)
                && !matches!(error.downcast_ref(), Some(CommandError::NotLeader))
            {
                log::error!("cannot store the rollouts, so their turns wait: {error:#}");
            }
            stop.run_until_cancelled(timeout(SCAN_INTERVAL, self.wake.notified())).await;
            stop.run_until_cancelled(self.jobs.until_backlog_is_short()).await;
        }
        self.is_running.set(false);
    }

    /// Returns once the rollouts know of every change to the members, and the members know whom the
    /// rollouts have down. That holds until the caller next waits.
    pub(crate) async fn caught_up(&self) {
        while !self.catch_up() {
            tokio::task::yield_now().await;
        }
    }

    /// Does a slice of that work, and returns whether nothing is left.
    fn catch_up(&self) -> bool {
        let mut is_done = self.pass_on_changes();
        let mut budget = SLICE;
        let names = self.state.borrow().open_names();
        for name in names {
            let catch_up = |rollout: &mut Rollout, conditions: &Conditions<'_>| {
                rollout.catch_up(conditions, &mut budget)
            };
            is_done &= self.with_rollout(&name, catch_up).unwrap_or(true);
        }
        self.drop_removed_services();
        // A member that was dropped just now may have been down.
        let state = self.state.borrow();
        is_done
            && state.released.is_empty()
            && state.rollouts.values().all(|rollout| rollout.members.down_changes.is_empty())
    }

    /// Tells every rollout of a slice of the members that have come, gone, been taken down or been
    /// given back. Returns whether that was the last slice.
    fn pass_on_changes(&self) -> bool {
        let state = &mut *self.state.borrow_mut();
        let mut changed = take_last(&mut state.released, SLICE);
        for rollout in state.rollouts.values_mut() {
            let room = SLICE - changed.len();
            changed
                .extend(std::iter::from_fn(|| rollout.members.down_changes.pop_first()).take(room));
        }
        for id in &changed {
            let mut availability = self.members.availability.borrow_mut();
            match state.holder_of(id) {
                Some(rollout) => availability.take_down(id, rollout),
                None => availability.give_back(id, self.members.is_up(id)),
            }
        }

        changed.extend(self.members.take_changed());
        for name in state.open_names() {
            if let Some(rollout) = state.rollouts.get_mut(&name) {
                rollout.backlog.observe(changed.iter().cloned());
            }
        }
        changed.len() < SLICE
    }

    pub(crate) fn pillar_changed(&self, minion: &MinionId) {
        for rollout in self.state.borrow_mut().rollouts.values_mut() {
            rollout.recheck(minion);
        }
    }

    /// Forgets a minion whose key was deleted or replaced. The next holder of its id starts afresh.
    pub(crate) fn forget(&self, minion: &MinionId) {
        let state = &mut *self.state.borrow_mut();
        for (name, rollout) in &mut state.rollouts {
            if state.jobs.contains_key(name) {
                rollout.mark_key_lost(minion);
            } else {
                rollout.forget(minion);
            }
        }
        self.wake.notify_one();
    }

    pub(crate) async fn save(&self) -> Result<()> {
        let saved = match &self.peers {
            Some(peers) => self.save_to_etcd(peers).await.map_err(Into::into),
            None => self.writer.save(self).await,
        };
        self.save_error.replace(saved.as_ref().err().map(|error| format!("{error:#}")));
        saved
    }

    pub(crate) async fn save_to_disk(&self) -> Result<()> {
        if self.peers.is_some() { self.writer.save(&self.replica).await } else { self.save().await }
    }

    /// Advances every rollout, saves the state, and sends the turns, in that order. A turn is on
    /// the disk before its member is told of it, so that a crash cannot free its slot.
    async fn advance(&self) -> Result<()> {
        let mut turns = Vec::new();
        let mut has_more = false;
        let names = self.state.borrow().open_names();
        for name in &names {
            self.caught_up().await;
            let advance = self.advance_one(name);
            self.fire_events();
            has_more |= advance.has_more;
            let was_busy = !advance.instructions.is_empty();
            for (minion, instruction) in advance.instructions {
                match instruction.kind() {
                    InstructionKind::Check => {
                        self.send_instruction(name, &minion, instruction.ticket());
                    }
                    InstructionKind::Turn => turns.push((name, minion, instruction.ticket())),
                }
            }
            if was_busy {
                tokio::task::yield_now().await;
            }
        }
        self.fire_events();

        let saved = self.save().await;
        for (name, minion, ticket) in turns {
            if saved.is_ok() {
                self.send_instruction(name, &minion, ticket);
            } else if let Some(rollout) = self.state.borrow_mut().rollouts.get_mut(name) {
                rollout.withhold_turn(&minion);
            }
        }
        if has_more && saved.is_ok() {
            self.wake.notify_one();
        }
        saved
    }

    fn advance_one(&self, name: &str) -> Advance {
        let advance = self.with_rollout(name, Rollout::advance).unwrap_or_default();
        let is_over = self.with_rollout(name, |rollout, conditions| {
            rollout.is_over() && !rollout.waits_for_window(conditions)
        });
        if is_over == Some(true) {
            self.state.borrow_mut().end_job(name);
        }
        advance
    }

    fn with_rollout<T>(
        &self,
        name: &str,
        change: impl FnOnce(&mut Rollout, &Conditions<'_>) -> T,
    ) -> Option<T> {
        // The rollout is taken out, because its conditions borrow the rest of the state.
        let mut rollout = self.state.borrow_mut().rollouts.remove(name)?;
        let result = self.with_conditions(name, |conditions| change(&mut rollout, conditions));
        self.state.borrow_mut().rollouts.insert(name.into(), rollout);
        Some(result)
    }

    fn with_conditions<T>(&self, name: &str, action: impl FnOnce(&Conditions<'_>) -> T) -> T {
        let running = self.live.running();
        let settings = &running.config().saltern;
        let state = self.state.borrow();
        let service = settings.services.named(name);
        let job = state.jobs.get(name);
        let policy = service.map(|service| service.policy).or(job.map(|job| job.policy));

        let strategy =
            service.map(|service| &service.strategy).or(job.and_then(|job| job.strategy.as_ref()));
        let is_settled = |sources: &Sources| sources.is_settled(running.generation());
        let are_sources_settled =
            job.is_some() || self.sources.borrow().get(name).is_some_and(is_settled);
        let is_unsettled =
            strategy.is_none() || !are_sources_settled || self.scan_error(name).is_some();

        action(&Conditions {
            name,
            now: clock::now(),
            policy: policy.unwrap_or_default(),
            strategy: strategy.unwrap_or(&Strategy::default()),
            drift_check: service.map(|_| settings.drift_check),
            is_unsettled,
            availability: &self.members.availability,
            is_up: &|id| self.members.is_up(id),
            is_expected: &|id| self.members.status(id) == Presence::Alive,
            down_elsewhere: &|id| state.down_for(id, name),
            random: &random,
        })
    }

    /// Logs, fires and counts each step that the rollouts have taken since the last call.
    fn fire_events(&self) {
        for (service, rollout) in &mut self.state.borrow_mut().rollouts {
            for event in std::mem::take(&mut rollout.events) {
                rollout.add_to_history(&event, clock::now());
                let RolloutEvent { step, member, reason } = event;
                let level = if step.is_error() { log::Level::Error } else { log::Level::Info };
                let id = member.as_ref().map_or("", MinionId::as_str);
                log::log!(level, "rollout of {service}: {id} {} {reason}", step.name());

                let data = map! {
                    "service" => service,
                    "rollout" => rollout.number,
                    "id" => member.as_ref(),
                    "reason" => reason,
                };
                self.bus.fire(&format!("saltern/rollout/{service}/{}", step.name()), data);
                self.metrics.rollout_step(step.name());
            }
        }
    }
}
