//! The arguments of `saltern members`, `member` and `minion`.

use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand};
use saltern_common::duration;
use saltern_common::ipc::Notice;
use saltern_protocol::Presence;

use super::target::TargetKind;

#[derive(Args)]
pub(crate) struct MembersArgs {
    #[command(flatten)]
    pub(crate) kind: TargetKind,
    /// A glob of minion ids, unless a flag says otherwise
    #[arg(default_value = "*")]
    pub(crate) target: String,
    /// Show only the minions with this status; separate several with commas
    #[arg(short, long, value_delimiter = ',', value_parser = presence_parser())]
    pub(crate) status: Vec<Presence>,
    /// Keep running, and print each change. With --json, each change is one line
    #[arg(short, long)]
    pub(crate) watch: bool,
}

#[derive(Subcommand)]
pub(crate) enum MemberCommand {
    /// Show all that is known of a minion, and why it is silent if it is
    Show {
        /// The minion's id
        id: String,
    },
    /// Announce that a minion will be away, if `saltern.availability` allows it
    ///
    /// The check and the announcement are one step, so two commands at the same time cannot take a
    /// nodegroup below its `min_alive`.
    Leave {
        /// The minion's id
        id: String,
        #[command(flatten)]
        leave: LeaveArgs,
        /// Wait until the minion may go: for up to an hour, or as long as given, as in --wait=10m
        #[arg(long, value_name = "TIME", num_args = 0..=1, require_equals = true)]
        #[arg(default_missing_value = "1h", value_parser = duration::parse)]
        wait: Option<Duration>,
        /// Announce the leave even if `saltern.availability` does not allow it
        #[arg(long, conflicts_with = "wait")]
        force: bool,
    },
    /// End a minion's leave. A leave also ends by itself when the minion reconnects
    Return {
        /// The minion's id
        id: String,
    },
    /// Say whether a minion may go now, and why. The exit status is 0 if it may
    CanLeave {
        /// The minion's id
        id: String,
    },
    /// Set a minion's tags
    Tag {
        /// The minion's id
        id: String,
        /// The tags to set; NAME= with no value removes a tag
        #[arg(required = true, value_name = "NAME=VALUE", value_parser = parse_tag)]
        tags: Vec<(String, String)>,
    },
}

#[derive(Args)]
pub(crate) struct LeaveArgs {
    /// How long the absence will last [default: 10m]
    #[arg(long = "for", value_name = "TIME", value_parser = duration::parse)]
    length: Option<Duration>,
    /// The reason, for others to read
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Announce that the absence is permanent
    #[arg(long, conflicts_with = "length")]
    permanent: bool,
}

#[derive(Subcommand)]
pub(crate) enum MinionCommand {
    /// Make minions reload their own configuration files, and print each result
    ///
    /// The minions need saltern's extension, which a highstate or `saltutil.sync_all` installs.
    Reload {
        #[command(flatten)]
        kind: TargetKind,
        /// A glob of minion ids, unless a flag says otherwise
        target: String,
    },
}

impl LeaveArgs {
    pub(crate) fn notice(&self) -> Notice {
        Notice {
            seconds: self.length.map(|length| length.as_secs_f64()),
            reason: self.reason.clone(),
            permanent: self.permanent,
        }
    }
}

fn presence_parser() -> impl TypedValueParser<Value = Presence> {
    let named = |name: String| {
        Presence::ALL.into_iter().find(|status| status.name() == name).unwrap_or_default()
    };
    PossibleValuesParser::new(Presence::ALL.map(Presence::name)).map(named)
}

pub(super) fn parse_tag(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("it must be NAME=VALUE")?;
    Ok((name.into(), value.into()))
}
