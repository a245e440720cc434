//! `saltern jobs`.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use saltern_client::control::{self, Control};
use saltern_common::returns::has_succeeded;
use saltern_common::text::shortened;
use saltern_common::{Jid, MinionId};
use saltern_config::secrets::{describe_call, describe_target};
use saltern_protocol::{Command, JobFilter, JobList, JobSummary, QueuedJob, QueuedJobs};
use saltern_store::JobCache;
use serde_json::json;

use crate::arguments::{DisplayArgs, JobsCommand, JobsListArgs};
use crate::display::Printer;
use crate::output::{BAD, DIM, GOOD, NAME, NOTABLE, Output, a_few, counted, paint, plain};

/// A line of text names no more minions than this.
const IDS_FOR_TEXT: usize = 5;
const MAX_CHARS: usize = 60;

pub(super) fn run(dir: &Path, action: JobsCommand, output: &Output) -> Result<bool> {
    match action {
        JobsCommand::List(args) => list(dir, args, output)?,
        JobsCommand::Show { jid, failed, minion, display } => {
            show(dir, &jid, &Choice { failed, minion }, &display, output)?;
        }
        JobsCommand::Queued => {
            let queued: QueuedJobs = Control::connect(dir)?.ask(&Command::JobsQueued {})?;
            if queued.jobs.is_empty() {
                output.line("No job is queued.");
            }
            for job in &queued.jobs {
                output.line(describe_queued(job, &format!("waits until {:.0} for", job.until)));
            }
            output.document(&queued);
        }
        JobsCommand::Cancel { jid } => {
            let job: QueuedJob = Control::connect(dir)?.ask(&Command::JobsCancel { jid })?;
            output.line(describe_queued(&job, "is cancelled for"));
            output.document(&job);
        }
    }
    Ok(true)
}

fn list(dir: &Path, args: JobsListArgs, output: &Output) -> Result<()> {
    let JobsListArgs { failed, silent, period, minion, function, user, limit } = args;
    let filter = JobFilter {
        jid: None,
        failed,
        silent,
        since: period.since,
        until: period.until,
        minion,
        function,
        user,
        limit,
        max_ids: (!output.is_json).then_some(IDS_FOR_TEXT),
    };
    let list: JobList = Control::connect(dir)?.ask(&Command::JobsList { filter })?;
    if list.jobs.is_empty() {
        output.line("No job matches.");
    }
    for job in &list.jobs {
        output.line(describe(job));
    }
    if list.more {
        output.note(paint(DIM, "Older jobs match too; --limit or --until shows them."));
    }
    if !list.complete {
        output.note_warning("the index is being rebuilt, so some jobs may be missing");
    }
    output.document(&list);
    Ok(())
}

fn describe(job: &JobSummary) -> String {
    let counts = job.counts;
    let mut outcomes = Vec::new();
    if counts.succeeded > 0 {
        outcomes.push(paint(GOOD, format!("{} succeeded", counts.succeeded)));
    }
    for (style, word, count, ids) in [
        (BAD, "failed", counts.failed, &job.failed),
        (NOTABLE, "silent", counts.silent, &job.silent),
    ] {
        if count > 0 {
            outcomes.push(paint(style, format!("{count} {word} ({})", a_few(ids, count))));
        }
    }
    let call = shortened(&job.call, MAX_CHARS);
    let what = format!("{call}  on {}  by {}", shortened(&job.target, MAX_CHARS), job.user);
    format!("{}  {:.0}  {}  {}", paint(NAME, &job.jid), job.time, plain(what), outcomes.join(", "))
}

fn describe_queued(job: &QueuedJob, fate: &str) -> String {
    let QueuedJob { jid, call, user, minions, .. } = job;
    let whom = format!("{} ({})", counted(minions.len(), "minion"), a_few(minions, minions.len()));
    let call = shortened(call, MAX_CHARS);
    format!("{}  {}", paint(NAME, jid), plain(format!("{call}  by {user}  {fate} {whom}")))
}

/// The minions whose returns are wanted.
struct Choice {
    failed: bool,
    minion: Option<String>,
}

/// This reads the job cache itself, so that large returns never pass through the master.
fn show(
    dir: &Path,
    jid: &str,
    choice: &Choice,
    display: &DisplayArgs,
    output: &Output,
) -> Result<()> {
    let settings = control::client_settings(dir)?;
    let cache = JobCache::new(&settings.cachedir, settings.hash_type);
    let missing = || format!("the job cache has no job {jid}; it may have expired");
    let job = cache.stored(&Jid::parse(jid).with_context(missing)?)?;
    let head = job.head()?.with_context(missing)?;
    let call = describe_call(&head.function, &head.arguments);
    let target = describe_target(&head.target);
    let what = format!("{call}  on {target}  by {}  at {:.0}", head.user, head.time);
    output.note(format!("{}  {}", paint(NAME, jid), plain(what)));

    let returned = BTreeSet::from_iter(cache.returned(&head.jid)?);
    let is_chosen = |id: &MinionId| choice.minion.as_ref().is_none_or(|it| it == id.as_str());
    let mut silent = job.expected();
    silent.retain(|id| is_chosen(id) && !returned.contains(id));
    let returned: Vec<_> = returned.into_iter().filter(is_chosen).collect();
    let total = returned.len() + silent.len();
    ensure!(total > 0 || choice.minion.is_none(), "the job was not for that minion");

    let mut printer = Printer::new(dir, display, &head.function_name(), output)?;
    printer.expect(total);
    let mut succeeded = Vec::new();
    let mut failed = Vec::new();
    for id in returned {
        let stored = cache.return_of(&head.jid, &id)?;
        let load = if head.is_on_master() { stored.field("return") } else { &stored };
        let is_success = has_succeeded(load);
        if is_success && choice.failed {
            printer.count_unprinted_success();
        } else {
            printer.add(id.as_str(), load);
        }
        let list = if is_success { &mut succeeded } else { &mut failed };
        list.push(id);
    }
    if !silent.is_empty() {
        let who = paint(NOTABLE, counted(silent.len(), "minion"));
        output.note(format!("{who}: no return ({})", a_few(&silent, silent.len())));
    }
    let returns = printer.finish(jid, silent.len()).to_json();
    output.document(&json!({
        "jid": jid,
        "function": head.function_name(),
        "call": call,
        "target": target,
        "user": head.user,
        "time": head.time,
        "succeeded": succeeded,
        "failed": failed,
        "silent": silent,
        "returns": returns,
    }));
    Ok(())
}
