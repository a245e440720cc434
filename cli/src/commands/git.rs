//! `saltern git update`.

use std::path::Path;

use anyhow::Result;
use saltern_client::control::Control;
use saltern_protocol::{ClusterRemotes, Command, RemoteStatus};

use crate::output::{BAD, NAME, Output, paint};

pub(super) fn update(dir: &Path, output: &Output) -> Result<bool> {
    let answer: serde_json::Value = Control::connect(dir)?.ask(&Command::GitUpdate {})?;
    let ClusterRemotes { remotes, masters } = serde_json::from_value(answer.clone())?;
    for remote in &remotes {
        output.line(describe(remote));
    }
    if remotes.is_empty() {
        output.line("No git remote is in use.");
    }
    for master in &masters {
        let name = paint(NAME, &master.name);
        for remote in &master.remotes {
            output.line(format!("on {name}: {}", describe(remote)));
        }
        if let Some(error) = &master.error {
            output.line(format!("on {name}: {}", paint(BAD, error)));
        }
    }
    output.document(&answer);
    let mut all = remotes.iter().chain(masters.iter().flat_map(|master| &master.remotes));
    let have_answered = masters.iter().all(|master| master.error.is_none());
    Ok(have_answered && all.all(|remote| remote.error.is_none() && remote.copy_error.is_none()))
}

pub(super) fn describe(remote: &RemoteStatus) -> String {
    let fetched = match remote.fetched {
        Some(time) => format!("fetched at {time:.0}"),
        None => "not fetched since the start".into(),
    };
    let mut line = format!("{}: {fetched}", paint(NAME, &remote.url));
    for fault in faults(remote) {
        line += &paint(BAD, format!("; {fault}"));
    }
    line
}

fn faults(remote: &RemoteStatus) -> Vec<String> {
    let mut faults = Vec::new();
    match &remote.error {
        Some(error) if remote.mirror_missing => faults
            .push(format!("down, and its mirror is gone, so nothing of it is served: {error}")),
        Some(error) => faults.push(format!("down, and its last good content is served: {error}")),
        None if remote.mirror_missing => {
            faults.push("its mirror is gone, and is being fetched again".into());
        }
        None => {}
    }
    for name in &remote.missing_refs {
        faults.push(format!("it has no `{name}`, so nothing is served from that"));
    }
    if let Some(error) = &remote.copy_error {
        faults.push(format!("runners see an old commit: {error}"));
    }
    faults
}
