//! The routes about jobs.

use saltern_common::{Jid, Map, map};
use saltern_protocol::{Command, JobFilter, JobList, QueuedJob, QueuedJobs};

use super::{MAX_ENTRIES, Nothing, USUAL_LIMIT};
use crate::api::{FoldedJob, JobDetails, JobRequest, Launched, Publisher, ReturnsFilter, SaltCall};
use crate::http::access::Identity;
use crate::http::error::{ApiError, Result};
use crate::http::table::Call;

/// A list names this many minions of each outcome. A job's own route names them all.
const MAX_IDS: usize = 100;

pub(in crate::http) async fn list(call: Call, mut filter: JobFilter) -> Result<JobList> {
    let function = "jobs.list_jobs".into();
    call.caller.require(SaltCall { client: "runner", function, arguments: Map::new() }).await?;
    filter.limit = Some(filter.limit.unwrap_or(USUAL_LIMIT).min(MAX_ENTRIES));
    filter.max_ids = Some(filter.max_ids.unwrap_or(MAX_IDS).min(MAX_IDS));
    call.command(Command::JobsList { filter }).await
}

pub(in crate::http) async fn run(call: Call, job: JobRequest) -> Result<Launched> {
    let publisher = match call.caller.identity.clone() {
        Identity::Login { name, token, .. } => {
            call.caller.require_client("local").await?;
            Publisher::Login(token, name)
        }
        token => Publisher::Admin(token.name()),
    };
    Ok(call.api().publish(publisher, job).await?)
}

pub(in crate::http) async fn show(call: Call, mut filter: ReturnsFilter) -> Result<JobDetails> {
    if !call.caller.sees_contents() {
        filter.limit = Some(0);
    }
    Ok(call.api().show_job(readable_job(&call).await?, filter).await?)
}

pub(in crate::http) async fn fold(call: Call, _: Nothing) -> Result<FoldedJob> {
    Ok(call.api().fold_job(readable_job(&call).await?).await?)
}

pub(in crate::http) async fn queued(call: Call, _: Nothing) -> Result<QueuedJobs> {
    call.command(Command::JobsQueued {}).await
}

pub(in crate::http) async fn cancel(call: Call, _: Nothing) -> Result<QueuedJob> {
    call.command(Command::JobsCancel { jid: call.name.clone() }).await
}

/// A login may read the jobs that it has started here, and others only if Salt's runner would
/// show it them.
async fn readable_job(call: &Call) -> Result<Jid> {
    let jid = Jid::parse(&call.name).ok_or_else(|| ApiError::invalid("that is no jid"))?;
    if let Identity::Login { name, .. } = &call.caller.identity
        && call.api().login_behind(jid.clone()).await?.as_ref() != Some(name)
    {
        let function = "jobs.lookup_jid".into();
        let arguments = map! { "jid" => jid.as_str() };
        call.caller.require(SaltCall { client: "runner", function, arguments }).await?;
    }
    Ok(jid)
}
