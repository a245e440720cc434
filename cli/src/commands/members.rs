use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use saltern_master::control::protocol::{Command, MemberList, MemberStatus, Presence, Verdict};

use crate::arguments::{Member, Members};
use crate::client::block_on;
use crate::client::control::{self, Control};
use crate::output::{ASIDE, BAD, GOOD, NAME, NOTABLE, Output, paint};

const RETRY: Duration = Duration::from_millis(500);
/// Changes come in runs, and one look serves them all.
const GATHERING: Duration = Duration::from_millis(50);

pub(super) fn list(dir: &Path, options: &Members, output: &Output) -> Result<bool> {
    let selection = options.kind.select(&options.target);
    let command = Command::Members { selection, status: options.status.clone() };
    let look = || Control::connect(dir)?.ask::<MemberList>(&command);
    let print = |list: &MemberList| {
        let width =
            list.members.iter().map(|member| member.id.as_str().chars().count()).max().unwrap_or(0);
        list.members.iter().for_each(|member| output.line(describe(member, width)));
        output.document(list);
    };
    if !options.watch {
        let list = look()?;
        if list.members.is_empty() {
            output.line("No member matches.");
        }
        print(&list);
        return Ok(true);
    }
    block_on(async {
        let mut events = super::listen(dir, &control::site(dir)?).await?;
        let mut shown = look()?.members;
        print(&MemberList { members: shown.clone() });
        loop {
            while !events.next().await?.tag.starts_with("saltern/member/") {}
            let _ = tokio::time::timeout(GATHERING, async { while events.next().await.is_ok() {} })
                .await;
            let before = std::mem::replace(&mut shown, look()?.members);
            let is_news = |member: &&MemberStatus| {
                before
                    .binary_search_by_key(&&member.id, |old| &old.id)
                    .map_or(true, |index| before[index] != **member)
            };
            let members: Vec<_> = shown.iter().filter(is_news).cloned().collect();
            if !members.is_empty() {
                print(&MemberList { members });
            }
        }
    })
}

pub(super) fn manage(dir: &Path, action: Member, output: &Output) -> Result<bool> {
    let change = |command| {
        let member: MemberStatus = Control::connect(dir)?.ask(&command)?;
        output.line(describe(&member, 0));
        output.document(&member);
        Ok(true)
    };
    match action {
        Member::Return { id } => change(Command::MemberReturn { id }),
        Member::Tag { id, tags } => {
            change(Command::MemberTag { id, tags: tags.into_iter().collect() })
        }
        Member::CanLeave { id } => {
            ask(dir, &Command::MemberCanLeave { id }, Duration::ZERO, output)
        }
        Member::Leave { id, absence, wait, force } => ask(
            dir,
            &Command::MemberLeave { id, notice: absence.notice(), force },
            wait.unwrap_or_default(),
            output,
        ),
    }
}

/// The waiting is done here, so that a command which is interrupted takes no leave later.
fn ask(dir: &Path, command: &Command, patience: Duration, output: &Output) -> Result<bool> {
    let (began, mut control, mut said) = (Instant::now(), Control::connect(dir)?, String::new());
    let mut verdict: Verdict = control.ask(command)?;
    while !verdict.allowed && began.elapsed() < patience {
        if said != verdict.reason {
            output.note(paint(ASIDE, format!("waiting: {}", verdict.reason)));
        }
        sleep(RETRY);
        (said, verdict) = (verdict.reason, control.ask(command)?);
    }
    match command {
        Command::MemberLeave { .. } if verdict.allowed => output.line(describe(&verdict.member, 0)),
        _ => output.line(format!(
            "{}: {}",
            if verdict.allowed { paint(GOOD, "yes") } else { paint(BAD, "no") },
            paint(anstyle::Style::new(), &verdict.reason)
        )),
    }
    output.document(&verdict);
    Ok(verdict.allowed)
}

fn describe(member: &MemberStatus, width: usize) -> String {
    let style = match member.status {
        Presence::Alive => GOOD,
        Presence::Leaving | Presence::Offline => NOTABLE,
        Presence::Failed => BAD,
        Presence::Left | Presence::None => ASIDE,
    };
    let mut details = Vec::from_iter(member.since.map(|since| format!("since {since:.0}")));
    details.extend(
        (member.status.is_present() && !member.connected).then(|| "not connected just now".into()),
    );
    details.extend(member.expected_back.map(|back| format!("due back {back:.0}")));
    details.extend(member.reason.as_ref().map(|reason| format!("({reason})")));
    details.extend(member.tags.iter().map(|(name, value)| format!("{name}={value}")));
    let (id, status) = (
        paint(NAME, format!("{:width$}", member.id.as_str())),
        paint(style, format!("{:7}", member.status.name())),
    );
    format!("{id}  {status}  {}", paint(anstyle::Style::new(), details.join("  ")))
}
