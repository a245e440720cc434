//! Writes each command that changes something to the audit log, and reads that log.

use std::os::fd::OwnedFd;
use std::time::Duration;

use futures_util::future::join_all;
use saltern_common::audit::{AuditEntry, AuditFilter};
use saltern_common::{Map, Value, map};
use saltern_config::secrets::describe_call;
use saltern_protocol::{AuditEntries, Command, ReloadReport};
use saltern_store::AuditLog;
use serde_json::json;
use tokio::time::timeout;

use super::handlers::{Handlers, Result, run_blocking};
use super::{Answer, Principal};
use crate::events::Origin;
use crate::shared::CommandError;
use crate::sys::turns;

/// A server of accounts that is down must not hold up a command for longer than this.
const NAME_DEADLINE: Duration = Duration::from_secs(2);
const OTHERS_DEADLINE: Duration = Duration::from_secs(15);

/// Returns the action under which a command is logged, or `None` if it changes nothing.
pub(super) fn action_of(command: &Command) -> Option<&'static str> {
    Some(match command {
        Command::Reload { dry_run: false } => "reload",
        Command::ClusterReload { dry_run: false } => "cluster.reload",
        Command::ConfigRollback { .. } => "rollback",
        Command::Upgrade {} => "upgrade",
        Command::Stop { .. } => "stop",
        Command::WorkersRestart {} => "workers.restart",
        Command::GitUpdate {} => "git.update",
        Command::Backup {} => "backup",
        Command::TokenCreate { .. } => "token.create",
        Command::TokenRevoke { .. } => "token.revoke",
        Command::JobsCancel { .. } => "job.cancel",
        Command::MemberLeave { .. } => "member.leave",
        Command::MemberReturn { .. } => "member.return",
        Command::MemberTag { .. } => "member.tag",
        Command::RolloutStart { dry_run: false, .. } => "rollout.start",
        Command::RolloutPause { .. } => "rollout.pause",
        Command::RolloutResume { .. } => "rollout.resume",
        Command::RolloutPromote { .. } => "rollout.promote",
        Command::RolloutAbort { .. } => "rollout.abort",
        Command::RolloutRun { .. } => "rollout.run",
        Command::ClusterStepDown {} => "cluster.step_down",
        Command::ClusterLeave { .. } => "cluster.leave",
        Command::ClusterReturn { .. } => "cluster.return",
        Command::ClusterTag { .. } => "cluster.tag",
        Command::Reload { dry_run: true }
        | Command::ClusterReload { dry_run: true }
        | Command::RolloutStart { dry_run: true, .. }
        | Command::Status {}
        | Command::Health {}
        | Command::Site {}
        | Command::ConfigShow { .. }
        | Command::ConfigHistory {}
        | Command::Members { .. }
        | Command::MemberShow { .. }
        | Command::MemberCanLeave { .. }
        | Command::JobsList { .. }
        | Command::JobsQueued {}
        | Command::TokenList {}
        | Command::Audit { .. }
        | Command::RolloutList {}
        | Command::RolloutStatus { .. }
        | Command::RolloutHistory { .. }
        | Command::ClusterMembers {}
        | Command::ClusterCanLeave { .. } => return None,
    })
}

/// Returns the command's arguments, with secrets masked.
fn details_of(command: &Command) -> Map {
    if let Command::RolloutRun { job } = command {
        let arguments = job.arguments.iter().map(Value::from_json).collect();
        // A health check can be a command too, which runs as root on every member.
        let health = Value::from_iter([Value::from_json(&job.health)]);
        return map! {
            "call" => describe_call(&(&job.function).into(), &arguments),
            "target" => &job.selection.target,
            "health" => describe_call(&"".into(), &health).trim(),
            "update" => Value::from_json(&job.update),
        };
    }
    let mut details = Value::from_json(&json!(command)).into_map().unwrap_or_default();
    details.retain(|key, _| !matches!(key.as_str(), Some("command" | "dry_run")));
    let notice = details.take("notice");
    details.extend(notice.into_map().unwrap_or_default());
    details
}

/// Returns what an entry says of how its command ended.
fn outcome_of(answer: &Result<Answer>) -> Map {
    let refused = |cause: &str| map! { "result" => "refused", "cause" => cause };
    match answer {
        Ok(Answer::Reload(report)) => outcome_of_reload(report),
        Ok(Answer::ClusterReload(all)) => outcome_of_reload(&all.report),
        Ok(Answer::Leave(verdict)) if !verdict.allowed => refused(&verdict.reason),
        Ok(Answer::MasterLeave(verdict)) if !verdict.allowed => refused(&verdict.reason),
        Ok(Answer::Forwarded(verdict)) if verdict["allowed"] == false => {
            refused(verdict["reason"].as_str().unwrap_or_default())
        }
        Ok(Answer::Rollout(status)) => map! { "service" => &status.service },
        Ok(Answer::Forwarded(status)) if status["service"].is_string() => {
            map! { "service" => status["service"].as_str() }
        }
        Ok(_) => Map::new(),
        Err(
            error @ (CommandError::TimedOut(_)
            | CommandError::NotStored(_)
            | CommandError::Failed(_)),
        ) => {
            map! { "result" => "failed", "cause" => error.to_string() }
        }
        Err(error) => refused(&error.to_string()),
    }
}

/// Only the names of settings are told, because their values may be secret.
fn outcome_of_reload(report: &ReloadReport) -> Map {
    map! {
        "result" => report.result.name(),
        "generation" => report.generation,
        "changes" => report.changes.iter().map(|change| &change.path).collect::<Value>(),
        "errors" => report.errors.iter().map(ToString::to_string).collect::<Value>(),
    }
}

impl Handlers {
    pub(super) async fn run_and_audit(
        &self,
        principal: Principal,
        command: Command,
        connection: Option<OwnedFd>,
    ) -> Result<Answer> {
        let Some(action) = action_of(&command) else {
            let is_signed =
                matches!(command, Command::Reload { .. } | Command::ClusterReload { .. });
            let user = if is_signed { self.user_name(principal).await } else { String::new() };
            return self.run(&user, command, connection).await;
        };
        let user = self.user_name(principal).await;
        let mut details = details_of(&command);
        // This process may not live to see how these two end.
        if matches!(command, Command::Stop { .. } | Command::Upgrade {}) {
            details.set("result", "requested");
            self.record(AuditEntry::new(&user, action, details));
            return self.run(&user, command, connection).await;
        }

        let answer = self.run(&user, command, connection).await;
        details.extend(outcome_of(&answer));
        self.record(AuditEntry::new(&user, action, details));
        answer
    }

    pub(super) async fn record_denial(&self, principal: Principal, cause: String) {
        let user = self.user_name(principal).await;
        self.record(AuditEntry::refusal(&user, "control", Map::new(), cause));
    }

    pub(super) fn record(&self, entry: AuditEntry) {
        self.audit.record(entry, &self.bus, Origin::Master);
    }

    async fn user_name(&self, principal: Principal) -> String {
        let number = principal.number();
        let name = run_blocking(&self.threads.lookups, move || principal.name());
        timeout(NAME_DEADLINE, name).await.ok().and_then(Result::ok).unwrap_or(number)
    }

    pub(super) async fn own_audit_entries(&self, filter: AuditFilter) -> Result<AuditEntries> {
        self.audit.writer.flush().await;
        let log = AuditLog::new(&self.live.running().config().cachedir);
        let read = move || log.read(&filter).map(|entries| AuditEntries::newest(entries, &filter));
        run_blocking(&self.threads.audit, read).await?.map_err(CommandError::failed)
    }

    /// A master that was away lacks what the others did meanwhile, so they are asked too.
    pub(super) async fn audit_entries(&self, filter: AuditFilter) -> Result<AuditEntries> {
        let own = self.own_audit_entries(filter.clone()).await?;
        let Some(cluster) = &self.cluster else { return Ok(own) };
        let command = Command::Audit { filter: filter.clone() };
        let mut names = cluster.names();
        names.retain(|name| *name != cluster.peers.name);
        let ask = |name| {
            timeout(OTHERS_DEADLINE, self.forward::<AuditEntries>(cluster, name, "", &command))
        };
        let answers = join_all(names.iter().map(String::as_str).map(ask)).await;

        let AuditEntries { mut entries, mut more, mut unasked } = own;
        for (name, answer) in names.iter().zip(answers) {
            match answer {
                Ok(Ok(theirs)) => {
                    entries.extend(theirs.entries);
                    more |= theirs.more;
                }
                _ => unasked.push(name.clone()),
            }
        }
        let all = turns::aside(move || AuditEntries::newest(entries, &filter)).await;
        Ok(AuditEntries { more: more || all.more, unasked, ..all })
    }
}
