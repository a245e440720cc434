//! Takes up each change in etcd, and hands it to the part that it concerns.

use std::rc::Rc;

use anyhow::Result;
use saltern_cluster::mirror::Update;
use saltern_cluster::{Record, Revision};
use saltern_common::MinionId;
use tokio::sync::mpsc;

use super::Cluster;
use super::masters::Masters;
use crate::format::v1::cluster::records::{
    IDENTITY, Identity, KEYRING, KEYS, MEMBERS, QUEUE, RELOADS, ROLLOUTS, ROTATION, SEEDED, TOKENS,
};

/// A record can be as much work as many minions.
const RECORDS_AT_ONCE: usize = 100;
const FOREIGN: &str = "it now holds another cluster under this prefix; restart this master";

/// What is known of the cluster as a whole.
#[derive(Default)]
pub(super) struct Followed {
    /// Whether etcd has ever failed to answer.
    pub(super) has_failed: bool,
    has_listed: bool,
    /// The master whose records the cluster begins with. An empty etcd has none.
    pub(super) seeder: Option<String>,
    pub(super) is_seeded: bool,
    /// The release of the member that is in use, once it has been asked.
    pub(super) etcd_version: Option<String>,
    /// Whether the records are those of a cluster with another key or secret.
    is_foreign: bool,
}

impl Cluster {
    pub(super) async fn follow(self: Rc<Self>, mut updates: mpsc::Receiver<Update>) {
        while let Some(update) = updates.recv().await {
            match update {
                Update::Lost(cause) => self.note_outage(cause.to_string()),
                Update::Changes { revision, deleted, written } => {
                    self.take_changes(revision, deleted, written).await;
                }
            }
            self.choose_speaker();
            self.announce_masters();
            self.peers.changed.notify_waiters();
        }
    }

    pub(super) async fn learn_etcd_version(&self) {
        let agreement = &self.peers.agreement;
        if self.followed.borrow().etcd_version.is_none() && agreement.require_etcd().is_ok() {
            let version = agreement.records.etcd.version().await;
            self.followed.borrow_mut().etcd_version = Some(version.unwrap_or_default());
        }
    }

    fn note_outage(&self, cause: String) {
        if self.peers.agreement.error.borrow().is_none() {
            log::error!("etcd is away, so what needs agreement is refused: {cause}");
            self.keys.set_available(false);
        }
        self.peers.agreement.error.replace(Some(cause));
        self.followed.borrow_mut().has_failed = true;
        self.followed.borrow_mut().etcd_version = None;
    }

    async fn take_changes(&self, revision: Revision, deleted: Vec<String>, written: Vec<Record>) {
        if !self.check_identity(&written) {
            return self.note_outage(FOREIGN.into());
        }
        self.prepare_first_listing(&written);
        // An etcd that has been emptied is filled again from the masters, which must keep it all.
        let is_emptied = deleted.iter().any(|name| name == SEEDED);
        let deleted = deleted.iter().map(|name| (name.as_str(), None));
        let written = written.iter().map(|record| (record.name.as_str(), Some(record)));
        let (of_masters, others): (Vec<_>, Vec<_>) =
            deleted.chain(written).partition(|(name, _)| Masters::concerns(name));
        for (index, (name, record)) in others.into_iter().enumerate() {
            if let Err(error) = self.take_change(name, record, is_emptied) {
                log::error!("{error}");
            }
            if (index + 1) % RECORDS_AT_ONCE == 0 {
                tokio::task::yield_now().await;
            }
        }
        if !of_masters.is_empty() {
            self.take_masters(&of_masters);
        }
        let agreement = &self.peers.agreement;
        agreement.members_known.set(0);
        // An etcd that was emptied or restored counts from an earlier revision.
        if agreement.followed.replace(revision) > revision {
            agreement.written.set(0);
        }
        if agreement.error.take().is_some() {
            log::info!("etcd answers");
            self.keys.set_available(true);
        }
    }

    fn check_identity(&self, written: &[Record]) -> bool {
        let mut followed = self.followed.borrow_mut();
        if let Some(record) = written.iter().find(|record| record.name == IDENTITY) {
            let own = self.identity.master_pem.expose().as_bytes();
            let identity = record.decode::<Identity>().ok();
            followed.is_foreign |= !identity.as_ref().is_some_and(|found| found.master_pem.is(own));
            followed.seeder = identity.map(|identity| identity.seeder);
        }
        !followed.is_foreign
    }

    /// The queue and the rollouts that this master had on its disk give way to the cluster's,
    /// unless the cluster is to begin with them.
    fn prepare_first_listing(&self, written: &[Record]) {
        let mut followed = self.followed.borrow_mut();
        if std::mem::replace(&mut followed.has_listed, true) {
            return;
        }
        let is_seeded = written.iter().any(|record| record.name == SEEDED);
        if is_seeded || followed.seeder.as_ref().is_some_and(|name| *name != self.peers.name) {
            self.parts.rollouts.clear_replica();
            self.parts.jobs.clear_queue();
        }
    }

    fn take_change(&self, name: &str, record: Option<&Record>, is_emptied: bool) -> Result<()> {
        let is_kept = is_emptied && record.is_none();
        if let Some(id) = name.strip_prefix(KEYS) {
            self.keys.take(MinionId::parse(id)?, record.cloned());
        } else if let Some(id) = name.strip_prefix(MEMBERS) {
            // What the leader reads here is the echo of an earlier state of its own.
            let agreement = &self.peers.agreement;
            if let Some(record) = record
                && agreement.acting.borrow().is_none()
                && record.revision > agreement.members_known.get()
            {
                self.parts.members.adopt(&MinionId::parse(id)?, record.decode()?);
            }
        } else if let Some(name) = name.strip_prefix(QUEUE).filter(|_| !is_kept) {
            self.take_queue_change(name, record)?;
        } else if let Some(name) = name.strip_prefix(ROLLOUTS).filter(|_| !is_kept) {
            self.parts.rollouts.replicate(name, record.map(Record::decode).transpose()?);
        } else if let Some(record) = record.filter(|_| name == TOKENS) {
            self.take_tokens(record.decode()?);
        } else if name == KEYRING {
            self.take_keyring(record)?;
        } else if name == ROTATION {
            self.rotation.borrow_mut().take_wish(record);
        } else if name == SEEDED {
            self.followed.borrow_mut().is_seeded = record.is_some();
        } else if name == IDENTITY && record.is_none() {
            log::error!("the cluster's records have gone from etcd, and are written again");
            self.followed.borrow_mut().seeder = None;
        } else if name != IDENTITY && !name.starts_with(RELOADS) && record.is_some() {
            log::debug!("the record `{name}` in etcd is of a kind that this saltern does not know");
        }
        Ok(())
    }

    fn take_masters(&self, changes: &[(&str, Option<&Record>)]) {
        let mut masters = self.masters.borrow_mut();
        for (name, record) in changes {
            match record.map(|record| masters.put(record)) {
                None => masters.delete(name),
                Some(Ok(())) => {}
                Some(Err(error)) => log::error!("{error}"),
            }
        }
        for (name, record) in masters.records() {
            if masters.is_gone(name) {
                self.peers.links.remove(name);
            } else {
                self.peers.links.connect(name, &record.address);
            }
        }
        let term = masters.leader.as_ref().map(|leader| leader.term);
        let agreement = &self.peers.agreement;
        let is_deposed = agreement.acting.borrow().is_some_and(|own| Some(own) != term);
        if is_deposed {
            agreement.end_term();
        }
    }
}
