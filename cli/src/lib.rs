//! The `saltern` command: arguments and output, and the clients that the commands are made of.

pub mod swarm;

mod arguments;
mod commands;
mod output;

use std::process::ExitCode;

use clap::Parser;

pub use saltern_client as client;

use arguments::{Arguments, Command};
use client::control::NoMaster;
use output::Output;

const FAILED: u8 = 1;
const NO_MASTER: u8 = 3;

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    if !matches!(
        arguments.command,
        Command::Master(_) | Command::Worker { .. } | Command::Impact { .. }
    ) {
        saltern_master::signals::unblock();
    }
    let output = Output::new(arguments.json);
    match commands::run(arguments, &output) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => FAILED.into(),
        Err(error) => {
            output.failure(&error);
            if error.is::<NoMaster>() { NO_MASTER } else { FAILED }.into()
        }
    }
}
