use std::path::Path;

use anyhow::Result;
use saltern_master::control::protocol::{Command, RemoteStatus, Remotes};

use crate::client::control::Control;
use crate::output::{BAD, NAME, Output, paint};

pub(super) fn update(dir: &Path, output: &Output) -> Result<bool> {
    let answer: Remotes = Control::connect(dir)?.ask(&Command::GitUpdate {})?;
    answer.remotes.iter().for_each(|remote| output.line(describe(remote)));
    if answer.remotes.is_empty() {
        output.line("No git remote is in use.");
    }
    output.document(&answer);
    Ok(answer.remotes.iter().all(|remote| remote.error.is_none() && remote.copy_error.is_none()))
}

pub(super) fn describe(remote: &RemoteStatus) -> String {
    let fetched = remote
        .fetched
        .map_or("not fetched since the start".into(), |time| format!("fetched at {time:.0}"));
    let error = match (&remote.error, remote.mirror_missing) {
        (Some(error), false) => Some(format!("down, and its last good content is served: {error}")),
        (Some(error), true) => {
            Some(format!("down, and its mirror is gone, so nothing of it is served: {error}"))
        }
        (None, true) => Some("its mirror is gone, and is being fetched again".into()),
        (None, false) => None,
    };
    let error = error.map(|error| paint(BAD, format!("; {error}")));
    let missing = (remote.missing_refs.iter())
        .map(|name| paint(BAD, format!("; it has no `{name}`, so nothing is served from that")));
    let copy_error = remote
        .copy_error
        .as_ref()
        .map(|error| paint(BAD, format!("; runners see an old commit: {error}")));
    let errors: String = error.into_iter().chain(missing).chain(copy_error).collect();
    format!("{}: {fetched}{errors}", paint(NAME, &remote.url))
}
