//! The arguments of `saltern cluster`.

use std::time::Duration;

use clap::Subcommand;
use saltern_common::duration;

use super::LeaveArgs;
use super::members::parse_tag;

#[derive(Subcommand)]
pub(crate) enum ClusterCommand {
    /// List the masters, say which one leads, and name the settings that differ between them
    Members,
    /// Have the leader hand over to another master, and wait until that one leads
    StepDown,
    /// Say whether a master may go now, and why. The exit status is 0 if it may
    CanLeave {
        /// The master's name [default: this master]
        name: Option<String>,
    },
    /// Announce that a master will be away, and wait until it has moved its minions
    ///
    /// The master steps down, fails its health check, and moves its minions a few at a time. With
    /// --permanent, it then stops. The leave is refused if it would break
    /// `saltern.cluster.min_alive`.
    Leave {
        /// The master's name [default: this master]
        name: Option<String>,
        #[command(flatten)]
        leave: LeaveArgs,
        /// Wait until the master may go: for up to an hour, or as long as given, as in --wait=10m
        #[arg(long, value_name = "TIME", num_args = 0..=1, require_equals = true)]
        #[arg(default_missing_value = "1h", value_parser = duration::parse)]
        wait: Option<Duration>,
        /// Announce the leave even if `saltern.cluster.min_alive` does not allow it
        #[arg(long, conflicts_with = "wait")]
        force: bool,
    },
    /// End a master's leave. A leave also ends by itself when the master starts again
    Return {
        /// The master's name [default: this master]
        name: Option<String>,
    },
    /// Set a master's tags
    Tag {
        /// The master's name, unless it is this master, and then the tags to set; KEY= with no
        /// value removes a tag
        #[arg(required = true, value_name = "[NAME] KEY=VALUE", value_parser = parse_word)]
        words: Vec<TagWord>,
    },
}

#[derive(Clone)]
pub(crate) enum TagWord {
    Master(String),
    Tag(String, String),
}

/// No master has an equals sign in its name.
fn parse_word(text: &str) -> Result<TagWord, std::convert::Infallible> {
    let tag = parse_tag(text).map(|(key, value)| TagWord::Tag(key, value));
    Ok(tag.unwrap_or_else(|_| TagWord::Master(text.into())))
}
