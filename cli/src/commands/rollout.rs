use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use saltern_common::Value;
use saltern_config::yaml;
use saltern_master::control::protocol::{
    Command, RolloutJob, RolloutList, RolloutMember, RolloutStatus,
};
use serde_json::Value as Json;

use super::run::note_unknown;
use crate::arguments::{Rollout, RolloutRun};
use crate::client::control::Control;
use crate::output::{ASIDE, BAD, GOOD, NAME, NOTABLE, Output, indented, paint};

const REFRESH: Duration = Duration::from_millis(250);

pub(super) fn run(dir: &Path, action: Rollout, output: &Output) -> Result<bool> {
    let mut control = Control::connect(dir)?;
    let (command, follows) = match action {
        Rollout::List => return list(&mut control, output),
        Rollout::Status { service, watch } => (Command::RolloutStatus { service }, watch),
        Rollout::Start { service, dry_run } => (Command::RolloutStart { service, dry_run }, false),
        Rollout::Pause { service } => (Command::RolloutPause { service }, false),
        Rollout::Resume { service } => (Command::RolloutResume { service }, false),
        Rollout::Abort { service } => (Command::RolloutAbort { service }, false),
        Rollout::Run(options) => (Command::RolloutRun { job: job(*options) }, true),
    };
    let mut status: RolloutStatus = control.ask(&command)?;
    output.line(headline(&status));
    status.members.iter().for_each(|member| print_member(member, output));
    unknown_ids(&command, &status).into_iter().for_each(|id| note_unknown(id, output));
    while follows && ["checking", "running"].contains(&status.state.as_str()) {
        sleep(REFRESH);
        let service = status.service.clone();
        let before =
            std::mem::replace(&mut status, control.ask(&Command::RolloutStatus { service })?);
        let known: std::collections::BTreeMap<_, _> =
            before.members.iter().map(|member| (&member.id, member)).collect();
        status
            .members
            .iter()
            .filter(|member| known.get(&member.id) != Some(member))
            .for_each(|member| print_member(member, output));
        if headline(&status) != headline(&before) {
            output.line(headline(&status));
        }
    }
    output.document(&status);
    let has = |state: &str| status.members.iter().any(|member| member.state == state);
    Ok(match command {
        Command::RolloutRun { .. } => status.state == "done" && !has("skipped"),
        Command::RolloutStart { dry_run: true, .. } => !has("broken"),
        // A change that has reached nobody is no success.
        _ => !follows || (status.state == "done" && has("current")),
    })
}

/// Those that a list names, and the rollout does not have.
fn unknown_ids<'a>(command: &'a Command, status: &RolloutStatus) -> Vec<&'a str> {
    let is_unknown = |id: &&str| status.members.iter().all(|member| member.id.as_str() != *id);
    match command {
        Command::RolloutRun { job } if job.selection.kind == "list" => {
            job.selection.target.split(',').filter(is_unknown).collect()
        }
        _ => Vec::new(),
    }
}

fn list(control: &mut Control, output: &Output) -> Result<bool> {
    let list: RolloutList = control.ask(&Command::RolloutList {})?;
    list.rollouts.iter().for_each(|status| output.line(headline(status)));
    if list.rollouts.is_empty() {
        output.line("There is nothing in `saltern.services`.");
    }
    output.document(&list);
    Ok(true)
}

fn job(options: RolloutRun) -> RolloutJob {
    fn given<const N: usize>(fields: [(&str, Option<String>); N]) -> Json {
        fields.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
    let health =
        given([("http", options.http), ("tcp", options.tcp), ("command", options.command)]);
    let has_no_check = health.as_object().is_some_and(|checks| checks.is_empty());
    let update = given([
        ("max_parallel", options.max_parallel),
        ("canary", options.canary),
        ("min_healthy_time", options.min_healthy_time.or(has_no_check.then(|| "0s".into()))),
        ("healthy_deadline", options.healthy_deadline),
        ("splay", options.splay),
    ]);
    let arguments =
        yaml::job_arguments(&options.arguments.iter().map(Value::from).collect::<Vec<_>>(), &[]);
    let selection = options.kind.select(&options.target);
    RolloutJob {
        selection,
        function: options.function,
        arguments: arguments.iter().map(Value::to_json).collect(),
        health,
        update,
    }
}

fn headline(status: &RolloutStatus) -> String {
    let current = status.members.iter().filter(|member| member.state == "current").count();
    let progress = format!("({current} of {} current) {}", status.members.len(), status.reason);
    format!(
        "{}: {} {}",
        paint(NAME, &status.service),
        state(&status.state, 0),
        paint(ASIDE, progress.trim_end())
    )
}

fn print_member(member: &RolloutMember, output: &Output) {
    output.line(format!(
        "  {} {}  {}",
        state(&member.state, 8),
        paint(NAME, &member.id),
        paint(ASIDE, &member.reason)
    ));
    member.result.iter().for_each(|result| output.line(indented(&Value::from_json(result))));
    member
        .diffs
        .iter()
        .for_each(|(path, diff)| output.line(indented(&format!("--- {path}\n{diff}").into())));
}

fn state(name: &str, width: usize) -> String {
    let style = match name {
        "current" | "done" => GOOD,
        "failed" | "overdue" | "broken" | "paused" => BAD,
        _ => NOTABLE,
    };
    paint(style, format!("{name:width$}"))
}
