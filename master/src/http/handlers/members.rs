//! The routes about members and their keys.

use std::collections::BTreeMap;

use saltern_common::{Map, MinionId, map};
use saltern_protocol::{
    Command, LeaveVerdict, MemberReport, MemberReports, MemberStatus, Presence, Selection,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Leave, Nothing, Tags, page};
use crate::api::{Answer, Grains, KeyAction, KeyChange, KeyFilter, KeyList, SaltCall};
use crate::http::error::{ApiError, Kind, Result};
use crate::http::table::Call;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::http) struct MemberFilter {
    /// The default is `*`.
    target: Option<String>,
    /// Salt's `tgt_type`. The default is `glob`.
    kind: Option<String>,
    /// Separate several with commas.
    status: Option<String>,
    /// `NAME=VALUE`, or `NAME` for any value.
    tag: Option<String>,
    offset: Option<usize>,
    limit: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct MemberPage {
    pub(in crate::http) members: Vec<MemberReport>,
    /// How many match, on all pages.
    total: usize,
    /// The minions that have knocked but are no members.
    pub(in crate::http) unaccepted: Vec<MemberReport>,
    /// How many of the target's members have each status, and how many keys are pending or denied.
    totals: BTreeMap<String, usize>,
}

pub(in crate::http) async fn list(call: Call, filter: MemberFilter) -> Result<MemberPage> {
    let usual = Selection::default();
    let selection = Selection {
        kind: filter.kind.unwrap_or(usual.kind),
        target: filter.target.unwrap_or(usual.target),
    };
    // Whom a target of grains or pillar matches would tell their contents, a letter at a time.
    if !["glob", "list", "nodegroup"].contains(&selection.kind.as_str()) {
        call.caller.require_role(saltern_protocol::Role::Operator).await?;
    }
    if selection.kind == "nodegroup" && !is_plain_name(&selection.target) {
        return Err(ApiError::invalid("that is not the name of a nodegroup"));
    }
    let names = filter.status.iter().flat_map(|names| names.split(','));
    let status = names.map(parse_status).collect::<Result<_>>()?;
    let Answer::Members(reports) = call.answer(Command::Members { selection, status }).await?
    else {
        return Err(ApiError::new(Kind::Failed, "the answer is no list of members"));
    };
    let MemberReports { mut members, unaccepted, totals } = reports;
    if let Some(tag) = &filter.tag {
        members.retain(|report| has_tag(&report.member, tag));
    }
    let total = members.len();
    Ok(MemberPage {
        members: page(members, filter.offset, filter.limit),
        total,
        unaccepted,
        totals,
    })
}

fn is_plain_name(name: &str) -> bool {
    !name.contains(|c: char| c == '@' || c.is_whitespace())
}

fn parse_status(name: &str) -> Result<Presence> {
    let status = Presence::ALL.into_iter().find(|status| status.name() == name);
    let all = || Presence::ALL.map(Presence::name).join(", ");
    status.ok_or_else(|| ApiError::invalid(format!("a status is one of {}", all())))
}

fn has_tag(member: &MemberStatus, tag: &str) -> bool {
    match tag.split_once('=') {
        Some((name, value)) => member.tags.get(name).is_some_and(|own| own == value),
        None => member.tags.contains_key(tag),
    }
}

pub(in crate::http) async fn show(call: Call, _: Nothing) -> Result<MemberReport> {
    call.command(Command::MemberShow { id: call.name.clone() }).await
}

pub(in crate::http) async fn grains(call: Call, _: Nothing) -> Result<Grains> {
    Ok(call.api().grains(minion_of(&call)?).await?)
}

pub(in crate::http) async fn can_leave(call: Call, _: Nothing) -> Result<LeaveVerdict> {
    call.command(Command::MemberCanLeave { id: call.name.clone() }).await
}

pub(in crate::http) async fn leave(call: Call, leave: Leave) -> Result<LeaveVerdict> {
    call.command(Command::MemberLeave {
        id: call.name.clone(),
        notice: leave.notice(),
        force: leave.force,
    })
    .await
}

pub(in crate::http) async fn end_leave(call: Call, _: Nothing) -> Result<MemberStatus> {
    call.command(Command::MemberReturn { id: call.name.clone() }).await
}

pub(in crate::http) async fn tag(call: Call, Tags { tags }: Tags) -> Result<MemberStatus> {
    call.command(Command::MemberTag { id: call.name.clone(), tags }).await
}

pub(in crate::http) async fn keys(call: Call, filter: KeyFilter) -> Result<KeyList> {
    let list_all =
        SaltCall { client: "wheel", function: "key.list_all".into(), arguments: Map::new() };
    call.caller.require(list_all).await?;
    Ok(call.api().list_keys(filter).await?)
}

pub(in crate::http) async fn accept(call: Call, change: KeyChange) -> Result<KeyList> {
    change_key(call, KeyAction::Accept, change).await
}

pub(in crate::http) async fn reject(call: Call, change: KeyChange) -> Result<KeyList> {
    change_key(call, KeyAction::Reject, change).await
}

pub(in crate::http) async fn delete(call: Call, change: KeyChange) -> Result<KeyList> {
    change_key(call, KeyAction::Delete, change).await
}

async fn change_key(call: Call, action: KeyAction, change: KeyChange) -> Result<KeyList> {
    let id = minion_of(&call)?;
    // These are the arguments with which Salt's own function would do the same.
    let mut arguments = map! { "match" => &id };
    if let Some(state) =
        change.state.as_deref().filter(|it| *it != "pending" && action != KeyAction::Delete)
    {
        arguments.set(format!("include_{state}"), true);
    }
    let function = format!("key.{}", action.verb());
    call.caller.require(SaltCall { client: "wheel", function, arguments }).await?;
    Ok(call.api().change_key(call.caller.identity.name(), action, id, change).await?)
}

fn minion_of(call: &Call) -> Result<MinionId> {
    MinionId::parse(&call.name).map_err(ApiError::invalid)
}
