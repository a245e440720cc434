//! The routes about the masters of a cluster.

use saltern_protocol::{
    ClusterMembers, ClusterReload, Command, MasterStatus, MasterVerdict, Role, StepDown,
};

use super::{DryRun, Leave, Nothing, Tags};
use crate::http::error::Result;
use crate::http::table::Call;

pub(in crate::http) async fn list(call: Call, _: Nothing) -> Result<ClusterMembers> {
    call.command(Command::ClusterMembers {}).await
}

pub(in crate::http) async fn step_down(call: Call, _: Nothing) -> Result<StepDown> {
    call.command(Command::ClusterStepDown {}).await
}

pub(in crate::http) async fn reload(
    call: Call,
    DryRun { dry_run }: DryRun,
) -> Result<ClusterReload> {
    call.command(Command::ClusterReload { dry_run }).await
}

pub(in crate::http) async fn can_leave(call: Call, _: Nothing) -> Result<MasterVerdict> {
    call.command(Command::ClusterCanLeave { name: Some(call.name.clone()) }).await
}

pub(in crate::http) async fn leave(call: Call, leave: Leave) -> Result<MasterVerdict> {
    // That stops the master, and only someone on its machine could undo it.
    if leave.permanent {
        call.caller.require_role(Role::Admin).await?;
    }
    let name = Some(call.name.clone());
    call.command(Command::ClusterLeave { name, notice: leave.notice(), force: leave.force }).await
}

pub(in crate::http) async fn end_leave(call: Call, _: Nothing) -> Result<MasterStatus> {
    call.command(Command::ClusterReturn { name: Some(call.name.clone()) }).await
}

pub(in crate::http) async fn tag(call: Call, Tags { tags }: Tags) -> Result<MasterStatus> {
    call.command(Command::ClusterTag { name: Some(call.name.clone()), tags }).await
}
