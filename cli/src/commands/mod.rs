//! One module for each command.
//!
//! A command returns `Ok(true)` if it succeeded, and `Ok(false)` if it ran and has printed a
//! negative result, such as a rejected reload. It returns an error if it could not do its work.
//! `dir` is always the configuration directory.

mod audit;
mod backup;
mod check;
mod cluster;
mod config;
mod demo;
mod events;
mod generate;
mod git;
mod health;
mod jobs;
mod key;
mod master;
mod member_report;
mod members;
mod minion;
mod pillar;
mod reload;
mod rollout;
mod run;
mod status;
mod stop;
mod swarm;
mod token;
mod upgrade;
mod workers;

use std::io::ErrorKind;
use std::path::Path;

use anyhow::Result;
use saltern_client::bus::EventReader;
use saltern_client::control::NoMaster;
use saltern_protocol::{self as protocol, ClientSettings};

use crate::arguments::{
    Arguments, Command, ConfigCommand, GitCommand, MinionCommand, WorkersCommand,
};
use crate::output::Output;

pub(crate) fn run(arguments: Arguments, output: &Output) -> Result<bool> {
    let dir = &std::path::absolute(&arguments.config_dir)?;
    match arguments.command {
        Command::Master(args) => master::run(dir, &args, output),
        Command::Worker { endpoint, identity, master_pid } => {
            saltern_worker::run(&endpoint, identity, master_pid).map(|()| true)
        }
        Command::Impact { master_pid } => saltern_worker::assess_impact(master_pid).map(|()| true),
        Command::Git(GitCommand::Update) => git::update(dir, output),
        Command::Check => Ok(check::run(dir, output)),
        Command::Reload { dry_run, cluster: true } => reload::run_on_all(dir, dry_run, output),
        Command::Reload { dry_run, cluster: false } => {
            reload::run(dir, &protocol::Command::Reload { dry_run }, output)
        }
        Command::Status => status::run(dir, output),
        Command::Config(ConfigCommand::Show(args)) => config::show(dir, &args, output),
        Command::Config(ConfigCommand::History) => config::history(dir, output),
        Command::Config(ConfigCommand::Rollback { generation }) => {
            reload::run(dir, &protocol::Command::ConfigRollback { generation }, output)
        }
        Command::Workers(WorkersCommand::Restart) => workers::restart(dir, output),
        Command::Run(args) => run::run(dir, &args, output),
        Command::Jobs(action) => jobs::run(dir, action, output),
        Command::Audit(args) => audit::run(dir, args, output),
        Command::Health => health::run(dir, output),
        Command::Backup { file, jobs } => backup::create(dir, &file, jobs, output),
        Command::Restore { file } => backup::restore(dir, &file, output),
        Command::Members(args) => members::list(dir, &args, output),
        Command::Member(action) => members::manage(dir, action, output),
        Command::Cluster(action) => cluster::run(dir, action, output),
        Command::Rollout(action) => rollout::run(dir, action, output),
        Command::Upgrade => upgrade::run(dir, output),
        Command::StandTrial => saltern_master::upgrade::stand_trial().map(|()| true),
        Command::Stop(leave) => stop::run(dir, &leave, output),
        Command::Minion(MinionCommand::Reload { kind, target }) => {
            minion::reload(dir, kind, target, output)
        }
        Command::Token(action) => token::run(dir, action, output),
        Command::Key(action) => key::run(dir, &action, output),
        Command::Events { tag, count } => events::run(dir, &tag, count, output),
        Command::Pillar(action) => pillar::run(dir, action, output),
        Command::Swarm(args) => swarm::run(dir, &args, output),
        Command::Demo(args) => demo::run(&args, output),
        Command::Generate(what) => generate::run(&what, output),
    }
}

/// Connects to the event bus, and explains the usual reasons for a failure.
async fn connect_to_bus(dir: &Path, settings: &ClientSettings) -> Result<EventReader> {
    let socket = settings.event_reader_socket.display();
    EventReader::connect(settings).await.map_err(|error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => NoMaster(dir.into()).into(),
        ErrorKind::PermissionDenied => anyhow::Error::new(error).context(format!(
            "cannot read {socket}; a user of `publisher_acl` must be in the master's group"
        )),
        _ => anyhow::Error::new(error).context(format!("cannot read {socket}")),
    })
}
