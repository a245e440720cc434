//! The command line. The doc comments of commands and flags are the help text and the man page.

mod cluster;
mod jobs;
mod keys;
mod members;
mod rollouts;
mod target;
mod tokens;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

pub(crate) use cluster::{ClusterCommand, TagWord};
pub(crate) use jobs::{AuditArgs, DisplayArgs, Format, JobsCommand, JobsListArgs, RunArgs};
pub(crate) use keys::{ChosenKeys, KeyCommand, KeyListArgs};
pub(crate) use members::{LeaveArgs, MemberCommand, MembersArgs, MinionCommand};
pub(crate) use rollouts::{RolloutCommand, RolloutRunArgs};
pub(crate) use target::TargetKind;
pub(crate) use tokens::TokenCommand;

use crate::swarm::Profile;

const EXAMPLES: &str = "\
Examples:
  saltern demo                    See a reload under traffic, in a scratch folder
  saltern check                   Would saltern take this salt-master's configuration?
  saltern reload --dry-run        What would a reload change?
  saltern run -N web test.ping    Run a job on a nodegroup

Exit status: 0 done, 1 refused or failed, 2 usage, 3 no master is running.";

/// A salt-master that reloads its configuration and never needs a restart
#[derive(Parser)]
#[command(name = "saltern", version, after_help = EXAMPLES, max_term_width = 100)]
pub(crate) struct Arguments {
    /// The directory that holds `master` and `master.d`
    #[arg(
        short,
        long,
        global = true,
        value_name = "DIR",
        env = "SALT_CONFIG_DIR",
        default_value = "/etc/salt"
    )]
    pub(crate) config_dir: PathBuf,

    /// Print one JSON document on standard output
    #[arg(long, global = true)]
    pub(crate) json: bool,

    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run the master, in the foreground
    ///
    /// SIGHUP reloads the configuration, SIGUSR2 upgrades to the binary on disk, and SIGUSR1
    /// reopens the log. SIGTERM or SIGINT stops the master once
    /// the requests in flight are answered.
    Master(MasterArgs),

    /// Check the configuration files, and show whether each setting is supported
    ///
    /// This needs no running master and changes nothing, so it is safe while salt-master runs.
    Check,

    /// Apply the configuration files to the running master, and wait for the result
    ///
    /// Either the whole change is applied or none of it is. Each configuration that is applied gets
    /// a number, its generation. When the command returns, every worker uses the new generation.
    Reload {
        /// Change nothing, but show which settings would change, which minions would join or leave
        /// a nodegroup, and whose pillar would change
        #[arg(long)]
        dry_run: bool,
        /// Reload every master of the cluster, each from its own files: all of them, or none
        #[arg(long)]
        cluster: bool,
    },

    /// Show the master's state, its last reload, and whether the files have changed since
    Status,

    /// Show the settings and their history, or roll back to earlier ones
    #[command(subcommand)]
    Config(ConfigCommand),

    /// Manage the worker processes
    #[command(subcommand)]
    Workers(WorkersCommand),

    /// Fetch the remotes of gitfs and git_pillar
    #[command(subcommand)]
    Git(GitCommand),

    /// Run a function on minions, and print what they return
    ///
    /// As with `salt`, each argument is YAML, and NAME=VALUE is a keyword argument. The exit
    /// status is 1 unless every minion answered and succeeded.
    Run(RunArgs),
    /// See how past jobs went, and list or cancel queued ones
    #[command(subcommand)]
    Jobs(JobsCommand),
    /// Show who did what, and who was refused
    Audit(AuditArgs),
    /// Say what needs an operator's attention. The exit status is 1 if anything does
    Health,
    /// Write the configuration, the keys and the master's state to one file
    ///
    /// The master may be running. The file holds the master's private key and cached pillars, so
    /// keep it as safe as the master. State and pillar files are not in it.
    Backup {
        file: PathBuf,
        /// Include the job cache
        #[arg(long)]
        jobs: bool,
    },
    /// Unpack a backup on a machine that has no master key yet
    ///
    /// If the configuration directory has settings already, they stay, and say where the rest goes.
    Restore { file: PathBuf },

    /// Show which accepted minions are connected, away or failed
    Members(MembersArgs),

    /// See why a minion is silent, announce that it will be away, or tag it
    #[command(subcommand)]
    Member(MemberCommand),

    /// List the masters of a cluster, move its leadership, or announce that a master will be away
    #[command(subcommand)]
    Cluster(ClusterCommand),
    /// Reload the minions' own configuration
    #[command(subcommand)]
    Minion(MinionCommand),

    /// Watch and control rolling restarts
    #[command(subcommand)]
    Rollout(RolloutCommand),

    /// Switch the running master to the binary that is on disk, without disconnecting minions
    ///
    /// The master keeps its process id and every connection. If the new binary cannot take over,
    /// the old one keeps running. SIGUSR2 does the same as this command.
    Upgrade,

    /// Announce that the master is stopping, stop it, and wait until it has exited
    Stop(LeaveArgs),

    /// List, accept, reject and delete minions' keys
    #[command(subcommand)]
    Key(KeyCommand),

    /// Create, list and revoke the tokens of the HTTP API and the console
    #[command(subcommand)]
    Token(TokenCommand),
    /// Print the events on the master's bus as they happen
    ///
    /// With --json, each event is one line.
    Events {
        /// Print only the events whose tag matches this glob
        #[arg(default_value = "*")]
        tag: String,
        /// Stop after this many events
        #[arg(short = 'n', long)]
        count: Option<u64>,
    },

    /// Show a minion's pillar, or compare every pillar with Salt's
    #[command(subcommand)]
    Pillar(PillarCommand),

    /// Simulate minions against a master on this machine
    ///
    /// The simulated minions speak the real protocol and answer test.ping, test.echo, test.arg,
    /// grains.items and pillar.items. Accept their keys as you would any other minion's.
    Swarm(SwarmArgs),

    /// Reload a real master under traffic, in a scratch folder, and count what is lost
    Demo(DemoArgs),

    /// Print shell completions, the man page, the settings table or the OpenAPI document
    #[command(subcommand)]
    Generate(GenerateCommand),

    // The master starts its workers with this command.
    #[command(hide = true)]
    Worker { endpoint: String, identity: u64, master_pid: i32 },

    // The master runs this command to find the minions that a reload affects.
    #[command(hide = true)]
    Impact { master_pid: i32 },

    // Before an upgrade, the old master tests the new binary with this command.
    #[command(hide = true)]
    StandTrial,
}

impl Arguments {
    pub(crate) fn wants_json(&self) -> bool {
        let display = match &self.command {
            Command::Run(args) => &args.display,
            Command::Jobs(JobsCommand::Show { display, .. }) => display,
            _ => return self.json,
        };
        self.json || display.out == Some(Format::Json)
    }
}

#[derive(Args)]
pub(crate) struct MasterArgs {
    /// The level of logging to standard error; overrides `log_level`
    #[arg(short, long, value_name = "LEVEL")]
    pub(crate) log_level: Option<String>,
    /// The file to log to; overrides `log_file`
    #[arg(long, value_name = "FILE")]
    pub(crate) log_file: Option<String>,
    /// The level of logging to the file; overrides `log_level_logfile`
    #[arg(long, value_name = "LEVEL")]
    pub(crate) log_file_level: Option<String>,
    /// The account to run as; overrides `user`
    #[arg(short, long)]
    pub(crate) user: Option<String>,
    /// The file to write the process id to; overrides `pidfile`
    #[arg(long, value_name = "FILE")]
    pub(crate) pid_file: Option<String>,
    /// Go into the background once the master is ready
    #[arg(short, long)]
    pub(crate) daemon: bool,
    /// If the files are broken, start with the last configuration that was applied
    #[arg(long)]
    pub(crate) last_good: bool,
    /// Marks the process that --daemon starts
    #[arg(long, hide = true)]
    pub(crate) detached: bool,
}

#[derive(Subcommand)]
pub(crate) enum ConfigCommand {
    /// Show each running setting, the file and line that set it, and what it overrode
    Show(ConfigShowArgs),
    /// List the configurations that were applied: when, how, by whom, and what changed
    History,
    /// Go back to an earlier generation's settings, until the next reload
    Rollback {
        /// A number from `config history` [default: the generation before the current one]
        generation: Option<u64>,
    },
}

#[derive(Args)]
pub(crate) struct ConfigShowArgs {
    /// Show what the files say instead; this needs no master
    #[arg(long)]
    pub(crate) files: bool,
    /// Include the defaults, and show paths as they are resolved
    #[arg(long, conflicts_with = "files")]
    pub(crate) all: bool,
}

#[derive(Subcommand)]
pub(crate) enum WorkersCommand {
    /// Replace the workers one at a time; each stops only when its replacement is ready
    Restart,
}

#[derive(Subcommand)]
pub(crate) enum GitCommand {
    /// Fetch every remote now, and wait for the result
    Update,
}

#[derive(Subcommand)]
pub(crate) enum PillarCommand {
    /// Compile a minion's pillar from the files; this needs no master
    Show {
        /// The minion's id
        id: String,
        /// A YAML or JSON file of grains to use instead of the cached ones
        #[arg(long, value_name = "FILE")]
        grains: Option<PathBuf>,
        /// Compile as for a minion with this `saltenv`
        #[arg(long, value_name = "ENV")]
        saltenv: Option<String>,
        /// Compile as for a minion with this `pillarenv`
        #[arg(long, value_name = "ENV")]
        pillarenv: Option<String>,
    },
    /// Compile every accepted minion's pillar with both saltern and Salt, and list the differences
    ///
    /// It also lists the pieces that went to Python, and the pillars that Salt compiled alone. The
    /// exit status is 1 if a pillar differs or fails, or if none could be compiled. The command
    /// runs your external pillars, and needs no master. It shows the names of keys, never their
    /// values.
    Verify {
        /// Check only the minions whose ids match this glob
        #[arg(default_value = "*")]
        pattern: String,
    },
}

#[derive(Args)]
pub(crate) struct SwarmArgs {
    /// How many minions to simulate
    #[arg(short = 'n', long, default_value_t = 100)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub(crate) minions: u32,
    /// The start of each minion's id; a number follows it
    #[arg(long, default_value = "swarm-")]
    pub(crate) prefix: String,
    /// Stop after this many seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    pub(crate) duration: u32,
    /// Make each minion send requests without end, this many milliseconds apart
    #[arg(long, value_name = "MILLISECONDS")]
    pub(crate) busy: Option<u32>,
    /// How much the minions are like real ones
    #[arg(long, value_enum, default_value_t)]
    pub(crate) profile: Profile,
}

#[derive(Args)]
pub(crate) struct DemoArgs {
    /// Leave the master running afterwards, and print the address of its console
    #[arg(long)]
    pub(crate) keep: bool,
    /// Run three masters on etcd instead, and show a step-down and a leave
    #[arg(long, conflicts_with = "keep")]
    pub(crate) cluster: bool,
}

#[derive(Subcommand)]
pub(crate) enum GenerateCommand {
    /// Completions for a shell
    Completions { shell: clap_complete::Shell },
    /// The man page, in roff
    Man,
    /// The OpenAPI document of the HTTP API
    Openapi,
    /// Every setting that saltern supports, in Markdown
    Settings,
}
