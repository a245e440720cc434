//! Rollouts: each one's [`machine`], joined to the members, the source files, the disk and the bus.
//! All of this runs on the hub's thread.
//!
//! | To follow | Read |
//! |---|---|
//! | an edited file or a changed target | [`scan`], [`sources`] |
//! | a check or a turn, and its report | [`machine`], [`messages`], [`returns`] |
//! | an operator's command | [`commands`], [`dry_run`], [`status`] |
//! | what outlives the master | [`state`], [`stored`] |

mod commands;
mod dry_run;
mod machine;
mod messages;
mod returns;
mod scan;
mod sources;
mod state;
mod status;
mod stored;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;

use anyhow::Result;
use saltern_common::{MinionId, map};
use saltern_protocol::Presence;
use tokio::sync::{Mutex, Notify};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use dry_run::DryRun;
use machine::{Conditions, Instruction, InstructionKind, Rollout, RolloutEvent};
use messages::ExtensionSync;
use scan::{SCAN_INTERVAL, Scan};
use sources::Sources;
use state::State;

use crate::events::Bus;
use crate::format::v1::rollouts as v1;
use crate::jobs::Jobs;
use crate::members::Members;
use crate::members::availability::Group;
use crate::metrics::Metrics;
use crate::shared::LiveConfig;
use crate::state::{RecordKind, Store, Writer};
use crate::sys::clock;
use crate::sys::throttle::Outage;
use crate::workers::WorkerClient;

const RECORD: RecordKind = RecordKind {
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
    /// The nodegroups that must keep some members alive.
    groups: RefCell<Vec<Group>>,
    last_scan: RefCell<Option<Scan>>,
    /// A scan holds this lock, so that its results never overwrite those of a newer one.
    scan_lock: Mutex<()>,
    /// The dry runs that are under way, by ticket.
    dry_runs: RefCell<HashMap<u64, DryRun>>,
    /// The minions that were lately told to sync the extension.
    syncs: RefCell<HashMap<MinionId, ExtensionSync>>,
    writer: Writer<v1::State>,
    is_unsaved: Cell<bool>,
    /// Why the last save failed, if it did.
    save_error: RefCell<Option<String>>,
    /// No member is sent a turn unless [`run`](Self::run) is at work.
    is_running: Cell<bool>,
    /// Makes the rollouts advance before the next scan is due.
    wake: Notify,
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
            jobs,
            workers,
            members,
            state: RefCell::default(),
            sources: RefCell::default(),
            groups: RefCell::default(),
            last_scan: RefCell::default(),
            scan_lock: Mutex::default(),
            dry_runs: RefCell::default(),
            syncs: RefCell::default(),
            writer: Writer::new(store.record(RECORD)),
            is_unsaved: Cell::new(false),
            save_error: RefCell::default(),
            is_running: Cell::new(false),
            wake: Notify::new(),
        })
    }

    pub(crate) fn load(&self) -> Result<()> {
        self.state.replace(self.writer.load()?.unwrap_or_default().into());
        Ok(())
    }

    /// Returns the state for an upgrade, and whether it has yet to be saved.
    pub(crate) fn pack(&self) -> (v1::State, bool) {
        // Events are not carried over, so they are fired before the upgrade.
        self.fire_events();
        (self.to_stored(), self.is_unsaved.get())
    }

    pub(crate) fn unpack(&self, (stored, is_unsaved): (v1::State, bool)) {
        self.state.replace(stored.into());
        self.is_unsaved.set(is_unsaved);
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
            if let Some(error) = outage.begins(self.advance().await) {
                log::error!("cannot store the rollouts, so their turns wait: {error:#}");
            }
            stop.run_until_cancelled(timeout(SCAN_INTERVAL, self.wake.notified())).await;
        }
        self.is_running.set(false);
    }

    /// The members that the rollouts have down, and that a leave therefore cannot count on.
    pub(crate) fn members_down(&self) -> BTreeSet<MinionId> {
        self.state.borrow().down_members(None).map(|(id, _)| id.clone()).collect()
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
                rollout.members.remove(minion);
            }
            self.is_unsaved.set(true);
        }
        self.wake.notify_one();
    }

    fn to_stored(&self) -> v1::State {
        v1::State::from(&*self.state.borrow())
    }

    /// Only `advance` clears `is_unsaved`. If a command did, a turn could be sent while the
    /// command's save is still under way, and that save could then fail.
    async fn save(&self) -> Result<()> {
        let saved = self.writer.save(|| self.to_stored()).await;
        if saved.is_err() {
            self.is_unsaved.set(true);
        }
        self.save_error.replace(saved.as_ref().err().map(|error| format!("{error:#}")));
        saved
    }

    /// Advances every rollout, saves the state, and sends the instructions, in that order. A turn
    /// is on the disk before its member is told of it, so that a crash cannot free its slot.
    async fn advance(&self) -> Result<()> {
        let names: Vec<_> = self.state.borrow().rollouts.keys().cloned().collect();
        let to_send: Vec<_> = names.iter().map(|name| (name, self.advance_one(name))).collect();
        self.fire_events();

        let saved = if self.is_unsaved.take() { self.save().await } else { Ok(()) };

        for (name, instructions) in to_send {
            for (minion, instruction) in instructions {
                if saved.is_ok() || instruction.kind() == InstructionKind::Check {
                    self.send_instruction(name, &minion, instruction.ticket());
                } else if let Some(rollout) = self.state.borrow_mut().rollouts.get_mut(name) {
                    rollout.withhold_turn(&minion);
                }
            }
        }
        saved
    }

    fn advance_one(&self, name: &str) -> Vec<(MinionId, Instruction)> {
        if self.state.borrow().is_finished_job(name) {
            return Vec::new();
        }
        let instructions = self.with_rollout(name, Rollout::advance).unwrap_or_default();

        // Just after the master's start no member is connected, but the job must wait for them.
        let is_expected = |id: &MinionId| self.members.describe(id).status == Presence::Alive;
        let state = &mut *self.state.borrow_mut();
        if let Some(job) = state.jobs.get_mut(name)
            && let Some(rollout) = state.rollouts.get(name)
            && rollout.is_over(is_expected)
        {
            job.is_over = true;
            self.is_unsaved.set(true);
        }
        instructions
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

        let mut down_elsewhere = BTreeMap::new();
        for (id, down_for) in state.down_members(Some(name)) {
            let greatest = down_elsewhere.entry(id.clone()).or_insert(down_for);
            *greatest = down_for.max(*greatest);
        }

        let is_settled = |sources: &Sources| sources.is_settled(running.generation());
        let are_sources_settled =
            job.is_some() || self.sources.borrow().get(name).is_some_and(is_settled);
        let is_unsettled =
            policy.is_none() || !are_sources_settled || self.scan_error(name).is_some();

        action(&Conditions {
            now: clock::now(),
            policy: policy.unwrap_or_default(),
            drift_check: service.map(|_| settings.drift_check),
            is_unsettled,
            groups: &self.groups.borrow(),
            is_up: &|id| self.members.is_up(id),
            down_elsewhere: &down_elsewhere,
            random: &random,
        })
    }

    /// Logs, fires and counts each step that the rollouts have taken since the last call.
    fn fire_events(&self) {
        for (service, rollout) in &mut self.state.borrow_mut().rollouts {
            for RolloutEvent { step, member, reason } in std::mem::take(&mut rollout.events) {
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
                self.is_unsaved.set(true);
            }
        }
    }
}
