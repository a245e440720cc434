//! Reads what the minion extension returns from a check or a turn. A minion can put anything in it.

use bytes::Bytes;
use saltern_common::text::printable;
use saltern_common::{Value, msgpack, python};

use super::machine::{InstructionKind, MemberReport};

const MAX_LINE_CHARS: usize = 1000;

/// The `outcome` field of a return.
#[derive(Clone, Copy)]
enum Outcome {
    Busy,
    Current,
    Owed,
    Broken,
    Healthy,
    Stale,
    Failed,
}

impl Outcome {
    /// Takes a name that it does not know for a failure.
    fn parse(name: &str) -> Self {
        match name {
            "busy" => Self::Busy,
            "current" => Self::Current,
            "owed" => Self::Owed,
            "broken" => Self::Broken,
            "healthy" => Self::Healthy,
            "stale" => Self::Stale,
            _ => Self::Failed,
        }
    }
}

/// Returns `None` if the member is still busy with its turn.
pub(super) fn parse_report(answer: &Value, kind: InstructionKind) -> Option<MemberReport> {
    let Some(outcome) = answer.field("outcome").as_str().map(Outcome::parse) else {
        return Some(parse_refusal(answer, kind));
    };
    let reason = safe_line(answer.field("reason"));
    let revision = safe_line(answer.field("revision"));

    match outcome {
        Outcome::Busy => None,
        Outcome::Current => Some(MemberReport::Current { revision }),
        Outcome::Owed => Some(MemberReport::Owed { revision, reason }),
        Outcome::Broken => Some(MemberReport::Broken(reason)),
        Outcome::Healthy => Some(MemberReport::Healthy(reason)),
        Outcome::Stale => Some(MemberReport::Stale),
        Outcome::Failed => Some(parse_failure(answer, reason)),
    }
}

/// Whether Salt has answered that the minion does not have the function.
pub(super) fn lacks_function(answer: &Value) -> bool {
    answer.as_str().is_some_and(|text| text.contains("is not available"))
}

/// Returns what the function of a job returned, which the worker has trimmed and packed.
pub(super) fn job_return(answer: &Value) -> Bytes {
    Bytes::copy_from_slice(answer.field("return").as_bytes().unwrap_or_default())
}

pub(super) fn to_json(job_return: &[u8]) -> serde_json::Value {
    msgpack::decode(job_return).unwrap_or_default().to_json()
}

fn parse_failure(answer: &Value, reason: String) -> MemberReport {
    let revert_error = answer.field("revert_error");
    if answer.field("reverted").is_truthy() {
        let reason = format!("{reason}; it runs on its earlier files again");
        MemberReport::Failed { reason, is_down: false }
    } else if revert_error.is_truthy() {
        let reason = format!("{reason}; its earlier files failed too: {}", safe_line(revert_error));
        MemberReport::Failed { reason, is_down: true }
    } else if answer.field("untouched").is_truthy() {
        MemberReport::Refused(reason)
    } else {
        MemberReport::Failed { reason, is_down: true }
    }
}

/// Reads the answer that Salt gives when it does not run the function, as in a blackout.
fn parse_refusal(answer: &Value, kind: InstructionKind) -> MemberReport {
    let mut reason = safe_line(answer);
    if lacks_function(answer) {
        reason = format!("its extension is missing or too old, even after a sync: {reason}");
    }
    match kind {
        InstructionKind::Check => MemberReport::Broken(reason),
        InstructionKind::Turn => MemberReport::Refused(reason),
    }
}

/// Returns a minion's words as one line that is safe in a log, an event and a terminal.
fn safe_line(value: &Value) -> String {
    let whole = python::str(value);
    let first_line = whole.lines().next().unwrap_or_default();
    let shortened: String = first_line.chars().take(MAX_LINE_CHARS).collect();
    printable(&shortened).into()
}
