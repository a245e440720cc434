//! Publishes jobs without a break, and accounts for every return that they should bring.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use anyhow::{Context, Result};
use saltern_client::bus::{EventReader, parse_return_tag};
use saltern_client::publisher::{Job, Publisher};
use saltern_common::{Jid, MinionId};
use saltern_protocol::ClientSettings;
use saltern_store::JobCache;
use serde::Serialize;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::background::Background;

/// The next job goes out while earlier ones are still being answered.
const JOBS_AT_ONCE: usize = 3;
/// After this long without any event, the returns that have not come count as lost.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);

/// What became of the jobs of a [`JobTraffic`].
#[derive(Debug, Default, Serialize)]
pub struct JobCounts {
    pub jobs: usize,
    pub returns_expected: usize,
    /// The returns that never appeared on the event bus.
    pub returns_missing: usize,
    /// The returns that appeared on the event bus again.
    pub returns_repeated: usize,
    /// The returns that are not in the job cache.
    pub returns_not_stored: usize,
}

/// A steady stream of `test.ping` jobs to all minions.
pub struct JobTraffic(Background<JobCounts>);

impl JobTraffic {
    pub fn start(settings: &ClientSettings) -> Self {
        let settings = settings.clone();
        Self(Background::start(move |stop| publish_and_count(settings, stop)))
    }

    /// Stops publishing, and waits for the outstanding returns.
    pub fn stop(self) -> Result<JobCounts> {
        self.0.finish()
    }
}

impl JobCounts {
    /// Whether there were returns, and each was announced exactly once and stored.
    pub fn is_complete(&self) -> bool {
        self.returns_expected > 0
            && self.returns_missing == 0
            && self.returns_repeated == 0
            && self.returns_not_stored == 0
    }
}

async fn publish_and_count(settings: ClientSettings, stop: CancellationToken) -> Result<JobCounts> {
    let mut events = EventReader::connect(&settings).await?;
    let mut publisher = Publisher::connect(&settings).await?;
    let mut counts = JobCounts::default();
    // This holds the jid and the minion's id of every return that a job should bring.
    let mut expected: HashSet<(String, String)> = HashSet::new();
    // This holds the minions that have yet to answer, by jid.
    let mut outstanding: HashMap<String, HashSet<String>> = HashMap::new();

    while !stop.is_cancelled() || !outstanding.is_empty() {
        if !stop.is_cancelled() && outstanding.len() < JOBS_AT_ONCE {
            let job = publisher.publish(ping_all()).await?;
            counts.jobs += 1;
            expected.extend(job.minions.iter().map(|id| (job.jid.clone(), id.clone())));
            if !job.minions.is_empty() {
                outstanding.insert(job.jid, job.minions.into_iter().collect());
            }
            continue;
        }

        let Ok(event) = timeout(SILENCE_TIMEOUT, events.next()).await else { break };
        let event = event?;
        let Some((jid, id)) = parse_return_tag(&event.tag) else { continue };
        let was_awaited = outstanding.get_mut(jid).is_some_and(|silent| silent.remove(id));
        if !was_awaited && expected.contains(&(jid.into(), id.into())) {
            counts.returns_repeated += 1;
        }
        outstanding.retain(|_, silent| !silent.is_empty());
    }

    counts.returns_expected = expected.len();
    counts.returns_missing = outstanding.values().map(HashSet::len).sum();
    counts.returns_not_stored = count_not_stored(&settings, &expected)?;
    Ok(counts)
}

fn ping_all() -> Job<'static> {
    Job { kind: "glob", target: "*".into(), function: "test.ping".into(), arguments: Vec::new() }
}

fn count_not_stored(
    settings: &ClientSettings,
    expected: &HashSet<(String, String)>,
) -> Result<usize> {
    let cache = JobCache::new(&settings.cachedir, settings.hash_type);
    let mut count = 0;
    for (jid, id) in expected {
        let jid = Jid::parse(jid).context("a malformed jid")?;
        let stored = cache.return_of(&jid, &MinionId::parse(id)?)?;
        if !stored.field("return").is_truthy() {
            count += 1;
        }
    }
    Ok(count)
}

// Released programs use these names.
#[doc(hidden)]
impl JobTraffic {
    pub fn open(settings: &ClientSettings) -> Self {
        Self::start(settings)
    }

    pub fn close(self) -> Result<JobCounts> {
        self.stop()
    }
}

#[doc(hidden)]
impl JobCounts {
    pub fn is_whole(&self) -> bool {
        self.is_complete()
    }
}
