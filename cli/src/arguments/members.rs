use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand};
use saltern_common::duration;
use saltern_common::ipc::Notice;
use saltern_master::control::protocol::Presence;

use super::TargetKind;

#[derive(Args)]
pub(crate) struct Members {
    #[command(flatten)]
    pub(crate) kind: TargetKind,
    /// A glob of minion ids, unless a flag says otherwise
    #[arg(default_value = "*")]
    pub(crate) target: String,
    /// Only those with one of these, joined by commas
    #[arg(short, long, value_delimiter = ',', value_parser = presence())]
    pub(crate) status: Vec<Presence>,
    /// Go on, and print each change. With --json, each is a line
    #[arg(short, long)]
    pub(crate) watch: bool,
}

#[derive(Subcommand)]
pub(crate) enum Member {
    /// Announce that it is going, if `saltern.availability` can spare it
    ///
    /// The check and the leave are one step, so two at once cannot both take the last slot.
    Leave {
        id: String,
        #[command(flatten)]
        absence: Absence,
        /// Wait until it can be spared: for an hour, or as in --wait=10m
        #[arg(long, value_name = "TIME", num_args = 0..=1, require_equals = true, default_missing_value = "1h", value_parser = duration::parse)]
        wait: Option<Duration>,
        /// Go even if it cannot be spared
        #[arg(long, conflicts_with = "wait")]
        force: bool,
    },
    /// End its leave. One that connects again needs no such step
    Return { id: String },
    /// Say by the exit status whether it could go now, and why
    CanLeave { id: String },
    /// Set its tags; NAME= removes one
    Tag {
        id: String,
        #[arg(required = true, value_name = "NAME=VALUE", value_parser = tag)]
        tags: Vec<(String, String)>,
    },
}

#[derive(Args)]
pub(crate) struct Absence {
    /// When to expect it back [default: 10m]
    #[arg(long = "for", value_name = "TIME", value_parser = duration::parse)]
    length: Option<Duration>,
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// It is not coming back
    #[arg(long, conflicts_with = "length")]
    permanent: bool,
}

#[derive(Subcommand)]
pub(crate) enum Minion {
    /// Have minions apply their own configuration files, and print each result
    ///
    /// They need saltern's extension, which a highstate or `saltutil.sync_all` brings them.
    Reload {
        #[command(flatten)]
        kind: TargetKind,
        /// A glob of minion ids, unless a flag says otherwise
        target: String,
    },
}

impl Absence {
    pub(crate) fn notice(&self) -> Notice {
        Notice {
            seconds: self.length.map(|length| length.as_secs_f64()),
            reason: self.reason.clone(),
            permanent: self.permanent,
        }
    }
}

fn presence() -> impl TypedValueParser<Value = Presence> {
    let named = |name: String| {
        Presence::ALL.into_iter().find(|status| status.name() == name).unwrap_or_default()
    };
    PossibleValuesParser::new(Presence::ALL.map(Presence::name)).map(named)
}

fn tag(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or("it must be NAME=VALUE")
}
