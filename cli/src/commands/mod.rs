//! One module for each command. Each says whether it succeeded, or fails with the reason.

mod check;
mod config;
mod demo;
mod events;
mod generate;
mod git;
mod key;
mod master;
mod members;
mod minion;
mod pillar;
mod reload;
mod rollout;
mod run;
mod status;
mod stop;
mod swarm;
mod upgrade;
mod workers;

use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::Result;
use saltern_master::control::protocol::{self, Site};

use crate::arguments::{Arguments, Command, Config, Git, Minion, Workers};
use crate::client::bus::EventReader;
use crate::client::control::NoMaster;
use crate::output::Output;

pub(crate) fn run(arguments: Arguments, output: &Output) -> Result<bool> {
    let dir = &std::path::absolute(&arguments.config_dir)?;
    match arguments.command {
        Command::Master(options) => master::run(dir, &options, output),
        Command::Worker { endpoint, identity, master_pid } => {
            saltern_worker::run(&endpoint, identity, master_pid).map(|()| true)
        }
        Command::Impact { master_pid } => saltern_worker::assess_impact(master_pid).map(|()| true),
        Command::Git(Git::Update) => git::update(dir, output),
        Command::Check => Ok(check::run(dir, output)),
        Command::Reload { dry_run } => {
            reload::run(dir, &protocol::Command::Reload { dry_run }, output)
        }
        Command::Status => status::show(dir, output),
        Command::Config(Config::Show { files, all }) => config::show(dir, files, all, output),
        Command::Config(Config::History) => config::history(dir, output),
        Command::Config(Config::Rollback { generation }) => {
            reload::run(dir, &protocol::Command::ConfigRollback { generation }, output)
        }
        Command::Workers(Workers::Restart) => workers::restart(dir, output),
        Command::Run(job) => run::run(dir, &job, output),
        Command::Members(options) => members::list(dir, &options, output),
        Command::Member(action) => members::manage(dir, action, output),
        Command::Rollout(action) => rollout::run(dir, action, output),
        Command::Upgrade => upgrade::run(dir, output),
        Command::StandTrial => saltern_master::upgrade::stand_trial().map(|()| true),
        Command::Stop(absence) => stop::run(dir, &absence, output),
        Command::Minion(Minion::Reload { kind, target }) => {
            minion::reload(dir, kind, target, output)
        }
        Command::Key(action) => key::run(dir, &action, output),
        Command::Events { tag, count } => events::run(dir, &tag, count, output),
        Command::Pillar(action) => pillar::run(dir, action, output),
        Command::Swarm(options) => swarm::run(dir, options, output),
        Command::Demo { keep } => demo::run(keep, output),
        Command::Generate(what) => generate::run(&what, output),
    }
}

async fn listen(dir: &Path, site: &Site) -> Result<EventReader> {
    EventReader::connect(site).await.map_err(|error: io::Error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => NoMaster(dir.into()).into(),
        ErrorKind::PermissionDenied => anyhow::Error::new(error).context(format!(
            "cannot read {}; a user of `publisher_acl` must be in the master's group",
            site.event_reader_socket.display()
        )),
        _ => anyhow::Error::new(error)
            .context(format!("cannot read {}", site.event_reader_socket.display())),
    })
}
