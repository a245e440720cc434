//! The arguments of `saltern token`.

use std::time::Duration;

use clap::Subcommand;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use saltern_common::duration;
use saltern_protocol::Role;

#[derive(Subcommand)]
pub(crate) enum TokenCommand {
    /// Make a token, and print it. The master keeps only its hash, so it is shown this once
    Create {
        /// Who or what it is for; the audit log shows this name
        name: String,
        /// A viewer reads outcomes. An operator also reads contents, and handles leaves and
        /// rollouts. An admin also reloads, handles keys and runs jobs
        #[arg(long, value_parser = role_parser())]
        role: Role,
        /// How long it lasts, such as 12h or 90d [default: until it is revoked]
        #[arg(long, value_name = "TIME", value_parser = duration::parse)]
        expires: Option<Duration>,
    },
    /// List the tokens
    List,
    /// End a token, and the sessions that were begun with it
    Revoke { name: String },
}

fn role_parser() -> impl TypedValueParser<Value = Role> {
    let named = |name: String| {
        Role::ALL.into_iter().find(|role| role.name() == name).unwrap_or(Role::Viewer)
    };
    PossibleValuesParser::new(Role::ALL.map(Role::name)).map(named)
}
