//! `saltern token`.

use std::path::Path;

use anyhow::Result;
use saltern_client::control::Control;
use saltern_protocol::{ClusterMembers, Command, NewToken, Presence, TokenInfo, TokenList};

use crate::arguments::TokenCommand;
use crate::output::{DIM, NAME, Output, paint, plain};

pub(super) fn run(dir: &Path, action: TokenCommand, output: &Output) -> Result<bool> {
    let mut control = Control::connect(dir)?;
    match action {
        TokenCommand::Create { name, role, expires } => {
            let seconds = expires.map(|lifetime| lifetime.as_secs_f64());
            let new: NewToken = control.ask(&Command::TokenCreate { name, role, seconds })?;
            output.line(&new.token);
            output.note(paint(DIM, "This is shown only once."));
            output.document(&new);
        }
        TokenCommand::List => {
            let list: TokenList = control.ask(&Command::TokenList {})?;
            if list.tokens.is_empty() {
                output.line("There is no token.");
            }
            for token in &list.tokens {
                output.line(describe(token));
            }
            output.document(&list);
        }
        TokenCommand::Revoke { name } => {
            let token: TokenInfo = control.ask(&Command::TokenRevoke { name })?;
            output.line(format!("revoked {}", paint(NAME, &token.name)));
            output.document(&token);
            for name in masters_out_of_touch(&mut control) {
                output.note_warning(format!(
                    "if {name} is running without etcd, it still takes the token"
                ));
            }
        }
    }
    Ok(true)
}

/// A master that is in no cluster refuses the question.
fn masters_out_of_touch(control: &mut Control) -> Vec<String> {
    let masters = control.ask(&Command::ClusterMembers {}).map(|all: ClusterMembers| all.masters);
    let failed = masters.unwrap_or_default().into_iter().filter(|it| it.status == Presence::Failed);
    failed.map(|master| master.name).collect()
}

fn describe(token: &TokenInfo) -> String {
    let end = match token.expires {
        Some(time) if token.has_expired() => format!("expired {time:.0}"),
        Some(time) => format!("expires {time:.0}"),
        None => "never expires".into(),
    };
    let origin = plain(format!("created {:.0} by {}", token.created, token.created_by));
    format!("{}  {}  {origin}  {end}", paint(NAME, &token.name), token.role.name())
}
