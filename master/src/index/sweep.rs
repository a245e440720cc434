//! Compares the index with the job cache, in small steps.
//!
//! That rebuilds an index which was lost, drops the jobs that have expired, and finds those that
//! came with no event: from salt-master, or from another master while this one was away.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use rusqlite::params;
use saltern_store::{JobCache, StoredJob};

use super::jobs::Indexer;

const SHORTEST_PAUSE: Duration = Duration::from_secs(60);
/// The pause after a sweep is this many times its length, so that sweeps take little of a core.
const PAUSE_FACTOR: u32 = 100;
const LONGEST_PAUSE: Duration = Duration::from_secs(1800);
/// A minion's directory is made before its return is written, so a job's must have come to rest.
const SETTLING_TIME: Duration = Duration::from_secs(30);

pub(super) struct Sweep {
    pub(super) due: Instant,
    buckets: RangeInclusive<u8>,
    /// The jobs of the present bucket that have changed, each with the time of that.
    changed: Vec<(StoredJob, Option<i64>)>,
    gone: Vec<String>,
}

impl Sweep {
    pub(super) fn at(due: Instant) -> Self {
        Self { due, buckets: 0..=u8::MAX, changed: Vec::new(), gone: Vec::new() }
    }

    /// Deals with one job or one bucket. Returns true, and becomes the next sweep, at the end.
    pub(super) fn step(&mut self, cache: &JobCache, indexer: &mut Indexer<'_>) -> Result<bool> {
        if let Some((job, modified)) = self.changed.pop() {
            indexer.add_job(&job)?;
            let update = "UPDATE jobs SET modified = ? WHERE place = ?";
            indexer.db.prepare_cached(update)?.execute(params![modified, job.place])?;
        } else if let Some(place) = self.gone.pop() {
            indexer.remove_job(&place)?;
        } else if let Some(bucket) = self.buckets.next() {
            self.compare(bucket, cache, indexer)?;
        } else {
            let pause = (self.due.elapsed() * PAUSE_FACTOR).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            *self = Self::at(Instant::now() + pause);
            return Ok(true);
        }
        Ok(false)
    }

    fn compare(&mut self, bucket: u8, cache: &JobCache, indexer: &Indexer<'_>) -> Result<()> {
        // A slash sorts just before a zero.
        let range = [format!("{bucket:02x}/"), format!("{bucket:02x}0")];
        let select = "SELECT place, modified FROM jobs WHERE place BETWEEN ? AND ?";
        let mut select = indexer.db.prepare_cached(select)?;
        let rows = select.query_map(range, |row| Ok((row.get(0)?, row.get(1)?)))?;
        let mut known: HashMap<String, Option<i64>> = rows.collect::<rusqlite::Result<_>>()?;

        for job in cache.bucket(bucket)? {
            let modified = job.modified().and_then(settled_microseconds);
            if known.remove(&job.place).flatten().is_none_or(|then| Some(then) != modified) {
                self.changed.push((job, modified));
            }
        }
        self.gone = known.into_keys().collect();
        Ok(())
    }
}

fn settled_microseconds(time: SystemTime) -> Option<i64> {
    time.elapsed().ok().filter(|age| *age >= SETTLING_TIME)?;
    time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_micros().try_into().ok()
}
