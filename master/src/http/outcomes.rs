//! What a viewer is not shown: returns, diffs, arguments, settings, and the words of any program.
//!
//! Every answer of the API must say here what it hides, so a new one cannot be forgotten.

use saltern_common::{Map, Value};
use saltern_config::diff::Change;
use saltern_config::{AnnotatedSettings, Problem};
use saltern_protocol::{
    AuditEntries, ClusterMembers, ClusterReload, ClusterRemotes, Generations, Health, JobList,
    LeaveVerdict, MasterStatus, MasterVerdict, MemberReport, MemberStatus, QueuedJob, QueuedJobs,
    ReloadReport, RolloutHistory, Status, StepDown, Workers,
};

use super::handlers::members::MemberPage;
use super::handlers::rollouts::{RolloutPage, RolloutPages};
use super::handlers::session::SignedIn;
use super::table::Outcomes;
use crate::api::{Fleet, FoldedJob, Grains, JobDetails, KeyList, Launched};

const HIDDEN: &str = "(hidden from viewers)";
/// Minions cannot fire these, except for the events of a job, whose fields they could fill anyway.
const OWN_TAGS: [&str; 6] =
    ["saltern/", "salt/job/", "salt/run/", "salt/wheel/", "salt/key", "salt/auth"];
const OUTCOME_FIELDS: [&str; 15] = [
    "_stamp",
    "act",
    "action",
    "fun",
    "generation",
    "id",
    "jid",
    "master",
    "previous",
    "retcode",
    "rollout",
    "service",
    "status",
    "success",
    "user",
];
const OUTCOME_DETAILS: [&str; 16] = [
    "address",
    "changes",
    "force",
    "generation",
    "id",
    "jid",
    "minions",
    "name",
    "omitted",
    "permanent",
    "reason",
    "request",
    "result",
    "role",
    "seconds",
    "service",
];

macro_rules! show_whole {
    ($($answer:ty),*) => {$(
        impl Outcomes for $answer {
            fn hide_contents(&mut self) {}
        }
    )*};
}

// These have no contents.
show_whole!(
    ClusterMembers,
    Fleet,
    KeyList,
    LeaveVerdict,
    MasterStatus,
    MasterVerdict,
    MemberStatus,
    SignedIn
);
// No route of a viewer's gives these.
show_whole!(
    AnnotatedSettings,
    ClusterReload,
    ClusterRemotes,
    FoldedJob,
    Grains,
    Launched,
    StepDown,
    Workers
);

pub(super) fn of_event(tag: &str, data: &Map) -> Map {
    let is_own = OWN_TAGS.iter().any(|start| tag.starts_with(start)) && !tag.contains("/sub/");
    let mut shown = data.pick(if is_own { &OUTCOME_FIELDS } else { &OUTCOME_FIELDS[..1] });
    shown.retain(|_, value| !matches!(value, Value::Map(_) | Value::List(_)));
    shown
}

fn hide(text: &mut String) {
    if !text.is_empty() {
        *text = HIDDEN.into();
    }
}

fn hide_some(text: &mut Option<String>) {
    if let Some(text) = text {
        hide(text);
    }
}

/// Leaves the function of a call.
fn hide_arguments(call: &mut String) {
    call.truncate(call.find(' ').unwrap_or(call.len()));
}

/// A target of grains or pillar has their values in it, after a delimiter of its sender's choice.
fn hide_data_target(target: &mut String) {
    let is_of_ids = |c: char| c.is_alphanumeric() || "*?[]._-,".contains(c);
    if !target.chars().all(is_of_ids) {
        hide(target);
    }
}

/// Leaves what is wrong, and hides the cause that follows it, unless that is a list of members.
fn hide_causes(problems: &mut [String]) {
    for problem in problems.iter_mut().filter(|problem| !problem.starts_with("members have failed"))
    {
        problem.truncate(problem.find(": ").unwrap_or(problem.len()));
    }
}

impl<T: Outcomes> Outcomes for Vec<T> {
    fn hide_contents(&mut self) {
        for item in self {
            item.hide_contents();
        }
    }
}

impl Outcomes for Problem {
    fn hide_contents(&mut self) {
        hide(&mut self.message);
    }
}

impl Outcomes for Change {
    fn hide_contents(&mut self) {
        self.old = HIDDEN.into();
        self.new = HIDDEN.into();
    }
}

impl Outcomes for ReloadReport {
    fn hide_contents(&mut self) {
        self.changes.hide_contents();
        self.errors.hide_contents();
        self.warnings.hide_contents();
    }
}

impl Outcomes for Generations {
    fn hide_contents(&mut self) {
        for entry in &mut self.generations {
            entry.changes.hide_contents();
        }
    }
}

impl Outcomes for Health {
    fn hide_contents(&mut self) {
        hide_causes(&mut self.problems);
    }
}

impl Outcomes for Status {
    fn hide_contents(&mut self) {
        hide_causes(&mut self.problems);
        self.file_errors.hide_contents();
        hide_some(&mut self.storage_error);
        hide_some(&mut self.keys_error);
        self.last_reload.hide_contents();
        self.python.not_loaded.hide_contents();
        for remote in &mut self.remotes {
            hide_some(&mut remote.error);
            hide_some(&mut remote.copy_error);
        }
        for service in &mut self.python.services {
            hide_some(&mut service.error);
        }
        for returner in &mut self.python.returners {
            hide_some(&mut returner.error);
        }
    }
}

impl Outcomes for AuditEntries {
    fn hide_contents(&mut self) {
        for details in self.entries.iter_mut().filter_map(|entry| entry.details.as_object_mut()) {
            let mut call = details.get("call").and_then(|call| call.as_str()).map(String::from);
            details.retain(|name, _| OUTCOME_DETAILS.contains(&name.as_str()));
            if let Some(call) = &mut call {
                hide_arguments(call);
                details.insert("call".into(), call.as_str().into());
            }
        }
    }
}

impl Outcomes for MemberReport {
    fn hide_contents(&mut self) {
        hide_some(&mut self.pillar_error);
        hide_causes(self.cause.as_mut_slice());
    }
}

impl Outcomes for MemberPage {
    fn hide_contents(&mut self) {
        self.members.hide_contents();
        self.unaccepted.hide_contents();
    }
}

impl Outcomes for JobList {
    fn hide_contents(&mut self) {
        for job in &mut self.jobs {
            job.call.clone_from(&job.function);
            hide_data_target(&mut job.target);
        }
    }
}

impl Outcomes for JobDetails {
    fn hide_contents(&mut self) {
        self.summary.call.clone_from(&self.summary.function);
        hide_data_target(&mut self.summary.target);
        self.returns.clear();
    }
}

impl Outcomes for QueuedJob {
    fn hide_contents(&mut self) {
        self.call.clone_from(&self.function);
    }
}

impl Outcomes for QueuedJobs {
    fn hide_contents(&mut self) {
        self.jobs.hide_contents();
    }
}

impl Outcomes for RolloutPage {
    fn hide_contents(&mut self) {
        let status = &mut self.status;
        // A cause follows a colon, be it a member's words or an error of the master's.
        if status.reason.contains(": ") {
            hide(&mut status.reason);
        }
        if let Some(call) = &mut status.job {
            hide_arguments(call);
        }
        for member in &mut status.members {
            if member.state != "skipped" {
                hide(&mut member.reason);
            }
            member.result = None;
            member.group = None;
            member.diffs.clear();
        }
    }
}

impl Outcomes for RolloutPages {
    fn hide_contents(&mut self) {
        self.rollouts.hide_contents();
    }
}

impl Outcomes for RolloutHistory {
    fn hide_contents(&mut self) {
        for past in &mut self.rollouts {
            hide(&mut past.cause);
        }
    }
}
