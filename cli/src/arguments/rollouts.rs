use clap::{Args, Subcommand};

use super::TargetKind;

#[derive(Subcommand)]
pub(crate) enum Rollout {
    /// Show where each service and job stands
    List,
    /// Show each member's state, and the reason for it
    Status {
        service: String,
        /// Print each change until it is done, paused or aborted; the exit status is 0 only for done, with a member current
        #[arg(short, long)]
        watch: bool,
    },
    /// Check every member now, and roll out what is owed. Rollouts also start by themselves
    Start {
        service: String,
        /// Only show the order, and how each member's files would change
        #[arg(long)]
        dry_run: bool,
    },
    /// Begin no further turn until `resume`
    Pause { service: String },
    /// Go on, and try the members that failed again
    Resume { service: String },
    /// Give up on this change, until there is a newer one. What is owed stays owed
    Abort { service: String },
    /// Run a function on a few minions at a time, each only when the ones before are healthy
    ///
    /// It goes on in the master if this command is interrupted.
    Run(Box<RolloutRun>),
}

#[derive(Args)]
pub(crate) struct RolloutRun {
    #[command(flatten)]
    pub(crate) kind: TargetKind,
    /// How many at once, or a percentage [default: 1]
    #[arg(long, value_name = "N")]
    pub(crate) max_parallel: Option<String>,
    /// How many must be healthy before any other goes [default: 0]
    #[arg(long, value_name = "N")]
    pub(crate) canary: Option<String>,
    /// How long each must stay healthy [default: 10s with a health check, else 0s]
    #[arg(long, value_name = "TIME")]
    pub(crate) min_healthy_time: Option<String>,
    /// How long each has for the function and its health [default: 5m]
    #[arg(long, value_name = "TIME")]
    pub(crate) healthy_deadline: Option<String>,
    /// The longest that each waits first, at random [default: 0s]
    #[arg(long, value_name = "TIME")]
    pub(crate) splay: Option<String>,
    /// Healthy means that this URL answers, as seen from the minion
    #[arg(long, value_name = "URL")]
    pub(crate) http: Option<String>,
    /// Healthy means that this takes connections
    #[arg(long, value_name = "[HOST:]PORT")]
    pub(crate) tcp: Option<String>,
    /// Healthy means that this succeeds
    #[arg(long, value_name = "COMMAND")]
    pub(crate) command: Option<String>,
    /// A glob of minion ids, unless a flag says otherwise
    pub(crate) target: String,
    pub(crate) function: String,
    #[arg(value_name = "ARG", allow_negative_numbers = true)]
    pub(crate) arguments: Vec<String>,
}
