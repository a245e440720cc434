//! `saltern status`.

use std::fmt::Display;
use std::path::Path;

use anyhow::Result;
use jiff::Timestamp;
use saltern_client::control::Control;
use saltern_protocol::ClusterStatus;
use saltern_protocol::{Command, Progress, PythonStatus, ReturnerStatus, ServiceStatus, Status};

use super::{git, reload, workers};
use crate::output::short_list;
use crate::output::{BAD, NAME, NOTABLE, Output, paint, plain};

pub(super) fn run(dir: &Path, output: &Output) -> Result<bool> {
    let status: Status = Control::connect(dir)?.ask(&Command::Status {})?;
    row(output, "master", format!("process {}, saltern {}", status.pid, status.release));
    print_configuration(&status, output);
    if let Some(cluster) = &status.cluster {
        print_cluster(cluster, output);
    }
    print_load(&status, output);
    print_faults(&status, output);
    for remote in &status.remotes {
        row(output, "git", git::describe(remote));
    }
    if let Some(tag) = &status.reaction_loop {
        row(output, "reactor", paint(BAD, format!("a loop at {tag} is being slowed")));
    }
    print_python(&status.python, output);
    if status.problems.is_empty() {
        row(output, "health", "ok");
    }
    for problem in &status.problems {
        row(output, "health", paint(BAD, problem));
    }
    output.document(&status);
    Ok(true)
}

/// Says when, how and by whom a reload was started.
pub(super) fn describe_cause(time: Timestamp, trigger: &str, user: Option<&str>) -> String {
    match user {
        Some(user) => plain(format!("at {time:.0} ({trigger}, by {user})")),
        None => plain(format!("at {time:.0} ({trigger})")),
    }
}

/// Prints one row of the table. A row without a label continues the row above.
pub(super) fn row(output: &Output, label: &str, text: impl Display) {
    output.line(format!("{} {text}", paint(NAME, format!("{label:<12}"))));
}

fn print_configuration(status: &Status, output: &Output) {
    let mut generation = status.generation.to_string();
    if let Some(earlier) = status.restored_from {
        generation += &paint(NOTABLE, format!(", with the settings of generation {earlier}"));
    }
    row(output, "generation", generation);

    let last = &status.last_reload;
    let cause = describe_cause(last.time, &last.trigger, last.user.as_deref());
    row(output, "last reload", format!("{} {cause}", reload::describe_outcome(last.result)));
    for error in &last.errors {
        row(output, "", error);
    }

    let files = if let Some(error) = status.file_errors.first() {
        format!("{} {error}", paint(BAD, "differ, and would be rejected:"))
    } else if status.files_differ {
        paint(NOTABLE, format!("differ from what runs: {}", status.pending_changes.join(", ")))
    } else {
        "match what runs".into()
    };
    row(output, "files", files);
}

fn print_cluster(cluster: &ClusterStatus, output: &Output) {
    let leader = match &cluster.leader {
        Some(leader) if *leader == cluster.name => "which leads".into(),
        Some(leader) => format!("led by {}", plain(leader)),
        None => paint(BAD, "with no leader"),
    };
    let linked =
        if cluster.linked.is_empty() { "no other".into() } else { short_list(&cluster.linked) };
    row(
        output,
        "cluster",
        format!("this is {}, {leader}; linked with {linked}", plain(&cluster.name)),
    );
    if let Some(error) = &cluster.etcd_error {
        row(
            output,
            "",
            paint(BAD, format!("etcd is away, so what needs agreement is refused: {error}")),
        );
    }
    if !cluster.catching_up.is_empty() {
        row(
            output,
            "",
            paint(NOTABLE, format!("catching up with {}", cluster.catching_up.join(", "))),
        );
    }
    for problem in &cluster.problems {
        row(output, "", paint(BAD, problem));
    }
}

fn print_load(status: &Status, output: &Output) {
    row(output, "minions", format!("{} connected", status.minions_connected));

    let waiting: usize = status.queued.values().sum();
    row(output, "requests", format!("{} in flight, {waiting} waiting", status.requests_in_flight));

    if let Some(Progress { done, total }) = status.dry_run {
        row(output, "dry run", format!("has compared {done} of {total} minions"));
    }

    row(output, "workers", workers::describe(&status.workers));
    if let Some(crash_loop) = &status.crash_loop {
        let text = format!(
            "crash loop: {} workers died as they started; the next starts in {:.1} s",
            crash_loop.failures, crash_loop.retry_in_seconds
        );
        row(output, "", paint(BAD, text));
    }
}

fn print_faults(status: &Status, output: &Output) {
    if let Some(error) = &status.keys_error {
        row(output, "keys", paint(BAD, format!("no minion is served: {error}")));
    }
    if status.cache_full {
        let text = "full: no job can start, and no return is stored; \
            free some room, or lower `keep_jobs_seconds` and reload";
        row(output, "cache disk", paint(BAD, text));
    }
    if let Some(error) = &status.storage_error {
        let text = format!("returns are not stored, and so not acknowledged: {error}");
        row(output, "job cache", paint(BAD, text));
    }
    for path in &status.set_aside {
        let text = format!(
            "{} was set aside; the log says what was lost; remove it to clear this row",
            path.display()
        );
        row(output, "damaged", paint(BAD, text));
    }
    if status.events_dropped > 0 {
        let text = format!("{} were missed by readers that fell behind", status.events_dropped);
        row(output, "events", paint(NOTABLE, text));
    }
}

fn print_python(status: &PythonStatus, output: &Output) {
    if let Some(pid) = status.host {
        let calls = format!("{} calls run, {} wait", status.calls_running, status.calls_waiting);
        row(output, "python", format!("host {pid}; {calls}"));
    }
    for problem in &status.not_loaded {
        row(output, "python", paint(BAD, problem));
    }
    for service in &status.services {
        row(output, "python", describe_service(service));
    }
    for returner in &status.returners {
        row(output, "python", describe_returner(returner));
    }
}

fn describe_service(service: &ServiceStatus) -> String {
    let name = paint(NAME, &service.name);
    let mut text = match service.pid {
        Some(pid) => format!("{name}: process {pid}"),
        None => format!("{name}: not running"),
    };
    if let Some(error) = &service.error {
        text += &paint(BAD, format!("; ended {} times, last because {error}", service.restarts));
    }
    text
}

fn describe_returner(returner: &ReturnerStatus) -> String {
    let ReturnerStatus { name, content, waiting, dropped, error } = returner;
    let mut text = format!("{}: {waiting} {content} wait, {dropped} dropped", paint(NAME, name));
    if let Some(error) = error {
        text += &paint(BAD, format!("; down: {error}"));
    }
    text
}
