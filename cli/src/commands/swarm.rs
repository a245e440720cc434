use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use crate::arguments;
use crate::client::{block_on, control};
use crate::output::{BAD, Output, paint};
use crate::swarm::{Plan, Swarm};

pub(super) fn run(dir: &Path, options: arguments::Swarm, output: &Output) -> Result<bool> {
    let site = control::site(dir)?;
    block_on(super::listen(dir, &site))?;
    // Each minion has two connections.
    getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard))?;
    let busy = options.busy.map(|milliseconds| Duration::from_millis(milliseconds.into()));
    output.line(format!(
        "{} minions run for {} s, or until Ctrl-C",
        options.minions, options.duration
    ));
    let swarm = Swarm::start(
        &site,
        Plan { minions: options.minions, prefix: options.prefix.clone(), busy },
    )?;
    block_on(async {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        tokio::select! {
            () = tokio::time::sleep(Duration::from_secs(options.duration.into())) => {}
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        Ok(())
    })?;
    let tally = swarm.stop()?;
    for (name, count) in serde_json::to_value(&*tally)?.as_object().into_iter().flatten() {
        output.line(format!("{:<14} {count}", name.replace('_', " ")));
    }
    let have_all_started = tally.started.get() >= options.minions.into();
    match tally.first_failure() {
        Some(failure) => output.note(paint(BAD, format!("the first failure: {failure}"))),
        None if !have_all_started => output.note(format!(
            "not all started; `saltern key accept '{}*'` accepts their keys",
            options.prefix
        )),
        None => {}
    }
    output.document(&*tally);
    Ok(have_all_started && tally.failures.get() == 0)
}
