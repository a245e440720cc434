//! `saltern rollout`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anstyle::Style;
use anyhow::Result;
use saltern_client::control::Control;
use saltern_common::Value;
use saltern_protocol::{
    Command, MemberState, PastRollout, RolloutHistory, RolloutJob, RolloutList, RolloutMember,
    RolloutState, RolloutStatus,
};
use serde_json::Value as Json;

use super::run::{note_unknown, parse_arguments};
use crate::arguments::{RolloutCommand, RolloutRunArgs};
use crate::output::{BAD, DIM, GOOD, NAME, NOTABLE, Output, indented, paint, plain};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A status that takes the master long is asked for this many times less often.
const PAUSE_FACTOR: u32 = 10;
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The length of the longest state of a member, so that the ids after it line up.
const STATE_WIDTH: usize = 8;

pub(super) fn run(dir: &Path, action: RolloutCommand, output: &Output) -> Result<bool> {
    let mut control = Control::connect(dir)?;
    let should_watch =
        matches!(action, RolloutCommand::Status { watch: true, .. } | RolloutCommand::Run(_));
    let command = match action {
        RolloutCommand::List => return list(&mut control, output),
        RolloutCommand::Status { service, .. } => Command::RolloutStatus { service },
        RolloutCommand::Start { service, dry_run } => Command::RolloutStart { service, dry_run },
        RolloutCommand::Pause { service } => Command::RolloutPause { service },
        RolloutCommand::Resume { service } => Command::RolloutResume { service },
        RolloutCommand::Promote { service } => Command::RolloutPromote { service },
        RolloutCommand::History { service } => return history(&mut control, service, output),
        RolloutCommand::Abort { service } => Command::RolloutAbort { service },
        RolloutCommand::Run(args) => Command::RolloutRun { job: job(*args) },
    };

    let mut status: RolloutStatus = control.ask(&command)?;
    output.line(headline(&status));
    if let Some(origin) = origin(&status) {
        output.line(format!("  {origin}"));
    }
    for member in &status.members {
        print_member(member, output);
    }
    if let Command::RolloutRun { job } = &command {
        note_unknown_ids(job, &status, output);
    }
    if should_watch {
        status = watch(&mut control, status, output)?;
    }
    output.document(&status);

    let has_member = |state| count_members(&status, state) > 0;
    let is_done = status.state == RolloutState::Done.name() && !has_member(MemberState::Failed);
    Ok(match command {
        Command::RolloutRun { .. } => is_done && !has_member(MemberState::Skipped),
        Command::RolloutStart { dry_run: true, .. } => !has_member(MemberState::Broken),
        // A change that has reached no member is not a success.
        _ if should_watch => is_done && has_member(MemberState::Current),
        _ => true,
    })
}

/// Prints each change until the rollout is done, paused or aborted, and returns its last status.
fn watch(
    control: &mut Control,
    mut shown: RolloutStatus,
    output: &Output,
) -> Result<RolloutStatus> {
    let command = Command::RolloutStatus { service: shown.service.clone() };
    let mut pause = POLL_INTERVAL;
    while matches!(
        RolloutState::parse(&shown.state),
        Some(RolloutState::Checking | RolloutState::Running)
    ) {
        sleep(pause);
        let asked = Instant::now();
        let latest: RolloutStatus = control.ask(&command)?;
        pause = (asked.elapsed() * PAUSE_FACTOR).clamp(POLL_INTERVAL, LONGEST_PAUSE);
        print_changes(&shown, &latest, output);
        shown = latest;
    }
    Ok(shown)
}

fn print_changes(old: &RolloutStatus, new: &RolloutStatus, output: &Output) {
    let old_members: BTreeMap<_, _> =
        old.members.iter().map(|member| (&member.id, member)).collect();
    for member in &new.members {
        if old_members.get(&member.id) != Some(&member) {
            print_member(member, output);
        }
    }
    if headline(new) != headline(old) {
        output.line(headline(new));
    }
}

/// Names the ids of a list target that the rollout has left out.
fn note_unknown_ids(job: &RolloutJob, status: &RolloutStatus, output: &Output) {
    if job.selection.kind != "list" {
        return;
    }
    let members: BTreeSet<_> = status.members.iter().map(|member| member.id.as_str()).collect();
    for id in job.selection.target.split(',') {
        if !members.contains(id) {
            note_unknown(id, output);
        }
    }
}

fn list(control: &mut Control, output: &Output) -> Result<bool> {
    let list: RolloutList = control.ask(&Command::RolloutList {})?;
    for status in &list.rollouts {
        output.line(headline(status));
        if let Some(origin) = origin(status) {
            output.line(format!("  {origin}"));
        }
    }
    if list.rollouts.is_empty() {
        output.line("There is nothing in `saltern.services`, and no `rollout run` is on record.");
    }
    output.document(&list);
    Ok(true)
}

fn history(control: &mut Control, service: String, output: &Output) -> Result<bool> {
    let history: RolloutHistory = control.ask(&Command::RolloutHistory { service })?;
    if history.rollouts.is_empty() {
        output.line("No member has had a turn yet.");
    }
    for past in &history.rollouts {
        let PastRollout { rollout, started, result, healthy, failed, cause, .. } = past;
        let by = past.user.as_deref().unwrap_or("a change");
        let end = past.ended.map(|ended| format!(" at {ended:.0}")).unwrap_or_default();
        let text =
            format!("{started:.0}  by {by}  {result}{end}  {healthy} healthy, {failed} failed");
        output.line(format!("{}  {}  {}", paint(NAME, rollout), plain(text), paint(DIM, cause)));
    }
    output.document(&history);
    Ok(true)
}

/// Says what is rolled out, who started it, and when.
fn origin(status: &RolloutStatus) -> Option<String> {
    let mut parts = Vec::from_iter(status.job.clone());
    let by = status.user.as_deref().unwrap_or("a change");
    parts.extend(status.started.map(|started| format!("started by {by} at {started:.0}")));
    (!parts.is_empty()).then(|| plain(parts.join(", ")))
}

fn job(args: RolloutRunArgs) -> RolloutJob {
    let has_health_check = args.http.is_some() || args.tcp.is_some() || args.command.is_some();
    let min_healthy_time = match args.min_healthy_time {
        None if !has_health_check => Some("0s".into()),
        given => given,
    };
    let mut job = RolloutJob {
        selection: args.kind.selection(&args.target),
        function: args.function,
        arguments: parse_arguments(&args.arguments).iter().map(Value::to_json).collect(),
        health: object_of([("http", args.http), ("tcp", args.tcp), ("command", args.command)]),
        update: object_of([
            ("max_parallel", args.max_parallel),
            ("canary", args.canary),
            ("min_healthy_time", min_healthy_time),
            ("healthy_deadline", args.healthy_deadline),
            ("splay", args.splay),
            ("max_failures", args.max_failures),
            ("spread_by", args.spread_by),
            ("window", args.window),
        ]),
    };
    if let Some(auto_promote) = args.auto_promote {
        job.update["auto_promote"] = auto_promote.into();
    }
    job
}

/// Builds a JSON object of the flags that were given, so that the others keep their defaults.
fn object_of<const N: usize>(flags: [(&str, Option<String>); N]) -> Json {
    flags.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

fn count_members(status: &RolloutStatus, state: MemberState) -> usize {
    status.members.iter().filter(|member| member.state == state.name()).count()
}

fn headline(status: &RolloutStatus) -> String {
    let current = count_members(status, MemberState::Current);
    let progress = format!("({current} of {} current) {}", status.members.len(), status.reason);
    let state = paint(rollout_style(status), &status.state);
    format!("{}: {state} {}", paint(NAME, &status.service), paint(DIM, progress.trim_end()))
}

fn print_member(member: &RolloutMember, output: &Output) {
    let state = paint(member_style(member), format!("{:STATE_WIDTH$}", member.state));
    let group = member.group.as_ref().map(|group| plain(format!(" [{group}]"))).unwrap_or_default();
    let id = paint(NAME, &member.id);
    output.line(format!("  {state} {id}{group}  {}", paint(DIM, &member.reason)));
    if let Some(result) = &member.result {
        output.line(indented(&Value::from_json(result)));
    }
    for (path, diff) in &member.diffs {
        output.line(indented(&format!("--- {path}\n{diff}").into()));
    }
}

fn rollout_style(status: &RolloutStatus) -> Style {
    match RolloutState::parse(&status.state) {
        Some(RolloutState::Done) => GOOD,
        Some(RolloutState::Paused) if !status.awaits_promotion => BAD,
        _ => NOTABLE,
    }
}

fn member_style(member: &RolloutMember) -> Style {
    match MemberState::parse(&member.state) {
        Some(MemberState::Current) => GOOD,
        Some(MemberState::Failed | MemberState::Overdue | MemberState::Broken) => BAD,
        _ => NOTABLE,
    }
}
