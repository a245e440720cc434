//! The `saltern` command: its arguments, its commands and their output, and simulated minions.

pub mod swarm;

mod arguments;
mod commands;
mod display;
mod output;

use std::process::ExitCode;

use clap::Parser;
use saltern_client::control::{self, NoMaster};

use arguments::{Arguments, Command};
use output::Output;

pub use saltern_client as client;

const FAILED: u8 = 1;
const NO_MASTER: u8 = 3;

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    saltern_worker::tune_heap();
    let arguments = Arguments::parse();

    // The binary blocks signals as it starts, so that an early SIGHUP cannot kill a master. Other
    // commands must stop at Ctrl-C.
    let keeps_signals_blocked = matches!(
        arguments.command,
        Command::Master(_) | Command::Worker { .. } | Command::Impact { .. }
    );
    if !keeps_signals_blocked {
        saltern_master::signals::unblock();
    }

    let output = Output { is_json: arguments.wants_json() };
    let dir = arguments.config_dir.clone();
    match commands::run(arguments, &output) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => FAILED.into(),
        Err(error) if error.is::<NoMaster>() && control::has_event_bus(&dir) => {
            output.failure(&anyhow::anyhow!(
                "salt-master is running for {}, and this command needs saltern as the master; \
                 `saltern check` says whether it can take over",
                dir.display()
            ));
            NO_MASTER.into()
        }
        Err(error) => {
            output.failure(&error);
            let status = if error.is::<NoMaster>() { NO_MASTER } else { FAILED };
            status.into()
        }
    }
}
