//! `saltern swarm`.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use saltern_client::{block_on, control};
use tokio::signal::unix::{SignalKind, signal};

use crate::arguments::SwarmArgs;
use crate::output::{BAD, Output, paint};
use crate::swarm::{Plan, Swarm, Tally};

pub(super) fn run(dir: &Path, args: &SwarmArgs, output: &Output) -> Result<bool> {
    let settings = control::client_settings(dir)?;
    // This fails at once if no master is running, where the minions would keep on trying.
    block_on(super::connect_to_bus(dir, &settings))?;
    // Each minion has two connections, so the usual limit on open files is too low.
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)?;

    output.line(format!("{} minions run for {} s, or until Ctrl-C", args.minions, args.duration));
    let plan = Plan {
        minions: args.minions,
        prefix: args.prefix.clone(),
        busy: args.busy.map(|milliseconds| Duration::from_millis(milliseconds.into())),
    };
    let swarm = Swarm::start_as(args.profile, &settings, plan)?;
    block_on(sleep_until_signal(Duration::from_secs(args.duration.into())))?;
    let tally = swarm.stop()?;

    print_counts(&tally, output)?;
    let all_started = tally.started.get() >= args.minions.into();
    if let Some(failure) = tally.first_failure() {
        output.note(paint(BAD, format!("the first failure: {failure}")));
    } else if !all_started {
        let prefix = &args.prefix;
        output
            .note(format!("not all started; `saltern key accept '{prefix}*'` accepts their keys"));
    }
    output.document(&*tally);
    Ok(all_started && tally.failures.get() == 0)
}

/// Sleeps until SIGINT or SIGTERM comes, or for `limit` at most.
async fn sleep_until_signal(limit: Duration) -> Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        () = tokio::time::sleep(limit) => {}
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    Ok(())
}

fn print_counts(tally: &Tally, output: &Output) -> Result<()> {
    if let serde_json::Value::Object(counts) = serde_json::to_value(tally)? {
        for (name, count) in counts {
            output.line(format!("{:<17} {count}", name.replace('_', " ")));
        }
    }
    Ok(())
}
