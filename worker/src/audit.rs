//! The entries that requests leave in the audit log.

use saltern_common::audit::{AuditEntry, user_of_job};
use saltern_common::ipc::Effect;
use saltern_common::{Map, MinionId, Value, map, python};
use saltern_config::secrets::{describe_call, describe_target};

use crate::context::Context;

/// Stock `salt` asks this over and over, for as long as it waits for a job.
const NOT_AUDITED: &str = "saltutil.find_job";

impl Context<'_> {
    pub(crate) fn audit(&mut self, entry: AuditEntry) {
        self.effects.push(Effect::Audit(entry.into()));
    }

    /// `reply` is what [`launch`](crate::launch::launch) has returned for `load`.
    pub(crate) fn audit_job(&mut self, user: &str, load: &Map, reply: &Map) {
        if load.text("fun") == Some(NOT_AUDITED) || reply.field("jid").is_nil() {
            return;
        }
        let mut details = describe_job(load);
        details.set("jid", reply.field("jid"));
        details.set("minions", reply.field("minions").as_list().unwrap_or_default().len() as u64);
        details.extend(load.field("kwargs").field("saltern").as_map().into_iter().flat_map(queue));
        self.audit(AuditEntry::new(user, "job", details));
    }

    pub(crate) fn audit_refused_job(&mut self, user: &str, load: &Map, cause: impl ToString) {
        self.audit(AuditEntry::refusal(user, "job", describe_job(load), cause));
    }

    pub(crate) fn audit_key(&mut self, user: &str, verb: &str, id: &MinionId) {
        self.audit(AuditEntry::new(user, &format!("key.{verb}"), map! { "id" => id }));
    }
}

fn queue(options: &Map) -> Option<(Value, Value)> {
    let seconds = options.get("queue").filter(|seconds| !seconds.is_nil())?;
    Some(("queue".into(), seconds.clone()))
}

fn describe_job(load: &Map) -> Map {
    // Each slice of a batch is sent to a list, and names the whole target beside it.
    let whole = load.field("kwargs").field("saltern").field("target");
    let mut details = map! {
        "call" => describe_call(load.field("fun"), load.field("arg")),
        "target" => describe_target(&python::str(load.field("tgt"))),
    };
    if !whole.is_nil() {
        details.set("batch_of", describe_target(&python::str(whole)));
    }
    details
}

pub(crate) fn minion(id: &MinionId) -> String {
    format!("minion ({id})")
}

/// `person` is whom the request names as being behind the account.
pub(crate) fn publisher(user: &str, person: Option<&str>) -> String {
    match person {
        Some(person) if user.starts_with("sudo_") => format!("root ({person})"),
        Some(person) if person != user => format!("{user} ({person})"),
        _ => user_of_job(user),
    }
}
