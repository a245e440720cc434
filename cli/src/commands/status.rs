use std::path::Path;

use anyhow::Result;
use jiff::Timestamp;
use saltern_master::control::protocol::{Command, PythonStatus, Status};

use super::{git, reload, workers};
use crate::client::control::Control;
use crate::output::{BAD, NAME, NOTABLE, Output, paint};

pub(super) fn show(dir: &Path, output: &Output) -> Result<bool> {
    let status: Status = Control::connect(dir)?.ask(&Command::Status {})?;
    let row = |name: &str, text: String| {
        output.line(format!("{} {text}", paint(NAME, format!("{name:<12}"))))
    };
    let last = &status.last_reload;
    row("master", format!("process {}, saltern {}", status.pid, status.release));
    let restored = status.restored_from.map(|generation| {
        paint(NOTABLE, format!(", with the settings of generation {generation}"))
    });
    row("generation", format!("{}{}", status.generation, restored.unwrap_or_default()));
    row(
        "last reload",
        format!(
            "{} {}",
            reload::verdict(last.result),
            cause(last.time, &last.trigger, last.user.as_deref())
        ),
    );
    last.errors.iter().for_each(|error| row("", error.to_string()));
    match status.file_errors.first() {
        Some(error) => {
            row("files", format!("{} {error}", paint(BAD, "differ, and would be rejected:")))
        }
        None if status.files_differ => row(
            "files",
            paint(NOTABLE, format!("differ from what runs: {}", status.pending_changes.join(", "))),
        ),
        None => row("files", "match what runs".into()),
    }
    row("minions", format!("{} connected", status.minions_connected));
    row(
        "requests",
        format!(
            "{} in flight, {} waiting",
            status.requests_in_flight,
            status.queued.values().sum::<usize>()
        ),
    );
    row("workers", workers::describe(&status.workers));
    if let Some(crash_loop) = &status.crash_loop {
        let (failures, wait) = (crash_loop.failures, crash_loop.retry_in_seconds);
        row(
            "",
            paint(
                BAD,
                format!(
                    "crash loop: {failures} workers died as they started; the next starts in {wait:.1} s"
                ),
            ),
        );
    }
    if let Some(error) = &status.keys_error {
        row("keys", paint(BAD, format!("no minion is served: {error}")));
    }
    status.storage_error.iter().for_each(|error| {
        row(
            "job cache",
            paint(BAD, format!("returns are not stored, and so not acknowledged: {error}")),
        )
    });
    status
        .set_aside
        .iter()
        .for_each(|path| row("damaged", paint(BAD, format!("{} was set aside", path.display()))));
    if status.events_dropped > 0 {
        row(
            "events",
            paint(
                NOTABLE,
                format!("{} were missed by readers that fell behind", status.events_dropped),
            ),
        );
    }
    status.remotes.iter().for_each(|remote| row("git", git::describe(remote)));
    status
        .reaction_loop
        .iter()
        .for_each(|tag| row("reactor", paint(BAD, format!("a loop at {tag} is being slowed"))));
    python(&status.python).into_iter().for_each(|line| row("python", line));
    output.document(&status);
    Ok(true)
}

pub(super) fn cause(time: Timestamp, trigger: &str, user: Option<&str>) -> String {
    let by = user.map(|user| format!(", by {user}")).unwrap_or_default();
    paint(anstyle::Style::new(), format!("at {time:.0} ({trigger}{by})"))
}

fn python(status: &PythonStatus) -> Vec<String> {
    let host = status.host.map(|pid| {
        format!("host {pid}; {} calls run, {} wait", status.calls_running, status.calls_waiting)
    });
    let services = status.services.iter().map(|service| {
        let state = service.pid.map_or("not running".into(), |pid| format!("process {pid}"));
        let ended = service.error.as_ref().map(|error| {
            paint(BAD, format!("; ended {} times, last because {error}", service.restarts))
        });
        format!("{}: {state}{}", paint(NAME, &service.name), ended.unwrap_or_default())
    });
    let returners = status.returners.iter().map(|returner| {
        let down = returner
            .error
            .as_ref()
            .map(|error| paint(BAD, format!("; down: {error}")))
            .unwrap_or_default();
        format!(
            "{}: {} {} wait, {} dropped{down}",
            paint(NAME, &returner.name),
            returner.waiting,
            returner.content,
            returner.dropped
        )
    });
    let not_loaded = status.not_loaded.iter().map(|problem| paint(BAD, problem.to_string()));
    host.into_iter().chain(not_loaded).chain(services).chain(returners).collect()
}
