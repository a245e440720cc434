//! Publishes jobs without a break, and accounts for every return that they should bring.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use anyhow::{Context, Result};
use saltern_common::{Jid, MinionId};
use saltern_master::control::protocol::Site;
use saltern_store::JobCache;
use serde::Serialize;
use tokio::time::timeout;

use super::{Background, Stop};
use crate::client::bus::EventReader;
use crate::client::publisher::{Job, Publisher};

/// The next job goes out while earlier ones are still being answered.
const JOBS_AT_ONCE: usize = 3;
/// A return that has not come after this much silence is lost.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, Default, Serialize)]
pub struct Balance {
    pub jobs: usize,
    pub returns_expected: usize,
    /// On the event bus.
    pub returns_missing: usize,
    pub returns_repeated: usize,
    /// In the job cache.
    pub returns_not_stored: usize,
}

pub struct Ledger(Background<Balance>);

impl Ledger {
    pub fn open(site: &Site) -> Self {
        let site = site.clone();
        Self(Background::start(move |stop| keep(site, stop)))
    }

    /// Waits for the outstanding returns.
    pub fn close(self) -> Result<Balance> {
        self.0.finish()
    }
}

impl Balance {
    pub fn is_whole(&self) -> bool {
        self.returns_expected > 0
            && self.returns_missing + self.returns_repeated + self.returns_not_stored == 0
    }
}

async fn keep(site: Site, stop: Stop) -> Result<Balance> {
    let (mut events, mut publisher) =
        (EventReader::connect(&site).await?, Publisher::connect(&site).await?);
    let (mut balance, mut expected) = (Balance::default(), HashSet::new());
    let mut outstanding: HashMap<String, HashSet<String>> = HashMap::new();
    while !stop.is_asked() || !outstanding.is_empty() {
        if !stop.is_asked() && outstanding.len() < JOBS_AT_ONCE {
            let job = publisher
                .publish(Job {
                    kind: "glob",
                    target: "*".into(),
                    function: "test.ping".into(),
                    arguments: Vec::new(),
                })
                .await?;
            expected.extend(job.minions.iter().map(|id| (job.jid.clone(), id.clone())));
            outstanding.extend(
                (!job.minions.is_empty()).then(|| (job.jid, job.minions.into_iter().collect())),
            );
            balance.jobs += 1;
            continue;
        }
        let Ok(event) = timeout(PATIENCE, events.next()).await else { break };
        let event = event?;
        let Some((jid, id)) =
            event.tag.strip_prefix("salt/job/").and_then(|tag| tag.split_once("/ret/"))
        else {
            continue;
        };
        let is_awaited = outstanding.get_mut(jid).is_some_and(|silent| silent.remove(id));
        balance.returns_repeated +=
            usize::from(!is_awaited && expected.contains(&(jid.into(), id.into())));
        outstanding.retain(|_, silent| !silent.is_empty());
    }
    let cache = JobCache::new(&site.cachedir, site.hash_type);
    for (jid, id) in &expected {
        let stored =
            cache.return_of(&Jid::parse(jid).context("a malformed jid")?, &MinionId::parse(id)?)?;
        balance.returns_not_stored += usize::from(!stored.field("return").is_truthy());
    }
    Ok(Balance {
        returns_expected: expected.len(),
        returns_missing: outstanding.values().map(HashSet::len).sum(),
        ..balance
    })
}
