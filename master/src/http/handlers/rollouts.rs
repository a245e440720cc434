//! The routes about rollouts.

use std::collections::BTreeMap;

use saltern_protocol::{Command, RolloutHistory, RolloutJob, RolloutList, RolloutStatus};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DryRun, Nothing, page};
use crate::http::error::Result;
use crate::http::table::Call;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::http) struct MemberFilter {
    /// Gives only the members in this state.
    state: Option<String>,
    offset: Option<usize>,
    limit: Option<usize>,
}

/// A rollout with one page of its members.
#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct RolloutPage {
    #[serde(flatten)]
    pub(in crate::http) status: RolloutStatus,
    /// How many of all its members are in each state.
    counts: BTreeMap<String, usize>,
}

#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct RolloutPages {
    pub(in crate::http) rollouts: Vec<RolloutPage>,
}

impl RolloutPage {
    fn of(mut status: RolloutStatus, filter: &MemberFilter) -> Self {
        let mut counts = BTreeMap::new();
        for member in &status.members {
            *counts.entry(member.state.clone()).or_default() += 1;
        }
        status.members.retain(|member| filter.state.as_ref().is_none_or(|it| *it == member.state));
        status.members = page(status.members, filter.offset, filter.limit);
        Self { status, counts }
    }
}

pub(in crate::http) async fn list(call: Call, filter: MemberFilter) -> Result<RolloutPages> {
    let list: RolloutList = call.command(Command::RolloutList {}).await?;
    let rollouts = list.rollouts.into_iter().map(|status| RolloutPage::of(status, &filter));
    Ok(RolloutPages { rollouts: rollouts.collect() })
}

pub(in crate::http) async fn show(call: Call, filter: MemberFilter) -> Result<RolloutPage> {
    let status = call.command(Command::RolloutStatus { service: call.name.clone() }).await?;
    Ok(RolloutPage::of(status, &filter))
}

pub(in crate::http) async fn history(call: Call, _: Nothing) -> Result<RolloutHistory> {
    call.command(Command::RolloutHistory { service: call.name.clone() }).await
}

pub(in crate::http) async fn run(call: Call, job: RolloutJob) -> Result<RolloutPage> {
    steer(&call, Command::RolloutRun { job }).await
}

pub(in crate::http) async fn start(call: Call, DryRun { dry_run }: DryRun) -> Result<RolloutPage> {
    steer(&call, Command::RolloutStart { service: call.name.clone(), dry_run }).await
}

pub(in crate::http) async fn resume(call: Call, _: Nothing) -> Result<RolloutPage> {
    steer(&call, Command::RolloutResume { service: call.name.clone() }).await
}

pub(in crate::http) async fn pause(call: Call, _: Nothing) -> Result<RolloutPage> {
    steer(&call, Command::RolloutPause { service: call.name.clone() }).await
}

pub(in crate::http) async fn promote(call: Call, _: Nothing) -> Result<RolloutPage> {
    steer(&call, Command::RolloutPromote { service: call.name.clone() }).await
}

pub(in crate::http) async fn abort(call: Call, _: Nothing) -> Result<RolloutPage> {
    steer(&call, Command::RolloutAbort { service: call.name.clone() }).await
}

async fn steer(call: &Call, command: Command) -> Result<RolloutPage> {
    Ok(RolloutPage::of(call.command(command).await?, &MemberFilter::default()))
}
