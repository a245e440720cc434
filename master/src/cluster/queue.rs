//! The queued jobs of a cluster.
//!
//! Every master holds every queued job. The one at which a minion turns up claims that minion in
//! etcd before it sends the job, so the job goes at most once.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use saltern_cluster::{Record, Revision, Transaction};
use saltern_common::{Jid, MinionId};

use super::Cluster;
use crate::format::v1::cluster::records::{QUEUE, QueuedJob};
use crate::jobs::ToQueue;
use crate::members::jid_of;
use crate::shared::CommandError;
use crate::sys::clock;

const CLAIMS_AT_ONCE: usize = 32;
const CANCEL_TRIES: usize = 10;
/// A job stays in etcd this long after its time, or its last claim. A claim may yet be given back.
const KEPT_TIME: Duration = Duration::from_secs(180);

type Result<T> = std::result::Result<T, CommandError>;

#[derive(Default)]
pub(super) struct Queue {
    jobs: BTreeMap<String, Entry>,
    /// This process's claims whose jobs have not been seen to go, each with its revision.
    own_claims: BTreeMap<(String, MinionId), Revision>,
    /// The claims that are to be given back, and may no longer be used.
    unused_claims: BTreeMap<(String, MinionId), Revision>,
}

struct Entry {
    record: QueuedJob,
    claimed: BTreeSet<MinionId>,
    /// When the job may be removed from etcd.
    kept_until: jiff::Timestamp,
}

fn claim_name(jid: &str, minion: &MinionId) -> String {
    format!("{QUEUE}{jid}/{minion}")
}

impl Cluster {
    /// `name` is what follows [`QUEUE`].
    pub(super) fn take_queue_change(
        &self,
        name: &str,
        record: Option<&Record>,
    ) -> anyhow::Result<()> {
        let Some((jid, minion)) = name.split_once('/') else { return Ok(()) };
        if minion.is_empty() {
            self.take_queued_job(jid, record.map(Record::decode).transpose()?);
            return Ok(());
        }
        let minion = MinionId::parse(minion)?;
        let queue = &mut *self.queue.borrow_mut();
        let Some(entry) = queue.jobs.get_mut(jid) else { return Ok(()) };
        let QueuedJob { job, until, .. } = &entry.record;
        let jobs = &self.parts.jobs;
        let Some(record) = record else {
            entry.claimed.remove(&minion);
            entry.kept_until = *until + KEPT_TIME;
            jobs.unqueue_for(job, &minion);
            jobs.queue(ToQueue { job: job.clone(), until: *until, minions: vec![minion] });
            return Ok(());
        };
        if record.decode::<u64>().is_ok_and(|claimant| claimant == self.peers.process) {
            queue.own_claims.insert((jid.into(), minion.clone()), record.revision);
        } else {
            jobs.unqueue_for(job, &minion);
        }
        entry.claimed.insert(minion);
        if entry.claimed.len() >= entry.record.minions.len() {
            entry.kept_until = entry.kept_until.min(clock::now() + KEPT_TIME);
        }
        Ok(())
    }

    fn take_queued_job(&self, jid: &str, record: Option<QueuedJob>) {
        let jobs = &self.parts.jobs;
        let before = self.queue.borrow_mut().jobs.remove(jid).map(|entry| entry.record);
        // The master that seeds the cluster has the job from its own disk.
        for earlier in before.iter().chain(&record) {
            while !jobs.withdraw(&earlier.job).is_empty() {}
        }
        let Some(record) = record else { return };
        if clock::now() < record.until {
            let minions = record.minions.keys().cloned().collect();
            jobs.queue(ToQueue { job: record.job.clone(), until: record.until, minions });
        }
        let entry =
            Entry { kept_until: record.until + KEPT_TIME, record, claimed: BTreeSet::new() };
        self.queue.borrow_mut().jobs.insert(jid.into(), entry);
    }

    /// Claims the minions that are about to be sent a queued job, and ends the waits of those that
    /// another master has claimed. Returns whether all is settled.
    pub(crate) async fn claim_releasing(&self) -> bool {
        let releasing = self.parts.jobs.releasing();
        let claims = stream::iter(releasing).map(async |(job, minion)| {
            let is_won = self.claim(&job, &minion).await.ok()?;
            if !is_won {
                self.parts.jobs.unqueue_for(&job, &minion);
            }
            Some(())
        });
        let settled: Vec<_> = claims.buffer_unordered(CLAIMS_AT_ONCE).collect().await;
        settled.iter().all(Option::is_some)
    }

    async fn claim(&self, job: &[u8], minion: &MinionId) -> Result<bool> {
        let Some(jid) = jid_of(job).map(|jid| jid.to_string()) else { return Ok(false) };
        let not_yet = || CommandError::Busy("the job or the minion's key is not known yet".into());
        let key = self.parts.members.key_digest(minion).ok_or_else(not_yet)?;
        {
            let queue = self.queue.borrow();
            let entry = queue.jobs.get(&jid).ok_or_else(not_yet)?;
            let queued_for = entry.record.minions.get(minion).cloned().flatten();
            if queued_for.is_some_and(|digest| digest != key) {
                return Ok(false);
            }
        }
        let name = claim_name(&jid, minion);
        let agreement = &self.peers.agreement;
        let mut claim = Transaction::default();
        claim.if_exists(&format!("{QUEUE}{jid}/")).if_at(&name, 0).put(&name, &self.peers.process);
        if agreement.commit(&claim).await?.is_some() {
            return Ok(true);
        }
        // An earlier try may have landed though it seemed to fail.
        let found = agreement.records.get(&name).await.map_err(CommandError::no_etcd)?;
        Ok(found.is_some_and(|found| found.decode().is_ok_and(|by: u64| by == self.peers.process)))
    }

    /// Gives back the claims of minions that went away again before their jobs could be sent.
    pub(super) async fn free_unused_claims(&self) {
        let jobs = &self.parts.jobs;
        let unused = {
            let Queue { jobs: entries, own_claims, unused_claims } = &mut *self.queue.borrow_mut();
            own_claims.retain(|claim @ (jid, minion), revision| {
                let job = entries.get(jid).map(|entry| &entry.record.job);
                let Some(job) = job.filter(|job| jobs.is_queued_for(job, minion)) else {
                    return false;
                };
                let is_here = jobs.connected_here_since(minion).is_some();
                if !is_here {
                    jobs.unqueue_for(job, minion);
                    unused_claims.insert(claim.clone(), *revision);
                }
                is_here
            });
            unused_claims.clone()
        };
        for (claim, revision) in unused {
            let name = claim_name(&claim.0, &claim.1);
            let mut deletion = Transaction::default();
            if self
                .peers
                .agreement
                .commit(deletion.if_at(&name, revision).delete(&name))
                .await
                .is_err()
            {
                return;
            }
            self.queue.borrow_mut().unused_claims.remove(&claim);
        }
    }

    /// Removes a job from the queue, and returns those of `minions` that no master has claimed.
    pub(crate) async fn cancel_queued(
        &self,
        jid: &Jid,
        mut minions: Vec<MinionId>,
    ) -> Result<Vec<MinionId>> {
        let agreement = &self.peers.agreement;
        let prefix = format!("{QUEUE}{jid}/");
        for _ in 0..CANCEL_TRIES {
            agreement.require_etcd()?;
            let (found, revision) =
                agreement.records.list(&prefix).await.map_err(CommandError::no_etcd)?;
            let mut deletion = Transaction::default();
            deletion.if_unchanged_since(&prefix, revision).delete_under(&prefix);
            if let Some(revision) = agreement.commit(&deletion).await? {
                let claims = BTreeSet::from_iter(found.into_iter().map(|record| record.name));
                minions.retain(|minion| !claims.contains(&claim_name(jid.as_str(), minion)));
                self.has_followed(revision).await;
                return Ok(minions);
            }
        }
        Err(CommandError::Busy("minions are fetching this job just now; try again".into()))
    }

    pub(super) async fn seed_queue(&self) -> Result<()> {
        for queued in self.parts.jobs.queued() {
            match self.parts.members.queue_in_etcd(&self.peers, &queued).await {
                Ok(()) | Err(CommandError::Refused(_)) => {}
                Err(CommandError::Invalid(cause)) => {
                    log::error!("a queued job is dropped: {cause}");
                    self.parts.jobs.withdraw(&queued.job);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Removes the jobs that are over from etcd.
    pub(super) async fn sweep_queue(&self) -> Result<()> {
        let now = clock::now();
        let mut sweep = Transaction::default();
        for (jid, entry) in &self.queue.borrow().jobs {
            if entry.kept_until < now && !sweep.is_full() {
                sweep.delete_under(&format!("{QUEUE}{jid}/"));
            }
        }
        if !sweep.is_empty() {
            self.peers.agreement.commit(&sweep).await?;
        }
        Ok(())
    }
}
