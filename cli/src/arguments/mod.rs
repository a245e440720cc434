//! The command line. The comments here are its help text and its man page.

mod members;
mod rollouts;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use saltern_common::duration;
use saltern_master::control::protocol::Selection;

pub(crate) use members::{Absence, Member, Members, Minion};
pub(crate) use rollouts::{Rollout, RolloutRun};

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
    /// SIGHUP reloads the configuration, SIGUSR2 upgrades, SIGUSR1 reopens the log, and SIGTERM or SIGINT stops the master
    /// once the requests in flight are answered.
    Master(Master),

    /// Validate the files, and say how each setting in them is served
    ///
    /// This needs no running master and changes nothing, so it is safe beside a stock salt-master.
    Check,

    /// Apply the files to the running master, and wait for the verdict
    ///
    /// All of the change is applied, or none. When this returns, every worker has the new generation.
    Reload {
        /// Only show what would change, which minions would join or leave a nodegroup, and whose pillar would change
        #[arg(long)]
        dry_run: bool,
    },

    /// Show the generation, the workers, the last reload, and whether the files differ
    Status,

    /// Show the settings and their history, or go back in it
    #[command(subcommand)]
    Config(Config),

    /// Manage the worker processes
    #[command(subcommand)]
    Workers(Workers),

    /// Work with the remotes of gitfs and git_pillar
    #[command(subcommand)]
    Git(Git),

    /// Run a function on minions, and print what they return
    ///
    /// Arguments are read as by `salt`: each is YAML, and NAME=VALUE is a keyword argument. The exit
    /// status is 1 unless every minion answered and succeeded.
    Run(Run),

    /// Show which minions are here, which are away, and which have failed
    Members(Members),

    /// Give a member leave, or ask whether it can be spared
    #[command(subcommand)]
    Member(Member),

    /// Manage the minions' own configuration
    #[command(subcommand)]
    Minion(Minion),

    /// Watch and steer rolling restarts
    #[command(subcommand)]
    Rollout(Rollout),

    /// Have the master run the binary that is now on disk, with no minion noticing
    ///
    /// It keeps its process id and every connection. A binary that cannot take over is refused, and the
    /// old one serves on. SIGUSR2 does the same.
    Upgrade,

    /// Announce that the master is going, stop it, and wait until it has gone
    Stop(Absence),

    /// List, accept, reject and delete minions' keys
    #[command(subcommand)]
    Key(Key),

    /// Print the events on the master's bus as they happen
    ///
    /// With --json, each event is one line.
    Events {
        /// Only the events whose tag matches this glob
        #[arg(default_value = "*")]
        tag: String,
        /// Stop after this many
        #[arg(short = 'n', long)]
        count: Option<u64>,
    },

    /// Look at a minion's pillar
    #[command(subcommand)]
    Pillar(Pillar),

    /// Simulate minions against a master on this machine
    ///
    /// They speak the real protocol and answer test.ping, test.echo, test.arg, grains.items and
    /// pillar.items. Their keys need accepting like any others.
    Swarm(Swarm),

    /// Reload a real master under traffic, in a scratch folder, and count what is lost
    Demo {
        /// Leave the master running afterwards
        #[arg(long)]
        keep: bool,
    },

    /// Print shell completions, the man page or the settings table
    #[command(subcommand)]
    Generate(Generate),

    #[command(hide = true)]
    Worker { endpoint: String, identity: u64, master_pid: i32 },

    #[command(hide = true)]
    Impact { master_pid: i32 },

    #[command(hide = true)]
    StandTrial,
}

#[derive(Args)]
pub(crate) struct Master {
    /// What to log to standard error; overrides `log_level`
    #[arg(short, long, value_name = "LEVEL")]
    pub(crate) log_level: Option<String>,
    /// Overrides `log_file`
    #[arg(long, value_name = "FILE")]
    pub(crate) log_file: Option<String>,
    /// Overrides `log_level_logfile`
    #[arg(long, value_name = "LEVEL")]
    pub(crate) log_file_level: Option<String>,
    /// The account to run as; overrides `user`
    #[arg(short, long)]
    pub(crate) user: Option<String>,
    /// Overrides `pidfile`
    #[arg(long, value_name = "FILE")]
    pub(crate) pid_file: Option<String>,
    /// Go into the background, once the master is ready
    #[arg(short, long)]
    pub(crate) daemon: bool,
    /// If the files are broken, start on the last generation that was applied
    #[arg(long)]
    pub(crate) last_good: bool,
    /// Marks the process that --daemon starts
    #[arg(long, hide = true)]
    pub(crate) detached: bool,
}

#[derive(Subcommand)]
pub(crate) enum Config {
    /// Show each running setting, the file and line that set it, and what it overrode
    Show {
        /// Only parse and merge the files; this needs no master
        #[arg(long)]
        files: bool,
        /// Include the defaults, and show paths as they are resolved
        #[arg(long, conflicts_with = "files")]
        all: bool,
    },
    /// List the generations: when, by what and whom, and what changed
    History,
    /// Run an earlier generation's settings again, until the next reload
    Rollback {
        /// The one before the present, if not given
        generation: Option<u64>,
    },
}

#[derive(Subcommand)]
pub(crate) enum Workers {
    /// Replace the workers one at a time, each only once its successor is ready
    Restart,
}

#[derive(Subcommand)]
pub(crate) enum Git {
    /// Fetch every remote now, and wait for the result
    Update,
}

#[derive(Args)]
pub(crate) struct Run {
    #[command(flatten)]
    pub(crate) kind: TargetKind,
    /// Seconds to wait before asking silent minions whether they are still working; overrides `timeout`
    #[arg(short, long, value_name = "SECONDS")]
    pub(crate) timeout: Option<u32>,
    /// Hold the job for this long, such as 10m, for members that are away, and deliver it when they return
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    pub(crate) queue: Option<Duration>,
    /// A glob of minion ids, unless a flag says otherwise
    pub(crate) target: String,
    /// Such as test.ping. For several, join them with commas, and put a lone comma between their arguments
    pub(crate) function: String,
    #[arg(value_name = "ARG", allow_negative_numbers = true)]
    pub(crate) arguments: Vec<String>,
}

#[derive(Args)]
#[group(multiple = false)]
pub(crate) struct TargetKind {
    /// TARGET is the name of a nodegroup
    #[arg(short = 'N', long)]
    nodegroup: bool,
    /// TARGET is a compound expression, such as 'G@os:Debian and web*'
    #[arg(short = 'C', long)]
    compound: bool,
    /// TARGET is GRAIN:GLOB
    #[arg(short = 'G', long)]
    grain: bool,
    /// TARGET is GRAIN:REGEX
    #[arg(short = 'P', long)]
    grain_pcre: bool,
    /// TARGET is ids separated by commas
    #[arg(short = 'L', long)]
    list: bool,
    /// TARGET is a regular expression
    #[arg(short = 'E', long)]
    pcre: bool,
    /// TARGET is KEY:GLOB in the pillar
    #[arg(short = 'I', long)]
    pillar: bool,
    /// TARGET is KEY:REGEX in the pillar
    #[arg(short = 'J', long)]
    pillar_pcre: bool,
    /// TARGET is an IP address or network
    #[arg(short = 'S', long)]
    ipcidr: bool,
}

#[derive(Subcommand)]
pub(crate) enum Key {
    /// List the keys by state
    List {
        /// Only the ids that match this glob
        #[arg(default_value = "*")]
        pattern: String,
        /// Show fingerprints, to compare with `salt-call --local key.finger` on the minion
        #[arg(short, long)]
        finger: bool,
    },
    /// Accept pending keys
    Accept {
        #[command(flatten)]
        chosen: ChosenKeys,
        /// Also those that were rejected
        #[arg(long)]
        include_rejected: bool,
    },
    /// Reject pending keys
    Reject {
        #[command(flatten)]
        chosen: ChosenKeys,
        /// Also those that were accepted
        #[arg(long)]
        include_accepted: bool,
    },
    /// Delete keys, in whatever state
    Delete {
        #[command(flatten)]
        chosen: ChosenKeys,
    },
}

#[derive(Args)]
pub(crate) struct ChosenKeys {
    /// Ids, or globs of them
    #[arg(required = true, value_name = "ID")]
    pub(crate) patterns: Vec<String>,
    /// Do not ask. Only a glob is asked about, and only on a terminal
    #[arg(short, long)]
    pub(crate) yes: bool,
}

#[derive(Subcommand)]
pub(crate) enum Pillar {
    /// Compile a minion's pillar from the files; this needs no master
    Show {
        id: String,
        /// Grains as YAML or JSON, in place of those that the master has cached
        #[arg(long, value_name = "FILE")]
        grains: Option<PathBuf>,
        #[arg(long, value_name = "ENV")]
        saltenv: Option<String>,
        #[arg(long, value_name = "ENV")]
        pillarenv: Option<String>,
    },
    /// Compile every known minion's pillar natively and with stock Salt, and list any difference
    ///
    /// A pillar that falls back to Python is compiled by Salt alone, and listed with the reason. It exits
    /// with 1 if a pillar differs or fails, or if none could be compiled. This runs your external pillars,
    /// and needs no master. Only the names of keys are shown.
    Verify {
        /// Only the minions whose ids match this glob
        #[arg(default_value = "*")]
        pattern: String,
    },
}

#[derive(Args)]
pub(crate) struct Swarm {
    /// How many minions
    #[arg(short = 'n', long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub(crate) minions: u32,
    /// Their ids are this and a number
    #[arg(long, default_value = "swarm-")]
    pub(crate) prefix: String,
    /// Stop after this many seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    pub(crate) duration: u32,
    /// Have each minion make requests all the time, this many milliseconds apart
    #[arg(long, value_name = "MILLISECONDS")]
    pub(crate) busy: Option<u32>,
}

#[derive(Subcommand)]
pub(crate) enum Generate {
    /// Completions for a shell
    Completions { shell: clap_complete::Shell },
    /// The man page, in roff
    Man,
    /// Every setting that saltern serves, in Markdown
    Settings,
}

impl TargetKind {
    /// Salt's `tgt_type`.
    pub(crate) fn name(&self) -> &'static str {
        let flags = [
            (self.nodegroup, "nodegroup"),
            (self.compound, "compound"),
            (self.grain, "grain"),
            (self.grain_pcre, "grain_pcre"),
            (self.list, "list"),
            (self.pcre, "pcre"),
            (self.pillar, "pillar"),
            (self.pillar_pcre, "pillar_pcre"),
            (self.ipcidr, "ipcidr"),
        ];
        flags.into_iter().find_map(|(is_set, name)| is_set.then_some(name)).unwrap_or("glob")
    }

    /// The ids in `target`, if it is a list.
    pub(crate) fn ids<'a>(&self, target: &'a str) -> Option<Vec<&'a str>> {
        self.list.then(|| target.split([',', ' ']).filter(|id| !id.is_empty()).collect())
    }

    pub(crate) fn select(&self, target: &str) -> Selection {
        let target = self.ids(target).map_or_else(|| target.into(), |ids| ids.join(","));
        Selection { kind: self.name().into(), target }
    }
}
