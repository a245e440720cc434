//! This master's lease, and the leadership that hangs on it.
//!
//! A lease alone excludes nobody, because a frozen master outlives its own. So a master begins to
//! lead by writing the leader's record, and each of its later writes is conditional on that one.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use saltern_cluster::{LeaseId, Revision, Transaction};
use saltern_protocol::StepDown;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::Cluster;
use crate::format::v1::cluster::records::{ALIVE, IDENTITY, LEADER, MASTERS, Master, SEEDED};
use crate::shared::CommandError;
use crate::sys::throttle::Outage;

const LEASE: Duration = Duration::from_secs(3);
const RENEWAL_INTERVAL: Duration = Duration::from_millis(500);
const RETRY_DELAY: Duration = Duration::from_millis(100);
const STEP_INTERVAL: Duration = Duration::from_millis(250);
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
const SUCCESSOR_WAIT: Duration = Duration::from_secs(1);
const SUCCESSOR_POLL: Duration = Duration::from_millis(50);
/// How long a master waits to see its own write, or its successor at work.
pub(super) const ECHO_DEADLINE: Duration = Duration::from_secs(5);

type Result<T> = std::result::Result<T, CommandError>;

#[derive(Default)]
pub(super) struct Election {
    /// The lease lasts at least until then.
    lease_ends: Cell<Option<Instant>>,
    /// Whoever begins or ends a term holds this. It says whether the rollouts are at work.
    office: Mutex<bool>,
    /// This is set when the master is about to exit, and wants no lease any more.
    is_over: Cell<bool>,
}

impl Cluster {
    pub(super) async fn keep_lease(self: Rc<Self>) {
        let agreement = &self.peers.agreement;
        let etcd = &agreement.records.etcd;
        while !self.election.is_over.get() {
            self.settings(|settings| etcd.configure(&settings.etcd));
            let asked = Instant::now();
            let lease = match agreement.lease.get() {
                Some(lease) => etcd.renew(lease).await.map(|exists| exists.then_some(lease)),
                None => etcd.grant(LEASE).await.map(Some),
            };
            if let Ok(lease) = lease {
                agreement.lease.set(lease);
                self.election.lease_ends.set(lease.map(|_| asked + LEASE));
                if lease.is_none() {
                    agreement.end_term();
                } else if agreement.acting.borrow().is_some() {
                    agreement.lead.hold_until(asked + LEASE);
                }
                self.peers.changed.notify_waiters();
            }
            sleep(if matches!(lease, Ok(Some(_))) { RENEWAL_INTERVAL } else { RETRY_DELAY }).await;
        }
    }

    pub(super) async fn give_up_lease(&self) {
        let agreement = &self.peers.agreement;
        self.election.is_over.set(true);
        agreement.end_term();
        if let (Some(lease), Ok(())) = (agreement.lease.take(), agreement.require_etcd()) {
            let _ = agreement.records.etcd.revoke(lease).await;
        }
    }

    pub(super) async fn campaign(self: Rc<Self>) {
        while !self.election.is_over.get() {
            if let Err(error) = self.take_step().await {
                log::debug!("the election waits: {error}");
                sleep(RETRY_DELAY).await;
            } else {
                let _ = timeout(STEP_INTERVAL, self.peers.changed.notified()).await;
            }
        }
    }

    async fn take_step(&self) -> Result<()> {
        let mut is_in_office = self.election.office.lock().await;
        let agreement = &self.peers.agreement;
        if *is_in_office && agreement.term().is_none() {
            agreement.end_term();
            self.parts.rollouts.stop_leading();
            *is_in_office = false;
            log::info!("this master no longer leads");
        }
        agreement.require_etcd()?;
        let is_valid = self.election.lease_ends.get().is_some_and(|end| Instant::now() < end);
        let Some(lease) = agreement.lease.get().filter(|_| is_valid) else { return Ok(()) };
        self.enlist(lease).await?;

        let leader = self.masters.borrow().leader.clone();
        if *is_in_office {
            let must_yield = self.is_leaving() || self.is_isolated();
            if must_yield && self.successor().is_some() {
                self.hand_over().await?;
            }
        } else if leader.as_ref().map_or_else(|| self.may_lead(), |leader| leader.lease == lease) {
            *is_in_office = true;
            self.begin_term(leader.map_or(0, |leader| leader.term), lease).await?;
        }
        Ok(())
    }

    /// Enters this master as alive, and writes again what an emptied etcd has lost of it.
    async fn enlist(&self, lease: LeaseId) -> Result<()> {
        let name = &self.peers.name;
        let agreement = &self.peers.agreement;
        let address = self.settings(|settings| settings.advertise.clone());
        if self.followed.borrow().seeder.is_none() {
            let mut seed = Transaction::default();
            self.commit_and_follow(seed.if_at(IDENTITY, 0).put(IDENTITY, &self.identity)).await?;
        }
        let mut entry = Transaction::default();
        {
            let masters = self.masters.borrow();
            if masters.lease_of(name) == Some(lease) && masters.record(name).is_some() {
                agreement.has_enlisted.set(true);
                return Ok(());
            }
            if masters.running_at(name).is_some_and(|running| *running != address) {
                return Err(CommandError::Refused("another master has this one's name".into()));
            }
            let before = masters.record(name).cloned().unwrap_or_default();
            let mut record = Master { slot: self.peers.slot, has_served: true, ..before };
            record.address.clone_from(&address);
            if !agreement.has_enlisted.get() {
                record.leave = None;
                record.is_stopping = false;
            }
            entry.if_unchanged_since(MASTERS, agreement.followed.get());
            entry.put(&format!("{MASTERS}{name}"), &record);
            entry.put_leased(&format!("{ALIVE}{name}"), &address, lease);
        }
        self.commit_and_follow(&entry).await?;
        agreement.has_enlisted.set(true);
        Ok(())
    }

    /// Returns once this master has taken up its own changes, and so all earlier ones.
    async fn commit_and_follow(&self, transaction: &Transaction) -> Result<Revision> {
        let revision = self.peers.agreement.commit(transaction).await?;
        let revision = revision.ok_or_else(|| CommandError::Busy("another was quicker".into()))?;
        if self.has_followed(revision).await {
            Ok(revision)
        } else {
            Err(CommandError::TimedOut("etcd does not report the change".into()))
        }
    }

    pub(crate) async fn has_followed(&self, revision: Revision) -> bool {
        let has_followed = || self.peers.agreement.followed.get() >= revision;
        self.peers.wait_until(ECHO_DEADLINE, has_followed).await
    }

    fn may_lead(&self) -> bool {
        let followed = self.followed.borrow();
        let has_records = followed.is_seeded || followed.seeder.as_ref() == Some(&self.peers.name);
        let is_last_resort = !self.departure.get().is_stopping && self.successor().is_none();
        has_records && !self.is_isolated() && (!self.is_leaving() || is_last_resort)
    }

    /// Returns the first master after this one, in the order of names, that could lead.
    pub(super) fn successor(&self) -> Option<String> {
        let mut names = self.masters.borrow().others_alive(&self.peers.name);
        if !self.is_isolated() {
            let dependable = self.peers.dependable();
            let has_etcd = |name| self.peers.heartbeat_of(name).is_some_and(|beat| beat.has_etcd);
            names = dependable
                .iter()
                .filter(|name| names.contains(name) && has_etcd(name))
                .cloned()
                .collect();
        }
        let next = names.iter().find(|name| **name > self.peers.name);
        next.or(names.first()).cloned().filter(|_| self.followed.borrow().is_seeded)
    }

    async fn begin_term(&self, previous: Revision, lease: LeaseId) -> Result<()> {
        let agreement = &self.peers.agreement;
        let mut claim = Transaction::default();
        claim.if_at(LEADER, previous).put_leased(LEADER, &self.peers.name, lease);
        let term = self.commit_and_follow(&claim).await?;
        let is_seeded = self.followed.borrow().is_seeded;
        if !is_seeded {
            self.parts.rollouts.seed(&self.peers, term).await?;
            self.seed_queue().await?;
            self.seed_tokens().await?;
            self.has_followed(agreement.written.get()).await;
        }
        self.parts.rollouts.begin_leading().await;
        let is_current = self.masters.borrow().leader.as_ref().is_some_and(|now| now.term == term);
        let Some(lease_ends) = self.election.lease_ends.get().filter(|_| is_current) else {
            return Ok(());
        };
        agreement.lead.hold_until(lease_ends);
        agreement.acting.send_replace(Some(term));
        log::info!("this master leads");
        self.send_heartbeat();
        self.peers.changed.notify_waiters();
        if !is_seeded {
            self.parts.members.mark_all_unshared();
            self.parts.members.share(&self.peers).await?;
            let mut mark = Transaction::default();
            mark.put(SEEDED, &true);
            agreement.commit_as_leader(term, mark).await?;
        }
        Ok(())
    }

    /// Returns once another master leads.
    pub(crate) async fn step_down(&self) -> Result<StepDown> {
        // A master that has just become ready says so only with its next heartbeat.
        let deadline = Instant::now() + SUCCESSOR_WAIT;
        while self.successor().is_none() && Instant::now() < deadline {
            sleep(SUCCESSOR_POLL).await;
        }
        let _office = self.election.office.lock().await;
        self.hand_over().await
    }

    /// The leader's record goes straight to the successor's lease, so there is no election.
    async fn hand_over(&self) -> Result<StepDown> {
        let agreement = &self.peers.agreement;
        let term = agreement.term().ok_or(CommandError::NotLeader)?;
        let successor = self.successor().and_then(|name| {
            let lease = self.masters.borrow().lease_of(&name)?;
            Some((name, lease))
        });
        let Some((name, lease)) = successor else {
            let cause = "no other master is alive, linked and in touch with etcd";
            return Err(CommandError::Refused(cause.into()));
        };
        // What cannot be saved is asked of the members again.
        let _ = self.parts.rollouts.save().await;
        agreement.end_term();
        let mut change = Transaction::default();
        self.commit_and_follow(change.if_at(LEADER, term).put_leased(LEADER, &name, lease)).await?;
        self.send_heartbeat();
        let leads = || self.peers.heartbeat_of(&name).is_some_and(|beat| beat.is_leader);
        if self.is_isolated() || self.peers.wait_until(ECHO_DEADLINE, leads).await {
            Ok(StepDown { leader: name, previous: self.peers.name.clone() })
        } else {
            Err(CommandError::TimedOut(format!("{name} was made the leader, but has not begun")))
        }
    }

    /// Stores the changes that nobody waits for. This never returns.
    pub(super) async fn keep_records(self: Rc<Self>) {
        let mut outage = Outage::default();
        loop {
            sleep(SAVE_INTERVAL).await;
            self.learn_etcd_version().await;
            self.free_unused_claims().await;
            if self.peers.agreement.term().is_some()
                && let Err(error) = self.keep_leaders_records().await
            {
                log::warn!("the leader could not bring etcd up to date: {error}");
            }
            if let Some(error) = outage.begins(self.parts.rollouts.save_to_disk().await) {
                log::error!("cannot store this master's copy of the rollouts: {error:#}");
            }
        }
    }

    async fn keep_leaders_records(&self) -> Result<()> {
        self.rotate_if_due().await?;
        self.parts.members.share(&self.peers).await?;
        self.sweep_queue().await?;
        self.forget_masters_that_left().await
    }
}
