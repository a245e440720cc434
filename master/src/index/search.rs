//! Lists the jobs that match a filter. This reads only the index.

use anyhow::Result;
use jiff::Timestamp;
use rusqlite::{Connection, Row, named_params};
use saltern_protocol::{JobCounts, JobFilter, JobSummary};

use super::jobs::Outcome;

const USUAL_LIMIT: usize = 500;
const MAX_LIMIT: usize = 100_000;
/// An answer ends with the job that brings it to this many ids.
const MAX_IDS: usize = 2_000_000;

/// Returns the jobs, the newest first, and whether older ones match too.
pub(super) fn search(db: &Connection, filter: &JobFilter) -> Result<(Vec<JobSummary>, bool)> {
    // The first words are those of an index's own condition, so that SQLite takes that index.
    let (among, outcomes) = match (filter.failed, filter.silent) {
        (true, false) => ("failed > 0", "2"),
        (false, true) => ("is_listed AND silent > 0", "0"),
        (true, true) => ("is_listed AND failed + silent > 0", "0, 2"),
        (false, false) => ("is_listed", "0, 1, 2"),
    };
    let mut select = db.prepare_cached(&format!(
        "SELECT id, jid, time, function, call, target, user, silent, succeeded, failed FROM jobs
        WHERE {among} AND time >= :since AND time < :until
            AND (:jid IS NULL OR jid = :jid)
            AND (:function IS NULL OR function GLOB :function)
            AND (:user IS NULL OR user IN (:user, 'sudo_' || :user))
            AND (:minion IS NULL OR EXISTS (
                SELECT 1 FROM results
                WHERE job = id AND outcome IN ({outcomes}) AND minion = :minion
            ))
        ORDER BY time DESC"
    ))?;
    let mut rows = select.query(named_params! {
        ":since": filter.since.map_or(i64::MIN, Timestamp::as_microsecond),
        ":until": filter.until.map_or(i64::MAX, Timestamp::as_microsecond),
        ":jid": filter.jid,
        ":function": filter.function,
        ":user": filter.user,
        ":minion": filter.minion,
    })?;

    let limit = filter.limit.unwrap_or(USUAL_LIMIT).min(MAX_LIMIT);
    let mut jobs = Vec::new();
    let mut ids = 0;
    while let Some(row) = rows.next()? {
        if jobs.len() >= limit || ids >= MAX_IDS {
            return Ok((jobs, true));
        }
        let job = summarize(db, row, filter.max_ids)?;
        ids += job.succeeded.len() + job.failed.len() + job.silent.len();
        jobs.push(job);
    }
    Ok((jobs, false))
}

fn summarize(db: &Connection, row: &Row<'_>, max_ids: Option<usize>) -> Result<JobSummary> {
    let id: i64 = row.get("id")?;
    let limit = max_ids.unwrap_or(MAX_IDS).min(MAX_IDS) as i64;
    let select = "SELECT minion FROM results WHERE job = ? AND outcome = ? ORDER BY minion LIMIT ?";
    let mut select = db.prepare_cached(select)?;
    let mut minions = |outcome: Outcome| -> rusqlite::Result<Vec<String>> {
        select.query_map([id, outcome as i64, limit], |found| found.get(0))?.collect()
    };
    let count = |name| row.get::<_, u32>(name).map(|count| count as usize);
    Ok(JobSummary {
        jid: row.get("jid")?,
        function: row.get("function")?,
        call: row.get("call")?,
        target: row.get("target")?,
        user: row.get("user")?,
        time: Timestamp::from_microsecond(row.get("time")?)?,
        succeeded: minions(Outcome::Succeeded)?,
        failed: minions(Outcome::Failed)?,
        silent: minions(Outcome::Silent)?,
        counts: JobCounts {
            succeeded: count("succeeded")?,
            failed: count("failed")?,
            silent: count("silent")?,
        },
    })
}
