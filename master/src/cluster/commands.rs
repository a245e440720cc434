//! What an operator asks about the masters.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use saltern_cluster::Transaction;
use saltern_cluster::links::Lane;
use saltern_protocol::{ClusterStatus, MasterStatus, MasterVerdict, Presence};

use super::Cluster;
use super::join::TRIES;
use super::leaving::MOVE_DEADLINE;
use super::masters::{self, Masters};
use crate::format::v1::cluster::records::{ALIVE, MASTERS, Master};
use crate::members::{self, LeaveRequest};
use crate::shared::CommandError;

/// A master that has left for good is listed for this long.
const LISTED_AFTER_LEAVING: Duration = Duration::from_secs(72 * 3600);
/// These releases of etcd can lose data.
const FAULTY_ETCD: [&str; 3] = ["3.5.0", "3.5.1", "3.5.2"];

type Result<T> = std::result::Result<T, CommandError>;

impl Cluster {
    /// Returns the name of every master that is known, from etcd or from the links.
    pub(crate) fn names(&self) -> Vec<String> {
        let mut names = self.peers.links.addresses();
        names
            .extend(self.masters.borrow().records().map(|(name, _)| (name.clone(), String::new())));
        names.insert(self.peers.name.clone(), String::new());
        names.into_keys().collect()
    }

    /// Leaves out what only the master itself can say.
    pub(crate) fn describe(&self, name: &str) -> MasterStatus {
        let masters = self.masters.borrow();
        let heartbeat = self.peers.heartbeat_of(name);
        let is_own = name == self.peers.name;
        let record = masters.record(name).cloned().unwrap_or_else(|| Master {
            address: self.peers.links.addresses().remove(name).unwrap_or_default(),
            has_served: true,
            ..Master::default()
        });
        let now = Timestamp::now();
        let status = if self.peers.agreement.error.borrow().is_none() {
            masters.status(name, now)
        } else {
            masters::status(&record, is_own || heartbeat.is_some(), now)
        };
        let known = self.heartbeats.borrow().statuses.get(name).copied();
        let link = self.peers.links.status(name, Lane::Control).filter(|_| heartbeat.is_none());
        let leave = record.leave.filter(|_| status != Presence::Alive);
        MasterStatus {
            name: name.into(),
            status,
            since: known.filter(|(known, _)| *known == status).and_then(|(_, since)| since),
            expected_back: leave.as_ref().and_then(|leave| leave.expected_back),
            reason: leave.and_then(|leave| leave.reason),
            tags: record.tags,
            address: record.address,
            generation: None,
            release: None,
            minions: None,
            link_error: link.map(|link| link.error.unwrap_or_else(|| "it says nothing".into())),
        }
    }

    pub(crate) fn status(&self) -> ClusterStatus {
        let agreement = &self.peers.agreement;
        let mut problems = self.mismatches();
        problems.extend(self.keys.problem());
        let etcd_error = agreement.error.borrow().clone();
        if etcd_error.is_none() {
            problems.extend(self.problems_among_masters());
            if let Some(version) = &self.followed.borrow().etcd_version
                && FAULTY_ETCD.contains(&version.as_str())
            {
                problems.push(format!("etcd {version} can lose data; upgrade it"));
            }
        }
        ClusterStatus {
            name: self.peers.name.clone(),
            leader: self.leader(),
            etcd_error,
            linked: self.peers.linked_names(),
            catching_up: self.catching_up(),
            problems,
        }
    }

    fn problems_among_masters(&self) -> Vec<String> {
        let own = &self.peers.name;
        let masters = self.masters.borrow();
        let followed = self.followed.borrow();
        let mut problems = Vec::new();
        for name in masters.others_alive(own) {
            if let Some(cause) = self.describe(&name).link_error {
                problems.push(format!("{name} runs, but there is no link to it: {cause}"));
            }
        }
        let address = self.settings(|settings| settings.advertise.clone());
        if let Some(other) = masters.running_at(own).filter(|running| **running != address) {
            problems.push(format!("the master at {other} has this one's name; rename one of them"));
        }
        if let Some(other) = masters.holder_of(self.peers.slot, own) {
            problems.push(format!("{other} may make the same jids; restart this master"));
        }
        if let Some(seeder) = followed.seeder.as_ref().filter(|_| !followed.is_seeded) {
            problems
                .push(format!("the cluster waits for the records of its first master, {seeder}"));
        }
        problems
    }

    /// The verdict and the leave are one transaction, so two leaves cannot both break `min_alive`.
    /// Once a leave is granted, this waits until the master has moved its minions.
    pub(crate) async fn ask_leave(
        &self,
        name: &str,
        request: LeaveRequest,
    ) -> Result<MasterVerdict> {
        let min_alive = self.settings(|settings| settings.min_alive);
        let mut allowed = false;
        let mut reason = String::new();
        let decide = |record: &mut Master, masters: &Masters| {
            let now = Timestamp::now();
            let staying = masters.others_alive(name).len();
            let is_needed = staying < min_alive && masters.status(name, now) == Presence::Alive;
            allowed = !is_needed || matches!(request, LeaveRequest::Forced(_));
            reason = format!("the cluster must keep {min_alive} alive, and would have {staying}");
            match &request {
                LeaveRequest::IfAllowed(notice) | LeaveRequest::Forced(notice) if allowed => {
                    record.leave = Some(members::new_leave(notice.clone(), now));
                    true
                }
                _ => false,
            }
        };
        self.change_master(name, decide).await?;
        if allowed && !matches!(request, LeaveRequest::Check) {
            self.wait_until_drained(name).await?;
        }
        Ok(MasterVerdict { allowed, reason, member: self.describe(name) })
    }

    async fn wait_until_drained(&self, name: &str) -> Result<()> {
        let is_done = || {
            let status = self.masters.borrow().status(name, Timestamp::now());
            let is_drained = if name == self.peers.name {
                self.departure.get().is_drained
            } else {
                self.peers.heartbeat_of(name).is_some_and(|beat| beat.is_drained)
            };
            let has_successor = !self.masters.borrow().others_alive(name).is_empty();
            let must_yield = has_successor && self.leader().is_none_or(|leader| leader == name);
            status != Presence::Leaving || (is_drained && !must_yield)
        };
        if self.peers.wait_until(MOVE_DEADLINE + MOVE_DEADLINE / 5, is_done).await {
            return Ok(());
        }
        let cause =
            format!("{name} is on leave, but was not seen to move its minions and step down");
        Err(CommandError::TimedOut(cause))
    }

    pub(crate) async fn cancel_leave(&self, name: &str) -> Result<MasterStatus> {
        if self.masters.borrow().is_gone(name) {
            let remedy = format!("{name} has left for good; it joins again when it is started");
            return Err(CommandError::Refused(remedy));
        }
        self.change_master(name, |record, _| record.leave.take().is_some()).await?;
        Ok(self.describe(name))
    }

    pub(crate) async fn tag(
        &self,
        name: &str,
        tags: BTreeMap<String, String>,
    ) -> Result<MasterStatus> {
        let mut changed = Ok(());
        let change = |record: &mut Master, _: &Masters| {
            changed = members::change_tags(&mut record.tags, tags.clone());
            changed.is_ok()
        };
        self.change_master(name, change).await?;
        changed.map(|()| self.describe(name))
    }

    /// Lets `change` edit a master's record, on the masters as they are now. If it returns true,
    /// the record is written, unless any master's has changed meanwhile. Then all is done again.
    pub(super) async fn change_master(
        &self,
        name: &str,
        mut change: impl FnMut(&mut Master, &Masters) -> bool,
    ) -> Result<()> {
        let agreement = &self.peers.agreement;
        agreement.require_etcd()?;
        let list =
            async |prefix| agreement.records.list(prefix).await.map_err(CommandError::no_etcd);
        for _ in 0..TRIES {
            let (records, revision) = list(MASTERS).await?;
            let (alive, _) = list(ALIVE).await?;
            let masters = Masters::of(records.iter().chain(&alive));
            let Some(mut record) = masters.record(name).cloned() else {
                let names = self.names().join(", ");
                return Err(CommandError::NotFound(format!(
                    "there is no master {name}, only {names}"
                )));
            };
            if !change(&mut record, &masters) {
                self.has_followed(records.iter().map(|each| each.revision).max().unwrap_or(0))
                    .await;
                return Ok(());
            }
            let mut transaction = Transaction::default();
            transaction
                .if_unchanged_since(MASTERS, revision)
                .put(&format!("{MASTERS}{name}"), &record);
            if let Some(revision) = agreement.commit(&transaction).await? {
                self.has_followed(revision).await;
                return Ok(());
            }
        }
        Err(CommandError::Busy("the masters keep changing; try again".into()))
    }

    pub(super) async fn forget_masters_that_left(&self) -> Result<()> {
        let agreement = &self.peers.agreement;
        let mut removal = Transaction::default();
        {
            let masters = self.masters.borrow();
            for (name, record) in masters.records().filter(|(name, _)| masters.is_gone(name)) {
                let taken = record.leave.as_ref().map(|leave| leave.taken);
                if taken.is_some_and(|taken| taken + LISTED_AFTER_LEAVING < Timestamp::now()) {
                    removal.delete(&format!("{MASTERS}{name}"));
                }
            }
        }
        if !removal.is_empty() {
            agreement.commit(removal.if_unchanged_since(MASTERS, agreement.followed.get())).await?;
        }
        Ok(())
    }
}
