//! `saltern reload` and `saltern config rollback`.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::ProgressBar;
use saltern_client::control::Control;
use saltern_common::impact::Impact;
use saltern_config::Problem;
use saltern_config::diff::Change;
use saltern_protocol::ClusterReload;
use saltern_protocol::{Command, Outcome, Progress, ReloadReport, Status};

use crate::output::{BAD, GOOD, NAME, NOTABLE, Output, one_line, paint, short_list};

/// This is longer than the master's own limit, so that the master gets to say what is slow.
const DRY_RUN_TIMEOUT: Duration = Duration::from_secs(4000);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
const PROGRESS_LINE_INTERVAL: Duration = Duration::from_secs(5);

/// Sends a reload, a dry run or a rollback, which are all answered with the same report.
pub(super) fn run(dir: &Path, command: &Command, output: &Output) -> Result<bool> {
    let mut control = Control::connect(dir)?;
    let report: ReloadReport = if let Command::Reload { dry_run: true } = command {
        control.set_timeout(DRY_RUN_TIMEOUT)?;
        with_progress(dir, output, || control.ask(command))?
    } else {
        control.ask(command)?
    };
    print(&report, output);
    output.document(&report);
    Ok(report.result != Outcome::Rejected)
}

/// Reloads every master of the cluster, and prints the report of each.
pub(super) fn run_on_all(dir: &Path, dry_run: bool, output: &Output) -> Result<bool> {
    let mut control = Control::connect(dir)?;
    control.set_timeout(DRY_RUN_TIMEOUT)?;
    let reload: ClusterReload = control.ask(&Command::ClusterReload { dry_run })?;
    for master in &reload.masters {
        output.line(paint(NAME, &master.name));
        print(&master.report, output);
    }
    let is_of_one = |warning: &&Problem| {
        reload.masters.iter().any(|master| master.report.warnings.contains(warning))
    };
    for warning in reload.report.warnings.iter().filter(|warning| !is_of_one(warning)) {
        output.problems(&[], std::slice::from_ref(warning));
    }
    output.document(&reload);
    Ok(reload.report.result != Outcome::Rejected)
}

/// Shows how far a dry run has got while `wait` lasts: as a bar on a terminal, and otherwise as a
/// line now and then.
fn with_progress<T>(dir: &Path, output: &Output, wait: impl FnOnce() -> T) -> T {
    let (still_waiting, ended) = mpsc::channel::<()>();
    let watch = move || {
        let bar = ProgressBar::no_length();
        let mut last_line = Instant::now();
        while ended.recv_timeout(PROGRESS_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            let Some(Progress { done, total }) = dry_run_progress(dir) else { continue };
            bar.set_length(total as u64);
            bar.set_position(done as u64);
            if bar.is_hidden() && last_line.elapsed() >= PROGRESS_LINE_INTERVAL {
                last_line = Instant::now();
                output.note(format!("compared {done} of {total} minions"));
            }
        }
        bar.finish_and_clear();
    };
    thread::scope(|scope| {
        scope.spawn(watch);
        let result = wait();
        drop(still_waiting);
        result
    })
}

fn dry_run_progress(dir: &Path) -> Option<Progress> {
    Control::connect(dir).ok()?.ask::<Status>(&Command::Status {}).ok()?.dry_run
}

pub(super) fn print(report: &ReloadReport, output: &Output) {
    let generation = report.generation;
    let consequence = match report.result {
        Outcome::Applied => format!("generation {generation}"),
        Outcome::Unchanged => format!("still generation {generation}"),
        Outcome::Rejected if generation == 0 => "no answer".into(),
        Outcome::Rejected => format!("generation {generation} serves on"),
        Outcome::Valid if report.changes.is_empty() => {
            format!("a reload would leave generation {generation} as it is")
        }
        Outcome::Valid => format!("a reload would change this in generation {generation}"),
    };
    output.line(format!("{}: {consequence}", describe_outcome(report.result)));

    if report.result != Outcome::Rejected {
        for change in &report.changes {
            output.line(describe_change(change));
        }
    }
    if let Some(impact) = &report.impact {
        print_impact(impact, output);
    }
    output.problems(&report.errors, &report.warnings);
}

fn print_impact(impact: &Impact, output: &Output) {
    for (name, change) in &impact.nodegroups {
        print_minions(&format!("joining {name}"), &change.joined, output);
        print_minions(&format!("leaving {name}"), &change.left, output);
    }

    // The minions whose pillars change in the same keys share a line.
    let mut minions_by_keys = BTreeMap::<_, Vec<_>>::new();
    for (id, keys) in &impact.pillar {
        minions_by_keys.entry(keys).or_default().push(id);
    }
    for (keys, ids) in minions_by_keys {
        let has_errors = keys.iter().any(|key| key == "_errors");
        let warning = if has_errors { " (it fails to compile, before or after)" } else { "" };
        print_minions(&format!("pillar changes in {}{warning}", keys.join(", ")), &ids, output);
    }

    print_minions("pillar may change, since it needs Python or gpg", &impact.python, output);
    print_minions("pillar unknown, for want of cached grains", &impact.unknown, output);
}

fn print_minions(heading: &str, ids: &[impl Display], output: &Output) {
    if !ids.is_empty() {
        output.line(format!("{}: {}", paint(NAME, heading), short_list(ids)));
    }
}

pub(super) fn describe_outcome(outcome: Outcome) -> String {
    paint(if outcome == Outcome::Rejected { BAD } else { GOOD }, outcome.name())
}

pub(super) fn describe_change(change: &Change) -> String {
    let path = paint(NAME, &change.path);
    let old = one_line(&change.old);
    let new = one_line(&change.new);
    if change.old.is_null() {
        format!("  {} {path}: {new}", paint(GOOD, "+"))
    } else if change.new.is_null() {
        format!("  {} {path}: {old}", paint(BAD, "-"))
    } else {
        format!("  {} {path}: {old} -> {new}", paint(NOTABLE, "~"))
    }
}
