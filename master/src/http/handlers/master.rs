//! The routes about this master, its configuration and its audit log.

use saltern_common::ipc::Generation;
use saltern_config::AnnotatedSettings;
use saltern_protocol::{
    AuditEntries, AuditFilter, ClusterRemotes, Command, Generations, Health, ReloadReport, Status,
    Workers,
};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{DryRun, MAX_ENTRIES, Nothing, USUAL_LIMIT};
use crate::api::Fleet;
use crate::http::error::Result;
use crate::http::table::Call;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::http) struct Rollback {
    /// The default is the one before the present one.
    generation: Option<Generation>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::http) struct SettingsFilter {
    /// Includes the defaults.
    #[serde(default)]
    all: bool,
}

pub(in crate::http) async fn fleet(call: Call, _: Nothing) -> Result<Fleet> {
    Ok(call.api().fleet().await?)
}

pub(in crate::http) async fn status(call: Call, _: Nothing) -> Result<Status> {
    call.command(Command::Status {}).await
}

pub(in crate::http) async fn health(call: Call, _: Nothing) -> Result<Health> {
    call.command(Command::Health {}).await
}

pub(in crate::http) async fn audit(call: Call, mut filter: AuditFilter) -> Result<AuditEntries> {
    filter.limit = Some(filter.limit.unwrap_or(USUAL_LIMIT).min(MAX_ENTRIES));
    call.command(Command::Audit { filter }).await
}

pub(in crate::http) async fn generations(call: Call, _: Nothing) -> Result<Generations> {
    call.command(Command::ConfigHistory {}).await
}

pub(in crate::http) async fn settings(
    call: Call,
    filter: SettingsFilter,
) -> Result<AnnotatedSettings> {
    call.command(Command::ConfigShow { all: filter.all }).await
}

pub(in crate::http) async fn reload(
    call: Call,
    DryRun { dry_run }: DryRun,
) -> Result<ReloadReport> {
    call.command(Command::Reload { dry_run }).await
}

pub(in crate::http) async fn roll_back(call: Call, to: Rollback) -> Result<ReloadReport> {
    call.command(Command::ConfigRollback { generation: to.generation }).await
}

pub(in crate::http) async fn update_git(call: Call, _: Nothing) -> Result<ClusterRemotes> {
    call.command(Command::GitUpdate {}).await
}

pub(in crate::http) async fn restart_workers(call: Call, _: Nothing) -> Result<Workers> {
    call.command(Command::WorkersRestart {}).await
}
