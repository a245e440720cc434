//! `saltern members` and `saltern member`.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use saltern_client::block_on;
use saltern_client::bus::EventReader;
use saltern_client::control::{self, Control};
use saltern_protocol::{Command, LeaveVerdict, MemberReports, MemberStatus, Presence};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::member_report;
use crate::arguments::{MemberCommand, MembersArgs};
use crate::output::{BAD, DIM, GOOD, NAME, NOTABLE, Output, paint, plain};

const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// Changes come in bursts. Waiting this long after the first lets one request cover them all.
const BURST_TIME: Duration = Duration::from_millis(50);

pub(super) fn list(dir: &Path, args: &MembersArgs, output: &Output) -> Result<bool> {
    let selection = args.kind.selection(&args.target);
    let command = Command::Members { selection, status: args.status.clone() };
    if args.watch {
        return block_on(watch(dir, &command, output));
    }

    let list: MemberReports = Control::connect(dir)?.ask(&command)?;
    if list.members.is_empty() {
        output.line("No member matches.");
    }
    print_list(&list, output);
    member_report::print_causes_and_totals(&list, output);
    Ok(true)
}

/// Prints the members, and then each one that changes. Only an error or a signal ends this.
async fn watch(dir: &Path, command: &Command, output: &Output) -> Result<bool> {
    let settings = control::client_settings(dir)?;
    let mut events = super::connect_to_bus(dir, &settings).await?;
    let mut shown: MemberReports = Control::connect(dir)?.ask(command)?;
    print_list(&shown, output);
    loop {
        wait_for_change(&mut events).await?;
        let latest: MemberReports = Control::connect(dir)?.ask(command)?;
        let changed = latest.members.iter().filter(|member| !contains(&shown, &member.member));
        let changed = MemberReports {
            members: changed.cloned().collect(),
            unaccepted: Vec::new(),
            totals: latest.totals.clone(),
        };
        if !changed.members.is_empty() {
            print_list(&changed, output);
        }
        shown = latest;
    }
}

async fn wait_for_change(events: &mut EventReader) -> Result<()> {
    while !events.next().await?.tag.starts_with("saltern/member/") {}
    let discard_events = async { while events.next().await.is_ok() {} };
    let _ = timeout(BURST_TIME, discard_events).await;
    Ok(())
}

/// Whether the list has this member in exactly this state. The master sorts its lists by id.
fn contains(list: &MemberReports, member: &MemberStatus) -> bool {
    let position = list.members.binary_search_by(|listed| listed.member.id.cmp(&member.id));
    position.is_ok_and(|index| list.members[index].member == *member)
}

fn print_list(list: &MemberReports, output: &Output) {
    let id_lengths = list.members.iter().map(|report| report.member.id.as_str().chars().count());
    let id_width = id_lengths.max().unwrap_or(0);
    for report in &list.members {
        output.line(describe_with(&report.member, member_report::notes(report), id_width));
    }
    output.document(list);
}

pub(super) fn manage(dir: &Path, action: MemberCommand, output: &Output) -> Result<bool> {
    match action {
        MemberCommand::Show { id } => member_report::show(dir, id, output),
        MemberCommand::Return { id } => update(dir, &Command::MemberReturn { id }, output),
        MemberCommand::Tag { id, tags } => {
            let tags = tags.into_iter().collect();
            update(dir, &Command::MemberTag { id, tags }, output)
        }
        MemberCommand::CanLeave { id } => {
            ask_for_leave(dir, &Command::MemberCanLeave { id }, Duration::ZERO, output)
        }
        MemberCommand::Leave { id, leave, wait, force } => {
            let command = Command::MemberLeave { id, notice: leave.notice(), force };
            ask_for_leave(dir, &command, wait.unwrap_or_default(), output)
        }
    }
}

fn update(dir: &Path, command: &Command, output: &Output) -> Result<bool> {
    let member: MemberStatus = Control::connect(dir)?.ask(command)?;
    output.line(describe(&member));
    output.document(&member);
    Ok(true)
}

fn ask_for_leave(dir: &Path, command: &Command, wait: Duration, output: &Output) -> Result<bool> {
    let objection = |verdict: &LeaveVerdict| (!verdict.allowed).then(|| verdict.reason.clone());
    let verdict = ask_until_allowed(dir, command, wait, objection, output)?;
    if verdict.allowed && matches!(command, Command::MemberLeave { .. }) {
        output.line(describe(&verdict.member));
    } else {
        print_verdict(verdict.allowed, &verdict.reason, output);
    }
    output.document(&verdict);
    Ok(verdict.allowed)
}

/// Repeats `command` until there is no objection or `max_wait` is over. The waiting is done here
/// and not in the master, so that an interrupted command cannot start a leave later.
pub(super) fn ask_until_allowed<Verdict: DeserializeOwned>(
    dir: &Path,
    command: &Command,
    max_wait: Duration,
    objection: impl Fn(&Verdict) -> Option<String>,
    output: &Output,
) -> Result<Verdict> {
    let began = Instant::now();
    let mut control = Control::connect(dir)?;
    let mut shown_reason = String::new();
    let mut verdict = control.ask(command)?;
    while let Some(reason) = objection(&verdict)
        && began.elapsed() < max_wait
    {
        if reason != shown_reason {
            output.note(paint(DIM, format!("waiting: {reason}")));
            shown_reason = reason;
        }
        sleep(RETRY_INTERVAL);
        verdict = control.ask(command)?;
    }
    Ok(verdict)
}

pub(super) fn print_verdict(is_allowed: bool, reason: &str, output: &Output) {
    let answer = if is_allowed { paint(GOOD, "yes") } else { paint(BAD, "no") };
    output.line(format!("{answer}: {}", plain(reason)));
}

fn describe(member: &MemberStatus) -> String {
    describe_with(member, Vec::new(), 0)
}

fn describe_with(member: &MemberStatus, mut notes: Vec<String>, id_width: usize) -> String {
    let MemberStatus { id, status, since, expected_back, reason, tags, connected } = member;
    let is_awaited = status.is_present() && !connected;
    notes.extend(is_awaited.then(|| "not connected just now".to_owned()));
    let row = Row {
        name: id.as_str(),
        status: *status,
        since: *since,
        notes,
        expected_back: *expected_back,
        reason,
        tags,
    };
    row.line(id_width)
}

/// What a minion and a master have alike in a list.
pub(super) struct Row<'a> {
    pub(super) name: &'a str,
    pub(super) status: Presence,
    pub(super) since: Option<Timestamp>,
    pub(super) notes: Vec<String>,
    pub(super) expected_back: Option<Timestamp>,
    pub(super) reason: &'a Option<String>,
    pub(super) tags: &'a BTreeMap<String, String>,
}

impl Row<'_> {
    pub(super) fn line(self, name_width: usize) -> String {
        let mut details = Vec::new();
        details.extend(self.since.map(|since| format!("since {since:.0}")));
        details.extend(self.notes);
        details.extend(self.expected_back.map(|back| format!("due back {back:.0}")));
        details.extend(self.reason.as_ref().map(|reason| format!("({reason})")));
        details.extend(self.tags.iter().map(|(name, value)| format!("{name}={value}")));
        let style = match self.status {
            Presence::Alive => GOOD,
            Presence::Leaving | Presence::Offline => NOTABLE,
            Presence::Failed => BAD,
            Presence::Left | Presence::None => DIM,
        };
        let name = paint(NAME, format!("{:name_width$}", self.name));
        let status = paint(style, format!("{:7}", self.status.name()));
        format!("{name}  {status}  {}", plain(details.join("  ")))
    }
}
