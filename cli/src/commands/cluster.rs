//! `saltern cluster`.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use saltern_client::control::Control;
use saltern_protocol::{ClusterMembers, Command, MasterStatus, MasterVerdict, Presence, StepDown};

use super::members::{Row, ask_until_allowed, print_verdict};
use crate::arguments::{ClusterCommand, TagWord};
use crate::output::{BAD, NAME, NOTABLE, Output, paint, short_list};

pub(super) fn run(dir: &Path, action: ClusterCommand, output: &Output) -> Result<bool> {
    match action {
        ClusterCommand::Members => list(dir, output),
        ClusterCommand::StepDown => {
            let answer: StepDown = Control::connect(dir)?.ask(&Command::ClusterStepDown {})?;
            let [leader, previous] =
                [&answer.leader, &answer.previous].map(|name| paint(NAME, name));
            output.line(format!("{leader} leads, in place of {previous}"));
            output.document(&answer);
            Ok(true)
        }
        ClusterCommand::CanLeave { name } => {
            ask_for_leave(dir, &Command::ClusterCanLeave { name }, Duration::ZERO, output)
        }
        ClusterCommand::Leave { name, leave, wait, force } => {
            let command = Command::ClusterLeave { name, notice: leave.notice(), force };
            ask_for_leave(dir, &command, wait.unwrap_or_default(), output)
        }
        ClusterCommand::Return { name } => update(dir, &Command::ClusterReturn { name }, output),
        ClusterCommand::Tag { words } => update(dir, &tag_command(words)?, output),
    }
}

pub(super) fn list(dir: &Path, output: &Output) -> Result<bool> {
    let answer: ClusterMembers = Control::connect(dir)?.ask(&Command::ClusterMembers {})?;
    let width = answer.masters.iter().map(|master| master.name.len()).max().unwrap_or(0);
    for master in &answer.masters {
        output.line(describe(master, answer.leader.as_ref() == Some(&master.name), width));
    }
    if let Some(error) = &answer.etcd_error {
        output.line(paint(BAD, format!("etcd is away, so this goes by the links alone: {error}")));
    } else if answer.leader.is_none() {
        output.line(paint(BAD, "No master leads just now."));
    }
    if !answer.differing_settings.is_empty() {
        let settings = short_list(&answer.differing_settings);
        output.line(format!("{} {settings}", paint(NOTABLE, "settings that differ:")));
    }
    output.document(&answer);
    Ok(true)
}

fn tag_command(words: Vec<TagWord>) -> Result<Command> {
    let mut name = None;
    let mut tags = BTreeMap::new();
    for (position, word) in words.into_iter().enumerate() {
        match word {
            TagWord::Tag(key, value) => _ = tags.insert(key, value),
            TagWord::Master(master) if position == 0 => name = Some(master),
            TagWord::Master(other) => bail!("`{other}` must be KEY=VALUE"),
        }
    }
    ensure!(!tags.is_empty(), "name a tag to set, as KEY=VALUE");
    Ok(Command::ClusterTag { name, tags })
}

fn update(dir: &Path, command: &Command, output: &Output) -> Result<bool> {
    let master: MasterStatus = Control::connect(dir)?.ask(command)?;
    output.line(describe(&master, false, 0));
    output.document(&master);
    Ok(true)
}

fn ask_for_leave(dir: &Path, command: &Command, wait: Duration, output: &Output) -> Result<bool> {
    let objection = |verdict: &MasterVerdict| (!verdict.allowed).then(|| verdict.reason.clone());
    let verdict = ask_until_allowed(dir, command, wait, objection, output)?;
    if verdict.allowed && matches!(command, Command::ClusterLeave { .. }) {
        output.line(describe(&verdict.member, false, 0));
    } else {
        print_verdict(verdict.allowed, &verdict.reason, output);
    }
    output.document(&verdict);
    Ok(verdict.allowed)
}

fn describe(master: &MasterStatus, is_leader: bool, width: usize) -> String {
    let mut notes = Vec::new();
    notes.extend(is_leader.then(|| "leader".to_owned()));
    notes.extend(master.minions.map(|count| format!("{count} minions")));
    notes.extend(master.generation.map(|number| format!("generation {number}")));
    notes.extend(master.release.as_ref().map(|release| format!("saltern {release}")));
    if matches!(master.status, Presence::Alive | Presence::Leaving) {
        notes.extend(master.link_error.as_ref().map(|cause| format!("no link: {cause}")));
    }
    let MasterStatus { name, status, since, expected_back, reason, tags, .. } = master;
    let row = Row {
        name,
        status: *status,
        since: *since,
        notes,
        expected_back: *expected_back,
        reason,
        tags,
    };
    row.line(width)
}
