//! `saltern members` and `saltern member`.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use saltern_client::block_on;
use saltern_client::bus::EventReader;
use saltern_client::control::{self, Control};
use saltern_protocol::{Command, LeaveVerdict, MemberList, MemberStatus, Presence};
use tokio::time::timeout;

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

    let list: MemberList = Control::connect(dir)?.ask(&command)?;
    if list.members.is_empty() {
        output.line("No member matches.");
    }
    print_list(&list, output);
    Ok(true)
}

/// Prints the members, and then each one that changes. Only an error or a signal ends this.
async fn watch(dir: &Path, command: &Command, output: &Output) -> Result<bool> {
    let settings = control::client_settings(dir)?;
    let mut events = super::connect_to_bus(dir, &settings).await?;
    let mut shown: MemberList = Control::connect(dir)?.ask(command)?;
    print_list(&shown, output);
    loop {
        wait_for_change(&mut events).await?;
        let latest: MemberList = Control::connect(dir)?.ask(command)?;
        let changed = latest.members.iter().filter(|member| !contains(&shown, member));
        let changed = MemberList { members: changed.cloned().collect() };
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
fn contains(list: &MemberList, member: &MemberStatus) -> bool {
    let position = list.members.binary_search_by(|listed| listed.id.cmp(&member.id));
    position.is_ok_and(|index| list.members[index] == *member)
}

fn print_list(list: &MemberList, output: &Output) {
    let id_lengths = list.members.iter().map(|member| member.id.as_str().chars().count());
    let id_width = id_lengths.max().unwrap_or(0);
    for member in &list.members {
        output.line(describe(member, id_width));
    }
    output.document(list);
}

pub(super) fn manage(dir: &Path, action: MemberCommand, output: &Output) -> Result<bool> {
    match action {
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
    output.line(describe(&member, 0));
    output.document(&member);
    Ok(true)
}

/// Repeats `command` until the leave is allowed or `max_wait` is over. The waiting is done here
/// and not in the master, so that an interrupted command cannot start a leave later.
fn ask_for_leave(
    dir: &Path,
    command: &Command,
    max_wait: Duration,
    output: &Output,
) -> Result<bool> {
    let began = Instant::now();
    let mut control = Control::connect(dir)?;
    let mut shown_reason = String::new();
    let mut verdict: LeaveVerdict = control.ask(command)?;
    while !verdict.allowed && began.elapsed() < max_wait {
        if verdict.reason != shown_reason {
            output.note(paint(DIM, format!("waiting: {}", verdict.reason)));
            shown_reason = verdict.reason;
        }
        sleep(RETRY_INTERVAL);
        verdict = control.ask(command)?;
    }

    let is_on_leave = verdict.allowed && matches!(command, Command::MemberLeave { .. });
    if is_on_leave {
        output.line(describe(&verdict.member, 0));
    } else {
        let answer = if verdict.allowed { paint(GOOD, "yes") } else { paint(BAD, "no") };
        output.line(format!("{answer}: {}", plain(&verdict.reason)));
    }
    output.document(&verdict);
    Ok(verdict.allowed)
}

fn describe(member: &MemberStatus, id_width: usize) -> String {
    let mut details = Vec::new();
    if let Some(since) = member.since {
        details.push(format!("since {since:.0}"));
    }
    if member.status.is_present() && !member.connected {
        details.push("not connected just now".into());
    }
    if let Some(back) = member.expected_back {
        details.push(format!("due back {back:.0}"));
    }
    if let Some(reason) = &member.reason {
        details.push(format!("({reason})"));
    }
    for (name, value) in &member.tags {
        details.push(format!("{name}={value}"));
    }

    let style = match member.status {
        Presence::Alive => GOOD,
        Presence::Leaving | Presence::Offline => NOTABLE,
        Presence::Failed => BAD,
        Presence::Left | Presence::None => DIM,
    };
    let id = paint(NAME, format!("{:id_width$}", member.id.as_str()));
    let status = paint(style, format!("{:7}", member.status.name()));
    format!("{id}  {status}  {}", plain(details.join("  ")))
}
