//! The arguments of `saltern run`, `jobs` and `audit`.

use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use saltern_common::duration;
use saltern_config::availability::Portion;
use saltern_config::settings::Setting;

use super::members::parse_tag;
use super::target::TargetKind;

#[derive(Args, Default)]
pub(crate) struct RunArgs {
    #[command(flatten)]
    pub(crate) kind: TargetKind,
    /// Run only on the target's members that have this tag; with several, all of them
    #[arg(long = "tag", value_name = "NAME=VALUE", value_parser = parse_tag)]
    pub(crate) tags: Vec<(String, String)>,
    /// Seconds to wait before asking the minions that have not answered whether they are still
    /// running the job; overrides `timeout`
    #[arg(short, long, value_name = "SECONDS")]
    pub(crate) timeout: Option<u32>,
    /// Keep the job this long, such as 10m, for minions that are away, and send it when they return
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    pub(crate) queue: Option<Duration>,
    /// Run on only so many minions at a time, as a number or a percentage
    #[arg(short, long, visible_alias = "batch-size", value_name = "N", value_parser = parse_batch)]
    #[arg(conflicts_with_all = ["queue", "is_async"])]
    pub(crate) batch: Option<Portion>,
    /// Print the jid, and do not wait for the returns
    #[arg(long = "async")]
    pub(crate) is_async: bool,
    #[command(flatten)]
    pub(crate) display: DisplayArgs,
    /// A glob of minion ids, unless a flag says otherwise
    pub(crate) target: String,
    /// The function, such as test.ping. To run several, join them with commas, and put a lone comma
    /// between their arguments
    pub(crate) function: String,
    /// The function's arguments
    #[arg(value_name = "ARG", allow_negative_numbers = true)]
    pub(crate) arguments: Vec<String>,
}

#[derive(Args, Default)]
pub(crate) struct DisplayArgs {
    /// How to print the returns [default: highstate on a terminal]
    #[arg(long, value_enum, value_name = "FORMAT")]
    pub(crate) out: Option<Format>,
    /// Print every minion, and fold none. In JSON and YAML, give each one's `return`, `retcode`
    /// and `success`
    #[arg(long)]
    pub(crate) full: bool,
    /// full, terse, mixed, changes or filter, each also with `_id`; overrides `state_output`
    #[arg(long, value_name = "MODE")]
    pub(crate) state_output: Option<String>,
    /// Whether to print the states that had nothing to do; overrides `state_verbose`
    #[arg(long, value_name = "BOOL", value_parser = clap::builder::BoolishValueParser::new())]
    pub(crate) state_verbose: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Format {
    /// State runs as `salt` prints them, and anything else as `nested`
    Highstate,
    Nested,
    Yaml,
    /// The same as --json
    Json,
    /// Each line begins with the minion's id
    Txt,
}

#[derive(Subcommand)]
pub(crate) enum JobsCommand {
    /// List the jobs in the job cache, the newest first, and how each went
    List(JobsListArgs),
    /// Print a job and its returns
    Show {
        jid: String,
        /// Print only the minions on which it failed
        #[arg(long)]
        failed: bool,
        /// Print only this minion
        #[arg(long, value_name = "ID")]
        minion: Option<String>,
        #[command(flatten)]
        display: DisplayArgs,
    },
    /// List the jobs that `run --queue` keeps for minions that are away
    Queued,
    /// Withdraw a queued job from the minions that have yet to be sent it
    Cancel { jid: String },
}

#[derive(Args)]
pub(crate) struct JobsListArgs {
    /// List only the jobs that failed on a minion
    #[arg(long)]
    pub(crate) failed: bool,
    /// List only the jobs that a minion has not answered; with --failed, list both kinds
    #[arg(long)]
    pub(crate) silent: bool,
    #[command(flatten)]
    pub(crate) period: Period,
    /// List only the jobs for this minion; --failed and --silent then go by it alone
    #[arg(long, value_name = "ID")]
    pub(crate) minion: Option<String>,
    /// List only the jobs whose function matches this glob
    #[arg(long, value_name = "GLOB")]
    pub(crate) function: Option<String>,
    /// List only this user's jobs, also those under sudo
    #[arg(long)]
    pub(crate) user: Option<String>,
    /// List this many at most [default: 500]
    #[arg(short = 'n', long, value_name = "N")]
    pub(crate) limit: Option<usize>,
}

#[derive(Args)]
pub(crate) struct AuditArgs {
    #[command(flatten)]
    pub(crate) period: Period,
    /// List only what this account did, or this person under sudo
    #[arg(long)]
    pub(crate) user: Option<String>,
    /// List only the actions that match this glob, such as 'key.*'
    #[arg(long, value_name = "GLOB")]
    pub(crate) action: Option<String>,
    /// List only what was refused
    #[arg(long)]
    pub(crate) refused: bool,
    /// List this many of the newest at most [default: 1000]
    #[arg(short = 'n', long, value_name = "N")]
    pub(crate) limit: Option<usize>,
}

#[derive(Args)]
pub(crate) struct Period {
    /// From this long ago, such as 12h, or from this time, such as '2027-01-31 22:00' in UTC
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub(crate) since: Option<Timestamp>,
    /// Up to this long ago, or up to this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub(crate) until: Option<Timestamp>,
}

fn parse_time(text: &str) -> Result<Timestamp, &'static str> {
    let ago = duration::parse(text).ok().map(|length| Timestamp::now() - length);
    let in_utc = || TimeZone::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    let time = ago.or_else(|| text.parse().ok()).or_else(in_utc);
    time.ok_or("it must be a length of up to a year, such as 12h, or a time such as 2027-01-31")
}

fn parse_batch(text: &str) -> Result<Portion, &'static str> {
    let portion = Portion::parse(&text.into()).ok().filter(|portion| portion.at_least(1) > 0);
    portion.ok_or("it must be a number above 0, or a percentage such as 10%")
}
