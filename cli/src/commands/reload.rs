use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use saltern_common::MinionId;
use saltern_common::impact::Impact;
use saltern_config::diff::Change;
use saltern_master::control::protocol::{Command, Outcome, ReloadReport};

use crate::client::control::Control;
use crate::output::{BAD, GOOD, NAME, NOTABLE, Output, brief, names, paint};

/// For a reload, a dry run and a rollback alike.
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
    output.line(format!("{}: {consequence}", verdict(report.result)));
    if report.result != Outcome::Rejected {
        report.changes.iter().for_each(|change| output.line(describe(change)));
    }
    report.impact.iter().for_each(|impact| print_impact(impact, output));
    output.problems(&report.errors, &report.warnings);
}

fn print_impact(impact: &Impact, output: &Output) {
    let line = |subject: String, ids: Vec<&MinionId>| {
        if !ids.is_empty() {
            output.line(format!("{}: {}", paint(NAME, subject), names(&ids)));
        }
    };
    for (name, change) in &impact.nodegroups {
        line(format!("joining {name}"), change.joined.iter().collect());
        line(format!("leaving {name}"), change.left.iter().collect());
    }
    let mut by_keys = BTreeMap::<_, Vec<_>>::new();
    impact.pillar.iter().for_each(|(id, keys)| by_keys.entry(keys).or_default().push(id));
    by_keys
        .into_iter()
        .for_each(|(keys, ids)| line(format!("pillar changes in {}", keys.join(", ")), ids));
    line("pillar may change, since Python compiles it".into(), impact.python.iter().collect());
    line("pillar unknown, for want of cached grains".into(), impact.unknown.iter().collect());
}

pub(super) fn verdict(outcome: Outcome) -> String {
    paint(if outcome == Outcome::Rejected { BAD } else { GOOD }, outcome.name())
}

pub(super) fn describe(change: &Change) -> String {
    let (path, old, new) = (paint(NAME, &change.path), brief(&change.old), brief(&change.new));
    match (change.old.is_null(), change.new.is_null()) {
        (true, _) => format!("  {} {path}: {new}", paint(GOOD, "+")),
        (_, true) => format!("  {} {path}: {old}", paint(BAD, "-")),
        _ => format!("  {} {path}: {old} -> {new}", paint(NOTABLE, "~")),
    }
}
