//! Copies the outcomes of jobs from the job cache into the index.

use std::collections::HashMap;

use anyhow::Result;
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, params};
use saltern_common::MinionId;
use saltern_common::text::shortened;
use saltern_config::secrets::{describe_call, describe_target};
use saltern_protocol::Highstate;
use saltern_store::StoredJob;

use super::members::Members;
use crate::metrics::Metrics;

/// Stock `salt` asks this over and over, for as long as it waits for a job.
const NOT_LISTED: &str = "saltutil.find_job";
const MAX_CHARS: usize = 500;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Silent = 0,
    Succeeded = 1,
    Failed = 2,
}

pub(super) struct Indexer<'a> {
    pub(super) db: &'a Connection,
    pub(super) members: &'a mut Members,
    /// Only the failures that have just happened are counted, and not those that a sweep finds.
    pub(super) metrics: Option<&'a Metrics>,
}

struct Row {
    id: i64,
    jid: String,
    time: i64,
    is_listed: bool,
    is_highstate: bool,
    is_on_master: bool,
}

impl Indexer<'_> {
    /// Takes in the job, its minions, and the returns that are not known yet.
    pub(super) fn add_job(&mut self, job: &StoredJob) -> Result<()> {
        // A job that cannot be read must not keep the others out.
        let Ok(Some(head)) = job.head() else { return Ok(()) };
        let function = head.function_name();
        let upsert = "
            INSERT INTO jobs
                (place, jid, time, function, call, target, user,
                is_listed, is_highstate, is_on_master)
            VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10)
            ON CONFLICT DO UPDATE SET
                function = ?4, call = ?5, target = ?6, user = ?7, is_highstate = ?9";
        self.db.prepare_cached(upsert)?.execute(params![
            job.place,
            head.jid.as_str(),
            head.time.as_microsecond(),
            shortened(&function, MAX_CHARS),
            shortened(&describe_call(&head.function, &head.arguments), MAX_CHARS),
            shortened(&describe_target(&head.target), MAX_CHARS),
            shortened(&head.user, MAX_CHARS),
            function != NOT_LISTED,
            head.is_highstate(),
            head.is_on_master(),
        ])?;
        let Some(row) = self.row(job)?.filter(|row| row.is_listed) else { return Ok(()) };

        let select = "SELECT minion, outcome > 0 FROM results WHERE job = ?";
        let mut select = self.db.prepare_cached(select)?;
        let known = select.query_map([row.id], |found| Ok((found.get(0)?, found.get(1)?)))?;
        let has_answered: HashMap<String, bool> = known.collect::<rusqlite::Result<_>>()?;
        let mut silent = 0;
        for minion in job.expected().iter().filter(|id| !has_answered.contains_key(id.as_str())) {
            silent += self.insert(&row, minion, Outcome::Silent)? as i64;
        }
        let count = "UPDATE jobs SET silent = silent + ? WHERE id = ?";
        self.db.prepare_cached(count)?.execute([silent, row.id])?;

        for minion in job.answered().unwrap_or_default() {
            if has_answered.get(minion.as_str()) != Some(&true) {
                self.read_return(job, &row, &minion)?;
            }
        }
        Ok(())
    }

    pub(super) fn add_return(&mut self, job: &StoredJob, minion: &MinionId) -> Result<()> {
        match self.row(job)? {
            Some(row) if row.is_listed => self.read_return(job, &row, minion),
            Some(_) => Ok(()),
            None => self.add_job(job),
        }
    }

    pub(super) fn remove_job(&self, place: &str) -> Result<()> {
        let results = "DELETE FROM results WHERE job = (SELECT id FROM jobs WHERE place = ?)";
        self.db.prepare_cached(results)?.execute([place])?;
        self.db.prepare_cached("DELETE FROM jobs WHERE place = ?")?.execute([place])?;
        Ok(())
    }

    fn read_return(&mut self, job: &StoredJob, row: &Row, minion: &MinionId) -> Result<()> {
        let Some(succeeded) = job.outcome(minion, row.is_on_master) else { return Ok(()) };
        let outcome = if succeeded { Outcome::Succeeded } else { Outcome::Failed };
        if self.insert(row, minion, outcome)? == 0 {
            return Ok(());
        }
        let delete = "DELETE FROM results WHERE job = ? AND outcome = 0 AND minion = ?";
        let was_silent =
            self.db.prepare_cached(delete)?.execute(params![row.id, minion.as_str()])?;
        let count = "
            UPDATE jobs
            SET silent = silent - ?2, succeeded = succeeded + ?3, failed = failed + 1 - ?3
            WHERE id = ?1 RETURNING failed";
        let values = params![row.id, was_silent as i64, succeeded];
        let failed: i64 = self.db.prepare_cached(count)?.query_row(values, |found| found.get(0))?;

        if let Some(metrics) = self.metrics.filter(|_| !succeeded) {
            metrics.returns_failed.inc();
            if failed == 1 {
                metrics.jobs_failed.inc();
            }
        }
        if row.is_highstate {
            let time = Timestamp::from_microsecond(row.time)?;
            self.members.add_highstate(minion, Highstate { jid: row.jid.clone(), time, succeeded });
        }
        Ok(())
    }

    /// Returns how many rows were new.
    fn insert(&self, row: &Row, minion: &MinionId, outcome: Outcome) -> Result<usize> {
        let mut insert =
            self.db.prepare_cached("INSERT OR IGNORE INTO results VALUES (?, ?, ?)")?;
        Ok(insert.execute(params![row.id, outcome as i64, minion.as_str()])?)
    }

    fn row(&self, job: &StoredJob) -> Result<Option<Row>> {
        let select =
            "SELECT id, jid, time, is_listed, is_highstate, is_on_master FROM jobs WHERE place = ?";
        let row = self.db.prepare_cached(select)?.query_row([&job.place], |found| {
            Ok(Row {
                id: found.get(0)?,
                jid: found.get(1)?,
                time: found.get(2)?,
                is_listed: found.get(3)?,
                is_highstate: found.get(4)?,
                is_on_master: found.get(5)?,
            })
        });
        Ok(row.optional()?)
    }
}
