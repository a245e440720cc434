//! `saltern reload` and `saltern config rollback`.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use anyhow::Result;
use saltern_client::control::Control;
use saltern_common::impact::Impact;
use saltern_config::diff::Change;
use saltern_protocol::{Command, Outcome, ReloadReport};

use crate::output::{BAD, GOOD, NAME, NOTABLE, Output, one_line, paint, short_list};

/// Sends a reload, a dry run or a rollback, which are all answered with the same report.
pub(super) fn run(dir: &Path, command: &Command, output: &Output) -> Result<bool> {
    let report: ReloadReport = Control::connect(dir)?.ask(command)?;
    print(&report, output);
    output.document(&report);
    Ok(report.result != Outcome::Rejected)
}

pub(super) fn print(report: &ReloadReport, output: &Output) {
    let generation = report.generation;
    let consequence = match report.result {
        Outcome::Applied => format!("generation {generation}"),
        Outcome::Unchanged => format!("still generation {generation}"),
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
        print_minions(&format!("pillar changes in {}", keys.join(", ")), &ids, output);
    }

    print_minions("pillar may change, since Python compiles it", &impact.python, output);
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
