//! The minions that gave no return, by cause.

use std::collections::BTreeMap;

use saltern_client::publisher::Published;
use saltern_common::{MinionId, Value, python};
use saltern_protocol::{ClientSettings, Presence};
use saltern_store::{Kind, MinionData};

use crate::output::{BAD, DIM, NOTABLE, Output, a_few, counted, paint, plain};

/// A cause with more minions than this gets one line for all of them.
const MAX_LINES: usize = 10;
const UNKNOWN: &str = "no accepted minion has this id";
const UNANSWERED: &str = "no answer, though it was sent";

pub(super) struct Silence<'a> {
    settings: &'a ClientSettings,
    /// Each minion, with the reason for its leave if it has one.
    by_cause: BTreeMap<Cause, Vec<(String, Option<String>)>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Cause {
    is_queued: bool,
    status: String,
    /// What became of the job, if that does not follow from the status.
    fate: Option<String>,
}

impl<'a> Silence<'a> {
    pub(super) fn new(settings: &'a ClientSettings) -> Self {
        Self { settings, by_cause: BTreeMap::new() }
    }

    pub(super) fn len(&self) -> usize {
        self.by_cause.values().map(Vec::len).sum()
    }

    pub(super) fn is_all_queued(&self) -> bool {
        self.by_cause.keys().all(|cause| cause.is_queued)
    }

    /// Takes the minions that the master did not send the job.
    pub(super) fn add_unsent(&mut self, job: &Published) {
        for (id, absence) in job.unsent.iter() {
            let id = python::str(id);
            let reason = absence.field("reason").as_str().map(String::from);
            self.by_cause.entry(self.cause_of(&id, absence)).or_default().push((id, reason));
        }
        self.add(&job.missing, UNKNOWN);
    }

    pub(super) fn add_unanswered(&mut self, id: &String) {
        self.add([id], UNANSWERED);
    }

    pub(super) fn leave_out(&mut self, ids: Vec<&String>) {
        self.add(ids, "no answer to a ping; never sent");
    }

    pub(super) fn add_unreached<'b>(&mut self, ids: impl Iterator<Item = &'b String>) {
        self.add(ids, "the batch ended early; never sent");
    }

    fn add<'b>(&mut self, ids: impl IntoIterator<Item = &'b String>, status: &str) {
        for id in ids {
            let cause = Cause { is_queued: false, status: status.into(), fate: None };
            self.by_cause.entry(cause).or_default().push((id.clone(), None));
        }
    }

    fn cause_of(&self, id: &str, absence: &Value) -> Cause {
        let status = match absence.field("status").as_str() {
            None | Some("none") if self.was_served_before(id) => {
                "yet to connect since saltern took over"
            }
            None | Some("none") => "never seen",
            Some(status) => status,
        };
        let is_queued = absence.field("queued").is_truthy();
        let fate = match absence.field("error").as_str() {
            _ if is_queued => "queued for its return".into(),
            Some(error) => format!("never sent, and it cannot be queued: {error}"),
            None => "never sent".into(),
        };
        Cause { is_queued, status: status.into(), fate: Some(fate) }
    }

    fn was_served_before(&self, id: &str) -> bool {
        let data = MinionData::new(&self.settings.cachedir, self.settings.salt_version);
        MinionId::parse(id).is_ok_and(|id| data.path(Kind::Grains, &id).exists())
    }

    pub(super) fn print(&self, jid: &str, output: &Output) {
        for (Cause { is_queued, status, fate }, minions) in &self.by_cause {
            let style = if *is_queued { NOTABLE } else { BAD };
            let fate = match fate {
                Some(fate) => format!("; {fate}"),
                None if status == UNANSWERED => {
                    format!("; if one comes, `saltern jobs show {jid}` shows it")
                }
                None => String::new(),
            };
            let note = |who: &str, text: String| {
                output.note(format!("{}: {}", paint(style, who), plain(text)));
            };
            if minions.len() > MAX_LINES {
                let ids = Vec::from_iter(minions.iter().map(|(id, _)| id));
                let some = a_few(&ids, ids.len());
                note(&counted(ids.len(), "minion"), format!("{status}{fate} ({some})"));
                continue;
            }
            for (id, reason) in minions {
                let reason =
                    reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
                note(id, format!("{status}{reason}{fate}"));
            }
        }
        if self.by_cause.keys().any(|cause| cause.status == Presence::Failed.name()) {
            output.note(paint(
                DIM,
                "A member that has failed is not connected; `saltern members` says why.",
            ));
        }
    }
}

pub(in crate::commands) fn note_unknown(id: &str, output: &Output) {
    output.note(format!("{}: {UNKNOWN}", paint(BAD, id)));
}
