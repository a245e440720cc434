//! Rollouts: each one's [`machine`], joined to the members, the source files, the disk and the bus.
//! It lives on the hub's thread.

mod commands;
mod machine;
mod member;
mod messages;
mod sources;
mod status;
mod targeting;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use saltern_common::{Map, MinionId, map};
use saltern_config::services::Policy;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, Notify};
use tokio::task::spawn_local;
use tokio::time::timeout;

use commands::Preview;
use machine::{Question, Rollout, Step, World};
use messages::ExtensionSync;
use sources::{SURVEY_INTERVAL, Sources, Survey};

use crate::bus::Bus;
use crate::clock;
use crate::control::protocol::Presence;
use crate::members::Members;
use crate::members::availability::Group;
use crate::premises::private_dir;
use crate::shared::Shared;
use crate::state_file::StateFile;
use crate::throttle::Outage;

const VERSION: u64 = 1;

pub(crate) struct Rollouts {
    shared: Arc<Shared>,
    bus: Bus,
    members: Rc<Members>,
    state: RefCell<State>,
    sources: RefCell<HashMap<String, Sources>>,
    groups: RefCell<Vec<Group>>,
    last_survey: RefCell<Option<Survey>>,
    /// Held during a survey, so that an older one never lands on a newer one.
    surveying: Mutex<()>,
    /// The dry runs that are under way, by ticket.
    previews: RefCell<HashMap<u64, Preview>>,
    /// The minions that were lately told to sync the extension.
    syncs: RefCell<HashMap<MinionId, ExtensionSync>>,
    file: StateFile,
    is_unsaved: Cell<bool>,
    /// Why the last save failed, if it did.
    save_error: RefCell<Option<String>>,
    stirred: Notify,
}

/// For an upgrade: the state, and whether the disk lacks it.
pub(crate) type Luggage = (State, bool);

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct State {
    rollouts: BTreeMap<String, Rollout>,
    /// What the rollouts that are not a service's are to run.
    jobs: BTreeMap<String, Job>,
    jobs_started: u64,
}

#[derive(Clone, Serialize, Deserialize)]
struct Job {
    definition: serde_json::Value,
    policy: Policy,
    returns: BTreeMap<MinionId, serde_json::Value>,
    /// Those that were away then are not given it later.
    is_over: bool,
}

impl State {
    fn remove_job(&mut self, name: &str) {
        self.jobs.remove(name);
        self.rollouts.remove(name);
    }

    /// The members that the rollouts have down. A job that is over has no way to bring one back.
    fn down(&self, except: Option<&str>) -> impl Iterator<Item = (&MinionId, bool)> {
        let counts = move |name: &str| {
            Some(name) != except && self.jobs.get(name).is_none_or(|job| !job.is_over)
        };
        self.rollouts
            .iter()
            .filter(move |(name, _)| counts(name))
            .flat_map(|(_, rollout)| rollout.down())
    }
}

fn draw() -> u64 {
    RandomState::new().hash_one(())
}

impl Rollouts {
    pub(crate) fn new(shared: &Arc<Shared>, bus: &Bus, members: &Rc<Members>) -> Rc<Self> {
        let file = StateFile::new(
            private_dir(&shared.running().config().cachedir).join("rollouts.json"),
            VERSION,
        );
        Rc::new(Self {
            shared: Arc::clone(shared),
            bus: bus.clone(),
            members: Rc::clone(members),
            state: RefCell::default(),
            sources: RefCell::default(),
            groups: RefCell::default(),
            previews: RefCell::default(),
            last_survey: RefCell::default(),
            surveying: Mutex::default(),
            syncs: RefCell::default(),
            save_error: RefCell::default(),
            file,
            is_unsaved: Cell::new(false),
            stirred: Notify::new(),
        })
    }

    pub(crate) fn load(&self) -> Result<()> {
        let stored =
            self.file.load("pauses are forgotten; members still know what they are owed")?;
        self.unpack((stored.unwrap_or_default(), false));
        Ok(())
    }

    pub(crate) fn pack(&self) -> Luggage {
        self.announce_steps();
        (self.state.borrow().clone(), self.is_unsaved.get())
    }

    pub(crate) fn unpack(&self, (state, is_unsaved): Luggage) {
        self.state.replace(state);
        self.is_unsaved.set(is_unsaved);
        self.tell_members();
    }

    pub(crate) fn begin(self: &Rc<Self>) {
        spawn_local(Rc::clone(self).tend());
    }

    pub(crate) fn pillar_changed(&self, minion: &MinionId) {
        self.state.borrow_mut().rollouts.values_mut().for_each(|rollout| rollout.recheck(minion));
    }

    /// Its key was deleted or replaced. Whoever has its id next starts afresh.
    pub(crate) fn forget(&self, minion: &MinionId) {
        let state = &mut *self.state.borrow_mut();
        for (name, rollout) in &mut state.rollouts {
            if state.jobs.contains_key(name) {
                rollout.dismiss(minion);
            } else {
                rollout.members.remove(minion);
            }
            self.is_unsaved.set(true);
        }
        self.stirred.notify_one();
    }

    /// Only `advance` clears `is_unsaved`. If a command did, a turn could be sent while the
    /// command's save is still under way, and that save could then fail.
    async fn save(&self) -> Result<()> {
        let saved = self.file.save(|| self.state.borrow().clone()).await;
        if saved.is_err() {
            self.is_unsaved.set(true);
        }
        self.save_error.replace(saved.as_ref().err().map(|error| format!("{error:#}")));
        saved
    }

    async fn tend(self: Rc<Self>) {
        let mut outage = Outage::default();
        while !self.shared.is_stopping() {
            if self.is_survey_due() {
                self.survey().await;
            }
            if let Some(error) = outage.begins(self.advance().await) {
                log::error!("cannot store the rollouts, so their turns wait: {error:#}");
            }
            let _ = timeout(SURVEY_INTERVAL, self.stirred.notified()).await;
        }
    }

    /// A turn is on the disk before its member hears of it, so that a crash cannot free its slot.
    async fn advance(&self) -> Result<()> {
        let names: Vec<_> = self.state.borrow().rollouts.keys().cloned().collect();
        let questions: Vec<_> = names.iter().map(|name| (name, self.advance_one(name))).collect();
        self.tell_members();
        self.announce_steps();
        let saved = if self.is_unsaved.take() { self.save().await } else { Ok(()) };
        for (name, questions) in questions {
            for (minion, question) in questions {
                if saved.is_ok() || matches!(question, Question::Check { .. }) {
                    self.ask(name, &minion, question.ticket());
                } else if let Some(rollout) = self.state.borrow_mut().rollouts.get_mut(name) {
                    rollout.withhold_turn(&minion);
                }
            }
        }
        saved
    }

    fn advance_one(&self, name: &str) -> Vec<(MinionId, Question)> {
        if self.state.borrow().jobs.get(name).is_some_and(|job| job.is_over) {
            return Vec::new();
        }
        let questions = self.with_rollout(name, Rollout::advance).unwrap_or_default();
        let state = &mut *self.state.borrow_mut();
        if let Some((job, rollout)) = state.jobs.get_mut(name).zip(state.rollouts.get(name)) {
            // Just after the master's start, nobody is up, and yet nobody is away.
            job.is_over = rollout.is_over(|id| self.members.describe(id).status == Presence::Alive);
            self.is_unsaved.set(self.is_unsaved.get() || job.is_over);
        }
        questions
    }

    fn with_rollout<T>(
        &self,
        name: &str,
        change: impl FnOnce(&mut Rollout, &World<'_>) -> T,
    ) -> Option<T> {
        // It is taken out, because its world is made from the rest of the state.
        let mut rollout = self.state.borrow_mut().rollouts.remove(name)?;
        let result = self.in_world(name, |world| change(&mut rollout, world));
        self.state.borrow_mut().rollouts.insert(name.into(), rollout);
        Some(result)
    }

    fn in_world<T>(&self, name: &str, look: impl FnOnce(&World<'_>) -> T) -> T {
        let (running, state) = (self.shared.running(), self.state.borrow());
        let own = &running.config().saltern;
        let (service, job) = (own.services.named(name), state.jobs.get(name));
        let policy = service.map(|service| service.policy).or(job.map(|job| job.policy));
        let mut elsewhere = BTreeMap::new();
        for (id, is_in_turn) in state.down(Some(name)) {
            *elsewhere.entry(id.clone()).or_default() |= is_in_turn;
        }
        let is_settled = job.is_some()
            || self.sources.borrow().get(name).is_some_and(|sources| sources.is_settled(&running));
        look(&World {
            now: clock::now(),
            policy: policy.unwrap_or_default(),
            drift_check: service.map(|_| own.drift_check),
            is_unsettled: policy.is_none() || !is_settled || self.survey_error(name).is_some(),
            groups: &self.groups.borrow(),
            is_up: &|id| self.members.is_up(id),
            elsewhere: &elsewhere,
            draw: &draw,
        })
    }

    fn tell_members(&self) {
        self.members
            .in_rollout
            .replace(self.state.borrow().down(None).map(|(id, _)| id.clone()).collect());
    }

    fn announce_steps(&self) {
        for (service, rollout) in &mut self.state.borrow_mut().rollouts {
            for Step { name, member, reason } in std::mem::take(&mut rollout.steps) {
                let level = if matches!(name, "failed" | "broken" | "overdue") {
                    log::Level::Error
                } else {
                    log::Level::Info
                };
                log::log!(
                    level,
                    "rollout of {service}: {} {name} {reason}",
                    member.as_ref().map_or("", MinionId::as_str)
                );
                let data: Map = map! { "service" => service, "rollout" => rollout.number, "id" => member.as_ref(), "reason" => reason };
                self.bus.fire(&format!("saltern/rollout/{service}/{name}"), data);
                self.shared.metrics.rollout_step(name);
                self.is_unsaved.set(true);
            }
        }
    }
}
