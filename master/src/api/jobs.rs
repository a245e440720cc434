//! The commands about past and queued jobs.

use saltern_common::{Jid, MinionId, Value, map, msgpack, python};
use saltern_config::secrets::describe_call;
use saltern_protocol::{JobFilter, JobList, QueuedJob, QueuedJobs};

use super::handlers::{Handlers, Result};
use crate::jobs::ToQueue;
use crate::members::jid_of;
use crate::shared::CommandError;
use crate::sys::turns;

impl Handlers {
    pub(super) async fn list_jobs(&self, filter: JobFilter) -> Result<JobList> {
        if !self.live.running().config().job_cache {
            let cause = "`job_cache` is off, so this master keeps no returns to list";
            return Err(CommandError::Refused(cause.into()));
        }
        self.index.list_jobs(filter).await
    }

    pub(super) async fn list_queued(&self) -> QueuedJobs {
        let queued = self.jobs.queued();
        let waiting = queued.into_iter().filter(|job| !job.minions.is_empty());
        turns::aside(move || QueuedJobs { jobs: waiting.map(describe).collect() }).await
    }

    /// Returns the job, with the minions that will now never be sent it.
    pub(super) async fn cancel_job(&self, jid: &str) -> Result<QueuedJob> {
        let not_queued = || {
            CommandError::NotFound(format!(
                "no job with the jid {jid} is queued; `saltern jobs queued` lists them, and \
                 `saltutil.kill_job` ends one that has been sent"
            ))
        };
        let wanted = Jid::parse(jid).ok_or_else(not_queued)?;
        let is_wanted = |queued: &ToQueue| {
            !queued.minions.is_empty() && jid_of(&queued.job).as_ref() == Some(&wanted)
        };
        let mut queued = self.jobs.queued().into_iter().find(is_wanted).ok_or_else(not_queued)?;
        queued.minions = match &self.cluster {
            Some(cluster) => cluster.cancel_queued(&wanted, queued.minions).await?,
            None => self.withdraw_here(&queued).await?,
        };
        let data = map! { "jid" => jid, "minions" => Value::from_iter(&queued.minions) };
        self.bus.fire(&format!("saltern/job/{jid}/cancelled"), data);
        Ok(describe(queued))
    }

    async fn withdraw_here(&self, queued: &ToQueue) -> Result<Vec<MinionId>> {
        let minions = self.jobs.withdraw(&queued.job);
        self.members.save().await.map_err(CommandError::not_stored)?;
        Ok(minions)
    }
}

fn describe(ToQueue { job, until, minions }: ToQueue) -> QueuedJob {
    let job = msgpack::decode(&job).unwrap_or_default();
    QueuedJob {
        jid: python::str(job.field("jid")),
        function: python::str(job.field("fun")),
        call: describe_call(job.field("fun"), job.field("arg")),
        user: python::str(job.field("user")),
        until,
        minions,
    }
}
