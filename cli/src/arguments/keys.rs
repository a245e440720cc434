//! The arguments of `saltern key`.

use clap::{Args, Subcommand};

#[derive(Subcommand)]
pub(crate) enum KeyCommand {
    /// List the keys by state
    List(KeyListArgs),
    /// Accept pending keys
    Accept {
        #[command(flatten)]
        chosen: ChosenKeys,
        /// Accept rejected keys too
        #[arg(long)]
        include_rejected: bool,
        /// Accept denied keys too, in place of the accepted ones, as after a minion's reinstall
        #[arg(long)]
        include_denied: bool,
    },
    /// Reject pending keys
    Reject {
        #[command(flatten)]
        chosen: ChosenKeys,
        /// Reject accepted keys too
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
pub(crate) struct KeyListArgs {
    /// List only the ids that match this glob
    #[arg(default_value = "*")]
    pub(crate) pattern: String,
    /// Show fingerprints, to compare with `salt-call --local key.finger` on the minion
    #[arg(short, long)]
    pub(crate) finger: bool,
}

#[derive(Args)]
pub(crate) struct ChosenKeys {
    /// Minion ids, or globs that match them
    #[arg(required = true, value_name = "ID")]
    pub(crate) patterns: Vec<String>,
    /// Do not ask for confirmation. The command asks only about globs, and only on a terminal
    #[arg(short, long)]
    pub(crate) yes: bool,
}
