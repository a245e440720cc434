//! Words what is known of minions: all of one for `member show`, and the causes and totals of many.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use saltern_client::control::{self, Control};
use saltern_common::returns::{StateCounts, states};
use saltern_common::text::shell_word;
use saltern_common::{Jid, MinionId};
use saltern_protocol::{Command, Highstate, MemberReport, MemberReports, Presence};
use saltern_store::JobCache;

use super::status::row;
use crate::output::{BAD, DIM, GOOD, NAME, Output, a_few, counted, paint, plain};

const MAX_CAUSES: usize = 20;

pub(super) fn show(dir: &Path, id: String, output: &Output) -> Result<bool> {
    let report: MemberReport = Control::connect(dir)?.ask(&Command::MemberShow { id })?;
    let member = &report.member;
    let show = |label, text: Option<String>| {
        if let Some(text) = text.filter(|text| !text.is_empty()) {
            row(output, label, plain(text));
        }
    };
    show("minion", Some(member.id.to_string()));
    show("key", Some(report.key.clone()));
    let since = member.since.map(|since| format!(" since {since:.0}")).unwrap_or_default();
    show("status", Some(format!("{}{since}", member.status.name())));
    show("reason", member.reason.clone());
    show("due back", member.expected_back.map(|back| format!("{back:.0}")));
    if let Some(cause) = &report.cause {
        row(output, "cause", paint(BAD, cause));
    }
    show("remedy", report.remedy.clone());
    show("address", report.address.clone());
    show("version", report.salt_version.clone());
    show("master", report.master.clone());
    show("pillar", report.pillar_error.clone());
    let tags = member.tags.iter().map(|(name, value)| format!("{name}={value}"));
    show("tags", Some(Vec::from_iter(tags).join("  ")));
    if let Some(last) = &report.last_highstate {
        let outcome = if last.succeeded { paint(GOOD, "succeeded") } else { paint(BAD, "failed") };
        let counts = describe_states(dir, last, &member.id).unwrap_or_default();
        row(
            output,
            "highstate",
            format!("{outcome} at {:.0}{counts}; jid {}", last.time, last.jid),
        );
    }
    for (number, change) in report.history.iter().rev().enumerate() {
        let reason =
            change.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
        let label = if number == 0 { "history" } else { "" };
        show(label, Some(format!("{:.0}  {}{reason}", change.time, change.status.name())));
    }
    output.document(&report);
    Ok(true)
}

/// Returns `None` once the job has expired.
fn describe_states(dir: &Path, highstate: &Highstate, id: &MinionId) -> Option<String> {
    let settings = control::client_settings(dir).ok()?;
    let cache = JobCache::new(&settings.cachedir, settings.hash_type);
    let stored = cache.return_of(&Jid::parse(&highstate.jid)?, id).ok()?;
    let StateCounts { total, changed, failed, .. } =
        StateCounts::of(&states(stored.field("return"))?);
    Some(format!(": {}, {changed} changed, {failed} failed", counted(total, "state")))
}

/// Returns what a member's line says beyond its status.
pub(super) fn notes(report: &MemberReport) -> Vec<String> {
    let mut notes = Vec::new();
    notes.extend(report.address.clone());
    notes.extend(report.salt_version.clone());
    notes.extend(report.master.as_ref().map(|master| format!("on {master}")));
    notes.extend(report.last_highstate.as_ref().map(|last| {
        format!("highstate {} {:.0}", if last.succeeded { "ok" } else { "failed" }, last.time)
    }));
    notes
}

/// Prints each cause once, with its minions and its remedy, and then the totals.
pub(super) fn print_causes_and_totals(list: &MemberReports, output: &Output) {
    let mut by_cause = BTreeMap::<_, Vec<&MemberReport>>::new();
    for report in list.members.iter().chain(&list.unaccepted) {
        if let Some(cause) = &report.cause {
            by_cause.entry(cause).or_default().push(report);
        }
    }
    for (cause, reports) in by_cause.iter().take(MAX_CAUSES) {
        let ids = Vec::from_iter(reports.iter().map(|report| &report.member.id));
        let mut remedy = reports[0].remedy.clone().unwrap_or_default();
        let mut who = a_few(&ids, ids.len());
        if ids.len() > 1 {
            remedy = remedy.replace(&format!(" {}`", shell_word(ids[0].as_str())), " ID`");
            who = format!("{} ({who})", counted(ids.len(), "minion"));
        }
        output.line(format!("\n{}: {}\n  {}", paint(NAME, who), plain(cause), paint(DIM, remedy)));
    }
    if by_cause.len() > MAX_CAUSES {
        output.line("\nThere are more causes; `saltern member show ID` gives each minion's.");
    }

    let total = |name: &str| list.totals.get(name).copied().filter(|count| *count > 0);
    let members: usize = Presence::ALL.iter().filter_map(|status| total(status.name())).sum();
    let statuses = Presence::ALL.map(Presence::name);
    let mut parts =
        Vec::from_iter(statuses.iter().filter_map(|it| Some(format!("{} {it}", total(it)?))));
    for state in ["pending", "denied"] {
        parts.extend(total(state).map(|count| counted(count, &format!("{state} key"))));
    }
    if !parts.is_empty() {
        output.line(format!("\n{}: {}", counted(members, "member"), parts.join(", ")));
    }
}
