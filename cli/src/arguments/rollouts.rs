//! The arguments of `saltern rollout`.

use clap::{Args, Subcommand};

use super::target::TargetKind;

#[derive(Subcommand)]
pub(crate) enum RolloutCommand {
    /// Show the state of the rollout of each service and job
    List,
    /// Show each minion's state in a rollout, and the reason for it
    Status {
        /// The name that `rollout list` shows
        service: String,
        /// Print each change until the rollout is done, paused or aborted. The exit status is 0
        /// only if it is done and at least one minion is up to date
        #[arg(short, long)]
        watch: bool,
    },
    /// Check every minion now, and update those that are behind. Rollouts also start by themselves
    Start {
        /// The name that `rollout list` shows
        service: String,
        /// Change nothing, but show the order of the minions and how their files would change
        #[arg(long)]
        dry_run: bool,
    },
    /// Start on no further minion until `resume`
    Pause {
        /// The name that `rollout list` shows
        service: String,
    },
    /// Continue a paused rollout, and retry the minions that failed
    Resume {
        /// The name that `rollout list` shows
        service: String,
    },
    /// Let a rollout with `auto_promote: false` go on past its canaries
    Promote {
        /// The name that `rollout list` shows
        service: String,
    },
    /// List the last changes that were rolled out: when, by whom, and how each went
    History {
        /// The name that `rollout list` shows
        service: String,
    },
    /// Stop rolling out this change. The minions that are behind stay so until the next change
    Abort {
        /// The name that `rollout list` shows
        service: String,
    },
    /// Run a function on a few minions at a time, moving on only when they are healthy
    ///
    /// The master runs the rollout, so it continues if you interrupt this command.
    Run(Box<RolloutRunArgs>),
}

#[derive(Args)]
pub(crate) struct RolloutRunArgs {
    #[command(flatten)]
    pub(crate) kind: TargetKind,
    /// How many minions to run on at once, as a number or a percentage [default: 1]
    #[arg(long, value_name = "N")]
    pub(crate) max_parallel: Option<String>,
    /// How many minions go first, and must be healthy before the others start [default: 0]
    #[arg(long, value_name = "N")]
    pub(crate) canary: Option<String>,
    /// With false, wait for `rollout promote` after the canaries [default: true]
    #[arg(long, value_name = "BOOL", value_parser = clap::builder::BoolishValueParser::new())]
    pub(crate) auto_promote: Option<bool>,
    /// Go on past this many failures, as a number or a percentage [default: 0]
    #[arg(long, value_name = "N")]
    pub(crate) max_failures: Option<String>,
    /// Take one group of minions at a time, as in tag:rack or grain:zone
    #[arg(long, value_name = "KIND:NAME")]
    pub(crate) spread_by: Option<String>,
    /// Begin on a minion only in these hours, as in 'Mon-Fri 02:00-05:00 Europe/Berlin'
    #[arg(long, value_name = "HOURS")]
    pub(crate) window: Option<String>,
    /// How long each minion must stay healthy [default: 10s with a health check, else 0s]
    #[arg(long, value_name = "TIME")]
    pub(crate) min_healthy_time: Option<String>,
    /// How long each minion has to run the function and become healthy [default: 5m]
    #[arg(long, value_name = "TIME")]
    pub(crate) healthy_deadline: Option<String>,
    /// Make each minion wait a random time first, up to this long [default: 0s]
    #[arg(long, value_name = "TIME")]
    pub(crate) splay: Option<String>,
    /// Health check: this URL must answer a request from the minion
    #[arg(long, value_name = "URL")]
    pub(crate) http: Option<String>,
    /// Health check: this port must accept a connection from the minion
    #[arg(long, value_name = "[HOST:]PORT")]
    pub(crate) tcp: Option<String>,
    /// Health check: this command must succeed on the minion
    #[arg(long, value_name = "COMMAND")]
    pub(crate) command: Option<String>,
    /// A glob of minion ids, unless a flag says otherwise
    pub(crate) target: String,
    /// The function, such as system.reboot
    pub(crate) function: String,
    /// The function's arguments
    #[arg(value_name = "ARG", allow_negative_numbers = true)]
    pub(crate) arguments: Vec<String>,
}
